"""Read a CSV file of results, as it was logged or as a spreadsheet re-saved it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from tune_loggers.core.columns import Rows, Wanted, concatenate, everything, row_numbers, table_with
from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8, refuse
from tune_loggers.core.names import ITERATION, LATE_COLUMN, RAY_TEXT_KEYS, SINCE_RESTORE
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.csv.cells import has_decimal_commas, typed
from tune_loggers.formats.csv.dialect import Dialect, Logged
from tune_loggers.formats.csv.layout import Layout, Section, find_layout, whole_records_size
from tune_loggers.formats.csv.text import unescape, unquote

_QUOTED_DECIMAL_COMMA = re.compile(rb'"[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?"')


class CsvParser:
    """Keeps the wanted cells of plain rows as they come. See `core.decoding.Parser`.

    From the first block that is damaged or re-saved, the file is left to `finish`, which sees all of the rest.
    """

    def __init__(self, wanted: Wanted, dialect: Dialect, first_number: int, warn: Warn) -> None:
        """The dialect numbers the file's first row ``first_number``."""
        self._wanted = wanted
        self._dialect = dialect
        self._first_number = first_number
        self._warn = warn
        self._is_escaped = not dialect.escapes or dialect.escapes[-1][1]
        self._header = b""
        self._lines = self._rows = self._size = 0
        self._is_plain = True
        #: Their cells are still text.
        self._tables: list[pa.Table] = []
        self._names: set[str] = set()

    def add(self, data: bytes) -> int:
        end = whole_records_size(data) if self._is_plain else 0
        if not end:
            return 0
        text = self._header + data[:end]
        layout = _plain_layout(text, self._logged())
        if layout is None:
            self._is_plain = False
        if layout is None or not layout.rows:
            return 0
        self._tables.append(self._cells(layout, self._wanted))
        self._header = text[: text.index(b"\n") + 1]
        self._lines += text.count(b"\n") - 1
        self._rows += layout.rows
        self._size += end
        return end

    def finish(self, rest: bytes) -> Rows:
        if not rest:
            return self._typed(concatenate(self._tables), [], None)
        data = self._header + rest
        text = as_utf8(data, self._warn)
        resaved = text is not data and b"\xef\xbf\xbd" not in text[-3:]
        layout = find_layout(text, self._warn, self._logged(), resaved=resaved, skipped_lines=self._lines)
        # Whether a comma is a decimal mark is decided by all of the columns.
        may_have_commas = not self._tables and (layout.separator != b"," or b'"' in text)
        last = [self._cells(layout, everything if may_have_commas else self._wanted)] if layout.rows else []
        lost = [self._rows + rows for rows in layout.lost]
        return self._typed(concatenate(self._tables + last), lost, layout.separator if may_have_commas else None)

    def _logged(self) -> Logged:
        """For the rows that are still to come."""
        return self._dialect.logged.after(self._first_number + self._rows, self._size - len(self._header))

    def _typed(self, table: pa.Table, lost: list[int], separator: bytes | None) -> Rows:
        """Restore each cell's type. ``separator`` is given if the cells may have decimal commas."""
        columns, dialect = dict(zip(table.column_names, table.columns, strict=True)), self._dialect
        numeric = {name: text for name, text in columns.items() if not (name in RAY_TEXT_KEYS or name in dialect.kinds)}
        if separator and has_decimal_commas(numeric, separator, self._warn):
            pattern = r"^([-+]?[0-9]+),([0-9]+(?:[eE][-+]?[0-9]+)?)$"
            columns |= {name: pc.replace_substring_regex(text, pattern, r"\1.\2") for name, text in numeric.items()}
        for name in filter(lambda name: name.lower() in (ITERATION, SINCE_RESTORE), numeric):  # re-saved as "1.0"
            columns[name] = pc.replace_substring_regex(columns[name], r"^([0-9]+)\.0+$", r"\1")
        numbers = self._first_number + row_numbers(table.num_rows, lost)
        wanted = filter(self._wanted, columns)
        columns = {name: typed(name, columns[name], dialect, numbers, self._warn) for name in wanted}
        return Rows(table_with(columns, table.num_rows), lost, self._names)

    def _cells(self, layout: Layout, wanted: Wanted) -> pa.Table:
        tables = []
        for section in filter(lambda section: section.records, layout.sections):
            columns = self._text_columns(section, layout.separator, wanted)
            if LATE_COLUMN in columns:
                columns |= self._late_columns(columns.pop(LATE_COLUMN), section.names, wanted)
            tables.append(table_with(columns, len(section.records)))
        return concatenate(tables)

    def _text_columns(self, section: Section, separator: bytes, wanted: Wanted) -> dict[str, Any]:
        given = list(map(unescape, section.names)) if self._is_escaped else section.names
        # A name that fills its column's width has no padding, and after commas only the first has none.
        spaced = [name.startswith(" ") for name in given]
        padded = len(given) > 1 and (all(spaced[1:]) or 2 * sum(spaced) > len(given))
        padded = padded or all(name.endswith(" ") for name in given[:-1] or [""])
        places: dict[str, str] = {}
        for place, name in enumerate(given):
            places[unused_name((name.strip(" ") if padded else name) or "(empty)", places)] = str(place)
        self._names.update(places.keys() - {LATE_COLUMN})
        chosen = {name: place for name, place in places.items() if name == LATE_COLUMN or wanted(name)}
        if not chosen:
            return {}
        # The blank line keeps a first cell from passing for a byte-order mark.
        data = b"\n".join([b"", *section.records, b""])
        table = arrow_csv.read_csv(
            pa.BufferReader(data),
            arrow_csv.ReadOptions(
                use_threads=False, column_names=list(places.values()), block_size=min(len(data) + 1, 2**30)
            ),
            arrow_csv.ParseOptions(delimiter=separator.decode(), newlines_in_values=True),
            arrow_csv.ConvertOptions(
                include_columns=list(chosen.values()),
                column_types=dict.fromkeys(chosen.values(), pa.string()),
                null_values=[""],
                strings_can_be_null=True,
            ),
        )
        return {
            name: _trimmed(column) if padded else column
            for (name, place), column in zip(chosen.items(), table.columns, strict=True)
            if given[int(place)] or column.null_count < len(column)
        }

    def _late_columns(self, column: Any, taken: list[str], wanted: Wanted) -> dict[str, Any]:
        packed, header = column.to_pylist(), set(taken)
        late: dict[str, list[str | None]] = {}
        for row, cell in enumerate(packed):
            try:
                for key, text in json.loads(cell or "{}").items():
                    self._names.add(name := unused_name(valid_text(key), header))
                    if wanted(name):
                        if name not in late:
                            late[name] = [None] * len(packed)
                        late[name][row] = unquote(text.encode()).decode() or None
            except (ValueError, AttributeError, RecursionError):
                self._warn(f"has a damaged cell under {LATE_COLUMN}, which is left out")
        return {name: pa.chunked_array([cells], pa.string()) for name, cells in late.items()}


def _trimmed(column: Any) -> Any:
    cells = pc.utf8_trim(column, " ")
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _plain_layout(text: bytes, logged: Logged) -> Layout | None:
    """The layout of sound UTF-8 rows under a header of one line, with commas between the cells and not in numbers."""
    with suppress(UnreadableError):
        if as_utf8(text, refuse) is text and not (b'"' in text and _QUOTED_DECIMAL_COMMA.search(text)):
            layout = find_layout(text, refuse, logged, resaved=False)
            has_short_header = text.count(b'"', 0, text.index(b"\n")) % 2 == 0
            return layout if len(layout.sections) == 1 and has_short_header and not layout.resaved else None
    return None
