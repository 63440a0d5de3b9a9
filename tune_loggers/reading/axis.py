"""The ``step`` and ``wall_time`` of each row."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import EXACT_IN_FLOAT, floats_of, floats_under, has_column, in_force, values_of
from tune_loggers.core.names import ITERATION
from tune_loggers.formats.axis import steps_after
from tune_loggers.formats.record import AXIS, Record
from tune_loggers.reading.inference import guess_steps
from tune_loggers.reading.request import TIME_KEYS


class Axis(NamedTuple):
    steps: Any
    #: The key that the last row's step follows, or None for a row number.
    key: str | None
    #: NaN where a row has none.
    iterations: NDArray[np.float64]


def guessed_axis(table: pa.Table, is_foreign: bool) -> Axis:
    """For rows that no run record covers."""
    return Axis(*guess_steps(table, is_foreign), floats_under(table, ITERATION))


def recorded_axis(table: pa.Table, numbers: NDArray[np.int64], record: Record, file: str) -> Axis:
    """The steps that the logger gave these rows of ``file``, from the record's entries about the axis."""
    entries = record.about(file, AXIS)
    chosen = in_force([(row, at) for at, (row, _) in enumerate(entries)], numbers, -1)
    steps, iterations, key = np.empty(len(numbers), np.int64), floats_under(table, ITERATION).copy(), None
    bounds = [0, *(np.flatnonzero(np.diff(chosen)) + 1).tolist(), len(numbers)]
    for start, end in pairwise(bounds):
        rows = slice(start, end)
        if chosen[start] < 0:  # The entry is lost.
            guessed, key = guess_steps(table[rows], is_foreign=False)
            steps[rows] = guessed.to_numpy()
            continue
        first_row, entry = entries[chosen[start]]
        offsets, key = numbers[rows] - first_row, entry["key"]
        stated = table[key][rows] if key and has_column(table, key) else None
        if stated is not None and _are_all_steps(stated):
            steps[rows] = stated.to_numpy()
        else:
            steps[rows] = steps_after(entry, offsets.tolist(), stated and values_of(stated))
        if entry.get("iteration") is not None:
            iterations[rows] = entry["iteration"] + offsets
    return Axis(pa.array(steps), key, iterations)


def _are_all_steps(column: Any) -> bool:
    """Whether every row has a number that can be its step. Floats can, since RLlib counts in them."""
    if column.type == pa.float64():
        return bool((np.abs(column.to_numpy()) < EXACT_IN_FLOAT).all())
    return bool(column.type == pa.int64() and not column.null_count)


def logged_times(table: pa.Table) -> NDArray[np.float64]:
    """The times that the results themselves state, or NaN."""
    times = np.full(table.num_rows, np.nan)
    for key in TIME_KEYS:
        if has_column(table, key):
            times = np.where(np.isnan(times), floats_of(table[key]), times)
    return times
