"""The routines that turn lists of neighbours into the tables of edges and angles.

An edge leads from a centre to a neighbour. The edges of a centre are sorted by class: the inner ones by the kind of the
neighbour, then the outer ones likewise. `bounds` holds the first edge of each class of each centre. An angle is two
inner edges of a centre, the earlier one first.
"""

from dataclasses import dataclass
from typing import Any, Final

from kernfold.formula.dtypes import INT32, INT64
from kernfold.schedule.cell_list.binning import Space
from kernfold.schedule.ir import Cell, Value
from kernfold.schedule.routines import INTEGERS, all_of, entry, fields, put

# With an entry for each edge, and one more.
EDGE_TABLES: Final = (
    "itself", "centres", "neighbours", "mirrors", "edge_groups", "grouped_edges", "first_offsets", "second_offsets"
)  # fmt: skip
# With an entry for each angle: listed by group, by first edge and by second edge.
ANGLE_TABLES: Final = ("firsts", "seconds", "first_groups", "first_partners", "second_groups", "second_partners")
_OFFSETS: Final = ("centre_offsets", "bounds", "edge_offsets", "angle_offsets")


def _halved_product(first: Value, second: Value) -> Value:
    return (first * second) >> 1


@dataclass(frozen=True)
class _Tabulating:
    space: Space
    dtype: str
    has_angles: bool

    def words(self) -> dict[str, str]:
        found = dict.fromkeys(("rows", "kind_count", "edges", "angles"), INT64)
        found |= dict.fromkeys(["offsets", "inner_counts", *["kinds"] * self.space.kinds], INTEGERS)
        found |= dict.fromkeys(("columns", *_OFFSETS, *EDGE_TABLES, *ANGLE_TABLES), f"*{self.dtype}")
        return found | dict.fromkeys(("images", "edge_images") * self.space.periodic, f"*{INT32}")

    def _kind(self, words: Any, point: Value) -> Value:
        return entry(words.kinds, point) if self.space.kinds else point * 0

    def _angles_before(self, words: Any, centre: Value) -> Value:
        return entry(words.offsets, centre + words.rows) - entry(words.offsets, words.rows)

    def _first_group(self, words: Any, centre: Value) -> Value:
        """Of angles."""
        return centre * _halved_product(words.kind_count, words.kind_count + 1)


@dataclass(frozen=True)
class Grouping(_Tabulating):
    """An item is a centre. It sorts its edges, and writes where each of its groups ends."""

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        b, kinds, zero = item.builder, words.kind_count, item * 0
        first, stop = entry(words.offsets, item), entry(words.offsets, item + 1)
        first_outer = first + entry(words.inner_counts, item)
        # They count, then move through each class, and end as the bounds.
        cursors = words.bounds.advance(item * kinds * 2 + 1)

        def cursor(number: Value) -> Value:
            count: Value = cursors.advance(number).load()
            return count.cast(INT64)

        def take_place(edge: Value) -> Value:
            number = (edge < first_outer).where(0, kinds) + self._kind(words, entry(words.columns, edge))
            put(cursors, number, (place := cursor(number)) + 1)
            return place

        for number in b.loop(0, kinds * 2):
            put(cursors, number, zero)
        for edge in b.loop(first, stop):
            take_place(edge)

        edges, angles = Cell(first, varying=False), Cell(self._angles_before(words, item), varying=False)
        group = Cell(self._first_group(words, item), varying=False)
        for kind in b.loop(0, kinds):
            edges.set(edges.get() + (own := cursor(kind)) + cursor(kinds + kind))
            put(words.edge_offsets, item * kinds + kind + 1, edges.get())
            for other in b.loop(kind, kinds) if self.has_angles else ():
                angles.set(angles.get() + other.equals(kind).where(_halved_product(own, own - 1), own * cursor(other)))
                group.set(group.get() + 1)
                put(words.angle_offsets, group.get(), angles.get())
        put(words.centre_offsets, item + 1, stop)
        with b.when(item.equals(0)):
            for name in _OFFSETS:
                put(getattr(words, name), zero, zero)

        edges.set(first)
        for number in b.loop(0, kinds * 2):
            count = cursor(number)
            put(cursors, number, edges.get())
            edges.set(edges.get() + count)
        for edge in b.loop(first, stop):
            put(words.centres, place := take_place(edge), item)
            put(words.neighbours, place, entry(words.columns, edge))
            if self.space.periodic:
                put(words.edge_images, place, *fields(words.images, edge, self.space.width))


