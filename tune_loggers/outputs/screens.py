"""What the commands print: each answer as lines for a terminal of a given width."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.leaderboard import Leaderboard, Place, error_of, status_of
from tune_loggers.analysis.lineage import Leg, schedule
from tune_loggers.analysis.names import counted, label, listed, short_names, totals
from tune_loggers.analysis.seeds import varying_keys
from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.outputs.terminal import Column, folded, natural_width, table_lines
from tune_loggers.reading.statuses import Config, TrialInfo

if TYPE_CHECKING:
    import pandas as pd

_BAR_WIDTH = 20


def _paragraphs(texts: Sequence[str | None], width: int) -> list[str]:
    return [line for text in texts if text for line in folded(spelt_out(text), width)]


def _config_layouts(configs: Sequence[Config], keys: Sequence[str]) -> list[list[Column]]:
    """Ways to show the configs, the widest first. The last is one column for all keys, which can fold."""

    def rounded(value: Any) -> Any:
        return float(f"{value:.4g}") if isinstance(value, float) else value

    short = [{key: rounded(config.get(key)) for key in keys} for config in configs]
    return [
        [Column(key, [config.get(key) for config in configs]) for key in keys],
        [Column(key.removeprefix(CONFIG_PREFIX), [config[key] for config in short]) for key in keys],
        [Column("config", [label(config, keys) for config in short])] if keys else [],
    ]


def _first_that_fits(tables: Sequence[list[Column]], width: int) -> list[Column]:
    return next((columns for columns in tables if natural_width(columns) <= width), tables[-1])


def leaderboard_lines(board: Leaderboard, width: int, names_metric: bool) -> tuple[list[str], list[str]]:
    """The prose and the table. A table that is to stand alone ``names_metric`` in a column, as a file does."""
    places = board.places
    shown = f" Showing {len(places):,} of {board.size:,} rows." if len(places) < board.size else ""
    heading = f"Ranked by the {board.criterion}. {totals(board.trials)}."
    best = board.winner.checkpoint if board.winner else None
    checkpoint = f"Best checkpoint: {best.folder}" if best else None
    columns = [Column(TRIAL, [board.short_names.get(place.name, place.name) for place in places])]
    if any(place.sweep and not place.name.startswith(place.sweep) for place in places):
        columns.append(Column("sweep", [place.sweep for place in places]))
    columns += [Column(name, [place.figures[name] for place in places]) for name in places[0].figures]
    columns.append(Column("status", list(map(status_of, places))))
    if any(place.checkpoint for place in places):
        columns.append(Column("checkpoint", [_short_checkpoint(place, board) for place in places]))
    chosen = _first_that_fits(list(_leaderboard_layouts(board, columns)), width)
    if names_metric:  # Under COLUMNS, it must not take the room of what differs between the rows.
        chosen = _first_that_fits([[*chosen, Column("metric", [board.criterion.metric] * len(places))], chosen], width)
    lacks = [column.title for column in columns if column.title not in {kept.title for kept in chosen}]
    room = f"No room for {listed(lacks)}; -o writes every column." if lacks else None
    above = _paragraphs([heading + shown, board.verdict, checkpoint, room], width)
    return above, table_lines(chosen, width, errors=list(map(error_of, places)))


def _leaderboard_layouts(board: Leaderboard, columns: list[Column]) -> Iterator[list[Column]]:
    """The table, with more and more of what matters least left out."""
    whole, short, folding = _config_layouts([place.config for place in board.places], board.keys)
    yield columns + whole
    others = [name for name in ("last", "best") if name != board.criterion.column]
    if board.is_grouped:  # A group's name already has its config.
        spreads = [f"{name}/{figure}" for name in others for figure in ("std", "ci_low", "ci_high")]
        spare = [["checkpoint", "best_step/mean", *spreads], [f"{board.criterion.column}/std"]]
        spare, short, folding = [*spare, [f"{name}/mean" for name in others]], [], []
    else:
        spare = [["best_step"], ["checkpoint"], others]
    for titles in [[], *spare]:
        columns = [column for column in columns if column.title not in titles]
        yield columns + short
    yield columns + folding


def _short_checkpoint(place: Place, board: Leaderboard) -> str | None:
    if place.checkpoint is None:
        return None
    folder = place.checkpoint.folder
    if folder.parent == place.members[0].trial.folder:
        return folder.name
    owner = next((board.short_names[t.name] for t in board.trials if t.folder == folder.parent), str(folder.parent))
    return f"{owner}/{folder.name}"


def metrics_lines(frame: pd.DataFrame, width: int) -> list[str]:
    def known(value: Any) -> Any:
        return None if isinstance(value, float) and math.isnan(value) else value

    return table_lines([Column(name, list(map(known, frame[name].tolist()))) for name in frame.columns], width)


def importance_lines(frame: pd.DataFrame, metric: str, width: int) -> list[str]:
    if frame.empty:
        return ["No hyperparameter varies between the trials that have a value."]
    shares, evident = frame["importance"].tolist(), frame["evident"].tolist()
    found = f"What decides {metric}:" if any(evident) else f"There is no evidence that any parameter decides {metric}."
    columns = [
        Column("parameter", frame["parameter"].tolist()),
        Column("importance", [None if math.isnan(share) else round(share, 2) for share in shares]),
        Column("evident", ["yes" if is_evident else "no evidence" for is_evident in evident]),
        Column("", ["█" * round(s * _BAR_WIDTH) if shown else "" for s, shown in zip(shares, evident, strict=True)]),
    ]
    return [*_paragraphs([found], width), *table_lines(columns, width)]


def lineage_lines(legs: Sequence[Leg], trials: Sequence[TrialInfo], metric: str | None, width: int) -> list[str]:
    names, stages = short_names(trials), schedule(legs, metric)
    results, owners = sum(stage.results for stage in stages), {stage.trial for stage in stages}
    heading = f"{counted(results, 'result')} of {counted(len(owners), 'trial')} led to {names[stages[-1].trial]}."
    columns = [
        Column(TRIAL, [names[stage.trial] for stage in stages]),
        Column("from step", [stage.first_step for stage in stages]),
        Column("to step", [stage.last_step for stage in stages]),
        Column("results", [stage.results for stage in stages]),
        *([Column(metric, [stage.value for stage in stages])] if metric else []),
    ]
    configs = [stage.config for stage in stages]
    keys = varying_keys(configs) or varying_keys([trial.first_config for trial in trials if trial.results])
    columns = _first_that_fits([columns + layout for layout in _config_layouts(configs, keys)], width)
    return [*_paragraphs([heading], width), *table_lines(columns, width)]
