"""``tune-loggers plot``"""

from __future__ import annotations

from typing import Any

import click

import tune_loggers
from tune_loggers.cli import options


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
def command(**arguments: Any) -> None:
    """Plot metrics, a line per trial.

    With --over, draw the mean and a band. Each trial is interpolated between its own steps, and
    counts only as far as it ran.
    """
    tune_loggers.plot_results(progress=True, **arguments)
