"""Trials, or groups of them, ranked by one metric."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from tune_loggers.analysis.curves import Curve, Direction, Moments, Over, group_curves, varying_keys
from tune_loggers.core.columns import TRIAL, column_of, floats_of, table_of


def leaderboard(curves: Sequence[Curve], mode: Direction, over: Over) -> pa.Table:
    if over:
        groups = group_curves(curves, over)
        configs = [group.config for group in groups]
        rows = [{TRIAL: group.name, **_combined([curves[index] for index in group.members])} for group in groups]
    else:
        configs = [curve.best_config or curve.first_config for curve in curves]
        rows = [{TRIAL: c.name, "best": c.best, "best_step": c.best_step, "last": c.last} for c in curves]
    keys = varying_keys(configs)
    rows = [row | {key: config.get(key) for key in keys} for row, config in zip(rows, configs, strict=True)]
    rows.sort(key=lambda row: rank(row["best/mean" if over else "best"], mode))
    return table_of(row.items() for row in rows)


def rank(value: Any, mode: Direction) -> tuple[bool, Any]:
    """A sort key that puts the best first, and gaps and NaN last."""
    if value is None or value != value:  # noqa: PLR0124
        return True, 0
    return False, value if mode == "min" else -value


def _combined(curves: Sequence[Curve]) -> dict[str, Any]:
    moments = Moments(3)
    for curve in curves:
        moments.add(floats_of(column_of([curve.best, curve.best_step, curve.last])))
    (best, step, last), (best_std, _, last_std) = moments.mean.tolist(), moments.std.tolist()
    cells = {"best/mean": best, "best/std": best_std, "best_step/mean": step, "last/mean": last, "last/std": last_std}
    if moments.count[2] < moments.count[0]:  # A trial ended in NaN, which a mean of the others would hide.
        cells["last/mean"] = cells["last/std"] = math.nan
    return {**cells, "count": int(moments.count[0])}
