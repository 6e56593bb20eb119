"""The code of each reduction."""

from typing import Final

from kernfold.problem import reductions
from kernfold.schedule.accumulators.base import Accumulator, DenseStore
from kernfold.schedule.accumulators.exponentials import LogSumExpAccumulator, SoftmaxSumAccumulator
from kernfold.schedule.accumulators.extremum import ExtremumAccumulator
from kernfold.schedule.accumulators.kmin import KMinAccumulator
from kernfold.schedule.accumulators.products import ProductAccumulator
from kernfold.schedule.accumulators.sums import KahanSumAccumulator, SumAccumulator

ACCUMULATORS: Final[dict[type[reductions.Reduction], type[Accumulator]]] = {
    reductions.Sum: SumAccumulator,
    reductions.KahanSum: KahanSumAccumulator,
    reductions.Dense: DenseStore,
    reductions.PairGradient: DenseStore,
    reductions.Values: DenseStore,
    reductions.ValuesGradient: DenseStore,
    reductions.LogSumExp: LogSumExpAccumulator,
    reductions.WeightedLogSumExp: LogSumExpAccumulator,
    reductions.SoftmaxSum: SoftmaxSumAccumulator,
    reductions.Prod: ProductAccumulator,
    reductions.ComplexProd: ProductAccumulator,
    reductions.Min: ExtremumAccumulator,
    reductions.Max: ExtremumAccumulator,
    reductions.KMin: KMinAccumulator,
    reductions.KMax: KMinAccumulator,
}
