"""How trouble reaches the user: one warning, or an exception under ``strict=True``."""

from __future__ import annotations

import logging
import signal
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise
from traceback import walk_tb
from types import CodeType
from typing import Any

from tune_loggers.core.secrets import Secrets

# Not `warnings.warn`: a filter such as `-W error` would turn that into the end of a run.
log = logging.getLogger("tune_loggers")

MAX_WARNINGS = 1000
_SIGNALS = signal.valid_signals()


def raise_if_from_signal(error: BaseException) -> None:
    """Raise a caught error again if a signal handler raised it: it is the program's, not a fault of logging."""
    if is_from_signal(error):
        raise error


def is_from_signal(error: BaseException) -> bool:
    """Whether a signal handler is among the calls that the error came through.

    The error's type cannot tell: a handler may raise ``TimeoutError``, and so may a bucket or a user's logger.
    """
    calls = list(pairwise(frame for frame, _ in walk_tb(error.__traceback__)))
    installed = [_code_of(signal.getsignal(number)) for number in _SIGNALS] if calls else []
    for caller, frame in calls:
        # A handler that has uninstalled itself is known by its last argument, the frame that it interrupted.
        values = (value[-1] if type(value) is tuple and value else value for value in frame.f_locals.values())
        if frame.f_code in installed or any(value is caller for value in values):
            return True
    return False


def _code_of(handler: Any) -> CodeType | None:
    """The code object of a function, a method, a ``functools.partial`` or a callable object."""
    handler = getattr(handler, "func", handler)
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


class ignoring(suppress):  # noqa: N801
    """Like ``contextlib.suppress``, but what a signal handler raises gets through."""

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> bool:
        return bool(super().__exit__(kind, error, traceback)) and not is_from_signal(error)


class Problems:
    """Reports each distinct problem once."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._reported: set[str] = set()

    def report(self, message: str, error: Exception | None = None, topic: str | None = None) -> None:
        """Warn, unless the same message, or one with the same ``topic``, was reported before."""
        if error is not None:
            raise_if_from_signal(error)
        if self.strict:
            raise error or ValueError(message)
        if (topic or message) in self._reported or len(self._reported) >= MAX_WARNINGS:
            return
        self._reported.add(topic or message)
        cause = Secrets().masked_text(f" ({type(error).__name__}: {error})") if error else ""
        log.warning("%s%s", message, cause)
        if len(self._reported) == MAX_WARNINGS:
            log.warning("That makes %d warnings; only lost data is reported from here on.", MAX_WARNINGS)

    def lost(self, message: str) -> None:
        """Report data that is gone for good. Unlike a warning, this is reported every time."""
        if self.strict:
            raise OSError(message)
        log.error("%s", message)

    def attempt(self, *actions: Callable[[], object]) -> None:
        """Run every action, whatever the others do, and then report what failed."""
        errors = []
        for action in actions:
            try:
                action()
            except Exception as error:
                raise_if_from_signal(error)
                errors.append((getattr(action, "func", action), error))
        for action, failure in errors:
            self.report(f"{getattr(action, '__qualname__', 'A logger')} failed", failure)
