"""Each operation, as a method and in a formula string, against dense float64."""

import math

import numpy as np
import pytest
import torch
from pykeops.torch import ComplexLazyTensor, Genred, LazyTensor, Pm, Vi, Vj
from scipy.interpolate import BSpline
from support import assert_close, assert_same_derivatives, exact, random

M, N = 4, 6
SIZES = {"x": 3, "a": 1, "z": 4, "y": 3, "b": 1, "w": 4, "S": 9, "t": 6}
KINDS = {name: "Vi" if name in "xaz" else "Vj" if name in "ybw" else "Pm" for name in SIZES}
ALIASES = [f"{name} = {KINDS[name]}({size})" for name, size in SIZES.items()]


def arrays_on(device):
    points = {"Vi": [M], "Vj": [N], "Pm": []}
    return {
        name: random(*points[KINDS[name]], size, seed=seed, device=device, grad=True)
        for seed, (name, size) in enumerate(SIZES.items())
    }


def dot(u, v):
    return (u * v).sum(-1, keepdim=True)


def cat(*parts):
    return torch.cat(parts, -1)


def matrix(v, *shape):
    return v.unflatten(-1, shape)


def as_complex(v):
    return torch.complex(v[..., ::2], v[..., 1::2])


def pairs(z):
    return torch.view_as_real(z.resolve_conj()).flatten(-2)


def soft_dtw(x, y, gamma):
    table = {}
    for i in range(x.shape[-1]):
        for j in range(y.shape[-1]):
            before = [table[cell] for cell in [(i - 1, j), (i, j - 1), (i - 1, j - 1)] if cell in table]
            least = -gamma[..., 0] * (-torch.stack(before, -1) / gamma).logsumexp(-1) if before else 0
            table[i, j] = (x[..., i] - y[..., j]) ** 2 + least
    return table[i, j][..., None]


def jacobian(f, v):
    """Each pair has its own copy of `v`."""
    return torch.stack([torch.autograd.grad(part.sum(), v, create_graph=True)[0] for part in f.unbind(-1)], -2)


def trace(f, v):
    return jacobian(f, v).diagonal(0, -2, -1).sum(-1, keepdim=True)


