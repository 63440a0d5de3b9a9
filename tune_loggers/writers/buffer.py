"""A summary writer's calls on their way to its files: the queue that gathers them, and the writes themselves."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Iterable
from itertools import groupby, repeat
from typing import TYPE_CHECKING, Any, NamedTuple

from tune_loggers.core import processes
from tune_loggers.core.devices import scalars_from_any_stream
from tune_loggers.core.names import PROJECTOR_CONFIG
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import grouped
from tune_loggers.formats.events.event_file import EventFile, newest_by_directory
from tune_loggers.formats.events.forms import scalar_records
from tune_loggers.storage.append import AppendFile, RetryBuffer
from tune_loggers.storage.directory import replace_file
from tune_loggers.storage.location import distinct_name, is_uri, printable
from tune_loggers.storage.store import checked_destination, open_uploaded

if TYPE_CHECKING:
    from tune_loggers.storage.uploaded import UploadedDirectory

ADD_EVENTS, REPLACE, APPEND = "events", "replace", "append"

MAX_BUFFERED_BYTES = 4 * 2**20
_OVERFLOW = 10  # A queue with tensors may grow to this many times its capacity before the caller waits for the device.


class PendingWrite(NamedTuple):
    """``ADD_EVENTS`` for the run at ``path`` in the log directory, or data to ``REPLACE`` or ``APPEND`` to a file."""

    action: str
    path: str
    data: bytes
    #: How many of the user's calls it holds, which are counted if it is lost.
    calls: int = 1


def inside(logdir: str, path: str) -> str:
    """Join ``logdir`` and a slash-separated path from the user, escaped so that it cannot lead out of ``logdir``."""
    return os.path.join(logdir, *(distinct_name(part) for part in path.split("/") if part not in ("", ".")))


def _is_appended_to(name: str) -> bool:
    """Whether a writer adds to this stored file, and so must download it first."""
    return name == PROJECTOR_CONFIG


class SummaryFiles:
    """Carries out `PendingWrite`s, and holds those that fail for a retry. No file is created before the first."""

    def __init__(self, logdir: str, suffix: str, filesystem: Any = None, upload_every: float = 10) -> None:
        """With a URI or a ``filesystem``, the files are written to a local copy, and uploaded from there."""
        self.logdir = logdir
        self.is_uploaded = filesystem is not None or is_uri(logdir)
        self._suffix = suffix
        self._destination = logdir, filesystem
        self._upload_every = upload_every
        self.uploaded: UploadedDirectory | None = None
        self._problems = Problems()
        self._retries: RetryBuffer[PendingWrite] = RetryBuffer(
            f"the summaries in {printable(logdir)}", self._deliver, self._problems
        )
        self._event_files: dict[str, EventFile] = {}
        #: By directory, the last event file that may be in storage only. New ones must sort after it.
        self._newest: dict[str, str] = {}
        self._unsynced: set[EventFile] = set()
        processes.watch_for_forks(self)

    @property
    def is_behind(self) -> bool:
        """Whether writes have failed, and wait for a retry."""
        return bool(self._retries.held)

    def connect(self) -> None:
        """Make ``logdir`` the local copy, if the files are uploaded. Raises ``OSError`` if they cannot be."""
        if self.uploaded:
            self.uploaded.reopen()
        elif self.is_uploaded and (location := checked_destination(*self._destination)):
            self.uploaded = open_uploaded(location, self._problems, self._upload_every, _is_appended_to)
            self.logdir = self.uploaded.path
        if self.uploaded:
            self._note_used_names(os.path.join(self.logdir, *name.split("/")) for name in self.uploaded.stored_names())
        self._is_connected = True

    def _note_used_names(self, paths: Iterable[str]) -> None:
        earlier = (os.path.join(directory, name) for directory, name in self._newest.items())
        self._newest = newest_by_directory([*earlier, *paths])

    def write(self, writes: Iterable[PendingWrite]) -> None:
        with self._lock:
            self._retries.retry()
            for write in writes:
                self._retries.send(write, len(write.data), write.calls)

    def _deliver(self, write: PendingWrite) -> None:
        if not self._is_connected:
            self.connect()
        if self.uploaded:
            self.uploaded.written()
        path = inside(self.logdir, write.path)
        if write.action == ADD_EVENTS:
            if (file := self._event_files.get(path)) is None:
                after = self._newest.get(path, "")
                file = EventFile(path, self._suffix, after=after, is_partial_copy=self.is_uploaded)
                self._event_files[path] = file
            file.write(write.data)
            self._unsynced.add(file)
            return
        is_missing = write.action == APPEND and not os.path.exists(path)
        if is_missing and self.uploaded and write.path in self.uploaded.stored_names():
            self.uploaded.recover()  # The file was deleted here, and a new one would replace the stored one.
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if write.action == APPEND and os.path.exists(path):
            AppendFile(path, os.path.getsize(path)).append(write.data)
        else:
            replace_file(path, os.path.join(os.path.dirname(path), ".replacing.tmp"), [write.data])

    def sync(self) -> None:
        with self._lock:
            self._problems.attempt(self._retries.retry, *(file.sync for file in self._unsynced))
            self._unsynced.clear()
        if self.uploaded:
            self.uploaded.flush()

    def close(self) -> None:
        """A later write begins new event files."""
        with self._lock:
            self._retries.close()
            self._forget_event_files()
        if self.uploaded:
            self.uploaded.close()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # At a fork, another thread may have held the old one.
        self._forget_event_files()

    def _forget_event_files(self) -> None:
        self._note_used_names(file.path for file in self._event_files.values())
        self._event_files.clear()
        self._is_connected = False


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
        #: Set before the first scalar whose value is still a tensor on a device.
        self.has_tensors = False
        self._problems = Problems()
        processes.watch_for_forks(self)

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
        limit = self.capacity * (_OVERFLOW if self.has_tensors else 1)
        if len(self.pending) >= limit or self._bytes > MAX_BUFFERED_BYTES:
            self.drain()
        elif len(self.pending) >= self.capacity:  # The timer's thread waits for the device, and the caller goes on.
            self.wake_at = limit
            _timer.schedule(self, _Timer.TICK)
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
        items = self._on_host(items) if self.has_tensors else items
        writes = []
        for kind, group in groupby(items, type):
            if kind is tuple:
                scalars = list(group)
                writes.append(PendingWrite(ADD_EVENTS, "", scalar_records(scalars), len(scalars)))
            else:
                writes += group
        return _merged(writes)

    def _on_host(self, items: list[Any]) -> list[Any]:
        """Replace the tensors among the scalars by floats, all in one transfer."""
        waiting = [at for at, item in enumerate(items) if type(item) is tuple and type(item[1]) is not float]
        for at, value in zip(waiting, scalars_from_any_stream([items[at][1] for at in waiting]), strict=True):
            items[at] = (items[at][0], float(value), *items[at][2:]) if isinstance(value, (int, float)) else None
        if lost := sum(items[at] is None for at in waiting):
            self._problems.report(f"{lost} scalar(s) could not be copied from their device, and are not logged.")
        return [item for item in items if item is not None]

    def _drain_soon(self) -> None:
        """Have `drain` called in time, without the caller's waiting for it."""
        raise NotImplementedError

    def _send(self, writes: list[PendingWrite]) -> None:
        """Pass the writes to whatever owns the files."""
        raise NotImplementedError

    def release(self) -> None:
        """Send what is left, because the writer has been garbage-collected or the process is ending."""
        self.drain()

    def flush(self) -> None:
        """Return once everything added so far is on the disk."""
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


