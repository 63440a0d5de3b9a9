"""The report's curves: which metrics it has, and how many points of each."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.lines import mean_line, smoothed, warn_of_diverged_seeds
from tune_loggers.analysis.names import USAGE, is_bookkeeping, prominence, warn_of_unmatched
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Curve, TrialScore, curves_of, measured_rows
from tune_loggers.core.columns import concatenate, everything, is_metric, last_values, numeric_metrics
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.text import counted
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.statuses import TrialInfo

#: The page cannot smooth a thinned curve or a mean itself, so those are stored once for each of these weights.
SMOOTHING_WEIGHTS = (0, 0.6, 0.9, 0.99)

# By a sample's field, its curve's name.
_USAGE = {field: f"machine: {title} ({'GB' if field.endswith('bytes') else '%'})" for field, title in USAGE.items()}
MEMORY, GPU_MEMORY = _USAGE["memory_bytes"], _USAGE["gpu_memory_bytes"]

_MAX_DEFAULT_METRICS, _TRIALS_SAMPLED = 6, 5
# What a browser redraws without a noticeable wait, and what a screen can show of one curve.
_POINTS_PER_METRIC = 200_000
_MIN_POINTS, _MAX_POINTS = 20, 2000
# Room for curves: a report of up to so many results stays under 8 MB, and a larger one under 25 MB.
_SMALL_SWEEP_RESULTS = 200_000
_SMALL_ROOM, _LARGE_ROOM = 5_500_000, 15_000_000
# Binary digits to keep of a value: enough for a tooltip's six decimal ones, or of a smoothed value for four.
_LOGGED_BITS, _SMOOTHED_BITS = 22, 16
# How many points are worked on at once. So many stay in the processor's cache.
_BATCH_POINTS = 100_000
# Few, since each thread holds several copies of a whole metric.
_THREADS = 2


def _default_metrics(table: pa.Table, asked: Sequence[str]) -> list[str]:
    names = [name for name in numeric_metrics(table) if not (is_bookkeeping(name) or name in asked)]
    # Remember the values, so that a metric which only copies another is passed over.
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
    """``metrics`` has the packed curves of those that were asked for, and of the default ones that fit."""

    def __init__(self, ranking: Ranking, include: Globs) -> None:
        self._ranking, self._is_thinned = ranking, False
        #: By trial, the last value of every metric, for the search.
        self.last_values: dict[TrialInfo, dict[str, Any]] = {}
        asked, optional = self._read(as_globs("include", include) or ())
        self._groups = ranking.board.rows if ranking.grouping else []
        #: Each task has its own scale, and so its own means. A sweep without tasks counts as one, named "".
        self.tasks = sorted({ranking.grouping.task_of(trial) for trial in ranking.trials if trial.results})
        #: By name, each trial's curve of its memory, CPU or GPU, against its time.
        self.usage = _usage_curves(ranking.scores)
        lines = len(ranking.scores) + len(self._groups) * len(self.tasks)
        self._limit = int(np.clip(_POINTS_PER_METRIC // lines, _MIN_POINTS, _MAX_POINTS))
        is_small = sum(trial.results or 0 for trial in ranking.trials) <= _SMALL_SWEEP_RESULTS
        room = _SMALL_ROOM if is_small else _LARGE_ROOM
        self.metrics: list[dict[str, Any]] = []
        with ThreadPoolExecutor(_THREADS) as pool:  # numpy and zlib release the interpreter.
            for metric in filter(None, pool.map(self._metric, [*asked, *optional, *self.usage])):
                room -= sum(map(len, metric["trials"] + metric["means"]))
                if room < 0 and metric["name"] not in asked and metric["name"] != MEMORY:
                    continue
                self.metrics.append(metric)

    def _read(self, patterns: Sequence[str]) -> tuple[list[str], list[str]]:
        """Read the trials, and return the names of the metrics that were asked for, and of the default ones."""
        reader, is_included = self._ranking.reader, TagFilter(patterns, None)
        # The first few trials tell which metrics are worth showing. Of the others, only the last values are kept.
        sample = concatenate([trial.table for trial in reader.sample(_TRIALS_SAMPLED)] or [pa.table({})])
        optional, further = _default_metrics(sample, reader.metrics), {}
        is_wanted = cache(lambda name: name not in reader.metrics and (name in optional or is_included(name)))
        for info, trial in reader.tables(everything):
            self.last_values[info] = last_values(trial.table, filter(is_metric, trial.table.schema.names))
            rows = {name: measured_rows(trial, name) for name in numeric_metrics(trial.table) if is_wanted(name)}
            further[info] = curves_of(trial, rows)
        self._curves = {score: score.curves | further.get(score.trial, {}) for score in self._ranking.scores}
        names, found = reader.files.column_names, sorted({name for own in self._curves.values() for name in own})
        warn_of_unmatched(patterns, found, "curve", names)
        if self._ranking.grouping:
            warn_of_diverged_seeds(self._ranking)
        asked = list(dict.fromkeys([*reader.metrics, *filter(is_included, found)]))
        numbers = names - {field.name for field in sample.schema if field.type == pa.string()}
        self._total = len({*asked, *(name for name in numbers if is_metric(name) and not is_bookkeeping(name))})
        return asked, [name for name in optional if name not in asked]

    @property
    def note(self) -> str:
        shown = sum(metric["name"] not in self.usage for metric in self.metrics)
        chosen = f"This file has the curves of {shown} of {counted(self._total, 'metric')}; --include adds more."
        thinned = (
            f"Long curves are thinned to about {self._limit:,} points, and smoothed ones to fewer, keeping their highs "
            "and lows. Smoothing and the tables are of all results."
        )
        return " ".join(filter(None, [chosen if shown < self._total else "", thinned if self._is_thinned else ""]))

    def _metric(self, name: str) -> dict[str, Any] | None:
        scores = self._ranking.scores
        own = self.usage.get(name) or {score: self._curves[score].get(name, Curve()) for score in scores}
        curves = [own.get(score, Curve()) if score.trial.status != REPLACED else Curve() for score in scores]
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
        criterion = self._ranking.criterion
        about = {"name": name, "mode": criterion.modes.get(name), "isRankedBy": name == criterion.metric}
        x_label = "seconds since its start" if name in self.usage else None
        return about | {"xLabel": x_label, "trials": trials, "means": means}

    def _means(self, curves: dict[TrialScore, Curve], limit: int, bits: int) -> Iterator[LinePoints]:
        task_of = self._ranking.grouping.task_of
        means = [
            _mean([curves[seed] for seed in row.members if seed.trial.is_sound and task_of(seed.trial) == task])
            for task in self.tasks
            for row in self._groups
        ]
        for batch in _batches([mean for mean, _, _ in means]):
            lines, *further = zip(*means[batch], strict=True)
            joined = JoinedCurves(lines)
            yield joined.points(joined.values(0), limit, bits, [np.concatenate(row) for row in further])

    def _packed(self, parts: Sequence[LinePoints]) -> str:
        if any(part.is_thinned for part in parts):
            self._is_thinned = True
        return packed(parts)


def _usage_curves(scores: Sequence[TrialScore]) -> dict[str, dict[TrialScore, Curve]]:
    found: dict[str, dict[TrialScore, Curve]] = {}
    for score in scores:
        samples = score.trial.samples
        for field, name in _USAGE.items():
            unit = 2**30 if field.endswith("bytes") else 1
            if points := [(sample["time"], sample[field] / unit) for sample in samples if field in sample]:
                times, values = np.array(points).T
                seconds = (times - min(score.trial.started or times[0], times[0])).round()
                found.setdefault(name, {})[score] = Curve(seconds, values, np.zeros(len(times), np.int32))
    return found


def _batches(curves: Sequence[Curve]) -> list[slice]:
    numbers = np.cumsum([len(curve.values) for curve in curves]) // _BATCH_POINTS
    return [slice(*ends) for ends in pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)), len(curves)])]


def _mean(seeds: Sequence[Curve]) -> tuple[Curve, NDArray[Any], NDArray[Any]]:
    """The mean, its margins and counts."""
    line = mean_line(seeds)
    assert line.moments is not None
    return Curve(line.steps, line.values, np.zeros(len(line.steps), np.int32)), line.moments.margin, line.moments.count


_Floats = NDArray[np.float64]
_Indices = NDArray[np.intp]

# Sentinel values that break a line, one for each reason.
_NOT_FINITE, _EXPLOIT, _STEP_BACK = np.nan, np.inf, -np.inf


class LinePoints(NamedTuple):
    """The points of several lines, end to end."""

    #: How many points each line has.
    lengths: _Indices
    #: Steps and values and, for means, the half width of the interval and the number of seeds.
    rows: _Floats
    is_thinned: bool


class JoinedCurves:
    """The finite points of some curves, end to end."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self._curves = curves
        self._sizes = np.array([len(curve.values) for curve in curves])
        steps = np.concatenate([curve.steps for curve in curves])
        exploits = np.concatenate([curve.exploits for curve in curves])
        self._logged = np.concatenate([curve.values for curve in curves])
        is_finite = np.isfinite(self._logged)
        self._finite = finite = is_finite.nonzero()[0]
        self._steps, self._values = steps[is_finite], self._logged[is_finite]
        ends = self._sizes.cumsum()
        self._counts = np.diff(finite.searchsorted(ends), prepend=0)
        self._firsts = self._counts.cumsum() - self._counts
        lasts = (self._firsts + self._counts - 1)[self._counts > 0]
        self._end_badly = lasts[finite[lasts] < ends[self._counts > 0] - 1]
        #: By sentinel, the index of the point before each break of that kind.
        self._breaks = {
            _NOT_FINITE: self._points_before((~is_finite).nonzero()[0]),
            _STEP_BACK: self._points_before((steps[1:] < steps[:-1]).nonzero()[0] + 1),
            _EXPLOIT: self._points_before((exploits[1:] > exploits[:-1]).nonzero()[0] + 1),
        }
        breaks = np.union1d(self._breaks[_EXPLOIT], (self._steps[1:] < self._steps[:-1]).nonzero()[0]) + 1
        self._piece_starts = np.union1d(self._firsts, breaks)

    def _points_before(self, logged: _Indices) -> _Indices:
        """The finite point before each of these logged ones, if its curve has finite points both before and after."""
        before = self._finite.searchsorted(logged) - 1
        return np.asarray(before[~np.isin(before + 1, np.append(self._firsts, len(self._finite)))])

    def _curve_of(self, points: _Indices) -> _Indices:
        return np.asarray(self._firsts.searchsorted(points, "right") - 1)

    def values(self, weight: float) -> _Floats:
        """The finite values, smoothed as in ``plot``."""
        return smoothed(self._values, self._piece_starts, weight)

    def curves_with(self, values: _Floats) -> list[Curve]:
        """The curves with these values in place of their finite ones."""
        joined = self._logged.copy()
        joined[self._finite] = values
        pieces = zip(self._curves, np.split(joined, self._sizes.cumsum()[:-1]), strict=True)
        return [Curve(curve.steps, own, curve.exploits) for curve, own in pieces]

    def points(
        self, values: _Floats, limit: int, bits: int, further_rows: Sequence[NDArray[Any]] = (), longer_than: int = 0
    ) -> LinePoints:
        """About ``limit`` points of each curve that is ``longer_than`` so many, rounded to ``bits`` binary digits.

        ``further_rows`` have an item for every point, finite or not.
        """
        is_wanted = self._sizes > longer_than
        kept = self._thinned(values, limit)
        marks = np.zeros(len(kept))  # The sentinel that follows each point, or 0.
        for mark, before in [*self._breaks.items(), (_NOT_FINITE, self._end_badly)]:
            marks[kept.searchsorted(before, "right") - 1] = mark
        lengths = np.diff(kept.searchsorted(self._firsts), append=len(kept))
        is_of_wanted = is_wanted.repeat(lengths)
        kept, marks, lengths = kept[is_of_wanted], marks[is_of_wanted], lengths * is_wanted
        firsts = (lengths.cumsum() - lengths)[lengths > 0]
        exact = [values[kept], *(row[self._finite[kept]].astype(float) for row in further_rows)]
        rows = np.array([self._steps[kept], *(_rounded(row, firsts, bits) for row in exact)], float)
        broken = (marks != 0).nonzero()[0]
        marked = rows[:, broken]
        marked[1] = marks[broken]
        lengths += np.bincount(self._curve_of(kept[broken]), minlength=len(lengths))
        is_thinned = bool((self._counts[is_wanted] > limit).any())
        return LinePoints(lengths, np.insert(rows, broken + 1, marked, axis=1), is_thinned)

    def _thinned(self, values: _Floats, limit: int) -> _Indices:
        """The points to keep: each curve's ends, the edges of its widest gaps, and the extremes of each equal part."""
        firsts, counts = self._firsts[self._counts > 0], self._counts[self._counts > 0]
        is_kept = np.zeros(len(values), bool)
        is_kept[firsts] = is_kept[firsts + counts - 1] = True

        sizes = np.where(counts > limit, -(-counts // (limit // 2 - 1)), 1)
        stretches = -(-counts // sizes)
        places = np.arange(stretches.sum()) - (stretches.cumsum() - stretches).repeat(stretches)
        starts = firsts.repeat(stretches) + sizes.repeat(stretches) * places
        lengths = np.diff(starts, append=len(values))
        for extreme in (np.minimum, np.maximum):
            tied = np.flatnonzero(values == extreme.reduceat(values, starts).repeat(lengths))
            is_kept[tied if len(tied) == len(starts) else tied[tied.searchsorted(starts)]] = True

        before_gaps, widths = np.unique(np.concatenate(list(self._breaks.values())), return_counts=True)
        curve_of = self._curve_of(before_gaps)
        by_width = before_gaps[np.lexsort((-widths, curve_of))]
        widest = by_width[np.arange(len(by_width)) - curve_of.searchsorted(curve_of) < limit // 4]
        is_kept[widest] = is_kept[widest + 1] = True
        return np.flatnonzero(is_kept)


def _rounded(values: _Floats, firsts: _Indices, bits: int) -> _Floats:
    """Round to ``bits`` binary digits, which compresses better. A nearly flat line keeps more, to keep its shape."""
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
        size = np.max([abs(low), abs(high), high - low], axis=0)
        scale = (2.0 ** (bits + np.floor(np.log2(size / (high - low))))).repeat(np.diff(firsts, append=len(values)))
        fractions, exponents = np.frexp(values)
        rounded = np.ldexp(np.round(fractions * scale) / scale, exponents)
        is_count = values % 1 == 0  # Those stay exact.
    return np.where(np.isfinite(rounded) & ~is_count, rounded, values)


def packed(parts: Sequence[LinePoints]) -> str:
    """Each line's length, and then each row of all lines, as compressed doubles.

    Neighbouring numbers share their first bytes. So each is XORed with the one before, and all first bytes are put
    together, then all second ones, and so on.
    """
    rows = np.concatenate([part.rows for part in parts], axis=1) if parts else np.empty((1, 0))
    words = np.concatenate([*(part.lengths for part in parts), *rows]).astype("<f8").view("<u8")
    words[1:] = words[1:] ^ words[:-1]
    return base64.b64encode(zlib.compress(words.view(np.uint8).reshape(-1, 8).T.tobytes(), 2)).decode()
