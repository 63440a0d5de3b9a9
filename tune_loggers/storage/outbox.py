"""Hold what could not be written, and write it later, in order."""

from __future__ import annotations

import atexit
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from tune_loggers.core import forks
from tune_loggers.core.problems import Problems, pass_on_signals

_Item = TypeVar("_Item")

MAX_HELD_BYTES = 16 * 2**20
_SLOW_ATTEMPT_SECONDS = 0.05

_waiting: set[Outbox[Any]] = set()


class Outbox(Generic[_Item]):
    """Passes items to ``deliver``, which takes one whole or raises ``OSError``.

    There is no thread: held items are retried by the next `send`, by `retry`, and at exit.
    """

    def __init__(self, target: str, deliver: Callable[[_Item], object], problems: Problems) -> None:
        self._target = target
        self._deliver = deliver
        self._problems = problems
        self.held: deque[tuple[_Item, int, int]] = deque()
        self._bytes = 0
        self._dropped = 0
        self._pid = forks.pid
        self._next_attempt = 0.0

    def __len__(self) -> int:
        return len(self.held)

    def send(self, item: _Item, size: int, records: int = 1) -> None:
        """Deliver an item of about ``size`` bytes, after any that are waiting."""
        if self.held:
            self._forget_inherited()
            self.held.append((item, size, records))
            self._bytes += size
            if time.monotonic() >= self._next_attempt:
                self.retry()
            else:
                self._trim()
            return
        try:
            self._deliver(item)
        except OSError as error:
            pass_on_signals(error)
            self._forget_inherited()
            self._bytes += size
            self.held.append((item, size, records))
            self._failed(error)

    def retry(self) -> None:
        """Deliver as much as can be delivered now."""
        self._forget_inherited()
        while self.held:
            started = time.monotonic()
            held = self.held.popleft()  # first, so that a signal handler that logs does not deliver it too
            try:
                self._deliver(held[0])
            except OSError as error:
                pass_on_signals(error)
                self.held.appendleft(held)
                took = time.monotonic() - started
                if took > _SLOW_ATTEMPT_SECONDS:  # Slow failures get a tenth of the run's time at most.
                    self._next_attempt = started + 10 * took
                self._failed(error)
                return
            self._bytes -= held[1]
        _waiting.discard(self)
        self._report_loss()

    def close(self) -> None:
        """Try once more, then give up what is left and say how much it was."""
        try:
            self.retry()
        finally:
            self._dropped += sum(records for _, _, records in self.held)
            self.held.clear()
            _waiting.discard(self)
            self._report_loss()

    def _failed(self, error: OSError) -> None:
        _waiting.add(self)
        self._trim()
        message = f"Cannot write {self._target}; holding its data to try again"
        self._problems.report(message, error)

    def _trim(self) -> None:
        while self._bytes > MAX_HELD_BYTES and len(self.held) > 1:
            _, size, records = self.held.popleft()
            self._bytes -= size
            self._dropped += records
        if self._dropped:
            self._problems.report(f"Too much is waiting for {self._target}; the oldest is being dropped.")

    def _forget_inherited(self) -> None:
        if self._pid != forks.pid:  # The parent process still has these, and will write them.
            self.held.clear()
            self._pid, self._bytes, self._dropped = forks.pid, 0, 0

    def _report_loss(self) -> None:
        dropped, self._dropped = self._dropped, 0
        if dropped:
            self._problems.lost(f"{dropped} record(s) could not be written to {self._target} and are lost.")


@atexit.register
def _last_attempt() -> None:
    for outbox in list(_waiting):
        outbox._problems.strict = False  # There is no caller left to raise to.
        outbox.close()
