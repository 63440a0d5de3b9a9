"""Choose trials by conditions such as ``lr<0.01``, ``status=finished`` or ``tag=baseline``. Nothing is evaluated."""

from __future__ import annotations

import fnmatch
import json
import operator
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.reading.statuses import STATUSES, TrialInfo

Where = str | Iterable[str] | None

_CONDITION = re.compile(r"\s*([^=!<>]*[^=!<>\s])\s*(==|!=|<=|>=|=|<|>)(?![=<>])\s*(.*?)\s*", re.DOTALL)
_JOINED = re.compile(r"(\s(and|or)\s|&&|\|\||,)\s*[\w/.]+\s*[=!<>]")
# A quote inside a word is an apostrophe.
_QUOTED = re.compile(r"""(?<!\w)("[^"]*"|'[^']*')""")
_ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_OWN_KEYS = ("status", "tag", "sweep", "trial")


class Filter:
    """Keeps the trials that meet every condition. `check` tells afterwards whether the conditions made sense."""

    def __init__(self, where: Where) -> None:
        texts = [where] if isinstance(where, str) else list(where or ())
        if isinstance(where, dict) or not all(isinstance(text, str) for text in texts):
            raise TypeError(f"'where' must be a condition such as 'lr<0.01', or a list of them, not {where!r}.")
        self._conditions = list(map(_Condition, texts))
        self._keys: set[str] = set()
        self._changed: set[str] = set()
        self._has_kept = False

    def __call__(self, trial: TrialInfo) -> bool:
        if not self._conditions:
            return True
        self._keys.update(trial.config)
        for condition in self._conditions:
            if repr(trial.config.get(condition.key)) != repr(trial.first_config.get(condition.key)):
                self._changed.add(condition.key)
        verdicts = [condition.holds(trial) for condition in self._conditions]  # Each must see every trial.
        is_kept = all(verdicts)
        self._has_kept |= is_kept
        return is_kept

    def check(self, may_be_empty: bool = False) -> None:
        for condition in self._conditions:
            if condition.key not in _OWN_KEYS and condition.key not in self._keys:
                key, *known = (key.removeprefix(CONFIG_PREFIX) for key in (condition.key, *self._keys, *_OWN_KEYS))
                raise ValueError(f"No trial has the config key {key!r}.{suggestion(key, known)}")
        for key in sorted(self._changed):
            log.warning("%s changed during some trials; --where goes by its latest value.", key)
        for condition in self._conditions:
            if condition.text_met is not None:
                log.warning("%s leaves out trials whose value is text, such as %r.", condition.text, condition.text_met)
        if self._conditions and not (self._has_kept or may_be_empty):
            raise ValueError(f"No trial has {' and '.join(condition.text for condition in self._conditions)}.")
        for condition in self._conditions:
            for choice in condition.unmatched:
                log.warning("In %s, %r matches no trial.", condition.text, choice)


class _Condition:
    def __init__(self, text: str) -> None:
        parts = _CONDITION.fullmatch(text)
        if not parts:
            raise ValueError(f"Cannot read the condition {text!r}: write KEY=VALUE, or use != < <= > or >=.")
        self.text, (key, self._sign, value) = text, parts.groups()
        self.key: str = key if key in _OWN_KEYS or key.startswith(CONFIG_PREFIX) else CONFIG_PREFIX + key
        if _JOINED.search(_masked(value)):
            raise ValueError(f"{text!r} looks like several conditions: repeat --where, or put the value in quotes.")
        self._choices = _choices(value)
        #: The choices that no trial has had so far. A status cannot be mistyped, and need not occur.
        self.unmatched = [] if self._sign in _ORDERS or key == "status" else self._choices
        #: Some text that an order comparison has met, as when YAML has read 1e-3 as text.
        self.text_met: str | None = None
        self._bound = _parsed(value)
        if self._sign in _ORDERS and (key in _OWN_KEYS or not _is_number(self._bound)):
            raise ValueError(f"In {text!r}, {self._sign} needs a config key on its left and a number on its right.")
        for status in self._choices if key == "status" else ():
            if not fnmatch.filter(STATUSES, status):
                raise ValueError(f"There is no status {status!r}. Choose from {', '.join(STATUSES)}.")

    def holds(self, trial: TrialInfo) -> bool:
        names = [trial.name, trial.folder.name, trial.trial_id]
        own: dict[str, list[Any]] = {
            "status": [trial.status],
            "tag": trial.tags,
            "sweep": [trial.sweep],
            "trial": names,
        }
        values = own.get(self.key, [trial.config.get(self.key)])
        if self._sign in _ORDERS:
            if isinstance(values[0], str):
                self.text_met = values[0]
            return _is_number(values[0]) and bool(_ORDERS[self._sign](values[0], self._bound))
        matched = {choice for choice in self._choices if any(_is(value, choice) for value in values)}
        self.unmatched = [choice for choice in self.unmatched if choice not in matched]
        return bool(matched) != (self._sign == "!=")


def _masked(text: str) -> str:
    """Of the same length, with whatever is in quotes blanked out."""
    return _QUOTED.sub(lambda quoted: '"' * len(quoted[0]), text)


def _choices(text: str) -> list[str]:
    """Split at the commas outside quotes and brackets, and without the quotes."""
    choices, start, depth = [], 0, 0
    for at, character in enumerate(_masked(text)):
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
        return _is_number(wanted) and (value == wanted or repr(value) == repr(wanted))  # The latter is for NaN.
    return value is wanted
