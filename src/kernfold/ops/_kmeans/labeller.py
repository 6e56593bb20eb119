"""Keep each point's nearest centre as the centres move, and pass over the points whose label cannot have changed.

A point's lead is how much nearer its centre is than any other, at least. By the triangle inequality, a step takes from
it no more than that centre's move and the largest of the others (Hamerly's bound).
"""

from typing import Final

import numpy as np

import kernfold as kf
from kernfold.ops._kmeans.samples import Samples
from kernfold.ops._metrics import squared_distances

# Well above the relative error of a distance.
_MARGIN: Final = 1e-5
# Keeping a lead costs a point about as much as meeting so many coordinates of centres, and so does picking it out.
_UPKEEP: Final = 1024
# In fewer dimensions, finding the second nearest centre costs more than it saves.
_FEWEST_AXES: Final = 8
# Once leads have not paid, so many steps go without them.
_PAUSE: Final = 6


class Labeller:
    """For NumPy. `labels` are those that `argmin` over all centres would give."""

    def __init__(self, samples: Samples) -> None:
        self._samples, axes = samples, samples.x.shape[1]
        work = samples.k * axes
        self._may_keep_leads = samples.k > 1 and axes >= _FEWEST_AXES and work >= _UPKEEP
        self._most_in_doubt = 0.8 * work / (work + _UPKEEP) * len(samples.x)
        self._leads: np.ndarray | None = None
        # The first moves are too large for leads.
        self._pause = 1

    def start(self, centres: np.ndarray) -> None:
        self.labels = self._nearest(centres, None)

    def follow(self, centres: np.ndarray, moves: np.ndarray, is_running: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Relabels the clouds that are running. Returns the points that change cluster, and their former labels."""
        is_in_doubt = self._in_doubt(moves)
        if not is_running.all():
            is_live = self._samples.at_points(is_running)
            is_in_doubt = is_live if is_in_doubt is None else is_in_doubt & is_live
        points = None if is_in_doubt is None else np.flatnonzero(is_in_doubt)
        labels, former = self._nearest(centres, points), self.labels if points is None else self.labels.take(points)
        changed = np.flatnonzero(labels != former)
        points, former = changed if points is None else points[changed], former[changed]
        self.labels[points] = labels[changed]
        return points, former

    def _in_doubt(self, moves: np.ndarray) -> np.ndarray | None:
        """None stands for all points. It also decides whether this step keeps leads."""
        if self._leads is None:
            self._pause -= 1
            if self._may_keep_leads and self._pause < 0:
                self._leads = np.zeros(len(self.labels))
            return None
        lengths = np.sqrt((moves * moves).sum(1)).reshape(self._samples.count, -1) * (1 + _MARGIN)
        second, largest = np.sort(lengths)[:, -2:].T[..., None]
        self._leads -= (lengths + np.where(lengths == largest, second, largest)).reshape(-1).take(self.labels)
        is_in_doubt: np.ndarray = ~(self._leads > 0)
        if np.count_nonzero(is_in_doubt) <= self._most_in_doubt:
            return is_in_doubt
        self._leads, self._pause = None, _PAUSE - 1
        return None

    def _nearest(self, centres: np.ndarray, points: np.ndarray | None) -> np.ndarray:
        """The labels of these points, or of all. It renews their leads."""
        samples = self._samples
        if points is None:
            squares = samples.squares_to(centres)
        else:
            squares = squared_distances(samples.x.take(points, 0), centres)
            if samples.cloud_of_point is not None:
                squares = squares.on(kf.pairs.segments(samples.cloud_of_point[points], samples.cloud_of_centre))
        labels: np.ndarray
        if self._leads is None:
            labels = squares.argmin(axis=1)
            return labels
        best, labels = squares.kmin(2, axis=1)
        # A square that has overflowed says only that the distance is large.
        first, second = np.sqrt(best.clip(max=np.finfo(best.dtype).max)).T
        self._leads[slice(None) if points is None else points] = second * (1 - _MARGIN) - first * (1 + _MARGIN)
        return labels[:, 0]
