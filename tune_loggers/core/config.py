"""A config as plain data, and a quick way to tell whether another one is the same."""

from __future__ import annotations

import json
from functools import cached_property
from typing import Any

from tune_loggers.core.json_text import to_json, to_params_json
from tune_loggers.core.problems import ignoring
from tune_loggers.core.values import ADDRESS, Simplifier


class Config:
    """A copy of a config as it was at one moment."""

    def __init__(self, given: Any) -> None:
        simplifier = Simplifier()
        plain = simplifier.plain({} if given is None else given)
        self.plain: dict[str, Any] = plain if isinstance(plain, dict) else {"value": plain}
        #: What had to be left out or renamed.
        self.notes = [f"In the config: {note}" for note in simplifier.notes]
        # A config with notes is beyond a limit, and spelling it out might never end.
        self._fingerprint = None if self.notes else _fingerprint(given)

    @cached_property
    def json(self) -> bytes:
        return to_json(self.plain)

    def is_like(self, other: Config) -> bool:
        """Whether the two agree, whatever the order of their keys and the addresses in their descriptions."""
        own, others = (ADDRESS.sub("", to_params_json(config.plain).decode()) for config in (self, other))
        return own == others

    def matches(self, given: Any) -> bool:
        """Whether ``given`` holds the same now. It is read afresh, since a dict may be changed in place."""
        return self._fingerprint is not None and _fingerprint(given) == self._fingerprint


def _other(value: Any) -> Any:
    if isinstance(value, type):
        return value.__name__
    plain = Simplifier().plain(value)
    return plain.tobytes().hex() + str(plain.shape) + plain.dtype.str if hasattr(plain, "dtype") else plain


_encode = json.JSONEncoder(default=_other).encode


def _fingerprint(given: Any) -> str | None:
    with ignoring(Exception):  # such as for a key that JSON cannot spell
        return _encode(given)
    return None
