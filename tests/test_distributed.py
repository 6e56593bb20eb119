"""Reductions over shards. Each check runs on every rank, which compares its share with dense code on all points."""

import os
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import Group, own, summed, torchrun
from support import INF, NAN, assert_close, assert_within_contract, dense_sqdist, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.distributed import _ranks, sharded
from kernfold.runtime.launch import Launch

# The lengths of the shards of rows and of columns, of which two ranks take the first two.
SHARDS = {
    "uneven": ((37, 70, 5), (90, 3, 41)),
    "empty": ((0, 20, 9), (17, 0, 0)),
    "lone": ((1, 6, 1), (4, 1, 1)),
    "all lone": ((1, 1, 1), (1, 1, 1)),
}
GROUPS = {
    "2 gloo": (2, "gloo", "cpu"),
    "3 gloo": (3, "gloo", "cpu"),
    "1 nccl": (1, "nccl", "cuda"),
    "2 nccl": (2, "nccl", "cuda"),
    "2 gloo on a GPU": (2, "gloo", "cuda"),
}


@pytest.fixture(params=GROUPS, scope="module")
def group(request):
    count, backend, device = GROUPS[request.param]
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with Group(count, backend) as found:
        found.device = device
        yield found


@pytest.fixture(params=SHARDS)
def run(request, group):
    """Of a function of the device and the lengths."""
    lengths = [each[: group.count] if group.count > 1 else each[1:2] for each in SHARDS[request.param]]
    if not sum(lengths[1]):
        lengths[1] = (17,)
    return lambda function: _all_done(group.run(_finishing, function, group.device, *lengths))


def _finishing(function, *args):
    function(*args)
    return "done"


def _all_done(outcomes):
    assert set(outcomes) == {"done"}


def points(device, m, n, batch=(), **options):
    return (random(*batch, sum(each), 3, seed=seed, device=device, **options) for seed, each in enumerate((m, n)))


def reductions(device, m, n):
    x, y = points(device, m, n, (2,))
    D, dense = sharded(lazy_sqdist(own(x, m, 1), own(y, n, 1))), dense_sqdist(x, y)
    assert D.global_shape == dense.shape and D.offsets == (sum(m[: dist.get_rank()]), sum(n[: dist.get_rank()]))
    assert repr(D).startswith(f"ShardedArray({D.shape} of {tuple(dense.shape)}")
    for axis, kept in ((2, m), (1, n)):
        names = ["sum", "mean", "prod", "logsumexp", "min", "max", "argmin", "argmax"]
        for name, got in zip(names, D.reduce(names, axis), strict=True):
            assert got.device == x.device
            assert_close(got, own(getattr(dense, {"min": "amin", "max": "amax"}.get(name, name))(axis), kept, 1))
        for k in {min(5, dense.shape[axis]), 1}:
            for got, largest in ((D.kmin(k, axis), False), (D.kmax(k, dim=axis), True)):
                for part, want in zip(got, dense.topk(k, axis, largest), strict=True):
                    assert_close(part, own(want, kept, 3 - axis))
    assert_close(D.logsumexp(-1, keepdims=True), own(dense.logsumexp(-1, True), m, 1))
    assert_close(sharded(lazy_sqdist(own(x, m, 1), own(y, n, 1)) < 0.2).any(2), own((dense < 0.2).any(2), m, 1))


def test_reductions(run):
    run(reductions)


def products(device, m, n):
    x, y = points(device, m, n, dtype=torch.float32)
    b, a = random(sum(n), 4, device=device, dtype=x.dtype), random(sum(m), device=device, dtype=x.dtype)
    S, dense = sharded(-30 * lazy_sqdist(own(x, m), own(y, n))), -30 * dense_sqdist(x, y)
    assert_close(S @ own(b, n), own(dense @ exact(b), m))
    assert_close(S.matmul(own(b, n), prune=False, acc_dtype="float64"), own(dense @ exact(b), m))
    assert_close(own(a, m) @ S, own(exact(a) @ dense, n))
    assert_close(S.softmax(-1) @ own(b, n), own(dense.softmax(-1) @ exact(b), m))
    assert_close(S.T.softmax(1) @ own(a, m), own(dense.T.softmax(1) @ exact(a), n))
    weights = kf.cols(own(b, n))[..., 0]
    assert_close(S.logsumexp(1, weights=weights), own((dense + exact(b)[:, 0].log()).logsumexp(1), m))
    waves = sharded((1j * lazy_sqdist(own(x, m), own(y, n))).exp())
    assert_close(waves @ own(b, n), own((1j * dense / -30).exp() @ exact(b).cdouble(), m), 1e-4)


