"""Elementwise functions where they are hard: kinks, extremes, high derivatives, integers, and their foreign names."""

import math
import operator
import re
import runpy
from dataclasses import replace
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.special
import torch
import torch.nn.functional as F  # noqa: N812
from programs import ELEMENTWISE
from support import INF, NAN, as_numpy, assert_close, clouds, exact, lazy_sqdist
from test_codegen import TARGETS

import kernfold as kf
from kernfold.backends.cpu import jit
from kernfold.formula import node as graph
from kernfold.formula.ops import OPS, Op, Takes
from kernfold.lazy import elementwise
from kernfold.lazy.catalogue import FUNCTIONS
from kernfold.runtime import cpu_launch
from kernfold.schedule.body import body_of

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def per_pair(x):
    """Each value of `x` as a row of two equal pairs."""
    return kf.rows(x) * kf.cols(torch.ones(2, dtype=x.dtype, device=x.device))


def derivatives(function, x, order):
    """The values and derivatives of a function of one argument, each from a sum."""
    found = [function(per_pair(x.requires_grad_())).sum(1) / 2]
    for _ in range(order):
        found.append(torch.autograd.grad(found[-1].sum(), x, create_graph=True)[0])
    return [as_numpy(exact(values)) for values in found]


def gradients(values, inputs):
    return torch.stack(torch.autograd.grad(values.sum(), inputs, materialize_grads=True))


KINKS = {
    "relu": (lambda x, y: F.relu(x - y) + abs(x) * y, [0, 1, 2], [0, 1, -1]),
    "extrema": (lambda x, y: torch.maximum(x, y) + 3 * torch.minimum(x, y), [0, 1, 2, INF], [0, 2, 1, INF]),
    "clip": (lambda x, y: x.clip(y, y + 1) + 3 * x.clip(max=y) + 5 * x.clip(0), [0, 1, 2, -1, 3], [0, 0, 1, 0, 0]),
    "copysign": (torch.copysign, [0, 1, -1, 2], [1, -0.0, 0, -3]),
    # The outer slope is infinite where the inner one is absent.
    "flat under steep": (lambda x, y: F.relu(x) ** 0.3 + y.clip(0) ** 0.3, [-1, 0, 2], [-1, -2, 2]),
}


@pytest.mark.parametrize("name", KINKS)
def test_derivatives_at_kinks_are_those_of_torch(name, device):
    function, *columns = KINKS[name]
    x, y = (torch.tensor(column, dtype=torch.float64, device=device, requires_grad=True) for column in columns)
    got = function(per_pair(x), kf.rows(y)).sum(1) / 2
    assert_close(gradients(got, [x, y]), gradients(function(x, y), [x, y]))


def test_forward_mode_leaves_out_a_flat_piece_too(device):
    x = torch.tensor([-1.0, 0.0, 2.0], device=device)
    _, slope = torch.func.jvp(lambda v: (per_pair(v).relu() ** 0.3).sum(1), (x,), (torch.ones_like(x),))
    assert_close(slope, np.array([0, 0, 0.6 * 2**-0.7]))


@pytest.mark.parametrize(
    ("function", "x", "y", "in_x", "in_y"),
    [
        (kf.hypot, [0, 3e30, 3e-30], [0, 4e30, -4e-30], [0, 0.6, 0.6], [0, 0.8, -0.8]),
        (kf.atan2, [0, 3e-30, 3e30], [0, 4e-30, 4e30], [0, 16e28, 16e-32], [0, -12e28, -12e-32]),
        (
            kf.logaddexp,
            [-INF, -INF, INF, 1e30, 2],
            [-INF, 1, INF, -1e30, 2],
            [0.5, 0, 0.5, 1, 0.5],
            [0.5, 1, 0.5, 0, 0.5],
        ),
        (kf.xlogy, [0, 0, 0, 2], [0, -1, 2, 4], [0, 0, math.log(2), math.log(4)], [0, 0, 0, 0.5]),
    ],
)
def test_derivatives_where_the_plain_formula_gives_nan(function, x, y, in_x, in_y, device):
    x, y = (torch.tensor(column, dtype=torch.float32, device=device, requires_grad=True) for column in (x, y))
    got = gradients(function(per_pair(x), kf.rows(y)).sum(1) / 2, [x, y])
    np.testing.assert_allclose(as_numpy(got), [in_x, in_y], rtol=2e-6)


