"""``tune-loggers metrics``"""

from __future__ import annotations

from typing import Any

import click

import tune_loggers
from tune_loggers.cli import options


@click.command("metrics")
@click.argument("path")
@click.argument("glob", nargs=-1)
@options.where
@options.strict
def command(glob: tuple[str, ...], **arguments: Any) -> None:
    """List what was logged, or the names that match a GLOB."""
    from tune_loggers.outputs.screens import metrics_lines
    from tune_loggers.outputs.terminal import terminal_width

    frame = tune_loggers.list_metrics(include=glob or None, progress=True, **arguments)
    click.echo("\n".join(metrics_lines(frame, terminal_width())))
