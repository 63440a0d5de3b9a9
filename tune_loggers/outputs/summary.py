"""The leaderboard, as a DataFrame or a file."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tune_loggers.analysis.curves import Direction, Over, collect_curves
from tune_loggers.analysis.leaderboard import leaderboard
from tune_loggers.core.columns import to_dataframe
from tune_loggers.outputs.destination import Output
from tune_loggers.reading.results import each_trial
from tune_loggers.reading.runs import Paths
from tune_loggers.storage.paths import StrPath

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
    table = leaderboard(collect_curves(each_trial(path, all_rows, progress), metric, mode), mode, over)
    if target is not None:
        target.write(table.schema, [table], sheet="summary")
    frame: pd.DataFrame = to_dataframe(table)
    return frame
