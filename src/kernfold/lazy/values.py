"""The values of a term, stored."""

from typing import Any, Final

from kernfold.formula.dtypes import COMPLEXES
from kernfold.formula.node import COL, ROW, Shape
from kernfold.frameworks.numpy import NUMPY
from kernfold.frameworks.place import Place
from kernfold.lazy import terms
from kernfold.lazy.calls import prepare
from kernfold.lazy.layout import Layout
from kernfold.lazy.terms import Term
from kernfold.lazy.translate import Part, Request
from kernfold.problem.reductions import Dense

# Lanes run along the axis that is not reduced, which should be the one that is adjacent in memory.
_EVERY_VALUE: Final = Request(ROW, (Part(Dense),))
_DIAGONAL: Final = Request(COL, (Part(Dense),), diagonal=True)


def delivered(array: Any, place: Place, dtype: str, shape: Shape | None = None) -> Any:
    """A result as dense code would return it."""
    array = place.converted(array, dtype)
    if shape is not None and tuple(array.shape) != shape:
        array = array.reshape(shape)
    return array[()] if place is NUMPY and not array.ndim else array


def _values(term: Term, layout: Layout, request: Request, device: object, shape: Shape) -> Any:
    call = prepare([terms.as_real(term)], layout, term.place, request, device)
    (values,) = call.run()
    return delivered(
        call.place.as_complex(values) if term.dtype in COMPLEXES else values, call.place, term.dtype, shape
    )


def dense(term: Term, device: object) -> Any:
    return _values(term, term.layout, _EVERY_VALUE, device, term.layout.shape)


def main_diagonal(term: Term, device: object) -> Any:
    """Of a square term, with the shape (batch axes, M, trailing axes)."""
    layout = term.layout
    return _values(term, layout.reduced(COL), _DIAGONAL, device, (*layout.batch, layout.rows, *layout.value))
