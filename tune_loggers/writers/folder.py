"""The files of a summary writer."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.event_file import EventFile
from tune_loggers.storage import files
from tune_loggers.storage.destination import checked_destination, open_mirror
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.location import printable
from tune_loggers.storage.outbox import Outbox
from tune_loggers.storage.paths import distinct_name, is_uri

EVENTS, REPLACE, APPEND = "events", "replace", "append"
PROJECTOR_CONFIG = "projector_config.pbtxt"


class Parcel(NamedTuple):
    """Records for the run at ``path`` below the log directory, or the contents of a file there."""

    action: str
    path: str
    data: bytes
    calls: int = 1


def inside(logdir: str, path: str) -> str:
    """A slash-separated path of users' text, as one that cannot leave ``logdir``."""
    return os.path.join(logdir, *(distinct_name(part) for part in path.split("/") if part not in ("", ".")))


class Folder:
    """Writes parcels. It creates nothing before the first, and holds those that fail."""

    def __init__(self, logdir: str, suffix: str, filesystem: Any = None, upload_every: float = 10) -> None:
        """With a URI or a ``filesystem``, the files are written to a local copy, and uploaded from there."""
        self.logdir = logdir
        self.is_uploaded = filesystem is not None or is_uri(logdir)
        # Writers on other machines cannot see our files' names, and may begin in the same second.
        self.suffix = f".{os.urandom(3).hex()}{suffix}" if self.is_uploaded else suffix
        self._destination = logdir, filesystem
        self._upload_every = upload_every
        self.mirror: Directory | None = None
        self._problems = Problems()
        self._outbox: Outbox[Parcel] = Outbox(f"the summaries in {printable(logdir)}", self._deliver, self._problems)
        self._runs: dict[str, EventFile] = {}
        self._unsynced: set[EventFile] = set()
        self._lock = threading.RLock()
        self._is_connected = False

    @property
    def is_behind(self) -> bool:
        return len(self._outbox) > 0

    def connect(self) -> None:
        """Make ``logdir`` the local copy, if the files are uploaded. Raises ``OSError`` if they cannot be."""
        if self.mirror:
            self.mirror.reopen()
        elif self.is_uploaded and (location := checked_destination(*self._destination)):
            self.mirror = open_mirror(location, self._problems, self._upload_every, PROJECTOR_CONFIG.__eq__)
            self.logdir = self.mirror.path
        self._is_connected = True

    def write(self, parcels: Iterable[Parcel]) -> None:
        with self._lock:
            self._outbox.retry()
            for parcel in parcels:
                self._outbox.send(parcel, len(parcel.data), parcel.calls)

    def _deliver(self, parcel: Parcel) -> None:
        if not self._is_connected:
            self.connect()
        if self.mirror:
            self.mirror.written()
        path = inside(self.logdir, parcel.path)
        if parcel.action == EVENTS:
            file = self._runs.get(path) or self._runs.setdefault(path, EventFile(path, self.suffix))
            file.write(parcel.data)
            self._unsynced.add(file)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if parcel.action == APPEND and os.path.exists(path):
            files.Appender(path).append(parcel.data, os.path.getsize(path))
            return
        with (
            files.replacing(path, os.path.join(os.path.dirname(path), ".replacing.tmp")) as temporary,
            open(temporary, "wb") as stream,
        ):
            stream.write(parcel.data)

    def sync(self) -> None:
        with self._lock:
            self._problems.attempt(self._outbox.retry, *(file.sync for file in self._unsynced))
            self._unsynced.clear()
        if self.mirror:
            self.mirror.flush()

    def close(self) -> None:
        """A later write begins new event files."""
        with self._lock:
            self._outbox.close()
            self._runs.clear()
            self._is_connected = False
        if self.mirror:
            self.mirror.close()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread may have held it.
