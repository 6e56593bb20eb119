"""On the CPU, wide formulas go by register blocks. That changes no score by a bit."""

import re

import numpy as np
import pytest
import torch
from pair_cases import CASES, M, N
from pruning_cases import assert_same_bits, both_sides, sqdist
from support import INF, NAN, assert_close, assert_same_derivatives, clouds, exact, lazy_sqdist, random

import kernfold as kf
from kernfold.runtime import cpu_launch
from kernfold.runtime.dispatch import launch_for
from kernfold.schedule.blockable import blockable
from kernfold.schedule.plan import VectorUnit
from kernfold.schedule.plan import cpu as plans

# Neither fills its last block.
ROWS, COLS = 317, 71
# Rolled with one chain, with uneven chains and with even ones; in one run; in several.
WIDTHS = [13, 50, 64, 67, 300]


def _unit(points):
    return points / (points * points).sum(-1, keepdims=True).sqrt()


SCORES = {
    "distance": lambda x_i, y_j, w: sqdist(x_i, y_j),
    "dot product": lambda x_i, y_j, w: (x_i * y_j).sum(-1),
    "weighted": lambda x_i, y_j, w: ((x_i - y_j) ** 2 * w).sum(-1),
    "length scales": lambda x_i, y_j, w: (((x_i - y_j) / w) ** 2).sum(-1),
    "scaled points": lambda x_i, y_j, w: sqdist(x_i / w, y_j / w),
    "cosine": lambda x_i, y_j, w: (_unit(x_i) * _unit(y_j)).sum(-1),
    "L1": lambda x_i, y_j, w: (x_i - y_j).abs().sum(-1),
    "two of them": lambda x_i, y_j, w: sqdist(x_i, y_j).sqrt() - (x_i * y_j * w).sum(-1),
    "reversed": lambda x_i, y_j, w: sqdist(x_i, y_j.flip(-1)),
}


def _pair_passes(launches):
    return [launch for launch in launches if launch.extent.cols > 1 and launch.extent.rows > 1]


def assert_blocked(launches):
    passes = [launch for launch in _pair_passes(launches) if len(launch.problem.operands) > 1]
    assert passes and all(launch.plan.schedule.registers for launch in passes)


@pytest.fixture(autouse=True)
def _the_blocks_of_large_calls(monkeypatch):
    monkeypatch.setattr(plans, "SMALL_CALL", 0)
    launch_for.cache_clear()


@pytest.mark.parametrize("cols", [COLS, 20_000])
def test_wide_points_are_prefetched_up_to_and_past_their_end(cols, launches):
    x, y = clouds(ROWS, cols, 64)
    assert_close(lazy_sqdist(x, y).min(1), torch.cdist(x, y).amin(1) ** 2, 1e-11)
    (launch,) = launches
    # For reading, into the first cache: each line of some columns, and a loop over the next rows.
    prefetches = re.findall(r"call void @llvm\.prefetch\.p0\(ptr \S+, i32 0, i32 3", launch.source())
    assert len(prefetches) == 8 * launch.plan.schedule.chunk + 1


def test_a_small_call_takes_smaller_blocks_for_the_same_scores(monkeypatch, launches):
    x, y = clouds(ROWS, COLS, 50, dtype=torch.float32)
    wanted = lazy_sqdist(x, y).kmin(3, 1)
    monkeypatch.undo()
    launch_for.cache_clear()
    assert_same_bits(lazy_sqdist(x, y).kmin(3, 1), wanted)
    problem, extent = launches[0].problem, launches[0].extent
    schedules = [plans.cpu_plan(problem, VectorUnit(64), 1, extent.rows, cols).schedule for cols in (COLS, 10**5)]
    assert [each.rows_per_lane for each in schedules] == [2, 4]


@pytest.fixture
def unblocked(monkeypatch):
    """Runs a function with neither blocks nor stored columns."""

    def run(function):
        with monkeypatch.context() as patch:
            for module in (plans, cpu_launch):
                patch.setattr(module, "blockable", lambda problem: None)
            launch_for.cache_clear()
            try:
                return function()
            finally:
                launch_for.cache_clear()

    return run


def _inputs(width, dtype, columns=1, rows=ROWS, cols=COLS, grad=True):
    options = {"dtype": dtype, "grad": grad}
    weights = (random(width, seed=3, dtype=dtype) + 0.5).requires_grad_(grad)
    return *clouds(rows, cols, width, **options), weights, random(cols, columns, seed=4, **options)


