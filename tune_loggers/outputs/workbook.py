"""Tables as an Excel workbook."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import pyarrow as pa

from tune_loggers.analysis.lines import Line
from tune_loggers.core.columns import WALL_TIME, values_of
from tune_loggers.core.problems import log
from tune_loggers.core.text import escape_controls, listed

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
_MAX_EXCEL_CHARS = 32_767
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits
# A float is written with 16 digits, which would round the very largest up to infinity. Excel has no tiny ones.
_FLOAT_RANGE = (2.3e-308, 1.79e308)
_CELLS_PER_BATCH = 1_000_000
_DAYS_TO_1970 = 25569  # Excel's dates are days since 1900.

#: Pairs of a column's position and a value.
_Cells = Iterable[tuple[int, Any]]
#: A header, and the rows below it.
Sheet = tuple[Sequence[str], Iterable[_Cells]]


class Bold(str):
    """Text for a cell that stands out."""


class Chart(NamedTuple):
    metric: str
    x_label: str
    #: The lines to draw, with their labels, the best first. ``total`` also counts those that were left out.
    lines: Sequence[tuple[str, Line]]
    total: int


def write_workbook(
    path: str, sheets: Mapping[str, Sheet], chart: Chart | None = None, remarks: Sequence[str] = ()
) -> None:
    """A sheet that is full goes on in ``name 2`` and so on. The chart is put beside the sheet ``summary``.

    The workbook opens on the ``remarks``, but they come last, since programs read the first sheet.
    """
    import xlsxwriter

    with tempfile.TemporaryDirectory(dir=os.path.dirname(path), suffix=".tmp") as scratch:
        try:
            with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True}) as book:
                too_long = {title for name, sheet in sheets.items() for title in _write_sheets(book, name, *sheet)}
                if chart:
                    _add_chart(book, chart, len(sheets["summary"][0]) + 1)
                if remarks:
                    _add_remarks(book, remarks)
        except xlsxwriter.exceptions.XlsxFileError as error:
            raise OSError(str(error)) from error
    if too_long:
        names = listed([repr(name[:80]) for name in sorted(too_long)])
        log.warning("Cells of %s are too long for Excel, and hold a note; .csv and .parquet keep them.", names)


def filled_columns(tables: Iterable[pa.Table]) -> Iterator[list[tuple[int, pa.Array]]]:
    """For each batch of rows, the first column and the others that have a value there, with their positions."""
    for table in tables:
        count = max(_CELLS_PER_BATCH // table.num_columns, 1)
        for start in range(0, table.num_rows, count):
            columns = enumerate(table.slice(start, count).columns)
            yield [(at, one.combine_chunks()) for at, one in columns if not at or one.null_count < len(one)]


def rows_of(tables: Iterable[pa.Table]) -> Iterator[_Cells]:
    for columns in filled_columns(tables):
        places = [place for place, _ in columns]
        for values in zip(*(values_of(column) for _, column in columns), strict=True):
            yield zip(places, values, strict=True)


def _write_sheets(book: Any, name: str, header: Sequence[str], rows: Iterable[_Cells]) -> set[str]:
    """Returns the names of the columns that had a cell too long for Excel."""
    if len(header) > MAX_COLUMNS:
        raise ValueError(
            f"The table has {len(header):,} columns, and Excel allows {MAX_COLUMNS:,}; "
            "narrow it with --include or --exclude, or export to .csv or .parquet."
        )
    sheets = [_SheetWriter(book, name, header)]
    for row in rows:
        if sheets[-1].rows == MAX_ROWS:
            sheets.append(_SheetWriter(book, f"{name} {len(sheets) + 1}", header))
        sheets[-1].add(row)
    for sheet in sheets:
        sheet.finish()
    if len(sheets) > 1:
        log.info("The %s do not fit on one Excel sheet, and are split over %d.", name, len(sheets))
    return {title for sheet in sheets for title in sheet.too_long}


class _SheetWriter:
    def __init__(self, book: Any, name: str, header: Sequence[str]) -> None:
        self._sheet = book.add_worksheet(name)
        self._header = header
        self._plain = book.add_format()
        self._indented = book.add_format({"indent": 1})  # Or text would run on from the number to its left.
        self._bold = book.add_format({"bold": True, "indent": 1})
        self._date = book.add_format({"num_format": 'yyyy-mm-dd hh:mm:ss "UTC"'})
        self._widths = [len(title) + 5 for title in header]
        self.rows = 0
        self.too_long: set[str] = set()
        self._sheet.freeze_panes(1, 1)
        self.add(enumerate(header), self._bold)

    def add(self, row: _Cells, style: Any = None) -> None:
        for column, value in row:
            if value is None:
                continue
            if isinstance(value, bool):
                self._sheet.write_boolean(self.rows, column, value)
            elif self._header[column] == WALL_TIME and _is_excel_number(value) and 1e9 < value < 1e10:
                self._sheet.write_number(self.rows, column, _DAYS_TO_1970 + value / 86400, self._date)
                self._widths[column] = 24
            elif _is_excel_number(value):
                self._sheet.write_number(self.rows, column, value)
            else:  # Also NaN, infinity and long integers, which Excel has no number for.
                self._add_text(column, str(value), self._bold if isinstance(value, Bold) else style)
        self.rows += 1

    def _add_text(self, column: int, text: str, style: Any) -> None:
        length = len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2
        if length > _MAX_EXCEL_CHARS:
            self.too_long.add(self._header[column])
            text = f"({length:,} characters: too long for Excel)"
            length = len(text)
        self._widths[column] = max(self._widths[column], length + 3)
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take this for its own XML.
            self._sheet.write_rich_string(self.rows, column, text[0], self._plain, text[1:])
        else:
            self._sheet.write_string(self.rows, column, text, style or self._indented)

    def finish(self, widest: int = 40) -> None:
        self._sheet.autofilter(0, 0, self.rows - 1, len(self._header) - 1)
        for column, width in enumerate(self._widths):
            self._sheet.set_column(column, column, min(max(width, 11), widest))


def _is_excel_number(value: Any) -> bool:
    if isinstance(value, float):
        return not value or _FLOAT_RANGE[0] < abs(value) < _FLOAT_RANGE[1]
    return isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER


def _add_remarks(book: Any, remarks: Sequence[str]) -> None:
    sheet = _SheetWriter(book, "verdict", ["verdict"])
    for row, text in enumerate(remarks):
        style = book.add_format({"text_wrap": True, "valign": "top", "bold": not row, "indent": 1})
        sheet.add([(0, escape_controls(text))], style)
    sheet.finish(widest=120)
    book.get_worksheet_by_name("verdict").activate()


def _add_chart(book: Any, chart: Chart, column: int) -> None:
    """Add a chart. Its points get a sheet of their own, without the gaps and NaN that Excel would draw as zero."""
    if not chart.lines:
        log.warning("There is no chart: %r has no finite value.", chart.metric)
        return
    lines = [line.with_gaps() for _, line in chart.lines]
    longest = max(len(steps) for steps, _ in lines)
    if longest >= MAX_ROWS:
        raise ValueError(f"A curve has {longest:,} points, too many for an Excel chart; leave out --metric.")
    shown = "" if len(lines) == chart.total else f" ({len(lines)} of {chart.total} curves)"
    header = [title for label, _ in chart.lines for title in (escape_controls(chart.x_label), label)]
    header.append(escape_controls(chart.metric) + shown)
    # An empty cell breaks the line.
    columns = [[None if math.isnan(value) else value for value in values.tolist()] for line in lines for values in line]
    _write_sheets(book, "chart", header, map(enumerate, zip_longest(*columns)))
    native = book.add_chart({"type": "scatter", "subtype": "straight"})
    # Names are given as cell references: XlsxWriter reads some plain names as formulas.
    for index, (points, _) in enumerate(lines):
        steps, values = (["chart", 1, at, len(points), at] for at in (2 * index, 2 * index + 1))
        marker = {"type": "circle" if len(points) == 1 else "none"}
        style = {"line": {"width": 1.5}, "marker": marker}
        native.add_series({"name": ["chart", 0, 2 * index + 1], "categories": steps, "values": values, **style})
    native.set_title({"name": ["chart", 0, len(header) - 1], "data": [header[-1]]})
    native.set_x_axis({"name": ["chart", 0, 0], "data": [header[0]], "label_position": "low"})
    native.set_legend({"position": "bottom", "font": {"size": 8}})
    native.set_size({"width": 900, "height": 440 + 14 * len(lines)})
    book.get_worksheet_by_name("summary").insert_chart(1, column, native)
