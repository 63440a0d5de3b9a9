"""Trials, or groups of them, ranked by one metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.curves import Criterion, Standing
from tune_loggers.analysis.names import listed, short_names, status_counts
from tune_loggers.analysis.seeds import SWEEP, Group, Grouping, shown_keys
from tune_loggers.analysis.spread import Moments, welch
from tune_loggers.core.columns import TRIAL, column_of, floats_of, table_of
from tune_loggers.core.problems import log
from tune_loggers.core.values import unused_name
from tune_loggers.formats.record import FAILED, REPLACED
from tune_loggers.reading.checkpoints import Checkpoint, existing
from tune_loggers.reading.statuses import Config

_SIGNIFICANT = 0.05


@dataclass
class Place:
    """One row of the leaderboard: a trial, or a group."""

    name: str
    #: The best first.
    members: list[Standing]
    config: Config
    sweep: str | None
    figures: dict[str, Any]
    score: Any
    #: False for a failed trial, and for a row without a score.
    is_ranked: bool
    checkpoint: Checkpoint | None = None


def ranked(standings: Sequence[Standing], criterion: Criterion) -> list[Standing]:
    """The best first. After those come failed trials, trials without a value, and replaced trials."""

    def key(standing: Standing) -> tuple[Any, ...]:
        lacks_score, order = criterion.order(standing.score)
        return standing.trial.status == REPLACED, lacks_score, not standing.trial.is_sound, order

    return sorted(standings, key=key)


def has_rank(standing: Standing) -> bool:
    return standing.trial.is_sound and standing.score is not None and standing.score == standing.score


class Leaderboard:
    def __init__(
        self, standings: Sequence[Standing], criterion: Criterion, grouping: Grouping, top: int | None = None
    ) -> None:
        if top is not None and (type(top) is not int or top < 1):
            raise ValueError(f"'top' must be a whole number above 0, not {top!r}.")
        self.criterion, self.is_grouped = criterion, bool(grouping)
        self.trials = [standing.trial for standing in standings]
        self.short_names = short_names(self.trials)
        self._has_sweeps = len({trial.sweep for trial in self.trials}) > 1
        if grouping:
            places = [self._group_place(group, standings) for group in grouping.groups(self.trials)]
            places.sort(key=lambda place: criterion.order(place.score))
            self._warn_of_missing_seeds(standings)
        else:
            places = [self._trial_place(standing) for standing in ranked(standings, criterion)]
        if not places:
            raise ValueError("There is nothing to combine: Tune has replaced every one of these trials.")
        self.keys = shown_keys([place.members[0].trial for place in places], [place.config for place in places])
        contenders = [place for place in places if place.is_ranked]
        self.winner = contenders[0] if contenders else None
        #: Whether the winner is really ahead; None where there is nothing to compare.
        self.verdict = self._verdict(*contenders[:2]) if grouping and len(contenders) > 1 else None
        self.size, self.places = len(places), places[:top]
        for place, found in zip(self.places, existing(p.members[0].checkpoints for p in self.places), strict=True):
            place.checkpoint = found

    def _trial_place(self, standing: Standing) -> Place:
        trial = standing.trial
        figures = {"best": standing.best, "best_step": standing.best_step, "last": standing.last}
        figures |= {self.criterion.column: standing.score}
        figures |= {self._further_name(name): standing.further.get(name) for name in self.criterion.metrics[1:]}
        sweep = trial.sweep if self._has_sweeps else None
        return Place(trial.name, [standing], standing.config, sweep, figures, standing.score, has_rank(standing))

    def _further_name(self, metric: str) -> str:
        own = {TRIAL, SWEEP, "best", "best_step", "last", "status", "error", "checkpoint", "metric"}
        return unused_name(metric, {*own, self.criterion.column})

    def _group_place(self, group: Group, standings: Sequence[Standing]) -> Place:
        members = ranked([standings[index] for index in group.members], self.criterion)
        sound = [member for member in members if member.trial.is_sound]
        figures = _spread("best", [member.best for member in sound])
        figures["best_step/mean"] = _spread("", [member.best_step for member in sound])["/mean"]
        figures |= _spread("last", [member.last for member in sound])
        figures |= _spread(self.criterion.column, [member.score for member in sound])
        for name in self.criterion.metrics[1:]:
            values = [member.further.get(name) for member in sound]
            figures[f"{self._further_name(name)}/mean"] = _spread("", values)["/mean"]
        figures["count"] = sum(member.score is not None for member in sound)
        figures["failed"] = len(members) - len(sound)
        score = figures[f"{self.criterion.column}/mean"]
        return Place(group.name, members, group.config, group.sweep, figures, score, not math.isnan(score))

    def _warn_of_missing_seeds(self, standings: Sequence[Standing]) -> None:
        lacking = [s.trial for s in standings if s.trial.results and s.trial.is_sound and s.score is None]
        if lacking:
            names = listed([self.short_names[trial.name] for trial in lacking])
            log.warning("Left out of the means, for want of a number for %r: %s.", self.criterion.metric, names)

    def _verdict(self, leader: Place, second: Place) -> str:
        column = self.criterion.column
        samples = [(p.score, p.figures[f"{column}/std"], p.figures["count"]) for p in (leader, second)]
        p_value = welch(*samples)
        if math.isnan(p_value):
            return f"The leader cannot be told from the next, {second.name}: that takes two finite values of each."
        seeds = f"{samples[0][2]} and {samples[1][2]} seeds"
        test = f"Welch's test, {'p < 0.001' if p_value < 0.001 else f'p = {p_value:.2g}'}, {seeds}"
        if p_value < _SIGNIFICANT:
            return f"The leader is clearly ahead of the next, {second.name} ({test})."
        return f"The leader cannot be told from the next, {second.name} ({test})."

    def table(self) -> pa.Table:
        has_errors = any(error_of(place) for place in self.places)
        rows = []
        for place in self.places:
            row = {TRIAL: place.name, **({SWEEP: place.sweep} if place.sweep else {}), **place.figures}
            row["status"] = status_of(place)
            row["checkpoint"] = place.checkpoint and str(place.checkpoint.folder)
            row |= {key: place.config.get(key) for key in self.keys}
            rows.append(row | ({"error": error_of(place)} if has_errors else {}))
        return table_of(row.items() for row in rows)


def status_of(place: Place) -> str:
    """The status that all its trials share, or how many have each."""
    trials = [member.trial for member in place.members]
    return trials[0].status if len({trial.status for trial in trials}) == 1 else status_counts(trials)


def error_of(place: Place) -> str | None:
    """Of a group, only the errors that cost it a seed."""
    trials = [member.trial for member in place.members]
    errors = (t.error for t in trials if len(trials) == 1 or t.status == FAILED or t.results is None)
    return "; ".join(dict.fromkeys(filter(None, errors))) or None


def _spread(name: str, values: Sequence[Any]) -> dict[str, Any]:
    numbers = floats_of(column_of([value for value in values if value is not None]))
    moments = Moments(1)
    for number in numbers if not np.isnan(numbers).any() else ():  # A mean of the others would hide a NaN.
        moments.add(np.array([number]))
    mean, std, margin = (float(figure[0]) for figure in (moments.mean, moments.std, moments.margin))
    return {f"{name}/mean": mean, f"{name}/std": std, f"{name}/ci_low": mean - margin, f"{name}/ci_high": mean + margin}
