"""A config as the cells of one row in TensorBoard's HParams table."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from tune_loggers.core.flatten import flatten_plain
from tune_loggers.core.json_text import to_json

HParam = bool | float | str

MAX_CELL_CHARS = 200
AS_TEXT = " (text)"


def config_cells(config: dict[str, Any]) -> dict[str, Any]:
    """A plain config's flat flags, numbers and text. None is left out: it breaks sorting."""
    cells: dict[str, Any] = {}
    for key, value in flatten_plain(config).items():
        if isinstance(value, (bool, float)) or (isinstance(value, int) and abs(value) < 2**1023):
            cells[key] = value
        elif value is not None:
            cells[key] = _text(value)
    return cells


class HParamColumns:
    """Keeps each column of a sweep to one type, since TensorBoard cannot sort a mixed one.

    A run's row can never be rewritten. So a column that is known to be mixed before its first row
    is text throughout, and a value that turns up too late for that goes to ``<key> (text)``.

    >>> columns = HParamColumns()
    >>> columns.fit({"batch": 32}), columns.fit({"batch": "auto"})
    ({'batch': 32}, {'batch (text)': 'auto'})
    """

    def __init__(self) -> None:
        self.written: dict[str, str] = {}
        self._expected: dict[str, str] = {}

    def expect(self, rows: Iterable[Mapping[str, Any]]) -> None:
        """Look ahead at rows that are still to be written."""
        for cells in rows:
            for key, value in cells.items():
                kind = _kind(value)
                if kind and self._expected.setdefault(key, kind) != kind:
                    self._expected[key] = "text"

    def fit(self, cells: Mapping[str, Any]) -> dict[str, HParam]:
        """The row as it should be written."""
        row: dict[str, HParam] = {}
        for key, value in cells.items():
            kind = _kind(value)
            column = self.written.setdefault(key, self._expected.get(key) or kind or "number")
            if column == kind:
                row[key] = value
            else:
                row[key if column == "text" else key + AS_TEXT] = str(value)
        return row


def _kind(value: Any) -> str | None:
    if isinstance(value, (bool, str)):
        return "flag" if isinstance(value, bool) else "text"
    return "number" if math.isfinite(value) else None  # NaN and infinity fit no numeric column


def _text(value: Any) -> str:
    if getattr(value, "size", 0) > 1000:
        value = f"array of shape {value.shape}, checksum {zlib.crc32(value.tobytes()):08x}"
    text = value if isinstance(value, str) else to_json(value).decode()
    if len(text) > MAX_CELL_CHARS:  # The checksum keeps different values different.
        return f"{text[: MAX_CELL_CHARS - 12]}... {zlib.crc32(text.encode()):08x}"
    return text
