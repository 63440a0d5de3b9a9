"""What the commands print: each answer as lines for a terminal of a given width."""

from __future__ import annotations

import html
import math
import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from tune_loggers.analysis.leaderboard import MEAN_RANK, Candidate
from tune_loggers.analysis.lineage import lineage_of, schedule
from tune_loggers.analysis.names import USAGE, domain_text, label, short_names
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.seeds import varying_keys
from tune_loggers.analysis.space import MAX_SETTINGS_SHOWN, overlap, varying_leaves
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.core.text import counted, duration, escape_controls, figure, file_size, listed, shortened
from tune_loggers.outputs.describe import description_of, how_to_repeat, origin_facts, trial_to_show
from tune_loggers.outputs.terminal import Column, cell, flag_columns, natural_width, paragraphs, sparkline, table_lines
from tune_loggers.reading.configs import FlatConfig, flat_config
from tune_loggers.reading.statuses import TrialInfo
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.storage.location import printable

if TYPE_CHECKING:
    import pandas as pd

_BAR_WIDTH = 20
_PREVIEW_ROWS, _PREVIEW_WIDTH = 10, 110


def config_layouts(configs: Sequence[FlatConfig], keys: Sequence[str]) -> list[list[Column]]:
    """Ways to show the configs, the widest first. The last is one column for all keys, which can fold."""

    def rounded(value: Any) -> Any:
        return float(f"{value:.4g}") if isinstance(value, float) else value

    configs = [{key: shortened(v) if isinstance(v, str) else v for key, v in config.items()} for config in configs]
    short = [{key: rounded(config[key]) for key in keys if key in config} for config in configs]
    return [
        [Column(key, [config.get(key) for config in configs]) for key in keys],
        [Column(key.removeprefix(CONFIG_PREFIX), [config.get(key) for config in short]) for key in keys],
        [Column("config", [label(config, keys) for config in short])] if keys else [],
    ]


def first_that_fits(tables: Sequence[list[Column]], width: int) -> list[Column]:
    return next((columns for columns in tables if natural_width(columns) <= width), tables[-1])


def summary_of(ranking: Ranking, top: int | None, width: int, names_metric: bool) -> tuple[list[str], ...]:
    """The lines of the verdict, the heading and the table. With ``names_metric`` the table can stand alone."""
    board, rows = ranking.board, ranking.board.rows[:top]
    shown = f" Showing {len(rows):,} of {len(board.rows):,} rows." if len(rows) < len(board.rows) else ""
    until = ranking.reader.until and f",{ranking.reader.until}"
    within = f" within each {ranking.grouping.task_noun}" if ranking.grouping.has_tasks else ""
    heading = f"Ranked by the {ranking.criterion}{until}{within}. {ranking.totals}{shown}"
    columns = [Column(TRIAL, [ranking.short_names.get(row.name, row.name) for row in rows])]
    if any(row.sweep and not row.name.startswith(row.sweep) for row in rows):
        columns.append(Column("sweep", [row.sweep for row in rows]))
    titles, own = list(rows[0].figures), _ranked_by(ranking)
    if own == "peak" or ranking.grouping.has_tasks:
        titles.sort(key=lambda title: (title != MEAN_RANK, not title.startswith("peak")))
    else:  # Any peak only repeats the best value.
        titles = [title for title in titles if title.partition("/")[0] != "peak"]
    columns += [Column(title, [row.figures[title] for row in rows]) for title in titles]
    columns.append(Column("status", [row.status for row in rows]))
    columns += flag_columns({name: [row.flags[name] for row in rows] for name in rows[0].flags})
    columns += _checkpoint_columns(ranking, rows)
    chosen = first_that_fits(list(_leaderboard_layouts(ranking, rows, columns)), width)
    if names_metric:  # That column is the first to go if COLUMNS leaves no room.
        chosen = first_that_fits([[*chosen, Column("metric", [ranking.criterion.metric] * len(rows))], chosen], width)
    lacks = [column.title for column in columns if column.title not in {kept.title for kept in chosen}]
    room = f"No room for {listed(lacks)}; -o writes every column." if lacks else None
    verdict = paragraphs([ranking.verdict.text], width) + paragraphs([one.text for one in ranking.caveats], width, "- ")
    if checkpoint := ranking.checkpoint_text:  # It is not folded, so that it can be copied.
        verdict.append(escape_controls(checkpoint))
    table = table_lines(chosen, width, errors=[row.error for row in rows])
    return verdict, paragraphs([heading, room], width), table


