"""The ``tune-loggers`` command. Each of its commands asks a `Sweep`, and prints the answer."""

from __future__ import annotations

import gc
import inspect
import io
import json
import logging
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import click

import tune_loggers
from tune_loggers import outputs
from tune_loggers.core.text import SECONDS, escape_controls, terminal_width
from tune_loggers.sweep import Sweep, split_options

_Layout = Callable[[Any, int], Sequence[str]]


def main() -> None:
    """Run the command. Whatever the user can put right is one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The terminal may not have every character.
    os.environ.setdefault("ARROW_IO_THREADS", "32")  # Otherwise pyarrow has only eight requests to S3 under way.
    messages = _Messages()
    try:
        try:
            group.main(prog_name="tune-loggers", standalone_mode=False, obj=messages)
        finally:
            messages.show()
    except click.Abort:
        sys.exit(130)
    except click.ClickException as error:
        click.echo(f"error: {escape_controls(' '.join(error.format_message().split()))}", err=True)
        sys.exit(2)
    except (OSError, ValueError, ImportError, RuntimeError) as error:
        sys.exit(f"error: {escape_controls(str(error))}")


class _Messages(logging.Handler):
    """Holds the package's notes and warnings until the answer is printed, so that a long table cannot hide them."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[str, None] = {}
        log = logging.getLogger("tune_loggers")
        log.addHandler(self)
        log.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        text = ("warning: " if record.levelno >= logging.WARNING else "") + escape_controls(record.getMessage())
        self._held.pop(text, None)  # One that comes again is shown once, in its later place.
        self._held[text] = None

    def forget(self, texts: Iterable[str]) -> None:
        """Drop these warnings, since the answer itself has said them."""
        for text in texts:
            self._held.pop(f"warning: {escape_controls(text)}", None)

    def show(self) -> None:
        for text in self._held:
            print(text, file=sys.stderr)


@click.group(context_settings={"help_option_names": ["-h", "--help"]}, invoke_without_command=True)
@click.version_option(tune_loggers.__version__)
@click.pass_context
def group(context: click.Context) -> None:
    """Ask questions of Ray Tune runs, from their logs alone.

    PATH is a trial, an experiment or any tree of them, local or a URI such as s3://bucket/sweep.
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def command(parameters: list[click.Parameter], *examples: str) -> Callable[[Callable[..., None]], None]:
    """Make a function a command, named by the first word of the examples that its help ends with.

    If the command has a ``path``, the function is called with a `Sweep` and the flags that `Sweep` does not take.
    """

    def add(function: Callable[..., None]) -> None:
        def call(**arguments: Any) -> None:
            # The flags that were left out are not passed on, so that the defaults of `Sweep` apply.
            given = {name: value for name, value in arguments.items() if value is not None and value != ()}
            if "path" not in arguments:
                return function(**given)
            options, others = split_options(given)
            return function(Sweep(progress=True, **options), **others)

        lines = "\n".join(f"  tune-loggers {example}" for example in examples)
        epilog = f"\b\nExamples:\n{lines}"  # "\b" keeps the line breaks.
        name = examples[0].split()[0]
        group.add_command(click.Command(name, callback=call, params=parameters, help=function.__doc__, epilog=epilog))

    return add


def print_answer(answer: Any, as_json: bool, lines: Sequence[str] | _Layout, said: Iterable[str] = ()) -> None:
    """``lines`` show the answer, or lay it out for a width. Warnings that they have ``said`` are not repeated."""
    if as_json:
        click.echo(outputs.terminal.as_json(answer))
    else:
        click.echo("\n".join(lines(answer, terminal_width()) if callable(lines) else lines))
        click.get_current_context().obj.forget(said)


def _modes(context: click.Context, parameter: Any, given: tuple[str, ...]) -> tuple[str, ...]:
    """For a single metric, a later ``--mode`` overrides an earlier one, such as a wrapper script's."""
    return given if len(context.params.get("metric") or ()) > 1 else given[-1:]


