"""One Tune trial as a `LiveRun`, which all of our callbacks share."""

from __future__ import annotations

import copy
import os
import posixpath
import re
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

from tune_loggers.core.config import HParamColumns
from tune_loggers.core.machine import SystemSample
from tune_loggers.core.names import (
    DONE,
    ITERATION,
    PARAMS_JSON,
    PARAMS_PICKLE,
    PROGRESS_FILE,
    RESULT_FILE,
    is_of_this_run,
    is_ours,
)
from tune_loggers.core.options import Options
from tune_loggers.core.problems import Problems
from tune_loggers.formats.record import (
    CHECKPOINT,
    EXPLOITED,
    FINISHED,
    OPENED,
    PARTIAL,
    REPLAYED,
    RESTARTED,
    RESUMED,
)
from tune_loggers.integrations import ray_private
from tune_loggers.loggers.csv import CSVLogger
from tune_loggers.loggers.json import JsonLogger
from tune_loggers.loggers.run import LiveRun, LoggerClass
from tune_loggers.loggers.timeline import Restart, read_record
from tune_loggers.storage.directory import Directory, remove_quietly
from tune_loggers.storage.location import Location
from tune_loggers.storage.uploaded import UploadedDirectory

# The start of a file with at least one whole record, where the records say which trial made them.
_NAMES_ITS_TRIAL = {
    PROGRESS_FILE: re.compile(rb"(?:[^\n]*,)?trial_id(?:,[^\n]*|\r)?\n[^\n]+\n"),
    RESULT_FILE: re.compile(rb'[^\n]*"trial_id":[^\n]*\n'),
}
# The files that a restored trial adds to. Event files are not among them, since it starts a new one.
_REWRITTEN_FILES = {CSVLogger: [PROGRESS_FILE], JsonLogger: [RESULT_FILE, PARAMS_JSON, PARAMS_PICKLE]}
_MAX_CALLS = 10_000  # in a backlog


