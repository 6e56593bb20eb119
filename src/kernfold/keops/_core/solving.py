"""Linear solves, through `kf.linalg`."""

import math
import warnings
from functools import partial
from typing import Any, Final

import numpy as np

import kernfold as kf
from kernfold import LazyArray
from kernfold.keops._core.arrays import Array, Arrays
from kernfold.keops._core.evaluation import Points, as_points, evaluated, spread
from kernfold.keops._core.nodes import COLS, ROWS, Node, Variable, ordered, rebuilt, variables
from kernfold.keops._core.operations import call
from kernfold.keops._core.ranges import Restriction
from kernfold.keops._core.terms import Terms

# The key of the variable that is solved for.
UNKNOWN: Final = -1
# What to try once a method has shown that it does not suit the matrix.
_NEXT_METHOD: Final = {"not positive definite": "minres", "not symmetric": "lstsq"}


def is_unknown(node: Node) -> bool:
    return isinstance(node, Variable) and node.key == UNKNOWN


def in_the_unknown(formula: Node, unknown: Variable, axis: int) -> Node:
    """The formula of a solve, with the variable to solve for marked."""
    if unknown.category != axis:
        raise ValueError(f"A solve along axis {axis} sums over {'ij'[axis]}, so its unknown must be indexed by that.")

    def marked(leaf: Node) -> Node:
        if isinstance(leaf, Variable) and leaf.key == unknown.key:
            return Variable(UNKNOWN, leaf.dim, leaf.category, leaf.flags)
        return leaf

    (formula,) = rebuilt([formula], marked)
    if formula.dim != unknown.dim or not any(map(is_unknown, ordered([formula]))):
        raise ValueError(f"The formula of a solve must be linear in the unknown, and have its size, {unknown.dim}.")
    return formula


def _factor(node: Node, factors: dict[Node, Node | None]) -> Node | None:
    """`factors` has an entry for each argument that depends on the unknown, which is its own."""
    name, given = node.op.name, [factors.get(arg, arg) for arg in node.args]
    depends = tuple(arg in factors for arg in node.args)
    if None in given or any(arg.dim != 1 for arg in node.args if arg not in factors):
        return None
    found: list[Any] = given
    if name == "Mult" and sum(depends) == 1 and is_unknown(found[depends[1]]):
        return node.args[depends[0]]
    is_linear = name in ("Add", "Subtract", "Minus") and all(depends)
    is_linear |= (name == "Mult" and sum(depends) == 1) or (name == "Divide" and depends == (True, False))
    return call(name, found) if is_linear and not any(map(is_unknown, found)) else None


def scalar_kernel(formula: Node) -> Node | None:
    """The `K` for which the formula is `K * unknown`, if it plainly has that form."""
    factors: dict[Node, Node | None] = {}
    for node in ordered([formula]):
        if isinstance(node, Variable) and node.key == UNKNOWN:
            factors[node] = node if node.category == COLS else None
        elif any(arg in factors for arg in node.args):
            factors[node] = _factor(node, factors)
    kernel = factors[formula]
    # A number alone is no lazy array.
    is_lazy = kernel is not None and any(each.category in (ROWS, COLS) for each in variables([kernel]))
    return kernel if is_lazy else None


class _Products:
    """A formula that is linear in the unknown, summed over j. All components of all points form one vector."""

    def __init__(self, terms: Terms, nodes: list[Node], points: Points) -> None:
        self._nodes, self._shape, self._xp = nodes, terms.shape, terms.arrays.xp
        self._restriction, self._how = terms.restriction, dict(terms.how)
        self._unknowns = {node.category: node for node in nodes if isinstance(node, Variable) and is_unknown(node)}
        self._numbers = {key: each for key, each in points.items() if type(each) is float}
        self._keys = [key for key in points if key not in self._numbers]

    def operator(self, points: Points) -> kf.linalg.Operator:
        *batch, size, _ = self._shape
        shape, arrays = (*batch, *[size * self._nodes[-1].dim] * 2), [points[key] for key in self._keys]
        return kf.linalg.from_function(partial(self._product, False), shape, arrays, partial(self._product, True))

    def _product(self, is_transposed: bool, vectors: Array, *arrays: Array) -> Array:
        """Each column of `vectors` becomes a batch entry."""
        xp, (*batch, size, _), columns, formula = self._xp, self._shape, vectors.shape[-1], self._nodes[-1]
        vectors = xp.moveaxis(xp.broadcast_to(vectors, (*batch, *vectors.shape[-2:])), -1, 0)
        vectors = vectors.reshape((columns, *batch, size, formula.dim))
        points = {**self._numbers, **dict(zip(self._keys, arrays, strict=True)), UNKNOWN: vectors[...]}
        values = evaluated(self._nodes, points)
        shares = [(values[formula], -2)]
        if is_transposed:
            shares = [
                (kf.vjp(values[formula], values[unknown], kf.rows(vectors)), -2 if category == ROWS else -3)
                for category, unknown in self._unknowns.items()
            ]
        image: Array = sum(
            _kept(lazy, (columns, *self._shape), self._restriction).sum(axis, **self._how) for lazy, axis in shares
        )
        return xp.moveaxis(image.reshape((columns, *batch, size * formula.dim)), 0, -1)


