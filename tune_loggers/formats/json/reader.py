"""Read ``result.json``, or any other file with a JSON object on each line."""

from __future__ import annotations

import json
import math
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from tune_loggers.core.columns import (
    MIXED,
    Rows,
    Wanted,
    column_of,
    compacted,
    concatenate,
    everything,
    table_of,
    values_of,
)
from tune_loggers.core.decoding import Warn, as_utf8
from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import ITERATION
from tune_loggers.formats.json.with_arrow import Names, read_with_arrow

_MAX_SALVAGE_TRIES = 300

_decode_at = json.JSONDecoder().raw_decode


@dataclass
class Damage:
    """What was wrong with the lines so far."""

    lines: int = 0
    rows: int = 0
    damaged_lines: list[int] = field(default_factory=list)
    #: As in `Rows`.
    lost: list[int] = field(default_factory=list)

    def report(self, warn: Warn) -> None:
        if lines := self.damaged_lines:
            warn(f"has {len(lines)} damaged record(s), which are left out; the first is on line {lines[0]}")


class JsonParser:
    """One row per line. See `reading.follower.Parser`."""

    def __init__(self, wanted: Wanted = everything, is_ours: bool = False) -> None:
        self._wanted = wanted
        self._is_ours = is_ours
        self._tables: list[pa.Table] = []
        self._names = Names()
        self._damage = Damage()
        self._problems: list[str] = []

    def add(self, data: bytes) -> int:
        is_first = not self._damage.lines
        if is_first and (0 in data[:2] or data.startswith((BOM_UTF16_LE, BOM_UTF16_BE))):
            return 0  # UTF-16 cannot be cut at a line feed's byte, so `result` gets all of it.
        end = data.rfind(b"\n") + 1
        if end:
            text = data[:end] if data.isascii() else as_utf8(data[:end], self._problems.append)
            self._tables = compacted([*self._tables, self._table(text, _lines(text), self._damage)])
        return end

    def result(self, rest: bytes, warn: Warn) -> Rows:
        for problem in dict.fromkeys(self._problems):
            warn(problem)
        damage = replace(self._damage, damaged_lines=[*self._damage.damaged_lines], lost=[*self._damage.lost])
        data = as_utf8(rest, warn)
        lines = _lines(data)
        if lines and not data.endswith((b"\n", b"\r")) and not any(True for _ in _objects(lines[-1].decode(), set())):
            warn("ends in an unfinished record, which is left out")
            data = data[: -len(lines.pop())]
        table = concatenate([*self._tables, self._table(data, lines, damage)] if lines else self._tables)
        damage.report(warn)
        table = table if self._is_ours else _repair_nans(table)
        return Rows(table, damage.lost, self._names.all, self._names.of_config)

    def _table(self, data: bytes, lines: list[bytes], damage: Damage) -> pa.Table:
        with suppress(pa.ArrowException, ValueError, RecursionError):
            table = read_with_arrow(data, lines, self._wanted, self._names)
            damage.lines, damage.rows = damage.lines + len(lines), damage.rows + len(lines)
            return table
        return table_of(map(self._cells, parse_lines(lines, damage)))

    def _cells(self, result: dict[str, Any]) -> list[tuple[str, Any]]:
        wanted = self._wanted
        # A list may be a whole image, and flattening would check each of its numbers. Only a plain key is its own tag.
        unwanted = [
            key for key, value in result.items() if type(value) is list and key.isidentifier() and not wanted(key)
        ]
        row = flatten(result | dict.fromkeys(unwanted))
        self._names.add(row.shape)
        return [cell for cell in row.items() if wanted(cell[0])]


def _lines(data: bytes) -> list[bytes]:
    lines = data.splitlines() if b"\r" in data else data.split(b"\n")
    return lines[:-1] if lines and not lines[-1] else lines


def parse_lines(lines: list[bytes], damage: Damage) -> Iterator[dict[str, Any]]:
    """Every whole JSON object, also one that was appended straight after a torn one."""
    keys: set[str] = set()
    for line in lines:
        damage.lines += 1
        text = line.decode().strip()
        recovered = 0
        for result, length in _objects(text, keys):
            recovered += length
            keys = set(result)
            damage.rows += 1
            yield result
        if recovered < len(text):
            damage.damaged_lines.append(damage.lines)
        if text and not recovered:
            damage.lost.append(damage.rows)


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
