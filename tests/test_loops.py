"""Random graphs of the primitives on trailing axes, narrow and wide, against NumPy. All values are small integers."""

import math
import random
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import assert_close

from kernfold import frameworks
from kernfold.formula import node as graph
from kernfold.formula import tensors
from kernfold.formula.node import COL, ROW
from kernfold.problem.problem import Extent, pose
from kernfold.problem.reductions import Dense, Sum
from kernfold.schedule.body import body_of

ROWS, COLS = 19, 37
LENGTHS = (1, 2, 3, 5, 12, 33, 70)
LARGEST_SIZE = 1500


class Both(NamedTuple):
    """`array` has the two pair axes in front."""

    node: graph.Node
    array: np.ndarray


class Graphs:
    def __init__(self, seed):
        self.rng, self.operands = random.Random(seed), []
        self.made = [self.leaf(self.shape())]

    def shape(self):
        shape = tuple(self.rng.choices(LENGTHS, k=self.rng.randint(1, 3)))
        return shape if math.prod(shape) <= LARGEST_SIZE else self.shape()

    def leaf(self, shape):
        axes = self.rng.choice([(ROW,), (ROW,), (COL,), (COL,), (), (ROW, COL)])
        pairs = (ROWS if ROW in axes else 1, COLS if COL in axes else 1)
        array = np.random.default_rng(self.rng.getrandbits(32)).integers(-2, 3, pairs + shape).astype(float)
        self.operands.append(array)
        return Both(graph.array(len(self.operands) - 1, axes, shape, "float64"), array)

    def axes(self, x):
        return tuple(sorted(self.rng.sample(range(len(x.node.shape)), self.rng.randint(1, len(x.node.shape)))))

    def strides(self, shape):
        ends = [sorted(self.rng.choices(range(length), k=2)) for length in shape]
        steps = [self.rng.choice([1, 1, 2, -1, -3]) for _ in shape]
        return [range(low, high + 1)[::step] for (low, high), step in zip(ends, steps, strict=True)]

    def partner(self, x):
        """Something that broadcasts with `x`: an earlier value if there is one, so that values are shared."""

        def fits(shape):
            pairs = list(zip(shape, x.node.shape, strict=False))
            agree = len(shape) == len(x.node.shape) and all(a == b or 1 in (a, b) for a, b in pairs)
            return agree and math.prod(map(max, pairs)) <= LARGEST_SIZE

        if self.rng.random() < 0.5:
            return self.rng.choice([each for each in self.made if fits(each.node.shape)] or [x])
        shape = tuple(self.rng.choice([n, n, 1]) if n > 1 else self.rng.choice(LENGTHS) for n in x.node.shape)
        return self.leaf(shape if fits(shape) else x.node.shape)

    def add(self, x):
        y = self.partner(x)
        return Both(x.node + y.node, x.array + y.array)

    def multiply(self, x):
        y = self.partner(x)
        return Both(x.node * y.node, x.array * y.array)

    def select(self, x):
        y, positions = self.partner(x), tensors.iota(x.node.shape[-1])
        condition = graph.apply("lt", x.node, graph.cast(positions, "float64"))
        chosen = np.where(x.array < np.arange(positions.size), y.array, -x.array)
        return Both(graph.apply("where", condition, y.node, -x.node), chosen)

    def total(self, x):
        axes = self.axes(x)
        return Both(graph.total(x.node, axes), x.array.sum(tuple(axis + 2 for axis in axes), keepdims=True))

    def any(self, x):
        axes = self.axes(x)
        found = graph.cast(graph.total(graph.apply("eq", x.node, 2), axes), "float64")
        return Both(found, (x.array == 2).any(tuple(axis + 2 for axis in axes), keepdims=True).astype(float))

    def extremum(self, x):
        op, axes = self.rng.choice(["amin", "amax"]), self.axes(x)
        best = getattr(np, op)(x.array, tuple(axis + 2 for axis in axes), keepdims=True)
        return Both(tensors.extremum(x.node, op, axes), best)

    def permute(self, x):
        order = self.rng.sample(range(len(x.node.shape)), len(x.node.shape))
        return Both(tensors.permuted(x.node, tuple(order)), x.array.transpose(0, 1, *(axis + 2 for axis in order)))

    def reshape(self, x):
        first = self.rng.choice([n for n in range(1, x.node.size + 1) if x.node.size % n == 0])
        shape = self.rng.choice([(first, x.node.size // first), (x.node.size,), (first, 1, x.node.size // first)])
        return Both(graph.reshape(x.node, shape), x.array.reshape(x.array.shape[:2] + shape))

    def slice(self, x):
        ranges = self.strides(x.node.shape)
        return Both(tensors.sliced(x.node, ranges), x.array[(..., *np.ix_(*ranges))])

    def pad(self, x):
        ranges = self.strides(x.node.shape)
        array = np.zeros_like(x.array)
        array[(..., *np.ix_(*ranges))] = x.array[(..., *np.ix_(*ranges))]
        strides = tuple((each.start, each.step) for each in ranges)
        return Both(tensors.padded(tensors.sliced(x.node, ranges), strides, x.node.shape), array)

    def concat(self, x):
        axis = self.rng.randrange(len(x.node.shape))
        other = self.leaf(tuple(1 if at == axis else length for at, length in enumerate(x.node.shape)))
        parts = [x, other, x] if x.node.size < LARGEST_SIZE // 3 else [other, x]
        arrays = [np.broadcast_to(part.array, (ROWS, COLS, *part.node.shape)) for part in parts]
        return Both(tensors.concat([part.node for part in parts], axis), np.concatenate(arrays, axis + 2))

    def grow(self, steps):
        names = "add multiply multiply select total total any extremum permute reshape slice pad concat"
        for name in self.rng.choices(names.split(), k=steps):
            self.made.append(getattr(self, name)(self.made[-1]))
        return self.made


def _check(seed, device):
    graphs = Graphs(seed)
    *earlier, last = graphs.grow(8)
    other = graphs.rng.choice(earlier)
    problem, sources = pose([Dense((last.node,)), Sum((last.node,)), Sum((other.node,))])
    operands = [torch.tensor(graphs.operands[source], device=device) for source in sources]
    place = frameworks.inspect(operands[0])[0]
    dense, *sums = place.fold(problem, Extent((), ROWS, COLS, ((),) * len(operands)), operands, place.gpu)
    want = [np.broadcast_to(each.array, (ROWS, COLS, *each.node.shape)) for each in (last, other)]
    assert_close(dense, want[0].swapaxes(0, 1))
    for got, array in zip(sums, want, strict=True):
        assert_close(got, array.sum(1))
    return body_of(problem).has_loops


@pytest.mark.parametrize("first", [0, 10, 20, *(pytest.param(n, marks=pytest.mark.full) for n in range(30, 600, 10))])
def test_random_graphs(first, device):
    assert sum(_check(seed, device) for seed in range(first, first + 10)) >= 2
