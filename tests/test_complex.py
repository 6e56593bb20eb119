"""Complex numbers, with torch's convention for their gradients."""

import numpy as np
import pytest
import torch
from support import (
    INF,
    NAN,
    assert_acts_as_dense,
    assert_close,
    assert_same_derivatives,
    clouds,
    dense_sqdist,
    exact,
    lazy_sqdist,
    random,
)

import kernfold as kf

FUNCTIONS = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
FUNCTIONS = [*FUNCTIONS.split(), "reciprocal", "square", "abs", "angle", "conj", "real", "imag"]
PROGRAMS = {
    "arithmetic": lambda x, y: (x * y - 2j) / (x - y.conj() + 0.1) + (1 + 2j) * -x / y.real - y / (3j * x.abs()),
    "fixed powers": lambda x, y: (x - y) ** 3 + (x + y) ** -2 + (x - y) ** 1.5 + (x * y) ** 0 + (x + y).rsqrt(),
    "powers": lambda x, y: (x - y) ** y + (x + y) ** 0.3 + 2 ** (x * y) + x.real ** (1j * y.imag),
    "where": lambda x, y: torch.where((x.real < y.imag) & (x != y), x * y, y.real + 0j) * (x == x),
    "sigmoid and sign": lambda x, y: torch.sigmoid((x - y) * 3) + torch.sgn(x - y),
    "trailing axes": lambda x, y: torch.cat([x * y, y.imag], -1)[..., 1:].prod(-1) + (x - y).norm(dim=-1) * x.mean(-1),
    "contractions": lambda x, y: torch.linalg.vecdot(x, y) + (x[..., None, :] @ y[..., None])[..., 0, 0],
}


@pytest.fixture(params=[torch.complex64, torch.complex128], ids=["complex64", "complex128"])
def complex_dtype(request):
    return request.param


def _grid(dtype):
    """All four quadrants, and both sides of each axis."""
    parts = np.array([-30, -2.5, -0.6, -1e-4, -0.0, 0.0, 1e-4, 0.4, 1.5, 30])
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    return z[z != 0]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_values_over_the_plane(name, complex_dtype, device):
    z = _grid(str(complex_dtype).removeprefix("torch."))
    got, want = getattr(np, name)(kf.rows(z)).dense(device=device)[:, 0], getattr(np, name)(z.astype(np.complex128))
    assert got.dtype == getattr(np, name)(z).dtype
    # NumPy's own log1p loses digits near 0.
    np.testing.assert_allclose(
        got, want, rtol=1e-11 if name == "log1p" and z.itemsize == 16 else 40 * np.finfo(z.dtype).eps
    )


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("order", [1, pytest.param(2, marks=pytest.mark.full)])
def test_derivatives_of_functions(name, order, device):
    # On the axes too, except where a branch cut lies.
    points = [0.5, 0.3 + 0.4j, -1.5 + 0.2j, -0.7 - 2j, 2 - 1j, 0.5j, -0.5j][name == "acosh" :]
    z = torch.tensor(points, dtype=torch.complex128, device=device, requires_grad=True)
    function = getattr(torch, name)
    assert_same_derivatives(function(kf.rows(z)).sum(1), function(exact(z)), [z], order)


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name, device):
    x, y = clouds(4, 5, 2, dtype=torch.complex128, device=device, grad=True)
    assert_acts_as_dense(lambda x, y: PROGRAMS[name](x, y).sum(1), x, y)


@pytest.mark.full
@pytest.mark.parametrize("name", PROGRAMS)
def test_second_derivatives_of_programs(name, complex_dtype, device):
    x, y = clouds(4, 5, 2, dtype=complex_dtype, device=device, grad=True)
    tolerance = 1e-3 if complex_dtype == torch.complex64 else None
    assert_acts_as_dense(lambda x, y: PROGRAMS[name](x, y).sum(1), x, y, order=2, tolerance=tolerance)


def test_reductions(complex_dtype, device):
    x, y = clouds(4, 5, 2, dtype=complex_dtype, device=device, grad=True)
    programs = [
        lambda z: z,
        lambda z: z.mean(),
        lambda z: z.prod(0),
        lambda z: z[..., 1].diagonal(1),
        lambda z: z.any(1),
    ]
    for program in programs:
        assert_acts_as_dense(lambda x, y, program=program: program(x * y.conj()), x, y)


def test_a_wave_times_values(dtype, device):
    x, y = clouds(30, 40, dtype=dtype, device=device, grad=True)
    b = random(40, 2, dtype=dtype.to_complex(), device=device, grad=True)
    got, want = (3j * lazy_sqdist(x, y)).exp() @ b, (3j * dense_sqdist(x, y)).exp() @ exact(b)
    assert got.dtype == b.dtype
    assert_same_derivatives(got, want, [x, y, b], order=2 if dtype == torch.float64 else 1)
    assert "0 exp a pair" in kf.explain((3j * lazy_sqdist(x, y)).exp(), times=b)


def test_real_formulas_times_complex_values(device):
    (x, y), b = clouds(5, 5, device=device), random(5, 2, dtype=torch.complex128, device=device)
    lazy, dense = lazy_sqdist(x, y), dense_sqdist(x, y)
    assert_close(lazy.softmax(1) @ b, (dense.softmax(1) + 0j) @ exact(b))
    assert_close(b.mH @ lazy, exact(b).mH @ (dense + 0j))
    assert_close(b[:, 0] @ lazy, exact(b)[:, 0] @ (dense + 0j))
    wave = (1j * (kf.row_index(5) - kf.col_index(5))).exp()
    assert (wave @ b.to(torch.complex64)).dtype == (wave * b[:, 0].real.float()).dtype == torch.complex64


def test_views(device):
    z = random(6, 4, dtype=torch.complex128, device=device, grad=True)
    for view in (z.conj(), z.T, z[1::2, ::3], torch._neg_view(z), z[:1].expand(3, 4)):
        assert_same_derivatives((kf.rows(view) ** 2).sum(0), (exact(view) ** 2).sum(0, keepdim=True), [z])
    array = z.numpy(force=True)
    for view in (array[::-1, ::2], array.T, array.astype(">c8"), array[:0]):
        assert_close((kf.rows(view) * np.array(2 - 1j)).sum(0, device=device), (view * np.array(2 - 1j)).sum(0)[None])


def test_extreme_values(device):
    z = np.array([1e30 + 2e30j, 1e-30 - 3e-30j, 2e37 - 1j], np.complex64)
    for program in (lambda a: a / a.conj(), np.abs, np.sqrt, np.log, lambda a: np.tanh(a.real + 1j)):
        np.testing.assert_allclose(program(kf.rows(z)).dense(device=device)[:, 0], program(z.astype(complex)), 1e-6)
    special = np.array([0, complex(INF, 1), complex(1, NAN), complex(NAN, INF), 3e38 + 3e38j], np.complex64)
    with np.errstate(all="ignore"):
        for program in (np.isnan, np.isinf, np.isfinite, lambda a: (1 / a[:2]).real, lambda a: a[:1] ** 0.3):
            assert_close(program(kf.rows(special)).dense(device=device)[:, 0], program(special))