FIELD = "Exp(x-y)*(x|y)", "((x-y).exp()*(x|y))", "(x-y).exp()*dot(x,y)"
# The string, the methods, and dense code. None where there is no such form.
CASES = [
    *((f"{name}(x-y)", *[f"(x-y).{name.lower()}()"] * 2) for name in ["Abs", "Acos", "Asin", "Atan", "Cos"]),
    *((f"{name}(x-y)", *[f"(x-y).{name.lower()}()"] * 2) for name in ["Sin", "Exp", "Square", "Sign", "ReLU"]),
    *((f"{name}(x+y)", *[f"(x+y).{name.lower()}()"] * 2) for name in ["Log", "Sqrt", "Rsqrt"]),
    ("Minus(x)/y-Inv(b)+2*a", "-x/y-1/b+2*a", "-x/y-1/b+2*a"),
    ("Subtract(Add(x,y),Mult(a,Divide(y,x)))", "x+y-a*(y/x)", "x+y-a*(y/x)"),
    ("IntCst(3)*x+IntInv(7)*y+RatCst(-2,3)+Zero(3)", "3*x+y/7+(-2/3)", "3*x+y/7-2/3"),
    ("Pow(x-y,3)+y**-2+Powf(x,b)", "(x-y)**3+y.power(-2)+x**b", "(x-y)**3+y**-2+x**b"),
    ("Powf(x*y,RatCst(4,3))", "(x*y)**(4/3)", "(x*y)**(4/3)"),
    ("Floor(4*(x-y))", None, "(4*(x-y)).floor()"),
    ("XLogX(x*y)", "(x*y).xlogx()", "x*y*(x*y).log()"),
    ("SinXDivX(4*(x-y))", "(4*(x-y)).sinxdivx()", "(4*(x-y)).sin()/(4*(x-y))"),
    (None, "(4*(x-y)).sinc()", "(4*(x-y)).sinc()"),
    ("Atan2(x-y,a-b)", "(x-y).atan2(a-b)", "torch.atan2(x-y,a-b)"),
    ("Step(x-y)+2*(x<y)+4*(x>=b)+8*(a>y)", "(x-y).step()+2*(x<y)+4*(x>=b)+8*(a>y)", "(x>=y)+2.*(x<y)+4*(x>=b)+8*(a>y)"),
    ("Equal(Floor(2*x),Floor(2*y))", "(2*x-0.5).round()==(2*y-0.5).round()", "1.*((2*x).floor()==(2*y).floor())"),
    ("NotEqual(x,x)+LessOrEqual(x,x)+LessThan(y,y)", "(x!=x)+(x<=x)+(y<y)", "x**0"),
    ("Clamp(x-y,-a/4,b/4)", "(x-y).clamp(-a/4,b/4)", "(x-y).clamp(-a/4,b/4)"),
    ("ClampInt(4*(x-y),0,2)", "(4*(x-y)).clamp(0,2)", "(4*(x-y)).clamp(0,2)"),
    ("DiffClampInt(4*(x-y),0,2)", None, "1.*((x>=y)&(x-y<=0.5))"),
    ("IfElse(a-b,x,y)", "(a-b).ifelse(x,y)", "torch.where(a>=b,x,y)"),
    ("Mod(4*x,y,a)", "(4*x).mod(y,a)", "(4*x-a).remainder(y)+a"),
    ("Round(x-y,1)", "(x-y).round(1)", "(x-y).round(decimals=1)"),
    (
        "Sum(x*y)+Min(x-y)*Max(x-y)",
        "(x*y).sum()+(x-y).min()*(x-y).max(2)",
        "dot(x,y)+(x-y).amin(-1,True)*(x-y).amax(-1,True)",
    ),
    (
        "ArgMin(x-y)+3*ArgMax(x-y)",
        "(x-y).argmin()+3*(x-y).argmax(dim=-1)",
        "(x-y).argmin(-1,True)+3.*(x-y).argmax(-1,True)",
    ),
    (
        "SqNorm2(x)*Norm2(x-y)+SqDist(x,b)",
        "x.sqnorm2()*(x-y).norm(-1)+x.sqdist(b)",
        "dot(x,x)*dot(x-y,x-y).sqrt()+dot(x-b,x-b)",
    ),
    ("Normalize(x-y)*Scalprod(x,y)", "(x-y).normalize()*(x|y)", "(x-y)/(x-y).norm(dim=-1,keepdim=True)*dot(x,y)"),
    ("WeightedSqNorm(a,y)+SqNormIso(a,y)", "2*y.weightedsqnorm(a)", "2*a*dot(y,y)"),
    ("WeightedSqNorm(x,y)+SqNormDiag(x,y)", "2*y.weightedsqnorm(x)", "2*dot(x,y*y)"),
    (
        "WeightedSqDist(S,x,y)+SymSqNorm(S,x-y)",
        "2*x.weightedsqdist(y,S)",
        "2*dot(x-y,(matrix(S,3,3)@(x-y)[...,None])[...,0])",
    ),
    ("Concat(Elem(x*y,1),Extract(z*w,1,2))", "(x*y)[1].concat((z*w)[:,:,1:3])", "cat((x*y)[...,1:2],(z*w)[...,1:3])"),
    ("ElemT(a*b,4,1)+ExtractT(y,1,4)+SumT(a,4)", None, "cat(a,a*b+y[...,:1]+a,y[...,1:]+a)"),
    ("OneHot(3*a*b,2)", "(3*a*b).one_hot(2)", "1.*((3*a*b).round()==torch.arange(2))"),
    ("MatVecMult(t,x-y)", "t.matvecmult(x-y)", "(matrix(t,2,3)@(x-y)[...,None])[...,0]"),
    ("VecMatMult(x-y,t)", "(x-y).vecmatmult(t)", "((x-y)[...,None,:]@matrix(t,3,2))[...,0,:]"),
    ("TensorProd(x,w)", "x.tensorprod(w)", "(x[...,None]*w[...,None,:]).flatten(2)"),
    (None, "x.difference_matrix(w)", "(x[...,None]-w[...,None,:]).flatten(2)"),
    (
        "TensorDot(t*a,w,[3,2],[4],[],[],[1,2,0])",
        "(t*a).keops_tensordot(w,(3,2),(4,),(),(),(1,2,0))",
        "torch.einsum('ijpq,ijr->ijrpq',matrix(t*a,3,2),w).flatten(2)",
    ),
    (
        "TensorDot(z,t*b,[2,2],[3,2],[0],[1])",
        "z.keops_tensordot(t*b,(2,2),(3,2),(0,),(1,))",
        "torch.einsum('ijpq,ijrp->ijqr',matrix(z,2,2),matrix(t*b,3,2)).flatten(2)",
    ),
    ("TensorDot(z,w,[2,2],[2,2],[0,1],[1,0])", None, "dot(z,matrix(w,2,2).mT.flatten(2))"),
    (
        "Kron(z,t*b,[2,2],[2,3])",
        "z.keops_kron(t*b,(2,2),(2,3))",
        "torch.vmap(torch.vmap(torch.kron))(matrix(z,2,2),matrix(t*b,2,3)).flatten(2)",
    ),
    ("SoftDTW_SqDist(z,y,a)", "z.softdtw_sqdist(y,a)", "soft_dtw(z,y,a)"),
    ("SoftDTW_SqDist(x,w,a)+SoftDTW_SqDist(a,y,b)", None, "soft_dtw(x,w,a)+soft_dtw(a,y,b)"),
    ("AutoFactorize(Factorize(x*y,y))", "(x*y).factorize(y).auto_factorize()", "x*y"),
    (f"Grad({FIELD[0]},x,x*y)", f"{FIELD[1]}.grad(x,x*y)", f"((x*y)[...,None]*jacobian({FIELD[2]},x)).sum(-2)"),
    (f"Diff({FIELD[0]},y,x*y)", f"{FIELD[1]}.diff(y,x*y)", f"((x*y)[...,None,:]*jacobian({FIELD[2]},y)).sum(-1)"),
    (f"Divergence({FIELD[0]},x)", f"{FIELD[1]}.divergence(x)", f"trace({FIELD[2]},x)"),
    ("Laplacian(Sin(x|y),x)", "(x|y).sin().laplacian(x)", "-dot(y,y)*dot(x,y).sin()"),
    ("GradMatrix(Concat(x*y,x|x),x)", "(x*y).concat(x|x).grad_matrix(x)", "jacobian(cat(x*y,dot(x,x)),x).flatten(2)"),
    ("Grad(y,x,y)+Grad(x|y,x,a)", "y.grad(x,y)+(x|y).grad(x,a)", "a*y"),
    ("TraceOperator(MatVecMult(S*b,x),x)", "(S*b).matvecmult(x).trace_operator(x)", "b*S[...,::4].sum(-1,True)"),
    ("AdjointOperator(MatVecMult(S,x),x,y)", None, "(y[...,None,:]@matrix(S,3,3))[...,0,:]"),
    ("SumLinOperator(MatVecMult(S*b,x),x)", None, "b*S.sum(-1,True)"),
    *(
        (f"Complex{name}(z,w)", None, f"pairs(as_complex(z){sign}as_complex(w))")
        for name, sign in zip(["Add", "Subtract", "Mult", "Divide"], "+-*/", strict=True)
    ),
    ("ComplexReal(z*w)+ComplexImag(z)*ComplexAngle(z-w)", None, "(z*w)[...,::2]+z[...,1::2]*as_complex(z-w).angle()"),
    ("ComplexAbs(z-w)+ComplexSquareAbs(w)", None, "as_complex(z-w).abs()+as_complex(w).abs()**2"),
    ("Exp(ComplexExp(Conj(z*w)))", None, "pairs(as_complex(z*w).conj().exp()).exp()"),
    ("ComplexSumT(ComplexSum(z*w),4)", None, "pairs(as_complex(z*w).sum(-1,True).expand(M,N,2))"),
    ("ComplexRealScal(b,ComplexExp1j(x))", "(b*x.exp1j())", "pairs(b*(1j*x).exp())"),
    ("Real2Complex(x)+Imag2Complex(y)", "(x.real2complex()+y.imag2complex())", "pairs(torch.complex(x,y))"),
]