def _one_metric(context: click.Context, parameter: Any, names: tuple[str, ...]) -> tuple[str, ...]:
    """Left to itself, click would silently take the last of several."""
    if len(names) > 1:
        raise click.BadParameter("this command takes one metric.")
    return names


def _size(context: click.Context, parameter: Any, text: str | None) -> tuple[float, float] | None:
    if text is None:
        return None
    try:
        width, height = map(float, text.lower().replace(",", "x").split("x"))
    except ValueError:
        raise click.BadParameter("give a width and a height in inches, such as 8x5.") from None
    return width, height


# How an argument is typed on a command line. Any other is a switch if its default is a bool, and else one text.
_SYNTAX: dict[str, dict[str, Any]] = {
    "metric": {"multiple": True, "is_eager": True, "metavar": "NAME"},
    "mode": {"multiple": True, "type": click.Choice(["min", "max"]), "callback": _modes},
    "where": {"multiple": True, "metavar": "CONDITION"},
    **{name: {"multiple": True, "metavar": "KEY"} for name in ("over", "across", "rows", "columns", "best_of")},
    **{name: {"multiple": True, "metavar": "GLOB"} for name in ("include", "exclude")},
    "by": {"type": click.Choice(["sweep"])},
    "at": {"type": float, "metavar": "STEP"},
    **{name: {"type": click.IntRange(1), "metavar": "N"} for name in ("top", "seeds")},
    "seed_key": {"metavar": "KEY"},
    "output": {"metavar": "FILE"},
    "band": {"type": click.Choice(["std", "ci", "iqr", "none"])},
    "smooth": {"type": float, "metavar": "WEIGHT"},
    "size": {"metavar": "WxH", "callback": _size},
    "labels": {"multiple": True, "nargs": 2, "metavar": "OLD NEW", "callback": lambda _, __, pairs: dict(pairs)},
}
_SPELLINGS = {
    "output": ["-o", "--output"],
    "step_key": ["--x"],
    "labels": ["--label"],
    "mask_secrets": ["--mask-secrets/--no-mask-secrets"],
}


def flags(owner: Callable[..., Any], names: str, **defaults: Any) -> list[click.Parameter]:
    """Flags for these arguments of `Sweep` or one of its methods. ``one_metric`` is ``metric``, given at most once.

    Their defaults and their help come from there.
    """
    parameters = inspect.signature(owner).parameters
    text = re.sub(r"\n {5,}", " ", inspect.getdoc(owner) or "").replace("`", "")
    descriptions = dict(re.findall(r"^ {4}(\w+): (.*)", text, re.MULTILINE))
    made: list[click.Parameter] = []
    for given in names.split():
        name = given.removeprefix("one_")
        syntax = dict(_SYNTAX.get(name, {}))
        if given != name:
            syntax["callback"] = _one_metric
        default = defaults.get(name, parameters[name].default)
        if default is inspect.Parameter.empty:
            syntax["required"] = True
        elif isinstance(default, bool):
            syntax |= {"is_flag": True, "default": default}
        elif default is not None and not syntax.get("multiple"):
            syntax |= {"default": default, "show_default": True}
        is_repeatable = syntax.get("multiple") and given == name
        description = descriptions.get(name, "") + (" Repeatable." if is_repeatable else "")
        spellings = _SPELLINGS.get(name, ["--" + name.replace("_", "-")])
        made.append(click.Option([*spellings, name], help=description, **syntax))
    return made


def sweep_flags(names: str = "") -> list[click.Parameter]:
    """These, and the one that every command has."""
    return flags(Sweep, f"{names} mask_secrets")


# The commands

# The exit status of ``status --check``. 1 and 2 are for a command that could not answer.
_ALARM = 3

_PATH, _PATHS = click.Argument(["path"]), click.Argument(["path"], nargs=-1, required=True)
_TRIAL = click.Argument(["trial"], required=False)
_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print strict JSON, for scripts.")
_CHOOSING = "where step_key strict"
_RANKING = f"mode rank_by at over across {_CHOOSING}"


