"""Decide what a figure shows: its panels, lines, colours and labels. `figure` draws it."""

from __future__ import annotations

import math
import numbers
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tune_loggers.analysis.lines import Series, label_of, line_of, median_line, series_of
from tune_loggers.analysis.names import label
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Direction
from tune_loggers.analysis.seeds import SWEEP, identity, sort_key
from tune_loggers.core.problems import log
from tune_loggers.core.text import escape_controls, listed
from tune_loggers.outputs.destination import OutputFile
from tune_loggers.outputs.figure import COLOURS, Figure, FigureLayout, Panel, Stroke, Style, draw

_BANDS = {
    "std": "mean ± standard deviation",
    "ci": "mean and 95% interval",
    "iqr": "median and quartiles",
    "none": "mean",
}
_DASHES = ("-", "--", ":", "-.")
_MAX_INCHES, _MAX_FACETS, _FACETS_PER_ROW = 100, 64, 4


class Appearance(NamedTuple):
    """The arguments of `Sweep.plot` that have these names."""

    band: str
    overlay: bool
    smooth: float
    log_x: bool
    log_y: bool
    size: tuple[float, float] | None
    title: str | None
    x_label: str | None
    y_label: str | None
    labels: Mapping[str, str] | None


def plot(ranking: Ranking, facet: str | None, appearance: Appearance, target: OutputFile | None) -> Figure:
    band, overlay, smooth, log_x, log_y, size, title, x_label, y_label, labels = appearance
    _check_style(band, smooth, size)
    ranking = ranking.regrouped(by=SWEEP) if facet == SWEEP else ranking
    if ranking.grouping.has_tasks:  # Each task has its own scale, and so gets its own panel.
        facet, ranking = facet or ranking.grouping.task_keys[0], ranking.by_task()
    metrics, renamed = ranking.criterion.metrics, _Labels(labels)
    if overlay and len(metrics) > len(_DASHES):
        raise ValueError(f"At most {len(_DASHES)} metrics can be told apart in one panel.")
    key = next(iter(ranking.config_keys(facet, "facet")), None)
    all_series = _with_points(series_of(ranking, key), metrics)
    ranking.reader.name_those_without_results()
    facets = sorted({identity(series.facet): series.facet for series in all_series}.values(), key=sort_key)
    if len(facets) > _MAX_FACETS:
        raise ValueError(f"{facet!r} has {len(facets):,} values, and a figure takes {_MAX_FACETS} panels.")
    by_name: dict[str, list[Series]] = defaultdict(list)
    for series in all_series:
        by_name[series.name].append(series)
    chosen, heading = _chosen(list(by_name), ranking.criterion.mode)
    colours = dict(zip(chosen, COLOURS, strict=False))

    def style_of(series: Series, name: str) -> Style:
        if overlay and len(by_name) == 1:
            return Style(COLOURS[metrics.index(name)], _DASHES[metrics.index(name)])
        has_failed = not (series.is_mean or series.members[0].trial.is_sound)
        return Style(colours.get(series.name), _DASHES[metrics.index(name) if overlay else has_failed])

    rows = [metrics] if overlay else [[name] for name in metrics]
    columns = math.ceil(len(facets) / math.ceil(len(facets) / _FACETS_PER_ROW))
    panel_rows = len(rows) * math.ceil(len(facets) / columns)
    default_size = (max(3.3 * columns, 6), 0.8 + 2.6 * panel_rows) if key else (10, 2.5 + 2.75 * len(rows))
    layout = FigureLayout(size or default_size, columns, "", title and escape_controls(title), log_x, log_y, [], None)
    remarks = [_BANDS[band] if ranking.grouping else None, f"smoothed by {smooth:g}" if smooth else None]
    remark = ", ".join(filter(None, remarks))
    is_remark_on_axis = remark and not (key or y_label is not None or layout.is_narrow)
    panels: list[Panel | None] = []
    for names in rows:
        axis = ", ".join(map(renamed, names)) if y_label is None else escape_controls(y_label)
        for value in facets:
            own = [series for series in all_series if identity(series.facet) == identity(value)]
            strokes = [_stroke(one, name, style_of(one, name), band, smooth) for one in own for name in names]
            lost = sum(one.counts["failed"] + one.counts["diverged"] for one in own)
            panel_title = renamed(label({key: value}, [key])) + (f" ({lost} lost)" if lost else "") if key else ""
            panels.append(Panel(strokes, f"{axis}\n({remark})" if is_remark_on_axis else axis, panel_title))
        panels += [None] * (-len(facets) % columns)
    for name in chosen:
        style = style_of(by_name[name][0], metrics[0])
        layout.legend.append((label_of(renamed(name), by_name[name]), style._replace(dashes="-") if key else style))
    if overlay and len(by_name) == 1:
        heading = layout.legend.pop()[0]
    for name in metrics if overlay else ():
        style = style_of(all_series[0], name)
        layout.legend.append((renamed(name), style if len(by_name) == 1 else style._replace(colour="0.3")))
    layout.x_label = renamed(ranking.x_label) if x_label is None else escape_controls(x_label)
    layout.legend_title = "; ".join(filter(None, [heading, "" if is_remark_on_axis else remark])) or None
    renamed.warn_of_unused()
    figure = draw(panels, layout)
    if target is not None:
        with target.writing() as temporary:
            figure.savefig(temporary, format=target.ending[1:], dpi=300 if layout.is_narrow else 130)
    return figure


