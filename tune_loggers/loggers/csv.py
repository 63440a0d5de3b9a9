"""``progress.csv``."""

from __future__ import annotations

from typing import Any, NamedTuple

from tune_loggers.core.flatten import Leaf, Plans, Row, Shape
from tune_loggers.core.json_text import TooManyElementsError, to_json
from tune_loggers.core.names import CONFIG, CSV_FIELDNAMES, LATE_COLUMN, PROGRESS_FILE
from tune_loggers.core.options import Globs, TagFilter
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.text import text_cell
from tune_loggers.formats.csv.writer import CsvFile, Layout
from tune_loggers.loggers.base import RowLogger
from tune_loggers.loggers.config_history import ConfigHistory


class _Plan(NamedTuple):
    layout: Layout
    others: list[Leaf]  # Their cells follow the numbers'.
    names_columns: bool


class CSVLogger(RowLogger):
    """Writes ``progress.csv``: a column per flat key, and a new one whenever a key appears.

    A result's ``csv_fieldnames`` list fixes the columns and their order from then on.
    """

    def _init(self) -> None:
        self._file = CsvFile(self._run, self._options.escape_formulas)
        self._configs = ConfigHistory(self._run, PROGRESS_FILE)
        self._configs.note(self.config, self._file.next_row)
        self._fieldnames: tuple[str, ...] = ()
        self._plans = Plans(self._plan)

    def _write(self, row: Row) -> None:
        plan = self._plans[row.shape]
        if plan.names_columns and self._fix_columns(row.get(CSV_FIELDNAMES)):
            plan = self._plans[row.shape]
        texts, non_finite = row.texts()
        cells = [*texts]
        for slot, text in non_finite.items():
            cells[slot] = text
        size = 64 * len(cells)  # roughly their memory
        for leaf in plan.others:
            cell = self._cell(leaf.tag, row.others[leaf.slot])
            size += 64 + len(cell)
            cells.append(cell)
        cells.append(b"")
        self._file.send((plan.layout, cells), size)

    def _cell(self, tag: str, value: Any) -> bytes:
        if type(value) is str:
            return text_cell(value, self._options.escape_formulas)
        if type(value) is bool:
            return b"True" if value else b"False"
        if value is None:
            return b""
        try:
            return text_cell(to_json(value).decode())
        except TooManyElementsError as error:
            self._run.problems.report(f"{tag!r} is left out of CSV and JSON: {error}.")
            return b""

    def _fix_columns(self, fieldnames: Any) -> bool:
        """Take on a result's ``csv_fieldnames``, and tell whether the columns changed."""
        names = tuple(map(str, fieldnames)) if isinstance(fieldnames, list) else ()
        if fieldnames is None or (names and names == self._fieldnames):
            return False
        if not (names and all(names)):
            self._run.problems.report(f"{CSV_FIELDNAMES!r} is ignored: it must be a list of flat keys.")
            return False
        self._fieldnames = names
        self._plans.clear()
        return True

    def _plan(self, shape: Shape) -> _Plan:
        positions, others = shape.shared(_columns, self._fieldnames, self._options.include, self._options.exclude)
        return _Plan(Layout(positions, bool(self._fieldnames)), others, CSV_FIELDNAMES in shape.by_tag)

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self._configs.note(config, self._file.next_row)

    def flush(self) -> None:
        self._run.problems.attempt(self._file.sync, self._configs.sync)

    def close(self) -> None:
        self._run.problems.attempt(self._file.close, self._configs.close)


def _columns(
    shape: Shape, fieldnames: tuple[str, ...], include: Globs, exclude: Globs
) -> tuple[dict[str, int], list[Leaf]]:
    """The position of each column's cell, and the leaves of the cells that follow the numbers."""
    if fieldnames:
        chosen = {name: shape.by_tag.get(name) for name in fieldnames if name != CSV_FIELDNAMES}
    else:
        wants = TagFilter(include, exclude)
        metrics = (leaf for leaf in shape.leaves if leaf.path[0] not in (CONFIG, CSV_FIELDNAMES))
        chosen = {leaf.tag: leaf for leaf in metrics if wants(leaf.tag)}
    others = [leaf for leaf in chosen.values() if leaf and not leaf.is_number]
    after_numbers = {leaf: position for position, leaf in enumerate(others, shape.number_count)}
    blank = shape.number_count + len(others)
    positions = {
        _column_name(name, shape): after_numbers.get(leaf, leaf.slot) if leaf else blank
        for name, leaf in chosen.items()
    }
    return positions, others


def _column_name(tag: str, shape: Shape) -> str:
    """The name under which the column is found again when the file is reopened."""
    name = tag.replace("\0", "\\x00")
    return name if name == tag != LATE_COLUMN else unused_name(name, {LATE_COLUMN, *shape.by_tag})
