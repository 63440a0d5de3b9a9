"""Metrics from Ray Train v2, which writes none itself."""

from __future__ import annotations

import copy
import json
import os
import posixpath
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from ray.train.v2.api.callback import UserCallback

from tune_loggers.core.names import ITERATION, SINCE_RESTORE, STEP_KEYS, is_ours
from tune_loggers.core.options import Options
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import Simplifier
from tune_loggers.formats.record import CHECKPOINT, REPLAYED, describe_error
from tune_loggers.integrations.train_private import Controller
from tune_loggers.loggers.base import run_of
from tune_loggers.loggers.record_writer import Description, checked_description
from tune_loggers.loggers.run import LiveRun
from tune_loggers.loggers.timeline import Restart
from tune_loggers.loggers.unified import LOGGERS, check_creator, start_logger
from tune_loggers.storage.location import Location
from tune_loggers.storage.store import open_uploaded

#: In logs without a run record, this file has the count of reports at the last checkpoint, by run name.
_COUNTS_FILE = "train_checkpoints.json"


class TrainLoggerCallback(UserCallback):
    """Logs each ``ray.train.report``: ``RunConfig(callbacks=[TrainLoggerCallback()])``.

    A row's ``training_iteration`` counts reports, and goes back to the last checkpoint's after any restart.
    A validation's metrics are logged at the step of their checkpoint. The logger is closed when the run ends.

    Args:
        logger_creator: A function of the config that returns a logger, as from `tf2_logger_creator_factory`.
            Without one, the logs go beside the run's checkpoints in its ``storage_path``.
        average: Log each number's mean over the workers, instead of rank 0's metrics.
        metric: The flat name of the metric that the runs are judged by, so that no command needs to be told.
        mode: ``"min"`` or ``"max"``, whichever is better.
        origin: Record the command, the git commit and diff, the packages' versions and the host.
    """

    def __init__(
        self,
        logger_creator: Callable[[Any], Any] | None = None,
        *,
        average: bool = False,
        metric: str | None = None,
        mode: str | None = None,
        origin: bool = True,
    ) -> None:
        if logger_creator is not None:
            check_creator(logger_creator)
        self._creator = logger_creator
        self._average = average
        self._description = checked_description(metric, mode, origin)
        self._fit: _Fit | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), average=self._average), (self._creator,), {"_description": self._description}

    def after_report(self, run_context: Any, metrics: list[dict[str, Any]], checkpoint: Any) -> None:
        merged = _mean([Simplifier().plain(m) for m in metrics]) if self._average else metrics[0]
        self._fit_of(run_context).report(merged, checkpoint)

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        self._fit_of(run_context).failed(next(iter(worker_exceptions.values()), None))

    def _fit_of(self, run_context: Any) -> _Fit:
        if self._fit is None or getattr(self._fit.context, "run_id", None) != getattr(run_context, "run_id", None):
            self._fit = _Fit(run_context, self._creator, self._description)
        return self._fit


