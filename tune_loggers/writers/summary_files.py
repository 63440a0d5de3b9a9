"""The files of a summary writer."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from tune_loggers.core import forks
from tune_loggers.core.names import PROJECTOR_CONFIG
from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.event_file import EventFile, newest_by_directory
from tune_loggers.storage import files
from tune_loggers.storage.append import AppendFile, RetryBuffer
from tune_loggers.storage.destination import checked_destination, open_uploaded
from tune_loggers.storage.location import printable
from tune_loggers.storage.paths import distinct_name, is_uri

if TYPE_CHECKING:
    from tune_loggers.storage.uploaded import UploadedDirectory

EVENTS, REPLACE, APPEND = "events", "replace", "append"


class PendingWrite(NamedTuple):
    """``EVENTS`` for the run at ``path`` below the log directory, or data to ``REPLACE`` or ``APPEND`` to a file."""

    action: str
    path: str
    data: bytes
    #: How many of the user's calls it holds, which are counted if it is lost.
    calls: int = 1


def inside(logdir: str, path: str) -> str:
    """A slash-separated path of users' text, as one that cannot leave ``logdir``."""
    return os.path.join(logdir, *(distinct_name(part) for part in path.split("/") if part not in ("", ".")))


class SummaryFiles:
    """Makes the pending writes. It creates no file before the first, and holds those that fail for a retry."""

    def __init__(self, logdir: str, suffix: str, filesystem: Any = None, upload_every: float = 10) -> None:
        """With a URI or a ``filesystem``, the files are written to a local copy, and uploaded from there."""
        self.logdir = logdir
        self.is_uploaded = filesystem is not None or is_uri(logdir)
        self._suffix = suffix
        self._destination = logdir, filesystem
        self._upload_every = upload_every
        self.uploaded: UploadedDirectory | None = None
        self._problems = Problems()
        self._retries: RetryBuffer[PendingWrite] = RetryBuffer(
            f"the summaries in {printable(logdir)}", self._deliver, self._problems
        )
        self._runs: dict[str, EventFile] = {}
        #: By directory, the last event file that may be in storage only. New ones must sort after it.
        self._newest: dict[str, str] = {}
        self._unsynced: set[EventFile] = set()
        self._lock = threading.RLock()
        self._is_connected = False
        forks.watchers.add(self)

    @property
    def is_behind(self) -> bool:
        return len(self._retries) > 0

    def connect(self) -> None:
        """Make ``logdir`` the local copy, if the files are uploaded. Raises ``OSError`` if they cannot be."""
        if self.uploaded:
            self.uploaded.reopen()
        elif self.is_uploaded and (location := checked_destination(*self._destination)):
            self.uploaded = open_uploaded(location, self._problems, self._upload_every, PROJECTOR_CONFIG.__eq__)
            self.logdir = self.uploaded.path
        if self.uploaded:
            self._note_taken(os.path.join(self.logdir, *name.split("/")) for name in self.uploaded.stored_names())
        self._is_connected = True

    def _note_taken(self, paths: Iterable[str]) -> None:
        earlier = (os.path.join(directory, name) for directory, name in self._newest.items())
        self._newest = newest_by_directory([*earlier, *paths])

    def write(self, writes: Iterable[PendingWrite]) -> None:
        with self._lock:
            self._retries.retry()
            for write in writes:
                self._retries.send(write, len(write.data), write.calls)

    def _deliver(self, write: PendingWrite) -> None:
        if not self._is_connected:
            self.connect()
        if self.uploaded:
            self.uploaded.written()
        path = inside(self.logdir, write.path)
        if write.action == EVENTS:
            file = self._runs.get(path) or self._new_run(path)
            file.write(write.data)
            self._unsynced.add(file)
            return
        is_missing = write.action == APPEND and not os.path.exists(path)
        if is_missing and self.uploaded and write.path in self.uploaded.stored_names():
            self.uploaded.recover()  # The file was deleted here, and a new one would replace the stored one.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if write.action == APPEND and os.path.exists(path):
            AppendFile(path, os.path.getsize(path)).append(write.data)
            return
        with (
            files.replacing(path, os.path.join(os.path.dirname(path), ".replacing.tmp")) as temporary,
            open(temporary, "wb") as stream,
        ):
            stream.write(write.data)

    def _new_run(self, path: str) -> EventFile:
        after = self._newest.get(path, "")
        self._runs[path] = EventFile(path, self._suffix, after=after, is_partial_copy=self.is_uploaded)
        return self._runs[path]

    def sync(self) -> None:
        with self._lock:
            self._problems.attempt(self._retries.retry, *(file.sync for file in self._unsynced))
            self._unsynced.clear()
        if self.uploaded:
            self.uploaded.flush()

    def close(self) -> None:
        """A later write begins new event files."""
        with self._lock:
            self._retries.close()
            self._leave_files()
        if self.uploaded:
            self.uploaded.close()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread may have held it.
        self._leave_files()

    def _leave_files(self) -> None:
        self._note_taken(file.path for file in self._runs.values())
        self._runs.clear()
        self._is_connected = False
