"""How an iteration went: while it runs, and when it has ended."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Final, Literal, NamedTuple, TypeVar

Status = Literal["converged", "not finite", "not symmetric", "not positive definite", "stagnated", "step limit"]

Outcome = TypeVar("Outcome", bound=Any)

_REMEDIES: Final[dict[Status, str]] = {
    "not finite": "It met NaN or an infinity. Check the points, the parameters and the right-hand side.",
    "not symmetric": "The matrix is not symmetric. For a general system, use kf.linalg.lstsq.",
    "not positive definite": (
        "The matrix is not positive definite to working precision. Raise the shift or, to solve a system that is "
        "indefinite, pass method='minres' (MINRES)."
    ),
    "stagnated": "The matrix is too near singular for this tolerance. Use float64, or raise the shift or rtol=.",
    "step limit": "It reached its limit on steps. Raise maxiter=, rtol= or the shift.",
}


class Info(NamedTuple):
    """How a solve went: why it stopped, after how many steps, and the `rank` of its preconditioner.

    `status` is "converged", "not finite", "not symmetric", "not positive definite", "stagnated" or "step limit".
    `residual` is relative, computed afresh from the result, and has one entry for each column or eigenpair.
    """

    status: Status
    steps: int
    residual: Any
    rank: int = 0

    @property
    def converged(self) -> bool:
        """Whether `status` is "converged"."""
        return self.status == "converged"


class Progress(NamedTuple):
    """What a callback gets after each `step`, which counts from 1.

    `residual` is the largest relative one, as the iteration tracks it. `x` is the solution so far; for `eigsh` the
    eigenvalues, and for `logdet` None.
    """

    step: int
    residual: float
    x: Any


class ConvergenceError(RuntimeError):
    """An iteration failed. `x` is its best result, without gradients, and `info` says why."""

    def __init__(self, message: str, x: Any = None, info: Any = None) -> None:
        super().__init__(message)
        self.x, self.info = x, info


def first_failure(earlier: Outcome | None, latest: Outcome) -> Outcome:
    """What to report of the entries that vmap runs one after the other."""
    return latest if earlier is None or earlier.converged else earlier


def failure(name: str, x: Any, info: Any) -> ConvergenceError:
    return ConvergenceError(
        f"{name} stopped after {info.steps} steps, at a relative residual of {float(info.residual.max()):.2g}. "
        f"{_REMEDIES[info.status]} The error's .x is the best result, which on_failure='report' returns instead.",
        x,
        info,
    )


class Watcher(NamedTuple):
    progress: bool = False
    callback: Callable[[Progress], object] | None = None

    @contextmanager
    def watching(
        self, name: str, shaped: Callable[[Any], Any] = lambda x: x
    ) -> Iterator[Callable[[float, Callable[[], Any]], None]]:
        """Gives the function to call after each step, with the residual and a way to the iterate."""
        bar, steps = _bar(name) if self.progress else None, 0

        def stepped(residual: float, iterate: Callable[[], Any]) -> None:
            nonlocal steps
            steps += 1
            if bar is not None:
                bar.set_postfix_str(f"residual {residual:.1e}", refresh=False)
                bar.update()
            if self.callback:
                self.callback(Progress(steps, residual, shaped(iterate())))

        try:
            yield stepped
        finally:
            if bar is not None:
                bar.close()


def _bar(name: str) -> Any:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("progress=True needs tqdm. Run: pip install tqdm") from None
    return tqdm(desc=name, unit=" steps")
