"""The ``tune-loggers`` command. Each subcommand imports what it needs, so that ``--help`` is instant."""

from __future__ import annotations

import io
import logging
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

import tune_loggers

_Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_paths = click.argument("path", nargs=-1, required=True)
_over = click.option("--over", multiple=True, metavar="KEY", help="Combine trials that differ only in this config key.")
_all_rows = click.option("--all-rows", is_flag=True, help="Keep the rows that a restore superseded.")
_force = click.option("--force", is_flag=True, help="Replace an existing file.")
_separator = click.option("--separator", metavar="CHAR", help="Between CSV cells; 'tab' for a tab.")
_decimal_comma = click.option("--decimal-comma", is_flag=True, help="Write 0,5; the separator defaults to ';'.")


def _output(description: str, required: bool = False) -> _Decorator:
    return click.option("-o", "--output", metavar="FILE", required=required, help=description)


def _mode(description: str, required: bool = False) -> _Decorator:
    return click.option("--mode", type=click.Choice(["min", "max"]), required=required, help=description)


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(tune_loggers.__version__)
@click.pass_context
def command(context: click.Context) -> None:
    """Export, rank, plot and view the logs of Ray Tune runs.

    PATH is a trial, an experiment or any tree of them, local or a URI such as s3://bucket/sweep.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@command.command()
@_paths
@_output("A .csv, .tsv, .xlsx or .parquet file. Default: CSV on standard output.")
@click.option("--include", multiple=True, metavar="GLOB", help="Keep only these metrics. Repeatable.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out these columns. Repeatable.")
@click.option("--metric", help="Chart this metric in the workbook.")
@_mode("Rank the workbook's summary by the metric.")
@_over
@_all_rows
@_separator
@_decimal_comma
@_force
def export(include: tuple[str, ...], **arguments: Any) -> None:
    """Write one table of every result, with its config.

    With --over, a row has the mean, standard deviation and count of the trials that logged at
    exactly its step.
    """
    tune_loggers.export_results(include=include or None, progress=True, **arguments)


@command.command()
@_paths
@click.option("--metric", required=True, help="The metric to rank by.")
@_mode("Whether lower or higher is better.", required=True)
@_output("A .csv, .tsv, .xlsx or .parquet file. Default: print the table.")
@_over
@_all_rows
@_separator
@_decimal_comma
@_force
def summary(**arguments: Any) -> None:
    """Rank the trials by one metric.

    With --over, each trial's own best and last value count, whatever their steps.
    """
    frame = tune_loggers.summarize_results(progress=True, **arguments)
    if arguments["output"] is None:
        _print_table(frame)


@command.command()
@_paths
@click.option("--metric", required=True, help="The metric to plot.")
@_output("A .png or .svg file.", required=True)
@_mode("Of more than ten lines, label the best ten.")
@_over
@_all_rows
@_force
def plot(**arguments: Any) -> None:
    """Plot one metric, a line per trial.

    With --over, draw the mean and a band of one standard deviation. Each trial is interpolated
    between its own steps, and counts only as far as it ran.
    """
    tune_loggers.plot_results(progress=True, **arguments)


@command.command()
@click.argument("path")
@click.option("--port", default=6006, show_default=True, help="The first port to try.")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
def board(path: str, port: int, host: str) -> None:
    """Serve PATH with TensorBoard until Ctrl-C."""
    server = tune_loggers.TensorBoardServer(path, port=port, host=host)
    if "://" not in path and not os.path.isdir(server.logdir):
        raise FileNotFoundError(f"{path} is not a directory.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), server:
        click.echo(f"TensorBoard is at {server.url} (Ctrl-C stops it)")
        server.wait()


def _print_table(frame: Any) -> None:
    import pandas as pd
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def cell(value: Any) -> Text:  # Text, since rich reads a plain string as markup.
        if value is None or value is pd.NA:
            return Text()
        return Text(f"{value:.6g}" if isinstance(value, float) else _printable(str(value)))

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have every character.
    table = Table(box=None, pad_edge=False)
    for name in frame.columns:
        table.add_column(cell(name), overflow="fold", justify="right" if frame[name].dtype.kind in "if" else "left")
    for row in frame.itertuples(index=False):
        table.add_row(*map(cell, row))
    Console(width=None if sys.stdout.isatty() else 100_000).print(table)


def _printable(text: str) -> str:
    """On one line, and with nothing that a terminal would obey."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + _printable(record.getMessage()), file=sys.stderr)


def main() -> None:
    """Run the command. Whatever the user can put right is one line on standard error."""
    log = logging.getLogger("tune_loggers")
    log.addHandler(_Messages())
    log.setLevel(logging.INFO)
    try:
        command.main(prog_name="tune-loggers", standalone_mode=False)
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        click.echo(f"error: {' '.join(error.format_message().split())}", err=True)
        sys.exit(2)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {_printable(str(error))}")
