"""Write a CSV file whose header grows, and decide whether an existing one can be continued."""

from __future__ import annotations

import itertools
import json
import math
import os
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import IO, Any, NamedTuple

from tune_loggers.core.flatten import picker
from tune_loggers.core.names import LATE_COLUMN, PROGRESS_FILE, config_history_of
from tune_loggers.formats.csv.dialect import (
    SPREADSHEET_FLAG,
    Logged,
    ends_in_quotes,
    is_blank,
    split_cells,
    split_records,
    text_cell,
    unescape,
    unquote,
    without_quoted,
)
from tune_loggers.formats.json.writer import as_object
from tune_loggers.storage.append import FileChangedError, LineFile
from tune_loggers.storage.directory import Directory

# Widening rewrites the file. All rewrites together may cost this much, plus a multiple of its size.
_FREE_REWRITE_BYTES = 4 * 2**20
_REWRITES_PER_BYTE = 8

_DECIMAL_COMMA = re.compile(rb'"-?\d+,\d+(?:E[-+]\d+)?"')
_DECIMAL_POINT = re.compile(rb"(?:^|,)-?\d+(?:\.\d+|(?:\.\d+)?e[-+]?\d+)(?:,|\r?$)")
_SET_ASIDE = re.compile(r"progress\.(\d+)\.csv")

_header_cell = lru_cache(maxsize=4096)(text_cell)  # Every rewrite, in every trial, spells the same names.


class CellOrder:
    """Where the cell of each column is in a result's list of cells."""

    def __init__(self, positions: dict[str, int], has_numbers: bool, ordered: bool) -> None:
        self.positions = positions
        #: If so, the row is never blank.
        self.has_numbers = has_numbers
        #: Whether these columns must come first, in this order.
        self.ordered = ordered
        #: The header for which ``pick`` puts the cells in the file's order.
        self.fitted_header: bytes | None = None
        self.pick: Callable[[Sequence[bytes]], Sequence[bytes]] = tuple


