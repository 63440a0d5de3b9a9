"""Read ``result.json``, or any other file with a JSON object on each line."""

from __future__ import annotations

import json
import math
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tune_loggers.core.columns import (
    MIXED,
    Rows,
    Wanted,
    column_of,
    concatenate,
    cut_cells,
    numbers_of,
    table_of,
    table_with,
    values_of,
)
from tune_loggers.core.decoding import Warn, as_utf8, from_json
from tune_loggers.core.flatten import Plans, Row, Shape, flatten, picker
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import ITERATION
from tune_loggers.formats.json.templates import MatchedLines, match_lines, without_config
from tune_loggers.formats.json.writer import as_object

_MAX_SALVAGE_TRIES = 300
_MAX_SHAPES = 100
#: Less than this is parsed sooner than arrays are set up.
_MIN_TEMPLATE_BYTES = 2**13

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


class _Chosen(NamedTuple):
    """The wanted values of one shape of result."""

    tags: list[str]
    #: Their places among the shape's leaves.
    leaves: list[int]
    #: Takes them from a list of a row's numbers and its other values.
    pick: Callable[[Sequence[Any]], Sequence[Any]]


def _choose(wanted: Wanted, names: set[str], shape: Shape) -> _Chosen:
    """This also adds all of the shape's tags to ``names``."""
    names.update(shape.by_tag)
    leaves = {at: leaf for at, leaf in enumerate(shape.leaves) if wanted(leaf.tag)}
    pick = picker(list(map(shape.position, leaves.values())))
    return _Chosen([leaf.tag for leaf in leaves.values()], list(leaves), pick)


