"""Metrics from Ray Train v2, which writes none itself."""

from __future__ import annotations

import json
import os
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from ray.train.v2.api.callback import UserCallback

from tune_loggers.core.names import ITERATION, SINCE_RESTORE, STEP_KEYS
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import Simplifier
from tune_loggers.storage import files

#: In the log directory: by run name, the count of reports at its last checkpoint.
_COUNTS_FILE = "train_checkpoints.json"


class TrainLoggerCallback(UserCallback):
    """Logs each ``ray.train.report``: ``RunConfig(callbacks=[TrainLoggerCallback(creator)])``.

    A row has rank 0's metrics or, with ``average=True``, the mean of each number over the workers.
    Its ``training_iteration`` counts reports, and goes back to the last checkpoint's after a failure.
    """

    def __init__(self, logger_creator: Callable[[Any], Any], *, average: bool = False) -> None:
        if not callable(logger_creator):
            raise TypeError(f"'logger_creator' must be a function of the config, not {logger_creator!r}.")
        self._creator = logger_creator
        self._average = average
        self._begin(None)

    def _begin(self, run_id: str | None) -> None:
        self._run_id = run_id
        self._logger: Any = None
        self._problems = Problems()
        self._counts: dict[str, int] = {}
        self._iteration = self._since_restore = self._checkpointed = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), average=self._average), (self._creator,)

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        if run_context.run_id != self._run_id:
            self._begin(run_context.run_id)
        if self._logger is None:
            self._problems.attempt(partial(self._open, run_context))
        self._iteration += 1
        self._since_restore += 1
        if checkpoint is not None:
            self._checkpointed = self._iteration
        if self._logger is not None:
            if checkpoint is not None:
                self._problems.attempt(partial(self._store_count, run_context.run_config.name))
            result = {
                ITERATION: self._iteration,
                **(_mean([Simplifier().plain(m) for m in metrics]) if self._average else metrics[0]),
                SINCE_RESTORE: self._since_restore,
                "timestamp": int(time.time()),
                "checkpoint_dir_name": checkpoint and posixpath.basename(checkpoint.path.rstrip("/")),
            }
            self._logger.on_result(result)

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        self._iteration, self._since_restore = self._checkpointed, 0

    def _open(self, run_context: Any) -> None:
        self._logger = self._creator(getattr(run_context, "train_loop_config", None) or {})
        # A run that is started again under its name resumes from its last checkpoint, and so does the count.
        with suppress(FileNotFoundError), open(os.path.join(self._logger.logdir, _COUNTS_FILE), "rb") as stream:
            self._counts = dict(json.load(stream))
            self._iteration = self._checkpointed = int(self._counts.get(run_context.run_config.name, 0))

    def _store_count(self, run_name: str) -> None:
        self._counts[run_name] = self._checkpointed
        path = os.path.join(self._logger.logdir, _COUNTS_FILE)
        with files.replacing(path, f"{path}.tmp") as temporary, open(temporary, "w") as stream:
            json.dump(self._counts, stream)


def _mean(values: Sequence[Any]) -> Any:
    """Of each number, over the workers that reported it. Anything else is the first worker's."""
    first = values[0]
    if isinstance(first, Mapping):
        reports = [value for value in values if isinstance(value, Mapping)]
        keys = dict.fromkeys(key for report in reports for key in report)
        return {
            key: first[key] if key in STEP_KEYS and key in first else _mean([r[key] for r in reports if key in r])
            for key in keys
        }
    numbers = [value for value in values if type(value) in (int, float)]
    if type(first) not in (int, float) or all(number == first for number in numbers):
        return first
    return sum(numbers) / len(numbers)
