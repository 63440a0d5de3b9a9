"""Read ``result.json``."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from tune_loggers.core.columns import EXACT_IN_FLOAT, MIXED, Rows, column_of, table_of, values_of
from tune_loggers.core.decoding import Warn, as_utf8
from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import ITERATION

# Before version 27, Arrow has no limit on nesting, and would overflow its stack.
_ARROW_RECURSES = int(pa.__version__.split(".")[0]) < 27
_MAX_BRACKETS = 2000  # on one line
# From version 27, it refuses these words. Unless all come back as numbers, some were inside text.
_STAND_INS = {b"NaN": 1.0101010101e307, b"Infinity": 1.0202020202e307}
_MAX_SALVAGE_TRIES = 300
_EXACT = (pa.int64(), pa.bool_(), pa.string(), pa.null())

_decode_at = json.JSONDecoder().raw_decode


def read_json_results(data: bytes, warn: Warn) -> Rows:
    """One row per line."""
    data = as_utf8(data, warn)
    lines = data.splitlines() if b"\r" in data else data.split(b"\n")
    if lines and not lines[-1]:
        lines.pop()
    if lines and not data.endswith((b"\n", b"\r")) and not any(True for _ in _objects(lines[-1].decode(), set())):
        warn("ends in an unfinished record, which is left out")
        data = data[: -len(lines.pop())]
    try:
        return Rows(_read_with_arrow(data, lines))
    except (pa.ArrowException, ValueError):
        lost: list[int] = []
        table = table_of(flatten(result).items() for result in parse_lines(lines, warn, lost))
        return Rows(_repair_nans(table), lost)


def _read_with_arrow(data: bytes, lines: list[bytes]) -> pa.Table:
    """Several times faster than Python, but it raises unless it can match Python's result."""
    if _ARROW_RECURSES and any(line.count(b"[") + line.count(b"{") > _MAX_BRACKETS for line in lines):
        raise ValueError("too deeply nested")
    if not all(line.startswith(b"{") for line in lines):
        raise ValueError("not an object on each line")
    stand_ins = 0
    for word, number in _STAND_INS.items():
        if word[:1] in data:
            data, count = re.subn(word, b"%r" % number, data)
            stand_ins += count
    options = arrow_json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**30))
    table = arrow_json.read_json(pa.BufferReader(data), options)
    columns: dict[str, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        stand_ins -= _add_flat(columns, name, column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    table = pa.table(columns)
    table.validate(full=True)
    if stand_ins or table.num_rows != len(lines) or "" in columns:
        raise ValueError("not the rows that Python would read")
    return table


def _add_flat(columns: dict[str, Any], name: str, column: Any) -> int:
    """Returns how many stand-ins were turned back."""
    kind, restored = column.type, 0
    if isinstance(kind, pa.StructType):
        children = zip(kind, column.flatten(), strict=True)
        return sum(_add_flat(columns, f"{name}/{field.name}", child) for field, child in children)
    if name in columns:
        raise ValueError("two keys flatten to one tag")
    if kind == pa.float64():
        column, restored = _exact_floats(column)
    elif kind not in _EXACT:
        while isinstance(kind, pa.ListType):
            kind = kind.value_type
        if kind not in _EXACT:
            raise ValueError("Arrow has made dates of text, or floats of a list's integers")
        column.validate(full=True)
        column = column_of(column.to_pylist())
    columns[name] = column
    return restored


def _exact_floats(column: Any) -> tuple[Any, int]:
    validity, buffer = column.buffers()
    floats = np.frombuffer(buffer, float, len(column))
    sizes = np.abs(floats)
    if sizes.max() < EXACT_IN_FLOAT:
        return column, 0
    is_nan, is_infinite = (sizes == number for number in _STAND_INS.values())
    restored = np.count_nonzero(is_nan | is_infinite)
    if restored != np.count_nonzero(sizes >= EXACT_IN_FLOAT):
        raise ValueError("an integer may have been rounded")
    floats = np.where(is_nan, math.nan, np.where(is_infinite, np.copysign(math.inf, floats), floats))
    return pa.Array.from_buffers(column.type, len(column), [validity, pa.py_buffer(floats)]), int(restored)


def parse_lines(lines: list[bytes], warn: Warn, lost: list[int]) -> Iterator[dict[str, Any]]:
    """Every whole JSON object, also one that was appended straight after a torn one. Fills in `Rows.lost`."""
    damaged, found = [], 0
    keys: set[str] = set()
    for number, line in enumerate(lines, 1):
        text = line.decode().strip()
        recovered = 0
        for result, length in _objects(text, keys):
            recovered += length
            keys, found = set(result), found + 1
            yield result
        if recovered < len(text):
            damaged.append(number)
        if text and not recovered:
            lost.append(found)
    if damaged:
        warn(f"has {len(damaged)} damaged record(s), which are left out; the first is on line {damaged[0]}")


def _objects(text: str, usual_keys: set[str]) -> Iterator[tuple[dict[str, Any], int]]:
    start, trusted = 0, True
    for _ in range(_MAX_SALVAGE_TRIES):
        try:
            value, end = _decode_at(text, start)
        except (ValueError, RecursionError):
            value = None
        # After damage, an object may be just a part of a result. A whole one has a result's keys.
        if isinstance(value, dict) and (
            (trusted and text[end : end + 1] in ("", "{"))
            or (not trusted and (value.keys() == usual_keys or value.keys() >= {ITERATION, "time_total_s"}))
        ):
            yield value, end - start
            start = end
        else:
            start, trusted = text.find('{"', start + 1), False
        if not 0 <= start < len(text):
            return


def _repair_nans(table: pa.Table) -> pa.Table:
    """Ray's logger writes a float32 NaN as the text "null"."""
    for index, name in enumerate(table.column_names):
        if table.column(index).type == MIXED:
            values = [math.nan if value == "null" else value for value in values_of(table.column(index))]
            if not any(isinstance(value, str) for value in values):
                table = table.set_column(index, name, column_of(values))
    return table
