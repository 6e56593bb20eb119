import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pykeops.numpy import Genred, generic_argkmin, generic_argmin, generic_logsumexp, generic_sum
from support import assert_close

ALIASES = ["x = Vi(3)", "y = Vj(3)"]
X, Y = np.random.default_rng(0).random((4, 3)) + 1, np.random.default_rng(1).random((5, 3)) + 1


def summed(formula, aliases=ALIASES, args=(X, Y)):
    return Genred(formula, aliases, axis=1)(*args)


def dense(text):
    return np.broadcast_to(eval(text, {"x": X[:, None], "y": Y[None]}), (4, 5, 3)).sum(1)


EXPRESSIONS = st.recursive(
    st.sampled_from(["x", "y", "2", "3", "x**2", "y ** -1", "x**2**1", "y**(1+1)"]),
    lambda inner: st.one_of(
        st.builds("{}{}{}".format, inner, st.sampled_from(["+", " - ", "*", "-", "*-"]), inner),
        st.builds("{}/{}".format, inner, st.sampled_from(["x", "y**2", "3", "-y"])),
        st.builds("({})".format, inner),
        st.builds("-{}".format, inner),
    ),
    max_leaves=10,
)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(EXPRESSIONS)
def test_operators_bind_as_in_python(text):
    assert_close(summed(f"{text}+x-x"), dense(text), 1e-9)


def test_the_dot_product_binds_between_sums_and_comparisons():
    want = ((X[:, None] + Y) * X[:, None]).sum(-1) > 4 * (Y * Y).sum(-1) - 14
    assert 0 < want.mean() < 1
    assert_close(summed("x+y|x > 4*(y|y) - 14"), want.sum(1, keepdims=True) * 1.0)


@pytest.mark.parametrize(
    ("formula", "aliases", "args"),
    [
        ("x*y", ["y = Vj(1,3)", " x=Vi ( 0 , 3 ) "], (X, Y)),
        ("x*Var(1,3,1)", ["x = Vi(3)"], (X, Y)),
        ("Var(0,3,0)*Var(1,3,1)", [], (X, Y)),
        ("Var(1,3,0)*y", ["y = Var(0,3,1)", "Vi(3)"], (Y, X)),
        ("Exp*Sum", ["Exp = Vi(3)", "Sum = Vj(3)"], (X, Y)),
        ("Mult(\n x_1,\ty , )", ("x_1 = Vx(3)", "y = Vy(3)"), (X, Y)),
        ("x*y", ["x = Vi(0,3)", "y = Vj(2,3)"], (X, X[0], Y)),
    ],
)
def test_ways_to_declare_arguments(formula, aliases, args):
    assert_close(summed(formula, aliases, args), dense("x*y"))


def test_an_argument_that_is_not_read_still_sets_a_size():
    assert_close(summed("x"), 5 * X)
    assert_close(summed("IntCst(2)"), np.full((4, 1), 10.0))


def test_long_and_deep_formulas_take_no_recursion():
    assert_close(summed("(" * 5000 + "x" + ")" * 5000 + "*y"), dense("x*y"))
    assert_close(summed("Minus(" * 3000 + "x" + ")" * 3000 + "+y" * 1500), dense("x+1500*y"))


@pytest.mark.parametrize(
    ("formula", "error", "position", "words"),
    [
        ("Epx(x)", NameError, 0, "nearest known one is 'Exp'"),
        ("x + sqdist(x,y)", NameError, 4, "'SqDist'"),
        ("x*yy", NameError, 2, "nearest known one is 'y'"),
        ("__import__('os').getcwd()", NameError, 0, "Unknown name"),
        ("x.__class__", ValueError, 1, "Expected an operator"),
        ("x*0.5", ValueError, 2, "RatCst"),
        ("x*1e3", ValueError, 2, "RatCst"),
        ("x==y", ValueError, 1, "Equal"),
        ("x!=y", ValueError, 1, "NotEqual"),
        ("x^2", ValueError, 1, "Powf"),
        ("x**y", ValueError, 1, "Powf"),
        ("x<y<x", ValueError, 3, "chained"),
        ("Exp(x", ValueError, 3, "never closed"),
        ("x)", ValueError, 1, "closes nothing"),
        ("Exp(x]", ValueError, 5, "closes nothing"),
        ("x+", ValueError, 2, "missing"),
        ("", ValueError, 0, "missing"),
        ("x,y", ValueError, 1, "Expected an operator"),
        ("(x,y)", ValueError, 0, "no formula"),
        ("x(y)", ValueError, 1, "hides"),
        ("Exp+x", ValueError, 0, "is a function"),
        ("x+Exp(x,y)", ValueError, 2, "takes 1 argument"),
        ("Elem(x,y)", ValueError, 0, "must be an integer"),
        ("Exp([1])", ValueError, 0, "must be a formula"),
        ("x+Concat(x,y)", ValueError, 1, "Add of vectors of sizes 3, 6"),
        ("Extract(x,2,2)", ValueError, 0, "between 0 and 2"),
        ("IntInv(0)", ValueError, 0, "divides by 0"),
        ("Var(0,3,5)", ValueError, 0, "no variable"),
        ("ComplexAbs(x)", ValueError, 0, "even"),
        ("TensorDot(x,y,[3],[3],[0],[1])", ValueError, 0, "must exist"),
        ("Kron(x,y,[2],[3])", ValueError, 0, "as many entries"),
    ],
)
def test_a_fault_is_located_at_the_first_call(formula, error, position, words):
    reduction = Genred(formula, ALIASES)
    with pytest.raises(error, match=f"At position {position} of") as caught:
        reduction(X, Y)
    assert words in str(caught.value)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*"xy2()[],+-*/|<", "**", "Exp(", "Elem(", "Kron(", "9" * 200]), max_size=9))
def test_any_string_parses_or_is_located(pieces):
    from kernfold.keops._core.aliases import parse_aliases
    from kernfold.keops._core.parser import parse

    try:
        assert parse("".join(pieces), parse_aliases(ALIASES)[0]).dim in (1, 3)
    except (ValueError, NameError) as error:
        assert "At position" in str(error)


@pytest.mark.parametrize(
    ("alias", "words"),
    [("x: Vi(3)", "Cannot read"), ("x = VI(3)", "nearest known one is 'Vi'"), ("x = Var(3)", "must be"), (3, "Cannot")],
)
def test_a_bad_alias_is_named(alias, words):
    with pytest.raises(ValueError, match=words):
        summed("x", [alias], [X])


def test_the_generic_functions_take_their_axis_from_the_output():
    products = X @ Y.T
    assert_close(generic_sum("x|y", "a = Vi(1)", *ALIASES)(X, Y), products.sum(1)[:, None])
    assert_close(generic_logsumexp("x|y", "a = Vj(1)", *ALIASES)(X, Y), np.log(np.exp(products).sum(0))[:, None])
    assert_close(generic_argmin("x|y", "Vj(1)", *ALIASES)(X, Y), products.argmin(0)[:, None])
    assert_close(generic_argkmin("x|y", "a = Vi(2)", *ALIASES)(X, Y), products.argsort(1)[:, :2])
    with pytest.raises(ValueError, match="indexed by i or by j"):
        generic_sum("x|y", "a = Pm(1)", *ALIASES)


def test_a_genred_pickles_after_it_has_run():
    reduction = Genred("x|y", ALIASES, "KMin", 1, opt_arg=2)
    assert_close(pickle.loads(pickle.dumps(reduction))(X, Y), reduction(X, Y))
    assert_close(pickle.loads(pickle.dumps(reduction))(X, Y), np.sort(X @ Y.T)[:, :2])
