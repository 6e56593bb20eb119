"""Pickles name the modules of their classes and functions, so those of the first release hold these in place."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close

import kernfold as kf

X = np.arange(18.0).reshape(6, 3) ** 0.5 % 1
CELL, LABELS = np.eye(3), np.array([0, 0, 1, 1, 1, 2])


def gauss(x):
    return (-((kf.rows(x) - kf.cols(x)) ** 2).sum(-1)).exp()


def examples():
    """`first_release.pickle` holds these as that release made them. Never write it again."""
    K, linalg, pairs = gauss(X), kf.linalg, kf.pairs
    return {
        "lazy array": K[::-1, [5, 4, 0, 1, 2, 3]].softmax(1) * (kf.row_index(6) + 1j),
        "lazy tensor": gauss(torch.tensor(X)).T,
        "operator": linalg.block([[2 * (K @ K) + linalg.diag(X[:, 0]) - linalg.low_rank(X)]]),
        "restricted": K.on(pairs.band(0, 1)),
        "segments": pairs.segments(LABELS),
        "blocks": pairs.blocks([[0, 2]], [[1, 5]], [[True]]),
        "edges": pairs.edges(LABELS, LABELS[::-1]).T,
        "within": pairs.within(X, None, 0.6, CELL),
        "triples": pairs.triples(LABELS, LABELS, LABELS, shape=(3, 3, 3)),
        "neighbourhoods": pairs.neighbourhoods(X, 0.6, CELL, angle_radius=0.5),
        "info": linalg.solve(K, X, 1.0, return_info=True)[1]._replace(residual=0.5),
        "neighbours": kf.ops.knn(X, X, 2),
        "clustering": kf.ops.kmeans(X, 2, init=X[:2]),
        "aev": kf.ops.AEV.ani1x(),
        "functions": [kf.exp, kf.sum, kf.rows, pairs.band, kf.ops.knn],
    }


def _results(name, value):
    if isinstance(value, kf.LazyArray | kf.linalg.Operator):
        return [value.dense()]
    if isinstance(value, kf.pairs.PairSet):
        return value.indices()
    if name == "neighbourhoods":
        return [value.vectors(), *value.angles.indices()]
    if name == "aev":
        return [value(torch.tensor(LABELS)[None], torch.tensor(3 * X)[None])]
    return [np.asarray(each) for each in value]


@pytest.fixture(scope="module")
def both():
    return pickle.loads(Path(__file__).with_name("first_release.pickle").read_bytes()), examples()


def test_what_the_first_release_pickled_gives_the_same_results(both):
    old, new = both
    assert old.keys() == new.keys()
    for name in old.keys() - {"functions", "info"}:
        assert type(old[name]) is type(new[name])
        for got, want in zip(_results(name, old[name]), _results(name, new[name]), strict=True):
            assert_close(got, want)


def test_its_functions_and_outcomes_are_those_of_today(both):
    old, new = both
    assert old["functions"] == new["functions"]
    assert type(old["info"]) is kf.linalg.Info and old["info"].converged and old["info"].residual == 0.5