def test_products(run):
    run(products)


def operands(device, m, n):
    """Indices, trailing axes, transposes, half precision, and operands that are no shards."""
    x, y = points(device, m, n)
    rank, table, labels = dist.get_rank(), random(3, device=device), torch.arange(sum(n), device=device) % 3
    i, j = torch.arange(sum(m))[:, None], torch.arange(sum(n))
    difference = (kf.rows(own(y, n).half()) - kf.cols(own(x, m))).T * table
    factor = kf.where(kf.row_index(m[rank]) != kf.col_index(n[rank]), kf.take(table, kf.cols(own(labels, n))), 7)
    got = sharded(difference * (factor * kf.cols(table[:1]) + kf.col_index(n[rank]))[..., None])
    dense_factor = torch.where(i != j, exact(table)[labels.cpu()], 7) * exact(table)[0] + j
    want = (exact(y.half()) - exact(x)[:, None]) * exact(table) * dense_factor[..., None]
    assert_close(got.sum(1), own(want.sum(1), m))
    assert_close(got.argmax(0), own(want.argmax(0), n))
    assert_close(got.kmin(1, 1)[1], own(want.argmin(1, True), m))


def test_operands(run):
    run(operands)


def special_values(device, m, n):
    pattern = torch.tensor([2, NAN, 1, 1, -INF, 0.0, -0.0, INF, 1, NAN, 2], dtype=torch.float64, device=device)
    y, x = pattern.repeat(20)[: sum(n)], torch.arange(sum(m), device=device) % 4
    keeps = [lambda y: y == y, lambda y: abs(y) < 3, lambda y: y > INF, lambda y: ~(y > INF)]

    def formula(x, y, where):
        return where(sum((x == kind) & keep(y) for kind, keep in enumerate(keeps)) > 0, y, -INF)

    S, dense = sharded(formula(kf.rows(own(x, m)), kf.cols(own(y, n)), kf.where)), formula(x[:, None], y, torch.where)
    dense, k = dense.cpu(), min(sum(n), 60)
    for name in ("sum", "logsumexp", "argmin", "argmax"):
        assert_close(getattr(S, name)(1), own(getattr(dense, name)(1), m))
    assert_close(S.kmin(k, 1)[1], own(dense.argsort(dim=1, stable=True)[:, :k], m))
    assert_close(S.kmax(k, 1)[1], own(dense.argsort(dim=1, stable=True, descending=True)[:, :k], m))
    # One rank's columns have no weight at all.
    causal = torch.where(torch.arange(sum(n), device=device) < n[0], 0, -INF).double()
    masked = sharded(kf.rows(own(x, m)) * 0 + kf.cols(own(causal, n))).softmax(1)
    for values in (y.nan_to_num(0, 0, 0), y.flip(0)):
        assert_close(masked @ own(values, n), own((causal.softmax(0) @ values).expand(sum(m)), m))


def test_special_values_and_ties(run):
    run(special_values)


def extreme_products(device):
    """Each rank's own product is out of range."""
    sign, count = [1, -1, 0][dist.get_rank()], dist.get_world_size()
    factors = torch.full((9,), 2.0 ** (900 * sign), dtype=torch.float64, device=device)
    assert sharded(kf.cols(factors)).prod(1) == (1 if count > 1 else INF)
    assert sharded(kf.cols(factors * 1j)).prod(1) == 1j**count or count == 1
    assert sharded(kf.cols(factors * (sign > 0))).prod(1) == (0 if count > 1 else INF)
    assert sharded(kf.cols(torch.full((2,), -3, device=device))).prod(1) == 9**count


def test_a_product_overflows_only_if_its_result_does(group):
    _all_done(group.run(_finishing, extreme_products, group.device))


def gradients(device, m, n):
    x, y = points(device, m, n, grad=True)
    b, s = random(sum(n), 2, device=device, grad=True), torch.tensor(0.7, device=device).double().requires_grad_()
    k, weights = min(3, sum(n)), random(sum(m), 1, seed=5, device=device)

    def results(S, b):
        nearest = S.kmin(k, 1)[0] if hasattr(S, "kmin") else S.topk(k, 1, False)[0]
        least = S.min(1) if hasattr(S, "kmin") else S.amin(1)
        return torch.cat([S @ b, S.softmax(1) @ b, nearest, torch.stack([S.sum(1), S.logsumexp(1), least], 1)], 1)

    shards = [own(each, lengths).detach().requires_grad_() for each, lengths in ((x, m), (y, n), (b, n))]
    got = results(sharded((-lazy_sqdist(*shards[:2]) / s).exp()), shards[2]).square() * own(weights, m)
    want = results((-dense_sqdist(x, y) / s.cpu()).exp(), b.cpu()).square() * weights.cpu()
    for _ in range(2):
        *got, got_s = torch.autograd.grad(got.sum(), [*shards, s], create_graph=True)
        *want, want_s = torch.autograd.grad(want.sum(), [x, y, b, s], create_graph=True)
        for one, other, lengths in zip(got, want, (m, n, n), strict=True):
            assert_close(one, own(other, lengths), 1e-9)
        assert_close(summed(got_s), want_s, 1e-9)
        got, want = (torch.cat([each.sin().flatten() for each in found]) for found in (got, want))