@pytest.mark.parametrize("width", [21, 70])
@pytest.mark.parametrize("name", SCORES)
def test_products_and_their_gradients(name, width, launches):
    x, y, w, v = _inputs(width, torch.float64, columns=11, cols=ROWS - 2)
    got = (-SCORES[name](*both_sides(x, y, True), w) / width).exp() @ v
    assert_same_derivatives(got, (-SCORES[name](*both_sides(x, y, False), w) / width).exp() @ v, [x, y, v])
    # The gradient of a wide slice needs a table for each pair.
    assert_blocked(launches[:1] if name == "reversed" else launches)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", SCORES)
def test_scores_have_the_same_bits_without_blocks(name, width, unblocked, launches):
    """Gradient passes rely on it, as each is planned apart. `min` has the exact arithmetic, `logsumexp` the fast."""
    x, y, w, _ = _inputs(width, torch.float32, grad=False)

    def scores():
        score = SCORES[name](kf.rows(x), kf.cols(y), w)
        # Over one column that counts, a log-sum-exp is its score.
        return score.min(1), (score + torch.tensor([0.0] + [-INF] * (COLS - 1))).logsumexp(1)

    got = scores()
    assert_blocked(launches)
    assert_same_bits(got, unblocked(scores))
    assert not launches[-1].plan.schedule.registers
    want = SCORES[name](*both_sides(x, y, False), exact(w))
    assert_close(got[0], want.amin(1), 1e-4)
    assert_close(got[1], want[:, 0], 1e-4)


@pytest.mark.parametrize("rows", [1, ROWS])
@pytest.mark.parametrize(("width", "columns"), [(3, 8), (3, 29), (32, 64), (131, 65)])
def test_attention(width, columns, rows, dtype, launches):
    x, y, _, v = _inputs(width, dtype, columns, rows)
    # Later columns score ever higher, so that the shift keeps rising within a tile.
    ramp = torch.arange(COLS, dtype=dtype) * 3
    got = ((kf.rows(x) * kf.cols(y)).sum(-1) / 4 + ramp).softmax(1) @ v
    assert launches[-1].plan.schedule.registers
    want = (exact(x) @ exact(y).T / 4 + ramp).softmax(1) @ exact(v)
    assert_same_derivatives(got, want, [x, y, v], tolerance=1e-4 if dtype == torch.float32 else None)


def test_second_derivatives_and_those_of_parameters(launches):
    x, y, w, v = inputs = _inputs(17, torch.float64, columns=9)
    got, want = ((-SCORES["weighted"](*both_sides(x, y, lazy), w) / 9).softmax(1) @ v for lazy in (True, False))
    assert_same_derivatives(got, want, inputs, order=2)
    assert sum(launch.plan.schedule.registers > 0 for launch in launches) >= 5


@pytest.mark.parametrize("k", [1, 10, 40, 140])
@pytest.mark.parametrize("cols", [150, 5000], ids=["whole", "split"])
def test_nearest_neighbours_with_ties(k, cols, launches):
    x, y = ((2 * points).floor().float() for points in clouds(128, cols, 20))
    dense = sqdist(*both_sides(x, y, False)).numpy()
    order = np.argsort(dense, axis=1, kind="stable")[:, :k]
    values, indices = lazy_sqdist(x, y).kmin(k, axis=1)
    assert_close(indices, order)
    assert_close(values, np.take_along_axis(dense, order, axis=1))
    assert_close(lazy_sqdist(x, y).argmin(1), order[:, 0])
    assert_blocked(launches)
    assert launches[-1].plan.schedule.split == (cols == 5000)


@pytest.mark.parametrize("name", ["sorted segments", "unsorted segments", "blocks", "band", "causal"])
def test_pair_sets(name, pieces, launches):
    case = CASES[name]("cpu")
    x, y, _, v = _inputs(70, torch.float64, 10, M, N)
    mask = torch.zeros(M, N, dtype=torch.bool)
    mask[case.rows, case.cols] = True
    lazy, dense = -lazy_sqdist(x, y).on(case.pairs) / 9, -sqdist(*both_sides(x, y, False)) / 9
    assert_same_derivatives(lazy.exp() @ v, (dense.exp() * mask) @ v, [x, y, v])
    weights = dense.exp() * mask
    assert_same_derivatives(lazy.softmax(1) @ v, weights / weights.sum(1, True).clamp(min=1e-300) @ v, [x, y, v])
    assert_close(lazy.values(), dense[case.rows, case.cols])
    assert_blocked([launch for launch in launches if launch.itinerary and not launch.plan.schedule.walk.by_lists])


