"""How each trial did by a metric: its curve, its score, and the checkpoints that go with that score."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.statistics import Sample, best_stretch, noise_of, on_grid
from tune_loggers.core.columns import (
    MIXED,
    as_float,
    config_at,
    floats_of,
    has_column,
    may_hold_numbers,
    value_at,
    values_of,
)
from tune_loggers.core.text import figure
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.checkpoints import CheckpointChoice, checkpoints_for, exploit_rows, saved_checkpoints
from tune_loggers.reading.configs import FlatConfig, nested
from tune_loggers.reading.statuses import LIVE, TrialInfo
from tune_loggers.reading.trial import Trial

Direction = Literal["min", "max"]
Metrics = str | Iterable[str]
Modes = Direction | Iterable[Direction]

_RANK_BY = re.compile(r"peak|best|auc|last(:[1-9]\d*)?|reach:[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
# People log one of these at step 0 beside their HParams, only so that TensorBoard shows a column for the metric.
_PLACEHOLDERS = (0, -1)
# A loss has exploded if it ends this many times as high as it began, and as 1.
_EXPLOSION = 1000
#: A trial is shorter than another below this share of its length. RL runs of one budget seldom end at the same step.
SAME_LENGTH = 0.98


@dataclass
class Curve:
    """The rows of a trial that have a metric. NaN counts as a value."""

    steps: NDArray[Any] = field(default_factory=lambda: np.empty(0, np.int64))
    values: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    #: For each point, how many PBT exploits came before it. A line is broken wherever this changes.
    exploits: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))

    def until(self, step: float) -> Curve:
        return self.only(self.steps <= step)

    def only(self, kept: NDArray[Any]) -> Curve:
        return Curve(self.steps[kept], self.values[kept], self.exploits[kept])


@dataclass(eq=False)
class TrialScore:
    """How one trial did by a `Criterion`. Values are exact, and None where the trial has none.

    The *deciding row* is the one that the ranking goes by: the best, the last, or the first to reach a value. Of
    a peak, it is the best row of the stretch.
    """

    trial: TrialInfo
    curves: dict[str, Curve]
    #: The config at the deciding row.
    config: FlatConfig
    #: What the trial is ranked by.
    value: Any = None
    #: The step of the deciding row.
    step: float | None = None
    best: Any = None
    best_step: float | None = None
    last: Any = None
    diverged: bool = False
    #: Each further metric's value beside the deciding row, and the step that it was logged at.
    further: dict[str, tuple[Any, float]] = field(default_factory=dict)
    checkpoints: CheckpointChoice = field(default_factory=CheckpointChoice)
    #: The highest step of the rows that count.
    length: float = 0
    step_key: str | None = None
    has_exploits: bool = False
    #: The first and last step of the stretch that its peak is the mean of.
    stretch: tuple[float, float] | None = None
    #: The share of its values that are in that stretch, or 0 if that is a single value.
    stretch_share: float = 0
    #: Whether it did not get to run as long as the others: a scheduler stopped it, or it has not finished.
    is_cut_short: bool = False
    #: Why it does not count as a seed of its config, if it does not. It then has no value.
    left_out: Literal["repeat", "short"] | None = None

    @property
    def nested_config(self) -> dict[str, Any]:
        """The config as it was given to training. If it changed, as under PBT, it is the one at the deciding row."""
        return self.trial.nested_config if self.trial.config == self.trial.first_config else nested(self.config)

    def has_points(self, metric: str) -> bool:
        """Whether there is anything to draw."""
        return bool(np.isfinite(self.curves[metric].values).any())

    @property
    def is_ranked(self) -> bool:
        return self.trial.is_sound and is_finite(self.value)


def is_finite(value: Any) -> bool:
    return math.isfinite(value) if isinstance(value, float) else value is not None


def sign_of(mode: Direction | None) -> int:
    """Multiplying a metric's value by this gives a cost: the lower, the better."""
    return 1 if mode == "min" else -1


