"""From a graph and its arrays to kernfold's lazy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import kernfold as kf
from kernfold import LazyArray
from kernfold.keops._core.arrays import HOST, Arrays, complex_dtype
from kernfold.keops._core.frames import Frame
from kernfold.keops._core.nodes import COLS, COMPLEX, NUMBER, ROWS, Node, Number, Variable

# By the keys of their variables: arrays, and numbers, which may be lazy.
Points = Mapping[int, Any]


def held_input(leaf: Any, arrays: Arrays, frame: Frame, takes_number: bool = False) -> Any:
    """What a leaf holds, for `Points`. If the caller `takes_number`, a list of one real is given as that."""
    if type(leaf) is Number:
        return float(leaf.value.real)
    source = leaf.source
    if type(source) is list:
        if takes_number and leaf.dim == 1 and not leaf.flags & COMPLEX:
            return float(source[0])
        dtype, gpu = frame.dtype or arrays.default_dtype(), HOST if frame.gpu is None else frame.gpu
        return arrays.constant(source, complex_dtype(dtype) if leaf.flags & COMPLEX else dtype, gpu)
    if arrays.takes_integers and source.dtype not in arrays.dtypes:
        return arrays.converted(source, frame.dtype or arrays.default_dtype())
    return source


def as_points(array: Any, variable: Variable) -> Any:
    """In the shape (batch axes, points, size), with one point for a parameter."""
    if variable.spare_axis:
        return array.squeeze(variable.spare_axis)
    return array if array.ndim > 1 else array.reshape(1, -1)


def _laid(given: Any, variable: Variable) -> Any:
    """It takes no views, which would cost time in both passes."""
    category, spare_axis = variable.category, variable.spare_axis
    if isinstance(given, LazyArray):
        return given[..., None]
    if category == NUMBER:
        return given
    if not spare_axis and given.ndim > 1:
        return kf.cols(given) if category == COLS else kf.rows(given)
    lazy = kf.asarray(given, trailing=1)
    return lazy.T if (category, spare_axis) in ((ROWS, -3), (COLS, -2)) else lazy


def evaluated(nodes: Sequence[Node], points: Points) -> dict[Node, Any]:
    """The lazy array of each node. Variables that lay one array out alike get the same."""
    values: dict[Node, Any] = {}
    laid: dict[tuple[int, int, int], Any] = {}
    for node in nodes:
        if isinstance(node, Number):
            values[node] = node.value
        elif isinstance(node, Variable):
            if (known := (node.key, node.category, node.spare_axis)) not in laid:
                laid[known] = _laid(points[node.key], node)
            values[node] = laid[known]
        else:
            values[node] = node.op.build(*[values[arg] for arg in node.args], *node.ints)
    return values


def spread(lazy: LazyArray, shape: tuple[int, ...]) -> LazyArray:
    """Over the batch and pair axes of all arguments, including those that the formula does not read."""
    own = lazy.shape
    return lazy if own[:-1] == shape else lazy.broadcast_to(*shape, own[-1])
