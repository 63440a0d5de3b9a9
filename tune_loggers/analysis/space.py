"""A sweep's search space as its logs have it, and as Python source for the next sweep."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tune_loggers.analysis.importance import is_log_scaled, is_numeric
from tune_loggers.analysis.seeds import identity, is_seed, sort_key
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.text import listed
from tune_loggers.reading.statuses import TrialInfo

#: As the run record has it: a ``kind``, and ``low`` and ``high`` or ``values``.
Domain = dict[str, Any]

_MAX_CHOICES = 8
#: A config with more settings than this, such as RLlib's, is shown without those that all trials share.
MAX_SETTINGS_SHOWN = 60
#: What `setting_at` gives for a key that a config lacks.
ABSENT = object()


class SearchSpace(NamedTuple):
    #: By flat key.
    domains: dict[str, Domain]
    #: A nested config that has those keys, and the fixed ones with the first trial's values.
    config: dict[str, Any]
    #: Where it may differ from the original.
    caveats: list[str]


def search_space_of(trials: Sequence[TrialInfo], repeats: set[str]) -> SearchSpace:
    """The union of the recorded spaces, and whatever else varies. ``repeats`` are the columns combined over."""
    spaces = dict.fromkeys(json.dumps(space) for trial in trials if (space := trial.record.search_space))
    recorded: dict[str, Domain] = {}
    for text in spaces:
        recorded |= {key: _union(recorded.get(key, own), own) for key, own in json.loads(text).items()}
    configs = [config for trial in trials if (config := trial.nested_config)]
    # A searcher may have had a space that was not recorded.
    others = [key for key in varying_leaves(configs) if not any(overlap(key, known) for known in recorded)]
    domains, inferred, own_texts = {}, [], []
    for key in [*recorded, *others]:
        values = [value for config in configs if (value := setting_at(config, key)) is not ABSENT]
        # A searcher cannot take a grid, so a seed that each trial drew for itself stays drawn.
        is_drawn = len(values) > _MAX_CHOICES and len(set(map(comparable, values))) == len(values)
        is_listed = (is_seed(CONFIG_PREFIX + key) or CONFIG_PREFIX + key in repeats) and not is_drawn
        if recorded.get(key, {"kind": "other"})["kind"] != "other":
            domains[key] = recorded[key]
        elif is_drawn and all(isinstance(one, str) for one in values):
            own_texts.append(key)  # Such as an output directory, which the next sweep must not write into.
        elif domain := _domain_of(values, is_listed):
            domains[key] = domain
            inferred.append(key)
    choices = [key for key in inferred if "values" in domains[key]]
    combinations = {tuple(identity(comparable(setting_at(config, key))) for key in choices) for config in configs}
    if len(domains) == len(choices) and len(combinations) == math.prod(len(domains[key]["values"]) for key in choices):
        domains |= {key: domains[key] | {"kind": "grid"} for key in choices}
    config = _merged(configs, lambda key: key not in (*own_texts, "__trial_index__"))
    # JSON cannot hold the values of these keys, such as classes and tuples.
    inexact = list({str(key): 0 for one in trials[0].record.described("inexact_keys") for key in one["inexact_keys"]})
    config = with_values(config, dict.fromkeys(key for key in domains if setting_at(config, key) is ABSENT))
    caveats = []
    if domains and len(list(leaves(config))) > MAX_SETTINGS_SHOWN:
        config = _merged([config], lambda key: any(overlap(key, searched) for searched in domains))
        inexact = [key for key in inexact if key in domains]
        caveats.append(
            "This has only what was searched. Merge it into your own config; "
            "for RLlib, that is config.update_from_dict(param_space)."
        )
    elif not recorded and any(isinstance(setting_at(config, key), str) for key in leaves(config)):
        caveats.append("A class or a function in the config is only its name here.")
    doubts = {
        "No file says how these were sampled, so that is inferred from the trials' values": inferred,
        "These are left out, since every trial had a different text": own_texts,
        "Put these back by hand, since the logs have only their names or plain forms": inexact,
    }
    caveats[:0] = [f"{doubt}: {listed(keys)}." for doubt, keys in doubts.items() if keys]
    return SearchSpace(domains, config, caveats)


def _union(one: Domain, other: Domain) -> Domain:
    if "values" in one and "values" in other:
        values = {identity(comparable(value)): value for value in [*one["values"], *other["values"]]}
        return one | {"values": list(values.values())}
    if "low" in one and one["kind"] == other["kind"]:
        return one | {"low": min(one["low"], other["low"]), "high": max(one["high"], other["high"])}
    return {"kind": "other"}


def excludes_high(domain: Domain) -> bool:
    """Tune's ``randint`` never gives its upper bound, but ``qrandint`` does."""
    return bool(domain["kind"] == "randint" and domain.get("q", 1) == 1)


