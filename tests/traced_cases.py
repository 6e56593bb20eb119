"""Programs for the frameworks that trace. Each takes `x_i`, `y_j`, a matrix `b` and a scalar `s`, lazy or dense."""

import numpy as np
import torch
from support import assert_close, exact, random

import kernfold as kf


def _d2(x, y):
    return ((x - y) ** 2).sum(-1)


def _is_lazy(x):
    return isinstance(x, kf.LazyArray)


def _nearest(x, y, b, s):
    d2 = _d2(x, y) * s
    return d2.kmin(3, -1) if _is_lazy(x) else tuple(d2.topk(3, -1, largest=False))


def _several(x, y, b, s):
    d2 = _d2(x, y)
    return d2.reduce(["min", "argmin", "sum"], -2) if _is_lazy(x) else (d2.amin(-2), d2.argmin(-2), d2.sum(-2))


def _masked(x, y, b, s):
    d2 = _d2(x, y)
    if _is_lazy(x):
        return kf.where(kf.row_index(d2.shape[-2]) != kf.col_index(d2.shape[-1]), 1 / (d2 + s), 0) @ b
    return torch.where(torch.arange(d2.shape[-2])[:, None] != torch.arange(d2.shape[-1]), 1 / (d2 + s), 0) @ b


def _matrices(x, y, b, s):
    d = x - y
    eye = [[1, 0, 0], [0, 1, 0], [0, 0, 1]] if _is_lazy(x) else torch.eye(3)
    return (d[..., None] * d[..., None, :] * s + eye).logdet().sum(-1)


def _symbolic_gradient(x, y, b, s):
    K = (-_d2(x, y) * s).exp()
    return (kf.grad(K, x) if _is_lazy(x) else -2 * s * (x - y) * K[..., None]).sum(-2)


def _product_of_matrices(x, y, b, s):
    K = (-_d2(x, y) * s).exp()
    return (K.mT @ K) @ b


def _stored(x, y, b, s):
    return (_d2(x, y) * s).dense() if _is_lazy(x) else _d2(x, y) * s


PROGRAMS = {
    "product": lambda x, y, b, s: (-_d2(x, y) / (2 * s**2)).exp() @ b,
    "product on the left": lambda x, y, b, s: b.mT @ (s - _d2(x, y)).mT,
    "logsumexp": lambda x, y, b, s: (-_d2(x, y) / s).logsumexp(-2),
    "attention": lambda x, y, b, s: ((x * y).sum(-1) / s).softmax(-1) @ b,
    "softmax within": lambda x, y, b, s: (_d2(x, y).softmax(-1) ** 2 * s).sum(-2),
    "mean of all": lambda x, y, b, s: (_d2(x, y) + s).sqrt().mean(),
    "variance": lambda x, y, b, s: (_d2(x, y) * s).var(-1, correction=1),
    "deviation": lambda x, y, b, s: (_d2(x, y) * s).std(-1, unbiased=False),
    "prod": lambda x, y, b, s: (1 + _d2(x, y) * s / 20).prod(-1),
    "any": lambda x, y, b, s: (_d2(x, y) < s / 10).any(-1),
    "max of all": lambda x, y, b, s: (_d2(x, y) * s).amax((-2, -1)),
    "complex": lambda x, y, b, s: (1j * (x * y).sum(-1) * s).exp().sum(-1).imag,
    "nearest": _nearest,
    "several": _several,
    "masked": _masked,
    "matrices": _matrices,
    "symbolic gradient": _symbolic_gradient,
    "product of matrices": _product_of_matrices,
    "stored": _stored,
}


def on_arrays(name):
    program = PROGRAMS[name]
    return lambda x, y, b, s: program(kf.rows(x), kf.cols(y), b, s)


def densely(name, x, y, b, s):
    x, y, b, s = (exact(each) if torch.is_tensor(each) else each for each in (x, y, b, s))
    return PROGRAMS[name](x[..., :, None, :], y[..., None, :, :], b, s)


def inputs(m, n, batch=(), device="cpu", dtype=torch.float64, grad=True):
    shapes = [(*batch, m, 3), (n, 3), (*batch, n, 2), ()]
    return [
        random(*shape, seed=m + at, dtype=dtype, device=device).add(0.2).requires_grad_(grad)
        for at, shape in enumerate(shapes)
    ]


def as_tuple(results):
    return tuple(results) if isinstance(results, tuple | list) else (results,)


def weights_for(result):
    return random(*result.shape, seed=7) - 0.3


def first_gradients(results, tensors):
    """Of the first result."""
    first = exact(as_tuple(results)[0])
    if not first.requires_grad:
        return []
    return torch.autograd.grad(first, tensors, weights_for(first), materialize_grads=True)


def assert_same_results(got, want, tensors=(), tolerance=None):
    for own, other in zip(as_tuple(got), as_tuple(want), strict=True):
        assert_close(own, other, tolerance)
    if tensors:
        for own, other in zip(first_gradients(got, tensors), first_gradients(want, tensors), strict=True):
            assert_close(own, other, tolerance or 1e-10)


def _labels(count, kinds):
    return np.arange(count) * 7 % kinds


def _edge_list(m, n):
    return np.arange(3 * m) * 5 % (m - 1), np.arange(3 * m) ** 2 % n


def _counts(m, n, rows, cols):
    counts = np.zeros((m, n))
    np.add.at(counts, (rows, cols), 1)
    return counts


def _block_counts(m, n):
    counts = np.zeros((m, n))
    counts[:4, 2:n], counts[5:m, :3] = 1, 1
    return counts


# Each has its arrays for M by N points, its constructor, and how often it holds each pair of the points x and y.
PAIR_SETS = {
    "segments": (
        lambda m, n: [_labels(m, 3), _labels(n, 4)],
        lambda x, y, a, b: kf.pairs.segments(a, b),
        lambda x, y: _labels(len(x), 3)[:, None] == _labels(len(y), 4),
    ),
    "edges": (
        _edge_list,
        lambda x, y, i, j: kf.pairs.edges(i, j),
        lambda x, y: _counts(len(x), len(y), *_edge_list(len(x), len(y))),
    ),
    "edge index": (
        lambda m, n: [np.stack(_edge_list(m, n)[::-1])],
        lambda x, y, both: kf.pairs.from_edge_index(both, shape=(x.shape[0], y.shape[0])),
        lambda x, y: _counts(len(x), len(y), *_edge_list(len(x), len(y))),
    ),
    "band": (
        lambda m, n: [],
        lambda x, y: kf.pairs.band(-2, 3),
        lambda x, y: np.triu(np.tri(len(x), len(y), 3), -2),
    ),
    "blocks": (
        lambda m, n: [np.array([[0, 4], [5, m]]), np.array([[2, n], [0, 3]]), np.eye(2, dtype=bool)],
        lambda x, y, rows, cols, keep: kf.pairs.blocks(rows, cols, keep),
        lambda x, y: _block_counts(len(x), len(y)),
    ),
    "within": (
        lambda m, n: [],
        lambda x, y: kf.pairs.within(x, y, 0.6),
        lambda x, y: torch.cdist(exact(x), exact(y)).detach().numpy() <= 0.6,
    ),
}


def over_pairs(pairs, x, y, b):
    K = (-_d2(kf.rows(x), kf.cols(y))).exp().on(pairs)
    return K @ b, K.sum(0), K.mean(1)


def over_counts(counts, x, y, b):
    counts = torch.as_tensor(counts, dtype=torch.float64)
    K = (-_d2(exact(x)[:, None], exact(y))).exp() * counts
    return K @ exact(b), K.sum(0), K.sum(1) / counts.sum(1)