class CsvFile(LineFile[tuple[CellOrder, list[bytes]]]):
    """``progress.csv``, which is a valid, rectangular table after every write.

    When new keys come faster than the file can be rewritten cheaply, their cells go as JSON into
    one extra column, `LATE_COLUMN`, which the next rewrite, or `close`, spreads out. A new order of
    the columns waits in the same way.
    """

    def __init__(self, directory: Directory, escape_formulas: bool, logged: Logged) -> None:
        self._logged = logged
        self._escape_formulas = escape_formulas
        self._header = b""
        self._columns: list[str] = []
        self._end = b"\n"
        self._late: dict[str, None] = {}  # the names inside LATE_COLUMN, in order
        self._first_columns: list[str] = []  # the latest ordered `CellOrder`'s
        self._rewritten = 0
        self._durable = False
        super().__init__(directory, PROGRESS_FILE)

    def _add(self, record: tuple[CellOrder, list[bytes]]) -> None:
        order, cells = record
        if order.fitted_header is self._header:
            line = b",".join(order.pick(cells))
        elif order.positions or self._columns:
            line = b",".join(self._fit(order, cells))
        else:
            return  # Nothing to write, and no table yet to write a blank row into.
        # A lone empty cell is quoted, since readers skip blank lines.
        self.append((line or b'""') + self._end, self._header)
        if order.has_numbers or not is_blank(line):
            self._rows += 1

    def _fit(self, order: CellOrder, cells: list[bytes]) -> Sequence[bytes]:
        """Make room for a new set of cells, and return the row's cells in the file's order."""
        known = set(self._columns)
        new = list(itertools.filterfalse(known.__contains__, order.positions))
        if order.ordered:
            self._first_columns = list(order.positions)
        if not self._is_in_order() and self._can_afford(2):
            self._rewrite([*self._first_columns, *self._all_columns(), *new])
        elif new and self._can_afford(1):
            # If this is the last rewrite that we can afford, it also adds the column for later keys.
            self._rewrite([*self._all_columns(), *new], late_column=not self._can_afford(2))
        elif new and LATE_COLUMN not in known:
            self._rewrite([*self._all_columns(), *new], late_column=True)
        elif new:
            self._late.update(dict.fromkeys(new))
            late = {name: cells[order.positions[name]].decode() for name in new}
            packed = text_cell(json.dumps(late, ensure_ascii=False, separators=(",", ":")))
            cells = [*cells, b""]
            return [packed if c == LATE_COLUMN else cells[order.positions.get(c, -1)] for c in self._columns]
        positions = list(map(order.positions.get, self._columns, itertools.repeat(-1)))
        pick = picker(positions, len(cells))
        order.pick = (lambda cells: pick([*cells, b""])) if -1 in positions else pick
        order.fitted_header = self._header
        return order.pick(cells)

    def _is_in_order(self) -> bool:
        return self._columns[: len(self._first_columns)] == self._first_columns

    def _all_columns(self) -> list[str]:
        return [*(name for name in self._columns if name != LATE_COLUMN), *self._late]

    def _can_afford(self, rewrites: int) -> bool:
        return self._rewritten + rewrites * self.size <= _FREE_REWRITE_BYTES + _REWRITES_PER_BYTE * self.size

    def _rewrite(self, names: Iterable[str], late_column: bool = False) -> None:
        """Stream the rows into a file with these columns, and put it in the old one's place."""
        columns = list(dict.fromkeys(names))
        if late_column:
            columns.append(LATE_COLUMN)
        bom = BOM_UTF8 if self._header.startswith(BOM_UTF8) else b""
        header = bom + b",".join(map(_header_cell, columns, itertools.repeat(self._escape_formulas))) + self._end
        lines = itertools.chain([header], self._moved_rows(columns))
        self._directory.replace(self.name, lines, durable=self._durable)
        self._rewritten += self.size
        self._header, self._columns, self._late = header, columns, {}
        stored = os.stat(self.path)
        self.size, self._inode = stored.st_size, stored.st_ino

    def _moved_rows(self, columns: list[str]) -> Iterator[bytes]:
        with open(self.path, "rb") as stream:
            if stream.read(len(self._header)) != self._header or os.path.getsize(self.path) != self.size:
                raise FileChangedError(self.path)
            has_late = self._columns[-1:] == [LATE_COLUMN]
            own = self._columns[:-1] if has_late else self._columns
            only_wider = LATE_COLUMN not in own and columns[: len(own)] == own
            for record in split_records(stream):
                line = record.rstrip(b"\r\n")
                if not line:
                    continue
                commas = without_quoted(line).count(b",")
                if only_wider and (not has_late or (line.endswith(b",") and commas >= len(own))):
                    yield (line + b"," * len(columns))[: len(line) + len(columns) - 1 - commas] + self._end
                else:
                    cells = self._cells_by_name(record)
                    yield (b",".join([cells.get(name, b"") for name in columns]) or b'""') + self._end

    def _cells_by_name(self, record: bytes) -> dict[str, bytes]:
        cells = dict(zip(self._columns, split_cells(record), strict=False))
        if packed := cells.pop(LATE_COLUMN, b""):
            late: dict[str, str] = json.loads(unquote(packed))
            cells.update({name: cell.encode() for name, cell in late.items()})
        return cells

    def _read_from(self, stream: IO[bytes], start: int) -> None:
        stream.seek(0)
        if stream.read(len(self._header)) != self._header:
            start = 0
        earlier = 0 if start else rows_set_aside(self._directory.path)
        logged = self._logged.after(earlier)
        # From now on the run is open, so any row that lacks its line end may be torn.
        self._logged = self._logged._replace(rows=math.inf)
        try:
            found = scan_existing(stream, self._escape_formulas, logged, start)
            self._columns = found.columns
            self._late = (self._late if start else {}) | self._find_late(stream, found, start)
        except ForeignDialectError as reason:
            stream.close()
            self._set_aside(str(reason))
            self._rows = 0
            self._catch_up()
            return
        if found.doubtful:
            self._keep_fragment(found.doubtful)
        if found.is_torn:
            os.ftruncate(stream.fileno(), found.whole_size)
        if found.missing_end:
            os.write(stream.fileno(), found.missing_end)
        if not start:
            self._header, self._end = found.header, line_end(found.header)
            self._rows = earlier
            self._durable = self._durable or bool(found.rows)  # An earlier run may have flushed them.
        self.size = found.whole_size + len(found.missing_end)
        self._rows += found.rows

    def _find_late(self, stream: IO[bytes], found: ExistingTable, start: int) -> dict[str, None]:
        names: dict[str, None] = {}
        if LATE_COLUMN in found.columns:
            stream.seek(start or len(found.header))
            whole = (record for record in split_records(stream) if not is_blank(record))
            try:
                for record in itertools.islice(whole, found.rows):
                    names.update(dict.fromkeys(self._cells_by_name(record)))
            except (ValueError, AttributeError):
                raise ForeignDialectError(f"its {LATE_COLUMN} column was edited") from None
        known = set(found.columns) if names else ()
        return {name: None for name in names if name not in known}

    def _set_aside(self, reason: str) -> None:
        file = self._directory.file
        aside = next(name for i in itertools.count(1) if not os.path.exists(file(name := f"progress.{i}.csv")))
        os.replace(self.path, file(aside))
        with suppress(FileNotFoundError):
            os.replace(file(config_history_of(self.name)), file(config_history_of(aside)))
        self._directory.problems.report(f"{self.path} cannot be continued, because {reason}. It is kept as {aside}.")

    def _keep_fragment(self, fragment: bytes) -> None:
        with open(self._directory.file("progress.torn.txt"), "ab") as stream:
            stream.write(fragment + b"\n")
        self._directory.problems.report(f"The unfinished last record of {self.path} was moved to progress.torn.txt.")

    def sync(self) -> None:
        self._durable = True
        super().sync()

    def close(self) -> None:
        super().close()
        if self._is_untidy():
            self._catch_up()  # Another writer may have tidied it already.
        if self._is_untidy():
            self._rewrite([*self._first_columns, *self._all_columns()])

    def _is_untidy(self) -> bool:
        return LATE_COLUMN in self._columns or (bool(self._columns) and not self._is_in_order())


