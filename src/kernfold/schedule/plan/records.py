"""Machines, and what is chosen for them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Final, NamedTuple

# Terms added plainly before a compensated step: at worst 31 roundings, under 16 eps.
BLOCK: Final = 32
# A longer block is added as up to this many chains of this many terms, which rounds no more often.
CHAIN: Final = 16

# A longer kmin list sorts its newcomers in, rather than inserting them.
LONGEST_QUEUED_LIST: Final = 128


@dataclass(frozen=True)
class VectorUnit:
    """A CPU core."""

    vector_bytes: int


@dataclass(frozen=True)
class Multiprocessors:
    """A GPU."""

    count: int
    architecture: int = 0  # its compute capability, such as 90


Machine = VectorUnit | Multiprocessors


class Numbering(Enum):
    """How a kernel finds the place of a pair in its set."""

    UNUSED = auto()
    ENTRIES = auto()  # lists that are in the order of the set
    TABLE = auto()  # other lists
    ROWS = auto()  # ranges, in which the pairs of a row follow each other
    COLUMNS = auto()  # their transpose


@dataclass(frozen=True)
class Walk:
    """How the pairs of a set are visited: by a list of columns for each lane, or by ranges that a task shares."""

    by_lists: bool
    numbering: Numbering = Numbering.UNUSED
    # Whether ranges count positions in a table of the rows, and of the columns.
    sorted_rows: bool = False
    sorted_cols: bool = False
    # Whether some ranges hold only for the lanes within a band.
    banded: bool = False
    # Whether lanes find their lists by offsets alone. That needs no tables of lanes, but cuts and sorts no list.
    by_offsets: bool = False


class Role(Enum):
    """The programs of a pruned call."""

    PROBE = auto()
    SORT = auto()
    FOLD = auto()


@dataclass(frozen=True)
class Tiling:
    """How a pruned call groups its columns."""

    role: Role
    leaf: int  # columns that are skipped or visited together
    fan_bits: int  # a node of the tree has 2 ** this many children
    item_lanes: int  # of the kernels that take one point or node a lane
    merges: bool  # whether kernels sort the keys, rather than NumPy
    column_bytes: int = 0  # in shared memory
    # Whether rows meet the columns of their own segment alone, and whether tables list the points by segment.
    segmented: bool = False
    sorted_rows: bool = False
    sorted_cols: bool = False


@dataclass(frozen=True)
class Cores:
    """How a call uses the tensor cores."""

    is_fast: bool  # with single products in 16 bits
    has_warpgroups: bool  # of 4 warps that multiply together, as on sm_90
    resident: int  # tasks on a multiprocessor
    direct_rows: int = 1  # of each lane, in a task that is done again directly


@dataclass(frozen=True)
class Schedule:
    """With the problem, all that the code depends on. It changes speed and rounding, and nothing else."""

    lanes: int
    rows_per_lane: int
    chunk: int  # columns evaluated together
    tile: int  # columns staged in shared memory at once; 0 reads them where they are
    longest_register_list: int  # a longer kmin list lives in memory
    block: int = BLOCK  # columns between compensated steps; only plain sums may take more than `BLOCK`
    registers: int = 0  # that may hold results, in a schedule of `schedule.blocks`
    chains: int = 1  # of a sum over a wide axis, between compensated steps; the same for all schedules of a machine
    branch_free: bool = False  # the inner loop, which then gains more from registers than from resident threads
    prescaled: int = 0  # so many more loops, for tasks whose rows lie close together
    unshifted: int = 0  # the chunk of a first loop, which sums a log-sum-exp's terms as they are while that is safe
    prefetched: int = 0  # how many steps ahead scattered columns and results are asked for
    split: bool = False  # tasks leave partial results, which a second kernel merges
    batch_rank: int = 1
    index_dtype: str = "int32"
    walk: Walk | None = None  # None visits all pairs,
    tiling: Tiling | None = None  # or with this, those that matter
    gate: bool | None = None  # the kernels run only if a word in memory is this
    cores: Cores | None = None

    @property
    def rows_per_task(self) -> int:
        return self.lanes * self.rows_per_lane


class Plan(NamedTuple):
    """A task is one batch, one block of rows and one split of `span` columns."""

    schedule: Schedule
    batches: int
    row_blocks: int
    splits: int
    span: int
    task_cost: int  # instructions, roughly

    @property
    def tasks(self) -> int:
        return self.batches * self.row_blocks * self.splits
