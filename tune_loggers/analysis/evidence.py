"""Permutation tests: which parameters decide a score at all, and which predict that a trial is lost."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]

_PERMUTATIONS = 1999
# Under 5%, so that the steps after the first, which are not exact, have some room.
_LEVEL = 0.04
# With few samples those steps are further off: what is left of a finding can pass for another parameter.
_SMALL_SWEEP, _LATER_LEVEL = 30, 0.02
_MAX_PARAMETERS_PAIRED = 20
# Pairs are many. Asking more of each, in standard deviations, leaves most of the test's power to single parameters.
_PAIR_HANDICAP = 0.7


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
    if not parameters or matched > _LEVEL * _PERMUTATIONS:
        return []
    return [(parameter, int(split)) for parameter, own in enumerate(fits) for split in np.flatnonzero(own >= to_match)]


def find_evident(features: Sequence[Feature], scores: Matrix) -> NDArray[np.bool_]:
    """Which parameters explain the scores better than any parameter explains shuffled scores.

    Comparing with the best of each shuffle keeps the chance of any false finding at `_LEVEL`, however many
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
        fits = _fits(samples, [basis for _, basis in bases], variance) - handicaps
        best = fits.max(axis=0)
        level = _LATER_LEVEL if evident.any() and len(scores) < _SMALL_SWEEP else _LEVEL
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


def _fits(samples: Matrix, bases: Sequence[Matrix], variance: Matrix) -> Matrix:
    """How well each basis explains each sample, on one scale for bases of any size (Wilson and Hilferty's)."""
    sizes = np.array([[basis.shape[1]] for basis in bases])
    explained = np.add.reduceat((np.hstack(bases).T @ samples.T) ** 2, np.cumsum(sizes) - sizes[:, 0])
    return np.asarray((np.cbrt(explained / (variance * sizes)) - 1 + 2 / (9 * sizes)) / np.sqrt(2 / (9 * sizes)))