def _merged(writes: list[PendingWrite]) -> list[PendingWrite]:
    """Join the events of each run, so that its file is written to once."""
    runs = grouped((write for write in writes if write.action == ADD_EVENTS), lambda write: write.path)
    events = (
        PendingWrite(ADD_EVENTS, run, b"".join(p.data for p in own), sum(p.calls for p in own))
        for run, own in runs.items()
    )
    return [*events, *(write for write in writes if write.action != ADD_EVENTS)]


class LocalBuffer(Buffer):
    """Writes to `SummaryFiles` at most ``flush_secs`` after a call. Without ``files``, calls are discarded."""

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

    TICK = 0.05

    def __init__(self) -> None:
        processes.watch_for_forks(self)

    def after_fork(self) -> None:
        self._deadlines: dict[Buffer, float] = {}
        self._running = False
        self._lock = threading.RLock()

    def schedule(self, buffer: Buffer, seconds: float) -> None:
        with self._lock:
            deadline = time.monotonic() + seconds - 2 * self.TICK
            self._deadlines[buffer] = min(deadline, self._deadlines.get(buffer, deadline))
            if self._running:
                return
            self._running = seconds > 0 and bool(processes.start_thread("tune_loggers", self._run, daemon=False))
            if self._running:
                return
        self.cancel(buffer)
        buffer.drain()

    def cancel(self, buffer: Buffer) -> None:
        with self._lock:
            self._deadlines.pop(buffer, None)

    def _run(self) -> None:
        while True:
            time.sleep(self.TICK)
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


_timer = _Timer()
