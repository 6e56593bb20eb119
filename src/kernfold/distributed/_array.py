"""A lazy array whose rows and columns are spread over the ranks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernfold.distributed._points import SpreadPoints
from kernfold.distributed._ranks import Ranks
from kernfold.distributed._ring import RingPlace
from kernfold.distributed._shards import Lengths, device_of, settled
from kernfold.formula.dtypes import COMPLEXES
from kernfold.formula.node import COL, ROW, Shape
from kernfold.frameworks.dynamo import methods_never_traced
from kernfold.lazy import products, reduce, terms
from kernfold.lazy.array import Array, Axis, check_names, checked_options, either_axis, settings_of
from kernfold.lazy.calls import Call, prepare
from kernfold.lazy.layout import axis_positions
from kernfold.lazy.leaves import with_arrays
from kernfold.lazy.linear import Formula, Operator
from kernfold.lazy.linear_map import Change
from kernfold.lazy.operators import unwrap
from kernfold.lazy.terms import Term
from kernfold.lazy.translate import Part, Request
from kernfold.problem.pieces import shaped
from kernfold.problem.reductions import Dense


def _reduction(name: str) -> Callable[..., Any]:
    def method(self: ShardedArray, axis: Axis = None, **options: Any) -> Any:
        return self.reduce([name], axis, **options)[0]

    method.__name__, method.__doc__ = name, f"As `LazyArray.{name}`, along one pair axis of all ranks."
    return method


class ShardedArray(Operator):
    """What `sharded` returns. `shape` is that of this rank's own rows and columns, and `global_shape` that of all.

    A reduction along the columns gives the results of this rank's rows, and the other way round. Indices are global.
    It is also a `kf.linalg.Operator`, whose vectors are sharded alike.
    """

    def __init__(self, term: Term, lengths: Lengths, ranks: Ranks) -> None:
        assert term.place
        self._term, self._lengths, self._ranks = term, lengths, ranks
        self.shape, self.place, self.dtype_name = term.layout.shape, term.place, term.dtype
        self._home = term.place

    @property
    def global_shape(self) -> Shape:
        """The shape with the rows and columns of all ranks."""
        return self._term.layout._replace(rows=sum(self._lengths.rows), cols=sum(self._lengths.cols)).shape

    @property
    def offsets(self) -> tuple[int, int]:
        """The global indices of this rank's first row and first column."""
        return sum(self._lengths.rows[: self._ranks.own]), sum(self._lengths.cols[: self._ranks.own])

    def __repr__(self) -> str:
        return f"ShardedArray({self.shape} of {self.global_shape}, dtype={self.dtype_name}, {self.place})"

    def _like(self, term: Term) -> ShardedArray:
        return ShardedArray(term, self._lengths, self._ranks)

    def _in_ring(self, call: Call, pair_axis: int) -> Call:
        place = RingPlace(self._home.gpu, self._ranks, max(map(sum, self._lengths)))
        return call._replace(place=place, extent=call.extent._replace(cols=self._term.layout.length(pair_axis)))

    def _pair_axis(self, axis: Axis, doing: str) -> int:
        at = self._term.layout.row_axis
        axes = axis_positions(axis, self.shape)
        if len(axes) != 1 or axes[0] not in (at, at + 1):
            raise ValueError(
                f"Cannot take {doing} over axis {axis} of a sharded array. Pass one pair axis, {at} or {at + 1}. "
                "Reduce trailing axes before sharding, and others afterwards."
            )
        return ROW if axes[0] == at else COL

    def _spanning(self, term: Term, pair_axis: int) -> Term:
        """With the length of all ranks along that axis, which is what a mean or a check of `k` must see."""
        own, length = self._term.layout, sum(self._lengths.along(pair_axis))
        rows, cols = (length, own.cols) if pair_axis == ROW else (own.rows, length)
        layout = term.layout._replace(rows=rows, cols=cols)
        return Term(("cast", term.dtype, None), (term,), layout, term.dtype, self.place)

    def _weights(self, weights: Any) -> Term:
        layout, joint = self._term.layout, terms.elementwise("mul", self._term, unwrap(weights))
        return settled(joint.args[1], self._ranks, layout.rows, layout.cols, device_of(joint))[0]

    def reduce(
        self,
        names: Sequence[str],
        axis: Axis = None,
        *,
        keepdims: bool = False,
        dim: Axis = None,
        keepdim: bool = False,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Several reductions in one trip round the ring, as `LazyArray.reduce`."""
        check_names(names)
        axis, doing = either_axis(axis, dim), ", ".join(map(str, names))
        pair_axis = self._pair_axis(axis, doing)
        if options.get("weights") is not None:
            options["weights"] = self._spanning(self._weights(options["weights"]), pair_axis)
        with settings_of(options):
            term, chosen = self._spanning(self._term, pair_axis), checked_options(doing, options)
            jobs, call = reduce.first_pass(term, names, axis, chosen, keepdims or keepdim)
            return tuple(reduce.finished(jobs, self._in_ring(call, pair_axis).run(), call))

    sum, mean, prod, any, all, logsumexp = map(_reduction, ("sum", "mean", "prod", "any", "all", "logsumexp"))
    min, max, argmin, argmax = map(_reduction, ("min", "max", "argmin", "argmax"))

    def kmin(self, k: int, axis: Axis = None, **options: Any) -> Any:
        """The `k` smallest values along a pair axis of all ranks, and their global indices."""
        return self.reduce(["kmin"], axis, k=k, **options)[0]

    def kmax(self, k: int, axis: Axis = None, **options: Any) -> Any:
        """As `kmin`, for the largest."""
        return self.reduce(["kmax"], axis, k=k, **options)[0]

    def softmax(self, axis: Axis = None, *, dim: Axis = None) -> Softmax:
        """Along the columns, for `K.softmax(-1) @ v`."""
        if self._pair_axis(axis := either_axis(axis, dim), "softmax") != COL:
            raise ValueError("A sharded softmax runs along the columns. For the rows, write K.T.softmax(-1) @ v.")
        return Softmax(self, reduce.softmax(self._term, axis))

    def _product(
        self, term: Term, vectors: Array, device: object = None, acc_dtype: Any = None, **settings: Any
    ) -> Array:
        with settings_of(settings):
            if settings:
                raise TypeError(f"matmul has no option `{min(settings)}`.")
            call, dtype = products.product_call(term, vectors, device, acc_dtype)
            return products.product_result(self._in_ring(call, COL), dtype, acc_dtype)

    def matmul(self, other: Any, **options: Any) -> Any:
        """`self @ other`, for this rank's shard of `other`, with the options of `LazyArray.matmul`."""
        if isinstance(unwrap(other), Operator | Term):
            return super().matmul(other, **options)
        return self._product(self._term, other, **options)

    __matmul__ = matvec = matmat = matmul

    def apply(self, vectors: Array, device: object = None) -> Array:
        return self._product(self._term, vectors, device)

    def transposed(self) -> ShardedArray:
        return ShardedArray(terms.transposed(self._term), Lengths(*self._lengths[::-1]), self._ranks)

    def conj(self) -> ShardedArray:
        return self._like(terms.complex_part(self._term, "conj"))

    def mapped(self, change: Change) -> ShardedArray:
        return self._like(with_arrays(self._term, change))

    @property
    def entries(self) -> int:
        return self._term.layout.rows * sum(self._lengths.cols)

    def spread(self, shape: Shape) -> SpreadPoints:
        """For solvers: how the points of a system of this `shape` are spread over the ranks."""
        rows, cols = self._ranks.agree("solve", None, *shape[-2:])
        if rows != cols:
            raise ValueError(f"A solve needs the same shards of rows and of columns, not {rows} and {cols}.")
        return SpreadPoints(self._home, self._ranks, cols)

    def own_diagonal(self, device: object) -> Array | None:
        return Formula(self._term).own_diagonal(device)

    def own_columns(self, positions: np.ndarray, device: object) -> Array | None:
        """For solvers: the columns at the global `positions`. Every rank gets those few columns' operands."""
        at, layout = SpreadPoints(self._home, self._ranks, self._lengths.cols).picker(positions), self._term.layout
        call = prepare([terms.as_real(self._term)], layout, self.place, Request(COL, (Part(Dense),)), device)
        operands = [*call.operands]
        for slot, leaf in enumerate(call.problem.operands):
            if COL in leaf.attr[1]:
                batch = call.extent.operand_batches[slot]
                array = shaped(operands[slot], leaf, batch, layout.rows, layout.cols).movedim(len(batch), -1)
                operands[slot] = at(array).movedim(-1, len(batch))
        (found,) = call._replace(operands=operands, extent=call.extent._replace(cols=len(positions))).run()
        return (self._home.as_complex(found) if self.dtype_name in COMPLEXES else found).swapaxes(-1, -2)


class Softmax:
    """What `ShardedArray.softmax` returns. It can only be multiplied by values, in one trip round the ring."""

    def __init__(self, scores: ShardedArray, term: Term) -> None:
        self._scores, self._term = scores, term

    def matmul(self, values: Array, **options: Any) -> Array:
        """`self @ values`, for this rank's shard of `values`, with the options of `LazyArray.matmul`."""
        return self._scores._product(self._term, values, **options)

    __matmul__ = matmul


methods_never_traced(ShardedArray)
methods_never_traced(Softmax)
