"""The results of a group's seeds as one table of means."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.seeds import Group
from tune_loggers.analysis.spread import Moments, on_grid
from tune_loggers.core.columns import STEP, TRIAL, column_of, floats_of, numeric_metrics
from tune_loggers.core.names import NOT_PLOTTED
from tune_loggers.core.problems import log
from tune_loggers.reading.selection import Selection


def combine(group: Group, table_at: Callable[[int], pa.Table], selection: Selection) -> pa.Table:
    """A row for each step that any member logged. Nothing is interpolated: the counts tell who took part."""
    grid = np.empty(0, np.int64)
    for index in group.members:
        grid = np.union1d(grid, table_at(index)[STEP].to_numpy())
    moments: dict[str, Moments] = {}
    for index in group.members:
        table = table_at(index)
        for name in metrics_to_sum_up(table, selection):
            placed = on_grid(table[STEP].to_numpy(), floats_of(table[name]), grid)
            moments.setdefault(name, Moments(len(grid))).add(placed)
    if len(group.members) > 1 and moments and all(m.count.max() <= 1 for m in moments.values()):
        log.warning("The trials of %r share no step, so each row has the values of one trial.", group.name)
    columns = {TRIAL: pa.repeat(group.name, len(grid)), STEP: pa.array(grid)}
    for name, moment in moments.items():
        columns[f"{name}/mean"] = pa.array(moment.mean, mask=moment.count < 1)
        columns[f"{name}/std"] = pa.array(moment.std, mask=moment.count < 2)
        columns[f"{name}/count"] = pa.array(moment.count)
    for key in filter(selection.keeps, group.config):
        columns[key] = column_of([group.config[key]] * len(grid))
    return pa.table(columns)


def metrics_to_sum_up(table: pa.Table, selection: Selection) -> list[str]:
    """The numeric metrics, without Ray's bookkeeping unless that was asked for by name."""
    return [name for name in numeric_metrics(table) if name not in NOT_PLOTTED or selection.includes_by_name(name)]
