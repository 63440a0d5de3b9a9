"""The commands that print an answer."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import click

import tune_loggers
from tune_loggers.analysis.text import spelt_out
from tune_loggers.cli import options
from tune_loggers.cli.messages import messages


def print_frame(frame: Any, as_json: bool, lines: Callable[[Any, int], list[str]]) -> None:
    from tune_loggers.outputs.json_output import frame_as_json
    from tune_loggers.outputs.terminal import terminal_width

    click.echo(frame_as_json(frame) if as_json else "\n".join(lines(frame, terminal_width())))


@options.command("metrics runs/exp", "metrics runs/exp '*loss*' --json")
@click.argument("path")
@click.argument("glob", nargs=-1)
@options.where
@options.as_json
@options.strict
def metrics(glob: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """List what was logged, or the names that match a GLOB."""
    from tune_loggers.outputs.screens import frame_lines

    frame = tune_loggers.list_metrics(include=glob or None, progress=True, **arguments)
    print_frame(frame, as_json, frame_lines)


@options.command(
    "summary runs/exp --over seed", "summary runs/exp --metric loss --mode min --rank-by last:3 --at 2 -o ranking.csv"
)
@options.paths
@options.metrics("The metric to rank by. Repeat it to show others beside it.")
@options.modes()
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
@options.as_json
@options.strict
@options.force
def summary(
    output: str | None,
    top: int | None,
    separator: str | None,
    decimal_comma: bool,
    force: bool,
    as_json: bool,
    **arguments: Any,
) -> None:
    """Say what won, whether that is real, and which checkpoint to load.

    With --over, each trial's own best and last value count, whatever their steps.
    """
    from tune_loggers.analysis.sweep import read_sweep
    from tune_loggers.outputs.destination import Output
    from tune_loggers.outputs.json_output import frame_as_json
    from tune_loggers.outputs.ranking import leaderboard_frame, write_leaderboard
    from tune_loggers.outputs.screens import leaderboard_lines, verdict_lines
    from tune_loggers.outputs.terminal import terminal_width

    target = None if output is None else Output(output, separator, decimal_comma, force)
    sweep = read_sweep(progress=True, **arguments)
    if target:
        write_leaderboard(sweep, target, top)
    if as_json:
        click.echo(frame_as_json(leaderboard_frame(sweep, top)))
        return
    if target:
        click.echo("\n".join(verdict_lines(sweep, terminal_width())))
    else:
        is_piped = not sys.stdout.isatty()  # A script finds the titles on the first line, and the winner on the second.
        prose, table = leaderboard_lines(sweep, top, terminal_width(), names_metric=is_piped)
        click.echo("\n".join(prose), err=is_piped)
        click.echo("\n".join(table))
    messages.forget(caveat.text for caveat in sweep.caveats)


@options.command("importance runs/exp", "importance runs/exp --metric acc --mode max --where 'lr<0.3'")
@options.paths
@options.one_metric("The metric to explain.")
@options.mode()
@options.rank_by
@options.at
@options.where
@options.over_for_parameters
@options.as_json
@options.strict
def importance(as_json: bool, **arguments: Any) -> None:
    """Rank the hyperparameters by how much they decide a metric."""
    from tune_loggers.outputs.screens import importance_lines

    frame = tune_loggers.parameter_importance(progress=True, **arguments)
    print_frame(frame, as_json, importance_lines)


@options.command("lineage runs/exp", "lineage runs/exp 00001 -o lineage.csv")
@click.argument("path")
@click.argument("trial", required=False)
@options.one_metric("The metric that decides the winner, and is shown.")
@options.mode()
@options.rank_by
@options.at
@options.output("Write every result to a .csv, .tsv, .xlsx or .parquet file. Default: print the schedule.")
@options.where
@options.step_key
@options.as_json
@options.strict
@options.force
def lineage(output: str | None, force: bool, as_json: bool, **arguments: Any) -> None:
    """Show what really led to a TRIAL's weights under PBT.

    TRIAL is a name, an id, or a part of a name. The default is the winner.
    """
    from tune_loggers.analysis.lineage import joined, schedule
    from tune_loggers.outputs import json_output
    from tune_loggers.outputs.destination import Output
    from tune_loggers.outputs.ranking import trace
    from tune_loggers.outputs.screens import lineage_lines
    from tune_loggers.outputs.terminal import terminal_width
    from tune_loggers.reading.selection import Selection

    target = None if output is None else Output(output, None, False, force)
    ranges, reader = trace(selection=Selection(None if target else [], None), progress=True, **arguments)
    metric = next(iter(reader.metrics), None)
    if target:
        table = joined(ranges)
        target.write(table.schema, [table], sheet="lineage")
    if as_json:
        stages = [stage._asdict() for stage in schedule(ranges, metric)]
        rows = [
            {name: value for name, value in stage.items() if name != "config"} | stage["config"] for stage in stages
        ]
        click.echo(json_output.as_json({"metric": metric, "rows": rows}))
    elif not target:
        click.echo("\n".join(lineage_lines(ranges, reader.unfiltered, metric, terminal_width())))


@options.command("ls runs", "ls runs --json")
@options.paths
@options.as_json
def list_sweeps(path: tuple[str, ...], as_json: bool) -> None:
    """List the sweeps below PATH, the newest first."""
    from tune_loggers.outputs.screens import sweeps_lines

    print_frame(tune_loggers.list_sweeps(path, progress=True), as_json, sweeps_lines)


@options.command("show runs/exp", "show runs/exp 00001 --json")
@click.argument("path")
@click.argument("trial", required=False)
@options.one_metric("The metric that decides the winner.")
@options.mode()
@click.option("--diff", "only_diff", is_flag=True, help="Print only the diff of the code, for 'git apply'.")
@options.as_json
def show(path: str, trial: str | None, metric: str | None, mode: Any, only_diff: bool, as_json: bool) -> None:
    """Show all that is known of a TRIAL, and how to run it again.

    TRIAL is a name, an id, or a part of a name. The default is the winner.
    """
    from tune_loggers.outputs import json_output, sweeps
    from tune_loggers.outputs.screens import description_lines
    from tune_loggers.outputs.terminal import terminal_width

    info, reader = sweeps.chosen_trial(path, trial, metric, mode, any_will_do=only_diff)
    if only_diff:
        diff = sweeps.latest_diff(info)
        if sys.stdout.isatty():  # A terminal would obey the control characters in it.
            click.echo("\n".join(spelt_out(line.expandtabs()) for line in diff.decode(errors="replace").splitlines()))
        else:
            click.echo(diff, nl=False)
    elif as_json:
        click.echo(json_output.as_json(sweeps.description_of(info, reader)))
    else:
        commands = sweeps.commands_to_repeat(info)
        click.echo("\n".join(description_lines(sweeps.description_of(info, reader), commands, terminal_width())))


@options.command("diff runs/exp runs/baseline", "diff runs/exp/trial_00000 runs/exp/trial_00001")
@click.argument("a")
@click.argument("b")
@options.one_metric("The metric that decides a sweep's winner.")
@options.mode()
@options.as_json
def diff(as_json: bool, **arguments: Any) -> None:
    """Show what differs between two trials or sweeps, A and B."""
    from tune_loggers.outputs.screens import differences_lines

    print_frame(tune_loggers.compare_trials(**arguments), as_json, differences_lines)


@options.command(
    "table runs/exp --rows lr --over seed --over env",
    "table runs/exp --rows env --columns lr --over seed --aggregate -o table.tex",
)
@options.paths
@click.option("--rows", multiple=True, required=True, metavar="KEY", help="A row for each value of this config key.")
@click.option("--columns", multiple=True, metavar="KEY", help="A column for each value of this config key.")
@options.over
@click.option("--aggregate", is_flag=True, help="Add the interquartile mean over the rows.")
@options.one_metric("The metric to show.")
@options.mode()
@options.rank_by
@options.at
@options.output("Also write a .tex, .md, .csv or .xlsx file.")
@options.where
@options.step_key
@options.as_json
@options.strict
@options.force
def table(as_json: bool, **arguments: Any) -> None:
    """Make a paper's table, such as environments by algorithms."""
    from tune_loggers.outputs.screens import paper_table_lines
    from tune_loggers.outputs.table import cells_frame, make_table

    made, sweep = make_table(progress=True, **arguments)
    print_frame(cells_frame(made, sweep), as_json, lambda _, width: paper_table_lines(made, width))
    messages.forget(() if as_json else made.caveats)


@options.command("suggest runs/exp", "suggest runs/exp --rank-by last --json")
@options.paths
@options.one_metric("The metric to improve.")
@options.mode()
@options.rank_by
@options.at
@options.where
@options.over_for_parameters
@options.as_json
@options.strict
def suggest(as_json: bool, **arguments: Any) -> None:
    """Say where to search next, and print a param_space to paste."""
    from tune_loggers.outputs.screens import suggestion_lines

    frame = tune_loggers.suggest_space(progress=True, **arguments)
    print_frame(frame, as_json, suggestion_lines)
    messages.forget(() if as_json else frame.attrs["caveats"])
