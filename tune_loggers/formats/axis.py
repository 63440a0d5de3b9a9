"""The steps of a text file's rows, for which the file itself has no column.

Mostly a row holds its step under the step key. Where it does not, because the steps are counted or the
key was filtered out, the reader goes on by a stride. The writer follows the same rule, and adds an entry
to the run record whenever the rule would be wrong.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.steps import as_step
from tune_loggers.formats.record import AXIS, Entry
from tune_loggers.storage.directory import Directory


class AxisRecorder:
    """The writer's side. ``add_entry`` tells the run record what applies from the file's next row."""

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
        step, is_new = row.step, row.restart or row.step_key != self._key
        if is_new or not (row.stated and shows_step and shows_iteration) or self._hidden_iteration is not None:
            iteration = None if shows_iteration else row.iteration
            is_step_known = (shows_step and row.stated) or step == self._step + self._stride
            is_iteration_known = iteration == (None if self._hidden_iteration is None else self._hidden_iteration + 1)
            if is_new or not (is_step_known and is_iteration_known):
                self._stride = 0 if shows_step and row.step_key else 1 if is_new else step - self._step
                self._add_entry(AXIS, key=row.step_key or None, step=step, stride=self._stride, iteration=iteration)
            self._key, self._hidden_iteration = row.step_key, iteration
        self._step = step


def steps_after(entry: Entry, offsets: Sequence[int], stated: Sequence[Any] | None) -> list[int]:
    """The reader's side: the steps of the rows at these ``offsets`` from an entry, given their ``stated`` values."""
    steps: list[int] = []
    step, at = entry["step"], 0
    for offset, value in zip(offsets, stated or [None] * len(offsets), strict=True):
        own = as_step(value)
        step, at = step + entry["stride"] * (offset - at) if own is None else own, offset
        steps.append(step)
    return steps
