"""The arguments that several commands take. Their names are those of the Python functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_RECORDED = " Default: the goal that the sweep recorded."

paths = click.argument("path", nargs=-1, required=True)
where = click.option(
    "--where",
    multiple=True,
    metavar="CONDITION",
    help="Such as 'lr<0.01', 'loss<1', status=finished or diverged=false. Repeatable.",
)
over = click.option(
    "--over", multiple=True, metavar="KEY", help="Combine trials that differ only in this config key, or in 'trial'."
)
over_for_parameters = click.option(
    "--over", multiple=True, metavar="KEY", help="A config key that is no hyperparameter. Seeds never are."
)
by = click.option("--by", type=click.Choice(["sweep"]), help="With --over, never combine different sweeps.")
rank_by = click.option(
    "--rank-by",
    default="best",
    metavar="HOW",
    help="best (default); last; last:N, a mean of N; auc, the mean of the curve; or reach:VALUE, its first step.",
)
at = click.option("--at", type=float, metavar="STEP", help="Count only the rows up to this step.")
step_key = click.option("--x", "step_key", metavar="KEY", help="The column to use as the step, or x axis.")
all_rows = click.option("--all-rows", is_flag=True, help="Keep the rows that a restore superseded.")
strict = click.option("--strict", is_flag=True, help="Fail if a trial cannot be read, or lacks results.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print strict JSON, for scripts.")
force = click.option("--force", is_flag=True, help="Replace an existing file.")
separator = click.option("--separator", metavar="CHAR", help="Between CSV cells; 'tab' for a tab.")
decimal_comma = click.option("--decimal-comma", is_flag=True, help="Write 0,5; the separator defaults to ';'.")


def command(*examples: str) -> Callable[[Callable[..., None]], click.Command]:
    """Make a subcommand whose help ends with these examples. Their first word is its name."""
    lines = "\n".join(f"  tune-loggers {example}" for example in examples)
    return click.command(examples[0].split()[0], epilog=f"\b\nExamples:\n{lines}")  # "\b" keeps the line breaks.


def output(description: str, required: bool = False) -> Decorator:
    return click.option("-o", "--output", metavar="FILE", required=required, help=description)


def mode(description: str = "Whether lower or higher is better.") -> Decorator:
    return click.option("--mode", type=click.Choice(["min", "max"]), help=description)


def modes(description: str = "Whether lower or higher is better.") -> Decorator:
    description += " Repeat it, once for each metric, to mark the Pareto front."

    def chosen(context: click.Context, parameter: Any, given: tuple[str, ...]) -> tuple[str, ...]:
        """For one metric, a later one overrides an earlier one, such as a wrapper script's."""
        return given if len(context.params.get("metric", ())) > 1 else given[-1:]

    return click.option("--mode", type=click.Choice(["min", "max"]), multiple=True, callback=chosen, help=description)


def metrics(description: str) -> Decorator:
    return click.option("--metric", multiple=True, is_eager=True, help=description + _RECORDED)


def one_metric(description: str) -> Decorator:
    """Left to itself, click would silently take the last of several."""

    def only(context: click.Context, parameter: Any, names: tuple[str, ...]) -> str | None:
        if len(names) > 1:
            raise click.BadParameter("this command takes one metric.")
        return names[0] if names else None

    return click.option("--metric", multiple=True, callback=only, help=description + _RECORDED)
