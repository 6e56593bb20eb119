"""Functions of NumPy and torch that are written with a lazy array's own operations, under their dense names."""

from kernfold.lazy.composed import algebra, axes, pointwise, statistics

FUNCTIONS = algebra.FUNCTIONS | axes.FUNCTIONS | pointwise.FUNCTIONS | statistics.FUNCTIONS
