"""Read ``progress.csv``, as it was logged or as a spreadsheet re-saved it."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from tune_loggers.core.columns import Rows, column_of, table_with
from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8
from tune_loggers.core.names import LATE_COLUMN, RAY_TEXT_KEYS
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.csv.layout import Layout, find_layout
from tune_loggers.formats.csv.text import unescape, unquote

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


def read_csv_results(data: bytes, warn: Warn) -> Rows:
    """One row per record, with each cell's type restored."""
    text = as_utf8(data, warn)
    layout = find_layout(text, warn, resaved=text is not data and b"\xef\xbf\xbd" not in text[-3:])
    if not layout.records:
        return Rows(pa.table({}))
    cells = _spread_late_columns(_text_columns(layout), warn)
    numeric = {name: column for name, column in cells.items() if name not in RAY_TEXT_KEYS}
    if (layout.separator != b"," or b'"' in text) and _has_decimal_commas(numeric, layout.separator, warn):
        pattern = r"^([-+]?[0-9]+),([0-9]+(?:[eE][-+]?[0-9]+)?)$"
        cells |= {name: pc.replace_substring_regex(column, pattern, r"\1.\2") for name, column in numeric.items()}
    columns = {name: _typed(name, column, warn) for name, column in cells.items()}
    return Rows(table_with(columns, len(layout.records)), layout.lost)


def _text_columns(layout: Layout) -> dict[str, Any]:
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
    padded = all(name.startswith(" ") for name in layout.names[1:]) and len(layout.names) > 1
    padded = padded or all(name.endswith(" ") for name in layout.names[:-1] or [""])
    columns: dict[str, Any] = {}
    for name, column in zip(layout.names, table.columns, strict=True):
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


def _typed(name: str, column: Any, warn: Warn) -> Any:
    if column.null_count == len(column):
        return pa.nulls(len(column))
    is_id = name in RAY_TEXT_KEYS or name.endswith("_id")
    with suppress(pa.ArrowInvalid):
        if name not in RAY_TEXT_KEYS and pc.all(_matches(column, _INTEGER)).as_py():
            return column.cast(pa.int64())
        if not is_id and pc.all(_matches(column, _SAFE_FLOAT)).as_py():
            return column.cast(pa.float64())
    texts = column.to_pylist()
    values = {text: unescape(text) if is_id else _value(text) for text in set(texts) - {None}}
    words = sorted(v for v in values.values() if not is_id and isinstance(v, str) and not v.startswith("["))
    has_numbers = any(type(value) in (int, float) for value in values.values())
    formatted = [word for word in words if has_numbers or _FORMATTED.fullmatch(word)]
    if formatted:
        warn(f"has cells such as {formatted[0]!r} under {name!r}, which are kept as text, not as numbers")
    return column_of([values.get(text) for text in texts])


def _value(text: str) -> Any:
    bare = text.strip()
    if re.fullmatch(_INTEGER, bare) and len(bare) < 4000:
        return int(bare)
    if re.fullmatch(_FLOAT, bare):
        return float(bare)
    return _FLAGS.get(bare, unescape(text))
