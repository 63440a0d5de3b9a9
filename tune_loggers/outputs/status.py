"""How a sweep is going, as lines for a terminal."""

from __future__ import annotations

import math
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.names import counted, listed, short_names, totals
from tune_loggers.analysis.scores import TrialScore
from tune_loggers.analysis.text import spelt_out
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.problems import log
from tune_loggers.outputs.terminal import Alarm, Column, flag_columns, folded, table_lines
from tune_loggers.reading.statuses import STATUSES, TrialInfo

_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 10


class StatusView:
    """Can be refreshed again and again, and then works only on the trials that have changed."""

    def __init__(self, reader: TrialReader, stalled: float | None = None) -> None:
        """``stalled`` is how many seconds a running trial may be silent, or None to go by its pace."""
        self._stalled = stalled
        self._reader = reader
        self._criterion = reader.criterion
        self._scores: dict[TrialInfo, TrialScore] = {}
        self._sparklines: dict[TrialInfo, str] = {}

    def refresh(self) -> None:
        self._reader.refresh()
        self._scores = {score.trial: score for score in self._reader.scores}
        self._sparklines = {info: line for info, line in self._sparklines.items() if info in self._scores}

    def check_metric(self) -> None:
        if any(trial.results for trial in self._reader.trials):
            self._reader.require_metrics()

    def alarms(self) -> list[str]:
        """A sentence for each kind of trouble that some trial has."""
        trials, names = self._reader.trials, short_names(self._reader.trials)
        troubles = {
            "failed": [trial for trial in trials if trial.status == "failed"],
            "diverged": self._diverged(),
            "stalled": [trial for trial in trials if trial.is_stalled(self._stalled)],
        }
        named = {what: [names[trial.name] for trial in own] for what, own in troubles.items() if own}
        return [f"{counted(len(own), 'trial')} {what}: {listed(own)}." for what, own in named.items()]

    def _diverged(self) -> list[TrialInfo]:
        """Where the trials' goals differ, each is judged by its own."""
        reader = self._reader
        if reader.criterion:
            return [score.trial for score in reader.scores if score.diverged]
        goals, names = reader.recorded_goals(), set()
        for goal in set(goals.values()):
            own = TrialReader(reader.paths, goal.metrics[0], goal.modes[:1], filesystem=reader.filesystem)
            own.read()
            names |= {
                score.trial.name for score in own.scores if score.diverged and goals.get(score.trial.name) == goal
            }
        if not goals:
            log.warning("No goal is recorded, so divergence was not checked; give --metric.")
        return [trial for trial in reader.trials if trial.name in names]

    def as_json(self) -> str:
        """Reads the trials, and gives what `read_trials` does, with whether each has stalled."""
        from tune_loggers.outputs.json_output import frame_as_json
        from tune_loggers.outputs.trials import trials_frame

        frame = trials_frame(self._reader)
        frame["stalled"] = frame["trial"].isin([t.name for t in self._reader.trials if t.is_stalled(self._stalled)])
        is_filtered_out = self._reader.unfiltered and not self._reader.trials
        verdict = self._reader.filter.none_left() if is_filtered_out else f"{totals(self._reader.trials)}."
        frame.attrs.update(verdict=verdict, caveats=self.alarms())
        return frame_as_json(frame)

    def lines(self, width: int, height: int | None = None) -> list[str]:
        """With ``height``, only the trials that fit: first those that are running or have gone wrong."""
        trials = sorted(self._reader.trials, key=lambda trial: trial.name)
        if self._reader.unfiltered and not trials:
            return folded(spelt_out(self._reader.filter.none_left()), width)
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
            *flag_columns({"stalled": [trial.is_stalled(self._stalled) for trial in shown]}),
            *flag_columns(
                {name: [getattr(trial, name) for trial in shown] for name in ("stopped_early", "missing_results")}
            ),
        ]
        lines += table_lines(columns, width, fold=height is None, errors=[trial.error for trial in shown])
        if len(shown) < len(trials):
            lines.append(f"... and {len(trials) - len(shown):,} more; --where chooses which to show")
        return lines

    def _totals(self) -> str:
        line = totals(self._reader.trials)
        if stalled := sum(trial.is_stalled(self._stalled) for trial in self._reader.trials):
            line += f"; of those, {stalled:,} stalled"
        if self._criterion:
            lost = sum(score.diverged for score in self._scores.values())
            line += f". Metric: {spelt_out(self._criterion.metric)}" + (f", not finite in {lost:,}" if lost else "")
        return line

    def _urgency(self, trial: TrialInfo) -> tuple[bool, int]:
        is_fine = trial.status != "failed" and not (self._criterion and self._scores[trial].diverged)
        return trial.status != "running" and is_fine, (*STATUSES, trial.status).index(trial.status)

    def _metric_columns(self, trials: list[TrialInfo]) -> list[Column]:
        if self._criterion is None:
            return []
        scores = [self._scores[trial] for trial in trials]
        curves = [score.curves[self._criterion.metric].values for score in scores]
        latest = [Alarm(f"{s.last}!".replace("nan", "NaN")) if _is_lost(s.last) else s.last for s in scores]
        if self._criterion.mode:
            best = [Column("best", [score.best for score in scores])]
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
        count = min(_SPARKLINE_WIDTH, len(values))
        sizes = len(values) // count + (np.arange(count) < len(values) % count)
        means = (np.add.reduceat(values, sizes.cumsum() - sizes) / sizes).tolist()
    finite = list(filter(math.isfinite, means))
    low, high = min(finite, default=0) / 2, max(finite, default=0) / 2  # Halved, their difference cannot overflow.
    heights = ((mean / 2 - low) / (high - low) if high > low else 0.5 for mean in means)
    bars = zip(means, heights, strict=True)
    return "".join(_BARS[round(height * (len(_BARS) - 1))] if math.isfinite(mean) else "!" for mean, height in bars)


def _ago(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f}{unit} ago"
    return f"{max(seconds, 0):.0f}s ago"
