"""Many senders, one receiver that owns the files. Ray, or a user's own message bus, carries the calls."""

from __future__ import annotations

import itertools
import math
import os
import queue
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from tune_loggers.core.problems import log
from tune_loggers.core.processes import start_thread
from tune_loggers.writers.buffer import Buffer, PendingWrite, SummaryFiles

BATCH_CALLS = 10_000
# Calls that come this soon after a batch are gathered, and sent by a thread. A later call is sent before it returns.
_BURST_SECONDS = 0.25
# A sender that has been silent for this long has no gathered calls left to send.
_SILENCE_SECONDS = 1.0
_BATCH_GAP_SECONDS = 0.002

_BATCH = "tune_loggers_batch"
_WRITTEN = "tune_loggers_written"
_RESEND_SECONDS = 1.0


class Receiver(SummaryFiles):
    """Writes the batches of all senders. Its methods may be called from several threads."""

    def __init__(self, logdir: str, suffix: str, filesystem: Any = None, upload_every: float = 10) -> None:
        super().__init__(logdir, suffix, filesystem, upload_every)
        self._active: dict[str, tuple[int, float]] = {}  # by sender: how many batches came, and when the last did

    def receive(self, sender: str, writes: list[PendingWrite], then: str) -> bool:
        """Write a sender's batch. Returns False if writes have failed, and are held for a retry.

        ``then`` is "more" if the sender may have further calls on their way, "sync" if it flushes, and otherwise "".
        """
        with self._lock:
            self.write(writes)
            batches, _ = self._active.pop(sender, (0, 0))
            now = time.monotonic()
            self._active = {name: seen for name, seen in self._active.items() if now - seen[1] < _SILENCE_SECONDS}
            if then == "more":
                self._active[sender] = batches + 1, now
        if then == "sync":
            super().sync()
        return not self.is_behind

    def _wait_for_senders(self) -> None:
        """Wait for the calls that other senders have made, but not yet sent."""
        for sender, (batches_before, _) in dict(self._active).items():
            while True:
                with self._lock:
                    batches, heard = self._active.get(sender, (0, -math.inf))
                # The next batch may have been packed already; the one after it has all earlier calls.
                if not batches_before <= batches < batches_before + 2 or time.monotonic() - heard > _SILENCE_SECONDS:
                    break
                time.sleep(0.01)

    def sync(self) -> None:
        self._wait_for_senders()
        super().sync()

    def close(self) -> None:
        self._wait_for_senders()
        super().close()


