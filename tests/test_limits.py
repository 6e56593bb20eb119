"""Past each limit the refusal is quick and small, and just within it the numbers are right."""

import copy
import functools
import json
import pickle
import time
import tracemalloc

import numpy as np
import pytest
import torch
from support import assert_close

import kernfold as kf
from kernfold import _limits as limits
from kernfold.keops.numpy import Genred, KernelSolve, LazyTensor
from kernfold.lazy import bounds, translate
from kernfold.lazy.nested import Nested
from kernfold.lazy.traced import storage
from kernfold.torch import freeze

X, Y = np.random.default_rng(0).random((4, 3)), np.random.default_rng(1).random((5, 3))
ALIASES = ["x = Vi(3)", "y = Vj(3)"]
DENSE = X[:, None] * Y
LONG, WIDE = "over 500,000 operations long", "components: the limit is"


def summed(formula, aliases=ALIASES, **options):
    return Genred(formula, aliases, axis=1, **options)(X, Y)


def repeated(count, step, start):
    return functools.reduce(lambda each, _: step(each), range(count), start)


def product():
    return kf.rows(X) * kf.cols(Y)


def tensor():
    return LazyTensor(X[:, None]) * LazyTensor(Y[None])


def widened(width):
    return product()[..., :1].broadcast_to(4, 5, width)


def gradients(order, formula):
    return "Grad(" * order + formula + ",x,y)" * order


def shuffled(rounds, array):
    rng = np.random.default_rng(0)
    return repeated(rounds, lambda t: t[rng.permutation(20)] + t[rng.permutation(20)], array)


def stored(calls):
    step = ',[".__neg__",[{"use":0}],{},[0],{}]'
    return '{"kernfold":1,"tensors":1,"sizes":0,"calls":[["input",[{"tensor":0}],{},[],{}]' + step * (calls - 1) + "]}"


def reduced(lazy):
    return lazy.sum(1)


def past(words, attempt, make=None):
    """`attempt` is measured, on what `make` gives."""
    return (words, make, attempt) if make else (words, lambda: None, lambda _: attempt())


