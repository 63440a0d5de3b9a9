"""Tables as an Excel workbook."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import pyarrow as pa
import xlsxwriter

from tune_loggers.analysis.lines import Line
from tune_loggers.core.columns import STEP, values_of
from tune_loggers.core.problems import log

MAX_ROWS = 1_048_576
MAX_COLUMNS = 16_384
MAX_CELL_CHARS = 32_767
MAX_CHART_SERIES = 20
_MAX_EXACT_INTEGER = 10**15  # Excel keeps 15 digits


class Chart(NamedTuple):
    metric: str
    lines: Sequence[Line]  # best first


def write_workbook(
    path: str, name: str, schema: pa.Schema, tables: Iterable[pa.Table], summary: pa.Table | None, chart: Chart | None
) -> None:
    """The tables go on sheet ``name``, and on ``name 2`` and so on when one is full."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(path), suffix=".tmp") as scratch:
        book = xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        try:
            if summary is not None:
                _write_sheets(book, "summary", summary.column_names, _rows([summary]))
            _write_sheets(book, name, schema.names, _rows(tables))
            if chart is not None and summary is not None:
                _add_chart(book, chart, summary.num_columns + 1)
        finally:
            try:
                book.close()
            except xlsxwriter.exceptions.XlsxFileError as error:
                raise OSError(str(error)) from error


def _rows(tables: Iterable[pa.Table]) -> Iterable[Sequence[Any]]:
    for table in tables:
        for batch in table.to_batches(1000):
            yield from zip(*map(values_of, batch.columns), strict=True)


def _write_sheets(book: Any, name: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    if len(header) > MAX_COLUMNS:
        raise ValueError(
            f"The table has {len(header):,} columns, and Excel allows {MAX_COLUMNS:,}; "
            "narrow it with --include or --exclude, or export to .csv or .parquet."
        )
    sheets = [_Sheet(book, name, header)]
    for row in rows:
        if sheets[-1].rows == MAX_ROWS:
            sheets.append(_Sheet(book, f"{name} {len(sheets) + 1}", header))
        sheets[-1].add(row)
    for sheet in sheets:
        sheet.finish()
    if len(sheets) > 1:
        log.info("The %s do not fit on one Excel sheet, and are split over %d.", name, len(sheets))


class _Sheet:
    def __init__(self, book: Any, name: str, header: Sequence[str]) -> None:
        self._sheet = book.add_worksheet(name)
        self._header = header
        self._plain = book.add_format()
        self._widths = [len(title) + 4 for title in header]
        self.rows = 0
        self._sheet.freeze_panes(1, 1)
        self.add(header, book.add_format({"bold": True}))

    def add(self, row: Sequence[Any], style: Any = None) -> None:
        for column, value in enumerate(row):
            if isinstance(value, bool):
                self._sheet.write_boolean(self.rows, column, value)
            elif math.isfinite(value) if isinstance(value, float) else _fits(value):
                self._sheet.write_number(self.rows, column, value)
            elif value is not None:  # Also NaN, infinity and long integers, which Excel has no number for.
                self._add_text(column, str(value), style)
        self.rows += 1

    def _add_text(self, column: int, text: str, style: Any) -> None:
        length = len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2
        if length > MAX_CELL_CHARS:
            raise ValueError(
                f"A cell under {self._header[column][:80]!r} has {length:,} characters, and Excel allows "
                f"{MAX_CELL_CHARS:,}; leave it out with --exclude, or export to .csv or .parquet."
            )
        self._widths[column] = max(self._widths[column], length + 1)
        if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take this for its own XML.
            self._sheet.write_rich_string(self.rows, column, text[0], self._plain, text[1:])
        else:
            self._sheet.write_string(self.rows, column, text, style)

    def finish(self) -> None:
        self._sheet.autofilter(0, 0, self.rows - 1, len(self._header) - 1)
        for column, width in enumerate(self._widths):
            self._sheet.set_column(column, column, min(max(width, 12), 50))


def _fits(value: Any) -> bool:
    return isinstance(value, int) and abs(value) < _MAX_EXACT_INTEGER


def _add_chart(book: Any, chart: Chart, column: int) -> None:
    """Its points get a sheet of their own, without the gaps and NaN that Excel would draw as zero."""
    lines = [line for line in chart.lines if line.steps.size][:MAX_CHART_SERIES]
    if not lines:
        log.warning("There is no chart: %r has no finite value.", chart.metric)
        return
    longest = max(line.steps.size for line in lines)
    if longest >= MAX_ROWS:
        raise ValueError(f"A curve has {longest:,} points, too many for an Excel chart; leave out --metric.")
    shown = "" if len(lines) == len(chart.lines) else f" ({len(lines)} of {len(chart.lines)} curves)"
    header = [title for line in lines for title in (STEP, line.label)] + [chart.metric + shown]
    columns = [values.tolist() for line in lines for values in (line.steps, line.values)]
    _write_sheets(book, "chart", header, zip_longest(*columns))
    native = book.add_chart({"type": "scatter", "subtype": "straight"})
    # Names are given as cell references: XlsxWriter reads some plain names as formulas.
    for index, line in enumerate(lines):
        steps, values = (["chart", 1, at, line.steps.size, at] for at in (2 * index, 2 * index + 1))
        marker = {"type": "circle" if line.steps.size == 1 else "none"}
        name = ["chart", 0, 2 * index + 1]
        native.add_series(
            {"name": name, "categories": steps, "values": values, "line": {"width": 1.5}, "marker": marker}
        )
    native.set_title({"name": ["chart", 0, len(header) - 1], "data": [header[-1]]})
    native.set_x_axis({"name": STEP, "label_position": "low"})
    native.set_size({"width": 900, "height": 480})
    book.get_worksheet_by_name("summary").insert_chart(1, min(column, 8), native)
