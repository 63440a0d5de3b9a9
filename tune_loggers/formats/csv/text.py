"""CSV cells and records, as bytes.

The ``csv`` module is not used: it cannot tell where a record ends in the file or whether it is
torn, and its limit on a cell's size can be raised only for the whole process.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache

# Text that a spreadsheet would run. Quotes already in front count, so that escaping can be undone.
FORMULA_START = r"'*(?:[\t\r]|\s*[=+\-@])"
_FORMULA = re.compile(FORMULA_START)
#: A flag as a spreadsheet saves it.
SPREADSHEET_FLAG = re.compile(rb"(?:^|,)(?:TRUE|FALSE)(?:,|\r?$)")
# Semicolons, bars and tabs too: spreadsheets set up for them would split the cell there.
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^\s|^\ufeff')
_ORDINARY = re.compile(r'\w[^",;|\t\r\n\0]*')


def text_cell(text: str, escape_formulas: bool = True) -> bytes:
    """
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
