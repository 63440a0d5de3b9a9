"""An event file that is written through ``tf.summary``. It has the methods of `EventFile`."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import eager_mode

from tune_loggers.formats.events.event_file import event_files, seconds_by_name
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.storage.directory import sync_file


@contextmanager
def _eagerly_on_cpu() -> Iterator[None]:
    """The caller may be inside a device of their own, or in graph mode, where a call would write nothing.

    Importing RLlib puts the whole process in graph mode, and TensorFlow has no public call to leave it.
    """
    with eager_mode(), tf.device("/CPU:0"):
        yield


class TensorFlowFile:
    """Hands each event to a ``tf.summary`` writer as it is, so that both backends log the same things."""

    def __init__(self, directory: str, on_deleted: Callable[[], bytes] = bytes) -> None:
        self._directory = directory
        self._on_deleted = on_deleted
        self._writer: Any = None
        self._path = ""
        self.paths: list[str] = []

    @property
    def writer(self) -> Any:
        """The ``tf.summary.SummaryWriter``, opened on first use."""
        if self._writer is None:
            # TensorFlow names the file, and within one second its names sort arbitrarily.
            newest = max(seconds_by_name(self._directory).values(), default=0)
            time.sleep(min(max(newest + 1 - time.time(), 0), 2))
            before = set(event_files(self._directory))
            with _eagerly_on_cpu():
                self._writer = tf.summary.create_file_writer(self._directory, max_queue=10_000)
            name = max(set(event_files(self._directory)) - before, default="")
            self._path = os.path.join(self._directory, name)
            self.paths.append(self._path)
        return self._writer

    def write(self, records: bytes) -> None:
        if self._writer is not None and not os.path.exists(self._path):
            self.close()
            records = self._on_deleted() + records
        try:
            with _eagerly_on_cpu():
                for payload in RecordScanner(io.BytesIO(records), len(records)):
                    # tf.summary has no public call for a restart marker, or for our fields of an event.
                    tf.raw_ops.ImportEvent(writer=self.writer._resource, event=payload)
                self.writer.flush()
        except tf.errors.OpError as error:
            self.close()
            raise OSError(error.message) from error

    def sync(self) -> None:
        if self._writer is not None:
            with _eagerly_on_cpu(), suppress(tf.errors.OpError):  # The next write meets that error, and reports it.
                self._writer.flush()
            sync_file(self._path)

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with _eagerly_on_cpu(), suppress(tf.errors.OpError):
                writer.close()
