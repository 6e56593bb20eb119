"""One step of Lloyd's algorithm, in two ways that give the same labels.

Both add up the offsets of the points from their centre, not the points, which keeps all digits far from the origin.
"""

from typing import Final, NamedTuple, Protocol

import numpy as np

import kernfold as kf
from kernfold.ops._arrays import Array, arange
from kernfold.ops._kmeans.labeller import Labeller
from kernfold.ops._kmeans.samples import Samples

# A running sum is taken afresh once its cluster has shrunk by this factor, since it keeps the errors of its largest.
_MOST_SHRINKING: Final = 16
# A list of pairs costs a point as much as a mask over so many centres, and its set-up as much as so many terms.
_LISTED_CENTRES: Final = 32
_LISTED_TERMS: Final = 30_000_000


class Step(NamedTuple):
    means: Array  # an empty cluster keeps its centre
    is_empty: Array
    relabelled: Array  # the number of such points in each cloud, but for those of no weight


class Steps(Protocol):
    samples: Samples

    def take(self, centres: Array, is_running: np.ndarray) -> Step:
        """What it says of the clouds that are not running is not used."""

    def polished(self, centres: Array) -> Array:
        """The last means, without the errors that the steps have piled up."""


def _shares(labels: Array, weights: Array, numbers: Array) -> kf.LazyArray:
    """The weight of each point, a row, in each of the clusters with these `numbers`."""
    shares: kf.LazyArray = kf.where(kf.rows(labels) == kf.cols(numbers), kf.rows(weights), 0)
    return shares


def _offsets(shares: kf.LazyArray, x: Array, centres: Array) -> Array:
    return (shares[..., None] * (kf.rows(x) - kf.cols(centres))).sum(axis=0, prune=False)


def _transfers(x: Array, weights: Array, labels: Array, former: Array, centres: Array, numbers: Array) -> kf.LazyArray:
    shares = _shares(labels, weights, numbers) - _shares(former, weights, numbers)
    terms: kf.LazyArray = shares[..., None] * (kf.rows(x) - kf.cols(centres))
    return terms


_transferred: Final = kf.prepare(_transfers, "sum", axis=0, prune=False)


class FullSteps:
    """Every point meets every centre. Shapes are fixed and nothing waits, which suits a GPU."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self._labels = samples, -1
        self._numbers = arange(samples.count * samples.k, samples.x)

    def take(self, centres: Array, is_running: np.ndarray) -> Step:
        samples = self.samples
        labels = samples.squares_to(centres).argmin(axis=1)
        shares = samples.in_own_cloud(_shares(labels, samples.weights, self._numbers))
        offsets = _offsets(shares, samples.x, centres)
        masses = shares.sum(axis=0, prune=False)
        relabelled, self._labels = samples.clouds.total((labels != self._labels) & (samples.weights > 0)), labels
        return Step(centres + offsets / samples.xp.where(masses > 0, masses, 1)[:, None], masses == 0, relabelled)

    def polished(self, centres: Array) -> Array:
        return centres


class SparingSteps:
    """For NumPy. Only the points in doubt meet the centres, and only those that change cluster are added up."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self._numbers = samples, np.arange(samples.count * samples.k)
        self._centres: np.ndarray | None = None

    def take(self, centres: np.ndarray, is_running: np.ndarray) -> Step:
        samples = self.samples
        if self._centres is None:
            self._labeller = Labeller(samples, centres)
            self._add_up(centres)
            relabelled = samples.stops - samples.starts
        else:
            moves = centres.astype(np.float64) - self._centres
            self._offsets -= self._masses[:, None] * moves
            points, former = self._labeller.follow(centres, moves, is_running)
            self._transfer(centres, points, former)
            relabelled = np.bincount(former // samples.k, samples.weights[points] > 0, samples.count)
        self._centres = centres
        return Step(self._means(centres), self._masses == 0, relabelled)

    def polished(self, centres: np.ndarray) -> np.ndarray:
        if self._centres is None:
            return centres
        self._add_up(centres)
        return self._means(centres)

    def _means(self, centres: np.ndarray) -> np.ndarray:
        means: np.ndarray = centres + self._offsets / np.where(self._masses > 0, self._masses, 1)[:, None]
        return means.astype(centres.dtype)

    def _is_worth_listing(self, points: int) -> bool:
        return bool(points * (len(self._numbers) - _LISTED_CENTRES) * (self.samples.x.shape[1] + 4) > _LISTED_TERMS)

    def _listed(self, points: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> kf.LazyArray:
        return kf.pairs.edges(points, labels, shape=(len(self.samples.x), len(self._numbers))).data(weights)

    def _add_up(self, centres: np.ndarray) -> None:
        x, labels, weights = self.samples.x, self._labeller.labels, self.samples.weights
        if self._is_worth_listing(len(x)):
            shares = self._listed(np.arange(len(x)), labels, weights)
        else:
            shares = _shares(labels, weights, self._numbers)
        self._offsets = _offsets(shares, x, centres).astype(np.float64)
        self._masses = self._peaks = np.bincount(labels, weights, len(centres))

    def _transfer(self, centres: np.ndarray, points: np.ndarray, former: np.ndarray) -> None:
        if not len(points):
            return
        x, labels, weights = self.samples.x, self._labeller.labels[points], self.samples.weights[points]
        both, signed = np.concatenate([labels, former]), np.concatenate([weights, -weights])
        if self._is_worth_listing(len(points)):
            self._offsets += _offsets(self._listed(np.tile(points, 2), both, signed), x, centres)
        else:
            # With padding of no weight, a few sizes serve all steps, and each is planned once.
            spare = np.zeros(-len(points) % max(1 << len(points).bit_length() >> 3, 128), np.int8)
            points, labels, former, weights = [
                np.concatenate([each, spare]) for each in (points, labels, former, weights)
            ]
            self._offsets += _transferred(x.take(points, 0), weights, labels, former, centres, self._numbers)
        self._masses = self._masses + np.bincount(both, signed, len(centres))
        self._peaks = np.maximum(self._peaks, self._masses)
        if (self._masses * _MOST_SHRINKING < self._peaks).any():
            self._add_up(centres)
