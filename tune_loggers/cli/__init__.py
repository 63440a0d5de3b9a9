"""The ``tune-loggers`` command. Each subcommand imports what it needs, so that ``--help`` is instant."""

from __future__ import annotations

import io
import os
import sys

import click

import tune_loggers
from tune_loggers.analysis.text import spelt_out
from tune_loggers.cli import files, questions, status
from tune_loggers.cli.messages import messages


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(tune_loggers.__version__)
@click.pass_context
def command(context: click.Context) -> None:
    """Ask questions of Ray Tune runs, from their logs alone.

    PATH is a trial, an experiment or any tree of them, local or a URI such as s3://bucket/sweep.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


for _module in (files, questions, status):
    for _value in vars(_module).values():
        if isinstance(_value, click.Command):
            command.add_command(_value)


def main() -> None:
    """Run the command. Whatever the user can put right is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have every character.
    os.environ.setdefault("ARROW_IO_THREADS", "32")  # Otherwise pyarrow has only eight requests to S3 under way.
    messages.install()
    try:
        try:
            command.main(prog_name="tune-loggers", standalone_mode=False)
        finally:
            messages.show()
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        click.echo(f"error: {spelt_out(' '.join(error.format_message().split()))}", err=True)
        sys.exit(2)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {spelt_out(str(error))}")
