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
from tune_loggers.writers.summary_files import EVENTS, PendingWrite, SummaryFiles

MAX_BUFFERED_BYTES = 4 * 2**20


class Buffer:
    """A queue that any thread may add to without a lock.

    An item is a `PendingWrite`, or the plain tuple of a scalar for the main run (see `scalar_records`).
    Whoever appends to ``pending`` calls `wake` if its length has reached ``wake_at``. That is 1 while the queue is
    empty, so that the first item starts a timer, and then ``capacity``.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        #: Set by the writer as it closes, and cleared by the next item.
        self.is_closed = False
        self.after_fork()
        forks.watchers.add(self)

    def after_fork(self) -> None:
        """Start empty: what was pending is the parent's to write."""
        self.pending: deque[Any] = deque()
        self.wake_at = 1
        self._bytes = 0
        self._lock = threading.RLock()

    def add(self, write: PendingWrite) -> None:
        self.pending.append(write)
        self._bytes += len(write.data)
        if len(self.pending) >= self.wake_at or self._bytes > MAX_BUFFERED_BYTES:
            self.wake()

    def wake(self) -> None:
        """Send the items now if the queue is full, and otherwise see that they are sent soon."""
        self.is_closed = False
        if len(self.pending) >= self.capacity or self._bytes > MAX_BUFFERED_BYTES:
            self.drain()
        else:
            self.wake_at = self.capacity
            self._drain_soon()

    def drain(self) -> None:
        """Send all that is pending."""
        with self._lock:
            self._send(self._take())

    def _take(self) -> list[PendingWrite]:
        # Reset first: an item that another thread adds meanwhile is then either taken here, or calls `wake`.
        self.wake_at, self._bytes = 1, 0
        items = list(map(deque.popleft, repeat(self.pending, len(self.pending))))
        writes = []
        for kind, group in groupby(items, type):
            if kind is tuple:
                scalars = list(group)
                writes.append(PendingWrite(EVENTS, "", scalar_records(scalars), len(scalars)))
            else:
                writes += group
        return _merged(writes)

    def _drain_soon(self) -> None:
        """Have `drain` called in time, without the caller's waiting for it."""
        raise NotImplementedError

    def _send(self, writes: list[PendingWrite]) -> None:
        """Pass the writes to whatever owns the files."""
        raise NotImplementedError

    def release(self) -> None:
        """The writer is gone, or the process is ending."""
        self.drain()

    def flush(self) -> None:
        """Return once everything added so far is on the disk."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def _merged(writes: list[PendingWrite]) -> list[PendingWrite]:
    """Join the events of each run, so that its file is written to once."""
    runs: dict[str, list[PendingWrite]] = {}
    for write in writes:
        if write.action == EVENTS:
            runs.setdefault(write.path, []).append(write)
    events = (
        PendingWrite(EVENTS, run, b"".join(p.data for p in own), sum(p.calls for p in own)) for run, own in runs.items()
    )
    return [*events, *(write for write in writes if write.action != EVENTS)]


class LocalBuffer(Buffer):
    """Writes to `SummaryFiles`, or nowhere, at most ``flush_secs`` after a call."""

    def __init__(self, files: SummaryFiles | None, capacity: int, flush_secs: float) -> None:
        self._files = files
        self._flush_secs = flush_secs
        super().__init__(capacity)

    def _drain_soon(self) -> None:
        uploaded = self._files and self._files.uploaded
        if uploaded and self._flush_secs:  # Its next upload takes these calls along.
            uploaded.before_upload = self.drain
            uploaded.written()
        else:
            _timer.schedule(self, self._flush_secs)

    def _send(self, writes: list[PendingWrite]) -> None:
        if self._files:
            self._files.write(writes)
            if self._files.is_behind and threading.main_thread().is_alive():
                _timer.schedule(self, max(self._flush_secs, 1))

    def flush(self) -> None:
        self.drain()
        if self._files:
            self._files.sync()

    def close(self) -> None:
        self.drain()
        _timer.cancel(self)
        if self._files:
            self._files.close()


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