class _Labels:
    """Renames labels as the user asked, and notices those that match nothing."""

    def __init__(self, labels: Mapping[str, str] | None) -> None:
        if not isinstance(labels, (Mapping, type(None))):
            raise TypeError(f"'labels' must be a dict of old text to new, not {labels!r}.")
        self._labels = {str(old): str(new) for old, new in (labels or {}).items()}
        self._seen: dict[str, None] = {}

    def __call__(self, text: str) -> str:
        """Rename the text as a whole, or else part by part. ``ppo`` stands for ``algo=ppo`` too."""

        def part(piece: str) -> str:
            self._seen.update(dict.fromkeys([piece, value := piece.partition("=")[2]]))
            return self._labels.get(piece, self._labels.get(value, piece))

        self._seen[text] = None
        return escape_controls(self._labels[text] if text in self._labels else ", ".join(map(part, text.split(", "))))

    def warn_of_unused(self) -> None:
        if unused := [repr(old) for old in self._labels if old not in self._seen]:
            known = listed([repr(text) for text in self._seen if text])
            log.warning("The figure has no label %s. It has %s.", listed(unused), known)


def _stroke(series: Series, metric: str, style: Style, band: str, smooth: float) -> Stroke:
    if series.is_mean and band == "iqr":
        median, quartiles = median_line(series, metric, smooth)
        return Stroke(median, style, quartiles)
    line = line_of(series, metric, smooth)
    if line.moments is None:
        return Stroke(line, style, raw=line_of(series, metric) if smooth and style.colour else None)
    spread = line.moments.std if band == "std" else line.moments.margin
    return Stroke(line, style, None if band == "none" else (line.values - spread, line.values + spread))


def _check_style(band: str, smooth: float, size: Any) -> None:
    if band not in _BANDS:
        raise ValueError(f"'band' must be 'std', 'ci', 'iqr' or 'none', not {band!r}.")
    if not (isinstance(smooth, numbers.Real) and 0 <= smooth < 1):
        raise ValueError(f"'smooth' must be from 0 to below 1, not {smooth!r}.")
    if size is not None and not (np.shape(size) == (2,) and all(1 <= side <= _MAX_INCHES for side in size)):
        raise ValueError(f"'size' must be a width and a height in inches, each from 1 to {_MAX_INCHES}, not {size!r}.")


def _with_points(all_series: Sequence[Series], metrics: Sequence[str]) -> list[Series]:
    for metric in metrics:
        if not any(member.has_points(metric) for series in all_series for member in series.members):
            raise ValueError(f"The metric {metric!r} has no finite value to plot.")
    drawn = [one for one in all_series if any(member.has_points(name) for member in one.members for name in metrics)]
    if len(drawn) < len(all_series):
        log.info("%d of %d lines have no finite value to draw.", len(all_series) - len(drawn), len(all_series))
    return drawn


def _chosen(names: list[str], mode: Direction | None) -> tuple[list[str], str | None]:
    """The lines that get a colour and a label, and what the legend says of that choice."""
    if len(names) <= len(COLOURS):
        return names, None
    if mode:
        return names[: len(COLOURS)], f"best {len(COLOURS)} of {len(names)}"
    half = len(COLOURS) // 2
    return names[:half] + names[-half:], f"highest and lowest {half} of {len(names)}, at the end"
