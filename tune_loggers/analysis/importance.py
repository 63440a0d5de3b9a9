"""Which hyperparameters decide a metric: a forest says how much, and a permutation test whether at all."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.curves import Standing
from tune_loggers.analysis.evidence import Matrix, find_evident
from tune_loggers.analysis.leaderboard import has_rank
from tune_loggers.analysis.names import counted, listed
from tune_loggers.analysis.seeds import SWEEP, Grouping, identity, varying_keys
from tune_loggers.core.columns import CONFIG_PREFIX, column_of, floats_of
from tune_loggers.core.values import unused_name

_MIN_TRIALS, _FEW_TRIALS = 4, 10
_MAX_CATEGORIES = 20
_FOLDS, _TREES, _SHUFFLES = 5, 30, 8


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
    if len(samples) < _MIN_TRIALS:
        notes.append(f"Importance takes at least {_MIN_TRIALS} {unit} with a value.")
    elif features:
        ranks = _ranks(floats_of(column_of([standing.score for standing in used])))
        scores = _ranks(np.array([ranks[sample].mean() for sample in samples]))
        shares = _shares(list(features.values()), scores)
        if any(standing.has_turns for standing in used):
            notes.append("These trials took over each other's weights, so they cannot give evidence; see the lineage.")
        else:
            evident = find_evident(list(features.values()), scores)
    if _MIN_TRIALS <= len(samples) < _FEW_TRIALS and features and not evident.any():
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
