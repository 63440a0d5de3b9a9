"""Replace a file atomically, bring one to the disk, and check that a directory can be written."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tune_loggers.core.problems import ignoring


@contextmanager
def replacing(path: str, temporary: str, *, durable: bool = False) -> Iterator[str]:
    """Yield ``temporary`` to be written, then move it to ``path`` in one step."""
    try:
        with ignoring(OSError):  # A call that a signal handler interrupted may still have it open.
            os.remove(temporary)
        yield temporary
        if durable:
            sync(temporary)
        with ignoring(OSError):
            os.chmod(temporary, os.stat(path).st_mode & 0o777)
        os.replace(temporary, path)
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