@pytest.mark.parametrize(("lowest", "highest"), [(0, 199), (-3, 2), (-400, -290)])
@pytest.mark.parametrize("width", [64, 67])
def test_diagonals_are_stored_a_few_columns_at_a_time(lowest, highest, width, dtype, launches):
    x, y = clouds(ROWS, ROWS + 9, width, dtype=dtype)
    offsets = torch.arange(ROWS + 9) - torch.arange(ROWS)[:, None]
    got = (kf.rows(x) * kf.cols(y)).sum(-1).on(kf.pairs.band(lowest, highest)).values()
    assert_close(got, (x.double() @ y.double().T)[(lowest <= offsets) & (offsets <= highest)])
    # With AVX-512 this band takes one row a lane, for which 64 components are unrolled instead.
    if (lowest, highest) == (0, 199) and (width > 64 or launches[0].machine.vector_bytes < 64):
        (schedule,) = (launch.plan.schedule for launch in launches)
        assert schedule.registers and schedule.prefetched and schedule.block == schedule.chunk


def test_a_value_outside_the_band_leaves_no_trace(launches):
    x, y, _, v = _inputs(20, torch.float32, 9, ROWS, ROWS, grad=False)
    score = (kf.rows(x) * kf.cols(y)).sum(-1).on(kf.pairs.band(None, 0))
    want = [score.softmax(1) @ v, score @ v]
    y[200, 3], v[200, 2] = NAN, INF
    for got, before in zip([score.softmax(1) @ v, score @ v], want, strict=True):
        assert torch.equal(got[:200], before[:200]) and got[200:].isnan().all()
    assert_blocked(launches)


@pytest.mark.parametrize("width", [20, 300])
@pytest.mark.parametrize("special", [NAN, INF, 1e30], ids=["NaN", "inf", "overflow"])
def test_special_values(special, width, launches):
    x, y, _, v = _inputs(width, torch.float32, 9, cols=ROWS, grad=False)
    x[5, 1] = y[-1, -1] = v[3, 2] = special
    dense = sqdist(x[:, None], y)
    assert_close(lazy_sqdist(x, y).dense(), dense, 1e-4)
    assert_close((-lazy_sqdist(x, y) / width).exp() @ v, (-dense / width).exp() @ v, 1e-4)
    assert_blocked(launches)


def test_a_factor_out_of_range_takes_the_exact_loop(launches):
    x, y, _, v = _inputs(20, torch.float32, 9, grad=False)
    x, y, scale = x * 1e-19, y * 1e-19, torch.tensor(2e-39)
    got = (-(kf.rows(x) * kf.cols(y)).sum(-1) / scale / 20).exp() @ v
    assert_close(got, (-exact(x) @ exact(y).T / exact(scale) / 20).exp() @ exact(v), 1e-4)
    assert_blocked(launches)


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.int32])
def test_other_dtypes(stored, launches):
    x, y, _, v = (each.mul(4).floor().to(stored) for each in _inputs(70, torch.float32, 9, grad=False))
    want = (exact(x) @ exact(y).T % 2) @ exact(v)
    assert torch.equal(((kf.rows(x) * kf.cols(y)).sum(-1) % 2) @ v, want.to(stored))
    assert_blocked(launches)


def test_columns_are_computed_once_for_each_of_their_batches(launches):
    x, y, w = random(2, 3, ROWS, 20), random(3, COLS, 20, seed=1), random(20, seed=2) + 0.5
    got = SCORES["scaled points"](kf.rows(x), kf.cols(y), w).min(-1)
    assert_close(got, SCORES["scaled points"](*both_sides(x, y, False), w).amin(-1))
    rest, first = launches
    assert (first.extent.batch, first.extent.rows, first.extent.cols) == ((3,), COLS, 1)
    assert not any(node.op == "div" for node in blockable(rest.problem).body.columns.nodes)


