"""The ``step`` and ``wall_time`` of each row."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import (
    EXACT_IN_FLOAT,
    WALL_TIME,
    as_numpy,
    floats_of,
    floats_under,
    has_column,
    in_force,
    values_of,
)
from tune_loggers.core.names import ITERATION, SINCE_RESTORE, STEP_KEYS
from tune_loggers.core.steps import next_step
from tune_loggers.formats.axis import steps_after
from tune_loggers.formats.record import AXIS, Record

#: The x axis in other tools' files, best first.
FOREIGN_STEP_KEYS = ("global_step", "step", "_step", "time/total_timesteps", "epoch")
#: The columns that may hold a row's time, best first: Ray's, and those of other tools.
TIME_KEYS = ("timestamp", WALL_TIME, "_timestamp", "Wall time")
_RAYS_COUNTERS = (*STEP_KEYS, SINCE_RESTORE)
#: In lower case. They are read whether or not they are wanted, to tell the steps and restarts.
COLUMNS_FOR_GUESSES = frozenset({*_RAYS_COUNTERS, *FOREIGN_STEP_KEYS, "time_total_s", "time_this_iter_s"})


class Axis(NamedTuple):
    steps: Any
    #: The key that the last row's step follows, or None for a row number.
    key: str | None
    #: NaN where a row has none.
    iterations: NDArray[np.float64]


def guessed_axis(table: pa.Table, is_foreign: bool) -> Axis:
    """For rows that no run record covers."""
    return Axis(*_guess_steps(table, is_foreign), floats_under(table, ITERATION))


def recorded_axis(table: pa.Table, numbers: NDArray[np.int64], record: Record, file: str) -> Axis:
    """The steps that the logger gave these rows of ``file``, from the record's entries about the axis."""
    entries = record.about(file, AXIS)
    if len(entries) == 1 and entries[0][0] <= numbers[0] and entries[0][1].get("iteration") is None:  # as in most runs
        key = entries[0][1]["key"]
        if key and has_column(table, key) and table[key].type == pa.int64() and not table[key].null_count:
            return Axis(table[key], key, floats_under(table, ITERATION))
    chosen = in_force([(row, at) for at, (row, _) in enumerate(entries)], numbers, -1)
    steps, iterations, key = np.empty(len(numbers), np.int64), floats_under(table, ITERATION).copy(), None
    bounds = [0, *(np.flatnonzero(np.diff(chosen)) + 1).tolist(), len(numbers)]
    for start, end in pairwise(bounds):
        rows = slice(start, end)
        if chosen[start] < 0:  # The entry is lost.
            guessed, key = _guess_steps(table[rows], is_foreign=False)
            steps[rows] = as_numpy(guessed)
            continue
        first_row, entry = entries[chosen[start]]
        offsets, key = numbers[rows] - first_row, entry["key"]
        stated = table[key][rows] if key and has_column(table, key) else None
        if stated is not None and _are_all_steps(stated):
            steps[rows] = as_numpy(stated)
        else:
            steps[rows] = steps_after(entry, offsets.tolist(), stated and values_of(stated))
        if entry.get("iteration") is not None:
            iterations[rows] = entry["iteration"] + offsets
    return Axis(pa.array(steps), key, iterations)


def _are_all_steps(column: Any) -> bool:
    """Whether every row has a number that can be its step. Floats can, since RLlib counts in them."""
    if column.type == pa.float64():
        return bool((np.abs(as_numpy(column)) < EXACT_IN_FLOAT).all())
    return bool(column.type == pa.int64() and not column.null_count)


def with_rays_spelling(table: pa.Table, record: Record | None) -> pa.Table:
    """A header may have been retyped in capitals. With a record, only the keys of its axis are known to be Ray's."""
    names = table.schema.names
    known = _RAYS_COUNTERS if record is None else [entry.get("key") or "" for entry in record.of_kind(AXIS)]
    for key in set(known).difference(names, [""]):
        if (given := _in_any_case(key, names)) is not None:
            table = table.rename_columns(names := [key if name == given else name for name in names])
    return table


def _in_any_case(key: str, names: list[str]) -> str | None:
    return key if key in names else next((name for name in names if name.lower() == key), None)


def _guess_steps(table: pa.Table, is_foreign: bool) -> tuple[Any, str | None]:
    """The x axis as the loggers choose it by default, and the key that it follows, or None for row numbers."""
    names = table.schema.names
    keys = [key for key in STEP_KEYS if key in names]
    if keys or not is_foreign:
        return _steps_by(table, keys, None)
    for name in filter(None, (_in_any_case(key, names) for key in FOREIGN_STEP_KEYS)):
        numbers = floats_of(table[name])
        if np.isfinite(numbers).any():
            # An epoch may be a fraction.
            return (as_steps(table[name]), name) if (numbers % 1 > 0).any() else _steps_by(table, [name], name)
    return _steps_by(table, [], None)


def _steps_by(table: pa.Table, keys: list[str], step_key: str | None) -> tuple[Any, str | None]:
    if not keys:
        return pa.array(np.arange(1, table.num_rows + 1)), None
    best = table[keys[0]]
    if best.type == pa.int64() and not best.null_count and (step_key or as_numpy(best).all()):
        return best, keys[0]
    columns = {key: values_of(table[key]) for key in keys}
    key, step, steps = "", 0, []
    for row in range(table.num_rows):
        key, step, _ = next_step({name: column[row] for name, column in columns.items()}.get, step_key, key, step)
        steps.append(step)
    return pa.array(steps, pa.int64()), key or None


def as_steps(column: Any) -> Any | None:
    """Any column as an x axis, or None if it has no number.

    As when logging, a row without a number stays at the step before it, and the axis begins at 0.
    """
    if column.type != pa.int64():
        floats = floats_of(column)
        column = pa.array(floats, mask=~np.isfinite(floats))
    return None if column.null_count == len(column) else pc.fill_null_forward(column).fill_null(0)


def logged_times(table: pa.Table) -> NDArray[np.float64]:
    """The times that the results themselves state, or NaN."""
    times = np.full(table.num_rows, np.nan)
    for key in TIME_KEYS:
        if has_column(table, key):
            times = np.where(np.isnan(times), floats_of(table[key]), times)
    return times
