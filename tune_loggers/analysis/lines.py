"""Curves as labelled lines, for plots and charts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.curves import Criterion, Curve, Standing
from tune_loggers.analysis.names import label, listed, short_names
from tune_loggers.analysis.seeds import Grouping, varying_keys
from tune_loggers.analysis.spread import Moments, on_grid
from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.problems import log
from tune_loggers.formats.record import REPLACED


class Subject(NamedTuple):
    """What one line stands for: a trial, or the trials of a group that go into its mean."""

    label: str
    members: Sequence[Standing]
    is_mean: bool


class Line(NamedTuple):
    steps: NDArray[np.int64]
    values: NDArray[np.float64]  # all finite
    #: The points that are not joined to the one before, and those of them that follow an exploit.
    breaks: NDArray[np.intp]
    turns: NDArray[np.intp]
    #: For a mean, its trials at each step.
    moments: Moments | None = None

    def with_gaps(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Steps and values, with NaN at each break."""
        return np.insert(self.steps.astype(float), self.breaks, np.nan), np.insert(self.values, self.breaks, np.nan)


def subjects_of(standings: Sequence[Standing], grouping: Grouping, criterion: Criterion) -> list[Subject]:
    """The best come first; without a mode, the highest at the end. Failed trials come last."""
    subjects = _groups(standings, grouping, criterion) if grouping else _trials(standings)

    def order(subject: Subject) -> tuple[bool, bool, float]:
        scores = [member.score if criterion.mode else member.last for member in subject.members]
        with np.errstate(all="ignore"):
            known = [min(max(score, -1e308), 1e308) for score in scores if score is not None]
            lacks_score, place = criterion.order(float(np.mean(known)) if known else None)
        return lacks_score, not all(member.trial.is_sound for member in subject.members), place

    return sorted(subjects, key=order)


def _groups(standings: Sequence[Standing], grouping: Grouping, criterion: Criterion) -> list[Subject]:
    warn_of_diverged_seeds(standings, criterion.metrics)
    subjects = []
    for group in grouping.groups([standing.trial for standing in standings]):
        members = [standings[index] for index in group.members if standings[index].trial.is_sound]
        count = sum(any(np.isfinite(m.curves[name].values).any() for name in criterion.metrics) for m in members)
        failed = f", {len(group.members) - len(members)} failed" if len(members) < len(group.members) else ""
        subjects.append(Subject(f"{spelt_out(group.name)} (n={count}{failed})", members, True))
    return subjects


def warn_of_diverged_seeds(standings: Sequence[Standing], metrics: Sequence[str]) -> None:
    """A mean's line is of the finite values only, so it looks healthy where a seed has gone NaN."""
    names = short_names([standing.trial for standing in standings])
    for metric in metrics:
        lost = [s.trial for s in standings if s.trial.is_sound and not np.isfinite(s.curves[metric].values).all()]
        if lost:
            message = "The mean curves of %r leave out the NaN or infinite values of %s."
            log.warning(message, metric, listed([names[trial.name] for trial in lost]))


def _trials(standings: Sequence[Standing]) -> list[Subject]:
    names = short_names([standing.trial for standing in standings])
    if replaced := [names[s.trial.name] for s in standings if s.trial.results and s.trial.status == REPLACED]:
        log.info("Not drawn, since Tune replaced them: %s.", listed(replaced))
    drawn = [standing for standing in standings if standing.trial.results and standing.trial.status != REPLACED]
    keys = varying_keys([config for s in drawn for config in (s.trial.first_config, s.trial.config)])
    has_sweeps = len({standing.trial.sweep for standing in drawn}) > 1
    texts = [label(standing.trial.config, keys) for standing in drawn]
    uses = Counter((standing.trial.sweep, text) for standing, text in zip(drawn, texts, strict=True))
    subjects = []
    for standing, config in zip(drawn, texts, strict=True):
        trial, name = standing.trial, names[standing.trial.name]
        if not config:
            text = name
        elif standing.has_turns or label(trial.first_config, keys) != config:  # No one config made this line.
            text = f"{name} (last: {config})"
        elif uses[trial.sweep, config] > 1:
            text = f"{config} ({name})"
        else:
            text = f"{trial.sweep}: {config}" if has_sweeps else config
        subjects.append(Subject(spelt_out(text if trial.is_sound else f"{text} (failed)"), [standing], False))
    return subjects


def line_of(subject: Subject, metric: str, smooth: float = 0) -> Line:
    lines = [trial_line(member.curves[metric], smooth) for member in subject.members]
    return mean_line(lines) if subject.is_mean else lines[0]


def trial_line(curve: Curve, smooth: float = 0) -> Line:
    finite = np.isfinite(curve.values)
    steps, values, has_turned = curve.steps[finite], curve.values[finite], np.diff(curve.legs[finite]) > 0
    breaks = np.flatnonzero(has_turned | (np.diff(steps) < 0)) + 1
    if smooth:
        values = np.concatenate([_smoothed(piece, smooth) for piece in np.split(values, breaks)])
    return Line(steps, values, breaks, np.flatnonzero(has_turned) + 1)


def _smoothed(values: NDArray[np.float64], weight: float) -> NDArray[np.float64]:
    """TensorBoard's moving average: exponential, and corrected so that it does not start from zero."""
    from scipy.signal import lfilter

    return np.asarray(lfilter([1 - weight], [1, -weight], values) / (1 - weight ** np.arange(1, len(values) + 1)))


def mean_line(lines: Sequence[Line]) -> Line:
    """Each trial is interpolated between its own steps, and not extended beyond them."""
    grid = np.unique(np.concatenate([np.empty(0, np.int64), *(line.steps for line in lines)]))
    moments = Moments(len(grid))
    for line in lines:
        if line.steps.size:
            placed = on_grid(line.steps, line.values, grid)
            logged = ~np.isnan(placed)
            moments.add(np.interp(grid, grid[logged], placed[logged], left=np.nan, right=np.nan))
    return Line(grid, moments.mean, np.empty(0, np.intp), np.empty(0, np.intp), moments)
