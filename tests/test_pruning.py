"""When a call prunes, what it takes over from another, and how that is chosen and shown."""

import re
import threading
from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
import torch
from pruning_cases import KERNELS, assert_same_bits, assert_within_contract, both_sides, points
from support import assert_close, assert_same_derivatives, dense_sqdist, exact, lazy_sqdist, random, run_python

import kernfold as kf
from kernfold.runtime.dispatch import launch_for
from kernfold.runtime.launch import Launch
from kernfold.runtime.pruning.host_sort import sort_by_key
from kernfold.runtime.pruning.pruner import Pruner
from kernfold.schedule.plan import pruning as plans

SINGLE = {"dtype": torch.float32}
LARGE = {"cpu": 20_000, "cuda": 150_000}


def gauss(x, y, s=0.01, lazy=True):
    return KERNELS["Gaussian"](*both_sides(x, y, lazy), s)


def verdict(*args, **options):
    return re.search(r"pruning: +(.*)", kf.explain(*args, **options))[1]


def recorded(monkeypatch, method):
    calls, original = [], getattr(Pruner, method)
    monkeypatch.setattr(Pruner, method, lambda *args: calls.append(original(*args)) or calls[-1])
    return calls


@pytest.mark.parametrize("shape", ["even", "far from the origin", "clusters", "outliers", "flat"])
def test_a_large_narrow_call_prunes_unasked(shape, device, visited):
    x, y = points(shape, LARGE[device], LARGE[device], device=device, **SINGLE)
    got, nearest = gauss(x, y).sum(1), lazy_sqdist(x, y).kmin(4, 1)
    assert len(visited) == 2 and visited[0] < (0.25 if shape == "clusters" else 0.1) and visited[1] < 0.05
    assert_within_contract(got[:40], gauss(x[:40], y, lazy=False))
    assert_same_bits(nearest, lazy_sqdist(x, y).kmin(4, 1, prune=False))


