"""A series of binary files, of which only the newest grows."""

from __future__ import annotations

import os
from collections.abc import Callable

from tune_loggers.core import forks
from tune_loggers.storage import files


class RollingFile:
    """Appends records to a file that it creates on the first write.

    Readers stop for good at a torn record, and lose their place in a file that shrinks. So after a
    short write, a fork or a deletion, the file is left alone and a new one begins.
    """

    def __init__(
        self,
        next_path: Callable[[], str],
        opening: Callable[[], bytes],
        on_deleted: Callable[[], bytes] | None = None,
    ) -> None:
        """Each file begins with ``opening()``. ``on_deleted`` returns what to write again if it has vanished."""
        self._next_path = next_path
        self._opening = opening
        self._on_deleted = on_deleted
        self._again = b""
        self._file: files.Appender | None = None
        self._pid = forks.pid
        self._unsynced: list[str] = []
        #: All that it has made.
        self.paths: list[str] = []
        #: The file that took the last write, and its size after that.
        self.path = ""
        self.size = 0

    def write(self, records: bytes) -> None:
        """Write all of the records, or raise ``OSError``."""
        if (file := self._file) and self._pid == forks.pid:
            try:
                self.size = file.append(records, self.size)
            except FileNotFoundError:
                self._again = self._on_deleted() if self._on_deleted else b""
            except (files.FileChangedError, files.ShortWriteError):
                pass
            else:
                return
        self._file = None
        while True:
            path = self._next_path()
            os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                size = files.create(path, self._opening() + self._again + records)
                break
            except FileExistsError:  # Another process was quicker, unless that is no file at all.
                if not os.path.isfile(path):
                    raise
        self._file, self.path, self.size, self._pid, self._again = files.Appender(path), path, size, forks.pid, b""
        self._unsynced.append(path)
        self.paths.append(path)

    def sync(self) -> None:
        for path in self._unsynced:
            files.sync(path)
        del self._unsynced[:-1]

    def close(self) -> None:
        """Leave the file for good; a later write begins another."""
        self._file = None
