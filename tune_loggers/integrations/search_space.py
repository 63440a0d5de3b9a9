"""A ``param_space`` as Tune has it: what it searches, and which of its values gave a logged config."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from typing import Any

from ray.tune.search import sample

from tune_loggers.core.json_text import to_json
from tune_loggers.core.problems import ignoring
from tune_loggers.core.secrets import MASK
from tune_loggers.core.values import ADDRESS, Simplifier
from tune_loggers.integrations.ray_private import without_placeholders


def described_space(config: Any) -> dict[str, Any]:
    """What is searched, by flat key. ``docs/formats.md`` lists the kinds."""
    return dict(Simplifier().plain(dict(_searched(config, ""))))


def inexact_keys(value: Any, key: str = "") -> Iterator[str]:
    """The flat keys whose values the logs cannot give back as they were."""
    if isinstance(value, dict) and not _is_grid(value) and all(type(name) is str for name in value):
        for name, item in value.items():
            yield from inexact_keys(item, f"{key}/{name}" if key else name)
    elif not _is_plain(value):
        yield key


def _is_grid(value: Any) -> bool:
    return isinstance(value, dict) and list(value) == ["grid_search"]


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(type(name) is str and _is_plain(item) for name, item in value.items())
    if isinstance(value, (list, sample.Categorical)):
        return all(map(_is_plain, value if isinstance(value, list) else value.categories))
    return value is None or isinstance(value, (str, int, float, sample.Domain))


def _searched(value: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if (options := _options(value)) is not None:
        kind = "grid" if _is_grid(value) else "choice"
        is_nested = any(_searched(list(options), "values"))
        yield key, {"kind": "other"} if is_nested else {"kind": kind, "values": list(options)}
    elif isinstance(value, sample.Domain):
        yield key, _range(value)
    elif isinstance(value, (dict, list, tuple)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _searched(item, f"{key}/{name}" if key else str(name))


def _range(domain: Any) -> dict[str, Any]:
    sampler: Any = domain.get_sampler()
    fields = {}
    if isinstance(sampler, sample.Quantized):
        sampler, fields = sampler.sampler, {"q": sampler.q}
    is_log = isinstance(sampler, sample.LogUniform)
    if not (hasattr(domain, "lower") and (is_log or isinstance(sampler, sample.Uniform))):
        return {"kind": "other"}
    bounds = {"low": domain.lower, "high": domain.upper}
    if isinstance(domain, sample.Integer):
        return {"kind": "randint", **bounds, **fields, **({"log": True} if is_log else {})}
    return {"kind": "loguniform" if is_log else "uniform", **bounds, **fields}


def _options(value: Any) -> list[Any] | None:
    """The options of a grid or a choice, or None for any other value."""
    if _is_grid(value):
        return list(value["grid_search"])
    return value.categories if isinstance(value, sample.Categorical) else None


def has_key(space: dict[str, Any], key: str) -> bool:
    """Whether the space sets this flat key, or something that it is a part of."""
    for name, value in space.items():
        if key == str(name):
            return True
        if key.startswith(f"{name}/"):
            is_nested = isinstance(value, dict) and _options(value) is None
            return has_key(value, key.removeprefix(f"{name}/")) if is_nested else True
    return False


def allow_overriding(space: dict[str, Any]) -> None:
    """Tune merges a searcher's dict into a grid of dicts, instead of replacing that. So make such a grid a choice."""
    for name, value in space.items():
        if isinstance(value, dict) and (options := _options(value)) is None:
            allow_overriding(value)
        elif isinstance(value, dict) and any(isinstance(option, dict) for option in options or ()):
            space[name] = sample.Categorical(options or ())


def values_that_give(
    config: dict[str, Any], space: dict[str, Any], left_out: Collection[str], above: str = ""
) -> dict[str, Any]:
    """What a searcher must suggest, so that ``space`` gives the logged ``config`` again. It has only what is searched.

    For a grid or a choice it has the user's original option, since the logs have only the name of, say, a class.
    """
    values = {}
    for name, part in space.items():
        key, logged = f"{above}{name}", config.get(str(name))
        if key in left_out or not any(_searched(without_placeholders(part), key)):
            continue
        if str(name) not in config:
            raise ValueError(f"The param_space searches {key!r}, which the search did not have. Give the search's own.")
        if isinstance(part, dict) and isinstance(logged, dict) and _options(part) is None:
            values[name] = values_that_give(logged, part, left_out, f"{key}/")
        elif not _must_be_sampled_again(without_placeholders(part), logged, config):
            values[name] = _value(part, logged, key)
    return values


def _must_be_sampled_again(part: Any, logged: Any, config: dict[str, Any]) -> bool:
    """Whether it is a ``sample_from`` whose result the logs lack: a credential, or an object that they only name."""
    if not isinstance(part, sample.Function):
        return False
    with ignoring(Exception):  # The function may need more than a logged config has.
        return MASK in str(logged) or (isinstance(logged, str) and not isinstance(part.sample(config=config), str))
    return False


def _value(part: Any, logged: Any, key: str) -> Any:
    """A part of a space with each domain replaced by its logged value."""
    original = without_placeholders(part)
    if (options := _options(part)) is not None:
        fitting = [option for option in options if _could_give(without_placeholders(option), logged)]
        if not fitting or any(option != fitting[0] for option in fitting):
            problem = "several options of the param_space look like that" if fitting else "the param_space lacks that"
            raise ValueError(f"The search's logs have {key}={logged!r}, but {problem}.")
        return _value(fitting[0], logged, key)
    if isinstance(original, sample.Domain):
        return logged
    if isinstance(original, dict):
        return {name: _value(item, logged.get(str(name)), f"{key}/{name}") for name, item in part.items()}
    if type(original) in (list, tuple):
        return type(part)(_value(item, own, key) for item, own in zip(part, logged, strict=True))
    return part


def _could_give(option: Any, logged: Any) -> bool:
    if (options := _options(option)) is not None:
        return any(_could_give(one, logged) for one in options)
    if isinstance(option, sample.Domain) or (isinstance(logged, str) and MASK in logged):
        return True
    if isinstance(option, dict) and isinstance(logged, dict):
        has_same_keys = set(map(str, option)) == set(logged)
        return has_same_keys and all(_could_give(item, logged[str(name)]) for name, item in option.items())
    if isinstance(option, (list, tuple)) and isinstance(logged, list):
        return len(option) == len(logged) and all(map(_could_give, option, logged))
    if isinstance(logged, str) and not _is_plain(option) and ADDRESS.sub("", str(option)) == ADDRESS.sub("", logged):
        return True  # That is how Ray's own logger writes an object.
    plain = json.loads(to_json(Simplifier().plain(option)))
    return bool(plain == logged) and isinstance(plain, bool) == isinstance(logged, bool)
