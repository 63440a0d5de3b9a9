"""Give each row of a run the config that produced it, as ``config/...`` columns."""

from __future__ import annotations

import json
import posixpath
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import MIXED, in_force, is_config, nothing, table_of
from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8, ignore
from tune_loggers.core.flatten import flatten
from tune_loggers.core.hparams import MAX_CELL_CHARS
from tune_loggers.core.names import CONFIG, EVENTS, PARAMS_JSON, RESULT_FILE, config_history_of
from tune_loggers.core.values import ADDRESS, valid_text
from tune_loggers.formats.events.reader import EventParser
from tune_loggers.formats.json.reader import Damage, parse_lines
from tune_loggers.formats.record import CONFIGURED, OPENED, PARTIAL
from tune_loggers.reading.hparams_yaml import read_hparams_yaml
from tune_loggers.reading.runs import HPARAMS_FILE, METRICS_FILE, StoredRun

_Config = dict[str, Any]


def with_recorded_config(table: pa.Table, numbers: NDArray[np.int64], run: StoredRun, file: str) -> pa.Table:
    """For rows of ``file`` that the record covers, whose ``numbers`` are as the logger counted them."""
    entries = run.record.about(file, OPENED, CONFIGURED)
    changes = [(row, entry[CONFIG]) for row, entry in entries if isinstance(entry.get(CONFIG), dict)]
    if any(entry.get(CONFIG) for _, entry in run.record.about(file, PARTIAL)):
        run.warn(file, f"has results whose config kept changing, and only {RESULT_FILE} has every change")
    if all(config == changes[0][1] for _, config in changes) and (params := params_of(run)) is not None:
        changes = [(0, params)]  # The user may have added to it.
    return _with_configs(table, numbers, changes) if changes else table


def with_logged_config(table: pa.Table, numbers: NDArray[np.int64], run: StoredRun, file: str) -> pa.Table:
    """For other rows of a results file. Their ``numbers`` count from the start of that very file."""
    history = config_history_of(file)
    if history in run.files and (changes := run.parse(history, _read_history)):
        return _with_configs(table, numbers, changes)
    if file == METRICS_FILE:
        return _with_configs(table, numbers, [(0, params_of(run) or _lightnings(run) or _config_of_relatives(run))])
    if run.under_pbt:
        run.warn(file, "does not say when PBT changed the config, so every row has the last one")
    return _with_configs(table, numbers, [(0, _unrecorded_params(run) or {})])


def _unrecorded_params(run: StoredRun) -> _Config | None:
    """What ``params.json`` held before the record began."""
    first = next(run.record.of_kind(OPENED), {})
    config = first.get("earlier_config", first.get(CONFIG))
    return config if isinstance(config, dict) else params_of(run)


def with_event_config(table: pa.Table, run: StoredRun, hparams: _Config | None) -> pa.Table:
    """For the rows of event files, which have a ``config/`` curve for each number that changed."""
    config = _unrecorded_params(run) or _lightnings(run) or hparams or _config_of_relatives(run)
    for key, last in flatten(config).items() if PARAMS_JSON in run.files else ():
        first = (hparams or {}).get(key)
        if isinstance(first, str) and isinstance(last, str) and first != last and len(last) <= MAX_CELL_CHARS:
            run.warn(
                PARAMS_JSON, f"has changed {key!r} from {first!r}; events do not say when, so every row has the last"
            )
    for index, name in enumerate(table.column_names):
        _, has_config, key = f"/{name}".partition(f"/{CONFIG}/")  # The curve may have the logger's prefix.
        if is_config(name) or (has_config and key in (hparams or ()) and f"{CONFIG}/{key}" not in table.column_names):
            filled = pc.fill_null_backward(pc.fill_null_forward(table.column(index)))
            table = table.set_column(index, f"{CONFIG}/{key}", filled)
    return _with_configs(table, np.zeros(table.num_rows, np.int64), [(0, config)])