class _Fit:
    """One call of ``fit``, as seen in the controller's process."""

    def __init__(self, context: Any, creator: Callable[[Any], Any] | None, description: Description) -> None:
        self.context = context
        self._description: Description | None = description
        # Our own creators record a description themselves, so a copy of the creator gets this one merged in.
        if isinstance(of_creator := getattr(creator, "_description", None), dict):
            creator = copy.copy(creator)
            self._description = None
            both = {**of_creator, **description}
            if not ("launch" in of_creator and "launch" in description):
                both.pop("launch", None)
            vars(creator)["_description"] = both
        self._creator = creator or self._log_beside_the_run
        self._problems = Problems()
        self._logger: Any = None
        self._iteration = self._since_restore = 0
        self._is_restarting = True
        self._error: dict[str, str] | None = None
        #: By path, the iteration and step of each checkpoint of this fit, the latest last.
        self._checkpoints: dict[str, tuple[int, int]] = {}
        self._start: tuple[str | None, int] | None = None  # what `_resumed_from` found
        self._controller = Controller.calling()
        if self._controller:
            self._problems.attempt(partial(self._controller.watch, self._restarted, self._ended, self._validated))

    def _log_beside_the_run(self, config: Any) -> Any:
        if self._controller is None:
            raise RuntimeError("without a logger creator, this callback works only inside Ray Train")
        options = Options({})
        directory = open_uploaded(self._controller.stored_at, Problems(), options.upload_every, is_ours)
        return start_logger(LiveRun(directory, config), LOGGERS, options)

    def _open(self) -> None:
        """Create the logger. If that fails, the next report tries again."""
        if self._logger is None:
            self._logger = self._creator(getattr(self.context, "train_loop_config", None) or {})
            if run := run_of(self._logger):
                run.system.sample_every(None)  # This process is Train's controller, which does not train.
            if run and self._description:
                run.describe(self._description)

    def report(self, metrics: Mapping[str, Any], checkpoint: Any) -> None:
        self._problems.attempt(self._open)
        run = run_of(self._logger)
        if self._is_restarting:
            self._start = self._start or self._resumed_from(run, checkpoint)
            latest = [(path, iteration) for path, (iteration, _) in self._checkpoints.items()]
            path, self._iteration = latest[-1] if latest else self._start
            self._is_restarting, self._since_restore = False, 0
            if run and (path or run.position.has_results):
                run.restarting(Restart(REPLAYED if path else None, path, error=self._error))
            self._error = None
        self._iteration += 1
        self._since_restore += 1
        if self._logger is not None:
            own = {SINCE_RESTORE: self._since_restore, **_bookkeeping(checkpoint)}
            self._logger.on_result({ITERATION: self._iteration, **metrics, **own})
        if checkpoint is not None:
            path = _path(checkpoint, run)
            self._checkpoints[path] = self._iteration, run.position.step if run else self._iteration
            if run:
                self._problems.attempt(partial(run.saved, path, reports=self._iteration))

    def _resumed_from(self, run: LiveRun | None, reported: Any) -> tuple[str | None, int]:
        """The checkpoint that an earlier fit of this name left, and its count of reports."""
        controller = self._controller
        if controller and (controller.reports == 1 or controller.latest_checkpoint is None):
            return None, 0
        path = None
        if controller and controller.latest_checkpoint is not reported:  # Ray has registered that one already.
            path = _path(controller.latest_checkpoint, run)
        name = self.context.run_config.name
        if run:
            for entry in reversed(list(run.existing.record.of_kind(CHECKPOINT))):
                stored = posixpath.normpath(posixpath.join(run.directory.stored_at, entry["path"]))
                if path in (stored, entry["path"]) or (not path and stored.split("/")[-2:-1] == [name]):
                    return path or stored, entry.get("reports", 0)
        with suppress(Exception), open(os.path.join(self._logger.logdir, _COUNTS_FILE), "rb") as stream:
            return path, int(json.load(stream)[name])
        return path, ((controller and controller.reports) or 1) - 1

    def failed(self, error: BaseException | None) -> None:
        self._error = describe_error(error) if error else None
        if self._controller is None:
            self._restarted()

    def _restarted(self) -> None:
        self._is_restarting = True

    def _validated(self, checkpoint: Any, metrics: Mapping[str, Any]) -> None:
        self._problems.attempt(partial(self._log_validation, checkpoint, metrics))

    def _log_validation(self, checkpoint: Any, metrics: Mapping[str, Any]) -> None:
        if not metrics or self._logger is None:
            return
        run = run_of(self._logger)
        path = _path(checkpoint, run)
        earlier = (run.record.checkpoint(path, run.existing) if run else None) or {}
        iteration, step = self._checkpoints.get(path) or (earlier["reports"], earlier["step"])
        result = {**metrics, ITERATION: earlier.get("iteration", iteration), **_bookkeeping(checkpoint)}
        with run.at_earlier_step(step) if run else nullcontext():
            self._logger.on_result(result)

    def _ended(self, status: str, error: BaseException | None) -> None:
        self._problems.attempt(self._open)
        if run := run_of(self._logger):
            actions = [partial(run.set_status, status, error and (self._error or error)), self._logger.close]
        else:
            actions = [getattr(self._logger, name) for name in ("flush", "close") if hasattr(self._logger, name)]
        self._problems.attempt(*actions)


def _bookkeeping(checkpoint: Any) -> dict[str, Any]:
    name = checkpoint and posixpath.basename(checkpoint.path.rstrip("/"))
    return {"timestamp": int(time.time()), "checkpoint_dir_name": name}


def _path(checkpoint: Any, run: LiveRun | None) -> str:
    """A checkpoint's path. It begins with its file system's scheme, unless it is stored beside the logs."""
    path: str = checkpoint.path.rstrip("/")
    is_near = run is not None and run.record.relative(path) != path
    return path if is_near or not hasattr(checkpoint, "filesystem") else str(Location(path, checkpoint.filesystem))


def _mean(values: Sequence[Any]) -> Any:
    """The mean of each number, over the workers that reported it. Anything else is the first worker's."""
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
