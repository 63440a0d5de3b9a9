"""What the event files already in a directory mean for a run that continues there."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from tune_loggers.core.hparams import HParam
from tune_loggers.formats.events import hparams
from tune_loggers.formats.events.encode import EventPosition, read_position
from tune_loggers.formats.events.event_file import event_files
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.formats.events.summaries import plugin_of

_SHORT_RECORD = 1024


class ExistingEvents:
    """What TensorBoard already believes of a run. It takes a tag's plugin, the HParams and the status from the first
    record that it reads of each.
    """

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
            if value.tag == hparams.START_TAG and self.hparams is None:
                self.hparams = hparams.read_hparams(value)
            elif value.tag == hparams.END_TAG and not self.has_status:
                self.has_status, self.succeeded = True, hparams.read_succeeded(value)
            elif not value.tag.startswith("_hparams_/"):
                plugin = self.plugins.setdefault(value.tag, plugin_of(value))
                if not self.rows and (event.step or plugin != "text"):  # Tags are text at step 0, not progress.
                    self.step, self.position = event.step, position


def first_hparams(directory: str) -> dict[str, HParam]:
    """A run's HParams row, if it opens one of its first files as ours does."""
    with suppress(OSError, DecodeError):
        for name in event_files(directory)[:3]:
            for payload in islice(_payloads(os.path.join(directory, name)), 3):
                for value in event_pb2.Event.FromString(payload).summary.value:
                    if value.tag == hparams.START_TAG:
                        return hparams.read_hparams(value)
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
