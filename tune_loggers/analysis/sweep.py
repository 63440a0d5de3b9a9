"""One object answers for a sweep. Every command, the workbook and the report only present it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tune_loggers.analysis.importance import Importance, importance
from tune_loggers.analysis.leaderboard import Candidate, Leaderboard
from tune_loggers.analysis.lineage import Family, RowRange
from tune_loggers.analysis.names import counted, figure, in_words, listed, short_names, totals
from tune_loggers.analysis.scores import Metrics, Modes, TrialScore
from tune_loggers.analysis.seeds import SWEEP, Grouping, Over
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.verdict import Verdict
from tune_loggers.core.columns import CONFIG_PREFIX, STEP
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.formats.record import FAILED, PAUSED, RUNNING
from tune_loggers.reading.checkpoints import Checkpoint
from tune_loggers.reading.experiment import PENDING
from tune_loggers.reading.search import Paths
from tune_loggers.reading.statuses import Config

_MAX_LABEL = 120


class Caveat(NamedTuple):
    text: str
    #: The names of the trials that it speaks of.
    trials: Sequence[str] = ()


def read_sweep(
    path: Paths,
    metric: Metrics | None,
    mode: Modes | None,
    *,
    over: Over = None,
    by: str | None = None,
    needs_mode: bool = True,
    **reading: Any,
) -> Sweep:
    """The arguments are those of the public functions."""
    with TrialReader(path, metric, mode, goal="required" if needs_mode else "optional", **reading) as reader:
        if reader.criterion is None:
            raise ValueError(reader.why_no_goal(None, reader.recorded_goals()))
        reader.read()
        return Sweep(reader, over, by)


class Sweep:
    """Decides once what each trial scored, which trials belong together, and what may be said of the leader."""

    def __init__(self, reader: TrialReader, over: Over = None, by: str | None = None) -> None:
        """The reader must have a criterion, and have gone through its trials."""
        assert reader.criterion is not None
        reader.require_metrics(is_ranking=True)
        self.reader, self.criterion = reader, reader.criterion
        # A sub-run that is about other metrics takes no part.
        self.scores = [
            s for s in reader.scores if not s.trial.part or any(s.curves[m].steps.size for m in reader.metrics)
        ]
        self.trials = [score.trial for score in self.scores]
        if self.criterion.kind == "auc":
            self.criterion.set_aucs(self.scores)
        self.short_names = short_names(self.trials)
        self.grouping = Grouping(self.trials, over, by)
        self.board = Leaderboard(self.scores, self.criterion, self.grouping)

    @cached_property
    def verdict(self) -> Verdict:
        return self.verdict_among(self.board.rows)

    def verdict_among(self, rows: Sequence[Candidate]) -> Verdict:
        return Verdict(rows, self.criterion, self.grouping, self.name_of)

    def values_of(self, row: Candidate) -> Config:
        """A row's config, and its sweep where there are several that are kept apart."""
        return row.config | ({SWEEP: row.sweep} if row.sweep else {})

    def config_keys(self, names: str | Iterable[str] | None, argument: str) -> list[str]:
        """The keys of `values_of` that an argument names."""
        known = {key.removeprefix(CONFIG_PREFIX): key for row in self.board.rows for key in self.values_of(row)}
        keys = []
        for given in [names] if isinstance(names, str) else names or ():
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
        is_telling = label and len(label) <= _MAX_LABEL and not score.has_exploits  # Under PBT it had many configs.
        return f"{label} (trial {name})" if is_telling else f"Trial {name}"

    @property
    def totals(self) -> str:
        """The statuses, and what they hide."""
        flags = {"diverged": [s.diverged for s in self.scores], "stopped early": [t.stopped_early for t in self.trials]}
        marked = in_words([f"{sum(own):,} {name}" for name, own in flags.items() if any(own)])
        return totals(self.trials) + (f"; of those, {marked}." if marked else ".")

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The one to load."""
        return self.board.checkpoints([self.board.winner])[0] if self.board.winner else None

    @property
    def checkpoint_text(self) -> str | None:
        if self.checkpoint is None:
            return None
        folder, step, value = self.checkpoint
        facts = [f"{self.criterion.metric} {figure(value)}"] * (value is not None)
        facts += [f"at step {figure(step)}"] * (step is not None)
        return f"Best checkpoint: {folder}" + (f" ({' '.join(facts)})" if facts else "")

    def answer(self) -> dict[str, Any]:
        """As plain data."""
        return {
            "metric": self.criterion.metric,
            "mode": self.criterion.mode,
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
        """What the steps count."""
        if len(keys := self._step_keys) > 1:
            log.warning("%s", _different_axes(keys))
        return " or ".join(keys) or STEP

    def winning_lineage(self, family: Family) -> list[RowRange]:
        """Under PBT, it ends at the `checkpoint`."""
        if self.board.winner is None:
            return []
        score = self.board.winner.members[0]
        is_pbt = any(one.has_exploits for one in self.scores) or family.trials[score.trial.name].run.under_pbt
        return family.winning_lineage(score, self.criterion, self.checkpoint if is_pbt else None, self.reader.at)

    @cached_property
    def caveats(self) -> list[Caveat]:
        """What to doubt. A healthy sweep has none."""
        return [*self.caveats_of_the_trials, *self._caveats_of_the_leader()]

    @cached_property
    def caveats_of_the_trials(self) -> list[Caveat]:
        """Those that hold whichever trials are compared."""
        files = self.reader.files
        return [
            *self._lost_trials(),
            *(Caveat(text, list(names)) for text, names in files.problems()),
            *map(Caveat, filter(None, [self.reader.shared_directories(), *self.grouping.caveats])),
            *self._unequal_terms(),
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

    def _unequal_terms(self) -> Iterator[Caveat]:
        """Where like is not compared with like."""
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
        """The winner may have saved none of its good weights."""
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
