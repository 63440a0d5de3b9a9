"""Trials, or groups of them, ranked by one metric."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.comparable import Confirmation
from tune_loggers.analysis.names import status_counts
from tune_loggers.analysis.scores import Criterion, TrialScore, is_finite, sample_of, sign_of
from tune_loggers.analysis.seeds import SWEEP, Group, Grouping, ShownKeys, is_seed
from tune_loggers.analysis.statistics import ranks_of
from tune_loggers.core.columns import TRIAL, column_of, floats_of, table_of
from tune_loggers.core.values import unused_name
from tune_loggers.formats.record import FAILED, REPLACED
from tune_loggers.reading.checkpoints import Checkpoint, existing
from tune_loggers.reading.configs import FlatConfig

#: The column of a config's mean rank within the tasks, from 0 for the worst run to 1 for the best.
MEAN_RANK = "rank/mean"

_OWN_COLUMNS = {TRIAL, SWEEP, "best", "best_step", "last", "status", "error", "checkpoint", "metric", "pareto"}
_OWN_COLUMNS |= {"diverged", "stopped_early", "checkpoint_step", "checkpoint_value"}


@dataclass(eq=False)
class Candidate:
    """One row of the leaderboard: a trial, or a group."""

    name: str
    #: The best first.
    members: list[TrialScore]
    config: FlatConfig
    sweep: str | None
    #: The columns that come from the metrics.
    figures: dict[str, Any]
    #: What it is ranked by.
    value: Any
    #: How many seeds that most others ran have no trial here.
    absent: int = 0
    #: The columns that count its trials, or for one trial its flags.
    flags: dict[str, Any] = field(default_factory=dict)
    #: Whether it comes after the configs that were tested: it has one seed, or was not rerun in a confirmation.
    is_untested: bool = False

    @property
    def ranked(self) -> list[TrialScore]:
        """The members that have a finite value, and have not failed."""
        return [member for member in self.members if member.is_ranked]

    @property
    def is_ranked(self) -> bool:
        return any(member.is_ranked for member in self.members)

    @property
    def status(self) -> str:
        """The status that all its trials share, or how many have each."""
        trials = [member.trial for member in self.members]
        return trials[0].status if len({trial.status for trial in trials}) == 1 else status_counts(trials)

    @property
    def error(self) -> str | None:
        """Of a group, only the errors that cost it a seed."""
        trials = [member.trial for member in self.members]
        errors = (t.error for t in trials if len(trials) == 1 or t.status == FAILED or t.results is None)
        return "; ".join(dict.fromkeys(filter(None, errors))) or None


class Leaderboard:
    def __init__(
        self, scores: Sequence[TrialScore], criterion: Criterion, grouping: Grouping, confirmation: Confirmation | None
    ) -> None:
        self._confirmation = confirmation
        self._criterion, self._scores, self._grouping = criterion, scores, grouping
        self._has_sweeps = len({score.trial.sweep for score in scores}) > 1
        ranking = sorted(scores, key=self._trial_order)
        #: The column of each metric but the first. A stale one was logged at another step, which gets a column too.
        self.further = {name: unused_name(name, {*_OWN_COLUMNS, criterion.column}) for name in criterion.metrics[1:]}
        self._stale = {name for score in scores for name, (_, step) in score.further.items() if step != score.step}
        self._tasks = list(grouping.by_task(scores))
        self._ranks = self._ranks_within_tasks() if grouping.has_tasks else {}
        if grouping:
            places = {score.trial: place for place, score in enumerate(ranking)}
            groups = grouping.groups
            members = [[ranking[at] for at in sorted(map(places.__getitem__, group.members))] for group in groups]
            self.rows = list(map(self._group_row, groups, members))
            self._mark_untested()
            self.rows.sort(key=self._group_order)
            if not confirmation:  # There, a config that is behind gets no more seeds.
                self._count_absent_seeds()
        else:
            self.rows = list(map(self._trial_row, ranking))
        if not self.rows:
            raise ValueError("There is nothing to combine: Tune has replaced every one of these trials.")
        if len(criterion.modes) > 1:
            self._mark_pareto_front()
        self.keys = ShownKeys([row.members[0].trial for row in self.rows], [row.config for row in self.rows])
        self.winner = self.rows[0] if self.rows[0].is_ranked else None
        self._found: dict[TrialScore, Checkpoint | None] = {}

    def _trial_order(self, score: TrialScore) -> tuple[Any, ...]:
        """The best first. After those come failed trials, trials without a value, and replaced trials."""
        has_value, trial = is_finite(score.value), score.trial
        place = self._criterion.sign * score.value if has_value else 0
        return trial.status == REPLACED, not has_value, not trial.is_sound, score.value is None, place

    def _group_order(self, row: Candidate) -> tuple[Any, ...]:
        """Groups with fewer NaN or infinite seeds come first, since those are worse than any number. Then by mean."""
        if not row.is_ranked:
            return (True,)
        valued = sum(member.trial.is_sound and member.value is not None for member in row.members)
        mean = sample_of([member.value for member in row.ranked]).mean
        is_dropped = bool(self._confirmation and row.name in self._confirmation.dropped)
        place = -row.value if self._ranks else self._criterion.sign * mean
        return False, row.is_untested, is_dropped, 1 - len(row.ranked) / valued, place

    def _mark_untested(self) -> None:
        """One seed may be luck, so it does not displace a mean of several."""
        grouping, not_rerun = self._grouping, self._confirmation.not_rerun if self._confirmation else ()
        seeds = [seed for row in self.rows for seed in {grouping.seed_of(member.trial) for member in row.members}]
        # A random search draws some configs twice by chance. That is no reason to prefer them.
        are_seeds_shared = any(map(is_seed, grouping.keys)) and len(set(seeds)) < len(seeds)
        is_planned = are_seeds_shared or self._has_sweeps or not grouping.is_automatic
        has_replicated = is_planned and any(row.figures["count"] > 1 for row in self.rows)
        for row in self.rows:
            tasks = grouping.by_task([member for member in row.members if member.left_out != "repeat"])
            has_one_seed = all(len(runs) == 1 for runs in tasks.values())
            row.is_untested = row.is_ranked and (row.name in not_rerun or (has_replicated and has_one_seed))

    def _ranks_within_tasks(self) -> dict[TrialScore, float]:
        """From 0 for the worst run of a task to 1 for the best."""
        ranks: dict[TrialScore, float] = {}
        for runs in self._grouping.by_task(score for score in self._scores if score.is_ranked).values():
            costs = self._criterion.sign * np.array(sample_of([score.value for score in runs]).values)
            shares = 0.5 - ranks_of(costs) / 2 * len(runs) / max(len(runs) - 1, 1)
            ranks.update(zip(runs, shares.tolist(), strict=True))
        return ranks

    def _trial_row(self, score: TrialScore) -> Candidate:
        trial = score.trial
        value = None if self._criterion.kind == "reach" and not is_finite(score.value) else score.value
        figures = {"best": score.best, "best_step": score.best_step, "last": score.last, self._criterion.column: value}
        for name, column in self.further.items():
            beside, step = score.further.get(name, (None, None))
            figures |= {column: beside} | ({f"{column}_step": step} if name in self._stale else {})
        flags = {"diverged": score.diverged, "stopped_early": trial.stopped_early}
        sweep = trial.sweep if self._has_sweeps else None
        return Candidate(trial.name, [score], score.config, sweep, figures, value, flags=flags)

    def _group_row(self, group: Group, members: list[TrialScore]) -> Candidate:
        sound = [member for member in members if member.trial.is_sound and not member.left_out]
        counted, column = counted_members(members, self._criterion), self._criterion.column
        if self._grouping.has_tasks:  # A mean over tasks of different scales would be that of the largest.
            tasks = self._grouping.by_task([member for member in members if member.is_ranked])
            ranks = [sample_of([self._ranks[run] for run in runs]).mean for runs in tasks.values()]
            figures = {MEAN_RANK: sample_of(ranks).mean}
            for task in self._tasks:
                figures[f"{column}/{task}"] = sample_of([run.value for run in tasks.get(task, ())]).mean
            value, count = figures[MEAN_RANK], max(map(len, tasks.values()), default=0)
        else:
            figures = self._spread("best", [member.best for member in sound])
            figures["best_step/mean"] = sample_of([member.best_step for member in sound]).mean
            figures |= self._spread("last", [member.last for member in sound])
            figures |= self._spread(column, [member.value for member in counted])
            value, count = figures[f"{column}/mean"], len(counted)
        for name, title in self.further.items():
            found = [member.further[name] for member in sound if name in member.further]
            figures |= self._spread(title, [value for value, _ in found], name)
            if name in self._stale:
                figures[f"{title}_step/mean"] = sample_of([step for _, step in found]).mean
        figures |= {"count": count, "failed": sum(not member.trial.is_sound for member in members)}
        if self._criterion.kind == "reach":
            figures["reached"] = sum(member.is_ranked for member in sound)
        flags = {
            "diverged": sum(member.diverged for member in sound),
            "stopped_early": sum(member.trial.stopped_early for member in sound),
        }
        return Candidate(group.name, members, group.config, group.sweep, figures, value, flags=flags)

    def _spread(self, name: str, values: Sequence[Any], metric: str | None = None) -> dict[str, Any]:
        sample = sample_of(values)
        ends = sample.mean - sample.margin, sample.mean + sample.margin
        low, high = self._criterion.interval(*ends, metric, is_of_steps=name == "reach")
        return {f"{name}/mean": sample.mean, f"{name}/std": sample.std, f"{name}/ci_low": low, f"{name}/ci_high": high}

    def _count_absent_seeds(self) -> None:
        """Set each row's ``absent``. That can be known only if the configs share their seeds, as in a grid."""
        seeds = [{self._grouping.seed_of(member.trial) for member in row.members} for row in self.rows]
        uses = Counter(seed for own in seeds for seed in own)
        usual = {seed for seed in max(seeds, key=len, default=()) if uses[seed] > (len(seeds) - 1) / 2}
        for row, own in zip(self.rows, seeds, strict=True):
            row.absent = len(usual - own) if own <= usual else 0

    def _mark_pareto_front(self) -> None:
        """Flag the rows that are not dominated: no other row is as good in every metric and better in one."""
        further = [sign_of(self._criterion.modes[name]) for name in self.further]
        signs = [-1 if self._ranks else self._criterion.sign, *further]
        values = [[row.value if row.is_ranked else None, *self.further_values(row)] for row in self.rows]
        costs = np.array([floats_of(column_of(column)) for column in zip(*values, strict=True)]).T * signs
        known = costs[np.isfinite(costs).all(axis=1)]
        for row, own in zip(self.rows, costs, strict=True):
            is_beaten = ((known <= own).all(axis=1) & (known < own).any(axis=1)).any()
            row.flags["pareto"] = bool(np.isfinite(own).all() and not is_beaten)

    def further_values(self, row: Candidate) -> list[Any]:
        return [row.figures.get(f"{title}/mean" if self._grouping else title) for title in self.further.values()]

    def checkpoints(self, rows: Sequence[Candidate]) -> list[Checkpoint | None]:
        """Each row's best-scoring checkpoint that still exists. In a bucket, that takes a request for each trial."""
        if self._ranks:  # A config has a checkpoint for each task, so no single one stands for it.
            return [None] * len(rows)
        due = [member for row in rows for member in row.ranked or row.members[:1] if member not in self._found]
        self._found.update(zip(due, existing(member.checkpoints for member in due), strict=True))
        sign, chosen = sign_of(self._criterion.mode), []
        for row in rows:
            found = [one for member in row.ranked or row.members[:1] if (one := self._found[member])]
            found = [one if one.step is not None else self._with_donors_score(one) for one in found]
            chosen.append(min(found, key=lambda one: (one.value is None, sign * (one.value or 0)), default=None))
        return chosen

    def _with_donors_score(self, checkpoint: Checkpoint) -> Checkpoint:
        """Fill in the step and value of a checkpoint that a PBT trial took over, from the trial that saved it."""
        owners = (score for score in self._scores if score.trial.folder == checkpoint.folder.parent)
        saved = (one for owner in owners for one in owner.checkpoints.saved if one.folder == checkpoint.folder)
        return next(saved, checkpoint)

    def table_for_a_file(self, top: int | None = None) -> pa.Table:
        """`table` with a column ``metric``, since a file has no other place to name the metric."""
        table = self.table(top)
        return table.append_column("metric", pa.repeat(self._criterion.metric, table.num_rows))

    def table(self, top: int | None = None) -> pa.Table:
        rows, cells = self.rows[:top], []
        has_errors = any(row.error for row in rows)
        for row, checkpoint in zip(rows, self.checkpoints(rows), strict=True):
            own = {TRIAL: row.name, **({SWEEP: row.sweep} if row.sweep else {}), **row.figures, "status": row.status}
            folder, step, value = checkpoint or (None, None, None)
            own |= {"checkpoint": folder and str(folder), "checkpoint_step": step, "checkpoint_value": value}
            own |= row.flags | {key: row.config.get(key) for key in self.keys.all}
            cells.append(own | ({"error": row.error} if has_errors else {}))
        return table_of(own.items() for own in cells)


def counted_members(members: Sequence[TrialScore], criterion: Criterion) -> list[TrialScore]:
    """The seeds that go into a mean. One that never reached the target stays in it, and makes it infinite."""
    is_reach = criterion.kind == "reach"
    return [one for one in members if one.is_ranked or (is_reach and one.trial.is_sound and one.value is not None)]
