"""The reductions along the column axis: what each returns, and its derivative."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from kernfold.formula import node as graph
from kernfold.formula.dtypes import INT64
from kernfold.formula.node import COL, ROW, Axes, Node, Shape, apply
from kernfold.formula.reverse import Seed

Named = Mapping[str, Node]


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
        raise NotImplementedError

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


class Dense(Reduction):
    """Every value, stored with rows next to each other, since they are computed side by side."""

    name = "dense"
    exact: ClassVar[bool] = True

    def offers(self) -> dict[str, Result]:
        return {"value": Result(self.formulas[0].shape, self.formulas[0].dtype, axes=(COL, ROW))}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        return [Seed(self.formulas[0], [cotangents["value"]])]


class PairGradient(Dense):
    """The gradient of an operand with a value for each pair. It must round scores as the forward sum did."""

    exact = False


class LogSumExp(Reduction):
    """`value = shift + log(total)`, where `total` sums `exp(score - shift)`.

    The shift is near the largest score. No value depends on its choice, so derivatives treat it as a constant.
    """

    name = "logsumexp"
    residuals: ClassVar[tuple[str, ...]] = ("shift", "total")

    def offers(self) -> dict[str, Result]:
        like_score = Result(self.formulas[0].shape, self.formulas[0].dtype)
        return {"value": like_score, "shift": like_score._replace(differentiable=False), "total": like_score}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        rates = [rate / results["total"] if name == "value" else rate for name, rate in cotangents.items()]
        weight = apply("shifted_exp", self.formulas[0], results["shift"])
        guard = None
        if "value" not in self.keep:
            # It normalises a softmax within a formula. A NaN row that `where` leaves out there must add nothing.
            guard = apply("or", apply("ne", rates[0], 0), apply("eq", results["total"], results["total"]))
        return [Seed(self.formulas[0], [sum(rates[1:], rates[0]), weight], guard)]


class SoftmaxSum(LogSumExp):
    """Formulas: a scalar score and the values that its softmax averages."""

    name = "softmax-weighted sum"
    residuals = ("value", "shift", "total")

    def offers(self) -> dict[str, Result]:
        return super().offers() | {"value": Result(self.formulas[1].shape, self.formulas[1].dtype)}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        score, values = self.formulas
        weight = apply("shifted_exp", score, results["shift"])
        seeds, rates = [], [cotangents["total"]] if "total" in cotangents else []
        if "value" in cotangents:
            rate = cotangents["value"] / results["total"]
            rates.append(graph.total_to(rate * (values - results["value"]), ()))
            seeds.append(Seed(values, [rate, weight]))
        return [*seeds, Seed(score, [sum(rates[1:], rates[0]), weight])]


class Selection(Reduction):
    """A reduction that picks pairs. The cotangent goes to the pairs picked and to no other."""

    residuals = ("index",)
    exact = True

    @property
    def result_shape(self) -> Shape:
        return self.formulas[0].shape

    def offers(self) -> dict[str, Result]:
        shape = self.result_shape
        return {"value": Result(shape, self.formulas[0].dtype), "index": Result(shape, INT64, differentiable=False)}

    def seeds(self, results: Named, cotangents: Named, index_dtype: str) -> list[Seed]:
        (score,) = self.formulas
        picked = apply("eq", graph.cast(results["index"], index_dtype), graph.cast(graph.index(COL), index_dtype))
        rate = graph.total_to(apply("where", picked, cotangents["value"], 0), score.shape)
        return [Seed(score, [rate], guard=graph.total_to(picked, score.shape))]


class Min(Selection):
    name = "min"


class Max(Selection):
    name = "max"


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
