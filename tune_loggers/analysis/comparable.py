"""Decide which runs count, before they are ranked.

A run does not count if it is only a part of a trial, was cut short, repeats another, or chose a config for a rerun.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tune_loggers.analysis.scores import SAME_LENGTH, Criterion, TrialScore, sample_of
from tune_loggers.analysis.seeds import Group, Grouping, identity, job_of, varying_keys
from tune_loggers.analysis.statistics import LEVEL, MIN_SEEDS
from tune_loggers.core.values import grouped
from tune_loggers.formats.record import FINISHED, OPENED, UNKNOWN
from tune_loggers.reading.statuses import TrialInfo


def one_of_each_trial(scores: Mapping[TrialInfo, TrialScore], criterion: Criterion) -> list[TrialScore]:
    """One score for each trial. Keras's training runs, sub-runs without the metric and a job's other ranks go."""
    training = keras_training_runs(scores) if criterion.mode else set()
    whole = [score for trial, score in scores.items() if trial not in training]
    return one_rank_of_each_job([s for s in whole if not s.trial.part or any(c.steps.size for c in s.curves.values())])


def one_rank_of_each_job(scores: list[TrialScore]) -> list[TrialScore]:
    """The ranks of a distributed job are one trial, not seeds. The lowest that logged the metric stands for it."""
    jobs = {score: job_of(score.trial) for score in scores if score.trial.rank is not None}
    chosen: dict[Any, int | None] = {}
    for score in sorted(jobs, key=lambda score: (score.last is None, score.trial.rank)):
        chosen.setdefault(jobs[score], score.trial.rank)
    return [score for score in scores if score not in jobs or score.trial.rank == chosen[jobs[score]]]


def keras_training_runs(scores: Mapping[TrialInfo, TrialScore]) -> set[TrialInfo]:
    """Keras logs one model into two directories, ``train`` and ``validation``. It is judged by the second."""
    validated = {t.folder.parent for t, own in scores.items() if t.folder.name == "validation" and own.best is not None}
    return {trial for trial in scores if trial.folder.name == "train" and trial.folder.parent in validated}


def mark_those_cut_short(scores: Sequence[TrialScore], grouping: Grouping) -> None:
    """Set ``is_cut_short``. Ray's logs do not record a scheduler's stops, which show as many trials of few lengths."""
    healthy = [score for score in scores if score.trial.is_sound and score.length and not score.diverged]
    for own in grouped(healthy, lambda score: (score.trial.sweep, grouping.task_of(score.trial))).values():
        step, results = max(score.length for score in own), max(score.trial.results or 0 for score in own)
        short = [s for s in own if s.length < SAME_LENGTH * step and (s.trial.results or 0) < SAME_LENGTH * results]
        unrecorded = [score for score in short if not score.trial.record]
        has_rungs = len(unrecorded) >= 2 * len({score.trial.results for score in unrecorded})
        is_guessed = bool(unrecorded) and not _has_length_of_its_config(own)
        for score in short:
            is_known = score.trial.was_stopped or score.trial.status not in (FINISHED, UNKNOWN)
            seems_cut = is_guessed and not score.trial.record and (has_rungs or _was_improving(score))
            score.is_cut_short = is_known or seems_cut


def _has_length_of_its_config(scores: Sequence[TrialScore]) -> bool:
    """Whether a key such as ``epochs`` settles how many results each trial has."""
    for key in varying_keys([score.config for score in scores]):
        pairs = {(identity(score.config.get(key)), score.trial.results) for score in scores}
        if len(pairs) == len({value for value, _ in pairs}) == len({results for _, results in pairs}) < len(scores):
            return True
    return False


def _was_improving(score: TrialScore) -> bool:
    return score.best is not None and score.best == score.last


def _make_comparable(seeds: list[TrialScore], criterion: Criterion, grouping: Grouping) -> None:
    """Change the scores of one config's runs on one task, so that repeats and short runs do not distort their mean."""
    firsts: dict[Any, TrialScore] = {}
    for score in sorted(seeds, key=lambda score: -score.length):
        values = score.curves[criterion.metric].values
        # Identical curves are one run, even under two seeds. Flat curves may be equal by chance, so seeds count there.
        seed = None if len(np.unique(values[np.isfinite(values)][:100])) > 2 else grouping.seed_of(score.trial)
        # A run that two machines continued is stored twice. Both copies begin with the same writer's id.
        opening = next(score.trial.record.of_kind(OPENED), {}).get("writer", {}).get("id") or id(score)
        if any(firsts.setdefault(same, score) is not score for same in [(seed, values.tobytes()), opening]):
            score.left_out, score.value = "repeat", None
    if criterion.kind in ("auc", "reach") or not (seeds := [score for score in seeds if score.is_ranked]):
        return
    longest = max(score.length for score in seeds)
    full = sample_of([score.value for score in seeds if score.length >= SAME_LENGTH * longest]).mean
    # A seed that ended early because it had converged, or had done as well as the others, keeps its own value.
    short = [s for s in seeds if s.length < SAME_LENGTH * longest and (s.is_cut_short or _was_improving(s))]
    short = [score for score in short if criterion.sign * score.value > criterion.sign * full]
    shared = min((score.length for score in short if score.length >= longest / 2), default=longest)
    for score in seeds:
        if score in short and score.length < shared:
            score.left_out, score.value = "short", None
        elif shared < longest and score.length > shared:
            score.value, score.length = criterion.value_of(score.curves[criterion.metric].until(shared)), shared


