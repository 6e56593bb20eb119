"""The derivatives and transforms of a fold. Each is more folds through the same place, so they nest freely."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Final

from kernfold.frameworks.place import Place
from kernfold.frameworks.totals import total_to_shape
from kernfold.problem.gradient import gradient_passes
from kernfold.problem.problem import Extent, Problem
from kernfold.problem.tangent import tangent_pass
from kernfold.runtime.launch import compile_together
from kernfold.runtime.settings import Settings
from kernfold.sparse.source import Pairs


class _Plan:
    """The passes of a gradient, each with its extent."""

    def __init__(
        self,
        problem: Problem,
        extent: Extent,
        wanted: tuple[int, ...],
        has_cotangent: tuple[bool, ...],
        index_dtype: str,
        shares_data: bool,
    ) -> None:
        steps = gradient_passes(problem, wanted, has_cotangent, index_dtype, shares_data)
        self.passes = [(step, step.extent(extent)) for step in steps]
        self.compiled_for: set[int] = set()


_known_plan: Final = lru_cache(maxsize=1024)(_Plan)


# Not a tuple, which frameworks would take apart.
@dataclass(slots=True, unsafe_hash=True)
class Fold:
    """For its derivatives, `problem` must return its residuals."""

    place: Place
    problem: Problem
    extent: Extent
    gpu: int | None
    pairs: Pairs | None
    pruning: Settings

    def run(self, operands: Sequence[Any]) -> list[Any]:
        return self.place.run(self.problem, self.extent, operands, self.gpu, self.pairs)

    def mapped(self, length: int, operands: Sequence[Any], is_mapped: Sequence[bool]) -> Sequence[Any]:
        """The results for each entry along the first axis of the operands that `is_mapped` marks."""
        return self.place.fold(self.problem, self.extent.mapped(length, is_mapped), operands, self.gpu, self.pairs)

    def gradients(self, sources: Sequence[Any], wanted: tuple[int, ...]) -> dict[int, Any]:
        """Of the `wanted` operands that have one. `sources` holds the operands, the results, then their cotangents."""
        place, problem, extent, gpu, own = self.place, self.problem, self.extent, self.gpu, self.pairs
        has_cotangent = tuple([cotangent is not None for cotangent in sources[-len(problem.results) :]])
        shares_data = own is not None and own.source.shares_data
        # Traced sizes may be symbolic, and so no key.
        is_direct = place.is_direct()
        asked = wanted, has_cotangent, place.index_dtype(extent.cols), shares_data
        plan = (_known_plan if is_direct else _Plan)(problem, extent, *asked)
        passes = [(step, sizes, own and own.along(step.kept_axis)) for step, sizes in plan.passes]
        if is_direct and gpu is not None and gpu not in plan.compiled_for and len(passes) > 1:
            compile_together([place.launch(step.problem, sizes, gpu, pairs) for step, sizes, pairs in passes])
            plan.compiled_for.add(gpu)
        found: dict[int, Any] = {}
        for step, sizes, pairs in passes:
            results = place.fold(step.problem, sizes, [sources[source] for source in step.sources], gpu, pairs)
            for (slot, is_parameter), result, kind in zip(step.targets, results, step.problem.results, strict=True):
                share = result
                if not is_direct or result.shape != sources[slot].shape:
                    trailing = tuple(result.shape[len(extent.batch) + is_parameter :])
                    shape = (*extent.operand_batches[slot], *[1] * is_parameter, *trailing)
                    share = total_to_shape(place.local, result, shape, kind.dtype, gpu).reshape(sources[slot].shape)
                found[slot] = found[slot] + share if slot in found else share
        return found

    def tangents(self, operands: Sequence[Any], tangents: Sequence[Any], results: Sequence[Any]) -> dict[int, Any]:
        """Of those results that change. An operand that stays has the tangent None."""
        moving = tuple(slot for slot, tangent in enumerate(tangents) if tangent is not None)
        if not (step := tangent_pass(self.problem, moving, self.place.index_dtype(self.extent.cols))):
            return {}
        sources = [*operands, *tangents, *results]
        chosen = [sources[source] for source in step.sources]
        found = self.place.fold(step.problem, step.extent(self.extent), chosen, self.gpu, self.pairs)
        return dict(zip(step.targets, found, strict=True))