PAST = {
    "string length": past("10,000,000 characters", summed, lambda: "x*y".ljust(10**7 + 1)),
    "alias length": past("10,000,000 characters", lambda name: summed("x", [name]), lambda: "x" * 10**7 + "=Vi(3)"),
    "aliases": past("500,001 aliases", lambda aliases: summed("x", aliases), lambda: ["Vi(3)"] * 500_001),
    "alias digits": past("Cannot read alias", lambda: summed("x", [f"x = Vi({'9' * 5000})"])),
    "printed string": past("10,000,000 characters", lambda: repeated(40, lambda t: t * t + t, tensor()).formula),
    "brackets": past("500,000 deep", summed, lambda: "(" * 500_001 + "x" + ")" * 500_001),
    "calls": past("500,000 deep", summed, lambda: "Exp(" * 2_000_000),
    "signs": past(LONG, summed, lambda: "-" * 500_001 + "x"),
    "chain in a string": past(LONG, summed, lambda: "Exp(x" + "*y" * 4_000_000 + ")"),
    "derivatives": past("3,000 deep", summed, lambda: gradients(3001, "Exp(x)")),
    "growing derivatives": past(LONG, lambda: summed(gradients(40, "Sin(Exp(x)*Cos(x*y))/(x+y)"))),
    "chain": past(LONG, reduced, lambda: repeated(7813, kf.sin, widened(64))),
    "sliced chain": past(LONG, reduced, lambda: repeated(7813, kf.sin, widened(64))[1:]),
    "chain of tensors": past(LONG, reduced, lambda: repeated(7813, LazyTensor.sin, tensor()[0].one_hot(64))),
    "matrices": past(LONG, reduced, lambda: repeated(400, kf.inv, widened(64).reshape(4, 5, 8, 8))),
    "spline": past(LONG, lambda: summed("BSpline(Zero(10**9),Elem(x,0),10**8)")),
    "warping": past(LONG, lambda: summed("SoftDTW_SqDist(Zero(10**6),Zero(10**6),1)")),
    "shared operators": past("524,288 steps", lambda: repeated(40, lambda A: A @ A, kf.linalg.diag(X[:, 0]))),
    "unstack": past("1,000,000,000 parts", lambda: widened(10**9).unbind(-1)),
    "split": past("1,000,000,000 parts", lambda: np.split(widened(10**9), 10**9, -1)),
    "difference": past("order 1,000,000,000", lambda: np.diff(product(), 10**9)),
    "stack": past("join 500,001 arrays", lambda parts: kf.stack(parts, -1), lambda: [product()] * 500_001),
    "gather": past("500,001 runs", lambda: product()[..., np.zeros(500_001, int)]),
    "wide alias": past("declared as Vi", lambda: summed("x", ["x = Vi(1000000000)", "Vj(3)"])),
    "wider alias": past(WIDE, lambda: summed("x", [f"x = Vi({2**63})"])),
    "zeros": past(WIDE, lambda: summed("Zero(2**28+1)")),
    "one hot": past(WIDE, lambda: tensor()[0].one_hot(10**9).sum(1)),
    "native one hot": past(WIDE, lambda: kf.one_hot(kf.row_index(3), 10**30)),
    "k smallest": past(WIDE, lambda: summed("x|y", reduction_op="KMin", opt_arg=10**9)),
    "k of each component": past(WIDE, lambda: tensor().Kmin(10**8, 1)),
    "loop": past(WIDE, lambda: summed("Sum(Zero(2**36+1))")),
    "loops in loops": past(WIDE, lambda: summed("Sum(MatVecMult(Zero(10**12),Zero(10**6)))")),
    "tensor product": past(WIDE, lambda: summed("TensorDot(Zero(10**6),Zero(10**6),[10**6],[10**6],[],[])")),
    "table": past(WIDE, lambda: widened(10**9).cumsum(-1).sum((1, 2))),
    "doubling": past(WIDE, lambda: repeated(100, lambda t: kf.concat([t, t], -1), product())),
    "squaring": past(WIDE, lambda: repeated(100, lambda t: t.tensorprod(t), tensor())),
    "outer product": past(WIDE, lambda: widened(2**32)[..., None] * widened(2**32)[..., None, :]),
    "repeats": past(WIDE, lambda: widened(2**63 - 1)[..., None].broadcast_to(4, 5, 2**63 - 1, 2)),
    "trace": past(WIDE, lambda: (v := LazyTensor((0, 10**9, 0))).trace_operator(v)),
    "points": past("the limit is", lambda: kf.row_index(2**63)),
    "batches": past("batches", lambda: product().broadcast_to(10**9, 4, 5, 3)[5]),
    "axes": past("up to 10,000", lambda: kf.asarray(X, trailing=10**9)),
    "stored calls": past("over 1,000,000 calls", storage.read, lambda: stored(10**6 + 1)),
    "stored nesting": past("nested too deeply", storage.read, lambda: "[" * 10**7),
    "stored argument": past(
        "nested too deeply", storage.read, lambda: stored(1).replace('{"tensor":0}', "[" * 65 + "]" * 65)
    ),
}
# The input takes seconds or hundreds of megabytes, or tracing the memory does.
PAST_WHEN_LARGE = {
    "shared slices": past("16,000 ways", reduced, lambda: shuffled(40, kf.rows(np.arange(20.0)))),
    "scalar chain": past(LONG, reduced, lambda: repeated(500_001, kf.sin, kf.rows(X[:, 0]))),
    "scalar chain of tensors": past(LONG, reduced, lambda: repeated(500_001, LazyTensor.sin, tensor()[0])),
    "stored length": past("268,435,456 characters", storage.read, lambda: stored(1).ljust(2**28 + 1)),
}
CASES = [pytest.param(*case, id=name) for name, case in PAST.items()]
CASES += [pytest.param(*case, id=name, marks=pytest.mark.full) for name, case in PAST_WHEN_LARGE.items()]


@pytest.fixture(autouse=True)
def _nothing_has_passed():
    bounds._passed.clear()


@pytest.mark.parametrize(("words", "make", "attempt"), CASES)
def test_a_refusal_is_quick(words, make, attempt):
    given, start = make(), time.thread_time()
    with pytest.raises(ValueError, match=words) as caught:
        attempt(given)
    # Each takes under a second on an idle machine, and without its check from ten seconds to for ever.
    assert time.thread_time() - start < 4
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize(("words", "make", "attempt"), CASES)
def test_a_refusal_takes_little_memory(words, make, attempt):
    given = make()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=words):
            attempt(given)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_a_long_name_is_cut_short():
    with pytest.raises(NameError, match=r"'\.\.\.") as caught:
        summed("ab" * 10**6, ["ba" * 10**6 + " = Vi(3)"])
    assert len(str(caught.value)) < 500


