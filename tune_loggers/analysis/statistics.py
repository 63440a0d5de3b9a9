"""Statistics: intervals and tests over seeds, the best stretch of a curve, and permutation tests of parameters."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The significance level: a p-value below it is a clear difference, and intervals have a confidence of 1 - LEVEL.
LEVEL = 0.05
#: Two seeds that either solve a task or fail agree by chance too often, so a clear difference takes this many.
MIN_SEEDS = 3

# A stretch of a curve is penalised by this many times the curve's noise, divided by the square root of its length.
_NOISE_PENALTY = 8
_MEDIANS, _VALUES_PER_MEDIAN = 33, 101

_PERMUTATIONS = 1999
# The permutation tests' level is under 5%, since the tests of a second and third parameter are only approximate.
_PERMUTATION_LEVEL = 0.04
# In a small sweep they get a lower level still, or a part of the first parameter's effect would count for another.
_SMALL_SWEEP, _LATER_LEVEL = 30, 0.02
_MAX_PARAMETERS_PAIRED = 20
# There are many pairs, so each must stand out by this many more standard deviations than a single parameter.
_PAIR_HANDICAP = 0.7

Matrix = NDArray[np.float64]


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
        counts, at = np.unique(np.maximum(self.count, 2), return_inverse=True)
        return np.asarray((t_quantile(counts - 1) / np.sqrt(counts))[at] * self.std)


def t_quantile(freedom: Any, intervals: float = 1) -> Any:
    """How many standard errors wide each of so many intervals must be, for all to hold at once."""
    from scipy.special import stdtrit

    return stdtrit(freedom, 1 - LEVEL / 2 / intervals)


class Sample:
    """The values of one config's trials. ``seeds`` has, for each, the values of the keys that were combined over."""

    def __init__(self, values: Sequence[float], seeds: Sequence[tuple[Any, ...]] = ()) -> None:
        self.values, self.seeds, self.count = list(values), list(seeds), len(values)
        with np.errstate(all="ignore"):
            self.mean = float(np.add.reduce(self.values, dtype=float) / self.count) if self.count else math.nan

    @cached_property
    def std(self) -> float:
        with np.errstate(all="ignore"):
            return float(np.std(self.values, ddof=1)) if self.count > 1 else math.nan

    @property
    def error(self) -> float:
        """The standard error of the mean."""
        return self.std / math.sqrt(self.count) if self.count else math.nan

    @property
    def margin(self) -> float:
        """Half the width of the mean's 95% interval, by Student's t."""
        return float(t_quantile(self.count - 1)) * self.error if self.count > 1 else math.nan

    def by_seed(self, keys: slice) -> dict[tuple[Any, ...], list[float]]:
        found = defaultdict(list)
        for seed, value in zip(self.seeds, self.values, strict=False):
            found[seed[keys]].append(value)
        return found


class Comparison(NamedTuple):
    #: The first mean less the second, on the seeds that were compared.
    difference: float
    #: Two-sided. NaN where a side has fewer than two values.
    p_value: float
    is_paired: bool = False

    def is_ahead_at(self, level: float) -> bool:
        """Whether the first is clearly the lower."""
        return self.difference < 0 and self.p_value < level


def compare(first: Sample, second: Sample) -> Comparison:
    """Whether two configs differ: by Welch's test, and by pairs too where they share seeds or environments.

    Pairs see a gap that a shared seed effect hides from Welch's test, which is the stronger where there is no such
    effect. The smaller p-value counts, doubled because there were two chances.
    """
    width = len(first.seeds[0]) if first.seeds else 0
    # Configs that share no (seed, environment) may still share the environments.
    for keys in [slice(0, width), *(slice(at, at + 1) for at in range(width) if width > 1)]:
        one, other = first.by_seed(keys), second.by_seed(keys)
        shared = [seed for seed in one if seed in other]
        if len(shared) >= 2 and len(shared) > min(len(one), len(other)) / 2:
            # Only the shared ones count: a config that skipped a hard environment is not the better for that.
            first, second = (Sample([value for seed in shared for value in side[seed]]) for side in (one, other))
            gaps = Sample([sum(one[seed]) / len(one[seed]) - sum(other[seed]) / len(other[seed]) for seed in shared])
            if is_tie(first.mean, second.mean):
                return Comparison(0, 1, True)
            error = _rounding_error(first, second) if gaps.error <= 1e-9 * abs(gaps.mean) else gaps.error
            paired = _p_value(gaps.mean, error, gaps.count - 1)
            unpaired = _welch(first, second) if (first.mean - second.mean) * gaps.mean > 0 else 1
            return Comparison(gaps.mean, float(np.minimum(2 * np.minimum(paired, unpaired), 1)), True)
    return Comparison(0 if is_tie(first.mean, second.mean) else first.mean - second.mean, _welch(first, second))


