"""Event files: their names, and appending to the current one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable

from tune_loggers.core.names import is_event_file
from tune_loggers.formats.events.encode import event_record
from tune_loggers.storage import append
from tune_loggers.storage.append import RollingFile

_STEM = "events.out.tfevents."
_STAMPED = re.compile(r"events\.out\.tfevents\.(\d{10})(?!\d)")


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


def newest_by_directory(paths: Iterable[str]) -> dict[str, str]:
    """The name of the last event file in each directory that these paths lead to."""
    return {directory: name for directory, name in sorted(map(os.path.split, paths)) if _STAMPED.match(name)}


def _next_name(directory: str, previous: str) -> str:
    """A name that sorts after the existing ones, short enough for a 225-character Windows folder."""
    newest = max([previous, *stamps(directory)])  # The previous file may be deleted here, but live on in storage.
    second = max(int(time.time()), int(stamped[1]) if (stamped := _STAMPED.match(newest)) else 0)
    for counter in range(256):
        name = f"{_STEM}{second:010d}.{counter:02x}"
        if name > newest:
            return name
    return f"{_STEM}{second + 1:010d}.00"


def _version_record() -> bytes:
    return event_record(wall_time=time.time(), file_version="brain.Event:2")


class FirstFiles:
    """Puts records in new files that TensorBoard reads before all others."""

    def __init__(self, directory: str, before: int) -> None:
        """The files' names are stamped earlier than the second ``before``, even if the directory is emptied."""
        self._directory = directory
        self._second = before

    def write(self, records: bytes) -> None:
        self._second = min([self._second, *stamps(self._directory).values()]) - 1
        os.makedirs(self._directory, exist_ok=True)
        append.create(os.path.join(self._directory, f"{_STEM}{self._second:010d}.00"), _version_record() + records)


class EventFile(RollingFile):
    """The event files that one writer adds to a directory."""

    def __init__(
        self,
        directory: str,
        suffix: str = "",
        on_deleted: Callable[[], bytes] | None = None,
        after: str = "",
        is_partial_copy: bool = False,
    ) -> None:
        """The files' names sort later than the name ``after``, even if the directory is emptied.

        If the directory ``is_partial_copy`` of a stored one, a name that is free here may be taken there.
        Each name then gets a random part of its own.
        """

        def next_path() -> str:
            name = _next_name(directory, os.path.basename(self.path) or after)
            return os.path.join(directory, name + (f".{os.urandom(6).hex()}" if is_partial_copy else "") + suffix)

        super().__init__(next_path, _version_record, on_deleted)
