"""Each row's step and time, and the restarts among rows that no run record covers, as in Ray's own logs."""

from __future__ import annotations

import math
from collections.abc import Container
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import (
    EXACT_IN_FLOAT,
    STEP,
    WALL_TIME,
    as_numpy,
    floats_of,
    floats_under,
    has_column,
    in_force,
    is_config,
    values_of,
)
from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import ITERATION, SINCE_RESTORE, STEP_KEYS
from tune_loggers.formats.record import AXIS, Record
from tune_loggers.formats.steps import next_step, steps_after

#: The x axis in other tools' files, best first.
FOREIGN_STEP_KEYS = ("global_step", "step", "_step", "time/total_timesteps", "epoch")
#: The columns that may hold a row's time, best first: Ray's, and those of other tools.
TIME_KEYS = ("timestamp", WALL_TIME, "_timestamp", "Wall time")
_RAYS_COUNTERS = (*STEP_KEYS, SINCE_RESTORE)
#: The columns, in lower case, that show the steps and restarts. They are read even if they were not asked for.
COLUMNS_FOR_GUESSES = frozenset({*_RAYS_COUNTERS, *FOREIGN_STEP_KEYS, "time_total_s", "time_this_iter_s"})


class Axis(NamedTuple):
    steps: Any
    #: The key that the last row's step follows, or None for a row number.
    key: str | None
    #: NaN where a row has none.
    iterations: NDArray[np.float64]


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
            guessed, key = guess_steps(table[rows], is_foreign=False)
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
    """Restore the names of Ray's counters if someone has retyped them in capitals. With a record, only its axis."""
    names = table.schema.names
    known = _RAYS_COUNTERS if record is None else [entry.get("key") or "" for entry in record.of_kind(AXIS)]
    for key in set(known).difference(names, [""]):
        if (given := _in_any_case(key, names)) is not None:
            table = table.rename_columns(names := [key if name == given else name for name in names])
    return table


def _in_any_case(key: str, names: list[str]) -> str | None:
    return key if key in names else next((name for name in names if name.lower() == key), None)


def guess_steps(table: pa.Table, is_foreign: bool) -> tuple[Any, str | None]:
    """For rows without a record: the steps that the loggers would give them, and their key or None for row numbers."""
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


def guess_current_rows(
    table: pa.Table, unrecorded: NDArray[np.bool_], under_pbt: bool, exploits: Container[int], warn: Warn
) -> NDArray[np.bool_] | None:
    """A mask of the rows that no restart among the ``unrecorded`` rows has superseded, or None for all.

    A restart at iteration n supersedes the rows from n on that lead up to it under the same config.
    """
    names = table.schema.names
    if ITERATION not in names and SINCE_RESTORE not in names:
        return None
    progress = floats_under(table, ITERATION if ITERATION in names else STEP)
    since_restore = floats_under(table, SINCE_RESTORE)
    rows = np.flatnonzero(~np.isnan(progress))
    before, after = rows[:-1], rows[1:]
    # Without Ray's counter, only going backwards shows a restart: several results may share an iteration.
    restarted = np.where(
        np.isnan(since_restore[after]),
        progress[after] < progress[before],
        (progress[after] <= progress[before]) & (since_restore[after] <= np.fmax(since_restore[before], 1)),
    )
    restarted &= unrecorded[after]
    restarts = set(after[restarted].tolist())
    if not restarts:
        return None
    if _is_shuffled(progress[rows], since_restore[rows], restarted):
        warn("seems to have been sorted, so no row is superseded and its last row may not be the latest")
        return None

    keep = np.ones(table.num_rows, bool)
    new_config = config_changes(table)
    clock = floats_under(table, "time_total_s")
    started_at = clock - floats_under(table, "time_this_iter_s")
    line: list[int] = []  # the kept rows since the last change of config
    for row in range(table.num_rows):
        is_exploit = row in restarts and (
            progress[row] in exploits or (under_pbt and not _own_checkpoint(started_at, clock, row))
        )
        if new_config[row] or is_exploit:
            line.clear()
        elif row in restarts:
            while line and progress[line[-1]] >= progress[row]:
                keep[line.pop()] = False
        if not math.isnan(progress[row]):
            line.append(row)
    return keep


def _is_shuffled(
    progress: NDArray[np.float64], since_restore: NDArray[np.float64], restarted: NDArray[np.bool_]
) -> bool:
    """Whether the counters go back because someone sorted the rows. ``restarted`` begins at the second row."""
    if np.isnan(since_restore).all():  # Without Ray's counter, a real restart must repeat an iteration.
        _, first_rows = np.unique(progress, return_index=True)
        return bool(np.isin(restarted.nonzero()[0] + 1, first_rows).any())
    # A real restart counts from 1 again, and repeats an iteration or at least begins from another one.
    began_at = np.unique(progress - since_restore)  # All NaNs count as one.
    if len(np.unique(progress)) == len(progress) and len(began_at) == 1:
        return True
    if ((np.diff(progress) < 0) & (np.diff(since_restore) > 0) & ~restarted).any():
        return True
    # With some slack, since a restart's first row may be damaged, and a user may log only every nth result.
    return bool((since_restore[1:][restarted] > 2 * np.fmax(np.fmin.reduce(since_restore), 1)).any())


def config_changes(table: pa.Table) -> NDArray[np.bool_]:
    """For each row, whether its config differs from that of the row before."""
    changes = np.zeros(table.num_rows, bool)
    for name in filter(is_config, table.schema.names):
        if table[name].type != pa.null():
            chunks = table[name].dictionary_encode().chunks  # They share one dictionary.
            codes = np.concatenate([chunk.indices.fill_null(-1).to_numpy() for chunk in chunks])
            changes[1:] |= codes[1:] != codes[:-1]
    return changes


def _own_checkpoint(started_at: NDArray[np.float64], clock: NDArray[np.float64], row: int) -> bool:
    """Whether a restart goes on from this trial's own ``time_total_s``. A PBT exploit goes on from the donor's."""
    known = np.concatenate([[0], clock[:row], started_at[:row]])
    return math.isnan(started_at[row]) or bool(np.isclose(known, started_at[row], rtol=1e-12, atol=1e-9).any())
