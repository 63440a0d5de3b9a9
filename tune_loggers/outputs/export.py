"""Export a sweep of any size, holding only a few trials in memory at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO, Any

import pyarrow as pa

from tune_loggers.analysis.lines import Line, line_of, metrics_to_sum_up, series_of, table_of_means
from tune_loggers.analysis.names import counted
from tune_loggers.analysis.scores import Metrics, Modes
from tune_loggers.analysis.seeds import SWEEP, Grouping, Over, ShownKeys, varying_keys
from tune_loggers.analysis.sweep import Sweep
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import STEP, TRIAL, Union, concatenate, is_config, table_of, values_of
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.outputs.destination import Output
from tune_loggers.outputs.ranking import with_metric_named
from tune_loggers.outputs.to_xlsx import Chart, Front
from tune_loggers.reading.reader import with_progress
from tune_loggers.reading.search import Paths
from tune_loggers.reading.selection import Selection
from tune_loggers.reading.statuses import Config, TrialInfo, config_at
from tune_loggers.storage.paths import StrPath

_MAX_CHART_SERIES = 20
_CELLS_PER_BATCH = 1_000_000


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
    mode: Modes | None = None,
    rank_by: str = "best",
    at: float | None = None,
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
        metric: In a workbook, chart this metric and put its column first. Of a list, the first is charted. By
            default, the recorded one.
        mode: ``"min"`` or ``"max"``: make the workbook's summary a leaderboard by ``metric``, with a verdict.
        rank_by: For that leaderboard, as in `summarize_results`.
        at: Keep only the rows up to this step.
        separator: Between the cells of a CSV; ``"tab"`` for a tab.
        decimal_comma: Write ``0,5`` in a CSV, whose separator then defaults to ``;``.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    target = Output(output, separator, decimal_comma, force)
    is_workbook = target.ending == ".xlsx"
    if (metric or mode) and not is_workbook:
        raise ValueError("--metric, and --mode with it, are for .xlsx files; to choose columns, use --include.")
    selection = Selection(include, exclude, wall_time)
    rows: dict[str, Any] = {
        "where": where,
        "at": at,
        "all_rows": all_rows,
        "step_key": step_key,
        "wall_time": wall_time,
    }
    reading: dict[str, Any] = {"filesystem": filesystem, "strict": strict, "progress": progress}
    goal: Any = "optional" if is_workbook else "unused"
    reader = TrialReader(path, metric, mode, goal=goal, rank_by=rank_by, columns=selection.keeps, **rows, **reading)
    places, last_values = {}, {}
    # Beside the output, since the temporary directory may be in memory.
    with reader, tempfile.TemporaryFile(dir=target.file.folder if target.file else None) as scratch:
        spool = Spool(scratch, notes_config=varying_config or bool(reader.metrics))
        for info, trial, _ in reader:
            if trial:
                places[info] = len(spool)
                spool.add(table := selection.apply(trial.table))
                last_values[info] = _last_values(table, selection) if is_workbook else {}
        reader.require_results()
        selection.check(reader.files.column_names)
        has_values = any(score.last is not None for score in reader.scores)  # A recorded metric may be still to come.
        sweep = Sweep(reader, over, by) if metric or (is_workbook and has_values) else None
        is_ranked = bool(sweep and sweep.criterion.mode)
        if over:
            spool = _means(
                spool, places, sweep.grouping if sweep else Grouping(reader.trials, over, by), selection, progress
            )
            if unsound := [trial for trial in reader.trials if not trial.is_sound]:
                log.info("Left %s out of the means.", counted(len(unsound), "failed or replaced trial"))
        front = None
        if is_workbook:
            summary = with_metric_named(sweep) if sweep and is_ranked else _overview(reader, last_values, selection)
            front = Front(summary, _without_results(reader.trials), _chart(sweep) if sweep else None)
        schema = _arranged(spool, reader.metrics if sweep else [], varying_config)
        target.write(
            schema, spool.batches(schema, progress), "results", front, sweep.remarks() if sweep and is_ranked else ()
        )
        reader.name_those_without_results()


class Spool:
    """Tables kept in a file: the first row cannot be written until the last trial's columns are known."""

    def __init__(self, file: IO[bytes], notes_config: bool) -> None:
        self.union = Union()
        self.file = file
        self.notes_config = notes_config
        #: If it `notes_config`: each table's first, and the keys that change within a table.
        self.configs: list[Config] = []
        self.changing: set[str] = set()
        self._places: list[tuple[int, int]] = []

    def add(self, table: pa.Table) -> None:
        self.union.add(table)
        if self.notes_config and table.num_rows:
            self.configs.append(config_at(table, 0))
            self.changing.update(name for name in self.configs[-1] if len(table[name].unique()) > 1)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        start = self.file.seek(0, 2)
        self._places.append((start, self.file.write(sink.getvalue())))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int) -> pa.Table:
        start, size = self._places[index]
        self.file.seek(start)
        return pa.ipc.open_stream(self.file.read(size)).read_all()

    def batches(self, schema: pa.Schema, progress: bool) -> Iterator[pa.Table]:
        """All the tables with the columns of ``schema``. Small ones are joined, since each column has a fixed cost."""
        batch, rows = [], 0
        for index in with_progress(range(len(self)), "Writing", progress):
            batch.append(self[index])
            rows += batch[-1].num_rows
            if rows * len(schema) >= _CELLS_PER_BATCH or index == len(self) - 1:
                yield concatenate(batch, schema)
                batch, rows = [], 0


