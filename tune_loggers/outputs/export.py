"""Export a sweep of any size, holding only a few trials in memory at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tune_loggers.analysis.combining import combine, metrics_to_sum_up
from tune_loggers.analysis.curves import Criterion, Direction, Metrics
from tune_loggers.analysis.leaderboard import Leaderboard
from tune_loggers.analysis.seeds import Grouping, Over, varying_keys
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import STEP, TRIAL, conform, is_config, values_of
from tune_loggers.core.options import Globs
from tune_loggers.outputs.destination import Output
from tune_loggers.outputs.sheets import chart_of, overview, without_results
from tune_loggers.outputs.spool import Spool
from tune_loggers.outputs.summary import with_metric_named
from tune_loggers.outputs.to_xlsx import Front
from tune_loggers.reading.progress import with_progress
from tune_loggers.reading.search import Paths
from tune_loggers.reading.selection import Selection
from tune_loggers.reading.statuses import TrialInfo
from tune_loggers.storage.paths import StrPath


def export_results(
    path: Paths,
    output: StrPath | None = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    varying_config: bool = False,
    where: Where = None,
    all_rows: bool = False,
    step_key: str | None = None,
    wall_time: bool = False,
    over: Over = None,
    by: str | None = None,
    metric: Metrics | None = None,
    mode: Direction | None = None,
    rank_by: str = "best",
    separator: str | None = None,
    decimal_comma: bool = False,
    force: bool = False,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> None:
    """Write the table of `read_results` to a file.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        output: A ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file. Without it, CSV goes to standard output.
        include: Globs on the names of the columns to keep, as in `read_results`.
        exclude: Globs on the names of columns to leave out.
        varying_config: Keep only the config columns that are not the same in every row.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        all_rows: Keep the rows that a restore superseded.
        step_key: The column to use as ``step``, instead of the automatic axis.
        wall_time: Add a ``wall_time`` column: when each row was logged, in seconds since 1970.
        over: Combine, at each step, the trials that differ only in this config key, or these keys.
        by: ``"sweep"`` never combines trials of different sweeps.
        metric: In a workbook, chart this metric and put its column first. Of a list, the first is charted.
        mode: ``"min"`` or ``"max"``: make the workbook's summary a leaderboard by ``metric``.
        rank_by: For that leaderboard: ``"best"``, ``"last"``, or the mean of the last N, as in ``"last:5"``.
        separator: Between the cells of a CSV; ``"tab"`` for a tab.
        decimal_comma: Write ``0,5`` in a CSV, whose separator then defaults to ``;``.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read, instead of leaving it out with a warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    target = Output(output, separator, decimal_comma, force)
    is_workbook = target.ending == ".xlsx"
    if (metric or mode) and not (is_workbook and metric):
        raise ValueError("--metric, and --mode with it, are for .xlsx files; to choose columns, use --include.")
    selection, grouping = Selection(include, exclude, wall_time), Grouping(over, by)
    criterion = Criterion(metric, mode, rank_by) if metric else None
    metrics = criterion.metrics if criterion else []
    survey = Survey(
        path,
        lambda name: name in metrics or selection.keeps(name),
        where=where,
        all_rows=all_rows,
        step_key=step_key,
        wall_time=wall_time,
        filesystem=filesystem,
        strict=strict,
        progress=progress,
    )
    standings, last_values = [], {}
    # Beside the output, since the temporary directory may be in memory.
    with survey, tempfile.TemporaryFile(dir=target.file.folder if target.file else None) as scratch:
        spool = Spool(scratch, notes_config=varying_config or bool(criterion))
        for info, trial in survey:
            if trial:
                spool.add(table := selection.apply(trial))
                last_values[info.name] = _last_values(table, selection) if is_workbook and not mode else {}
            if criterion:
                standings.append(criterion.standing(info, trial))
        survey.require_results()
        selection.check(survey.reader.column_names)
        if grouping:
            spool = _combined(spool, survey.trials, grouping, selection, progress)
        front = None
        if criterion:
            standings = criterion.checked(standings, survey)
        if criterion and mode:
            summary = with_metric_named(Leaderboard(standings, criterion, grouping))
        elif is_workbook:
            summary = overview(survey.trials, last_values, metrics, selection)
        if is_workbook:
            chart = chart_of(standings, criterion, grouping) if criterion else None
            front = Front(summary, without_results(survey.trials), chart)
        schema = _arranged(spool, metrics, varying_config)
        tables = (conform(spool[index], schema) for index in with_progress(range(len(spool)), "Writing", progress))
        target.write(schema, tables, "results", front)
        survey.name_those_without_results()


def _arranged(spool: Spool, metrics: Sequence[str], varying_config: bool) -> pa.Schema:
    """The chosen metrics come first, if there are any, and then the config that varies."""
    varying = {*varying_keys(spool.configs), *spool.changing}
    first = [TRIAL, STEP, *(name + end for name in metrics for end in ("", "/mean", "/std", "/count"))]
    fields = [f for f in spool.union.schema() if f.name in varying or not (varying_config and is_config(f.name))]
    if metrics:
        fields.sort(key=lambda f: first.index(f.name) if f.name in first else len(first) + (f.name not in varying))
    return pa.schema(fields)


def _combined(
    spool: Spool, trials: Sequence[TrialInfo], grouping: Grouping, selection: Selection, progress: bool
) -> Spool:
    """``trials`` begins with those that have results, in the spool's order."""
    groups = Spool(spool.file, spool.notes_config)
    for group in with_progress(grouping.groups(trials), "Combining", progress):
        if members := [index for index in group.members if trials[index].results and trials[index].is_sound]:
            groups.add(combine(replace(group, members=members), spool.__getitem__, selection))
    if not len(groups):
        raise ValueError("Every trial has failed, so there is nothing to combine; leave out --over.")
    return groups


def _last_values(table: pa.Table, selection: Selection) -> dict[str, Any]:
    logged = {name: table[name].drop_null() for name in metrics_to_sum_up(table, selection)}
    return {name: values_of(column[-1:])[0] for name, column in logged.items() if len(column)}
