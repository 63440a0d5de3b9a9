"""How a sweep is going, as lines for a terminal."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.curves import Criterion, Standing
from tune_loggers.analysis.names import short_names, totals
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.text import spelt_out
from tune_loggers.outputs.terminal import Alarm, Column, folded, table_lines
from tune_loggers.reading.statuses import STATUSES, TrialInfo

_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 10


class StatusView:
    """Can be refreshed again and again, and then works only on the trials that have changed."""

    def __init__(self, survey: Survey, criterion: Criterion | None) -> None:
        self._survey = survey
        self._criterion = criterion
        self._standings: dict[TrialInfo, Standing] = {}
        self._sparklines: dict[TrialInfo, str] = {}

    def refresh(self) -> None:
        found = self._survey.refresh()
        if criterion := self._criterion:
            self._standings = {info: self._standings.get(info) or criterion.standing(info, t) for info, t in found}
            self._sparklines = {info: line for info, line in self._sparklines.items() if info in self._standings}

    def check_metric(self) -> None:
        if self._criterion and any(trial.results for trial in self._survey.trials):
            self._criterion.checked(list(self._standings.values()), self._survey)

    def lines(self, width: int, height: int | None = None) -> list[str]:
        """With ``height``, only the trials that fit: first those that are running or have gone wrong."""
        trials = sorted(self._survey.trials, key=lambda trial: trial.name)
        lines, names = folded(self._totals(), width), short_names(trials)
        shown = trials
        if height is not None and len(trials) > (room := max(height - len(lines) - 2, 1)):
            shown = sorted(trials, key=self._urgency)[: max(room - 1, 1)]
        now = time.time()
        columns = [
            Column("trial", [names[trial.name] for trial in shown]),
            Column("status", [trial.status for trial in shown]),
            Column("results", [trial.results for trial in shown]),
            Column("step", [trial.step for trial in shown]),
            Column("updated", [trial.updated and _ago(now - trial.updated) for trial in shown]),
            *self._metric_columns(shown),
        ]
        lines += table_lines(columns, width, fold=height is None, errors=[trial.error for trial in shown])
        if len(shown) < len(trials):
            lines.append(f"... and {len(trials) - len(shown):,} more; --where chooses which to show")
        return lines

    def _totals(self) -> str:
        line = totals(self._survey.trials)
        if self._criterion:
            lost = sum(_is_lost(standing.last) for standing in self._standings.values())
            line += f". Metric: {spelt_out(self._criterion.metric)}" + (f", not finite in {lost:,}" if lost else "")
        return line

    def _urgency(self, trial: TrialInfo) -> tuple[bool, int]:
        is_fine = trial.status != "failed" and not (self._criterion and _is_lost(self._standings[trial].last))
        return trial.status != "running" and is_fine, (*STATUSES, trial.status).index(trial.status)

    def _metric_columns(self, trials: list[TrialInfo]) -> list[Column]:
        if self._criterion is None:
            return []
        standings = [self._standings[trial] for trial in trials]
        curves = [standing.curves[self._criterion.metric].values for standing in standings]
        latest = [Alarm(f"{s.last}!".replace("nan", "NaN")) if _is_lost(s.last) else s.last for s in standings]
        if self._criterion.mode:
            best = [Column("best", [standing.best for standing in standings])]
        else:
            ends = {"min": np.fmin, "max": np.fmax}
            best = [Column(end, [float(of.reduce(v)) if v.size else None for v in curves]) for end, of in ends.items()]
        for trial, values in zip(trials, curves, strict=True):
            if trial not in self._sparklines:
                self._sparklines[trial] = sparkline(values)
        return [Column("latest", latest), *best, Column("trend", [self._sparklines[trial] for trial in trials])]


def _is_lost(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def sparkline(values: NDArray[np.float64]) -> str:
    """Each bar is the mean of an equal share of the values, and ``!`` where one of those is not finite.

    >>> sparkline(np.array([0, 1, 7, np.nan]))
    '▁▂█!'
    """
    if not values.size:
        return ""
    with np.errstate(all="ignore"):
        means = np.array([share.mean() for share in np.array_split(values, min(_SPARKLINE_WIDTH, len(values)))])
        finite = np.where(np.isfinite(means), means, np.nan)
        low, high = np.fmin.reduce(finite), np.fmax.reduce(finite)
        heights = np.nan_to_num((finite - low) / (high - low), nan=0.5) * (len(_BARS) - 1)
    return "".join("!" if math.isnan(mean) else _BARS[round(at)] for mean, at in zip(finite, heights, strict=True))


def _ago(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit} ago"
    return f"{max(seconds, 0):.0f}s ago"
