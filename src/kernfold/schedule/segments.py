"""A long formula in segments, which pass their values through scratch memory.

Allocating registers takes quadratic time when thousands of values are alive at once, as in a long chain's gradient.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Final

from kernfold.formula.node import Node
from kernfold.schedule.evaluate import Evaluator, Scope
from kernfold.schedule.ir import Value
from kernfold.schedule.task import Pair, Task

_SEGMENT_NODES: Final = 400


class _Fetching(dict[Node, Value]):
    """Values that are not at hand are fetched at each use."""

    def __init__(self, evaluator: "SegmentedEvaluator") -> None:
        self._evaluator = evaluator

    def __missing__(self, node: Node) -> Value:
        return self._evaluator.fetch(node)


class SegmentedEvaluator(Evaluator):
    """It takes one column at a time. `uses` counts the readers of each node."""

    def __init__(self, task: Task, uses: Mapping[Node, int]) -> None:
        super().__init__(task)
        self._uses = uses
        self._segments = 0

    def new_scope(self, known: Mapping[Node, Value], pair: Pair | None = None, ahead: int = 0) -> Scope:
        assert not known and not ahead
        return Scope(_Fetching(self), pair)

    def fetch(self, node: Node) -> Value:
        if node.op in ("const", "number"):
            return self._value(node, Scope({}), {})
        if node.op == "table":
            return self._stored(node).start
        return self._same_on_all_lanes(node, self._stored(node).get(0).cast(node.dtype))

    def evaluate(self, nodes: Sequence[Node], scopes: Sequence[Scope]) -> None:
        (scope,) = scopes
        nodes = [node for node in nodes if node.op not in ("const", "number")]
        for start in range(0, len(nodes), _SEGMENT_NODES):
            segment = nodes[start : start + _SEGMENT_NODES]
            own_uses = Counter(arg for node in segment for arg in node.args)
            self._segments += 1
            # Always true, but a compiler cannot know it, and so leaves the segments apart.
            with self._builder.when(~self._task.cols.equals(-self._segments), is_segment=True):
                inner = self.new_scope({}, scope.pair)
                for node in segment:
                    self._emit([node], [inner])
                    if own_uses[node] < self._uses[node] and node.op != "table":
                        slot = self._stored(node)
                        slot.set(0, inner.known[node].cast(slot.start.dtype[1:]))