@pytest.mark.parametrize(("string", "methods", "dense"), CASES, ids=[case[0] or case[1] for case in CASES])
def test_an_operation_and_its_gradients(string, methods, dense, device):
    arrays = arrays_on(device)
    laid = {name: exact(each)[:, None] if KINDS[name] == "Vi" else exact(each) for name, each in arrays.items()}
    values = eval(dense, globals() | {name: each.expand(M, N, -1) for name, each in laid.items()})
    want, inputs = (values * laid["a"] * laid["b"]).sum(1), [*arrays.values()]
    if string:
        assert_same_derivatives(Genred(f"({string})*a*b", ALIASES, axis=1)(*inputs), want, inputs)
    if methods:
        names = {name: {"Vi": Vi, "Vj": Vj, "Pm": Pm}[KINDS[name]](each) for name, each in arrays.items()}
        lazy = eval(methods, dict(names)) * names["a"] * names["b"]
        got = lazy.sum(1)
        assert lazy._shape == (M, N, want.shape[-1])
        assert_same_derivatives(pairs(got) if lazy.is_complex else got, want, inputs)


def test_every_word_of_the_strings_has_a_case():
    from kernfold.keops._core.vocabulary import WORDS

    tested = " ".join(case[0] or "" for case in CASES)
    assert {word for word in WORDS if f"{word}(" not in tested} == {"Var", "BSpline"}


