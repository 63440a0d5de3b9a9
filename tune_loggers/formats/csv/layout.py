"""Find the separator, the header and the sound rows of a CSV file."""

from __future__ import annotations

import io
import re
from bisect import bisect
from functools import lru_cache
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tune_loggers.core.columns import cut_cells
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

_Indices = NDArray[np.intp]

_SEPARATORS = (b",", b";", b"\t", b"|")
_DECLARED_SEPARATOR = re.compile(rb'"?sep=([,;\t|])"?[,;\t]*\r?\n', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*(e[-+]?\d+)?\s*", re.IGNORECASE)
_HAS_NUMBER = {
    separator: re.compile(rb'(?:^|[%b])[" ]*[-+]?\d[\d.,]*(?:[eE][-+]?\d+)?[" ]*(?:[%b\r]|$)' % (separator, separator))
    for separator in _SEPARATORS
}
# A crash leaves zeros in place of whole blocks, or of a number's digits. A text may have one or two.
_ZEROS_OF_A_CRASH = re.compile(rb"^\0|\0{4}|(?:^|[,;\t|])[-+.\de]*\0[-+.\de\0]*(?:[,;\t|]|$)")
_NOT_IN_OUR_HEADER = re.compile(rb"[;\t|]|(?:^|,)[ ,]|,\r?\n")
_MAX_TITLE_LINES = 30
_MAX_RESYNCS = 100
_QUOTE, _LINE_FEED, _RETURN = b'"\n\r'


class Header(NamedTuple):
    separator: bytes
    names: list[str]
    #: As it is in the file, with its line end.
    text: bytes
    #: How many bytes and lines of the file come before the first row.
    size: int
    lines: int
    #: Whether the file shows signs of a spreadsheet, or of an editor.
    is_resaved: bool


class Section(NamedTuple):
    """Rows that each have a cell for every name. A program that appends to a file may begin another with a header."""

    names: list[str]
    data: bytes
    #: The offset of the separator or line feed after each cell. The next cell starts right after that.
    ends: _Indices
    #: For each row, the index in ``ends`` of its first cell.
    first_cells: _Indices
    may_have_quotes: bool = True

    def cells(self, places: list[int]) -> list[tuple[pa.Array, bool]]:
        """The columns at these places, as text without its quotes, and whether each had any. No other is looked at."""
        codes, cells = np.frombuffer(self.data, np.uint8), self.first_cells[:, None] + np.array(places, np.intp)
        starts, ends = self.ends.take(cells - 1) + 1, self.ends.take(cells)
        if places and places[-1] == len(self.names) - 1:
            ends[:, -1] -= codes[ends[:, -1] - 1] == _RETURN
        if not self.may_have_quotes:
            return [(texts, False) for texts in cut_cells(self.data, starts, ends)]
        is_quoted = (codes.take(starts) == _QUOTE) & (codes.take(ends - 1) == _QUOTE)
        columns = cut_cells(self.data, starts + is_quoted, ends - is_quoted)
        has_quotes = is_quoted.any(axis=0).tolist()
        for at in np.flatnonzero(has_quotes):
            columns[at] = pc.if_else(is_quoted[:, at], pc.replace_substring(columns[at], '""', '"'), columns[at])
        return list(zip(columns, has_quotes, strict=True))


class SoundRows(NamedTuple):
    """The rows that a file begins with, up to the first that may be damaged, unfinished or a further header."""

    section: Section
    #: How many bytes and lines of the file they end after.
    size: int
    lines: int


def find_header(data: bytes, is_ours: bool) -> Header:
    """The first record is the header, unless someone has saved the file differently, or put a title above it."""
    declared = _DECLARED_SEPARATOR.match(data)
    if is_ours and not declared:
        text, row, *_ = *islice(split_records(io.BytesIO(data)), 2), b"", b""
        if (header := _header_as_we_write_it(text)) and without_quoted(row).count(b",") == len(header.names) - 1:
            return header
    start = declared.end() if declared else 0
    head = b"".join(islice(io.BytesIO(data), 2 * _MAX_TITLE_LINES))[start:]
    lines = head.splitlines(keepends=True)
    candidates = [declared[1]] if declared else [one for one in _SEPARATORS if one == b"," or one in head]
    headers = {separator: _header(lines, separator) for separator in candidates}
    for candidate, (names, _, count) in list(headers.items()):
        _check_not_in_one_column(names, lines[count : count + 1], candidate)
        if candidate == b"|" and not declared and not any(b"|" in line for line in lines[count:]):
            del headers[b"|"]  # The bar is part of a name, as in "H(y|x)".
    separator = max(headers, key=lambda candidate: _likeness(headers[candidate][0]))
    names, text, count = headers[separator]
    is_resaved = separator != b"," or text.endswith(b"\r") or len(text.splitlines()) < count
    return Header(separator, names, text, start + sum(map(len, lines[:count])), count, is_resaved)


@lru_cache(maxsize=16)  # A sweep's trials have the same header.
def _header_as_we_write_it(text: bytes) -> Header | None:
    bare = without_quoted(text)
    is_ours = b"," in bare and not _NOT_IN_OUR_HEADER.search(bare)
    return Header(b",", texts_of(text), text, len(text), len(text.splitlines()), False) if is_ours else None


def sound_rows(data: bytes, header: Header, is_whole_file: bool = True) -> SoundRows:
    """The undamaged rows at the start, which in most files are all. numpy and Arrow check them without the GIL."""
    codes, width = np.frombuffer(data, np.uint8), len(header.names)
    ends, last_cells, line_feeds, has_quotes = _cell_ends(codes, header)
    line_ends, first_cells, count = ends.take(last_cells), last_cells[:-1] + 1, len(last_cells) - 1
    has_all_cells, first_bytes = np.diff(last_cells) == width, codes.take(line_ends[:-1] + 1).tobytes()
    # Mostly each row begins with a digit, unlike the header. Otherwise a row with any number is no blank or header.
    if not (has_all_cells.all() and first_bytes.isdigit() and not header.text[:1].isdigit()):
        buffers = [None, pa.py_buffer(line_ends.astype(np.int64)), pa.py_buffer(data)]
        rows = pa.Array.from_buffers(pa.large_binary(), count, buffers)  # Each begins with the line feed before it.
        has_number = pc.match_substring_regex(rows, _HAS_NUMBER[header.separator].pattern.decode().replace("^", "\n"))
        is_sound = has_all_cells & has_number.to_numpy(zero_copy_only=False)
        for row in np.flatnonzero(~is_sound).tolist():
            if not is_blank(line := data[line_ends[row] + 1 : line_ends[row + 1]], header.separator):
                is_sound[row] = has_all_cells[row] and set(header.names).isdisjoint(texts_of(line, header.separator))
                if not is_sound[row]:
                    count = row
                    break
        first_cells = first_cells[:count][is_sound[:count]]
    size = int(line_ends[count]) + 1
    # If more follows, the last row goes with that, since a further header is known by the row before it.
    if first_cells.size and not (is_whole_file and size == len(data)):
        first_cells, size = first_cells[:-1], int(ends[first_cells[-1] - 1]) + 1
    lines = header.lines + bisect(line_feeds, size - 1) - 1
    return SoundRows(Section(header.names, data, ends, first_cells, has_quotes), size, lines)


def _cell_ends(codes: NDArray[np.uint8], header: Header) -> tuple[_Indices, _Indices, _Indices, bool]:
    """Where separators and line feeds are outside quotes, which of those end a row, and where all line feeds are.

    They begin with the header's last byte, and stop at any zero, stray quote or stray carriage return. The flag is
    false if the rows have no quotes.
    """
    separator = ord(header.separator)
    # One pass finds those and the quotes, and hardly any part of a number.
    is_special = codes <= separator if separator == ord(",") else (codes <= _QUOTE) | (codes == separator)
    is_special[: header.size - 1], is_special[header.size - 1] = False, True
    offsets = np.flatnonzero(is_special)
    found = codes.take(offsets)
    found[0] = _LINE_FEED
    last_cells = np.flatnonzero(is_line_feed := found == _LINE_FEED)
    line_feeds = offsets.take(last_cells)
    others = np.flatnonzero((found != separator) & ~is_line_feed)
    if not others.size:
        return offsets, last_cells, line_feeds, False
    kinds, before, after = (codes.take(offsets[others] + step, mode="clip") for step in (0, -1, 1))
    is_quote, may_adjoin_a_quote = kinds == _QUOTE, np.zeros(256, bool)
    may_adjoin_a_quote[[separator, _LINE_FEED, _QUOTE]] = True
    is_outside = ~np.logical_xor.accumulate(is_quote)  # of quotes, from each of the others on
    opens, closes = is_quote & ~is_outside, is_quote & is_outside
    is_stray = (opens & ~may_adjoin_a_quote[before]) | (closes & ~may_adjoin_a_quote[after] & (after != _RETURN))
    is_stray |= (kinds == 0) | ((kinds == _RETURN) & is_outside & (after != _LINE_FEED))
    is_end = np.append(True, is_outside).repeat(np.diff(others, prepend=0, append=len(found)))
    is_end[others] = is_end[others[is_stray].min(initial=len(found)) :] = False
    ends = offsets[is_end]
    return ends, ends.searchsorted(line_feeds[is_end[last_cells]]), line_feeds, bool(is_quote.any())


def other_rows(
    data: bytes, header: Header, sound: SoundRows, logged: Logged, warn: Warn
) -> tuple[list[Section], list[int]]:
    """Check the rows after the sound ones line by line. Returns the good ones, and the others as in `Rows.lost`."""
    if sound.size == len(data):
        return [], []
    separator, lines = header.separator, data[sound.size :].splitlines(keepends=True)
    names, good, rows, position = header.names, list[bytes](), len(sound.section.first_cells), 0
    sections, lost = [(names, good)], list[int]()
    damaged: list[int] = []
    short: list[int] = []
    records = split_records(lines, separator)
    while (record := next(records, None)) is not None:
        line, first_line = record.rstrip(b"\r\n"), sound.lines + position + 1
        spans = len(record.splitlines()) if b'"' in record else 1
        position += spans
        bare = without_quoted(line, separator)
        extra = bare.count(separator) + 1 - len(names)
        is_open = b'"' in bare and ends_in_quotes(line, separator)
        has_zeros = b"\0" in line and _ZEROS_OF_A_CRASH.search(bare)
        if is_blank(line, separator):
            continue
        if not is_open and line != record and (new := _new_header(line, names, good, separator, logged)):
            if new != names:
                sections.append((names := new, good := []))
        elif is_open or has_zeros or (extra > 0 and not bare.endswith(separator * extra)) or (extra and spans > 1):
            damaged.append(first_line)
            lost.append(rows)
            if spans > 1 and len(damaged) < _MAX_RESYNCS:  # A stray quote has swallowed the next rows.
                position -= spans - 1
                records = split_records(islice(lines, position, None), separator)
        elif line == record and (
            extra < 0 or (not header.is_resaved and logged.may_be_torn(header.text, bare, rows + len(lost), len(data)))
        ):
            warn("has no line end after its last row, which may be unfinished and is left out")
        elif extra < 0 and damaged and damaged[-1] == first_line - 1:
            damaged.append(first_line)  # the rest of a damaged record
        else:
            if extra < 0:
                short.append(first_line)
            good.append(line[: len(line) - extra] if extra > 0 else line + separator * -extra)
            rows += 1
    if damaged and not rows:
        raise UnreadableError(f"line {damaged[0]} does not fit the {len(header.names)} column(s) of the header")
    if damaged:
        warn(f"has {len(damaged)} line(s) that do not fit its header and are left out; the first is line {damaged[0]}")
    if short:
        warn(f"has {len(short)} row(s) with too few cells, read as ending in blanks; the first is line {short[0]}")
    return [_section(names, good, separator) for names, good in sections], lost


def _section(names: list[str], records: list[bytes], separator: bytes) -> Section:
    ends = np.cumsum([0, *(len(cell) + 1 for record in records for cell in split_cells(record, separator))])
    return Section(names, b"\n".join([b"", *records, b""]), ends, np.arange(len(records)) * len(names) + 1)


def count_rows(data: bytes) -> int:
    """How many rows a file in any dialect has, damaged ones included."""
    try:
        header = find_header(text := as_utf8(data, ignore), is_ours=False)
        if not header.names:
            return 0
        sound = sound_rows(text, header)
        sections, lost = other_rows(text, header, sound, Logged(), ignore)
    except UnreadableError:
        return 0
    return sum(len(section.first_cells) for section in (sound.section, *sections)) + len(lost)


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
    """The header's names, its text, and the index of the line after it.

    It is the first row that names a step key, or else the widest of the rows before the first number.
    """
    best: tuple[list[str], bytes, int] = ([], b"", 0)
    position, after_gap, after_number = 0, False, False
    for record in islice(split_records(lines, separator), _MAX_TITLE_LINES):
        position += len(record.splitlines())
        if after_number and not any(key.encode() in record.lower() for key in STEP_KEYS):
            continue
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


def _new_header(
    line: bytes, old: list[str], records: list[bytes], separator: bytes, logged: Logged
) -> list[str] | None:
    """A row's names, if it is a header: it has no number and no gap, and it names a column that held numbers."""
    if _HAS_NUMBER[separator].search(line):
        return None
    names, known = texts_of(line, separator), set(filter(None, old))
    # Our logger may have written a column's name as a value, but only into a column of text.
    above_names = [column for column, name in zip_longest(old, names) if name in known]
    if all(column in logged.text_columns for column in above_names):
        return None
    if names == old:
        return names
    if len(set(names)) < len(names) or ("" in names and "" not in old):
        return None
    if not records:
        return names if set(names) >= set(old) else None
    last = zip(old, texts_of(records[-1], separator), strict=False)
    return names if any(name in names and _NUMBER.fullmatch(cell) for name, cell in last) else None
