"""The local directory that a run's loggers write into: its lock, and replacing and syncing its files."""

from __future__ import annotations

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tune_loggers.core import processes
from tune_loggers.core.names import LOCK_FILE
from tune_loggers.core.problems import Problems, ignoring, raise_if_from_signal
from tune_loggers.storage.location import StrPath, local_path

if sys.platform != "win32":
    from fcntl import LOCK_EX, LOCK_UN, flock

_Result = TypeVar("_Result")


class Directory:
    """Creates the directory, and has what its files share: a lock, and a way to report trouble."""

    def __init__(self, path: StrPath, problems: Problems, is_private: bool = False) -> None:
        self.path = local_path(path)
        self.problems = problems
        make_writable(self.path)
        # The lock has a file of its own, since on CIFS a lock blocks even its holder's writes to the locked file.
        # A directory ``is_private`` if only this process writes to it, and then needs no such file.
        self.lock = Lock(None) if is_private else lock_on(self.file(LOCK_FILE))
        #: Set by `recover`, until the run has written its record and params again.
        self.was_deleted = False
        #: What `reset` calls.
        self.on_reset: list[Callable[[], None]] = []
        #: Called before each upload. A summary writer writes its buffer here, and so needs no timer thread.
        self.before_upload: Callable[[], None] | None = None
        #: Where the files end up.
        self.stored_at = self.path

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.path, self.problems)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def recover(self) -> None:
        """Make the directory again, after a file was found missing. May raise ``OSError``."""
        os.makedirs(self.path, exist_ok=True)
        self.was_deleted = True

    def reset(self) -> None:
        """Have the writers forget what they know of their files, and what they have told the run record."""
        for forget in self.on_reset:
            forget()

    def written(self) -> None:
        """Called after each write. This and the next four matter only to a directory that is uploaded."""

    def claim(self) -> None:
        """Take over a run that was left open. A machine that still writes to it then uploads to another folder."""

    def reopen(self) -> None:
        """Get ready for more results, after `close`."""

    def flush(self) -> None:
        """Return once the files are in their final place, as they always are here."""

    def close(self, wait: bool = True) -> None:
        """Nothing more will be written."""

    def temporary(self, name: str) -> str:
        """A fixed name, so that what a killed run left behind is found again."""
        return self.file(f".{name}.tmp")

    def replace(self, name: str, chunks: Iterable[bytes], *, durable: bool = False) -> None:
        """`replace_file`, for a file in this directory. The caller holds the lock."""
        replace_file(self.file(name), self.temporary(name), chunks, durable=durable)


class Lock:
    """A lock in memory for threads and, if a ``file`` is given, a lock on that for processes.

    It is re-entrant, so a signal handler that logs never waits for the call that it interrupted. Where a file cannot
    be locked, logging goes on without.
    """

    def __init__(self, file: str | None) -> None:
        self._file = None if sys.platform == "win32" else file
        processes.watch_for_forks(self)

    def after_fork(self) -> None:
        self._threads = threading.RLock()
        self._descriptor: int | None = None

    def holding(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call ``action`` while holding the lock."""
        with self._threads:
            if self._file is None:
                return action(*arguments)
            opened = None
            try:
                try:
                    if self._descriptor is None:
                        self._descriptor = opened = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
                    flock(self._descriptor, LOCK_EX)  # In a signal handler too: the interrupted call may lack it.
                except OSError as error:
                    raise_if_from_signal(error)
                return action(*arguments)
            finally:
                if opened is not None:
                    try:
                        flock(opened, LOCK_UN)  # Closing alone would leave it locked if another thread has forked.
                    except OSError as error:
                        raise_if_from_signal(error)
                    finally:
                        self._descriptor = None
                        os.close(opened)

    def holding_if_free(self, action: Callable[[], _Result], seconds: float) -> _Result:
        """Like `holding`, but after ``seconds`` go ahead without the lock, since its holder may be waiting for us."""
        if not self._threads.acquire(timeout=seconds):
            return action()
        try:
            return self.holding(action)
        finally:
            self._threads.release()


_locks: WeakValueDictionary[str, Lock] = WeakValueDictionary()


def lock_on(file: str) -> Lock:
    """This process's one lock on a file. With two, a thread could wait for itself."""
    return _locks.setdefault(os.path.realpath(file), Lock(file))


@contextmanager
def replacing(path: str, temporary: str, *, durable: bool = False) -> Iterator[str]:
    """Yield ``temporary`` to be written, then move it to ``path`` in one step."""
    try:
        remove_quietly(temporary)  # A call that a signal handler interrupted may still have it open.
        yield temporary
        if durable:
            sync_file(temporary)
        with ignoring(OSError):
            os.chmod(temporary, os.stat(path).st_mode & 0o777)
        os.replace(temporary, path)
    except BaseException:
        remove_quietly(temporary)
        raise


def replace_file(path: str, temporary: str, chunks: Iterable[bytes], *, durable: bool = False) -> None:
    """Give a file new contents, atomically."""
    with replacing(path, temporary, durable=durable), open(temporary, "wb") as stream:
        stream.writelines(chunks)


def remove_quietly(path: StrPath) -> None:
    with ignoring(OSError):
        os.remove(path)


def sync_file(path: str) -> None:
    """Call ``fsync`` on a file and on its folder. A missing file is no error."""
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
