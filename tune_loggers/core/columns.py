"""Arrow columns that keep every value exact.

A column is int64, float64, bool, string or null. One that fits none of those, because its values
differ in kind or an integer is too large, is `MIXED`: each cell is its value's JSON. Lists are
JSON text, as in ``progress.csv``.
"""

from __future__ import annotations

import json
import struct
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple, SupportsInt

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import CONFIG

TRIAL, STEP, WALL_TIME = "trial", "step", "wall_time"
CONFIG_PREFIX = f"{CONFIG}/"
MIXED = pa.binary()
EXACT_IN_FLOAT = 2**53

#: Tells by its flat name whether a column is to be read.
Wanted = Callable[[str], bool]

_MAX_SPARSE_CELLS = 100_000_000
#: A column is sparse if fewer than one in this many rows has a value.
_SPARSE_ROWS = 256
_MAX_REPEATED_BYTES = 2**14
_TYPES = {int: pa.int64(), float: pa.float64(), bool: pa.bool_(), str: pa.string()}
_NUMPY_TYPES: dict[type, Any] = {pa.Int64Array: np.int64, pa.DoubleArray: np.float64}


class Rows(NamedTuple):
    """What a results file holds."""

    table: pa.Table
    #: For each damaged row that was left out, how many intact rows came before it.
    lost: Sequence[int] = ()
    #: The names of all of the file's columns, including those that were not read.
    names: Collection[str] = ()
    #: Each ``config`` found in the results, with the first table row that it applies to. The table leaves it out.
    configs: Sequence[tuple[int, dict[str, Any]]] = ()


def everything(name: str) -> bool:
    return True


def nothing(name: str) -> bool:
    return False


def row_numbers(count: int, lost: Sequence[int]) -> NDArray[np.int64]:
    """The numbers that the logger gave to the ``count`` intact rows of a file. See `Rows.lost`."""
    rows = np.arange(count)
    return rows + np.searchsorted(np.array(lost, np.int64), rows, side="right") if lost else rows


def in_force(changes: Sequence[tuple[int, Any]], numbers: NDArray[np.int64], default: Any) -> NDArray[Any]:
    """For each row number, the value of the last change ``(from this row, value)`` that applies to it."""
    first_rows = np.maximum.accumulate(np.array([row for row, _ in changes], np.int64))
    return np.array([default, *(value for _, value in changes)])[np.searchsorted(first_rows, numbers, side="right")]


def is_config(name: str) -> bool:
    return name.startswith(CONFIG_PREFIX)


def is_metric(name: str) -> bool:
    return name not in (TRIAL, STEP) and not is_config(name)


def has_column(table: pa.Table, name: str) -> bool:
    """Faster than looking in the list of names, which Arrow builds anew each time."""
    return bool(table.schema.get_field_index(name) >= 0)


def may_hold_numbers(kind: Any) -> bool:
    """Whether a column of this type can be drawn or averaged. Flags count as 0 and 1."""
    return kind not in (pa.string(), pa.null())


def numeric_metrics(table: pa.Table) -> list[str]:
    return [field.name for field in table.schema if is_metric(field.name) and may_hold_numbers(field.type)]


def column_of(values: Sequence[Any]) -> pa.Array:
    """A column of plain values, where None is a gap."""
    kinds = set(map(type, values)) - {type(None)}
    if list in kinds:
        return column_of([to_json(value).decode() if type(value) is list else value for value in values])
    if not kinds:
        return pa.nulls(len(values))
    try:
        if len(kinds) == 1 or kinds == {int, float}:
            return pa.array(values, _TYPES[float if float in kinds else kinds.pop()])
    except (OverflowError, pa.ArrowInvalid):  # an integer that the type cannot hold exactly
        pass
    return _mixed(values)


def _mixed(values: Iterable[Any]) -> pa.Array:
    return pa.array([None if value is None else to_json(value) for value in values], MIXED)