def _arranged(spool: Spool, metrics: Sequence[str], varying_config: bool) -> pa.Schema:
    """The chosen metrics come first, if there are any, and then the config that varies."""
    varying = {*varying_keys(spool.configs), *spool.changing}
    first = [TRIAL, STEP, *(name + end for name in metrics for end in ("", "/mean", "/std", "/count"))]
    fields = [f for f in spool.union.schema() if f.name in varying or not (varying_config and is_config(f.name))]
    if metrics:
        fields.sort(key=lambda f: first.index(f.name) if f.name in first else len(first) + (f.name not in varying))
    return pa.schema(fields)


def _means(
    spool: Spool, places: Mapping[TrialInfo, int], grouping: Grouping, selection: Selection, progress: bool
) -> Spool:
    """``places`` says where in the spool each trial's table is."""
    means = Spool(spool.file, spool.notes_config)
    for group in with_progress(grouping.groups, "Combining", progress):
        if members := [trial for trial in group.members if trial in places and trial.is_sound]:
            means.add(table_of_means(replace(group, members=members), lambda trial: spool[places[trial]], selection))
    if not len(means):
        raise ValueError("Every trial has failed, so there is nothing to combine; leave out --over.")
    return means


def _last_values(table: pa.Table, selection: Selection) -> dict[str, Any]:
    logged = {name: table[name].drop_null() for name in metrics_to_sum_up(table, selection)}
    return {name: values_of(column[-1:])[0] for name, column in logged.items() if len(column)}


def _overview(reader: TrialReader, last_values: Mapping[TrialInfo, dict[str, Any]], selection: Selection) -> pa.Table:
    """A workbook's summary sheet when there is nothing to rank by."""
    trials, metrics = reader.trials, reader.metrics
    keys = list(filter(selection.keeps, _varying(trials)))
    has_errors, has_sweeps = any(trial.error for trial in trials), len({trial.sweep for trial in trials}) > 1
    rows = []
    for trial in trials:
        values = last_values.get(trial, {})
        row: dict[str, Any] = {TRIAL: trial.name, **({SWEEP: trial.sweep} if has_sweeps else {})}
        row |= {f"{name} (last)": values.get(name) for name in filter(selection.keeps, metrics)}
        row |= {key: trial.first_config.get(key) for key in keys}
        row |= {"status": trial.status, **({"error": trial.error} if has_errors else {})}
        row |= {"results": trial.results, "last step": trial.step}
        rows.append(row | {f"{name} (last)": value for name, value in values.items()})
    return table_of(row.items() for row in rows)


def _without_results(trials: Sequence[TrialInfo]) -> pa.Table:
    keys = _varying(trials)
    rows = (
        {TRIAL: trial.name, "status": trial.status, "error": trial.error} | {key: trial.config.get(key) for key in keys}
        for trial in trials
        if trial.results == 0
    )
    return table_of(row.items() for row in rows)


def _varying(trials: Sequence[TrialInfo]) -> list[str]:
    return ShownKeys(trials, [trial.first_config for trial in trials]).all


def _chart(sweep: Sweep) -> Chart:
    metric, all_series = sweep.criterion.metric, series_of(sweep)
    lines: list[tuple[str, Line]] = []
    for series in all_series:
        if len(lines) < _MAX_CHART_SERIES and (line := line_of(series, metric)).steps.size:
            lines.append((series.label, line))
    return Chart(metric, sweep.x_label, lines, len(all_series))
