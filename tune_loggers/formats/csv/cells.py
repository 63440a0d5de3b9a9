"""Turn the text of CSV cells back into numbers, flags and text."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import column_of, in_force
from tune_loggers.core.decoding import UnreadableError, Warn
from tune_loggers.core.names import RAY_TEXT_KEYS
from tune_loggers.formats.csv.dialect import MIXED, TEXT, Dialect
from tune_loggers.formats.csv.text import unescape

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


def _matches(column: Any, pattern: str) -> Any:
    return pc.match_substring_regex(column, f"^(?:{pattern})$")


def has_decimal_commas(columns: dict[str, Any], separator: bytes, warn: Warn) -> bool:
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


def typed(name: str, column: Any, dialect: Dialect, numbers: NDArray[np.int64], warn: Warn) -> Any:
    """A column of text cells, with each one's type restored. The dialect knows its rows by these ``numbers``."""
    if column.null_count == len(column):
        return pa.nulls(len(column))
    # In rows without a record, only a column's name can tell that "12e3" is an id.
    is_id = name in RAY_TEXT_KEYS or name.endswith("_id")
    recorded_from = [(row, MIXED) for row, _ in dialect.escapes[:1]]
    is_text = in_force([*recorded_from, *dialect.kinds.get(name, ())], numbers, TEXT if is_id else MIXED) == TEXT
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
