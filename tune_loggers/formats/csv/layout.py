"""Find the separator, the header and the sound rows of a CSV file."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from itertools import islice, zip_longest
from typing import NamedTuple

from tune_loggers.core.decoding import UnreadableError, Warn, as_utf8, ignore
from tune_loggers.core.names import STEP_KEYS
from tune_loggers.formats.csv.dialect import (
    Logged,
    ends_in_quotes,
    is_blank,
    split_cells,
    split_records,
    texts_of,
    without_quoted,
)

_SEPARATORS = (b",", b";", b"\t", b"|")
_DECLARED_SEPARATOR = re.compile(rb'"?sep=([,;\t|])"?[,;\t]*\r?\n', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_HAS_NUMBER = {
    separator: re.compile(
        rb'(?:^|[%b])[" ]*[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?[" ]*(?:[%b]|$)' % (separator, separator)
    ).search
    for separator in _SEPARATORS
}
# A crash leaves zeros in place of whole blocks, or of a number's digits. A text may have one or two.
_ZEROS_OF_A_CRASH = re.compile(rb"^\0|\0{4}|(?:^|[,;\t|])[-+.\de]*\0[-+.\de\0]*(?:[,;\t|]|$)")
_NOT_IN_OUR_HEADER = re.compile(rb"[;\t|]|(?:^|,)[ ,]|,\r?\n")
_MAX_TITLE_LINES = 30
_MAX_RESYNCS = 100


class Section(NamedTuple):
    """A header and its rows. A program that appends to a file may write a new header, with other columns."""

    names: list[str]
    records: list[bytes]  # each with a cell for every name, and without its line end
    #: Set if ``records`` is one text of so many rows.
    joined: int | None = None

    @property
    def rows(self) -> int:
        return len(self.records) if self.joined is None else self.joined


class Layout(NamedTuple):
    separator: bytes
    sections: list[Section]
    lost: list[int]  # as in `Rows`
    #: Whether the file shows signs of a spreadsheet, or of an editor.
    resaved: bool = False

    @property
    def rows(self) -> int:
        return sum(section.rows for section in self.sections)


def find_layout(data: bytes, warn: Warn, logged: Logged, *, resaved: bool, skipped_lines: int = 0) -> Layout:
    """``resaved`` says that the file's encoding shows it was written by another program.

    ``skipped_lines`` counts the sound lines after the header that are missing from ``data``.
    """
    declared = _DECLARED_SEPARATOR.match(data)
    lines = data[declared.end() if declared else 0 :].splitlines(keepends=True)
    separator, names, header, body_start = _find_header(lines, declared and declared[1], is_ours=logged.rows > 0)
    if not names:
        return Layout(separator, [], [])
    if body_start == len(lines) and not header.endswith((b"\n", b"\r")):
        warn("ends inside its header")
    resaved = resaved or separator != b"," or header.endswith(b"\r") or len(header.splitlines()) < body_start
    layout = Layout(separator, [Section(names, [])], [], resaved)
    may_be_torn = partial(logged.may_be_torn, header, size=len(data))
    damaged, short = _add_records(layout, lines, body_start, logged, may_be_torn, warn)
    damaged, short = ([line + skipped_lines for line in numbers] for numbers in (damaged, short))
    if damaged and not (layout.rows or skipped_lines):
        raise UnreadableError(f"line {damaged[0]} does not fit the {len(names)} column(s) of the header")
    if damaged:
        warn(f"has {len(damaged)} line(s) that do not fit its header and are left out; the first is line {damaged[0]}")
    if short:
        warn(f"has {len(short)} row(s) with too few cells, read as ending in blanks; the first is line {short[0]}")
    return layout._replace(resaved=resaved or bool(declared))


def whole_records_size(data: bytes) -> int:
    """Where the last line ends that is not inside a quoted cell."""
    end = data.rfind(b"\n") + 1
    quotes = data.count(b'"', 0, end) if b'"' in data else 0
    while quotes % 2:
        start = data.rfind(b"\n", 0, end - 1) + 1
        quotes, end = quotes - data.count(b'"', start, end), start
    return end


def count_rows(data: bytes) -> int:
    """How many rows a file in any dialect has, damaged ones included."""
    try:
        layout = find_layout(as_utf8(data, ignore), ignore, Logged(), resaved=True)
    except UnreadableError:
        return 0
    return layout.rows + len(layout.lost)


def _find_header(lines: list[bytes], declared: bytes | None, is_ours: bool) -> tuple[bytes, list[str], bytes, int]:
    """The separator, and what `_header` gives for it."""
    if is_ours and not declared:  # The first record is the header, unless someone has saved the file differently.
        header, row, *_ = *islice(split_records(lines), 2), b"", b""
        bare = without_quoted(header)
        if b"," in bare and bare.count(b",") == without_quoted(row).count(b",") and not _NOT_IN_OUR_HEADER.search(bare):
            return b",", texts_of(header), header, len(header.splitlines())
    headers = {separator: _header(lines, separator) for separator in ([declared] if declared else _SEPARATORS)}
    for candidate, (names, _, body_start) in headers.items():
        _check_not_in_one_column(names, lines[body_start : body_start + 1], candidate)
    if not declared and not any(b"|" in line for line in lines[headers[b"|"][2] :][:_MAX_TITLE_LINES]):
        del headers[b"|"]  # The bar is part of a name, as in "H(y|x)".
    separator = max(headers, key=lambda candidate: _likeness(headers[candidate][0]))
    return separator, *headers[separator]


def _likeness(names: list[str]) -> tuple[bool, int]:
    """How much a row looks like a header."""
    return any(name.strip().lower() in STEP_KEYS for name in names), sum(map(bool, names))


def _check_not_in_one_column(names: list[str], first_lines: list[bytes], separator: bytes) -> None:
    """A spreadsheet that expects another separator puts each line in one cell, and saves it that way."""
    if not (names and first_lines and "," in names[0]) or any(names[1:]):
        return
    cells = split_cells(first_lines[0], separator)
    is_wrapped = len(names) > 1 or (separator == b"," and not cells[0].startswith(b'"['))
    if is_wrapped and not any(cells[1:]) and cells[0].count(b",") >= names[0].count(","):
        raise UnreadableError("each row is in a single cell; split that column at its commas, and save it again")


def _header(lines: list[bytes], separator: bytes) -> tuple[list[str], bytes, int]:
    """Its names, its text and the line after it.

    It is the first row that names a step key, or else the widest of the rows before the first number.
    """
    best: tuple[list[str], bytes, int] = ([], b"", 0)
    position, after_gap, after_number = 0, False, False
    for record in islice(split_records(lines, separator), _MAX_TITLE_LINES):
        position += len(record.splitlines())
        names = texts_of(record, separator)
        (has_step, width), (_, best_width) = _likeness(names), _likeness(best[0])
        has_number = any(map(_NUMBER.fullmatch, names))
        if has_step and (width > best_width or not has_number):
            return names, record, position
        after_number = after_number or (has_number and best_width > 0)
        if not after_number and (width > best_width or (width == best_width == 1 and after_gap)):
            best = names, record, position
        after_gap = not record.strip()
    return best


def _new_header(line: bytes, section: Section, separator: bytes, logged: Logged) -> list[str] | None:
    """A row's names, if it is a header: it has no number and no gap, and it names a column that held numbers."""
    if _HAS_NUMBER[separator](line):
        return None
    names, old = texts_of(line, separator), section.names
    known = set(filter(None, old))
    # Our logger may have written a column's name as a value, but only into a column of text.
    above_names = [column for column, name in zip_longest(old, names) if name in known]
    if all(column in logged.text_columns for column in above_names):
        return None
    if names == old:
        return names
    if len(set(names)) < len(names) or ("" in names and "" not in old):
        return None
    if not section.records:
        return names if set(names) >= set(old) else None
    last = zip(old, texts_of(section.records[-1], separator), strict=False)
    return names if any(name in names and _NUMBER.fullmatch(cell) for name, cell in last) else None