def _ranked_by(ranking: Ranking) -> str:
    criterion = ranking.criterion
    return "best" if criterion.kind == "peak" and not criterion.is_averaged else criterion.column


def _checkpoint_columns(ranking: Ranking, rows: Sequence[Candidate]) -> list[Column]:
    """Each row's checkpoint. Its step and value get columns only if they differ from those of the best result."""
    found = ranking.board.checkpoints(rows)
    if not any(found):
        return []
    owners = {trial.folder: ranking.short_names[trial.name] for trial in ranking.trials}

    def short(row: Candidate, folder: StoredPath) -> str:
        is_own = not ranking.grouping and folder.parent == row.members[0].trial.folder
        return folder.name if is_own else f"{owners.get(folder.parent, folder.parent)}/{folder.name}"

    pairs = list(zip(rows, found, strict=True))
    columns = [Column("checkpoint", [one and short(row, one.folder) for row, one in pairs])]
    if any(one and one.step is not None and one.step != row.figures.get("best_step") for row, one in pairs):
        columns.append(Column("checkpoint_step", [one and one.step for one in found]))
        columns.append(Column("checkpoint_value", [one and one.value for one in found]))
    return columns


def _leaderboard_layouts(ranking: Ranking, rows: Sequence[Candidate], columns: list[Column]) -> Iterator[list[Column]]:
    """Ever narrower versions of the table. Each leaves out more of the columns that matter least."""
    whole, short, folding = config_layouts([row.config for row in rows], ranking.board.keys.all)
    yield columns + whole
    others = [name for name in ("last", "best") if name != _ranked_by(ranking)]
    checkpoint = ["checkpoint", "checkpoint_step", "checkpoint_value"]
    if ranking.grouping:  # A group's name already has its config.
        spreads = [f"{name}/{part}" for name in others for part in ("std", "ci_low", "ci_high")]
        spare = [[*checkpoint, "best_step/mean", *spreads], [f"{_ranked_by(ranking)}/std"]]
        further = ranking.board.further.values()
        intervals = [f"{name}/{part}" for name in further for part in ("ci_low", "ci_high")]
        spare = [*spare, [f"{name}/mean" for name in others], intervals, [f"{name}/std" for name in further]]
        short, folding = [], []
    else:
        spare = [["best_step"], checkpoint, others]
    for titles in [[], *spare]:
        columns = [column for column in columns if column.title not in titles]
        yield columns + short
    yield columns + folding


def _preview(ranking: Ranking) -> tuple[list[str], list[Column]]:
    """Sentences, and the first rows of the leaderboard with the parameters that vary first."""
    try:
        board = ranking.with_goal().board
    except (ValueError, OSError) as error:  # A repr must not raise, so it says why there is no answer.
        return [f"Sweep({listed([printable(path) for path in ranking.reader.paths])}): {error}"], []
    rows = board.rows[:_PREVIEW_ROWS]
    columns = config_layouts([row.config for row in rows], board.keys.all)[1]
    if not (ranking.grouping and columns) or any(row.sweep for row in rows):
        columns.append(Column(TRIAL, [ranking.short_names.get(row.name, row.name) for row in rows]))
    own = ranking.criterion.column
    figures = [f"{own}/mean", f"{own}/std", "count"] if ranking.grouping else [own]
    figures = [MEAN_RANK, "count"] if ranking.grouping.has_tasks else figures
    columns += [Column(name, [row.figures[name] for row in rows]) for name in figures]
    texts = [ranking.verdict.text, *(f"- {caveat.text}" for caveat in ranking.caveats)]
    texts += [f"The first {len(rows)} of {len(board.rows):,} rows:"] if len(rows) < len(board.rows) else []
    return texts, [*columns, Column("status", [row.status for row in rows])]


def preview_text(ranking: Ranking) -> str:
    texts, columns = _preview(ranking)
    table = table_lines(columns, _PREVIEW_WIDTH) if columns else []
    return click.unstyle("\n".join([*paragraphs(texts, _PREVIEW_WIDTH), *table]))


def preview_html(ranking: Ranking) -> str:
    import pandas as pd

    texts, columns = _preview(ranking)
    rows = zip(*(map(cell, column.values) for column in columns), strict=True)
    table = pd.DataFrame(rows, columns=[cell(column.title) for column in columns]).to_html(index=False)
    return "".join(f"<p>{html.escape(escape_controls(text))}</p>" for text in texts) + (table if columns else "")


def frame_lines(frame: pd.DataFrame, width: int) -> list[str]:
    return table_lines([Column(name, _cells(frame, name)) for name in frame.columns], width)


