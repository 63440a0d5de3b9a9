"""Read ``result.json``, or any other file with a JSON object on each line.

A log's lines mostly differ only in their values. So one line is parsed, and the text between its values becomes a
template. All other lines are compared with it at once, as arrays, and only the wanted values are cut out. That is
faster than Arrow's parser even when that is told which columns to keep, and it proves that the lines have no other
keys.
"""

from __future__ import annotations

import json
import math
from bisect import bisect_left
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Callable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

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
from tune_loggers.core.names import CONFIG, ITERATION
from tune_loggers.formats.json.writer import as_object

_MAX_SALVAGE_TRIES = 300
_MAX_SHAPES = 100
#: For fewer bytes than this, plain parsing is quicker than setting up arrays.
_MIN_TEMPLATE_BYTES = 2**13
#: For fewer lines than this, plain parsing is quicker than making a template.
_MIN_LINES = 8
_MAX_FRUITLESS_TEMPLATES = 8

_Indices = NDArray[np.intp]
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
    """Find a shape's wanted values. This also adds all of its tags to ``names``."""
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
        """Parse each line by itself. That is slower than templates, but works for any lines."""

        def cells(result: dict[str, Any]) -> Iterable[tuple[str, Any]]:
            row, config = self._flatten(result)
            self._note_config(self._damage.rows - 1, config)
            return self._cells(row)

        return table_of(map(cells, parse_lines(lines, self._damage)))

    def _cells(self, row: Row) -> Iterable[tuple[str, Any]]:
        tags, _, pick = self._chosen[row.shape]
        return zip(tags, pick(row.numbers + row.others), strict=True)

    def _flatten(self, result: Any) -> tuple[Row, dict[str, Any]]:
        if type(result) is not dict:
            raise ValueError("not an object")
        values, config = _without_config(result)
        if list in map(type, values.values()):
            # It may be a whole image, and flattening would check each of its numbers. Only a plain key is its own tag.
            lists = (key for key, value in values.items() if type(value) is list and key.isidentifier())
            values = values | {key: None for key in lists if not self._wanted(key)}
        return flatten(values), config

    def _by_templates(self, data: bytes) -> pa.Table:
        """The quick way. If a line is damaged or few are alike, it raises ``ValueError`` and changes nothing."""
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
        names = dict.fromkeys(tag for shape in shapes for tag in self._chosen[shape].tags)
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
        tags, leaves, _ = self._chosen[match.shape]
        cells = cut_cells(data, *match.spans(leaves))
        if any(column.null_count for column in cells):
            raise ValueError("a key has no value")
        return dict(zip(tags, cells, strict=True))

    def _merged_texts(self, data: bytes, matches: list[MatchedLines], others: dict[int, Row]) -> dict[str, Any]:
        """`_texts` of all lines, in order. They are merged as text, so a column's type does not depend on templates."""
        tables = [table_with(self._texts(data, match), len(match.lines)) for match in matches]
        cells = map(self._cells, others.values())
        tables.append(table_of([(name, to_json(value).decode()) for name, value in row] for row in cells))
        order = np.concatenate([*(match.lines for match in matches), np.array(list(others), int)]).argsort()
        table = concatenate(tables)
        return {name: table[name].combine_chunks().take(order) for name in table.column_names}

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


class MatchedLines(NamedTuple):
    """Lines that have the same keys and the same config."""

    lines: _Indices
    shape: Shape
    config: dict[str, Any]
    template: Template
    #: A row for each line: the offset of the colon after each key, and then of the line's end.
    anchors: _Indices

    def spans(self, values: list[int]) -> tuple[_Indices, _Indices]:
        """Where these values, numbered as the shape's leaves, start and end in each line."""
        template, before = self.template, np.array(values, np.intp)
        starts = self.anchors[:, template.anchors[before]] + template.ends[before]
        return starts, self.anchors[:, template.anchors[before + 1]] + template.starts[before + 1]


class Template:
    """The text around a line's values. Each piece has its *anchor*, a key's colon, and its offset from that."""

    def __init__(self, texts: list[tuple[bytes, int, int]]) -> None:
        self._texts = texts
        self.anchors = np.array([anchor for _, anchor, _ in texts])
        self.starts = np.array([start for _, _, start in texts])
        self.ends = np.array([start + len(text) for text, _, start in texts])
        #: How many bytes are compared at a time: one 64-bit word where that holds most of the texts, or else two.
        self._width = width = 8 if np.median(self.ends - self.starts) <= 8 else 16
        windows = [
            (text[max(end - width, 0) : end], anchor, start + end - width)
            for text, anchor, start in texts
            for end in range(len(text), 0, -width)
        ]
        self._window_anchors = np.array([anchor for _, anchor, _ in windows])
        self._window_starts = np.array([start for _, _, start in windows])
        self._expected = _as_words([text for text, _, _ in windows], width)
        self._mask = _as_words([b"\xff" * len(text) for text, _, _ in windows], width)

    def fits_line(self, line: bytes, anchors: list[int]) -> bool:
        """Whether a line has these texts, with no space between one and its value."""
        if len(anchors) != self.anchors[-1] + 1 or anchors[self.anchors[0]] + self.starts[0] != 0:
            return False
        if not all(line.startswith(text, anchors[anchor] + start) for text, anchor, start in self._texts):
            return False
        return ord(" ") not in np.frombuffer(line, np.uint8)[np.take(anchors, self.anchors[:-1]) + self.ends[:-1]]

    def fits(self, data: bytes, anchors: _Indices, line_starts: _Indices) -> NDArray[np.bool_]:
        """Which lines have these texts. The first must be known to have them."""
        offsets = anchors.take(self._window_anchors, axis=1)
        offsets += self._window_starts
        width = self._width
        windows = np.ndarray(len(data) - width + 1, f"S{width}", data, strides=(1,))  # one from each byte on
        found = windows[offsets.ravel()].view(np.uint64).reshape(len(anchors), -1)
        # Most words are as expected in all lines, which is quicker to see than to compare each line.
        differing = (np.bitwise_or.reduce(found) ^ self._expected) | (np.bitwise_and.reduce(found) ^ self._expected)
        words = (differing & self._mask).nonzero()[0]
        fits = (found[:, words] & self._mask[words] == self._expected[words]).all(axis=1)
        fits &= anchors[:, self.anchors[0]] + self.starts[0] == line_starts
        fits &= line_starts >= width  # Otherwise its first window may begin before the data.
        fits[0] = True
        return np.asarray(fits)


