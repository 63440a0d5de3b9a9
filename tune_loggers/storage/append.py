"""Append records to files: each one whole and exactly once, and in order even if a write fails.

Nothing here takes a lock. The caller holds its directory's.
"""

from __future__ import annotations

import atexit
import errno
import os
import time
from collections import deque
from collections.abc import Callable
from typing import IO, Any, Generic, TypeVar

from tune_loggers.core import processes
from tune_loggers.core.problems import Problems, ignoring, raise_if_from_signal
from tune_loggers.storage.directory import Directory, remove_quietly, sync_file

_Record = TypeVar("_Record")

MAX_HELD_BYTES = 16 * 2**20
_SLOW_ATTEMPT_SECONDS = 0.05
_APPEND: int = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)
_UNKNOWN = -1  # No file has this size, so the next write reads the file first.
_MAX_TRIES = 8  # for a file that other programs keep changing


class FileChangedError(OSError):
    """The file is not as its writer left it."""

    def __init__(self, path: str) -> None:
        super().__init__(f"{path} was changed by another program")


class ShortWriteError(OSError):
    """Part of the data was written, and then cut off again."""


class AppendFile:
    """Appends to an existing file of ``size`` bytes.

    The file is opened for each write, so that a live trial holds no descriptor, and a deleted or
    replaced file is noticed.
    """

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.size = size
        self._unfinished = (0, b"")  # the offset and data of a failed write, some of which may be in the file

    def append(self, data: bytes, header: bytes = b"") -> None:
        """Add all of ``data``, or raise ``OSError``. The file must have its last size, and start with ``header``."""
        descriptor = os.open(self.path, _APPEND)
        try:
            if header and os.read(descriptor, len(header)) != header:
                raise FileChangedError(self.path)
            start = os.lseek(descriptor, 0, os.SEEK_END)
            # One expression, so that no signal handler can run between the check and the write.
            written = os.write(descriptor, data) if start == self.size else None
            if written != len(data):
                start = self._finish(descriptor, data, written)
        except BaseException:
            os.close(descriptor)
            raise
        try:
            os.close(descriptor)
        except OSError:  # A network file system reports failures here, even if the data arrived.
            self._unfinished = start, data
            raise
        self.size = start + len(data)

    def _finish(self, descriptor: int, data: bytes, written: int | None) -> int:
        """Write the rest after a short write, or after an earlier try. Returns the offset of the data."""
        start = self.size
        written = self._already_written(descriptor, data) if written is None else written
        self._unfinished = start, data
        try:
            while written < len(data):
                if not (more := os.write(descriptor, memoryview(data)[written:])):
                    raise OSError(errno.EIO, "nothing was written")
                written += more
        except OSError as error:
            raise_if_from_signal(error)
            os.ftruncate(descriptor, start)
            raise ShortWriteError(*error.args) from error
        return start

    def _already_written(self, descriptor: int, data: bytes) -> int:
        """How much of the data an earlier, failed try wrote. Raises if that does not explain the file's size."""
        if self._unfinished == (self.size, data):
            os.lseek(descriptor, self.size, os.SEEK_SET)
            if (found := os.read(descriptor, len(data))) and data.startswith(found):
                return len(found)
        raise FileChangedError(self.path)


def _size_of(path: str) -> int | None:
    """None if it is missing. ``os.path.exists`` would swallow a signal handler's ``TimeoutError``."""
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return None


