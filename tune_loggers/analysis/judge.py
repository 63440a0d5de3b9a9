"""Test whether one row of a leaderboard is ahead of another, allowing for luck, budgets and lost seeds."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.leaderboard import Candidate
from tune_loggers.analysis.scores import SAME_LENGTH, Criterion, Curve, TrialScore, is_finite, sample_of
from tune_loggers.analysis.seeds import Grouping
from tune_loggers.analysis.statistics import (
    LEVEL,
    MIN_SEEDS,
    Comparison,
    Sample,
    compare,
    compare_across_tasks,
    running_means,
)
from tune_loggers.core.columns import as_float
from tune_loggers.core.text import counted, in_words
from tune_loggers.formats.record import FAILED
from tune_loggers.reading.statuses import LIVE

_MAX_SEEDS_AVERAGED = 20
_PEAKS_LEVEL = 0.3


class Match(NamedTuple):
    """The comparison of a leader with one rival."""

    rival: Candidate
    comparison: Comparison
    #: Whether the leader is ahead at the required level.
    is_ahead: bool
    #: The rival's last step, if it ran for less and the leader was not ahead there.
    fair_step: float | None
    #: Whether the lead vanishes once no seed is read where it happened to do best.
    may_be_noise: bool = False

    @property
    def is_won(self) -> bool:
        return self.is_ahead and self.fair_step is None


#: A trial's value under some condition, or None.
_Reading = Callable[[TrialScore], Any]


class Judge:
    """Compares rows of a leaderboard, at the significance ``level``."""

    def __init__(self, criterion: Criterion, grouping: Grouping, level: float = LEVEL) -> None:
        self._criterion, self._grouping, self._level = criterion, grouping, level
        self._held_out = cache(self._held_out_values)

    def sample(self, row: Candidate, reading: _Reading | None = None, sign: int = 1) -> Sample:
        """The values of a row's seeds."""
        known = self._values(_started(row), reading or self._value_at(None), sign)
        seeds = [self._grouping.seed_of(member.trial) for member in known]
        return Sample(list(known.values()), seeds if any(seeds) else ())

    def _values(self, members: Sequence[TrialScore], reading: _Reading, sign: int) -> dict[TrialScore, float]:
        return {member: sign * as_float(value) for member in members if is_finite(value := reading(member))}

    def _value_at(self, step: float | None) -> _Reading:
        """What a trial is ranked by, or would have been at ``step``."""
        criterion = self._criterion

        def value_of(member: TrialScore) -> Any:
            value = member.value if step is None else criterion.value_of(member.curves[criterion.metric].until(step))
            if criterion.kind == "reach" and value == math.inf:  # It would have taken at least as long as it ran.
                return member.length if step is None else min(member.length, step)
            return value

        return cache(value_of)

    def _compare(self, leader: Candidate, rival: Candidate, reading: _Reading) -> Comparison:
        sign = self._criterion.sign
        if not self._grouping.has_tasks:
            return compare(self.sample(leader, reading, sign), self.sample(rival, reading, sign))

        def values_by_task(row: Candidate) -> dict[str, list[float]]:
            tasks = self._grouping.by_task(_started(row))
            return {task: list(self._values(runs, reading, sign).values()) for task, runs in tasks.items()}

        own, others = values_by_task(leader), values_by_task(rival)
        return compare_across_tasks([(values, others.get(task, [])) for task, values in own.items()])

    def matches(self, leader: Candidate, rivals: Sequence[Candidate]) -> list[Match]:
        """Compare the leader with each rival. One that ran fewer steps must also be behind at its own last steps."""
        value_at = cache(self._value_at)
        has_few_seeds = seeds_run(leader, self._grouping) < MIN_SEEDS and not lost_seeds(leader, self._criterion)

        def is_ahead_at(step: float, rival: Candidate) -> bool:
            then = self._compare(leader, rival, value_at(step))
            # Single trials cannot be tested, so for them it is enough to be ahead at all.
            return then.is_ahead_at(self._level) if self._grouping else then.difference < 0

        matches = []
        for rival in rivals:
            is_shorter = self._criterion.kind != "auc" and _length(rival) < SAME_LENGTH * _length(leader)
            last_steps = sorted({member.length for member in _started(rival)}, reverse=True) if is_shorter else []
            step = next((step for step in last_steps if not is_ahead_at(step, rival)), None)
            comparison = self._compare(leader, rival, value_at(None))
            if has_few_seeds or seeds_run(rival, self._grouping) < MIN_SEEDS:
                comparison = comparison._replace(p_value=math.nan)
            seems_ahead = comparison.is_ahead_at(self._level)
            # A noisier curve peaks higher by luck, so a test without that luck decides. That test favours the steadier
            # curve, so it is used only where the peaks themselves point the same way.
            if comparison.is_ahead_at(_PEAKS_LEVEL) and self._criterion.kind in ("peak", "best"):
                comparison = self._without_luck(leader, rival)
            is_ahead = comparison.is_ahead_at(self._level)
            matches.append(Match(rival, comparison, is_ahead, step, seems_ahead and not is_ahead))
        return matches

    def _without_luck(self, leader: Candidate, rival: Candidate) -> Comparison:
        """Compare with each seed read where its config's other seeds peak, since noise raises a curve's own peak."""
        # Both use stretches of one length, since on a bending curve a longer stretch has a worse mean.
        share = max(float(np.median([seed.stretch_share for seed in row.ranked] or [0])) for row in (leader, rival))
        values = self._held_out(leader, share) | self._held_out(rival, share)
        return self._compare(leader, rival, values.get)

    def _held_out_values(self, row: Candidate, share: float) -> dict[TrialScore, float]:
        tasks = self._grouping.by_task(row.ranked).values()
        return {seed: self._where_others_peak(seed, seeds, share) for seeds in tasks for seed in seeds}

    def _where_others_peak(self, seed: TrialScore, seeds: Sequence[TrialScore], share: float) -> float:
        """A seed's mean over this share of its curve: the stretch in which its config's other seeds do best."""

        def finite(score: TrialScore) -> Curve:
            curve = score.curves[self._criterion.metric].until(score.length)
            return curve.only(np.isfinite(curve.values))

        own, others = finite(seed), [finite(other) for other in seeds[:_MAX_SEEDS_AVERAGED] if other is not seed]
        # A curve that never turns has no luck to pick, and one that goes back in steps cannot be interpolated.
        if not others or (_is_monotonic(own.values) and not share) or not all(_is_monotonic(c.steps) for c in others):
            return as_float(seed.value)
        mean = np.mean([np.interp(own.steps, curve.steps, curve.values) for curve in others], axis=0)
        length = max(round(share * len(mean)), 1)
        start = int(running_means(self._criterion.sign * mean, length).argmin())
        return float(own.values[start : start + length].mean())


