"""Read a CSV file of results, as it was logged or as a spreadsheet re-saved it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import (
    Rows,
    Wanted,
    column_of,
    concatenate,
    everything,
    in_force,
    numbers_of,
    row_numbers,
    table_with,
)
from tune_loggers.core.decoding import BLOCK_BYTES, UnreadableError, Warn, as_utf8, ignore
from tune_loggers.core.names import AXIS_KEYS, ITERATION, LATE_COLUMN, RAY_TEXT_KEYS, SINCE_RESTORE
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.csv.dialect import TEXT, TEXT_OR_VALUE, Dialect, Logged, unescape, unquote
from tune_loggers.formats.csv.layout import Header, Section, find_header, other_rows, sound_rows


class _Cells(NamedTuple):
    """Columns of text, by name. A table of them would cost each column several more calls."""

    columns: dict[str, pa.Array]
    num_rows: int


class CsvParser:
    """See `core.decoding.Parser`. From the first block that is damaged or re-saved, `finish` gets all of the rest."""

    def __init__(self, wanted: Wanted, dialect: Dialect, first_number: int, warn: Warn) -> None:
        """The dialect numbers the file's first row ``first_number``."""
        self._wanted = wanted
        self._dialect = dialect
        self._first_number = first_number
        self._warn = warn
        self._is_escaped = not dialect.escapes or dialect.escapes[-1][1]
        #: Once `add` has taken some rows: their header, and how many bytes and lines of the file are left out after it.
        self._header = b""
        self._rows = self._size = self._lines = 0
        self._tables: list[pa.Table] = []
        #: The names of all columns, and of the wanted ones that have had a quoted cell.
        self._names, self._quoted = set[str](), set[str]()

    def add(self, data: bytes) -> int:
        if len(data) < BLOCK_BYTES:  # It is the file's last block, which is typed together with any unfinished row.
            return 0
        text = self._header + data
        if as_utf8(text, ignore) is not text:
            return 0
        header = find_header(text, self._logged().rows > 0)
        if header.is_resaved or header.size > len(header.text) or not header.names:
            return 0
        sound = sound_rows(text, header, is_whole_file=False)
        cells = self._cells([sound.section], self._wanted)
        if not cells.num_rows or self._has_decimal_commas(cells):
            return 0
        self._add_table(cells, [], None)
        taken, self._header = sound.size - len(self._header), header.text
        self._size, self._lines = self._size + sound.size - header.size, self._lines + sound.lines - header.lines
        return taken

    def finish(self, rest: bytes) -> Rows:
        data = self._header + rest
        text = as_utf8(data, self._warn)
        header = find_header(text, self._logged().rows > 0)
        if not header.names:
            return Rows(table_with({}, 0))
        if header.size == len(text) and not header.text.endswith((b"\n", b"\r")):
            self._warn("ends inside its header")
        if text is not data and "\ufffd".encode() not in text[-3:]:  # It is in another encoding, and not merely torn.
            header = header._replace(is_resaved=True)
        sound = sound_rows(text, header)
        sound = sound._replace(lines=sound.lines + self._lines)
        others, lost = other_rows(text, header, sound, self._logged(), self._warn)
        sections, rows_before = [sound.section, *others], self._rows
        # Whether a comma is a decimal mark is decided by all of the columns.
        if header.separator != b"," or self._has_decimal_commas(cells := self._cells(sections, self._wanted)):
            self._add_table(self._cells(sections, everything), lost, header)
        else:
            self._add_table(cells, lost, None)
        return Rows(concatenate(self._tables), [rows_before + rows for rows in lost], self._names)

    def _logged(self) -> Logged:
        """What the run record says of the rows that are still to come."""
        return self._dialect.logged.after(self._first_number + self._rows, self._size)

    def _numeric(self, cells: _Cells) -> dict[str, Any]:
        """The columns that are not known to have held text."""
        columns = cells.columns.items()
        return {name: text for name, text in columns if not (name in RAY_TEXT_KEYS or name in self._dialect.kinds)}

    def _has_decimal_commas(self, cells: _Cells) -> bool:
        """Whether a number has a decimal comma or thousands separators. Between commas, only quoted cells can."""
        columns = (column for name, column in self._numeric(cells).items() if name in self._quoted)
        return any(pc.any(_matches(column, _WITH_A_COMMA)).as_py() for column in columns)

    def _add_table(self, cells: _Cells, lost: list[int], resaved: Header | None) -> None:
        """Restore each cell's type. ``resaved`` is the header, if numbers may be written as in a spreadsheet."""
        numeric, dialect = self._numeric(cells), self._dialect
        mark = decimal_mark(numeric, resaved.separator, self._warn) if resaved else None
        for name, text in numeric.items():
            is_count = name.lower() in AXIS_KEYS and name.lower() != "epoch"  # So "1,000" is no decimal and no list.
            if mark or (resaved and is_count):
                numeric[name] = _as_plain_numbers(text, mark or ".", is_count or bool(dialect.escapes))
        plain = _plain_numbers({name: text for name, text in numeric.items() if self._wanted(name)})
        numbers = self._first_number + self._rows + row_numbers(cells.num_rows, lost)
        columns = {
            name: plain[name] if name in plain else typed(name, numeric.get(name, text), dialect, numbers, self._warn)
            for name, text in cells.columns.items()
            if self._wanted(name)
        }
        for name, column in columns.items():
            if name.lower() in (ITERATION, SINCE_RESTORE) and column.type == pa.float64():  # re-saved as "1.0"
                with suppress(pa.ArrowInvalid):
                    columns[name] = column.cast(pa.int64())
        self._tables.append(table_with(columns, cells.num_rows))
        self._rows += cells.num_rows

    def _cells(self, sections: list[Section], wanted: Wanted) -> _Cells:
        """The wanted columns of these sections as text, without quotes or padding."""
        parts = []
        for section in (section for section in sections if section.first_cells.size):
            places, is_padded = _column_places(tuple(section.names), self._is_escaped)
            self._names.update(places.keys() - {LATE_COLUMN})
            chosen = {name: place for name, place in places.items() if name == LATE_COLUMN or wanted(name)}
            columns = {}
            for name, (cells, has_quotes) in zip(chosen, section.cells(list(chosen.values())), strict=True):
                self._quoted.update([name] if has_quotes else [])
                if section.names[chosen[name]] or cells.null_count < len(cells):
                    columns[name] = _trimmed(cells) if is_padded else cells
            if LATE_COLUMN in columns:
                columns |= self._late_columns(columns.pop(LATE_COLUMN), section.names, wanted)
            parts.append(_Cells(columns, len(section.first_cells)))
        if len(parts) == 1:
            return parts[0]
        table = concatenate([table_with(*part) for part in parts])
        return _Cells({name: table[name].combine_chunks() for name in table.column_names}, table.num_rows)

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
        return {name: pa.array(cells, pa.string()) for name, cells in late.items()}


