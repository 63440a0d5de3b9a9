"""Curves as compact text for the page: thinned where they are long, and only as many metrics as fit."""

from __future__ import annotations

import base64
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.lines import Line, mean_line, trial_line
from tune_loggers.analysis.names import counted
from tune_loggers.formats.record import REPLACED
from tune_loggers.outputs.report.findings import Findings

# What a browser redraws without a noticeable wait, and what a screen can show of one curve.
_POINTS_PER_METRIC = 200_000
_MIN_POINTS, _MAX_POINTS = 20, 2000
# Room for curves: a report of up to so many results stays under 8 MB, and a larger one under 25 MB.
_SMALL_SWEEP_RESULTS = 200_000
_SMALL_ROOM, _LARGE_ROOM = 5_500_000, 16_000_000


def kept_points(line: Line, limit: int) -> NDArray[np.intp]:
    """The ends of each unbroken piece, and the lowest and highest point of each of about ``limit / 2`` stretches."""
    count = len(line.values)
    if count <= limit:
        return np.arange(count)
    size = -(-count // (limit // 2 - 1))
    stretches = np.pad(line.values, (0, -count % size), mode="edge").reshape(-1, size)
    starts = np.arange(0, count, size)
    extremes = [starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)]
    return np.unique(np.concatenate([[0, count - 1], line.breaks - 1, line.breaks, *extremes]))


class PackedCurves:
    """``metrics`` has each trial's curve and each leaderboard row's mean, as indices into ``arrays``."""

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._indices: dict[str, int] = {}  # Equal arrays, such as most trials' steps, are stored once.
        self._is_thinned = False
        self.metrics: list[dict[str, Any]] = []
        scores, board = findings.sweep.scores, findings.sweep.board
        lines = len(scores) + len(board.rows) * board.is_grouped
        self._limit = int(np.clip(_POINTS_PER_METRIC // max(lines, 1), _MIN_POINTS, _MAX_POINTS))
        is_small = sum(score.trial.results or 0 for score in scores) <= _SMALL_SWEEP_RESULTS
        for name in [*findings.asked, *findings.optional]:
            before = dict(self._indices)
            packed = self._metric(name)
            if name not in findings.asked and sum(map(len, self._indices)) > (_SMALL_ROOM if is_small else _LARGE_ROOM):
                self._indices = before
                break
            self.metrics += [packed] if any(packed["trials"]) else []

    @property
    def arrays(self) -> list[str]:
        return list(self._indices)

    @property
    def note(self) -> str:
        total, shown = self._findings.metric_count, len(self.metrics)
        chosen = f"This file has the curves of {shown} of {counted(total, 'metric')}; --include adds more."
        thinned = (
            f"Long curves are thinned to about {self._limit:,} points, keeping their highs and lows; smoothing works "
            "on those points. The tables are of all results."
        )
        return " ".join([chosen if shown < total else "", thinned if self._is_thinned else ""]).strip()

    def _metric(self, name: str) -> dict[str, Any]:
        scores, board = self._findings.sweep.scores, self._findings.sweep.board
        lines = {s: trial_line(s.curves[name]) for s in scores if name in s.curves and s.trial.status != REPLACED}
        means = [
            mean_line([lines[member] for member in row.members if member.trial.is_sound and member in lines])
            for row in (board.rows if board.is_grouped else ())
        ]
        trials = [self._line(lines[score]) if score in lines else None for score in scores]
        return {"name": name, "trials": trials, "means": list(map(self._line, means))}

    def _line(self, line: Line) -> list[int] | None:
        """Steps, values and, for a mean, the half width of its interval. A NaN among the values is a break."""
        if not line.steps.size:
            return None
        kept = kept_points(line, self._limit)
        self._is_thinned |= len(kept) < len(line.steps)
        breaks = np.searchsorted(kept, line.breaks)
        steps, values = line.steps[kept], line.values[kept]
        arrays = [_small_steps(np.insert(steps, breaks, steps[breaks])), _small(np.insert(values, breaks, np.nan))]
        arrays += [_small(line.moments.margin[kept])] if line.moments else []
        texts = (f"{array.dtype.name}:{base64.b64encode(array.tobytes()).decode()}" for array in arrays)
        return [self._indices.setdefault(text, len(self._indices)) for text in texts]


def _small_steps(steps: NDArray[np.int64]) -> NDArray[Any]:
    is_count = steps.dtype.kind == "i" and steps.min() >= 0
    fits = (kind for kind in ("<u2", "<u4") if is_count and steps.max() <= np.iinfo(kind).max)
    return steps.astype(next(fits, "<f8"))


def _small(values: NDArray[np.float64]) -> NDArray[Any]:
    """Single precision, unless that would show: in values that are huge, tiny, or vary little for their size."""
    with np.errstate(all="ignore"):
        single = values.astype("<f4")
        error, spread = np.fmax.reduce(abs(single - values)), np.fmax.reduce(values) - np.fmin.reduce(values)
        return values.astype("<f8") if error > spread * 1e-5 or (values[single == 0] != 0).any() else single
