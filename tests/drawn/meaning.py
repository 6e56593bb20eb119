"""What the names in a drawn program mean, on lazy arrays and on dense tensors. The dense side is torch alone."""

from functools import cache
from types import SimpleNamespace

import torch

import kernfold

LAZY = {
    "torch": torch,
    "kf": kernfold,
    "transposed": lambda x, rank: x.T,
    "pair_diagonal": lambda x, rank: x.diagonal(),
    "dense": lambda x: x.dense(),
    "variable": lambda x, like: x,
    "jacobian": lambda value, variable, rank: kernfold.jacobian(value, variable),
    "kmin": lambda x, k, axis: x.kmin(k, axis),
    "kmax": lambda x, k, axis: x.kmax(k, axis),
    "together": lambda x, axis: x.reduce(["sum", "max", "logsumexp"], axis),
}


def _sorted(x, k, axis, descending):
    return tuple(each.narrow(axis, 0, k) for each in x.sort(dim=axis, descending=descending, stable=True))


def _first(x, axis, keepdims, pick):
    """Of equal values, the first takes the whole derivative."""
    picked = x.take_along_dim(pick(x, axis % x.ndim, keepdim=True), axis % x.ndim)
    return picked if keepdims else picked.squeeze(axis)


def _logsumexp(x, axis, keepdims=False, weights=1):
    shift = x.detach().amax(axis, keepdim=True) if x.numel() else x.detach().sum(axis, keepdim=True)
    result = (weights * (x - shift).exp()).sum(axis, keepdim=True).log() + shift
    return result if keepdims else result.squeeze(axis)


class _Digamma(torch.autograd.Function):
    """torch's own derivative of it has only 10 digits."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.digamma()

    @staticmethod
    def backward(ctx, rate):
        return rate * torch.special.zeta(2, *ctx.saved_tensors)


class _Lgamma(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.lgamma()

    @staticmethod
    def backward(ctx, rate):
        return rate * _Digamma.apply(*ctx.saved_tensors)


def _matern(d2, nu):
    r = (2 * nu * d2).sqrt()
    return {0.5: 1, 1.5: 1 + r, 2.5: 1 + r + r * r / 3}[nu] * (-r).exp()


def _det(matrix):
    """By cofactors. torch's own second derivative can go through an SVD, and is then NaN at equal singular values."""

    @cache
    def minor(columns):
        last_row = matrix[..., len(columns) - 1, :]
        if len(columns) == 1:
            return last_row[..., columns[0]]
        return sum(
            (-1) ** (len(columns) - 1 + at) * last_row[..., column] * minor(columns[:at] + columns[at + 1 :])
            for at, column in enumerate(columns)
        )

    return minor(tuple(range(matrix.shape[-1])))


def _jacobian(value, variable, rank):
    """`variable` has an entry for each pair, so a sum over the pairs keeps their derivatives apart."""
    pairs = value.shape[: value.ndim - rank]
    if not value.requires_grad:
        return value.new_zeros(value.shape + variable.shape[len(pairs) :])
    components = value.reshape(*pairs, value.shape[len(pairs) :].numel()).unbind(-1)
    slopes = [
        torch.autograd.grad(each.sum(), variable, create_graph=True, materialize_grads=True) for each in components
    ]
    return torch.stack([slope for (slope,) in slopes], len(pairs)).reshape(value.shape + variable.shape[len(pairs) :])


DENSE = {
    "torch": torch,
    "kf": SimpleNamespace(
        rows=lambda x, axis: x.unsqueeze(axis),
        cols=lambda x, axis: x.unsqueeze(axis - 1),
        row_index=lambda count: torch.arange(count)[:, None],
        col_index=lambda count: torch.arange(count)[None, :],
        astype=lambda x, name: x.to(torch.float64 if name.startswith("float") else getattr(torch, name)),
        min=lambda x, axis, keepdims=False: _first(x, axis, keepdims, torch.argmin),
        max=lambda x, axis, keepdims=False: _first(x, axis, keepdims, torch.argmax),
        logsumexp=_logsumexp,
        trace=lambda x: x.diagonal(0, -2, -1).sum(-1),
        det=_det,
        one_hot=torch.nn.functional.one_hot,
        matern=_matern,
        lgamma=_Lgamma.apply,
    ),
    "transposed": lambda x, rank: x.swapaxes(-rank - 1, -rank - 2),
    "pair_diagonal": lambda x, rank: x.diagonal(0, -rank - 2, -rank - 1),
    "dense": lambda x: x,
    "variable": lambda x, like: x.expand(like),
    "jacobian": _jacobian,
    "kmin": lambda x, k, axis: _sorted(x, k, axis, False),
    "kmax": lambda x, k, axis: _sorted(x, k, axis, True),
    "together": lambda x, axis: (x.sum(axis), _first(x, axis, False, torch.argmax), _logsumexp(x, axis)),
}
