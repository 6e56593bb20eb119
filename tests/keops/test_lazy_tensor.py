"""Building a LazyTensor, its attributes, and its reductions."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pykeops
import pytest
import torch
from pykeops.torch import ComplexLazyTensor, Genred, LazyTensor, Pm, Vi, Vj
from support import INF, NAN, assert_close, assert_same_derivatives, clouds, dense_sqdist, exact, random

X, Y = clouds(4, 5)


@pytest.mark.parametrize(
    ("given", "shape", "ni", "nj", "batch", "axis", "dtype"),
    [
        ((X[:, None],), (4, 1, 3), 4, None, None, 0, "float64"),
        ((Y[None].float(),), (1, 5, 3), None, 5, None, 1, "float32"),
        ((X[:1, None],), (1, 1, 3), None, None, None, 2, "float64"),
        ((X.view(2, 2, 1, 3),), (2, 2, 1, 3), 2, None, (2,), 0, "float64"),
        ((X.view(4, 3, 1, 1, 1),), (4, 3, 1, 1), None, None, (4, 3), 2, "float64"),
        ((X[:1], 1), (1, 1, 3), None, 1, None, 1, "float64"),
        ((X[0],), (1, 1, 3), None, None, None, 2, "float64"),
        ((X[0, 0],), (1, 1), None, None, None, 2, "float64"),
        (([1, 2.5],), (1, 1, 2), None, None, None, 2, None),
        ((3,), (1, 1), None, None, None, 2, None),
        (((0, 6, 1),), (1, 1, 6), None, None, None, 1, None),
    ],
)
def test_attributes(given, shape, ni, nj, batch, axis, dtype):
    lazy = LazyTensor(*given)
    assert (lazy.shape, lazy.ni, lazy.nj, lazy.batchdims, lazy.axis, lazy.dtype) == (shape, ni, nj, batch, axis, dtype)
    assert lazy.nbatchdims == len(batch or ()) == lazy.dim() - 3 and not lazy.is_complex
    assert lazy._shape == (*shape[: lazy.dim() - 1], lazy.ndim) and lazy.exp().axis is None
    assert (lazy.t().ni, lazy.T.nj) == (nj, ni)


def test_complex_attributes():
    z = LazyTensor(random(4, 1, 2, dtype=torch.complex64))
    assert (type(z), z.shape, z._shape, z.ndim, z.dtype) == (ComplexLazyTensor, (4, 1, 2), (4, 1, 4), 4, "complex64")
    assert (type(z.real), z.real.dtype, z.sum(-1).shape) == (LazyTensor, "float32", (4, 1))
    assert all(type(each) is ComplexLazyTensor for each in (LazyTensor(1j), LazyTensor([1, 1j]), 1j * Vi(X)))
    assert isinstance(z, pykeops.common.lazy_tensor.ComplexGenericLazyTensor)
    with pytest.raises(TypeError, match="does not take complex"):
        z.relu()
    w = random(5, 2, dtype=torch.complex128)
    assert_close((LazyTensor((0, 4, 1), is_complex=True) * [1j, 2]).sum(1)(w), w.sum(0)[None] * torch.tensor([1j, 2]))


def test_it_is_true_and_has_no_hash_or_length():
    lazy = Vi(X)
    assert lazy and lazy.__GenericLazyTensor__ and lazy not in [None]
    assert (
        lazy + 0 is lazy
        and 0 + lazy is lazy
        and lazy * 1.0 is lazy
        and lazy / 1 is lazy
        and type(lazy * 0) is LazyTensor
    )
    for function in (hash, len, lambda k: 2**k):
        with pytest.raises(TypeError):
            function(lazy)


def test_the_formula_string_and_the_variables_give_the_same_result():
    lazy = ((LazyTensor(X[:, None]) - Vj(Y)).square().sum() * 0.3 + Vj(X).t()[1] * 2 * [1.0, 2.0]).exp() / Pm(Y[0, :2])
    args = [torch.as_tensor(each, dtype=torch.float64) for each in lazy.variables]
    assert_close(Genred(lazy.formula, [], axis=1)(*args), lazy.sum(1))
    assert str(Vi(X) - Vj(Y)) == "KeOps LazyTensor\n    formula: (Var(0,3,0) - Var(1,3,1))\n    shape: (4, 5, 3)"
    assert (Vi(X) * Vi(1, 3).t()).symbolic_variables == ((1, 3, 1),)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: LazyTensor(X), "needs axis=0"),
        (lambda: Vi(X) + X, "needs axis=0"),
        (lambda: Vi(X[:, None]), "Leave the axis out"),
        (lambda: LazyTensor(X.view(2, 2, 3)), "cannot be a variable"),
        (lambda: Vi(X[0]), "is a parameter"),
        (lambda: Vi(2.0), "is a parameter"),
        (lambda: Vi(X.long()), "cannot hold torch.int64"),
        (lambda: Vi(X.numpy()), "cannot be a ndarray"),
        (lambda: Vi(X) * pykeops.numpy.Vi(X.numpy()), "Use one kind"),
        (lambda: LazyTensor([[1.0]]), "numbers, and nothing else"),
        (lambda: LazyTensor((0, 3)), "position, size, category"),
        (lambda: Vi(X) * Vj(Y.float()), "dtypes float64 and float32"),
        (lambda: Vi(X) * Vi(Y), "4 and 5 points along i"),
        (lambda: Vi(X) * Vi(X[:1]), "4 and 1 points along i"),
        (lambda: LazyTensor(X.view(4, 1, 1, 3)) * LazyTensor(Y.view(5, 1, 1, 3)), "batch axes"),
        (lambda: Vi(X) * Vj(Y[:, :2]), "sizes 3, 2"),
        (lambda: Vi(X) | Vj(Y[:, :1]), "must match"),
        (lambda: Vi(X) ** X[0], "exponent"),
        (lambda: Vi(X)[-1], "between 0 and 2"),
        (lambda: Vi(X)[::2], "step"),
        (lambda: Vi(X)[:2, :, 0], "Only the last"),
        (lambda: Vi(X).norm(0), "last axis"),
        (lambda: LazyTensor.concatenate([Vi(X), Vj(Y)]), "tuple"),
        (lambda: Vi(X).one_hot(3), "scalar"),
        (lambda: Vi(X).sum(-2), "Pass axis=0"),
        (lambda: Vi(X).logsumexp(1), "scalar formula"),
        (lambda: Vi(X).Kmin(0, 1), "integer from 1"),
        (lambda: Vi(X) @ Y, "scalar for each pair"),
        (lambda: (Vi(X) | Vj(Y)) @ X, r"product of shapes \(4, 5\) and \(4, 3\)"),
        (lambda: Vi(X)(Y), "Reduce this"),
        (lambda: Vi(X).sum(1, call=False) + 1, "no more operations"),
        (lambda: Vi(0, 3).sum(1)(X, X), "takes 1 array"),
        (lambda: (Vi(0, 3) * Vi(0, 1)).sum(1), "its own position"),
    ],
)
def test_refusals(build, words):
    with pytest.raises(ValueError, match=words):
        build()


def test_raw_operands_take_the_formulas_dtype_and_device(device):
    x = random(4, 2, device=device)
    lazy = (LazyTensor([0.1, 0.2]).exp() * LazyTensor(0.3) + np.float32(0.5) * Vi(x) / np.int64(3)).concat(
        LazyTensor(1)
    )
    want = torch.tensor([0.1, 0.2], dtype=x.dtype).exp() * 0.3 + exact(x) / 6
    assert_close((torch.nn.Parameter(x[0, :1]) * lazy).sum(1), x[0, 0].item() * torch.cat([want, want[:, :1] ** 0], 1))
    assert_close(LazyTensor([1.0, 2.0]).sum(1)(), torch.tensor([[1.0, 2.0]]))


def test_numpy_integers_take_the_formulas_dtype():
    labels, y = np.arange(4)[:, None], Y.float().numpy()
    got = (np.ones(3, np.float32) * pykeops.numpy.Vi(labels) * pykeops.numpy.Vj(y)).sum(1)
    assert got.dtype == np.float32
    assert_close(got, labels * y.sum(0))


def test_arrays_are_read_at_the_reduction():
    x = X.clone()
    lazy = LazyTensor(x[:, None]) * Vj(Y)
    lazy.sum(1)
    x += 1
    assert_close(lazy.sum(1), x * Y.sum(0))


def test_formulas_that_differ_in_one_detail_are_not_confused():
    x, y = Vi(X[:, :1]), Vj(Y[:, :1])
    a, b, other = X[:, :1], Y[:, :1].T, X[:, 1:2]
    for s, t in [(2.0, 3.0), (3.0, 3.0), (-0.5, 2)]:
        assert_close((x * s + y / t).sum(1), (a * s + b / t).sum(1, True))
        assert_close(((x + y) ** t + s * 1j).sum(1), ((a + b) ** t + s * 1j).sum(1, True))
        assert_close((x * y * LazyTensor(s)).sum(1), (a * b * s).sum(1, True))
    assert_close((Vi(a) * Vi(a) * y).sum(1), (a * a * b).sum(1, True))
    assert_close((Vi(a) * Vi(other) * y).sum(1), (a * other * b).sum(1, True))
    assert_close((x - y).sum(1), -(y - x).sum(1))
    assert_close(x.sumsoftmaxweight(x, 0), (a.softmax(0) * a).sum(0, True))
    assert_close(x.sumsoftmaxweight(Vi(other), 0), (a.softmax(0) * other).sum(0, True))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("batch", "width"), [((), 1), ((2, 1), 2)])
def test_every_reduction(axis, batch, width, device):
    x, y = (
        random(*batch, 6, 1, width, device=device, grad=True),
        random(*batch[::-1], 1, 7, width, seed=1, device=device),
    )
    lazy, dense, at = (LazyTensor(x) - LazyTensor(y)).sin(), (exact(x) - exact(y)).sin(), len(batch) + axis
    values, indices = (each.movedim(at, -2) for each in dense.sort(dim=at))
    smallest = values[..., :3, :].squeeze(-1), indices[..., :3, :].squeeze(-1)
    wanted = {"sum": dense.sum(at), "min_argmin": dense.min(at), "max_argmax": dense.max(at), "Kmin_argKmin": smallest}
    for name, want in [*wanted.items()][1:]:
        wanted |= dict(zip(name.split("_"), want, strict=True))
    for name, want in wanted.items():
        options = {"K": 3} if "K" in name else {}
        for got in (getattr(lazy, name)(dim=at, **options), getattr(lazy, f"{name}_reduction")(axis=at, **options)):
            for part, wanted_part in zip(*(v if isinstance(v, tuple) else [v] for v in (got, want)), strict=True):
                assert part.dtype == wanted_part.dtype and part.device == x.device
                assert_same_derivatives(part, wanted_part, [x], order=part.is_floating_point())
    score, growth = lazy.sum(-1), dense.sum(-1, True).exp()
    assert_same_derivatives(score.logsumexp(at), growth.sum(at).log(), [x], 2)
    assert_same_derivatives(score.logsumexp(at, weight=lazy + 2), (growth * (dense + 2)).sum(at).log(), [x])
    assert_same_derivatives(score.sumsoftmaxweight(lazy, at), (growth * dense).sum(at) / growth.sum(at), [x], 2)


def test_the_raw_sums_of_exponentials(device):
    x, y = clouds(4, 5, device=device, grad=True)
    score = exact(x) @ exact(y).T
    largest = score.amax(1, True)
    growth = (score - largest).exp()
    for name, weight, want in [
        ("Max_SumShiftExp", None, torch.cat([largest, growth.sum(1, True)], 1)),
        ("Max_SumShiftExpWeight", "y", torch.cat([largest, growth @ exact(y)], 1)),
        ("LogSumExpWeight", "y", (score.exp() @ exact(y)).log()),
    ]:
        got = Genred("x|y", ["x = Vi(3)", "y = Vj(3)"], name, 1, formula2=weight)(x, y)
        assert_same_derivatives(got, want, [x, y])


def test_reductions_over_too_few_terms(device):
    x, y = clouds(2, 2, 1, device=device)
    values, indices = (Vi(x) * Vj(y)).Kmin_argKmin(3, 1)
    assert_close(values, torch.cat([(x * y.T).sort().values, x + INF], 1))
    assert indices[:, 2].tolist() == [0, 0] and indices[:, :2].equal((x * y.T).argsort())
    nothing = Vi(x) * Vj(y[:0])
    got = [nothing.min(1), nothing.max(1), nothing.logsumexp(1), nothing.sumsoftmaxweight(1, 1), nothing.Kmin(1, 1)]
    assert_close(torch.cat(got, 1), [[INF, -INF, -INF, NAN, INF]] * 2)
    with pytest.raises(ValueError, match="empty axis"):
        nothing.argmin(1)


def test_products(device):
    (x, y), v = clouds(4, 5, device=device), random(2, 5, 3, device=device)
    lazy, dense = Vi(x).sqdist(Vj(y)), dense_sqdist(x, y).to(device)
    for each in (v, v[0], v[0, :, 0]):
        assert_close(lazy @ each, dense @ each)
    assert_close(lazy.rmatvec(x[:, 0]), dense.T @ x[:, 0])
    assert_close(Vi(x[:, :1]) @ v[0], x[:, :1] * v[0].sum(0))
    assert_close(Vi(x).sqdist(Vj(y[:1])) @ v[:, :1], dense[:, :1] @ v[:, :1])


def test_a_deferred_reduction_takes_its_symbolic_arrays_in_order(device):
    x, y = clouds(4, 5, device=device)
    later = (Vj(1, 3) * Pm(0, 1) * Vi(x)).t().sum(0)
    assert type(later) is LazyTensor and "reduction: Sum" in str(later)
    assert_close(later(y[0, :1], y), y[0, 0] * x * y.sum(0))
    assert_close(later(x[:2, :1], y[None]), x[:2, :1, None] * x * y.sum(0))


def test_set_attributes_pass_to_derived_formulas():
    lazy = Vi(X)
    lazy.backend, lazy.batchdims = "CPU", (2,)
    derived = (Vj(Y) * lazy).exp().t()
    assert (derived.backend, derived.shape) == ("CPU", (2, 5, 4, 3))
    assert_close(derived.sum(1), (X[:, None] * Y).exp().sum(1).expand(2, 4, 3))
    other = Vj(Y)
    other.backend = "GPU"
    with pytest.raises(ValueError, match="backends"):
        lazy + other


def test_shared_parts_cost_no_more_than_once():
    lazy, dense = Vi(X[:, :1]) * Vj(X[:, 1:2]), X[:, :1] * X[:, 1]
    for _ in range(60):
        lazy, dense = (lazy * lazy + lazy.t()) / 2, (dense * dense + dense.T) / 2
        lazy, dense = lazy + 0.1, dense + 0.1
    assert_close(lazy.sum(1), dense.sum(1, True))


def stored_examples():
    lazy = (
        (pykeops.numpy.LazyTensor(X.numpy()[:, None]) * pykeops.numpy.Vj(Y.numpy()) * [1, 2, 3] * 0.5j).exp().real[:2]
    )
    lazy.backend = "CPU"
    solver = pykeops.numpy.KernelSolve("(x|y)*b", ["x = Vi(3)", "y = Vj(3)", "b = Vj(1)"], "b", axis=1)
    genred = pykeops.numpy.Genred("x|y", ["x = Vi(3)", "y = Vj(3)"], "KMin", 1, opt_arg=2)
    return lazy.t(), (lazy * pykeops.numpy.Pm(0, 1)).sum(1, sum_scheme="kahan_scheme"), genred, solver


@pytest.mark.parametrize(
    "restored",
    [
        lambda: copy.deepcopy(stored_examples()),
        lambda: pickle.loads(pickle.dumps(stored_examples())),
        lambda: pickle.loads((Path(__file__).parent / "first_release.pickle").read_bytes()),
    ],
    ids=["copied", "pickled", "from the first release"],
)
def test_stored_objects_work(restored):
    (lazy, later, genred, solver), x, y = restored(), X.numpy(), Y.numpy()
    want = np.cos(x[:, None] * y * [0.5, 1, 1.5])[..., :2].sum(1)
    assert lazy.backend == "CPU"
    assert_close(lazy.sum(0), want)
    assert_close(later(np.array([2.0])), 2 * want)
    assert_close(genred(x, y), np.sort(x @ y.T)[:, :2])
    assert_close(solver(x, x, x[:, :1], alpha=1, eps=1e-12), np.linalg.solve(x @ x.T + np.eye(4), x[:, :1]), 1e-9)


def test_a_long_chain_pickles_and_prints():
    lazy = Vi(X)
    for _ in range(3000):
        lazy = -lazy
    assert_close(pickle.loads(pickle.dumps(lazy)).sum(1), X)
    assert lazy.formula.count("Minus") == 3000


def test_threads_that_share_a_formula_get_their_own_results():
    later = (Vi(0, 3) | Vj(1, 3)).sum(1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: later(scale * X, Y), range(200)))
    assert_close(torch.stack(results), torch.arange(200.0)[:, None, None] * (X @ Y.T).sum(1, True))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(dtype, device):
    x, y = clouds(4, 5000, dtype=dtype, device=device)
    d2 = Vi(x).sqdist(Vj(y))
    got = ((d2 < 0.3) * (-d2 / math.pi).exp().clamp(0.1, 2.0)).sum(1, dtype_acc="float32")
    assert got.dtype == dtype
    want = dense_sqdist(x, y)
    assert_close(got.double(), ((want < 0.3) * (-want / math.pi).exp()).sum(1, True), 2e-2)
    assert d2.argmin(1).flatten().tolist() == want.argmin(1).tolist()


def test_printing_stops_short_of_a_huge_formula():
    lazy = Vi(X)
    for _ in range(60):
        lazy = lazy + lazy
    assert " ...\n" in str(lazy) and len(str(lazy)) < 20_000


def test_none_is_no_operand():
    for action in (lambda: Vi(X).clamp(0, None), lambda: Vi(X) * None):
        with pytest.raises(TypeError, match="cannot be None"):
            action()


def test_one_array_laid_out_in_two_ways():
    v = random(2, 1, 3, 1)
    assert_close(LazyTensor(v) @ v, v[:, 0, None, :, 0] @ v)


def test_methods_and_helpers_can_be_sent_to_other_processes():
    lazy = Vi(X) * Vj(Y)
    total, exp, ranges = pickle.loads(pickle.dumps([lazy.sum, lazy.exp, pykeops.torch.cluster.cluster_ranges]))
    assert_close(total(1), X * Y.sum(0))
    assert_close(exp().sum(1), (X[:, None] * Y).exp().sum(1))
    assert ranges(torch.tensor([0, 0, 1])).tolist() == [[0, 2], [2, 3]]