def seeds_run(row: Candidate, grouping: Grouping) -> int:
    """The fewest seeds that it ran on any task. Lost seeds count, or losing some would exempt it from the test."""
    run = [m for m in row.members if m.left_out != "repeat" and (m.value is not None or m.trial.status not in LIVE)]
    return min(map(len, grouping.by_task(run).values()), default=0)


def _is_monotonic(values: NDArray[Any]) -> bool:
    return bool((values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all())


def _started(row: Candidate) -> list[TrialScore]:
    return [member for member in row.members if member.trial.is_sound and member.value is not None]


def _length(row: Candidate) -> float:
    return sample_of([member.length for member in _started(row)]).mean


def seed_fates(row: Candidate, criterion: Criterion) -> dict[str, int]:
    """How many of a row's seeds do not count in full, by the reason. The commonest first."""

    def fate(member: TrialScore) -> str | None:
        if member.trial.status == FAILED:
            return "failed"
        if member.left_out:
            return "stopped too early to count" if member.left_out == "short" else None
        if member.diverged:
            return "diverged"
        if member.value is None or member.trial.missing_results:
            return "missing" if member.value is None else "incomplete"
        if not member.is_ranked:
            return "never reached the target" if criterion.kind == "reach" else "missing"
        return None

    return dict(Counter([*filter(None, map(fate, row.members)), *["missing"] * row.absent]).most_common())


def lost_seeds(row: Candidate, criterion: Criterion) -> str:
    """Such as "4 of its 5 seeds diverged and 1 failed", or nothing."""
    whole = f" of its {counted(len(row.members) + row.absent, 'seed')}"
    parts: list[str] = []
    for fate, count in seed_fates(row, criterion).items():
        verb = "" if fate not in ("missing", "incomplete") else "is " if count == 1 else "are "
        parts.append(f"{count}{'' if parts else whole} {verb}{fate}")
    return in_words(parts)
