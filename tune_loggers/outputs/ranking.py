"""What won and why, as DataFrames: the leaderboard, the parameters' importance, and the winner's lineage."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tune_loggers.analysis.lineage import RowRange, find_trial, joined, read_family, rows_until
from tune_loggers.analysis.scores import Direction, Metrics, Modes
from tune_loggers.analysis.seeds import Over
from tune_loggers.analysis.sweep import Sweep, read_sweep
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import to_dataframe
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.outputs.destination import Output
from tune_loggers.reading.search import Paths
from tune_loggers.reading.selection import Selection
from tune_loggers.storage.paths import StrPath

if TYPE_CHECKING:
    import pandas as pd


def summarize_results(
    path: Paths,
    metric: Metrics | None = None,
    mode: Modes | None = None,
    output: StrPath | None = None,
    *,
    over: Over = None,
    by: str | None = None,
    rank_by: str = "best",
    at: float | None = None,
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
    """One row per trial, best first: its values, status, checkpoint, flags, and the config that varies.

    ``attrs`` has the ``verdict``; ``clear``, whether the leader is clearly ahead of all; the ``contenders`` that
    cannot be told from it, itself first; the ``caveats``; the ``winner_interval``, or None; and the ``metric`` and
    ``mode``.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to rank by, or a list of it and others to show beside it. By default, the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better. With one for each metric, ``pareto`` marks the rows
            that no other beats in all of them.
        output: Also write the table to this ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file.
        over: Give one row to the trials that differ only in this config key, or these keys: the mean, standard
            deviation and 95% interval of their own values, their ``count``, and how many ``failed``.
        by: ``"sweep"`` never combines trials of different sweeps.
        rank_by: ``"best"``; ``"last"``; the mean of the last N values, as in ``"last:5"``; ``"auc"``, the mean of
            the curve over the steps that all trials share; or ``"reach:VALUE"``, the first step with that value.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        top: Keep only this many rows.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        all_rows: Count the rows that a restore superseded too.
        step_key: The column that ``best_step`` is of, instead of the automatic axis.
        separator: Between the cells of a CSV; ``"tab"`` for a tab.
        decimal_comma: Write ``0,5`` in a CSV, whose separator then defaults to ``;``.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of naming it in a caveat.
        progress: Show a progress bar, if standard error is a terminal.
    """
    if top is not None and (type(top) is not int or top < 1):
        raise ValueError(f"'top' must be a whole number above 0, not {top!r}.")
    target = None if output is None else Output(output, separator, decimal_comma, force)
    choosing: dict[str, Any] = {"where": where, "at": at, "all_rows": all_rows, "step_key": step_key}
    reading: dict[str, Any] = {"filesystem": filesystem, "strict": strict, "progress": progress}
    sweep = read_sweep(path, metric, mode, over=over, by=by, rank_by=rank_by, **choosing, **reading)
    if target is not None:
        write_leaderboard(sweep, target, top)
    return leaderboard_frame(sweep, top)


def leaderboard_frame(sweep: Sweep, top: int | None) -> pd.DataFrame:
    frame: pd.DataFrame = to_dataframe(sweep.board.table(top))
    frame.attrs.update(sweep.answer())
    return frame


def write_leaderboard(sweep: Sweep, target: Output, top: int | None) -> None:
    table = with_metric_named(sweep, top)
    target.write(table.schema, [table], "summary", remarks=sweep.remarks())


def with_metric_named(sweep: Sweep, top: int | None = None) -> pa.Table:
    """A file has nowhere but a column to say what its figures are of."""
    table = sweep.board.table(top)
    return table.append_column("metric", pa.repeat(sweep.criterion.metric, table.num_rows))


def parameter_importance(
    path: Paths,
    metric: str | None = None,
    mode: Direction | None = None,
    *,
    over: Over = None,
    rank_by: str = "best",
    at: float | None = None,
    where: Where = None,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row for each config key that varies, the most important first. It needs the ``report`` extra.

    ``importance`` is the share, from 0 to 1, of the differences between the trials' ranks that a forest cannot
    predict without the ``parameter``. Trust it only where ``evident`` is true: by a permutation test, that
    happens for any parameter in fewer than 5% of sweeps in which none matters. ``attrs["verdict"]`` also says
    which parameter predicts divergence or failure, ``attrs["caveats"]`` what was left out, and
    ``attrs["tested"]`` whether the test could be run.

    Args:
        path: An experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to explain. By default, the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        over: Config keys that are no hyperparameters. One that is called a seed need not be named.
        rank_by: Each trial's value, as in `summarize_results`.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    reading: dict[str, Any] = {"where": where, "filesystem": filesystem, "strict": strict, "progress": progress}
    sweep = read_sweep(path, metric, mode, over=over, rank_by=rank_by, at=at, **reading)
    table, verdict, notes, is_tested = sweep.importance
    for note in notes:
        log.warning("%s", note)
    frame: pd.DataFrame = to_dataframe(table)
    frame.attrs.update(metric=sweep.criterion.metric, mode=sweep.criterion.mode, verdict=verdict, caveats=notes)
    frame.attrs.update(tested=is_tested)
    return frame


def read_lineage(
    path: Paths,
    trial: str | None = None,
    *,
    metric: str | None = None,
    mode: Direction | None = None,
    rank_by: str = "best",
    at: float | None = None,
    where: Where = None,
    include: Globs = None,
    step_key: str | None = None,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """The results that really led to a trial's weights, oldest first, with the columns of `read_results`.

    Under PBT they come from each trial whose checkpoint was handed down, and ``trial`` says which. So their
    ``config/...`` is the schedule that the weights were trained with.

    Args:
        path: The experiment, or any tree that holds it, local or a URI, or a list of those.
        trial: The trial's name, its id, or a part of its name that no other has. By default the winner, and under
            PBT up to the checkpoint that `summarize_results` names.
        metric: The metric that decides the winner. By default, the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        rank_by: What makes the winner, as in `summarize_results`.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        where: Choose among the trials that meet this condition, or all of a list. Their donors need not.
        include: Globs on the names of the columns to keep, as in `read_results`.
        step_key: The column to use as ``step``, instead of the automatic axis.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    selection = Selection(include, None)
    reading = {"step_key": step_key, "filesystem": filesystem, "strict": strict, "progress": progress}
    ranges, _ = trace(path, trial, metric, mode, selection, rank_by=rank_by, at=at, where=where, **reading)
    frame: pd.DataFrame = to_dataframe(selection.apply(joined(ranges)))
    return frame


def trace(
    path: Paths, trial: str | None, metric: str | None, mode: Direction | None, selection: Selection, **reading: Any
) -> tuple[list[RowRange], TrialReader]:
    """The lineage, and the reader of all trials."""
    with TrialReader(path, metric, mode, goal="required" if trial is None else "optional", **reading) as reader:
        reader.read()
        reader.require_metrics()
        selection.check(reader.files.column_names)
        family = read_family(reader, selection.keeps)
        if trial is not None:
            name = find_trial(str(trial), reader.trials).name
            ranges = family.lineage(name, rows_until(family.trials[name], reader.at))
        elif not (ranges := (sweep := Sweep(reader)).winning_lineage(family)):
            raise ValueError(sweep.verdict.text)
        for note in family.notes:
            log.warning("%s", note)
    return ranges, reader
