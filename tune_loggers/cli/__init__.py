"""The ``tune-loggers`` command: its entry point, and how its warnings and errors are shown."""

from __future__ import annotations

import io
import os
import sys

import click

from tune_loggers.cli import commands
from tune_loggers.core.text import escape_controls


def main() -> None:
    """Run the command. Whatever the user can put right is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have every character.
    os.environ.setdefault("ARROW_IO_THREADS", "32")  # Otherwise pyarrow has only eight requests to S3 under way.
    messages = commands.Messages()
    try:
        try:
            commands.group.main(prog_name="tune-loggers", standalone_mode=False, obj=messages)
        finally:
            messages.show()
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        click.echo(f"error: {escape_controls(' '.join(error.format_message().split()))}", err=True)
        sys.exit(2)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {escape_controls(str(error))}")
