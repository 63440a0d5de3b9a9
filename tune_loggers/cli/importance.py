"""``tune-loggers importance``"""

from __future__ import annotations

from typing import Any

import click

import tune_loggers
from tune_loggers.cli import options


@click.command("importance")
@options.paths
@options.one_metric("The metric to explain.", required=True)
@options.mode(required=True)
@options.rank_by
@options.where
@click.option("--over", multiple=True, metavar="KEY", help="A config key that is no hyperparameter, such as seed.")
@options.strict
def command(**arguments: Any) -> None:
    """Rank the hyperparameters by how much they decide a metric."""
    from tune_loggers.outputs.screens import importance_lines
    from tune_loggers.outputs.terminal import terminal_width

    frame = tune_loggers.parameter_importance(progress=True, **arguments)
    click.echo("\n".join(importance_lines(frame, arguments["metric"], terminal_width())))