def test_large_batches_and_segments_prune_unasked(device, visited):
    count = LARGE[device]
    x, y = points("even", 3 * count, 3 * count, device=device, **SINGLE)
    # The one large segment has few of the segments, and half of the points.
    labels = (torch.arange(3 * count, device=device) // 50).clamp(max=3 * count // 100)
    got = gauss(x, y).on(kf.pairs.segments(labels)).sum(1)
    assert_within_contract(got[-40:], gauss(x[-40:], y[labels == labels[-1]], lazy=False))
    got = gauss(x.reshape(3, -1, 3), y.reshape(3, -1, 3)).sum(-1)
    assert_within_contract(got[2, :40], gauss(x[2 * count :][:40], y[2 * count :], lazy=False))
    assert len(visited) == 2 and max(visited) < 0.1


def test_the_tiles_of_a_row_do_not_grow_with_the_points(device, pruned):
    for count in (20_000, 200_000):
        lazy_sqdist(*points("even", count, count, device=device, **SINGLE)).kmin(10, 1)
    assert pruned[1] < 0.14 * pruned[0]


def test_a_row_with_thousands_of_tiles_in_reach_visits_few_beyond(device, pruned):
    x, y = points("even", 128, 2_000_000, 2, device=device, **SINGLE)
    x, s = 0.4 + x / 128, 0.02
    got = gauss(x, y, s).sum(1)
    # In the plane, the tail beyond an exponent of -t holds exp(-t) of the sum.
    needed = np.pi * 2 * s**2 * -np.log(torch.finfo(torch.float32).eps / 2)
    assert needed < pruned[0] < 1.3 * needed
    assert_within_contract(got[:2], gauss(x[:2], y, s, lazy=False))


def test_a_call_that_cannot_gain_has_the_bits_of_a_plain_one(device, visited):
    x, y = points("even", LARGE[device], LARGE[device], device=device, **SINGLE)
    wide = gauss(x, y, 0.5)
    assert torch.equal(wide.sum(1), wide.sum(1, prune=False)) and not visited
    assert verdict(wide, axis=1).startswith("none: every pair is visited, as a sample needed 100%")
    x, y = points("even", LARGE[device], LARGE[device], 12, device=device, **SINGLE)
    assert "a sample needed" in verdict(lazy_sqdist(x, y), axis=1, reduction="kmin", k=10) and not visited


def test_a_small_call_is_not_even_probed(device, monkeypatch):
    monkeypatch.setattr(Pruner, "__init__", None)
    x, y = points("even", 1500, 1600, device=device, **SINGLE)
    assert_within_contract(gauss(x, y).sum(1), gauss(x, y, lazy=False))
    assert verdict(gauss(x, y), axis=1).endswith("too small to gain")


def test_explain_gives_the_share_that_a_call_visits(device, visited):
    x, y = points("even", LARGE[device], LARGE[device], device=device, **SINGLE)
    gauss(x, y) @ y
    assert verdict(gauss(x, y), times=y).startswith(f"used: {100 * visited[0]:.3g}% of the tiles")
    assert verdict(gauss(x, y), times=y, rtol=0.001).endswith("at rtol = 0.001") and visited[2] < visited[0]
    assert verdict(gauss(x, y), times=y, prune=False).endswith("turned off")
    assert "parents" in kf.explain(gauss(x, y), times=y, source=True)


def test_explain_says_what_stands_in_the_way():
    x, y = points("even", 50, 60)
    d2, K, band = lazy_sqdist(x, y), gauss(x, y), kf.pairs.band(0, 5)
    for lazy, options, reason in [
        (K, {"reduction": "prod"}, "a prod in float64 needs every pair"),
        (K * d2.tan(), {}, "an operation without a bound"),
        (d2, {}, "nothing in the formula falls off"),
        (K * random(50, 60), {}, "a value for each pair"),
        (K[..., None] * kf.cols(random(60, 70)), {}, "too wide"),
        (reduce(lambda t, _: t.tanh(), range(500), K), {}, "too long"),
        (reduce(lambda t, _: t * d2.sin() + K, range(400), K), {}, "too long"),
        (gauss(*points("even", 50, 60, 13)), {}, "over 12 coordinates"),
        (K.on(band), {}, "a pair set is visited whole"),
        (gauss(x[:0], y), {}, "no pairs"),
    ]:
        assert reason in verdict(lazy, axis=1, prune=True, **options)
    shared = gauss(random(100, 1, 2, 3), random(2, 500, 3))
    assert "too much memory" in verdict(shared, axis=-1, prune=True)


def test_every_way_to_choose(visited):
    x, y = points("even", 500, 600)
    K, d2 = gauss(x, y), lazy_sqdist(x, y)
    calls = [
        lambda **options: K.sum(1, **options),
        lambda **options: kf.logsumexp(-d2, 0, **options),
        K.sum,
        lambda **options: K.norm(1, 1, **options),
        lambda **options: K.matmul(y, **options),
        lambda **options: kf.matmul(x.T, K, **options),
        lambda **options: kf.einsum("ij,jd->id", K, y, **options),
        lambda **options: K.reduce(["sum", "max"], 1, **options),
        lambda **options: d2.kmin(3, 1, **options),
        lambda **options: kf.kmax(d2, 3, 0, **options),
        lambda **options: kf.prepare(gauss, "sum", 1, **options)(x, y),
    ]
    for call in calls:
        call()
        with kf.pruning(True):
            call(prune=False), call(prune="auto")
            assert not visited
            call()
            with kf.pruning(rtol=0.1):
                call()
        call(prune=True)
        assert len(visited) == 3
        visited.clear()


def test_a_choice_ends_with_its_block_and_stays_in_its_thread(visited):
    K = gauss(*points("even", 500, 600))
    with pytest.raises(KeyError), kf.pruning(True):
        (thread := threading.Thread(target=K.sum, args=(1,))).start()
        thread.join()
        raise KeyError
    K.sum(1)
    assert not visited


def test_derivatives_keep_the_choice_of_their_forward_pass(device, visited):
    x, y = points("even", 500, 600, device=device, grad=True)
    total = gauss(x, y).sum(1, prune=True)
    assert_same_derivatives(total, gauss(x, y, lazy=False).sum(1), [x, y], 2, 1e-7)
    assert len(visited) >= 7
    visited.clear()
    total = gauss(x, y).sum(1, prune=False)
    with kf.pruning(True):
        total.sum().backward()
    assert not visited


def test_the_environment_sets_the_default():
    code = """
        import numpy as np, kernfold as kf
        x = np.arange(9.0)
        print(kf.explain(abs(kf.rows(x) - kf.cols(x)), 1, reduction="min"))
    """
    for setting, shown in [("0", "turned off"), ("1", "used:"), ("auto", "too small")]:
        assert shown in run_python(code, KERNFOLD_PRUNE=setting).stdout
    assert "KERNFOLD_PRUNE is 'no'" in run_python(code, check=False, KERNFOLD_PRUNE="no").stderr


@pytest.mark.parametrize(
    "options", [{"prune": 1}, {"prune": "yes"}, {"rtol": -1e-3}, {"rtol": 1}, {"rtol": np.nan}, {"rtol": "0.1"}]
)
def test_bad_options_are_refused(options):
    x, y = points("even", 5, 6)
    for call in (
        lambda: gauss(x, y).sum(1, **options),
        kf.pruning(**options).__enter__,
        lambda: kf.prepare(gauss, "sum", 1, **options),
    ):
        with pytest.raises(ValueError, match=f"{min(options)} must be"):
            call()
    with pytest.raises(TypeError, match=r"within kf\.pruning"):
        gauss(x, y).matmul(gauss(y, x), prune=False)


def test_a_backward_pass_takes_over_the_estimate_and_the_order(device, visited, monkeypatch):
    probes, sorts = recorded(monkeypatch, "_estimate"), recorded(monkeypatch, "_sorted")
    x, y = points("even", LARGE[device], LARGE[device] + 77, device=device, grad=True, **SINGLE)
    total = gauss(x, y).sum(1)
    first = torch.autograd.grad(total.sum(), (x, y), retain_graph=True)
    assert_same_bits(torch.autograd.grad(total.sum(), (x, y)), first)
    assert (len(probes), len(sorts), len(visited)) == (1, 1, 5) and max(visited) < 0.1
    assert not total.grad_fn.call.pruning.memo.orders


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_a_solve_sorts_once(framework, device, pruned, monkeypatch):
    sorts = recorded(monkeypatch, "_sorted")
    (x, _), b = points("even", 1500, 1, 2, device=device), random(1500, device=device)
    want = torch.linalg.solve(gauss(x, x, lazy=False) + torch.eye(1500), exact(b))
    x, b = (each if framework == "torch" else each.cpu().numpy() for each in (x, b))
    assert_close(kf.linalg.solve(gauss(x, x), b, 1, rtol=1e-11, precond=None), want, 1e-9)
    assert len(sorts) == 1 and len(pruned) > 10 and max(pruned) < 0.75


def test_points_that_changed_in_place_are_sorted_again(device, pruned):
    x, y = points("even", 1000, 2000, 2, device=device)
    K = gauss(x, y)
    K.sum(1)
    y.copy_(y.flip(0) ** 2)
    assert_within_contract(K.sum(1), gauss(x, y, lazy=False))
    assert max(pruned) < 0.5


def test_a_stale_order_costs_no_accuracy(pruned):
    """NumPy changes the points behind autograd's back, so the backward pass has the order of the old ones."""
    x, y = points("even", 1000, 2000, 2, grad=True)
    total = gauss(x, y).sum()
    y.detach().numpy()[:] = random(2000, 2, seed=8).numpy()
    assert_close(*(torch.autograd.grad(each, x)[0] for each in (total, gauss(x, y, lazy=False).sum())), 1e-10)
    assert pruned[1] > 2 * pruned[0]


def test_results_do_not_depend_on_the_threads(visited):
    x, y = points("clusters", 20_000, 20_000, **SINGLE)
    results = []
    try:
        for threads in (1, 2, 5):
            kf.set_num_threads(threads)
            results.append(gauss(x, y, 0.002) @ y)
    finally:
        kf.set_num_threads(None)
    assert_same_bits(results[1:], results[:2])
    assert len(visited) == 3


@pytest.mark.parametrize(("s", "prunes"), [(0.01, True), (0.5, False)])
@pytest.mark.parametrize("is_segmented", [False, True])
def test_a_call_that_may_not_wait_takes_the_same_way(is_segmented, s, prunes, monkeypatch):
    x, y = points("even", 20_000, 20_000, **SINGLE)
    K = gauss(x, y, s).on(kf.pairs.segments(torch.arange(20_000) % 2)) if is_segmented else gauss(x, y, s)
    want = K.sum(1, prune=prunes)
    assert not torch.equal(want, K.sum(1, prune=not prunes))
    monkeypatch.setattr(Launch, "is_being_recorded", lambda *_: True)
    monkeypatch.setattr(Pruner, "_estimate", None)
    assert torch.equal(K.sum(1), want)


@pytest.mark.parametrize("count", [2, 30, 2100, 16_500])
def test_the_kernels_that_sort_on_a_gpu_sort_stably(count, pruned, monkeypatch):
    choose = plans._cpu_schedule
    monkeypatch.setattr(
        plans, "_cpu_schedule", lambda *args: replace(s := choose(*args), tiling=replace(s.tiling, merges=True))
    )
    sorts, (x, y) = recorded(monkeypatch, "_sorted"), points("on a grid, with repeats", count, count + 1)
    launch_for.cache_clear()
    assert_close(lazy_sqdist(x, y).argmin(1)[:100], dense_sqdist(x[:100], y).argmin(1))
    launch_for.cache_clear()
    keys, listed = sorts[0].held[0].numpy(), sorts[0].held[1].numpy().view(np.int32)[: 2 * count + 1]
    assert np.array_equal(np.lexsort([listed, keys]), np.arange(len(keys)))
    assert sorted(listed[:count]) == [*range(count)] and sorted(listed[count:]) == [*range(count + 1)]


@pytest.mark.parametrize("spread", [1, 1 << 8, 1 << 16, 1 << 61], ids=["equal", "close", "clustered", "even"])
@pytest.mark.parametrize("count", [1, 2, 4096, 4097])
def test_the_cpu_sorts_keys_that_differ_only_in_their_last_bits(count, spread):
    generator = np.random.default_rng(0)
    given = generator.choice([0, 1 << 40, 1 << 61], count) + generator.integers(0, spread, count)
    keys, points = given.copy(), np.arange(count, dtype=np.int32)
    sort_by_key(keys, points)
    assert keys.tolist() == sorted(given) == given[points].tolist()
    assert sorted(points) == list(range(count))