def part_of_trial(run: StoredRun, hparams: _Config | None) -> str:
    """For a sub-run that belongs to the run around it, a name that is the same in every trial."""
    if run.parent is None or PARAMS_JSON in run.files:
        return ""
    if hparams:  # Its own name is the time, by default.
        return "hparams" if hparams == _config_for_children(run.parent) else ""
    top = run.parent
    while top.parent is not None and PARAMS_JSON not in top.files:
        top = top.parent
    return valid_text(posixpath.relpath(run.directory, top.directory))


def without_addresses(table: pa.Table) -> pa.Table:
    """Ray logs a function with its address, which would make one config look like many."""
    for index, name in enumerate(table.column_names):
        if is_config(name) and _may_have_address(column := table.column(index)):
            table = table.set_column(index, name, pc.replace_substring_regex(column, ADDRESS.pattern, ""))
    return table


def _may_have_address(column: Any) -> bool:
    return column.type in (pa.string(), MIXED) and bool(pc.any(pc.match_substring(column, " at 0x")).as_py())


def _with_configs(table: pa.Table, numbers: NDArray[np.int64], changes: list[tuple[int, _Config]]) -> pa.Table:
    """Each config holds from its row on. A column that the table already has is kept."""
    used, chosen = np.zeros(1, int), np.zeros(len(numbers), int)
    if len(changes) > 1:
        in_use = in_force([(row, at) for at, (row, _) in enumerate(changes)], numbers, 0)
        used, chosen = np.unique(in_use, return_inverse=True)
    config_table = table_of(flatten({CONFIG: changes[at][1]}).items() for at in used)
    if not config_table.num_columns:
        return table
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for key, column in zip(config_table.column_names, config_table.take(chosen).columns, strict=True):
        columns.setdefault(key, column)
    return pa.table(columns)


def _read_history(data: bytes, warn: Warn) -> list[tuple[int, _Config]]:
    entries = list(parse_lines(as_utf8(data, warn).splitlines(), damage := Damage()))
    damage.report(warn)
    return [(e["row"], e[CONFIG]) for e in entries if type(e.get("row")) is int and type(e.get(CONFIG)) is dict]


def params_of(run: StoredRun) -> _Config | None:
    return run.parse(PARAMS_JSON, _read_params) if PARAMS_JSON in run.files else None


def _read_params(data: bytes, warn: Warn) -> _Config:
    try:
        config = json.loads(as_utf8(data, warn))
    except json.JSONDecodeError as error:
        raise UnreadableError(f"it is not valid JSON ({error}), so its config is left out") from None
    if not isinstance(config, dict):
        raise UnreadableError("it is not a JSON object, so its config is left out")
    return config


def _lightnings(run: StoredRun) -> _Config | None:
    """What ``hparams.yaml`` holds. Inside a trial, it adds to the trial's config."""
    config = run.parse(HPARAMS_FILE, read_hparams_yaml) if HPARAMS_FILE in run.files else None
    return _config_for_children(run.parent) | config if config and run.parent else config


def _hparams(run: StoredRun) -> _Config | None:
    for name in run.logs.get(EVENTS, ()):
        with suppress(OSError):  # That is reported when the run itself is read.
            if row := run.follow(name, partial(EventParser, nothing), nothing, ignore).hparams:
                return row
    return None


def _config_of_relatives(run: StoredRun) -> _Config:
    """A writer inside a run has that run's config; and ``add_hparams`` puts a run's own into a sub-run."""
    if run.parent is not None:
        return _config_for_children(run.parent)
    small = (child for child in run.children if len(child.files) == 1 and child.is_small(child.files[0]))
    rows = list(islice(filter(None, map(_hparams, small)), 2))
    return rows[0] if len(rows) == 1 else {}


def _config_for_children(parent: StoredRun) -> _Config:
    if parent.config_for_children is None:
        parent.config_for_children = (
            params_of(parent) or _lightnings(parent) or _hparams(parent) or _config_of_relatives(parent)
        )
    return parent.config_for_children
