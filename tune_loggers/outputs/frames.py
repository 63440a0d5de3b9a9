"""The answers that are tables, as DataFrames. The methods of `Sweep` describe their columns."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from tune_loggers.analysis.comparable import one_rank_of_each_job
from tune_loggers.analysis.lineage import lineage_of
from tune_loggers.analysis.names import prominence, warn_of_unmatched
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.space import param_space_source
from tune_loggers.analysis.suggest import suggest
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import (
    MIXED,
    STEP,
    TRIAL,
    concatenate,
    floats_of,
    is_metric,
    table_of,
    to_dataframe,
    with_config_last,
)
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.core.text import listed
from tune_loggers.core.values import grouped
from tune_loggers.formats.record import FAILED, RUNNING
from tune_loggers.formats.system import FIELDS
from tune_loggers.outputs.destination import Output
from tune_loggers.reading.checkpoints import existing
from tune_loggers.reading.notes import joined_texts, notes_in
from tune_loggers.reading.reader import Selection

_KINDS = {pa.int64(): "number", pa.float64(): "number", pa.bool_(): "flag", MIXED: "mixed"}
_REFERENCE = re.compile(r"<array \w+ ([\dx]+) \w+>")
_PICTURE = re.compile(r"<PIL\.|<Figure |Figure\(\d")
_CHANNELS = (1, 3, 4)
_FACTS = ("stopped_early", "missing_results", "rank", "seconds", "excluded")


def frame_of(table: pa.Table, **attrs: Any) -> pd.DataFrame:
    frame: pd.DataFrame = to_dataframe(table)
    frame.attrs.update(attrs)
    return frame


def _as_times(seconds: pd.Series[Any]) -> pd.Series[Any]:
    return pd.to_datetime(seconds.astype(float), unit="s", utc=True)


def leaderboard_frame(ranking: Ranking, top: int | None, target: Output | None) -> pd.DataFrame:
    if target:
        table = ranking.board.table_for_a_file(top)
        target.write(table.schema, [table], "summary", remarks=ranking.remarks())
    return frame_of(ranking.board.table(top), **ranking.answer())


def importance_frame(ranking: Ranking) -> pd.DataFrame:
    table, verdict, notes, is_tested = ranking.importance
    for note in notes:
        log.warning("%s", note)
    return frame_of(table, **ranking.goal, verdict=verdict, caveats=notes, tested=is_tested)


def advice_frame(ranking: Ranking) -> pd.DataFrame:
    suggestion, rows = suggest(ranking), []
    for parameter, action, domain, reason in suggestion.advice:
        is_log = domain["kind"] == "loguniform" or bool(domain.get("log"))
        rows.append((parameter, action, domain.get("low"), domain.get("high"), is_log, domain.get("values"), reason))
    frame = pd.DataFrame(rows, columns=["parameter", "action", "low", "high", "log", "values", "reason"])
    caveats = [*suggestion.caveats, *(caveat.text for caveat in ranking.caveats_of_the_trials)]
    source = param_space_source(suggestion.space, suggestion.config)
    frame.attrs.update(**ranking.goal, verdict=suggestion.verdict, caveats=caveats, param_space=source)
    return frame


def lineage_frame(ranking: Ranking, trial: str | None, include: Globs, target: Output | None) -> pd.DataFrame:
    selection = Selection(include, None)
    tables = [rows.table for rows in lineage_of(ranking, trial, selection.keeps)]
    table = selection.apply(with_config_last(concatenate(tables)))
    warn_of_unmatched(selection.include, ranking.reader.files.column_names, "column")
    if target:
        target.write(table.schema, [table], "lineage")
    return frame_of(table)


def results_frame(reader: TrialReader, include: Globs, exclude: Globs, wall_time: bool) -> pd.DataFrame:
    selection, trials = Selection(include, exclude, wall_time), []
    if reader.takes_everything:  # This skips the statuses, which take time to find out.
        files = reader.open(selection.keeps, wall_time=wall_time)
        trials = [(selection.apply(trial.table), trial.superseded) for trial in files.trials(reader.progress)]
    if trials:
        if empty := [run.name for run in files.without_results if run.name not in files.unreadable]:
            log.info("%d of %d runs have no results: %s.", len(empty), len(files.runs), listed(empty, 10))
        files.finish(reader.strict, expects_all_rows=False)  # Someone may be reading a part of a log on purpose.
    else:
        trials = [(selection.apply(one.table), one.superseded) for _, one in reader.tables(selection.keeps, wall_time)]
        reader.require_results()
        files = reader.files
    tables, superseded = [table for table, _ in trials], sum(count for _, count in trials)
    warn_of_unmatched(selection.include, files.column_names, "column")
    return frame_of(with_config_last(concatenate(tables)), superseded_rows=superseded, unreadable=files.unreadable)


def trials_frame(reader: TrialReader) -> pd.DataFrame:
    reader.read()
    reader.check_metrics()
    metric, mode = (reader.criterion.metric, reader.criterion.mode) if reader.criterion else (None, None)
    rows, trials = [], sorted(reader.trials, key=lambda info: info.name)
    for info, checkpoint in zip(trials, existing(map(reader.latest_checkpoints.__getitem__, trials)), strict=True):
        score = reader.scores.get(info)
        row: dict[str, Any] = {TRIAL: info.name, "sweep": info.sweep, "status": info.status, "error": info.error}
        row |= {"results": info.results, STEP: info.step, "updated": info.updated}
        row |= {"checkpoint": checkpoint and str(checkpoint.folder), "tags": None}
        row |= {"last": score.last} if score else {}
        row |= {"best": score.best} if score and mode else {}
        row |= info.config | ({"diverged": score.diverged} if score else {})
        rows.append(row | {name: getattr(info, name) for name in _FACTS} | {"note": joined_texts(info.notes)})
    names = [TRIAL, "sweep", "status", "error", "results", STEP, "updated", "checkpoint", "tags", *_FACTS, "note"]
    frame = frame_of(table_of(row.items() for row in rows)) if rows else pd.DataFrame(columns=names)
    frame["updated"] = _as_times(frame["updated"])
    frame["tags"] = pd.Series([list(info.tags) for info in trials], dtype=object)
    frame.attrs.update(metric=metric, mode=mode)
    return frame


def system_frame(reader: TrialReader) -> pd.DataFrame:
    reader.read()
    rows = [{TRIAL: info.name, **sample} for info in reader.trials if not info.part for sample in info.samples]
    has_gpu = any("gpu_memory_bytes" in row for row in rows)
    frame = pd.DataFrame(rows, columns=[TRIAL, *(name for name in FIELDS if has_gpu or not name.startswith("gpu"))])
    return frame.assign(time=_as_times(frame["time"]))


def sweeps_frame(reader: TrialReader) -> pd.DataFrame:
    scores = reader.scores_by_own_goals()
    by_sweep = grouped(sorted(reader.trials, key=lambda info: info.updated or 0), lambda info: info.sweep)
    rows = []
    for name, own in by_sweep.items():
        trials = [info for info in own if not (info.part or info.is_further_rank)] or own
        goals = {(goal.metrics[0], next(iter(goal.modes), None)) for t in own if (goal := reader.goals.get(t.name))}
        metric, mode = goals.pop() if len(goals) == 1 else (None, None)
        counting = [scores[t] for t in own if mode and t.is_sound and not t.excluded and t in scores]
        values = [score.best for score in one_rank_of_each_job(counting) if score.best is not None]
        starts = [time for info in trials if (time := info.started or info.updated)]
        updates = [time for info in trials if (time := info.updated or info.started)]
        commits = [origin.get("commit") for info in trials for origin in info.record.origins]
        row = {"sweep": name, "started": min(starts, default=None), "updated": max(updates, default=None)}
        row |= {"trials": len(trials)} | {one: sum(t.status == one for t in trials) for one in (RUNNING, FAILED)}
        row |= {"metric": metric, "mode": mode, "best": (min if mode == "min" else max)(values, default=None)}
        folder = own[0].sweep_folder or own[0].folder.parent
        folder.names()  # This lists it, for its notes.
        row |= {"commit": commits[-1] if commits else None, "bytes": folder.total_size()}
        rows.append(row | {"note": joined_texts(notes_in(folder))})
    frame = frame_of(table_of(row.items() for row in rows))
    frame["started"], frame["updated"] = _as_times(frame["started"]), _as_times(frame["updated"])
    return frame.sort_values("started", ascending=False, ignore_index=True)


@dataclass
class _Counts:
    kinds: set[str] = field(default_factory=set)
    trials: int = 0
    results: int = 0
    lowest: float = np.nan
    highest: float = np.nan


def metrics_frame(reader: TrialReader, include: Globs) -> pd.DataFrame:
    """A row for each metric. Rewards and losses come first, and counters and timers last."""
    patterns = as_globs("include", include)
    wants, by_metric = TagFilter(patterns, None), dict[str, _Counts]()
    for _, trial in reader.tables(wants):
        for name, column in zip(trial.table.column_names, trial.table.columns, strict=True):
            if column.null_count == len(column) or not (is_metric(name) and wants(name)):
                continue
            counts = by_metric.setdefault(name, _Counts())
            counts.kinds.add(_KINDS.get(column.type) or _kind_of_text(column.drop_null()[-1].as_py()))
            counts.trials += 1
            counts.results += len(column) - column.null_count
            if column.type not in (pa.string(), pa.bool_()):
                values = floats_of(column)
                counts.lowest = float(np.fmin.reduce(values, initial=counts.lowest))
                counts.highest = float(np.fmax.reduce(values, initial=counts.highest))
    reader.require_results()
    warn_of_unmatched(patterns, by_metric, "metric", reader.files.column_names)
    rows = []
    for name, counts in sorted(by_metric.items(), key=lambda item: (*prominence(item[0]), item[0])):
        kind = next(iter(counts.kinds)) if len(counts.kinds) == 1 else "mixed"
        extremes = (counts.lowest, counts.highest) if kind in ("number", "mixed") else (None, None)
        rows.append((name, kind, counts.trials, counts.results, *extremes))
    names = ("metric", "type", "trials", "results", "min", "max")
    return frame_of(table_of(zip(names, row, strict=True) for row in rows)) if rows else pd.DataFrame(columns=names)


def _kind_of_text(text: str) -> str:
    """What a text cell holds. Arrays and pictures are text too: their JSON, a reference to a file, or a repr."""
    shape: Any = ()
    if reference := _REFERENCE.fullmatch(text):
        shape = list(map(int, reference[1].split("x")))
    elif _PICTURE.match(text):
        return "image"
    elif text.startswith("["):
        try:
            shape = np.array(json.loads(text), float).shape
        except (ValueError, TypeError) as error:
            return "text" if isinstance(error, json.JSONDecodeError) else "list"
    has_channels = 3 <= len(shape) <= 5 and (shape[-1] in _CHANNELS or shape[-3] in _CHANNELS)
    return ("image", "images", "video")[len(shape) - 3] if has_channels else "array" if shape else "text"