def _kept(lazy: LazyArray, shape: tuple[int, ...], restriction: Restriction | None) -> LazyArray:
    return spread(lazy, shape).on(restriction.pairs) if restriction else spread(lazy, shape)


def solved(terms: Terms, alpha: Any, eps: float) -> Array:
    """The roots are the formula or its scalar kernel, and the variable that is the right-hand side."""
    (formula, rhs), (*batch, size, cols), arrays = terms.program.roots, terms.shape, terms.arrays
    if size != cols:
        raise ValueError(f"A solve needs as many points along i as along j, not {size} and {cols}.")
    assert isinstance(rhs, Variable)
    nodes, points, xp = ordered([formula]), terms.points(), arrays.xp
    shift, b = _shift(alpha, arrays), xp.broadcast_to(as_points(points[rhs.key], rhs), (*batch, size, rhs.dim))
    if not any(map(is_unknown, nodes)) and dict(terms.how).keys() - {"device"}:
        # The products of a lazy matrix would use the usual accumulator.
        nodes = ordered([call("Mult", [formula, Variable(UNKNOWN, rhs.dim, COLS)])])
    if not any(map(is_unknown, nodes)):
        kernel = _kept(evaluated(nodes, points)[formula], terms.shape, terms.restriction).sum(-1)
        return _solution(kernel, b, shift, eps, dict(terms.how).get("device"), arrays)
    if getattr(shift, "ndim", 0):
        shift = xp.broadcast_to(shift[..., None], b.shape).reshape((*batch, size * rhs.dim))
    matrix = _Products(terms, nodes, points).operator(points)
    return _solution(matrix, b.reshape((*batch, size * rhs.dim, 1)), shift, eps, None, arrays).reshape(b.shape)


def _shift(alpha: Any, arrays: Arrays) -> Any:
    if not arrays.holds(alpha):
        return float(alpha)
    if math.prod(alpha.shape) == 1:
        return alpha.reshape(())
    if alpha.ndim < 2 or alpha.shape[-1] != 1:
        raise ValueError(
            f"alpha must be a number, or one for each point in the shape (M, 1), not {tuple(alpha.shape)}."
        )
    return alpha[..., 0]


def _tolerance(b: Array, eps: float, arrays: Arrays) -> float:
    """KeOps bounds the mean square of the residual by `eps ** 2`. A small `b` gets that bound relative to its size."""
    if not (isinstance(eps, int | float | np.number) and 0 <= eps < math.inf):
        raise ValueError(f"eps must be a finite number, 0 or more, not {eps!r}.")
    if not math.prod(b.shape):
        return float(eps)
    try:
        largest = float(arrays.read(abs(b).max()))
    except RuntimeError:
        # Under vmap there is no one size to read.
        largest = 1.0
    return float(eps) / largest if 1 < largest < math.inf else float(eps)


def _solution(matrix: Any, b: Array, shift: Any, eps: float, device: str | None, arrays: Arrays) -> Array:
    rtol, xp, method = _tolerance(b, eps, arrays), arrays.xp, "cg"
    # Any `atol` lets the backward pass settle for what this one reached.
    options: dict[str, Any] = {"rtol": rtol, "atol": math.ulp(0), "on_failure": "report", "device": device}
    while True:
        if method == "lstsq":
            matrix, shift = kf.linalg.diag(xp.ones_like(b[..., 0]) * shift) + matrix, 0
        x, info = kf.linalg.solve(matrix, b, shift, method, return_info=True, **options)
        if method == "lstsq" or _NEXT_METHOD.get(info.status, method) == method:
            break
        method = _NEXT_METHOD[info.status]
    if not info.converged and (worst := float(info.residual.max())) > max(eps, xp.finfo(x.dtype).eps ** 0.5):
        warnings.warn(
            f"The solve ended with a relative residual of {worst:.1e} ({info.status}). If the formula is linear in "
            "the unknown, raise alpha or use float64.",
            RuntimeWarning,
            stacklevel=6,
        )
    return x if x.dtype == b.dtype or x.dtype.itemsize > 4 else arrays.converted(x, arrays.dtypes[b.dtype][0])
