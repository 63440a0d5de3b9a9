"""Notice a fork without a system call per write, start a thread, and see whether another process still runs."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol
from weakref import WeakSet

from tune_loggers.core.problems import ignoring


class _Watcher(Protocol):
    def after_fork(self) -> None: ...


#: This process's id. An object that remembers it can tell when it has been inherited by a forked child.
pid = os.getpid()
_watchers: WeakSet[_Watcher] = WeakSet()


def watch_for_forks(watcher: _Watcher) -> None:
    """Call its ``after_fork`` now, to set it up, and in each forked child, to drop the parent's locks and work."""
    watcher.after_fork()
    _watchers.add(watcher)


def _after_fork() -> None:
    global pid  # noqa: PLW0603
    pid = os.getpid()
    for watcher in list(_watchers):
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def start_thread(name: str, target: Callable[..., None], *arguments: Any, daemon: bool) -> threading.Thread | None:
    """The started thread, or None if Python is exiting or cannot start another."""
    if not (daemon or threading.main_thread().is_alive()):  # Python would no longer wait for it.
        return None
    thread = threading.Thread(target=target, args=arguments, name=name, daemon=daemon)
    try:
        thread.start()
    except RuntimeError:
        return None
    return thread


def stop(process: subprocess.Popen[bytes], seconds: float) -> None:
    """Ask a child to end, so that it can remove its temporary files, and kill it if that takes this long."""
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    process.kill()
    process.wait()


def process_mark(process_id: int) -> str | None:
    """The boot id and the process's start time, which detect a reused process id. None if no process has this id."""
    return _own_mark(process_id) if process_id == pid else _read_mark(process_id)


@lru_cache(maxsize=1)
def pid_namespace() -> str | None:
    """An id of this boot's PID namespace on Linux. Process ids can be compared only within one, as in a container."""
    with ignoring(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read(8)}.{os.stat('/proc/self/ns/pid').st_ino}"
    return None


def is_running(process_id: object, mark: object, namespace: object) -> bool | None:
    """Whether the process that had this id, mark and namespace still runs. None where that cannot be seen from here."""
    own = pid_namespace()
    if not (own and type(process_id) is int and isinstance(mark, str) and mark.startswith(own.partition(".")[0])):
        return None
    # Earlier records name no namespace. Where /proc hides other users' processes, a mark is empty.
    now = process_mark(process_id) if namespace in (own, None) else ""
    return None if now == "" else now == mark


def _read_mark(process_id: int) -> str | None:
    if sys.platform == "win32":  # There, os.kill would end the process.
        return "" if process_id == pid else None
    with ignoring(OSError), open(f"/proc/{process_id}/stat") as stat, open("/proc/sys/kernel/random/boot_id") as boot:
        state, *fields = stat.read().rpartition(")")[2].split()
        return None if state == "Z" else f"{boot.read(8)}.{fields[18]}"  # the boot, and the process's start time
    try:
        os.kill(process_id, 0)
    except (OSError, OverflowError) as error:
        return "" if isinstance(error, PermissionError) else None
    return ""


_own_mark = lru_cache(maxsize=1)(_read_mark)  # It is slow to read in a process with many threads.
