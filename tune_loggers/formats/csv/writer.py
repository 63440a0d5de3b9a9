"""A CSV file whose header grows."""

from __future__ import annotations

import itertools
import json
import os
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import IO

from tune_loggers.core.flatten import picker
from tune_loggers.core.names import LATE_COLUMN, PROGRESS_FILE, config_history_of
from tune_loggers.formats.csv.survey import ForeignDialectError, Survey, line_end, survey
from tune_loggers.formats.csv.text import is_blank, split_cells, split_records, text_cell, unquote, without_quoted
from tune_loggers.storage import files
from tune_loggers.storage.directory import RunDir
from tune_loggers.storage.line_file import LineFile

# Widening rewrites the file. All rewrites together may cost this much, plus a multiple of its size.
_FREE_REWRITE_BYTES = 4 * 2**20
_REWRITES_PER_BYTE = 8

_header_cell = lru_cache(maxsize=4096)(text_cell)  # Every rewrite, in every trial, spells the same names.


class Layout:
    """Where the cell of each column is in a result's list of cells, whose last item is empty."""

    def __init__(self, positions: dict[str, int], ordered: bool = False) -> None:
        self.positions = positions
        #: Whether these columns must come first, in this order.
        self.ordered = ordered
        self.fitted_header: bytes | None = None
        self.pick: Callable[[Sequence[bytes]], Sequence[bytes]] = tuple