def repeated(value: Any, rows: int) -> pa.Array | pa.ChunkedArray:
    """A column of one plain value. Its chunks are all the same array, so a large config costs no memory per row."""
    text = value if type(value) is str else repr(value)
    length = min(rows, _MAX_REPEATED_BYTES // (8 if type(value) is float else len(text) + 8) + 1)
    chunk = _repeated_chunk(value, text, length)
    if length == rows:
        return chunk
    return pa.chunked_array([chunk] * (rows // length) + ([chunk[: rows % length]] if rows % length else []))


@lru_cache(maxsize=1024, typed=True)  # A sweep's trials share most of their config.
def _repeated_chunk(value: Any, text: str, length: int) -> pa.Array:
    """``text`` is only part of the cache key, where 0.0 and -0.0 would otherwise be equal."""
    if type(value) is float:  # A quicker way, since sampled floats are new in every trial.
        return pa.Array.from_buffers(pa.float64(), length, [None, pa.py_buffer(struct.pack("d", value) * length)])
    return pa.repeat(column_of([value])[0], length)


def cut_cells(data: bytes, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> list[pa.Array]:
    """Columns of text, from matrices of the offsets in ``data`` at which the cells lie. An empty cell is a gap."""
    rows, count = starts.shape
    if not starts.size:
        return [pa.array([], pa.string())] * count
    if (shortest := (ends - starts).min()) < 0:
        raise ValueError("a cell ends before it starts")
    if len(data) >= 2**31:
        raise ValueError("over 2 GB of it would have to be parsed at once, since it is damaged or re-saved; split it")
    # View all of the data as one Arrow string array, whose items alternate between a cell and the gap after it.
    offsets = np.empty((rows, count, 2), np.int32)
    offsets[:, :, 0], offsets[:, :, 1] = starts, ends
    texts = pa.Array.from_buffers(pa.string(), offsets.size - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])
    by_column = np.arange(0, offsets.size, 2).reshape(rows, count).T.ravel()
    cells = texts.take(pa.array(by_column, mask=None if shortest else (starts == ends).T.ravel()))
    return [cells.slice(column * rows, rows) for column in range(count)]


def numbers_of(texts: dict[str, pa.Array]) -> dict[str, pa.Array]:
    """Convert columns of text to int64 or float64. A column that neither type holds exactly is left out."""
    integers, floats = {}, {}
    for name, column in texts.items():
        if column.null_count < len(column):
            first = (column.drop_null() if column.null_count else column)[0].as_py()
            if first.lstrip("-").isdigit():
                integers[name] = column
            elif first[0] in "-0123456789" or first in ("nan", "NaN"):
                floats[name] = column
    numbers = _cast(integers, pa.int64())
    return numbers | _cast(floats | {name: texts[name] for name in integers if name not in numbers}, pa.float64())


def _cast(texts: dict[str, pa.Array], kind: Any) -> dict[str, pa.Array]:
    """The columns that can be cast to ``kind``. All are tried in one call; if that fails, each half is tried."""
    if not texts:
        return {}
    with suppress(pa.ArrowInvalid):
        numbers = pa.concat_arrays(list(texts.values())).cast(kind)
        may_be_rounded = kind == pa.float64() and (abs(floats_of(numbers)) >= EXACT_IN_FLOAT).any()
        if not may_be_rounded:
            rows = len(numbers) // len(texts)
            return {name: numbers.slice(index * rows, rows) for index, name in enumerate(texts)}
    items, half = list(texts.items()), len(texts) // 2
    return _cast(dict(items[:half]), kind) | _cast(dict(items[half:]), kind) if half else {}


def values_of(column: Any) -> list[Any]:
    values: list[Any] = column.to_pylist()
    return [value and json.loads(value) for value in values] if column.type == MIXED else values


def value_at(column: Any, row: SupportsInt) -> Any:
    value = column[int(row)].as_py()
    return json.loads(value) if type(value) is bytes else value


def last_values(table: pa.Table, names: Iterable[str]) -> dict[str, Any]:
    """The last value that was logged in each of these columns. One that has none is left out."""
    columns = ((name, table[name]) for name in names)
    logged = ((name, column.drop_null() if column.null_count else column) for name, column in columns)
    return {name: value_at(column, -1) for name, column in logged if len(column)}


def floats_of(column: Any) -> NDArray[np.float64]:
    """The numbers in a column, with NaN for everything else."""
    if column.type not in (pa.float64(), pa.int64()):
        if column.type in (MIXED, pa.string()):
            return np.fromiter(map(as_float, values_of(column)), float, len(column))
        column = column.cast(pa.float64(), safe=False)
    return np.asarray(as_numpy(column), float)


def as_numpy(column: Any) -> NDArray[Any]:
    """Like ``to_numpy``, which releases the GIL four times and so is slow while other threads are reading."""
    array = column.chunk(0) if isinstance(column, pa.ChunkedArray) and column.num_chunks == 1 else column
    if (kind := _NUMPY_TYPES.get(type(array))) and len(array) and not array.null_count:
        return np.frombuffer(array.buffers()[1].slice(8 * array.offset), kind, len(array))
    return np.asarray(column.to_numpy(zero_copy_only=False))


def floats_under(table: pa.Table, name: str) -> NDArray[np.float64]:
    """The numbers in the column of this name; all NaN if the table has no such column."""
    return floats_of(table[name]) if has_column(table, name) else np.full(table.num_rows, np.nan)


def as_float(value: Any) -> float:
    try:
        return float(value) if isinstance(value, (int, float)) else np.nan
    except OverflowError:
        return np.inf if value > 0 else -np.inf


def table_of(rows: Iterable[Iterable[tuple[str, Any]]]) -> pa.Table:
    """A table of rows that each list their own names and values."""
    cells: dict[str, dict[int, Any]] = defaultdict(dict)
    count = 0
    for row in rows:
        for name, value in row:
            cells[name][count] = value
        count += 1
    return spread_table({name: (list(own), column_of(list(own.values()))) for name, own in cells.items()}, count)


def spread_table(columns: dict[str, tuple[Any, pa.Array]], length: int) -> pa.Table:
    """A table from each column's row indices and the values in those rows. All other cells are null."""
    nulls, spread = cache(partial(pa.nulls, length)), {}
    for name, (rows, values) in columns.items():
        if len(rows) * _SPARSE_ROWS < length:
            parts = [(int(rows[at]), values.slice(at, 1)) for at in np.argsort(rows).tolist()]
            spread[name] = _with_gaps(parts, nulls(values.type))
        elif len(rows) == length and (isinstance(rows, list) or (np.diff(rows) > 0).all()):
            spread[name] = values
        else:
            places = np.full(length, -1)
            places[rows] = np.arange(len(rows))
            spread[name] = values.take(pa.array(places, mask=places < 0))
    return table_with(spread, length)


def _with_gaps(parts: Iterable[tuple[int, Any]], nulls: pa.Array) -> pa.ChunkedArray:
    """A column as long as ``nulls``, from each part's first row and values.

    The gaps are slices of ``nulls`` and take no memory. Otherwise a new key in every result would take quadratic space.
    """
    chunks, end = [], 0
    for start, values in [*parts, (len(nulls), pa.chunked_array([], nulls.type))]:
        if start > end:
            chunks.append(nulls.slice(0, start - end))
        chunks += values.chunks if isinstance(values, pa.ChunkedArray) else [values]
        end = start + len(values)
    return pa.chunked_array(chunks, nulls.type)


def config_at(table: pa.Table, row: int) -> dict[str, Any]:
    return {name: value_at(table.column(at), row) for at, name in enumerate(table.schema.names) if is_config(name)}


def table_with(columns: dict[str, Any], rows: int) -> pa.Table:
    """Like ``pa.table``, but it keeps its length when it has no columns."""
    return pa.table(columns) if columns else pa.table({"": pa.nulls(rows)}).select([])


def with_config_last(table: pa.Table) -> pa.Table:
    return table.select(sorted(table.schema.names, key=is_config))


class SchemaUnion:
    """The columns of several tables, each with a type that holds all of their values."""

    def __init__(self) -> None:
        self._types: dict[str, Any] = {}
        self._last_schema: Any = None
        self._integer_columns: list[int] = []
        self._wide_integers: set[str] = set()

    def add(self, table: pa.Table) -> None:
        schema = table.schema
        if self._last_schema is None or not schema.equals(self._last_schema):
            self._last_schema = schema
            self._integer_columns = [index for index, kind in enumerate(schema.types) if kind == pa.int64()]
            for name, kind in zip(schema.names, schema.types, strict=True):
                self._types[name] = _common(self._types.get(name, kind), kind)
        for index in self._integer_columns:
            column = table.column(index)
            integers = as_numpy(column.drop_null() if column.null_count else column)
            if integers.size and (integers.max() > EXACT_IN_FLOAT or integers.min() < -EXACT_IN_FLOAT):
                self._wide_integers.add(schema.field(index).name)

    def schema(self) -> pa.Schema:
        """With the config columns last."""
        types = dict(self._types)
        types.update({name: MIXED for name in self._wide_integers if types[name] == pa.float64()})
        return pa.schema(sorted(types.items(), key=lambda item: is_config(item[0])))


def _common(first: Any, second: Any) -> Any:
    if first == second or second == pa.null():
        return first
    if first == pa.null():
        return second
    return pa.float64() if {first, second} == {pa.int64(), pa.float64()} else MIXED


def concatenate(tables: Sequence[pa.Table], schema: pa.Schema | None = None) -> pa.Table:
    """The rows of all tables, with the columns and types of ``schema``. That is by default their `SchemaUnion`'s."""
    if schema is None and len(tables) == 1:
        return tables[0]
    first = tables[0].schema if schema is None and tables else schema
    if first and tables and all(table.schema.equals(first) for table in tables):
        return pa.concat_tables(tables)
    if schema is None:
        union = SchemaUnion()
        for table in tables:
            union.add(table)
        schema = union.schema()
    parts, length = defaultdict(list), 0
    for table in tables:
        for name, column in zip(table.schema.names, table.columns, strict=True):
            parts[name].append((length, column))
        length += table.num_rows
    nulls, columns = cache(partial(pa.nulls, length)), {}
    for name, kind in zip(schema.names, schema.types, strict=True):
        own = [(start, _as_type(column, kind)) for start, column in parts[name] if column.type != pa.null()]
        columns[name] = _with_gaps(own, nulls(kind)) if own else nulls(kind)
    return table_with(columns, length)


def _as_type(column: Any, kind: Any) -> Any:
    return column if column.type == kind else _mixed(values_of(column)) if kind == MIXED else column.cast(kind)


def to_dataframe(table: pa.Table) -> Any:
    """Integers and flags with gaps get pandas' nullable types, and mixed columns are objects."""
    import pandas as pd

    cells = table.num_rows * table.num_columns  # Unlike the table, a DataFrame needs memory for its empty cells.
    if cells > _MAX_SPARSE_CELLS and cells > 1000 * sum(len(column) - column.null_count for column in table.columns):
        size = f"{table.num_columns:,} columns that are nearly empty, in {table.num_rows:,} rows"
        raise ValueError(f"The table would have {size}; choose some with include= or --include.")
    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    columns = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        if column.type == MIXED:
            columns[name] = pd.Series(values_of(column), dtype=object)
        elif column.type == pa.float64():
            columns[name] = np.require(column.to_numpy(), requirements="W")  # Arrow's own memory is read-only.
        else:
            columns[name] = column.to_pandas(types_mapper=nullable.get if column.null_count else None).copy()
    return pd.DataFrame(columns, copy=False)
