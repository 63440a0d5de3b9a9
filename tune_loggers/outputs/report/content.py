"""The findings as plain data for the page's scripts. Users' text is only ever set as text there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tune_loggers.analysis.curves import Standing
from tune_loggers.analysis.importance import is_log_scaled, is_numeric
from tune_loggers.analysis.leaderboard import Leaderboard, error_of, status_of
from tune_loggers.analysis.names import label
from tune_loggers.analysis.seeds import SWEEP, shown_keys, varying_keys
from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.columns import CONFIG_PREFIX, column_of, floats_of
from tune_loggers.core.values import unused_name
from tune_loggers.formats.record import REPLACED
from tune_loggers.outputs.report.findings import Descent, Findings
from tune_loggers.outputs.report.packing import PackedCurves
from tune_loggers.outputs.summary import with_metric_named
from tune_loggers.outputs.terminal import cell
from tune_loggers.outputs.to_csv import write_csv
from tune_loggers.reading.statuses import Config

MAX_AXES = 12


def page_data(findings: Findings, curves: PackedCurves) -> dict[str, Any]:
    board, standings = findings.board, findings.standings
    indices = {standing: index for index, standing in enumerate(standings)}
    configs = [standing.config for standing in standings]
    varying = set(varying_keys(configs))
    rows, rank = [], 0
    for place in board.places:
        rank += place.is_ranked
        rows.append(
            {
                "name": spelt_out(board.short_names.get(place.name, place.name)),
                "label": "" if board.is_grouped else label(place.config, board.keys),
                "rank": rank if place.is_ranked else None,
                "trials": [indices[member] for member in place.members],
                "checkpoint": place.checkpoint and spelt_out(str(place.checkpoint.folder)),
                "error": cell(error_of(place)),
            }
        )
    return {
        "xLabel": spelt_out(findings.x_label),
        "grouped": board.is_grouped,
        "columns": _columns(board),
        "rows": rows,
        "csv": _csv(board),
        "trials": [_trial(standing, board, varying) for standing in standings],
        "sharedConfig": _config_texts({key: value for key, value in configs[0].items() if key not in varying}),
        "metrics": [metric | {"name": spelt_out(metric["name"])} for metric in curves.metrics],
        "arrays": curves.arrays,
        "axes": parameter_axes(findings)[:MAX_AXES],
        "score": _axis(f"{board.criterion.column} {board.criterion.metric}", [s.score for s in standings]),
        "lowerIsBetter": board.criterion.mode == "min",
        "descent": findings.descent and _descent(findings.descent, findings),
    }


def _trial(standing: Standing, board: Leaderboard, varying: set[str]) -> dict[str, Any]:
    trial = standing.trial
    return {
        "name": spelt_out(board.short_names[trial.name]),
        "fullName": spelt_out(trial.name),
        "sweep": spelt_out(trial.sweep),
        "status": trial.status,
        "tags": list(map(spelt_out, trial.tags)),
        "turns": standing.has_turns,
        "isReplaced": trial.status == REPLACED,
        "config": _config_texts({key: value for key, value in standing.config.items() if key in varying}),
    }


def _config_texts(config: Config) -> list[list[str]]:
    return [[spelt_out(key.removeprefix(CONFIG_PREFIX)), spelt_out(str(value))] for key, value in config.items()]


def _columns(board: Leaderboard) -> list[dict[str, Any]]:
    """The leaderboard's, after the name. The download has every figure, and the table those that people read."""
    places, criterion = board.places, board.criterion
    figures = list(places[0].figures)
    if board.is_grouped:
        spare = ("/std", "/ci_low", "/ci_high", "best_step/mean")
        interval = (f"{criterion.column}/ci_low", f"{criterion.column}/ci_high")
        figures = [name for name in figures if name in interval or not name.endswith(spare)]
    figures.sort(key=lambda name: name.partition("/")[0] != criterion.column)
    columns: list[tuple[str, list[Any]]] = [(name, [place.figures[name] for place in places]) for name in figures]
    columns.append(("status", list(map(status_of, places))))
    columns += [(SWEEP, [place.sweep for place in places])] * any(place.sweep for place in places)
    columns += [(key, [place.config.get(key) for place in places]) for key in board.keys]
    return [_column(title, values) for title, values in columns]


def _column(title: str, values: Sequence[Any]) -> dict[str, Any]:
    """JSON has no NaN, infinity or long integers, so the exact values go as text."""
    plain = title.replace("/ci_low", " 95% low").replace("/ci_high", " 95% high").replace("/mean", " mean")
    return {
        "title": spelt_out(title.removeprefix(CONFIG_PREFIX) if title.startswith(CONFIG_PREFIX) else plain),
        "isStatus": title == "status",
        "isNumeric": is_numeric(values),
        "shown": list(map(cell, values)),
        "exact": ["" if value is None else spelt_out(str(value)) for value in values],
    }


def _csv(board: Leaderboard) -> str:
    table = with_metric_named(board)
    pieces: list[bytes] = []
    write_csv(pieces.append, table.schema, [table], ",", decimal_comma=False)
    return b"".join(pieces).decode()


def parameter_axes(findings: Findings) -> list[dict[str, Any]]:
    """One for each parameter that varies, the most important first."""
    standings = findings.standings
    trials, configs = [standing.trial for standing in standings], [standing.config for standing in standings]
    seeds = findings.grouping.keys(trials)
    keys = [key for key in shown_keys(trials, configs) if key not in seeds]
    columns = {key.removeprefix(CONFIG_PREFIX): [config.get(key) for config in configs] for key in keys}
    if len({trial.sweep for trial in trials}) > 1:
        columns[unused_name(SWEEP, columns)] = [trial.sweep for trial in trials]
    order = findings.importance.table["parameter"].to_pylist()
    return [_axis(name, columns[name]) for name in dict.fromkeys([*order, *columns]) if name in columns]


def _axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """``values`` become finite numbers or indices into ``categories``, and None where they have no place."""
    axis = {"name": spelt_out(name), "shown": list(map(cell, values))}
    if is_numeric(values):
        numbers = [number if math.isfinite(number) else None for number in floats_of(column_of(values)).tolist()]
        return axis | {"kind": "log" if is_log_scaled(values) else "linear", "values": numbers}
    texts = [cell(value) if value is not None else "None" for value in values]
    categories = {text: index for index, text in enumerate(sorted(set(texts)))}
    return axis | {"kind": "category", "categories": list(categories), "values": [categories[text] for text in texts]}


def _descent(descent: Descent, findings: Findings) -> dict[str, Any]:
    def short(name: str) -> str:
        return spelt_out(findings.board.short_names.get(name, name))

    configs = [stage.config for stage in descent.stages]
    return {
        "takeovers": [[short(t.donor), t.donor_step, short(t.taker), t.step] for t in descent.takeovers],
        "stages": [[short(stage.trial), stage.first_step, stage.last_step] for stage in descent.stages],
        "schedules": [
            _axis(key.removeprefix(CONFIG_PREFIX), [config.get(key) for config in configs])
            for key in varying_keys(configs)[:MAX_AXES]
        ],
    }
