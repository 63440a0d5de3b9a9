"""The ``tune-loggers`` command: its entry point, its flags, and how answers, warnings and errors are shown."""

from __future__ import annotations

import inspect
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import click

import tune_loggers
from tune_loggers.core.text import escape_controls, terminal_width
from tune_loggers.sweep import Sweep, split_options

_Layout = Callable[[Any, int], Sequence[str]]


def main() -> None:
    """Run the command. Whatever the user can put right is one line on standard error."""
    import tune_loggers.cli.commands  # noqa: F401  (It adds the commands to the group.)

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
    from tune_loggers.outputs import terminal

    if as_json:
        click.echo(terminal.as_json(answer))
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
