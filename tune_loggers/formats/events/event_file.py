"""Event files: their names, and appending to the current one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable

from tune_loggers.core import forks
from tune_loggers.formats.events.encode import event_record
from tune_loggers.storage import files

_STEM = "events.out.tfevents."
_STAMPED = re.compile(r"events\.out\.tfevents\.(\d{10})(?!\d)")


def is_event_file(name: str) -> bool:
    return "tfevents" in name and not name.endswith((".profile-empty", ".tmp"))


def event_files(directory: str) -> list[str]:
    """The names of a directory's event files, in the order that TensorBoard reads them."""
    try:
        with os.scandir(directory) as entries:
            return sorted(entry.name for entry in entries if is_event_file(entry.name) and entry.is_file())
    except FileNotFoundError:
        return []


def stamps(directory: str) -> dict[str, int]:
    """The second in each event file's name."""
    matches = map(_STAMPED.match, event_files(directory))
    return {match.string: int(match[1]) for match in matches if match}


def _next_name(directory: str, suffix: str, previous: str) -> str:
    """A name that sorts after the existing ones, short enough for a 225-character Windows folder."""
    newest = max([previous, *stamps(directory)])  # The previous file may be deleted here, but live on in storage.
    second = max(int(time.time()), int(stamped[1]) if (stamped := _STAMPED.match(newest)) else 0)
    for counter in range(256):
        name = f"{_STEM}{second:010d}.{counter:02x}"
        if name > newest:
            return name + suffix
    return f"{_STEM}{second + 1:010d}.00{suffix}"


def _version_record() -> bytes:
    return event_record(wall_time=time.time(), file_version="brain.Event:2")


class FirstFiles:
    """Puts records in new files that TensorBoard reads before all others."""

    def __init__(self, directory: str, before: int) -> None:
        """Their names come ``before`` that second, even once the directory has been emptied."""
        self._directory = directory
        self._second = before

    def write(self, records: bytes) -> None:
        self._second = min([self._second, *stamps(self._directory).values()]) - 1
        os.makedirs(self._directory, exist_ok=True)
        files.create(os.path.join(self._directory, f"{_STEM}{self._second:010d}.00"), _version_record() + records)


class EventFile:
    """Appends records to a file that it creates on the first write.

    Readers stop for good at a torn record, and lose their place in a file that shrinks. So after a
    short write, a fork or a deletion, the file is left alone and a new one begins.
    """

    def __init__(
        self, directory: str, suffix: str = "", on_deleted: Callable[[], bytes] = bytes, after: str = ""
    ) -> None:
        """``on_deleted`` is called when the file has vanished, and returns records to write again.

        Its names sort ``after`` that one, even once the directory has been emptied.
        """
        self._directory = directory
        self._suffix = suffix
        self._on_deleted = on_deleted
        self._preamble = b""
        self._path = ""
        self._last_name = after
        self._size = 0
        self._pid = forks.pid
        self._unsynced: list[str] = []

    def write(self, records: bytes) -> None:
        """Write all of the records, or raise ``OSError``."""
        if self._path and self._pid == forks.pid:
            try:
                self._size = files.append(self._path, records, self._size)
            except FileNotFoundError:
                self._preamble = self._on_deleted()
            except (files.FileChangedError, files.ShortWriteError):
                pass
            else:
                return
        self._path = ""
        os.makedirs(self._directory, exist_ok=True)
        while not self._path:
            name = _next_name(self._directory, self._suffix, self._last_name)
            path = os.path.join(self._directory, name)
            try:
                self._size = files.create(path, _version_record() + self._preamble + records)
            except FileExistsError:  # Another process was quicker, unless that is no file at all.
                if os.path.isfile(path):
                    continue
                raise
            self._path, self._pid, self._preamble = path, forks.pid, b""
            self._last_name = name
            self._unsynced.append(path)

    def sync(self) -> None:
        for path in self._unsynced:
            files.sync(path)
        del self._unsynced[:-1]

    def close(self) -> None:
        """Leave the file for good; a later write begins another."""
        self._path = ""
