"""The findings as plain data for the page's scripts. Users' text is only ever set as text there."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tune_loggers.analysis.importance import is_log_scaled, is_numeric, parameter_columns
from tune_loggers.analysis.scores import TrialScore
from tune_loggers.analysis.seeds import SWEEP, varying_keys
from tune_loggers.analysis.sweep import Sweep
from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.columns import CONFIG_PREFIX, column_of, floats_of
from tune_loggers.formats.record import REPLACED
from tune_loggers.outputs.destination import write_csv
from tune_loggers.outputs.ranking import with_metric_named
from tune_loggers.outputs.report.findings import Findings, Lineage
from tune_loggers.outputs.report.packing import PackedCurves
from tune_loggers.outputs.terminal import cell, flag_columns
from tune_loggers.reading.statuses import Config

MAX_AXES = 12


def page_data(findings: Findings, curves: PackedCurves) -> dict[str, Any]:
    sweep = findings.sweep
    board, scores = sweep.board, sweep.scores
    indices = {score: index for index, score in enumerate(scores)}
    configs = [score.config for score in scores]
    varying = set(varying_keys(configs))
    rows, rank = [], 0
    for row, checkpoint in zip(board.rows, board.checkpoints(board.rows), strict=True):
        rank += row.is_ranked
        rows.append(
            {
                "name": spelt_out(sweep.short_names.get(row.name, row.name)),
                "label": "" if board.is_grouped else board.keys.label(row.members[0].trial, row.config),
                "rank": rank if row.is_ranked else None,
                "trials": [indices[member] for member in row.members],
                "checkpoint": checkpoint and spelt_out(str(checkpoint.folder)),
                "error": cell(row.error),
            }
        )
    return {
        "xLabel": spelt_out(sweep.x_label),
        "grouped": board.is_grouped,
        "columns": _columns(sweep),
        "rows": rows,
        "csv": _csv(sweep),
        "trials": [_trial(score, sweep, varying) for score in scores],
        "sharedConfig": _config_texts({key: value for key, value in configs[0].items() if key not in varying}),
        "metrics": [metric | {"name": spelt_out(metric["name"])} for metric in curves.metrics],
        "arrays": curves.arrays,
        "axes": parameter_axes(findings)[:MAX_AXES],
        "score": _axis(f"{sweep.criterion.column} {sweep.criterion.metric}", [s.value for s in scores]),
        "lowerIsBetter": sweep.criterion.sign > 0,
        "descent": findings.lineage and _descent(findings.lineage, findings),
    }


def _trial(score: TrialScore, sweep: Sweep, varying: set[str]) -> dict[str, Any]:
    trial = score.trial
    return {
        "name": spelt_out(sweep.short_names[trial.name]),
        "fullName": spelt_out(trial.name),
        "sweep": spelt_out(trial.sweep),
        "status": trial.status,
        "tags": list(map(spelt_out, trial.tags)),
        "turns": score.has_exploits,
        "isReplaced": trial.status == REPLACED,
        "config": _config_texts({key: value for key, value in score.config.items() if key in varying}),
    }


def _config_texts(config: Config) -> list[list[str]]:
    return [[spelt_out(key.removeprefix(CONFIG_PREFIX)), spelt_out(str(value))] for key, value in config.items()]


def _columns(sweep: Sweep) -> list[dict[str, Any]]:
    """The leaderboard's, after the name. The download has every figure, and the table those that people read."""
    rows, criterion = sweep.board.rows, sweep.criterion
    figures = list(rows[0].figures)
    if sweep.grouping:
        spare = ("/std", "/ci_low", "/ci_high", "best_step/mean")
        interval = (f"{criterion.column}/ci_low", f"{criterion.column}/ci_high")
        figures = [name for name in figures if name in interval or not name.endswith(spare)]
    figures.sort(key=lambda name: name.partition("/")[0] != criterion.column)
    columns: list[tuple[str, Sequence[Any]]] = [(name, [row.figures[name] for row in rows]) for name in figures]
    columns.append(("status", [row.status for row in rows]))
    columns += flag_columns({name: [row.flags[name] for row in rows] for name in rows[0].flags})
    columns += [(SWEEP, [row.sweep for row in rows])] * any(row.sweep for row in rows)
    columns += [(key, [row.config.get(key) for row in rows]) for key in sweep.board.keys.all]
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


def _csv(sweep: Sweep) -> str:
    table = with_metric_named(sweep)
    pieces: list[bytes] = []
    write_csv(pieces.append, table.schema, [table], ",", decimal_comma=False)
    return b"".join(pieces).decode()


def parameter_axes(findings: Findings) -> list[dict[str, Any]]:
    """One for each parameter that varies, the most important first."""
    sweep = findings.sweep
    columns = parameter_columns(sweep.scores, sweep.grouping)
    order = sweep.importance.table["parameter"].to_pylist()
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


def _descent(lineage: Lineage, findings: Findings) -> dict[str, Any]:
    def short(name: str) -> str:
        return spelt_out(findings.sweep.short_names.get(name, name))

    configs = [stage.config for stage in lineage.stages]
    return {
        "takeovers": [[short(t.donor), t.donor_step, short(t.taker), t.step] for t in lineage.exploits],
        "stages": [[short(stage.trial), stage.first_step, stage.last_step] for stage in lineage.stages],
        "schedules": [
            _axis(key.removeprefix(CONFIG_PREFIX), [config.get(key) for config in configs])
            for key in varying_keys(configs)[:MAX_AXES]
        ],
    }
