"""One Tune trial as a `Run`, which all of our callbacks share."""

from __future__ import annotations

import os
import posixpath
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tune_loggers.core.hparams import HParamColumns
from tune_loggers.core.names import DONE, PROGRESS_FILE, RECORD_FILE, RESULT_FILE, is_of_this_run, is_ours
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
    Record,
)
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.backlog import Backlog
from tune_loggers.integrations.shared_run import SharedRun
from tune_loggers.loggers.description import Description
from tune_loggers.loggers.run import LoggerClass
from tune_loggers.loggers.timeline import Restart
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.location import Location
from tune_loggers.storage.uploaded import UploadedDirectory

# The start of a file with at least one whole record, where the records say which trial made them.
_NAMES_ITS_TRIAL = {
    PROGRESS_FILE: re.compile(rb"(?:[^\n]*,)?trial_id(?:,[^\n]*|\r)?\n[^\n]+\n"),
    RESULT_FILE: re.compile(rb'[^\n]*"trial_id":[^\n]*\n'),
}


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
                    self.uploaded.unsynced = Path(trial.local_path)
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
        self._writer: SharedRun | Backlog = self.run if is_reached else Backlog(self.run)
        #: Those that have joined, in order.
        self.callbacks: list[Any] = []
        #: The one of them that looks for a pause at each of Tune's steps.
        self.watcher: Any = None
        self._may_differ = False
        #: The checkpoint that the trial last saved or started from. PBT puts another object in its place.
        self._checkpoint: Any = None
        self._saved_paths: set[str] = set()
        self._restart: Restart | None = None
        self._error: dict[str, str] | None = None
        self._state = "new"
        self._is_stopping = False

    def join(
        self, callback: object, follows: bool, classes: Sequence[LoggerClass], options: Options, columns: HParamColumns
    ) -> None:
        """A callback that ``follows`` is given each result just as the one that joined before it was."""
        previous = id(self.callbacks[-1]) if follows else 0
        self.callbacks.append(callback)
        self._writer.join(id(callback), previous, classes, options, columns)

    def log(self, callback: object, result: dict[str, Any]) -> None:
        """Write a result for this callback and its followers, unless that is done already."""
        share = self.run.shares[id(callback)]
        written, share.written = share.written, None
        if written is result:
            return
        if written is not None:  # A callback of the user's wraps ours, and gives each a dict of its own.
            with suppress(Exception):  # Arrays may not compare.
                if written == result:
                    return
            self._writer.stop_following()
        for follower in share.followers:
            follower.written = result
        self._state = "running"
        if isinstance(result, dict) and result.get(DONE) is True:
            self._is_stopping = ray_private.is_stopping_at_this_result(self.trial)
        if callback is not self.callbacks[0] and not self._may_differ:  # The CSV may lack what this one is given.
            self._may_differ = True
            self._writer.add_to_record(PARTIAL, [PROGRESS_FILE])
        self._writer.log(result, share.all_loggers)

    def describe(self, description: Description) -> None:
        self._writer.describe(description)

    def configure(self, callback: object, config: Any) -> None:
        self._writer.configure_for(id(callback), config)

    # Each callback passes on the events below, and only the first to do so counts.

    def started(self) -> None:
        """Tune is about to restore ``trial.checkpoint``, which says why the trial starts."""
        checkpoint = self.trial.checkpoint
        if self._state == "starting" and checkpoint is self._checkpoint:
            return
        path = checkpoint and checkpoint.path.rstrip("/")
        if path and self._is_exploit(checkpoint, path):
            self._restart = Restart(EXPLOITED, path, posixpath.basename(posixpath.dirname(path)))
        elif self._restart is None or self.run.position.restart is self._restart:  # An unrecorded exploit stays one.
            self._restart = Restart(REPLAYED, path, error=self._error) if path or self._has_results else Restart()
        if self._state == "paused":  # The restart itself is recorded only with the next result.
            self._writer.add_to_record(RESUMED)
        self._checkpoint, self._error, self._state = checkpoint, None, "starting"
        self._writer.restarting(self._restart)

    @property
    def _has_results(self) -> bool:
        return self.run.position.has_results or self.waits_for_storage

    def _is_exploit(self, checkpoint: Any, path: str) -> bool:
        if self._state != "new":
            # Replaying a PBT schedule saves the trial's own weights, and calls no hook for that.
            if posixpath.dirname(path) == self.run.directory.stored_at and path not in self._saved_paths:
                self.saved()
            return checkpoint is not self._checkpoint
        # A new driver has only paths to go by. Another trial's is an exploit, unless the trial has been there before.
        own, sweep = self.run.directory.stored_at, posixpath.dirname(self.run.directory.stored_at)
        last = self.run.existing.record.last(CHECKPOINT, RESTARTED)
        is_anothers = posixpath.dirname(posixpath.dirname(path)) == sweep and posixpath.dirname(path) != own
        return is_anothers and last.get("checkpoint") != self.run.record.relative(path)

    def saved(self) -> None:
        checkpoint = self.trial.checkpoint
        if checkpoint is not None and checkpoint is not self._checkpoint:
            self._checkpoint = checkpoint
            self._saved_paths.add(checkpoint.path.rstrip("/"))
            self._writer.saved(checkpoint.path)

    def failed_and_retries(self) -> None:
        self._error, self._state = ray_private.trial_error(self.trial), "retrying"

    def paused(self) -> None:
        if self._state == "running":
            self._state = "paused"
            self._writer.pause()

    def leave(self, callback: object, status: str, error: BaseException | dict[str, str] | None) -> None:
        if self._state != "ended":
            self._state = "ended"
            self._resume_if_there_may_be_history()
            self.catch_up_with_storage()
            self._writer = self.run
            stopped = status == FINISHED and (self._is_stopping or ray_private.was_stopped_between_results(self.trial))
            self.run.problems.attempt(partial(self.run.set_status, status, error, stopped))
        loggers = self.run.shares.pop(id(callback)).loggers
        if self.run.shares:
            self.run.call(loggers, "close")
        else:
            self.run.close(loggers, wait=False)

    @property
    def is_closed(self) -> bool:
        return self._state == "ended" and not self.run.shares

    def lend_files(self) -> list[str]:
        """Put the files into Tune's staging directory, for callbacks that look there. Returns the paths made."""
        lent = []
        for path in Path(self.uploaded.path).rglob("*") if self.uploaded else ():
            target = Path(self.trial.local_path, path.relative_to(self.run.directory.path))
            with suppress(OSError):
                if path.is_file() and not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    lent.append(str(target))
                    try:
                        os.link(path, target)
                    except OSError:  # It is on another disk.
                        shutil.copyfile(path, target)
        return lent

    # While storage could not be reached at the start

    @property
    def waits_for_storage(self) -> bool:
        return self._writer is not self.run

    def _resume_if_there_may_be_history(self) -> None:
        """Only then is it worth having the driver wait for storage once more."""
        if not (self.uploaded and isinstance(self._writer, Backlog)):
            return
        if self._checkpoint is not None or self._writer.first_iteration != 1:
            with suppress(OSError):
                self.uploaded.resume(is_in_use=True)

    def catch_up_with_storage(self) -> None:
        """Act on what the uploader has learnt."""
        if not (self.uploaded and isinstance(backlog := self._writer, Backlog)):
            return
        if self.uploaded.unmerged is not None:
            self._writer = self.run
            self.run.problems.attempt(partial(self._log_after_history, self.uploaded, backlog))
        elif self.uploaded.has_resumed or backlog.is_full:
            self._writer = self.run
            self.uploaded.may_divert = True

    def _log_after_history(self, uploaded: UploadedDirectory, backlog: Backlog) -> None:
        self.run.call([logger for share in self.run.shares.values() for logger in share.loggers], "close")
        uploaded.start_over()
        self._writer = self.run = self._new_run()
        backlog.replay(self.run)


def open_trial_directory(
    location: Location, trial_id: str | None, problems: Problems, options: Options, has_extras: bool = False
) -> UploadedDirectory:
    """Users' loggers may have written any file, so for them all but Tune's own are fetched."""
    wanted = _is_not_tunes if has_extras else is_ours
    is_foreign = partial(_is_another_trials, trial_id) if trial_id else None
    return UploadedDirectory(location, problems, options.upload_every, wanted, is_foreign, is_private=True)


def _is_not_tunes(name: str) -> bool:
    return is_of_this_run(name) and not name.startswith(("checkpoint_", "error."))


def _is_another_trials(trial_id: str, directory: Path) -> bool:
    """A ``trial_dirname_creator`` gives the same directories again when an experiment is run anew."""
    with suppress(OSError, ValueError):
        opened = Record((directory / RECORD_FILE).read_bytes()).of_kind(OPENED)
        if ids := {entry.get("trial_id") for entry in opened} - {None}:
            return trial_id not in ids
    for name, pattern in _NAMES_ITS_TRIAL.items():
        with suppress(OSError), (directory / name).open("rb") as stream:
            if pattern.match(start := stream.read(2**20)):
                return trial_id.encode() not in start
    return False
