"""An array that stands for a pair set, so that a compiled graph can take the set as an input."""

import itertools
import weakref
from typing import Any, Final

import numpy as np

from kernfold.sparse.source import Source


class _Memory(bytearray):
    """The set lives for as long as any array over this does, such as one that a backward pass has saved."""

    source: Source


_numbers: Final = itertools.count(1)
_living: Final[weakref.WeakValueDictionary[int, _Memory]] = weakref.WeakValueDictionary()


def token_of(source: Source) -> np.ndarray:
    number = next(_numbers)
    _living[number] = memory = _Memory(np.int64(number).tobytes())
    memory.source = source
    return np.frombuffer(memory, np.int64)


def source_of(token: Any) -> Source:
    if (memory := _living.get(int(token[0]))) is None:
        raise ValueError("The pair set of this graph no longer exists. Keep it until the backward pass has run.")
    return memory.source
