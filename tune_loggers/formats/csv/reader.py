"""Read a CSV file of results, as it was logged or as a spreadsheet re-saved it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from google_crc32c import extend
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from tune_loggers.core.columns import (
    Rows,
    Wanted,
    column_of,
    concatenate,
    cut_cells,
    everything,
    in_force,
    numbers_of,
    row_numbers,
    table_with,
)
from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8, refuse
from tune_loggers.core.names import AXIS_KEYS, ITERATION, LATE_COLUMN, RAY_TEXT_KEYS, SINCE_RESTORE
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.csv.dialect import TEXT, TEXT_OR_VALUE, Dialect, Logged, texts_of, unescape, unquote
from tune_loggers.formats.csv.layout import Layout, Section, find_layout, whole_records_size

_QUOTED_DECIMAL_COMMA = re.compile(rb'"[-+]?[0-9.]+,[0-9,.]+(?:[eE][-+]?[0-9]+)?"')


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
        layout = _layout_of_numbers(text, self._logged()) or _plain_layout(text, self._logged())
        if layout is None:
            self._is_plain = False
        if layout is None or not layout.rows:
            return 0
        self._tables.append(self._cells(layout, self._wanted))
        self._header = text[: text.index(b"\n") + 1]
        self._lines += layout.sections[0].joined or text.count(b"\n") - 1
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
        mark = decimal_mark(numeric, separator, self._warn) if separator else None
        for name, text in numeric.items() if separator else ():
            is_count = name.lower() in AXIS_KEYS and name.lower() != "epoch"  # So "1,000" is no decimal and no list.
            if mark or is_count:
                columns[name] = _as_plain_numbers(text, mark or ".", is_count or bool(dialect.escapes))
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
            tables.append(table_with(columns, section.rows))
        return concatenate(tables)

    def _text_columns(self, section: Section, separator: bytes, wanted: Wanted) -> dict[str, Any]:
        given = list(map(unescape, section.names)) if self._is_escaped else section.names
        # A name that fills its column's width has no padding, and after commas only the first has none.
        spaced = [name.startswith(" ") for name in given]
        padded = len(given) > 1 and (all(spaced[1:]) or 2 * sum(spaced) > len(given))
        padded = padded or all(name.endswith(" ") for name in given[:-1] or [""])
        places: dict[str, int] = {}
        for place, name in enumerate(given):
            places[unused_name((name.strip(" ") if padded else name) or "(empty)", places)] = place
        self._names.update(places.keys() - {LATE_COLUMN})
        chosen = {name: place for name, place in places.items() if name == LATE_COLUMN or wanted(name)}
        if not chosen:
            return {}
        # The blank line keeps a first cell from passing for a byte-order mark.
        data = b"\n".join([b"", *section.records, b""])
        table = _cells_as_text(data, separator, len(given), list(chosen.values()))
        return {
            name: _trimmed(column) if padded else column
            for (name, place), column in zip(chosen.items(), table.columns, strict=True)
            if given[place] or column.null_count < len(column)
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


def _layout_of_numbers(text: bytes, logged: Logged) -> Layout | None:
    """As `_plain_layout`, for rows without quotes that each begin with a number or a gap, and so are no header.

    Most logs are like that. numpy checks all rows at once, outside the interpreter's lock, so more cores help.
    """
    start = re.match(rb"[^,\n][^\n]*\n([^\n]+\n)", text)
    is_simple = start and text.isascii() and b'"' not in text and b"\0" not in text
    if not (start and is_simple and (layout := _plain_layout(start[0], logged)) and layout.rows):
        return None
    names, codes, ends = layout.sections[0].names, np.frombuffer(text, np.uint8), _cell_ends(text)
    line_ends = ends[codes[ends] == ord("\n")]
    has_returns = codes[line_ends - 1] == ord("\r")
    is_sound = (
        np.array_equal(line_ends, ends[len(names) - 1 :: len(names)])  # Each row has all its cells,
        and (np.diff(line_ends) - has_returns[1:] > len(names)).all()  # and some value.
        and np.isin(codes[line_ends[:-1] + 1], list(b"-,0123456789")).all()
        and np.count_nonzero(codes == ord("\r")) == has_returns.sum()
    )
    return Layout(b",", [Section(names, [text[start.start(1) :]], len(line_ends) - 1)], []) if is_sound else None


class IntactCsvParser:
    """Reads a ``progress.csv`` that is exactly as our logger closed it. See `core.decoding.Parser`.

    Nothing needs to be guessed, since the run record names every column that has held text. So the separators alone say
    where the wanted cells are, and no other cell is looked at, which is a third quicker than ``pyarrow.csv``. Raises
    ``ValueError`` at any sign that the file has been changed.
    """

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


def _cells_as_text(records: bytes, separator: bytes, width: int, places: list[int]) -> pa.Table:
    """The columns at these places, of records that each have ``width`` cells. An empty cell is null."""
    names = list(map(str, places))
    return arrow_csv.read_csv(
        pa.BufferReader(records),
        arrow_csv.ReadOptions(
            use_threads=False, column_names=list(map(str, range(width))), block_size=min(len(records) + 1, 2**30)
        ),
        arrow_csv.ParseOptions(delimiter=separator.decode(), newlines_in_values=True),
        arrow_csv.ConvertOptions(
            include_columns=names,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=[""],
            strings_can_be_null=True,
        ),
    )


@lru_cache(maxsize=16)
def _names(header: bytes, is_escaped: bool) -> tuple[str, ...]:
    names = tuple(map(unescape, texts_of(header))) if is_escaped else tuple(texts_of(header))
    if header.count(b'"') % 2 or header.endswith(b"\r\n") or LATE_COLUMN in names or len(set(names)) < len(names):
        raise UnreadableError("its header is not one that we leave")
    return names


# No leading zeros, and no exponent beyond a float's range: such cells are names, like "007" or "1234e567".
_INTEGER = r"-?(?:0|[1-9][0-9]*)"
_FRACTION = r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)"
_EXPONENT = r"[eE](?:-[0-9]{1,3}|\+?(?:[0-2]?[0-9]{1,2}|30[0-8]))"
_NON_FINITE = r"(?i:[-+]?(?:nan|inf|infinity))"
_FLOAT = f"{_FRACTION}(?:{_EXPONENT})?|{_NON_FINITE}"
_SAFE_FLOAT = f"-?(?:0|[1-9][0-9]{{0,14}})(?:\\.[0-9]+)?(?:{_EXPONENT})?|nan|-?inf"
_DECIMAL = r"[-+]?[0-9]+[%s][0-9]+(?:[eE][-+]?[0-9]+)?"
#: By decimal mark, what may separate the thousands.
_THOUSANDS = {".": ",' \xa0\u202f\u2019", ",": ".' \xa0\u202f\u2019"}
_MAYBE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_FORMATTED = re.compile(
    r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f\u2019]\d{3})+([.,]\d+)?|[-+]?[\d.,]+\s?[%$€£-]|[-+]?[$€£]\s?[-\d.,]+"
    r"|\([\d.,]+\)|\u2212[\d.,]+|#[A-Z/0]+[!?]?"
)
_MISSING = "NA"  # as Keras and R write it among numbers
_FLAGS = {"True": True, "False": False, "TRUE": True, "FALSE": False}


def _matches(column: Any, pattern: str) -> Any:
    return pc.match_substring_regex(column, f"^(?:{pattern})$")


def _grouped(mark: str) -> str:
    """A number with thousands separators, given its decimal mark."""
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{_THOUSANDS[mark]}][0-9]{{3}})+(?:[{mark}][0-9]+)?"


def decimal_mark(columns: dict[str, Any], separator: bytes, warn: Warn) -> str | None:
    """Decided for the whole file, by the cells that can be read only one way. None if that is open, or needless."""
    cells = pa.chunked_array([c for column in columns.values() for c in column.chunks], pa.string())
    commas, points = (cells.filter(_matches(cells, f"{_DECIMAL % mark}|{_grouped(mark)}")) for mark in ",.")
    if not len(commas) and not pc.any(_matches(points, _grouped("."))).as_py():
        return None
    only = f"{_MAYBE_THOUSANDS}|[^.,]*"  # Those can be read either way.
    sure_commas, sure_points = (c.filter(pc.invert(_matches(c, only))) for c in (commas, points))
    advice = "save it without thousands separators, and with one kind of decimal mark"
    if separator == b";" and len(sure_commas) and len(sure_points):
        raise UnreadableError(f"it has both '{sure_commas[0]}' and '{sure_points[0]}'; {advice}")
    unclear = points.filter(_matches(points, _MAYBE_THOUSANDS))
    has_only_points = not pc.any(pc.match_substring(unclear, ",")).as_py()
    # Between commas, a cell such as 1.234 is a decimal: a spreadsheet with decimal commas does not save it so.
    if len(sure_points) or (separator == b"," and pc.any(pc.match_substring(unclear, ".")).as_py()):
        return "."
    if len(sure_commas):
        if separator == b",":
            warn(f"has no decimal points, so cells such as '{sure_commas[0]}' are read as numbers with a decimal comma")
        return ","
    if not len(unclear) or (separator != b";" and has_only_points):
        return "."
    if separator == b",":
        return None  # It stays text, with a warning.
    raise UnreadableError(f"'{unclear[0]}' may be a decimal or have a thousands separator; {advice}")


def _as_plain_numbers(cells: Any, mark: str, is_numeric: bool) -> Any:
    """Unless a column is known to be numeric, its commas stay if each cell may be a list of sizes, such as "64,128"."""
    if is_numeric or mark == "," or not pc.all(_matches(cells, "[0-9]+|[1-9][0-9]+(?:,[1-9][0-9]*)+")).as_py():
        bare = pc.replace_substring_regex(cells, f"[{_THOUSANDS[mark]}]", "")
        cells = pc.if_else(_matches(cells, _grouped(mark)), bare, cells)
    return pc.if_else(_matches(cells, _DECIMAL % mark), pc.replace_substring(cells, mark, "."), cells)


def typed(name: str, column: Any, dialect: Dialect, numbers: NDArray[np.int64], warn: Warn) -> Any:
    """A column of text cells, with each one's type restored. The dialect knows its rows by these ``numbers``."""
    if column.null_count == len(column):
        return pa.nulls(len(column))
    # In rows without a record, only a column's name can tell that "12e3" is an id.
    is_id = name in RAY_TEXT_KEYS or name.endswith("_id")
    recorded_from = [(row, TEXT_OR_VALUE) for row, _ in dialect.escapes[:1]]
    is_text = (
        in_force([*recorded_from, *dialect.kinds.get(name, ())], numbers, TEXT if is_id else TEXT_OR_VALUE) == TEXT
    )
    if not is_text.any() and column[0].as_py() in ("True", "False") and pc.all(_matches(column, "True|False")).as_py():
        return pc.equal(column, "True")
    with suppress(pa.ArrowInvalid):
        may_count = not is_text.any() or not (name in RAY_TEXT_KEYS or name in dialect.kinds)
        if may_count and pc.all(_matches(column, _INTEGER)).as_py():
            return column.cast(pa.int64())
        if not is_text.any() and pc.all(_matches(column, _SAFE_FLOAT)).as_py():
            return column.cast(pa.float64())
    if is_text.all() and not pc.any(pc.starts_with(column, "'")).as_py():
        return column
    if pc.all(pc.starts_with(column, "[")).as_py():  # lists
        return column
    is_escaped = in_force(dialect.escapes, numbers, True)
    cells = list(zip(column.to_pylist(), is_text.tolist(), is_escaped.tolist(), strict=True))
    values = {cell: _value(*cell) for cell in set(cells) if cell[0] is not None}
    if not (is_id or name in dialect.kinds):
        if (
            {value for value in values.values() if type(value) not in (int, float)}
            == {_MISSING}
            != set(values.values())
        ):
            values = {cell: value for cell, value in values.items() if value != _MISSING}
        words = sorted(value for value in values.values() if isinstance(value, str) and not value.startswith("["))
        has_numbers = any(type(value) in (int, float) for value in values.values())
        if formatted := [word for word in words if has_numbers or _FORMATTED.fullmatch(word)]:
            warn(f"has cells such as {formatted[0]!r} under {name!r}, which are kept as text, not as numbers")
    return column_of([values.get(cell) for cell in cells])


def _value(cell: str, is_text: bool, is_escaped: bool) -> Any:
    bare = "" if is_text else cell.strip()
    if re.fullmatch(_INTEGER, bare) and len(bare) < 4000:
        return int(bare)
    if re.fullmatch(_FLOAT, bare):
        return float(bare)
    return _FLAGS.get(bare, unescape(cell) if is_escaped else cell)
