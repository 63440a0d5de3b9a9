"""Curves as labelled lines, for plots and charts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.curves import Curve, Direction, Moments, Over, group_curves, label, on_grid, varying_keys


class Line(NamedTuple):
    label: str
    steps: NDArray[np.int64]
    values: NDArray[np.float64]  # all finite
    spread: NDArray[np.float64] | None = None


def lines_of(curves: Sequence[Curve], over: Over, mode: Direction | None) -> list[Line]:
    """A line per trial, or per group. The best come first; without a mode, the highest at the end."""
    if over:
        groups = group_curves(curves, over)
        lines = [_mean_line(group.name, [curves[index] for index in group.members]) for group in groups]
    else:
        configs = [curve.first_config for curve in curves]
        keys = varying_keys(configs)
        labels = [label(config, keys) for config in configs]
        uses = Counter(labels)
        lines = [
            Line(
                text if text and uses[text] == 1 else f"{text} ({curve.name})" if text else curve.name, *_finite(curve)
            )
            for text, curve in zip(labels, curves, strict=True)
        ]

    def score(line: Line) -> Any:
        if not line.values.size:
            return np.inf
        return line.values.min() if mode == "min" else -line.values.max() if mode == "max" else -line.values[-1]

    return sorted(lines, key=score)


def _finite(curve: Curve) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    finite = np.isfinite(curve.values)
    return curve.steps[finite], curve.values[finite]


def _mean_line(name: str, curves: Sequence[Curve]) -> Line:
    """Each trial is interpolated between its own steps, and not extended beyond them."""
    members = [points for points in map(_finite, curves) if points[0].size]
    grid = np.unique(np.concatenate([np.empty(0, np.int64), *(steps for steps, _ in members)]))
    moments = Moments(len(grid))
    for steps, values in members:
        placed = on_grid(steps, values, grid)
        logged = ~np.isnan(placed)
        moments.add(np.interp(grid, grid[logged], placed[logged], left=np.nan, right=np.nan))
    return Line(f"{name} (n={len(members)})", grid, moments.mean, moments.std)