def prepare_seeds(scores: Sequence[TrialScore], criterion: Criterion, grouping: Grouping) -> None:
    """Count identical reruns once, and read a config's seeds at a step that they share."""
    by_trial = {score.trial: score for score in scores}
    for group in grouping.groups:
        for seeds in grouping.by_task([by_trial[trial] for trial in group.members]).values():
            _make_comparable([score for score in seeds if score.is_ranked], criterion, grouping)


@dataclass
class Confirmation:
    """The reruns of a search's best configs, which are given by the names of their groups.

    The runs that chose a finalist flatter it, so only its fresh seeds count.
    """

    #: The significance level. It is lower than usual if the results were looked at after each round.
    level: float = LEVEL
    #: The configs that were rerun, each with the value that the search gave it, if that is known.
    finalists: dict[str, Any] = field(default_factory=dict)
    #: The finalists that got no more seeds, since they were behind.
    dropped: set[str] = field(default_factory=set)
    #: The search's other configs.
    not_rerun: set[str] = field(default_factory=set)


def separate_fresh_seeds(scores: Sequence[TrialScore], criterion: Criterion, grouping: Grouping) -> Confirmation | None:
    """If some configs were rerun to confirm a search, take the search's own runs out of their groups."""
    groups = grouping.groups
    fresh = {trial for group in groups for trial in group.members if _is_rerun(trial)}
    records = [trial.confirmation for trial in fresh if trial.confirmation]
    fresh = fresh or _later_seeds(grouping)
    if not fresh:
        return None
    confirmation = Confirmation(min((record["level"] for record in records), default=LEVEL))
    searches, by_trial = {name for record in records for name in record["search"]}, {s.trial: s for s in scores}
    for group in groups:
        if fresh.isdisjoint(group.members):
            if not records or all(trial.folder.parent.name in searches for trial in group.members):
                confirmation.not_rerun.add(group.name)
            continue
        earlier = [by_trial[trial] for trial in group.members if trial not in fresh]
        group.members = [trial for trial in group.members if trial in fresh]
        finalist = _recorded_finalist(group)
        if finalist.get("dropped"):
            confirmation.dropped.add(group.name)
        values = [score.value for score in earlier if score.is_ranked]
        recorded = finalist.get("values", {}).get(criterion.name)
        confirmation.finalists[group.name] = sample_of(values).mean if values else recorded
    grouping.caveats.clear()  # They would warn of mixing a search with its reruns, which is intended here.
    return confirmation


def _is_rerun(trial: TrialInfo) -> bool:
    """Whether `ConfirmSearch` started it. The search may be in the same directory, but it had other seeds."""
    record = trial.confirmation
    return bool(record and trial.first_config.get(record["seed_column"]) in record["seeds"])


def _recorded_finalist(group: Group) -> dict[str, Any]:
    listed = ((trial, one) for trial in group.members for one in (trial.confirmation or {}).get("finalists", ()))
    return next((finalist for trial, finalist in listed if trial.trial_id in finalist["trials"]), {})


def _later_seeds(grouping: Grouping) -> set[TrialInfo]:
    """Detect reruns made by hand: the search had too few seeds for a test, and a few configs got more later."""

    def seeds(group: Group) -> int:
        return max(Counter(map(grouping.task_of, group.members)).values())

    others = [group for group in grouping.groups if seeds(group) < MIN_SEEDS]
    rerun = [group for group in grouping.groups if seeds(group) >= MIN_SEEDS]
    if not others or len(rerun) < 2 or min(map(seeds, rerun)) < max(map(seeds, others)) + MIN_SEEDS:
        return set()
    in_search = max(len(group.members) for group in others)
    trials = {trial for group in grouping.groups for trial in group.members}
    started = {trial: trial.started or math.inf for trial in trials}
    later = {trial for group in rerun for trial in sorted(group.members, key=started.__getitem__)[in_search:]}
    return later if max(started[trial] for trial in trials - later) < min(map(started.__getitem__, later)) else set()
