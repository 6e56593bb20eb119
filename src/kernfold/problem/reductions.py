"""The reductions along the column axis: what each returns, and its derivative."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Final, NamedTuple, Self

from kernfold.formula import node as graph
from kernfold.formula.dtypes import FLOAT64, FLOATS, INT64, LARGEST
from kernfold.formula.node import COL, PAIR, ROW, Axes, Node, Shape, apply
from kernfold.formula.reverse import Seed
from kernfold.formula.scalars import is_wide

Named = Mapping[str, Node]

# The exponential of anything below this is finite.
_LOG_OF_LARGEST: Final = {dtype: math.log(LARGEST[dtype]) - 1 for dtype in FLOATS}
# The attribute of a subtraction whose second operand is rounded already, so that it gains nothing by coming first.
FROM_A_MEAN: Final = "from a mean"


class Result(NamedTuple):
    """An array of shape (batch axes, pair `axes`, `shape`)."""

    shape: Shape
    dtype: str
    differentiable: bool = True
    axes: Axes = (ROW,)


@dataclass(frozen=True)
class Reduction:
    """`keep` names the results to return, out of those that `offers` lists."""

    formulas: tuple[Node, ...]
    keep: tuple[str, ...] = ("value",)

    # The results that the derivative reads.
    residuals: ClassVar[tuple[str, ...]] = ()
    # Whether values are returned or compared as they are, and so get exact arithmetic.
    exact: ClassVar[bool] = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    def offers(self) -> dict[str, Result]:
        raise NotImplementedError

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        """The cotangent of each formula at one pair. `cotangents` holds only those results that have one."""
        raise NotImplementedError(f"The reduction `{self.name}` has no derivative rule.")

    def slopes(self, name: str, results: Named, index_dtype: str) -> list[Seed]:
        """How the result `name` changes with each formula at one pair. Factors broadcast to the result's shape.

        Where a component of a result comes from that of the formulas alone, these are the seeds of a cotangent of 1.
        """
        one = graph.const(1, results[name].dtype)
        seeds = self.seeds(results, {name: one}, index_dtype)
        return [replace(seed, factors=[each for each in seed.factors if each is not one]) for seed in seeds]

    def tangent(self, name: str, results: Named, change: Node) -> Reduction:
        """The tangent of the result `name`, given the `change` that its slopes give at one pair."""
        return Sum((change,))

    def over(self, formulas: Sequence[Node]) -> Self:
        return replace(self, formulas=tuple(formulas))

    def with_residuals(self) -> Self:
        return replace(self, keep=tuple(dict.fromkeys(self.keep + self.residuals)))


class Sum(Reduction):
    """Formulas: the term, then optionally a scalar factor, constant along the row, that multiplies the sum."""

    name = "sum"

    def offers(self) -> dict[str, Result]:
        return {"value": Result(self.formulas[0].shape, self.formulas[0].dtype)}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        term, *factor = self.formulas
        return [Seed(term * factor[0] if factor else term, [cotangents["value"]])]


class KahanSum(Sum):
    """Compensated after each term, rather than after each block of them."""

    name = "compensated sum"

    def tangent(self, name: str, results: Named, change: Node) -> Reduction:
        return KahanSum((change,))


def _scaled_parts(term: Node, names: Sequence[str]) -> dict[str, Result]:
    """A product of floats as a "scaled" part for each of `names`, times 2 to the "exponent". These cannot overflow."""
    parts = {f"scaled {name}": Result(term.shape, FLOAT64, differentiable=False) for name in names}
    return parts | {"exponent": Result(term.shape, INT64, differentiable=False)} if term.dtype in FLOATS else {}


class Prod(Reduction):
    """The derivative divides the product by each term, so the caller keeps zeros out of the terms."""

    name = "prod"
    residuals: ClassVar[tuple[str, ...]] = ("value",)

    def offers(self) -> dict[str, Result]:
        (term,) = self.formulas
        return {"value": Result(term.shape, term.dtype)} | _scaled_parts(term, self.residuals)

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        (term,) = self.formulas
        return [Seed(term, [cotangents["value"], results["value"] / term])]


@dataclass(frozen=True)
class ComplexProd(Reduction):
    """Formulas: the real and the imaginary part of a term that is not 0, of one shape."""

    keep: tuple[str, ...] = ("real", "imag")

    name = "complex prod"
    residuals = ("real", "imag")

    def offers(self) -> dict[str, Result]:
        term = self.formulas[0]
        return dict.fromkeys(self.residuals, Result(term.shape, term.dtype)) | _scaled_parts(term, self.residuals)

    def _other_terms(self, results: Named) -> tuple[Node, Node]:
        """The product divided by the term, which is scaled first so that its square stays in range."""
        scale = apply("detach", apply("abs", self.formulas[0]) + apply("abs", self.formulas[1]))
        real, imag = (part / scale for part in self.formulas)
        divisor = (real * real + imag * imag) * scale
        a, b = results["real"], results["imag"]
        return (a * real + b * imag) / divisor, (b * real - a * imag) / divisor

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        a, b = self._other_terms(results)
        slopes = {"real": (a, -b), "imag": (b, a)}
        return [
            Seed(part, [rate, slope])
            for name, rate in cotangents.items()
            for part, slope in zip(self.formulas, slopes[name], strict=True)
        ]


class Dense(Reduction):
    """Every value, stored with rows next to each other, since they are computed side by side."""

    name = "dense"
    exact: ClassVar[bool] = True

    def offers(self) -> dict[str, Result]:
        return {"value": Result(self.formulas[0].shape, self.formulas[0].dtype, axes=(COL, ROW))}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        return [Seed(self.formulas[0], [cotangents["value"]])]

    def tangent(self, name: str, results: Named, change: Node) -> Reduction:
        return self.over([change])


class PairGradient(Dense):
    """The gradient of an operand with a value for each pair. It must round scores as the forward sum did."""

    exact = False


class Values(Dense):
    """The value of each pair of a pair set, in the order of the set."""

    name = "values"

    def offers(self) -> dict[str, Result]:
        return {"value": super().offers()["value"]._replace(axes=(PAIR,))}


class ValuesGradient(Values):
    """As `PairGradient`, for the data of a pair set."""

    exact = False


def _is_idle(rate: Node, total: Node) -> Node:
    """Whether a row has no weight and no cotangent. Its 0 / 0 must not reach the gradients that rows share."""
    return apply("and", apply("eq", rate, 0), apply("eq", total, 0))


def _normalised(rate: Node, total: Node) -> Node:
    return rate / apply("where", _is_idle(rate, total), 1, total)


class LogSumExp(Reduction):
    """`value = shift + log(total)`, where `total` sums `exp(score - shift)`.

    The shift is near the largest score. No value depends on its choice, so derivatives treat it as a constant.
    """

    name = "logsumexp"
    residuals: ClassVar[tuple[str, ...]] = ("shift", "total")

    def offers(self) -> dict[str, Result]:
        like_score = Result(self.formulas[0].shape, self.formulas[0].dtype)
        return {"value": like_score, "shift": like_score._replace(differentiable=False), "total": like_score}

    def _rate_of_total(self, results: Named, cotangents: Named) -> Node:
        rates = [_normalised(rate, results["total"]) if name == "value" else rate for name, rate in cotangents.items()]
        return sum(rates[1:], rates[0])

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        rate = self._rate_of_total(results, cotangents)
        weight = apply("shifted_exp", self.formulas[0], results["shift"])
        guard = None
        if "value" not in self.keep:
            # It normalises a softmax within a formula. A NaN row that `where` leaves out there must add nothing.
            guard = apply("or", apply("ne", rate, 0), apply("eq", results["total"], results["total"]))
        return [Seed(self.formulas[0], [rate, weight], guard)]

    def slopes(self, name: str, results: Named, index_dtype: str) -> list[Seed]:
        """Those of `total`. `tangent` divides."""
        return super().slopes("total", results, index_dtype)

    def tangent(self, name: str, results: Named, change: Node) -> Reduction:
        if name == "total":
            return Sum((change,))
        # A row without weight is NaN by selection, which keeps it out of the gradients that rows share.
        return Sum((apply("where", apply("eq", results["total"], 0), math.nan, change * (1 / results["total"])),))


class WeightedLogSumExp(LogSumExp):
    """`total` sums `weight * exp(score - shift)`.

    Formulas, of one shape: the score with -inf where the weight is 0, the weight, and the score as it is.
    Only derivatives read the last: a weight of 0 has one too.
    """

    name = "weighted logsumexp"

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        _, weight, score = self.formulas
        rate, growth = self._rate_of_total(results, cotangents), apply("shifted_exp", score, results["shift"])
        # The shift ignores scores of weight 0. Those count for second derivatives, unless they would give 0 * inf.
        is_finite = apply("lt", score - results["shift"], _LOG_OF_LARGEST[score.dtype])
        counts = apply("or", apply("ne", weight, 0), is_finite)
        return [Seed(weight, [rate, growth]), Seed(score, [rate, weight * growth], counts)]


class SoftmaxSum(LogSumExp):
    """Formulas: a scalar score and the values that its softmax averages. `value = weighted / total`."""

    name = "softmax-weighted sum"
    residuals = ("value", "shift", "total")

    def offers(self) -> dict[str, Result]:
        like_values = Result(self.formulas[1].shape, self.formulas[1].dtype)
        return super().offers() | {"value": like_values, "weighted": like_values._replace(differentiable=False)}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        score, values = self.formulas
        weight = apply("shifted_exp", score, results["shift"])
        seeds, rates = [], [cotangents["total"]] if "total" in cotangents else []
        if "value" in cotangents:
            rate = _normalised(cotangents["value"], results["total"])
            mean = apply("where", _is_idle(cotangents["value"], results["total"]), 0, results["value"])
            rates.append(graph.total_to(rate * apply("sub", values, mean, attr=FROM_A_MEAN), ()))
            seeds.append(Seed(values, [rate, weight]))
        return [*seeds, Seed(score, [sum(rates[1:], rates[0]), weight])]

    def slopes(self, name: str, results: Named, index_dtype: str) -> list[Seed]:
        if name == "total":
            return super().slopes(name, results, index_dtype)
        score, values = self.formulas
        weight = apply("shifted_exp", score, results["shift"])
        return [Seed(values, [weight]), Seed(score, [weight, values - results["value"]])]


@dataclass(frozen=True)
class Selection(Reduction):
    """A reduction that picks pairs. The cotangent goes to the pairs picked and to no other.

    If a row `repeats` columns, a pair is known by its place in the pair set. "limit" is the worst score picked.
    """

    repeats: bool = field(default=False, kw_only=True)

    exact = True
    largest_wins: ClassVar[bool] = False

    @property
    def residuals(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.repeats:
            return ("pair",)
        (score,) = self.formulas
        may_be_pruned = score.dtype in FLOATS and score.depends == PAIR and not any(map(is_wide, graph.walk([score])))
        return ("index", "limit") if may_be_pruned else ("index",)

    def _picked(self, results: Named, index_dtype: str) -> Node:
        if self.repeats:
            return apply("eq", results["pair"], graph.index(PAIR))
        picked = apply("eq", graph.cast(results["index"], index_dtype), graph.cast(graph.index(COL), index_dtype))
        if "limit" not in results:
            return picked
        # This changes nothing, but unlike an index it can be ruled out for a whole tile.
        better, worse = (self.formulas[0], results["limit"])[:: 1 if self.largest_wins else -1]
        return apply("and", picked, apply("not", apply("lt", better, worse)))

    @property
    def result_shape(self) -> Shape:
        return self.formulas[0].shape

    def offers(self) -> dict[str, Result]:
        position = Result(self.result_shape, INT64, differentiable=False)
        (score,) = self.formulas
        limit = Result(score.shape, score.dtype, differentiable=False)
        return {"value": Result(self.result_shape, score.dtype), "index": position, "pair": position, "limit": limit}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        (score,) = self.formulas
        picked = self._picked(results, index_dtype)
        rate = graph.total_to(apply("where", picked, cotangents["value"], 0), score.shape)
        return [Seed(score, [rate], guard=graph.total_to(picked, score.shape))]

    def slopes(self, name: str, results: Named, index_dtype: str) -> list[Seed]:
        return [Seed(self.formulas[0], [], self._picked(results, index_dtype))]


class Min(Selection):
    name = "min"


class Max(Selection):
    name = "max"
    largest_wins = True


@dataclass(frozen=True)
class KMin(Selection):
    """The `k` smallest values in ascending order, NaN last."""

    k: int = 1

    @property
    def name(self) -> str:
        return f"kmin, k = {self.k}"

    @property
    def result_shape(self) -> Shape:
        return (self.k, *self.formulas[0].shape)


class KMax(KMin):
    """The `k` largest values in descending order, NaN first."""

    largest_wins = True

    @property
    def name(self) -> str:
        return f"kmax, k = {self.k}"
