"""Guess the steps and restarts of rows that no run record covers, such as those of Ray's own loggers."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, floats_of, floats_under, is_config, values_of
from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import ITERATION, SINCE_RESTORE, STEP_KEYS
from tune_loggers.core.steps import next_step
from tune_loggers.formats.record import AXIS, Record

#: The x axis in other tools' files, best first.
_FOREIGN_STEP_KEYS = ("global_step", "step", "time/total_timesteps", "epoch")
_RAYS_COUNTERS = (*STEP_KEYS, SINCE_RESTORE)
#: In lower case. They are read whether or not they are wanted.
COLUMNS_FOR_GUESSES = frozenset({*_RAYS_COUNTERS, *_FOREIGN_STEP_KEYS, "time_total_s", "time_this_iter_s"})


def with_rays_spelling(table: pa.Table, record: Record | None) -> pa.Table:
    """A header may have been retyped in capitals. With a record, only the keys of its axis are known to be Ray's."""
    names = table.column_names
    known = _RAYS_COUNTERS if record is None else [entry.get("key") or "" for entry in record.of_kind(AXIS)]
    for key in set(known).difference(names, [""]):
        if (given := _in_any_case(key, names)) is not None:
            table = table.rename_columns(names := [key if name == given else name for name in names])
    return table


def _in_any_case(key: str, names: list[str]) -> str | None:
    return key if key in names else next((name for name in names if name.lower() == key), None)


def guess_steps(table: pa.Table, is_foreign: bool) -> tuple[Any, str | None]:
    """The x axis as the loggers choose it by default, and the key that it follows, or None for row numbers."""
    names = table.column_names
    keys = [key for key in STEP_KEYS if key in names]
    if keys or not is_foreign:
        return _steps_by(table, keys, None)
    for name in filter(None, (_in_any_case(key, names) for key in _FOREIGN_STEP_KEYS)):
        numbers = floats_of(table[name])
        if np.isfinite(numbers).any():
            # An epoch may be a fraction.
            return (as_steps(table[name]), name) if (numbers % 1 > 0).any() else _steps_by(table, [name], name)
    return _steps_by(table, [], None)


def _steps_by(table: pa.Table, keys: list[str], step_key: str | None) -> tuple[Any, str | None]:
    if not keys:
        return pa.array(np.arange(1, table.num_rows + 1)), None
    best = table[keys[0]]
    if best.type == pa.int64() and not best.null_count and (step_key or best.to_numpy().all()):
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


def guess_current_rows(
    table: pa.Table, unrecorded: NDArray[np.bool_], under_pbt: bool, exploits: Container[int], warn: Warn
) -> NDArray[np.bool_] | None:
    """A mask of the rows that no restart among the ``unrecorded`` rows has superseded, or None for all.

    A restart at iteration n supersedes the rows from n on that lead up to it under the same config.
    """
    names = table.column_names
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
    if _is_shuffled(progress[rows], since_restore[rows], since_restore[after[restarted]]):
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
    progress: NDArray[np.float64], since_restore: NDArray[np.float64], at_restarts: NDArray[np.float64]
) -> bool:
    """A real restart counts from 1 again, and repeats an iteration or at least begins from another one."""
    began_at = np.unique(progress - since_restore)  # All NaNs count as one.
    if len(np.unique(progress)) == len(progress) and len(began_at) == 1:
        return True
    # With some slack, since a restart's first row may be damaged, and a user may log only every nth result.
    return bool((at_restarts > 2 * np.fmax(np.fmin.reduce(since_restore), 1)).any())


def config_changes(table: pa.Table) -> NDArray[np.bool_]:
    """For each row, whether its config differs from that of the row before."""
    changes = np.zeros(table.num_rows, bool)
    for name in filter(is_config, table.column_names):
        if table[name].type != pa.null():
            codes = table[name].combine_chunks().dictionary_encode().indices.fill_null(-1).to_numpy()
            changes[1:] |= codes[1:] != codes[:-1]
    return changes


def _own_checkpoint(started_at: NDArray[np.float64], clock: NDArray[np.float64], row: int) -> bool:
    """An exploit can leave the config as it was, but it carries on from the other trial's clock."""
    known = np.concatenate([[0], clock[:row], started_at[:row]])
    return math.isnan(started_at[row]) or bool(np.isclose(known, started_at[row], rtol=1e-12, atol=1e-9).any())
