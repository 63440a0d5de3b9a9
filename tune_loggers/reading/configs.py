"""Give each row of a run the config that produced it, as ``config/...`` columns."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import CONFIG, PARAMS_JSON, config_history_of
from tune_loggers.core.values import ADDRESS
from tune_loggers.events.event_file import is_event_file
from tune_loggers.reading.columns import MIXED, is_config, table_of
from tune_loggers.reading.decoding import UnreadableError, Warn, as_utf8
from tune_loggers.reading.event_results import hparams_in
from tune_loggers.reading.json_results import parse_lines
from tune_loggers.reading.runs import Run

_Config = dict[str, Any]


def with_logged_config(table: pa.Table, run: Run, results_file: str) -> pa.Table:
    """For the rows of a results file, which do not have their config."""
    history = config_history_of(results_file)
    changes = run.parse(history, _read_history) if history in run.files else None
    return _with_configs(table, changes or [(0, _params(run) or {})])


def with_event_config(table: pa.Table, run: Run, hparams: _Config | None) -> pa.Table:
    """For the rows of event files, which have a ``config/`` curve for each number that changed."""
    for index, name in enumerate(table.column_names):
        if is_config(name):
            table = table.set_column(index, name, pc.fill_null_backward(pc.fill_null_forward(table.column(index))))
    return _with_configs(table, [(0, _params(run) or hparams or _config_of_relatives(run))])


def without_addresses(table: pa.Table) -> pa.Table:
    """Ray logs a function with its address, which would make one config look like many."""
    for index, name in enumerate(table.column_names):
        if is_config(name) and _may_have_address(column := table.column(index)):
            table = table.set_column(index, name, pc.replace_substring_regex(column, ADDRESS.pattern, ""))
    return table


def _may_have_address(column: Any) -> bool:
    return column.type in (pa.string(), MIXED) and bool(pc.any(pc.match_substring(column, " at 0x")).as_py())


def _with_configs(table: pa.Table, changes: list[tuple[int, _Config]]) -> pa.Table:
    """Each config holds from its row on. A column that the table already has is kept."""
    first_rows, configs = zip(*changes, strict=True)
    in_force = np.searchsorted(np.maximum.accumulate(first_rows), np.arange(table.num_rows), side="right") - 1
    config_table = table_of(flatten({CONFIG: config}).items() for config in configs).take(np.maximum(in_force, 0))
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for key, column in zip(config_table.column_names, config_table.columns, strict=True):
        columns.setdefault(key, column)
    return pa.table(columns)


def _read_history(data: bytes, warn: Warn) -> list[tuple[int, _Config]]:
    entries = parse_lines(as_utf8(data, warn).splitlines(), warn)
    return [(e["row"], e[CONFIG]) for e in entries if type(e.get("row")) is int and type(e.get(CONFIG)) is dict]


def _params(run: Run) -> _Config | None:
    return run.parse(PARAMS_JSON, _read_params) if PARAMS_JSON in run.files else None


def _read_params(data: bytes, warn: Warn) -> _Config:
    try:
        config = json.loads(as_utf8(data, warn))
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is not valid JSON ({error}), so its config is left out") from None
    if not isinstance(config, dict):
        raise UnreadableError("it is not a JSON object, so its config is left out")
    return config


def _hparams(run: Run) -> _Config | None:
    for name in filter(is_event_file, run.files):
        with suppress(OSError):  # That is reported when the run itself is read.
            if row := hparams_in(run.read(name)):
                return row
    return None


def _config_of_relatives(run: Run) -> _Config:
    """A writer inside a run has that run's config; and ``add_hparams`` puts a run's own into a sub-run."""
    parent = run.parent
    if parent is None:
        small = (child for child in run.children if len(child.files) == 1 and child.is_small(child.files[0]))
        rows = list(filter(None, map(_hparams, small)))
        return rows[0] if len(rows) == 1 else {}
    if parent.config_for_children is None:
        parent.config_for_children = _params(parent) or _hparams(parent) or _config_of_relatives(parent)
    return parent.config_for_children
