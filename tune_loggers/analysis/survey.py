"""Go through every trial under a path, with or without results. Each answer starts here."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.names import counted, listed, short_names
from tune_loggers.analysis.where import Filter, Where
from tune_loggers.core.problems import log
from tune_loggers.reading.checkpoints import CHECKPOINT_COLUMN
from tune_loggers.reading.results import Reader
from tune_loggers.reading.search import Paths, as_list
from tune_loggers.reading.statuses import STATUS_COLUMNS, Statuses, TrialInfo
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial
from tune_loggers.storage.location import locate
from tune_loggers.storage.paths import local_path

if TYPE_CHECKING:
    from typing_extensions import Self

Found = tuple[TrialInfo, Trial | None]

_MAX_ERRORS_NAMED = 10


class Survey:
    """Iterate over it inside a ``with`` block, whose end says what had to be left out.

    ``columns`` tells which columns are wanted, and None reads all. Under ``may_be_empty``, it is an answer and not a
    mistake if no trial meets the conditions. The other arguments are those of the public functions.
    """

    def __init__(
        self,
        path: Paths,
        columns: Callable[[str], bool] | None,
        *,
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
            return columns is None or name in STATUS_COLUMNS or name == CHECKPOINT_COLUMN or columns(name)

        paths = as_list(path)
        self._keeps = Filter(where)
        self.reader = Reader(
            paths,
            all_rows=all_rows,
            columns=is_wanted if columns else None,
            step_key=step_key,
            wall_time=wall_time,
            filesystem=filesystem,
        )
        self._roots = [_root(given, filesystem) for given in paths]
        self._statuses = Statuses()
        self._strict = strict
        self._progress = progress
        self._may_be_empty = may_be_empty
        #: The trials that have been yielded.
        self.trials: list[TrialInfo] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None or (isinstance(error, ValueError) and self.reader.unreadable and not self._strict):
            self.reader.finish()

    def __iter__(self) -> Iterator[Found]:
        """One trial at a time, those with results first."""
        return self._describe(self.reader.trials(self._progress, counts_empty=False))

    def refresh(self) -> list[Found]:
        """All trials, reading only what is new. What has not changed is the same object as before."""
        trials = self.reader.refresh()
        self._statuses.refresh()
        return list(self._describe(trials))

    def _describe(self, trials: Iterable[Trial]) -> Iterator[Found]:
        self.trials = []
        for info, trial in self._all(trials):
            if self._keeps(info):
                self.trials.append(info)
                yield info, trial
        if self._strict and self.reader.unreadable:  # Now, before any file is written.
            self.reader.finish(strict=True)
        self._keeps.check(self._may_be_empty)

    def _all(self, trials: Iterable[Trial]) -> Iterator[Found]:
        read = set()
        try:
            for trial in trials:
                read.add(trial.name)
                yield self._statuses.describe(trial.run, trial), trial
        except ValueError:
            if self.reader.column_names:  # Otherwise the reader only says that no trial has a result yet.
                raise
        for run in self.reader.runs:
            cause = self.reader.unreadable.get(run.name)
            # A directory that only holds other runs, or only a writer's HParams, is no trial.
            if run.name not in read and (cause or run.record or not (run.children or run.parent)):
                yield self._statuses.describe(run, None, cause), None
        for info in self._statuses.without_logs(self.reader.runs, self._was_asked_for):
            yield info, None

    def _was_asked_for(self, sweep: StoredPath) -> bool:
        """Someone who names one trial is not asking about its neighbours."""
        return any(f"{sweep.path}/".startswith(root) for root in self._roots)

    def require_results(self) -> None:
        if not any(trial.results for trial in self.trials):
            errors = [trial.error for trial in self.trials if trial.error]
            cause = f" The first error: {errors[0]}" if errors else ""
            raise ValueError(f"No results could be read from the {counted(len(self.trials), 'trial')} found.{cause}")

    def name_those_without_results(self) -> None:
        names, by_cause = short_names(self.trials), defaultdict(list)
        for trial in self.trials:
            if trial.results == 0:
                by_cause[trial.status + (f" with {trial.error}" if trial.error else "")].append(names[trial.name])
        for cause, trials in list(by_cause.items())[:_MAX_ERRORS_NAMED]:
            log.info("No results from %s: %s", listed(trials), cause)
        if len(by_cause) > _MAX_ERRORS_NAMED:
            log.info("More trials have no results; 'tune-loggers status' lists them all.")


def _root(path: str, filesystem: Any) -> str:
    location = locate(path, filesystem)
    return posixpath.join(location.path if location else local_path(path).replace(os.sep, "/"), "")
