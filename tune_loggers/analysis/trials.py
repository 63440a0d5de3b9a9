"""Read the trials under a path once, with or without results, and score them. Every answer starts here."""

from __future__ import annotations

import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import cached_property
from itertools import islice
from typing import Any

from tune_loggers.analysis.names import is_shown_as, metric_suggestion, names_of, prominence, short_names
from tune_loggers.analysis.scores import Criterion, Metrics, Modes, TrialScore
from tune_loggers.analysis.seeds import as_keys, job_of
from tune_loggers.analysis.where import Filter, Where
from tune_loggers.core.columns import STEP, Wanted, everything, is_metric, nothing, numeric_metrics
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, figure, listed
from tune_loggers.formats.record import FAILED, Goal
from tune_loggers.reading.checkpoints import CHECKPOINT_COLUMNS, CheckpointChoice, checkpoints_for
from tune_loggers.reading.configs import flat_config
from tune_loggers.reading.notes import notes_in
from tune_loggers.reading.reader import Reader
from tune_loggers.reading.search import REQUESTS_AT_ONCE, Paths, as_list
from tune_loggers.reading.statuses import STATUS_COLUMNS, Statuses, TrialInfo
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial

_MAX_ERRORS_NAMED = 10
_ALWAYS_READ = STATUS_COLUMNS.union(CHECKPOINT_COLUMNS)

#: A trial's description, and its results if it has any.
_Described = tuple[TrialInfo, Trial | None]