class Criterion:
    """What makes one trial better than another. The first metric decides, and the others are shown beside it."""

    def __init__(self, metric: Metrics, mode: Modes | None, rank_by: str = "peak") -> None:
        metrics = [metric] if isinstance(metric, str) else list(metric)
        if not metrics or not all(isinstance(name, str) for name in metrics):
            raise ValueError(f"'metric' must be a name or a list of names, not {metric!r}.")
        modes: list[Any] = list(mode) if isinstance(mode, (list, tuple)) else [] if mode is None else [mode]
        if not all(one in ("min", "max") for one in modes):
            raise ValueError(f"'mode' must be 'min' or 'max', not {mode!r}.")
        if len(modes) > 1 and len(modes) != len(metrics):
            raise ValueError(f"Give one mode, or one for each metric: there are {len(modes)} for {len(metrics)}.")
        if not _RANK_BY.fullmatch(str(rank_by)):
            choices = "'peak', 'best', 'last', the mean of the last N as in 'last:5', 'auc', or 'reach:VALUE'"
            raise ValueError(f"Rank by {choices}, not {rank_by!r}.")
        self.metrics, self.metric = list(dict.fromkeys(metrics)), metrics[0]
        #: By metric. Either the first metric alone has one, or each has.
        self.modes: dict[str, Direction] = dict(zip(metrics, modes, strict=False))
        self.mode = self.modes.get(self.metric)
        self.rank_by = rank_by
        self.kind, _, argument = (rank_by if self.mode else "last").partition(":")
        self._window = int(argument or 1) if self.kind == "last" else 1
        self._target = float(argument) if self.kind == "reach" else math.nan
        self.column = f"last_{self._window}" if self._window > 1 else self.kind
        #: The first and last of the steps that an ``auc`` averages over.
        self.shared_steps: tuple[float, float] | None = None
        #: Whether any trial's peak is a mean of several values. Those of clean curves are simply their best.
        self.is_averaged = False
        #: By metric, the range that no value, and so no interval, can leave.
        self._limits: dict[str, tuple[float, float]] = {}

    def __str__(self) -> str:
        if self.kind == "reach":
            return f"first step with {self.metric} {'<=' if self.mode == 'min' else '>='} {figure(self._target)}"
        if self.kind == "auc":
            first, last = map(figure, self.shared_steps or (0, 0))
            return f"mean {self.metric} over steps {first} to {last}"
        if self.kind == "last" and self._window > 1:
            return f"mean of the last {self._window} values of {self.metric}"
        if self.kind == "last":
            return f"last {self.metric}"
        averaged = " (averaged over the curve's best stretch)" if self.is_averaged else ""
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.metric}{averaged}"

    @property
    def name(self) -> str:
        """Equal for criteria whose values can be compared."""
        return f"{self.mode} {self.rank_by} {self.metric}"

    @property
    def sign(self) -> int:
        """Multiplying a trial's value by this gives a cost: the lower, the better."""
        return 1 if self.kind == "reach" else sign_of(self.mode)

    def score(self, info: TrialInfo, trial: Trial | None) -> TrialScore:
        """Score one trial. An ``auc`` depends on the other trials, so `fit_to` fills that in later."""
        score = TrialScore(info, {name: Curve() for name in self.metrics}, info.first_config)
        if trial is None:
            return score
        table, exploits, steps = trial.table, exploit_rows(trial), trial.steps
        rows = {name: measured_rows(trial, name) for name in self.metrics}
        score.curves = curves_of(trial, rows)
        score.length, score.step_key, score.has_exploits = steps.max().item(), trial.step_key, bool(exploits.size)
        if not rows[self.metric].size or info.status == REPLACED:
            return score
        row = self.fill_in(score, table[self.metric], rows[self.metric])
        if row is None:
            return score
        score.step, score.config = steps[row].item(), config_at(table, row)
        score.checkpoints = self._checkpoints(trial, row, rows[self.metric], score.stretch)
        if len(self.metrics) == 1:
            return score
        # A further metric must have been measured on the same weights. So look only between the exploits around the
        # deciding row, and before the first metric's next value.
        start = exploits[exploits <= row].max(initial=0)
        end = min(later[later > row].min(initial=len(steps)) for later in (exploits, rows[self.metric]))
        for name in self.metrics[1:]:
            beside = _row_beside(row, rows[name][(rows[name] >= start) & (rows[name] < end)], steps)
            if beside is not None:
                score.further[name] = value_at(table[name], beside), steps[beside].item()
        return score

    def fill_in(self, score: TrialScore, column: Any, rows: NDArray[np.intp]) -> int | None:
        """Set the score's values, and return the deciding row."""
        curve, best_row = score.curves[self.metric], None
        score.last, score.diverged = value_at(column, rows[-1]), has_diverged(curve.values, self.mode)
        # NaN may only mean that there is no value yet, as before an episode has ended.
        if np.isnan(curve.values).all():
            score.diverged = score.trial.status not in LIVE and not is_about_episodes(self.metric)
            score.last = score.last if score.diverged else None
        if self.mode and (best := self._best(curve)) is not None:
            # Large integers that differ can be the same float, so the exact values settle a tie.
            tied = np.flatnonzero(curve.values == best)
            exact = values_of(column.take(rows[tied])) if len(tied) > 1 else [value_at(column, rows[tied[0]])]
            score.best = (min if self.mode == "min" else max)(exact)
            point = tied[exact.index(score.best)]
            best_row, score.best_step = int(rows[point]), curve.steps[point].item()
        exact_values = {"best": score.best, "last": score.last}
        if self.kind == "peak" and best_row is not None:
            points = self.peak_points(curve)
            score.stretch = curve.steps[points[0]].item(), curve.steps[points[-1]].item()
            score.stretch_share = len(points) / len(curve.values) if len(points) > 1 else 0
            exact_values["peak"] = score.best if len(points) == 1 else float(curve.values[points].mean())
            best_row = best_row if len(points) == 1 else int(rows[points[(self.sign * curve.values[points]).argmin()]])
        score.value = exact_values[self.column] if self.column in exact_values else self.value_of(curve)
        if self.kind == "reach" and is_finite(score.value):
            return int(rows[self._reaches(curve).argmax()])
        return int(rows[-1]) if self.kind == "last" else best_row

    def value_of(self, curve: Curve) -> float | None:
        """What a trial with this curve is ranked by. One that never reaches its target takes infinitely long."""
        if not curve.steps.size:
            return None
        if self.kind == "best":
            return self._best(curve)
        if self.kind == "peak":
            return float(curve.values[self.peak_points(curve)].mean()) if np.isfinite(curve.values).any() else None
        if self.kind == "reach":
            return next(iter(curve.steps[self._reaches(curve)].tolist()), math.inf)
        if self.kind == "auc":
            return _mean_between(curve, *self.shared_steps) if self.shared_steps else None
        # Values before the last exploit are those of other weights.
        with np.errstate(all="ignore"):
            return float(curve.values[curve.exploits == curve.exploits[-1]][-self._window :].mean())

    def peak_points(self, curve: Curve) -> NDArray[np.intp]:
        """The indices of the best stretch of a curve that has a finite value. Under PBT, it spans no exploit."""
        finite = np.flatnonzero(np.isfinite(curve.values))
        return finite[best_stretch(self.sign * curve.values[finite], curve.exploits[finite])]

    def has_collapsed(self, score: TrialScore, since: float | None = None) -> bool:
        """Whether a curve has lost most of what it had gained at its peak: by its end, or at the value ``since``."""
        values = score.curves[self.metric].values
        costs = self.sign * values[np.isfinite(values)]
        if not score.stretch or len(costs) < 3:
            return False
        peak, tenth = self.sign * sample_of([score.value]).mean, len(costs) // 10 + 1
        start, end = np.median(costs[:tenth]), np.median(costs[-tenth:]) if since is None else self.sign * since
        with np.errstate(all="ignore"):
            return bool(start > peak and end - peak > max((start - peak) / 2, 3 * noise_of(costs)))

    def _best(self, curve: Curve) -> float | None:
        finite = curve.values[np.isfinite(curve.values)]
        return float(finite.min() if self.mode == "min" else finite.max()) if finite.size else None

    def _reaches(self, curve: Curve) -> NDArray[np.bool_]:
        reaches = curve.values <= self._target if self.mode == "min" else curve.values >= self._target
        return np.asarray(reaches & np.isfinite(curve.values))

    def fit_to(self, scores: Sequence[TrialScore]) -> None:
        """Fill in what depends on all the trials that are ranked together."""
        if self.kind == "auc":
            self._set_aucs(scores)
        self.is_averaged = any(score.stretch_share for score in scores)
        self._limits = {name: _limits([score.curves[name] for score in scores]) for name in self.metrics}
        curves = [score.curves[self.metric] for score in scores]
        finite = [own for curve in curves if (own := curve.only(np.isfinite(curve.values))).steps.size]
        if not finite:
            return
        # A running trial that has only NaN where all the others had a value diverged before its first result.
        valued_by = math.inf if is_about_episodes(self.metric) else max(own.steps[0] for own in finite)
        for score, curve in zip(scores, curves, strict=True):
            score.diverged |= bool(score.best is None and self.mode and (curve.steps >= valued_by).any())

    def interval(
        self, low: float, high: float, metric: str | None = None, is_of_steps: bool = False
    ) -> tuple[float, float]:
        """Clip an interval to the metric's possible range, so that an accuracy's does not pass 1."""
        limits = (0, math.inf) if is_of_steps else self._limits[metric or self.metric]
        return float(np.clip(low, *limits)), float(np.clip(high, *limits))

    def _set_aucs(self, scores: Sequence[TrialScore]) -> None:
        """Average each curve over the steps that all share. A trial that failed or diverged does not shorten those."""
        valued = [score for score in scores if score.best is not None]
        healthy = [score for score in valued if score.trial.is_sound and not score.diverged] or valued
        curves = [score.curves[self.metric] for score in healthy]
        if not curves:
            return
        measured = [curve.steps[np.isfinite(curve.values)] for curve in curves]
        first, last = max(steps.min().item() for steps in measured), min(steps.max().item() for steps in measured)
        if first > last:
            raise ValueError(f"The trials share no steps of {self.metric!r}; --where chooses some that do.")
        self.shared_steps = first, last
        for score in valued:
            score.value = self.value_of(score.curves[self.metric])

    def _checkpoints(
        self, trial: Trial, row: int, measured: NDArray[np.intp], stretch: tuple[float, float] | None
    ) -> CheckpointChoice:
        """The trial's checkpoints, the best-scoring first. Those without a score follow, if saved by ``row``."""
        column, steps = trial.table[self.metric], trial.steps
        scored, diverged = {}, set()
        for saved_row, checkpoint in saved_checkpoints(trial):
            own = _row_beside(saved_row, measured, steps)
            if own is not None and steps[own] == steps[saved_row]:
                if is_finite(value := value_at(column, own)):
                    scored[checkpoint.folder] = checkpoint._replace(value=value)
                else:
                    diverged.add(checkpoint.folder)
        nearest = checkpoints_for(trial, row)
        saved = [scored.get(one.folder, one) for one in nearest.saved if one.folder not in diverged]
        if self.kind != "last":  # Whoever ranks by the last value has not asked for a lucky earlier one.
            sign = sign_of(self.mode)
            first, last = stretch or (-math.inf, math.inf)  # A good value outside the best stretch is more likely luck.
            by_score = sorted(scored.values(), key=lambda one: (not first <= (one.step or 0) <= last, sign * one.value))
            saved = by_score + [one for one in saved if one.value is None]
        return nearest._replace(saved=saved)


