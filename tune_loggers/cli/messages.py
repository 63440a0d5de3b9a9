"""The package's notes and warnings, on standard error."""

from __future__ import annotations

import logging
import sys
from collections.abc import Iterable

from tune_loggers.analysis.text import spelt_out


class Messages(logging.Handler):
    """Holds them until the answer is printed, so that a long table cannot scroll away what it lacks."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, None] = {}

    def install(self) -> None:
        log = logging.getLogger("tune_loggers")
        log.addHandler(self)
        log.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        text = ("warning: " if record.levelno >= logging.WARNING else "") + spelt_out(record.getMessage())
        self._held.pop(text, None)  # One that comes again is shown once, in its later place.
        self._held[text] = None

    def forget(self, texts: Iterable[str]) -> None:
        """The answer itself has said these."""
        for text in texts:
            self._held.pop(f"warning: {spelt_out(text)}", None)

    def show(self) -> None:
        held, self._held = self._held, {}
        for text in held:
            print(text, file=sys.stderr)


messages = Messages()
