"""The leaderboard."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tune_loggers.core.files import StrPath
from tune_loggers.reading.columns import TRIAL, column_of, floats_of, table_of, to_dataframe
from tune_loggers.reading.curves import Curve, Direction, Moments, Over, collect_curves, group_curves, varying_keys
from tune_loggers.reading.output import Output
from tune_loggers.reading.results import read_trials
from tune_loggers.reading.runs import Paths

if TYPE_CHECKING:
    import pandas as pd


def summarize_results(
    path: Paths,
    metric: str,
    mode: Direction,
    output: StrPath | None = None,
    *,
    over: Over = None,
    all_rows: bool = False,
    separator: str | None = None,
    decimal_comma: bool = False,
    force: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row per trial, best first: ``best``, ``best_step``, ``last``, and the config keys that vary.

    With ``over``, trials that differ only in that config key share a row, with the mean and standard
    deviation of their own best and last values, and their count. ``output`` also writes the table,
    as in `export_results`.
    """
    if mode is None:
        raise ValueError("'mode' must be 'min' or 'max'.")
    target = None if output is None else Output(output, separator, decimal_comma, force)
    table = leaderboard(collect_curves(read_trials(path, all_rows, progress), metric, mode), mode, over)
    if target is not None:
        target.write(table.schema, [table], sheet="summary")
    frame: pd.DataFrame = to_dataframe(table)
    return frame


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
