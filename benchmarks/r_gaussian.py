"""Python's side of r_gaussian.R: the median seconds of a Gaussian product. The sum of its result follows."""

import statistics
import sys
import time

import numpy as np

import kernfold as kf

path, precision, runs = sys.argv[1:]
data = np.fromfile(path).reshape(-1, 7).astype(precision)
x, y, b = map(np.ascontiguousarray, np.split(data, [3, 6], axis=1))


def product():
    return (-((kf.rows(x) - kf.cols(y)) ** 2).sum(-1) / 0.5).exp() @ b


def seconds():
    start = time.perf_counter()
    product()
    return time.perf_counter() - start


total = product().sum(dtype=float)
print(statistics.median(seconds() for _ in range(int(runs))), total)
