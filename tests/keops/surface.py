"""Every name of the pykeops interface, applied to fixed inputs.

`python surface.py FILE` stores what the pykeops in reach gives. Each formula costs the original about 10 s, so the
operations are concatenated into few of them.
"""

import functools
import pickle
import sys

import numpy as np
import torch

M, N = 5, 7
ALIASES = ["x = Vi(3)", "y = Vj(3)", "a = Vi(1)", "b = Vj(1)", "p = Pm(3)", "S = Pm(9)", "z = Vi(4)", "w = Vj(4)"]
ALIASES += ["t = Pm(6)"]
GROUP = 30


def inputs():
    generator = torch.Generator().manual_seed(0)
    shapes = [(M, 3), (N, 3), (M, 1), (N, 1), (3,), (9,), (M, 4), (N, 4)]
    x, y, a, b, p, S, z, w = (torch.rand(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    # One pair of points coincides, which puts every kink at 0 to the test.
    y[0] = x[0]
    return [x, y, a, b, p + 0.5, S, z - 0.5, w + 0.1, torch.tensor([-1, -0.4, 0, 0, 0.3, 1], dtype=torch.float64)]


def _each(form, names):
    return [form.format(name) for name in names.split()]


STRINGS = [
    *_each("{}(x-y)", "Abs Acos Asin Atan Cos Sin Exp Minus Square Sign Step ReLU Sum Min Max ArgMin ArgMax"),
    *_each("{}(x-y)", "Norm2 SqNorm2 Normalize"),
    *_each("{}(x+y)", "Log XLogX Inv SinXDivX AutoFactorize"),
    *_each("{}(Square(x-y))", "Sqrt Rsqrt"),
    *_each("{}(x,y)", "Add Subtract Mult Divide Scalprod Atan2 SqDist Concat TensorProd"),
    *_each("{}(x,y)", "Equal NotEqual LessThan LessOrEqual"),
    *["x<y", "x<=y", "x>y", "x>=y", "x+y|x", "-x**2*y", "x-y-x*y/p/a", "x*-y", "y**-2", "2*x-3", "x+b", "Var(0,3,0)*y"],
    *["IntCst(3)*x", "IntInv(4)*y", "RatCst(3,8)*y", "Zero(3)+x", "Floor(4*(x-y))", "Factorize(Exp(x-y)*(x-y),x-y)"],
    *["MatVecMult(S,x-y)", "VecMatMult(x-y,S)", "MatVecMult(t,y)", "VecMatMult(y,t)"],
    *["WeightedSqNorm(a,x-y)", "WeightedSqNorm(p,x-y)", "WeightedSqNorm(S,x-y)", "SqNormIso(b,x-y)"],
    *["SqNormDiag(p,x-y)", "SymSqNorm(S,x-y)", "WeightedSqDist(a,x,y)", "WeightedSqDist(p,x,y)"],
    *["WeightedSqDist(S,x,y)", "Clamp(x-y,-a/4,b/4)", "Clamp(x,a/4,b+a)", "Mod(4*x,y,a)"],
    *["Pow(x-y,3)", "Round(8*(x-y),0)", "Round(x-y,1)", "ClampInt(4*(x-y),0,2)", "DiffClampInt(4*(x-y),0,2)"],
    *["OneHot(3*a*b,4)", "Elem(x*y,1)", "Extract(z*w,1,2)", "ElemT(a*b,3,1)", "ExtractT(x*y,1,6)", "SumT(a*b,2)"],
    *["TensorDot(t,y,[2,3],[3],[1],[0])", "TensorDot(z,t*b,[2,2],[3,2],[0],[1],[1,0])", "Kron(z,t*b,[2,2],[2,3])"],
    *["TensorDot(t*a,w,[3,2],[4],[],[],[1,2,0])"],
]
# pykeops differentiates these only in variables of an even size.
COMPLEX_STRINGS = [
    *_each("{}(z*w)", "ComplexReal ComplexImag ComplexAbs ComplexSquareAbs ComplexAngle ComplexExp ComplexExp1j"),
    *_each("{}(z*w)", "ComplexSum Conj Real2Complex Imag2Complex"),
    *_each("Complex{}(z,w)", "Add Subtract Mult Divide"),
    *["ComplexRealScal(b,z)", "ComplexSumT(Extract(z*w,0,2),6)", "ComplexMult(Extract(z,0,2),w)"],
]
# pykeops has no gradient of these, or one that is wrong at a kink or where bounds cross.
STRINGS_WITHOUT_GRADIENT = [
    *["IfElse(x-y,x,y*b)", "Clamp(x,a,b)", "SinXDivX(x-y)", "XLogX(Square(x-y))", "Powf(x,y)"],
    *["Grad(Exp(x-y)*(x|y),x,p)", "Grad(x|y,y,a)", "Diff(Exp(x-y)*(x|y),x,p*b)", "Divergence(Exp(x-y)*(x|y),x)"],
    *["Laplacian(Exp(-SqDist(x,y)),x)", "GradMatrix(Concat(x*y,x|x),x)", "TraceOperator(y*x*b,x)"],
    *["AdjointOperator(p*(x|y),x,y)", "SumLinOperator(p*(x|y),x)", "Grad(y,x,y)"],
]
# Its splines compile in float32 alone, and its soft DTW of more than one entry gives garbage on the CPU.
STRINGS_IN_FLOAT32 = ["BSpline(t,a-b,0)", "BSpline(t,a-b,2)", "SoftDTW_SqDist(a,b,Elem(p,0))"]

METHODS = [
    *_each("(x-y).{}()", "abs acos asin atan cos sin exp square sign step relu sum min max argmin argmax"),
    *_each("(x-y).{}()", "norm2 sqnorm2 normalize"),
    *_each("(x+y).{}()", "log xlogx sinxdivx sinc auto_factorize"),
    *["((x-y)**2).sqrt()", "((x-y)**2).rsqrt()", "((x-y)**2)**0.5", "((x-y)**2)**-0.5", "(x-y)**3", "y.power(-2)"],
    *["x+y", "x-b", "a*y", "x/y", "2.5+x", "2.5-y", "2.5*x", "2.5/y", "x*[1.,2.,3.]", "[1.,2.,3.]|y", "-y", "abs(x-y)"],
    *["x|y", "x<y", "x<=y", "x>y", "x>=y", "x==y", "x!=y", "x<0.5", "x.atan2(y)", "(x-y).norm(-1)", "x.sqdist(y)"],
    *["(x-y).clamp(-0.25,0.25)", "(4*(x-y)).clamp(0,2)", "x.clamp(a/4,b+1)", "(3*a*b).one_hot(4)"],
    *["(4*x).mod(y)", "(4*x).mod(0.75,a)", "(8*(x-y)).round()", "(x-y).round(1)", "(x*y).sum(dim=2)"],
    *["(x-y).weightedsqnorm(a)", "(x-y).weightedsqnorm(p)", "(x-y).weightedsqnorm(S)", "x.weightedsqdist(y,S)"],
    *["(x*y).elem(1)", "(z*w).extract(1,2)", "(x*y)[2]", "(z*w)[1:]", "(z*w)[:,:,:3]", "x.concat(y)"],
    *["x.concatenate((x,b,y))", "x.cat((a,y),-1)", "S.matvecmult(x-y)", "y.vecmatmult(t)", "x.tensorprod(w)"],
    *["z.keops_tensordot(t*b,(2,2),(3,2),(0,),(1,))", "(t*a).keops_tensordot(w,(3,2),(4,),(),(),(1,2,0))"],
    *["z.keops_kron(t*b,(2,2),(2,3))", "((x-y).exp()*(x-y)).factorize(x-y)", "(x.t()*y.T).t()"],
]
COMPLEX_METHODS = [
    *["(z*w).real2complex().imag+z", "(z*w).imag2complex().imag", "(z*w).exp1j().real", "(1j*z*w).exp().imag"],
    *(each for part in ("real", "imag") for each in _each("({})." + part, "Z+W Z-W Z*W Z/W Z*b (Z*W).conj()")),
    *["(Z*W).abs()", "(Z*W).angle()", "(Z*W).exp().real", "(Z*W).sum().imag"],
]
METHODS_WITHOUT_GRADIENT = [
    *["(x-y).ifelse(x,y)", "(x-y).ifelse(1,0.5)"],
    *["(x-y).sinc()", "x**y", "x**1.5", "((x-y).exp()*(x|y)).grad(x,p)"],
    *["((x-y).exp()*(x|y)).diff(y,p*b)", "((x-y).exp()*(x|y)).divergence(x)", "(-x.sqdist(y)).exp().laplacian(y)"],
]
METHODS_IN_FLOAT32 = ["t.bspline(a-b)", "t.bspline(a-b,k=2)", "a.softdtw_sqdist(b,0.5)"]

REDUCTIONS = _each("{}", "Sum Min Max ArgMin ArgMax Min_ArgMin Max_ArgMax KMin ArgKMin KMin_ArgKMin")
REDUCING_METHODS = _each("{}", "sum min max argmin argmax min_argmin max_argmax Kmin argKmin Kmin_argKmin")


def _variables(keops, x, y, a, b, p, S, z, w, t):
    Z, W = (torch.view_as_complex(each.view(-1, 2, 2)) for each in (z, w))
    names = {name: keops.Vi(each) for name, each in {"x": x, "a": a, "z": z, "Z": Z}.items()}
    names |= {name: keops.Vj(each) for name, each in {"y": y, "b": b, "w": w, "W": W}.items()}
    return names | {"p": keops.Pm(p), "S": keops.Pm(S), "t": keops.Pm(t)}


def _by_methods(keops, formulas, arrays):
    names = _variables(keops, *arrays)
    parts = [eval(formula, dict(names)) for formula in formulas]
    return keops.LazyTensor.concatenate((*parts, names["a"] * names["b"])).sum(1)


def _by_strings(keops, formulas, arrays):
    whole = functools.reduce(lambda left, right: f"Concat({right},{left})", formulas[::-1], "a*b")
    return keops.Genred(whole, ALIASES, axis=1)(*arrays)


def _operations(keops, run, formulas, wanted, dtype=torch.float64):
    """The values, then the gradient in each input that is `wanted`."""
    arrays = [each.to(dtype).requires_grad_(at in wanted) for at, each in enumerate(inputs())]
    result = run(keops, formulas, arrays)
    weights = torch.rand(result.shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)
    chosen = [arrays[at] for at in wanted]
    return [result, *(torch.autograd.grad(result, chosen, weights, materialize_grads=True) if wanted else ())]


def operation_groups():
    for run, smooth, of_complex, rough, in_float32 in [
        (_by_strings, STRINGS, COMPLEX_STRINGS, STRINGS_WITHOUT_GRADIENT, STRINGS_IN_FLOAT32),
        (_by_methods, METHODS, COMPLEX_METHODS, METHODS_WITHOUT_GRADIENT, METHODS_IN_FLOAT32),
    ]:
        for start in range(0, len(smooth), GROUP):
            yield run, smooth[start : start + GROUP], (0, 1, 6)
        yield run, of_complex, (6, 7)
        yield run, rough, ()
        yield run, in_float32, (), torch.float32


def _reductions(keops):
    x, y, a, b, *_ = inputs()
    blocks = [torch.tensor(each) for each in ([[0, 2], [2, 4]], [2, 3], [[4, 7], [0, 2], [1, 2]])]
    ranges = (*blocks, *(torch.tensor(each) for each in ([[0, 6]], [2], [[3, 5], [0, 1]])))
    aliases, arrays = ALIASES[:4], (x, y, a, b)
    # Rounding makes ties.
    formula = "Round(4*(x-y),0)"
    for name in REDUCTIONS:
        genred = keops.Genred(formula, aliases, name, 1, opt_arg=3 if "K" in name else None)
        yield f"{name} by string", genred(*arrays)
        yield f"{name} by string, with ranges", genred(*arrays, ranges=ranges)
    weighted = ["LogSumExp", "SumSoftMaxWeight", "SoftMax", "Max_SumShiftExpWeight"]
    for name, weight in [("LogSumExp", None), ("Max_SumShiftExp", None), *((name, "y") for name in weighted)]:
        genred = keops.Genred("a-b", aliases, name, 1, formula2=weight)
        yield f"{name} by string, weighted by {weight}", genred(*arrays)
        yield f"{name} by string, weighted by {weight}, with ranges", genred(*arrays, ranges=ranges)
    yield "over i, with ranges", keops.Genred(formula, aliases)(*arrays, ranges=ranges)
    yield "more neighbours than points", keops.Genred("a-b", aliases, "KMin_ArgKMin", 0, opt_arg=9)(*arrays)
    for name, output in [("sum", "Vi(1)"), ("logsumexp", "Vi(1)"), ("argmin", "Vj(1)"), ("argkmin", "Vj(2)")]:
        yield f"generic_{name}", getattr(keops, f"generic_{name}")("a-b", f"o = {output}", *aliases)(*arrays)

    lazy, score, weight = (4 * (keops.Vi(x) - keops.Vj(y))).round(), keops.Vi(a) - keops.Vj(b), keops.Vj(y)
    for name in REDUCING_METHODS:
        options = {"K": 2} if "K" in name else {}
        yield name, getattr(lazy, name)(axis=0, **options)
        yield f"{name}_reduction", getattr(lazy, f"{name}_reduction")(dim=0, **options)
    for suffix in ("", "_reduction"):
        yield f"logsumexp{suffix}", getattr(score, f"logsumexp{suffix}")(dim=1, weight=weight)
        yield f"sumsoftmaxweight{suffix}", getattr(score, f"sumsoftmaxweight{suffix}")(weight=weight, dim=1)
    yield "products", (score @ b, score @ b[:, 0], score.matvec(b), score.rmatvec(a))
    yield "deferred", (keops.Vi(0, 3) | keops.Vj(1, 3)).sum(1)(x, y)
    # pykeops cannot concatenate this one.
    unknown = keops.Vj(0, 3)
    yield "trace_operator", (keops.Vi(x) * keops.Vj(y) * unknown).trace_operator(unknown).sum(1)

    kernel = (-keops.Vi(x).sqdist(keops.Vj(x))).exp()
    yield "solve", kernel.solve(x, alpha=0.5, eps=1e-12)
    solver = keops.KernelSolve("Exp(-SqDist(x,y))*(v+(x-y)*((x-y)|v)/4)", [*ALIASES[:2], "v = Vj(3)"], "v", axis=1)
    yield "KernelSolve", solver(x, x, x, alpha=2.0, eps=1e-12)


def _helpers(framework, convert):
    cluster, utils = (__import__(f"pykeops.{framework}.{name}", fromlist=["_"]) for name in ("cluster", "utils"))
    generator = torch.Generator().manual_seed(2)
    x, y, weights = (convert(torch.rand(*n, generator=generator, dtype=torch.float64)) for n in ([40, 3], [9, 3], [40]))
    labels = cluster.grid_cluster(x - 0.3, 0.45)
    yield "grid_cluster", (labels, cluster.grid_cluster(x[:, :2], 0.3), cluster.grid_cluster(x[:, :1], 0.3))
    yield "sort_clusters", cluster.sort_clusters(labels * 2, labels)
    yield "cluster_ranges", (ranges := cluster.cluster_ranges(labels))
    yield (
        "cluster_centroids",
        (cluster.cluster_centroids(x, labels), cluster.cluster_centroids(x, labels, None, weights)),
    )
    yield "cluster_ranges_centroids", cluster.cluster_ranges_centroids(x, labels)
    yield "weighted cluster_ranges_centroids", cluster.cluster_ranges_centroids(x, labels, weights)
    yield "from_matrix", (six := cluster.from_matrix(ranges, ranges[:3], x[: len(ranges)] > 0.5))
    yield "swap_axes", cluster.swap_axes(six)
    yield "squared_distances", utils.squared_distances(x, y)
    functions = ["torch_kernel"] if framework == "torch" else ["np_kernel", "log_np_kernel", "grad_np_kernel"]
    kernels = ["gaussian", "laplacian", "cauchy", "inverse_multiquadric"]
    for name in functions:
        yield name, [getattr(utils, name)(x, y, 0.7, kernel) for kernel in kernels]
    if framework == "numpy":
        kernels = ["binet", "linear", "gaussian_oriented", "gaussian_unoriented"]
        yield "np_kernel_sphere", [utils.np_kernel_sphere(x, y, 0.7, kernel) for kernel in kernels]
        yield "differences", utils.differences(x, y)
        yield "log_sum_exp", (utils.log_sum_exp(x), utils.log_sum_exp(x, 1))
        # In pykeops it rounds its result to float32.
        x, y = x.astype(np.float32), y.astype(np.float32)
        yield "chain_rules", utils.chain_rules(x[:, :2], x, y, x @ y.T, y[:, 1:])


def _stored(result):
    parts = result if isinstance(result, tuple | list) else [result]
    return [each.numpy(force=True) if torch.is_tensor(each) else np.asarray(each) for each in parts]


def results():
    """By name, lists of NumPy arrays."""
    import pykeops.torch as keops

    found = {"; ".join(group[1]): _operations(keops, *group) for group in operation_groups()}
    found.update(_reductions(keops))
    for framework, convert in (("torch", torch.clone), ("numpy", torch.Tensor.numpy)):
        found |= {f"{framework}: {name}": result for name, result in _helpers(framework, convert)}
    return {name: _stored(result) for name, result in found.items()}


if __name__ == "__main__":
    found = results()
    with open(sys.argv[1], "wb") as file:
        pickle.dump((sys.modules["pykeops"].__name__, found), file)
