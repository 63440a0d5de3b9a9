"""Read ``progress.csv``, as it was logged or as a spreadsheet re-saved it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv as arrow_csv

from tune_loggers.core.columns import Rows, column_of, in_force, row_numbers, table_with
from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8
from tune_loggers.core.names import LATE_COLUMN, RAY_TEXT_KEYS
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.csv.dialect import MIXED, TEXT, Dialect
from tune_loggers.formats.csv.layout import Layout, find_layout
from tune_loggers.formats.csv.text import unescape, unquote
from tune_loggers.formats.record import Record

# No leading zeros, and no exponent beyond a float's range: such cells are names, like "007" or "1234e567".
_INTEGER = r"-?(?:0|[1-9][0-9]*)"
_FRACTION = r"[-+]?(?:(?:0|[1-9][0-9]*)(?:\.[0-9]*)?|\.[0-9]+)"
_EXPONENT = r"[eE](?:-[0-9]{1,3}|\+?(?:[0-2]?[0-9]{1,2}|30[0-8]))"
_NON_FINITE = r"(?i:[-+]?(?:nan|inf|infinity))"
_FLOAT = f"{_FRACTION}(?:{_EXPONENT})?|{_NON_FINITE}"
_SAFE_FLOAT = f"-?(?:0|[1-9][0-9]{{0,14}})(?:\\.[0-9]+)?(?:{_EXPONENT})?|nan|-?inf"
_WITH_COMMA = r"[-+]?[0-9]+,[0-9]+(?:[eE][-+]?[0-9]+)?"
_WITH_POINT = r"[-+]?[0-9]+\.[0-9]+(?:[eE][-+]?[0-9]+)?"
_MAYBE_THOUSANDS = r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}"
_FORMATTED = re.compile(
    r"[-+]?[1-9]\d{0,2}([,.' \xa0\u202f\u2019]\d{3})+([.,]\d+)?|[-+]?[\d.,]+\s?[%$€£-]|[-+]?[$€£]\s?[-\d.,]+"
    r"|\([\d.,]+\)|\u2212[\d.,]+|#[A-Z/0]+[!?]?"
)
_FLAGS = {"True": True, "False": False, "TRUE": True, "FALSE": False}


def read_csv_results(data: bytes, warn: Warn, dialect: Dialect | None = None, first_number: int = 0) -> Rows:
    """One row per record, with each cell's type restored. The dialect numbers the first row ``first_number``."""
    dialect = dialect or Dialect(Record())
    text = as_utf8(data, warn)
    layout = find_layout(text, warn, resaved=text is not data and b"\xef\xbf\xbd" not in text[-3:])
    if not layout.records:
        return Rows(pa.table({}))
    cells = _spread_late_columns(_text_columns(layout, not dialect.escapes or dialect.escapes[-1][1]), warn)
    numeric = {
        name: column for name, column in cells.items() if name not in RAY_TEXT_KEYS and name not in dialect.kinds
    }
    if (layout.separator != b"," or b'"' in text) and _has_decimal_commas(numeric, layout.separator, warn):
        pattern = r"^([-+]?[0-9]+),([0-9]+(?:[eE][-+]?[0-9]+)?)$"
        cells |= {name: pc.replace_substring_regex(column, pattern, r"\1.\2") for name, column in numeric.items()}
    numbers = first_number + row_numbers(len(layout.records), layout.lost)
    columns = {name: _typed(name, column, dialect, numbers, warn) for name, column in cells.items()}
    return Rows(table_with(columns, len(layout.records)), layout.lost)