def _sigmoid(x):
    return 1 / (1 + mpmath.exp(-x))


TAILS = {
    "sigmoid": lambda x: (_sigmoid(x) * _sigmoid(-x), -_sigmoid(x) * _sigmoid(-x) * mpmath.tanh(x / 2)),
    "softplus": lambda x: (_sigmoid(x), _sigmoid(x) * _sigmoid(-x)),
    "tanh": lambda x: (mpmath.sech(x) ** 2, -2 * mpmath.sech(x) ** 2 * mpmath.tanh(x)),
    "asinh": lambda x: ((1 + x * x) ** -0.5, -x * (1 + x * x) ** -1.5),
}


@pytest.mark.parametrize("name", TAILS)
def test_derivatives_keep_their_digits_in_the_tails(name, device):
    points = [-1e30, -1e4, -40, -15, -1, 0, 1, 15, 40, 1e4, 1e30] + [-INF, INF] * (name != "asinh")
    _, *got = derivatives(getattr(kf, name), torch.tensor(points, device=device), 2)
    want = np.array([TAILS[name](mpmath.mpf(x)) for x in points], float).T
    np.testing.assert_allclose(got, want, rtol=3e-6, atol=1e-37)


def test_derivatives_of_sinc_at_and_near_zero(device, dtype):
    x = torch.cat([torch.tensor([0, 1e-30, -1e-12, 1e-5, -1e-3, 40.3]), torch.linspace(-1.5, 1.5, 60)]).to(
        device, dtype
    )
    with mpmath.workdps(80):
        want = np.array([list(mpmath.diffs(mpmath.sincpi, mpmath.mpf(point), 6)) for point in x.tolist()], float).T
    for order, got in enumerate(derivatives(kf.sinc, x, 6)):
        eps, peak = torch.finfo(dtype).eps, math.pi**order / (order + 1)
        np.testing.assert_allclose(got, want[order], rtol=0, atol=16 * eps * peak)
        np.testing.assert_allclose(got[1:5], want[order][1:5], rtol=16 * eps)


def test_derivatives_of_lgamma(device, dtype):
    x = torch.cat([torch.logspace(-4, 6, 60), torch.linspace(-9.93, 4.1, 60)]).to(device, dtype)
    for order, got in enumerate(derivatives(kf.lgamma, x, 5)[1:]):
        with mpmath.workdps(30):
            want = np.array([mpmath.psi(order, point) for point in x.tolist()], float)
        # Even orders have zeros: one at 1.46 for order 0, and one between any two poles.
        has_zeros = (as_numpy(x) < (0 if order else 3)) & (order % 2 == 0)
        scale = np.abs(want) + has_zeros * 2.0 ** (order + 1) * math.factorial(order)
        assert (np.abs(got - want) <= 16 * torch.finfo(dtype).eps * scale).all(), order


def _matern_in_mpmath(nu):
    def kernel(x):
        s = mpmath.sqrt(2 * nu) * abs(x)
        return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s * s / 3}[nu] * mpmath.exp(-s)

    return kernel


@pytest.mark.parametrize(("nu", "order"), [(0.5, 1), (1.5, 2), (2.5, 4)])
def test_matern_derivatives_at_and_near_distance_zero(nu, order, device, dtype):
    points = [0, 1e-17, -1e-12, 1e-9, 1e-6, -1e-3, 0.1, -1, 5, 1e4] + [1e-20, 1e-100, 1e-160] * (nu > 1)
    x = torch.tensor(points, dtype=dtype, device=device)
    with mpmath.workdps(60):
        rows = [list(mpmath.diffs(_matern_in_mpmath(nu), mpmath.mpf(point), order)) for point in x.tolist()]
    # Odd derivatives are 0 by symmetry, and the one that does not exist for nu = 1/2 is taken as 0.
    rows[0][1] = 0
    tolerance = 64 * torch.finfo(dtype).eps
    for got, want in zip(derivatives(lambda v: kf.matern(v**2, nu), x, order), np.array(rows, float).T, strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("nu", "curvature"), [(1.5, -3), (2.5, -5 / 3)])
