"""The leaderboard, as a DataFrame or a file."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tune_loggers.analysis.curves import Criterion, Direction, Metrics
from tune_loggers.analysis.leaderboard import Leaderboard
from tune_loggers.analysis.seeds import Grouping, Over
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import to_dataframe
from tune_loggers.outputs.destination import Output
from tune_loggers.reading.search import Paths
from tune_loggers.storage.paths import StrPath

if TYPE_CHECKING:
    import pandas as pd


def summarize_results(
    path: Paths,
    metric: Metrics,
    mode: Direction,
    output: StrPath | None = None,
    *,
    over: Over = None,
    by: str | None = None,
    rank_by: str = "best",
    top: int | None = None,
    where: Where = None,
    all_rows: bool = False,
    step_key: str | None = None,
    separator: str | None = None,
    decimal_comma: bool = False,
    force: bool = False,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row per trial, best first: ``best``, ``best_step``, ``last``, ``status``, ``checkpoint``, varying config.

    Failed trials come after all others that have a value. ``attrs["metric"]`` names the metric, and with
    ``over``, ``attrs["verdict"]`` says whether the leader can be told from the next.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to rank by, or a list of it and others to show beside it.
        mode: ``"min"`` or ``"max"``, whichever is better.
        output: Also write the table to this ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file.
        over: Give one row to the trials that differ only in this config key, or these keys: the mean, standard
            deviation and 95% interval of their own values, their ``count``, and how many ``failed``.
        by: ``"sweep"`` never combines trials of different sweeps.
        rank_by: ``"best"``, ``"last"``, or the mean of the last N values, as in ``"last:5"``.
        top: Keep only this many rows.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        all_rows: Count the rows that a restore superseded too.
        step_key: The column that ``best_step`` is of, instead of the automatic axis.
        separator: Between the cells of a CSV; ``"tab"`` for a tab.
        decimal_comma: Write ``0,5`` in a CSV, whose separator then defaults to ``;``.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read, instead of leaving it unranked with a warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    target = None if output is None else Output(output, separator, decimal_comma, force)
    criterion = Criterion.for_ranking(metric, mode, rank_by)
    board = read_leaderboard(
        path,
        criterion,
        Grouping(over, by),
        top,
        where=where,
        all_rows=all_rows,
        step_key=step_key,
        filesystem=filesystem,
        strict=strict,
        progress=progress,
    )
    if target is not None:
        table = with_metric_named(board)
        target.write(table.schema, [table], sheet="summary")
    frame: pd.DataFrame = to_dataframe(board.table())
    frame.attrs.update(metric=criterion.metric, verdict=board.verdict)
    return frame


def read_leaderboard(
    path: Paths, criterion: Criterion, grouping: Grouping, top: int | None, **reading: Any
) -> Leaderboard:
    with Survey(path, criterion.wants, **reading) as survey:
        board = Leaderboard(criterion.collect(survey), criterion, grouping, top)
    return board


def with_metric_named(board: Leaderboard) -> pa.Table:
    """A file has nowhere but a column to say what its figures are of."""
    table = board.table()
    return table.append_column("metric", pa.repeat(board.criterion.metric, table.num_rows))