def test_two_orders_of_gradients(run):
    run(gradients)


def transforms(device, m, n):
    x, y = points(device, m, n)
    scales = random(3, device=device)

    def lazy(y, scale):
        return sharded(-scale * lazy_sqdist(own(x, m), y)).logsumexp(1)

    def dense(y, scale):
        return (-scale.cpu() * dense_sqdist(x, y)).logsumexp(1)

    got = torch.func.vmap(torch.func.grad(lambda *args: lazy(*args).sum()), (None, 0))(own(y, n), scales)
    assert_close(got, own(torch.stack([torch.func.grad(lambda *a: dense(*a).sum())(y, s) for s in scales]), n, 1))
    got = torch.func.jvp(lazy, (own(y, n), scales[0]), (own(y.cos(), n), scales[1]))[1]
    assert_close(got, own(torch.func.jvp(dense, (y, scales[0]), (y.cos(), scales[1]))[1], m))
    compiled = torch.compile(lambda y: lazy(y * 1, 2.0) + 1, backend="aot_eager")
    assert_close(compiled(own(y, n)), own(dense(y, torch.tensor(2.0)) + 1, m))


def test_torchs_transforms(group):
    lengths = [each[: group.count] for each in SHARDS["uneven"]]
    _all_done(group.run(_finishing, transforms, group.device, *lengths))


def solves(device, _, n):
    x, b = random(sum(n), 3, device=device, grad=True), random(sum(n), 2, seed=3, device=device, grad=True)
    noise = random(sum(n), seed=4, device=device, grad=True)
    shards = [own(each, n).detach().requires_grad_() for each in (x, b, noise)]
    K, dense = sharded((-3 * lazy_sqdist(shards[0], shards[0])).exp()), (-3 * dense_sqdist(x, x)).exp()
    scales, identity = kf.linalg.diag(1 + shards[2]), torch.eye(sum(n), dtype=x.dtype)
    for operator, matrix, options in [
        (K, dense, {}),
        (K, dense, {"precond": None, "x0": shards[1]}),
        (-1.5 * K, -1.5 * dense, {"method": "minres"}),
        (scales @ K @ scales + K, (1 + exact(noise))[:, None] * dense * (1 + exact(noise)) + dense, {"precond": 8}),
    ]:
        got = kf.linalg.solve(operator, shards[1], 0.05 + shards[2], rtol=1e-11, **options)
        want = torch.linalg.solve(matrix + identity * (0.05 + exact(noise)), exact(b))
        assert_close(got, own(want, n), 1e-6)
        found = torch.autograd.grad(got.sin().sum(), shards, retain_graph=True)
        for one, other in zip(
            found, torch.autograd.grad(want.sin().sum(), (x, b, noise), retain_graph=True), strict=True
        ):
            assert_close(one / other.abs().max().clip(min=1), own(other, n) / other.abs().max().clip(min=1), 1e-6)


def test_solves_with_gradients(run):
    run(solves)


def preconditioned(device):
    n = (700, 0, 500)[: dist.get_world_size()] if dist.get_world_size() != 2 else (700, 500)
    x, b = random(sum(n), 3, device=device), random(sum(n), seed=1, device=device)
    K, whole = sharded((-5 * lazy_sqdist(own(x, n), own(x, n))).exp()), (-5 * lazy_sqdist(x, x)).exp()
    (got, info), (_, alone) = (kf.linalg.solve(*each, 1e-4, return_info=True) for each in ((K, own(b, n)), (whole, b)))
    dense = (-5 * dense_sqdist(x, x)).exp() + 1e-4 * torch.eye(sum(n), dtype=x.dtype)
    want = torch.linalg.solve(dense, exact(b))
    assert_close(got / want.abs().max(), own(want, n) / want.abs().max(), 1e-6)
    assert info.rank > 0 and info.steps <= alone.steps + 3 < 30
    built = kf.linalg.preconditioner(K, 1e-4)
    assert kf.linalg.solve(K, own(b, n), 1e-4, precond=built, return_info=True)[1].steps == info.steps
    with pytest.raises(kf.linalg.ConvergenceError, match="limit on steps"):
        kf.linalg.solve(K, own(b, n), 1e-4, maxiter=3, precond=None)


