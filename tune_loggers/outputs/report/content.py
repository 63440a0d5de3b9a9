"""A sweep as plain data for the page's scripts. Trials are known there by their index in ``ranking.scores``."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import pyarrow as pa

from tune_loggers.analysis.importance import is_log_scaled, parameter_columns
from tune_loggers.analysis.leaderboard import MEAN_RANK, Candidate
from tune_loggers.analysis.lineage import Stage, read_family, schedule
from tune_loggers.analysis.names import names_of
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.seeds import SWEEP, identity, varying_keys
from tune_loggers.analysis.text import escape_controls
from tune_loggers.analysis.where import with_elements
from tune_loggers.core.columns import CONFIG_PREFIX, STEP
from tune_loggers.outputs.destination import write_csv
from tune_loggers.outputs.export import with_metric_named
from tune_loggers.outputs.report.curves import SMOOTHING_WEIGHTS, Curves
from tune_loggers.outputs.report.pictures import Pictures
from tune_loggers.reading.statuses import FlatConfig

MAX_AXES = 12
_MAX_EXACT_INTEGER = 2**53 - 1  # in JavaScript


class Content:
    def __init__(self, ranking: Ranking, curves: Curves) -> None:
        self.ranking, self.curves, self.pictures = ranking, curves, Pictures(ranking)
        #: The same sweep with a row for each trial, so that every seed can be reached.
        self.by_trial = ranking.regrouped(over=()) if ranking.grouping else ranking
        self.indices = {trial.name: index for index, trial in enumerate(ranking.trials)}
        self.lineage = Lineage(ranking) if any(score.has_exploits for score in ranking.scores) else None
        # Single trials cannot be tested, so marking all of them would say nothing.
        self.contenders = ranking.verdict.contenders if ranking.grouping and len(ranking.verdict.contenders) > 1 else []
        self.pareto_front = [row for row in ranking.board.rows if row.flags.get("pareto")]

    def data(self) -> dict[str, Any]:
        """All of it, fit for JSON. The long texts of encoded numbers and pictures are already so."""
        metrics = [metric | {"name": _for_json(metric["name"])} for metric in self.curves.metrics]
        pictures = [
            {"tag": _for_json(tag), "trials": [[self.indices[name], own] for name, own in trials.items()]}
            for tag, trials in self.pictures.by_tag.items()
        ]
        return {**_for_json(self._tables()), "metrics": metrics, "pictures": pictures, "downloads": self._downloads()}

    def _tables(self) -> dict[str, Any]:
        ranking, criterion = self.ranking, self.ranking.criterion
        configs = [score.config for score in ranking.scores]
        # What --where sees and the table does not: the elements of lists, and values that changed later.
        latest = [with_elements(trial.config) for trial in ranking.trials]
        unseen = [
            {key: value for key, value in own.items() if key not in config or identity(value) != identity(config[key])}
            for own, config in zip(latest, configs, strict=True)
        ]
        return {
            "xLabel": ranking.x_label,
            "grouped": bool(ranking.grouping),
            "columns": self._columns(),
            "rows": self._rows(),
            "trials": self._trials(),
            "facts": self._facts(),
            "configs": _shared_and_own(configs),
            "latestConfigs": _shared_and_own(unseen),
            "smoothingWeights": SMOOTHING_WEIGHTS,
            "axes": self.axes[:MAX_AXES],
            "score": _axis(f"{criterion.column} {criterion.metric}", [score.value for score in ranking.scores]),
            "lowerIsBetter": criterion.sign > 0,
            "pareto": self._pareto_axes() if self.pareto_front else None,
            "lineage": self.lineage and self.lineage.data(),
        }

    def _downloads(self) -> dict[str, str]:
        """By file name, the CSV that ``summary`` writes."""
        sweeps = {"leaderboard.csv": self.ranking} | ({"trials.csv": self.by_trial} if self.ranking.grouping else {})
        return {name: _csv(with_metric_named(ranking)) for name, ranking in sweeps.items()}

    def trials_of(self, rows: Sequence[Candidate]) -> list[int]:
        return [
            self.indices[member.trial.name]
            for row in rows
            for member in row.members
            if member.trial.name in self.indices
        ]

    def _rows(self) -> list[dict[str, Any]]:
        rows, rank, contenders = [], 0, set(self.contenders)
        for row in self.ranking.board.rows:
            rank += row.is_ranked
            rows.append(
                {
                    "name": self.ranking.short_names.get(row.name, row.name),
                    "rank": rank if row.is_ranked else None,
                    "trials": self.trials_of([row]),
                    "marks": ["contender"] * (row in contenders) + ["pareto"] * row.flags.get("pareto", False),
                }
            )
        return rows

    def _trials(self) -> list[dict[str, Any]]:
        board = self.by_trial.board
        checkpoints = dict(zip((row.name for row in board.rows), board.checkpoints(board.rows), strict=True))
        return [
            {
                "name": self.ranking.short_names[trial.name],
                "names": names_of(trial),
                "label": board.keys.label(trial, score.config),
                "sweep": trial.sweep,
                "status": trial.status,
                "error": trial.error,
                "tags": trial.tags,
                "checkpoint": (checkpoint := checkpoints[trial.name]) and str(checkpoint.folder),
                "hasExploits": score.has_exploits,
                "diverged": score.diverged,
                "stoppedEarly": trial.stopped_early,
            }
            for score, trial in zip(self.ranking.scores, self.ranking.trials, strict=True)
        ]

    def _facts(self) -> list[tuple[str, list[Any]]]:
        """Further keys of --where, each with every trial's value. A metric's is its last."""
        scores, trials = self.ranking.scores, self.ranking.trials
        facts = {name: [getattr(t, name) for t in trials] for name in (STEP, "results", "missing_results")}
        facts |= {name: [getattr(score, name) for score in scores] for name in ("best", "last")}
        for name in (metric["name"] for metric in self.curves.metrics):
            curves = (self.curves.by_trial[score].get(name) for score in scores)
            facts[name] = [curve.values[-1].item() if curve and curve.values.size else None for curve in curves]
        return list(facts.items())

    def _columns(self) -> list[dict[str, Any]]:
        """The leaderboard's columns after the name: only those that people read, since the download has all."""
        rows, ranked_by = self.ranking.board.rows, self.ranking.criterion.column
        figures = list(rows[0].figures)
        if self.ranking.grouping:
            spare = ("/std", "/ci_low", "/ci_high", "best_step/mean")
            interval = (f"{ranked_by}/ci_low", f"{ranked_by}/ci_high")
            figures = [name for name in figures if name in interval or not name.endswith(spare)]
        figures.sort(key=lambda name: (name != MEAN_RANK, name.partition("/")[0] != ranked_by))
        columns = [(_plain_title(name), [row.figures[name] for row in rows]) for name in figures]
        columns.append(("status", [row.status for row in rows]))
        flags = {name: [row.flags[name] for row in rows] for name in rows[0].flags if name != "pareto"}
        columns += [(name, values) for name, values in flags.items() if any(values)]
        columns += [(SWEEP, [row.sweep for row in rows])] * any(row.sweep for row in rows)
        own = [{"title": title, "values": values, "isConfig": False} for title, values in columns]
        return own + [
            {"title": _name(key), "values": [row.config.get(key) for row in rows], "isConfig": True}
            for key in self.ranking.board.keys.all
        ]

    @cached_property
    def axes(self) -> list[dict[str, Any]]:
        """One for each parameter that varies, the most important first."""
        columns = parameter_columns(self.ranking.scores, self.ranking.grouping)
        order = self.ranking.importance.table["parameter"].to_pylist()
        return [_axis(name, columns[name]) for name in dict.fromkeys([*order, *columns]) if name in columns]

    def _pareto_axes(self) -> list[dict[str, Any]]:
        """Each row's value of what it is ranked by, and of each further metric."""
        board, criterion = self.ranking.board, self.ranking.criterion
        axes = [_axis(str(criterion), [row.value if row.is_ranked else None for row in board.rows])]
        for name, column in board.further.items():
            values = [row.figures[column + "/mean" * board.is_grouped] for row in board.rows]
            axes.append(_axis(f"{name} ({criterion.modes[name]})", values))
        return axes