def _limits(curves: Sequence[Curve]) -> tuple[float, float]:
    """Guess a metric's possible range: if no value was below 0, above 0 or above 1, that is taken to be a limit."""
    finite = [values for curve in curves if (values := curve.values[np.isfinite(curve.values)]).size]
    low, high = min(map(np.min, finite), default=-math.inf), max(map(np.max, finite), default=math.inf)
    return 0 if low >= 0 else -math.inf, 0 if high <= 0 else 1 if low >= 0 and high <= 1 else math.inf


def curves_of(trial: Trial, rows: Mapping[str, NDArray[np.intp]]) -> dict[str, Curve]:
    """``rows`` has the `measured_rows` of each metric. The arrays are copies: a view would keep the table in memory."""
    steps, curves = trial.steps.copy(), {name: Curve() for name in rows}
    exploits = np.searchsorted(exploit_rows(trial), np.arange(len(steps)), "right").astype(np.int32)
    for name, at in rows.items():
        if at.size:
            whole = Curve(steps, _floats(trial.table[name]).copy(), exploits)
            curves[name] = whole if at.size == len(steps) else whole.only(at)
    return curves


def has_diverged(values: NDArray[np.float64], mode: Direction | None) -> bool:
    """Whether a curve has exploded, has gone NaN or infinite by its end, or ever had the infinity that would win."""
    real = values[~np.isnan(values)]
    if not real.size:
        return False
    has_exploded = mode == "min" and real[-1] / _EXPLOSION > max(abs(real[0]), 1)
    unbeatable = {"min": -math.inf, "max": math.inf, None: math.nan}[mode]
    return bool(has_exploded or not math.isfinite(values[-1]) or (real == unbeatable).any())


