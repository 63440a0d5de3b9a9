"""What a sweep has logged."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.names import prominence
from tune_loggers.core.columns import MIXED, floats_of, is_metric, table_of
from tune_loggers.reading.trial import Trial

_KINDS = {pa.int64(): "number", pa.float64(): "number", pa.bool_(): "flag", MIXED: "mixed"}
_REFERENCE = re.compile(r"<array \w+ ([\dx]+) \w+>")
_PICTURE = re.compile(r"<PIL\.|<Figure |Figure\(\d")
_CHANNELS = (1, 3, 4)


@dataclass
class _Counts:
    kinds: set[str] = field(default_factory=set)
    trials: int = 0
    results: int = 0
    lowest: float = np.nan
    highest: float = np.nan


def metrics_table(trials: Iterable[Trial], wants: Callable[[str], bool]) -> pa.Table:
    """A row for each metric: returns and losses first, and bookkeeping last."""
    by_metric: dict[str, _Counts] = {}
    for trial in trials:
        for name, column in zip(trial.table.column_names, trial.table.columns, strict=True):
            if column.null_count == len(column) or not (is_metric(name) and wants(name)):
                continue
            counts = by_metric.setdefault(name, _Counts())
            is_text = column.type == pa.string()
            counts.kinds.add(
                _kind_of_text(column.drop_null()[-1].as_py()) if is_text else _KINDS.get(column.type, "mixed")
            )
            counts.trials += 1
            counts.results += len(column) - column.null_count
            if column.type not in (pa.string(), pa.bool_()):
                values = floats_of(column)
                counts.lowest = float(np.fmin.reduce(values, initial=counts.lowest))
                counts.highest = float(np.fmax.reduce(values, initial=counts.highest))
    rows = []
    for name, counts in sorted(by_metric.items(), key=lambda item: (*prominence(item[0]), item[0])):
        kind = next(iter(counts.kinds)) if len(counts.kinds) == 1 else "mixed"
        extremes = (counts.lowest, counts.highest) if kind in ("number", "mixed") else (None, None)
        rows.append((name, kind, counts.trials, counts.results, *extremes))
    names = ("metric", "type", "trials", "results", "min", "max")
    return table_of(zip(names, row, strict=True) for row in rows) if rows else pa.table({name: [] for name in names})


def _kind_of_text(text: str) -> str:
    """Arrays and pictures are text in a table: JSON, a reference, or a description."""
    shape: Any = ()
    if reference := _REFERENCE.fullmatch(text):
        shape = list(map(int, reference[1].split("x")))
    elif _PICTURE.match(text):
        return "image"
    elif text.startswith("["):
        try:
            shape = np.array(json.loads(text), float).shape
        except (ValueError, TypeError) as error:
            return "text" if isinstance(error, json.JSONDecodeError) else "list"
    has_channels = 3 <= len(shape) <= 5 and (shape[-1] in _CHANNELS or shape[-3] in _CHANNELS)
    return ("image", "images", "video")[len(shape) - 3] if has_channels else "array" if shape else "text"
