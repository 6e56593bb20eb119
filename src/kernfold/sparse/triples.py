"""Pairs that read their data at a third index. Any of the three can be the rows, as a gradient needs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Final, NamedTuple

from kernfold.formula.dtypes import INT64, ITEMSIZE, LARGEST
from kernfold.problem.problem import Extent, Problem
from kernfold.problem.reductions import Dense, Selection
from kernfold.runtime.dispatch import launch_for
from kernfold.runtime.launch import Launch
from kernfold.runtime.steps import Itinerary, Stage
from kernfold.schedule.plan import Numbering, Outline, PairPlan, Walk
from kernfold.sparse.edges import checked_indices
from kernfold.sparse.lists import Lists, listed
from kernfold.sparse.source import Home, ListSource, Needs, Size, Source
from kernfold.sparse.tools import Table, Tools

_LEAST_ROOM: Final = 64


def room_for(count: int) -> int:
    """One of few sizes, so that sets of nearly the same size share their plans. It spares an eighth at most."""
    step = max(1 << count.bit_length() >> 4, _LEAST_ROOM)
    return max(-(-count // step), 1) * step


@lru_cache(maxsize=256)
def _check_sums(problem: Problem) -> None:
    if any(isinstance(reduction, Dense) for reduction in problem.reductions):
        raise ValueError(
            "Triples have no .values() or .dense(). For one value of each, make the first index count them, and sum."
        )
    if any(isinstance(reduction, Selection) for reduction in problem.reductions):
        raise ValueError("Triples have no minima or maxima. Take kf.pairs.edges, and index the data beforehand.")
    if any(len(leaf.attr[1]) > 1 for leaf in problem.leaves):
        raise ValueError("A formula over triples cannot read an array with a value for each pair. Pass it as .data().")


class Triples(Source):
    """`order` says which of the three indices are the rows, the columns and the data."""

    name = "triples"
    repeats = shares_data = True

    def __init__(self, tools: Tools, lengths: Sequence[int], count: int) -> None:
        super().__init__()
        self.tools, self._lengths, self._count = tools, lengths, count
        self._arrange((0, 1, 2))

    def _arrange(self, order: tuple[int, int, int]) -> None:
        self._order, lengths = order, self._lengths
        self.shape, self.data_length = (lengths[order[0]], lengths[order[1]]), lengths[order[2]]

    def _turned_order(self, turned: bool) -> tuple[int, int, int]:
        return self._order[turned], self._order[not turned], self._order[2]

    def along_data(self, turned: bool) -> Triples:
        if (other := self._kept.get(key := ("along the data", turned))) is None:
            other, (rows, cols, data) = object.__new__(type(self)), self._turned_order(turned)
            other.__dict__ = vars(self) | {"_kept": {}}
            other._arrange((data, cols, rows))
            self._kept[key] = other
        return other

    def check_serves(self, problem: Problem) -> None:
        _check_sums(problem)

    def count(self, size: Size) -> int:
        return self._count

    def _index(self, number: int) -> Table:
        """One of the three, for all triples."""
        raise NotImplementedError

    def indices(self, size: Size) -> tuple[Table, Table]:
        return self._index(self._order[0]), self._index(self._order[1])

    def data_indices(self) -> Table:
        return self._index(self._order[2])


class ListedTriples(Triples, ListSource):
    """From a user's indices, which are copied. Each is sorted on first need."""

    def __init__(self, tools: Tools, indices: Sequence[Table], lengths: Sequence[int]) -> None:
        self._indices, _, self._longest = checked_indices(tools, indices, lengths, "A triple")
        super().__init__(tools, lengths, len(indices[0]))

    def _index(self, number: int) -> Table:
        return self._indices[number]

    def _structure(self, size: Size, needs: Needs) -> Lists:
        def build() -> Lists:
            rows, cols, data = self._turned_order(needs.turned)
            shape = self._lengths[rows], self._lengths[cols]
            found = listed(self.tools, self._indices[rows], self._indices[cols], shape, self._longest[rows], False)
            return found._replace(numbers=self.tools.take(self._indices[data], found.numbers))

        return self.kept(("lists", needs.turned), build)


class Side(NamedTuple):
    """The triples by one index. It names the tables of their offsets, and of each other index at its own place.

    Rows that are `stride` apart have lists of similar lengths.
    """

    tables: tuple[str, str, str]
    stride: int = 1


class _Bare(NamedTuple):
    """A route by offsets, without its tables."""

    rows: int
    entries: int
    stride: int
    is_numbered: bool
    index_dtype: str

    def outline(self) -> Outline:
        walk = Walk(True, Numbering.TABLE if self.is_numbered else Numbering.UNUSED, by_offsets=True)
        return Outline(walk, entries=self.entries, largest_index=int(LARGEST[self.index_dtype]) // 2 + 1)

    def itinerary(self, plan: PairPlan) -> Itinerary:
        per_task = plan.schedule.rows_per_task
        tasks = -(-self.rows // (per_task * self.stride)) * self.stride
        # Lanes idle for about half of their turns.
        turns = 2 * self.entries // per_task
        return Itinerary({}, [Stage(tasks, 0, turns, turns * self.stride // max(tasks, 1), self.stride)])

    def partition(self) -> None:
        return None


class Tables:
    """Tables of indices that routines have written on `stream`. They are parts of one array; `starts` are bytes."""

    def __init__(self, tools: Tools, whole: Table, dtype: str, starts: Mapping[str, int], stream: int) -> None:
        self.tools, self.dtype, self.starts, self.stream = tools, dtype, starts, stream
        self._whole, self._homes = whole, dict[Home, Table]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tables, (self.tools, self._whole, self.dtype, self.starts, 0)

    def part(self, name: str, length: int) -> Table:
        return self._whole[self.starts[name] // ITEMSIZE[self.dtype] :][:length]

    def at(self, home: Home) -> Table:
        if home not in self._homes:
            if home.tools is not self.tools:
                home.tools.check_not_captured()
            with home.tools.working():
                self._homes[home] = home.from_table(home.tools.taken(self._whole, self.tools))
        return self._homes[home]


class TabledTriples(Triples):
    """Those whose lists by each index are all among `tables`."""

    def __init__(self, tables: Tables, lengths: Sequence[int], count: int, sides: Sequence[Side]) -> None:
        super().__init__(tables.tools, lengths, count)
        self._tables, self._sides, self.complete_on = tables, sides, tables.stream
        self._room = room_for(count)

    def _counts(self, number: int) -> Table:
        offsets = self._tables.part(self._sides[number].tables[number], self._lengths[number] + 1)
        return self.tools.cast(offsets[1:] - offsets[:-1], INT64)

    def row_counts(self, size: Size, turned: bool) -> Table:
        return self._counts(self._order[turned])

    def _index(self, number: int) -> Table:
        if number:
            return self._tables.part(self._sides[0].tables[number], self._count)
        return self.tools.repeated(self.tools.arange(self._lengths[0]), self._counts(0), self._count)

    def launch(self, problem: Problem, extent: Extent, gpu: int | None, turned: bool, home: Home) -> Launch:
        """Sets of about the same sizes share all but their tables, so a new one costs no planning."""
        (rows, cols, data), tables = self._turned_order(turned), self._tables
        (names, stride), first = self._sides[rows], tables.starts
        starts = first[names[rows]], first[names[cols]], first[names[data]]
        route = _Bare(extent.rows, self._room, stride, problem.numbers_pairs, tables.dtype)
        return launch_for(problem, extent, gpu, route).with_tables(tables.at(home), starts)
