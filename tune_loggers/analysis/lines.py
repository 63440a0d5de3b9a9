"""Curves for people: a line for each trial or group, and a group's results as one table of means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Curve, TrialScore
from tune_loggers.analysis.seeds import SWEEP, Group, ShownKeys
from tune_loggers.analysis.statistics import Moments, on_grid
from tune_loggers.core.columns import STEP, TRIAL, column_of, floats_of, numeric_metrics
from tune_loggers.core.names import NOT_PLOTTED
from tune_loggers.core.problems import log
from tune_loggers.core.text import escape_controls, listed
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.reader import Selection
from tune_loggers.reading.statuses import TrialInfo


class Series(NamedTuple):
    """The trials behind one line: a single trial, or the seeds that go into a mean."""

    name: str
    members: Sequence[TrialScore]
    is_mean: bool
    #: ``n``, ``failed`` and ``diverged``.
    counts: dict[str, int]
    #: Its value of the ``facet`` key, which decides its panel.
    facet: Any = None

    @property
    def label(self) -> str:
        return label_of(self.name, [self])


class Line(NamedTuple):
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    #: The points that are not joined to the one before, and those of them that follow an exploit.
    breaks: NDArray[np.intp] = np.empty(0, np.intp)
    exploits: NDArray[np.intp] = np.empty(0, np.intp)
    #: For a mean, the spread and the count of its trials at each step.
    moments: Moments | None = None

    def with_gaps(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Steps and values, with NaN at each break."""
        return np.insert(self.steps.astype(float), self.breaks, np.nan), np.insert(self.values, self.breaks, np.nan)


def series_of(ranking: Ranking, facet: str | None = None) -> list[Series]:
    """A series for each row of the leaderboard. Labels leave out the key ``facet``, which a panel's title shows."""
    if not ranking.grouping:
        return _trials(ranking, facet)
    warn_of_diverged_seeds(ranking)
    series = []
    for row in ranking.board.rows:
        members = [member for member in row.members if member.trial.is_sound]
        count = sum(any(map(member.has_points, ranking.criterion.metrics)) for member in members)
        config = {key: value for key, value in row.config.items() if key != facet}
        name = ranking.grouping.name(row.members[0].trial, config, facet != SWEEP) if facet else row.name
        counts = {"n": count, "failed": row.figures["failed"], "diverged": row.flags["diverged"]}
        series.append(Series(escape_controls(name), members, True, counts, ranking.values_of(row).get(facet or "")))
    return series


def label_of(name: str, alike: Sequence[Series]) -> str:
    """A legend's entry, with the counts of seeds and of lost seeds. ``alike`` has its series in each panel."""
    lost = {fate: sum(series.counts[fate] for series in alike) for fate in ("failed", "diverged")}
    if not alike[0].is_mean:
        remarks = [fate if len(alike) == 1 else f"{count} {fate}" for fate, count in lost.items() if count]
    else:
        sizes = sorted({series.counts["n"] for series in alike})
        remarks = [f"n={sizes[0]}" + (f" to {sizes[-1]}" if len(sizes) > 1 else "")]
        remarks += [f"{count} {fate}" for fate, count in lost.items() if count]
    return f"{name} ({', '.join(remarks)})" if remarks else name


def warn_of_diverged_seeds(ranking: Ranking) -> None:
    """A mean curve leaves out NaN and infinity, so without a warning it looks healthy where a seed has diverged."""
    for metric in ranking.criterion.metrics:
        lost = [s.trial for s in ranking.scores if s.trial.is_sound and not np.isfinite(s.curves[metric].values).all()]
        if lost:
            message = "The mean curves of %r leave out the NaN or infinite values of %s."
            log.warning(message, metric, listed([ranking.short_names[trial.name] for trial in lost]))


def _trials(ranking: Ranking, facet: str | None) -> list[Series]:
    scores, names = [row.members[0] for row in ranking.board.rows if row.members[0].trial.results], ranking.short_names
    if replaced := [names[score.trial.name] for score in scores if score.trial.status == REPLACED]:
        log.info("Not drawn, since Tune replaced them: %s.", listed(replaced))
    trials = [score.trial for score in scores if score.trial.status != REPLACED]
    configs = [trial.first_config for trial in trials] + [trial.config for trial in trials]
    keys = ShownKeys(trials * 2, [{key: value for key, value in own.items() if key != facet} for own in configs])
    has_sweeps = len({trial.sweep for trial in trials}) > 1 and facet != SWEEP
    facets = {trial: trial.sweep if facet == SWEEP else trial.first_config.get(facet or "") for trial in trials}
    uses = Counter((trial.sweep, facets[trial], keys.label(trial, trial.config)) for trial in trials)
    series = []
    for score in scores:
        trial, name = score.trial, names[score.trial.name]
        if trial.status == REPLACED:
            continue
        if not (config := keys.label(trial, trial.config)):
            text = "each trial" if facet and uses[trial.sweep, facets[trial], config] == 1 else name
        elif score.has_exploits or keys.label(trial, trial.first_config) != config:  # No one config made this line.
            text = f"{name} (last: {config})"
        elif uses[trial.sweep, facets[trial], config] > 1:
            text = f"{config} ({name})"
        else:
            text = f"{trial.sweep}: {config}" if has_sweeps else config
        counts = {"n": 1, "failed": int(not trial.is_sound), "diverged": int(trial.is_sound and score.diverged)}
        series.append(Series(escape_controls(text), [score], False, counts, facets[trial]))
    return series


