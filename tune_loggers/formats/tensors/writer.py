"""Append tensors to a store."""

from __future__ import annotations

import os
import time
from functools import partial

from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.formats.tensors.records import DATA, FOLDER, INDEX, Entry, data_record, index_record, opening_record
from tune_loggers.storage.outbox import Outbox
from tune_loggers.storage.rolling_file import RollingFile


class TensorFiles:
    """The files that one writer adds under ``logdir``. A failed write is held and retried. The caller has a lock."""

    def __init__(self, logdir: str, worker: str, problems: Problems, version: int) -> None:
        self._folder = os.path.join(logdir, FOLDER)
        self._data = RollingFile(self._next_path, partial(opening_record, worker, version))
        self.outbox: Outbox[tuple[Entry, bytes]] = Outbox(self._folder, self._deliver, problems)

    def _next_path(self) -> str:
        return os.path.join(self._folder, f"{time.time_ns():020d}-{os.urandom(4).hex()}{DATA}")

    def write(self, entry: Entry, values: bytes) -> None:
        record = data_record(entry, values)
        self.outbox.send((entry, record), len(record))

    def _deliver(self, item: tuple[Entry, bytes]) -> None:
        entry, record = item
        self._data.write(record)
        # The data is what counts: readers fill any gap in the index from it.
        with ignoring(OSError), open(self._data.path.removesuffix(DATA) + INDEX, "ab") as index:
            index.write(index_record(entry, self._data.size - len(record), self._data.size))

    def sync(self) -> None:
        self.outbox.retry()
        self._data.sync()

    def close(self) -> None:
        """A later write begins new files."""
        try:
            self.outbox.close()
        finally:
            self._data.close()
