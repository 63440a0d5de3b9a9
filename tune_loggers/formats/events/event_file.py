"""A directory's event files: their names, appending to the current one, and what the earlier ones hold."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from tune_loggers.core.config import HParam
from tune_loggers.core.names import is_event_file
from tune_loggers.formats.events.encode import (
    HPARAMS_END_TAG,
    HPARAMS_START_TAG,
    EventPosition,
    event_record,
    plugin_of,
    read_hparams,
    read_position,
    read_succeeded,
)
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.storage import append
from tune_loggers.storage.append import RollingFile

_STEM = "events.out.tfevents."
_STAMPED = re.compile(r"events\.out\.tfevents\.(\d{10})(?!\d)")
_SHORT_RECORD = 1024


def event_files(directory: str) -> list[str]:
    """The names of a directory's event files, in the order that TensorBoard reads them."""
    try:
        with os.scandir(directory) as entries:
            return sorted(entry.name for entry in entries if is_event_file(entry.name) and entry.is_file())
    except FileNotFoundError:
        return []


def seconds_by_name(directory: str) -> dict[str, int]:
    """The timestamp in each event file's name, in seconds."""
    matches = map(_STAMPED.match, event_files(directory))
    return {match.string: int(match[1]) for match in matches if match}


def newest_by_directory(paths: Iterable[str]) -> dict[str, str]:
    """The name of the last event file in each directory that these paths lead to."""
    return {directory: name for directory, name in sorted(map(os.path.split, paths)) if _STAMPED.match(name)}


def _next_name(directory: str, previous: str) -> str:
    """A name that sorts after the existing ones, short enough for a 225-character Windows folder."""
    # The previous file may have been deleted here, but still be in storage.
    newest = max([previous, *seconds_by_name(directory)])
    second = max(int(time.time()), int(stamped[1]) if (stamped := _STAMPED.match(newest)) else 0)
    for counter in range(256):
        name = f"{_STEM}{second:010d}.{counter:02x}"
        if name > newest:
            return name
    return f"{_STEM}{second + 1:010d}.00"


def _version_record() -> bytes:
    return event_record(wall_time=time.time(), file_version="brain.Event:2")


def write_first_file(directory: str, before: int, records: bytes) -> int:
    """Put records in a new file that TensorBoard reads before all others, and return its name's timestamp.

    That is earlier than the timestamp ``before``, even if the directory has been emptied.
    """
    second = min([before, *seconds_by_name(directory).values()]) - 1
    os.makedirs(directory, exist_ok=True)
    append.create(os.path.join(directory, f"{_STEM}{second:010d}.00"), _version_record() + records)
    return second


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


class ExistingEvents:
    """A run's tags, HParams and status as TensorBoard shows them, which is from the first record of each."""

    def __init__(self, directory: str) -> None:
        #: By tag, the plugin that shows it.
        self.plugins: dict[str, str] = {}
        self.hparams: dict[str, HParam] | None = None
        self.has_status = False
        self.succeeded: bool | None = None
        #: The step of the last value, or None if nothing was logged.
        self.step: int | None = None
        self.position = EventPosition(None, None, None)
        #: How many results the files hold, by the numbers that they carry.
        self.rows = 0
        for name in event_files(directory):
            for payload in _without_repeats(_payloads(os.path.join(directory, name))):
                with suppress(DecodeError):
                    self._learn(event_pb2.Event.FromString(payload))

    def _learn(self, event: Any) -> None:
        position = read_position(event)
        if position.row is not None and position.row + 1 >= self.rows:
            self.step, self.position, self.rows = event.step, position, position.row + 1
        for value in event.summary.value:
            if value.tag == HPARAMS_START_TAG and self.hparams is None:
                self.hparams = read_hparams(value)
            elif value.tag == HPARAMS_END_TAG and not self.has_status:
                self.has_status, self.succeeded = True, read_succeeded(value)
            elif not value.tag.startswith("_hparams_/"):
                plugin = self.plugins.setdefault(value.tag, plugin_of(value))
                if not self.rows and (event.step or plugin != "text"):  # Tags are text at step 0, not progress.
                    self.step, self.position = event.step, position


def first_hparams(directory: str) -> dict[str, HParam]:
    """A run's HParams row, if that is at the start of one of its first files, where our logger puts it."""
    with suppress(OSError, DecodeError):
        for name in event_files(directory)[:3]:
            for payload in islice(_payloads(os.path.join(directory, name)), 3):
                for value in event_pb2.Event.FromString(payload).summary.value:
                    if value.tag == HPARAMS_START_TAG:
                        return read_hparams(value)
    return {}


def _payloads(path: str) -> Iterator[bytes]:
    with suppress(OSError), open(path, "rb") as stream:  # TensorBoard cannot read it either.
        yield from RecordScanner(stream, os.path.getsize(path))


def _without_repeats(payloads: Iterator[bytes]) -> Iterator[bytes]:
    """Skip long records of a length seen before: they repeat the same tags, and parsing is slow."""
    lengths = set()
    skipped = b""
    for payload in payloads:
        if len(payload) > _SHORT_RECORD and len(payload) in lengths:
            skipped = payload
            continue
        lengths.add(len(payload))
        if b"_hparams_/" not in payload:
            skipped = b""
        yield payload
    yield skipped  # for the last step