@lru_cache(maxsize=16)  # A sweep's trials have the same header.
def _column_places(header: tuple[str, ...], is_escaped: bool) -> tuple[dict[str, int], bool]:
    """Each column's place by a name of its own, and whether the cells are padded with spaces."""
    given = list(map(unescape, header)) if is_escaped else header
    # A name that fills its column's width has no padding, and after commas only the first has none.
    spaced = [name.startswith(" ") for name in given]
    is_padded = len(given) > 1 and (all(spaced[1:]) or 2 * sum(spaced) > len(given))
    is_padded = is_padded or all(name.endswith(" ") for name in given[:-1] or [""])
    places: dict[str, int] = {}
    for place, name in enumerate(given):
        places[unused_name((name.strip(" ") if is_padded else name) or "(empty)", places)] = place
    return places, is_padded


def _trimmed(column: Any) -> Any:
    cells = pc.utf8_trim(column, " ")
    return pc.if_else(pc.equal(cells, ""), None, cells)


def _plain_numbers(texts: dict[str, Any]) -> dict[str, Any]:
    """Convert the columns that are plainly numbers. Those that may be names, such as "007" or "12e3", are left."""
    return {
        name: numbers
        for name, numbers in numbers_of(texts).items()
        if (numbers.cast(pa.string()) == texts[name] if numbers.type == pa.int64() else not name.endswith("_id"))
    }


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
_WITH_A_COMMA = f"[-+]?[0-9{_THOUSANDS[',']}]+,[0-9,.]+(?:[eE][-+]?[0-9]+)?"
_MAYBE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_FORMATTED = re.compile(
    r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f\u2019]\d{3})+([.,]\d+)?|[-+]?[\d.,]+\s?[%$€£-]|[-+]?[$€£]\s?[-\d.,]+"
    r"|\([\d.,]+\)|\u2212[\d.,]+|#[A-Z/0]+[!?]?"
)
_MISSING = "NA"  # as Keras and R write it among numbers
_FLAGS = {"True": True, "False": False, "TRUE": True, "FALSE": False}


def _matches(column: Any, pattern: str) -> Any:
    return pc.match_substring_regex(column, f"^(?:{pattern})$")


def _with_thousands(mark: str) -> str:
    """A number with thousands separators, given its decimal mark."""
    return rf"[-+]?[1-9][0-9]{{0,2}}(?:[{_THOUSANDS[mark]}][0-9]{{3}})+(?:[{mark}][0-9]+)?"


def decimal_mark(columns: dict[str, Any], separator: bytes, warn: Warn) -> str | None:
    """A file's decimal mark, from the cells that can be read only one way. None if unclear, or if none is needed."""
    cells = pa.chunked_array(list(columns.values()), pa.string())
    commas, points = (cells.filter(_matches(cells, f"{_DECIMAL % mark}|{_with_thousands(mark)}")) for mark in ",.")
    if not len(commas) and not pc.any(_matches(points, _with_thousands("."))).as_py():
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
        cells = pc.if_else(_matches(cells, _with_thousands(mark)), bare, cells)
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
