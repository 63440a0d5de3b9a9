"""A config as plain data, and a quick way to tell whether another one is the same."""

from __future__ import annotations

import io
import pickle
from functools import cached_property
from types import FunctionType
from typing import Any

from tune_loggers.core.json_text import to_json, to_params_json
from tune_loggers.core.problems import pass_on_signals
from tune_loggers.core.values import ADDRESS, Simplifier

_NAMED = (type, FunctionType)


class Config:
    """A copy of a config as it was at one moment. Only one that ``is_watched`` ever `matches` another."""

    def __init__(self, given: Any, is_watched: bool = False) -> None:
        simplifier = Simplifier()
        plain = simplifier.plain({} if given is None else given)
        self.plain: dict[str, Any] = plain if isinstance(plain, dict) else {"value": plain}
        #: What had to be left out or renamed.
        self.notes = [f"In the config: {note}" for note in simplifier.notes]
        # One with notes is beyond a limit, and spelling it out might never end.
        self._fingerprint = _fingerprint(given) if is_watched and not self.notes else None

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


class _Fingerprinter(pickle.Pickler):
    """Spells out plain data at C speed, keeping apart all that the logs do: 1 and True, None and NaN, any two orders.

    Nothing is ever loaded from it. Other objects are spelt as they would be logged, so none of them is pickled.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _NAMED):
            return NotImplemented if value is tuple else (tuple, (value.__name__,))
        plain = Simplifier().plain(value)
        return tuple, ([plain.dtype.str, plain.shape, plain.tobytes()] if hasattr(plain, "dtype") else [[plain]],)


def _fingerprint(given: Any) -> bytes | None:
    spelt = io.BytesIO()
    try:
        pickler = _Fingerprinter(spelt)
        pickler.fast = True  # It need not remember which parts are the same object.
        pickler.dump(given)
    except Exception as error:  # such as for a config that is nested too deeply
        pass_on_signals(error)
        return None
    return spelt.getvalue()
