"""Curves as the points that the page draws: smoothed, thinned, rounded, and packed for ``scripts/lines.js``.

A sweep has thousands of curves. So they are laid end to end, and each step is done for many at once.
"""

from __future__ import annotations

import base64
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.lines import smoothed
from tune_loggers.analysis.scores import Curve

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
        """Smoothed as in ``plot``."""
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
    """Fewer digits compress better. A line whose values vary little for their size keeps more."""
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduceat(values, firsts), np.fmax.reduceat(values, firsts)
        size = np.max([abs(low), abs(high), high - low], axis=0)
        scale = (2.0 ** (bits + np.floor(np.log2(size / (high - low))))).repeat(np.diff(firsts, append=len(values)))
        fractions, exponents = np.frexp(values)
        rounded = np.ldexp(np.round(fractions * scale) / scale, exponents)
    return np.where(np.isfinite(rounded), rounded, values)


def packed(parts: Sequence[LinePoints]) -> str:
    """Each line's length, and then each row of all lines, as compressed doubles.

    Neighbouring numbers share their first bytes. So each is XORed with the one before, and all first bytes are put
    together, then all second ones, and so on.
    """
    rows = np.concatenate([part.rows for part in parts], axis=1) if parts else np.empty((1, 0))
    words = np.concatenate([*(part.lengths for part in parts), *rows]).astype("<f8").view("<u8")
    words[1:] = words[1:] ^ words[:-1]
    return base64.b64encode(zlib.compress(words.view(np.uint8).reshape(-1, 8).T.tobytes(), 2)).decode()
