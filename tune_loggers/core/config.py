"""A config as plain data, and a quick way to tell whether another one is the same."""

from __future__ import annotations

import pickle
from enum import Enum
from functools import cached_property
from types import FunctionType, SimpleNamespace
from typing import Any

from tune_loggers.core.json_text import to_json, to_params_json
from tune_loggers.core.problems import raise_if_from_signal
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import ADDRESS, Simplifier, describe

_Memo = dict[int, tuple[int, Any]]


class Config:
    """A plain, masked copy of a config as it was at one moment. With ``is_watched``, `matches` can be used."""

    def __init__(self, given: Any, secrets: Secrets, is_watched: bool = False) -> None:
        simplifier = Simplifier()
        plain = simplifier.plain({} if given is None else given)
        self._unmasked = plain if isinstance(plain, dict) else {"value": plain}
        self.plain: dict[str, Any] = secrets.masked_config(self._unmasked)
        #: What had to be left out or renamed.
        self.notes = [f"In the config: {note}" for note in simplifier.notes]
        # A config with notes may be beyond a limit, and pickling it might never end.
        self._fingerprint = _Fingerprint(given) if is_watched and not self.notes else None

    @cached_property
    def json(self) -> bytes:
        return to_json(self.plain)

    def with_masks(self, given: Any) -> Any:
        """The user's own config, in which each part that holds a credential is replaced by its plain, masked copy."""
        return _with_masks(given, self._unmasked, self.plain)

    def is_like(self, other: Config) -> bool:
        """Whether the two agree, whatever the order of their keys and the addresses in their descriptions."""
        own, others = (ADDRESS.sub("", to_params_json(config.plain).decode()) for config in (self, other))
        return own == others

    def matches(self, given: Any) -> bool:
        """Whether ``given`` holds the same now. It is read afresh, since a dict may be changed in place."""
        return self._fingerprint is not None and self._fingerprint.matches(given)


def _with_masks(given: Any, unmasked: Any, masked: Any) -> Any:
    if masked is unmasked:
        return given
    if type(given) is dict and len(given) == len(masked):  # The plain copy has the keys in the same order.
        return dict(zip(given, map(_with_masks, given.values(), unmasked.values(), masked.values()), strict=True))
    return masked


class _Fingerprint:
    """A config's pickle. That is made at C speed, and tells apart all that the logs do, such as 1 and True.

    Nothing is ever loaded from it.
    """

    def __init__(self, given: Any) -> None:
        self._constants: _Memo = {id(tuple): (0, tuple)}
        self._idle: list[_Pickler] = []  # One is taken out while it works, since a signal handler may log meanwhile.
        first = _Pickler(self._constants)
        first.dumps(given)
        self._constants = first.constants
        self._bytes = _Pickler(self._constants).dumps(given)

    def matches(self, given: Any) -> bool:
        pickler = self._idle.pop() if self._idle else _Pickler(self._constants)
        if self._bytes is None or pickler.dumps(given) != self._bytes:
            return False
        self._idle.append(pickler)
        return True


class _Pickler(pickle.Pickler):
    """Writes what is not plain data as it would be logged, so that none of the user's objects is pickled."""

    def __init__(self, constants: _Memo) -> None:
        """Each of the ``constants`` is written as its number, without a call of Python code."""
        self._chunks: list[bytes] = []
        super().__init__(SimpleNamespace(write=self._chunks.append))
        self.fast = True  # It need not remember which other parts are the same object.
        self.memo = constants
        #: With the classes and enum members met since, which are the same objects in every copy of a config.
        self.constants = constants.copy()

    def dumps(self, value: Any) -> bytes | None:
        self._chunks.clear()
        try:
            self.dump(value)
        except Exception as error:  # such as for a config that is nested too deeply
            raise_if_from_signal(error)
            return None
        return b"".join(self._chunks)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is FunctionType:  # A lambda is another object in each result that a worker sends.
            return tuple, (describe(value),)
        if isinstance(value, (type, Enum)):
            self.constants.setdefault(id(value), (len(self.constants), value))
        plain = Simplifier().plain(value)
        return tuple, ([plain.dtype.str, plain.shape, plain.tobytes()] if hasattr(plain, "dtype") else [[plain]],)
