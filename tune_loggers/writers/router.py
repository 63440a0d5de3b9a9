"""The transport over a user's own message bus.

Batches are acknowledged, sent again until they are, and written once. Messages hold only text,
numbers and lists, so that any bus can carry them.
"""

from __future__ import annotations

import itertools
import queue
import threading
import time
from base64 import b64decode, b64encode
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from tune_loggers.writers.folder import Parcel
from tune_loggers.writers.remote import Receiver

_BATCH = "tune_loggers_batch"
_WRITTEN = "tune_loggers_written"
_RESEND_SECONDS = 1.0


class Router(Protocol):
    @property
    def is_active(self) -> Any: ...

    def on(self, event: str, fn: Callable[..., Any], /) -> Any: ...

    def emit(self, event: str, /, *args: Any, **kwargs: Any) -> Any: ...


def serve(router: Router, receiver: Receiver) -> None:
    """Write what the senders on this bus emit."""
    written: dict[str, int] = {}
    lock = threading.Lock()

    def on_batch(sender: str, number: int, parcels: list[list[Any]], then: str) -> None:
        with lock:
            if number > written.get(sender, 0):
                decoded = [Parcel(action, path, b64decode(data), calls) for action, path, data, calls in parcels]
                receiver.receive(sender, decoded, then)
                written[sender] = number
        router.emit(_WRITTEN, sender, number, not receiver.is_behind)

    router.on(_BATCH, on_batch)


class RouterTransport:
    """Carries ``receive``, the one call that a sender other than the root makes."""

    def __init__(self, router: Router, timeout: float) -> None:
        self._router = router
        self._timeout = timeout
        self._waiting: dict[tuple[str, int], queue.Queue[bool]] = {}
        self._numbers = itertools.count(1)
        router.on(_WRITTEN, self._on_written)

    def _on_written(self, sender: str, number: int, is_written: bool) -> None:
        if answers := self._waiting.get((sender, number)):
            answers.put(is_written)

    def __call__(self, method: str, sender: str, parcels: list[Parcel], then: str) -> bool:
        encoded = [[action, path, b64encode(data).decode(), calls] for action, path, data, calls in parcels]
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
