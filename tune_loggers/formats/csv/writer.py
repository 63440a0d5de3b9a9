"""A CSV file whose header grows."""

from __future__ import annotations

import itertools
import json
import math
import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import IO

from tune_loggers.core.flatten import picker
from tune_loggers.core.names import LATE_COLUMN, PROGRESS_FILE, config_history_of
from tune_loggers.formats.csv.dialect import Logged
from tune_loggers.formats.csv.existing import (
    ExistingTable,
    ForeignDialectError,
    line_end,
    rows_set_aside,
    scan_existing,
)
from tune_loggers.formats.csv.text import is_blank, split_cells, split_records, text_cell, unquote, without_quoted
from tune_loggers.storage.append import FileChangedError, LineFile
from tune_loggers.storage.directory import Directory

# Widening rewrites the file. All rewrites together may cost this much, plus a multiple of its size.
_FREE_REWRITE_BYTES = 4 * 2**20
_REWRITES_PER_BYTE = 8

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
    """Always a valid, rectangular table.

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
        self._rows += order.has_numbers or not is_blank(line)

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
            own = self._columns[: len(self._columns) - has_late]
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
        # From now on the run is open, so any row that lacks its line end may be torn.
        logged, self._logged = self._logged.after(earlier), self._logged._replace(rows=math.inf)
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
        self.size, self._rows = found.whole_size + len(found.missing_end), self._rows + found.rows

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