def test_the_matern_hessian_between_coincident_points(nu, curvature, device):
    y = clouds(1, 1, device=device)[1]
    hessian = torch.autograd.functional.hessian(lambda x: kf.matern(lazy_sqdist(x, y) / 4, nu).sum(), y.clone())
    assert_close(hessian.reshape(3, 3), curvature / 4 * np.eye(3))


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.asin() + t.acos() + (2 - t).acosh(),
        lambda t: (-t.atanh()).exp() + (-t).log1p().exp() + 1 / (1 - t).rsqrt(),
        lambda t: t.floor() + t.ceil() + t.trunc() + (t / 2).round() + (t - 1).sign() + t % 1 + t // 1,
        lambda t: (-t.log()).sqrt() + (2 * t).log2() ** 1.5,
    ],
    ids=["inverses", "poles", "steps", "roots of logarithms"],
)
def test_sums_keep_arguments_on_the_boundary(function, device, dtype):
    """With a reciprocal, h / h could be on either side of 1."""
    sizes = torch.tensor([7, 41, 47, 49, 55, 61, 82, 97, 107], dtype=dtype, device=device)
    for size in sizes:
        x = torch.stack([size, size / 2])
        assert_close(function(per_pair(x) / size).sum(1), 2 * function(exact(x) / exact(size)))


def _integers(dtype):
    low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).bits
    edges = [
        low,
        low + 1,
        high,
        high - 1,
        high // 3,
        low // 1000,
        high >> 11,
        bits - 1,
        bits,
        bits + 1,
        min(256, high),
        -bits,
    ]
    return np.array([*edges, *range(-7, 8), *np.random.default_rng(0).integers(low, high, 10)], dtype)


ON_INTEGERS = [
    *(operator.floordiv, operator.mod, operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor),
    lambda a, b: np.maximum(a, b) - np.minimum(a, b) + np.clip(a, b, 3),
    lambda a, b: ~a + np.sign(b) + np.floor(a) + np.ceil(b) + np.trunc(a) + np.round(b) + np.square(a),
    lambda a, b: a ** np.maximum(b, 0) + 3 ** (b & 63) + a**70,
    lambda a, b: np.reciprocal(a | 1) + 100 // b + 100 % a + (1 << b) + (-9 >> a),
    lambda a, b: np.logical_xor(a, b) ^ np.signbit(a) ^ np.isfinite(b) ^ np.isinf(a) ^ np.isnan(b) ^ np.logical_not(b),
]


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@pytest.mark.parametrize("function", ON_INTEGERS, ids=lambda function: function.__name__)
def test_integers_come_out_as_in_numpy(function, dtype, device):
    values = _integers(dtype)
    got = function(kf.rows(values), kf.cols(values)).dense(device=device)
    np.testing.assert_array_equal(got, function(values[:, None], values), strict=True)


def test_negative_run_time_exponents_truncate_as_in_torch(device):
    values = torch.arange(-3, 4, device=device)
    assert_close((kf.rows(values) ** kf.cols(values)).dense(), values.cpu()[:, None] ** values.cpu())


@pytest.mark.parametrize("function", [np.isnan, np.isinf, np.isfinite, np.logical_not])
def test_predicates_of_complex_numbers(function):
    parts = np.array([0, 3e38, INF, NAN], np.float32)
    z = np.stack(np.meshgrid(parts, parts), -1).view(np.complex64).ravel()
    np.testing.assert_array_equal(function(kf.cols(z)).dense()[0], function(z), strict=True)


def test_booleans_stay_booleans():
    a = np.array([False, True])
    for function in (np.maximum, np.minimum, np.logical_or, np.bitwise_xor, lambda x, y: np.clip(x, y, True)):
        np.testing.assert_array_equal(function(kf.rows(a), kf.cols(a)).dense(), function(a[:, None], a), strict=True)


@pytest.mark.parametrize("narrow", ["float16", "bfloat16"])
def test_rounding_to_half_precision(narrow, device):
    # Every tie, and the floats on both sides of it.
    bits = (np.arange(0, 2**32, 2**12)[:, None] + [-1, 0, 1]).astype(np.uint32).ravel()
    x = torch.from_numpy(bits.view(np.float32)).to(device)
    got = kf.cols(x).astype(narrow).astype("float32").dense()[0]
    np.testing.assert_array_equal(as_numpy(got), as_numpy(x.to(getattr(torch, narrow)).float()))


# One compares whole tensors, and the others are not ufuncs of their own.
NOT_DISPATCHED = [(torch, "equal"), (scipy.special, "round"), (scipy.special, "softplus")]


