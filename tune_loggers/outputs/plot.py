"""Plot metrics."""

from __future__ import annotations

import math
import numbers
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tune_loggers.analysis.lines import Line, Series, line_of, series_of
from tune_loggers.analysis.names import counted
from tune_loggers.analysis.scores import Direction, Metrics
from tune_loggers.analysis.seeds import Over
from tune_loggers.analysis.sweep import read_sweep
from tune_loggers.analysis.text import spelt_out
from tune_loggers.analysis.where import Where
from tune_loggers.core.problems import log
from tune_loggers.outputs.destination import OutputFile
from tune_loggers.reading.search import Paths
from tune_loggers.storage.paths import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = 10  # More than these cannot be told apart.
_BANDS = {"std": "mean ± standard deviation", "ci": "mean and 95% interval", "none": "mean"}
_MAX_INCHES = 100
_MAX_VALUE = 1e300  # Beyond it, matplotlib's arithmetic for the axis overflows.


def plot_results(
    path: Paths,
    metric: Metrics,
    output: StrPath | None = None,
    *,
    mode: Direction | None = None,
    over: Over = None,
    by: str | None = None,
    band: Literal["std", "ci", "none"] = "std",
    smooth: float = 0,
    log_x: bool = False,
    log_y: bool = False,
    size: tuple[float, float] | None = None,
    title: str | None = None,
    where: Where = None,
    all_rows: bool = False,
    step_key: str | None = None,
    force: bool = False,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> Figure:
    """A panel per metric, with a line per trial. It needs the ``plot`` extra.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to plot, or a list of them.
        output: Also save the figure to this ``.png``, ``.svg`` or ``.pdf`` file.
        mode: ``"min"`` or ``"max"``. Of more than ten lines, the best ten by the first metric are coloured and
            labelled. Without it, those that end highest and lowest are.
        over: Draw one mean for the trials that differ only in this config key, or these keys.
        by: ``"sweep"`` never combines trials of different sweeps.
        band: Around a mean: ``"std"``, one standard deviation; ``"ci"``, its 95% interval; or ``"none"``.
        smooth: The weight of an exponential moving average, from 0 to below 1, as in TensorBoard.
        log_x: Give the x axis a log scale.
        log_y: Give the y axes a log scale.
        size: The figure's width and height, in inches.
        title: A line above the figure.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        all_rows: Draw the rows that a restore superseded too.
        step_key: The column to use as the x axis, instead of the automatic one.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read, instead of leaving it out with a warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plotting needs matplotlib: install the 'plot' extra, or pip install matplotlib.") from None
    _check_style(band, smooth, size)
    target = None if output is None else OutputFile(output, (".png", ".svg", ".pdf"), force)
    reading: dict[str, Any] = {"all_rows": all_rows, "filesystem": filesystem, "strict": strict, "progress": progress}
    sweep = read_sweep(
        path, metric, mode, over=over, by=by, needs_mode=False, where=where, step_key=step_key, **reading
    )
    criterion, grouping = sweep.criterion, sweep.grouping
    subjects = _with_points(series_of(sweep), criterion.metrics)
    sweep.reader.name_those_without_results()
    # Not through pyplot, which has global state. The layout keeps the legend inside, however it is saved.
    figure = Figure(figsize=size or (10, 2.5 + 2.75 * len(criterion.metrics)), layout="constrained")
    panels = figure.subplots(len(criterion.metrics), sharex=True, squeeze=False)[:, 0]
    chosen, heading = _chosen(len(subjects), mode)
    remarks = [_BANDS[band]] * bool(grouping) + [f"smoothed by {smooth:g}"] * bool(smooth)
    for axes, name in zip(panels, criterion.metrics, strict=True):
        _draw_panel(axes, subjects, chosen, name, band, smooth)
        _scale(axes, name, log_x, log_y)
        axes.set_ylabel(spelt_out(name) + (f"\n({', '.join(remarks)})" if remarks else ""), parse_math=False)
    panels[-1].set_xlabel(spelt_out(sweep.x_label), parse_math=False)
    _add_legend(panels[0], [subjects[index] for index in chosen], heading)
    if title:
        panels[0].set_title(spelt_out(title), parse_math=False, loc="left")
    if target is not None:
        with target.writing() as temporary:
            figure.savefig(temporary, format=target.ending[1:], dpi=130)
    return figure


def _check_style(band: str, smooth: float, size: Any) -> None:
    if band not in _BANDS:
        raise ValueError(f"'band' must be 'std', 'ci' or 'none', not {band!r}.")
    if not (isinstance(smooth, numbers.Real) and 0 <= smooth < 1):
        raise ValueError(f"'smooth' must be from 0 to below 1, not {smooth!r}.")
    if size is not None and not (np.shape(size) == (2,) and all(1 <= side <= _MAX_INCHES for side in size)):
        raise ValueError(f"'size' must be a width and a height in inches, each from 1 to {_MAX_INCHES}, not {size!r}.")


def _with_points(subjects: Sequence[Series], metrics: Sequence[str]) -> list[Series]:
    def has_points(subject: Series, metric: str) -> bool:
        return any(np.isfinite(member.curves[metric].values).any() for member in subject.members)

    for metric in metrics:
        if not any(has_points(subject, metric) for subject in subjects):
            raise ValueError(f"The metric {metric!r} has no finite value to plot.")
    drawn = [subject for subject in subjects if any(has_points(subject, metric) for metric in metrics)]
    if len(drawn) < len(subjects):
        log.info("%d of %d lines have no finite value to draw.", len(subjects) - len(drawn), len(subjects))
    return drawn


def _chosen(count: int, mode: Direction | None) -> tuple[list[int], str | None]:
    """The lines that get a colour and a label, and what the legend says of that choice."""
    lines, half = list(range(count)), _COLOURS // 2
    if count <= _COLOURS:
        return lines, None
    if mode:
        return lines[:_COLOURS], f"best {_COLOURS} of {count}"
    return lines[:half] + lines[-half:], f"highest and lowest {half} of {count}, at the end"


def _dashes(subject: Series) -> Literal["-", "--"]:
    return "-" if all(member.trial.is_sound for member in subject.members) else "--"


def _draw_panel(
    axes: Any, subjects: Sequence[Series], chosen: Sequence[int], metric: str, band: str, smooth: float
) -> None:
    for index, subject in enumerate(subjects):
        line = line_of(subject, metric, smooth)
        if line.values.size and np.abs(line.values).max() > _MAX_VALUE:
            log.warning("Values of %r beyond %g are drawn at that limit.", metric, _MAX_VALUE)
            line = line._replace(values=line.values.clip(-_MAX_VALUE, _MAX_VALUE), moments=None)
        if index not in chosen:
            _draw_line(axes, line, color="0.8", linewidth=0.6, zorder=1)
            continue
        colour = f"C{chosen.index(index)}"
        # The best is drawn on top.
        _draw_line(
            axes, line, color=colour, linewidth=1.5, linestyle=_dashes(subject), zorder=4 - index / len(subjects)
        )
        if smooth and not subject.is_mean:
            _draw_line(axes, line_of(subject, metric), color=colour, linewidth=0.6, alpha=0.25, zorder=2)
        if line.moments and band != "none":
            spread = line.moments.std if band == "std" else line.moments.margin
            low, high = line.values - spread, line.values + spread
            axes.fill_between(line.steps, low, high, color=colour, alpha=0.18, linewidth=0, zorder=2)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_line(axes: Any, line: Line, **style: Any) -> None:
    axes.plot(*line.with_gaps(), marker="o" if line.steps.size == 1 else None, **style)
    if line.exploits.size:
        marks = style | {"linestyle": "none", "marker": "D", "markersize": 3 * style["linewidth"]}
        axes.plot(line.steps[line.exploits], line.values[line.exploits], **marks)


def _scale(axes: Any, metric: str, log_x: bool, log_y: bool) -> None:
    points = np.concatenate([line.get_xydata() for line in axes.lines])
    for values, is_log, set_scale in ((points[:, 0], log_x, axes.set_xscale), (points[:, 1], log_y, axes.set_yscale)):
        if is_log and not (values > 0).any():
            raise ValueError(f"A log scale needs values above 0, and the curves of {metric!r} have none.")
        if is_log:
            set_scale("log", nonpositive="clip" if axes.collections else "mask")  # A band may reach below zero.
            if hidden := int((values <= 0).sum()):
                log.warning("A log scale cannot show %s of %r at or below 0.", counted(hidden, "point"), metric)


def _add_legend(axes: Any, subjects: Sequence[Series], heading: str | None) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], color=f"C{at}", linestyle=_dashes(subject)) for at, subject in enumerate(subjects)]
    labels = [subject.label for subject in subjects]
    if any(line.get_marker() == "D" for line in axes.lines):
        handles.append(Line2D([], [], color="0.3", linestyle="none", marker="D", markersize=4.5))
        labels.append("went on from other weights")
    # The legend may take about a third of the figure's width, and most of its height.
    width, height = axes.figure.get_size_inches()
    font = float(np.clip(min(width, height * 1.8), 6, 8.5))
    characters, lines = int(width * 46 / font), max(math.floor((height * 50 / font - 2) / len(labels) - 0.4), 1)
    legend = axes.legend(handles, ["."] * len(handles), title=heading, frameon=False, fontsize=font, loc="upper left")
    # Set afterwards, and unparsed: matplotlib hides labels that begin with "_", and runs "$...$" as TeX.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text="\n".join(textwrap.wrap(label, characters, max_lines=min(lines, 3))), parse_math=False)
    # It gets a strip of the figure to itself. As part of its panel, a long legend would push the panels apart.
    legend.set_in_layout(False)
    share = min(legend.get_window_extent().width / axes.figure.bbox.width + 0.02, 0.6)
    axes.figure.get_layout_engine().set(rect=(0, 0, 1 - share, 1))
    legend.set_bbox_to_anchor((1 - share, 0.98), axes.figure.transFigure)
    # An empty label at its far corner keeps it in a picture that is cropped to its contents, as in a notebook.
    corner = legend.get_window_extent().transformed(axes.figure.transFigure.inverted())
    axes.figure.text(min(corner.x1, 0.99), max(corner.y0, 0.01), " ")
