"""Tune's search space as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ray.tune.search import sample

from tune_loggers.core.values import Simplifier


def described_space(config: Any) -> dict[str, Any]:
    """What is searched, by flat key. ``docs/formats.md`` lists the kinds."""
    return dict(Simplifier().plain(dict(_searched(config, ""))))


def inexact_keys(value: Any, key: str = "") -> Iterator[str]:
    """The flat keys whose values the logs cannot give back as they were."""
    if isinstance(value, dict) and list(value) != ["grid_search"] and all(type(name) is str for name in value):
        for name, item in value.items():
            yield from inexact_keys(item, f"{key}/{name}" if key else name)
    elif not _is_plain(value):
        yield key


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(type(name) is str and _is_plain(item) for name, item in value.items())
    if isinstance(value, (list, sample.Categorical)):
        return all(map(_is_plain, value if isinstance(value, list) else value.categories))
    return value is None or isinstance(value, (str, int, float, sample.Domain))


def _searched(value: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and list(value) == ["grid_search"]:
        yield key, _one_of("grid", value["grid_search"])
    elif isinstance(value, sample.Categorical):
        yield key, _one_of("choice", value.categories)
    elif isinstance(value, sample.Domain):
        yield key, _range(value)
    elif isinstance(value, (dict, list, tuple)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _searched(item, f"{key}/{name}" if key else str(name))


def _one_of(kind: str, values: Any) -> dict[str, Any]:
    is_nested = any(_searched(list(values), "values"))
    return {"kind": "other"} if is_nested else {"kind": kind, "values": list(values)}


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
