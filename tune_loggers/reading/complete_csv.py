"""Read ``progress.csv`` in place of ``result.json``, where it is sure to hold the same results.

It is smaller and has columns, so it is read several times faster. But it may have been filtered when it was
written, and it is the file that people open and save again. Any doubt leaves the run to ``result.json``.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

from tune_loggers.core.columns import Rows, Wanted, value_at
from tune_loggers.core.decoding import parse_blocks
from tune_loggers.core.flatten import flatten
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import PROGRESS_FILE, RESULT_FILE
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.csv.intact import IntactCsvParser
from tune_loggers.formats.json.templates import without_config
from tune_loggers.formats.json.writer import as_object
from tune_loggers.formats.record import ENDED, OPENED, PARTIAL, Record
from tune_loggers.reading.runs import StoredRun

_TEXT_FILES = (RESULT_FILE, PROGRESS_FILE)


def complete_csv(run: StoredRun, wanted: Wanted) -> Rows | None:
    """All rows of a closed run, or None unless its CSV is complete and untouched."""
    if run.logs.get(PROGRESS_FILE) != [PROGRESS_FILE] or not (run.record and run.record.is_sound):
        return None
    files = [file for file in _TEXT_FILES if file in run.logs]
    with suppress(OSError, ValueError):
        if RESULT_FILE in files and (run.is_small(RESULT_FILE) or _is_csv_larger(run)):
            return None
        if (count := _complete_rows(run.record, files)) and _has_sizes_as_closed(run, files):
            known = Dialect(run.record), run.record.entries[-1].get("csv_checksum")
            rows = run.read(PROGRESS_FILE, lambda blocks: parse_blocks(IntactCsvParser(wanted, *known), blocks))
            if rows.table.num_rows == count and (RESULT_FILE not in files or _ends_alike(run, rows)):
                return rows
    return None


def _is_csv_larger(run: StoredRun) -> bool:
    """It is if most of its cells are empty."""
    return run.folder.size(PROGRESS_FILE) > run.folder.size(RESULT_FILE)


def _complete_rows(record: Record, files: list[str]) -> int:
    """How many results the run has, if it is closed and wrote each of them whole to each of these files. Else 0."""
    last = record.entries[-1]
    if last["entry"] != ENDED or not last.get("closed") or record.about(PROGRESS_FILE, PARTIAL):
        return 0
    if not record.written_files >= set(files):
        return 0
    for entry in record.of_kind(OPENED):
        hows = [how for file, how in entry.get("files", {}).items() if file in files]
        if any(how.get("edited") for how in hows) or any(
            how.get("step_key") != hows[0].get("step_key") for how in hows
        ):
            return 0
    *segments, after_closing = record.segments
    for segment in segments:
        sizes = {segment.end.get(file, 0) - segment.start.get(file, 0) for file in (*files, *segment.end)}
        own = {segment.end.get(file, 0) - segment.start.get(file, 0) for file in files}
        if own != {max(sizes)} or (max(sizes) and not segment.is_recorded):
            return 0
    return int(after_closing.start.get(PROGRESS_FILE, 0))


def _has_sizes_as_closed(run: StoredRun, files: list[str]) -> bool:
    sizes = run.record.entries[-1].get("sizes", {})
    return all(run.folder.stamp(file).size == sizes.get(file) for file in files)


def _ends_alike(run: StoredRun, rows: Rows) -> bool:
    """Whether both files end in the same result. Loggers that were constructed apart may have had different ones."""
    result = as_object(_last_line(run, rows.table.num_rows))
    if result is None:
        return False
    logged, table = flatten(without_config(result)[0]), rows.table
    cells = zip(table.schema.names, table.columns, strict=True)
    has_all_keys = logged.shape.by_tag.keys() <= set(rows.names)
    return has_all_keys and all(_is_same(logged.get(name), value_at(column, -1)) for name, column in cells)


def _is_same(logged: Any, cell: Any) -> bool:
    if isinstance(logged, list):
        return bool(to_json(logged).decode() == cell)
    return bool(logged == cell or (logged != logged and cell != cell))  # noqa: PLR0124


def _last_line(run: StoredRun, rows: int) -> bytes:
    """The last of the ``rows`` lines of ``result.json``, or nothing if the file is in pieces."""
    size = run.folder.stamp(RESULT_FILE).size
    length = 2 * size // rows + 1
    with run.folder.open(RESULT_FILE) as stream:
        while not run.folder.pieces[RESULT_FILE]:
            stream.seek(max(size - length, 0))
            _, is_whole, line = stream.read(min(length, size))[:-1].rpartition(b"\n")
            if is_whole or length >= size:
                return line
            length *= 4
    return b""
