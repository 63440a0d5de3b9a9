"""One run as one table: ``trial``, ``step``, the metrics and ``config/...``."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, Rows, concatenate, is_config, values_of
from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import PROGRESS_FILE, RESULT_FILE, STEP_KEYS
from tune_loggers.core.steps import Axis
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.reader import read_csv_results
from tune_loggers.formats.events.event_file import is_event_file
from tune_loggers.formats.events.reader import EventRows, first_step_key
from tune_loggers.formats.json.reader import read_json_results
from tune_loggers.reading.configs import part_of_trial, with_event_config, with_logged_config, without_addresses
from tune_loggers.reading.inference import current_rows
from tune_loggers.reading.runs import Run

_SET_ASIDE = re.compile(r"progress\.(\d+)\.csv")


class Trial(NamedTuple):
    name: str
    table: pa.Table
    superseded: int
    #: See `part_of_trial`.
    part: str = ""


def read_trial(run: Run, all_rows: bool) -> Trial | None:
    """From the best source that has any rows, if there is one."""
    set_aside = sorted(filter(_SET_ASIDE.fullmatch, run.files), key=lambda name: int(name.split(".")[1]))
    for names, reader in [([RESULT_FILE], read_json_results), ([*set_aside, PROGRESS_FILE], read_csv_results)]:
        parts = [_read_part(run, name, reader) for name in names if name in run.files]
        if parts := [part for part in parts if part is not None]:
            table = without_addresses(concatenate(parts))
            _check_has_steps(table, run, names[-1])
            table = _with_first(table, STEP, _steps(table))
            keep = None if all_rows else current_rows(table, run.under_pbt, partial(run.warn, names[-1]))
            return _trial(run, table if keep is None else table.filter(keep), 0 if keep is None else int((~keep).sum()))
    return _read_events(run, all_rows)


def _trial(run: Run, table: pa.Table, superseded: int) -> Trial:
    return Trial(run.name, _with_first(table, TRIAL, pa.repeat(run.name, table.num_rows)), superseded)


def _read_part(run: Run, name: str, reader: Callable[[bytes, Warn], Rows]) -> pa.Table | None:
    rows = run.parse(name, reader)
    if rows is None or not (rows.table.num_rows and rows.table.num_columns):
        return None
    has_config = name == RESULT_FILE and any(map(is_config, rows.table.column_names))
    return rows.table if has_config else with_logged_config(rows, run, name)


def _check_has_steps(table: pa.Table, run: Run, name: str) -> None:
    """``include``, ``exclude`` or ``csv_fieldnames`` may have left them out of the CSV; the events tell."""
    events = list(filter(is_event_file, run.files))
    if name != PROGRESS_FILE or not events or set(STEP_KEYS) & set(table.column_names):
        return
    if key := run.parse(events[-1], lambda data, _: first_step_key(data)):
        advice = f"log {key!r} there too, or add JsonLogger"
        run.warn(name, f"has no step column, so its rows are counted and replayed ones are kept; {advice}")


def _read_events(run: Run, all_rows: bool) -> Trial | None:
    events = EventRows()
    for name in filter(is_event_file, run.files):
        run.parse(name, events.add_file)
    table, superseded = events.table(all_rows)
    if not table.num_rows:
        return None
    trial = _trial(run, without_addresses(with_event_config(table, run, events.hparams)), superseded)
    return trial._replace(part=part_of_trial(run, events.hparams))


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
