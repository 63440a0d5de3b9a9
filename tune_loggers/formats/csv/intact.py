"""Read a ``progress.csv`` that is exactly as our logger closed it. Nothing is guessed.

Its first line is the header, every other record is a row with a cell for each name, and the run record names every
column that has held text. So the separators alone say where the wanted cells are, and no other cell is looked at.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google_crc32c import extend
from numpy.typing import NDArray

from tune_loggers.core.columns import Rows, Wanted, concatenate, cut_cells, numbers_of, table_with
from tune_loggers.core.decoding import UnreadableError, refuse
from tune_loggers.core.names import LATE_COLUMN
from tune_loggers.formats.csv.cells import typed
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.csv.text import texts_of, unescape


class IntactCsvParser:
    """Raises ``ValueError`` at any sign that the file is not ours. See `core.decoding.Parser`."""

    def __init__(self, wanted: Wanted, dialect: Dialect, checksum: int | None) -> None:
        """``checksum`` is the file's CRC-32C when it was closed."""
        self._wanted = wanted
        self._dialect = dialect
        self._expected_checksum = checksum
        self._checksum = 0
        self._names: tuple[str, ...] = ()
        self._tables: list[pa.Table] = []
        self._rows = 0

    def add(self, data: bytes) -> int:
        ends = _cell_ends(data)
        has_header = not self._names
        if has_header:
            if b"\n" not in data:
                return 0
            self._names = _names(data[: data.index(b"\n") + 1], self._dialect.escapes[-1][1])
        width = len(self._names)
        ends = ends[: len(ends) - len(ends) % width].reshape(-1, width)
        if not len(ends):
            return 0
        if (np.frombuffer(data, np.uint8)[ends[:, -1]] != ord("\n")).any():
            raise UnreadableError("it is damaged")

        chosen = np.array([index for index, name in enumerate(self._names) if self._wanted(name)], np.intp)
        starts = ends.take(chosen - 1, axis=1) + 1
        if 0 in chosen[:1]:  # A row's first cell starts after the last one of the row before.
            starts[:, 0] = np.concatenate([[0], starts[:-1, 0]])
        rows = slice(int(has_header), None)
        names = [self._names[index] for index in chosen.tolist()]
        texts = dict(zip(names, cut_cells(data, starts[rows], ends[rows].take(chosen, axis=1)), strict=True))
        numbers = numbers_of({name: cells for name, cells in texts.items() if name not in self._dialect.kinds})
        columns = {name: numbers[name] if name in numbers else self._typed(name, texts[name]) for name in names}
        self._tables.append(table_with(columns, len(ends) - has_header))
        self._rows += len(ends) - has_header
        size = int(ends[-1, -1]) + 1
        self._checksum = extend(self._checksum, data[:size])
        return size

    def finish(self, rest: bytes) -> Rows:
        if rest or self._checksum != self._expected_checksum:
            raise UnreadableError("it has been changed")
        return Rows(concatenate([table for table in self._tables if table.num_rows]), (), self._names)

    def _typed(self, name: str, cells: Any) -> Any:
        cells.validate(full=True)
        is_quoted = pc.starts_with(cells, '"')
        if pc.any(is_quoted).as_py():
            unquoted = pc.replace_substring(pc.utf8_slice_codeunits(cells, 1, -1), '""', '"')
            cells = pc.if_else(is_quoted, unquoted, cells)
        return typed(name, cells, self._dialect, self._rows + np.arange(len(cells)), refuse)


def _cell_ends(data: bytes) -> NDArray[np.intp]:
    """The offsets of the commas and line feeds outside quotes."""
    codes = np.frombuffer(data, np.uint8)
    offsets = np.flatnonzero(codes <= ord(","))  # One pass finds those and the quotes, and hardly any part of a number.
    found = codes.take(offsets)
    is_end = (found == ord(",")) | (found == ord("\n"))
    if is_end.all():
        return offsets
    if 0 in found:
        raise UnreadableError("it has a NUL")
    is_quoted = np.logical_xor.accumulate(found == ord('"'))
    return offsets.compress(is_end & ~is_quoted)


@lru_cache(maxsize=16)
def _names(header: bytes, is_escaped: bool) -> tuple[str, ...]:
    names = tuple(map(unescape, texts_of(header))) if is_escaped else tuple(texts_of(header))
    if header.count(b'"') % 2 or header.endswith(b"\r\n") or LATE_COLUMN in names or len(set(names)) < len(names):
        raise UnreadableError("its header is not one that we leave")
    return names