class CsvFile(LineFile[tuple[Layout, list[bytes]]]):
    """Always a valid, rectangular table.

    When new keys come faster than the file can be rewritten cheaply, their cells go as JSON into
    one extra column, `LATE_COLUMN`, which the next rewrite, or `close`, spreads out. A new order of
    the columns waits in the same way.
    """

    def __init__(self, run: RunDir, escape_formulas: bool) -> None:
        self._escape_formulas = escape_formulas
        self._header = b""
        self._columns: list[str] = []
        self._end = b"\n"
        self._late: dict[str, None] = {}  # the names inside LATE_COLUMN, in order
        self._first_columns: list[str] = []  # the latest ordered layout's
        self._rewritten = 0
        self._durable = False
        super().__init__(run, PROGRESS_FILE)

    def _append(self, record: tuple[Layout, list[bytes]]) -> None:
        layout, cells = record
        if layout.fitted_header is self._header:
            line = b",".join(layout.pick(cells))
        elif layout.positions or self._columns:
            line = b",".join(self._fit(layout, cells))
        else:
            return  # Nothing to write, and no table yet to write a blank row into.
        # A lone empty cell is quoted, since readers skip blank lines.
        self._size = files.append(self._path, (line or b'""') + self._end, self._size, self._header)
        self.rows += not is_blank(line)

    def _fit(self, layout: Layout, cells: list[bytes]) -> Sequence[bytes]:
        """Make room for a new layout, and return the row's cells in the file's order."""
        known = set(self._columns)
        new = list(itertools.filterfalse(known.__contains__, layout.positions))
        if layout.ordered:
            self._first_columns = list(layout.positions)
        if not self._is_in_order() and self._can_afford(2):
            self._rewrite([*self._first_columns, *self._all_columns(), *new])
        elif new and self._can_afford(1):
            # Keep the next rewrite in hand: the late column must be there before it is needed.
            self._rewrite([*self._all_columns(), *new], late_column=not self._can_afford(2))
        elif new and LATE_COLUMN not in known:
            self._rewrite([*self._all_columns(), *new], late_column=True)
        elif new:
            self._late.update(dict.fromkeys(new))
            late = {name: cells[layout.positions[name]].decode() for name in new}
            packed = text_cell(json.dumps(late, ensure_ascii=False, separators=(",", ":")))
            return [packed if c == LATE_COLUMN else cells[layout.positions.get(c, -1)] for c in self._columns]
        layout.pick = picker(list(map(layout.positions.get, self._columns, itertools.repeat(len(cells) - 1))))
        layout.fitted_header = self._header
        return layout.pick(cells)

    def _is_in_order(self) -> bool:
        return self._columns[: len(self._first_columns)] == self._first_columns

    def _all_columns(self) -> list[str]:
        return [*(name for name in self._columns if name != LATE_COLUMN), *self._late]

    def _can_afford(self, rewrites: int) -> bool:
        return self._rewritten + rewrites * self._size <= _FREE_REWRITE_BYTES + _REWRITES_PER_BYTE * self._size

    def _rewrite(self, names: Iterable[str], late_column: bool = False) -> None:
        """Stream the rows into a file with these columns, and put it in the old one's place."""
        columns = list(dict.fromkeys(names))
        if late_column:
            columns.append(LATE_COLUMN)
        bom = BOM_UTF8 if self._header.startswith(BOM_UTF8) else b""
        header = bom + b",".join(map(_header_cell, columns, itertools.repeat(self._escape_formulas))) + self._end
        self._run.replace(self._name, itertools.chain([header], self._moved_rows(columns)), durable=self._durable)
        self._rewritten += self._size
        self._header, self._columns, self._late = header, columns, {}
        self._size = os.path.getsize(self._path)

    def _moved_rows(self, columns: list[str]) -> Iterator[bytes]:
        if self._size == 0 and not os.path.exists(self._path):  # the first row
            return
        with open(self._path, "rb") as stream:
            if stream.read(len(self._header)) != self._header or os.path.getsize(self._path) != self._size:
                raise files.FileChangedError(f"{self._path} was changed by another program")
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

    def _adopt(self) -> None:
        self._size = -1
        try:
            with open(self._path, "rb") as stream:
                found = survey(stream, self._escape_formulas)
                size = stream.seek(0, os.SEEK_END)
                self._columns = found.columns
                self._late = self._find_late(stream, found)
        except FileNotFoundError:
            found, size, self._late = Survey(b"", [], 0, 0), 0, {}
        except ForeignDialectError as reason:
            self._set_aside(str(reason))
            return self._adopt()
        if found.doubtful:
            self._keep_fragment(found.doubtful)
        if size != found.whole_size:
            os.truncate(self._path, found.whole_size)
        size = files.append(self._path, found.missing_end, size) if found.missing_end else found.whole_size
        self._header, self._columns, self._end = found.header, found.columns, line_end(found.header)
        self._size, self.rows = size, found.rows
        self._durable = self._durable or bool(found.rows)  # An earlier run may have flushed them.

    def _find_late(self, stream: IO[bytes], found: Survey) -> dict[str, None]:
        names: dict[str, None] = {}
        if LATE_COLUMN in found.columns:
            stream.seek(len(found.header))
            whole = (record for record in split_records(stream) if not is_blank(record))
            try:
                for record in itertools.islice(whole, found.rows):
                    names.update(dict.fromkeys(self._cells_by_name(record)))
            except (ValueError, AttributeError):
                raise ForeignDialectError(f"its {LATE_COLUMN} column was edited") from None
        return {name: None for name in names if name not in found.columns}

    def _set_aside(self, reason: str) -> None:
        aside = next(n for i in itertools.count(1) if not os.path.exists(self._run.file(n := f"progress.{i}.csv")))
        os.replace(self._path, self._run.file(aside))
        with suppress(FileNotFoundError):
            os.replace(self._run.file(config_history_of(self._name)), self._run.file(config_history_of(aside)))
        self._run.problems.report(f"{self._path} cannot be continued, because {reason}. It is kept as {aside}.")

    def _keep_fragment(self, fragment: bytes) -> None:
        with open(self._run.file("progress.torn.txt"), "ab") as stream:
            stream.write(fragment + b"\n")
        self._run.problems.report(f"The unfinished last record of {self._path} was moved to progress.torn.txt.")

    def sync(self) -> None:
        self._durable = True
        super().sync()

    def close(self) -> None:
        super().close()
        if self._is_untidy():
            with files.folder_lock(self._run.path):
                self._adopt()
                if self._is_untidy():
                    self._rewrite([*self._first_columns, *self._all_columns()])

    def _is_untidy(self) -> bool:
        return LATE_COLUMN in self._columns or (bool(self._columns) and not self._is_in_order())
