"""A sweep as plain data for the page's scripts. Trials are known there by their index in ``ranking.scores``."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.importance import is_log_scaled, parameter_columns
from tune_loggers.analysis.leaderboard import MEAN_RANK, Candidate
from tune_loggers.analysis.lineage import Stage, read_population, schedule
from tune_loggers.analysis.names import label, names_of, prominence
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import TrialScore
from tune_loggers.analysis.seeds import SWEEP, identity, varying_keys
from tune_loggers.analysis.where import FACTS, with_elements
from tune_loggers.core.columns import CONFIG_PREFIX, as_float
from tune_loggers.core.text import duration, escape_controls, file_size
from tune_loggers.outputs.describe import whole_error
from tune_loggers.outputs.destination import write_csv
from tune_loggers.outputs.report.curves import GPU_MEMORY, MEMORY, SMOOTHING_WEIGHTS, Curves
from tune_loggers.outputs.report.pictures import Pictures
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.notes import Note, joined_texts
from tune_loggers.reading.statuses import STATUSES, TrialInfo

MAX_AXES = 12
_MAX_SWEEP_COLOURS = 7
_LEADING_PARAMETERS, _MAX_TRAILING_PARAMETERS = 2, 4
_MAX_LISTED, _MIN_GAP = 10, 0.16  # as a share of the axis; the page labels no closer values
# All in characters.
_ROOM_FOR_LAST_VALUES, _ROOM_PER_TRIAL, _MAX_LAST_VALUE = 600_000, 3000, 2000
_ROOM_FOR_TRACEBACKS, _END_OF_TRACEBACK = 300_000, 400
_PEAKS = {"most memory": MEMORY, "most GPU memory": GPU_MEMORY}
_MAX_EXACT_INTEGER = 2**53 - 1  # in JavaScript


class Content:
    def __init__(self, ranking: Ranking, curves: Curves) -> None:
        self.ranking, self.curves, self.pictures = ranking, curves, Pictures(ranking)
        #: The same sweep with a row for each trial, so that every seed can be reached.
        self.by_trial = ranking.regrouped(over=()) if ranking.grouping else ranking
        self.indices = {trial.name: index for index, trial in enumerate(ranking.trials)}
        self.lineage = Lineage(ranking) if any(score.has_exploits for score in ranking.scores) else None
        # Single trials cannot be tested, so marking all of them would say nothing.
        verdict = ranking.verdict
        self.lost_no_seed = verdict.beaten_but_intact
        tied = [row for row in verdict.contenders if row is not self.lost_no_seed]
        self.contenders = tied if ranking.grouping and len(tied) > 1 else []
        #: The config columns, those that matter most first.
        evident = [CONFIG_PREFIX + row["parameter"] for row in ranking.importance.table.to_pylist() if row["evident"]]
        self._keys, self._evident = list(dict.fromkeys([*evident, *ranking.keys_by_effect])), len(evident)
        self._tracebacks, self._traceback_numbers = _tracebacks(ranking.trials)
        self.pareto_front = [row for row in ranking.board.rows if row.flags.get("pareto")]

    def data(self) -> dict[str, Any]:
        """All that the page's scripts need, ready for JSON. Encoded curves and pictures need no converting."""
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
            "columns": self.columns,
            "rows": self._rows(),
            "trials": self._trials(),
            "facts": self._facts(),
            "lastValues": self._last_values(),
            "statuses": STATUSES,
            "tracebacks": self._tracebacks,
            "tasks": self.curves.tasks,
            "sweeps": self._coloured_sweeps(),
            "configs": _shared_and_own(configs),
            "latestConfigs": _shared_and_own(unseen),
            "smoothingWeights": SMOOTHING_WEIGHTS,
            "axes": self.axes[:MAX_AXES],
            "score": _axis(f"{criterion.column} {criterion.metric}", [score.value for score in ranking.scores]),
            "rankInTask": self._ranks_in_tasks() if len(self.curves.tasks) > 1 else None,
            "lowerIsBetter": criterion.sign > 0,
            "pareto": self._pareto_axes() if self.pareto_front else None,
            "lineage": self.lineage and self.lineage.data(),
        }

    def _ranks_in_tasks(self) -> dict[str, Any]:
        """Values of different tasks cannot share an axis, so each trial gets its place in its task, with 1 the best."""
        ranking, places = self.ranking, dict[TrialScore, int]()
        for runs in ranking.grouping.by_task([score for score in ranking.scores if score.is_ranked]).values():
            costs = np.array([ranking.criterion.sign * as_float(run.value) for run in runs])
            places.update(zip(runs, (np.sort(costs).searchsorted(costs) + 1).tolist(), strict=True))
        name = f"place within its {ranking.grouping.task_noun} (1 is best)"
        return {"name": name, "values": list(map(places.get, ranking.scores)), "isLog": False}

    def _downloads(self) -> dict[str, str]:
        """By file name, the CSV that ``summary`` writes."""
        sweeps = {"leaderboard.csv": self.ranking} | ({"trials.csv": self.by_trial} if self.ranking.grouping else {})
        return {name: _csv(ranking.board.table_for_a_file()) for name, ranking in sweeps.items()}

    def _in_order(self, keys: Iterable[str]) -> list[str]:
        return sorted(keys, key=lambda key: self._keys.index(key) if key in self._keys else len(self._keys))

    def label(self, ranking: Ranking, trial: TrialInfo, config: FlatConfig) -> str:
        return label(config, self._in_order(ranking.board.keys.of(trial)))

    def traceback_of(self, trial: TrialInfo) -> list[str]:
        return self._tracebacks[self._traceback_numbers[trial]] if trial in self._traceback_numbers else []

    def _coloured_sweeps(self) -> list[str]:
        """The sweeps to colour by. None if there are many, a row mixes them, or one only confirms another."""
        of_rows = [{member.trial.sweep for member in row.members} for row in self.ranking.board.rows]
        sweeps = list(dict.fromkeys(trial.sweep for trial in self.ranking.trials))
        is_by_sweep = 1 < len(sweeps) <= _MAX_SWEEP_COLOURS and max(map(len, of_rows)) == 1
        return sweeps if is_by_sweep and not self.ranking.confirmation else []

    def trials_of(self, rows: Sequence[Candidate]) -> list[int]:
        names = (member.trial.name for row in rows for member in row.members)
        return [self.indices[name] for name in names if name in self.indices]

    def _rows(self) -> list[dict[str, Any]]:
        rows, rank, contenders = [], 0, set(self.contenders)
        for row in self.ranking.board.rows:
            rank += row.is_ranked
            marks = {"contender": row in contenders, "lost no seed": row is self.lost_no_seed}
            marks |= {"diverged": row.flags["diverged"] is True}
            marks |= {"pareto": row.flags.get("pareto", False), "note": any(map(self._own_note, row.members))}
            stretches = [seed.stretch for seed in row.ranked if seed.stretch_share and seed.stretch]
            has_stretch = stretches and not self.ranking.grouping.has_tasks
            rows.append(
                {
                    "name": self.ranking.name_of(row) if self.ranking.grouping else self.ranking.short_names[row.name],
                    "rank": rank if row.is_ranked else None,
                    "trials": self.trials_of([row]),
                    "marks": [mark for mark, has_it in marks.items() if has_it],
                    "value": row.value,
                    "stretch": np.median(stretches, axis=0).tolist() if has_stretch else None,
                }
            )
        return rows

    def _own_note(self, score: TrialScore) -> str | None:
        """A trial's notes, without those that all trials have, which are at the top of the page."""
        return joined_texts(note for note in score.trial.notes if note not in self.shared_notes)

    @cached_property
    def shared_notes(self) -> list[Note]:
        trials = self.ranking.trials
        return [note for note in trials[0].notes if all(note in trial.notes for trial in trials)]

    def _usage(self, score: TrialScore) -> dict[str, float | None]:
        """A trial's duration in seconds, and its peak memory in bytes."""
        curves = {title: self.curves.usage.get(name, {}).get(score) for title, name in _PEAKS.items()}
        peaks = {title: float(curve.values.max()) * 2**30 if curve else None for title, curve in curves.items()}
        return {"duration": score.trial.seconds, **peaks}

    def _trials(self) -> list[dict[str, Any]]:
        board, tasks = self.by_trial.board, {task: at for at, task in enumerate(self.curves.tasks)}
        checkpoints = dict(zip((row.name for row in board.rows), board.checkpoints(board.rows), strict=True))
        return [
            {
                "name": self.ranking.short_names[trial.name],
                "names": names_of(trial),
                "label": self.label(self.by_trial, trial, score.config),
                "task": tasks.get(self.ranking.grouping.task_of(trial)),
                "note": self._own_note(score),
                "stretch": score.stretch if score.stretch_share else None,
                "usage": {title: _usage_text(title, value) for title, value in self._usage(score).items()},
                "traceback": self._traceback_numbers.get(trial),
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
        """The keys of --where that are no metric and no config key, each with every trial's value."""
        scores, of_scores = self.ranking.scores, ("best", "last", "diverged")
        owners = {name: scores if name in of_scores else self.ranking.trials for name in (*FACTS, *of_scores)}
        return [(name, [getattr(one, name) for one in own]) for name, own in owners.items()]

    def _last_values(self) -> list[tuple[str, list[int] | None, list[Any] | None]]:
        """For each metric: its name, the trials that have it unless all do, and their last values if there is room."""
        by_name: dict[str, dict[int, Any]] = defaultdict(dict)
        for index, trial in enumerate(self.ranking.trials):
            for name, value in self.curves.last_values.get(trial, {}).items():
                by_name[name][index] = value
        found, room = list[Any](), _ROOM_FOR_LAST_VALUES + _ROOM_PER_TRIAL * len(self.ranking.trials)
        for name in sorted(by_name, key=lambda name: (name not in self.ranking.criterion.metrics, *prominence(name))):
            trials, values = list(by_name[name]), list(by_name[name].values())
            size = sum(len(value) if isinstance(value, str) else 20 for value in values)
            fits = size <= min(room, _MAX_LAST_VALUE * len(values))
            room -= size if fits else 0
            is_in_all = len(trials) == len(self.ranking.trials)
            found.append((name, None if is_in_all else trials, values) if fits else (name, None, None))
        return found

    @cached_property
    def columns(self) -> list[dict[str, Any]]:
        """The leaderboard's columns after the name: only those that people read, since the download has all."""
        ranking, rows, ranked_by = self.ranking, self.ranking.board.rows, self.ranking.criterion.column
        figures = list(rows[0].figures)
        if ranking.grouping:
            spare = ("/std", "/ci_low", "/ci_high", "best_step/mean")
            interval = (f"{ranked_by}/ci_low", f"{ranked_by}/ci_high")
            figures = [name for name in figures if name in interval or not name.endswith(spare)]
        figures.sort(key=lambda name: (name != MEAN_RANK, name.partition("/")[0] != ranked_by))
        columns = [(_plain_title(name), [row.figures[name] for row in rows]) for name in figures]
        columns.append(("status", [row.status + _how_many_diverged(row) for row in rows]))
        optional = {"stopped_early": [row.flags["stopped_early"] for row in rows], SWEEP: [row.sweep for row in rows]}
        columns += [(name, values) for name, values in optional.items() if any(values)]
        own = [{"title": title, "values": values, "isConfig": False} for title, values in columns]
        configs = [
            {"title": _name(key), "values": [row.config.get(key) for row in rows], "isConfig": True}
            for key in self._in_order(ranking.board.keys.all)
        ]
        # Of many parameters, those that matter most would otherwise be off the screen. A config's name has them.
        has_many = len(configs) > _MAX_TRAILING_PARAMETERS and not ranking.grouping
        first = min(self._evident or 1, _LEADING_PARAMETERS) if has_many else 0
        return [*configs[:first], *own, *configs[first:], *self._usage_columns()]

    def _usage_columns(self) -> Iterator[dict[str, Any]]:
        """The columns of duration and peak memory. A config's row has the highest value of its seeds."""
        usages = [list(map(self._usage, row.members)) for row in self.ranking.board.rows]
        for title in ("duration", *_PEAKS):
            values = [max(filter(None, (usage[title] for usage in own)), default=None) for own in usages]
            if any(value and value >= 1 for value in values):
                shown = [_usage_text(title, value) for value in values]
                yield {"title": title, "values": values, "shown": shown, "isConfig": False}

    @cached_property
    def axes(self) -> list[dict[str, Any]]:
        """An axis for each parameter that varies, the most important first."""
        columns = parameter_columns(self.ranking.scores, self.ranking.grouping)
        order = self.ranking.importance.table["parameter"].to_pylist()
        return [_parameter_axis(name, columns[name]) for name in dict.fromkeys([*order, *columns]) if name in columns]

    def _pareto_axes(self) -> list[dict[str, Any]]:
        """Each row's value of what it is ranked by, and of each further metric."""
        board, criterion = self.ranking.board, self.ranking.criterion
        axes = [_axis(str(criterion), [row.value if row.is_ranked else None for row in board.rows])]
        for name, values in zip(board.further, zip(*map(board.further_values, board.rows), strict=True), strict=True):
            axes.append(_axis(f"{name} ({criterion.modes[name]})", values))
        return axes


class Lineage:
    """What PBT did, and the schedule of the winner's weights."""

    def __init__(self, ranking: Ranking) -> None:
        self._short_names, population = ranking.short_names, read_population(ranking.reader)
        self._stages = schedule(population.winning_lineage(ranking), ranking.criterion.metric)
        self.exploits = [
            exploit._replace(donor=self._short(exploit.donor), taker=self._short(exploit.taker))
            for exploit in population.exploits()
            if exploit.taker in ranking.short_names
        ]
        self.notes = population.notes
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


def _parameter_axis(name: str, values: Sequence[Any]) -> dict[str, Any]:
    """A few listed values, such as 0.9, 0.999 and 0.9999, are spaced evenly if they would be too close to label."""
    axis = _axis(name, values)
    numbers = sorted({value for value in values if type(value) in (int, float) and abs(value) < 1e300})
    if not 2 < len(numbers) <= _MAX_LISTED:
        return axis
    places = np.log(np.array(numbers, float)) if axis["isLog"] else np.array(numbers, float)
    is_crowded = np.diff(places).min() <= _MIN_GAP * np.ptp(places)
    return axis | {"isLog": False, "isListed": True} if is_crowded else axis


def _how_many_diverged(row: Candidate) -> str:
    count = row.flags["diverged"]
    return ", diverged" if count is True else f", {count} diverged" if count else ""


def _usage_text(title: str, value: float | None) -> str | None:
    return None if value is None else duration(value) if title == "duration" else file_size(value)


def _tracebacks(trials: Sequence[TrialInfo]) -> tuple[list[list[str]], dict[TrialInfo, int]]:
    """The distinct tracebacks as lines, and the index of each trial's. Once they take much room, more are cut."""
    numbers: dict[str, int] = {}
    of_trials, room = {}, _ROOM_FOR_TRACEBACKS
    for trial in trials:
        if (text := whole_error(trial)) and text != trial.error:
            if text not in numbers and len(text) > max(room, _END_OF_TRACEBACK):
                text = f"[... 'tune-loggers show' prints all of it]\n{text[-_END_OF_TRACEBACK:]}"
            room -= 0 if text in numbers else len(text)
            of_trials[trial] = numbers.setdefault(text, len(numbers))
    return [text.expandtabs().splitlines() for text in numbers], of_trials


def _shared_and_own(configs: Sequence[FlatConfig]) -> dict[str, Any]:
    """Split configs into the settings that all share, which the page stores once, and each one's own."""
    varying = set(varying_keys(configs))

    def pairs(config: FlatConfig, is_own: bool) -> list[tuple[str, Any]]:
        return [(_name(key), value) for key, value in config.items() if (key in varying) == is_own]

    return {"shared": pairs(configs[0], False), "own": [pairs(config, True) for config in configs]}


def _csv(table: pa.Table) -> str:
    pieces: list[bytes] = []
    write_csv(pieces.append, table.schema, [table], ",", decimal_comma=False)
    return b"".join(pieces).decode()


def _for_json(value: Any) -> Any:
    """Escape control characters, and wrap NaN, infinity and huge integers in the form that ``data.js`` reads."""
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_for_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": json.dumps(value)}
    if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER:
        return {"integer": hex(abs(value)), "isNegative": value < 0}
    return escape_controls(value) if isinstance(value, str) else value
