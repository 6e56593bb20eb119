"""KeOps's functions on lazy arrays whose one trailing axis is the vector."""

import math
import string
from collections.abc import Sequence
from typing import Any

import kernfold as kf
from kernfold import LazyArray

Ints = Sequence[int]


def total(x: LazyArray) -> Any:
    return x.sum(-1, keepdims=True)


def like(x: LazyArray, other: Any) -> LazyArray:
    """`x` in the real dtype of `other`, which may be a number."""
    return x.astype(other.real.dtype)


def shaped(x: LazyArray, *shape: int) -> LazyArray:
    return x.reshape(*x.shape[:-1], *shape)


def flat(x: LazyArray, rank: int) -> LazyArray:
    return x.flatten(-rank) if rank else x.unsqueeze(-1)


def zeros(x: LazyArray, dim: int) -> LazyArray:
    return repeated(kf.where(False, x[..., :1], 0), dim)


def repeated(x: LazyArray, dim: int) -> LazyArray:
    return x.broadcast_to(*x.shape[:-1], dim)


def padded(x: LazyArray, start: int, dim: int) -> LazyArray:
    before, after = ([zeros(x, count)] if count else [] for count in (start, dim - start - x.shape[-1]))
    return kf.concat([*before, x, *after], -1)


def rsqrt(x: LazyArray) -> LazyArray:
    return kf.where(x == 0, 0, x.rsqrt())


def sinxdivx(x: LazyArray) -> LazyArray:
    # The quotient's derivatives cancel near 0, and far from it the division by pi would shift the phase.
    return kf.where(abs(x) < 1, (x / math.pi).sinc(), x.sin() / x)


def clamp(x: LazyArray, low: Any, high: Any) -> LazyArray:
    """Where the bounds cross, the lower one is tried first."""
    return kf.where(x < low, low, kf.where(x > high, high, x))


def modulo(x: LazyArray, modulus: LazyArray, offset: LazyArray) -> LazyArray:
    return x - modulus * ((x - offset) / modulus).floor()


def rounded(x: LazyArray, decimals: int) -> LazyArray:
    """Halves go away from 0."""
    scale = 10.0 ** abs(decimals)
    scaled = x * scale if decimals >= 0 else x / scale
    whole = scaled.trunc()
    whole = kf.where(abs(scaled - whole) >= 0.5, whole + scaled.sign(), whole)
    return whole / scale if decimals >= 0 else whole * scale


def one_hot(x: LazyArray, dim: int) -> LazyArray:
    position = (x + 0.5).floor()
    # A float out of range has no integer to become.
    label = kf.where((position >= 0) & (position < dim), position, -1).sum(-1).astype("int32")
    return kf.one_hot(label, dim, dtype=x.dtype)


def sqnorm(x: LazyArray) -> Any:
    return total(x.real**2 + x.imag**2 if x.is_complex() else x**2)


def weighted_sqnorm(weights: LazyArray, x: LazyArray) -> Any:
    if weights.shape[-1] == 1:
        return weights * sqnorm(x)
    return total(weights * x**2 if weights.shape[-1] == x.shape[-1] else x * matrix_times_vector(weights, x))


def matrix_times_vector(matrix: LazyArray, vector: LazyArray) -> Any:
    width = vector.shape[-1]
    return (shaped(matrix, matrix.shape[-1] // width, width) * vector.unsqueeze(-2)).sum(-1)


def vector_times_matrix(vector: LazyArray, matrix: LazyArray) -> Any:
    height = vector.shape[-1]
    return (vector[..., None] * shaped(matrix, height, matrix.shape[-1] // height)).sum(-2)


def tensordot(
    a: LazyArray, b: LazyArray, a_shape: Ints, b_shape: Ints, a_axes: Ints, b_axes: Ints, places: Ints = ()
) -> LazyArray:
    """Axis k of the contraction goes to `places[k]`."""
    letters = iter(string.ascii_letters)
    left = [next(letters) for _ in a_shape]
    shared = {b_axis: left[a_axis] for a_axis, b_axis in zip(a_axes, b_axes, strict=True)}
    right = [shared.get(axis) or next(letters) for axis in range(len(b_shape))]
    kept = [letter for letter in left + right if letter not in shared.values()]
    if places:
        kept = [letter for _, letter in sorted(zip(places, kept, strict=True))]
    subscripts = "...{},...{}->...{}".format(*map("".join, (left, right, kept)))
    return flat(kf.einsum(subscripts, shaped(a, *a_shape), shaped(b, *b_shape)), len(kept))


def kron(a: LazyArray, b: LazyArray, a_shape: Ints, b_shape: Ints) -> LazyArray:
    left = shaped(a, *(length for own in a_shape for length in (own, 1)))
    right = shaped(b, *(length for own in b_shape for length in (1, own)))
    return flat(left * right, 2 * len(a_shape))


def bspline(knots: LazyArray, x: LazyArray, degree: int) -> LazyArray:
    """By the recursion of Cox and de Boor."""
    basis = like((knots[..., :-1] <= x) & (x < knots[..., 1:]), knots)
    for step in range(1, degree + 1):
        starts, stops = knots[..., :-step], knots[..., step:]
        shares = kf.where(starts < stops, basis / (stops - starts), 0)
        basis = ((x - starts) * shares)[..., :-1] + ((stops - x) * shares)[..., 1:]
    return basis


def soft_dtw(x: LazyArray, y: LazyArray, gamma: LazyArray) -> Any:
    """The table is filled by antidiagonals, so the Python work grows with the lengths rather than their product."""
    height, width = x.shape[-1], y.shape[-1]
    backwards = y.flip(-1)
    # Each antidiagonal holds -cost / gamma, for the rows from its `first` on.
    older = last = -((x[..., :1] - y[..., :1]) ** 2) / gamma
    older_first = last_first = 0
    for diagonal in range(1, height + width - 1):
        first, stop = max(0, diagonal - width + 1), min(height, diagonal + 1)
        # Cells in the first row or column have one predecessor, and the others three.
        low, high = max(first, 1), min(stop, diagonal)
        parts = [last[..., :1]] if first == 0 else []
        if low < high:
            sources = [(last, low - last_first), (last, low - 1 - last_first), (older, low - 1 - older_first)]
            parts.append(kf.stack([each[..., at : at + high - low] for each, at in sources], -1).logsumexp(-1))
        if stop > diagonal:
            parts.append(last[..., -1:])
        shift = width - 1 - diagonal
        costs = (x[..., first:stop] - backwards[..., first + shift : stop + shift]) ** 2
        older, older_first, last, last_first = last, last_first, kf.concat(parts, -1) - costs / gamma, first
    return -gamma * last


def from_pairs(x: LazyArray) -> Any:
    return x[..., ::2] + 1j * x[..., 1::2]


def to_pairs(z: LazyArray) -> LazyArray:
    return flat(kf.stack([z.real, z.imag], -1), 2)


def to_complex(x: LazyArray) -> LazyArray:
    return x.astype("complex128" if x.dtype.itemsize == 8 else "complex64")
