"""Numbers, lists and users' text, as parts of a sentence. This imports no library, so the command starts at once."""

import math
import os
import shutil
import sys
import zlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1}

_MAX_VALUE_CHARS = 200
_UNLIMITED_WIDTH = 1_000_000


def escape_controls(text: str) -> str:
    r"""Escape line breaks and other control characters, which a terminal would obey and XML would refuse.

    >>> print(escape_controls("\x1b[31mred"))
    \x1b[31mred
    """
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def figure(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else shortened(str(value))


def shortened(text: str) -> str:
    """A very long value is cut. Its checksum still tells it from others that begin alike."""
    if len(text) <= _MAX_VALUE_CHARS:
        return text
    return f"{text[:40]}... ({len(text):,} characters, {zlib.crc32(text.encode(errors='replace')):08x})"


def duration(seconds: float) -> str:
    """
    >>> duration(4.2), duration(754), duration(7260), duration(2e5)
    ('4s', '12m 34s', '2h 01m', '2d 07h')
    """
    for (unit, size), (smaller, its_size) in pairwise(SECONDS.items()):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit} {seconds % size // its_size:02.0f}{smaller}"
    return f"{seconds:.0f}s"


def file_size(size: float) -> str:
    """
    >>> file_size(512), file_size(1536), file_size(15.2 * 2**30)
    ('512 B', '1.5 kB', '15.2 GB')
    """
    power = min(int(math.log2(max(size, 1)) // 10), 4)
    return f"{size / 1024**power:.{int(power > 0)}f} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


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


def listed(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    more = len(names) - most
    return escape_controls(", ".join(names[:most])) + (f" and {more:,} more" if more > 0 else "")


def terminal_width() -> int:
    """A pipe or file gets whole lines, unless ``COLUMNS`` says otherwise."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else _UNLIMITED_WIDTH
