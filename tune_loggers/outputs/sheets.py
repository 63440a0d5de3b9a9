"""What a workbook shows before its results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from tune_loggers.analysis.curves import Criterion, Standing, axis_label
from tune_loggers.analysis.lines import Line, line_of, subjects_of
from tune_loggers.analysis.seeds import SWEEP, Grouping, shown_keys
from tune_loggers.core.columns import TRIAL, table_of
from tune_loggers.outputs.to_xlsx import Chart
from tune_loggers.reading.selection import Selection
from tune_loggers.reading.statuses import TrialInfo

_MAX_CHART_SERIES = 20


def overview(
    trials: Sequence[TrialInfo], last_values: Mapping[str, dict[str, Any]], metrics: Sequence[str], selection: Selection
) -> pa.Table:
    """The summary sheet when there is nothing to rank by."""
    keys = list(filter(selection.keeps, _varying(trials)))
    has_errors, has_sweeps = any(trial.error for trial in trials), len({trial.sweep for trial in trials}) > 1
    rows = []
    for trial in trials:
        values = last_values.get(trial.name, {})
        row: dict[str, Any] = {TRIAL: trial.name, **({SWEEP: trial.sweep} if has_sweeps else {})}
        row |= {f"{name} (last)": values.get(name) for name in filter(selection.keeps, metrics)}
        row |= {key: trial.first_config.get(key) for key in keys}
        row |= {"status": trial.status, **({"error": trial.error} if has_errors else {})}
        row |= {"results": trial.results, "last step": trial.step}
        rows.append(row | {f"{name} (last)": value for name, value in values.items()})
    return table_of(row.items() for row in rows)


def without_results(trials: Sequence[TrialInfo]) -> pa.Table:
    keys = _varying(trials)
    rows = (
        {TRIAL: trial.name, "status": trial.status, "error": trial.error} | {key: trial.config.get(key) for key in keys}
        for trial in trials
        if trial.results == 0
    )
    return table_of(row.items() for row in rows)


def _varying(trials: Sequence[TrialInfo]) -> list[str]:
    return shown_keys(trials, [trial.first_config for trial in trials])


def chart_of(standings: Sequence[Standing], criterion: Criterion, grouping: Grouping) -> Chart:
    subjects = subjects_of(standings, grouping, criterion)
    lines: list[tuple[str, Line]] = []
    for subject in subjects:
        if len(lines) < _MAX_CHART_SERIES and (line := line_of(subject, criterion.metric)).steps.size:
            lines.append((subject.label, line))
    return Chart(criterion.metric, axis_label(standings), lines, len(subjects))
