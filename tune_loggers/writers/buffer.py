"""Calls that wait to be written together."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import groupby, repeat
from typing import Any

from tune_loggers.core import forks
from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.scalar_batch import scalar_records
from tune_loggers.writers.folder import EVENTS, Folder, Parcel

MAX_BUFFERED_BYTES = 4 * 2**20


class Buffer:
    """A queue that any thread may add to without a lock.

    An item is a `Parcel`, or the plain tuple of a scalar for the main run (see `scalar_records`).
    Whoever appends to ``pending`` calls `attend` if its length has reached ``alarm``.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.after_fork()
        forks.watchers.add(self)

    def after_fork(self) -> None:
        """Start empty: what was pending is the parent's to write."""
        self.pending: deque[Any] = deque()
        self.alarm = 1
        self._bytes = 0
        self._lock = threading.RLock()

    def add(self, parcel: Parcel) -> None:
        self.pending.append(parcel)
        self._bytes += len(parcel.data)
        if len(self.pending) >= self.alarm or self._bytes > MAX_BUFFERED_BYTES:
            self.attend()

    def attend(self) -> None:
        if len(self.pending) >= self.capacity or self._bytes > MAX_BUFFERED_BYTES:
            self.drain()
        else:
            self.alarm = self.capacity
            self._drain_soon()

    def drain(self) -> None:
        """Hand on all that is pending."""
        with self._lock:
            self._hand_on(self._take())

    def _take(self) -> list[Parcel]:
        # The alarm is set first, so that an item either is taken here or rings it.
        self.alarm, self._bytes = 1, 0
        items = list(map(deque.popleft, repeat(self.pending, len(self.pending))))
        parcels = []
        for kind, group in groupby(items, type):
            if kind is tuple:
                scalars = list(group)
                parcels.append(Parcel(EVENTS, "", scalar_records(scalars), len(scalars)))
            else:
                parcels += group
        return _merged(parcels)

    def _drain_soon(self) -> None:
        raise NotImplementedError

    def _hand_on(self, parcels: list[Parcel]) -> None:
        raise NotImplementedError

    def release(self) -> None:
        """The writer is gone, or the process is ending."""
        self.drain()

    def flush(self) -> None:
        """Return once everything added so far is on the disk."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def _merged(parcels: list[Parcel]) -> list[Parcel]:
    """One parcel of events for each run, so one write."""
    runs: dict[str, list[Parcel]] = {}
    for parcel in parcels:
        if parcel.action == EVENTS:
            runs.setdefault(parcel.path, []).append(parcel)
    events = (
        Parcel(EVENTS, run, b"".join(p.data for p in own), sum(p.calls for p in own)) for run, own in runs.items()
    )
    return [*events, *(parcel for parcel in parcels if parcel.action != EVENTS)]


class LocalBuffer(Buffer):
    """Writes to a `Folder`, or nowhere, at most ``flush_secs`` after a call."""

    def __init__(self, folder: Folder | None, capacity: int, flush_secs: float) -> None:
        self._folder = folder
        self._flush_secs = flush_secs
        super().__init__(capacity)

    def _drain_soon(self) -> None:
        mirror = self._folder and self._folder.mirror
        if mirror and self._flush_secs:  # Its next upload takes these calls along.
            mirror.before_publishing = self.drain
            mirror.written()
        else:
            _timer.schedule(self, self._flush_secs)

    def _hand_on(self, parcels: list[Parcel]) -> None:
        if self._folder:
            self._folder.write(parcels)
            if self._folder.is_behind and threading.main_thread().is_alive():
                _timer.schedule(self, max(self._flush_secs, 1))

    def flush(self) -> None:
        self.drain()
        if self._folder:
            self._folder.sync()

    def close(self) -> None:
        self.drain()
        _timer.cancel(self)
        if self._folder:
            self._folder.close()


class _Timer:
    """One thread for all writers, which runs only while some have unwritten data.

    It is no daemon, and it drains them all when the main thread ends. Unlike ``atexit``, that also
    works in a child of ``multiprocessing``.
    """

    _TICK = 0.05

    def __init__(self) -> None:
        self.after_fork()

    def after_fork(self) -> None:
        self._deadlines: dict[Buffer, float] = {}
        self._running = False
        self._lock = threading.RLock()

    def schedule(self, buffer: Buffer, seconds: float) -> None:
        with self._lock:
            self._deadlines.setdefault(buffer, time.monotonic() + seconds - 2 * self._TICK)
            if self._running:
                return
            self._running = seconds > 0 and start_thread(self._run)
            if self._running:
                return
        self.cancel(buffer)
        buffer.drain()

    def cancel(self, buffer: Buffer) -> None:
        with self._lock:
            self._deadlines.pop(buffer, None)

    def _run(self) -> None:
        while True:
            time.sleep(self._TICK)
            now = time.monotonic() if threading.main_thread().is_alive() else float("inf")
            with self._lock:
                due = [buffer for buffer, deadline in list(self._deadlines.items()) if deadline <= now]
                for buffer in due:
                    self._deadlines.pop(buffer, None)
                if not due and not self._deadlines:
                    self._running = False
                    return
            for buffer in due:
                Problems().attempt(buffer.drain)


def start_thread(target: Callable[[], None]) -> bool:
    """Start a thread that the interpreter waits for, unless it is already exiting."""
    if not threading.main_thread().is_alive():
        return False
    try:
        threading.Thread(target=target, name="tune_loggers", daemon=False).start()
    except RuntimeError:
        return False
    return True


_timer = _Timer()
forks.watchers.add(_timer)