def _add_records(
    layout: Layout,
    lines: list[bytes],
    position: int,
    logged: Logged,
    may_be_torn: Callable[[bytes, int], bool],
    warn: Warn,
) -> tuple[list[int], list[int]]:
    """Fill the layout from the line at ``position`` on. Returns the numbers of the damaged lines, and of the short."""
    separator, section = layout.separator, layout.sections[-1]
    damaged: list[int] = []
    short: list[int] = []
    records = split_records(islice(lines, position, None), separator)
    while (record := next(records, None)) is not None:
        line, first_line = record.rstrip(b"\r\n"), position + 1
        spans = len(record.splitlines()) if b'"' in record else 1
        position += spans
        bare = without_quoted(line, separator)
        extra = bare.count(separator) + 1 - len(section.names)
        is_open = b'"' in bare and ends_in_quotes(line, separator)
        has_zeros = b"\0" in line and _ZEROS_OF_A_CRASH.search(bare)
        if is_blank(line, separator):
            continue
        if not is_open and line != record and (names := _new_header(line, section, separator, logged)):
            if names != section.names:
                layout.sections.append(section := Section(names, []))
        elif is_open or has_zeros or (extra > 0 and not bare.endswith(separator * extra)) or (extra and spans > 1):
            damaged.append(first_line)
            layout.lost.append(layout.rows)
            if spans > 1 and len(damaged) < _MAX_RESYNCS:  # A stray quote has swallowed the next rows.
                position = first_line
                records = split_records(islice(lines, position, None), separator)
        elif line == record and (
            extra < 0 or (not layout.resaved and may_be_torn(bare, layout.rows + len(layout.lost)))
        ):
            warn("has no line end after its last row, which may be unfinished and is left out")
        elif extra < 0 and damaged and damaged[-1] == first_line - 1:
            damaged.append(first_line)  # the rest of a damaged record
        else:
            short += [first_line] * (extra < 0)
            section.records.append(line[: len(line) - extra] if extra > 0 else line + separator * -extra)
    return damaged, short