@dataclass(frozen=True)
class Linking(_Tabulating):
    """An item is an edge, or a spare place after them. It writes its own entries, and those of the angles it begins."""

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        b, kinds = item.builder, words.kind_count
        put(words.itself, item, item.at_most(words.edges))
        with b.when(item >= words.edges):
            put(words.first_offsets, item, words.angles)
            put(words.second_offsets, item, words.angles)
            if self.space.periodic:
                put(words.edge_images, item, *[item * 0] * self.space.width)
        with b.when(item < words.edges, is_rare=False):
            centre = entry(words.centres, item)
            kind, bounds = self._kind(words, entry(words.neighbours, item)), words.bounds.advance(centre * kinds * 2)
            is_inner, group = item < entry(bounds, kinds), centre * kinds + kind
            outer_rank = entry(bounds, kind + 1) + item - entry(bounds, kinds + kind)
            rank = is_inner.where(item, outer_rank) - entry(bounds, kind)
            put(words.edge_groups, item, group)
            put(words.grouped_edges, entry(words.edge_offsets, group) + rank, item)
            self._find_mirror(item, words, centre, is_inner.where(0, kinds))
            if self.has_angles:
                self._list_angles(item, words, centre, kind, bounds)

    def _find_mirror(self, edge: Value, words: Any, centre: Value, first_class: Value) -> None:
        """The edge that leads back. It is as long to the last bit, and so in the same shell."""
        b = edge.builder
        number = entry(words.neighbours, edge) * words.kind_count * 2 + first_class + self._kind(words, centre)
        bounds = entry(words.bounds, number), entry(words.bounds, number + 1)
        found, matches = Cell(edge, varying=False), Cell(edge * 0, varying=False)
        for other in b.loop(*bounds):
            is_match = entry(words.neighbours, other).equals(centre)
            found.set(is_match.where(other, found.get()))
            matches.set(matches.get() + is_match.cast(INT64))
        if self.space.periodic:
            # Only in a small cell does the neighbour see several images of the centre.
            with b.when(matches.get() > 1):
                for other in b.loop(*bounds):
                    own, its = (fields(words.edge_images, each, self.space.width) for each in (edge, other))
                    is_opposite = all_of(each.equals(0) for each in map(Value.__add__, own, its))
                    found.set((entry(words.neighbours, other).equals(centre) & is_opposite).where(other, found.get()))
        put(words.mirrors, edge, found.get())

    def _list_angles(self, edge: Value, words: Any, centre: Value, kind: Value, bounds: Value) -> None:
        b, kinds, before = edge.builder, words.kind_count, self._angles_before(words, centre)
        first = bounds.gather().cast(INT64)
        inner = entry(bounds, kinds) - first
        rank = (edge - first).at_most(inner)
        put(words.first_offsets, edge, as_first := before + rank * inner - _halved_product(rank, rank + 1))
        put(words.second_offsets, edge, before + _halved_product(rank, rank - 1))
        own_rank = edge - entry(bounds, kind)
        groups = self._first_group(words, centre) + kind * kinds - _halved_product(kind, kind + 1)
        for other in b.loop(kind, (rank < inner).where(kinds, kind)):
            start, stop, group = entry(bounds, other), entry(bounds, other + 1), groups + other
            earlier = own_rank * (stop - start) - other.equals(kind).where(_halved_product(own_rank, own_rank + 1), 0)
            start = start.at_least(edge + 1)
            in_group = entry(words.angle_offsets, group) + earlier - start
            for partner in b.loop(start, stop):
                put(words.firsts, in_group + partner, edge)
                put(words.seconds, in_group + partner, partner)
                put(words.first_groups, place := as_first + (partner - edge - 1), group)
                put(words.first_partners, place, partner)
                place = before + _halved_product(partner - first, partner - first - 1) + rank
                put(words.second_groups, place, group)
                put(words.second_partners, place, edge)
