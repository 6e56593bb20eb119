"""Keep each point's nearest centre as the centres move, and pass over the points whose label cannot have changed.

A point's lead is how much nearer its centre is than any other, at least. By the triangle inequality, a step takes from
it no more than that centre's move and the largest of any (Hamerly's bound). Only the centres within the point's reach
of its own count, which is the sum of its two least distances: the others are beyond the second wherever they came from.
"""

from typing import Final

import numpy as np

import kernfold as kf
from kernfold.ops._arrays import Array
from kernfold.ops._kmeans.samples import Samples
from kernfold.ops._kmeans.search import MARGIN, Search
from kernfold.ops._metrics import squared_distances

# Reaches are rounded up to so many rings, of which so many make a factor of 2.
_RINGS: Final = 24
_RINGS_AN_OCTAVE: Final = 3
# In fewer dimensions, finding the second nearest centre costs more than it saves.
_FEWEST_AXES: Final = 8
# A cluster needs so many points to pay for comparing its centre with the others.
_FEWEST_POINTS: Final = 16
# One point in so many tries whether leads would pay.
_TRIAL_STRIDE: Final = 97
_LONGEST_PAUSE: Final = 16


def _break_even(k: int, count: int, words: int) -> float:
    """The share of points in doubt up to which leads pay. Costs are a point's, in words of centres that it meets."""
    meeting, picking, upkeep = (k + 13) * words, 12 * words + 600, 300 + 5e7 / count
    return (meeting - upkeep) / (1.25 * meeting + picking)


class Labeller:
    """For NumPy. `labels` are those that `argmin` over all centres would give."""

    def __init__(self, samples: Samples, centres: np.ndarray) -> None:
        self._samples, self._search, (count, axes) = samples, Search(samples, centres), samples.x.shape
        self._most_in_doubt = _break_even(samples.k, count, self._search.words)
        is_large = samples.k > 1 and count >= _FEWEST_POINTS * samples.count * samples.k
        self._may_keep_leads = is_large and axes >= _FEWEST_AXES and self._most_in_doubt > 0.25
        self._has_leads, self._leads, self._cells = False, np.empty(count), np.empty(count, np.intp)
        # The steps that are yet to go without leads, and those of the next such pause. The first moves are large.
        self._waiting, self._pause = 1, 1
        self.labels: np.ndarray = self._nearest(centres, None)

    def follow(self, centres: np.ndarray, moves: np.ndarray, is_running: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Relabels the clouds that are running. Returns the points that change cluster, and their former labels."""
        is_in_doubt = self._in_doubt(centres, moves)
        if not is_running.all():
            is_live = self._samples.at_points(is_running)
            is_in_doubt = is_live if is_in_doubt is None else is_in_doubt & is_live
        points = None if is_in_doubt is None else np.flatnonzero(is_in_doubt)
        labels, former = self._nearest(centres, points), self.labels if points is None else self.labels.take(points)
        changed = np.flatnonzero(labels != former)
        points, former = changed if points is None else points[changed], former[changed]
        self.labels[points] = labels[changed]
        return points, former

    def _in_doubt(self, centres: np.ndarray, moves: np.ndarray) -> np.ndarray | None:
        """None stands for all points. It also decides whether this step keeps leads."""
        if self._has_leads:
            self._leads -= self._losses(centres, moves).take(self._cells)
            is_in_doubt: np.ndarray = ~(self._leads > 0)
            if np.count_nonzero(is_in_doubt) <= self._most_in_doubt * len(is_in_doubt):
                return is_in_doubt
            self._rest()
        elif self._waiting:
            self._waiting -= 1
        elif self._may_keep_leads:
            self._try_leads(centres, moves)
        return None

    def _rest(self) -> None:
        self._has_leads, self._waiting, self._pause = False, self._pause, min(2 * self._pause, _LONGEST_PAUSE)

    def _try_leads(self, centres: np.ndarray, moves: np.ndarray) -> None:
        # The rings lie around the usual distance between neighbouring centres. The outermost has no end.
        spacing = np.sqrt(np.median(self._between(centres).kmin(2, axis=2)[0][..., 1]))
        self._innermost = float(np.log2(spacing)) - 2 if 0 < spacing < np.inf else 0.0
        self._rings = 2 ** (self._innermost + np.arange(_RINGS) / _RINGS_AN_OCTAVE)
        self._rings[-1] = np.inf
        self._has_leads, self._leads[:], self._cells[:] = True, np.inf, 0
        trial = np.arange(0, len(self.labels), _TRIAL_STRIDE)
        self._nearest(centres, trial)
        # Leads are not always fresh, so a point is in doubt about as often as its lead is under two steps' loss.
        if (self._leads[trial] < 2 * self._losses(centres, moves)[self._cells[trial]]).mean() > self._most_in_doubt:
            self._rest()

    def _between(self, centres: np.ndarray) -> kf.LazyArray:
        by_cloud = centres.reshape(self._samples.count, self._samples.k, -1)
        return squared_distances(by_cloud, by_cloud)

    def _losses(self, centres: np.ndarray, moves: np.ndarray) -> np.ndarray:
        """What a lead may have lost, for each centre and ring."""
        lengths = np.sqrt((moves * moves).sum(1)).reshape(self._samples.count, -1) * (1 + MARGIN)
        # One per cent covers the roundings of reaches, rings and distances.
        is_beyond = self._between(centres)[..., None] > (1.01 * self._rings) ** 2
        largest = kf.where(is_beyond, 0, kf.cols(lengths, axis=-1)[..., None]).max(axis=2, prune=False)
        losses: np.ndarray = lengths[..., None] + largest
        return losses.reshape(-1)

    def _nearest(self, centres: np.ndarray, points: np.ndarray | None) -> Array:
        """The labels of these points, or of all. It renews their leads."""
        if not self._has_leads:
            return self._search.labels(centres, points)
        labels, first, second = self._search.bounded(centres, points)
        rings = np.ceil((np.log2(first + second) - self._innermost) * _RINGS_AN_OCTAVE).clip(0, _RINGS - 1)
        where = slice(None) if points is None else points
        self._leads[where], self._cells[where] = second - first, labels * _RINGS + rings.astype(np.intp)
        return labels
