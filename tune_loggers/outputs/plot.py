"""Plot a sweep's curves with matplotlib, so that nothing is cut or overlaps even at the width of a paper's column."""

from __future__ import annotations

import io
import math
import numbers
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter

from tune_loggers.analysis.lines import Line, Series, label_of, line_of, median_line, series_of
from tune_loggers.analysis.names import label
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Direction
from tune_loggers.analysis.seeds import SWEEP, identity, sort_key
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, escape_controls, listed
from tune_loggers.core.values import grouped
from tune_loggers.outputs.destination import OutputFile

_BANDS = {
    "std": "mean ± standard deviation",
    "ci": "mean and 95% interval",
    "iqr": "median and quartiles",
    "none": "mean",
}
_DASHES = ("-", "--", ":", "-.")
_MAX_INCHES, _MAX_FACETS, _FACETS_PER_ROW = 100, 64, 4
#: Okabe and Ito's palette for colour-blind readers without its yellow, and then three of Paul Tol's.
_COLOURS = (
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#000000",
    "#882255",
    "#999933",
    "#332288",
)
_MAX_VALUE = 1e300  # Beyond it, matplotlib's arithmetic for the axis overflows.
_NARROW_INCHES = 4.5
_MIN_POINTS = 5
_KEY = re.compile(r"(?:^|(?<=, ))([^\s=,()]+)=")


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
    by_name = grouped(all_series, lambda series: series.name)
    chosen, heading = _chosen(list(by_name), ranking.criterion.mode)
    colours = dict(zip(chosen, _COLOURS, strict=False))

    def style_of(series: Series, name: str) -> Style:
        if overlay and len(by_name) == 1:
            return Style(_COLOURS[metrics.index(name)], _DASHES[metrics.index(name)])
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
    if len(names) <= len(_COLOURS):
        return names, None
    if mode:
        return names[: len(_COLOURS)], f"best {len(_COLOURS)} of {len(names)}"
    half = len(_COLOURS) // 2
    return names[:half] + names[-half:], f"highest and lowest {half} of {len(names)}, at the end"


class Figure(matplotlib.figure.Figure):
    """A figure that is made without pyplot, so that plotting changes no global state."""

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        with matplotlib.rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # Conferences refuse Type 3 fonts.
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        """A notebook shows this, whether or not pyplot has been imported."""
        self.savefig(picture := io.BytesIO(), format="png")
        return picture.getvalue()


class Style(NamedTuple):
    """A line with no colour is grey, and has no place in the legend."""

    colour: str | None
    dashes: Any = "-"


class Stroke(NamedTuple):
    line: Line
    style: Style
    #: The lower and upper edge of a band around it.
    band: tuple[Any, Any] | None = None
    #: The values before smoothing.
    raw: Line | None = None


@dataclass
class Panel:
    #: The best first.
    strokes: list[Stroke]
    y_label: str
    title: str = ""


@dataclass
class FigureLayout:
    size: tuple[float, float]
    columns: int
    x_label: str
    title: str | None
    log_x: bool
    log_y: bool
    legend: list[tuple[str, Style]]
    legend_title: str | None

    @property
    def is_narrow(self) -> bool:
        return self.size[0] < _NARROW_INCHES


def draw(panels: Sequence[Panel | None], layout: FigureLayout) -> Figure:
    """Draw the panels row by row. None leaves a place empty."""
    rows, (width, height) = math.ceil(len(panels) / layout.columns), layout.size
    font = float(np.clip(2.2 * min(width / layout.columns, 1.4 * height / rows) + 1, 6.5, 10))
    figure = Figure(figsize=layout.size, layout="constrained")
    # Facets may be of environments with very different lengths and returns, so only stacked metrics share an axis.
    grid = figure.subplots(rows, layout.columns, sharex=not any(p and p.title for p in panels), squeeze=False)
    cells = [*panels, *[None] * (grid.size - len(panels))]
    texts = []
    for at, (axes, panel) in enumerate(zip(grid.flat, cells, strict=True)):
        if panel is None:
            axes.remove()
            continue
        _draw_panel(axes, panel, layout, font)
        style = {"parse_math": False, "fontsize": font}
        if at % layout.columns == 0:
            texts.append((axes.set_ylabel(panel.y_label, **style), axes, "height"))
        if not any(cells[at + layout.columns :: layout.columns]):
            texts.append((axes.set_xlabel(layout.x_label, **style), axes, "width"))
        if panel.title:
            texts.append((axes.set_title(panel.title, **style), axes, "width"))
    first, has_facets = figure.axes[0], any(panel and panel.title for panel in panels)
    if layout.title and has_facets:
        texts.append((figure.suptitle(layout.title, parse_math=False, fontsize=1.2 * font), figure, "width"))
    elif layout.title:
        texts.append((first.set_title(layout.title, parse_math=False, fontsize=1.2 * font, loc="left"), first, "width"))
    _add_legend(first, layout, is_below=layout.is_narrow or has_facets)
    _wrap_to_fit(figure, texts)
    return figure


