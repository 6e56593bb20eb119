"""The second half of a counting sort, for the CPU. It is one item, since each key moves the cursor for the next."""

from typing import NamedTuple

from kernfold.formula.dtypes import INT64
from kernfold.schedule.ir import Value


class Placement(NamedTuple):
    """Its arguments: the number of keys, the keys, the first place of each key, and the order to write."""

    key_dtype: str
    order_dtype: str

    def emit(self, position: Value, first_word: int, lanes: int) -> None:
        b, dtypes = position.builder, (INT64, f"*{self.key_dtype}", f"*{INT64}", f"*{self.order_dtype}")
        count, keys, cursors, order = (b.argument(word, dtype) for word, dtype in enumerate(dtypes, first_word))
        for number in b.loop(0, count):
            cursor = cursors.advance(keys.advance(number).load())
            place = cursor.load()
            cursor.store(0, place + 1)
            order.advance(place).store(0, number.cast(self.order_dtype))