def test_a_bushy_formula_is_refused_before_any_node_is_made(monkeypatch):
    parts = [widened(64) * float(at) for at in range(4096)]
    while len(parts) > 1:
        parts = [left + right for left, right in zip(parts[::2], parts[1::2], strict=True)]
    monkeypatch.setattr(translate, "lower", None)
    with pytest.raises(ValueError, match=LONG):
        parts[0].sum(1)


@pytest.mark.parametrize("rows", [slice(None), slice(1, None)], ids=["whole", "sliced"])
def test_a_formula_is_counted_though_another_of_as_many_terms_has_passed(rows, monkeypatch):
    small, large = (repeated(400, step, widened(n * n).reshape(4, 5, n, n)) for step, n in [(kf.sin, 2), (kf.inv, 8)])
    small[rows].sum(1)
    monkeypatch.setattr(translate, "lower", None)
    with pytest.raises(ValueError, match=LONG):
        large[rows].sum(1)


def test_a_warm_call_counts_nothing(monkeypatch):
    lazy = repeated(300, kf.sin, kf.rows(X[:, 0]))
    lazy.sum(1)
    monkeypatch.setattr(limits, "check_size", None)
    assert_close(lazy.sum(1), repeated(300, np.sin, X[:, 0]))


@pytest.mark.parametrize("route", ["native", "tensor", "string"])
def test_the_last_operation_that_fits(route, monkeypatch):
    """The three components of x, y, their product and each sine count."""
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 3 * 303)

    def total(count):
        if route == "string":
            return summed("Sin(" * count + "x*y" + ")" * count)
        return repeated(count, lambda t: t.sin(), product() if route == "native" else tensor()).sum(1)

    assert_close(total(300), repeated(300, np.sin, DENSE).sum(1))
    with pytest.raises(ValueError, match="over 909 operations"):
        total(301)


@pytest.mark.parametrize("route", ["native", "tensor"])
def test_what_is_written_twice_or_never_read_does_not_count(route, monkeypatch):
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 500)
    start = product() if route == "native" else tensor()
    again = sum(repeated(50, lambda t: t.sin(), start) for _ in range(20))
    assert_close(again.sum(1), 20 * repeated(50, np.sin, DENSE).sum(1))
    first = repeated(300, lambda t: t.sin(), start)[:, :, :1]
    assert_close(first.sum(1), repeated(300, np.sin, DENSE)[..., :1].sum(1))


def test_the_longest_string():
    assert_close(summed("x*y".rjust(10**7)), DENSE.sum(1))


def test_a_string_that_repeats_itself_may_have_more_signs_than_operations(monkeypatch):
    lazy, dense = (repeated(7, lambda t: t * t - t, each) for each in (tensor(), DENSE))
    monkeypatch.setattr(limits, "MOST_OPERATIONS", 100)
    assert lazy.formula.count("*") > 1000
    assert_close(summed(lazy.formula, []), dense.sum(1))


@pytest.mark.parametrize("depth", [2000, pytest.param(500_000, marks=pytest.mark.full)])
def test_the_deepest_brackets(depth, monkeypatch):
    monkeypatch.setattr(limits, "DEEPEST", depth)
    assert_close(summed("(" * depth + "x*y" + ")" * depth), DENSE.sum(1))
    with pytest.raises(ValueError, match="deep"):
        summed("(" * depth + "(x*y)" + ")" * depth)


@pytest.mark.parametrize("order", [40, pytest.param(3000, marks=pytest.mark.full)])
def test_the_deepest_derivative(order, monkeypatch):
    monkeypatch.setattr(limits, "DEEPEST_DERIVATIVE", order)
    # Those side by side do not add up.
    got = summed("Grad(" * order + "Exp(x)" + ",x,y/y)" * order + "+Grad(x*x,x,y)")
    assert_close(got, (np.exp(X[:, None]) + 2 * DENSE).sum(1))


def test_a_high_derivative_that_will_fit_is_taken(monkeypatch):
    monkeypatch.setattr(bounds, "_FEWEST_TO_FORESEE", 0)
    hermite = np.polynomial.hermite.hermval(X, [0] * 8 + [1])
    assert_close(summed(gradients(8, "Exp(-x*x)")), hermite * np.exp(-X * X) * (Y**8).sum(0), 1e-9)


