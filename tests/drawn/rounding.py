"""How far rounding can move a result: the dense program is run again, with noise on every step that rounds."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

# These only move or choose values.
_EXACT = frozenset(
    """where cat stack clone _to_copy gather index flip sort amax amin maximum minimum clamp clamp_min clamp_max relu
    neg abs sign sgn copysign detach complex tril triu masked_fill slice_backward select_backward diagonal_backward
    _unsafe_view scatter threshold_backward""".split()  # noqa: SIM905
)
# These may cancel, so their error is relative to the same operation on magnitudes.
_SUMS = frozenset({"add", "sub", "rsub", "sum", "mean", "mm", "bmm", "mv", "dot"})


def _magnitude(value):
    return (
        abs(value)
        if isinstance(value, float | complex) or (torch.is_tensor(value) and value.dtype != torch.bool)
        else value
    )


def _bits(array):
    return np.ascontiguousarray(array).view(np.uint64)


class Noise(TorchDispatchMode):
    """Moves each result by up to `size` times its magnitude, in backward passes too.

    Equal values of one result move alike, so that ties stay ties. Short numbers, such as counts, are exact.
    """

    def __init__(self, size, seed):
        super().__init__()
        self._size, self._rng = size, np.random.default_rng(seed)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        name = function.overloadpacket.__name__
        if function.is_view or name in _EXACT or name.endswith("_") or "empty" in name:
            return result
        if isinstance(result, tuple):
            return tuple(self._moved(each, each) for each in result)
        if name == "_softmax_backward_data":
            # It subtracts the rates' weighted mean from each. That may leave exactly 0, which `_moved` would not move.
            rates, weights, axis = args[0].abs(), args[1], args[2]
            terms = weights * (rates + (weights * rates).sum(axis, keepdim=True))
            return result.add_(self._moved(terms.clone(), terms) - terms)
        scale = result
        if name in _SUMS:
            summing = torch.add if name in ("add", "sub", "rsub") else function
            scale = summing(*map(_magnitude, args), **(kwargs or {}))
        return self._moved(result, scale)

    def _moved(self, result, scale):
        if not torch.is_tensor(result) or result.dtype not in (torch.float64, torch.complex128):
            return result
        if result.is_meta or result._is_zerotensor():
            return result
        scale = np.atleast_1d(scale.detach().abs().double().numpy())
        scale = np.where((_bits(scale) << np.uint64(28) != 0) & np.isfinite(scale), scale, 0)
        bits = _bits((result.real + result.imag if result.is_complex() else result).detach().numpy())
        noise = self._hashed(bits) + 1j * self._hashed(bits) if result.is_complex() else self._hashed(bits)
        return result.add_(torch.from_numpy(self._size * scale * noise).reshape(result.shape))

    def _hashed(self, bits):
        """Numbers from -1 to 1."""
        key = self._rng.integers(2**63, dtype=np.uint64) * np.uint64(2) + np.uint64(1)
        return ((bits ^ (bits >> np.uint64(32))) * key).view(np.int64) / 2.0**63
