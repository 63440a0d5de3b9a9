"""Read the trials under a path, side by side."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from tune_loggers.core.columns import WALL_TIME, Wanted
from tune_loggers.core.decoding import UnreadableError
from tune_loggers.core.problems import log
from tune_loggers.reading.kept import Kept, Outcome, carried_over
from tune_loggers.reading.progress import with_progress
from tune_loggers.reading.request import Request
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.search import REQUESTS_AT_ONCE, Paths, as_list, find_runs
from tune_loggers.reading.trial import Trial, read_trial

_MAX_THREADS = 8
_MAX_NAMED = 10


class Reader:
    """The trials under a path. One that cannot be read costs only itself.

    ``columns`` tells by a flat name whether a metric is wanted. The other arguments are those of `read_results`.
    """

    def __init__(
        self,
        path: Paths,
        *,
        all_rows: bool = False,
        columns: Wanted | None = None,
        step_key: str | None = None,
        wall_time: bool = False,
        filesystem: Any = None,
    ) -> None:
        if step_key is not None and not (isinstance(step_key, str) and step_key):
            raise ValueError(f"'step_key' must be the name of a column, or None, not {step_key!r}.")
        self._find = partial(find_runs, as_list(path), filesystem)
        self._request = Request(all_rows, columns, step_key, wall_time)
        self._kept: list[Kept] = []
        self._said: set[str] = set()
        #: Every run that was found, also those without results.
        self.runs = self._find()
        #: Why a run was left out, by its name.
        self.unreadable: dict[str, str] = {}
        #: How many results a run's files lack, by its name.
        self.incomplete: dict[str, int] = {}

    @property
    def column_names(self) -> set[str]:
        """Those of all columns in the trials that have been read, wanted or not."""
        return self._request.names_seen

    def trials(self, progress: bool = False, counts_empty: bool = True) -> Iterator[Trial]:
        """Each trial that has results, a few in memory at a time. ``counts_empty`` says how many have none."""
        runs, tally, self.unreadable = self.runs, _Tally(), {}
        for run, outcome in zip(with_progress(runs, "Reading", progress), self._outcomes(runs), strict=True):
            if isinstance(outcome, Trial):
                tally.add(outcome, self._request.wall_time)
                self.incomplete.update({run.name: outcome.missing} if outcome.missing else {})
                yield outcome
            elif outcome is not None:
                self.unreadable[run.name] = outcome
        if not tally.trials:
            example = f": {self._causes()}" if self.unreadable else f", such as {runs[0].name}"
            raise ValueError(f"No results could be read from the {len(runs)} run(s) found{example}.")
        if counts_empty and (empty := len(runs) - tally.trials - len(self.unreadable)):
            log.info("%d of %d runs have no results.", empty, len(runs))
        if tally.superseded:
            log.info("Left out %d row(s) that a restore superseded; --all-rows keeps them.", tally.superseded)
        self._say_what_is_missing(tally)

    def refresh(self) -> list[Trial]:
        """Look for new runs, and return all trials. They are kept, so that later only what is new is read."""
        self._kept = carried_over(self._kept, self._find())
        due, tally = [kept for kept in self._kept if kept.is_due], _Tally()
        for kept, outcome in zip(due, self._outcomes([kept.run for kept in due]), strict=True):
            kept.update(outcome)
            if isinstance(outcome, Trial):
                tally.add(outcome, self._request.wall_time)
        self._say_what_is_missing(tally)
        self.runs = [kept.run for kept in self._kept]
        self.unreadable = {kept.run.name: kept.outcome for kept in self._kept if isinstance(kept.outcome, str)}
        return [kept.outcome for kept in self._kept if isinstance(kept.outcome, Trial)]

    def finish(self, strict: bool = False, expects_all_rows: bool = True) -> None:
        """Warn of the `problems`. Under ``strict`` they are a ``ValueError``."""
        problems = list(self.problems())
        if strict and problems:
            raise ValueError(" ".join(message for message, _ in problems))
        for message, names in problems:
            (log.warning if expects_all_rows or names[0] in self.unreadable else log.info)("%s", message)

    def problems(self) -> Iterator[tuple[str, list[str]]]:
        """Sentences on what the files lack, each with the names of the runs that it is about."""
        if names := [name for name in self.incomplete if name not in self.unreadable]:
            counts = ", ".join(f"{name} ({self.incomplete[name]:,})" for name in names[:_MAX_NAMED])
            more = f", and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
            yield f"Results are missing from the files of {len(names):,} trial(s): {counts}{more}.", names
        if names := list(self.unreadable):
            yield f"Left out {len(names)} of {len(self.runs)} runs as unreadable: {self._causes()}.", names

    def _causes(self) -> str:
        names_by_cause = defaultdict(list)
        for name, cause in self.unreadable.items():
            names_by_cause[cause].append(name)
        return "; ".join(f"{', '.join(names)} ({cause})" for cause, names in names_by_cause.items())

    def _say_what_is_missing(self, tally: _Tally) -> None:
        if tally.counted and "steps" not in self._said:
            self._said.add("steps")
            # In our own runs, the count of results is the axis that TensorBoard shows too.
            say = log.warning if any(run.is_foreign for run in tally.counted) else log.info
            message = "The steps of %d trial(s), such as %s, are only row numbers; step_key= or --x chooses a column."
            say(message, len(tally.counted), tally.counted[0].name)
        if tally.untimed and "times" not in self._said:
            self._said.add("times")
            message = "%d trial(s), such as %s, have rows whose time was not logged; their wall_time is empty."
            log.warning(message, len(tally.untimed), tally.untimed[0].name)

    def _outcomes(self, runs: Sequence[StoredRun]) -> Iterator[Outcome]:
        """Threads read ahead: both waiting for storage and Arrow's parsers release the interpreter."""
        is_remote = any(run.folder.location for run in runs)
        threads = REQUESTS_AT_ONCE if is_remote else min(pa.cpu_count() + 1, _MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            futures = (pool.submit(self._read, run) for run in runs)
            reading = deque(islice(futures, threads + 1))
            while reading:
                outcome = reading.popleft().result()
                reading.extend(islice(futures, 1))
                yield outcome

    def _read(self, run: StoredRun) -> Outcome:
        try:
            return read_trial(run, self._request)
        except UnreadableError as error:
            return str(error)
        except Exception as error:
            return f"{type(error).__name__}: {error}".removesuffix(": ")


@dataclass
class _Tally:
    trials: int = 0
    superseded: int = 0
    #: The runs whose steps are row numbers, and those that lack a time that was asked for.
    counted: list[StoredRun] = field(default_factory=list)
    untimed: list[StoredRun] = field(default_factory=list)

    def add(self, trial: Trial, has_times: bool) -> None:
        self.trials += 1
        self.superseded += trial.superseded
        if trial.step_key is None:
            self.counted.append(trial.run)
        if has_times and trial.table[WALL_TIME].null_count:
            self.untimed.append(trial.run)
