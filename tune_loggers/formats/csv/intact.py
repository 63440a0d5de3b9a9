"""Read a ``progress.csv`` that is exactly as our logger closed it, several times faster than any other.

The run record names every column that has held text. So Arrow can be left to find the types of the others.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv as arrow_csv

from tune_loggers.core.columns import EXACT_IN_FLOAT, Rows, Wanted, concatenate, table_with
from tune_loggers.core.decoding import BLOCK_BYTES, UnreadableError, Warn, refuse
from tune_loggers.core.names import LATE_COLUMN
from tune_loggers.formats.csv.cells import typed
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.csv.layout import texts_of, whole_records_size
from tune_loggers.formats.csv.text import unescape, without_quoted

_FLOAT, _TEXT = pa.float64(), pa.string()
_AS_INFERRED = (pa.int64(), pa.bool_(), pa.null())
# What Arrow parses at a time. That much stays in the processor's cache until its cells have been converted.
_CACHED_BYTES = 2**18


class IntactCsvParser:
    """Raises ``ValueError`` at any sign that the file is not ours. See `reading.follower.Parser`."""

    def __init__(self, wanted: Wanted, dialect: Dialect) -> None:
        self._wanted = wanted
        self._dialect = dialect
        self._names: tuple[str, ...] = ()
        self._tables: list[pa.Table] = []

    def add(self, data: bytes) -> int:
        end = whole_records_size(data) if len(data) >= BLOCK_BYTES else 0
        if end:
            self._tables.append(self._table(data, end))
        return end

    def result(self, rest: bytes, warn: Warn) -> Rows:
        if rest and not rest.endswith(b"\n"):
            raise UnreadableError("its last row is unfinished")
        return Rows(
            concatenate([*self._tables, self._table(rest, len(rest))] if rest else self._tables), (), self._names
        )

    def _table(self, data: bytes, end: int) -> pa.Table:
        start = 0
        if not self._tables:
            start = data.index(b"\n") + 1
            self._names = _names(data[:start], self._dialect.escapes[-1][1])
        if b"\0" in data:
            raise UnreadableError("it is damaged")
        rows = pa.py_buffer(data)[start:end]
        chosen = list(filter(self._wanted, self._names))
        texts = {name: _TEXT for name in chosen if name in self._dialect.kinds}
        try:
            types = _floats_in_first_row(data, start, self._names, chosen) | texts
            has_line_ends = bool(self._dialect.kinds) and b'"' in data
            table = self._parse(rows, chosen or [self._names[0]], types, _CACHED_BYTES, has_line_ends)
        except pa.ArrowInvalid:  # A row is longer than that, or a column of floats has other values too.
            table = self._parse(rows, chosen or [self._names[0]], texts)
        if not chosen:
            return table_with({}, table.num_rows)
        table = table.combine_chunks()
        numbers = sum(table.num_rows for table in self._tables) + np.arange(table.num_rows)
        floats = []
        for index, kind in enumerate(table.schema.types):
            if kind == _FLOAT:
                floats.append(index)
            elif kind == _TEXT:
                table = self._with_typed(table, index, table.column(index), numbers)
            elif kind not in _AS_INFERRED:
                raise UnreadableError("it has text that the record does not know of")
        if inexact := _with_huge_numbers(table, floats):
            names = [chosen[index] for index in inexact]
            for index, text in zip(inexact, self._parse(rows, names, dict.fromkeys(names, _TEXT)).columns, strict=True):
                table = self._with_typed(table, index, text, numbers)
        return table

    def _with_typed(self, table: pa.Table, index: int, text: Any, numbers: Any) -> pa.Table:
        name = table.field(index).name
        column = typed(name, text, self._dialect, numbers, refuse)
        return table if column is table.column(index) else table.set_column(index, name, column)

    def _parse(
        self, rows: Any, names: list[str], types: dict[str, Any], block_size: int = 2**30, has_line_ends: bool = True
    ) -> pa.Table:
        return arrow_csv.read_csv(
            pa.BufferReader(rows),
            arrow_csv.ReadOptions(use_threads=False, column_names=self._names, block_size=block_size),
            arrow_csv.ParseOptions(newlines_in_values=has_line_ends),
            arrow_csv.ConvertOptions(
                include_columns=names,
                column_types=types,
                null_values=[""],
                strings_can_be_null=True,
                true_values=["True"],
                false_values=["False"],
            ),
        )


@lru_cache(maxsize=16)
def _names(header: bytes, is_escaped: bool) -> tuple[str, ...]:
    names = tuple(map(unescape, texts_of(header))) if is_escaped else tuple(texts_of(header))
    if header.count(b'"') % 2 or header.endswith(b"\r\n") or LATE_COLUMN in names or len(set(names)) < len(names):
        raise UnreadableError("its header is not one that we leave")
    return names


def _floats_in_first_row(data: bytes, start: int, names: tuple[str, ...], chosen: list[str]) -> dict[str, Any]:
    """Told these types, Arrow does not try each column as integers, flags and dates first."""
    line = without_quoted(data[start : data.find(b"\n", start, start + _CACHED_BYTES) + 1])
    cells = dict(zip(names, line.split(b","), strict=False))
    return {name: _FLOAT for name in chosen if b"." in cells.get(name, b"")}


def _with_huge_numbers(table: pa.Table, floats: list[int]) -> list[int]:
    """The columns of floats that may have rounded an integer. They are rare, so all are first tried at once."""

    def has_huge(indices: list[int]) -> bool:
        sizes = np.abs(np.concatenate([table.column(index).to_numpy() for index in indices]))
        return bool((sizes >= EXACT_IN_FLOAT).any())

    return [index for index in floats if has_huge([index])] if floats and has_huge(floats) else []
