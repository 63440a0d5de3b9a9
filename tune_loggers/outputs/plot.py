"""Plot one metric."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.curves import Direction, Over, collect_curves
from tune_loggers.analysis.lines import Line, lines_of
from tune_loggers.core.columns import STEP
from tune_loggers.outputs.destination import OutputFile
from tune_loggers.reading.results import each_trial
from tune_loggers.reading.runs import Paths
from tune_loggers.storage.paths import StrPath

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLOURS = 10  # More than these cannot be told apart.


def plot_results(
    path: Paths,
    metric: str,
    output: StrPath | None = None,
    *,
    mode: Direction | None = None,
    over: Over = None,
    all_rows: bool = False,
    force: bool = False,
    progress: bool = False,
) -> Figure:
    """A line per trial or, with ``over``, a mean with a band of one standard deviation.

    Of more than ten lines, ten are coloured and labelled: the best under ``mode``, or else those
    that end highest and lowest. ``output`` is a ``.png`` or ``.svg`` file.
    """
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("Plotting needs matplotlib: install the 'plot' extra, or pip install matplotlib.") from None
    target = None if output is None else OutputFile(output, (".png", ".svg"), force)
    curves = collect_curves(each_trial(path, all_rows, progress), metric, mode)
    lines = [line for line in lines_of(curves, over, mode) if line.steps.size]
    if not lines:
        raise ValueError(f"The metric {metric!r} has no finite value to plot.")
    figure = Figure(figsize=(9, 5.5))  # Not through pyplot, which has global state.
    _draw(figure.add_subplot(), lines, metric, mode)
    if target is not None:
        with target.writing() as temporary:
            figure.savefig(temporary, format=target.ending[1:], dpi=130, bbox_inches="tight")
    return figure


def _draw(axes: Any, lines: Sequence[Line], metric: str, mode: Direction | None) -> None:
    chosen, title = list(range(len(lines))), None
    if len(lines) > _COLOURS:
        half = _COLOURS // 2
        chosen = chosen[:_COLOURS] if mode else chosen[:half] + chosen[-half:]
        title = f"best {_COLOURS} of {len(lines)}" if mode else f"highest and lowest {half} of {len(lines)}, at the end"
    handles: list[Any] = []
    for index, line in enumerate(lines):
        marker = "o" if line.steps.size == 1 else None
        if index not in chosen:
            axes.plot(line.steps, line.values, color="0.8", linewidth=0.6, marker=marker, zorder=1)
            continue
        colour = f"C{len(handles)}"
        handles += axes.plot(line.steps, line.values, color=colour, linewidth=1.5, marker=marker, zorder=3)
        if line.spread is not None:
            low, high = line.values - line.spread, line.values + line.spread
            axes.fill_between(line.steps, low, high, color=colour, alpha=0.18, linewidth=0, zorder=2)
    legend = axes.legend(
        handles,
        ["."] * len(handles),
        title=title,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=9,
    )
    # Set afterwards, and unparsed: matplotlib hides labels that begin with "_", and runs "$...$" as TeX.
    for text, index in zip(legend.get_texts(), chosen, strict=True):
        text.set(text="\n".join(textwrap.wrap(lines[index].label, 56, max_lines=3)), parse_math=False)
    axes.set_xlabel(STEP)
    axes.set_ylabel(metric + (" (mean ± standard deviation)" if lines[0].spread is not None else ""), parse_math=False)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
