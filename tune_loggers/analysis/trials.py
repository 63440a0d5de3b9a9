"""Go through every trial under a path, with or without results. Each answer starts here."""

from __future__ import annotations

import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from tune_loggers.analysis.goals import choices_of, criterion_for
from tune_loggers.analysis.names import counted, listed, metric_suggestion, prominence, short_names
from tune_loggers.analysis.scores import Criterion, Metrics, Modes, TrialScore
from tune_loggers.analysis.where import Filter, Where
from tune_loggers.core.columns import STEP, Wanted, everything, nothing, numeric_metrics
from tune_loggers.core.problems import log
from tune_loggers.reading.checkpoints import CHECKPOINT_COLUMN
from tune_loggers.reading.description import Goal, goal_in
from tune_loggers.reading.experiment import flat_config
from tune_loggers.reading.reader import Reader
from tune_loggers.reading.search import REQUESTS_AT_ONCE, Paths, as_list
from tune_loggers.reading.statuses import STATUS_COLUMNS, Statuses, TrialInfo
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial
from tune_loggers.storage.location import locate
from tune_loggers.storage.paths import local_path

if TYPE_CHECKING:
    from typing_extensions import Self

_MAX_ERRORS_NAMED = 10
_GOALS_SAMPLED = 32


class Found(NamedTuple):
    info: TrialInfo
    #: None for a trial without results.
    trial: Trial | None
    #: None unless there is a criterion.
    score: TrialScore | None