class ForeignDialectError(Exception):
    """Our rows would not fit this file. The message says why."""


class ExistingTable(NamedTuple):
    header: bytes  # as it is in the file, with any byte-order mark and its line end
    columns: list[str]
    rows: int  # that are not blank
    whole_size: int  # up to the end of the last whole record
    #: Whether a part of a record follows that.
    is_torn: bool = False
    #: What to add to a last record that lacks only its line end.
    missing_end: bytes = b""
    #: A last record that is dropped as torn, but might have been whole.
    doubtful: bytes = b""
    #: The last whole record.
    last: bytes = b""


def line_end(header: bytes) -> bytes:
    return b"\r\n" if header.endswith(b"\r\n") else b"\n"


def set_aside_files(names: Iterable[str]) -> list[str]:
    """The earlier parts of the table, which could not be continued, oldest first."""
    return sorted(filter(_SET_ASIDE.fullmatch, names), key=lambda name: int(name.split(".")[1]))


def rows_set_aside(directory: str) -> int:
    """How many rows the `set_aside_files` have. The rows of ``progress.csv`` are numbered on from those."""
    return sum(_count_rows(os.path.join(directory, name)) for name in set_aside_files(os.listdir(directory)))


def _count_rows(path: str) -> int:
    from tune_loggers.formats.csv.layout import count_rows  # Few runs ever meet another dialect.

    with open(path, "rb") as stream:
        return count_rows(stream.read())