#: The last one made for each shape. The rest of a file, and a sweep's other trials, mostly have the same texts.
_templates: WeakKeyDictionary[Shape, Template] = WeakKeyDictionary()


def _as_words(windows: list[bytes], width: int) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(window.rjust(width, b"\0") for window in windows), np.uint64)


def _without_config(result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A result's values, and the config that Ray puts among them."""
    if type(result.get(CONFIG)) is not dict:
        return result, {}
    values = result.copy()
    return values, values.pop(CONFIG)


def match_lines(data: bytes) -> tuple[list[MatchedLines], dict[int, bytes]]:
    """The lines that fit a template, and the others by their index. ``data`` ends a line."""
    codes = np.frombuffer(data, np.uint8)
    ends = _line_ends(codes)
    colons = _colons_after_keys(codes, ends)
    starts = np.concatenate([[0], ends[:-1] + 1])
    firsts = colons.searchsorted(starts)
    counts = np.diff(firsts, append=len(colons))

    matches, is_left, is_untried = [], np.ones(len(ends), bool), np.ones(len(ends), bool)
    fruitless = 0
    while fruitless < _MAX_FRUITLESS_TEMPLATES and is_untried.any():
        first = is_untried.argmax()
        count = counts[first]
        lines = (is_untried & (counts == count)).nonzero()[0]
        if len(lines) < _MIN_LINES:
            is_untried[lines] = False
            continue
        is_all = len(lines) == len(ends)
        own = colons.reshape(len(lines), count) if is_all else colons.take(firsts[lines, None] + np.arange(count))
        anchors = np.column_stack([own, ends[lines]])
        is_untried[first], fruitless = False, fruitless + 1
        with suppress(ValueError, IndexError, RecursionError):
            shape, config, template = _parse(data[starts[first] : ends[first]], (anchors[0] - starts[first]).tolist())
            fits = template.fits(data, anchors, starts[lines])
            lines, anchors = (lines, anchors) if fits.all() else (lines[fits], anchors[fits])
            matches.append(MatchedLines(lines, shape, config, template, anchors))
            is_untried[lines] = is_left[lines] = False
            fruitless -= len(lines) >= _MIN_LINES
    return matches, {line: data[starts[line] : ends[line]] for line in is_left.nonzero()[0].tolist()}


def _line_ends(codes: NDArray[np.uint8]) -> _Indices:
    """The offsets of the line feeds. They are few, so it is quicker to look for them eight at a time."""
    bits = np.packbits(codes == ord("\n"))
    groups = (bits != 0).nonzero()[0]
    found = np.unpackbits(bits[groups]).view(bool).nonzero()[0]
    return np.asarray(8 * groups[found // 8] + found % 8)


def _colons_after_keys(codes: NDArray[np.uint8], line_ends: _Indices) -> _Indices:
    """The offsets of the colons that follow a key. Other colons are inside texts, with no quote before them."""
    colons = (codes == ord(":")).nonzero()[0]
    counts = np.diff(colons.searchsorted(line_ends), prepend=0)
    # If all lines have as many as the first, only that one is checked. A line with other colons cannot fit a template.
    if (counts == counts[0]).all() and (codes[colons[: counts[0]] - 1] == ord('"')).all():
        return np.asarray(colons)
    return np.asarray(colons[codes.take(colons - 1) == ord('"')])


def _parse(line: bytes, anchors: list[int]) -> tuple[Shape, dict[str, Any], Template]:
    """A line's shape, config and template. Raises ``ValueError`` if no template can be made of it."""
    result = from_json(line)
    if type(result) is not dict:
        raise ValueError("not an object")
    values, config = _without_config(result)
    shape = flatten(values).shape
    if (template := _templates.get(shape)) and template.fits_line(line, anchors):
        return shape, config, template
    texts, position = [], 0
    for anchor, start, end in _value_spans(result, line.decode("latin-1"), anchors):
        texts.append((line[position:start], anchor, position - anchors[anchor]))
        position = end
    if len(texts) != len(shape.leaves):
        raise ValueError("two keys have become one")
    template = _templates[shape] = Template([*texts, (line[position:], len(anchors) - 1, position - len(line))])
    return shape, config, template


def _value_spans(result: dict[str, Any], line: str, anchors: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each value's anchor, start and end. The config is no value: it stays in the template's text."""
    following = 0

    def walk(mapping: dict[str, Any]) -> Iterator[tuple[int, int, int]]:
        nonlocal following
        for key, value in mapping.items():
            anchor, following = following, following + 1
            start = anchors[anchor] + 1 + (line[anchors[anchor] + 1] == " ")
            if type(value) is not dict:
                yield anchor, start, _decode_at(line, start)[1]
            elif mapping is result and key == CONFIG:
                following = bisect_left(anchors, _decode_at(line, start)[1])
            else:
                yield from walk(value)

    yield from walk(result)
    if following != len(anchors) - 1:
        raise ValueError("a key is repeated, or is inside a list or a text")
