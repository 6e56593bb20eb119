"""Merge the results of pieces of the columns, each reduction by its own rule, with the functions of NumPy or torch."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from kernfold.formula.dtypes import EXPONENT_BIAS, FLOAT64, FLOATS, LARGEST, MANTISSA_BITS
from kernfold.problem import reductions as kinds
from kernfold.problem.problem import Problem

State = dict[str, Any]


class _Rule:
    """That of sums. States are in float64, if they are floats."""

    def __init__(self, reduction: Any, xp: Any) -> None:
        self.reduction, self.xp = reduction, xp

    def _wide(self, results: State) -> State:
        if self.reduction.formulas[0].dtype not in FLOATS:
            return results
        return {name: self.xp.asarray(array, dtype=self.xp.float64) for name, array in results.items()}

    def lift(self, results: State, first_col: int) -> State:
        return self._wide(results)

    def merge(self, early: State, late: State) -> State:
        """The columns of `early` come before those of `late`."""
        return {"value": early["value"] + late["value"]}

    def finish(self, state: State) -> State:
        return state


class _Product(_Rule):
    def lift(self, results: State, first_col: int) -> State:
        return results

    def _times_power_of_two(self, parts: State, exponent: Any) -> State:
        """In three steps, each of which is a normal number."""
        exponent = self.xp.asarray(exponent, dtype=self.xp.int64).clip(-3000, 3000)
        for step in (third := exponent // 3, third, exponent - 2 * third):
            power = ((step + EXPONENT_BIAS[FLOAT64]) << MANTISSA_BITS[FLOAT64]).view(self.xp.float64)
            parts = {name: part * power for name, part in parts.items()}
        return parts

    def merge(self, early: State, late: State) -> State:
        if "exponent" not in early:
            return {"value": early["value"] * late["value"]}
        if "scaled value" in early:
            parts = {"scaled value": early["scaled value"] * late["scaled value"]}
        else:
            a, b, c, d = (each[f"scaled {name}"] for each in (early, late) for name in ("real", "imag"))
            parts = {"scaled real": a * c - b * d, "scaled imag": a * d + b * c}
        excess = self.xp.frexp(sum(map(abs, parts.values())))[1]
        return self._times_power_of_two(parts, -excess) | {"exponent": early["exponent"] + late["exponent"] + excess}

    def finish(self, state: State) -> State:
        if "exponent" not in state:
            return state
        parts = {name: state[f"scaled {name}"] for name in self.reduction.residuals}
        return self._times_power_of_two(parts, state["exponent"])


def _like(array: Any, wider: Any) -> Any:
    return array.reshape((*array.shape, *[1] * (wider.ndim - array.ndim)))


class _Exponentials(_Rule):
    def lift(self, results: State, first_col: int) -> State:
        if "shift" in (state := self._wide(results)):
            return state
        # As in the kernels, a finite shift keeps infinite scores from giving NaN.
        shift = state["value"].clip(-LARGEST[FLOAT64], LARGEST[FLOAT64])
        return {"shift": shift, "total": self.xp.exp(state["value"] - shift)}

    def merge(self, early: State, late: State) -> State:
        shift = self.xp.maximum(early["shift"], late["shift"])
        first, second = (self.xp.exp(each["shift"] - shift) for each in (early, late))
        return {"shift": shift} | {
            name: early[name] * _like(first, early[name]) + late[name] * _like(second, late[name])
            for name in early.keys() - {"shift"}
        }

    def finish(self, state: State) -> State:
        if "weighted" in state:
            return state | {"value": state["weighted"] / _like(state["total"], state["weighted"])}
        return state | {"value": state["shift"] + self.xp.log(state["total"])}


class _Extremum(_Rule):
    def lift(self, results: State, first_col: int) -> State:
        return results | {"index": results["index"] + first_col}

    def merge(self, early: State, late: State) -> State:
        first, second = early["value"], late["value"]
        # The first NaN wins, and so does the first of equals.
        stays = (first >= second if self.reduction.largest_wins else first <= second) | (first != first)
        return {name: self.xp.where(stays, early[name], late[name]) for name in early}

    def finish(self, state: State) -> State:
        return state | {"limit": state["value"]}


class _Extrema(_Extremum):
    def _entries(self, array: Any, which: int | slice) -> Any:
        return array[(..., which, *[slice(None)] * len(self.reduction.formulas[0].shape))]

    def merge(self, early: State, late: State) -> State:
        xp, axis, descends = self.xp, -1 - len(self.reduction.formulas[0].shape), self.reduction.largest_wins

        def turned(array: Any) -> Any:
            """A stable ascending sort between two reversals descends, with NaN first and ties in their order."""
            return xp.flip(array, (axis,)) if descends else array

        both = {name: turned(xp.concatenate([early[name], late[name]], axis)) for name in early}
        # Adding 0 makes -0.0 tie with 0.0 in a radix sort too.
        order = turned(xp.argsort(both["value"] + 0, axis=axis, stable=True))
        take = np.take_along_axis if xp is np else xp.take_along_dim
        return {name: take(both[name], self._entries(order, slice(self.reduction.k)), axis) for name in both}

    def finish(self, state: State) -> State:
        return state | {"limit": self._entries(state["value"], -1)}


_RULES: tuple[tuple[Any, type[_Rule]], ...] = (
    (kinds.Sum, _Rule),
    (kinds.Prod | kinds.ComplexProd, _Product),
    (kinds.LogSumExp, _Exponentials),
    (kinds.KMin, _Extrema),
    (kinds.Selection, _Extremum),
)


class _Run(NamedTuple):
    """Successive pieces, merged."""

    first_col: int
    pieces: int
    states: list[State]


class Merging:
    """Pieces come in the order of their columns, which may start anywhere and wrap round once.

    They merge pairwise, so that rounding errors and memory grow with the logarithm of their number.
    """

    def __init__(self, problem: Problem, xp: Any) -> None:
        self._problem, self._xp, self._runs = problem, xp, list[_Run]()
        # Results with a value for each pair have nothing to merge.
        self._rules = {
            position: next(rule for kind, rule in _RULES if isinstance(reduction, kind))(reduction, xp)
            for position, reduction in enumerate(problem.reductions)
            if not isinstance(reduction, kinds.Dense)
        }

    def _merged(self, early: _Run, late: _Run) -> _Run:
        states = [rule.merge(a, b) for rule, a, b in zip(self._rules.values(), early.states, late.states, strict=True)]
        return _Run(early.first_col, early.pieces + late.pieces, states)

    def add(self, piece: Problem, results: Sequence[Any], first_col: int) -> None:
        remaining, runs = iter(results), self._runs
        named = [{name: next(remaining) for name in reduction.keep} for reduction in piece.reductions]
        with np.errstate(all="ignore"):
            runs.append(_Run(first_col, 1, [rule.lift(named[at], first_col) for at, rule in self._rules.items()]))
            while len(runs) > 1 and runs[-2].pieces == runs[-1].pieces and runs[-2].first_col < runs[-1].first_col:
                runs[-2:] = [self._merged(*runs[-2:])]

    def results(self) -> list[Any]:
        """Those of the whole problem, with None for any that has a value for each pair."""
        xp, found = self._xp, []
        with np.errstate(all="ignore"):
            whole = reduce(self._merged, sorted(self._runs, key=lambda run: run.first_col))
            finished = {
                at: rule.finish(state) for (at, rule), state in zip(self._rules.items(), whole.states, strict=True)
            }
            for at, reduction in enumerate(self._problem.reductions):
                for name in reduction.keep:
                    dtype = getattr(xp, reduction.offers()[name].dtype)
                    found.append(xp.asarray(finished[at][name], dtype=dtype, copy=True) if at in finished else None)
        return found