def _cells(frame: pd.DataFrame, name: str) -> list[Any]:
    return [None if is_gap else value for value, is_gap in zip(frame[name].tolist(), frame[name].isna(), strict=True)]


def importance_lines(frame: pd.DataFrame, width: int) -> list[str]:
    verdict = paragraphs([frame.attrs["verdict"]], width)
    if frame.empty:
        return verdict
    shares, evident = frame["importance"].tolist(), frame["evident"].tolist()
    otherwise = "no evidence" if frame.attrs["tested"] else "not tested"
    columns = [
        Column("parameter", frame["parameter"].tolist()),
        Column("importance", [None if math.isnan(share) else round(share, 2) for share in shares]),
        Column("evident", ["yes" if is_evident else otherwise for is_evident in evident]),
        Column("", ["█" * round(s * _BAR_WIDTH) if shown else "" for s, shown in zip(shares, evident, strict=True)]),
    ]
    return [*verdict, *table_lines(columns, width)]


def schedule_of(ranking: Ranking, trial: str | None, width: int) -> tuple[dict[str, Any], list[str]]:
    """The stages that led to a trial's weights: as ``rows`` with the ``metric`` of their values, and as lines."""
    metric = next(iter(ranking.reader.metrics), None)
    stages, trials = schedule(lineage_of(ranking, trial), metric), ranking.reader.unfiltered
    rows = [stage._asdict() for stage in stages]
    configs = [row.pop("config") for row in rows]
    names, results = short_names(trials), sum(stage.results for stage in stages)
    owners = [names[stage.trial] for stage in stages]
    heading = f"{counted(results, 'result')} of {counted(len(set(owners)), 'trial')} led to {owners[-1]}."
    titles = {"first_step": "from step", "last_step": "to step", "results": "results", "value": metric}
    columns = [Column(TRIAL, owners)]
    columns += [Column(title, [row[field] for row in rows]) for field, title in titles.items() if title]
    keys = varying_keys(configs) or varying_keys([trial.first_config for trial in trials if trial.results])
    columns = first_that_fits([columns + layout for layout in config_layouts(configs, keys)], width)
    data = {"metric": metric, "rows": [row | config for row, config in zip(rows, configs, strict=True)]}
    return data, [*paragraphs([heading], width), *table_lines(columns, width)]


def sweeps_lines(frame: pd.DataFrame, width: int) -> list[str]:
    shown = frame.assign(commit=[commit and commit[:7] for commit in _cells(frame, "commit")])
    shown["bytes"] = [size and file_size(size) for size in _cells(frame, "bytes")]
    shown = shown.rename(columns={"bytes": "size"}).drop(columns=[] if frame["note"].notna().any() else ["note"])
    for name in ("started", "updated"):
        shown[name] = [
            time and f"{time.to_pydatetime(warn=False).astimezone():%Y-%m-%d %H:%M}" for time in _cells(frame, name)
        ]
    return frame_lines(shown, width)


def description_with_lines(ranking: Ranking, wanted: str | None, width: int) -> tuple[dict[str, Any], list[str]]:
    """A trial's description, and that as lines. Paths, commands and tracebacks stay unfolded, for copying."""
    trial = description_of(info := trial_to_show(ranking, wanted), ranking.reader)

    def pairs(values: dict[str, Any], left_out: str) -> list[str]:
        return [f"{key}: {cell(value)}" for key, value in values.items() if value is not None and key != left_out]

    goal = {"min": "lowest", "max": "highest"}.get(trial["mode"])
    heading = f"{trial['trial']}: {trial['status']}, {counted(trial['results'] or 0, 'result')}"
    heading += f" up to step {figure(trial['step'])}." if trial["results"] else "."
    heading += f" Its {goal} {trial['metric']} is {figure(trial['best'])}." if trial["best"] is not None else ""
    notes = trial["notes"] + ([f"Tags: {', '.join(trial['tags'])}"] if trial["tags"] else [])
    commands, not_restored = how_to_repeat(info)
    sections = [
        ("Error", (trial["error"] or "").splitlines()),
        ("The end of its output", (trial["output"] or "").splitlines()),
        ("Notes", [*notes, "It is excluded from the answers."] if trial["excluded"] else notes),
        ("Time and memory", _usage_lines(trial)),
        ("Config", _config_lines(trial, ranking.reader.unfiltered)),
        ("Search space", [f"{key}: {domain_text(one)}" for key, one in (trial["search_space"] or {}).items()]),
        ("Restarts", [", ".join(pairs(one, "time")) for one in trial["restarts"]]),
        ("Checkpoints", [", ".join([one["path"], *pairs(one, "path")]) for one in trial["checkpoints"]]),
        *(("Origin before a restore", _origin_lines(one, width)) for one in trial["earlier_origins"]),
        ("Origin", _origin_lines(trial["origin"], width) or ["Not recorded."]),
        ("What running it again cannot restore", not_restored),
        ("To run it again", commands),
    ]
    lines = paragraphs([heading], width)
    for title, own in sections:
        if own:
            lines += ["", click.style(title, bold=True), *(f"  {escape_controls(line.expandtabs())}" for line in own)]
    return trial, lines


