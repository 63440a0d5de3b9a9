"""Decide once which trials belong together, how they rank, and what may be said of the leader."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, cast

from tune_loggers.analysis.comparable import (
    Confirmation,
    mark_those_cut_short,
    one_of_each_trial,
    prepare_seeds,
    separate_fresh_seeds,
)
from tune_loggers.analysis.importance import Importance, by_effect_on_rank, importance
from tune_loggers.analysis.leaderboard import Candidate, Leaderboard
from tune_loggers.analysis.names import label, short_names, totals
from tune_loggers.analysis.scores import Criterion, TrialScore
from tune_loggers.analysis.seeds import SWEEP, Combining, Grouping, Keys, as_keys, is_seed, varying_keys
from tune_loggers.analysis.statistics import LEVEL
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.verdict import (
    Caveat,
    Verdict,
    caveats_for_the_verdict,
    caveats_of_the_leader,
    caveats_of_the_trials,
    different_axes,
)
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import CONFIG_PREFIX, STEP, TRIAL
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, figure, listed
from tune_loggers.reading.checkpoints import Checkpoint
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.statuses import TrialInfo

_MAX_LABEL, _FEW_KEYS, _KEYS_NAMED = 120, 4, 3


class _Scored(NamedTuple):
    criterion: Criterion
    scores: list[TrialScore]
    grouping: Grouping
    confirmation: Confirmation | None


def _prepared(
    criterion: Criterion, scores: list[TrialScore], combining: Combining, confirmation: Confirmation | None = None
) -> _Scored:
    """Group the trials, and fill in what depends on all of them. That changes the criterion and the scores."""
    criterion.fit_to(scores)
    grouping = Grouping([score.trial for score in scores], combining, any(score.has_exploits for score in scores))
    mark_those_cut_short(scores, grouping)
    if grouping:
        confirmation = confirmation or separate_fresh_seeds(scores, criterion, grouping)
        prepare_seeds(scores, criterion, grouping)
    return _Scored(criterion, scores, grouping, confirmation)


class Ranking:
    """The leaderboard, verdict and caveats. `Sweep`, the commands, the workbook and the report only present them.

    Nothing is read until one of these is used.
    """

    def __init__(self, reader: TrialReader, combining: Combining) -> None:
        self.reader, self.combining = reader, combining
        self._are_distinct: dict[tuple[str, ...], bool] = {}

    @classmethod
    def of_scores(
        cls,
        criterion: Criterion,
        scores: list[TrialScore],
        combining: Combining,
        confirmation: Confirmation | None = None,
    ) -> Ranking:
        """Rank scores that did not come from one `TrialReader`. There are then no files, and so no caveats."""
        ranking = cls(cast(TrialReader, None), combining)
        ranking._scored = _prepared(criterion, scores, combining, confirmation)
        return ranking

    def with_goal(self) -> Ranking:
        """This ranking, after checking that it has a metric and a mode. Without those, nothing can win."""
        self.reader.require_goal()
        return self

    @cached_property
    def _scored(self) -> _Scored:
        """Read and score the trials. It works on copies, since a score depends on which trials are ranked together."""
        criterion = copy(self.reader.require_goal(needs_mode=False))
        self.reader.read()
        self.reader.require_metrics(is_ranking=True)
        scores = [copy(score) for score in one_of_each_trial(self.reader.scores, criterion)]
        # Whoever asks about excluded trials alone gets an answer, which begins by saying so.
        included = [score for score in scores if not score.trial.excluded] or scores
        return _prepared(criterion, included, self.combining)

    @property
    def criterion(self) -> Criterion:
        return self._scored.criterion

    @property
    def scores(self) -> list[TrialScore]:
        return self._scored.scores

    @property
    def trials(self) -> list[TrialInfo]:
        return [score.trial for score in self.scores]

    @cached_property
    def short_names(self) -> dict[str, str]:
        return short_names(self.trials)

    @property
    def grouping(self) -> Grouping:
        return self._scored.grouping

    @property
    def confirmation(self) -> Confirmation | None:
        return self._scored.confirmation

    @cached_property
    def board(self) -> Leaderboard:
        return Leaderboard(self.scores, self.criterion, self.grouping, self.confirmation)

    def regrouped(self, **changes: Any) -> Ranking:
        """The same trials, combined in another way."""
        return Ranking(self.reader, self.combining._replace(**changes))

    def with_seeds_combined(self) -> Ranking:
        """A ranking with a row for each config, even if the user asked for a row for each trial."""
        return self.regrouped(over=None) if self.combining.over == [] else self

    def by_task(self) -> Ranking:
        """A ranking with a row for each config on each task, whose values can be averaged and drawn."""
        if not self.grouping.has_tasks:
            return self
        seeds = [key for key in self.grouping.keys if key not in self.grouping.task_keys]
        return self.regrouped(over=seeds or [TRIAL], across=())

    def where(self, where: Where) -> Ranking:
        return Ranking(self.reader.where(where), self.combining)

    def top(self, count: int) -> Ranking:
        """The first rows. They keep the verdict and the caveats, which are about all rows."""
        decided = self.verdict, self.caveats
        fewer = copy(self)
        (fewer.verdict, fewer.caveats), fewer.board = decided, copy(self.board)
        fewer.board.rows = self.board.rows[:count]
        fewer._scored = self._scored._replace(scores=[member for row in fewer.board.rows for member in row.members])
        fewer.reader = self.reader.only(set(fewer.trials))
        vars(fewer).pop("importance", None)
        return fewer

    @cached_property
    def verdict(self) -> Verdict:
        verdict = self.verdict_among(self.board.rows)
        if self.criterion.mode and self.board.winner:
            verdict.text = " ".join([verdict.text, *caveats_for_the_verdict(self, self.board.winner)])
        if reasons := list(dict.fromkeys(filter(None, (trial.exclusion for trial in self.trials)))):
            verdict.text = f"A note excludes all of these trials ({listed(reasons)}). Among them: {verdict.text}"
        return verdict

    def verdict_among(self, rows: Sequence[Candidate], comparisons: int = 1) -> Verdict:
        """The significance level is divided by the number of ``comparisons`` (Bonferroni's correction)."""
        level = (self.confirmation.level if self.confirmation else LEVEL) / comparisons
        return Verdict(rows, self.criterion, self.grouping, self.name_of, level, self.confirmation)

    def values_of(self, row: Candidate) -> FlatConfig:
        """A row's config, and its sweep where there are several that are kept apart."""
        return row.config | ({SWEEP: row.sweep} if row.sweep else {})

    def config_keys(self, names: Keys, argument: str) -> list[str]:
        """The keys of `values_of` that an argument names."""
        known = {key.removeprefix(CONFIG_PREFIX): key for row in self.board.rows for key in self.values_of(row)}
        keys = []
        for given in as_keys(names):
            name = given if given in known else given.removeprefix(CONFIG_PREFIX)
            if CONFIG_PREFIX + name in self.grouping.ignored:
                raise ValueError(f"{given!r} is averaged over, so it cannot be in {argument!r} too.")
            if name not in known:
                raise ValueError(f"No trial has the config key {given!r}.{suggestion(name, known)}")
            keys.append(known[name])
        return keys

    def name_of(self, row: Candidate) -> str:
        """A row's name in a sentence."""
        keys = self.board.keys.of(row.members[0].trial)
        whole = label(row.config, keys)
        if self.grouping:
            return row.name.replace(whole, self._short_label(row, keys)) if len(keys) > _FEW_KEYS else row.name
        text, name = self._short_label(row, keys) if len(keys) > _FEW_KEYS else whole, self.short_names[row.name]
        # PBT gives a trial many configs, so no one of them names it.
        is_useful = text and len(text) <= 2 * _MAX_LABEL and not row.members[0].has_exploits
        return f"{text} (trial {name})" if is_useful else f"Trial {name}"

    @cached_property
    def keys_by_effect(self) -> list[str]:
        """The config columns that vary. Where they are many, those that seem to decide the ranking come first."""
        keys, rows = self.board.keys.all, self.board.rows
        columns = {key: [row.config.get(key) for row in rows] for key in keys}
        return by_effect_on_rank(columns, len(rows)) if len(keys) > _FEW_KEYS else keys

    def _short_label(self, row: Candidate, keys: Sequence[str]) -> str:
        """A label with the important keys first. If it is too long, it ends once its keys tell all configs apart."""
        keys = [key for key in self.keys_by_effect if key in keys and key in row.config]
        if len(whole := label(row.config, keys)) <= _MAX_LABEL:
            return whole
        count = next((n for n in range(_KEYS_NAMED, len(keys)) if self._tells_apart(tuple(keys[:n]))), len(keys))
        more = f" and {counted(len(keys) - count, 'more setting')}" if count < len(keys) else ""
        return label(row.config, keys[:count]) + more

    def _tells_apart(self, keys: tuple[str, ...]) -> bool:
        """Whether these keys give each row a label of its own. A single trial's label has its name, so any will do."""
        if self.grouping and keys not in self._are_distinct:
            labels = {(row.sweep, label(row.config, keys)) for row in self.board.rows}
            self._are_distinct[keys] = len(labels) == len(self.board.rows)
        return self._are_distinct.get(keys, True)

    @property
    def totals(self) -> str:
        """How many trials have each status, and how many diverged or were stopped early."""
        marks = {trial: "stopped early" for trial in self.trials if trial.stopped_early}
        marks |= {score.trial: "diverged" for score in self.scores if score.diverged and score.trial.is_sound}
        return f"{totals(self.trials, marks)}."

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The winner's best checkpoint that still exists."""
        return self.board.checkpoints([self.board.winner])[0] if self.board.winner else None

    @property
    def best_config(self) -> dict[str, Any] | None:
        return deepcopy(self.board.winner.members[0].nested_config) if self.board.winner else None

    @property
    def checkpoint_text(self) -> str | None:
        if self.checkpoint is None:
            return None
        folder, step, value = self.checkpoint
        facts = [] if value is None else [f"{self.criterion.metric} {figure(value)}"]
        facts += [] if step is None else [f"at step {figure(step)}"]
        return f"Best checkpoint: {folder}" + (f" ({' '.join(facts)})" if facts else "")

    @property
    def goal(self) -> dict[str, Any]:
        return {"metric": self.criterion.metric, "mode": self.criterion.mode}

    def answer(self) -> dict[str, Any]:
        """The verdict and all that goes with it, as plain data."""
        return {
            **self.goal,
            "verdict": self.verdict.text,
            "clear": self.verdict.is_clear,
            "contenders": [row.name for row in self.verdict.contenders],
            "caveats": [caveat.text for caveat in self.caveats],
            "winner_interval": self.verdict.interval,
        }

    def remarks(self) -> list[str]:
        """As sentences: the verdict, the caveats, and the checkpoint."""
        return [self.verdict.text, *(caveat.text for caveat in self.caveats), *filter(None, [self.checkpoint_text])]

    @cached_property
    def importance(self) -> Importance:
        return importance(self.scores, self.criterion, self.grouping)

    @cached_property
    def step_keys(self) -> list[str]:
        """What the trials' x axes count, such as ``training_iteration``."""
        drawn = (score for score in self.scores if any(curve.steps.size for curve in score.curves.values()))
        return list(dict.fromkeys(score.step_key or STEP for score in drawn))

    @cached_property
    def x_label(self) -> str:
        for caveat in different_axes(self):
            log.warning("%s", caveat.text)
        return " or ".join(self.step_keys) or STEP

    @cached_property
    def caveats(self) -> list[Caveat]:
        """Reasons to doubt the verdict. A healthy sweep has none."""
        return [*self.caveats_of_the_trials, *caveats_of_the_leader(self)]

    @cached_property
    def caveats_of_the_trials(self) -> list[Caveat]:
        """The caveats that do not depend on which row leads."""
        return list(caveats_of_the_trials(self))


def second_against_first(first: Ranking, second: Ranking) -> tuple[str, bool]:
    """Whether the second sweep's winner is better than the first's: in a few sentences, and whether that is clear."""
    if first.criterion.name != second.criterion.name:
        return "The results are not compared, since the goals differ; give --metric and --mode.", False
    sides = {"the first": first, "the second": second}
    scores = [
        replace(member, trial=replace(member.trial, sweep=side))
        for side, ranking in sides.items()
        for member in ranking.board.rows[0].members
    ]
    groupings = [ranking.grouping for ranking in sides.values()]
    seeds = [key for key in varying_keys([score.config for score in scores]) if is_seed(key)]
    over = list(dict.fromkeys([*seeds, *(key for own in groupings for key in own.keys)])) if any(groupings) else []
    across = [key for own in groupings for key in own.task_keys]
    both = Ranking.of_scores(copy(first.criterion), scores, Combining(over, across, SWEEP))
    side_of = {row: row.members[0].trial.sweep for row in both.board.rows}

    def name_of(row: Candidate) -> str:
        own = sides[side_of[row]]
        return f"{side_of[row]} ({own.name_of(own.board.rows[0])})" if len(own.board.rows) > 1 else side_of[row]

    # The best of several configs has had as many chances to be ahead by luck, unless fresh seeds have confirmed it.
    ahead = sides[side_of[both.board.rows[0]]]
    level = ahead.confirmation.level if ahead.confirmation else LEVEL / sum(row.is_ranked for row in ahead.board.rows)
    verdict = Verdict(both.board.rows, both.criterion, both.grouping, name_of, level, None)
    how = "better" if ahead is second else "worse"
    answer = f"The second is clearly {how}." if verdict.is_clear else "Neither is clearly better."
    return f"{answer} {verdict.text[0].upper()}{verdict.text[1:]}", verdict.is_clear
