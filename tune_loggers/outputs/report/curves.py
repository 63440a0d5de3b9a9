"""The report's curves: which metrics it has, and how many points of each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.lines import warn_of_diverged_seeds
from tune_loggers.analysis.names import counted, is_bookkeeping, metric_suggestion, prominence
from tune_loggers.analysis.scores import Curve, Metrics, Modes, TrialScore
from tune_loggers.analysis.statistics import Moments
from tune_loggers.analysis.sweep import Sweep, read_sweep
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import concatenate, everything, is_metric, numeric_metrics
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.formats.record import REPLACED
from tune_loggers.outputs.report.points import JoinedCurves, Points, packed
from tune_loggers.reading.search import Paths, as_list

#: The page cannot smooth a thinned curve or a mean itself, so those are stored once for each of these weights.
SMOOTHING_WEIGHTS = (0, 0.6, 0.9, 0.99)

_MAX_DEFAULT_METRICS, _TRIALS_SAMPLED = 6, 5
# What a browser redraws without a noticeable wait, and what a screen can show of one curve.
_POINTS_PER_METRIC = 200_000
_MIN_POINTS, _MAX_POINTS = 20, 2000
# Room for curves: a report of up to so many results stays under 8 MB, and a larger one under 25 MB.
_SMALL_SWEEP_RESULTS = 200_000
_SMALL_ROOM, _LARGE_ROOM = 6_500_000, 16_000_000
# Binary digits to keep of a value: enough for a tooltip's six decimal ones, or of a smoothed value for three.
_LOGGED_BITS, _SMOOTHED_BITS = 22, 12
# How many points are worked on at once. So many stay in the processor's cache.
_BATCH_POINTS = 100_000
# Each holds a whole metric several times over.
_THREADS = 2


def read_with_curves(
    path: Paths, metric: Metrics | None, mode: Modes | None, include: Globs, **options: Any
) -> tuple[Sweep, Curves]:
    """``options`` are those of `read_sweep`."""
    paths, patterns = as_list(path), as_globs("include", include) or ()
    is_included = TagFilter(patterns, None)
    # The first few trials, read whole, tell which metrics are worth showing. The others then need not be read whole.
    first = TrialReader(paths, metric, mode, goal="required", columns=everything, filesystem=options["filesystem"])
    tables = (found.trial.table for found in first if found.trial)
    sample = concatenate(list(islice(tables, _TRIALS_SAMPLED)) or [pa.table({})])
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
    curves = {str(table[name].to_pylist()) for name in asked if name in table.schema.names}
    chosen: list[str] = []
    for name in sorted(names, key=prominence):
        is_constant = len(table[name].drop_null().unique()) <= 1 and table.num_rows != 1
        if not is_constant and (values := str(table[name].to_pylist())) not in curves:
            curves.add(values)
            chosen.append(name)
        if len(chosen) == _MAX_DEFAULT_METRICS - 1:
            break
    return chosen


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
        with ThreadPoolExecutor(_THREADS) as pool:  # numpy and zlib release the interpreter.
            for metric in filter(None, pool.map(self._metric, [*asked, *optional])):
                room -= sum(map(len, metric["trials"] + metric["means"]))
                if room < 0 and metric["name"] not in asked:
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
        scores = self._sweep.scores
        curves = [s.curves.get(name, Curve()) if s.trial.status != REPLACED else Curve() for s in scores]
        if not any(np.isfinite(curve.values).any() for curve in curves):
            return None
        batches, trials, means = [JoinedCurves(curves[batch]) for batch in _batches(curves)], [], []
        for weight in SMOOTHING_WEIGHTS:
            limit, bits = (self._limit // 3 + 4, _SMOOTHED_BITS) if weight else (self._limit, _LOGGED_BITS)
            parts, smoothed = [], []
            for batch in batches:
                values = batch.values(weight)
                # The page smooths a trial's curve itself if it has all the points.
                parts.append(batch.points(values, limit, bits, longer_than=self._limit if weight else 0))
                smoothed += batch.curves_with(values) if self._groups else []
            trials.append(self._packed(parts))
            means.append(self._packed(list(self._means(dict(zip(scores, smoothed, strict=False)), limit, bits))))
        return {"name": name, "mode": self._sweep.criterion.modes.get(name), "trials": trials, "means": means}

    def _means(self, curves: dict[TrialScore, Curve], limit: int, bits: int) -> Iterator[Points]:
        means = [_mean([curves[member] for member in row.members if member.trial.is_sound]) for row in self._groups]
        for batch in _batches([mean for mean, _, _ in means]):
            lines, *further = zip(*means[batch], strict=True)
            joined = JoinedCurves(lines)
            yield joined.points(joined.values(0), limit, bits, [np.concatenate(row) for row in further])

    def _packed(self, parts: Sequence[Points]) -> str:
        if any(part.is_thinned for part in parts):
            self._is_thinned = True
        return packed(parts)


def _batches(curves: Sequence[Curve]) -> list[slice]:
    numbers = np.cumsum([len(curve.values) for curve in curves]) // _BATCH_POINTS
    return [slice(*ends) for ends in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)), len(curves)])]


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
