"""An error as the run record holds it: its type and its message."""

from __future__ import annotations

import re

from tune_loggers.core.values import describe, valid_text

_MAX_MESSAGE_CHARS = 2000
_MAX_TRACEBACK_CHARS = 50_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# The line after a traceback's last frame. Frames are indented, and that line is not.
_AFTER_FRAMES = re.compile(r"^  File .*\n(?:[ \t].*\n)*([\w.<>]+)(?:: |$)", re.MULTILINE)


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def describe_error(error: BaseException) -> dict[str, str]:
    """Ray wraps an error that comes from another process, with the whole traceback as its message."""
    text = describe(error)
    if _AFTER_FRAMES.search(without_colours(text)):
        return error_in_traceback(text)
    return {"type": type(error).__name__, "message": text[:_MAX_MESSAGE_CHARS]}


def traceback_text(error: BaseException) -> str:
    """As Python prints it. Of a very long one, the start and the end."""
    import traceback

    text = valid_text(without_colours("".join(traceback.format_exception(error))))
    half = _MAX_TRACEBACK_CHARS // 2
    return text if len(text) <= _MAX_TRACEBACK_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


def error_in_traceback(text: str) -> dict[str, str]:
    """The error that a printed traceback ends in. Any other text is the message of an unknown type.

    >>> error_in_traceback('ray::f()\\n  File "a.py", line 1, in f\\n    f()\\nValueError: too big\\n')
    {'type': 'ValueError', 'message': 'too big'}
    """
    text = without_colours(text)
    found = list(_AFTER_FRAMES.finditer(text))
    kind, message = (found[-1][1].rpartition(".")[2], text[found[-1].end() :]) if found else ("Error", text)
    return {"type": kind, "message": message.strip()[:_MAX_MESSAGE_CHARS]}
