"""Let the threads and processes that write to one directory take turns."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from tune_loggers.core import forks
from tune_loggers.core.problems import ignoring, raise_if_from_signal

if sys.platform != "win32":
    from fcntl import LOCK_EX, LOCK_UN, flock

_Result = TypeVar("_Result")


class Lock:
    """Threads take turns by a lock in memory, and processes by locking ``file``, if one is given.

    The thread whose turn it is may come in again, so a signal handler that logs never waits for the call
    that it interrupted. Where a file cannot be locked, logging goes on without.
    """

    def __init__(self, file: str | None) -> None:
        self._file = None if sys.platform == "win32" else file
        self.after_fork()
        forks.watchers.add(self)

    def after_fork(self) -> None:
        self._threads = threading.RLock()
        self._descriptor: int | None = None

    def holding(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        """Call ``action`` in this thread's turn."""
        with self._threads:
            if self._file is None:
                return action(*arguments)
            opened = None
            try:
                try:
                    if self._descriptor is None:
                        self._descriptor = opened = os.open(self._file, os.O_RDWR | os.O_CREAT, 0o666)
                    flock(self._descriptor, LOCK_EX)  # Also in a handler: the call it interrupted may be waiting.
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
        """Like `holding`, but after that long it goes ahead without, since the holder may be waiting for us."""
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


def process_mark(pid: int) -> str | None:
    """What tells a running process from any other that has had its id, or None if none has that id now."""
    return _own_mark(pid) if pid == forks.pid else _read_mark(pid)


@lru_cache(maxsize=1)
def pid_namespace() -> str | None:
    """Two processes with the same one, on Linux, mean the same by a process id. Containers each have their own."""
    with ignoring(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read(8)}.{os.stat('/proc/self/ns/pid').st_ino}"
    return None


def is_running(pid: object, mark: object, namespace: object) -> bool | None:
    """Whether the process that had this id, mark and namespace still runs. None where that cannot be seen from here."""
    own = pid_namespace()
    if not (own and type(pid) is int and isinstance(mark, str) and mark.startswith(own.partition(".")[0])):
        return None
    # Earlier records name no namespace. Where /proc hides other users' processes, a mark is empty.
    now = process_mark(pid) if namespace in (own, None) else ""
    return None if now == "" else now == mark


def _read_mark(pid: int) -> str | None:
    if sys.platform == "win32":  # There, os.kill would end the process.
        return "" if pid == forks.pid else None
    with ignoring(OSError), open(f"/proc/{pid}/stat") as stat, open("/proc/sys/kernel/random/boot_id") as boot:
        state, *fields = stat.read().rpartition(")")[2].split()
        return None if state == "Z" else f"{boot.read(8)}.{fields[18]}"  # the boot, and the process's start time
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return "" if isinstance(error, PermissionError) else None
    return ""


_own_mark = lru_cache(maxsize=1)(_read_mark)  # It is slow to read in a process with many threads.