def _usage_lines(trial: dict[str, Any]) -> list[str]:
    lines, samples = [f"ran for {duration(trial['seconds'])}"] if trial["seconds"] is not None else [], trial["system"]
    for field, title in USAGE.items():
        if values := [sample[field] for sample in samples if field in sample]:
            peak = file_size(max(values)) if field.endswith("bytes") else f"{max(values):.0f}%"
            limit = f" of {file_size(samples[-1]['memory_limit_bytes'])}" if field == "memory_bytes" else ""
            lines.append(f"{title:<10}  {sparkline(np.array(values, float), from_zero=True)}  peak {peak}{limit}")
    return lines


def _config_lines(trial: dict[str, Any], others: Sequence[TrialInfo]) -> list[str]:
    """A line for each setting. A large config, such as RLlib's, shows only what was searched or varies."""
    config = {key.removeprefix(CONFIG_PREFIX): value for key, value in flat_config(trial["config"]).items()}
    shown = list(config)
    if len(config) > MAX_SETTINGS_SHOWN:
        searched = [*(trial["search_space"] or ()), *varying_leaves([t.nested_config for t in others if t.results])]
        shown = [key for key in config if any(overlap(key, one) for one in searched)]
    lines = [f"{key}: {shortened(str(config[key]))}" for key in shown]
    if hidden := len(config) - len(shown):
        lines.append(f"{counted(hidden, 'setting')} were not searched; --json has them all.")
    return lines


def _origin_lines(origin: dict[str, Any], width: int) -> list[str]:
    diff = origin["diff"]
    facts = origin_facts(origin, counted(len(diff.splitlines()), "line") if diff else "none" if diff == "" else None)
    packages = ", ".join(f"{name} {version}" for name, version in (origin["packages"] or {}).items())
    folded = paragraphs([packages and f"packages: {packages}"], width - 2)
    return [*(f"{title}: {text}" for title, text in facts.items()), *folded]


def differences_lines(frame: pd.DataFrame, width: int) -> list[str]:
    def text(key: str, value: Any) -> Any:
        if key == "origin/command" and value:
            return shlex.join(value)
        if value is not None and key.startswith(("result/seconds", "result/peak_")):
            return file_size(value) if key.endswith("bytes") else duration(value)
        return domain_text(value) if isinstance(value, dict) else None if value is None else shortened(str(value))

    columns = [Column(side, list(map(text, frame["key"], frame[side]))) for side in "ab"]
    caveats = paragraphs(frame.attrs["caveats"], width)
    verdict = paragraphs([frame.attrs["verdict"]], width)
    if frame.empty:
        return [*caveats, "Nothing else differs." if caveats else "Nothing differs."]
    return [*verdict, *table_lines([Column("key", list(frame["key"])), *columns], width), *caveats]


def paper_table_lines(frame: pd.DataFrame, width: int) -> list[str]:
    columns = [Column(title, cells) for title, *cells in zip(*frame.attrs["grid"], strict=True)]
    caption = frame.attrs["caption"].replace("Bold marks", "A star marks").replace("is bold", "has a star")
    notes = [*paragraphs([caption], width), *paragraphs(frame.attrs["caveats"], width, "- ")]
    return [*table_lines(columns, width), "", *notes]


def suggestion_lines(frame: pd.DataFrame, width: int) -> list[str]:
    """The advice as Python comments, and then the ``param_space``, so that the whole output can be pasted."""
    advice = [f"{row['parameter']}: {row['action']}. {row['reason']}" for row in frame.to_dict("records")]
    prose = [
        *paragraphs([frame.attrs["verdict"]], width - 2),
        *paragraphs([*advice, *frame.attrs["caveats"]], width - 2, "- "),
    ]
    return [*(f"# {line}" for line in prose), "from ray import tune", "", f"param_space = {frame.attrs['param_space']}"]
