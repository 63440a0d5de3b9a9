"""Numbers, lists and users' text, as parts of a sentence. This imports no library, so the command starts at once."""

import math
from collections.abc import Sequence
from typing import Any

_MAX_NAMED = 5


def escape_controls(text: str) -> str:
    r"""On one line, and with nothing that a terminal would obey or XML would refuse.

    >>> print(escape_controls("\x1b[31mred"))
    \x1b[31mred
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def figure(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def with_precision(value: float, uncertainty: float, digits: int = 2) -> str:
    """Rounded to the decimal place at which the uncertainty has ``digits`` significant digits.

    >>> with_precision(1234.567, 41.2), with_precision(0.912345, 0.0031), with_precision(2.5e-7, 1.2e-8)
    ('1235', '0.9123', '2.50e-07')
    """
    if not (math.isfinite(value) and 0 < uncertainty < math.inf):
        return f"{value:.4g}"
    uncertainty = float(f"{uncertainty:.{digits}g}")
    size = math.floor(math.log10(max(abs(value), uncertainty)))
    decimals = min(digits - 1 - math.floor(math.log10(uncertainty)), 9 - size)
    return f"{value:.{max(decimals, 0)}f}" if -4 <= size < 9 else f"{value:.{decimals + size}e}"


def in_words(parts: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first few names, and how many more there are."""
    more = len(names) - _MAX_NAMED
    return escape_controls(", ".join(names[:_MAX_NAMED])) + (f" and {more:,} more" if more > 0 else "")