def test_columns_are_not_stored_for_each_batch_of_a_parameter(launches):
    x, y, w = random(3, ROWS, 20), random(COLS, 20, seed=1), random(3, 1, 1, 20, seed=2) + 0.5
    got = SCORES["scaled points"](kf.rows(x), kf.cols(y), w).min(-1)
    assert_close(got, SCORES["scaled points"](*both_sides(x, y, False), w).amin(-1))
    assert len(launches) == 1


def test_a_sum_of_matrices(launches):
    x, y = clouds(ROWS, COLS, 9)
    x_i, y_j = kf.rows(x), kf.cols(y)
    got = ((-sqdist(x_i, y_j)).exp()[..., None, None] * (x_i[..., None] * y_j[..., None, :])).sum(1)
    assert_close(got, torch.einsum("ij,ia,jb->iab", (-sqdist(x[:, None], y)).exp(), x, y))
    assert_blocked(launches)


def test_explain_names_the_blocks_and_narrow_formulas_have_none():
    (x, y), v = clouds(ROWS, COLS, 40), random(COLS, 10)
    text = kf.explain(lazy_sqdist(x, y), times=v)
    assert "50 terms a pair are added in register blocks (contractions: 1, wide sums: 1)" in text
    assert "register blocks" not in kf.explain(lazy_sqdist(x[:, :8], y[:, :8]), times=v[:, :4])


def _drawn_score(rng, x_i, y_j, w):
    """Sums over the features of drawn terms, whose parts are shared at random."""
    values = [x_i, y_j, w, x_i - y_j, x_i * y_j]
    steps = [
        lambda a, b: a + b,
        lambda a, b: a - b,
        lambda a, b: a * b,
        lambda a, b: a * a,
        lambda a, b: a / (b * b + 1),
        lambda a, b: -a / 3,
        lambda a, b: a.abs() + b,
        lambda a, b: torch.where(a < b, a, 0.5 * b),
        lambda a, b: a * (b.sum(-1, keepdims=True) / b.shape[-1]),
        lambda a, b: a.tanh() * b[..., :1],
    ]
    for _ in range(4):
        values.append(steps[rng.integers(len(steps))](*(values[at] for at in rng.integers(len(values), size=2))))
    return (values[-1] * values[3]).sum(-1) + (values[-2] + values[4]).sum(-1), values[-3] * values[3]


@pytest.mark.parametrize("first", [0, 6, *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 240, 6))])
def test_drawn_formulas(first, unblocked, launches):
    for seed in range(first, first + 6):
        x, y, w, _ = _inputs([12, 19, 40, 66, 140][seed % 5], torch.float32, grad=False)
        score, values = _drawn_score(np.random.default_rng(seed), kf.rows(x), kf.cols(y), w)
        lone = score + torch.tensor([-INF] * (COLS - 1) + [0.0])
        assert_same_bits(
            (score.min(1), lone.logsumexp(1)), unblocked(lambda a=score, b=lone: (a.min(1), b.logsumexp(1)))
        )
        want, dense = _drawn_score(np.random.default_rng(seed), *both_sides(x, y, False), exact(w))
        assert_close((score[..., None] * values).mean(1), (want[..., None] * dense).mean(1), 1e-3)
    assert sum(launch.plan.schedule.registers > 0 for launch in launches) >= 6


@pytest.mark.parametrize("width", [70, 200])
def test_a_score_with_nested_sums_has_the_same_bits_along_either_axis(width):
    """What is a loop inside a loop for the columns is a table for the rows."""
    x, y, _, _ = _inputs(width, torch.float32, cols=1, grad=False)
    score = (kf.rows(x) * (random(width, width, dtype=torch.float32) * kf.cols(y)[..., None, :]).sum(-1)).sum(-1)
    along_rows = (score + torch.eye(ROWS).log()[:20, :, None]).logsumexp(1)
    assert_same_bits([along_rows[:, 0]], [score.logsumexp(1)[:20]])


@pytest.mark.parametrize("width", [8, 70])
def test_a_long_formula_for_each_component_is_not_blocked(width, launches):
    def program(x_i, y_j):
        value = x_i - y_j
        for _ in range(400):
            value = (value - x_i).abs()
        return value.sum(1)

    x, y = clouds(64, 9, width)
    assert_close(program(*both_sides(x, y, True)), program(*both_sides(x, y, False)))
    assert not launches[0].plan.schedule.registers
