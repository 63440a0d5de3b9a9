"""The arguments of `Sweep` and its methods, as flags. Their defaults and their help come from there."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Any

import click

from tune_loggers.sweep import Sweep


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
    """Flags for these arguments of `Sweep` or one of its methods. ``one_metric`` is ``metric``, given at most once."""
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


def were_given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the flags that were left out, so that the defaults of `Sweep` apply."""
    return {name: value for name, value in arguments.items() if value is not None and value != ()}
