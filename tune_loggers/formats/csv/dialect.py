"""What the run record knows about a CSV file's cells, which the cells themselves cannot say."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from tune_loggers.core.names import PROGRESS_FILE
from tune_loggers.formats.csv.text import SPREADSHEET_FLAG, texts_of
from tune_loggers.formats.record import COLUMNS, ENDED, OPENED, Record

#: In a column of text, every cell is text. In a mixed one, those that spell a number or a flag are not.
TEXT, MIXED = "text", "mixed"

_MAX_NUMBER_CHARS = len("[-1.2345678901234567e-100]")
_COULD_BE_A_VALUE = re.compile(r"\s*([-+]?([\d.,]+(e[-+]?\d+)?|nan|inf|infinity)|true|false)\s*", re.IGNORECASE)


class Logged(NamedTuple):
    """What the run record says of a file's rows. By default, nothing."""

    #: How many our logger wrote. It is infinite while the run is open, and if its writer was killed.
    rows: float = 0
    #: The columns that it put text in.
    text_columns: Container[str] = ()

    #: The file's size when the run was closed.
    size: int = 0

    def after(self, rows: int, size: int = 0) -> Logged:
        """For the part of the file that follows so many rows and bytes."""
        return self._replace(rows=self.rows - rows, size=self.size - size)

    def may_be_torn(self, header: bytes, last_row: bytes, rows_before: int, size: int) -> bool:
        """Whether a row that has all its cells, but no line end, may lack a part of its last cell.

        Spreadsheets often omit the last line end. So the row is torn only if our logger is still writing, or wrote
        more rows, or closed a file that was longer than ``size`` by the rest of a cell.
        """
        if SPREADSHEET_FLAG.search(last_row):
            return False
        if rows_before + 1 != self.rows or header.endswith(b"\r\n"):  # Our logger ends lines with a line feed alone.
            return rows_before + 1 < self.rows
        lacking = self.size - size - len(b"\n")
        is_text = texts_of(header)[-1] in self.text_columns
        return lacking > 0 and (is_text or len(last_row.rpartition(b",")[2]) + lacking <= _MAX_NUMBER_CHARS)


class Dialect:
    """Each list has the changes of one thing, as the row that a change applies from and the new value."""

    def __init__(self, record: Record) -> None:
        #: Whether formulas are escaped. Rows before the first change were written without a record.
        self.escapes: list[tuple[int, bool]] = []
        for row, entry in record.about(PROGRESS_FILE, OPENED):
            if how := entry.get("files", {}).get(PROGRESS_FILE):
                self.escapes.append((row, how.get("escape_formulas", True)))
        #: For each column that has held text, whether it is `TEXT` or `MIXED`.
        self.kinds: dict[str, list[tuple[int, str]]] = {}
        for row, entry in record.about(PROGRESS_FILE, COLUMNS):
            for name, kind in entry.get("columns", {}).items():
                self.kinds.setdefault(name, []).append((row, kind))
        last = record.segments[-1]
        rows = math.inf if last.is_recorded else last.start.get(PROGRESS_FILE, 0)
        size = record.last(ENDED).get("sizes", {}).get(PROGRESS_FILE, 0)
        self.logged = Logged(rows if PROGRESS_FILE in record.written_files else 0, self.kinds, size)


class ColumnKinds:
    """The writer's side: tells the record when a column's cells would otherwise be read as the wrong type."""

    def __init__(self, dialect: Dialect, add_entry: Callable[..., None]) -> None:
        self.current = {name: changes[-1][1] for name, changes in dialect.kinds.items()}
        self._add_entry = add_entry
        self.unrecorded: dict[str, str] = {}

    def see(self, name: str, value: Any) -> None:
        kind = self.current.get(name)
        if type(value) is not str:
            if kind == TEXT:
                self.current[name] = self.unrecorded[name] = MIXED
        elif kind is None or (kind == MIXED and _COULD_BE_A_VALUE.fullmatch(value)):
            self.current[name] = self.unrecorded[name] = TEXT

    def record(self) -> None:
        """Add the changes to the record. Call this before their row is written."""
        changes, self.unrecorded = self.unrecorded, {}
        self._add_entry(COLUMNS, columns=changes)
