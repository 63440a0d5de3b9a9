"""Read ``result.json``."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import json as arrow_json

from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import ITERATION
from tune_loggers.reading.columns import EXACT_IN_FLOAT, MIXED, column_of, table_of, values_of
from tune_loggers.reading.decoding import Warn, as_utf8

_MAX_BRACKETS = 2000  # on one line; Arrow recurses, and would overflow its stack
_MAX_SALVAGE_TRIES = 300
_EXACT = (pa.int64(), pa.bool_(), pa.string(), pa.null())

_decode_at = json.JSONDecoder().raw_decode


def read_json_results(data: bytes, warn: Warn) -> pa.Table:
    """One row per line."""
    data = as_utf8(data, warn)
    lines = data.splitlines()
    if lines and not data.endswith((b"\n", b"\r")) and not any(True for _ in _objects(lines[-1].decode(), set())):
        warn("ends in an unfinished record, which is left out")
        data = data[: -len(lines.pop())]
    try:
        return _read_with_arrow(data, lines)
    except (pa.ArrowException, ValueError):
        return _repair_nans(table_of(flatten(result).items() for result in parse_lines(lines, warn)))


def _read_with_arrow(data: bytes, lines: list[bytes]) -> pa.Table:
    """Several times faster than Python, but it raises unless it can match Python's result."""
    if any(len(line) > _MAX_BRACKETS and line.count(b"[") + line.count(b"{") > _MAX_BRACKETS for line in lines):
        raise ValueError("too deeply nested")
    if not all(line.startswith(b"{") for line in lines):
        raise ValueError("not an object on each line")
    options = arrow_json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**30))
    table = arrow_json.read_json(pa.BufferReader(data), options)
    columns: dict[str, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        _add_flat(columns, name, column.chunk(0) if column.num_chunks == 1 else column.combine_chunks())
    table = pa.table(columns)
    table.validate(full=True)
    if table.num_rows != len(lines) or "" in columns:
        raise ValueError("not the rows that Python would read")
    return table


def _add_flat(columns: dict[str, Any], name: str, column: Any) -> None:
    kind = column.type
    if isinstance(kind, pa.StructType):
        for field, child in zip(kind, column.flatten(), strict=True):
            _add_flat(columns, f"{name}/{field.name}", child)
        return
    if name in columns:
        raise ValueError("two keys flatten to one tag")
    if kind == pa.float64():
        sizes = np.abs(np.frombuffer(column.buffers()[1], float, len(column)))
        if not sizes.max() < EXACT_IN_FLOAT and ((sizes >= EXACT_IN_FLOAT) & (sizes < math.inf)).any():
            raise ValueError("an integer may have been rounded")
    elif kind not in _EXACT:
        while isinstance(kind, pa.ListType):
            kind = kind.value_type
        if kind not in _EXACT:
            raise ValueError("Arrow has made dates of text, or floats of a list's integers")
        column.validate(full=True)
        column = column_of(column.to_pylist())
    columns[name] = column


def parse_lines(lines: list[bytes], warn: Warn) -> Iterator[dict[str, Any]]:
    """Every whole JSON object, also one that was appended straight after a torn one."""
    damaged = []
    keys: set[str] = set()
    for number, line in enumerate(lines, 1):
        text = line.decode().strip()
        recovered = 0
        for result, length in _objects(text, keys):
            recovered += length
            keys = set(result)
            yield result
        if recovered < len(text):
            damaged.append(number)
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
