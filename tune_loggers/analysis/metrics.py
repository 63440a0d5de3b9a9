"""What a sweep has logged."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tune_loggers.core.columns import MIXED, floats_of, is_metric, table_of
from tune_loggers.reading.trial import Trial

_KINDS = {pa.int64(): "number", pa.float64(): "number", pa.bool_(): "flag", pa.string(): "text", MIXED: "mixed"}


@dataclass
class _Tally:
    kinds: set[str] = field(default_factory=set)
    trials: int = 0
    results: int = 0
    lowest: float = np.nan
    highest: float = np.nan


def metrics_table(trials: Iterable[Trial], wants: Callable[[str], bool]) -> pa.Table:
    """A row for each metric, by name."""
    tallies: dict[str, _Tally] = {}
    for trial in trials:
        for name, column in zip(trial.table.column_names, trial.table.columns, strict=True):
            if column.null_count == len(column) or not (is_metric(name) and wants(name)):
                continue
            tally = tallies.setdefault(name, _Tally())
            tally.kinds.add(_KINDS.get(column.type, "mixed"))
            tally.trials += 1
            tally.results += len(column) - column.null_count
            if column.type not in (pa.string(), pa.bool_()):
                values = floats_of(column)
                tally.lowest = float(np.fmin.reduce(values, initial=tally.lowest))
                tally.highest = float(np.fmax.reduce(values, initial=tally.highest))
    rows = []
    for name, tally in sorted(tallies.items()):
        kind = next(iter(tally.kinds)) if len(tally.kinds) == 1 else "mixed"
        extremes = (tally.lowest, tally.highest) if kind in ("number", "mixed") else (None, None)
        rows.append((name, kind, tally.trials, tally.results, *extremes))
    names = ("metric", "type", "trials", "results", "min", "max")
    return table_of(zip(names, row, strict=True) for row in rows) if rows else pa.table({name: [] for name in names})