def compare_across_tasks(tasks: Sequence[tuple[Sequence[float], Sequence[float]]]) -> Comparison:
    """Like `compare`, for two configs' values in each task, whose scales may differ widely.

    The two configs' runs are ranked together within each task. The ranks are averaged for each seed, and those tested.
    """
    shared = [(one, other) for one, other in tasks if one and other]
    if not shared:
        return Comparison(math.nan, math.nan)
    ranks = [np.split(ranks_of(np.array([*one, *other])), [len(one)]) for one, other in shared]
    sides = []
    for own in zip(*ranks, strict=True):
        seeds = min(map(len, own))  # Where a task has more, they are averaged into as many.
        by_seed = [list(map(np.mean, np.array_split(task, seeds))) for task in own]
        sides.append(Sample(np.mean(by_seed, axis=0).tolist()))
    return compare(*sides)


def ranks_of(values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Ranks from -1 to 1, equal for ties. Unlike values, they ignore scale, and one outlier cannot dominate them."""
    _, at, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((2 * np.cumsum(counts) - counts)[at] / len(values) - 1)


def is_tie(one: float, other: float) -> bool:
    """Whether two means are equal but for rounding. Infinite means never tie, since they hide the real values."""
    return math.isfinite(one) and math.isclose(one, other, rel_tol=1e-12)


def _welch(first: Sample, second: Sample) -> float:
    error = math.hypot(first.error, second.error)
    if not math.isfinite(error):
        return math.nan
    if is_tie(first.mean, second.mean):
        return 1
    difference = first.mean - second.mean
    if error <= 1e-9 * abs(difference):
        return _p_value(difference, _rounding_error(first, second), first.count + second.count - 2)
    shares = sum((side.error / error) ** 4 / (side.count - 1) for side in (first, second))
    return _p_value(difference, error, 1 / shares)


def _rounding_error(first: Sample, second: Sample) -> float:
    """The standard error that rounding hides, where the seeds of a coarse metric, such as an accuracy, all agree."""
    gaps = np.diff(np.unique(np.array([*first.values, *second.values], float)))
    resolution = float(gaps[gaps > 1e-9 * gaps.max(initial=0)].min(initial=math.inf))
    return resolution / math.sqrt(12) * math.sqrt(1 / first.count + 1 / second.count)


def _p_value(difference: float, error: float, freedom: float) -> float:
    from scipy.special import stdtr

    return float(2 * stdtr(freedom, -abs(difference) / error)) if error else 1


def winner_interval(contenders: Sequence[Sample]) -> tuple[float, float] | None:
    """A 95% interval for the true mean of the first, allowing for its having been picked as the best of them.

    Any contender could have won, so the interval is as wide as it takes to cover all of them at once (Bonferroni).
    Their variances are pooled: a few seeds estimate one badly, and if a rival's seed has failed to learn, so may the
    winner's next. It is never narrower than the winner's own plain interval.
    """
    winner, spreads = contenders[0], [sample for sample in contenders if math.isfinite(sample.std)]
    if not math.isfinite(winner.std):
        return None
    freedom = sum(sample.count - 1 for sample in spreads)
    pooled = math.hypot(*(sample.std * math.sqrt((sample.count - 1) / freedom) for sample in spreads))
    margin = t_quantile(freedom, len(contenders)) * pooled / math.sqrt(winner.count)
    margin = max(float(margin), winner.margin)
    return winner.mean - margin, winner.mean + margin


def most_behind(leader: Sample, rivals: Sequence[Sample]) -> float | None:
    """How far the leader's true mean can be above that of the lowest rival, with 95% confidence.

    It is the highest of one-sided bounds on the seeds that each shares with the leader, with Bonferroni's correction.
    """
    own, bounds = dict(zip(leader.seeds, leader.values, strict=False)), []
    for rival in rivals:
        pairs = zip(rival.seeds, rival.values, strict=False)
        gaps = Sample([own[seed] - value for seed, value in pairs if seed in own])
        if gaps.count < 2:
            return None
        bounds.append(gaps.mean + float(t_quantile(gaps.count - 1, len(rivals) / 2)) * gaps.error)
    return max(bounds, default=None)


def best_stretch(costs: NDArray[np.float64], parts: NDArray[Any] | None = None) -> slice:
    """The stretch of a finite curve whose mean is lowest, allowing for the luck of short stretches of a noisy one.

    It has a third of the values, a sixth, and so on, or one. It lies within one of the ``parts``, if those are given.

    >>> best_stretch(np.array([5.0, 3, 2, 1, 2])), best_stretch(np.array([1.0, -1] * 9))
    (slice(3, 4, None), slice(0, 6, None))
    """
    best = slice(first := int(costs.argmin()), first + 1)
    with np.errstate(all="ignore"):
        penalty = _NOISE_PENALTY * noise_of(costs)
        lowest, length = costs[first] + penalty, len(costs) // 3
        while penalty and length > 1:
            means = running_means(costs, length)
            if parts is not None:
                means[parts[length - 1 :] != parts[: len(means)]] = np.inf
            first = int(means.argmin())
            if (penalised := means[first] + penalty / math.sqrt(length)) < lowest:
                lowest, best = penalised, slice(first, first + length)
            length //= 2
    return best


def running_means(values: NDArray[np.float64], length: int) -> NDArray[np.float64]:
    """The mean of each ``length`` consecutive values. Sums restart in each block, or a huge value would spoil all."""
    blocks = np.zeros((len(values) // length + 1, length))
    blocks.ravel()[: len(values)] = values
    to_the_end = blocks[:, ::-1].cumsum(axis=1)[:, ::-1].ravel()
    before = np.column_stack([np.zeros(len(blocks)), blocks[:, :-1].cumsum(axis=1)]).ravel()
    count = len(values) - length + 1
    return np.asarray((to_the_end[:count] + before[length : length + count]) / length)


def noise_of(values: NDArray[np.float64]) -> float:
    """The 75th percentile of the distance from a running median. A curve that seldom changes direction has none."""
    count, directions = len(values), np.sign(np.diff(values))
    if np.count_nonzero(np.diff(directions[directions != 0])) < max(3, count / 4):
        return 0
    centres, windows = _median_windows(count)
    around, middle = np.sort(values[windows], axis=1), windows.shape[1] // 2
    medians = (around[:, middle - 1] + around[:, middle]) / 2  # A window's size is even. np.median is slower.
    return float(np.quantile(np.abs(values - np.interp(np.arange(count), centres, medians)), 0.75))


@lru_cache(maxsize=64)  # A sweep's curves have few lengths.
def _median_windows(count: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """A few places in a curve, and for each a sample of the quarter around it, so that long curves cost little."""
    half = max(count // 8, 1)
    centres = np.unique(np.linspace(0, count - 1, _MEDIANS).astype(int))
    offsets = np.unique(np.linspace(-half, half, _VALUES_PER_MEDIAN).round().astype(int))
    # Without its centre: in a curve that zigzags, each value would be its own median.
    return centres, centres.clip(half, count - 1 - half)[:, None] + offsets[offsets != 0]


def on_grid(steps: NDArray[np.int64], values: NDArray[np.float64], grid: NDArray[np.int64]) -> NDArray[np.float64]:
    """The mean of the values at each of the grid's steps, which must include all of ``steps``."""
    present = ~np.isnan(values)
    places = np.searchsorted(grid, steps[present])
    counts = np.bincount(places, minlength=len(grid))
    return np.where(counts, np.bincount(places, values[present] / counts[places], len(grid)), np.nan)


class Feature(NamedTuple):
    """A parameter as columns of numbers, a row for each sample."""

    inputs: Matrix
    #: False for the samples in which another parameter has switched it off.
    applies: NDArray[np.bool_]


class Splits(NamedTuple):
    """The ways to pick samples by one parameter. Split ``k`` picks the samples ``order[starts[k] : ends[k]]``.

    A threshold or a category is one slice of the sorted samples, so a running sum gives the count in every split.
    """

    order: NDArray[np.intp]
    starts: NDArray[np.intp]
    ends: NDArray[np.intp]

    def correlations(self, outcomes: NDArray[np.float32]) -> NDArray[np.float32]:
        """For each row of centred ``outcomes`` and each split, a number proportional to their correlation."""
        sums = np.zeros((len(outcomes), len(self.order) + 1), np.float32)
        np.cumsum(outcomes[:, self.order], axis=1, out=sums[:, 1:])
        sizes = self.ends - self.starts
        scale = np.sqrt(np.maximum(sizes * (len(self.order) - sizes), 1), dtype=np.float32)
        return np.asarray((sums[:, self.ends] - sums[:, self.starts]) / scale)


def find_predictor(parameters: Sequence[Splits], is_lost: NDArray[np.bool_]) -> list[tuple[int, int]]:
    """The splits that best pick out the lost samples, each as the index of its parameter and its own index there.

    There are several if they tie, and none if shuffled samples are often picked out as well.
    """
    outcomes, random = (is_lost - is_lost.mean()).astype(np.float32), np.random.default_rng(0)
    fits = [splits.correlations(outcomes[None])[0] for splits in parameters]
    to_match = max((own.max(initial=0) for own in fits), default=0) - 1e-5
    matched = 0
    for shuffles in np.array_split(np.arange(_PERMUTATIONS), 16):  # in batches, to bound the memory
        shuffled = random.permuted(np.tile(outcomes, (len(shuffles), 1)), axis=1)
        by_chance = [splits.correlations(shuffled).max(axis=1, initial=0) for splits in parameters]
        matched += np.sum(np.max(by_chance, axis=0, initial=0) >= to_match)
    if not parameters or matched > _PERMUTATION_LEVEL * _PERMUTATIONS:
        return []
    return [(parameter, int(split)) for parameter, own in enumerate(fits) for split in np.flatnonzero(own >= to_match)]


def find_evident(features: Sequence[Feature], scores: Matrix) -> NDArray[np.bool_]:
    """Which parameters explain the scores better than any parameter explains shuffled scores.

    Comparing with the best of each shuffle keeps the chance of any false finding at `_PERMUTATION_LEVEL`, however many
    parameters there are. A finding is then taken out of the scores, so that it cannot hide a smaller one.
    """
    evident = np.zeros(len(features), bool)
    orders = np.tile(np.arange(len(scores), dtype=np.int32), (1 + _PERMUTATIONS, 1))  # The first stays as it is.
    np.random.default_rng(0).permuted(orders[1:], axis=1, out=orders[1:])
    known = _basis(np.ones((len(scores), 1)), np.empty((len(scores), 0)))
    shapes = [_shapes(feature) for feature in features]
    terms: list[tuple[list[int], Matrix]] = []
    for index, (trend, *curves) in enumerate(shapes):
        terms += [([index], shape) for shape in (trend, *curves)]
    for first, second in combinations(range(len(features)), 2) if len(features) <= _MAX_PARAMETERS_PAIRED else ():
        one, other = (_basis(shapes[index][0], known)[:, :3] for index in (first, second))
        products = (one[:, :, None] * other[:, None, :]).reshape(len(scores), -1)
        terms.append(([first, second], _basis(products, _basis(np.hstack([one, other]), known))))
    while True:
        rest = scores - known @ (known.T @ scores)
        freedom = len(scores) - known.shape[1]
        bases = [(owners, _basis(shape, known)) for owners, shape in terms if not evident[owners].all()]
        bases = [(owners, basis) for owners, basis in bases if 0 < basis.shape[1] < freedom]
        if not bases or rest @ rest < 1e-9:
            return evident
        samples = rest[orders]
        variance = np.maximum(rest @ rest - ((samples @ known) ** 2).sum(axis=1), 1e-12) / freedom
        handicaps = np.array([[_PAIR_HANDICAP * (len(owners) - 1)] for owners, _ in bases])
        fits = _goodness_of_fit(samples, [basis for _, basis in bases], variance) - handicaps
        best = fits.max(axis=0)
        level = _LATER_LEVEL if evident.any() and len(scores) < _SMALL_SWEEP else _PERMUTATION_LEVEL
        if np.mean(best >= best[0] - 1e-9) > level:
            return evident
        # Parameters that always change together tie, and nothing can tell which of them it is.
        for (owners, basis), fit in zip(bases, fits[:, 0], strict=True):
            if fit >= best[0] - 1e-9:
                evident[owners] = True
                found = np.hstack([basis, *(shapes[owner][-1] for owner in owners)])
                known = np.hstack([known, _basis(found, known)])


def _shapes(feature: Feature) -> list[Matrix]:
    """The ways a score may depend on a parameter, the simplest first. For a number: a slope, a peak, any curve."""
    inputs, applies = feature
    ranks, shapes = inputs[:, 0], [inputs]
    if len(np.unique(ranks)) > 2:
        degrees = (2, int(np.clip(applies.sum() // 10, 3, 8)))
        shapes += [np.hstack([inputs, np.polynomial.legendre.legvander(ranks, degree)]) for degree in degrees]
    # Centred where it applies and zero elsewhere, a shape cannot explain the difference between the two.
    return [(shape - shape[applies].mean(axis=0)) * applies[:, None] for shape in shapes]


def _basis(columns: Matrix, known: Matrix) -> Matrix:
    """Orthonormal columns for what ``columns`` adds to the orthonormal ``known``."""
    if not columns.size:
        return columns
    directions, sizes, _ = np.linalg.svd(columns - known @ (known.T @ columns), full_matrices=False)
    return np.asarray(directions[:, sizes > 1e-8])


def _goodness_of_fit(samples: Matrix, bases: Sequence[Matrix], variance: Matrix) -> Matrix:
    """How well each basis explains each sample, on one scale for bases of any size (Wilson and Hilferty's)."""
    sizes = np.array([[basis.shape[1]] for basis in bases])
    explained = np.add.reduceat((np.hstack(bases).T @ samples.T) ** 2, np.cumsum(sizes) - sizes[:, 0])
    return np.asarray((np.cbrt(explained / (variance * sizes)) - 1 + 2 / (9 * sizes)) / np.sqrt(2 / (9 * sizes)))
