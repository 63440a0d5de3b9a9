"""``tune-loggers summary``"""

from __future__ import annotations

import sys
from typing import Any

import click

import tune_loggers
from tune_loggers.analysis.text import spelt_out
from tune_loggers.cli import options


@click.command("summary")
@options.paths
@options.metrics("The metric to rank by. Repeat it to show others beside it.", required=True)
@options.mode(required=True)
@options.rank_by
@click.option("--top", type=click.IntRange(1), metavar="N", help="Show only the first N rows.")
@options.output("A .csv, .tsv, .xlsx or .parquet file. Default: print the table.")
@options.where
@options.over
@options.by
@options.step_key
@options.all_rows
@options.separator
@options.decimal_comma
@options.strict
@options.force
def command(**arguments: Any) -> None:
    """Rank the trials by a metric.

    With --over, each trial's own best and last value count, whatever their steps.
    """
    if arguments["output"] is None:
        _print(**arguments)
    elif verdict := tune_loggers.summarize_results(progress=True, **arguments).attrs["verdict"]:
        click.echo(spelt_out(verdict))


def _print(path: Any, metric: Any, mode: Any, rank_by: str, over: Any, by: Any, top: Any, **others: Any) -> None:
    from tune_loggers.analysis.curves import Criterion
    from tune_loggers.analysis.seeds import Grouping
    from tune_loggers.outputs.screens import leaderboard_lines
    from tune_loggers.outputs.summary import read_leaderboard
    from tune_loggers.outputs.terminal import terminal_width

    reading = {name: others[name] for name in ("where", "step_key", "all_rows", "strict")}
    board = read_leaderboard(path, Criterion(metric, mode, rank_by), Grouping(over, by), top, progress=True, **reading)
    is_piped = not sys.stdout.isatty()  # A script finds the titles on the first line, and the winner on the second.
    prose, table = leaderboard_lines(board, terminal_width(), names_metric=is_piped)
    click.echo("\n".join(prose), err=is_piped)
    click.echo("\n".join(table))
