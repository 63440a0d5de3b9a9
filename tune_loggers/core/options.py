"""The keyword options of every logger, callback and creator."""

from __future__ import annotations

import difflib
import fnmatch
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any, Literal, TypedDict

from tune_loggers.core.values import valid_text

Globs = str | Iterable[str] | None


class OptionKeywords(TypedDict, total=False):
    """The types of ``**options``; `Options` has their defaults and checks."""

    prefix: str
    step_key: str | None
    include: Globs
    exclude: Globs
    hparams: bool
    legacy_scalars: bool
    backend: Literal["native", "tensorflow"]
    escape_formulas: bool
    strict: bool
    upload_every: float
    arrays: Literal["auto", "inline", "files"]
    mask_secrets: bool
    system_every: float | None


class Options:
    """Checked options, each an attribute. A misspelt or invalid one raises here.

    ``wants(tag)`` tells whether a flat tag passes ``include`` and ``exclude``.
    """

    prefix = ""
    step_key: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] | None = None
    hparams = True
    legacy_scalars = False
    backend = "native"
    escape_formulas = True
    strict = False
    upload_every: float = 10
    arrays = "auto"
    mask_secrets = True
    system_every: float | None = 10

    def __init__(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            if name not in OptionKeywords.__annotations__:
                raise TypeError(f"Unknown option {name!r}.{suggestion(name, OptionKeywords.__annotations__)}")
            kind = str if name == "step_key" and value is not None else type(getattr(Options, name))
            if kind in (str, bool) and not isinstance(value, kind):
                raise TypeError(f"Option {name!r} must be a {kind.__name__}, not {value!r}.")
            setattr(self, name, value)
        self.prefix = self.prefix.rstrip("/")
        self.include = as_globs("include", self.include)
        self.exclude = as_globs("exclude", self.exclude)
        self.upload_every = checked_period(self.upload_every)
        if self.system_every is not None:
            self.system_every = checked_period(self.system_every, "system_every")
        if self.arrays not in ("auto", "inline", "files"):
            raise ValueError(f"Option 'arrays' must be 'auto', 'inline' or 'files', not {self.arrays!r}.")
        if self.step_key == "":
            raise ValueError("Option 'step_key' is empty; give a flat key, or None for the automatic axis.")
        if self.backend not in ("native", "tensorflow"):
            raise ValueError(f"Option 'backend' must be 'native' or 'tensorflow', not {self.backend!r}.")
        if self.backend == "tensorflow" and find_spec("tensorflow") is None:
            raise ImportError("backend='tensorflow' needs TensorFlow: install the 'tensorflow' extra.")
        self.wants = TagFilter(self.include, self.exclude)

    def keywords(self) -> Any:
        """These options as keywords for another logger."""
        return {name: getattr(self, name) for name in OptionKeywords.__annotations__}


class TagFilter:
    """Tells whether a flat tag passes ``include`` and ``exclude``.

    >>> wants = TagFilter(["eval/*", "loss"], ["*/timers/*"])
    >>> wants("loss"), wants("eval/a/b"), wants("eval/timers/x"), wants("lr")
    (True, True, False, False)
    """

    def __init__(self, include: Globs, exclude: Globs) -> None:
        self._include = _compile(as_globs("include", include))
        self._exclude = _compile(as_globs("exclude", exclude))

    def __call__(self, tag: str) -> bool:
        if self._include and not self._include.match(tag):
            return False
        return not (self._exclude and self._exclude.match(tag))


def as_globs(name: str, value: Globs) -> tuple[str, ...] | None:
    """One pattern or several, as a tuple."""
    if value is None:
        return None
    patterns = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"Option {name!r} must be a glob pattern or a list of them, not {value!r}.")
    return patterns


def checked_period(seconds: Any, name: str = "upload_every") -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not 0 < float(seconds) < math.inf:
        raise ValueError(f"Option {name!r} must be a number of seconds above 0, not {seconds!r}.")
    return float(seconds)


def checked_tags(tags: Iterable[str]) -> list[str]:
    """One tag or several, as a list."""
    return [valid_text(str(tag)) for tag in ([tags] if isinstance(tags, str) else tags)]


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names what may have been meant."""
    names = sorted(known)
    near = difflib.get_close_matches(wrong, names) + [name for name in names if wrong in name]
    if near:
        return f" Did you mean {' or '.join(map(repr, list(dict.fromkeys(near))[:3]))}?"
    if not names:
        return ""
    return f" Choose from {', '.join(map(repr, names[:10]))}{', ...' if len(names) > 10 else '.'}"


def _compile(patterns: tuple[str, ...] | None) -> re.Pattern[str] | None:
    if patterns is None:
        return None
    # A tag also matches its own spelling, even if that holds brackets.
    choices = [f"{fnmatch.translate(pattern)}|{re.escape(pattern)}\\Z" for pattern in patterns]
    return re.compile("|".join(choices) or "(?!)")
