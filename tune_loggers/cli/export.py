"""``tune-loggers export``"""

from __future__ import annotations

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
@options.mode("Rank the workbook's summary by the metric.")
@options.rank_by
@options.where
@options.over
@options.by
@options.step_key
@options.all_rows
@options.separator
@options.decimal_comma
@options.strict
@options.force
def command(include: tuple[str, ...], **arguments: Any) -> None:
    """Write one table of every result, with its config.

    With --over, a row has the mean, standard deviation and count of the trials that logged at
    exactly its step.
    """
    tune_loggers.export_results(include=include or None, progress=True, **arguments)
