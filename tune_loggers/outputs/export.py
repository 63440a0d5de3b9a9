"""Export a sweep of any size, holding only a few trials in memory at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.curves import (
    Config,
    Curves,
    Direction,
    Group,
    Moments,
    Over,
    config_at,
    group_over,
    on_grid,
    varying_keys,
)
from tune_loggers.analysis.leaderboard import leaderboard
from tune_loggers.analysis.lines import lines_of
from tune_loggers.core.columns import (
    STEP,
    TRIAL,
    Union,
    column_of,
    conform,
    floats_of,
    is_metric,
    table_of,
    values_of,
)
from tune_loggers.core.names import NOT_PLOTTED
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.outputs.destination import Output
from tune_loggers.reading.results import Selection, each_trial, with_progress
from tune_loggers.reading.runs import Paths
from tune_loggers.storage.paths import StrPath


def export_results(
    path: Paths,
    output: StrPath | None = None,
    *,
    include: Globs = None,
    exclude: Globs = None,
    all_rows: bool = False,
    over: Over = None,
    metric: str | None = None,
    mode: Direction | None = None,
    separator: str | None = None,
    decimal_comma: bool = False,
    force: bool = False,
    progress: bool = False,
) -> None:
    """Write the table of `read_results` to a ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file.

    Without ``output``, CSV goes to standard output. With ``over``, trials that differ only in that
    config key are combined at each step. In a workbook, ``metric`` adds a chart, and ``mode`` makes
    the summary sheet a leaderboard. An existing file is replaced only with ``force``.
    """
    target = Output(output, separator, decimal_comma, force)
    is_workbook = target.ending == ".xlsx"
    if (metric or mode) and not (is_workbook and metric):
        raise ValueError("--metric, and --mode with it, are for .xlsx files; to choose columns, use --include.")
    selection = Selection(include, exclude)
    curves = Curves(metric, mode) if metric else None
    configs: list[Config] = []
    parts = []
    last_rows = []
    # Beside the output, since the temporary directory may be in memory.
    with tempfile.TemporaryFile(dir=target.file.folder if target.file else None) as scratch:
        spool = _Spool(scratch)
        for trial in each_trial(path, all_rows, progress):
            spool.add(table := selection.apply(trial))
            if over or is_workbook:
                configs.append(config_at(trial.table, 0))
                parts.append(trial.part)
            if is_workbook:
                last_rows.append(_last_values(table, selection))
            if curves:
                curves.add(trial)
        selection.check()
        if over:
            trials, spool = spool, _Spool(scratch)
            for group in with_progress(group_over(configs, parts, over), "Combining", progress):
                spool.add(_combine(group, trials, selection))
        summary = chart = None
        if curves:
            from tune_loggers.outputs.to_xlsx import Chart

            chart = Chart(curves.metric, lines_of(curves.checked(), over, mode))
        if is_workbook:
            summary = (
                leaderboard(curves.checked(), mode, over)
                if curves and mode
                else _overview(last_rows, configs, selection)
            )
        schema = spool.union.schema()
        tables = (conform(spool[index], schema) for index in with_progress(range(len(spool)), "Writing", progress))
        target.write(schema, tables, "results", summary, chart)


class _Spool:
    """Tables parked in a file: the first row cannot be written until the last trial's columns are known."""

    def __init__(self, file: IO[bytes]) -> None:
        self.union = Union()
        self._file = file
        self._places: list[tuple[int, int]] = []

    def add(self, table: pa.Table) -> None:
        self.union.add(table)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        start = self._file.seek(0, 2)
        self._places.append((start, self._file.write(sink.getvalue())))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> pa.Table:
        start, size = self._places[index]
        self._file.seek(start)
        return pa.ipc.open_stream(self._file.read(size)).read_all()


def _numeric_metrics(table: pa.Table, selection: Selection) -> Iterable[str]:
    """Ray's bookkeeping is left out, unless it was asked for by name."""
    numeric = (field.name for field in table.schema if field.type not in (pa.string(), pa.null()))
    return (name for name in filter(is_metric, numeric) if name not in NOT_PLOTTED or selection.includes_by_name(name))


def _combine(group: Group, trials: _Spool, selection: Selection) -> pa.Table:
    """A row for each step that any member logged. Nothing is interpolated: the counts tell who took part."""
    grid = np.empty(0, np.int64)
    for index in group.members:
        grid = np.union1d(grid, trials[index][STEP].to_numpy())
    moments: dict[str, Moments] = {}
    for index in group.members:
        table = trials[index]
        for name in _numeric_metrics(table, selection):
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


def _last_values(table: pa.Table, selection: Selection) -> dict[str, Any]:
    row = {TRIAL: table[TRIAL][0].as_py(), "results": table.num_rows, "last step": table[STEP][-1].as_py()}
    logged = {name: table[name].drop_null() for name in _numeric_metrics(table, selection)}
    return row | {f"{name} (last)": values_of(column[-1:])[0] for name, column in logged.items() if len(column)}


def _overview(last_rows: Sequence[dict[str, Any]], configs: Sequence[Config], selection: Selection) -> pa.Table:
    """The summary sheet when there is nothing to rank by."""
    keys = list(filter(selection.keeps, varying_keys(configs)))
    rows = zip(last_rows, configs, strict=True)
    return table_of(
        ({TRIAL: row[TRIAL]} | {key: config.get(key) for key in keys} | row).items() for row, config in rows
    )