def is_about_episodes(metric: str) -> bool:
    """Whether it is an RL metric, which is NaN until the first episode has ended."""
    return bool(re.search("episode|reward|return|(?<![a-z])ep_", metric))


def sample_of(values: Sequence[Any]) -> Sample:
    """The values as a `Sample`, without any None. NaN stays, since a mean of the other values would hide it."""
    return Sample([as_float(value) for value in values if value is not None])


def measured_rows(trial: Trial, name: str) -> NDArray[np.intp]:
    """The rows in which a metric was measured. Placeholders and repeats of an earlier evaluation are left out."""
    if not (has_column(trial.table, name) and may_hold_numbers((column := trial.table[name]).type)):
        return np.empty(0, np.intp)
    if column.type == MIXED:
        rows = np.flatnonzero([isinstance(value, (int, float)) for value in values_of(column)])
    elif column.null_count:
        rows = np.flatnonzero(column.is_valid().to_numpy(zero_copy_only=False))
    else:
        rows = np.arange(len(column))
    may_be_placeholder = trial.has_hparams and rows.size > (trial.part != "hparams")
    if may_be_placeholder and trial.steps[rows[0]] == 0 and value_at(column, rows[0]) in _PLACEHOLDERS:
        rows = rows[1:]
    if name.startswith("evaluation/") and rows.size:
        rows = rows[is_fresh(floats_of(column)[rows], config_at(trial.table, 0).get("config/evaluation_interval"))]
    return rows


