"""What all readers share: parsing a file in blocks, and decoding text as people re-save it."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import orjson

#: Tells the user about a problem with the file being read.
Warn = Callable[[str], None]

#: How much of a file is parsed at a time.
BLOCK_BYTES = 2**22

_NOT_ASCII = bytes(range(128, 256))
# Turns digits into 0, and all else but "." into spaces. An integer that may not fit 64 bits is then `_LONG_INTEGER`.
_DIGITS_ONLY = bytes(
    ord("0") if code in b"0123456789" else code if code == ord(".") else ord(" ") for code in range(256)
)
_LONG_INTEGER = b" " + b"0" * 19

_Parsed_co = TypeVar("_Parsed_co", covariant=True)


class Parser(Protocol[_Parsed_co]):
    def add(self, data: bytes) -> int:
        """Take the whole records that ``data`` starts with, and return their size. The rest is offered again."""

    def finish(self, rest: bytes) -> _Parsed_co:
        """What the file holds, given that it ends with ``rest``."""


def parse_blocks(parser: Parser[_Parsed_co], blocks: Iterable[bytes]) -> _Parsed_co:
    rest, waiting, size = b"", list[bytes](), 0

    def offer() -> bytes:
        data = b"".join([rest, *waiting] if rest else waiting)
        waiting.clear()
        return data[parser.add(data) :]

    for block in blocks:
        waiting.append(block)
        size += len(block)
        # Small pieces are gathered, and what the parser leaves is offered again only once it has doubled.
        if size >= max(len(rest), BLOCK_BYTES):
            rest, size = offer(), 0
    return parser.finish(offer() if waiting else rest)


class UnreadableError(ValueError):
    """The file cannot be read without guessing. The message says why."""


def ignore(problem: str) -> None:
    """The `Warn` for a file whose problems are reported elsewhere."""


def refuse(problem: str) -> None:
    """The `Warn` for a file that must be without any problem."""
    raise UnreadableError(problem)


def from_json(text: bytes) -> Any:
    """Like ``json.loads``. The faster orjson is used unless there is a NaN or a long integer, which it gets wrong.

    >>> from_json(b"[NaN]"), from_json(b"[0.5, -9223372036854775809]")
    ([nan], [0.5, -9223372036854775809])
    """
    try:
        return json.loads(text) if _LONG_INTEGER in (b" " + text).translate(_DIGITS_ONLY) else orjson.loads(text)
    except orjson.JSONDecodeError:
        return json.loads(text)


def as_utf8(data: bytes, warn: Warn) -> bytes:
    """The same text in valid UTF-8, without a byte-order mark. If ``data`` is that already, it is returned."""
    if re.match(rb"[^\0]\0[^\0]\0|\0[^\0]\0[^\0]", data):
        raise UnreadableError("it seems to be UTF-16 without a byte-order mark; save it as UTF-8")
    if data.isascii():  # as nearly all logs are
        return data
    from bs4.dammit import UnicodeDammit

    # Without its last bytes, since a file that is being written may end inside a character.
    encoding = UnicodeDammit(data.rstrip(_NOT_ASCII), user_encodings=["utf-8", "cp1252"]).original_encoding or "utf-8"
    if not encoding.startswith("utf"):
        warn("is not UTF-8, so it is read as Windows-1252; check its accented letters")
    text = data.decode(encoding, "replace").removeprefix("\ufeff").encode()
    return data if text == data else text
