"""Know the reruns that confirm a search. The runs that chose a finalist flatter it, so only its fresh seeds count."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tune_loggers.analysis.scores import Criterion, TrialScore, sample_of
from tune_loggers.analysis.seeds import Group, Grouping
from tune_loggers.analysis.statistics import LEVEL, MIN_SEEDS
from tune_loggers.reading.statuses import TrialInfo


@dataclass
class Confirmation:
    """Configs are given by the names of their groups."""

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
    grouping.caveats.clear()  # They would doubt that a search and its reruns belong together.
    return confirmation


def _is_rerun(trial: TrialInfo) -> bool:
    """Whether `ConfirmSearch` started it. The search may be in the same directory, but it had other seeds."""
    record = trial.confirmation
    return bool(record and trial.first_config.get(record["seed_column"]) in record["seeds"])


def _recorded_finalist(group: Group) -> dict[str, Any]:
    listed = ((trial, one) for trial in group.members for one in (trial.confirmation or {}).get("finalists", ()))
    return next((finalist for trial, finalist in listed if trial.trial_id in finalist["trials"]), {})


def _later_seeds(grouping: Grouping) -> set[TrialInfo]:
    """Reruns that nothing recorded: after a search with too few seeds for a test, some configs got enough more."""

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