class JsonParser:
    """One row per line. See `core.decoding.Parser`."""

    def __init__(self, wanted: Wanted, is_ours: bool, warn: Warn) -> None:
        self._wanted = wanted
        self._is_ours = is_ours
        self._warn = warn
        self._tables: list[pa.Table] = []
        self._names: set[str] = set()
        self._chosen = Plans(partial(_choose, wanted, self._names))
        self._configs: list[tuple[int, dict[str, Any]]] = []
        self._damage = Damage()

    def add(self, data: bytes) -> int:
        is_first = not self._damage.lines
        if is_first and data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            return 0  # UTF-16 cannot be cut at a line feed's byte, so `finish` gets all of it.
        end = data.rfind(b"\n") + 1
        if end:
            self._tables.append(self._table(data[:end]))
        return end

    def finish(self, rest: bytes) -> Rows:
        lines = as_utf8(rest, self._warn).splitlines(keepends=True)
        if lines and not lines[-1].endswith((b"\n", b"\r")) and not list(_objects(lines[-1].decode(), set())):
            self._warn("ends in an unfinished record, which is left out")
            lines.pop()
        tables = [*self._tables, self._parsed(lines)] if lines else self._tables
        table = concatenate(tables)
        self._damage.report(self._warn)
        return Rows(table if self._is_ours else _repair_nans(table), self._damage.lost, self._names, self._configs)

    def _table(self, data: bytes) -> pa.Table:
        is_plain = np.frombuffer(data, np.int8).min() > 0  # ASCII without zeros. Unlike isascii, this releases the GIL.
        data = data if is_plain else as_utf8(data, self._warn)
        # A crash can leave zeros in place of several lines' bytes, so that the ends of two look like one line.
        if len(data) >= _MIN_TEMPLATE_BYTES and (is_plain or b"\0" not in data):
            with suppress(ValueError, RecursionError):
                return self._by_templates(data)
        return self._parsed(data.splitlines())

    def _parsed(self, lines: list[bytes]) -> pa.Table:
        """The slow way, which takes any lines."""

        def cells(result: dict[str, Any]) -> Iterable[tuple[str, Any]]:
            row, config = self._flatten(result)
            self._note_config(self._damage.rows - 1, config)
            return self._cells(row)

        return table_of(map(cells, parse_lines(lines, self._damage)))

    def _cells(self, row: Row) -> Iterable[tuple[str, Any]]:
        tags, _, pick = self._chosen_of(row.shape)
        return zip(tags, pick(row.numbers + row.others), strict=True)

    def _flatten(self, result: Any) -> tuple[Row, dict[str, Any]]:
        if type(result) is not dict:
            raise ValueError("not an object")
        values, config = without_config(result)
        if list in map(type, values.values()):
            # It may be a whole image, and flattening would check each of its numbers. Only a plain key is its own tag.
            lists = (key for key, value in values.items() if type(value) is list and key.isidentifier())
            values = values | {key: None for key in lists if not self._wanted(key)}
        return flatten(values), config

    def _by_templates(self, data: bytes) -> pa.Table:
        """Raises ``ValueError``, and has then taken no row, if a line is damaged or few are alike."""
        matches, other_lines = match_lines(data)
        if sum(len(match.lines) for match in matches) <= len(other_lines):
            raise ValueError("templates fit too few lines")
        others = {line: self._flatten(from_json(text)) for line, text in other_lines.items()}
        groups = [(match.lines, match.shape, match.config) for match in matches]
        groups += [(np.array([line]), row.shape, config) for line, (row, config) in others.items()]
        groups.sort(key=lambda group: group[0][0])
        shapes = dict.fromkeys(shape for _, shape, _ in groups)
        if len(shapes) > _MAX_SHAPES:  # Merging them would give each of their keys a cell in every row.
            raise ValueError("the lines have too many different keys")
        names = dict.fromkeys(tag for shape in shapes for tag in self._chosen_of(shape).tags)
        count, config_changes = sum(len(lines) for lines, _, _ in groups), [(0, matches[0].config)]
        if len(groups) == 1:
            texts = self._texts(data, matches[0])
        else:
            texts = self._merged_texts(data, matches, {line: row for line, (row, _) in others.items()})
            group_of = np.empty(count, int)
            for index, (lines, _, _) in enumerate(groups):
                group_of[lines] = index
            changes = np.diff(group_of, prepend=-1).nonzero()[0].tolist()
            config_changes = [(line, groups[group_of[line]][2]) for line in changes]
        numbers = numbers_of(texts)
        table = table_with({name: numbers[name] if name in numbers else _values(texts[name]) for name in names}, count)

        for line, config in config_changes:
            self._note_config(self._damage.rows + line, config)
        self._damage.lines += table.num_rows
        self._damage.rows += table.num_rows
        return table

    def _texts(self, data: bytes, match: MatchedLines) -> dict[str, Any]:
        """The wanted values of some lines, each still as JSON."""
        tags, leaves, _ = self._chosen_of(match.shape)
        cells = cut_cells(data, *match.spans(leaves))
        if any(column.null_count for column in cells):
            raise ValueError("a key has no value")
        return dict(zip(tags, cells, strict=True))

    def _merged_texts(self, data: bytes, matches: list[MatchedLines], others: dict[int, Row]) -> dict[str, Any]:
        """Those of all lines, in their order. Typed only now, a column is the same whichever templates fitted."""
        tables = [table_with(self._texts(data, match), len(match.lines)) for match in matches]
        cells = map(self._cells, others.values())
        tables.append(table_of([(name, to_json(value).decode()) for name, value in row] for row in cells))
        order = np.concatenate([*(match.lines for match in matches), np.array(list(others), int)]).argsort()
        table = concatenate(tables)
        return {name: table[name].combine_chunks().take(order) for name in table.column_names}

    def _chosen_of(self, shape: Shape) -> _Chosen:
        return self._chosen.get(shape) or self._chosen.add(shape)

    def _note_config(self, row: int, config: dict[str, Any]) -> None:
        if not self._configs or config != self._configs[-1][1]:
            self._configs.append((row, config))


def _values(texts: Any) -> Any:
    """A column of JSON texts as their values."""
    values = json.loads(f"[{','.join(text or 'null' for text in texts.to_pylist())}]")
    if len(values) != len(texts) or dict in set(map(type, values)):
        raise ValueError("not one value in each line")
    return column_of(values)


def parse_lines(lines: list[bytes], damage: Damage) -> Iterator[dict[str, Any]]:
    """Every whole JSON object, also one that was appended straight after a torn one."""
    keys: AbstractSet[str] = set()
    for line in lines:
        damage.lines += 1
        if (whole := as_object(line)) is not None:
            keys = whole.keys()
            damage.rows += 1
            yield whole
            continue
        text = line.decode().strip()
        recovered = 0
        for result, length in _objects(text, keys):
            recovered += length
            keys = result.keys()
            damage.rows += 1
            yield result
        if recovered < len(text):
            damage.damaged_lines.append(damage.lines)
        if text and not recovered:
            damage.lost.append(damage.rows)


def _objects(text: str, usual_keys: AbstractSet[str]) -> Iterator[tuple[dict[str, Any], int]]:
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
    if MIXED not in table.schema.types:
        return table
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    for name, column in columns.items():
        if column.type == MIXED:
            values = [math.nan if value == "null" else value for value in values_of(column)]
            if not any(isinstance(value, str) for value in values):
                columns[name] = column_of(values)
    return pa.table(columns)
