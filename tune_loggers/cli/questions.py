"""The commands that print an answer."""

from __future__ import annotations

import sys
from typing import Any

import click

import tune_loggers
from tune_loggers.cli import options
from tune_loggers.cli.messages import messages


@click.command("metrics")
@click.argument("path")
@click.argument("glob", nargs=-1)
@options.where
@options.strict
def metrics(glob: tuple[str, ...], **arguments: Any) -> None:
    """List what was logged, or the names that match a GLOB."""
    from tune_loggers.outputs.screens import metrics_lines
    from tune_loggers.outputs.terminal import terminal_width

    frame = tune_loggers.list_metrics(include=glob or None, progress=True, **arguments)
    click.echo("\n".join(metrics_lines(frame, terminal_width())))


@click.command("summary")
@options.paths
@options.metrics("The metric to rank by. Repeat it to show others beside it.", required=True)
@options.modes(required=True)
@options.rank_by
@options.at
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
def summary(
    output: str | None, top: int | None, separator: str | None, decimal_comma: bool, force: bool, **arguments: Any
) -> None:
    """Say what won, whether that is real, and which checkpoint to load.

    With --over, each trial's own best and last value count, whatever their steps.
    """
    from tune_loggers.analysis.sweep import read_sweep
    from tune_loggers.outputs.destination import Output
    from tune_loggers.outputs.ranking import write_leaderboard
    from tune_loggers.outputs.screens import leaderboard_lines, verdict_lines
    from tune_loggers.outputs.terminal import terminal_width

    target = None if output is None else Output(output, separator, decimal_comma, force)
    sweep = read_sweep(progress=True, **arguments)
    if target:
        write_leaderboard(sweep, target, top)
        click.echo("\n".join(verdict_lines(sweep, terminal_width())))
    else:
        is_piped = not sys.stdout.isatty()  # A script finds the titles on the first line, and the winner on the second.
        prose, table = leaderboard_lines(sweep, top, terminal_width(), names_metric=is_piped)
        click.echo("\n".join(prose), err=is_piped)
        click.echo("\n".join(table))
    messages.forget(caveat.text for caveat in sweep.caveats)


@click.command("importance")
@options.paths
@options.one_metric("The metric to explain.", required=True)
@options.mode(required=True)
@options.rank_by
@options.at
@options.where
@click.option("--over", multiple=True, metavar="KEY", help="A config key that is no hyperparameter. Seeds never are.")
@options.strict
def importance(**arguments: Any) -> None:
    """Rank the hyperparameters by how much they decide a metric."""
    from tune_loggers.outputs.screens import importance_lines
    from tune_loggers.outputs.terminal import terminal_width

    frame = tune_loggers.parameter_importance(progress=True, **arguments)
    click.echo("\n".join(importance_lines(frame, terminal_width())))


@click.command("lineage")
@click.argument("path")
@click.argument("trial", required=False)
@options.one_metric("The metric that decides the winner, and is shown.")
@options.mode()
@options.rank_by
@options.at
@options.output("Write every result to a .csv, .tsv, .xlsx or .parquet file. Default: print the schedule.")
@options.where
@options.step_key
@options.strict
@options.force
def lineage(output: str | None, force: bool, **arguments: Any) -> None:
    """Show what really led to a TRIAL's weights under PBT.

    TRIAL is a name, an id, or a part of a name. The default is the winner by --metric and --mode.
    """
    from tune_loggers.analysis.lineage import joined
    from tune_loggers.outputs.destination import Output
    from tune_loggers.outputs.ranking import trace
    from tune_loggers.outputs.screens import lineage_lines
    from tune_loggers.outputs.terminal import terminal_width
    from tune_loggers.reading.selection import Selection

    target = None if output is None else Output(output, None, False, force)
    ranges, reader = trace(selection=Selection(None if target else [], None), progress=True, **arguments)
    if target:
        table = joined(ranges)
        target.write(table.schema, [table], sheet="lineage")
    else:
        click.echo(
            "\n".join(lineage_lines(ranges, reader.unfiltered, next(iter(reader.metrics), None), terminal_width()))
        )