def test_a_sharded_solve_has_the_preconditioner_of_a_whole_one(group):
    _all_done(group.run(_finishing, preconditioned, group.device))


def large(device):
    """With pruning, in float32 and far from the origin, and wide enough for tensor cores."""
    count = dist.get_world_size()
    m, n = [150] * count, [6000 // count] * count
    x, y = (each + 1e4 for each in points(device, m, n, dtype=torch.float32))
    scores = -200 * dense_sqdist(x, y)
    with kf.pruning(True):
        got = sharded((-200 * lazy_sqdist(own(x, m), own(y, n))).exp()).sum(1)
    assert_within_contract(got, own(scores.exp(), m), own(scores.abs(), m))
    m = [3000] * count
    q, keys, v = (random(sum(each), 64, seed=k, device=device, dtype=x.dtype) for k, each in enumerate((m, n, n)))
    got = sharded((kf.rows(own(q, m)) * kf.cols(own(keys, n))).sum(-1)).softmax(1) @ own(v, n)
    assert_close(got, (exact(own(q, m)) @ exact(keys).T).softmax(1) @ exact(v))


def test_fast_paths_within_the_ring(group):
    _all_done(group.run(_finishing, large, group.device))


def traffic():
    """What a rank holds and does during a pass and its gradient."""
    m = n = (300, 200, 100)
    x, y = (own(each, m).detach().requires_grad_() for each in points("cpu", m, n))
    events, pass_on, launch = [], _ranks.Ranks.pass_on, Launch.run

    def passing(self, outgoing, incoming):
        events.append(("start", max(len(outgoing), len(incoming))))
        wait = pass_on(self, outgoing, incoming)
        return lambda: (events.append(("wait", 0)), wait())

    def launching(self, *args):
        events.append(("compute", max(self.extent.rows, self.extent.cols)))
        return launch(self, *args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ranks.Ranks, "pass_on", passing)
        patch.setattr(Launch, "run", launching)
        sharded((-lazy_sqdist(x, y)).exp()).sum(1).sum().backward()
    return events


def test_messages_travel_during_the_kernels_and_no_rank_holds_more_than_shards():
    with Group(3) as group:
        for events in group.run(traffic):
            assert [name for name, _ in events] == ["start", "compute", "wait"] * 9
            # A row travels with its cotangent.
            assert all(size <= (300 if name == "compute" else 300 * 4 * 8) for name, size in events)


def disagreements(device):
    x, is_odd = random(5, 3, device=device), dist.get_rank() == 1
    D = lazy_sqdist(x, x)
    for call, what in [
        (lambda: sharded(D.exp() if is_odd else D.sin()).sum(1), "the formula"),
        (lambda: sharded(D * D[..., None].sum(-1) * (kf.rows(x[:, 0]) if is_odd else 1)), "the formula"),
        (lambda: sharded(D.float() if is_odd else D).sum(1), "the formula"),
        (lambda: sharded(D).min(1) if is_odd else sharded(D).max(1), "the formula"),
        (lambda: sharded(D).kmin(2 + is_odd, 1), "the formula"),
        (lambda: sharded(D) @ x[:, : 1 + is_odd], "the formula"),
        (lambda: sharded(lazy_sqdist(x.clone().requires_grad_(is_odd), x)).logsumexp(1), "the formula"),
        (lambda: kf.linalg.solve(sharded((-D).exp()), x, 1, maxiter=5 + is_odd), "the formula"),
        (lambda: sharded(D * (2.5 + is_odd)).sum(1), "a number"),
        (lambda: sharded(D * x[int(is_odd), 0]).sum(1), "a number or a tensor"),
    ]:
        with pytest.raises(ValueError, match=rf"The ranks \[1\] disagree with rank 0 on {what}"):
            call()
    # It takes all of the one rank's rows.
    with pytest.raises(ValueError, match="Slice the tensors" if is_odd else "disagree with rank 0"):
        sharded(lazy_sqdist(x[: 4 + is_odd], x)[:4])
    with pytest.raises(ValueError, match="may or may not be a shard"):
        sharded(lazy_sqdist(x, x[:1]) * torch.ones(1, device=device, requires_grad=True))
    with pytest.raises(ValueError, match=r"An operand has the lengths \(5, 1"):
        sharded(D * x[: 1 if is_odd else 5, 0])
    with pytest.raises(ValueError, match="same shards of rows and of columns"):
        kf.linalg.solve(sharded(lazy_sqdist(x, x[: 4 if is_odd else 5])), x)
    assert_close(sharded(D).sum(1), dense_sqdist(x, x).sum(1) * dist.get_world_size())


def test_ranks_that_disagree_all_raise_and_can_go_on(group):
    if group.count == 1:
        pytest.skip("needs two ranks")
    _all_done(group.run(_finishing, disagreements, group.device))


def refusals(device):
    x = random(4, 3, device=device)
    D, count = lazy_sqdist(x, x), 4 * dist.get_world_size()
    K = sharded(D)
    for call, kind, message in [
        (lambda: sharded(x), TypeError, "takes a lazy array"),
        (lambda: sharded(kf.rows(x.cpu().numpy())), TypeError, "torch.from_numpy"),
        (lambda: sharded(D.softmax(1) * 2), ValueError, "would see one shard alone"),
        (lambda: sharded(D[:2]), ValueError, "Slice the tensors"),
        (lambda: sharded(D.on(kf.pairs.band(0, 1))), NotImplementedError, "pair set"),
        (lambda: sharded(D * (x @ x.T)), ValueError, "a value for each pair"),
        (K.sum, ValueError, "Pass one pair axis"),
        (lambda: K.kmin(count + 1, 1), ValueError, f"smallest of {count} values"),
        (lambda: K.softmax(0), ValueError, "K.T.softmax"),
        (lambda: K @ x[:3], ValueError, "needs 4 entries"),
        (K.dense, TypeError, "cannot be stored"),
        (lambda: K + D, TypeError, "a matrix of one rank"),
        (lambda: K + kf.linalg.low_rank(x), TypeError, "a matrix of one rank"),
        (lambda: kf.linalg.eigsh(K, 1), NotImplementedError, "only solve"),
        (lambda: kf.linalg.logdet(2 * K), NotImplementedError, "only solve"),
        (lambda: kf.linalg.lstsq(K, x), NotImplementedError, "only solve"),
        (lambda: sharded(lazy_sqdist(x, x[:0])).min(1), ValueError, "empty axis"),
    ]:
        with pytest.raises(kind, match=message):
            call()
    assert sharded(lazy_sqdist(x, x[:0])).logsumexp(1).tolist() == [-INF] * 4


def test_refusals(group):
    _all_done(group.run(_finishing, refusals, group.device))


def subgroup():
    pair, rank = dist.new_group([0, 2]), dist.get_rank()
    x = torch.tensor([10.0**rank])
    if rank == 1:
        with pytest.raises(ValueError, match="not a member"):
            sharded(kf.rows(x), pair)
        return None
    return sharded(kf.rows(x) * kf.cols(x), pair).sum(1).item()


def test_a_subgroup():
    with Group(3) as group:
        assert group.run(subgroup) == [101, None, 10100]


def absence(how):
    """Seconds until the error, on the ranks that stay."""
    x = random(50, 3)
    K = sharded(lazy_sqdist(x, x))
    K.sum(1)
    if dist.get_rank() == 1:
        if how == "skips":
            return None
        if how == "dies":
            os._exit(1)
        Launch.run = lambda *args: os._exit(1)
    start = time.monotonic()
    with pytest.raises(RuntimeError) as raised:
        # One that needs nothing more from it learns at its next call.
        K.sum(1), K.sum(1)
    assert "waiting for another rank" in raised.value.__notes__[0]
    return time.monotonic() - start


@pytest.mark.parametrize("how", ["dies", "dies within the ring", "skips"])
def test_a_missing_rank_is_an_error_on_the_others(how):
    with Group(3, seconds=8) as group:
        first, missing, last = group.run(absence, how)
    assert missing is None and first < 20 and last < 20


def after_the_end():
    x = random(50, 3).requires_grad_()
    K = sharded(lazy_sqdist(x, x))
    loss = K.sum(1).sum()
    solution = kf.linalg.solve(sharded((-lazy_sqdist(x, x)).exp()), x, shift=1.0)
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    assert group() is None
    for step in (lambda: K.sum(1), loss.backward, solution.sum().backward):
        with pytest.raises(ValueError, match="has been destroyed"):
            step()


def test_arrays_and_graphs_do_not_keep_their_group_alive():
    with Group(2) as group:
        _all_done(group.run(_finishing, after_the_end))


def test_without_a_group():
    with pytest.raises(RuntimeError, match="init_process_group"):
        sharded(kf.rows(torch.ones(2)))


def test_the_example_under_torchrun(tmp_path):
    script = Path(__file__).parent.parent / "examples" / "distributed_regression.py"
    assert "bandwidth" in torchrun(script.read_text(), tmp_path)
