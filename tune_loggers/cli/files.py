"""The commands that make files and pictures."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from typing import Any

import click

import tune_loggers
from tune_loggers.analysis.text import spelt_out
from tune_loggers.cli import options


@options.command("export runs/exp -o results.xlsx", "export runs/exp --include loss --over seed -o means.csv")
@options.paths
@options.output("A .csv, .tsv, .xlsx or .parquet file. Default: CSV on standard output.")
@click.option("--include", multiple=True, metavar="GLOB", help="Keep only these metrics. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these columns. Repeatable.")
@click.option("--varying-config", is_flag=True, help="Keep only the config columns that vary.")
@click.option("--wall-time", is_flag=True, help="Add the time at which each row was logged.")
@options.metrics("Chart this metric in the workbook, and put it first. Repeatable.")
@options.modes("Rank the workbook's summary by the metric.")
@options.rank_by
@options.at
@options.where
@options.over
@options.by
@options.step_key
@options.all_rows
@options.separator
@options.decimal_comma
@options.strict
@options.force
def export(include: tuple[str, ...], **arguments: Any) -> None:
    """Write one table of every result, with its config.

    With --over, a row has the mean, standard deviation and count of the trials that logged at
    exactly its step.
    """
    tune_loggers.export_results(include=include or None, progress=True, **arguments)


def _size(context: click.Context, parameter: Any, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        width, height = map(float, text.lower().replace(",", "x").split("x"))
    except ValueError:
        raise click.BadParameter("give a width and a height in inches, such as 8x5.") from None
    return width, height


@options.command(
    "plot runs/exp --over seed --facet env --size 6.75x2.2 -o curves.pdf",
    "plot runs/exp --metric loss --metric acc --overlay --smooth 0.6 -o both.png",
)
@options.paths
@options.metrics("The metric to plot. Repeat it for a panel each.")
@click.option("-o", "--output", metavar="FILE", default="plot.png", help="A .png, .svg or .pdf. Default: plot.png.")
@options.mode("Of more than ten lines, label the best ten.")
@options.where
@options.over
@options.by
@click.option(
    "--band",
    type=click.Choice(["std", "ci", "iqr", "none"]),
    default="std",
    help="With --over: one standard deviation (default), the mean's 95% interval, or median and quartiles.",
)
@click.option("--facet", metavar="KEY", help="A panel for each value of this config key, such as env.")
@click.option("--overlay", is_flag=True, help="Draw the metrics in one panel.")
@options.step_key
@click.option("--log-x", is_flag=True, help="Give the x axis a log scale.")
@click.option("--log-y", is_flag=True, help="Give the y axis a log scale.")
@click.option("--smooth", default=0.0, metavar="WEIGHT", help="From 0 to below 1, as in TensorBoard.")
@click.option("--size", metavar="WxH", callback=_size, help="In inches, such as 8x5.")
@click.option("--title", help="A line above the figure.")
@click.option("--x-label", help="The x axis's label.")
@click.option("--y-label", help="The y axes' label.")
@click.option("--label", "labels", nargs=2, multiple=True, metavar="OLD NEW", help="Rename a label. Repeatable.")
@options.all_rows
@options.strict
@options.force
def plot(labels: tuple[tuple[str, str], ...], **arguments: Any) -> None:
    """Plot metrics, a line per trial.

    With --over, draw the mean and a band. Each trial is interpolated between its own steps, and
    counts only as far as it ran.
    """
    tune_loggers.plot_results(labels=dict(labels), progress=True, **arguments)


@options.command("report runs/exp --over seed", "report runs/exp --include acc --title 'First sweep' -o first.html")
@options.paths
@options.metrics("The metric to rank by. Repeat it to show others beside it.")
@options.modes()
@click.option("-o", "--output", metavar="FILE", default="report.html", help="Default: report.html.")
@options.rank_by
@options.at
@click.option("--include", multiple=True, metavar="GLOB", help="Embed these metrics' curves too. Repeatable.")
@click.option("--title", help="The page's heading. Default: the sweep's name.")
@options.where
@options.over
@options.by
@options.step_key
@options.strict
@options.force
def report(**arguments: Any) -> None:
    """Write one HTML file that anyone can open, offline."""
    report = tune_loggers.report_results(progress=True, **arguments)
    click.echo(spelt_out(f"Wrote {report.path}"), err=True)


@options.command("board runs/exp", "board runs/exp runs/baseline --port 6007")
@options.paths
@click.option("--port", default=6006, show_default=True, help="The first port to try.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def board(path: tuple[str, ...], port: int, host: str) -> None:
    """Serve each PATH with TensorBoard until Ctrl-C."""
    for given in path:
        if "://" not in given and not os.path.isdir(os.path.expanduser(given)):
            raise FileNotFoundError(f"{given} is not a directory.")
    server = tune_loggers.TensorBoardServer(path, port=port, host=host)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), server:
        click.echo(f"TensorBoard is at {server.url} (Ctrl-C stops it)")
        server.wait()