def line_of(series: Series, metric: str, smooth: float = 0) -> Line:
    lines = [trial_line(member.curves[metric], smooth) for member in series.members]
    return mean_line(lines) if series.is_mean else lines[0]


def trial_line(curve: Curve, smooth: float = 0) -> Line:
    finite = np.isfinite(curve.values)
    steps, values, is_exploit = curve.steps[finite], curve.values[finite], np.diff(curve.exploits[finite]) > 0
    breaks = np.flatnonzero(is_exploit | (np.diff(steps) < 0)) + 1
    values = smoothed(values, breaks, smooth)
    return Line(steps, values, breaks, np.flatnonzero(is_exploit) + 1)


def smoothed(values: NDArray[np.float64], starts: NDArray[np.intp], weight: float) -> NDArray[np.float64]:
    """TensorBoard's moving average: exponential, and corrected so that it does not start from zero.

    It begins anew at each of the indices in ``starts``.
    """
    if not (weight and values.size):
        return values
    import pandas as pd

    pieces = np.bincount(starts, minlength=len(values))[: len(values)].cumsum()
    scale = 2.0 ** np.floor(np.log2(1 - weight) - 1)  # This keeps pandas' weighted sums of huge values finite.
    return np.asarray(pd.Series(values * scale).groupby(pieces).ewm(alpha=1 - weight).mean() / scale)


def mean_line(lines: Sequence[Line | Curve]) -> Line:
    """The mean of these lines. Each is interpolated between its own steps, but not past its ends or across NaN."""
    grid, rows = _interpolated(lines)
    moments = Moments(len(grid))
    for row in rows:
        moments.add(row)
    return Line(grid, moments.mean, moments=moments)


def median_line(series: Series, metric: str, smooth: float) -> tuple[Line, tuple[Any, Any]]:
    """Like `mean_line`, with the lower and the upper quartile."""
    grid, rows = _interpolated([trial_line(member.curves[metric], smooth) for member in series.members])
    low, median, high = np.nanquantile(list(rows), [0.25, 0.5, 0.75], axis=0) if grid.size else np.empty((3, 0))
    return Line(grid, median), (low, high)


def _interpolated(lines: Sequence[Line | Curve]) -> tuple[NDArray[np.int64], Iterator[NDArray[np.float64]]]:
    """All the lines' steps, and each line's values at those."""
    grid = np.unique(np.concatenate([np.empty(0, np.int64), *(line.steps for line in lines)]))

    def values_of(line: Line | Curve) -> NDArray[np.float64]:
        steps, values = line.steps, np.where(np.isfinite(line.values), line.values, np.nan)
        if (steps[1:] <= steps[:-1]).any():  # Several values at one step are averaged.
            steps = np.unique(steps)
            values = on_grid(line.steps, values, steps)
        return np.asarray(np.interp(grid, steps, values, left=np.nan, right=np.nan))

    return grid, (values_of(line) for line in lines if line.steps.size)


def table_of_means(group: Group, table_of: Callable[[TrialInfo], pa.Table], selection: Selection) -> pa.Table:
    """A row for each step that any member logged. Nothing is interpolated: the counts tell who took part."""
    grid = np.empty(0, np.int64)
    for member in group.members:
        grid = np.union1d(grid, table_of(member)[STEP].to_numpy())
    moments: dict[str, Moments] = {}
    for table in map(table_of, group.members):
        for name in metrics_to_average(table, selection):
            placed = on_grid(table[STEP].to_numpy(), floats_of(table[name]), grid)
            moments.setdefault(name, Moments(len(grid))).add(placed)
    if len(group.members) > 1 and moments and all(m.count.max() <= 1 for m in moments.values()):
        log.warning("The trials of %r share no step, so each row has the values of one trial.", group.name)
    columns = {TRIAL: pa.repeat(group.name, len(grid)), STEP: pa.array(grid)}
    for name, moment in moments.items():
        columns[f"{name}/mean"] = pa.array(moment.mean, mask=moment.count < 1)
        columns[f"{name}/std"] = pa.array(moment.std, mask=moment.count < 2)
        columns[f"{name}/count"] = pa.array(moment.count)
    for key in filter(selection.keeps, group.config):
        columns[key] = column_of([group.config[key]] * len(grid))
    return pa.table(columns)


def metrics_to_average(table: pa.Table, selection: Selection) -> list[str]:
    """The numeric metrics, without Ray's bookkeeping unless that was asked for by name."""
    return [name for name in numeric_metrics(table) if name not in NOT_PLOTTED or name in (selection.include or ())]
