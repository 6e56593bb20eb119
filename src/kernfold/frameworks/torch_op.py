"""A fold as a torch operator, for the graphs that torch traces without values.

Its key names a call that this process has traced. What is stored for others is in `lazy.traced`.
"""

import hashlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, Final, NamedTuple

import torch

from kernfold.formula.node import PAIR, Shape
from kernfold.frameworks import inspect
from kernfold.frameworks.place import Place
from kernfold.frameworks.torch_state import is_traced
from kernfold.problem.problem import Extent, Problem
from kernfold.runtime.settings import Settings, Using, changed, current
from kernfold.sparse.deferred import Deferred, Detached, Recipe, is_unknown
from kernfold.sparse.source import Pairs

Tensors = Sequence[torch.Tensor]

LIBRARY: Final = torch.library.Library("kernfold", "FRAGMENT")  # type: ignore[no-untyped-call]
# Where torch.func looks first. Without a kernel there, it refuses an autograd function within an operator.
TRANSFORMS_KEY: Final = "FuncTorchDynamicLayerFrontMode"

_SIGNATURE: Final = "(str key, Tensor[] tensors, SymInt[] sizes) -> Tensor[]"


def _uncached() -> None:
    """torch.compile does not cache the autograd graphs of a function that calls one that it does not know."""


def keep_out_of_cache(prefix: str = "kernfold.") -> None:
    """If torch.compile has met one of our operators. A backward pass from its cache would have keys unknown here."""
    node = getattr(sys.modules.get("torch._dynamo.utils"), "get_current_node", lambda: None)()
    if node is not None and str(node.target).startswith(prefix):
        node.graph.call_function(_uncached)


def as_tensor(number: Any, device: torch.device) -> torch.Tensor:
    """By a product, which torch.compile turns into one of tensors. Any other use would fix a symbolic float."""
    is_float = isinstance(number, torch.SymFloat)
    one = torch.ones((), dtype=torch.float64 if is_float else torch.int64, device=device)
    tensor: torch.Tensor = one * number
    if is_float and torch.__version__ < "2.13":
        # That also fixes each float that is used only within an expression such as `2 * s**2`.
        shapes = number.node.shape_env
        for symbol in sorted(number.node.expr.free_symbols - {number.node.expr}, key=str):
            if not symbol.is_integer and symbol in shapes.backed_var_to_val:
                alone = shapes.create_symfloatnode(symbol, hint=float(shapes.backed_var_to_val[symbol]))
                tensor = torch.where(one > 0, tensor, one * alone)
    return tensor


def _new_length() -> Any:
    """One that depends on values."""
    return torch.library.get_ctx().new_dynamic_size()


