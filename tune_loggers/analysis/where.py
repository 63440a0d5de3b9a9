"""Choose trials by conditions such as ``lr<0.01``, ``status=finished`` or ``loss<1``. Nothing is evaluated."""

from __future__ import annotations

import fnmatch
import json
import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tune_loggers.analysis.names import is_bookkeeping, is_shown_as, names_of
from tune_loggers.analysis.scores import TrialScore, has_diverged
from tune_loggers.core.columns import (
    CONFIG_PREFIX,
    STEP,
    floats_of,
    has_column,
    is_metric,
    last_values,
    numeric_metrics,
)
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.text import counted, listed
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.statuses import STATUSES, TrialInfo
from tune_loggers.reading.trial import Trial

Where = str | Iterable[str] | None

_CONDITION = re.compile(r"\s*([^=!<>]*[^=!<>\s])\s*(==|!=|<=|>=|=|<|>)(?![=<>])\s*(.*?)\s*", re.DOTALL)
_JOINED = re.compile(r"(\s(and|or)\s|&&|\|\||,)\s*[\w/.]+\s*[=!<>]")
# A quote inside a word is an apostrophe.
_QUOTED = re.compile(r"""(?<!\w)("[^"]*"|'[^']*')""")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_OWN_KEYS = ("status", "tag", "sweep", "trial")
# A config key or a metric of the same name takes precedence over these.
FACTS = (STEP, "results", "missing_results", "stopped_early", "diverged", "rank", "seconds", "excluded")
_FLAGS = ("diverged", "stopped_early", "excluded")
_SCORE_FACTS = ("best", "last")
_MAX_ELEMENTS = 16


class Filter:
    """Keeps the trials that meet every condition. `check` tells afterwards whether the conditions made sense."""

    def __init__(self, where: Where, mask_secrets: bool) -> None:
        self.texts = [where] if isinstance(where, str) else list(where or ())
        if isinstance(where, dict) or not all(isinstance(text, str) for text in self.texts):
            raise TypeError(f"'where' must be a condition such as 'lr<0.01', or a list of them, not {where!r}.")
        self._conditions = list(map(_Condition, self.texts))
        masked = [one.key for one in self._conditions if one.names_a_credential and one.key != "trial"]
        for key in masked if mask_secrets else ():
            raise ValueError(f"{key!r} is masked as a credential, so it can be compared only with --no-mask-secrets.")
        self._keys = {condition.key for condition in self._conditions}
        self._has_scores = False
        self._config_keys: set[str] = set()
        self._changed: set[str] = set()
        self._diverged_metrics: set[str] = set()
        self._trials: set[str] = set()
        self._has_kept = False

    @property
    def _facts(self) -> tuple[str, ...]:
        return FACTS + _SCORE_FACTS if self._has_scores else FACTS

    def needs(self, name: str, has_metric: bool) -> bool:
        """Whether a condition may be about this column or flag. With no metric, ``diverged`` is about every column."""
        return name in self._keys or ("diverged" in self._keys and not has_metric and name not in FACTS)

    def __call__(self, info: TrialInfo, trial: Trial | None, score: TrialScore | None) -> bool:
        if not self._conditions:
            return True
        self._has_scores, config = score is not None, with_elements(info.config)
        self._config_keys.update(config)
        self._trials.add(info.name)
        for key in (condition.config_key for condition in self._conditions):
            if repr(info.config.get(key)) != repr(info.first_config.get(key)):
                self._changed.add(key)
        # No short circuit: each condition must see every trial, to know which of its choices matched none.
        verdicts = [one.holds(self._values(one, info, config, trial, score)) for one in self._conditions]
        self._has_kept |= all(verdicts)
        return all(verdicts)

    def _values(
        self, condition: _Condition, info: TrialInfo, config: FlatConfig, trial: Trial | None, score: TrialScore | None
    ) -> list[Any]:
        key = condition.key
        if key in _OWN_KEYS:
            own: dict[str, list[Any]] = {"status": [info.status], "tag": info.tags, "sweep": [info.sweep]}
            if key in own:
                return own[key]
            return names_of(info) + [one for one in condition.choices if is_shown_as(info, one)]
        if condition.config_key in self._config_keys:
            return [config.get(condition.config_key)]
        if trial and is_metric(key) and has_column(trial.table, key):
            return [last_values(trial.table, [key]).get(key)]
        if score and key in score.curves and score.curves[key].values.size:
            return [score.curves[key].values[-1].item()]
        if key == "diverged" and score is None:
            return [bool(trial and self._has_any_diverged(trial))]
        return [getattr(score if key in (*_SCORE_FACTS, "diverged") else info, key) if key in self._facts else None]

    def _has_any_diverged(self, trial: Trial) -> bool:
        names = [name for name in numeric_metrics(trial.table) if not is_bookkeeping(name)]
        diverged = [name for name in names if has_diverged(floats_of(trial.table[name].drop_null()), None)]
        self._diverged_metrics.update(diverged)
        return bool(diverged)

    def check(self, columns: Iterable[str]) -> None:
        """Raise for an unknown key, and warn of likely mistakes. ``columns`` are all that the trials have logged."""
        others = {*_OWN_KEYS, *self._facts, *filter(is_metric, columns)}
        for condition in self._conditions:
            if condition.key not in others and condition.config_key not in self._config_keys:
                key, *known = (key.removeprefix(CONFIG_PREFIX) for key in (condition.key, *self._config_keys, *others))
                raise ValueError(f"No trial has the config key or metric {key!r}.{suggestion(key, known)}")
        for key in sorted(self._changed):
            log.warning("%s changed during some trials; --where goes by its latest value.", key)
        if names := listed(sorted(self._diverged_metrics)):
            log.info("With no --metric, 'diverged' is about any metric: here %s.", names)
        for condition in self._conditions:
            if condition.text_met is not None:
                log.warning("%s leaves out trials whose value is text, such as %r.", condition.text, condition.text_met)
        for condition in self._conditions if self._has_kept else ():
            for choice in condition.unmatched:
                log.warning("In %s, %r matches no trial.", condition.text, choice)

    def none_left(self) -> str:
        trials = counted(len(self._trials), "trial")
        return f"No trial has {' and '.join(self.texts)}: the filter left none of {trials}."