def _steps(lazy):
    """The formula, with the numbers that it holds."""

    def spelled(term):
        return term.step, term.held if term.step[0] == "number" else [spelled(arg) for arg in term.args]

    return spelled(lazy._term)


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"matern"}))
def test_every_spelling_builds_the_same_formula(name):
    manual = FUNCTIONS[name].manual
    x = torch.ones(3, dtype=torch.int64 if name.startswith("bitwise") else torch.float32)
    args = [kf.rows(x), kf.cols(x), kf.cols(x) + 1][: len(manual.parameters)]
    spellings = [
        getattr(module, alias)
        for module in (np, scipy.special, torch, torch.special, kf.LazyArray)
        for alias in (name, manual.reference, *manual.aliases.split())
        if hasattr(module, alias) and (module, alias) not in NOT_DISPATCHED
    ]
    assert spellings
    for spelling in spellings:
        assert _steps(spelling(*args)) == _steps(getattr(kf, name)(*args)), spelling


def test_a_plain_array_or_a_number_may_come_first():
    operators = [operator.floordiv, operator.mod, operator.lshift, operator.rshift, operator.and_, operator.pow]
    for x, maximum in ((np.arange(1, 5), np.maximum), (torch.arange(1, 5), torch.maximum)):
        for function in (*operators, maximum):
            assert _steps(function(x, kf.rows(x))) == _steps(function(kf.cols(x), kf.rows(x)))
        assert_close(kf.atan2(2, kf.rows(x)).dense()[:, 0], np.arctan2(2, as_numpy(x)))
        assert_close(kf.clip(x, 2, kf.rows(x)).dense(), np.clip(as_numpy(x), 2, as_numpy(x)[:, None]))
        assert_close(kf.logical_and([0, 2.5, 0, 1], kf.rows(x)).dense()[0], np.array([False, True, False, True]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.softplus(x) + F.softplus(x, beta=2, threshold=3) + F.relu(x) + F.sigmoid(x) + F.tanh(x),
        lambda x: torch.clamp(x, min=-1) + torch.clamp(x, max=2) + torch.clamp_min(x, 1) + torch.clamp_max(x, 0),
        lambda x: torch.add(x, x, alpha=3) + torch.sub(x, 1, alpha=2) + torch.div(x, 0.7, rounding_mode="floor"),
        lambda x: torch.round(x, decimals=2) + torch.round(x, decimals=-1),
    ],
)
def test_torch_options_are_honoured(function):
    x = torch.linspace(-25, 25, 70, dtype=torch.float64)
    assert_close(function(kf.cols(x)).dense()[0], function(x))


def test_numpy_options_are_honoured():
    x = np.linspace(-25, 25, 70)

    def function(x):
        return np.clip(x, None, 2) + np.clip(x, a_min=1, a_max=3) + np.clip(x, min=0) + np.round(x, 1) + np.rint(x)

    assert_close(function(kf.cols(x)).dense()[0], function(x))


K = kf.rows(np.ones(3)) * kf.cols(np.ones(4))
REFUSALS = [
    (lambda: kf.matern(K, 2), ValueError, "0.5, 1.5 or 2.5, not 2"),
    (lambda: kf.matern(K, np.ones(2)), ValueError, "0.5, 1.5 or 2.5"),
    (lambda: kf.hypot(np.ones(3), 1), TypeError, r"hypot takes a lazy array.*kf\.rows"),
    (lambda: K << 1, TypeError, "left_shift.*integers"),
    (lambda: (K > 0) >> (K > 1), TypeError, "takes integers, not bool"),
    (lambda: kf.logical_and(K, "yes"), TypeError, "Cannot take a str"),
    (lambda: K.astype("float16").nextafter(1), TypeError, "nextafter.*float16"),
    (lambda: K.round(0.5), TypeError, "decimals"),
    (lambda: kf.row_index(3).round(-1), ValueError, "Use floats"),
    (lambda: np.tanh(K, dtype=np.float32), TypeError, "`tanh` with `dtype=`"),
    (lambda: np.add(K, 1, where=False), TypeError, "`add` with `where=`"),
    (lambda: F.relu(K, inplace=True), TypeError, "`relu` in place"),
    (lambda: torch.div(K, 2, rounding_mode="trunc"), TypeError, r"rounding_mode='trunc'.*kf\.trunc"),
]


@pytest.mark.parametrize(("attempt", "kind", "message"), REFUSALS, ids=[case[2] for case in REFUSALS])
def test_refusal(attempt, kind, message):
    with pytest.raises(kind, match=message):
        attempt()


