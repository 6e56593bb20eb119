"""Check the arguments of a launch against a signature, and turn them into the bytes that the kernel reads."""

import ctypes
import math
import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np

from kernfold.inline._arrays import Framework, framework_of
from kernfold.inline._signatures import Layout, Parameter, Signature

# Each raises an error whose text continues the name of the parameter.
Packer = Callable[[Any], bytes]

_ADDRESS: Final = struct.Struct("=Q").pack
_WIDEST_LOAD: Final = 16
_FLOAT_CODES: Final = {"float16": "=e", "float32": "=f", "float64": "=d"}
_COMPLEX: Final = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}


def _refusal(wanted: str, value: Any) -> TypeError:
    kind = type(value)
    name = kind.__name__ if kind.__module__ == "builtins" else f"{kind.__module__.split('.')[0]}.{kind.__name__}"
    return TypeError(f"takes {wanted}, not {name}")


def _integer_packer(dtypes: Sequence[str], size: int) -> Packer:
    ranges = [(0, 1) if each == "bool" else (np.iinfo(each).min, np.iinfo(each).max) for each in dtypes]
    low, high, mask = ranges[0][0], ranges[-1][1], (1 << 8 * size) - 1

    def packed(value: Any) -> bytes:
        if type(value) is not int:
            if not isinstance(value, numbers.Integral | np.bool_):
                raise _refusal("a bool" if high == 1 else "an integer", value)
            value = int(value)
        if not low <= value <= high:
            raise ValueError(f"takes values from {low} to {high}, not {value}")
        return int.to_bytes(value & mask, size, "little")

    return packed


def _bfloat16(value: float) -> bytes:
    """Rounded once, to even. Going through float32 would round twice."""
    if value and math.isfinite(value):
        exponent = max(math.frexp(value)[1], -125) - 8
        value = math.copysign(math.ldexp(round(math.ldexp(value, -exponent)), exponent), value)
    return struct.pack("=f", value)[2:]


def _float_packer(dtype: str) -> Packer:
    pack = _bfloat16 if dtype == "bfloat16" else struct.Struct(_FLOAT_CODES[dtype]).pack

    def packed(value: Any) -> bytes:
        if type(value) is not float and not isinstance(value, numbers.Real):
            raise _refusal("a real number", value)
        try:
            return pack(float(value))
        except OverflowError:
            raise ValueError(f"cannot hold {value}, which is beyond the range of {dtype}") from None

    return packed


def _value_packer(layout: Layout) -> Packer:
    size, dtypes, count = layout
    scalar = None
    if dtypes and not dtypes[0].startswith("float8"):
        scalar = _float_packer(dtypes[0]) if "float" in dtypes[0] else _integer_packer(dtypes, size // count)
        if count == 1:
            return scalar

    def packed(value: Any) -> bytes:
        if count == 2 and isinstance(value, complex | np.complexfloating):
            value = value.real, value.imag
        if scalar and isinstance(value, tuple | list):
            if len(value) != count:
                raise ValueError(f"takes {count} numbers, not {len(value)}")
            return b"".join(map(scalar, value))
        if not isinstance(value, bytes | bytearray | ctypes.Structure | ctypes.Union):
            raise _refusal(f"a tuple of {count} numbers" if scalar else "bytes or a ctypes.Structure", value)
        if len(found := bytes(value)) != size:
            raise ValueError(f"takes {size} bytes, not {len(found)}")
        return found

    return packed


class _Pointer:
    """The arrays that it can point to. `dtypes` is empty if any will do."""

    def __init__(self, layout: Layout) -> None:
        size, dtypes, count = layout
        if size and not dtypes:
            dtypes = ("uint8", "int8", f"records of {size} bytes")
        elif count % 2 == 0 and dtypes and dtypes[0] in _COMPLEX:
            dtypes = (*dtypes, _COMPLEX[dtypes[0]])
        # The compiler does not tell the alignment, so this is the most that the size allows.
        self.dtypes, self.size, self.alignment = dtypes, size or 1, min(size & -size or 1, _WIDEST_LOAD)

    def refusal(self, value: Any, gpu: int, dtype: str, address: int, size: int, fault: str) -> Exception:
        if gpu < 0:
            return ValueError(f"is on the device {value.device}. Move it to the GPU")
        if self.dtypes and dtype not in self.dtypes:
            return TypeError(f"takes an array of {' or '.join(self.dtypes)}, not {dtype}")
        if fault:
            return ValueError(fault)
        if address % self.alignment:
            return ValueError(f"must start at a multiple of {self.alignment} bytes, and this view does not. Copy it")
        return ValueError(f"has {size} bytes, which is not a whole number of its elements of {self.size}")


def _label(parameter: Parameter, position: int) -> str:
    return f"parameter {parameter.name or position + 1} ({parameter.spelling})"


class Arguments:
    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._takers = [
            _Pointer(each.layout) if each.is_pointer else _value_packer(each.layout) for each in signature.parameters
        ]

    def _miscount(self, given: int) -> TypeError:
        parameters = self._signature.parameters
        missing = f": {_label(parameters[given], given)} has none" if given < len(parameters) else ""
        return TypeError(f"{self._signature} takes {len(parameters)} argument(s), not {given}{missing}.")

    def packed(self, values: Sequence[Any]) -> tuple[list[bytes], Framework | None, int]:
        """The bytes of each. Then the framework and the GPU of the arrays, if there is one."""
        if len(values) != len(self._takers):
            raise self._miscount(len(values))
        words: list[bytes] = []
        home, home_gpu = None, -1
        try:
            for taker, value in zip(self._takers, values):  # noqa: B905
                if not isinstance(taker, _Pointer):
                    words.append(taker(value))
                    continue
                if (framework := framework_of(type(value))) is None:  # type: ignore[arg-type]
                    if value is not None:
                        raise _refusal("a torch or CuPy array on the GPU", value)
                    words.append(_ADDRESS(0))
                    continue
                gpu, dtype, address, size, fault = framework.read(value)
                is_misplaced = gpu < 0 or address % taker.alignment or size % taker.size
                if is_misplaced or fault or (dtype not in taker.dtypes and taker.dtypes):
                    raise taker.refusal(value, gpu, dtype, address, size, fault)
                if home is None:
                    home, home_gpu = framework, gpu
                elif gpu != home_gpu:
                    raise ValueError(f"is on cuda:{gpu}, and the arrays before it are on cuda:{home_gpu}")
                elif framework is not home and framework.stream(gpu) != home.stream(gpu):
                    raise ValueError("comes from another framework than the arrays before it, on another stream")
                words.append(_ADDRESS(address))
        except (TypeError, ValueError) as error:
            label = _label(self._signature.parameters[len(words)], len(words))
            raise type(error)(f"{self._signature.name}: {label} {error}.") from None
        return words, home, home_gpu