def test_the_most_slices(monkeypatch):
    points = np.arange(20.0)
    monkeypatch.setattr(limits, "MOST_SLICES", 16)
    assert_close(shuffled(4, kf.rows(points)).sum(1), shuffled(4, points))
    with pytest.raises(ValueError, match="16 ways"):
        shuffled(5, kf.rows(points)).sum(1)
    monkeypatch.setattr(limits, "MOST_COPIES", 100)
    assert_close(np.diff(kf.rows(points**5), 5, axis=0).sum(1), np.diff(points**5, 5))
    with pytest.raises(ValueError, match="copy over 100"):
        np.diff(kf.rows(points), 12, axis=0).sum(1)


def test_the_widest_value_can_be_sliced():
    assert_close(widened(2**63 - 1)[..., 2**62].sum(1), DENSE[..., 0].sum(1))
    assert_close(summed("Elem(Zero(2**63-1),2**62)+Elem(OneHot(1,10**15),1)"), np.full((4, 1), 5.0))


def test_the_widest_results_tables_and_loops(monkeypatch):
    monkeypatch.setattr(limits, "WIDEST_STORED", 1000)
    monkeypatch.setattr(limits, "WIDEST_COMPUTED", 2000)
    first = DENSE[..., :1].sum(1)
    cases = [
        (1000, lambda width: widened(width).sum(1), first.repeat(1000, 1)),
        (2000, lambda width: widened(width).sum((1, 2)), 2000 * first[:, 0]),
        (1000, lambda width: kf.concat([widened(width - 1), widened(1)], -1).sum((1, 2)), 1000 * first[:, 0]),
        (1000, lambda k: summed("x|y", reduction_op="KMin", opt_arg=k)[:, :5], np.sort(DENSE.sum(-1))),
    ]
    for most, compute, want in cases:
        assert_close(compute(most), want)
        with pytest.raises(ValueError, match=WIDE):
            compute(most + 1)


def test_integers_that_size_nothing_may_be_huge():
    assert_close(summed("Pow(x,10**200)+ClampInt(x*y,0,10**200)+Round(x,308)-x"), DENSE.sum(1))
    assert_close(summed(f"TensorDot(x,y,[{'1,' * 48}3],[3],[],[])"), np.outer(X, Y.sum(0)).reshape(4, 9))


def test_a_shared_wide_value_that_is_permuted_stays_linear():
    def step(t):
        return (t + t.reshape(4, 5, 4, 25).swapaxes(-1, -2).reshape(4, 5, 100)) / 2

    x, y = np.tile(X, 34)[:, :100], np.tile(Y, 34)[:, :100]
    lazy = repeated(14, step, kf.rows(x) * kf.cols(y))
    assert len(kf.explain(lazy, 1, source=True)) < 500_000
    assert_close(lazy.sum(1), repeated(14, step, x[:, None] * y).sum(1))


def test_operators_nest_without_recursion():
    d, one = X[:, 0] * (0.5 + 0.5j), np.ones(4)
    D, identity = kf.linalg.diag(d), kf.linalg.diag(one)
    A, want = repeated(1200, lambda A: (D @ A) * 0.5 + identity, D), repeated(1200, lambda a: d * a * 0.5 + one, d)
    assert_close(A @ X, want[:, None] * X)
    assert_close(A.mH @ X, want.conj()[:, None] * X)
    assert (len(A.arrays()), A.entries, len([*A.summands()])) == (2, 4 * 2401, 2)
    power = repeated(1200, lambda A: A @ identity, D)
    assert power.is_diagonal
    assert_close(power.own_diagonal(None), d)


def test_blocks_nest_without_recursion():
    d, corner = X[:, 0] * (0.5 + 0.5j), X[:1, :1]
    A = repeated(1200, lambda A: kf.linalg.block([[A]]) * 1.001, kf.linalg.diag(d))
    A = kf.linalg.block([[A, None], [None, corner]])
    want = np.append(d * 1.001**1200, corner)[:, None]
    assert_close(A @ Y, want * Y)
    assert_close(A.mH @ Y, want.conj() * Y)
    assert (len(A.arrays()), A.entries) == (2, 5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda A: pickle.loads(pickle.dumps(A))], ids=["copy", "pickle"])