class _Condition:
    def __init__(self, text: str) -> None:
        parts = _CONDITION.fullmatch(text)
        if not parts:
            raise ValueError(f"Cannot read the condition {text!r}: write KEY=VALUE, or use != < <= > or >=.")
        self.text, (key, self._sign, value) = text, parts.groups()
        self.key: str = key
        self.names_a_credential = Secrets().masked_config(value, key) != value
        self.config_key = key if key.startswith(CONFIG_PREFIX) else CONFIG_PREFIX + key
        # The name of a trial often holds its config, as in "train_0_lr=0.1,seed=2".
        is_one_name = key == "trial" and "=" in value and value[0] not in "'\""
        if _JOINED.search(_without_quoted(value)) and not is_one_name:
            raise ValueError(f"{text!r} looks like several conditions: repeat --where, or put the value in quotes.")
        self.choices = [value] if is_one_name else _choices(value)
        #: The choices that no trial has had so far. A status or a flag need not occur.
        self.unmatched = [] if self._sign in _ORDERS or key in ("status", *_FLAGS) else self.choices
        #: An example of a text value that ``<`` or ``>`` was applied to, as when YAML has read 1e-3 as text.
        self.text_met: str | None = None
        self._bound = _parsed(value)
        if self._sign in _ORDERS and (key in _OWN_KEYS or not _is_number(self._bound)):
            raise ValueError(f"In {text!r}, {self._sign} needs a numeric key on its left and a number on its right.")
        for status in self.choices if key == "status" else ():
            if not fnmatch.filter(STATUSES, status):
                raise ValueError(f"There is no status {status!r}. Choose from {', '.join(STATUSES)}.")

    def holds(self, values: list[Any]) -> bool:
        """Whether any of a trial's values meets the condition. There are several only for tags and names."""
        if self._sign in _ORDERS:
            if isinstance(values[0], str):
                self.text_met = values[0]
            return _is_number(values[0]) and bool(_ORDERS[self._sign](values[0], self._bound))
        matched = {choice for choice in self.choices if any(_is(value, choice) for value in values)}
        self.unmatched = [choice for choice in self.unmatched if choice not in matched]
        return bool(matched) != (self._sign == "!=")


def with_elements(config: FlatConfig) -> FlatConfig:
    """The config with a further key for each element of its short lists. A list is JSON text in a flat config.

    >>> with_elements({"config/layers": "[64,32]"})
    {'config/layers': '[64,32]', 'config/layers/0': 64, 'config/layers/1': 32}
    """
    whole = dict(config)

    def add(key: str, value: Any) -> None:
        is_nested = isinstance(value, (list, dict))
        whole.setdefault(key, json.dumps(value, separators=(",", ":")) if is_nested else value)
        if is_nested and len(value) <= _MAX_ELEMENTS:
            for name, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{key}/{name}", item)

    for key, value in config.items():
        if isinstance(value, str) and value.startswith("["):
            add(key, _parsed(value))
    return whole


def _without_quoted(text: str) -> str:
    """The text with whatever is in quotes blanked out. Its length stays, so positions still hold."""
    return _QUOTED.sub(lambda quoted: '"' * len(quoted[0]), text)


def _choices(text: str) -> list[str]:
    """Split at the commas outside quotes and brackets, and without the quotes."""
    choices, start, depth = [], 0, 0
    for at, character in enumerate(_without_quoted(text)):
        depth = max(depth + (character in "[({") - (character in "])}"), 0)
        if character == "," and not depth:
            choices.append(text[start:at].strip())
            start = at + 1
    choices.append(text[start:].strip())
    return [choice[1:-1] if len(choice) > 1 and choice[0] == choice[-1] in "'\"" else choice for choice in choices]


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _parsed(text: str) -> Any:
    for parse in (int, float, json.loads):
        with suppress(ValueError, RecursionError):
            return parse(text)
    return _WORDS.get(text.lower(), text)


def _is(value: Any, text: str) -> bool:
    """Whether a value is the one that someone typed."""
    wanted = _parsed(text)
    if isinstance(value, str):
        if isinstance(wanted, list):  # Lists are JSON text, whose spaces may differ.
            return bool(_parsed(value) == wanted)
        return value == text or fnmatch.fnmatchcase(value, text)
    if _is_number(value):
        # A number of five or six digits may have been copied from a verdict or a table, which round to six.
        may_be_rounded = type(value) is type(wanted) is float and value % 1 and float(f"{wanted:.4g}") != wanted
        shown = float(f"{value:g}") if may_be_rounded else value
        return _is_number(wanted) and (wanted in (value, shown) or repr(value) == repr(wanted))  # The last is for NaN.
    return value is wanted
