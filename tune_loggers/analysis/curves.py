"""How each trial did by a metric: its curve, and the row that it is ranked by."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.names import metric_suggestion
from tune_loggers.analysis.survey import Survey
from tune_loggers.core.columns import MIXED, STEP, floats_of, has_column, may_hold_numbers, values_of
from tune_loggers.core.problems import log
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.checkpoints import Candidates, candidates, turns
from tune_loggers.reading.statuses import Config, TrialInfo, config_at
from tune_loggers.reading.trial import Trial

Direction = Literal["min", "max"]
Metrics = str | Iterable[str]


@dataclass
class Curve:
    """The rows of a trial that have a metric. NaN counts as a value."""

    steps: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.int64))
    values: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    #: For each point, how many `turns` came before it. Points are joined only while this stays the same.
    legs: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))


@dataclass(eq=False)
class Standing:
    """How one trial did by a `Criterion`. Values are exact, and None where the trial has none."""

    trial: TrialInfo
    curves: dict[str, Curve]
    #: At the deciding row: the best one, or the last if the ranking goes by that.
    config: Config
    further: dict[str, Any] = field(default_factory=dict)
    checkpoints: Candidates = field(default_factory=Candidates)
    step: float | None = None
    best: Any = None
    best_step: float | None = None
    last: Any = None
    #: What the trial is ranked by.
    score: Any = None
    step_key: str | None = None
    has_turns: bool = False


class Criterion:
    """What makes one trial better than another. The first metric decides, and the others are shown beside it."""

    def __init__(self, metric: Metrics, mode: Direction | None, rank_by: str = "best") -> None:
        self.metrics = list(dict.fromkeys([metric] if isinstance(metric, str) else metric))
        if not self.metrics or not all(isinstance(name, str) for name in self.metrics):
            raise ValueError(f"'metric' must be a name or a list of names, not {metric!r}.")
        if mode not in ("min", "max", None):
            raise ValueError(f"'mode' must be 'min' or 'max', not {mode!r}.")
        if not re.fullmatch(r"best|last(:[1-9]\d*)?", str(rank_by)):
            raise ValueError(f"Rank by 'best', 'last', or the mean of the last N as in 'last:5', not {rank_by!r}.")
        self.metric, self.mode = self.metrics[0], mode
        #: How many of the last values count; 0 for the best one.
        self.window = 0 if rank_by == "best" else int(rank_by.partition(":")[2] or 1)
        self.column = {0: "best", 1: "last"}.get(self.window, f"last_{self.window}")

    @classmethod
    def for_ranking(cls, metric: Metrics, mode: Direction, rank_by: str) -> Criterion:
        if mode is None:
            raise ValueError("'mode' must be 'min' or 'max'.")
        return cls(metric, mode, rank_by)

    def __str__(self) -> str:
        best = "lowest" if self.mode == "min" else "highest"
        which = {0: best, 1: "last"}.get(self.window, f"mean of the last {self.window} values of")
        return f"{which} {self.metric}"

    def wants(self, column: str) -> bool:
        return column in self.metrics

    def order(self, score: Any) -> tuple[bool, Any]:
        """A sort key that puts the best first, and gaps and NaN last."""
        if score is None or score != score:  # noqa: PLR0124
            return True, 0
        return False, score if self.mode == "min" else -score

    def standing(self, info: TrialInfo, trial: Trial | None, also: Sequence[str] = ()) -> Standing:
        """``also`` names further metrics whose curves to keep."""
        standing = Standing(info, {name: Curve() for name in [*self.metrics, *also]}, info.first_config)
        if trial is None:
            return standing
        table, turned = trial.table, turns(trial)
        steps, rows = table[STEP].to_numpy(), {name: _rows_with_numbers(table, name) for name in standing.curves}
        for name, at in rows.items():
            if at.size:
                legs = np.searchsorted(turned, at, "right").astype(np.int32)
                standing.curves[name] = Curve(steps[at], floats_of(table[name])[at], legs)
        standing.step_key, standing.has_turns = trial.step_key, bool(turned.size)
        if not rows[self.metric].size or info.status == REPLACED:
            return standing
        row = self._score(standing, table, rows[self.metric])
        if row is None:
            return standing
        standing.step, standing.config = steps[row].item(), config_at(table, row)
        standing.checkpoints = candidates(trial, row)
        # A further metric must be of the same weights: since the last turn, and before the next turn or ranked value.
        start = turned[turned <= row].max(initial=0)
        end = min(later[later > row].min(initial=len(steps)) for later in (turned, rows[self.metric]))
        for name in self.metrics[1:]:
            beside = _row_beside(row, rows[name][(rows[name] >= start) & (rows[name] < end)], steps)
            standing.further[name] = None if beside is None else _exact(table[name], beside)
        return standing

    def _score(self, standing: Standing, table: pa.Table, rows: NDArray[np.intp]) -> int | None:
        """Fill in the values, and return the deciding row."""
        column, values, best_row = table[self.metric], standing.curves[self.metric].values, None
        standing.last = _exact(column, rows[-1])
        if self.mode and not np.isnan(values).all():
            # Large integers that differ can be the same float, so the exact values settle a tie.
            tied = rows[values == (np.nanmin(values) if self.mode == "min" else np.nanmax(values))]
            exact = values_of(column.take(tied))
            standing.best = (min if self.mode == "min" else max)(exact)
            best_row = int(tied[exact.index(standing.best)])
            standing.best_step = table[STEP][best_row].as_py()
        if not self.window:
            standing.score = standing.best
            return best_row
        legs = standing.curves[self.metric].legs
        latest = values[legs == legs[-1]][-self.window :]  # Values before the last turn are those of other weights.
        with np.errstate(all="ignore"):
            standing.score = standing.last if self.window == 1 else float(latest.mean())
        return int(rows[-1])

    def collect(self, survey: Survey) -> list[Standing]:
        return self.checked([self.standing(*found) for found in survey], survey)

    def checked(self, standings: Sequence[Standing], survey: Survey) -> list[Standing]:
        """Without the sub-runs that are about other metrics. Raises if no trial has one of the metrics."""
        survey.require_results()
        if STEP in self.metrics and f"{STEP} (2)" in survey.reader.column_names:
            log.warning("'step' is the x axis; the metric that was logged under that name is 'step (2)'.")
        for name in self.metrics:
            if not any(standing.curves[name].steps.size for standing in standings):
                if name in survey.reader.column_names:
                    raise ValueError(f"The metric {name!r} holds no numbers in these trials.")
                raise ValueError(
                    f"No trial has the metric {name!r}.{metric_suggestion(name, survey.reader.column_names)}"
                )
        return [s for s in standings if not s.trial.part or any(s.curves[name].steps.size for name in self.metrics)]


def _rows_with_numbers(table: pa.Table, name: str) -> NDArray[np.intp]:
    if not (has_column(table, name) and may_hold_numbers((column := table[name]).type)):
        return np.empty(0, np.intp)
    if column.type == MIXED:
        return np.flatnonzero([isinstance(value, (int, float)) for value in values_of(column)])
    if not column.null_count:
        return np.arange(len(column))
    return np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))


def _row_beside(row: int, others: NDArray[np.intp], steps: NDArray[Any]) -> int | None:
    """Which of another metric's rows goes with ``row``: one at the same step, or else the last before it.

    Lightning logs the validation and the training metrics of one step in two rows, in either order.
    """
    nearest = [*others[others <= row][-1:], *others[others > row][:1]]
    chosen = [other for other in nearest if steps[other] == steps[row]] or [other for other in nearest if other < row]
    return int(chosen[0]) if chosen else None


def _exact(column: Any, row: int) -> Any:
    return values_of(column.slice(row, 1))[0]


def axis_label(standings: Sequence[Standing]) -> str:
    """What the steps count. Warns if that differs between the trials."""
    drawn = (standing for standing in standings if any(curve.steps.size for curve in standing.curves.values()))
    keys = list(dict.fromkeys(standing.step_key or STEP for standing in drawn))
    if len(keys) > 1:
        log.warning("The trials' steps count different things (%s); --x chooses one for all.", ", ".join(keys))
    return " or ".join(keys) or STEP
