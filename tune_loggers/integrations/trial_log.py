"""One trial's logger, opened only once its stored history is safely in staging."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tune_loggers.core.flatten import Row
from tune_loggers.integrations.storage import CONTINUED_PREFIX, NameFilter, fetch_history
from tune_loggers.loggers.base import RowLogger
from tune_loggers.storage.directory import RunDir
from tune_loggers.storage.files import unique_stamp

MAX_WAITING_RESULTS = 1000

# The same for all three callbacks, and different from any earlier driver's.
_CONTINUED = f"{CONTINUED_PREFIX}{unique_stamp()}"


class TrialLog:
    """While the fetch fails, results wait in memory: a fresh file would be synced over the stored one.

    If it fails for too long, the trial logs into a new ``continued_*`` directory inside its own.
    """

    def __init__(
        self,
        trial: Any,
        make_run: Callable[[str], RunDir],
        make_logger: Callable[[Any, RunDir], RowLogger],
        is_ours: NameFilter,
    ) -> None:
        self.trial = trial
        self.logger: RowLogger | None = None
        self.has_results = False
        self._make_run = make_run
        self._make_logger = partial(make_logger, trial.config)
        self._is_ours = is_ours
        self._run = make_run(trial.local_path)
        self._run.fetch_stored = partial(_fetch, trial, self._run, is_ours)
        self._waiting: list[Callable[[RowLogger], None]] = []
        self._next_attempt = 0.0
        self._try_to_open()

    def log(self, row: Row) -> None:
        self.has_results = True
        if self.logger is not None:
            self.logger._take(row)
            return
        kept = Row(row.shape, row.numbers, copy.deepcopy(row.others))  # Its arrays are the caller's.
        self._wait(lambda logger: logger._take(kept))

    def update_config(self, config: Any) -> None:
        if self.logger is not None:
            self.logger.update_config(config)
        else:
            self._wait(lambda logger: logger.update_config(config))

    def close(self, succeeded: bool | None) -> None:
        """``succeeded`` is None for a trial that has not ended."""
        logger = self.logger or self._try_to_open() or self._open_beside()
        try:
            if succeeded is not None:
                logger._finish(succeeded)
        finally:
            logger.close()

    def _wait(self, call: Callable[[RowLogger], None]) -> None:
        self._waiting.append(call)
        if time.monotonic() >= self._next_attempt:
            self._try_to_open()
        if self.logger is None and len(self._waiting) >= MAX_WAITING_RESULTS:
            self._open_beside()

    def _try_to_open(self) -> RowLogger | None:
        started = time.monotonic()
        try:
            self._run.fetch_stored()
        except OSError as error:
            self._next_attempt = started + 10 * (time.monotonic() - started)
            self._run.problems.report(f"Cannot fetch the stored logs of {self.trial}; its results wait", error)
            return None
        return self._open(self._run)

    def _open_beside(self) -> RowLogger:
        name = _CONTINUED
        while os.path.isdir(path := self._run.file(name)) and any(map(self._is_ours, os.listdir(path))):
            name += "+"
        logger = self._open(self._make_run(path))
        self._run.problems.report(f"The stored logs of {self.trial} are left as they are; it goes on in {name}/.")
        return logger

    def _open(self, run: RunDir) -> RowLogger:
        self.logger = self._make_logger(run)
        waiting, self._waiting = self._waiting, []
        for call in waiting:
            call(self.logger)
        return self.logger


def _fetch(trial: Any, run: RunDir, is_ours: NameFilter) -> None:
    try:
        fetch_history(trial, run, is_ours)
    except OSError:
        raise
    except Exception as error:  # An fsspec file system raises its own kinds, and rows are held only for this one.
        raise OSError(f"{type(error).__name__}: {error}") from error
