"""Find a run's config, and give each row the one that produced it, as ``config/...`` columns."""

from __future__ import annotations

import json
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from functools import partial, reduce
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import MIXED, column_of, in_force, is_config, nothing, repeated, values_of
from tune_loggers.core.config import MAX_CELL_CHARS
from tune_loggers.core.decoding import Warn, as_utf8, ignore, parse_blocks
from tune_loggers.core.flatten import flatten
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import CONFIG, PARAMS_JSON, RESULT_FILE, config_history_of, is_event_file
from tune_loggers.core.secrets import WELL_KNOWN_HINT, Secrets, suggests_credential
from tune_loggers.core.values import ADDRESS, valid_text
from tune_loggers.formats.events.reader import EventParser
from tune_loggers.formats.json.reader import Damage, parse_lines
from tune_loggers.formats.other_tools import CONFIGS, configs_among, read_config
from tune_loggers.formats.record import CONFIGURED, OPENED, PARTIAL
from tune_loggers.reading.runs import StoredRun

#: A config by its columns' names, such as ``config/lr``.
FlatConfig = dict[str, Any]
_NestedConfig = dict[str, Any]
_TEXT_TYPES = (pa.string(), MIXED)


def with_recorded_config(table: pa.Table, numbers: NDArray[np.int64], run: StoredRun, file: str) -> pa.Table:
    """Add the config to rows of ``file`` that the record covers. ``numbers`` are as the logger counted the rows."""
    entries = run.record.about(file, OPENED, CONFIGURED)
    changes = [(row, entry[CONFIG]) for row, entry in entries if isinstance(entry.get(CONFIG), dict)]
    if any(entry.get(CONFIG) for _, entry in run.record.about(file, PARTIAL)):
        run.warn(file, f"has results whose config kept changing, and only {RESULT_FILE} has every change")
    if all(config == changes[0][1] for _, config in changes) and (params := params_of(run)) is not None:
        changes = [(0, params)]  # The user may have added to it.
    return with_configs(table, numbers, changes, run) if changes else table


def with_logged_config(table: pa.Table, numbers: NDArray[np.int64], run: StoredRun, file: str) -> pa.Table:
    """Add the config to rows that the record does not cover. ``numbers`` count from the start of ``file``."""
    history = config_history_of(file)
    if history in run.files and (changes := run.parse(history, _read_history)):
        return with_configs(table, numbers, changes, run)
    if run.other_log:
        config = params_of(run) or config_in_files(run) or _config_of_relatives(run)
        return with_configs(table, numbers, [(0, config)], run)
    if run.under_pbt:
        run.warn(file, "does not say when PBT changed the config, so every row has the last one")
    return with_configs(table, numbers, [(0, _unrecorded_params(run) or config_in_files(run) or {})], run)


def _unrecorded_params(run: StoredRun) -> _NestedConfig | None:
    """What ``params.json`` held before the record began."""
    first = next(run.record.of_kind(OPENED), {})
    config = first.get("earlier_config", first.get(CONFIG))
    return config if isinstance(config, dict) else params_of(run)


def with_event_config(table: pa.Table, run: StoredRun, hparams: _NestedConfig | None) -> pa.Table:
    """Add the config to the rows of event files. Those have a ``config/`` curve for each number that changed."""
    config = _unrecorded_params(run) or config_in_files(run) or hparams or _config_of_relatives(run)
    for key, last in flatten(config).items() if PARAMS_JSON in run.files else ():
        first = run.secrets.masked_config((hparams or {}).get(key), key)
        if isinstance(first, str) and isinstance(last, str) and first != last and len(last) <= MAX_CELL_CHARS:
            run.warn(
                PARAMS_JSON, f"has changed {key!r} from {first!r}; events do not say when, so every row has the last"
            )
    for index, name in enumerate(table.schema.names):
        _, has_config, key = f"/{name}".partition(f"/{CONFIG}/")  # The curve may have the logger's prefix.
        if is_config(name) or (has_config and key in (hparams or ()) and f"{CONFIG}/{key}" not in table.schema.names):
            filled = pc.fill_null_backward(pc.fill_null_forward(table.column(index)))
            table = table.set_column(index, f"{CONFIG}/{key}", filled)
    return with_configs(table, np.zeros(table.num_rows, np.int64), [(0, config)], run)


def part_of_trial(run: StoredRun, hparams: _NestedConfig | None) -> str:
    """For a sub-run that belongs to the run around it, a name that is the same in every trial."""
    if run.parent is None or PARAMS_JSON in run.files:
        return ""
    if hparams:  # `add_hparams` names its directory by the time, which differs in every trial.
        return "hparams" if hparams == _config_for_children(run.parent) else ""
    top = run.parent
    while top.parent is not None and PARAMS_JSON not in top.files:
        top = top.parent
    return valid_text(posixpath.relpath(run.folder.path, top.folder.path))


