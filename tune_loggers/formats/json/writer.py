"""A file of one JSON object per line."""

from __future__ import annotations

import os
from typing import IO, Any

from tune_loggers.core.decoding import from_json
from tune_loggers.storage.append import LineFile


class JsonLines(LineFile[bytes]):
    """Each record is a whole line, with its line end."""

    def _read_from(self, stream: IO[bytes], start: int) -> None:
        rows, _, end = _scan(stream, start)
        size = stream.tell()
        if as_object(end) is not None:  # It is whole but for its line end.
            size += os.write(stream.fileno(), b"\n")
            rows += 1
        elif end:
            size -= len(end)
            os.ftruncate(stream.fileno(), size)
        self.size = size
        self._rows += rows


def extent(path: str) -> tuple[int, dict[str, Any]]:
    """How many results a file holds, and the last of them. The file is not changed."""
    with open(path, "rb") as stream:
        rows, last, end = _scan(stream, 0)
    whole_end = as_object(end)
    return (rows, as_object(last) or {}) if whole_end is None else (rows + 1, whole_end)


def _scan(stream: IO[bytes], start: int) -> tuple[int, bytes, bytes]:
    """The count of whole lines that are not empty, the last of them, and what follows the last line end."""
    stream.seek(start)
    rows, last = 0, b""
    for line in stream:
        if not line.endswith(b"\n"):
            return rows, last, line
        if not line.isspace():
            rows, last = rows + 1, line
    return rows, last, b""


def as_object(line: bytes) -> dict[str, Any] | None:
    try:
        parsed = from_json(line)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else None
