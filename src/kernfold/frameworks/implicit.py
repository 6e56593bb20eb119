"""Results of an iteration, whose derivatives come from the equation that they satisfy and not from its steps."""

from collections.abc import Sequence
from typing import Any, Protocol


class Implicit(Protocol):
    name: str
    # `backward` gets None for so many of the first arrays, which the user is then free to change.
    unread: int

    def forward(self, arrays: Sequence[Any]) -> Sequence[Any]:
        """New arrays. Nothing that it does is recorded."""

    def backward(
        self, arrays: Sequence[Any], results: Sequence[Any], cotangents: Sequence[Any | None], wanted: Sequence[bool]
    ) -> Sequence[Any | None]:
        """A gradient for each of `arrays` that is `wanted`. Higher derivatives differentiate what it does."""
