"""A flattened result as the cells of one CSV row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from tune_loggers.core.flatten import Plans, Row, Shape, flatten_plain
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import CONFIG, CSV_FIELDNAMES, ITERATION, LATE_COLUMN
from tune_loggers.core.options import Globs, Options, TagFilter
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.dialect import TEXT, ColumnKinds, Dialect
from tune_loggers.formats.csv.text import text_cell
from tune_loggers.formats.csv.writer import CellOrder, CsvFile
from tune_loggers.formats.record import PARTIAL
from tune_loggers.formats.step_trail import StepTrail
from tune_loggers.storage.directory import Directory


class _Columns(NamedTuple):
    """The columns that a shape of result fills. A row's cells are its numbers, and then its other values."""

    positions: dict[str, int]
    #: The column name and tag of each other value, and its slot if the result has it.
    others: list[tuple[str, str, int | None]]
    has_numbers: bool
    #: False if a value of the result has no column, or one under another name.
    is_whole: bool


class _Plan(NamedTuple):
    columns: _Columns
    order: CellOrder
    names_columns: bool


class CsvRows:
    """Writes rows to ``file``, and through ``note`` tells the run record what their cells cannot say."""

    def __init__(self, directory: Directory, options: Options, dialect: Dialect, note: Callable[..., None]) -> None:
        self._directory = directory
        self._options = options
        self._note = note
        self._kinds = ColumnKinds(dialect, note)
        self.file = CsvFile(directory, options.escape_formulas, self._kinds.current)
        self._trail = StepTrail(note, directory)
        self._fieldnames: tuple[str, ...] = ()
        self._plans = Plans(self._plan)
        self._is_whole = True
        directory.on_opened.append(self._tell_again)

    def _tell_again(self) -> None:
        """The record may have been deleted, with all that it was told."""
        self._is_whole = True
        self._kinds.unrecorded.update(self._kinds.current)

    def write(self, row: Row) -> None:
        plan = self._plans[row.shape]
        if plan.names_columns and self._fix_columns(row.get(CSV_FIELDNAMES)):
            plan = self._plans[row.shape]
        positions, others, has_numbers, is_whole = plan.columns
        texts, non_finite = row.texts()
        cells = texts.copy()
        if non_finite:
            for index, text in non_finite.items():
                cells[index] = text
        size = 64 * len(cells)  # roughly their memory
        for name, tag, slot in others:
            cell = self._cell(name, _setting(row, tag) if slot is None else row.for_text[slot])
            size += 64 + len(cell)
            cells.append(cell)
        if self._kinds.unrecorded:
            self._kinds.record()
            self._plans.clear()  # Making a plan is when its numbers are seen.
        if has_numbers or any(cells[len(texts) :]):
            self._trail.follow(row, row.step_key in positions, ITERATION in positions)
        else:  # Readers do not count a blank row.
            is_whole = False
        if not is_whole or (row.config is None and CONFIG in row.shape.tree):  # The record lacks such a config.
            self._note_partial()
        cells.append(b"")
        self.file.send((plan.order, cells), size)

    def _cell(self, name: str, value: Any) -> bytes:
        if type(value) is str:
            if self._kinds.current.get(name) != TEXT:
                self._kinds.see(name, value)
            if not value or "\0" in value:
                self._note_partial()
            return text_cell(value, self._options.escape_formulas)
        if value is None:
            return b""
        if type(value) is bool:
            self._kinds.see(name, value)
            return b"True" if value else b"False"
        text = to_json(value)
        return text if isinstance(value, (int, float)) else text_cell(text.decode())

    def _note_partial(self) -> None:
        if self._is_whole:
            self._is_whole = False
            self._note(PARTIAL)

    def _fix_columns(self, fieldnames: Any) -> bool:
        """Take on a result's ``csv_fieldnames``, and tell whether the columns changed."""
        names = tuple(map(str, fieldnames)) if isinstance(fieldnames, list) else ()
        if fieldnames is None or (names and names == self._fieldnames):
            return False
        if not (names and all(names)):
            self._directory.problems.report(f"{CSV_FIELDNAMES!r} is ignored: it must be a list of flat keys.")
            return False
        self._fieldnames = names
        self._plans.clear()
        return True

    def _plan(self, shape: Shape) -> _Plan:
        columns = shape.shared(_columns, self._fieldnames, self._options.include, self._options.exclude)
        for name in self._kinds.current.keys() & columns.positions.keys():
            if columns.positions[name] < shape.number_count:
                self._kinds.see(name, 0)
        return _Plan(columns, CellOrder(columns.positions, bool(self._fieldnames)), CSV_FIELDNAMES in shape.by_tag)


def _setting(row: Row, tag: str) -> Any:
    """``csv_fieldnames`` may name a key that the result lacks, or a part of its config."""
    return flatten_plain({CONFIG: row.config.plain}).get(tag) if row.config and tag.startswith(CONFIG) else None


def _columns(shape: Shape, fieldnames: tuple[str, ...], include: Globs, exclude: Globs) -> _Columns:
    metrics = [leaf.tag for leaf in shape.leaves if leaf.path[0] not in (CONFIG, CSV_FIELDNAMES)]
    tags = dict.fromkeys(fieldnames or filter(TagFilter(include, exclude), metrics))
    tags.pop(CSV_FIELDNAMES, None)
    positions: dict[str, int] = {}
    others: list[tuple[str, str, int | None]] = []
    for tag in tags:
        name, leaf = _column_name(tag, shape), shape.by_tag.get(tag)
        if leaf and leaf.is_number:
            positions[name] = leaf.slot
        else:
            positions[name] = shape.number_count + len(others)
            others.append((name, tag, leaf.slot if leaf else None))
    return _Columns(positions, others, len(others) < len(positions), list(positions) == metrics)


def _column_name(tag: str, shape: Shape) -> str:
    """The name under which the column is found again when the file is reopened."""
    name = tag.replace("\0", "\\x00")
    return name if name == tag != LATE_COLUMN else unused_name(name, {LATE_COLUMN, *shape.by_tag})