def _seconds(context: click.Context, parameter: Any, text: str | None) -> float | None:
    if text is None:
        return None
    if not (parts := re.fullmatch(r"(\d+\.?\d*) ?([smhd])", text)):
        raise click.BadParameter("give a time with its unit, such as 90s, 10m, 2h or 1d.")
    return float(parts[1]) * SECONDS[parts[2]]


_STATUS_FLAGS = [
    click.Option(["--watch"], is_flag=True, help="Keep it up to date until Ctrl-C."),
    click.Option(["--every"], type=click.FloatRange(0.1, 86400), default=2, help="Seconds between refreshes."),
    click.Option(["--check"], is_flag=True, help=f"Exit with {_ALARM} if a trial has failed, diverged or stalled."),
    click.Option(
        ["--stalled"],
        metavar="TIME",
        callback=_seconds,
        help="How long a running trial may be silent, such as 90s, 10m or 2h. Default: by its own pace.",
    ),
]


@command(
    [_PATHS, *_STATUS_FLAGS, *sweep_flags(f"one_metric mode {_CHOOSING}"), _JSON],
    "status runs/exp --watch",
    "status runs/exp --check --stalled 10m",
)
def status(sweep: Sweep, watch: bool, every: float, check: bool, as_json: bool, stalled: float | None = None) -> None:
    """Show how each trial is doing."""
    if watch and (check or as_json):
        raise click.UsageError("--watch never ends, so it cannot go with --check or --json.")
    # Every trial's description is kept, so collecting garbage as often as usual would take a tenth of the time.
    click.get_current_context().call_on_close(partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(100_000)
    view = sweep._status(stalled)
    if watch:
        view.watch(every)
    elif as_json:
        click.echo(view.as_json())
    else:
        click.echo("\n".join(view.snapshot(terminal_width())))
    if check and (alarms := view.alarms()):
        click.echo(escape_controls(" ".join(alarms)), err=True)
        sys.exit(_ALARM)


@command(
    [_PATH, click.Argument(["glob"], nargs=-1), *sweep_flags("where strict"), _JSON],
    "metrics runs/exp",
    "metrics runs/exp '*loss*' --json",
)
def metrics(sweep: Sweep, as_json: bool, glob: Sequence[str] | None = None) -> None:
    """List what was logged, or the names that match a GLOB."""
    print_answer(sweep.metrics(glob), as_json, outputs.screens.frame_lines)


@command(
    [
        _PATHS,
        *sweep_flags(f"metric {_RANKING} by all_rows"),
        *flags(Sweep.leaderboard, "top output separator decimal_comma force"),
        _JSON,
    ],
    "summary runs/exp",
    "summary runs/exp --metric loss --mode min --rank-by last:3 --at 2 -o ranking.csv",
)
def summary(sweep: Sweep, as_json: bool, top: int | None = None, **writing: Any) -> None:
    """Say what won, whether that is real, and which checkpoint to load."""
    frame = sweep.leaderboard(top, **writing) if as_json or "output" in writing else None
    if as_json:
        print_answer(frame, as_json, [])
        return
    is_piped = not sys.stdout.isatty()  # A script finds the titles on the first line, and the winner on the second.
    verdict, heading, table = sweep._summary(top, terminal_width(), names_metric=is_piped)
    if frame is None:
        click.echo("\n".join([*verdict, *heading]), err=is_piped)
    print_answer(None, as_json, table if frame is None else verdict, sweep.caveats)


@command(
    [_PATHS, *sweep_flags(f"one_metric {_RANKING}"), _JSON],
    "importance runs/exp",
    "importance runs/exp --metric acc --mode max --where 'lr<0.3'",
)
def importance(sweep: Sweep, as_json: bool) -> None:
    """Rank the hyperparameters by how much they decide a metric."""
    print_answer(sweep.importance(), as_json, outputs.screens.importance_lines)


@command(
    [_PATHS, *sweep_flags(f"one_metric {_RANKING}"), _JSON],
    "suggest runs/exp",
    "suggest runs/exp --rank-by last --json",
)
def suggest(sweep: Sweep, as_json: bool) -> None:
    """Say where to search next, and print a param_space to paste."""
    frame = sweep.suggest()
    print_answer(frame, as_json, outputs.screens.suggestion_lines, frame.attrs["caveats"])


@command(
    [_PATHS, *flags(Sweep.reruns, "top seeds seed_key"), *sweep_flags(f"one_metric {_RANKING}"), _JSON],
    "confirm runs/exp",
    "confirm runs/exp --top 2 --seeds 5 --json",
)
def confirm(sweep: Sweep, as_json: bool, **choice: Any) -> None:
    """Print the configs to run to confirm the winner, one on each line, as JSON.

    Under Tune, give the searcher ConfirmSearch(PATH) to your Tuner instead.
    """
    configs = sweep.reruns(**choice)
    print_answer(configs, as_json, [json.dumps(config) for config in configs])
    if not as_json:
        advice = (
            "Run these, and give both directories to 'tune-loggers summary'. Under Tune, ConfirmSearch does it all."
        )
        click.echo(advice, err=True)


@command(
    [_PATH, _TRIAL, *sweep_flags(f"one_metric {_RANKING}"), *flags(Sweep.lineage, "output force"), _JSON],
    "lineage runs/exp",
    "lineage runs/exp 00001 -o lineage.csv",
)
def lineage(sweep: Sweep, as_json: bool, trial: str | None = None, **writing: Any) -> None:
    """Show what really led to a TRIAL's weights under PBT.

    TRIAL is a name, an id, or a part of a name. The default is the winner.
    """
    if "output" in writing:
        sweep.lineage(trial, **writing)
    if as_json or "output" not in writing:
        stages, lines = sweep._schedule(trial, terminal_width())
        print_answer(stages, as_json, lines)


@command([_PATHS, *sweep_flags(), _JSON], "ls runs", "ls runs --json")
def list_sweeps(sweep: Sweep, as_json: bool) -> None:
    """List the sweeps below PATH, the newest first."""
    print_answer(sweep._list_sweeps(), as_json, outputs.screens.sweeps_lines)


@command(
    [
        _PATH,
        click.Argument(["text"]),
        click.Option(["--tag", "tags"], multiple=True, help="A label, which --where tag=... finds. Repeatable."),
        click.Option(["--exclude/--include"], default=None, help="Leave it out of the answers, or take it in again."),
    ],
    "note runs/exp 'First try, with the old tokenizer' --tag baseline",
    "note runs/exp/trial_00001 'Its data was corrupt' --exclude",
)
def note(sweep: Sweep, text: str, tags: Sequence[str] = (), exclude: bool | None = None) -> None:
    """Add a note or tags to a trial or a sweep, or exclude it from the answers. No log is changed."""
    sweep._add_note(text, tags, exclude)


_ONLY_DIFF = click.Option(["--diff", "only_diff"], is_flag=True, help="Print only the code's diff, for 'git apply'.")


@command(
    [_PATH, _TRIAL, *sweep_flags(f"one_metric {_RANKING}"), _ONLY_DIFF, _JSON],
    "show runs/exp",
    "show runs/exp 00001 --json",
)
def show(sweep: Sweep, only_diff: bool, as_json: bool, trial: str | None = None) -> None:
    """Show all that is known of a TRIAL, and how to run it again.

    TRIAL is a name, an id, or a part of a name. The default is the winner.
    """
    if not only_diff:
        description, lines = sweep._show(trial, terminal_width())
        print_answer(description, as_json, lines)
    elif sys.stdout.isatty():  # A terminal would obey the control characters in the diff.
        lines = sweep._diff_of_code(trial).decode(errors="replace").splitlines()
        click.echo("\n".join(escape_controls(line.expandtabs()) for line in lines))
    else:
        click.echo(sweep._diff_of_code(trial), nl=False)


@command(
    [click.Argument(["a"]), click.Argument(["b"]), *sweep_flags("one_metric mode rank_by over across"), _JSON],
    "diff runs/exp runs/baseline",
    "diff runs/exp/trial_00000 runs/exp/trial_00001",
)
def diff(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Say whether B is better than A, and show what differs between the two trials or sweeps."""
    print_answer(Sweep(a, **options)._compare_with(Sweep(b, **options)), as_json, outputs.screens.differences_lines)


@command(
    [
        _PATHS,
        *flags(Sweep.table, "rows columns best_of aggregate output force"),
        *sweep_flags(f"metric {_RANKING}"),
        _JSON,
    ],
    "table runs/exp --rows lr --where env=a",
    "table runs/exp --rows env --columns lr --aggregate -o table.tex",
)
def table(sweep: Sweep, as_json: bool, **layout: Any) -> None:
    """Make a paper's table, such as environments by algorithms."""
    frame = sweep.table(**layout)
    print_answer(frame, as_json, outputs.screens.paper_table_lines, frame.attrs["caveats"])


@command(
    [
        _PATHS,
        *flags(Sweep.export, "output include exclude varying_config wall_time separator decimal_comma force"),
        *sweep_flags(f"metric {_RANKING} by all_rows"),
    ],
    "export runs/exp -o results.xlsx",
    "export runs/exp --include loss --over seed -o means.csv",
)
def export(sweep: Sweep, **writing: Any) -> None:
    """Write one table of every result, with its config.

    With --over, a row has the mean, standard deviation and count of the trials that logged at
    exactly its step. --metric and --mode are for the leaderboard and the chart of a workbook.
    """
    if click.get_current_context().params["metric"] and not writing.get("output", "").lower().endswith(".xlsx"):
        raise ValueError("--metric is for .xlsx files; to choose columns, use --include.")
    sweep.export(**writing)


@command(
    [
        _PATHS,
        *flags(Sweep.plot, "output band facet overlay smooth log_x log_y size", output="plot.png"),
        *flags(Sweep.plot, "title x_label y_label labels force"),
        *sweep_flags(f"metric {_RANKING} by all_rows"),
    ],
    "plot runs/exp --facet env --size 6.75x2.2 -o curves.pdf",
    "plot runs/exp --metric loss --metric acc --overlay --smooth 0.6 -o both.png",
)
def plot(sweep: Sweep, **appearance: Any) -> None:
    """Plot metrics, a panel for each.

    A line is a trial, or the mean of a config's seeds with a band. Each seed is interpolated
    between its own steps, and counts only as far as it ran.
    """
    sweep.plot(**appearance)


@command(
    [
        _PATHS,
        *flags(Sweep.report, "output include title force", output="report.html"),
        *sweep_flags(f"metric {_RANKING} by"),
    ],
    "report runs/exp",
    "report runs/exp --include acc --title 'First sweep' -o first.html",
)
def report(sweep: Sweep, **page: Any) -> None:
    """Write one HTML file that anyone can open, offline."""
    click.echo(escape_controls(f"Wrote {sweep.report(**page).path}"), err=True)


@command(
    [
        click.Argument(["paths"], nargs=-1, required=True, metavar="PATH..."),
        click.Option(["--port"], default=6006, show_default=True, help="The first port to try."),
        click.Option(["--host"], default="127.0.0.1", show_default=True, help="The address to listen on."),
    ],
    "board runs/exp",
    "board runs/exp runs/baseline --port 6007",
)
def board(paths: tuple[str, ...], port: int, host: str) -> None:
    """Serve each PATH with TensorBoard until Ctrl-C."""
    for given in paths:
        if "://" not in given and not os.path.isdir(os.path.expanduser(given)):
            raise FileNotFoundError(f"{given} is not a directory.")
    server = tune_loggers.TensorBoardServer(paths, port=port, host=host)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), server:
        click.echo(f"TensorBoard is at {server.url} (Ctrl-C stops it)")
        server.wait()