class Sender(Buffer):
    """Sends one batch at a time, which keeps the order. A caller that fills the next batch meanwhile has to wait."""

    #: Whether a lone call is sent before it returns. Otherwise it is left to a thread, as the calls of a burst are.
    _may_block = True

    def __init__(self) -> None:
        self._is_written = True
        super().__init__(BATCH_CALLS)

    def _call_receiver(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Receiver`, and return when it has run. Raises ``RuntimeError`` if that is gone."""
        raise NotImplementedError

    def after_fork(self) -> None:
        super().after_fork()
        #: True for the writer that the user constructed. Its `flush` and `close` also wait for the other senders.
        self._is_root = False
        self._name = os.urandom(8).hex()
        self._sent_at = -math.inf
        self._has_sent = False
        self._error: Exception | None = None
        self._thread_lock = threading.Lock()  # held for as long as the thread runs

    def _drain_soon(self) -> None:
        if self._error or (self._may_block and time.monotonic() - self._sent_at > _BURST_SECONDS):
            self.drain()
        else:
            self._drain_in_thread()

    def _drain_in_thread(self) -> None:
        if self._thread_lock.acquire(blocking=False) and not start_thread("tune_loggers", self._run, daemon=False):
            self._thread_lock.release()
            self.drain()

    def _run(self) -> None:
        """The thread runs while there are calls, so that a worker that is about to be stopped has none left."""
        while True:
            time.sleep(_BATCH_GAP_SECONDS)
            with self._lock:
                try:
                    self.drain()
                except Exception as error:
                    log.error("%s", error)
                    self._error = error  # The next call raises it.
            self._thread_lock.release()
            if self._error or not (self.pending and self._thread_lock.acquire(blocking=False)):
                return

    def _send(self, writes: list[PendingWrite], then: str = "more") -> None:
        error, self._error = self._error, None
        if writes or (then != "more" and self._has_sent):
            try:
                self._is_written = self._call_receiver("receive", self._name, writes, then)
            except RuntimeError as failure:
                self._sent_at = -math.inf  # From here on, every call is sent at once, and raises.
                lost = sum(write.calls for write in writes)
                raise RuntimeError(f"{failure} {lost} call(s) may not have been written.") from failure
            self._has_sent = True
            self._sent_at = time.monotonic() if then == "more" else -math.inf
        if error:
            raise error

    def _finish(self, then: str, root_call: str) -> None:
        with self._lock:
            self._send(self._take(), then)
            if self._is_root:
                self._call_receiver(root_call)
            if not self._is_written:
                raise RuntimeError("The process that owns the event file cannot write it; its log says why.")

    def release(self) -> None:
        """Send what is left, and tell the receiver to expect no more."""
        with self._lock:
            if self.pending or time.monotonic() - self._sent_at < _SILENCE_SECONDS:
                self._send(self._take(), "")

    def flush(self) -> None:
        self._finish("sync", "sync")

    def close(self) -> None:
        self._finish("", "close")


class Router(Protocol):
    @property
    def is_active(self) -> Any: ...

    def on(self, event: str, fn: Callable[..., Any], /) -> Any: ...

    def emit(self, event: str, /, *args: Any, **kwargs: Any) -> Any: ...


def serve(router: Router, receiver: Receiver) -> None:
    """Write what the senders on this bus emit."""
    written: dict[str, int] = {}
    lock = threading.Lock()

    def on_batch(sender: str, number: int, writes: list[list[Any]], then: str) -> None:
        with lock:
            if number > written.get(sender, 0):
                decoded = [PendingWrite(action, path, b64decode(data), calls) for action, path, data, calls in writes]
                receiver.receive(sender, decoded, then)
                written[sender] = number
        router.emit(_WRITTEN, sender, number, not receiver.is_behind)

    router.on(_BATCH, on_batch)


class BusSender(Sender):
    """Sends its calls over a user's message bus. It is never the root, so it calls only ``receive``.

    Batches are sent again until they are acknowledged, and are written once. Messages hold only text, numbers and
    lists, so that any bus can carry them.
    """

    _may_block = False  # One of the bus's handlers may log. If it waited for the answer, it would block the bus.

    def __init__(self, router: Router, timeout: float) -> None:
        super().__init__()
        self._router = router
        self._timeout = timeout
        self._waiting: dict[tuple[str, int], queue.Queue[bool]] = {}
        self._numbers = itertools.count(1)
        router.on(_WRITTEN, self._on_written)

    def _on_written(self, sender: str, number: int, is_written: bool) -> None:
        if answers := self._waiting.get((sender, number)):
            answers.put(is_written)

    def _call_receiver(self, method: str, *arguments: Any) -> bool:
        sender, writes, then = arguments
        encoded = [[action, path, b64encode(data).decode(), calls] for action, path, data, calls in writes]
        number, deadline = next(self._numbers), time.monotonic() + self._timeout
        answers = self._waiting[sender, number] = queue.Queue()
        try:
            while time.monotonic() < deadline:
                self._router.emit(_BATCH, sender, number, encoded, then)
                with suppress(queue.Empty):
                    return answers.get(timeout=min(_RESEND_SECONDS, self._timeout))
        except Exception as error:
            raise RuntimeError(f"The router failed ({error!r}).") from error
        finally:
            del self._waiting[sender, number]
        raise RuntimeError(f"No writer answered on the router in {self._timeout:g} s; one needs is_writer=True.")
