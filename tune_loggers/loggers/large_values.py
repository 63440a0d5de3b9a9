"""What CSV and JSON hold of lists, arrays and pictures: their text, a reference to a file, or nothing."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.json_text import Json, to_json
from tune_loggers.core.values import MAX_TEXT_ELEMENTS, SINGLE_TYPES, SMALL_ELEMENTS, Picture, count_elements
from tune_loggers.storage.directory import Directory

if TYPE_CHECKING:
    from tune_loggers.formats.tensors import ResultArrays

#: With ``arrays="auto"``, a value of more text than this goes to a file.
_MAX_INLINE_BYTES = 10**6


class _OnDemand(dict[int, Any]):
    """A row's values by slot. Those that are missing at first are converted when a logger takes them.

    So a value that no text file holds, because of ``exclude`` or the choice of loggers, costs nothing.
    """

    def __init__(self, ready: dict[int, Any], convert: Callable[[int], Any]) -> None:
        super().__init__(ready)
        self._convert = convert

    def __missing__(self, slot: int) -> Any:
        return self.setdefault(slot, self._convert(slot))


class LargeValues:
    """Decides once for both text files how each list, array and picture is written."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._option = "inline"
        #: The files of arrays, once one has been stored.
        self.arrays: ResultArrays | None = None
        self._elements_left = 0  # how many more the current row may write as text

    def add_option(self, arrays: str) -> None:
        """The loggers share each row, so of their ``arrays`` options the one that stores the most holds for all."""
        self._option = max(self._option, arrays, key=["inline", "auto", "files"].index)

    def handle(self, row: Row) -> None:
        """Called once for each row that has its step, under the directory's lock. It may replace ``row.for_text``."""
        if self.arrays:
            self.arrays.retry()
        if SINGLE_TYPES.issuperset(map(type, row.others)):
            return
        to_files = self._option == "files"
        ready = {
            slot: value
            for slot, value in enumerate(row.others)
            if type(value) in SINGLE_TYPES
            or not (to_files or type(value) is Picture or count_elements(value) > SMALL_ELEMENTS)
        }
        if len(ready) < len(row.others):
            self._elements_left = MAX_TEXT_ELEMENTS
            tags = [leaf.tag for leaf in row.shape.other_leaves]
            # The row itself is not passed, since that reference cycle would keep the caller's arrays alive.
            row.for_text = _OnDemand(ready, partial(self._for_text, row.others, tags, row.step))

    def _for_text(self, values: list[Any], tags: list[str], step: int, slot: int) -> Any:
        value, tag = values[slot], tags[slot]
        try:
            count = count_elements(value)
            # Each element takes at least two bytes, so the largest values need not be serialised to be measured.
            if self._option == "auto" and SMALL_ELEMENTS < count <= min(_MAX_INLINE_BYTES // 2, self._elements_left):
                text = to_json(value)
                if len(text) <= _MAX_INLINE_BYTES:
                    self._elements_left -= count
                    return Json(text)
            if self._option == "files" or (self._option == "auto" and count > SMALL_ELEMENTS):
                value = self._stored(value, tag, step)
            return str(value) if isinstance(value, str) else self._as_text(value, tag)
        except Exception as error:
            self._directory.problems.report(f"{tag!r} is left out of CSV and JSON", error)
            return None

    def _stored(self, value: Any, tag: str, step: int) -> Any:
        from tune_loggers.formats.tensors import ResultArrays  # It needs numpy, which plain numbers do not.

        self.arrays = self.arrays or ResultArrays(self._directory.path, self._directory.problems)
        return self.arrays.with_references(value, tag, step)

    def _as_text(self, value: Any, tag: str) -> Any:
        count = count_elements(value)
        if count <= SMALL_ELEMENTS:
            return value
        if count > self._elements_left:
            limit = f"one result can have {MAX_TEXT_ELEMENTS:,} elements as text"
            self._directory.problems.report(f"{tag!r} is left out of CSV and JSON: {limit}.")
            return None
        self._elements_left -= count
        return Json(to_json(value))
