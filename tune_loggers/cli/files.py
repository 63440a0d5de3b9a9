"""The commands that make files and pictures."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from typing import Any

import click

import tune_loggers
from tune_loggers.cli import options


@click.command("export")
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


@click.command("plot")
@options.paths
@options.metrics("The metric to plot. Repeat it for a panel each.", required=True)
@options.output("A .png, .svg or .pdf file.", required=True)
@options.mode("Of more than ten lines, label the best ten.")
@options.where
@options.over
@options.by
@click.option(
    "--band",
    type=click.Choice(["std", "ci", "none"]),
    default="std",
    help="With --over: one standard deviation (default), or the mean's 95% interval.",
)
@options.step_key
@click.option("--log-x", is_flag=True, help="Give the x axis a log scale.")
@click.option("--log-y", is_flag=True, help="Give the y axis a log scale.")
@click.option("--smooth", default=0.0, metavar="WEIGHT", help="From 0 to below 1, as in TensorBoard.")
@click.option("--size", metavar="WxH", callback=_size, help="In inches, such as 8x5.")
@click.option("--title", help="A line above the figure.")
@options.all_rows
@options.strict
@options.force
def plot(**arguments: Any) -> None:
    """Plot metrics, a line per trial.

    With --over, draw the mean and a band. Each trial is interpolated between its own steps, and
    counts only as far as it ran.
    """
    tune_loggers.plot_results(progress=True, **arguments)


@click.command("report")
@options.paths
@options.metrics("The metric to rank by. Repeat it to show others beside it.", required=True)
@options.modes(required=True)
@options.output("The .html file to write.", required=True)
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
    tune_loggers.report_results(progress=True, **arguments)


@click.command("board")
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
