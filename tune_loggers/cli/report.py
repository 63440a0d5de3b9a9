"""``tune-loggers report``"""

from __future__ import annotations

from typing import Any

import click

import tune_loggers
from tune_loggers.cli import options


@click.command("report")
@options.paths
@options.metrics("The metric to rank by. Repeat it to show others beside it.", required=True)
@options.mode(required=True)
@options.output("The .html file to write.", required=True)
@options.rank_by
@click.option("--include", multiple=True, metavar="GLOB", help="Embed these metrics' curves too. Repeatable.")
@click.option("--title", help="The page's heading. Default: the sweep's name.")
@options.where
@options.over
@options.by
@options.step_key
@options.strict
@options.force
def command(**arguments: Any) -> None:
    """Write one HTML file that anyone can open, offline."""
    tune_loggers.report_results(progress=True, **arguments)