def create(path: str, data: bytes) -> AppendFile:
    """Make a new file with all of ``data``, or no file."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    file = AppendFile(path, 0)
    try:
        file.append(data)
    except OSError:
        remove_quietly(path)
        raise
    return file


class LineFile(AppendFile, Generic[_Record]):
    """A text file of one record per result, which survives crashes, other writers and other programs.

    `send` appends while the file is as we left it, and otherwise first reads what has changed.
    """

    def __init__(self, directory: Directory, name: str, problems: Problems | None = None) -> None:
        super().__init__(directory.file(name), _UNKNOWN)
        self.name = name
        self._directory = directory
        self._inode = 0
        self._rows = 0
        self._retries: RetryBuffer[_Record] = RetryBuffer(self.path, self._write, problems or directory.problems)
        self.send, self.retry = self._retries.send, self._retries.retry
        directory.on_reset.append(self._forget)
        self.count()

    def _add(self, record: Any) -> None:
        """Append a record, and count it. By default, the record is the bytes of a whole line."""
        self.append(record)
        self._rows += 1

    def _read_from(self, stream: IO[bytes], start: int) -> None:
        """Count the rows from the offset ``start`` on, repair a torn end, and set ``size``."""
        raise NotImplementedError

    def _write(self, record: _Record, tries: int = _MAX_TRIES) -> None:
        try:
            return self._add(record)
        except (FileChangedError, FileNotFoundError):
            if not tries:
                raise
        self._catch_up()
        self._write(record, tries - 1)

    def count(self) -> int:
        """How many results the file holds, with those that wait to be written."""
        with ignoring(OSError):  # The next write meets the same error, and reports it.
            if _size_of(self.path) != self.size:
                self._catch_up()
        return self._rows + len(self._retries.held)

    def _forget(self) -> None:
        self.size = _UNKNOWN

    def _catch_up(self) -> None:
        """Read what others have done to the file. If they only added to it, only that is read."""
        if _size_of(self.path) is None and (self._rows or not os.path.isdir(self._directory.path)):
            self._directory.recover()
        if self.size == _UNKNOWN:  # A rewrite that was killed or interrupted must not take the file's place.
            remove_quietly(self._directory.temporary(self.name))
        with open(self.path, "a+b") as stream:
            start, self.size = self.size, _UNKNOWN
            inode = os.fstat(stream.fileno()).st_ino
            stream.seek(max(start - 1, 0))
            if start <= 0 or inode != self._inode or stream.read(1) != b"\n":
                start = self._rows = 0
            self._inode = inode
            self._read_from(stream, start)

    def sync(self) -> None:
        """Call ``fsync`` on the file. This is the only method that needs no lock."""
        sync_file(self.path)

    def close(self) -> None:
        self._retries.close()


class RollingFile:
    """A series of binary files, of which only the newest grows. The first write creates the first.

    Readers stop for good at a torn record, and lose their place in a file that shrinks. So after a
    short write, a fork or a deletion, the file is left alone and a new one begins.
    """

    def __init__(
        self,
        next_path: Callable[[], str],
        opening: Callable[[], bytes],
        on_deleted: Callable[[], bytes] | None = None,
    ) -> None:
        """Each file begins with ``opening()``. If a file was deleted, ``on_deleted()`` gives what to write again."""
        self._next_path = next_path
        self._opening = opening
        self._on_deleted = on_deleted
        self._to_write_again = b""
        self._file: AppendFile | None = None
        self._pid = processes.pid
        self._first_unsynced = 0  # an index into `paths`
        #: Every file that it has made.
        self.paths: list[str] = []
        #: The file that took the last write.
        self.path = ""

    @property
    def size(self) -> int:
        """The size of the file that is being written."""
        return self._file.size if self._file else 0

    def write(self, records: bytes) -> None:
        """Write all of the records, or raise ``OSError``."""
        if (file := self._file) and self._pid == processes.pid:
            try:
                return file.append(records)
            except FileNotFoundError:
                self._to_write_again = self._on_deleted() if self._on_deleted else b""
            except (FileChangedError, ShortWriteError):
                pass
        self._file = None
        while True:
            path = self._next_path()
            if _size_of(os.path.dirname(path)) is None:
                os.makedirs(os.path.dirname(path), exist_ok=True)
            try:
                file = create(path, self._opening() + self._to_write_again + records)
                break
            except FileExistsError:  # Another process took the name first. A directory in the way is an error.
                if not os.path.isfile(path):
                    raise
        self._file, self.path, self._pid, self._to_write_again = file, path, processes.pid, b""
        self.paths.append(path)

    def sync(self) -> None:
        """Another thread may write meanwhile, so the file that is now the newest is synced again next time."""
        newest = max(len(self.paths) - 1, 0)
        for path in self.paths[self._first_unsynced :]:
            sync_file(path)
        self._first_unsynced = newest

    def close(self) -> None:
        """Leave the file for good; a later write begins another."""
        self._file = None


class RetryBuffer(Generic[_Record]):
    """Passes records to ``write``, which takes one whole or raises ``OSError``, and holds those that fail.

    There is no thread: held records are retried by the next `send`, by `retry`, and at exit.
    """

    def __init__(self, target: str, write: Callable[[_Record], object], problems: Problems) -> None:
        self._target = target
        self._write = write
        self._problems = problems
        #: The records that failed, each with its size and the number of results or calls in it.
        self.held: deque[tuple[_Record, int, int]] = deque()
        self._bytes = 0
        self._dropped = 0
        self._pid = processes.pid
        self._next_attempt = 0.0

    def send(self, record: _Record, size: int, count: int = 1) -> None:
        """Write a record of about ``size`` bytes, after any that are held."""
        if self.held:
            self._hold(record, size, count)
            if time.monotonic() >= self._next_attempt:
                self.retry()
            else:
                self._trim()
            return
        try:
            self._write(record)
        except OSError as error:
            raise_if_from_signal(error)
            self._hold(record, size, count)
            self._failed(error)

    def retry(self) -> None:
        """Write as much as can be written now."""
        self._forget_inherited()
        while self.held:
            started = time.monotonic()
            held = self.held.popleft()  # first, so that a signal handler that flushes does not write it too
            try:
                self._write(held[0])
            except OSError as error:
                raise_if_from_signal(error)
                self.held.appendleft(held)
                took = time.monotonic() - started
                if took > _SLOW_ATTEMPT_SECONDS:  # Spend at most a tenth of the run's time on slow failures.
                    self._next_attempt = started + 10 * took
                self._failed(error)
                return
            self._bytes -= held[1]
        _with_held_records.discard(self)
        self._report_loss()

    def close(self) -> None:
        """Try once more, then give up what is left and say how much it was."""
        try:
            self.retry()
        finally:
            self._dropped += sum(count for _, _, count in self.held)
            self.held.clear()
            self._bytes = 0
            _with_held_records.discard(self)
            self._report_loss()

    def _hold(self, record: _Record, size: int, count: int) -> None:
        self._forget_inherited()
        self.held.append((record, size, count))
        self._bytes += size

    def _failed(self, error: OSError) -> None:
        _with_held_records.add(self)
        self._trim()
        self._problems.report(f"Cannot write {self._target}; holding its data to try again", error)

    def _trim(self) -> None:
        while self._bytes > MAX_HELD_BYTES and len(self.held) > 1:
            _, size, count = self.held.popleft()
            self._bytes -= size
            self._dropped += count
        if self._dropped:
            self._problems.report(f"Too much is waiting for {self._target}; the oldest is being dropped.")

    def _forget_inherited(self) -> None:
        if self._pid != processes.pid:  # The parent process still has these, and will write them.
            self.held.clear()
            self._pid, self._bytes, self._dropped = processes.pid, 0, 0

    def _report_loss(self) -> None:
        dropped, self._dropped = self._dropped, 0
        if dropped:
            self._problems.lost(f"{dropped} record(s) could not be written to {self._target} and are lost.")


_with_held_records: set[RetryBuffer[Any]] = set()


@atexit.register
def _last_attempt() -> None:
    for buffer in list(_with_held_records):
        buffer._problems.strict = False  # There is no caller left to raise to.
        buffer.close()
