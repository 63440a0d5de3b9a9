"""Decide once which trials belong together, how they rank, and what may be said of the leader."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy, deepcopy
from functools import cached_property
from typing import Any, NamedTuple

from tune_loggers.analysis.importance import Importance, importance
from tune_loggers.analysis.leaderboard import Candidate, Leaderboard
from tune_loggers.analysis.names import short_names, totals
from tune_loggers.analysis.scores import Criterion, TrialScore
from tune_loggers.analysis.seeds import SWEEP, Combining, Grouping, Keys, as_keys
from tune_loggers.analysis.text import counted, figure, in_words, listed
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.verdict import Verdict
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import CONFIG_PREFIX, STEP
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.formats.record import FAILED, PAUSED, RUNNING
from tune_loggers.reading.checkpoints import Checkpoint
from tune_loggers.reading.experiment import PENDING
from tune_loggers.reading.statuses import FlatConfig, TrialInfo

_MAX_LABEL = 120


class Caveat(NamedTuple):
    text: str
    #: The names of the trials that it speaks of.
    trials: Sequence[str] = ()


class Ranking:
    """The leaderboard, verdict and caveats. `Sweep`, the commands, the workbook and the report only present them.

    Nothing is read until one of these is used.
    """

    def __init__(self, reader: TrialReader, combining: Combining) -> None:
        self.reader, self.combining = reader, combining

    def with_goal(self) -> Ranking:
        """Itself, if it has a metric and a mode. Without a mode the rows are only in the order of their last values."""
        self.reader.require_goal()
        return self

    @cached_property
    def _scored(self) -> tuple[Criterion, list[TrialScore]]:
        """Both are copies, since an auc depends on which trials are ranked together."""
        criterion = copy(self.reader.require_goal(needs_mode=False))
        self.reader.read()
        self.reader.require_metrics(is_ranking=True)
        scores = [
            copy(score)
            for score in self.reader.scores.values()
            # A sub-run that logged only other metrics takes no part.
            if not score.trial.part or any(curve.steps.size for curve in score.curves.values())
        ]
        if criterion.kind == "auc":
            criterion.set_aucs(scores)
        return criterion, scores

    @property
    def criterion(self) -> Criterion:
        return self._scored[0]

    @property
    def scores(self) -> list[TrialScore]:
        return self._scored[1]

    @property
    def trials(self) -> list[TrialInfo]:
        return [score.trial for score in self.scores]

    @cached_property
    def short_names(self) -> dict[str, str]:
        return short_names(self.trials)

    @cached_property
    def grouping(self) -> Grouping:
        return Grouping(self.trials, self.combining)

    @cached_property
    def board(self) -> Leaderboard:
        return Leaderboard(self.scores, self.criterion, self.grouping)

    def regrouped(self, **changes: Any) -> Ranking:
        """The same trials, combined in another way."""
        return Ranking(self.reader, self.combining._replace(**changes))

    def where(self, where: Where) -> Ranking:
        return Ranking(self.reader.where(where), self.combining)

    def top(self, count: int) -> Ranking:
        """The first rows. They keep the verdict and the caveats, which are about all rows."""
        verdict, caveats, fewer = self.verdict, self.caveats, copy(self)
        fewer.verdict, fewer.caveats, fewer.board = verdict, caveats, copy(self.board)
        fewer.board.rows = self.board.rows[:count]
        fewer._scored = self.criterion, [member for row in fewer.board.rows for member in row.members]
        fewer.reader = self.reader.only(set(fewer.trials))
        vars(fewer).pop("importance", None)
        return fewer

    @cached_property
    def verdict(self) -> Verdict:
        return self.verdict_among(self.board.rows)

    def verdict_among(self, rows: Sequence[Candidate]) -> Verdict:
        return Verdict(rows, self.criterion, self.grouping, self.name_of)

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
        if self.grouping:
            return row.name
        (score,), name = row.members, self.short_names[row.name]
        label = self.board.keys.label(score.trial, row.config)
        is_useful = label and len(label) <= _MAX_LABEL and not score.has_exploits  # Under PBT it had many configs.
        return f"{label} (trial {name})" if is_useful else f"Trial {name}"

    @property
    def totals(self) -> str:
        """How many trials have each status, and how many diverged or were stopped early."""
        flags = {"diverged": [s.diverged for s in self.scores], "stopped early": [t.stopped_early for t in self.trials]}
        marked = in_words([f"{sum(own):,} {name}" for name, own in flags.items() if any(own)])
        return totals(self.trials) + (f"; of those, {marked}." if marked else ".")

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The winner's best one."""
        return self.board.checkpoints([self.board.winner])[0] if self.board.winner else None

    @property
    def best_config(self) -> dict[str, Any] | None:
        return deepcopy(self.board.winner.members[0].nested_config) if self.board.winner else None

    @property
    def checkpoint_text(self) -> str | None:
        if self.checkpoint is None:
            return None
        folder, step, value = self.checkpoint
        facts = [f"{self.criterion.metric} {figure(value)}"] * (value is not None)
        facts += [f"at step {figure(step)}"] * (step is not None)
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

    @property
    def _step_keys(self) -> list[str]:
        drawn = (score for score in self.scores if any(curve.steps.size for curve in score.curves.values()))
        return list(dict.fromkeys(score.step_key or STEP for score in drawn))

    @cached_property
    def x_label(self) -> str:
        """The name of the x axis, such as ``training_iteration``."""
        if len(keys := self._step_keys) > 1:
            log.warning("%s", _different_axes(keys))
        return " or ".join(keys) or STEP

    @cached_property
    def caveats(self) -> list[Caveat]:
        """What to doubt. A healthy sweep has none."""
        return [*self.caveats_of_the_trials, *self._caveats_of_the_leader()]

    @cached_property
    def caveats_of_the_trials(self) -> list[Caveat]:
        """The caveats that do not depend on which row leads."""
        files = self.reader.files
        return [
            *self._lost_trials(),
            *(Caveat(text, list(names)) for text, names in files.problems()),
            *map(Caveat, filter(None, [self.reader.shared_directories(), *self.grouping.caveats])),
            *self._incomparable_steps(),
        ]

    def _about(self, scores: Sequence[TrialScore], what: str, consequence: str = "") -> Iterator[Caveat]:
        if scores:
            names = [score.trial.name for score in scores]
            shown = listed([self.short_names[name] for name in names])
            yield Caveat(f"{len(names):,} of {counted(len(self.scores), 'trial')} {what}: {shown}.{consequence}", names)

    def _lost_trials(self) -> Iterator[Caveat]:
        sound, metric = [score for score in self.scores if score.trial.is_sound], self.criterion.metric
        left_out = " The means leave that out." if self.grouping else ""
        yield from self._about([score for score in self.scores if score.trial.status == FAILED], "failed", left_out)
        diverged = [score for score in sound if score.diverged]
        what = f"diverged, with NaN or infinity for {metric}"
        yield from self._about(
            [s for s in diverged if s.is_ranked], what, " The finite values before that still count."
        )
        consequence = " Their configs rank after the others, by the mean of their remaining seeds."
        if not self.grouping or self.criterion.kind == "reach":
            consequence = ""
        what = f"diverged and ended in NaN or infinity, with no value of {metric} to rank by"
        if self.criterion.kind == "best":  # It had no finite value at all, so it counts like a failed trial.
            consequence = left_out
        yield from self._about([s for s in diverged if not s.is_ranked], what, consequence)
        live = [score for score in sound if score.trial.status in (RUNNING, PAUSED, PENDING)]
        yield from self._about(live, "had not ended", " The ranking may still change.")
        rest = [s for s in sound if not (s.is_ranked or s.diverged or s.trial.status in (RUNNING, PAUSED, PENDING))]
        rest = [score for score in rest if score.trial.results is not None]  # The reader names the unreadable ones.
        unreached = [score for score in rest if self.criterion.kind == "reach" and score.value is not None]
        yield from self._about(unreached, "never reached the target", " That ranks last.")
        until = "" if self.reader.at is None else f" up to step {figure(self.reader.at)}"
        yield from self._about([s for s in rest if s not in unreached], f"had no number for {metric}{until}", left_out)
        if short := [row for row in self.board.rows if row.absent]:
            names = listed([f"{row.name} ({row.absent})" for row in short])
            yield Caveat(f"Seeds that the other configs ran are missing from {names}.")

    def _incomparable_steps(self) -> Iterator[Caveat]:
        """Caveats for trials whose steps are not comparable."""
        if len(self._step_keys) > 1:
            yield Caveat(_different_axes(self._step_keys))
        if shared := self.criterion.shared_steps:
            longest = max(score.curves[self.criterion.metric].steps.max(initial=0) for score in self.scores)
            if shared[1] - shared[0] < (longest - shared[0]) / 2:
                advice = "--where 'step>=N' leaves the short ones out"
                yield Caveat(
                    f"The trials share only the steps up to {figure(shared[1])}, of {figure(longest.item())}; {advice}."
                )

    def _better_checkpoint(self) -> Iterator[Caveat]:
        """A caveat if the winner saved no checkpoint while it was good, so that another trial's is better."""
        if self.grouping or self.criterion.kind != "best" or not self.checkpoint or self.checkpoint.value is None:
            return
        sign, own = self.criterion.sign, self.checkpoint.value
        rows = [row for row in self.board.rows if row.is_ranked and sign * row.value < sign * own]
        found = [
            (one, row)
            for one, row in zip(self.board.checkpoints(rows), rows, strict=True)
            if one and one.value is not None
        ]
        best, row = min(found, key=lambda pair: sign * pair[0].value, default=(self.checkpoint, None))
        if row and sign * best.value < sign * own:
            scores = f"{figure(best.value)}, against the winner's {figure(own)}"
            yield Caveat(f"Another trial has a better checkpoint ({scores}): {best.folder}", [row.name])

    def _caveats_of_the_leader(self) -> Iterator[Caveat]:
        if self.criterion.mode and (unfair := self.verdict.unfair):
            names = listed([f"{self.name_of(match.rival)} (--at {figure(match.fair_step)})" for match in unfair])
            trials = [member.trial.name for match in unfair for member in match.rival.members]
            yield Caveat(f"The budgets differ, and with as many steps as the leader these might win: {names}.", trials)
        if self.criterion.mode and not self.grouping and (failed := self.verdict.better_but_failed):
            names = listed([f"{self.short_names[row.name]} ({figure(row.value)})" for row in failed])
            yield Caveat(f"These did better than the leader before they failed: {names}.", [row.name for row in failed])
        yield from self._better_checkpoint()
        for name in self.criterion.metrics[1:] if self.board.winner else ():
            members = self.board.winner.ranked if self.board.winner else []
            if stale := [m for m in members if name in m.further and m.further[name][1] != m.step]:
                step, own = figure(stale[0].further[name][1]), figure(stale[0].step)
                text = f"The leader's {name} is of step {step}, since none was logged at step {own}, where it won."
                yield Caveat(text, [member.trial.name for member in stale])


def _different_axes(keys: Sequence[str]) -> str:
    return f"The trials' steps count different things ({', '.join(keys)}); --x chooses one for all."