def extent(directory: str, logged: Logged) -> tuple[int, dict[str, Any]]:
    """How many results the table holds, and the numbers in the last of them. No file is changed."""
    earlier, path = rows_set_aside(directory), os.path.join(directory, PROGRESS_FILE)
    try:
        with open(path, "rb") as stream:
            found = scan_existing(stream, True, logged.after(earlier))
    except ForeignDialectError:
        return earlier + _count_rows(path), {}
    cells = zip(found.columns, split_cells(found.last), strict=False)
    return earlier + found.rows, {name: (as_object(b'{"":%b}' % cell) or {}).get("") for name, cell in cells}


def scan_existing(stream: IO[bytes], escape_formulas: bool, logged: Logged, start: int = 0) -> ExistingTable:
    """Read through a file, which may be torn or re-saved by a spreadsheet. Rows before ``start`` are skipped."""
    stream.seek(0)
    header = next(split_records(stream), b"")
    _check_header(header)
    if not header.endswith(b"\n") or ends_in_quotes(header):
        return ExistingTable(b"", [], 0, 0, bool(header), doubtful=header if b"\n" in header else b"")
    columns = [unquote(cell).decode() for cell in split_cells(header.removeprefix(BOM_UTF8))]
    columns = list(map(unescape, columns)) if escape_formulas else columns
    if "" in columns or len(set(columns)) < len(columns):
        raise ForeignDialectError("its first line is not a header of distinct names")
    rows, size, last = 0, stream.seek(start or len(header)), b""
    resaved = header.startswith(BOM_UTF8)
    has_commas = has_points = is_torn = False
    missing_end = doubtful = b""
    for record in split_records(stream):
        _check_encoding(record)
        bare = without_quoted(record)
        width = bare.count(b",") + 1
        is_open = b'"' in bare and ends_in_quotes(record)
        if width > len(columns) and not is_open:
            raise ForeignDialectError("it has rows with more cells than its header")
        if not has_points:
            has_points = bool(_DECIMAL_POINT.search(bare))
            has_commas = has_commas or _has_decimal_comma(record, columns, logged.text_columns)
        resaved = resaved or (rows == 0 and bool(SPREADSHEET_FLAG.search(bare)))
        if is_open or not record.endswith(b"\n"):  # Only the last record can be like this.
            complete = width == len(columns) and not is_open
            may_be_torn = logged.may_be_torn(header, bare, rows, size + len(record))
            if not complete or (may_be_torn and not resaved and not record.endswith(b"\r")):
                is_torn = True
                doubtful = record if complete or b"\n" in record else b""
                break
            missing_end = b"\n" if record.endswith(b"\r") else line_end(header)
        if not is_blank(record):
            rows += 1
        size += len(record)
        last = record
        if missing_end:
            break
    if has_commas and not has_points:
        raise ForeignDialectError("it has decimal commas")
    return ExistingTable(header, columns, rows, size, is_torn, missing_end, doubtful, last)


def _has_decimal_comma(record: bytes, columns: list[str], text_columns: Container[str]) -> bool:
    cells = zip(columns, split_cells(record), strict=False) if _DECIMAL_COMMA.search(record) else ()
    return any(name not in text_columns and _DECIMAL_COMMA.fullmatch(cell) for name, cell in cells)


def _check_header(header: bytes) -> None:
    bare = without_quoted(header.removeprefix(BOM_UTF8))
    if b"\0" in header:
        raise ForeignDialectError("it is not UTF-8")
    if not ends_in_quotes(bare) and (b";" in bare or b"\t" in bare):
        raise ForeignDialectError("it is not separated by commas")
    if not ends_in_quotes(bare) and b"\r" in bare.rstrip(b"\r\n"):
        raise ForeignDialectError("its lines end in carriage returns")
    _check_encoding(header)


def _check_encoding(record: bytes) -> None:
    if not record.isascii() and record.endswith(b"\n"):  # A tear may fall inside a character.
        try:
            record.decode()
        except UnicodeDecodeError:
            raise ForeignDialectError("it is not UTF-8") from None