def each_value(function, *values, device):
    """The function's values and slopes at some numbers."""
    x = torch.tensor(values, dtype=torch.float64, device=device)[:, None].requires_grad_()
    result = function(Vi(x)).sum(1)
    return result[:, 0].tolist(), torch.autograd.grad(result.sum(), x)[0][:, 0].tolist()


@pytest.mark.parametrize(
    ("function", "at", "values", "slopes"),
    [
        (LazyTensor.rsqrt, [0, 4], [0, 0.5], [0, -1 / 16]),
        (lambda x: x**-0.5, [0, 4], [0, 0.5], [0, -1 / 16]),
        (LazyTensor.sqrt, [0, 4], [0, 2], [0, 0.25]),
        (LazyTensor.norm2, [0, -4], [0, 4], [0, -1]),
        (LazyTensor.normalize, [0, -4], [0, -1], [0, 0]),
        (LazyTensor.xlogx, [0, 1], [0, 0], [0, 1]),
        (LazyTensor.sinxdivx, [0, 1e-9], [1, 1], [0, -1e-9 / 3]),
        (LazyTensor.sinxdivx, [1000 * math.pi], [math.sin(1000 * math.pi) / (1000 * math.pi)], [1 / (1000 * math.pi)]),
        (LazyTensor.abs, [0, -1], [0, 1], [0, -1]),
        (LazyTensor.sign, [0, -2], [0, -1], [0, 0]),
        (LazyTensor.step, [0, -1e-300], [1, 0], [0, 0]),
        (LazyTensor.relu, [0, -1], [0, 0], [1, 0]),
        (lambda x: x.clamp(0, 1), [-1, 0, 1, 2], [0, 0, 1, 1], [0, 1, 1, 0]),
        (lambda x: x.clamp(3.0, 2.0), [1, 4], [3, 2], [0, 0]),
        (lambda x: x.ifelse(2 * x, 7), [0, -1], [0, 7], [2, 0]),
        (lambda x: x.mod(3, -1), [2, -1, -2], [-1, -1, 1], [1, 1, 1]),
        (LazyTensor.round, [0.5, -2.5, 0.49999999999999994, 2.0**52 + 1], [1, -3, 0, 2.0**52 + 1], [0] * 4),
        (lambda x: x.round(-1), [25, -14], [30, -10], [0, 0]),
        (lambda x: x.one_hot(3)[1], [0.5, 1.5, math.nan, 2.0**32 + 1], [1, 0, 0, 0], [0] * 4),
        (lambda x: x.concat(x).min() + x.concat(x).argmax(), [3], [3], [1]),
        (lambda x: x * 0 + 0 / x, [2], [0], [0]),
    ],
)
def test_values_and_slopes_at_kinks(function, at, values, slopes, device):
    np.testing.assert_allclose(each_value(function, *at, device=device), [values, slopes], rtol=1e-9, atol=0)


