"""The files of a summary writer."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable
from typing import NamedTuple

from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.event_file import EventFile
from tune_loggers.storage import files
from tune_loggers.storage.outbox import Outbox

EVENTS, REPLACE, APPEND = "events", "replace", "append"


class Parcel(NamedTuple):
    """Records for the run at ``path`` below the log directory, or the contents of a file there."""

    action: str
    path: str
    data: bytes
    calls: int = 1


def inside(logdir: str, path: str) -> str:
    """A slash-separated path of users' text, as one that cannot leave ``logdir``."""
    return os.path.join(logdir, *(files.distinct_name(part) for part in path.split("/") if part not in ("", ".")))


class Folder:
    """Writes parcels. It creates nothing before the first, and holds those that fail."""

    def __init__(self, logdir: str, suffix: str) -> None:
        self.logdir = logdir
        self.suffix = suffix
        self._problems = Problems()
        self._outbox: Outbox[Parcel] = Outbox(f"the summaries in {logdir}", self._deliver, self._problems)
        self._runs: dict[str, EventFile] = {}
        self._unsynced: set[EventFile] = set()
        self._lock = threading.RLock()

    @property
    def is_behind(self) -> bool:
        return len(self._outbox) > 0

    def write(self, parcels: Iterable[Parcel]) -> None:
        with self._lock:
            self._outbox.retry()
            for parcel in parcels:
                self._outbox.send(parcel, len(parcel.data), parcel.calls)

    def _deliver(self, parcel: Parcel) -> None:
        path = inside(self.logdir, parcel.path)
        if parcel.action == EVENTS:
            file = self._runs.get(path) or self._runs.setdefault(path, EventFile(path, self.suffix))
            file.write(parcel.data)
            self._unsynced.add(file)
            return
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if parcel.action == APPEND and os.path.exists(path):
            files.append(path, parcel.data, os.path.getsize(path))
            return
        with files.replacing(path, f"{path}.tmp") as temporary, open(temporary, "wb") as stream:
            stream.write(parcel.data)

    def sync(self) -> None:
        with self._lock:
            self._problems.attempt(self._outbox.retry, *(file.sync for file in self._unsynced))
            self._unsynced.clear()

    def close(self) -> None:
        """A later write begins new event files."""
        with self._lock:
            self._outbox.close()
            self._runs.clear()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # Another thread may have held it.
