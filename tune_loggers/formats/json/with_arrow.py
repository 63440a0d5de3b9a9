"""Parse JSON lines with Arrow, which is several times faster than Python, where it gives the same table."""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from tune_loggers.core.columns import EXACT_IN_FLOAT, Wanted, column_of, table_with
from tune_loggers.core.flatten import Shape, flatten
from tune_loggers.core.names import CONFIG

# Before version 27, Arrow has no limit on nesting, and would overflow its stack.
_ARROW_RECURSES = int(pa.__version__.split(".")[0]) < 27
_MAX_BRACKETS = 2000  # on one line
# From version 27, it refuses these words, so a number stands in for each.
_STAND_INS = {b"NaN": 1.0101010101e307, b"Infinity": 1.0202020202e307}
_STAND_IN_TEXT = r"1\.0(10101010|20202020)[12]e"
_EXACT = (pa.int64(), pa.bool_(), pa.string(), pa.null())
_SAMPLES = 8


class Names:
    """The flat keys of a file's results."""

    def __init__(self) -> None:
        self.all: set[str] = set()
        self.of_config: set[str] = set()
        self._last: Shape | None = None

    def add(self, shape: Shape) -> None:
        if shape is not self._last:
            self._last = shape
            self.all.update(shape.by_tag)
            self.of_config.update(leaf.tag for leaf in shape.leaves if leaf.path[0] == CONFIG and leaf.path[1:])


def read_with_arrow(data: bytes, lines: list[bytes], wanted: Wanted, names: Names) -> pa.Table:
    """Raises ``ValueError`` unless it can match Python's result. Adds the keys that it finds to ``names``."""
    if len(lines) <= _SAMPLES:
        raise ValueError("Python would parse every line anyway")
    if _ARROW_RECURSES and any(line.count(b"[") + line.count(b"{") > _MAX_BRACKETS for line in lines):
        raise ValueError("too deeply nested")
    if not all(line.startswith(b"{") for line in lines):
        raise ValueError("not an object on each line")
    samples = [json.loads(lines[len(lines) * index // _SAMPLES]) for index in range(_SAMPLES)]
    _check_keys_settle(samples)
    has_stand_ins, data = _with_stand_ins(data)
    table = arrow_json.read_json(
        pa.BufferReader(data),
        arrow_json.ReadOptions(use_threads=False, block_size=min(len(data) + 1, 2**30)),
        arrow_json.ParseOptions(explicit_schema=pa.schema(_text_fields(samples[-1]))),
    )
    if table.num_rows != len(lines):
        raise ValueError("not the rows that Python would read")
    arrays = (column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns)
    leaves = list(_leaves("", zip(table.column_names, arrays, strict=True)))
    columns = dict(leaves)
    if len(columns) < len(leaves):
        raise ValueError("two keys flatten to one tag")
    shapes = _shapes(lines, columns, any(isinstance(c.type, pa.StructType) and c.null_count for c in table.columns))
    order = dict.fromkeys(tag for shape in shapes for tag in shape.by_tag)
    if not order.keys() >= columns.keys():
        raise ValueError("not the keys that Python would read")
    gaps = pa.nulls(len(lines))  # for a key that held None, and in other rows a dict
    table = table_with(
        {name: _exact(columns.get(name, gaps), has_stand_ins) for name in filter(wanted, order)}, len(lines)
    )
    table.validate(full=True)
    for shape in shapes:
        names.add(shape)
    return table


def _check_keys_settle(samples: list[Any]) -> None:
    """Arrow makes a full column of every key, wanted or not."""
    known: set[str] = set()
    counts = set()
    for sample in samples:
        known.update(flatten(sample).shape.by_tag)
        counts.add(len(known))
    if len(counts) > _SAMPLES // 2:
        raise ValueError("new keys keep coming")


def _with_stand_ins(data: bytes) -> tuple[bool, bytes]:
    words = [word for word in _STAND_INS if word[:1] in data and word in data]
    if words and (b"e307" in data or b"e+307" in data):
        raise ValueError("a number could pass for a stand-in")
    for word in words:
        data = data.replace(word, b"%r" % _STAND_INS[word])
    return bool(words), data


def _text_fields(sample: dict[str, Any]) -> list[Any]:
    """Unless it is told that they are text, Arrow makes dates of some."""
    fields = [pa.field(key, pa.string()) for key, value in sample.items() if type(value) is str]
    nested = ((key, _text_fields(value)) for key, value in sample.items() if type(value) is dict)
    return fields + [pa.field(key, pa.struct(own)) for key, own in nested if own]


def _leaves(prefix: str, columns: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, column in columns:
        if isinstance(column.type, pa.StructType):
            keys = (field.name for field in column.type)
            yield from _leaves(f"{prefix}{name}/", zip(keys, column.flatten(), strict=True))
        else:
            yield prefix + name, column


def _shapes(lines: list[bytes], columns: dict[str, Any], has_gaps: bool) -> list[Shape]:
    """Those of the lines that may bring new keys. They give the columns the order in which they first appear."""
    first = flatten(json.loads(lines[0])).shape
    late = [column for name, column in columns.items() if name not in first.by_tag]
    if not (late or has_gaps):
        return [first]
    rows = {0, *(int(column.is_valid().to_numpy(zero_copy_only=False).argmax()) for column in late)}
    # To Arrow, a key that holds null is not there yet. Its line at least has another count of keys or nulls.
    counts = {(line.count(b":"), line.count(b"null")): row for row, line in reversed(list(enumerate(lines)))}
    return [flatten(json.loads(lines[row])).shape for row in sorted(rows.union(counts.values()))]


def _exact(column: Any, has_stand_ins: bool) -> Any:
    if column.type == pa.float64():
        return _exact_floats(column, has_stand_ins)
    items = column
    while isinstance(items.type, pa.ListType):
        items.validate(full=True)
        items = items.flatten()
    if items.type == pa.float64():
        floats = items.to_numpy(zero_copy_only=False)
        if (floats == np.floor(floats)).any():
            raise ValueError("Arrow may have made floats of a list's integers")
    elif items.type not in _EXACT:
        raise ValueError("Arrow has made dates of text, or one kind of a list's dicts")
    if has_stand_ins and items.type == pa.string() and pc.any(pc.match_substring_regex(items, _STAND_IN_TEXT)).as_py():
        raise ValueError("a stand-in is inside text")
    return column if items is column else column_of(column.to_pylist())


def _exact_floats(column: Any, has_stand_ins: bool) -> Any:
    validity, buffer = column.buffers()
    floats = np.frombuffer(buffer, float, len(column))
    sizes = np.abs(floats)
    if sizes.max() < EXACT_IN_FLOAT:
        return column
    is_nan, is_infinite = (sizes == number for number in _STAND_INS.values())
    if not has_stand_ins or np.count_nonzero(is_nan | is_infinite) != np.count_nonzero(sizes >= EXACT_IN_FLOAT):
        raise ValueError("an integer may have been rounded")
    floats = np.where(is_nan, math.nan, np.where(is_infinite, np.copysign(math.inf, floats), floats))
    return pa.Array.from_buffers(column.type, len(column), [validity, pa.py_buffer(floats)])
