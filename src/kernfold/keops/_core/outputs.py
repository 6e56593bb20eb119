"""The `out` buffer of a reduction."""

import math
from typing import Any

from kernfold.keops._core.arrays import Array
from kernfold.keops._core.reductions import REDUCTIONS, shifted_sums
from kernfold.keops._core.terms import Terms


def stored(result: Any, out: Array, terms: Terms, name: str) -> Any:
    """As in KeOps, `out` gets values and indices side by side, and may be sized for the raw sums of exponentials."""
    arrays, reduction = terms.arrays, REDUCTIONS[name]
    if not arrays.holds(out):
        raise arrays.refusal(out, "out")
    size, values = math.prod(out.shape), result
    if isinstance(result, tuple):
        has_vector = not reduction.needs_k or terms.program.roots[0].dim > 1
        indices = arrays.converted(result[1], arrays.dtypes[result[0].dtype][0])
        values = arrays.xp.stack([result[0], indices], -1 - has_vector)
    elif reduction.is_of_exponentials and size > math.prod(result.shape):
        values = shifted_sums(terms, with_total=reduction.needs_weight)
    elif result.dtype != out.dtype and arrays.dtypes.get(result.dtype, ("", False))[1]:
        values = arrays.as_pairs(result)
    is_index = values.dtype not in arrays.dtypes
    if size != math.prod(values.shape) or not (is_index or out.dtype == values.dtype):
        raise ValueError(
            f"out must have the shape {tuple(values.shape)} and the dtype {values.dtype}, "
            f"not {tuple(out.shape)} and {out.dtype}."
        )
    if "Arg" in name and out.dtype in arrays.dtypes and terms.shape[-1] > 2 / arrays.xp.finfo(out.dtype).eps + 1:
        raise ValueError(f"out is of {out.dtype}, which cannot hold each of {terms.shape[-1]} indices. Leave it out.")
    arrays.fill(out, values.reshape(out.shape))
    return out if name == "Sum" and out.dtype == result.dtype else result
