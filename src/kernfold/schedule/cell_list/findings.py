"""What the routines tell the host. Each finding has an entry in the table `findings`, which starts as 0."""

from enum import IntEnum
from typing import Any

from kernfold.formula.dtypes import INT64
from kernfold.schedule.ir import Value
from kernfold.schedule.routines import total


class Finding(IntEnum):
    """All but the last are faults, in the order in which they are reported."""

    ROW_COORDINATES = 0
    ROW_LABELS = 1
    COL_COORDINATES = 2
    COL_LABELS = 3
    KINDS = 4
    CELL_NOT_FINITE = 5
    CELL_SINGULAR = 6
    TOO_MANY_IMAGES = 7
    TOO_FAR = 8
    PERIODIC = 9


def report(words: Any, finding: Finding | Value, condition: Value) -> None:
    b = condition.builder
    with b.when(condition):
        words.findings.advance(finding if isinstance(finding, Value) else b.const(finding, INT64)).store(
            0, b.const(1, INT64)
        )


def is_sound(words: Any) -> Value:
    """Whether no earlier routine has found a fault."""
    return total(words.findings.load(finding) for finding in range(Finding.PERIODIC)).equals(0)
