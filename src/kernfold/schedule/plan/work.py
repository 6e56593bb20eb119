"""The estimates that plans for both machines rest on."""

import math
from typing import Final

from kernfold.problem.reductions import KMin, LogSumExp
from kernfold.schedule.body import Body
from kernfold.schedule.plan.records import (
    BLOCK,
    LONGEST_QUEUED_LIST,
)

_MAX_PARTIAL_BYTES: Final = 64 << 20
# Wide results would otherwise leave no room to split the columns of a few thousand rows.
_MAX_WIDE_PARTIAL_BYTES: Final = 256 << 20


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Work:
    """Estimates, in instructions, of what one lane does."""

    def __init__(self, body: Body, exp_cost: int) -> None:
        reductions = body.reductions
        self.scored = any(isinstance(reduction, LogSumExp) for reduction in reductions)
        scores = sum(r.formulas[0].size for r in reductions if isinstance(r, LogSumExp))
        self.per_pair = max(body.operations + body.result_words + exp_cost * (body.exponentials + scores) + scores, 1)
        self.list_length = max((r.k for r in reductions if isinstance(r, KMin)), default=0)
        self._lists = sum(r.formulas[0].size for r in reductions if isinstance(r, KMin))
        self.state_words = body.result_words * 2 * max(self.list_length, 1)
        # The same, of what is unrolled. A loop costs registers and code only once.
        self.code_size, self.state_registers = self.per_pair, self.state_words
        self._partial_bytes = _MAX_PARTIAL_BYTES if self.state_words < 256 else _MAX_WIDE_PARTIAL_BYTES
        if body.has_loops:
            self.per_pair += body.column_operations
            self.code_size = body.code_size + body.register_words + exp_cost * bool(body.exponentials + scores) + 1
            self.state_registers = body.register_words * 2 * max(self.list_length, 1)

    def warm_up(self, lanes: int, span: int, longest_register_list: int) -> int:
        """A kmin list starts empty, so its first columns mostly enter it on one lane or another."""
        if not (k := self.list_length):
            return 0

        def entries(room: int) -> float:
            return span if span <= room else room * (1 + math.log(span / room))

        if k <= longest_register_list:
            return int(self._lists * entries(lanes * k) * (5 * k + 20))
        # A sort costs about as much for each newcomer as inserting it in the longest list that does so.
        return int(self._lists * (entries(lanes * k) * 25 + entries(k) * 9 * min(k, LONGEST_QUEUED_LIST)))

    @property
    def most_partial_results(self) -> int:
        return self._partial_bytes // max(2 * self.state_words, 1)

    def most_splits(self, rows: int, cols: int) -> int:
        return max(min(self._partial_bytes // max(2 * self.state_words * rows, 1), cols // BLOCK), 1)


def span_of(cols: int, splits: int) -> int:
    return max(ceil_div(ceil_div(cols, splits), BLOCK), 1) * BLOCK


def largest_power_of_two(at_most: int, limit: int) -> int:
    return 1 << (max(min(at_most, limit), 1).bit_length() - 1)
