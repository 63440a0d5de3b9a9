"""Guess the restarts among rows that no run record covers, such as those of Ray's own loggers."""

from __future__ import annotations

import math
from collections.abc import Container

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, floats_under, is_config
from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import ITERATION, SINCE_RESTORE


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
    """Whether anything but their order speaks against restarts at the rows, from the second on, that are marked."""
    if np.isnan(since_restore).all():  # Then a restart must show itself by repeating an iteration.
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
    """An exploit can leave the config as it was, but it carries on from the other trial's clock."""
    known = np.concatenate([[0], clock[:row], started_at[:row]])
    return math.isnan(started_at[row]) or bool(np.isclose(known, started_at[row], rtol=1e-12, atol=1e-9).any())