class _TracedFold(NamedTuple):
    """`spans` says, for each batch axis of each operand, whether it is more than a broadcast."""

    problem: Problem
    numbers: tuple[Any, ...]
    spans: tuple[tuple[bool, ...], ...]
    place: Place
    gpu: int | None
    pair_set: Detached | None
    choices: tuple[Any, ...]

    def _extent(self, sizes: Sequence[int]) -> Extent:
        *batch, rows, cols, pairs = sizes
        batches = (
            tuple(length if spans else 1 for length, spans in zip(batch[len(batch) - len(own) :], own, strict=True))
            for own in self.spans
        )
        return Extent(tuple(batch), rows, cols, tuple(batches), pairs)

    def _arguments(self, tensors: Tensors, sizes: Sequence[int]) -> tuple[Any, ...]:
        extent, remaining = self._extent(sizes), iter(tensors)
        operands = [next(remaining) if number is None else number for number in self.numbers]
        pairs = None
        if self.pair_set and is_traced():
            pairs = self.pair_set.traced(list(remaining), extent.pairs)
        elif self.pair_set:
            pairs, extent = self.pair_set.built(list(remaining), extent)
        return self.problem, extent, operands, self.gpu, pairs

    def _check(self, tensors: Tensors, sizes: Sequence[int]) -> None:
        """A graph may be run on other tensors than it was traced with."""
        extent = self._extent(sizes)
        for slot, tensor in zip(self.problem.array_slots, tensors, strict=False):
            leaf = self.problem.operands[slot]
            _, axes, dtype = leaf.attr
            shape = (*extent.operand_batches[slot], *map(extent.length, axes), *leaf.shape)
            place, _, own = inspect(tensor) or (None, (), "")
            is_sized = (PAIR in axes and is_unknown(extent.pairs)) or tensor.numel() == math.prod(shape)
            if not (place is self.place and is_sized and own.removeprefix("u") == dtype.removeprefix("u")):
                raise ValueError(
                    f"A graph that was traced for {dtype} of shape {shape} ({self.place}) got {own} of shape "
                    f"{tuple(tensor.shape)} ({place}). Trace it again."
                )

    def run(self, tensors: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
        self._check(tensors, sizes)
        with Using(changed(*self.choices)):
            return Place.run(self.place, *self._arguments(tensors, sizes))

    def differentiated(self, tensors: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
        if is_traced():
            keep_out_of_cache()
        else:
            self._check(tensors, sizes)
        with Using(Settings(*self.choices) if is_traced() else changed(*self.choices)):
            return list(self.place.fold(*self._arguments(tensors, sizes)))

    def empty(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        extent, results = self._extent(sizes), self.problem.results
        if is_unknown(extent.pairs) and any(PAIR in result.axes for result in results):
            extent = extent._replace(pairs=_new_length())
        return [self.place.empty(extent.shape_of(result), result.dtype) for result in results]


class _TracedTable(NamedTuple):
    """One of the tables of a pair set. The sizes are the set's, then the table's."""

    recipe: Recipe
    name: str
    dtype: str
    place: Place

    def run(self, tensors: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
        source, tools = self.recipe.build((sizes[0], sizes[1]), tensors), self.place.tools
        with tools.working():
            table = tools.cast(tools.taken(getattr(source, self.name), source.tools), self.dtype, copy=True)
        return [self.place.from_table(table)]

    def differentiated(self, tensors: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
        return _called(torch.ops.kernfold.fold_on, self, tensors, sizes)

    def empty(self, sizes: Sequence[int]) -> list[torch.Tensor]:
        shape = [_new_length() if is_unknown(each) else each for each in sizes[2:]]
        return [self.place.empty(tuple(shape), self.dtype)]


_TRACED: Final[dict[str, _TracedFold | _TracedTable]] = {}


def _found(key: str) -> _TracedFold | _TracedTable:
    if key not in _TRACED:
        raise ValueError(
            "This graph holds a reduction that another process has compiled. To store one, save what torch.export "
            "gives before run_decompositions, or use kernfold.torch.freeze."
        )
    return _TRACED[key]


def _called(op: Any, traced: _TracedFold | _TracedTable, tensors: Tensors, sizes: Sequence[int]) -> list[torch.Tensor]:
    # The same in each process, so that torch finds the graph in its cache.
    key = hashlib.sha256(repr(traced).encode()).hexdigest()[:32]
    _TRACED.setdefault(key, traced)
    with torch._C._AutoDispatchBelowAutograd():
        return list(op.default(key, list(tensors), list(sizes)))


def traced_fold(
    place: Place, problem: Problem, extent: Extent, operands: Sequence[Any], gpu: int | None, pairs: Pairs | None
) -> list[torch.Tensor]:
    operands = list(operands)
    # Symbolic numbers go to the device: one that was read on the host would stay fixed in a CUDA graph.
    symbolic = tuple(slot for slot, each in enumerate(operands) if isinstance(each, torch.SymInt | torch.SymFloat))
    for slot in symbolic:
        operands[slot] = place.from_number(operands[slot], problem.operands[slot].dtype)
    problem = problem.with_numbers_as_arrays(symbolic)
    numbers = tuple(None if slot in problem.array_slots else each for slot, each in enumerate(operands))
    spans = tuple(tuple(bool(length != 1) for length in batch) for batch in extent.operand_batches)
    pair_set, more = Detached.of(pairs) if pairs else (None, ())
    traced = _TracedFold(problem, numbers, spans, place, gpu, pair_set, current()[:3])
    tensors = [*(operands[slot] for slot in problem.array_slots), *more]
    op = torch.ops.kernfold.fold if pairs is None and gpu == place.gpu else torch.ops.kernfold.fold_on
    return _called(op, traced, tensors, [*extent.batch, extent.rows, extent.cols, extent.pairs])


def traced_table(place: Place, source: Deferred, name: str, shape: Shape, dtype: str) -> torch.Tensor:
    assert source.shape
    traced = _TracedTable(source.recipe, name, dtype, place)
    return _called(torch.ops.kernfold.fold_on, traced, source.arrays, [*source.shape, *shape])[0]


def _define(name: str, *tags: torch.Tag) -> None:
    def kernel(method: str) -> Callable[..., list[torch.Tensor]]:
        return lambda key, tensors, sizes: getattr(_found(key), method)(tensors, sizes)

    LIBRARY.define(name + _SIGNATURE, tags=(torch.Tag.pt2_compliant_tag, *tags))  # type: ignore[no-untyped-call]
    for key, method in (
        ("CompositeExplicitAutograd", "run"),
        ("Autograd", "differentiated"),
        (TRANSFORMS_KEY, "differentiated"),
    ):
        LIBRARY.impl(name, kernel(method), key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"kernfold::{name}", lambda key, tensors, sizes: _found(key).empty(sizes), lib=LIBRARY)


_define("fold")
# With a pair set or host arrays, the host has work of its own at each call.
_define("fold_on", torch.Tag.cudagraph_unsafe)
