"""What CSV and JSON hold of lists, arrays and pictures: their text, a reference to a file, or nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from tune_loggers.core.flatten import Row
from tune_loggers.core.json_text import Json, to_json
from tune_loggers.core.pictures import Picture
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import MAX_TEXT_ELEMENTS, SINGLE_TYPES, SMALL_ELEMENTS, count_elements
from tune_loggers.storage.directory import Directory

if TYPE_CHECKING:
    from tune_loggers.formats.tensors.writer import ResultArrays

_ADVISE_ABOVE_BYTES = 10**6
_ADVICE = "The option arrays='files' stores large arrays in a binary file instead."


class _OnDemand:
    """Stands in for a row's list of values, and converts those in ``slots`` when a logger first takes them.

    So a value that no text file holds, because of ``exclude`` or the choice of loggers, costs nothing.
    """

    def __init__(self, values: list[Any], slots: set[int], convert: Callable[[int], Any]) -> None:
        self._values = values.copy()
        self._unconverted = slots
        self._convert = convert

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, slot: int) -> Any:
        if slot in self._unconverted:
            self._values[slot] = self._convert(slot)
            self._unconverted.remove(slot)
        return self._values[slot]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


class LargeValues:
    """Decides, for all of a run's text files, what stands for each list, array and picture."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        #: Whether any of the run's loggers has ``arrays="files"``. They share each row, so it holds for all.
        self.to_files = False
        self._arrays: ResultArrays | None = None
        self._has_advised = False
        self._elements_left = 0  # that the latest row may still spell out

    def handle(self, row: Row) -> None:
        """Called once for each row that has its step, under the directory's lock. It may replace ``row.for_text``."""
        if self._arrays:
            self._arrays.retries.retry()
        if SINGLE_TYPES.issuperset(map(type, row.others)):
            return
        to_files = self.to_files
        slots = {
            slot
            for slot, value in enumerate(row.others)
            if type(value) not in SINGLE_TYPES
            and (to_files or type(value) is Picture or count_elements(value) > SMALL_ELEMENTS)
        }
        if slots:
            self._elements_left = MAX_TEXT_ELEMENTS
            tags = {leaf.slot: leaf.tag for leaf in row.shape.leaves if not leaf.is_number}
            # Not the row itself, since a cycle through it would keep the caller's arrays alive.
            convert = partial(self._for_text, row.others, tags, row.step, to_files)
            row.for_text = cast("list[Any]", _OnDemand(row.others, slots, convert))

    def _for_text(self, values: list[Any], tags: dict[int, str], step: int, to_files: bool, slot: int) -> Any:
        value, tag = values[slot], tags[slot]
        try:
            if to_files:
                value = self._stored(value, tag, step)
            if isinstance(value, str):
                return str(value)
            return self._as_text(value, tag, "" if to_files else _ADVICE)
        except Exception as error:
            self._directory.problems.report(f"{tag!r} is left out of CSV and JSON", error)
            return None

    def _stored(self, value: Any, tag: str, step: int) -> Any:
        from tune_loggers.formats.tensors.writer import ResultArrays  # It needs numpy, which plain numbers do not.

        self._arrays = self._arrays or ResultArrays(self._directory.path, self._directory.problems)
        return self._arrays.with_references(value, tag, step)

    def _as_text(self, value: Any, tag: str, advice: str) -> Any:
        count, problems = count_elements(value), self._directory.problems
        if count <= SMALL_ELEMENTS:
            return value
        if count > self._elements_left:
            limit = f"a result can spell out {MAX_TEXT_ELEMENTS:,} elements"
            problems.report(f"{tag!r} is left out of CSV and JSON: {limit}. {advice}".strip())
            return None
        self._elements_left -= count
        text = to_json(value)
        if len(text) > _ADVISE_ABOVE_BYTES and advice and not self._has_advised:
            self._has_advised = True
            lenient = Problems() if problems.strict else problems  # Nothing is lost, so this is never an error.
            lenient.report(f"{tag!r} takes more than a megabyte of text in CSV and JSON. {advice}")
        return Json(text)

    def retry(self) -> None:
        if self._arrays:
            self._arrays.retries.retry()

    def sync(self) -> None:
        if self._arrays:
            self._directory.lock.holding(self._arrays.sync)

    def close(self) -> None:
        if self._arrays:
            self._arrays.close()
