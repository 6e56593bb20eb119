"""Whether calls prune and how far, how precise they are, and what they may take over from each other."""

import os
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from functools import cache
from numbers import Real
from typing import Any, Final, Literal, NamedTuple, get_args

import numpy as np

Prune = bool | Literal["auto"]
Precision = Literal["full", "fast", "direct"]

_MOST_ORDERS: Final = 4


class Memo:
    """The orders of the points that some calls have in common. A stale one would cost time, but no accuracy.

    The passes of `one_formula` and of its derivatives also share the probe's estimate, so that only one of them waits.
    """

    def __init__(self, one_formula: bool) -> None:
        self.one_formula = one_formula
        self.estimate: float | None = None
        self.orders: dict[Hashable, Any] = {}

    def keep(self, key: Hashable, order: Any) -> None:
        self.orders[key] = order
        for old in list(self.orders)[:-_MOST_ORDERS]:
            self.orders.pop(old, None)


class Settings(NamedTuple):
    """With `findings`, a call is only studied. It adds what it finds there, and its results mean nothing."""

    prune: Prune
    rtol: float = 0.0
    precision: Precision = "full"
    memo: Memo | None = None
    findings: list[Any] | None = None

    def for_derivatives(self) -> "Settings":
        return self if self.memo and self.memo.one_formula else Settings(*self[:3], Memo(True))

    def for_iteration(self) -> "Settings":
        return Settings(*self[:3], Memo(False))


_chosen: ContextVar[Settings | None] = ContextVar("kernfold.pruning", default=None)


@cache
def _default() -> Settings:
    choices: dict[str, Prune] = {"": "auto", "auto": "auto", "0": False, "1": True}
    if (setting := os.environ.get("KERNFOLD_PRUNE", "").strip()) not in choices:
        raise ValueError(f"KERNFOLD_PRUNE is {setting!r}. Set it to 0, 1 or auto, or unset it.")
    return Settings(choices[setting])


def current() -> Settings:
    return _chosen.get() or _default()


class Using:
    """Within it, in this thread, the settings are in force."""

    __slots__ = ("_settings", "_token")
    _token: Token[Settings | None]

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def __enter__(self) -> None:
        self._token = _chosen.set(self._settings)

    def __exit__(self, *exception: object) -> None:
        _chosen.reset(self._token)


def changed(prune: object, rtol: object, precision: Any = None) -> Settings:
    """The current settings, with those of the three that are not None."""
    settings = current()
    if prune is not None:
        if not (isinstance(prune, bool | np.bool_) or (isinstance(prune, str) and prune == "auto")):
            raise ValueError(f"prune must be True, False or 'auto', not {prune!r}.")
        settings = settings._replace(prune="auto" if isinstance(prune, str) else bool(prune))
    if rtol is not None:
        if isinstance(rtol, bool) or not (isinstance(rtol, Real) and 0 <= float(rtol) < 1):
            raise ValueError(
                f"rtol must be a number from 0 to under 1, not {rtol!r}. It bounds what is skipped of a row's terms."
            )
        settings = settings._replace(rtol=float(rtol))
    if precision is not None:
        if not any(isinstance(precision, str) and precision == each for each in get_args(Precision)):
            raise ValueError(f"precision must be 'full', 'fast' or 'direct', not {precision!r}.")
        settings = settings._replace(precision=precision)
    return settings


@contextmanager
def pruning(prune: Prune | None = None, *, rtol: float | None = None) -> Iterator[None]:
    """Within the block, reductions in this thread take these options unless they name their own.

    `prune` is "auto" to skip pairs where that pays, False to visit all, or True to skip them wherever possible. What is
    skipped of a sum stays within `rtol` times the sum of its absolute terms, or a rounding error if that is more.
    Derivatives keep the options of their forward pass.
    """
    with Using(changed(prune, rtol)):
        yield


@contextmanager
def precision(precision: Precision) -> Iterator[None]:
    """Within the block, reductions in this thread have this precision unless they name their own.

    It says how wide formulas use a GPU's tensor cores: "full" within the accuracy contract, "fast" with single
    products in 16 bits, and "direct" not at all. Derivatives keep the precision of their forward pass.
    """
    with Using(changed(None, None, precision)):
        yield
