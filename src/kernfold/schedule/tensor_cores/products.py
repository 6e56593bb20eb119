"""Chains of matrix instructions: a lane's rows in registers, times columns in shared memory.

A tile of 8 columns takes 512 bytes, and serves two instructions. In float64 it holds 16 bytes for each lane in turn. In
the 16-bit types it holds the first word of each lane, then the second, and so on, which is what `wgmma` reads.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Final, NamedTuple, TypeVar

from kernfold.formula.dtypes import FLOAT32, FLOAT64, INT32, ITEMSIZE
from kernfold.schedule.ir import GROUP_BYTES, Value, WarpgroupChains
from kernfold.schedule.task import Task
from kernfold.schedule.tensor_cores.sheets import TILE, TILE_BYTES

# For each of a lane's rows, some values.
Grid = list[list[Value]]
Item = TypeVar("Item")

# Chains that a warp keeps under way together, and the registers for those of a warpgroup.
_INTERLEAVED: Final = 4
_MOST_RESULTS: Final = 64


def flattened(grid: Sequence[Sequence[Item]]) -> list[Item]:
    return [each for row in grid for each in row]


def combined(join: Callable[[Value, Value], Value], left: Grid, right: Grid) -> Grid:
    return [[*map(join, *both)] for both in zip(left, right, strict=True)]


def load_group(pointer: Value, offset: int, dtype: str) -> list[Value]:
    """16 bytes, from so many bytes on."""
    b = pointer.builder
    source = pointer.cast("*uint8").advance(b.const(offset, INT32)).cast(f"*{dtype}")
    return b.intrinsic_group("load_group", dtype, GROUP_BYTES // ITEMSIZE[dtype], source)


class Product(NamedTuple):
    """The words of each row, times the first or second `half` of the tiles that follow each other from `offset` on."""

    rows: Sequence[Sequence[Value]]
    offset: int
    half: int

    def words(self, row: int) -> list[Value]:
        """Those of that row and the next, as an instruction takes them."""
        return [word for both in zip(*self.rows[row : row + 2], strict=True) for word in both]


Chain = Sequence[Product]


def _by_warps(kind: str, columns: Value, tiles: int, chain: Chain) -> Grid:
    b, rows, size = columns.builder, len(chain[0].rows), 1 if kind == FLOAT64 else 2
    own, found = columns.advance((b.lane() & 31) * GROUP_BYTES), [list[Value]() for _ in range(rows)]
    zero, at_once = b.const(0, FLOAT64 if kind == FLOAT64 else FLOAT32), 2 * _INTERLEAVED // rows

    def load(offset: int) -> list[Value]:
        if kind == FLOAT64:
            return load_group(own, offset, FLOAT64)
        return b.intrinsic_group("load_tile", INT32, 4, own.advance(b.const(offset, INT32)))

    for start in range(0, tiles, at_once):
        some = range(tiles)[start : start + at_once]
        offsets = dict.fromkeys(each.offset for each in chain)
        loaded = {(offset, tile): load(offset + tile * TILE_BYTES) for offset, tile in product(offsets, some)}
        sums = {key: [zero] * 4 for key in product(some, range(0, rows, 2))}
        for each, (tile, row) in product(chain, sums):
            operands = [*each.words(row), *loaded[each.offset, tile][size * each.half :][:size], *sums[tile, row]]
            sums[tile, row] = b.intrinsic_group(f"product_{kind}", zero.dtype, 4, *operands)
        for (_, row), values in sums.items():
            found[row] += values[:2]
            found[row + 1] += values[2:]
    return found


def _by_warpgroups(kind: str, columns: Value, tiles: int, chains: Sequence[Chain]) -> Iterator[Grid]:
    b, rows, count, found = columns.builder, len(chains[0][0].rows), 4 * tiles, Grid()
    units, at_once = list(product(chains, range(0, rows, 2))), max(_MOST_RESULTS // count, 1)
    for start in range(0, len(units), at_once):
        some = units[start : start + at_once]
        offsets = tuple(tuple(each.offset + each.half * TILE_BYTES // 2 for each in chain) for chain, _ in some)
        words = [word for chain, row in some for each in chain for word in each.words(row)]
        results = b.intrinsic_group(
            WarpgroupChains(kind, TILE * tiles, offsets), FLOAT32, count * len(some), columns, *words
        )
        for first in range(0, len(results), count):
            found += (
                [results[first + 4 * tile + at + odd] for tile in range(tiles) for odd in (0, 1)] for at in (0, 2)
            )
            if len(found) == rows:
                yield found
                found = []


def multiply(task: Task, kind: str, columns: Value, tiles: int, chains: Sequence[Chain]) -> Iterator[Grid]:
    """The sum of each chain, for two neighbouring columns of each tile. The whole task must come here together."""
    assert task.schedule.cores
    if task.schedule.cores.has_warpgroups and kind != FLOAT64:
        return _by_warpgroups(kind, columns, tiles, chains)
    return (_by_warps(kind, columns, tiles, chain) for chain in chains)
