"""Names for people: of trials, of configs, and of the metric that someone may have meant."""

from __future__ import annotations

import difflib
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from tune_loggers.core.columns import CONFIG_PREFIX, is_metric
from tune_loggers.core.names import AXIS_KEYS, NOT_PLOTTED
from tune_loggers.core.options import Globs, TagFilter, as_globs, suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, escape_controls, figure, in_words
from tune_loggers.core.values import grouped
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.statuses import STATUSES, TrialInfo

_SYNONYMS = {"reward": "return", "rewards": "return", "returns": "return", "acc": "accuracy", "length": "len"}
_TIMING = re.compile(r"time|perf|throughput|_ms\b|duration")
_HEADLINES = {"return", "loss", "accuracy", "score", "error"}

#: The curves of a trial's samples, by field, with their titles.
USAGE = {"memory_bytes": "memory", "cpu_percent": "CPU", "gpu_memory_bytes": "GPU memory", "gpu_percent": "GPU"}


def label(config: FlatConfig, keys: Sequence[str]) -> str:
    """These keys of a config, with their values, as one line.

    >>> label({"config/lr": 0.012345678, "config/net": "big"}, ["config/lr", "config/net"])
    'lr=0.0123457, net=big'
    """
    pairs = (f"{key.removeprefix(CONFIG_PREFIX)}={figure(config[key])}" for key in keys if key in config)
    return escape_controls(", ".join(pairs))


def domain_text(domain: dict[str, Any]) -> str:
    """How one key was searched, in words.

    >>> domain_text({"kind": "loguniform", "low": 1e-4, "high": 0.1})
    'loguniform 0.0001 to 0.1'
    """
    if "values" in domain:
        return f"{domain['kind']} of {', '.join(map(figure, domain['values']))}"
    bounds = f" {figure(domain['low'])} to {figure(domain['high'])}" if "low" in domain else ""
    steps = f" in steps of {figure(domain['q'])}" if domain.get("q") else ""
    return f"{'log' if domain.get('log') else ''}{domain['kind']}{bounds}{steps}"


def status_counts(trials: Iterable[TrialInfo], marks: Mapping[TrialInfo, str] | None = None) -> str:
    """Such as "5 finished (of which 4 stopped early), 3 failed". A trial has at most one of the ``marks``."""
    parts, by_status = [], grouped(trials, lambda trial: trial.status)
    for status in filter(by_status.get, dict.fromkeys([*STATUSES, *by_status])):
        counts = Counter(mark for trial in by_status[status] if (mark := (marks or {}).get(trial)))
        marked = in_words([f"{count:,} {mark}" for mark, count in sorted(counts.items())])
        parts.append(f"{len(by_status[status]):,} {status}" + (f" (of which {marked})" if marked else ""))
    return ", ".join(parts)


def totals(trials: Sequence[TrialInfo], marks: Mapping[TrialInfo, str] | None = None) -> str:
    return f"{counted(len(trials), 'trial')}: {status_counts(trials, marks) or 'none yet'}"


def short_names(trials: Sequence[TrialInfo]) -> dict[str, str]:
    """A short name for each full name. Ray's long directory names become trial ids, where those are distinct."""
    short = {}
    for trial in trials:
        above, own = posixpath.split(trial.name)
        short[trial.name] = posixpath.join(above, trial.trial_id if trial.trial_id and trial.trial_id in own else own)
    if len({posixpath.dirname(name) for name in short}) == 1:  # One sweep need not be named in every row.
        short = {name: posixpath.basename(text) for name, text in short.items()}
    uses = Counter(short.values())
    return {name: text if uses[text] == 1 else name for name, text in short.items()}


def is_shown_as(trial: TrialInfo, name: str) -> bool:
    """Whether some table may show this name for the trial, or for the row that combines it with its other seeds."""
    if name in names_of(trial):
        return True
    parts = name.removeprefix(f"{trial.sweep}: ").removesuffix(f" ({trial.part})").split(", ")
    return "=" in name and set(parts) <= set(label(trial.first_config, list(trial.first_config)).split(", "))


def names_of(trial: TrialInfo) -> list[str]:
    """Its path below the one that was given, its directory and its id, and the short forms of `short_names`."""
    own = [posixpath.basename(str(trial.folder)), *filter(None, [trial.trial_id])]
    in_a_sweep = [posixpath.join(above, own[-1]) for above in (posixpath.dirname(trial.name), trial.sweep)]
    return list(dict.fromkeys([trial.name, *own, *in_a_sweep]))


def _words(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower())]


def is_bookkeeping(name: str) -> bool:
    """Whether a column is a counter or a timer, and so says nothing about how well the trial did."""
    return name in NOT_PLOTTED or name in AXIS_KEYS or bool(_TIMING.search(name))


def prominence(name: str) -> tuple[Any, ...]:
    """A sort key that puts first the metrics that people usually look for, and timers last."""
    words = _words(name)
    return is_bookkeeping(name), not _HEADLINES & set(words), name.count("/"), "mean" not in words


def metric_suggestion(wrong: str, names: Iterable[str]) -> str:
    """A sentence, with a leading space, that names what may have been meant.

    >>> metric_suggestion("reward", ["timers/reward_timer", "env_runners/episode_return_mean", "loss"])
    " Did you mean 'env_runners/episode_return_mean' or 'timers/reward_timer'?"
    """
    metrics, wanted = sorted(filter(is_metric, names)), _words(wrong)

    def has_the_words(name: str) -> bool:
        return all(difflib.get_close_matches(word, _words(name), 1, 0.75) for word in wanted)

    alike = set(difflib.get_close_matches(wrong, metrics, cutoff=0.85))
    near = [name for name in metrics if name in alike or (wanted and has_the_words(name))]
    near.sort(key=lambda name: (name not in alike, *prominence(name), len(name)))
    if near:
        return f" Did you mean {' or '.join(map(repr, near[:3]))}?"
    return suggestion(wrong, [name for name in metrics if not is_bookkeeping(name)] or metrics)


def warn_of_unmatched(globs: Globs, found: Collection[str], noun: str, logged: Iterable[str] = ()) -> None:
    """Warn of each glob that matches none of the names that were ``found``."""
    for pattern in as_globs("include", globs) or ():
        if not any(map(TagFilter(pattern, None), found)):
            log.warning("No %s matches %r.%s", noun, pattern, metric_suggestion(pattern, logged or found))
