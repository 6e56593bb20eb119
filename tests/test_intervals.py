"""Every interval rule encloses what a kernel computes for its op, on ranges of all sizes and with special values."""

import itertools

import numpy as np
import pytest
import torch

from kernfold import frameworks
from kernfold.formula import node as graph
from kernfold.formula.enclosure import RULES, range_of
from kernfold.formula.node import ROW, apply
from kernfold.formula.ops import OPS, intervals
from kernfold.problem.problem import Extent, pose
from kernfold.problem.reductions import Dense

COUNT = 20_000
BINARY = "add sub mul div pow atan2 hypot fmod copysign capped rough_div moderate_div lt le eq ne"
LOGIC = ["and", "or", "xor", "not"]
SINGLE_ONLY = (
    "rough_div moderate_div flushing_reciprocal rough_rsqrt rough_sqrt flushing_sqrt round_to_float16 round_to_bfloat16"
)


def _where(order, a, b, nan=None):
    return apply("where", order if nan is None else apply("or", order, apply("ne", nan, nan)), a, b)


def _whole(a):
    return graph.cast(apply("where", apply("lt", a, 0), graph.const(-3, "int32"), 5), "int64")


# Those whose rule looks at more than one node, or whose arguments are not all floats.
COMPOSED = {
    "square": lambda a: a * a,
    "fma": lambda a, b, c: apply("fma", a, b, c),
    "fma of a square": lambda a, c: apply("fma", a, a, c),
    "fma less a square": lambda a, c: apply("fma", -a, a, c),
    "times constants": lambda a: a * 0.0 + a * -2.0 + 3 / a,
    "where": lambda a, b, c: _where(apply("lt", a, 0.5), b, c),
    "where that guards a root": lambda a: _where(apply("lt", 0, a), apply("sqrt", a), 0),
    "maximum": lambda a, b: _where(apply("lt", a, b), b, a, b),
    "minimum": lambda a, b: _where(apply("le", a, b), a, b, a),
    "relu": lambda a: _where(apply("lt", a, 0), 0, a),
    "isnan": lambda a: apply("ne", a, a),
    "cast": lambda a: graph.cast(a, "float64" if a.dtype == "float32" else "float32"),
    "cast to bool and back": lambda a: graph.cast(graph.cast(a, "bool"), a.dtype),
    "cast of integers": lambda a, b: (
        graph.cast(_whole(a), a.dtype) + graph.cast(apply("eq", _whole(a), _whole(b)), a.dtype)
    ),
    "not": lambda a: apply("not", apply("lt", a, 0)),
    **{op: lambda a, b, op=op: apply(op, apply("lt", a, 0), apply("le", b, 1)) for op in LOGIC[:3]},
}
PLAIN = [name for name, rule in RULES.items() if name not in COMPOSED and rule is not intervals.anything]


def _numbers(rng, dtype):
    info, shape = np.finfo(dtype), (3, COUNT)
    special = [0, -0.0, 1, -1, 2, 0.5, np.inf, -np.inf, info.max, -info.max, info.tiny, info.smallest_subnormal]
    signs = rng.choice([-1, 1, 1], shape)
    kinds = [
        rng.choice(special, shape),
        signs * 2.0 ** rng.uniform(info.minexp - 20, info.maxexp - 1, shape),
        signs * rng.uniform(0, 1.2, shape),
        signs * 2.0 ** rng.uniform(-4, 11, shape),
    ]
    return np.choose(rng.integers(0, 4, COUNT) ^ (rng.random(shape) < 0.2), kinds).astype(dtype)