class Lineage:
    """What PBT did, and the schedule of the winner's weights."""

    def __init__(self, ranking: Ranking) -> None:
        self._short_names, family = ranking.short_names, read_family(ranking.reader)
        self._stages = schedule(family.winning_lineage(ranking), ranking.criterion.metric)
        self.exploits = [
            exploit._replace(donor=self._short(exploit.donor), taker=self._short(exploit.taker))
            for exploit in family.exploits()
            if exploit.taker in ranking.short_names
        ]
        self.notes = family.notes
        # Also the keys that the winner never changed, if other trials had other values.
        configs = [stage.config for stage in self._stages]
        varying = {*varying_keys(configs), *varying_keys([t.first_config for t in ranking.trials if t.results])}
        self.keys = [key for key in dict.fromkeys(key for config in configs for key in config) if key in varying]
        #: The stages, joined where an exploit kept the config.
        self.schedule = [self._joined(list(same)) for _, same in groupby(self._stages, self._values)]

    def _short(self, name: str) -> str:
        return self._short_names.get(name, name)

    def _values(self, stage: Stage) -> list[Any]:
        return [identity(stage.config.get(key)) for key in self.keys]

    def _joined(self, stages: Sequence[Stage]) -> Stage:
        trials = " → ".join(name for name, _ in groupby(self._short(stage.trial) for stage in stages))
        value = next((stage.value for stage in reversed(stages) if stage.value is not None), None)
        return stages[0]._replace(trial=trials, last_step=stages[-1].last_step, value=value)

    def data(self) -> dict[str, Any]:
        return {
            "exploits": self.exploits,
            "stages": [[self._short(stage.trial), stage.first_step, stage.last_step] for stage in self._stages],
            "schedules": [_axis(_name(key), [s.config.get(key) for s in self._stages]) for key in self.keys[:MAX_AXES]],
        }


def _name(key: str) -> str:
    return key.removeprefix(CONFIG_PREFIX)


def _plain_title(column: str) -> str:
    return column.replace("/ci_low", " 95% low").replace("/ci_high", " 95% high").replace("/mean", " mean")


def _axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    numbers = [value for value in values if type(value) in (int, float)]
    return {"name": name, "values": list(values), "isLog": bool(numbers) and is_log_scaled(numbers)}


def _shared_and_own(configs: Sequence[FlatConfig]) -> dict[str, Any]:
    """The keys and values that all have, once, and the others of each."""
    varying = set(varying_keys(configs))

    def pairs(config: FlatConfig, is_own: bool) -> list[tuple[str, Any]]:
        return [(_name(key), value) for key, value in config.items() if (key in varying) == is_own]

    return {"shared": pairs(configs[0], False), "own": [pairs(config, True) for config in configs]}


def _csv(table: pa.Table) -> str:
    pieces: list[bytes] = []
    write_csv(pieces.append, table.schema, [table], ",", decimal_comma=False)
    return b"".join(pieces).decode()


def _for_json(value: Any) -> Any:
    """With text fit to show, and the numbers that JSON lacks as ``scripts/data.js`` reads them."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_for_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": json.dumps(value)}
    if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
        return {"integer": hex(abs(value)), "isNegative": value < 0}
    return escape_controls(value) if isinstance(value, str) else value
