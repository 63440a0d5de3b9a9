"""Names for people: of trials, of configs, and of the metric that someone may have meant."""

from __future__ import annotations

import difflib
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.columns import CONFIG_PREFIX, is_metric
from tune_loggers.core.names import NOT_PLOTTED, STEP_KEYS
from tune_loggers.core.options import suggestion
from tune_loggers.reading.statuses import STATUSES, Config, TrialInfo

_MAX_NAMED = 5
_SYNONYMS = {"reward": "return", "rewards": "return", "returns": "return", "acc": "accuracy", "length": "len"}
_TIMING = re.compile(r"time|perf|throughput|_ms\b|duration")
_HEADLINES = {"return", "loss", "accuracy", "score", "error"}


def label(config: Config, keys: Sequence[str]) -> str:
    """
    >>> label({"config/lr": 0.012345678, "config/net": "big"}, ["config/lr", "config/net"])
    'lr=0.0123457, net=big'
    """
    pairs = (f"{key.removeprefix(CONFIG_PREFIX)}={figure(config[key])}" for key in keys if key in config)
    return spelt_out(", ".join(pairs))


def figure(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)


def with_precision(value: float, uncertainty: float, digits: int = 2) -> str:
    """Rounded to where the uncertainty has so many digits.

    >>> with_precision(1234.567, 41.2), with_precision(0.912345, 0.0031), with_precision(2.5e-7, 1.2e-8)
    ('1235', '0.9123', '2.50e-07')
    """
    if not (math.isfinite(value) and 0 < uncertainty < math.inf):
        return f"{value:.4g}"
    uncertainty = float(f"{uncertainty:.{digits}g}")
    size = math.floor(math.log10(max(abs(value), uncertainty)))
    decimals = min(digits - 1 - math.floor(math.log10(uncertainty)), 9 - size)
    return f"{value:.{max(decimals, 0)}f}" if -4 <= size < 9 else f"{value:.{decimals + size}e}"


def domain_text(domain: dict[str, Any]) -> str:
    """One key's part of a search space.

    >>> domain_text({"kind": "loguniform", "low": 1e-4, "high": 0.1})
    'loguniform 0.0001 to 0.1'
    """
    if "values" in domain:
        return f"{domain['kind']} of {', '.join(map(figure, domain['values']))}"
    bounds = f" {figure(domain['low'])} to {figure(domain['high'])}" if "low" in domain else ""
    steps = f" in steps of {figure(domain['q'])}" if domain.get("q") else ""
    return f"{'log' if domain.get('log') else ''}{domain['kind']}{bounds}{steps}"


def in_words(parts: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[str]) -> str:
    """The first few."""
    more = len(names) - _MAX_NAMED
    return spelt_out(", ".join(names[:_MAX_NAMED])) + (f" and {more:,} more" if more > 0 else "")


def status_counts(trials: Iterable[TrialInfo]) -> str:
    counts = Counter(trial.status for trial in trials)
    return ", ".join(f"{counts[status]:,} {status}" for status in dict.fromkeys([*STATUSES, *counts]) if counts[status])


def totals(trials: Sequence[TrialInfo]) -> str:
    """Such as "5 trials: 4 finished, 1 failed"."""
    return f"{counted(len(trials), 'trial')}: {status_counts(trials) or 'none yet'}"


def short_names(trials: Sequence[TrialInfo]) -> dict[str, str]:
    """By full name. Ray's long directory names become the trial ids in them, wherever that leaves them distinct."""
    short = {}
    for trial in trials:
        above, own = posixpath.split(trial.name)
        short[trial.name] = posixpath.join(above, trial.trial_id if trial.trial_id and trial.trial_id in own else own)
    if len({posixpath.dirname(name) for name in short}) == 1:  # One sweep need not be named in every row.
        short = {name: posixpath.basename(text) for name, text in short.items()}
    uses = Counter(short.values())
    return {name: text if uses[text] == 1 else name for name, text in short.items()}


def _words(name: str) -> list[str]:
    return [_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower())]


def is_bookkeeping(name: str) -> bool:
    """Whether a column tells how the run went along, rather than how well it did."""
    return name in NOT_PLOTTED or name in STEP_KEYS or bool(_TIMING.search(name))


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