def _draw_panel(axes: Any, panel: Panel, layout: FigureLayout, font: float) -> None:
    thickness = 1.1 if layout.is_narrow else 1.5
    for index, (whole, (colour, dashes), band, raw) in enumerate(panel.strokes):
        line, is_huge = whole, whole.values.size and np.abs(whole.values).max() > _MAX_VALUE
        if is_huge:
            log.warning("Values beyond %g are drawn at that limit.", _MAX_VALUE)
            line = whole._replace(values=whole.values.clip(-_MAX_VALUE, _MAX_VALUE))
        if colour is None:
            _draw_line(axes, line, color="0.8", linewidth=0.6, zorder=1)
            continue
        on_top = 4 - index / len(panel.strokes)
        _draw_line(axes, line, color=colour, linewidth=thickness, linestyle=dashes, zorder=on_top)
        if raw and not is_huge:
            _draw_line(axes, raw, color=colour, linewidth=0.6, alpha=0.25, zorder=2)
        if band and not is_huge:
            axes.fill_between(line.steps, *band, color=colour, alpha=0.18, linewidth=0, zorder=2)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    _scale(axes, panel.y_label.partition("\n")[0], layout)
    axes.tick_params(which="both", labelsize=font - 0.5)
    axes.yaxis.get_offset_text().set_fontsize(font - 0.5)


def _draw_line(axes: Any, line: Line, **style: Any) -> None:
    axes.plot(*line.with_gaps(), marker="o" if line.steps.size == 1 else None, **style)
    if line.exploits.size:
        marks = style | {"linestyle": "none", "marker": "D", "markersize": 3 * style["linewidth"]}
        axes.plot(line.steps[line.exploits], line.values[line.exploits], **marks)


def _scale(axes: Any, name: str, layout: FigureLayout) -> None:
    points = np.concatenate([np.empty((0, 2)), *(line.get_xydata() for line in axes.lines)])
    for values, is_log, set_scale in zip(
        points.T, (layout.log_x, layout.log_y), (axes.set_xscale, axes.set_yscale), strict=True
    ):
        if is_log and values.size:
            if not (values > 0).any():
                raise ValueError(f"A log scale needs values above 0, and the curves of {name!r} have none.")
            set_scale("log", nonpositive="clip" if axes.collections else "mask")  # A band may reach below zero.
            if hidden := int((values <= 0).sum()):
                log.warning("A log scale cannot show %s of %r at or below 0.", counted(hidden, "point"), name)
    if not layout.log_x:
        are_whole = not (points[:, 0] % 1 > 0).any()
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 2.5, 5, 10], integer=are_whole, min_n_ticks=1))
    if np.nanmax(points[:, 0], initial=0) < 1e15:
        axes.xaxis.set_major_formatter(FuncFormatter(step_text))
    if layout.log_x and np.ptp(np.log10(axes.get_xlim())) > 0.7:  # These labels would run into each other.
        axes.xaxis.set_minor_formatter(NullFormatter())


def step_text(step: float, position: object = None) -> str:
    """
    >>> [step_text(step) for step in (0.5, 500, 2500, 1e6, 1.25e9)]
    ['0.5', '500', '2.5k', '1M', '1.25B']
    """
    size, unit = next((pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if abs(step) >= pair[0]), (1, ""))
    return f"{step / size:.10g}{unit}"


