"""Each result's place on the x axis: how it is chosen, and how it is recorded for a text file.

Mostly a row holds its step under the step key. Where it does not, because the steps are counted or the key was
filtered out, the reader adds a fixed stride for each row. The writer follows the same rule, and adds an entry to the
run record whenever the rule would be wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.names import AXIS_KEYS, ITERATION, TIMESTEPS
from tune_loggers.formats.record import AXIS, Entry
from tune_loggers.storage.directory import Directory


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


def next_step(
    get: Callable[[str], Any], step_key: str | None, key: str, step: int, keys: Sequence[str] = AXIS_KEYS
) -> tuple[str, int, bool]:
    """The key that the axis follows at a result, the result's step, and whether the result stated it.

    ``get`` looks up the result's values by flat key, ``step_key`` is the option, and ``key`` and ``step``
    are what the previous result gave. The axis follows the best of ``keys`` so far, and does not fall back
    to a worse one. Until it has a key, it counts results.

    >>> next_step({"timesteps_total": 300.0}.get, None, "timesteps_total", 100)
    ('timesteps_total', 300, True)
    >>> next_step({"training_iteration": 2}.get, None, "timesteps_total", 100)
    ('timesteps_total', 100, False)
    """
    for candidate in (step_key,) if step_key else keys:
        value = get(candidate)
        if value is not None and (stated := as_step(value)) is not None:
            if stated or step_key or not _stays_at_zero(candidate, as_step(get(ITERATION)), key, step):
                return candidate, stated, True
        elif candidate == key:
            break
    is_counting_results = not (key or step_key)
    return key, step + 1 if is_counting_results else step, False


def _stays_at_zero(zero_key: str, iteration: int | None, key: str, step: int) -> bool:
    """Whether timesteps stay at 0, as in offline RL. Then ``training_iteration`` is the x axis."""
    if not iteration or (zero_key == key and step):
        return False
    return zero_key != TIMESTEPS or (bool(key) and iteration > 1)  # Timesteps may simply begin at 0.


class AxisRecorder:
    """Adds an entry to the run record, through ``add_entry``, whenever a reader could not work out a row's step."""

    def __init__(self, add_entry: Callable[..., None], directory: Directory) -> None:
        self._add_entry = add_entry
        self._key: str | None = None
        self._step = self._stride = 0
        self._hidden_iteration: int | None = None
        directory.on_reset.append(self._forget)

    def _forget(self) -> None:
        self._key = None

    def follow(self, row: Row, shows_step: bool, shows_iteration: bool) -> None:
        """Call this before a row is written, saying whether the file has columns for these two."""
        step = row.step
        is_new = row.restart or row.step_key != self._key
        if is_new or not (row.stated and shows_step and shows_iteration) or self._hidden_iteration is not None:
            iteration = None if shows_iteration else row.iteration
            is_step_known = (shows_step and row.stated) or step == self._step + self._stride
            is_iteration_known = iteration == (None if self._hidden_iteration is None else self._hidden_iteration + 1)
            if is_new or not (is_step_known and is_iteration_known):
                if shows_step and row.step_key:
                    self._stride = 0
                else:
                    self._stride = 1 if is_new else step - self._step
                self._add_entry(AXIS, key=row.step_key or None, step=step, stride=self._stride, iteration=iteration)
            self._key, self._hidden_iteration = row.step_key, iteration
        self._step = step


def steps_after(entry: Entry, offsets: Sequence[int], stated: Sequence[Any] | None) -> list[int]:
    """The reader's side: the steps of the rows at these ``offsets`` from an entry, given their ``stated`` values."""
    steps: list[int] = []
    step, at = entry["step"], 0
    for offset, value in zip(offsets, stated or [None] * len(offsets), strict=True):
        own = as_step(value)
        step = step + entry["stride"] * (offset - at) if own is None else own
        at = offset
        steps.append(step)
    return steps
