"""The second half of a counting sort, for the CPU. It is one item, since each key moves the cursor for the next."""

from dataclasses import dataclass
from typing import Any

from kernfold.formula.dtypes import INT64
from kernfold.schedule.ir import Value
from kernfold.schedule.routines import INTEGERS, entry, put


@dataclass(frozen=True)
class Placement:
    """`cursors` start as the first place of each key."""

    key_dtype: str
    order_dtype: str

    def words(self) -> dict[str, str]:
        return {"count": INT64, "keys": f"*{self.key_dtype}", "cursors": INTEGERS, "order": f"*{self.order_dtype}"}

    def emit(self, item: Value, words: Any, lanes: int) -> None:
        for number in item.builder.loop(0, words.count):
            cursor = words.cursors.advance(entry(words.keys, number))
            place = cursor.load()
            cursor.store(0, place + 1)
            put(words.order, place, number)