def is_fresh(values: NDArray[np.float64], interval: Any) -> NDArray[np.bool_]:
    """Which values are new. RLlib repeats an evaluation's results until the next one, ``interval`` rows later."""
    starts = np.flatnonzero(np.concatenate([[True], values[1:] != values[:-1]]))
    if type(interval) is not int or interval < 1:
        # Infer it from the shortest run of equal values. The first and the last run may be incomplete.
        lengths = np.diff(starts)[np.isfinite(values[starts[:-1]])]
        interval = (lengths[1:] if len(lengths) > 1 else lengths).min(initial=len(values))
    rows = np.arange(len(values))
    return np.asarray((rows - starts[np.searchsorted(starts, rows, "right") - 1]) % interval == 0)


def _mean_between(curve: Curve, first: float, last: float) -> float:
    """The area under the curve over the width. NaN unless the curve has finite values that span these steps."""
    finite = np.isfinite(curve.values)
    steps = np.unique(curve.steps[finite])
    if not steps.size or steps[0] > first or steps[-1] < last:
        return math.nan
    grid = np.unique(steps.clip(first, last))
    values = np.interp(grid, steps, on_grid(curve.steps[finite], curve.values[finite], steps))
    if first == last:
        return float(values[0])
    with np.errstate(all="ignore"):
        return float(np.sum((values[1:] / 2 + values[:-1] / 2) * (np.diff(grid) / (last - first))))


def _floats(column: Any) -> NDArray[np.float64]:
    """A column as floats. A huge integer becomes the largest float, since infinity would count as divergence."""
    floats = floats_of(column)
    if column.type == MIXED:
        is_integer = [isinstance(value, int) for value in values_of(column)]
        floats = np.where(is_integer, floats.clip(-sys.float_info.max, sys.float_info.max), floats)
    return floats


def _row_beside(row: int, others: NDArray[np.intp], steps: NDArray[Any]) -> int | None:
    """Which of another metric's rows goes with ``row``: one at the same step, or else the last before it.

    Lightning logs the validation and the training metrics of one step in two rows, in either order.
    """
    after = int(np.searchsorted(others, row, "right"))
    nearest = others[max(after - 1, 0) : after + 1]
    chosen = [other for other in nearest if steps[other] == steps[row]] or [other for other in nearest if other < row]
    return int(chosen[0]) if chosen else None
