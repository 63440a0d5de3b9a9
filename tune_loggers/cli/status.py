"""``tune-loggers status``"""

from __future__ import annotations

import gc
import re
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


# 1 and 2 are for a command that could not answer.
_ALARM = 3
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(context: click.Context, parameter: Any, text: str | None) -> float | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text)):
        raise click.BadParameter("give a time with its unit, such as 90s, 10m, 2h or 1d.")
    return float(parts[1]) * _UNITS[parts[2]]


@options.command("status runs/exp --watch", "status runs/exp --check --stalled 10m")
@options.paths
@options.one_metric("Show this metric's latest and best values, and its trend.")
@options.mode("Whether lower or higher is better. Default: show both ends.")
@click.option("--watch", is_flag=True, help="Keep it up to date until Ctrl-C.")
@click.option(
    "--every", type=click.FloatRange(0.1, 86400), default=2, metavar="SECONDS", help="Between refreshes. Default: 2."
)
@click.option("--check", is_flag=True, help=f"Exit with {_ALARM} if a trial has failed, diverged or stalled.")
@click.option(
    "--stalled",
    metavar="TIME",
    callback=_seconds,
    help="How long a running trial may be silent, such as 90s, 10m or 2h. Default: by its own pace.",
)
@options.where
@options.step_key
@options.as_json
@options.strict
def status(watch: bool, every: float, check: bool, stalled: float | None, as_json: bool, **reading: Any) -> None:
    """Show how each trial is doing."""
    from tune_loggers.analysis.trials import TrialReader
    from tune_loggers.outputs.status import StatusView
    from tune_loggers.outputs.terminal import terminal_width

    if watch and (check or as_json):
        raise click.UsageError("--watch never ends, so it cannot go with --check or --json.")
    # Every trial's description is kept, so collecting garbage as often as usual would take a tenth of the time.
    click.get_current_context().call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    open_reader = partial(TrialReader, goal="optional", may_be_empty=True, progress=True, **reading)
    with _once_a_trial_exists(open_reader, every) if watch else open_reader() as reader:
        view = StatusView(reader, stalled)
        if as_json:
            click.echo(view.as_json())
        elif watch:
            view.refresh()
            with suppress(KeyboardInterrupt):
                _watch(view, every)
        else:
            view.refresh()
            view.check_metric()
            click.echo("\n".join(view.lines(terminal_width())))
    if check and (alarms := view.alarms()):
        click.echo(spelt_out(" ".join(alarms)), err=True)
        sys.exit(_ALARM)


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
