"""Wide formulas on tensor cores, against dense float64. Without a GPU, `make test-full` emulates one."""

import numpy as np
import pytest
import torch
from support import (
    INF,
    NAN,
    assert_close,
    assert_same_derivatives,
    assert_within_contract,
    clouds,
    dense_sqdist,
    exact,
    lazy_sqdist,
    random,
)

import kernfold as kf
from kernfold.keops.torch import LazyTensor

SINGLE = {"dtype": torch.float32}
on_all_cards = pytest.mark.parametrize("cores", ["as planned", "by warps"], indirect=True)


def _formats(cores):
    return {packed.format.name for launch in cores.launches for packed in launch.study.contractions}


def _normal(*shape, seed, device, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def _both(program, *points):
    """`program` takes a row, a column and what else is given. First on lazy arrays, then on dense float64."""
    x, y, *rest = points
    return program(kf.rows(x), kf.cols(y), *rest), program(
        exact(x)[..., None, :], exact(y)[..., None, :, :], *map(exact, rest)
    )


def _d2(x, y):
    return ((x - y) ** 2).sum(-1)


# Each is resident in registers or streamed, with a whole number of slabs or not.
@pytest.mark.parametrize("width", [12, 64, 100, 301])
@on_all_cards
def test_a_gaussian_of_any_width(width, dtype, cores):
    x, y = clouds(133, 290, width, dtype=dtype, device=cores.device)
    b, t = random(290, dtype=dtype, device=cores.device) - 0.5, -8 / width * dense_sqdist(x, y)
    assert_within_contract((-8 / width * lazy_sqdist(x, y)).exp() @ b, t.exp() * exact(b), t.abs())
    assert cores.retreats == [0] and _formats(cores) == {"SPLIT" if dtype == torch.float32 else "DOUBLE"}


# `w` has a number for each component, and `b` three for each column.
FORMULAS = {
    "Laplace": lambda x, y, w, b: (-_d2(x, y).sqrt()).exp() @ b,
    "a norm": lambda x, y, w, b: (1 / (1 + (y - x).norm(dim=-1))).sum(0),
    "length scales": lambda x, y, w, b: (-(((x - y) / (1 + w)) ** 2).sum(-1)).exp() @ b,
    "weights": lambda x, y, w, b: (-(w * (x - y) * (x - y) / 3).sum(-1)).logsumexp(1),
    "a sign within the sum": lambda x, y, w, b: (-0.3 * (x - y) ** 2).sum(-1).exp() @ b,
    "a polynomial": lambda x, y, w, b: (1 + (x * w * y).sum(-1) / 8) ** 3 @ b,
    "cosines": lambda x, y, w, b: ((x / x.norm(dim=-1, keepdim=True) * y).sum(-1) / y.norm(dim=-1)).softmax(1) @ b,
    "two slices": lambda x, y, w, b: ((-_d2(x[..., :16], y[..., :16])).exp() * (x[..., 16:] * y[..., 16:]).sum(-1)) @ b,
    "narrow points, many columns": lambda x, y, w, b: (-_d2(x[..., :8], y[..., :8])).exp() @ b.repeat(1, 5),
    "a product": lambda x, y, w, b: (1 + _d2(x, y) / 2000).prod(1),
    "a cut-off": lambda x, y, w, b: ((_d2(x, y) < 6) * _d2(x, y)).sum(1),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formulas_and_reductions(name, cores):
    x, y = clouds(70, 200, 40, device=cores.device, **SINGLE)
    w, b = random(40, device=cores.device, **SINGLE), random(200, 3, seed=3, device=cores.device, **SINGLE)
    assert_close(*_both(FORMULAS[name], x, y, w, b), 3e-6)
    assert cores.retreats == [0]


def test_options_of_reductions(cores):
    x, y = clouds(70, 150, 32, device=cores.device, **SINGLE)
    bias, w = (random(150, seed=seed, device=cores.device, **SINGLE) for seed in (3, 4))
    d2, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    assert_close((d2 + kf.cols(bias, 0)).argmin(1), (dense + exact(bias)).argmin(1))
    assert_close(d2.sum(1, compensated=True), dense.sum(1), 3e-6)
    assert_close((-d2).logsumexp(1, weights=kf.cols(w, 0)), (exact(w).log() - dense).logsumexp(1), 3e-6)
    assert_close((d2 < 3).any(1), (dense < 3).any(1))
    assert len(cores.launches) == 4 and not any(cores.retreats)


@pytest.mark.parametrize("columns", [12, 64, 150])
@on_all_cards
def test_many_columns_keep_the_digits_of_each(columns, dtype, cores):
    """Labels make some results 1e-20 of the others in their row."""
    x, y = clouds(40, 700, dtype=dtype, device=cores.device)
    labels = (y[:, :1] * columns).long() == torch.arange(columns, device=cores.device)
    b, t = labels * (y[:, 1:2] - 0.5) * 10.0 ** (y[:, 2:] * 8), -50 * dense_sqdist(x, y)[..., None]
    assert_within_contract((-50 * lazy_sqdist(x, y)).exp() @ b, t.exp() * exact(b), t.abs())
    assert cores.retreats == [0]


def test_a_long_sum_of_equal_terms_does_not_drift(cores):
    x = torch.zeros(5, 3, device=cores.device)
    y = x.new_ones(200_000 if cores.device == "cpu" else 10**7, 3)
    b = torch.full((1, 12), 0.7, device=cores.device).repeat(len(y), 1)
    assert_close(((lazy_sqdist(x, y) / 7) @ b) / len(y), np.full((5, 12), 0.3), 4e-7)
    assert cores.retreats == [0]


@pytest.mark.parametrize("name", ["Gaussian", "Laplace, 20 columns", "attention", "log-sum-exp"])
def test_gradients_take_the_same_path(name, dtype, cores):
    x, y, v = (
        _normal(n, d, seed=n + d, device=cores.device, dtype=dtype) for n, d in ((530, 24), (600, 24), (600, 20))
    )
    programs = {
        "Gaussian": lambda x, y, v: (-_d2(x, y) / 60).exp() @ v[:, 0],
        "Laplace, 20 columns": lambda x, y, v: (-_d2(x, y).sqrt() / 9).exp() @ v,
        "attention": lambda x, y, v: ((x * y).sum(-1) / 5).softmax(1) @ v,
        "log-sum-exp": lambda x, y, v: (v[:, 0] - _d2(x, y) / 60).logsumexp(1),
    }
    inputs = [each.requires_grad_() for each in (x, y, v)]
    assert_same_derivatives(
        *_both(programs[name], *inputs), inputs, tolerance=1e-5 if dtype == torch.float32 else 1e-13
    )
    assert len(cores.retreats) == 3 and max(cores.retreats) == 0


def test_the_gradients_of_very_many_columns(cores):
    inputs = [_normal(n, d, seed=n, device=cores.device).requires_grad_() for n, d in ((60, 3), (90, 3), (90, 140))]
    assert_same_derivatives(*_both(lambda x, y, v: (-_d2(x, y)).exp() @ v, *inputs), inputs, tolerance=1e-5)
    assert [len(launch.study.sweeps) for launch in cores.launches] == [1, 1, 2] and cores.retreats == [0] * 3


def test_a_gradient_with_a_term_for_each_use_of_a_point(cores):
    def program(x, y):
        K = (-_d2(x[..., :14], y[..., :14]) / 40).exp() * (x[..., 14:] * y[..., 14:]).mean(-1)
        return (K + (x * y.tanh()).mean(-1).sin()).sum(1)

    inputs = [_normal(n, 70, seed=n, device=cores.device).requires_grad_() for n in (600, 610)]
    assert_same_derivatives(*_both(program, *inputs), inputs, tolerance=1e-5)
    assert [len(launch.study.sweeps) for launch in cores.launches] == [1, 3, 3] and cores.retreats == [0] * 3


@on_all_cards
def test_second_derivatives(cores):
    x, y = clouds(40, 50, 13, device=cores.device, grad=True)
    assert_same_derivatives(*_both(lambda x, y: (-_d2(x, y)).exp().sum(1), x, y), [x, y], order=2)
    assert len(cores.launches) >= 3


def test_a_component_in_which_all_neighbours_agree_has_no_gradient(cores):
    """Expanded about any centre, its terms would cancel to rounding errors instead."""
    x, y = clouds(128, 600, 16, device=cores.device, **SINGLE)
    x[:, 0], y[:, 0] = 40.3, torch.where(torch.arange(600) % 3 == 0, 40.3, 0.0)
    (-lazy_sqdist(x.requires_grad_(), y)).exp().sum().backward()
    assert not x.grad[:, 0].any() and x.grad[:, 1:].all() and cores.retreats[-1] == 1


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@on_all_cards
@pytest.mark.parametrize("width", [48, 64])
def test_half_precision_is_multiplied_as_it_is(half, width, cores):
    q, k, v = (_normal(n, width, seed=n, device=cores.device, dtype=half) for n in (70, 300, 301))
    scores = exact(q) @ exact(k).T / 7
    got = ((kf.rows(q) * kf.cols(k)).sum(-1, dtype=torch.float32) / 7).softmax(1) @ v[:300].float()
    assert_within_contract(got, scores.softmax(1)[..., None] * exact(v[:300]), 3)
    got = ((kf.rows(q) * kf.cols(k)).sum(-1) / 7).softmax(1) @ v[:300]
    assert got.dtype == half
    assert_close(exact(got), scores.softmax(1) @ exact(v[:300]), torch.finfo(half).eps)
    assert cores.retreats == [0, 0] and _formats(cores) == {str(half).removeprefix("torch.").upper()}
    assert cores.launches[1].study.sweeps[0].wide.planes == (1 if half == torch.bfloat16 else 2)


def _pair_sets(device):
    i, j = torch.arange(330)[:, None], torch.arange(450)
    rows, cols = (torch.bucketize(random(n, seed=n), torch.tensor([0.3, 0.31, 0.8])) for n in (330, 450))
    cols[cols == 1] = 2
    for name, (a, b) in {"segments": (rows.sort()[0], cols.sort()[0]), "unsorted": (rows, cols)}.items():
        yield name, (kf.pairs.segments(a.to(device), b.to(device)), a[:, None] == b)
    yield "causal", (kf.pairs.band(None, 0), j <= i)
    yield "window", (kf.pairs.band(-70, 33), (j - i >= -70) & (j - i <= 33))
    keep = torch.tensor([[1, 0, 1], [0, 1, 1]], dtype=torch.bool)
    blocks = kf.pairs.blocks([[0, 141], [141, 330]], [[0, 77], [77, 301], [301, 450]], keep)
    yield "blocks", (blocks, keep[(i >= 141).long(), (j >= 77).long() + (j >= 301)])


@pytest.mark.parametrize("name", ["segments", "unsorted", "causal", "window", "blocks"])
def test_pair_sets(name, pieces, cores):
    pairs, mask = dict(_pair_sets(cores.device))[name]
    inputs = q, k, v = [
        _normal(n, 16, seed=s, device=cores.device).requires_grad_() for s, n in enumerate((330, 450, 450))
    ]
    scores = (exact(q) @ exact(k).T / 4).masked_fill(~mask, -1e4)
    got = ((kf.rows(q) * kf.cols(k)).sum(-1) / 4).on(pairs).softmax(1) @ v
    assert_same_derivatives(got, (scores.softmax(1) * mask) @ exact(v), inputs, tolerance=2e-6)
    with torch.no_grad():
        d2, dense = lazy_sqdist(q, k).on(pairs), dense_sqdist(q, k)
        assert_close((-d2 / 30).exp().sum(1), ((-dense / 30).exp() * mask).sum(1), 2e-6)
        values, indices = dense.masked_fill(~mask, INF).sort(dim=1, stable=True)
        assert_close(d2.kmin(3, 1)[1], indices.masked_fill(values == INF, -1)[:, :3])
    # Rows without pairs have an infinite cotangent, which the transposed pass meets as columns.
    assert len(cores.launches) == 5 and not any(cores.retreats[:2] if not mask.any(1).all() else cores.retreats)


def test_a_band_skips_the_columns_outside_it(cores):
    """They are never read into a sum: NaN there would make the task start again."""
    q, k, v = (_normal(1024, 16, seed=seed, device=cores.device) for seed in range(3))
    v[128:] = NAN
    got = (kf.rows(q[:128]) * kf.cols(k)).sum(-1).on(kf.pairs.band(None, 0)).softmax(1) @ v
    assert got.isfinite().all() and cores.retreats == [0]


@on_all_cards
def test_batches_broadcast(cores):
    x, y, v = (
        _normal(*shape, seed=len(shape), device=cores.device)
        for shape in ((2, 3, 50, 20), (3, 140, 20), (2, 1, 140, 13))
    )
    y = y + 100 * torch.arange(3, device=cores.device)[:, None, None]
    x = x + 100 * torch.arange(3, device=cores.device)[:, None, None]
    assert_close(*_both(lambda x, y, v: (-_d2(x, y) / 40).exp() @ v, x, y, v), 3e-6)
    assert_close(lazy_sqdist(x, y).argmin(3), dense_sqdist(x, y).argmin(3))
    assert len(cores.launches) == 2 and cores.retreats == [0]


SELECTIONS = {
    "argmin": lambda x, y: [_d2(x, y).argmin(1), _d2(x, y).min(1)],
    "largest products": lambda x, y: (x * y).sum(-1).kmax(5, 1),
    "a queued list": lambda x, y: (x - y).norm(dim=-1).kmin(40, 1),
    "a sorted list": lambda x, y: _d2(x, y).kmin(130, 1),
    "not itself": lambda x, y: kf.where(kf.row_index(150) != kf.col_index(1200), _d2(x, y), INF).kmin(2, 1),
    "with potentials": lambda x, y: [(y[..., 0] + ((x - y) ** 2 / -3).sum(-1)).argmax(1)],
}


@pytest.mark.parametrize(("width", "dtype"), [(20, torch.float32), (300, torch.float32), (20, torch.float64)])
@pytest.mark.parametrize("name", SELECTIONS)
def test_selections_have_the_bits_of_the_direct_path(name, width, dtype, cores):
    """On points with many ties, one that is not a number and one that is infinite."""
    y = (random(1200, width, dtype=dtype, device=cores.device) * 3).floor() * 0.3
    y[77, 3], y[900, 1] = NAN if "list" in name else 0, INF
    got = SELECTIONS[name](kf.rows(y[:150]), kf.cols(y))
    count = len(cores.launches)
    with kf.precision("direct"):
        for found, wanted in zip(got, SELECTIONS[name](kf.rows(y[:150]), kf.cols(y)), strict=True):
            np.testing.assert_array_equal(found.cpu(), wanted.cpu())
    assert 0 < count == len(cores.launches)


def test_the_gradient_of_a_search_reaches_each_neighbour(cores):
    x, y = clouds(60, 300, 20, device=cores.device, grad=True, **SINGLE)
    assert_same_derivatives(lazy_sqdist(x, y).kmin(4, 1)[0], dense_sqdist(x, y).sort(1)[0][:, :4], [x, y])
    assert len(cores.launches) == 1


def test_near_pairs_are_summed_directly_without_a_retreat(cores):
    x = random(300, 50, device=cores.device, **SINGLE)
    K = (-lazy_sqdist(x, x)).exp()
    assert_close((2 - 2 * K).sqrt().sum(1), (2 - 2 * (-dense_sqdist(x, x)).exp()).sqrt().sum(1), 1e-6)
    assert_close((-1e6 * lazy_sqdist(x, x)).exp().sum(1), np.ones(300), 1e-30)
    assert cores.retreats == [0, 0]


def test_a_comparison_is_exact_on_whole_numbers(cores):
    x, y = ((9 * each).floor() + 1000 for each in clouds(130, 400, 30, device=cores.device, **SINGLE))
    assert (dense_sqdist(x, y) == 400).any()
    assert_close((lazy_sqdist(x, y) <= 400).sum(1), (dense_sqdist(x, y) <= 400).sum(1))
    assert cores.retreats == [0]


@pytest.mark.parametrize("scale", [1, 1e-15, 1e15])
def test_a_dot_product_keeps_components_far_below_the_largest(scale, cores):
    x, y = (scale * each for each in clouds(40, 100, 16, device=cores.device, **SINGLE))
    x[:3, 0], x[:3, 1:], y[:, 0] = scale, x[:3, 1:] * 1e-9, 0
    assert_within_contract((kf.rows(x) * kf.cols(y)).sum(-1).sum(1), exact(x) @ exact(y).T, 0)
    assert cores.launches


@pytest.mark.parametrize("kind", ["one large component", "all alike", "two clusters"])
def test_single_pairs_keep_the_contract_where_the_instruction_truncates_most(kind, cores):
    """One column has all the weight, so that no errors average out."""
    x, y = clouds(512, 256, 128, device=cores.device, **SINGLE)
    if kind == "one large component":
        x[:, ::32], y[:, ::32] = 32 + x[:, ::32], 32 + y[:, ::32]
    x, y = (
        each * 0.6 + (torch.arange(len(each), device=each.device)[:, None] % 2) * (kind == "two clusters") * 0.11
        for each in (x, y)
    )
    b = (torch.arange(256, device=cores.device) == 5).float()
    assert_within_contract((kf.rows(x) * kf.cols(y)).sum(-1) @ b, exact(x) @ exact(y[5:6]).T, 0)
    assert_within_contract(lazy_sqdist(x, y) @ b, dense_sqdist(x, y[5:6]), 0)
    assert cores.retreats == [0, 0]


@pytest.mark.parametrize("width", [32, 256])
@pytest.mark.parametrize("lead", [1, 8, 1000])
def test_near_pairs_that_only_just_pass_keep_the_contract(lead, width, cores):
    """The median is 0, and one column lies among the rows. Their norms are almost all that the safeguard allows."""
    x, y = 1 + 0.01 * random(1024, width, **SINGLE), torch.zeros(128, width)
    x[:, 0] *= lead
    y[5], b = x[0], (torch.arange(128) == 5).float()
    x, y, b = (each.to(cores.device) for each in (x, y, b))
    s = 1.03 * float(y[5].square().sum())
    t = dense_sqdist(x, y[5:6]) / s
    assert_within_contract((-lazy_sqdist(x, y) / s).exp() @ b, (-t).exp(), t)
    assert cores.retreats == [0]


def test_weights_are_right_at_any_temperature(cores):
    x, y = clouds(50, 200, 20, device=cores.device, grad=True, **SINGLE)
    (-1e9 * lazy_sqdist(x, y)).logsumexp(1).sum().backward()
    assert_close(x.grad / -2e9, x - y[dense_sqdist(x, y).argmin(1)], 1e-6)
    assert len(cores.launches) == 3


@pytest.mark.parametrize("special", [NAN, INF, 1e30])
@pytest.mark.parametrize("where", range(3))
def test_special_values_come_out_as_in_dense_code(where, special, cores):
    inputs = [random(n, 16, seed=n, device=cores.device, **SINGLE) for n in (200, 100, 101)]
    inputs[where][7, 2] = special
    got, want = _both(lambda x, y, v: (-_d2(x, y)).exp() @ v[:100], *inputs)
    assert_close(got, want)
    assert cores.launches


def test_fast_precision_is_within_its_stated_error(cores):
    inputs = [_normal(n, 64, seed=n, device=cores.device).requires_grad_() for n in (130, 300, 301)]
    for program in (
        lambda x, y, v: (-_d2(x, y) / 128).exp() @ v[:300],
        lambda x, y, v: ((x * y).sum(-1) / 8).softmax(1) @ v[:300],
    ):
        with kf.precision("fast"):
            got, want = _both(program, *inputs)
        found = [got, *torch.autograd.grad(got.square().sum(), inputs)]
        for part, wanted in zip(found, [want, *torch.autograd.grad(want.square().sum(), inputs)], strict=True):
            assert 1e-5 < (exact(part) - exact(wanted)).norm() / wanted.norm().cpu() < 2.0**-7
    assert cores.retreats == [0] * 6 and _formats(cores) == {"ROUNDED"}


def test_the_option_and_the_explanation(cores):
    x, y = clouds(40, 100, 20, device=cores.device, **SINGLE)
    K = (-lazy_sqdist(x, y)).exp()
    assert "a distance of 20 components in two float16 parts; 0% of the tasks sum directly" in kf.explain(K, 1)
    assert "float16, rounded" in kf.explain(K, 1, precision="fast")
    assert "no tensor cores, as they are turned off" in kf.explain(K, 1, precision="direct")
    assert "not made of wide distances" in kf.explain(abs(kf.rows(x) - kf.cols(y)).sum(-1), 1)
    cores.launches.clear()
    results = [K.sum(1, precision=each) for each in ("direct", "full", "fast")]
    assert [each.plan.schedule.cores.is_fast for each in cores.launches] == [False, True]
    assert_close(results[1], results[0], 1e-6)
    with pytest.raises(ValueError, match="'full', 'fast' or 'direct', not 'high'"):
        K.matmul(y, precision="high")


def test_the_pykeops_interface_takes_the_same_path(cores):
    x, y = clouds(40, 100, 20, device=cores.device, **SINGLE)
    x_i, y_j, w, d2 = LazyTensor(x[:, None]), LazyTensor(y[None]), x[0] + 1, dense_sqdist(x, y)
    assert_close((-x_i.sqdist(y_j)).exp() @ y, (-d2).exp() @ exact(y))
    assert_close(((x_i - y_j) ** 2).sum(-1).argKmin(3, dim=1), d2.argsort(1)[:, :3])
    assert_close((x_i | y_j).sumsoftmaxweight(y_j, dim=1), (exact(x) @ exact(y).T).softmax(1) @ exact(y))
    weighted = x_i.weightedsqdist(y_j, LazyTensor(w)).sum(dim=1)
    assert_close(weighted[:, 0], dense_sqdist(x * w.sqrt(), y * w.sqrt()).sum(1))
    assert [len(launch.study.contractions) for launch in cores.launches] == [1] * 4


def test_a_pruned_call_may_fall_to_them(cores):
    x, y = clouds(300, 400, device=cores.device, **SINGLE)
    b = random(400, 16, device=cores.device, **SINGLE)
    want = (-300 * dense_sqdist(x, y)).exp() @ exact(b)
    for prune in (True, False):
        assert_close((-300 * lazy_sqdist(x, y)).exp().matmul(b, prune=prune), want)
    assert len(cores.launches) == 1


def test_numpy_arrays_reach_them_too(cores):
    x, y = (each.numpy() for each in clouds(40, 100, 20))
    got = (-_d2(kf.rows(x) / 2, kf.cols(y) / 3)).exp().sum(1, device="cuda")
    assert_close(got, np.exp(-_d2(x[:, None] / 2, y / 3)).sum(1))
    assert cores.retreats == [0]


CONTRACTIONS = [
    lambda x, y: _d2(x, y) / x.shape[-1],
    lambda x, y: (x * y).mean(-1),
    lambda x, y: (x / 2 - y.tanh()).norm(dim=-1) / 8,
    lambda x, y: _d2(x[..., :4], y[..., :4]),
    lambda x, y: (x[..., 1:] * y[..., :-1] / 9).sum(-1) * x[..., 0],
]
FUNCTIONS = [lambda t: (-t).exp(), lambda t: 1 / (2 + t * t), lambda t: t.sin(), lambda t: t.relu() + 1, lambda t: t]
REDUCTIONS = [
    lambda K, v: K @ v,
    lambda K, v: K.softmax(-1) @ v,
    lambda K, v: K.logsumexp(-2),
    lambda K, v: (K * K).mean(-1),
]


def _check_a_drawn_formula(seed, device):
    draw = np.random.default_rng(seed)
    m, n, width, columns = *draw.integers(2, 300, 2), draw.choice([13, 32, 47, 72, 160]), draw.choice([1, 4, 12, 70])
    dtype, batch = draw.choice([torch.float32] * 3 + [torch.float64]), [2] * draw.integers(2)
    shapes = [(*batch, m, width), (n, width), (*batch, n, columns)]
    inputs = [
        _normal(*each, seed=seed + at, device=device, dtype=dtype).requires_grad_() for at, each in enumerate(shapes)
    ]
    first = draw.choice(CONTRACTIONS[:3])
    second, function, reduction = map(draw.choice, (CONTRACTIONS, FUNCTIONS, REDUCTIONS))
    got, want = _both(lambda x, y, v: reduction(function(first(x, y)) * (1 + second(x, y) / 9), v), *inputs)
    weight = random(*want.shape) - 0.3
    found, wanted = (
        [each, *torch.autograd.grad(exact(each), inputs, weight, materialize_grads=True)] for each in (got, want)
    )
    for part, right in zip(found, wanted, strict=True):
        assert (exact(part) - exact(right)).abs().max() <= 200 * torch.finfo(dtype).eps * right.abs().max().item()


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.full) for seed in range(4, 60))])
def test_drawn_formulas(seed, cores):
    _check_a_drawn_formula(seed, cores.device)
    assert cores.launches
