"""What the CSV's writer and reader share: cells and records as bytes, and what the run record says about them.

The ``csv`` module is not used: it cannot tell where a record ends in the file or whether it is torn, and its limit on
a cell's size can be raised only for the whole process.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Container, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

from tune_loggers.core.names import PROGRESS_FILE
from tune_loggers.formats.record import COLUMNS, ENDED, OPENED, Record

# Text that a spreadsheet would run. Quotes already in front count, so that escaping can be undone.
FORMULA_START = r"'*(?:[\t\r]|\s*[=+\-@])"
_FORMULA = re.compile(FORMULA_START)
#: A flag as a spreadsheet saves it.
SPREADSHEET_FLAG = re.compile(rb"(?:^|,)(?:TRUE|FALSE)(?:,|\r?$)")
# Semicolons, bars and tabs too: spreadsheets set up for them would split the cell there.
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^\s|^\ufeff')
_ORDINARY = re.compile(r'\w[^",;|\t\r\n\0]*')


def text_cell(text: str, escape_formulas: bool = True) -> bytes:
    """Text as a CSV cell that a spreadsheet neither splits nor runs as a formula.

    >>> text_cell("plain"), text_cell('say "a,b"'), text_cell("=1+1")
    (b'plain', b'"say ""a,b""\"', b"'=1+1")
    """
    if _ORDINARY.fullmatch(text):
        return text.encode()
    text = text.replace("\0", "\\x00")  # pandas would cut the cell there
    if escape_formulas and _FORMULA.match(text):
        text = "'" + text
    if _NEEDS_QUOTES.search(text):
        text = '"' + text.replace('"', '""') + '"'
    return text.encode()


def unquote(cell: bytes) -> bytes:
    return cell[1:-1].replace(b'""', b'"') if len(cell) > 1 and cell[0] == cell[-1] == ord('"') else cell


def unescape(text: str) -> str:
    """Undo the escaping of a formula."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text, 1) else text


@cache
def _quoted_cell(separator: bytes) -> re.Pattern[bytes]:
    # The quote comes first, and the look back after it, so that the search skips ahead at C speed.
    return re.compile(rb'"(?<![^%b]")[^"]*(?:""[^"]*)*"(?!")' % re.escape(separator))


def without_quoted(record: bytes, separator: bytes = b",") -> bytes:
    """The record with each closed quoted cell shrunk to a letter, so that all separators are real."""
    return _quoted_cell(separator).sub(b"q", record) if b'"' in record else record


def ends_in_quotes(record: bytes, separator: bytes = b",") -> bool:
    bare = without_quoted(record, separator)
    return bare.startswith(b'"') or separator + b'"' in bare


def is_blank(line: bytes, separator: bytes = b",") -> bool:
    """Whether a row has no value. Such rows are not counted, since spreadsheets add and drop them."""
    return not line.removeprefix(b'""').lstrip(b" \r\n" + separator)


def split_records(lines: Iterable[bytes], separator: bytes = b",") -> Iterator[bytes]:
    """Join lines into records, with their line ends. The last one may be torn."""
    open_record: list[bytes] = []
    for line in lines:
        if open_record:
            open_record.append(line)
            if not ends_in_quotes(b'"' + line, separator):
                yield b"".join(open_record)
                open_record = []
        elif b'"' in line and ends_in_quotes(line, separator):
            open_record = [line]
        else:
            yield line
    if open_record:
        yield b"".join(open_record)


def split_cells(record: bytes, separator: bytes = b",") -> list[bytes]:
    """A record's cells, still quoted.

    >>> split_cells(b'1,"a,b",,x\\r\\n')
    [b'1', b'"a,b"', b'', b'x']
    """
    record = record.rstrip(b"\r\n")
    cells, start = [b""], 0
    for quoted in (*_quoted_cell(separator).finditer(record), None):
        first, *rest = record[start : quoted.start() if quoted else None].split(separator)
        cells[-1] += first
        cells += rest
        if quoted:
            cells[-1] += quoted.group()
            start = quoted.end()
    return cells


def texts_of(record: bytes, separator: bytes = b",") -> list[str]:
    return [unquote(cell).decode(errors="replace") for cell in split_cells(record, separator)]


#: In a column of text, every cell is text. In a mixed one, those that spell a number or a flag are not.
TEXT, TEXT_OR_VALUE = "text", "mixed"

_MAX_NUMBER_CHARS = len("[-1.2345678901234567e-100]")
_COULD_BE_A_VALUE = re.compile(r"\s*([-+]?([\d.,]+(e[-+]?\d+)?|nan|inf|infinity)|true|false)\s*", re.IGNORECASE)


class Logged(NamedTuple):
    """What the run record says of a file's rows. The defaults are for a file without a record."""

    #: How many rows our logger wrote. It is infinite while the run is open, and if its writer was killed.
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
    """How the run record says a CSV was written. Each list has pairs of a row and the setting from that row on."""

    def __init__(self, record: Record) -> None:
        #: Whether formulas are escaped. Rows before the first change were written without a record.
        self.escapes: list[tuple[int, bool]] = []
        for row, entry in record.about(PROGRESS_FILE, OPENED):
            if how := entry.get("files", {}).get(PROGRESS_FILE):
                self.escapes.append((row, how.get("escape_formulas", True)))
        #: For each column that has held text, whether it is `TEXT` or `TEXT_OR_VALUE`.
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
                self.current[name] = self.unrecorded[name] = TEXT_OR_VALUE
        elif kind is None or (kind == TEXT_OR_VALUE and _COULD_BE_A_VALUE.fullmatch(value)):
            self.current[name] = self.unrecorded[name] = TEXT

    def record(self) -> None:
        """Add the changes to the record. Call this before their row is written."""
        changes, self.unrecorded = self.unrecorded, {}
        self._add_entry(COLUMNS, columns=changes)