@pytest.mark.parametrize("degree", [0, 1, 3])
def test_b_splines_with_repeated_knots(degree, device):
    knots, x = np.array([0, 0, 0.2, 0.5, 0.5, 0.7, 1]), np.array([-0.1, 0, 0.1, 0.2, 0.5, 0.6, 0.99, 1])
    spans = [knots[at : at + degree + 2] for at in range(len(knots) - degree - 1)]
    basis = [np.nan_to_num(BSpline.basis_element(t, False)(x)) * (x < t[-1]) if t[0] < t[-1] else 0 * x for t in spans]
    knots, x = torch.tensor(knots, device=device), torch.tensor(x, device=device)[:, None]
    assert_close(Pm(knots).bspline(Vi(x), degree).sum(1), np.stack(basis, 1))
    assert_close(Genred(f"BSpline(t,x,{degree})", ["t = Pm(7)", "x = Vi(1)"], axis=1)(knots, x), np.stack(basis, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda k: k**2 + k**-3 + k**0.5 + k**1.5,
        lambda k: 1 / k + (1 - k) + 2 / k + (2 + 1j) * k - 1j,
        lambda k: k.log() + k.sin() * k.cos() + k.sqrt() + k.exp().conj(),
        lambda k: k.abs() * k.real + k.imag * k.angle() * k,
        lambda k: k * k.sum(-1)[..., None] if torch.is_tensor(k) else k * k.sum(-1),
        lambda k: k[..., 1:] if torch.is_tensor(k) else k[1],
        lambda k: k * dot(k, k.conj()) if torch.is_tensor(k) else k * k.sqnorm2(),
        lambda k: dot(k, k) if torch.is_tensor(k) else k | k,
    ],
)
def test_functions_of_complex_numbers_have_their_true_values(function, device):
    z, w = (random(n, 2, seed=n, dtype=torch.complex128, device=device, grad=True) for n in (M, N))
    lazy = function(Vi(z) * Vj(w))
    assert type(lazy) is ComplexLazyTensor and not isinstance(lazy, LazyTensor)
    assert_same_derivatives(lazy.sum(1), function(exact(z)[:, None] * exact(w)).sum(1), [z, w])


def test_a_derivative_finds_its_variable_under_transposes(device):
    x, s = random(M, 1, device=device), random(1, seed=1, device=device)
    x_i, scale = Vi(x), Pm(s)
    kernel = (x_i**2 * Vj(x) * scale).exp()
    both = kernel + kernel.t()
    u = x**2 * x.T
    dense = (u * s).exp()
    assert_close(both.grad(Pm(s), 1).sum(1), (u * dense + (u * dense).T).sum(1, True))
    assert_close(both.grad(x_i, 1).sum(1), (s * (2 * x * x.T * dense + x.T**2 * dense.T)).sum(1, True))


def test_one_array_in_two_positions_is_two_variables(device):
    x = random(M, 3, device=device)
    assert_close(Genred("Grad(x|u,x,1)", ["x = Vi(3)", "u = Vi(3)"], axis=1)(x, x), x)


def test_the_trace_of_an_operator_takes_no_argument(device):
    x, v = random(M, 3, device=device), Vj(0, 3)
    assert_close((Vi(x) * v).trace_operator(v).sum(1), x.sum(1, True))


def test_wide_derivatives_form_no_jacobian(launches, device):
    x, y = (random(n, 1000, seed=n, device=device) for n in (M, N))
    x_i, y_j = Vi(x), Vj(y)
    field = (x_i * y_j).sin()
    assert_close((field.grad(x_i, y_j) + field.diff(x_i, y_j)).sum(1), (2 * y**2 * (x[:, None] * y).cos()).sum(1))
    (launch,) = launches
    from kernfold.formula.node import walk

    assert max(node.size for node in walk(launch.problem.reductions[0].formulas)) == 1000