def test_an_op_without_a_rule_raises_by_name(monkeypatch):
    monkeypatch.setitem(OPS, "cosh", Op("cosh", Takes.FLOATS))
    x = torch.ones(3, 7, requires_grad=True)
    with pytest.raises(NotImplementedError, match="`cosh` has no derivative rule"):
        kf.rows(x).cosh().cosh().sum().backward()


def test_every_rule_is_written_in_ops_that_have_a_rule():
    args = [graph.number(slot, "float64") for slot in range(2)]
    pending = [
        graph.apply(name, *args[: len(op.manual.parameters)])
        for name, op in OPS.items()
        if op.manual and op.takes is not Takes.BITS
    ]
    seen = set()
    while pending:
        node = pending.pop()
        if node.op in OPS and node.op not in seen and node.dtype == "float64":
            seen.add(node.op)
            pending += graph.walk(f for factors in OPS[node.op].partials(node, *node.args) for f in factors or ())
    assert {"digamma", "sech_squared", "rsqrt_or_zero"} <= seen


def test_every_function_is_exported_and_described():
    assert set(elementwise.__all__) == {*FUNCTIONS, "where"} <= set(kf.__all__)
    assert all(getattr(kf, name).__doc__ and getattr(kf, name).__name__ == name for name in FUNCTIONS)


def test_the_reference_is_up_to_date():
    page = runpy.run_path(str(ROOT / "tools" / "write_operations.py"))["page"]()
    assert (ROOT / "docs" / "operations.md").read_text("utf-8") == page, "Run: python tools/write_operations.py"


@pytest.mark.parametrize("isa", ["avx512", "avx2", "sse", "neon"])
def test_no_function_calls_the_c_library(isa, dtype, launches):
    x, y = clouds(5, 6, 1, dtype=dtype)
    sum(program(kf.rows(x), kf.cols(y)) for program in ELEMENTWISE.values()).sum(1)
    (launch,), target = launches, TARGETS[isa]
    schedule = replace(launch.plan.schedule, lanes=target.unit.vector_bytes // x.element_size())
    assembly = jit.assembly(cpu_launch.generate(launch.problem, schedule, target)[1], target)
    callees = set(re.findall(r"^\s(?:callq|bl)\s+(\S+)", assembly, re.MULTILINE))
    assert callees and all(re.search(f"^{re.escape(callee)}:", assembly, re.MULTILINE) for callee in callees), callees


@pytest.mark.parametrize("place", ["column", "loop"])
def test_functions_of_a_column_alone_and_within_a_loop(place, device, dtype):
    """On the CPU the first are scalar code, and the second are in a loop over the trailing axis."""
    x, y = clouds(3, 3, 1 if place == "column" else 600, dtype=dtype, device=device)

    def everything(a, b):
        return sum(program(a, b) for program in ELEMENTWISE.values()).sum(-1)

    if place == "column":
        assert_close(everything(kf.cols(x), kf.cols(y)).dense(), everything(exact(x), exact(y))[None])
    else:
        assert_close(everything(kf.rows(x), kf.cols(y)).sum(1), everything(exact(x)[:, None], exact(y)).sum(1))


def test_matern_takes_no_more_instructions_than_its_formula(launches):
    d2 = lazy_sqdist(*clouds(5, 6, 8, dtype=torch.float32))
    s = (5 * d2).sqrt() / 0.3
    for kernel in (kf.matern(d2 / 0.3**2, 2.5), (1 + s + s**2 / 3) * (-s).exp()):
        kernel.sum(1)
    built_in, by_hand = (len(body_of(launch.problem).fast_per_pair) for launch in launches)
    assert built_in <= by_hand


def test_sine_and_cosine_of_one_argument_share_their_work():
    x = np.ones(1000, np.float32)
    angle = kf.rows(x) * kf.cols(x)
    alone, together = (
        len(re.findall("fmuladd", kf.explain(formula, axis=1, source=True)))
        for formula in (angle.sin() / angle, angle.sin() / angle.cos())
    )
    assert together <= alone


def test_nextafter_follows_its_first_argument(device):
    x, y = (torch.tensor([0.5, 1, 2], device=device, requires_grad=True) for _ in range(2))
    assert_close(gradients(kf.nextafter(kf.rows(x), kf.cols(y + 0.25)).sum(1), [x, y]), [[3.0] * 3, [0.0] * 3])
