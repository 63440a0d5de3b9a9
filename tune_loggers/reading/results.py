"""Every result under a path."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tune_loggers.core.columns import WALL_TIME, Wanted, concatenate, to_dataframe, with_config_last
from tune_loggers.core.decoding import UnreadableError
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.reading.kept import Kept, Outcome, carried_over
from tune_loggers.reading.progress import with_progress
from tune_loggers.reading.request import Request
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.search import REQUESTS_AT_ONCE, Paths, as_list, find_runs
from tune_loggers.reading.selection import Selection
from tune_loggers.reading.trial import Trial, read_trial

if TYPE_CHECKING:
    import pandas as pd

_MAX_THREADS = 8


def read_results(
    path: Paths,
    *,
    all_rows: bool = False,
    include: Globs = None,
    exclude: Globs = None,
    step_key: str | None = None,
    wall_time: bool = False,
    filesystem: Any = None,
    strict: bool = False,
) -> pd.DataFrame:
    """One row per result: ``trial``, ``step``, the metrics, and ``config/...`` columns.

    Args:
        path: A log file, a trial, an experiment or any tree of them, local or a URI, or a list of those.
        all_rows: Keep the rows that a restore replayed. Otherwise ``attrs["superseded_rows"]`` counts them.
        include: Globs on the names of the columns to read. The config columns stay unless a pattern
            starts with ``config``.
        exclude: Globs on the names of columns to leave out.
        step_key: The column to use as ``step``, such as ``"time_total_s"``, instead of the automatic axis.
        wall_time: Add a ``wall_time`` column: when each row was logged, in seconds since 1970.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read. Otherwise it is left out with a warning, and
            ``attrs["unreadable"]`` maps its name to the cause.
    """
    selection = Selection(include, exclude, wall_time)
    reader = Reader(
        path, all_rows=all_rows, columns=selection.keeps, step_key=step_key, wall_time=wall_time, filesystem=filesystem
    )
    tables, superseded = [], 0
    for trial in reader.trials():
        tables.append(selection.apply(trial))
        superseded += trial.superseded
    selection.check(reader.column_names)
    reader.finish(strict)
    frame: pd.DataFrame = to_dataframe(with_config_last(concatenate(tables)))
    frame.attrs.update(superseded_rows=superseded, unreadable=reader.unreadable)
    return frame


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

    def finish(self, strict: bool = False) -> None:
        """Say which runs were left out as unreadable. Under ``strict`` that is a ``ValueError``."""
        if self.unreadable:
            message = f"Left out {len(self.unreadable)} of {len(self.runs)} runs as unreadable: {self._causes()}."
            if strict:
                raise ValueError(message)
            log.warning("%s", message)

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
