"""File operations that leave whole records or nothing."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress, starmap
from typing import Any, TypeVar

from tune_loggers.core.problems import ignoring, pass_on_signals

_Result = TypeVar("_Result")

_APPEND: int = os.O_RDWR | os.O_APPEND | getattr(os, "O_BINARY", 0)

#: How mounts of buckets refuse what they cannot do.
REFUSALS = {errno.EPERM, errno.EACCES, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL, errno.EEXIST}

#: Leave to change a file: ``[True]``, until a signal handler that writes to the same file empties it.
Permit = Sequence[bool]
ALWAYS = (True,)


class FileChangedError(OSError):
    """The file is not as its writer left it."""


class OvertakenError(OSError):
    """A signal handler wrote to the file while this write was being prepared."""


class ShortWriteError(OSError):
    """Part of the data was written, and then taken back."""


def commit(permit: Permit, change: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call ``change``, a function of ``os``, unless the permit has been withdrawn.

    Python runs signal handlers between the steps of Python code, so one could come between an ``if`` and
    the call. These iterators look at the permit and make the call within one step.
    """
    for result in starmap(change, compress((arguments,), permit)):
        return result
    raise OvertakenError("a signal handler wrote first")


class Appender:
    """Adds records to one file, each exactly once.

    The file is opened for each write, so that a live trial holds no descriptor, and a deleted or
    replaced file is noticed.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._unfinished = b""  # data of which a part may be in the file, because it could not be taken back

    def append(self, data: bytes, size: int, head: bytes = b"", permit: Permit = ALWAYS) -> int:
        """Add all of ``data``, or raise, to a file of ``size`` bytes that starts with ``head``. Returns its size."""
        descriptor = os.open(self.path, _APPEND)
        try:
            if head and os.read(descriptor, len(head)) != head:
                raise FileChangedError(f"{self.path} was changed by another program")
            if os.lseek(descriptor, 0, os.SEEK_END) != size:
                self._finish(descriptor, data, self._found(descriptor, data, size), size)
            elif (written := commit(permit, os.write, descriptor, data)) != len(data):
                self._finish(descriptor, data, written, size)
        except BaseException:
            os.close(descriptor)
            raise
        try:
            os.close(descriptor)
        except OSError as error:  # A network file system reports here, whether or not the data arrived.
            pass_on_signals(error)
            self._unfinished = data
            raise
        self._unfinished = b""
        return size + len(data)

    def _found(self, descriptor: int, data: bytes, size: int) -> int:
        """How much of the data an earlier try has left in the file."""
        if data == self._unfinished:
            os.lseek(descriptor, size, os.SEEK_SET)
            if (found := os.read(descriptor, len(data))) and data.startswith(found):
                return len(found)
        raise FileChangedError(f"{self.path} was changed by another program")

    def _finish(self, descriptor: int, data: bytes, written: int, size_before: int) -> None:
        self._unfinished = data
        try:
            while written < len(data):
                if not (more := os.write(descriptor, memoryview(data)[written:])):
                    raise OSError(errno.EIO, "nothing was written")
                written += more
        except OSError as error:
            pass_on_signals(error)
            os.ftruncate(descriptor, size_before)
            raise ShortWriteError(*error.args) from error


def create(path: str, data: bytes) -> int:
    """Make a new file with all of ``data``, or no file. Returns its size."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    try:
        return Appender(path).append(data, 0)
    except OSError:
        with ignoring(OSError):
            os.remove(path)
        raise


@contextmanager
def replacing(path: str, temporary: str, *, durable: bool = False, permit: Permit = ALWAYS) -> Iterator[str]:
    """Yield ``temporary`` to be written, then move it to ``path`` in one step."""
    try:
        with ignoring(OSError):  # A call that a signal handler interrupted may still have it open.
            os.remove(temporary)
        yield temporary
        if durable:
            sync(temporary)
        with ignoring(OSError):
            os.chmod(temporary, os.stat(path).st_mode & 0o777)
        commit(permit, os.replace, temporary, path)
    except BaseException:
        with ignoring(OSError):
            os.remove(temporary)
        raise


def sync(path: str) -> None:
    """Bring a file, and its entry in its folder, to the disk. A missing file has nothing to bring."""
    with ignoring(FileNotFoundError):
        _sync(path, os.O_RDWR)
    with ignoring(OSError):  # Windows cannot open a folder.
        _sync(os.path.dirname(path), os.O_RDONLY)


def _sync(path: str, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # There, fsync stops at the drive's own cache.
            import fcntl

            with ignoring(OSError):  # Network file systems do not have it.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def make_writable(path: str) -> None:
    """Create a directory, and raise at once if it cannot be written to."""
    try:
        os.makedirs(path, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise type(error)(error.errno, f"Cannot write logs to this directory ({error.strerror})", path) from error