class TrialReader:
    """Keeps each trial's description and score, but not its other columns, so that any sweep fits in memory.

    The arguments are those of `Sweep`. ``file_options`` has the ones that are for `Reader`.
    """

    def __init__(
        self,
        path: Paths,
        metric: Metrics | None,
        mode: Modes | None,
        rank_by: str,
        at: float | None,
        where: Where,
        strict: bool,
        progress: bool,
        file_options: Mapping[str, Any],
    ) -> None:
        if at is not None and (isinstance(at, (bool, str)) or not at >= 0):
            raise ValueError(f"'at' must be a step, such as 1000, not {at!r}.")
        self.paths, self.at, self.strict, self.progress = as_list(path), at, strict, progress
        self.file_options, self.filter = file_options, Filter(where, file_options["mask_secrets"])
        #: The metrics that the user named, as opposed to those of the recorded goal.
        self.given_metrics = as_keys(metric)
        self._metric, self._mode, self._rank_by = metric, mode, rank_by
        self._statuses = Statuses()
        self._further_columns: Wanted | None = None
        self._is_read = False
        #: By sweep, the highest step and count of results among its trials.
        self._longest: dict[str, tuple[float, int]] = {}
        #: After `read`: all trials that were found; those that met the conditions; and the scores of those.
        self.unfiltered: list[TrialInfo] = []
        self.trials: list[TrialInfo] = []
        self.scores: dict[TrialInfo, TrialScore] = {}
        self.latest_checkpoints: dict[TrialInfo, CheckpointChoice] = {}

    def open(self, columns: Wanted, **options: Any) -> Reader:
        """A new reader of these columns of all the trials, whatever the conditions."""
        return Reader(self.paths, columns=columns, **{**self.file_options, **options})

    @cached_property
    def files(self) -> Reader:
        return self.open(self._is_wanted)

    def _is_wanted(self, name: str) -> bool:
        is_needed = name in _ALWAYS_READ or self.filter.needs(name, bool(self.criterion))
        return is_needed or name in self.metrics or (self._further_columns or nothing)(name)

    # What the trials are judged by

    @cached_property
    def goals(self) -> dict[str, Goal]:
        """The goals that the trials recorded, by trial name."""
        runs = self.files.runs
        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:  # In a bucket, each record is a request.
            recorded = (pool.map if runs[0].folder.location else map)(lambda run: run.record.goal, runs)
            goals = dict(zip(runs, recorded, strict=True))
        for run in runs:
            if not goals[run] and (metric := self._statuses.experiment(run).metric):
                goals[run] = Goal((metric,), ())
        return {run.name: goal for run, goal in goals.items() if goal}

    @cached_property
    def criterion(self) -> Criterion | None:
        """What to rank by: the arguments, or else the recorded goal. None if the trials record no single metric."""
        metric, mode = self._metric, self._mode
        recorded = set() if metric and mode else set(self.goals.values())
        if not metric and len({goal.metrics for goal in recorded}) != 1:
            if mode:
                raise ValueError(self._why_no_metric() if recorded else "--mode needs a --metric.")
            return None
        metrics = Criterion(metric or next(iter(recorded)).metrics, None).metrics
        if not mode:  # The mode of one metric says nothing about another.
            known = [{m for goal in recorded for n, m in zip(*goal, strict=False) if n == name} for name in metrics]
            modes: Any = [next(iter(own)) if len(own) == 1 else None for own in known]
            mode = modes if all(modes) else modes[0]
        return Criterion(metrics, mode, self._rank_by)

    @property
    def metrics(self) -> list[str]:
        return self.criterion.metrics if self.criterion else []

    def require_goal(self, needs_mode: bool = True) -> Criterion:
        if self.criterion is None:
            raise ValueError(self._why_no_metric())
        if needs_mode and not self.criterion.mode:
            metric = self.criterion.metric
            raise ValueError(f"Give --mode min or --mode max: the files do not say which is better for {metric!r}.")
        return self.criterion

    def _why_no_metric(self) -> str:
        sweeps: dict[Goal, dict[str, None]] = defaultdict(dict)
        for name, goal in self.goals.items():
            sweeps[goal][name.rpartition("/")[0] or name] = None
        if choices := "; or ".join(f"{goal} (for {listed(list(names))})" for goal, names in sweeps.items()):
            return f"The trials' goals differ. Choose with --metric and --mode: {choices}."
        names = [name for trial in self.sample(1) for name in sorted(numeric_metrics(trial.table), key=prominence)]
        choices = f" The metrics are {listed(names)}." if names else ""
        return f"These trials have recorded no goal, so give --metric and --mode.{choices}"

    @property
    def until(self) -> str:
        """Such as " up to step 100", for the end of a phrase. Empty if all rows count."""
        return "" if self.at is None else f" up to step {figure(self.at)}"

    # Reading

    def read(self) -> None:
        """Fill in `trials` and `scores`, unless that has been done."""
        if not self._is_read:
            for _ in self._first_pass(nothing):
                pass

    def tables(self, columns: Wanted, wall_time: bool = False) -> Iterator[tuple[TrialInfo, Trial]]:
        """The results of each chosen trial that has some, one at a time, with at least these columns.

        If nothing has been read yet, this pass also does the work of `read`.
        """
        if not self._is_read:
            yield from ((info, trial) for info, trial in self._first_pass(columns, wall_time) if trial)
        elif chosen := {info.name: info for info in self.trials if info.results}:
            files = self.open(columns, wall_time=wall_time)
            sources = {info.source for info in chosen.values()}
            files.runs = [run for run in files.runs if any(one.name in sources for one in (run, *run.second_logs))]
            for whole in files.trials(self.progress):
                if whole.name in chosen and (trial := self._until_at(whole)):
                    yield chosen[trial.name], trial
            files.finish(self.strict)

    def scores_by_own_goals(self) -> dict[TrialInfo, TrialScore]:
        """Each trial that has results and a recorded goal, scored by that goal."""
        criteria = {name: Criterion(one.metrics[0], one.modes[:1], self._rank_by) for name, one in self.goals.items()}
        tables = self.tables({criterion.metric for criterion in criteria.values()}.__contains__)
        return {info: criteria[info.name].score(info, trial) for info, trial in tables if info.name in criteria}

    def sample(self, count: int) -> list[Trial]:
        """The first few trials that have results, with all their columns."""
        return list(islice(self.open(everything).trials(), count))

    @property
    def takes_everything(self) -> bool:
        """Whether all rows of all trials are wanted, so that `open` gives the same tables as `tables`."""
        return not (self._is_read or self.filter.texts) and self.at is None

    def refresh(self) -> None:
        """Like `read`, but it can be called again, and then reads only the trials that have changed."""
        trials = self.files.refresh(self.progress)
        self._statuses.refresh()
        described = list(self._described(trials))
        self._note_lengths(info for info, _ in described)
        for _ in self._chosen(described):
            pass

    def _first_pass(self, columns: Wanted, wall_time: bool = False) -> Iterator[_Described]:
        if wall_time or self._further_columns:  # After a pass that failed, `files` remembers that one's columns.
            self.files = self.open(self._is_wanted, wall_time=wall_time)
        self._further_columns = columns
        if self.filter.needs("stopped_early", bool(self.criterion)):  # That depends on the lengths of all trials.
            self._note_lengths(info for info, _ in self._described(self.files.trials()))
        return self._chosen(self._described(self.files.trials(self.progress)))

    def _chosen(self, described: Iterable[_Described]) -> Iterator[_Described]:
        """Score the trials, and yield those that meet the conditions. Unchanged ones keep their earlier scores."""
        known_scores, known_checkpoints = self.scores, self.latest_checkpoints
        self.unfiltered, self.trials, self.scores, self.latest_checkpoints = [], [], {}, {}
        for info, whole in described:
            self.unfiltered.append(info)
            self._mark_if_stopped_early(info)
            trial = whole and self._until_at(whole)
            score = known_scores.get(info) or self._score(info, trial)
            if self.filter(info, trial, score):
                self.trials.append(info)
                self.scores.update({info: score} if score else {})
                self.latest_checkpoints[info] = known_checkpoints.get(info) or _latest_checkpoints(info, trial)
                yield info, trial
        self._note_lengths(self.unfiltered)
        _join_ranks(self.unfiltered, set(self.trials))
        for info in self.trials:
            self._mark_if_stopped_early(info)
        self.files.incomplete = {info.name: info.missing_results for info in self.trials if info.missing_results}
        self.files.finish(self.strict)
        if text := self.shared_directories():
            log.warning("%s", text)
        self.filter.check(self.files.column_names)
        self._is_read = True

    def _until_at(self, trial: Trial) -> Trial | None:
        return trial if self.at is None else trial.until(self.at)

    def _score(self, info: TrialInfo, trial: Trial | None) -> TrialScore | None:
        if self.criterion is None:
            return None
        score = self.criterion.score(info, trial)
        if trial and trial.is_cut and self.at is not None:  # It ran up to that step, whether or not it logged there.
            score.length = self.at
        return score

    def _note_lengths(self, trials: Iterable[TrialInfo]) -> None:
        for info in trials:
            step, results = self._longest.get(info.sweep, (0, 0))
            self._longest[info.sweep] = max(step, info.step or 0), max(results, info.results or 0)

    def _mark_if_stopped_early(self, info: TrialInfo) -> None:
        """A scheduler also stops trials at its limit, so a stopped trial is early only if others ran longer."""
        step, results = self._longest.get(info.sweep, (0, 0))
        step = step if self.at is None else min(step, self.at)
        info.stopped_early = info.was_stopped and (info.step or 0) < step and (info.results or 0) < results

    def _described(self, trials: Iterable[Trial]) -> Iterator[_Described]:
        """Describe each of these trials, and then each trial that has no results."""
        examples = {}
        for trial in trials:
            info = self._statuses.describe(trial.run, trial)
            examples[info.sweep] = info
            yield info, trial
        for info in self._without_results():
            if info.given_config and info.sweep in examples:
                _fill_in_defaults(info, examples[info.sweep])
            yield info, None

    def _without_results(self) -> Iterator[TrialInfo]:
        for run in self.files.without_results:
            cause = self.files.unreadable.get(run.name)
            # A directory that only holds other runs, or only a writer's HParams, is no trial.
            if cause or run.record or not (run.children or run.parent):
                yield self._statuses.describe(run, None, cause)
        given = (StoredPath.given(path, self.file_options["filesystem"]) for path in self.paths)
        roots = tuple(posixpath.join(one.path, "") for one in given)

        def is_below_a_given_path(sweep: StoredPath) -> bool:  # Whoever names one trial does not ask about the rest.
            return f"{sweep.path}/".startswith(roots)

        yield from self._statuses.without_logs(self.files.runs, is_below_a_given_path)

    # Fewer trials

    def only(self, chosen: Collection[TrialInfo]) -> TrialReader:
        """A reader of some of these trials, which shares what has been read."""
        fewer = copy(self)
        fewer.trials = [info for info in self.trials if info in chosen]
        fewer.scores = {info: score for info, score in self.scores.items() if info in chosen}
        return fewer

    def with_criterion(self, criterion: Criterion) -> TrialReader:
        """A reader of the same trials that scores them in another way. It reads the files again."""
        self.read()
        modes = list(criterion.modes.values())
        options = criterion.rank_by, self.at, None, self.strict, self.progress, self.file_options
        other = TrialReader(self.paths, criterion.metrics, modes, *options)
        other.read()
        names = {trial.name for trial in self.trials}
        return other.only({trial for trial in other.trials if trial.name in names})

    def where(self, where: Where) -> TrialReader:
        self.read()
        conditions, names = Filter(where, self.file_options["mask_secrets"]), self.files.column_names
        unread = {name for name in names if conditions.needs(name, bool(self.criterion)) and name not in self.metrics}
        tables = self.tables(unread.__contains__) if any(map(is_metric, unread)) else ()
        is_met = {info: conditions(info, trial, self.scores.get(info)) for info, trial in tables}
        is_met |= {info: conditions(info, None, self.scores.get(info)) for info in self.trials if info not in is_met}
        fewer = self.only({info for info in self.trials if is_met[info]})
        conditions.check(names)
        conditions.texts[:0] = self.filter.texts
        fewer.filter = conditions
        return fewer

    def find(self, wanted: str) -> TrialInfo:
        """Find a trial by any of its names, or a unique part of one. A config's name stands for its best seed."""
        self.read()
        found = [trial for trial in self.trials if trial.name == wanted]
        found = found or [trial for trial in self.trials if wanted in names_of(trial)]
        if not found and (seeds := [trial for trial in self.trials if is_shown_as(trial, wanted)]):
            ranked = [self.scores[trial] for trial in seeds if trial in self.scores and self.scores[trial].is_ranked]
            sign = self.criterion.sign if self.criterion else 1
            return min(ranked, key=lambda score: sign * score.value).trial if ranked else seeds[0]
        found = found or [trial for trial in self.trials if wanted in trial.name]
        if len(found) > 1:
            raise ValueError(f"Several trials match {wanted!r}: {listed([trial.name for trial in found])}.")
        if not found:
            known = (trial.trial_id or trial.name for trial in self.trials)
            raise ValueError(f"There is no trial {wanted!r}.{suggestion(wanted, known)}")
        return found[0]

    def trial_or_sweep(self) -> StoredPath:
        """The one path that was given, listed. It must be a trial's directory, or one that holds trials directly."""
        given = StoredPath.given(self.paths[0], self.file_options["filesystem"], self.file_options["mask_secrets"])
        folders = [one.folder for run in self.files.runs if not run.parent for one in (run.job or run, run)]
        if not any(given in (folder, folder.parent) for folder in folders):
            choices = listed(list(dict.fromkeys(str(folder.parent) for folder in folders)))
            raise ValueError(f"{given} is not the directory of a trial or a sweep. The sweeps there are {choices}.")
        given.list_again()
        return given

    # What to tell the user

    def shared_directories(self) -> str | None:
        """A caveat, if the trials of several Tuners are in one directory, and so look like one sweep."""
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

    def require_results(self) -> None:
        if self.unfiltered and not self.trials:
            raise ValueError(self.filter.none_left())
        if not any(trial.results for trial in self.trials):
            errors = [trial.error for trial in self.trials if trial.error]
            cause = f". The first error: {errors[0]}" if errors else ". No log has a row."
            cause = f": {self.files.causes()}." if self.files.unreadable else cause
            raise ValueError(f"No results could be read from the {counted(len(self.trials), 'trial')} found{cause}")

    def check_metrics(self) -> None:
        """As `require_metrics`, but a sweep that has no result yet is fine."""
        if any(trial.results for trial in self.trials):
            self.require_metrics()

    def require_metrics(self, is_ranking: bool = False) -> None:
        """Raise if no trial has numbers for a metric. Outside a ranking, that is an error only if it was requested."""
        self.require_results()
        names, criterion = self.files.column_names, self.criterion
        if criterion and (not self._metric or (criterion.mode and not self._mode)):
            log.info("Going by the recorded goal: %s.", Goal(tuple(criterion.metrics), tuple(criterion.modes.values())))
        if STEP in self.metrics and f"{STEP} (2)" in names:
            log.warning("'step' is the x axis; the metric that was logged under that name is 'step (2)'.")
        for name in self.metrics if self.given_metrics or is_ranking else ():
            if any(score.curves[name].steps.size for score in self.scores.values()):
                continue
            if name not in names:
                raise ValueError(f"No trial has the metric {name!r}.{metric_suggestion(name, names)}")
            why = self.until or " in these trials: an array, a picture or text is no number"
            raise ValueError(f"The metric {name!r} holds no numbers{why}.")

    def name_those_without_results(self) -> None:
        names, by_cause = short_names(self.trials), defaultdict(list)
        for trial in self.trials:
            if trial.results == 0:
                by_cause[trial.status + (f" with {trial.error}" if trial.error else "")].append(names[trial.name])
        for cause, trials in list(by_cause.items())[:_MAX_ERRORS_NAMED]:
            log.info("No results from %s: %s", listed(trials), cause)
        if len(by_cause) > _MAX_ERRORS_NAMED:
            log.info("More trials have no results; 'tune-loggers status' lists them all.")


