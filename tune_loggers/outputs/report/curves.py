"""The report's curves: which metrics it has, thinned where they are long, and packed for ``scripts/lines.js``."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.lines import trial_line, warn_of_diverged_seeds
from tune_loggers.analysis.names import counted, is_bookkeeping, metric_suggestion, prominence
from tune_loggers.analysis.scores import Curve, Metrics, Modes
from tune_loggers.analysis.statistics import Moments
from tune_loggers.analysis.sweep import Sweep, read_sweep
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import concatenate, everything, is_metric, numeric_metrics
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.search import Paths, as_list

#: Rows of steps and of values and, for a mean, of the half width of its interval and of its number of seeds.
Points = NDArray[np.float64]

#: The page cannot smooth a thinned curve or a mean itself, so those are stored once for each of these weights.
SMOOTHING_WEIGHTS = (0, 0.6, 0.9, 0.99)
# Among a line's values, these stand for what parts the points on either side.
_NOT_FINITE, _EXPLOIT, _STEP_BACK = np.nan, np.inf, -np.inf

_MAX_DEFAULT_METRICS, _TRIALS_SAMPLED = 6, 5
# What a browser redraws without a noticeable wait, and what a screen can show of one curve.
_POINTS_PER_METRIC = 200_000
_MIN_POINTS, _MAX_POINTS = 20, 2000
# Room for curves: a report of up to so many results stays under 8 MB, and a larger one under 25 MB.
_SMALL_SWEEP_RESULTS = 200_000
_SMALL_ROOM, _LARGE_ROOM = 6_500_000, 16_000_000
# Binary digits to keep of a value: enough for a tooltip's six decimal ones, or of a smoothed value for three.
_LOGGED_BITS, _SMOOTHED_BITS = 22, 12


def read_with_curves(
    path: Paths, metric: Metrics | None, mode: Modes | None, include: Globs, **options: Any
) -> tuple[Sweep, Curves]:
    """``options`` are those of `read_sweep`."""
    paths, patterns = as_list(path), as_globs("include", include) or ()
    is_included = TagFilter(patterns, None)
    # The first few trials, read whole, tell which metrics are worth showing. The others then need not be read whole.
    first = TrialReader(paths, metric, mode, goal="required", columns=everything, filesystem=options["filesystem"])
    tables = (found.trial.table for found in first if found.trial)
    sample = concatenate(list(islice(tables, _TRIALS_SAMPLED)) or [pa.table({})]).combine_chunks()
    optional = _default_metrics(sample, first.metrics)
    sweep = read_sweep(paths, metric, mode, curves=lambda name: name in optional or is_included(name), **options)
    names, found = sweep.reader.files.column_names, sorted({name for score in sweep.scores for name in score.curves})
    for pattern in patterns:
        if not any(map(TagFilter(pattern, None), found)):
            log.warning("No curve matches %r.%s", pattern, metric_suggestion(pattern, names))
    if sweep.grouping:
        warn_of_diverged_seeds(sweep)
    asked = list(dict.fromkeys([*sweep.criterion.metrics, *filter(is_included, found)]))
    numbers = names - {field.name for field in sample.schema if field.type == pa.string()}
    total = len({*asked, *(name for name in numbers if is_metric(name) and not is_bookkeeping(name))})
    return sweep, Curves(sweep, asked, [name for name in optional if name not in asked], total)


def _default_metrics(table: pa.Table, asked: Sequence[str]) -> list[str]:
    names = [name for name in numeric_metrics(table) if not (is_bookkeeping(name) or name in asked)]
    # By their values, so that a copy of another curve is passed over.
    curves = {str(table[name].to_pylist()): "" for name in asked if name in table.schema.names}
    for name in sorted(names, key=prominence):
        if len(table[name].drop_null().unique()) > 1 or table.num_rows == 1:  # Not a constant.
            curves.setdefault(str(table[name].to_pylist()), name)
    return list(filter(None, curves.values()))[: _MAX_DEFAULT_METRICS - 1]


class Curves:
    """``metrics`` has those that were ``asked`` for, and the ``optional`` ones that fit, of ``total`` in all."""

    def __init__(self, sweep: Sweep, asked: Sequence[str], optional: Sequence[str], total: int) -> None:
        self._sweep, self._total, self._is_thinned = sweep, total, False
        self._groups = sweep.board.rows if sweep.grouping else []
        lines = len(sweep.scores) + len(self._groups)
        self._limit = int(np.clip(_POINTS_PER_METRIC // lines, _MIN_POINTS, _MAX_POINTS))
        is_small = sum(trial.results or 0 for trial in sweep.trials) <= _SMALL_SWEEP_RESULTS
        room = _SMALL_ROOM if is_small else _LARGE_ROOM
        self.metrics: list[dict[str, Any]] = []
        for name in [*asked, *optional]:
            if metric := self._metric(name):
                room -= sum(map(len, metric["trials"] + metric["means"]))
                if room < 0 and name not in asked:
                    break
                self.metrics.append(metric)

    @property
    def note(self) -> str:
        shown = len(self.metrics)
        chosen = f"This file has the curves of {shown} of {counted(self._total, 'metric')}; --include adds more."
        thinned = (
            f"Long curves are thinned to about {self._limit:,} points, and smoothed ones to fewer, keeping their highs "
            "and lows. Smoothing and the tables are of all results."
        )
        return " ".join([chosen] * (shown < self._total) + [thinned] * self._is_thinned)

    def _metric(self, name: str) -> dict[str, Any] | None:
        curves = {s: s.curves.get(name, Curve()) if s.trial.status != REPLACED else Curve() for s in self._sweep.scores}
        if not any(np.isfinite(curve.values).any() for curve in curves.values()):
            return None
        trials, means = [], []
        for weight in SMOOTHING_WEIGHTS:
            limit, bits = (self._limit // 3 + 4, _SMOOTHED_BITS) if weight else (self._limit, _LOGGED_BITS)
            # The page smooths a trial's curve itself if it has all the points.
            is_stored = {score: not weight or len(curve.values) > self._limit for score, curve in curves.items()}
            smoothed = {s: _smoothed(curve, weight) for s, curve in curves.items() if is_stored[s] or self._groups}
            trials.append(
                _packed([self._points(smoothed[s] if is_stored[s] else Curve(), limit, bits) for s in curves])
            )
            seeds = ([smoothed[member] for member in row.members if member.trial.is_sound] for row in self._groups)
            means.append(_packed([self._points(mean, limit, bits, *more) for mean, *more in map(_mean, seeds)]))
        return {"name": name, "mode": self._sweep.criterion.modes.get(name), "trials": trials, "means": means}

    def _points(self, curve: Curve, limit: int, bits: int, *further_rows: NDArray[Any]) -> Points:
        is_finite = np.isfinite(curve.values)
        kept = np.flatnonzero(is_finite)
        if not kept.size:
            return np.empty((2 + len(further_rows), 0))
        # How often each has happened up to each point.
        steps_back = np.cumsum(np.diff(curve.steps, prepend=curve.steps[0]) < 0)
        partings = {_NOT_FINITE: np.cumsum(~is_finite), _STEP_BACK: steps_back, _EXPLOIT: curve.exploits}
        if kept.size > limit:
            self._is_thinned = True
            kept = kept[_thinned(curve.values[kept], np.diff(np.sum(list(partings.values()), axis=0)[kept]), limit)]
        marks = np.zeros(len(kept))  # What follows each point.
        for mark, counts in partings.items():
            marks[:-1][np.diff(counts[kept]) > 0] = mark
        marks[-1] = 0 if is_finite[-1] else _NOT_FINITE
        rows = (_rounded(row[kept].astype(float), bits) for row in (curve.values, *further_rows))
        points, parted = np.array([curve.steps[kept], *rows], float), np.flatnonzero(marks)
        if not parted.size:
            return points
        marked = points[:, parted]
        marked[1] = marks[parted]
        return np.insert(points, parted + 1, marked, axis=1)


def _smoothed(curve: Curve, weight: float) -> Curve:
    """As in ``plot``, but what is not finite stays in its place."""
    values, is_finite = curve.values.copy(), np.isfinite(curve.values)
    if weight and is_finite.any():
        with np.errstate(all="ignore"):
            values[is_finite] = trial_line(curve, weight).values
    return Curve(curve.steps, values, curve.exploits)


def _mean(seeds: Sequence[Curve]) -> tuple[Curve, NDArray[Any], NDArray[Any]]:
    """With its margins and counts. A seed is interpolated between its own steps, but not across NaN or infinity."""
    grid = np.unique(np.concatenate([np.empty(0, np.int64), *(seed.steps for seed in seeds)]))
    moments = Moments(len(grid))
    for seed in seeds:
        if seed.steps.size:
            steps, latest = np.unique(seed.steps[::-1], return_index=True)
            values = np.where(np.isfinite(seed.values), seed.values, np.nan)[::-1][latest]
            moments.add(np.interp(grid, steps, values, left=np.nan, right=np.nan))
    return Curve(grid, moments.mean, np.zeros(len(grid), np.int32)), moments.margin, moments.count


def _thinned(values: NDArray[np.float64], gaps: NDArray[Any], limit: int) -> NDArray[np.intp]:
    """The indices of the ends, of the edges of the widest ``gaps``, and of the extremes of each stretch."""
    count = len(values)
    size = -(-count // (limit // 2 - 1))
    starts = np.arange(0, count, size)
    stretches = np.append(values, values[-1:].repeat(-count % size)).reshape(-1, size)
    extremes = [starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)]
    before_gaps = np.flatnonzero(gaps)
    widest = before_gaps[np.argsort(-gaps[before_gaps], kind="stable")[: limit // 4]]
    return np.unique(np.concatenate([[0, count - 1], widest, widest + 1, *extremes]))


def _rounded(values: NDArray[np.float64], bits: int) -> NDArray[np.float64]:
    """Fewer digits compress better. Values that vary little for their size keep more."""
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        scale = 2.0 ** (bits + np.floor(np.log2(max(abs(low), abs(high), high - low) / (high - low))))
        fractions, exponents = np.frexp(values)
        rounded = np.ldexp(np.round(fractions * scale) / scale, exponents)
    return np.where(np.isfinite(rounded), rounded, values)


def _packed(lines: Sequence[Points]) -> str:
    """Each line's length, and then each row of all lines, as compressed doubles.

    Neighbouring numbers share their first bytes. So each is XORed with the one before, and all first bytes are put
    together, then all second ones, and so on.
    """
    rows = np.concatenate(lines, axis=1) if lines else np.empty((0, 0))
    words = np.concatenate([[line.shape[1] for line in lines], *rows]).astype("<f8").view("<u8")
    words[1:] = words[1:] ^ words[:-1]
    return base64.b64encode(zlib.compress(words.view(np.uint8).reshape(-1, 8).T.tobytes(), 4)).decode()