def _text_columns(layout: Layout, is_escaped: bool) -> dict[str, Any]:
    data = b"\n".join([*layout.records, b""])
    numbers = [str(index) for index in range(len(layout.names))]
    table = arrow_csv.read_csv(
        pa.BufferReader(b"\n" + data),  # The blank line keeps a first cell from passing for a byte-order mark.
        arrow_csv.ReadOptions(use_threads=False, column_names=numbers, block_size=min(len(data) + 2, 2**30)),
        arrow_csv.ParseOptions(delimiter=layout.separator.decode(), newlines_in_values=True),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(numbers, pa.string()), null_values=[""], strings_can_be_null=True
        ),
    )
    names = list(map(unescape, layout.names)) if is_escaped else layout.names
    padded = all(name.startswith(" ") for name in names[1:]) and len(names) > 1
    padded = padded or all(name.endswith(" ") for name in names[:-1] or [""])
    columns: dict[str, Any] = {}
    for name, column in zip(names, table.columns, strict=True):
        if name or column.null_count < len(column):
            cells = pc.utf8_trim(column, " ") if padded else column
            columns[unused_name((name.strip(" ") if padded else name) or "(empty)", columns)] = cells
    return columns


def _spread_late_columns(columns: dict[str, Any], warn: Warn) -> dict[str, Any]:
    if LATE_COLUMN not in columns:
        return columns
    packed = columns.pop(LATE_COLUMN).to_pylist()
    late: dict[str, list[str | None]] = {}
    for row, cell in enumerate(packed):
        try:
            for name, text in json.loads(cell or "{}").items():
                if name not in late:
                    late[name] = [None] * len(packed)
                late[name][row] = unquote(text.encode()).decode() or None
        except (ValueError, AttributeError, RecursionError):
            warn(f"has a damaged cell under {LATE_COLUMN}, which is left out")
    return columns | {
        unused_name(valid_text(name), columns): pa.chunked_array([v], pa.string()) for name, v in late.items()
    }


def _matches(column: Any, pattern: str) -> Any:
    return pc.match_substring_regex(column, f"^(?:{pattern})$")


def _has_decimal_commas(columns: dict[str, Any], separator: bytes, warn: Warn) -> bool:
    """Decided for the whole file, by the cells that can be read only one way."""
    cells = pa.chunked_array([c for column in columns.values() for c in column.chunks], pa.string())
    commas = cells.filter(_matches(cells, _WITH_COMMA))
    if separator != b";" and not len(commas):
        return False
    points = cells.filter(_matches(cells, _WITH_POINT))
    sure_commas, sure_points = (c.filter(pc.invert(_matches(c, _MAYBE_THOUSANDS))) for c in (commas, points))
    advice = "save it without thousands separators, and with one kind of decimal mark"
    if len(sure_points) or (separator == b"," and len(points)):
        if separator == b";" and len(sure_commas):
            raise UnreadableError(f"it has both '{sure_commas[0]}' and '{sure_points[0]}'; {advice}")
        return False
    if len(points) or (len(commas) and not len(sure_commas)):
        unclear = points[0] if len(points) else commas[0]
        if separator == b",":
            return False  # It stays text, with a warning.
        raise UnreadableError(f"'{unclear}' may be a decimal or have a thousands separator; {advice}")
    if separator == b",":
        warn(f"has no decimal points, so cells such as '{commas[0]}' are read as numbers with a decimal comma")
    return bool(len(commas))


def _typed(name: str, column: Any, dialect: Dialect, numbers: NDArray[np.int64], warn: Warn) -> Any:
    if column.null_count == len(column):
        return pa.nulls(len(column))
    # In rows without a record, only a column's name can tell that "12e3" is an id.
    is_id = name in RAY_TEXT_KEYS or name.endswith("_id")
    recorded_from = [(row, MIXED) for row, _ in dialect.escapes[:1]]
    is_text = in_force([*recorded_from, *dialect.kinds.get(name, ())], numbers, TEXT if is_id else MIXED) == TEXT
    with suppress(pa.ArrowInvalid):
        may_count = not is_text.any() or not (name in RAY_TEXT_KEYS or name in dialect.kinds)
        if may_count and pc.all(_matches(column, _INTEGER)).as_py():
            return column.cast(pa.int64())
        if not is_text.any() and pc.all(_matches(column, _SAFE_FLOAT)).as_py():
            return column.cast(pa.float64())
    is_escaped = in_force(dialect.escapes, numbers, True)
    cells = list(zip(column.to_pylist(), is_text.tolist(), is_escaped.tolist(), strict=True))
    values = {cell: _value(*cell) for cell in set(cells) if cell[0] is not None}
    if not (is_id or name in dialect.kinds):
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
