"""How trouble reaches the user: one warning, or an exception under ``strict=True``."""

from __future__ import annotations

import logging
from collections.abc import Callable
from itertools import pairwise
from traceback import walk_tb

# Not `warnings.warn`: a filter such as `-W error` would turn that into the end of a run.
log = logging.getLogger("tune_loggers")

MAX_WARNINGS = 1000


def pass_on_signals(error: BaseException) -> None:
    """Raise a caught error again if a signal handler raised it: it is the program's, not a fault of logging.

    Python hands a handler the frame that it interrupts, and nothing else is called that way.
    """
    for (interrupted, _), (frame, _) in pairwise(walk_tb(error.__traceback__)):
        for value in frame.f_locals.values():
            if value is interrupted or (type(value) is tuple and value and value[-1] is interrupted):
                raise error


class ignoring:  # noqa: N801
    """Like ``contextlib.suppress``, but what a signal handler raises gets through."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._kinds):
            return False
        pass_on_signals(error)
        return True


class Problems:
    """Reports each distinct problem once."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._reported: set[str] = set()

    def report(self, message: str, error: Exception | None = None) -> None:
        """Warn, unless the same message was reported before."""
        if error is not None:
            pass_on_signals(error)
        if self.strict:
            raise error or ValueError(message)
        if message in self._reported or len(self._reported) >= MAX_WARNINGS:
            return
        self._reported.add(message)
        log.warning("%s", f"{message} ({type(error).__name__}: {error})" if error else message)
        if len(self._reported) == MAX_WARNINGS:
            log.warning("That makes %d warnings; only lost data is reported from here on.", MAX_WARNINGS)

    def lost(self, message: str) -> None:
        """Report data that is gone for good. This is never held back."""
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
                pass_on_signals(error)
                errors.append((getattr(action, "func", action), error))
        for action, failure in errors:
            self.report(f"{getattr(action, '__qualname__', 'A logger')} failed", failure)