class TrialReader:
    """Iterate over it inside a ``with`` block, whose end says what the files lacked.

    ``columns`` tells which columns to read besides the metrics, and ``curves`` which to keep in the scores too. Under
    ``may_be_empty``, it is an answer and not a mistake if no trial meets the conditions. ``goal`` says whether
    the recorded one fills in ``metric`` and ``mode``, and whether it is a mistake if they are still open then. The
    other arguments are those of the public functions.
    """

    def __init__(
        self,
        path: Paths,
        metric: Metrics | None = None,
        mode: Modes | None = None,
        *,
        goal: Literal["required", "optional", "unused"] = "unused",
        rank_by: str = "best",
        at: float | None = None,
        columns: Wanted = nothing,
        curves: Wanted = nothing,
        where: Where = None,
        all_rows: bool = False,
        step_key: str | None = None,
        wall_time: bool = False,
        filesystem: Any = None,
        strict: bool = False,
        progress: bool = False,
        may_be_empty: bool = False,
    ) -> None:
        def is_wanted(name: str) -> bool:
            is_needed = name in STATUS_COLUMNS or name == CHECKPOINT_COLUMN or self.filter.needs(name)
            return is_needed or name in self.metrics or columns(name) or curves(name)

        if at is not None and (isinstance(at, (bool, str)) or not at >= 0):
            raise ValueError(f"'at' must be a step, such as 1000, not {at!r}.")
        self.paths, self.at, self.step_key, self.filesystem = as_list(path), at, step_key, filesystem
        self.filter = Filter(where)
        options: dict[str, Any] = {"step_key": step_key, "wall_time": wall_time, "filesystem": filesystem}
        self.files = Reader(self.paths, all_rows=all_rows, columns=is_wanted, **options)
        self._roots = [_root(given, filesystem) for given in self.paths]
        self._statuses = Statuses()
        self.criterion = self._criterion(metric, mode, rank_by, goal)
        self.metrics = self.criterion.metrics if self.criterion else []
        self.filter.has_metric = bool(self.criterion)
        # A trial need not have logged a metric yet that nobody has asked for.
        self._needs_metrics = bool(metric) or goal == "required"
        self._curves, self._strict, self._progress, self._may_be_empty = curves, strict, progress, may_be_empty
        #: By sweep, the highest step and count of results among its trials.
        self._longest: dict[str, tuple[float, int]] = {}
        self._known_scores: dict[TrialInfo, TrialScore] = {}
        #: All trials that were found; those that met the conditions; and their scores.
        self.unfiltered: list[TrialInfo] = []
        self.trials: list[TrialInfo] = []
        self.scores: list[TrialScore] = []

    def _criterion(self, metric: Metrics | None, mode: Modes | None, rank_by: str, goal: str) -> Criterion | None:
        uses_record = not (metric and mode) and (goal != "unused" or self.filter.is_about_a_score)
        goals = self.recorded_goals(None if goal == "required" else _GOALS_SAMPLED) if uses_record else {}
        criterion = criterion_for(metric, mode, rank_by, goals)
        if criterion and (not metric or (criterion.mode and not mode)):
            log.info("Going by the recorded goal: %s.", Goal(tuple(criterion.metrics), tuple(criterion.modes.values())))
        if goal == "required" and not (criterion and criterion.mode):
            raise ValueError(self.why_no_goal(criterion, goals))
        if mode and not criterion:
            raise ValueError("--mode needs a --metric.")
        return criterion

    def recorded_goals(self, sample: int | None = None) -> dict[str, Goal]:
        """By trial name. With ``sample``, of only about so many trials."""
        runs = self.files.runs[:: len(self.files.runs) // sample + 1 if sample else 1]
        with ThreadPoolExecutor(REQUESTS_AT_ONCE if runs[0].filesystem else 1) as pool:
            goals = dict(zip(runs, pool.map(lambda run: goal_in(run.record), runs), strict=True))
        for run in runs:
            if not goals[run] and (metric := self._statuses.experiment(run).metric):
                goals[run] = Goal((metric,), ())
        return {run.name: goal for run, goal in goals.items() if goal}

    def why_no_goal(self, criterion: Criterion | None, goals: Mapping[str, Goal]) -> str:
        if criterion:
            return f"Give --mode min or --mode max: the files do not settle which is better for {criterion.metric!r}."
        if goals:
            return f"The trials' goals differ. Choose with --metric and --mode: {choices_of(goals)}."
        first = next(
            (f.trial for f in TrialReader(self.paths, columns=everything, filesystem=self.filesystem) if f.trial), None
        )
        names = sorted(numeric_metrics(first.table), key=prominence) if first else []
        choices = f" The metrics are {listed(names)}." if names else ""
        return f"These trials have recorded no goal, so give --metric and --mode.{choices}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None or (isinstance(error, ValueError) and not self._strict):
            self.files.finish()

    def __iter__(self) -> Iterator[Found]:
        """One trial at a time, those with results first."""
        if self.filter.needs("stopped_early"):  # That depends on the trials that are still to come.
            self._note_lengths(info for info, _ in self._described(self.files.trials(counts_empty=False)))
        return self._chosen(self._described(self.files.trials(self._progress, counts_empty=False)))

    def read(self) -> None:
        """For callers that need only `trials` and `scores`."""
        for _ in self:
            pass

    def refresh(self) -> None:
        """Bring `trials` and `scores` up to date, reading only changed trials. The rest stay the same objects."""
        trials = self.files.refresh(self._progress)
        self._statuses.refresh()
        described = list(self._described(trials))
        self._note_lengths(info for info, _ in described)
        self._known_scores = {score.trial: score for score in self.scores}
        for _ in self._chosen(described):
            pass

    def _chosen(self, described: Iterable[tuple[TrialInfo, Trial | None]]) -> Iterator[Found]:
        self.unfiltered, self.trials, self.scores = [], [], []
        for info, whole in described:
            self.unfiltered.append(info)
            self._mark_if_stopped_early(info)
            trial = whole.until(self.at) if whole and self.at is not None else whole
            score = self._known_scores.get(info) or self._score(info, trial)
            if self.filter(info, trial, score):
                self.trials.append(info)
                self.scores += [score] if score else []
                yield Found(info, trial, score)
        self._note_lengths(self.unfiltered)
        for info in self.trials:
            self._mark_if_stopped_early(info)
        self.files.incomplete = {info.name: info.missing_results for info in self.trials if info.missing_results}
        if self._strict:  # Now, before any file is written.
            self.files.finish(strict=True)
        if text := self.shared_directories():
            log.warning("%s", text)
        self.filter.check(self.files.column_names, self._may_be_empty)

    def shared_directories(self) -> str | None:
        """A caveat, if the trials of two Tuners pass for one sweep."""
        counts = Counter((trial.sweep, trial.tuner) for trial in self.trials if trial.tuner is not None)
        sweeps = [sweep for sweep, count in Counter(sweep for sweep, _ in counts).items() if count > 1]
        if not sweeps:
            return None
        firsts = {t.tuner: t for t in reversed(self.trials) if t.sweep == sweeps[0] and t.tuner is not None}
        parts = (f"{counts[t.sweep, tuner]:,} like {t.trial_id}" for tuner, t in sorted(firsts.items()))
        return (
            f"Several Tuners had one name and storage_path, so {listed(sweeps)} mixes their trials "
            f"({', '.join(parts)}); --where trial=... chooses by id."
        )

    def _score(self, info: TrialInfo, trial: Trial | None) -> TrialScore | None:
        if self.criterion is None:
            return None
        also = list(filter(self._curves, numeric_metrics(trial.table))) if trial and self._curves is not nothing else []
        score = self.criterion.score(info, trial, also)
        if trial and trial.is_cut and self.at is not None:  # It ran that far, whether or not it logged there.
            score.length = self.at
        return score

    def _note_lengths(self, trials: Iterable[TrialInfo]) -> None:
        for info in trials:
            step, results = self._longest.get(info.sweep, (0, 0))
            self._longest[info.sweep] = max(step, info.step or 0), max(results, info.results or 0)

    def _mark_if_stopped_early(self, info: TrialInfo) -> None:
        """A scheduler also stops the trials that reach its limit. That counts results, whose steps may differ."""
        step, results = self._longest.get(info.sweep, (0, 0))
        step = step if self.at is None else min(step, self.at)
        info.stopped_early = info.was_stopped and (info.step or 0) < step and (info.results or 0) < results

    def _described(self, trials: Iterable[Trial]) -> Iterator[tuple[TrialInfo, Trial | None]]:
        read, examples = set(), {}
        try:
            for trial in trials:
                read.add(trial.name)
                info = self._statuses.describe(trial.run, trial)
                examples[info.sweep] = info
                yield info, trial
        except ValueError:
            if self.files.column_names:  # Otherwise the reader only says that no trial has a result yet.
                raise
        for info in self._without_results(read):
            if info.given_config and info.sweep in examples:
                _fill_in_defaults(info, examples[info.sweep])
            yield info, None

    def _without_results(self, read: set[str]) -> Iterator[TrialInfo]:
        for run in self.files.runs:
            cause = self.files.unreadable.get(run.name)
            # A directory that only holds other runs, or only a writer's HParams, is no trial.
            if run.name not in read and (cause or run.record or not (run.children or run.parent)):
                yield self._statuses.describe(run, None, cause)
        yield from self._statuses.without_logs(self.files.runs, self._was_asked_for)

    def _was_asked_for(self, sweep: StoredPath) -> bool:
        """Someone who names one trial is not asking about its neighbours."""
        return any(f"{sweep.path}/".startswith(root) for root in self._roots)

    def require_results(self) -> None:
        if not any(trial.results for trial in self.trials):
            errors = [trial.error for trial in self.trials if trial.error]
            no_rows = "" if self.files.unreadable else " No log has a row."
            cause = f" The first error: {errors[0]}" if errors else no_rows
            raise ValueError(f"No results could be read from the {counted(len(self.trials), 'trial')} found.{cause}")

    def require_metrics(self, is_ranking: bool = False) -> None:
        """Raise unless some trial has numbers for each of the metrics."""
        self.require_results()
        names = self.files.column_names
        if STEP in self.metrics and f"{STEP} (2)" in names:
            log.warning("'step' is the x axis; the metric that was logged under that name is 'step (2)'.")
        for name in self.metrics if self._needs_metrics or is_ranking else ():
            if any(score.curves[name].steps.size for score in self.scores):
                continue
            if name not in names:
                raise ValueError(f"No trial has the metric {name!r}.{metric_suggestion(name, names)}")
            if self.at is not None:
                raise ValueError(f"The metric {name!r} holds no numbers up to step {self.at:g}.")
            raise ValueError(
                f"The metric {name!r} holds no numbers in these trials: an array, a picture or text is no number."
            )

    def name_those_without_results(self) -> None:
        names, by_cause = short_names(self.trials), defaultdict(list)
        for trial in self.trials:
            if trial.results == 0:
                by_cause[trial.status + (f" with {trial.error}" if trial.error else "")].append(names[trial.name])
        for cause, trials in list(by_cause.items())[:_MAX_ERRORS_NAMED]:
            log.info("No results from %s: %s", listed(trials), cause)
        if len(by_cause) > _MAX_ERRORS_NAMED:
            log.info("More trials have no results; 'tune-loggers status' lists them all.")


def _fill_in_defaults(info: TrialInfo, example: TrialInfo) -> None:
    """RLlib resolves some settings as a trial starts. ``example`` shows what the same settings become."""
    given, resolved = flat_config(example.given_config), example.first_config
    config = flat_config(info.given_config).items()
    info.first_config = info.config = {k: resolved.get(k, v) if k in given and given[k] == v else v for k, v in config}


def _root(path: str, filesystem: Any) -> str:
    location = locate(path, filesystem)
    return posixpath.join(location.path if location else local_path(path).replace(os.sep, "/"), "")