class TrialRun:
    """Each callback `join`s with its loggers, and the run closes when the last of them has left.

    If storage cannot be reached as the trial starts, logging goes ahead locally, through a `Backlog`. Should storage
    then turn out to hold earlier results, the backlog is logged again after them.
    """

    def __init__(
        self, trial: Any, problems: Problems, options: Options, tags: Sequence[str], has_extras: bool, is_new: bool
    ) -> None:
        """A trial that ``is_new`` can have no history, so the driver does not wait to ask storage for it."""
        self.trial = trial
        self.uploaded: UploadedDirectory | None = None
        is_reached = True
        if location := ray_private.stored_location(trial):
            self.uploaded = open_trial_directory(location, trial.trial_id, problems, options, has_extras)
            try:
                self.uploaded.may_divert = is_new and not self.uploaded.local.has_logs
                if not self.uploaded.may_divert:
                    self.uploaded.tune_staging_dir = Path(trial.local_path)
                    self.uploaded.resume()
            except OSError as error:
                is_reached = False
                if problems.strict:
                    raise
                self.uploaded.warn_of_outage(error)
        directory = self.uploaded or Directory(trial.local_path, problems, is_private=True)
        self._new_run = partial(SharedRun, directory, trial.config, trial, tags, options.mask_secrets)
        self.run = self._new_run()
        #: Every change to the open run goes through this.
        self.writer: SharedRun | Backlog = self.run if is_reached else Backlog(self.run)
        #: Those that have joined, in order.
        self.callbacks: list[Any] = []
        #: The one callback that samples the trial, and looks for a pause at each of Tune's steps.
        self.watcher: Any = None
        self._is_csv_marked_partial = False
        #: The checkpoint that the trial last saved or started from. PBT puts another object in its place.
        self._checkpoint: Any = None
        self._saved_paths: set[str] = set()
        self._restart: Restart | None = None
        self._error: dict[str, str] | None = None
        self._state = "new"  # then "starting", "running", "paused", "retrying" or "ended"
        self._is_stopping = False

    def join(
        self, callback: object, follows: bool, classes: Sequence[LoggerClass], options: Options, columns: HParamColumns
    ) -> None:
        """Add a callback's loggers. If it ``follows`` the last callback to join, that one writes results for both."""
        previous = id(self.callbacks[-1]) if follows else 0
        self.callbacks.append(callback)
        self.writer.join(id(callback), previous, classes, options, columns)

    def log(self, callback: object, result: dict[str, Any]) -> None:
        """Write a result for this callback and its followers, unless that is done already."""
        own = self.run.by_callback[id(callback)]
        written, own.written = own.written, None
        if written is result:
            return
        if written is not None:  # A callback of the user's wraps ours, and gives each a dict of its own.
            with suppress(Exception):  # Arrays may not compare.
                if written == result:
                    return
            self.writer.stop_following()
        for follower in own.followers:
            follower.written = result
        self._state = "running"
        if isinstance(result, dict) and result.get(DONE) is True:
            self._is_stopping = ray_private.is_stopping_at_this_result(self.trial)
        if callback is not self.callbacks[0] and not self._is_csv_marked_partial:  # Its results may differ.
            self._is_csv_marked_partial = True
            self.writer.add_to_record(PARTIAL, [PROGRESS_FILE])
        self.writer.log_for(id(callback), result)

    # Each callback passes on the events below, and only the first to do so counts.

    def started(self) -> None:
        """The trial starts or restarts. ``trial.checkpoint``, which Tune is about to restore, tells why."""
        checkpoint = self.trial.checkpoint
        if self._state == "starting" and checkpoint is self._checkpoint:
            return
        path = checkpoint and checkpoint.path.rstrip("/")
        if path and self._is_exploit(checkpoint, path):
            self._restart = Restart(EXPLOITED, path, posixpath.basename(posixpath.dirname(path)))
        elif self._restart is None or self.run.position.restart is self._restart:  # Keep an unrecorded exploit.
            may_have_results = self.run.position.has_results or self.waits_for_storage
            self._restart = Restart(REPLAYED, path, error=self._error) if path or may_have_results else Restart()
        if self._state == "paused":  # The restart itself is recorded only with the next result.
            self.writer.add_to_record(RESUMED)
        self._checkpoint, self._error, self._state = checkpoint, None, "starting"
        self.writer.restarting(self._restart)

    def _is_exploit(self, checkpoint: Any, path: str) -> bool:
        if self._state != "new":
            # Replaying a PBT schedule saves the trial's own weights, and calls no hook for that.
            if posixpath.dirname(path) == self.run.directory.stored_at and path not in self._saved_paths:
                self.saved()
            return checkpoint is not self._checkpoint
        # A new driver has only paths to go by. Another trial's checkpoint is an exploit, unless it is recorded already.
        own, holder = self.run.directory.stored_at, posixpath.dirname(path)
        last = self.run.existing.record.last(CHECKPOINT, RESTARTED)
        is_anothers = holder != own and posixpath.dirname(holder) == posixpath.dirname(own)
        return is_anothers and last.get("checkpoint") != self.run.record.relative(path)

    def saved(self) -> None:
        checkpoint = self.trial.checkpoint
        if checkpoint is not None and checkpoint is not self._checkpoint:
            self._checkpoint = checkpoint
            self._saved_paths.add(checkpoint.path.rstrip("/"))
            self.writer.saved(checkpoint.path)

    def failed_and_retries(self) -> None:
        self._error, self._state = ray_private.trial_error(self.trial), "retrying"

    def paused(self) -> None:
        if self._state == "running":
            self._state = "paused"
            self.writer.pause()

    def leave(self, callback: object, status: str, error: BaseException | dict[str, str] | None) -> None:
        if self._state != "ended":
            self._state = "ended"
            self._resume_if_there_may_be_history()
            self.catch_up_with_storage()
            self.writer = self.run
            stopped = status == FINISHED and (self._is_stopping or ray_private.was_stopped_between_results(self.trial))
            self.run.problems.attempt(partial(self.run.set_status, status, error, stopped))
        loggers = self.run.by_callback.pop(id(callback)).loggers
        if self.run.by_callback:
            self.run.call(loggers, "close")
        else:
            self.run.close(loggers, wait=False)

    @property
    def is_closed(self) -> bool:
        return self._state == "ended" and not self.run.by_callback

    def link_files_into_staging(self, stack: ExitStack) -> None:
        """Put the files into Tune's staging directory, for callbacks that look there, until the ``stack`` closes."""
        for path in Path(self.uploaded.path).rglob("*") if self.uploaded else ():
            target = Path(self.trial.local_path, path.relative_to(self.run.directory.path))
            with suppress(OSError):
                if path.is_file() and not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    stack.callback(remove_quietly, target)
                    try:
                        os.link(path, target)
                    except OSError:  # It is on another disk.
                        shutil.copyfile(path, target)

    # While storage could not be reached at the start

    @property
    def waits_for_storage(self) -> bool:
        return self.writer is not self.run

    def _resume_if_there_may_be_history(self) -> None:
        """Try once more to fetch the trial's earlier logs, if it may have some. The driver waits for this."""
        if not (self.uploaded and isinstance(self.writer, Backlog)):
            return
        if self._checkpoint is not None or self.writer.first_iteration != 1:
            with suppress(OSError):
                self.uploaded.resume(is_in_use=True)

    def catch_up_with_storage(self) -> None:
        """End the backlog, once the uploader has found out whether storage holds earlier results."""
        if not (self.uploaded and isinstance(backlog := self.writer, Backlog)):
            return
        if self.uploaded.stored_history is not None:
            self.writer = self.run
            self.run.problems.attempt(partial(self._log_after_history, self.uploaded, backlog))
        elif self.uploaded.has_resumed or backlog.is_full:
            self.writer = self.run
            self.uploaded.may_divert = True

    def _log_after_history(self, uploaded: UploadedDirectory, backlog: Backlog) -> None:
        self.run.call([logger for one in self.run.by_callback.values() for logger in one.loggers], "close")
        uploaded.start_over()
        self.writer = self.run = self._new_run()
        backlog.replay(self.run)


