"""Which hyperparameters decide a metric, and which make trials diverge or fail.

A forest says how much a parameter matters, and a permutation test whether it does at all.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.scores import Criterion, TrialScore
from tune_loggers.analysis.seeds import SWEEP, Grouping, identities, identity, is_seed
from tune_loggers.analysis.statistics import Feature, Matrix, Splits, find_evident, find_predictor, ranks_of
from tune_loggers.analysis.where import with_elements
from tune_loggers.core.columns import CONFIG_PREFIX, column_of, floats_of
from tune_loggers.core.text import counted, figure, in_words, listed
from tune_loggers.core.values import grouped, unused_name
from tune_loggers.formats.record import FAILED

#: By a parameter's name, its value in each trial. None is where it is not set.
Columns = dict[str, list[Any]]

_GROUPS = 5
_MIN_TRIALS, _FEW_TRIALS = 4, 10
_MAX_CATEGORIES = 20
_FOLDS, _TREES, _SHUFFLES = 5, 30, 8


class Cause(NamedTuple):
    """The values of a parameter at which trials diverge or fail."""

    parameter: str
    #: One of ``>=``, ``<=`` and ``=``.
    relation: str
    value: Any
    text: str

    def covers(self, value: Any) -> bool:
        if self.relation == "=" or type(value) not in (int, float):
            return bool(identity(value) == identity(self.value))
        return bool(value >= self.value if self.relation == ">=" else value <= self.value)


class Importance(NamedTuple):
    #: ``parameter``, ``importance`` and ``evident``, the most important first.
    table: pa.Table
    #: The answer, in a sentence for each cause of divergence and one for the metric.
    verdict: str
    #: What was left out, and what else limits the answer.
    notes: list[str]
    is_tested: bool


def is_lost(score: TrialScore) -> bool:
    return score.trial.status == FAILED or score.diverged


def has_outcome(score: TrialScore) -> bool:
    return is_lost(score) or (score.trial.is_sound and (score.value is not None or score.left_out == "short"))


def ran_to_its_end(score: TrialScore) -> bool:
    """Whether it shows how its config ends: with a value, or by failing or diverging."""
    return not score.is_cut_short and (is_lost(score) or score.value is not None)


def cut_short_note(scores: Sequence[TrialScore]) -> list[str]:
    count = sum(score.is_cut_short for score in scores)
    reason = "were stopped early or have not finished, since a fast start need not mean a good end"
    return [f"Left out {counted(count, 'trial')} that {reason}."] if count else []


def importance(scores: Sequence[TrialScore], criterion: Criterion, grouping: Grouping) -> Importance:
    tried = list(filter(has_outcome, scores))
    causes = find_causes(parameter_columns(tried, grouping), tried)
    # Where a parameter is to blame, a lost trial is the worst result. Otherwise it is bad luck, and says nothing.
    used = tried if causes else [score for score in tried if score.is_ranked or not is_lost(score)]
    notes = cut_short_note(used)
    if unused := sum(score.left_out != "repeat" for score in scores) - len(used):
        notes.append(f"Left out {counted(unused, 'trial')} that failed or had no value.")
    used = list(filter(ran_to_its_end, used))
    columns = parameter_columns(used, grouping)
    samples = samples_of(columns, len(used))
    features = features_of({name: [values[sample[0]] for sample in samples] for name, values in columns.items()})
    unit = "trials" if len(samples) == len(used) else "configs"
    if unique := [name for name in columns if name not in features]:
        notes.append(f"Left out {listed(unique)}: no two {unit} share a value, and the values are not numbers.")
    shares, evident, untested = np.full(len(features), np.nan), np.zeros(len(features), bool), None
    if len(samples) < _MIN_TRIALS:
        untested = f"that needs at least {_MIN_TRIALS} {unit} of full length with a value"
    elif features:
        costs = [math.inf if causes and is_lost(score) else criterion.sign * score.value for score in used]
        ranks = ranks_by_task(floats_of(column_of(costs)), used, grouping)
        results = ranks_of(np.array([ranks[sample].mean() for sample in samples]))
        shares = _shares(list(features.values()), results)
        if any(score.has_exploits for score in used):
            untested = "these trials took over each other's weights, so they are not independent; see the lineage"
        else:
            evident = find_evident(list(features.values()), results)
            evident |= [any(cause.parameter == name for cause in causes) for name in features]
    if untested and features:
        notes.append(f"No parameter was tested: {untested}.")
    elif len(samples) < _FEW_TRIALS and features and not evident.any():
        notes.append(f"With only {len(samples)} {unit}, even a large effect may give no evidence.")
    order = np.argsort(-shares, kind="stable")
    names = pa.array(list(features), pa.string()).take(order)
    table = pa.table({"parameter": names, "importance": shares[order], "evident": evident[order]})
    return Importance(table, _verdict(table, causes, criterion.metric, untested), notes, not untested)


def by_effect_on_rank(columns: Columns, count: int) -> list[str]:
    """The parameters of ``count`` rows that are in order of rank, by how much of that order each explains alone.

    It is a quick estimate, for the order of names in a label: the rows are split into a few groups by the parameter.
    """

    def explained(values: Sequence[Any]) -> float:
        groups: Any = list(map(repr, values))
        if len(set(groups)) > _GROUPS and all(type(value) in (int, float) for value in values):
            groups = floats_of(column_of(values)).argsort().argsort() * _GROUPS // count
        _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        within = np.arange(count) - (np.bincount(group, np.arange(count)) / sizes)[group]
        return -float(within @ within) / (count - len(sizes)) if len(sizes) < count else -math.inf

    return sorted(columns, key=lambda name: -explained(columns[name]))


def _verdict(table: pa.Table, causes: Sequence[Cause], metric: str, untested: str | None) -> str:
    evident = table.filter(table["evident"])["parameter"].to_pylist()
    if not table.num_rows:
        finding = "No hyperparameter varies between the trials that have a value."
    elif untested:
        finding = f"Which parameters decide {metric} was not tested: {untested}."
    elif evident:
        finding = f"What decides {metric}{', with lost trials as the worst' if causes else ''}: {in_words(evident)}."
    else:
        finding = f"There is no evidence that any parameter decides {metric}."
    return " ".join([*(cause.text for cause in causes), finding])


def parameter_columns(scores: Sequence[TrialScore], grouping: Grouping) -> Columns:
    """What varies between the trials, but for seeds. A list of layer sizes counts as its elements and its length."""
    configs = [with_elements(score.config) for score in scores]
    lists = {key.rpartition("/")[0] for config in configs for key in config if key.endswith("/0")}
    for key in lists.intersection(key for score in scores for key in score.config):
        for config in (config for config in configs if f"{key}/0" in config):
            del config[key]
            config[f"{key}/length"] = sum(own.rpartition("/")[0] == key for own in config)
    keys = grouping.parameters([score.trial for score in scores], configs)
    columns = {key.removeprefix(CONFIG_PREFIX): [config.get(key) for config in configs] for key in keys}
    if len({score.trial.sweep for score in scores}) > 1 and SWEEP not in grouping.keys:
        columns[unused_name(SWEEP, columns)] = [score.trial.sweep for score in scores]
    if len({score.trial.part for score in scores}) > 1:  # Such as the curves of training and of validation.
        columns[unused_name("sub-run", columns)] = [score.trial.part for score in scores]
    return columns


def samples_of(columns: Columns, count: int) -> list[list[int]]:
    """The trials to average into each sample of a test: usually the seeds of one config.

    In a random search, a parameter can be correlated by chance with one that matters. Counting each seed would make
    that look like evidence. A full grid has no such correlation, so there each trial is a sample.
    """
    usable = [values for values in columns.values() if _inputs(values).size]
    configs = grouped(range(count), lambda index: tuple(identity(values[index]) for values in usable))
    is_grid = len(configs) == math.prod(len(set(map(identity, values))) for values in usable)
    # A config with more trials than is usual was drawn several times, as one without its conditional parameters is.
    seeds = 1 if is_grid or not count else math.ceil(np.median(list(map(len, configs.values()))))
    samples = []
    for own in configs.values():
        samples += [part.tolist() for part in np.array_split(own, len(own) // seeds)] if len(own) > seeds else [own]
    return samples


def find_causes(columns: Columns, scores: Sequence[TrialScore]) -> list[Cause]:
    """The causes of divergence, and then of failure. Each search leaves out the trials lost in the other way."""
    causes: list[Cause] = []
    for has_failed in (False, True):
        kept = [at for at, s in enumerate(scores) if not is_lost(s) or (s.trial.status == FAILED) == has_failed]
        own = {name: [values[at] for at in kept] for name, values in columns.items()}
        causes += _causes_of_one_kind(own, [scores[at] for at in kept])
    return causes


def _causes_of_one_kind(columns: Columns, scores: Sequence[TrialScore]) -> list[Cause]:
    """The trials that one cause explains are set aside before the next is sought."""
    causes: list[Cause] = []
    lost, samples = np.array(list(map(is_lost, scores)), bool), samples_of(columns, len(scores))
    while len(samples) >= _MIN_TRIALS:
        is_mostly_lost = np.array([lost[sample].mean() >= 0.5 for sample in samples])
        if is_mostly_lost.sum() < 2 or is_mostly_lost.all():
            break
        splits = [_splits(name, [values[sample[0]] for sample in samples]) for name, values in columns.items()]
        tied = [splits[at][1][own] for at, own in find_predictor([ways for ways, _ in splits], is_mostly_lost)]
        if not tied:
            break
        # A parameter that is unset only because of another ties with that one, which is the better answer.
        cause = min(tied, key=lambda cause: cause.value is None)
        left = [index for sample in samples for index in sample]
        trials = [(columns[cause.parameter][index], scores[index]) for index in left]
        causes.append(cause := _described(_widened(cause, trials), trials))
        samples = [sample for sample in samples if not cause.covers(columns[cause.parameter][sample[0]])]
    return causes


def _splits(name: str, values: Sequence[Any]) -> tuple[Splits, list[Cause]]:
    """Each way to pick trials by one parameter, and the cause that each stands for."""
    if is_numeric(values):
        places = floats_of(column_of(values))  # Unset values are NaN, which sorts last.
    else:
        numbering: dict[Any, int] = {}
        places = np.array([numbering.setdefault(identity(value), len(numbering)) for value in values], float)
    order, count = np.argsort(places, kind="stable"), int(np.sum(~np.isnan(places)))
    starts = np.unique(places[order[:count]], return_index=True)[1].tolist()
    runs = [(values[order[start]], start, end) for start, end in pairwise([*starts, count])]
    if is_numeric(values):
        ways = [way for value, start, end in runs for way in ((">=", value, start, count), ("<=", value, 0, end))]
        ways.append(("=", None, count, len(values)))
    else:
        commonest = sorted(runs, key=lambda run: run[1] - run[2])[:_MAX_CATEGORIES]
        ways = [("=", value, start, end) for value, start, end in commonest if end - start > 1]
    bounds = np.array([way[2:] for way in ways], np.intp).reshape(-1, 2)
    return Splits(order, *bounds.T), [Cause(name, relation, value, "") for relation, value, _, _ in ways]


def _widened(cause: Cause, trials: Sequence[tuple[Any, TrialScore]]) -> Cause:
    """Move a threshold past the lost trials just short of it. The best split leaves those out if a few survived."""
    if cause.relation == "=":
        return cause
    outside = [(value, score) for value, score in trials if type(value) in (int, float) and not cause.covers(value)]
    outside.sort(key=lambda pair: pair[0], reverse=cause.relation == ">=")
    near = [value for value, score in outside[: len(outside) // 10] if is_lost(score)]
    # On a grid, one lost trial must not condemn a value at which many others were healthy.
    near = [value for value in near if sum(value == other for other, _ in outside) == 1]
    return cause._replace(value=near[-1]) if near else cause


def _described(cause: Cause, trials: Sequence[tuple[Any, TrialScore]]) -> Cause:
    inside = [score for value, score in trials if cause.covers(value)]
    outside = [score for value, score in trials if not cause.covers(value)]
    has_failed = any(score.trial.status == FAILED for score in inside)
    noun, verb = ("failure", "failed") if has_failed else ("divergence", "diverged")
    text = (
        f"{cause.parameter} predicts {noun}: {sum(map(is_lost, inside))} of {counted(len(inside), 'trial')} with "
        f"{cause.parameter} {cause.relation} {figure(cause.value)} {verb}, "
        f"against {sum(map(is_lost, outside))} of {counted(len(outside), 'other')}."
    )
    return cause._replace(text=text)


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


def ranks_by_task(costs: Matrix, scores: Sequence[TrialScore], grouping: Grouping) -> Matrix:
    """Rank the trials within each task, since scales differ. A key that is combined over but no seed counts as one."""
    keys = grouping.task_keys or [key for key in grouping.keys if not is_seed(key)]
    tasks = grouped(range(len(scores)), lambda index: identities(scores[index].trial.first_config, keys))
    # A key with so many values is no task: it may be a directory's name, which each trial has to itself.
    if len(tasks) > len(scores) / 3 and not grouping.task_keys:
        return ranks_of(costs)
    ranks = np.zeros(len(costs))
    for own in tasks.values():
        ranks[own] = ranks_of(costs[own])
    return ranks


def features_of(columns: Columns) -> dict[str, Feature]:
    """The parameters as numbers. One whose values are neither numbers nor ever repeated is left out.

    Where another parameter decides whether one is set, as the optimizer does for momentum, the credit for that goes
    to the other, and this one is judged among the trials that have it.
    """
    features = {}
    for name, values in columns.items():
        applies = np.array([value is not None for value in values])
        if applies.all() or not any(_decides(other, applies) for other in columns.values()):
            applies[:] = True
        inputs = _inputs([value for value, does in zip(values, applies, strict=True) if does])
        if inputs.size:
            # The forest needs a value for every trial. One drawn from the others tells it nothing.
            drawn = np.random.default_rng(0).integers(len(inputs), size=len(values))
            features[name] = Feature(inputs[np.where(applies, np.cumsum(applies) - 1, drawn)], applies)
    return features


def _decides(values: Sequence[Any], is_set: NDArray[np.bool_]) -> bool:
    kinds = list(map(identity, values))
    is_set_elsewhere = any(value is not None for value, is_own in zip(values, is_set, strict=True) if not is_own)
    return is_set_elsewhere and len(set(zip(kinds, is_set, strict=True))) == len(set(kinds)) <= len(kinds) / 2


def _inputs(values: Sequence[Any]) -> Matrix:
    """A parameter as columns of numbers: its rank and whether it is set, or a flag for each category."""
    if is_numeric(values):
        numbers = floats_of(column_of(values))
        is_set = ~np.isnan(numbers)
        ranks = np.zeros(len(values))
        ranks[is_set] = ranks_of(numbers[is_set])
        return np.column_stack([ranks] if is_set.all() else [ranks, is_set])
    kinds = list(map(identity, values))
    common = [kind for kind, count in Counter(kinds).most_common(_MAX_CATEGORIES) if count > 1]
    return np.array([[kind == other for other in common] for kind in kinds], float)


def _shares(features: Sequence[Feature], scores: Matrix) -> Matrix:
    """How much of the scores' variance a forest stops predicting, in trials it has not seen, without each parameter."""
    try:
        from sklearn.ensemble import RandomForestRegressor
    except ImportError:
        raise ImportError(
            "Importance needs scikit-learn: install the 'report' extra, or pip install scikit-learn."
        ) from None
    random, inputs = np.random.default_rng(0), np.hstack([feature.inputs for feature in features])
    owners = np.repeat(np.arange(len(features)), [feature.inputs.shape[1] for feature in features])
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
    # Shuffling a parameter adds twice the variance that it explains to the squared error, so that is halved.
    return np.asarray(np.clip(losses / (2 * len(scores) * (scores.var() or 1)), 0, 1))
