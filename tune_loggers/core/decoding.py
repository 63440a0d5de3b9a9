"""Text files as people re-save them."""

from __future__ import annotations

import codecs
from collections.abc import Callable

#: Tells the user about a problem with the file being read.
Warn = Callable[[str], None]

_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class UnreadableError(ValueError):
    """The file cannot be read without guessing. The message says why."""


def as_utf8(data: bytes, warn: Warn) -> bytes:
    """The same text in valid UTF-8, without a byte-order mark. It is ``data`` itself if it was that."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None) or _unmarked_utf16(data)
    if encoding not in (None, "utf-8-sig") and 20 * data.count(0, 0, 4096) < len(data[:4096]):
        encoding = None  # Damage that only looks like a mark: digits and separators in UTF-16 are half zeros.
    if encoding is None and data.isascii():
        return data
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if error.reason in ("unexpected end of data", "truncated data"):  # torn inside a character
            return data.decode(encoding or "utf-8", "replace").encode()
        if encoding is None and data.decode(errors="ignore").isascii():
            warn("is not UTF-8, so it is read as Windows-1252; check its accented letters")
            return data.decode("cp1252", "replace").encode()
        warn("has damaged characters, which are read as \ufffd")
        return data.decode(encoding or "utf-8", "replace").encode()
    return text.encode() if encoding else data


def _unmarked_utf16(data: bytes) -> str | None:
    even, odd = data[:64:2], data[1:64:2]
    if odd and odd.count(0) > len(odd) / 2 and not even.count(0):
        return "utf-16-le"
    if odd and even.count(0) > len(even) / 2 and not odd.count(0):
        return "utf-16-be"
    return None
