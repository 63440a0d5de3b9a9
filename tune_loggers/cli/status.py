"""``tune-loggers status``"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from tune_loggers.analysis.text import spelt_out
from tune_loggers.cli import options

if TYPE_CHECKING:
    from tune_loggers.analysis.trials import TrialReader
    from tune_loggers.outputs.status import StatusView


@click.command("status")
@options.paths
@options.one_metric("Show this metric's latest and best values, and its trend.")
@options.mode("Whether lower or higher is better. Default: show both ends.")
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option(
    "--every", type=click.FloatRange(0.1, 86400), default=2, metavar="SECONDS", help="Between refreshes. Default: 2."
)
@options.where
@options.step_key
@options.strict
def status(path: Any, metric: str | None, mode: Any, watch: bool, every: float, **reading: Any) -> None:
    """Show how each trial is doing."""
    from tune_loggers.analysis.trials import TrialReader
    from tune_loggers.outputs.status import StatusView
    from tune_loggers.outputs.terminal import terminal_width

    if mode and not metric:
        raise click.UsageError("--mode needs a --metric.")
    open_reader = partial(TrialReader, path, metric, mode, may_be_empty=True, **reading)
    with _once_a_trial_exists(open_reader, every) if watch else open_reader() as reader:
        view = StatusView(reader)
        view.refresh()
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(view, every)
        else:
            view.check_metric()
            click.echo("\n".join(view.lines(terminal_width())))


def _once_a_trial_exists(open_reader: Callable[[], TrialReader], every: float) -> TrialReader:
    """People start watching as they start the sweep, before Ray has made a directory."""
    try:
        return open_reader()
    except FileNotFoundError as error:
        click.echo(spelt_out(f"{error} Waiting for a trial; Ctrl-C ends this."), err=True)
    while True:
        time.sleep(every)
        with suppress(FileNotFoundError):
            return open_reader()


def _watch(view: StatusView, every: float) -> None:
    from rich.live import Live
    from rich.text import Text

    from tune_loggers.outputs.terminal import terminal_width

    trouble: list[str] = []
    with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        while True:
            try:
                view.check_metric()
            except ValueError as error:  # It may be one that comes later, such as an evaluation's.
                trouble.append(spelt_out(str(error)))
            if sys.stdout.isatty():
                lines = trouble + view.lines(live.console.width, live.console.height - len(trouble))
                live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
            else:
                click.echo("\n".join([*trouble, *view.lines(terminal_width()), ""]))
            time.sleep(every)
            trouble = []
            try:
                view.refresh()
            except OSError as error:  # Storage that is away for a moment should not end hours of watching.
                trouble.append(spelt_out(f"This is out of date: {error}"))
