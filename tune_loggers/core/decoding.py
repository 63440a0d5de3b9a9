"""Text files as people re-save them."""

from __future__ import annotations

import math
from collections.abc import Callable

#: Tells the user about a problem with the file being read.
Warn = Callable[[str], None]

#: How much of a file is parsed at a time.
BLOCK_BYTES = 2**22

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "latin_1"]
_NOT_ASCII = bytes(range(128, 256))


class UnreadableError(ValueError):
    """The file cannot be read without guessing. The message says why."""


def ignore(problem: str) -> None:
    """The `Warn` for a file whose problems are reported elsewhere."""


def refuse(problem: str) -> None:
    """The `Warn` for a file that must be without any problem."""
    raise UnreadableError(problem)


def as_utf8(data: bytes, warn: Warn) -> bytes:
    """The same text in valid UTF-8, without a byte-order mark. It is ``data`` itself if it was that."""
    if data.isascii() and 0 not in data[:2]:  # as nearly all logs are
        return data
    from charset_normalizer import from_bytes

    # Without its last bytes, since a file that is being written may end inside a character.
    best = from_bytes(data.rstrip(_NOT_ASCII), cp_isolation=_ENCODINGS, threshold=math.inf, steps=1).best()
    assert best is not None  # Any bytes are Latin-1.
    if not best.encoding.startswith("utf"):
        warn("is not UTF-8, so it is read as Windows-1252; check its accented letters")
    text = data.decode(best.encoding, "replace").removeprefix("\ufeff").encode()
    return data if text == data else text