def with_configs(
    table: pa.Table, numbers: NDArray[np.int64], changes: Sequence[tuple[int, _NestedConfig]], run: StoredRun
) -> pa.Table:
    """Add ``config/...`` columns, in which each of the ``changes`` holds from its row on. Existing columns stay."""
    used, chosen = [len(changes) - 1], None
    if len(changes) > 1 and any(row for row, _ in changes):  # Of several from the start, the last holds.
        in_use = in_force([(row, at) for at, (row, _) in enumerate(changes)], numbers, 0)
        distinct, chosen = np.unique(in_use, return_inverse=True)
        used = distinct.tolist()
    configs = [_cells(run.secrets.masked_config(changes[at][1])) for at in used]
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    for key in dict.fromkeys(key for config in configs for key in config if key not in columns):
        values = [config.get(key) for config in configs]
        is_constant = len(values) == 1 or len(set(map(repr, values))) == 1
        columns[key] = repeated(values[0], len(numbers)) if is_constant else column_of(values).take(chosen)
    return pa.table(columns) if len(columns) > table.num_columns else table


def with_text_masked(table: pa.Table, count: int, secrets: Secrets) -> pa.Table:
    """Mask credentials in the first ``count`` columns, the file's own. ``secrets`` has those of the config by now."""
    for index, (name, kind) in enumerate(zip(table.schema.names[:count], table.schema.types, strict=False)):
        if (
            kind in _TEXT_TYPES
            and secrets.enabled
            and (secrets.found or suggests_credential(name) or _has_hint(table.column(index)))
        ):
            distinct = pc.unique(table.column(index)).drop_null()
            values = [_from_cell(value) for value in values_of(distinct)]
            masked = [secrets.masked_result(value, name) for value in values]
            if masked != values:
                table = table.set_column(
                    index, name, column_of(masked).take(pc.index_in(table.column(index), distinct))
                )
    return table


def _has_hint(column: Any) -> bool:
    return column.type == MIXED or bool(pc.any(pc.match_substring_regex(column, WELL_KNOWN_HINT.pattern)).as_py())


def _from_cell(value: Any) -> Any:
    """Parse a cell that holds a list of texts, such as a command, so that the value after a flag is masked."""
    with suppress(ValueError):
        return json.loads(value) if isinstance(value, str) and value.startswith('["') else value
    return value


def _cells(config: _NestedConfig) -> FlatConfig:
    """Flatten a config. Lists become JSON. A function loses its memory address, which differs in every trial."""
    cells = {key: to_json(one).decode() if type(one) is list else one for key, one in flatten({CONFIG: config}).items()}
    return {key: ADDRESS.sub("", cell) if type(cell) is str else cell for key, cell in cells.items()}


def flat_config(config: Any) -> FlatConfig:
    """A nested config as the cells that a row would have. Objects that Ray's state has only pickled are left out."""

    def without_pickles(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: without_pickles(item) for key, item in value.items() if not is_pickle(item)}

    return _cells(without_pickles(config)) if isinstance(config, dict) else {}


def is_pickle(value: Any) -> bool:
    return isinstance(value, dict) and value.get("_type") == "CLOUDPICKLE_FALLBACK"


def nested(config: FlatConfig) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for key, value in config.items():
        *above, name = key.split("/")[1:]
        inner = reduce(lambda outer, part: outer.setdefault(part, {}), above, whole)
        inner[name] = value
        with suppress(ValueError):  # Lists are JSON text in a flat config.
            inner[name] = json.loads(value) if isinstance(value, str) and value.startswith("[") else value
    return whole


def _read_history(data: bytes, warn: Warn) -> list[tuple[int, _NestedConfig]]:
    entries = list(parse_lines(as_utf8(data, warn).splitlines(), damage := Damage()))
    damage.report(warn)
    return [(e["row"], e[CONFIG]) for e in entries if type(e.get("row")) is int and type(e.get(CONFIG)) is dict]


def params_of(run: StoredRun) -> _NestedConfig | None:
    params = run.parse(PARAMS_JSON, partial(read_config, PARAMS_JSON)) if PARAMS_JSON in run.files else None
    return params and dict(run.secrets.masked_config(params))


def config_in_files(run: StoredRun) -> _NestedConfig | None:
    """The config in other tools' files, laid over the config of the run's job, or of the run around it."""
    if run.own_config is None:
        run.own_config = {}
        for name in configs_among(run.files):
            if not run.own_config or name not in CONFIGS:  # The RL Zoo's two files add up.
                run.own_config |= run.parse(name, partial(read_config, name)) or {}
    if run.job and run.job is not run:
        return (config_in_files(run.job) or {}) | run.own_config
    return _config_for_children(run.parent) | run.own_config if run.own_config and run.parent else run.own_config


def _hparams(run: StoredRun) -> _NestedConfig | None:
    for name in filter(is_event_file, run.files):
        with suppress(OSError):  # That is reported when the run itself is read.
            if row := run.read(name, lambda blocks: parse_blocks(EventParser(nothing, ignore), blocks)).hparams:
                return row
    return None


def _config_of_relatives(run: StoredRun) -> _NestedConfig:
    """For a run without a config: that of the run around it, or the one that ``add_hparams`` put in a sub-run."""
    if run.parent is not None:
        return _config_for_children(run.parent)
    small = (child for child in run.children if len(child.files) == 1 and child.is_small(child.files[0]))
    rows = list(islice(filter(None, map(_hparams, small)), 2))
    return rows[0] if len(rows) == 1 else {}


def _config_for_children(parent: StoredRun) -> _NestedConfig:
    if parent.config_for_children is None:
        own = params_of(parent) or config_in_files(parent)
        parent.config_for_children = own or _hparams(parent) or _config_of_relatives(parent)
    return parent.config_for_children
