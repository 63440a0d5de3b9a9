"""Export a sweep of any size, holding only a few trials in memory at a time."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import pyarrow as pa

from tune_loggers.analysis.lines import line_of, metrics_to_average, series_of, table_of_means
from tune_loggers.analysis.names import warn_of_unmatched
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.seeds import SWEEP, Grouping, ShownKeys, varying_keys
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import STEP, TRIAL, SchemaUnion, concatenate, config_at, is_config, last_values, table_of
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted
from tune_loggers.outputs.destination import Output
from tune_loggers.outputs.workbook import Chart, rows_of
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.reader import Selection, with_progress
from tune_loggers.reading.statuses import TrialInfo

_MAX_CHART_SERIES = 20
_CELLS_PER_BATCH = 1_000_000


def export(
    ranking: Ranking, target: Output, include: Globs, exclude: Globs, wall_time: bool, varying_config: bool
) -> None:
    reader, selection, is_workbook = ranking.reader, Selection(include, exclude, wall_time), target.ending == ".xlsx"
    places, latest = {}, {}
    # The scratch file lies beside the output, since the temporary directory may be in memory.
    with tempfile.TemporaryFile(dir=target.file.folder if target.file else None) as scratch:
        spool = Spool(scratch, notes_config=varying_config or is_workbook)
        for info, trial in reader.tables(selection.keeps, wall_time):
            places[info] = len(spool)
            spool.add(table := selection.apply(trial.table))
            latest[info] = last_values(table, metrics_to_average(table, selection) if is_workbook else ())
        reader.require_results()
        warn_of_unmatched(selection.include, reader.files.column_names, "column")
        # A recorded metric that no trial has logged yet must not stop the export.
        has_values = reader.given_metrics or any(score.last is not None for score in reader.scores.values())
        has_chart = is_workbook and has_values
        is_ranked = has_chart and bool(ranking.criterion.mode)
        if ranking.combining.over:  # The results themselves are averaged only on request.
            grouping = Grouping(reader.trials, ranking.combining._replace(across=()))
            spool = _means(spool, places, grouping, selection, reader.progress)
            if unsound := [trial for trial in reader.trials if not trial.is_sound]:
                log.info("Left %s out of the means.", counted(len(unsound), "failed or replaced trial"))
        schema = _arranged(spool, reader.metrics if has_chart else [], varying_config)
        sheets = None
        if is_workbook:
            summary = ranking.board.table_for_a_file() if is_ranked else _overview(reader, latest, selection)
            front = {"summary": summary, "no results": _without_results(reader.trials)}
            sheets = {name: (table.column_names, rows_of([table])) for name, table in front.items() if table.num_rows}
        chart = _chart(ranking) if has_chart else None
        remarks = ranking.remarks() if is_ranked else ()
        target.write(schema, spool.batches(schema, reader.progress), "results", remarks, sheets, chart)
        reader.name_those_without_results()


class Spool:
    """Tables kept in a file: the first row cannot be written until the last trial's columns are known."""

    def __init__(self, file: IO[bytes], notes_config: bool) -> None:
        self.union = SchemaUnion()
        self.file = file
        self.notes_config = notes_config
        #: With ``notes_config``: each table's first config, and the keys that change within a table.
        self.configs: list[FlatConfig] = []
        self.changing: set[str] = set()
        self._places: list[tuple[int, int]] = []

    def add(self, table: pa.Table) -> None:
        self.union.add(table)
        if self.notes_config and table.num_rows:
            self.configs.append(config_at(table, 0))
            self.changing.update(name for name in self.configs[-1] if len(table[name].unique()) > 1)
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            # Arrow would begin a batch wherever any column has a new chunk, which a sparse column does at each value.
            rows = _CELLS_PER_BATCH // max(table.num_columns, 1) + 1
            for start in range(0, table.num_rows, rows):
                writer.write_table(table.slice(start, rows).combine_chunks())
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
    """The export's columns. If metrics were chosen, they come first, and then the config that varies."""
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


def _overview(reader: TrialReader, latest: Mapping[TrialInfo, dict[str, Any]], selection: Selection) -> pa.Table:
    """A workbook's summary sheet when there is nothing to rank by."""
    trials, metrics = reader.trials, reader.metrics
    keys = list(filter(selection.keeps, _varying(trials)))
    has_errors, has_sweeps = any(trial.error for trial in trials), len({trial.sweep for trial in trials}) > 1
    rows = []
    for trial in trials:
        values = latest.get(trial, {})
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


def _chart(ranking: Ranking) -> Chart:
    metric, all_series = ranking.criterion.metric, series_of(ranking.by_task())
    lines = ((series.label, line) for series in all_series if (line := line_of(series, metric)).steps.size)
    return Chart(metric, ranking.x_label, list(islice(lines, _MAX_CHART_SERIES)), len(all_series))
