"""Decide whether, and how, an existing ``progress.csv`` can be continued."""

from __future__ import annotations

import os
import re
from codecs import BOM_UTF8
from collections.abc import Container, Iterable
from typing import IO, Any, NamedTuple

from tune_loggers.core.names import PROGRESS_FILE
from tune_loggers.formats.csv.dialect import Logged
from tune_loggers.formats.csv.text import (
    SPREADSHEET_FLAG,
    ends_in_quotes,
    is_blank,
    split_cells,
    split_records,
    unescape,
    unquote,
    without_quoted,
)
from tune_loggers.formats.json.writer import as_object

_DECIMAL_COMMA = re.compile(rb'"-?\d+,\d+(?:E[-+]\d+)?"')
_DECIMAL_POINT = re.compile(rb"(?:^|,)-?\d+(?:\.\d+|(?:\.\d+)?e[-+]?\d+)(?:,|\r?$)")
_SET_ASIDE = re.compile(r"progress\.(\d+)\.csv")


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
    """Rows are numbered through all parts, so these come before the first of ``progress.csv``."""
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
    _check_text(header, is_header=True)
    if not header.endswith(b"\n") or ends_in_quotes(header):
        return ExistingTable(b"", [], 0, 0, bool(header), doubtful=header if b"\n" in header else b"")
    columns = [unquote(cell).decode() for cell in split_cells(header.removeprefix(BOM_UTF8))]
    columns = list(map(unescape, columns)) if escape_formulas else columns
    if "" in columns or len(set(columns)) < len(columns):
        raise ForeignDialectError("its first line is not a header of distinct names")
    rows, size, last = 0, stream.seek(start or len(header)), b""
    resaved = header.startswith(BOM_UTF8)
    commas = points = False
    for record in split_records(stream):
        _check_text(record)
        bare = without_quoted(record)
        width = bare.count(b",") + 1
        is_open = b'"' in bare and ends_in_quotes(record)
        if width > len(columns) and not is_open:
            raise ForeignDialectError("it has rows with more cells than its header")
        if not points:
            points, commas = (
                bool(_DECIMAL_POINT.search(bare)),
                commas or _has_decimal_comma(record, columns, logged.text_columns),
            )
        resaved = resaved or (rows == 0 and bool(SPREADSHEET_FLAG.search(bare)))
        if is_open or not record.endswith(b"\n"):
            complete = width == len(columns) and not is_open
            may_be_torn = logged.may_be_torn(header, bare, rows, size + len(record))
            if complete and (resaved or record.endswith(b"\r") or not may_be_torn):
                end = b"\n" if record.endswith(b"\r") else line_end(header)
                found = ExistingTable(
                    header, columns, rows + (not is_blank(record)), size + len(record), missing_end=end
                )
                last = record
            else:
                doubtful = record if complete or b"\n" in record else b""
                found = ExistingTable(header, columns, rows, size, is_torn=True, doubtful=doubtful)
            break
        rows, size, last = rows + (not is_blank(record)), size + len(record), record
    else:
        found = ExistingTable(header, columns, rows, size)
    if commas and not points:
        raise ForeignDialectError("it has decimal commas")
    return found._replace(last=last)


def _has_decimal_comma(record: bytes, columns: list[str], text_columns: Container[str]) -> bool:
    cells = zip(columns, split_cells(record), strict=False) if _DECIMAL_COMMA.search(record) else ()
    return any(name not in text_columns and _DECIMAL_COMMA.fullmatch(cell) for name, cell in cells)


def _check_text(record: bytes, is_header: bool = False) -> None:
    if is_header:
        bare = without_quoted(record.removeprefix(BOM_UTF8))
        if b"\0" in record:
            raise ForeignDialectError("it is not UTF-8")
        if not ends_in_quotes(bare) and (b";" in bare or b"\t" in bare):
            raise ForeignDialectError("it is not separated by commas")
        if not ends_in_quotes(bare) and b"\r" in bare.rstrip(b"\r\n"):
            raise ForeignDialectError("its lines end in carriage returns")
    if not record.isascii() and record.endswith(b"\n"):  # A tear may fall inside a character.
        try:
            record.decode()
        except UnicodeDecodeError:
            raise ForeignDialectError("it is not UTF-8") from None
