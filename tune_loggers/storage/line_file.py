"""A text file of one record per result, which survives crashes, other writers and other programs."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import IO, Any, Generic, TypeVar

from tune_loggers.core.problems import Problems, ignoring, pass_on_signals
from tune_loggers.storage import files
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.outbox import Outbox

_Record = TypeVar("_Record")

_UNKNOWN = -1  # the size of no file, so that the next write looks at the file first
_MAX_TRIES = 8


class LineFile(Generic[_Record]):
    """Appends to the file while it is as we left it, and otherwise catches up with what is there first.

    Whoever calls `send` or `count` holds the directory's lock. A signal handler that logs can still come in
    the middle. It then withdraws the permit of the call that it interrupted, which starts again.
    """

    def __init__(self, directory: Directory, name: str, problems: Problems | None = None) -> None:
        self.name = name
        self._directory = directory
        self._path = directory.file(name)
        self._appender = files.Appender(self._path)
        self._size = _UNKNOWN
        self._inode = 0
        self._rows = 0
        self._permit: list[bool] = []
        self._outbox: Outbox[_Record] = Outbox(
            self._path, partial(self._change, self._append), problems or directory.problems
        )
        self.send = self._outbox.send
        directory.lock.holding(self._open)

    def _open(self) -> None:
        with ignoring(OSError):  # left by a kill in mid-rewrite
            os.remove(self._directory.temporary(self.name))
        self.count()

    def _append(self, record: _Record) -> None:
        """Add a record through ``_appender``, which raises if the file has changed, and count it."""
        raise NotImplementedError

    def _read_on(self, stream: IO[bytes], start: int) -> None:
        """Count the rows from the offset ``start`` on, repair a torn end, and set ``_size``."""
        raise NotImplementedError

    def count(self) -> int:
        """How many results the file holds, with those that wait to be written."""
        with ignoring(OSError):  # The next write meets the same error, and reports it.
            if self._size == _UNKNOWN or not os.path.exists(self._path) or os.path.getsize(self._path) != self._size:
                self._change(lambda _: self._catch_up())
        return self._rows + len(self._outbox)

    def _change(self, action: Callable[[Any], None], argument: Any = None, tries: int = _MAX_TRIES) -> None:
        """Call ``action`` under a permit of its own. If the file turns out to have changed, catch up and call again."""
        if self._permit:  # This is a signal handler, and the call that it interrupted may have half changed our state.
            self._permit.clear()
            self._size = _UNKNOWN
        permit = self._permit = [True]
        try:
            if tries < _MAX_TRIES:
                self._catch_up()
            action(argument)
            return
        except BaseException as error:
            has_changed = isinstance(error, (files.FileChangedError, FileNotFoundError))
            is_the_systems = has_changed or getattr(error, "errno", None)
            if not is_the_systems:  # Then it may have come anywhere, also in the middle of changing our state.
                self._size = _UNKNOWN
            pass_on_signals(error)
            if not (tries and isinstance(error, Exception) and (has_changed or not permit)):
                raise
        finally:
            if not permit:
                self._size = _UNKNOWN
            permit.clear()
        self._change(action, argument, tries - 1)

    def _catch_up(self) -> None:
        """Take in what others have done to the file. If they only added to it, only that is read."""
        if not os.path.exists(self._path) and (self._rows or not os.path.isdir(self._directory.path)):
            self._directory.recover()
        with open(self._path, "a+b") as stream:
            start, self._size = self._size, _UNKNOWN
            inode = os.fstat(stream.fileno()).st_ino
            stream.seek(max(start - 1, 0))
            if start <= 0 or inode != self._inode or stream.read(1) != b"\n":
                start = self._rows = 0
            self._inode = inode
            self._read_on(stream, start)

    def sync(self) -> None:
        self._directory.lock.holding(self._outbox.retry)
        files.sync(self._path)

    def close(self) -> None:
        self._directory.lock.holding(self._outbox.close)
