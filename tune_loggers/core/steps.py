"""Choose each result's place on the x axis."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import Any

from tune_loggers.core.names import STEP_KEYS


def as_step(value: Any) -> int | None:
    """The 64-bit step that a value stands for, if any."""
    if type(value) is int and 0 <= value < 2**63:
        return value
    if value is None or value is True or value is False or isinstance(value, str):
        return None
    try:
        step = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return step if -(2**63) <= step < 2**63 else None


class Axis:
    """Follows the best step key seen so far, and never falls back to a worse one.

    >>> axis = Axis()
    >>> results = [{"timesteps_total": 100}, {"training_iteration": 2}, {"timesteps_total": 300.0}]
    >>> [axis.advance(result.get) for result in results]
    [100, 100, 300]
    """

    def __init__(self, step_key: str | None = None) -> None:
        self._keys: tuple[str, ...] = (step_key,) if step_key else STEP_KEYS
        self._counting = not step_key
        self.step = 0
        #: The key that the axis follows, once it has one.
        self.key = ""
        #: Whether the last result gave its step, as opposed to inheriting or counting it.
        self.stated = False

    def resume(self, step: int, earlier_keys: Container[str]) -> None:
        """Go on from an earlier run that reached ``step`` and logged those keys."""
        self.step = step
        for key in self._keys:
            if key in earlier_keys:
                self._settle_on(key)
                break

    def advance(self, get: Callable[[str], Any]) -> int:
        """The step of the next result, whose values ``get`` looks up by flat key."""
        for key in self._keys:
            value = get(key)
            if value is not None and (step := as_step(value)) is not None:
                if key != self.key:
                    self._settle_on(key)
                self.step, self.stated = step, True
                return step
        self.stated = False
        self.step += self._counting
        return self.step

    def _settle_on(self, key: str) -> None:
        self._keys = self._keys[: self._keys.index(key) + 1]
        self.key, self._counting = key, False