def test_deep_operators_and_operators_of_deep_formulas_are_copied(clone):
    x = X[:, 0].copy()
    K = repeated(400, kf.sin, kf.rows(x) * kf.cols(x))
    D = kf.linalg.diag(x)
    A = repeated(1200, lambda A: kf.linalg.block([[D @ A]]) * 0.5 + D, D) + K @ D
    want = np.diag(repeated(1200, lambda a: x * a * 0.5 + x, x)) + repeated(400, np.sin, np.outer(x, x)) * x
    twin = clone(A)
    x[:] = 0
    assert_close(twin @ X, want @ X)
    assert len(twin.arrays()) == len(A.arrays())


def test_a_formula_that_many_operators_share_is_walked_once():
    K = repeated(2000, kf.sin, kf.rows(X[:, 0]) * kf.cols(X[:, 0]))
    A, start = repeated(3000, lambda A: A @ K, K), time.thread_time()
    data = pickle.dumps(A)
    # It takes a twentieth of a second, and ten seconds with a walk for each operator.
    assert time.thread_time() - start < 2
    assert pickle.loads(data).entries == 3001 * 16


def test_an_operator_that_was_pickled_part_by_part_opens(monkeypatch):
    K = kf.rows(X[:, 0]) * kf.cols(X[:, 0])
    with monkeypatch.context() as patch:
        patch.delattr(Nested, "__reduce__")
        data = pickle.dumps(kf.linalg.block([[K @ K * 2 + K]]))
    assert b"_rebuilt" not in data and b"_rebuilt" in pickle.dumps(K @ K)
    dense = np.outer(X[:, 0], X[:, 0])
    assert_close(pickle.loads(data) @ X, (dense @ dense * 2 + dense) @ X)


def test_what_could_not_be_read_is_not_stored(monkeypatch):
    def function(x):
        return kf.rows(x).sin().sum(1)

    monkeypatch.setattr(limits, "MOST_STORED_CALLS", 5)
    assert_close(freeze(function)(torch.from_numpy(X)), np.sin(X))
    with pytest.raises(ValueError, match=r"Cannot store.*over 5 calls"):
        freeze(lambda x: function(x * 2))
    with pytest.raises(ValueError, match=r"Cannot load.*over 5 calls"):
        storage.read(json.dumps(json.loads(stored(6)), indent=1))


def test_a_stored_formula_meets_the_limits_of_any_other():
    with pytest.raises(ValueError, match=WIDE):
        freeze(lambda x: kf.one_hot(kf.rows(x), 10**9).sum(1))(torch.arange(3))


@pytest.mark.parametrize("names", [("secret_a", "secret_b", "secret_c"), ("define", "__global__", "λ")])
@pytest.mark.parametrize("kind", ["sum", "solve"])
def test_names_never_reach_generated_source(kind, names, launches):
    def run(x, y, b):
        launches.clear()
        formula, aliases = f"Exp(-SqDist({x},{y}))*{b}", [f"{x} = Vi(3)", f"{y} = Vj(3)", f"{b} = Vj(3)"]
        gauss = np.exp(-((X[:, None] - X) ** 2).sum(-1))
        if kind == "sum":
            assert_close(Genred(formula, aliases, axis=1)(X, X, X), gauss @ X)
        else:
            got = KernelSolve(formula, aliases, b, axis=1)(X, X, X, alpha=1.0, eps=1e-12)
            assert_close(got, np.linalg.solve(gauss + np.eye(4), X), 1e-9)
        assert launches
        # A problem is all that any back end is given.
        return {(repr(launch.problem), launch.source()) for launch in set(launches)}

    sources = run(*names)
    assert sources == run("x", "y", "b")
    assert not any("secret" in text for each in sources for text in each)


@pytest.mark.parametrize(("name", "key"), [(".astype", "dtype"), (".sum", "acc_dtype"), (".sum", "device")])
def test_strings_in_a_stored_formula_never_reach_generated_source(name, key, launches):
    calls = [["rows", [{"tensor": 0}], {}, [], {}], [name, [{"use": 0}], {key: "secret"}, [0], {}]]
    with pytest.raises((TypeError, ValueError), match="secret"):
        torch.ops.kernfold.replay(json.dumps(json.loads(stored(1)) | {"calls": calls}), [torch.ones(3)], [])
    assert not launches
