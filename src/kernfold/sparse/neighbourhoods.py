"""The edges from each point to its neighbours, and the angles between them, as triples."""

from typing import NamedTuple

from kernfold.formula.dtypes import INT32, index_dtype
from kernfold.schedule.cell_list.neighbourhoods import ANGLE_TABLES, EDGE_TABLES, Grouping, Linking
from kernfold.sparse.cell_list import CellList, Cloud, Lattice
from kernfold.sparse.tools import Table, Tools
from kernfold.sparse.triples import Side, TabledTriples, Tables, room_for

_ENDS = (
    Side(("itself", "neighbours", "centres")),
    Side(("mirrors", "centre_offsets", "neighbours")),
    Side(("itself", "neighbours", "centre_offsets")),
)
_BY_EDGE = (Side(("edge_groups", "itself", "itself")),) * 2
_BY_ARM = (
    Side(("first_groups", "first_offsets", "first_partners")),
    Side(("second_groups", "second_partners", "second_offsets")),
)


class Tabulated(NamedTuple):
    """Edges are followed by spare places."""

    ends: TabledTriples  # (edge, neighbour, centre)
    edges: TabledTriples  # (centre and kind, edge, edge)
    angles: TabledTriples | None  # (centre and both kinds, first edge, second edge)
    images: Table | None  # of each edge's neighbour


def tabulated(
    tools: Tools, cloud: Cloud, radius: float, angle_radius: float | None, lattice: Lattice | None
) -> Tabulated:
    has_angles, (points, width), kinds = angle_radius is not None, cloud.points.shape, cloud.kind_count
    found = CellList(tools, cloud, cloud, radius, lattice, False, angle_radius or 0.0)
    edges, angles, pairs_of_kinds = found.count, found.angles * has_angles, kinds * (kinds + 1) // 2 * has_angles
    room, words = room_for(edges), found.words
    lengths = dict.fromkeys(EDGE_TABLES, room + 1) | dict.fromkeys(ANGLE_TABLES, angles)
    for name, each in (("centre_offsets", 1), ("bounds", 2 * kinds), ("edge_offsets", kinds)):
        lengths[name] = points * each + 1
    lengths["angle_offsets"] = points * pairs_of_kinds + 1
    dtype = index_dtype(sum(lengths.values()))
    found.written(dtype)
    whole, first = words.reserve(dtype, **lengths), words[EDGE_TABLES[0]]
    tables = Tables(tools, whole, dtype, {name: words[name] - first for name in lengths}, words.stream)
    images = None
    if lattice:
        words.keep(edge_images=(images := tools.empty((room + 1, width), INT32)))
    words.update(edges=edges, angles=angles)
    words.run(Grouping(found.space, dtype, has_angles), points, 100 + 30 * edges // max(points, 1))
    words.run(Linking(found.space, dtype, has_angles), room + 1, 200 + 20 * angles // room)

    by_kind = Side(("edge_offsets", "grouped_edges", "grouped_edges"), kinds)
    by_kinds = (Side(("angle_offsets", "firsts", "seconds"), pairs_of_kinds), *_BY_ARM)
    return Tabulated(
        TabledTriples(tables, (room, points, points), edges, _ENDS),
        TabledTriples(tables, (points * kinds, room, room), edges, (by_kind, *_BY_EDGE)),
        TabledTriples(tables, (points * pairs_of_kinds, room, room), angles, by_kinds) if has_angles else None,
        None if images is None else images[:room],
    )