def open_trial_directory(
    location: Location, trial_id: str | None, problems: Problems, options: Options, has_extras: bool = False
) -> UploadedDirectory:
    """A trial's local copy. Users' loggers may write any file, so with ``has_extras`` all but Tune's are fetched."""
    wanted = _is_not_tunes if has_extras else is_ours
    is_foreign = partial(_is_another_trials, trial_id) if trial_id else None
    return UploadedDirectory(location, problems, options.upload_every, wanted, is_foreign, is_private=True)


def _is_not_tunes(name: str) -> bool:
    return is_of_this_run(name) and not name.startswith(("checkpoint_", "error."))


def _is_another_trials(trial_id: str, directory: Path) -> bool:
    """Whether the logs are another trial's, as when a ``trial_dirname_creator`` repeats a name in a new experiment."""
    if ids := {entry.get("trial_id") for entry in read_record(directory).of_kind(OPENED)} - {None}:
        return trial_id not in ids
    for name, pattern in _NAMES_ITS_TRIAL.items():
        with suppress(OSError), (directory / name).open("rb") as stream:
            if pattern.match(start := stream.read(2**20)):
                return trial_id.encode() not in start
    return False


@dataclass(eq=False)
class CallbackLoggers:
    """The loggers that one callback has for a trial."""

    loggers: list[Any]
    #: The callbacks that Tune gives the same result next. This one writes it for them.
    followers: list[CallbackLoggers] = field(default_factory=list)
    #: Its own loggers and theirs.
    all_loggers: list[Any] = field(default_factory=list)
    #: The result that an earlier callback has just written for this one.
    written: object = None


class SharedRun(LiveRun):
    """A run to which each of several callbacks brings its own loggers. A ``key`` is a callback's id."""

    def __init__(self, directory: Directory, config: Any, trial: Any, tags: Sequence[str], mask_secrets: bool) -> None:
        super().__init__(directory, config, trial=trial, tags=tags, mask_secrets=mask_secrets)
        self.by_callback: dict[int, CallbackLoggers] = {}

    def join(
        self, key: int, previous: int, classes: Sequence[LoggerClass], options: Options, columns: HParamColumns
    ) -> None:
        """Start a callback's loggers. It follows the ``previous`` callback, if there is one with that key."""
        self._remove_tunes_copies(classes)
        self.hparam_columns = columns
        loggers, leader = self.start(classes, options), self.by_callback.get(previous)
        own = self.by_callback[key] = CallbackLoggers(loggers, all_loggers=loggers.copy())
        for earlier in self.by_callback.values():
            if leader is earlier or leader in earlier.followers:
                earlier.followers.append(own)
                earlier.all_loggers += loggers
        self.open()

    def _remove_tunes_copies(self, classes: Sequence[LoggerClass]) -> None:
        """Delete logs that Ray's loggers or an earlier release left in staging, or Tune would sync them over ours."""
        if isinstance(self.directory, UploadedDirectory) and self.directory.has_resumed:
            for writer, names in _REWRITTEN_FILES.items():
                if any(isinstance(kind, type) and issubclass(kind, writer) for kind in classes):
                    for name in names:
                        Path(self.trial.local_path, name).unlink(missing_ok=True)

    def stop_following(self) -> None:
        """Have each callback write its own results from now on."""
        for own in self.by_callback.values():
            own.followers, own.all_loggers = [], own.loggers.copy()

    def log_for(self, key: int, result: dict[str, Any]) -> None:
        self.log(result, self.by_callback[key].all_loggers)

    def configure_for(self, key: int, config: Any) -> None:
        self.configure(config)
        self.call(self.by_callback[key].loggers, "update_config", config)

    def add_to_record(self, kind: str, *arguments: Any) -> None:
        self.locked(self.record.add, kind, *arguments)

    def add_sample(self, sample: SystemSample) -> None:
        """Record the memory, CPU and GPU of the process that trains."""
        self.locked(self.system.add, sample)


class Backlog:
    """Stands in for a `SharedRun` while the trial's history cannot be fetched, and keeps each call.

    Joining the files themselves would not do. A CSV's columns, the steps and the record all depend on earlier rows.
    """

    def __init__(self, run: SharedRun) -> None:
        self._run = run
        self._calls: list[Callable[[SharedRun], object]] = []
        self.first_iteration: Any = None

    def __getattr__(self, method: str) -> Callable[..., None]:
        return partial(self._keep_and_call, method)

    def _keep_and_call(self, method: str, *arguments: Any) -> None:
        self._calls.append(call := methodcaller(method, *arguments))
        call(self._run)

    def log_for(self, key: int, result: dict[str, Any]) -> None:
        with suppress(Exception):  # Its arrays are the caller's. What cannot be copied is kept as it is.
            result = copy.deepcopy(result)
        self.first_iteration = self.first_iteration or result.get(ITERATION, 1)
        self._keep_and_call("log_for", key, result)

    @property
    def is_full(self) -> bool:
        return len(self._calls) > _MAX_CALLS

    def replay(self, run: SharedRun) -> None:
        run.problems.attempt(*(partial(call, run) for call in self._calls))
