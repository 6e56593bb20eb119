"""The nearest centres of some of the points, for NumPy. `points` lists those, and None stands for all."""

from typing import Final, NamedTuple

import numpy as np

import kernfold as kf
from kernfold.ops._arrays import Array
from kernfold.ops._kmeans.samples import Samples
from kernfold.ops._metrics import squared_distances

# Well above the relative error of a distance in float32.
MARGIN: Final = 1e-5
# A point must meet so many coordinates of centres, in so many dimensions, for a first try in float32 to pay.
_ROUGH_WORK: Final = 2048
_ROUGH_AXES: Final = 16
_MOST_UNSURE: Final = 0.1
# No smaller distance can be trusted in float32, where its square underflows.
_TINY: Final = 1e-17

# For few points, building the formula would be much of a step.
_argmin: Final = kf.prepare(squared_distances, "argmin", axis=1)


class Found(NamedTuple):
    """Each point's centre is at most `first` away, and any other at least `second`."""

    labels: np.ndarray
    first: np.ndarray
    second: np.ndarray


class Search:
    """Points in float64 are first tried in float32, at twice the speed. Those that it cannot decide are done again."""

    def __init__(self, samples: Samples, centres: np.ndarray) -> None:
        self._samples, self._origin = samples, centres.mean(0)
        x, self._rough = samples.x, None
        if (
            x.dtype == np.float64
            and x.shape[1] >= _ROUGH_AXES
            and samples.k * x.shape[1] >= _ROUGH_WORK
            and samples.k > 1
        ):
            self._rough = np.subtract(x, self._origin, out=np.empty(x.shape, np.float32))
        # For the points that are picked out. Fresh memory would cost more than the copy.
        self._room = np.empty(x.nbytes, np.uint8)

    @property
    def words(self) -> int:
        """Of 4 bytes, that are read of a point."""
        return int((self._samples.x if self._rough is None else self._rough)[0].nbytes // 4)

    def labels(self, centres: np.ndarray, points: np.ndarray | None) -> Array:
        if self._rough is not None:
            return self.bounded(centres, points).labels
        if points is None and self._samples.count == 1:
            return _argmin(self._samples.x, centres)
        return self._squares(self._samples.x, centres, points).argmin(axis=1)

    def bounded(self, centres: np.ndarray, points: np.ndarray | None) -> Found:
        if self._rough is None:
            return self._two_nearest(self._samples.x, centres, points)
        shifted = centres - self._origin
        found = self._two_nearest(self._rough, shifted.astype(np.float32), points)
        # Rounding has moved the points by a share of their distance from the origin, which is about their centre's.
        slack = (2 * np.finfo(np.float32).eps * np.linalg.norm(shifted, axis=1) + _TINY).take(found.labels)
        found = Found(found.labels, found.first + slack, found.second - slack)
        unsure = np.flatnonzero(~(found.first < found.second))
        if len(unsure):
            again = self._two_nearest(self._samples.x, centres, unsure if points is None else points[unsure])
            for rough, exact in zip(found, again, strict=True):
                rough[unsure] = exact
        if len(unsure) > _MOST_UNSURE * len(self._rough):
            self._rough = None
        return found

    def _two_nearest(self, x: np.ndarray, centres: np.ndarray, points: np.ndarray | None) -> Found:
        squares, labels = self._squares(x, centres, points).kmin(2, axis=1)
        first, second = np.sqrt(squares.T, order="C")
        # A square that has overflowed says only that the distance is large.
        second = np.minimum(second, np.finfo(x.dtype).max ** 0.5)
        return Found(labels[:, 0].copy(), first * (1 + MARGIN), second * (1 - MARGIN))

    def _squares(self, x: np.ndarray, centres: np.ndarray, points: np.ndarray | None) -> kf.LazyArray:
        samples = self._samples
        if points is None:
            return samples.in_own_cloud(squared_distances(x, centres))
        room = self._room.view(x.dtype)[: len(points) * x.shape[1]].reshape(-1, x.shape[1])
        squares = squared_distances(x.take(points, 0, room, "clip"), centres)
        if samples.cloud_of_point is None:
            return squares
        return squares.on(kf.pairs.segments(samples.cloud_of_point[points], samples.cloud_of_centre))