def overlap(key: str, other: str) -> bool:
    """Whether one flat key is the other, or a part of it."""
    return f"{key}/".startswith(f"{other}/") or other.startswith(f"{key}/")


def _domain_of(values: Sequence[Any], is_listed: bool) -> Domain | None:
    distinct = {identity(comparable(value)): value for value in values}
    if len(distinct) < 2:
        return None
    is_range = is_numeric(values) and all(value is not None and math.isfinite(value) for value in values)
    if is_listed or not is_range or len(distinct) <= min(_MAX_CHOICES, len(values) / 2):
        ordered = sorted(distinct.values(), key=lambda value: sort_key(comparable(value)))
        return {"kind": "grid" if is_listed else "choice", "values": ordered}
    if all(type(value) is int for value in values):
        return {"kind": "randint", "low": min(values), "high": max(values) + 1, "log": is_log_scaled(values)}
    return {"kind": "loguniform" if is_log_scaled(values) else "uniform", "low": min(values), "high": max(values)}


def leaves(config: dict[str, Any], above: str = "") -> Iterator[str]:
    for name, value in config.items():
        yield from leaves(value, f"{above}{name}/") if isinstance(value, dict) and value else [above + name]


def varying_leaves(configs: Sequence[dict[str, Any]]) -> list[str]:
    """The flat keys whose values are not the same in all these nested configs."""
    keys = dict.fromkeys(key for config in configs for key in leaves(config))
    return [key for key in keys if len({identity(comparable(setting_at(config, key))) for config in configs}) > 1]


def with_values(config: dict[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a nested config in which these flat keys are set."""
    config = dict(config)
    for key, value in values.items():
        name, _, rest = key.partition("/")
        if key in config or not rest:
            config[key] = value
        else:
            config[name] = with_values(config[name] if isinstance(config.get(name), dict) else {}, {rest: value})
    return config


def setting_at(value: Any, key: str) -> Any:
    """A nested config's value at a flat key such as ``model/width``. A name may itself contain a slash."""
    items = {str(at): item for at, item in enumerate(value)} if isinstance(value, list) else value
    if not isinstance(items, dict):
        return ABSENT
    if key in items:
        return items[key]
    for slash in (at for at, character in enumerate(key) if character == "/" and key[:at] in items):
        if (found := setting_at(items[key[:slash]], key[slash + 1 :])) is not ABSENT:
            return found
    return ABSENT


def comparable(value: Any) -> Any:
    return None if value is ABSENT else json.dumps(value, sort_keys=True) if isinstance(value, (dict, list)) else value


def _merged(configs: Sequence[dict[str, Any]], keeps: Callable[[str], bool], above: str = "") -> dict[str, Any]:
    """One config with the flat keys of all that it ``keeps``. Each has its value from the first config that has it."""
    merged = {}
    for name in dict.fromkeys(name for config in configs for name in config if keeps(above + name)):
        values = [config[name] for config in configs if name in config]
        inner = [value for value in values if isinstance(value, dict)]
        merged[name] = _merged(inner, keeps, f"{above}{name}/") if isinstance(values[0], dict) else values[0]
    return merged


def param_space_source(space: dict[str, Domain], config: dict[str, Any]) -> str:
    """A Python expression for Tune's ``param_space``. Users' keys and values go into it only as literals."""

    def source(value: Any, key: str | None, indent: str) -> str:
        if key in space:
            return _domain_source(space[key])
        if not (value and isinstance(value, (dict, list))):
            return _literal(value)
        above = "" if key is None else f"{key}/"
        if isinstance(value, list):
            return f"[{', '.join(source(item, f'{above}{at}', indent) for at, item in enumerate(value))}]"
        inner = indent + "    "
        items = (f"{inner}{name!r}: {source(item, above + name, inner)},\n" for name, item in value.items())
        return f"{{\n{''.join(items)}{indent}}}"

    return source(config, None, "")


def _domain_source(domain: Domain) -> str:
    if "values" in domain:
        return f"tune.{'grid_search' if domain['kind'] == 'grid' else 'choice'}({_literal(domain['values'])})"
    kind = domain["kind"] if domain["kind"] in ("uniform", "loguniform") else "randint"
    name = ("q" if domain.get("q") else "") + ("log" if domain.get("log") else "") + kind
    return f"tune.{name}({', '.join(_literal(domain[field]) for field in ('low', 'high', 'q') if field in domain)})"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name!r}: {_literal(item)}' for name, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
