"""``progress.csv``: a flattened result as the cells of one row."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from tune_loggers.core.flatten import Plans, Row, Shape, flatten_plain
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import CONFIG, CSV_FIELDNAMES, ITERATION, LATE_COLUMN, PROGRESS_FILE
from tune_loggers.core.options import Globs, TagFilter
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.dialect import TEXT, ColumnKinds, text_cell
from tune_loggers.formats.csv.writer import CellOrder, CsvFile
from tune_loggers.formats.record import PARTIAL
from tune_loggers.formats.steps import AxisRecorder
from tune_loggers.loggers.base import Logger, Run


@dataclass(slots=True)
class _ColumnPlan:
    """The columns that a shape of result fills. A row's cells are its numbers, and then its other values."""

    positions: dict[str, int]
    #: The column name and tag of each other value, and its slot if the result has it.
    others: list[tuple[str, str, int | None]]
    has_numbers: bool
    #: False if a value of the result gets no column, or a column under another name.
    is_complete: bool
    #: Whether the result has ``csv_fieldnames``, and whether it has ``config``.
    has_fieldnames: bool
    has_config: bool


class CSVLogger(Logger):
    """Writes ``progress.csv``: a column per flat key, and a new one whenever a key appears.

    A result's ``csv_fieldnames`` list fixes the columns and their order from then on.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory.
        trial: Tune's trial, or None.
        **options: The logging options; `Logger` lists them.
    """

    def on_open(self, run: Run) -> None:
        live = run._run
        self.__run, self.__options = live, live.options_for(self)
        # Adds an entry to the run record, for what the cells themselves cannot say.
        self.__record = partial(live.record.add, files=[PROGRESS_FILE])
        self.__kinds = ColumnKinds(live.existing.dialect, self.__record)
        logged = live.existing.dialect.logged._replace(text_columns=self.__kinds.current)
        self.__file = live.directory.lock.holding(CsvFile, live.directory, self.__options.escape_formulas, logged)
        self.__axis = AxisRecorder(self.__record, live.directory)
        self.__fieldnames: tuple[str, ...] = ()
        self.__plans = Plans(self.__plan)
        self.__is_complete = True
        live.track(self, PROGRESS_FILE, self.__file.count, "escape_formulas", "include", "exclude")
        live.directory.on_reset.append(self.__record_again)

    _on_unpickled = on_open

    def on_row(self, row: Row) -> None:
        columns, order = self.__plans[row.shape]
        if columns.has_fieldnames and self.__apply_fieldnames(row.get(CSV_FIELDNAMES)):
            return CSVLogger.on_row(self, row)
        cells, non_finite = row.texts()
        size = 64 * len(cells)  # roughly their memory
        is_blank = not columns.has_numbers
        if columns.others or non_finite:
            others = [
                self.__cell(name, _config_value(row, tag) if slot is None else row.for_text[slot])
                for name, tag, slot in columns.others
            ]
            cells = cells + others  # a new list, since other loggers share the texts
            for slot, text in non_finite.items():
                cells[slot] = text
            size += 64 * len(others) + sum(map(len, others))
            is_blank = is_blank and not any(others)
        if self.__kinds.unrecorded:
            self.__kinds.record()
            self.__plans.clear()  # New plans check whether a column of text now holds numbers.
        if not is_blank:  # Readers do not count a blank row.
            self.__axis.follow(row, row.step_key in columns.positions, ITERATION in columns.positions)
        # A result's config that is not a mapping is in neither the CSV nor the record.
        if is_blank or not columns.is_complete or (columns.has_config and row.config is None):
            self.__record_partial()
        self.__file.send((order, cells), size)

    def flush(self) -> None:
        self.__run.problems.attempt(partial(self.__run.locked, self.__file.retry), self.__file.sync, super().flush)

    def close(self) -> None:
        self.__run.problems.attempt(partial(self.__run.locked, self.__file.close), super().close)

    def __cell(self, name: str, value: Any) -> bytes:
        if type(value) is str:
            if self.__kinds.current.get(name) != TEXT:
                self.__kinds.see(name, value)
            if not value or "\0" in value:
                self.__record_partial()
            return text_cell(value, self.__options.escape_formulas)
        if value is None:
            return b""
        if type(value) is bool:
            self.__kinds.see(name, value)
            return b"True" if value else b"False"
        text = to_json(value)
        return text if isinstance(value, (int, float)) else text_cell(text.decode())

    def __record_partial(self) -> None:
        """Note once in the run record that the CSV does not hold all of the results exactly."""
        if self.__is_complete:
            self.__is_complete = False
            self.__record(PARTIAL)

    def __record_again(self) -> None:
        """The record may have been deleted, so its entries about the columns must be written again."""
        self.__is_complete = True
        self.__kinds.unrecorded.update(self.__kinds.current)

    def __apply_fieldnames(self, fieldnames: Any) -> bool:
        """Take on a result's ``csv_fieldnames``, and tell whether the columns changed."""
        names = tuple(map(str, fieldnames)) if isinstance(fieldnames, list) else ()
        if fieldnames is None or (names and names == self.__fieldnames):
            return False
        if not (names and all(names)):
            self.__run.problems.report(f"{CSV_FIELDNAMES!r} is ignored: it must be a list of flat keys.")
            return False
        self.__fieldnames = names
        self.__plans.clear()
        return True

    def __plan(self, shape: Shape) -> tuple[_ColumnPlan, CellOrder]:
        columns = shape.shared(_column_plan, self.__fieldnames, self.__options.include, self.__options.exclude)
        for name in self.__kinds.current.keys() & columns.positions.keys():
            if columns.positions[name] < shape.number_count:
                self.__kinds.see(name, 0)
        return columns, CellOrder(columns.positions, columns.has_numbers, bool(self.__fieldnames))


def _config_value(row: Row, tag: str) -> Any:
    """The value for a tag in ``csv_fieldnames`` that the row lacks: a part of the result's config, or else None."""
    return flatten_plain({CONFIG: row.config.plain}).get(tag) if row.config and tag.startswith(CONFIG) else None


def _column_plan(shape: Shape, fieldnames: tuple[str, ...], include: Globs, exclude: Globs) -> _ColumnPlan:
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
    has_numbers, is_complete = len(others) < len(positions), list(positions) == metrics
    return _ColumnPlan(
        positions, others, has_numbers, is_complete, CSV_FIELDNAMES in shape.by_tag, CONFIG in shape.tree
    )


def _column_name(tag: str, shape: Shape) -> str:
    """The tag, unless it has a NUL or is the reserved `LATE_COLUMN`. Those would not be found again on reopening."""
    name = tag.replace("\0", "\\x00")
    return name if name == tag != LATE_COLUMN else unused_name(name, {LATE_COLUMN, *shape.by_tag})
