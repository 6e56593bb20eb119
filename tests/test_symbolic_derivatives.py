"""kf.grad and its kin, against torch.func on the formula of one pair."""

import numpy as np
import pytest
import torch
from support import assert_close, assert_same_derivatives, clouds, exact
from torch.func import jacrev, vmap

import kernfold as kf


def kernel(x, y):
    return (-((x - y) ** 2).sum(-1)).exp() * (1 + (x * y).sum(-1).sin())


def field(x, y):
    return (x * y).cos() * kernel(x, y)[..., None]


def _all_pairs(function, x, y):
    return vmap(vmap(function, (None, 0)), (0, None))(exact(x), exact(y))


CASES = {
    "grad": (lambda x, y: kf.grad(kernel(x, y), y), jacrev(kernel, 1)),
    "jacobian": (lambda x, y: kf.jacobian(field(x, y)[..., :2], x), lambda x, y: jacrev(field)(x, y)[:2]),
    "divergence": (lambda x, y: kf.divergence(field(x, y), x), lambda x, y: jacrev(field)(x, y).trace()),
    "laplacian": (lambda x, y: kf.laplacian(kernel(x, y), x), lambda x, y: jacrev(jacrev(kernel))(x, y).trace()),
    "GP block": (lambda x, y: kf.jacobian(kf.grad(kernel(x, y), x), y), jacrev(jacrev(kernel), 1)),
    "jvp": (lambda x, y: kf.jvp(field(x, y)[..., :2], x, x * y), lambda x, y: jacrev(field)(x, y)[:2] @ (x * y)),
    "vjp": (
        lambda x, y: kf.vjp(field(x, y)[..., :2], y, (x * y)[..., 1:]),
        lambda x, y: (x * y)[1:] @ jacrev(field, 1)(x, y)[:2],
    ),
    "vjp of a jvp": (
        lambda x, y: kf.vjp(kf.jvp(field(x, y), x, y), x, x),
        lambda x, y: x @ (jacrev(jacrev(field))(x, y).mT @ y),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_torch_derivatives(name, device):
    x, y = clouds(4, 5, device=device, grad=True)
    lazy, dense = CASES[name]
    assert_same_derivatives(lazy(kf.rows(x), kf.cols(y)).sum(1), _all_pairs(dense, x, y).sum(1), [x, y])


def test_numpy_arrays_and_what_comes_after(device):
    x, y = clouds(4, 5)
    lazy, dense = CASES["GP block"]
    block, want = lazy(kf.rows(x.numpy()), kf.cols(y.numpy())), _all_pairs(dense, x, y).numpy()
    assert_close(block.T[1::2, [3, 0]].dense(device=device), want.swapaxes(0, 1)[1::2, [3, 0]])
    assert_close(block[2, 3], want[2, 3])
    assert_close(np.einsum("ijab,jb->ia", block, y.numpy()), np.einsum("ijab,jb->ia", want, y.numpy()))


def test_the_transpose_of_the_rows_is_another_variable(device):
    x, _ = clouds(4, 0, device=device)
    x_i = kf.rows(x)
    want = _all_pairs(CASES["GP block"][1], x, x)
    for x_j in (x_i.T, kf.cols(x)):
        block = kf.jacobian(kf.grad(kernel(x_i, x_j), x_i), x_j)
        assert_close(block.diagonal(), want.diagonal())
        assert_close(block[1:2, 1:2].dense(), want[1:2, 1:2])
    K = kernel(x_i, kf.cols(x * 2))
    assert_close(kf.grad(K.T, x_i.T).dense(), kf.grad(K, x_i).T.dense())


@pytest.mark.parametrize("count", [1, 2])
def test_an_array_laid_along_the_rows_twice_is_one_variable(count):
    x = np.arange(count) + 3.0
    assert_close(kf.grad(kf.rows(x) * kf.cols(x).T + kf.cols(x), kf.rows(x)).mean(1), 2 * x)


def test_other_variables(device):
    x, y = (points.numpy() for points in clouds(4, 5))
    scales, x_i = np.array([0.5, 1.0, 2.0]), kf.rows(x)
    d2 = (((x_i - kf.cols(y)) / scales) ** 2).sum(-1)
    K, d = (-d2).exp(), x[:, None] - y
    dense = np.exp(-((d / scales) ** 2).sum(-1))
    assert_close(kf.grad(K, d2).dense(device=device), -dense)
    assert_close(
        kf.grad(K.T[1:], scales).dense(device=device), (2 * d**2 / scales**3 * dense[..., None]).swapaxes(0, 1)[1:]
    )
    assert_close(kf.grad(K[:, 1:], x_i).dense(device=device), (-2 * d / scales**2 * dense[..., None])[:, 1:])
    wave = kf.grad((1j * d2).exp(), d2)
    assert_close(wave.dense(device=device), 1j * np.exp(-1j * np.log(dense)))


def test_a_matrix_as_the_variable(device):
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 4, 2, 2)) + 2 * np.eye(2)
    a_i = kf.rows(a, 0)
    assert_close(kf.grad((a_i + kf.cols(b, 0)).logdet(), a_i).dense(device=device), np.linalg.inv(a[:, None] + b).mT)


def test_derivatives_that_are_0():
    x_i, y_j = (axis(np.arange(3.0)) for axis in (kf.rows, kf.cols))
    assert_close(kf.grad((x_i > y_j) * y_j, x_i).dense(), np.zeros((3, 3)))
    assert_close(kf.laplacian(x_i * y_j, x_i).dense(), np.zeros((3, 3)))


def test_a_softmax_of_other_variables_is_a_constant():
    x, y = (torch.arange(3.0) * scale for scale in (1, 2))
    x_i = kf.rows(x)
    assert_close(kf.grad(kf.cols(y).softmax(1) * x_i**2, x_i).dense(), y.softmax(0) * 2 * x[:, None])


def test_the_vector_of_a_product_may_be_plain_and_must_fit():
    (x, y), direction = clouds(4, 5), torch.tensor([1.0, 2, 3], dtype=torch.float64)
    x_i, y_j = kf.rows(x), kf.cols(y)
    assert_close(kf.jvp(kernel(x_i, y_j), x_i, direction).dense(), _all_pairs(jacrev(kernel), x, y) @ direction)
    assert_close(kf.vjp(field(x_i, y_j), x_i, direction).dense(), direction @ _all_pairs(jacrev(field), x, y))
    with pytest.raises(ValueError, match=r"trailing axes of the variable, \(3,\)"):
        kf.jvp(field(x_i, y_j), x_i, y_j[..., :2])
    with pytest.raises(TypeError, match="real floats"):
        kf.vjp(1j * field(x_i, y_j), x_i, y_j)