def _ranges_with_a_value(rng, dtype):
    """A third are a few floats wide, where a function that is not correctly rounded may fail to be monotone."""
    numbers = _numbers(rng, dtype)
    with np.errstate(all="ignore"):
        close = numbers[0] * (1 + rng.integers(-3, 4, numbers.shape) * np.finfo(dtype).eps).astype(dtype)
    low, value, high = np.sort(np.where(rng.random(COUNT) < 1 / 3, close, numbers), 0)
    value = np.choose(rng.integers(0, 6, COUNT).clip(max=2), [low, high, value])
    has_nan = rng.random(COUNT) < 0.02
    return np.where(has_nan, np.nan, low), np.where(has_nan & (rng.random(COUNT) < 0.5), np.nan, value), high


def _outcomes(function, arity, dtype, device):
    """For each way of knowing the arguments: the value, and the fields of its range."""
    rng, name = np.random.default_rng(0), str(dtype).removeprefix("torch.")
    arrays = [torch.from_numpy(each).to(device) for _ in range(arity) for each in _ranges_with_a_value(rng, name)]
    leaves = [graph.array(slot, (ROW,), (), name) for slot in range(len(arrays))]

    def ways(low, value, high):
        size = apply("abs", value)
        stored = intervals.stored(low, high)
        return [(value, stored), (value, intervals.point(value)), (size, intervals.absolute(size, stored))]

    formulas = []
    for chosen in itertools.product(*(ways(*leaves[3 * at : 3 * at + 3]) for at in range(arity))):
        known, root = dict(chosen), function(*(node for node, _ in chosen))
        for node in graph.walk([root], lambda node, known=known: node not in known):
            known[node] = range_of(node, known) if node.args else intervals.point(node)
        formulas += [root, *known[root][:4]]
    problem, slots = pose([Dense((formula,)) for formula in formulas])
    place, extent = frameworks.inspect(arrays[0])[0], Extent((), COUNT, 1, ((),) * len(slots))
    results = [each[0].cpu().numpy() for each in place.fold(problem, extent, [arrays[at] for at in slots], place.gpu)]
    return [results[at : at + 5] for at in range(0, len(results), 5)]


def _assert_encloses(function, arity, dtype, device):
    for value, low, high, unsure, size in _outcomes(function, arity, dtype, device):
        is_inside = (low <= value) & (value <= high) & (np.abs(value) <= size)
        assert (is_inside | unsure).all(), [each[~(is_inside | unsure)][:3] for each in (low, value, high, size)]
        assert unsure.mean() < 0.97


@pytest.mark.parametrize("op", PLAIN)
def test_a_rule_encloses_its_op(op, dtype, device):
    if op in SINGLE_ONLY.split() and dtype == torch.float64:
        pytest.skip("float32 alone has it")

    def function(*args):
        # Its numerator is known to be far from both ends of the range.
        return apply(op, 3, args[1]) if op == "moderate_div" else apply(op, *args)

    _assert_encloses(function, 1 + (op in BINARY.split()), dtype, device)


@pytest.mark.parametrize("name", COMPOSED)
def test_rules_enclose_together(name, dtype, device):
    function = COMPOSED[name]
    _assert_encloses(function, function.__code__.co_argcount - len(function.__defaults__ or ()), dtype, device)


def test_a_wrong_rule_and_one_without_its_margin_are_caught(monkeypatch):
    monkeypatch.setitem(RULES, "cosh", intervals.monotone())
    monkeypatch.setitem(RULES, "erfc", intervals.monotone(falls=True, is_exact=True))
    for op in ("cosh", "erfc"):
        with pytest.raises(AssertionError):
            _assert_encloses(lambda a, op=op: apply(op, a), 1, torch.float32, "cpu")


def test_the_ops_without_a_bound_are_those_that_the_manual_lists():
    lowered_first = {"fixed_power", "rsqrt", "rsqrt_or_zero"}
    reach_kernels = {name for name, op in OPS.items() if not op.expansion} - lowered_first
    unbounded = {name for name in reach_kernels if RULES.get(name, intervals.anything) is intervals.anything}
    assert unbounded == {"tan", "lgamma", "nextafter", "integer_power", "truncated_quotient"}
