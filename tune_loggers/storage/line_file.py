"""A text file of one record per result, which survives crashes, restarts and other programs."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from contextlib import suppress
from typing import Generic, TypeVar

from tune_loggers.core import forks
from tune_loggers.storage import files
from tune_loggers.storage.directory import RunDir
from tune_loggers.storage.outbox import Outbox

_Record = TypeVar("_Record")


class LineFile(Generic[_Record]):
    """Appends to the file while it is as we left it, and otherwise adopts what is there first."""

    def __init__(self, run: RunDir, name: str, on_deleted: Callable[[], object] = tuple) -> None:
        self._run = run
        self._name = name
        self._path = run.file(name)
        self._on_deleted = on_deleted
        self._size = -1  # matches no file, so the first write adopts it
        self._forks = forks.count
        self._outbox: Outbox[_Record] = Outbox(self._path, self._deliver, run.problems)
        self.send = self._outbox.send
        #: How many results the file holds.
        self.rows = 0
        with suppress(OSError):  # left by a kill in mid-rewrite
            os.remove(run.temporary(name))
        with suppress(OSError):  # The first write tries again, and reports.
            self._adopt()

    @property
    def next_row(self) -> int:
        return self.rows + len(self._outbox)

    def _adopt(self) -> None:
        """Set ``_size`` and ``rows`` from the file, after repairing it if it is torn."""
        raise NotImplementedError

    def _append(self, record: _Record) -> None:
        """Add a record through `files.append`, which raises if the file has changed, and count it."""
        raise NotImplementedError

    def _deliver(self, record: _Record) -> None:
        if self._forks == forks.count:
            self._append_or_adopt(record)
        else:
            with files.folder_lock(self._run.path):
                self._append_or_adopt(record)

    def _append_or_adopt(self, record: _Record) -> None:
        try:
            self._append(record)
        except (files.FileChangedError, FileNotFoundError) as error:
            self._run.create()
            if isinstance(error, FileNotFoundError):
                self._run.fetch_stored()
            self._adopt()
            self._append(record)
            if isinstance(error, FileNotFoundError):
                self._on_deleted()

    def sync(self) -> None:
        self._outbox.retry()
        files.sync(self._path)

    def close(self) -> None:
        self._outbox.close()


class JsonLines(LineFile[bytes]):
    """One JSON object per line."""

    def _append(self, record: bytes) -> None:
        self._size = files.append(self._path, record, self._size)
        self.rows += 1

    def _adopt(self) -> None:
        self._size, self.rows, last = -1, 0, b"\n"
        with open(self._path, "a+b") as stream:
            stream.seek(0)
            for last in stream:  # noqa: B007
                self.rows += 1
            if not last.endswith(b"\n"):
                if _is_json_object(last):
                    stream.write(b"\n")
                else:
                    stream.truncate(stream.tell() - len(last))
                    self.rows -= 1
            size = stream.seek(0, os.SEEK_END)
        self._size = size


def _is_json_object(line: bytes) -> bool:
    try:
        parsed = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(parsed, dict)