def _wrap_to_fit(figure: Any, texts: Sequence[tuple[Any, Any, str]]) -> None:
    """Wrap or shrink labels until they fit. Each comes with its axes or figure, and "width" or "height" to fit."""
    originals = [text.get_text() for text, _, _ in texts]
    for _ in range(4):  # Wrapping one text takes room from the others.
        figure.get_layout_engine().execute(figure)
        is_settled = True
        for (text, owner, side), original in zip(texts, originals, strict=True):
            share = 0.97 * getattr(owner.bbox, side) / max(getattr(text.get_window_extent(), side), 1)
            if share < 1:
                if text.get_text().count("\n") >= 2:
                    smaller = max(text.get_fontsize() * max(share, 0.8), _MIN_POINTS)
                    share *= text.get_fontsize() / smaller
                    text.set_fontsize(smaller)
                characters = int(max(map(len, text.get_text().splitlines())) * share)
                text.set_text("\n".join(line for part in original.splitlines() for line in _wrapped(part, characters)))
                is_settled = False
        if is_settled:
            return


def _wrapped(text: str, width: int, max_lines: int | None = None) -> list[str]:
    """Wrap text into lines, breaking at spaces, and after slashes and underscores."""
    wrapper = textwrap.TextWrapper(max(width, 6), max_lines=max_lines, placeholder="…")
    wrapper.wordsep_re = re.compile(r"(\s+|[^\s/_]*[/_])")
    return wrapper.wrap(text)


def _add_legend(axes: Any, layout: FigureLayout, is_below: bool) -> None:
    """Put the legend in a strip of its own. As part of a panel, a long legend would push the panels apart."""
    figure, (width, height) = axes.figure, layout.size
    labels = [label for label, _ in layout.legend]
    handles = [Line2D([], [], color=style.colour, linestyle=style.dashes) for _, style in layout.legend]
    if any(line.get_marker() == "D" for panel in figure.axes for line in panel.lines):
        handles.append(Line2D([], [], color="0.3", linestyle="none", marker="D", markersize=4.5))
        labels.append("went on from other weights")
    # It may take about a third of the figure's width and most of its height, or all the width and 40% of the height.
    room = (width * 72, height * 72 * 0.4) if is_below else (width * 72 * 0.36, height * 72 * 0.9)
    font = float(np.clip(min(2 * width, height * 2.7), 6, 8.5))
    longest = max(map(len, labels))
    columns = int(np.clip(room[0] / (font * (0.58 * longest + 3)), 1, len(labels))) if is_below else 1
    rows_that_fit = max(int(room[1] / (1.45 * font)) - bool(layout.legend_title), 1)
    columns = max(columns, math.ceil(len(labels) / rows_that_fit)) if is_below else 1
    characters = int((room[0] / columns / font - 3) / 0.58)
    max_lines = int(np.clip(rows_that_fit // math.ceil(len(labels) / columns), 1, 3))
    title = layout.legend_title
    if any(_wrapped(label, characters, max_lines)[-1].endswith("…") for label in labels if label.strip()):
        keys = {tuple(_KEY.findall(label)) for label in labels} - {()}
        if len(keys) == 1:  # The keys are then named once, in the title.
            labels = [_KEY.sub("", label) for label in labels]
            title = ": ".join(filter(None, [title, ", ".join(keys.pop())]))
    spacing = {"handlelength": 1.5, "handletextpad": 0.5, "columnspacing": 1, "labelspacing": 0.35, "borderaxespad": 0}
    place = "lower center" if is_below else "upper left"
    legend = axes.legend(
        handles, ["."] * len(handles), frameon=False, fontsize=font, loc=place, ncol=columns, **spacing
    )
    if title:
        legend.set_title("\n".join(_wrapped(title, int(room[0] / font / 0.58))), {"size": font})
    # Set afterwards, and unparsed: matplotlib hides labels that begin with "_", and runs "$...$" as TeX.
    for text, entry in zip(legend.get_texts(), labels, strict=True):
        text.set(text="\n".join(_wrapped(entry, characters, max_lines)), parse_math=False)
    if any(text.get_text().endswith("…") for text in legend.get_texts()):
        log.info("Some labels were too long for the legend; --label renames them, and --size makes room.")
    legend.set_in_layout(False)
    box = legend.get_window_extent().transformed(figure.transFigure.inverted())
    share = min((box.height if is_below else box.width) + 0.02, 0.6)
    figure.get_layout_engine().set(rect=(0, share, 1, 1 - share) if is_below else (0, 0, 1 - share, 1))
    legend.set_bbox_to_anchor((0.5, 0.01) if is_below else (1 - share, 0.98), figure.transFigure)
    # An empty label at its far corner keeps it in a picture that is cropped to its contents.
    corner = legend.get_window_extent().transformed(figure.transFigure.inverted())
    figure.text(min(corner.x1, 0.98), max(corner.y0, 0.02), " ", fontsize=1)
