"""The arrays and dtypes that users pass, and which may meet."""

from typing import Any

import numpy as np

from kernfold import frameworks
from kernfold.formula.dtypes import FLOAT64, INEXACT, WORKING, real_of
from kernfold.formula.node import Shape
from kernfold.frameworks.guests import guest_array
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import ArrayInfo, Place, unsupported_dtype
from kernfold.lazy.stand_in import revealed


def as_array(value: Any, place: Place | None = None, float_dtype: str = FLOAT64) -> tuple[Any, ArrayInfo]:
    info = frameworks.inspect(value)
    if info is None and isinstance(value, list | tuple):
        place = place or NUMPY
        value = place.from_list(value, real_of(float_dtype) if float_dtype in INEXACT else place.default_float())
        info = frameworks.inspect(value)
    if info is None and (info := frameworks.inspect(value := revealed(value))) is None:
        if (guest := guest_array(value)) is None:
            raise TypeError(
                f"Cannot take a {type(value).__name__} here. Pass an array of NumPy, torch, JAX or CuPy, another that "
                "has DLPack, a data frame or a list."
            )
        return as_array(guest)
    return value, info


def shared_place(first: Place | None, second: Place | None, a: Shape, b: Shape) -> Place | None:
    if first is second or second is None:
        return first
    if first is None:
        return second
    if first.framework != second.framework:
        way = "torch.as_tensor" if "torch" in (first.framework, second.framework) else "the other's asarray"
        remedy = f"Convert one of them, for instance with {way}."
    else:
        remedy = "Move them to one device with .to(device)."
    raise ValueError(f"Cannot mix an array of shape {a} ({first}) with one of shape {b} ({second}). {remedy}")


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy or torch dtype, or of one given as a string or a Python type."""
    is_torch = type(dtype).__module__ == "torch"
    is_name = isinstance(dtype, str) and dtype in WORKING
    name = str(dtype).removeprefix("torch.") if is_torch or is_name else np.dtype(dtype).name
    if name not in WORKING:
        raise unsupported_dtype(name)
    return name
