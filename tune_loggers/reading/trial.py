"""One run as one table: ``trial``, ``step``, the metrics and ``config/...``."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import CONFIG, PARAMS_JSON, PROGRESS_FILE, RESULT_FILE, STEP_KEYS, config_history_of
from tune_loggers.core.problems import log
from tune_loggers.core.steps import Axis
from tune_loggers.core.values import ADDRESS, unused_name
from tune_loggers.events.event_file import is_event_file
from tune_loggers.reading.columns import (
    STEP,
    TRIAL,
    column_of,
    concatenate,
    is_config,
    table_of,
    table_with,
    values_of,
)
from tune_loggers.reading.csv_results import read_csv_results
from tune_loggers.reading.decoding import UnreadableError, Warn, as_utf8
from tune_loggers.reading.event_results import EventRows
from tune_loggers.reading.json_results import parse_lines, read_json_results
from tune_loggers.reading.runs import Run
from tune_loggers.reading.superseded import current_rows

_SET_ASIDE = re.compile(r"progress\.(\d+)\.csv")


class Trial(NamedTuple):
    name: str
    table: pa.Table
    superseded: int


def read_trial(run: Run, all_rows: bool) -> Trial | None:
    """From the best source that has any rows, if there is one."""
    set_aside = sorted(filter(_SET_ASIDE.fullmatch, run.files), key=lambda name: int(name.split(".")[1]))
    for names, reader in [([RESULT_FILE], read_json_results), ([*set_aside, PROGRESS_FILE], read_csv_results)]:
        parts = [_read_part(run, name, reader) for name in names if name in run.files]
        if parts := [part for part in parts if part is not None]:
            table = _without_addresses(concatenate(parts))
            table = _with_first(table, STEP, _steps(table))
            keep = None if all_rows else current_rows(table, run.under_pbt)
            return _trial(run, table if keep is None else table.filter(keep), 0 if keep is None else int((~keep).sum()))
    return _read_events(run, all_rows)


def _trial(run: Run, table: pa.Table, superseded: int) -> Trial:
    return Trial(run.name, _with_first(table, TRIAL, pa.repeat(run.name, table.num_rows)), superseded)


def _warn(run: Run, name: str, problem: str) -> None:
    log.warning("%s %s.", run.path(name), problem)


def _attempt(run: Run, name: str, reader: Callable[[bytes, Warn], Any]) -> Any:
    """What the reader makes of a file, or None, with a warning, if it cannot be read."""
    try:
        return reader(run.read(name), partial(_warn, run, name))
    except (OSError, ValueError, RecursionError, pa.ArrowException) as error:
        _warn(run, name, f"cannot be read: {error}")
        return None


def _read_part(run: Run, name: str, reader: Callable[[bytes, Warn], pa.Table]) -> pa.Table | None:
    table = _attempt(run, name, reader)
    if table is None or not (table.num_rows and table.num_columns):
        return None
    if any(map(is_config, table.column_names)) and name == RESULT_FILE:
        return table
    history = config_history_of(name)
    changes = _attempt(run, history, _read_history) if history in run.files else None
    first_rows, configs = zip(*(changes or [(0, _params(run) or {})]), strict=True)
    in_force = np.searchsorted(np.maximum.accumulate(first_rows), np.arange(table.num_rows), side="right") - 1
    config_table = table_of(flatten({CONFIG: config}).items() for config in configs)
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for key, column in zip(config_table.column_names, config_table.columns, strict=True):
        columns.setdefault(key, column.take(np.maximum(in_force, 0)))
    return pa.table(columns)


def _read_history(data: bytes, warn: Warn) -> list[tuple[int, dict[str, Any]]]:
    entries = parse_lines(as_utf8(data, warn).splitlines(), warn)
    return [(e["row"], e[CONFIG]) for e in entries if type(e.get("row")) is int and type(e.get(CONFIG)) is dict]


def _params(run: Run) -> dict[str, Any] | None:
    return _attempt(run, PARAMS_JSON, _read_params) if PARAMS_JSON in run.files else None


def _read_params(data: bytes, warn: Warn) -> dict[str, Any]:
    try:
        config = json.loads(as_utf8(data, warn))
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is not valid JSON ({error}), so its config is left out") from None
    if not isinstance(config, dict):
        raise UnreadableError("it is not a JSON object, so its config is left out")
    return config


def _events(run: Run) -> EventRows:
    events = EventRows()
    for name in filter(is_event_file, run.files):
        _attempt(run, name, events.add_file)
    return events


def _config_of_relatives(run: Run) -> dict[str, Any]:
    """A writer inside a trial has the trial's config; and ``add_hparams`` puts a run's own into a sub-run."""
    if run.parent is not None:
        return _params(run.parent) or _config_of_relatives(run.parent)
    small = (child for child in run.children if len(child.files) == 1 and child.is_small(child.files[0]))
    rows = [row for child in small if (row := _events(child).hparams)]
    return rows[0] if len(rows) == 1 else {}


def _read_events(run: Run, all_rows: bool) -> Trial | None:
    events = _events(run)
    table, superseded = events.table(all_rows)
    if not table.num_rows:
        return None
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for key, value in flatten({CONFIG: _params(run) or events.hparams or _config_of_relatives(run)}).items():
        columns.setdefault(key, column_of([value]).take(np.zeros(table.num_rows, int)))
    for key in filter(is_config, table.column_names):  # the curve of a number that changed
        columns[key] = pc.fill_null_backward(pc.fill_null_forward(columns[key]))
    return _trial(run, _without_addresses(table_with(columns, table.num_rows)), superseded)


def _without_addresses(table: pa.Table) -> pa.Table:
    """Ray logs a function with its address, which would make one config look like many."""
    for index, name in enumerate(table.column_names):
        if is_config(name) and (column := table.column(index)).type == pa.string() and ADDRESS.search(str(column[0])):
            table = table.set_column(index, name, pc.replace_substring_regex(column, ADDRESS.pattern, ""))
    return table


def _steps(table: pa.Table) -> Any:
    """The x axis, as the loggers choose it by default."""
    keys = [key for key in STEP_KEYS if key in table.column_names]
    if keys and table[keys[0]].type == pa.int64() and not table[keys[0]].null_count:
        return table[keys[0]]
    axis, columns = Axis(), {key: values_of(table[key]) for key in keys}
    rows = ({key: column[row] for key, column in columns.items()} for row in range(table.num_rows))
    return pa.array([axis.advance(row.get) for row in rows], pa.int64())


def _with_first(table: pa.Table, name: str, column: Any) -> pa.Table:
    """Put a column in front. A metric of the same name becomes ``name (2)``."""
    names = table.column_names
    if name in names:
        table = table.rename_columns([unused_name(name, names) if old == name else old for old in names])
    return table.add_column(0, name, column)
