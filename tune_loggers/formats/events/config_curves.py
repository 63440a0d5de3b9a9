"""Curves under ``config/`` for the numbers that change during a run, as under PBT."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tune_loggers.core.hparams import AS_TEXT


class ConfigCurves:
    """The HParams table keeps a run's first config for good; these curves show the rest."""

    def __init__(self, first: Mapping[str, Any], has_curve: Callable[[str], bool]) -> None:
        self._first = _numbers(first)
        # A number that did not fit its column is in the table as text.
        self._first_texts = {key.removesuffix(AS_TEXT): text for key, text in first.items() if isinstance(text, str)}
        self._curves = {key for key in self._first if has_curve(key)}
        self._unstarted: list[str] = []
        #: What to log with every result, since a rewind may purge any earlier point.
        self.latest: dict[str, float] = {}

    def update(self, cells: Mapping[str, Any]) -> None:
        numbers = _numbers(cells)
        changed = [
            key
            for key, value in numbers.items()
            if value != self._first.get(key) and str(cells[key]) != self._first_texts.get(key)
        ]
        self._unstarted += [key for key in changed if key not in self._curves and key in self._first]
        self._curves.update(changed)
        self.latest = {key: value for key, value in numbers.items() if key in self._curves}

    def take_beginnings(self) -> dict[str, float]:
        """The first values of the curves that begin now."""
        keys, self._unstarted = self._unstarted, []
        return {key: self._first[key] for key in keys}


def _numbers(cells: Mapping[str, Any]) -> dict[str, float]:
    # As floats, which is how the HParams record holds them. NaN would always look changed.
    return {key: float(v) for key, v in cells.items() if not isinstance(v, str) and v == v}  # noqa: PLR0124