def _join_ranks(trials: Iterable[TrialInfo], chosen: Collection[TrialInfo]) -> None:
    """The ranks of a distributed job share its notes, and it has failed if any of them has."""
    jobs: dict[Any, list[list[TrialInfo]]] = defaultdict(list)
    for trial in sorted((trial for trial in trials if trial.rank is not None), key=lambda trial: trial.rank or 0):
        # Launches of one config may share a job's id, so a rank belongs to the launch that began nearest to it.
        launches = jobs[job_of(trial)]
        if launches and trial.rank != launches[0][0].rank:
            min(launches, key=lambda ranks: abs((ranks[0].started or 0) - (trial.started or 0))).append(trial)
        else:
            launches.append([trial])
    for ranks in (ranks for launches in jobs.values() for ranks in launches):
        failed = next((one for one in ranks if one.status == FAILED), None)
        lowest = next((one for one in ranks if one in chosen), None)
        notes = notes_in(others=[note for trial in ranks for note in trial.notes])
        for trial in ranks:
            trial.notes = [note for at, note in enumerate(notes) if note not in notes[:at]]
            trial.is_further_rank = lowest is not None and trial.rank != lowest.rank
            if failed and trial.status != FAILED and trial.rank != failed.rank:
                trial.status, trial.error, trial.is_dead = FAILED, f"rank {failed.rank}: {failed.error}", False


def _latest_checkpoints(info: TrialInfo, trial: Trial | None) -> CheckpointChoice:
    return checkpoints_for(trial, trial.table.num_rows - 1) if trial else CheckpointChoice(newest_in=info.folder)


def _fill_in_defaults(info: TrialInfo, example: TrialInfo) -> None:
    """RLlib resolves some settings as a trial starts. For one that never started, copy those of an ``example``."""
    given, resolved = flat_config(example.given_config), example.first_config
    config = flat_config(info.given_config).items()
    info.first_config = info.config = {k: resolved.get(k, v) if k in given and given[k] == v else v for k, v in config}
