"""What the spread between seeds says: means, intervals, and whether two means differ."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray


class Moments:
    """Mean, sample standard deviation and count of arrays added one at a time. NaN is a gap."""

    def __init__(self, size: int) -> None:
        self.count = np.zeros(size, np.int64)
        self._sum = np.zeros(size)
        self._squares = np.zeros(size)  # around the running mean, which is stable where raw squares are not

    def add(self, values: NDArray[np.float64]) -> None:
        present = ~np.isnan(values)
        with np.errstate(all="ignore"):
            before = np.where(self.count > 0, self.mean, values)
            self.count += present
            self._sum += np.where(present, values, 0)
            self._squares += np.where(present, (values - before) * (values - self.mean), 0)

    @property
    def mean(self) -> NDArray[np.float64]:
        return np.where(self.count > 0, self._sum / np.maximum(self.count, 1), np.nan)

    @property
    def std(self) -> NDArray[np.float64]:
        return np.where(self.count > 1, np.sqrt(np.abs(self._squares) / np.maximum(self.count - 1, 1)), np.nan)

    @property
    def margin(self) -> NDArray[np.float64]:
        """Half the width of the mean's 95% interval, by Student's t."""
        from scipy.special import stdtrit

        counts, at = np.unique(np.maximum(self.count, 2), return_inverse=True)
        return np.asarray((stdtrit(counts - 1, 0.975) / np.sqrt(counts))[at] * self.std)


def welch(first: tuple[float, float, int], second: tuple[float, float, int]) -> float:
    """The two-sided p-value that two samples, each a mean, standard deviation and count, have the same mean."""
    from scipy.special import stdtr

    (mean_a, std_a, count_a), (mean_b, std_b, count_b) = first, second
    if min(count_a, count_b) < 2 or not all(map(math.isfinite, (mean_a, std_a, mean_b, std_b))):
        return math.nan
    if math.isclose(mean_a, mean_b, rel_tol=1e-12):  # Means of equal values differ by rounding, with no spread.
        return 1.0
    error_a, error_b = std_a / math.sqrt(count_a), std_b / math.sqrt(count_b)
    if not (error := math.hypot(error_a, error_b)):
        return 0.0
    freedom = 1 / ((error_a / error) ** 4 / (count_a - 1) + (error_b / error) ** 4 / (count_b - 1))
    return float(2 * stdtr(freedom, -abs(mean_a - mean_b) / error))


def on_grid(steps: NDArray[np.int64], values: NDArray[np.float64], grid: NDArray[np.int64]) -> NDArray[np.float64]:
    """The last value logged at each of the grid's steps, which must include all of ``steps``."""
    placed = np.full(len(grid), np.nan)
    present = ~np.isnan(values)
    placed[np.searchsorted(grid, steps[present])] = values[present]
    return placed
