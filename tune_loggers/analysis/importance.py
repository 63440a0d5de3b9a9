"""Which hyperparameters decide a metric: a forest says how much, and a permutation test whether at all."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.curves import Standing
from tune_loggers.analysis.leaderboard import has_rank
from tune_loggers.analysis.names import counted, listed
from tune_loggers.analysis.seeds import SWEEP, Grouping, identity, varying_keys
from tune_loggers.core.columns import CONFIG_PREFIX, column_of, floats_of
from tune_loggers.core.values import unused_name

Matrix = NDArray[np.float64]

MIN_TRIALS, _FEW_TRIALS = 4, 10
_MAX_CATEGORIES = 20
_FOLDS, _TREES, _SHUFFLES = 5, 30, 8
_PERMUTATIONS = 1999
# Under 5%, so that the steps after the first, which are not exact, have some room.
_LEVEL = 0.04
# With few samples those steps are further off: what is left of a finding can pass for another parameter.
_SMALL_SWEEP, _LATER_LEVEL = 30, 0.02
_MAX_PARAMETERS_PAIRED = 20
# Pairs are many. Asking more of each, in standard deviations, leaves most of the test's power to single parameters.
_PAIR_HANDICAP = 0.7


class Importance(NamedTuple):
    #: ``parameter``, ``importance`` and ``evident``, the most important first.
    table: pa.Table
    #: What was left out, and what else limits the answer.
    notes: list[str]


def importance(standings: Sequence[Standing], grouping: Grouping) -> Importance:
    used = list(filter(has_rank, standings))
    notes = []
    if len(used) < len(standings):
        notes.append(f"Left out {counted(len(standings) - len(used), 'trial')} that failed or had no value.")
    ignored = grouping.keys([standing.trial for standing in standings])
    keys = [key for key in varying_keys([standing.config for standing in used]) if key not in ignored]
    columns = {key.removeprefix(CONFIG_PREFIX): [standing.config.get(key) for standing in used] for key in keys}
    if len({standing.trial.sweep for standing in used}) > 1 and SWEEP not in ignored:
        columns[unused_name(SWEEP, columns)] = [standing.trial.sweep for standing in used]
    if len({standing.trial.part for standing in used}) > 1:  # Such as the curves of training and of validation.
        columns[unused_name("sub-run", columns)] = [standing.trial.part for standing in used]
    samples = _samples([values for values in columns.values() if _features(values).size], len(used))
    per_sample = {name: [values[sample[0]] for sample in samples] for name, values in columns.items()}
    features = {name: found for name, values in per_sample.items() if (found := _features(values)).size}
    unit = "trials" if len(samples) == len(used) else "configs"
    if unique := [name for name in columns if name not in features]:
        notes.append(f"Left out {listed(unique)}: no two {unit} share a value, and the values are not numbers.")
    shares, evident = np.full(len(features), np.nan), np.zeros(len(features), bool)
    if len(samples) < MIN_TRIALS:
        notes.append(f"Importance takes at least {MIN_TRIALS} {unit} with a value.")
    elif features:
        ranks = _ranks(floats_of(column_of([standing.score for standing in used])))
        scores = _ranks(np.array([ranks[sample].mean() for sample in samples]))
        shares = _shares(list(features.values()), scores)
        if any(standing.has_turns for standing in used):
            notes.append("These trials took over each other's weights, so they cannot give evidence; see the lineage.")
        else:
            evident = find_evident(list(features.values()), scores)
    if MIN_TRIALS <= len(samples) < _FEW_TRIALS and features and not evident.any():
        notes.append(f"With only {len(samples)} {unit}, even a large effect may give no evidence.")
    order = np.argsort(-shares, kind="stable")
    names = pa.array(list(features), pa.string()).take(order)
    return Importance(pa.table({"parameter": names, "importance": shares[order], "evident": evident[order]}), notes)


def _samples(columns: Sequence[Sequence[Any]], count: int) -> list[list[int]]:
    """The trials to average into each sample: seeds repeat a config's chance likeness to the parameter that matters.

    In a full grid there is no such likeness, so each trial counts, and a few configs are enough for a test.
    """
    configs: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for index in range(count):
        configs[tuple(identity(values[index]) for values in columns)].append(index)
    is_grid = len(configs) == math.prod(len(set(map(identity, values))) for values in columns)
    return [[index] for index in range(count)] if is_grid else list(configs.values())


def is_numeric(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values if value is not None)


def is_log_scaled(values: Sequence[Any]) -> bool:
    """Whether numbers look sampled on a log scale: they are spread more evenly there than on a linear one."""
    numbers = floats_of(column_of(values))
    distinct = np.unique(numbers[np.isfinite(numbers)])
    if len(distinct) < 3 or distinct[0] <= 0 or distinct[-1] < 7 * distinct[0]:
        return False

    def unevenness(points: Matrix) -> float:
        return float(np.abs((points - points[0]) / np.ptp(points) - np.linspace(0, 1, len(points))).mean())

    return unevenness(np.log(distinct)) < unevenness(distinct)


def _ranks(values: Matrix) -> Matrix:
    """From -1 to 1, and equal for ties. They are the same on a log scale, and one diverged trial cannot swamp them."""
    _, at, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((2 * np.cumsum(counts) - counts)[at] / len(values) - 1)


def _features(values: Sequence[Any]) -> Matrix:
    """A parameter as columns of numbers: its rank and whether it is set, or a flag for each category."""
    if is_numeric(values):
        numbers = floats_of(column_of(values))
        is_set = ~np.isnan(numbers)
        ranks = np.zeros(len(values))
        ranks[is_set] = _ranks(numbers[is_set])
        return np.column_stack([ranks] if is_set.all() else [ranks, is_set])
    kinds = list(map(identity, values))
    common = [kind for kind, count in Counter(kinds).most_common(_MAX_CATEGORIES) if count > 1]
    return np.array([[kind == other for other in common] for kind in kinds], float)


def _shares(features: Sequence[Matrix], scores: Matrix) -> Matrix:
    """How much of the scores' variance a forest stops predicting, in trials it has not seen, without each parameter."""
    try:
        from sklearn.ensemble import RandomForestRegressor
    except ImportError:
        raise ImportError(
            "Importance needs scikit-learn: install the 'report' extra, or pip install scikit-learn."
        ) from None
    random, inputs = np.random.default_rng(0), np.hstack(features)
    owners = np.repeat(np.arange(len(features)), [feature.shape[1] for feature in features])
    losses = np.zeros(len(features))
    for held in np.array_split(random.permutation(len(scores)), min(_FOLDS, len(scores))):
        seen = np.setdiff1d(np.arange(len(scores)), held)
        forest = RandomForestRegressor(_TREES, min_samples_leaf=1 + (len(seen) > 20) + len(seen) // 250, random_state=0)
        forest.fit(inputs[seen], scores[seen])
        rows = np.tile(held, _SHUFFLES)
        others = inputs[random.integers(len(scores), size=len(rows))]
        variants = [np.where(owners == owner, others, inputs[rows]) for owner in range(-1, len(features))]
        errors = (forest.predict(np.vstack(variants)).reshape(len(variants), -1) - scores[rows]) ** 2
        losses += (errors[1:] - errors[0]).sum(axis=1) / _SHUFFLES
    # A wrong value costs twice the variance that the right one explains.
    return np.asarray(np.clip(losses / (2 * len(scores) * (scores.var() or 1)), 0, 1))


def find_evident(features: Sequence[Matrix], scores: Matrix) -> NDArray[np.bool_]:
    """Which parameters explain the scores better than any parameter explains shuffled scores.

    Comparing with the best of each shuffle keeps the chance of any false finding at `_LEVEL`, however many
    parameters there are. A finding is then taken out of the scores, so that it cannot hide a smaller one.
    """
    random, evident = np.random.default_rng(0), np.zeros(len(features), bool)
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
        samples = np.vstack([rest, random.permuted(np.tile(rest, (_PERMUTATIONS, 1)), axis=1)])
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


def _shapes(feature: Matrix) -> list[Matrix]:
    """The ways a score may depend on a parameter, the simplest first. For a number: a slope, a peak, any curve."""
    ranks = feature[:, 0]
    if len(np.unique(ranks)) <= 2:
        return [feature]
    degrees = (2, int(np.clip(len(ranks) // 10, 3, 8)))
    return [feature, *(np.hstack([feature, np.polynomial.legendre.legvander(ranks, degree)]) for degree in degrees)]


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
