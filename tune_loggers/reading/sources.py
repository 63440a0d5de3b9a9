"""A run's results files, each as numbered rows with their steps and configs."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import suppress
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google_crc32c import extend
from numpy.typing import NDArray

from tune_loggers.core.columns import (
    MIXED,
    STEP,
    WALL_TIME,
    Rows,
    Wanted,
    everything,
    floats_of,
    floats_under,
    has_column,
    is_config,
    is_metric,
    row_numbers,
)
from tune_loggers.core.decoding import parse_blocks, refuse
from tune_loggers.core.names import CONFIG, EVENTS, ITERATION, PROGRESS_FILE, RECORD_FILE, RESULT_FILE, STEP_KEYS
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.csv.reader import CsvParser
from tune_loggers.formats.events.reader import EventParser, EventTable, Scalars, event_table
from tune_loggers.formats.json.reader import JsonParser
from tune_loggers.formats.other_tools import SEED, check_is_one_curve
from tune_loggers.formats.record import AXIS, OPENED, PARTIAL, Record, Segment
from tune_loggers.reading.axis import (
    COLUMNS_FOR_GUESSES,
    TIME_KEYS,
    Axis,
    guess_steps,
    logged_times,
    recorded_axis,
    with_rays_spelling,
)
from tune_loggers.reading.configs import (
    with_configs,
    with_event_config,
    with_logged_config,
    with_recorded_config,
    with_text_masked,
)
from tune_loggers.reading.runs import StoredRun, unlocked_cached_property


class Request:
    """What to read of each run. The arguments are those of `Reader`."""

    def __init__(self, all_rows: bool, columns: Wanted, step_key: str | None, wall_time: bool) -> None:
        self.all_rows = all_rows
        self.step_key = step_key
        self.wall_time = wall_time
        self.needs_time = wall_time or step_key == WALL_TIME
        #: Every name that the files had, wanted or not.
        self.names_seen: set[str] = set()
        self._columns = columns
        # Each trial asks about the same names again.
        self.needs: Wanted = cache(self._needs)

    def with_all_columns(self) -> Request:
        request = copy(self)
        request.needs = everything
        return request

    def _needs(self, name: str) -> bool:
        """Whether a file's column must be parsed: it was asked for, or may tell the steps, times or config."""
        if name.lower() in COLUMNS_FOR_GUESSES or name == self.step_key or not is_metric(name):
            return True
        return (self.needs_time and name in TIME_KEYS) or self._columns(name)

    def needs_tag(self, tag: str) -> bool:
        """Whether an event's tag is needed. Its prefix is not known yet, so each ending of the tag is tried."""
        parts = tag.split("/")
        names = ["/".join(parts[start:]) or "(empty)" for start in range(len(parts))]
        return any(self.needs(name) or self.needs(f"{name} (2)") for name in names)


class FileRows(NamedTuple):
    """Consecutive rows of one file. The arrays have an item for each."""

    file: str
    #: ``step``, the metrics and ``config/...``
    table: pa.Table
    #: Each row's number as the logger counted it, which is how the run record refers to rows.
    numbers: NDArray[np.int64]
    #: NaN where a row has none.
    iterations: NDArray[np.float64]
    #: NaN where a row has none. Empty unless times were asked for.
    times: NDArray[np.float64]
    step_key: str | None
    is_recorded: bool


class _TextFile(NamedTuple):
    name: str
    first_number: int
    rows: Rows


class Sources:
    """A run's results files. Each is parsed at most once, and only if a more exact format lacks the rows."""

    def __init__(self, run: StoredRun, request: Request) -> None:
        self._run = run
        self._request = request
        keys = {entry.get("key") for entry in run.record.of_kind(AXIS)} - {*STEP_KEYS, None}
        keys |= {SEED, SEED.title()} if run.is_foreign else set()
        self._needs = (lambda name: name in keys or request.needs(name)) if keys else request.needs
        #: The files of each writer that has logged events.
        self._event_writers = [files for files in run.record.files_of_writers if EVENTS in files]
        self._texts: dict[str, list[_TextFile]] = {}
        if rows := complete_csv(run, self._needs):
            self._texts = {RESULT_FILE: [], PROGRESS_FILE: [_TextFile(PROGRESS_FILE, 0, rows)]}
        #: The HParams row, and the count of rows that markers superseded, if rows came from event files.
        self.hparams: dict[str, Any] | None = None
        self.superseded = 0
        #: The names of all columns in the files that gave rows, also the ones that were not wanted.
        self.names: set[str] = set()

    def rows_in(self, segment: Segment) -> list[FileRows]:
        """The segment's rows, from the most exact file that has any."""
        for file in (RESULT_FILE, PROGRESS_FILE):
            start, end = segment.of(file)
            may_have_rows = max(start, 0) < end and not (file == PROGRESS_FILE and self._is_after_csv(segment))
            if may_have_rows and (found := list(self._text_rows(file, segment))):
                return found
        may_have_events = self._has_events_beyond_text if segment.is_recorded else self._has_others_events
        return list(self._event_rows(segment)) if may_have_events(segment) else []

    def missing_rows(self) -> int:
        """How many rows the record counts and the files lack. A file that was cut at a line's end shows no damage."""
        counts, missing = self._run.record.segments[-1].start, 0
        for file, texts in self._texts.items():
            rows = sum(text.rows.table.num_rows for text in texts)
            if 0 < rows < counts.get(file, 0):
                missing = max(missing, int(counts[file]) - rows)
                if file not in self._run.warned:
                    self._run.warn(file, f"has only {rows} of the {counts[file]} results that {RECORD_FILE} counts")
        return missing

    def _has_events_beyond_text(self, segment: Segment) -> bool:
        """Whether the events may hold results that the text files lack.

        Writers that are open at once each number their own events, so a segment may only seem to have some.
        """
        start, end = segment.of(EVENTS)
        for file in (RESULT_FILE, PROGRESS_FILE) if start < end else ():
            if all(file in files for files in self._event_writers) and (texts := self._parsed(file)):
                return self._events.results > sum(text.rows.table.num_rows for text in texts)
        return True

    def _is_after_csv(self, segment: Segment) -> bool:
        """Whether the segment follows the run's closing, and the CSV can have no results from then."""
        run = self._run
        if segment.is_recorded or segment.end or not segment.start.get(PROGRESS_FILE):
            return False
        # A program that went on with the run would have added to both files. A spreadsheet adds its formulas to one.
        has_json = any(text.rows.table.num_rows for text in self._texts.get(RESULT_FILE, ()))
        if has_json and RESULT_FILE in run.record.written_files:
            return True
        return bool(run.folder.size(PROGRESS_FILE) == run.record.entries[-1].get("sizes", {}).get(PROGRESS_FILE))

    def _has_others_events(self, segment: Segment) -> bool:
        """Whether event files of other writers hold results of their own, and are not just beside the text files."""
        logs, first_opening = self._run.logs, next(self._run.record.of_kind(OPENED), None)
        if list(logs) == [EVENTS]:
            return True
        if first_opening and not segment.start and not first_opening.get("earlier_events"):
            return False
        return len(logs.get(EVENTS, ())) > len(self._event_writers)  # Each of our writers makes one file.

    def _text_rows(self, file: str, segment: Segment) -> Iterator[FileRows]:
        run = self._run
        for name, first_number, rows in self._parsed(file):
            numbers = first_number + row_numbers(rows.table.num_rows, rows.lost)
            start, end = numbers.searchsorted(segment.of(file)).tolist()
            if start == end:
                continue
            self.names.update(rows.names)
            table = rows.table if end - start == len(numbers) else rows.table.slice(start, end - start)
            numbers = numbers[start:end]
            if file == PROGRESS_FILE:
                table = with_rays_spelling(table, run.record if segment.is_recorded else None)
            if segment.is_recorded:
                axis = recorded_axis(table, numbers, run.record, file)
            elif self._is_below_the_results(table, segment, name):
                continue
            else:
                self._check_has_steps(table, name)
                axis = Axis(*guess_steps(table, run.is_foreign), floats_under(table, ITERATION))
            times = self._times(table, numbers, axis, file, segment) if self._request.needs_time else np.empty(0)
            if axis.key == STEP and _is_the_axis(table, STEP, axis.steps):
                table = table.drop_columns([STEP])
            table = with_first(table, STEP, axis.steps)
            own_columns, has_own_config = table.num_columns, any(config for _, config in rows.configs)
            if has_own_config and not (segment.is_recorded and self._record_has_every_config(rows)):
                table = with_configs(table, np.arange(start, end), rows.configs, run)
            elif segment.is_recorded:
                table = with_recorded_config(table, numbers, run, file)
            else:
                table = with_logged_config(table, numbers - first_number, run, name)
            table = with_text_masked(table, own_columns, run.secrets)
            yield FileRows(file, table, numbers, axis.iterations, times, axis.key, segment.is_recorded)

    def _is_below_the_results(self, table: pa.Table, segment: Segment, name: str) -> bool:
        """Whether these are rows that someone has added to a closed run's CSV, such as one with a formula."""
        key = self._run.record.last(AXIS).get("key")
        if name != PROGRESS_FILE or not (segment.start and key and has_column(table, key)):
            return False
        if is_below := not np.isfinite(floats_of(table[key])).any():
            self._run.warn(name, f"has {table.num_rows} row(s) below its results without {key!r}, which are left out")
        return is_below

    def _record_has_every_config(self, rows: Rows) -> bool:
        """Whether the record's configs can replace the results' own, so that every format gives the same table."""
        record, last = self._run.record, self._run.record.segments[-1]
        was_continued = not last.is_recorded and rows.table.num_rows > last.start.get(RESULT_FILE, 0)
        gave_up = any(entry.get(CONFIG) for entry in record.of_kind(PARTIAL))
        is_edited = any(entry.get("files", {}).get(RESULT_FILE, {}).get("edited") for entry in record.of_kind(OPENED))
        return self._run.record.is_sound and not (was_continued or gave_up or is_edited)

    def _parsed(self, file: str) -> list[_TextFile]:
        """Each file that makes up ``file``."""
        if file not in self._texts:
            run, first_number, self._texts[file] = self._run, 0, []
            for name in run.logs.get(file, ()):
                if file == RESULT_FILE:
                    rows = run.parse_log(name, partial(JsonParser, self._needs, file in run.record.written_files))
                else:
                    rows = run.parse_log(name, partial(CsvParser, self._needs, Dialect(run.record), first_number))
                if rows and run.other_log:
                    check_is_one_curve(rows.names, rows.table)
                if rows and (rows.names or any(config for _, config in rows.configs)):
                    self._texts[file].append(_TextFile(name, first_number, rows))
                    first_number += rows.table.num_rows + len(rows.lost)
                elif rows and rows.lost:
                    run.failures[name] = "no line of it is a whole JSON object"
        return self._texts[file]

    def _times(self, table: pa.Table, numbers: Any, axis: Axis, file: str, segment: Segment) -> NDArray[np.float64]:
        """Each row's time: the one in the result, or else the time of the same result's event."""
        times = logged_times(table)
        if not (np.isnan(times).any() and segment.is_recorded and EVENTS in segment.start and EVENTS in self._run.logs):
            return times
        # The step must match too: a CSV that left out blank rows numbers the others differently.
        events = self._events
        places = zip(events.numbers.tolist(), events.table[STEP].to_pylist(), strict=True)
        time_at = dict(reversed(list(zip(places, events.times.tolist(), strict=True))))
        in_events = numbers - segment.start.get(file, 0) + segment.start[EVENTS]
        found = [time_at.get(place, np.nan) for place in zip(in_events.tolist(), axis.steps.to_pylist(), strict=True)]
        return np.where(np.isnan(times), found, times)

    def _check_has_steps(self, table: pa.Table, name: str) -> None:
        """Warn if the events show a step key that ``include``, ``exclude`` or ``csv_fieldnames`` kept from the CSV."""
        if name == PROGRESS_FILE and not set(STEP_KEYS) & set(table.schema.names) and (key := self._event_step_key):
            advice = f"log {key!r} there too, or add JsonLogger"
            self._run.warn(name, f"has no step column, so its rows are counted and replayed ones are kept; {advice}")

    @unlocked_cached_property
    def _event_files(self) -> list[Scalars]:
        run, files = self._run, []
        for name in run.logs.get(EVENTS, ()):
            if scalars := run.parse_log(name, partial(EventParser, self._request.needs_tag)):
                files.append(scalars)
                if scalars.damaged and not scalars.points:
                    run.failures[name] = "it is damaged"
        return files

    @unlocked_cached_property
    def _events(self) -> EventTable:
        return event_table(self._event_files, self._request.all_rows, has_record=bool(self._run.record))

    @property
    def _event_step_key(self) -> str | None:
        return next((file.step_key for file in reversed(self._event_files) if file.step_key), None)

    def _event_rows(self, segment: Segment) -> Iterator[FileRows]:
        run, (start, end) = self._run, segment.of(EVENTS)
        # Rows that were not numbered come before the first opening. A text file that has rows from then has those too.
        if start >= end or EVENTS not in run.logs:
            return
        events = self._events
        first, last = np.searchsorted(events.numbers, (start, end))
        if first == last:
            return
        self.superseded = events.superseded
        self.hparams = next((file.hparams for file in self._event_files if file.hparams), None)
        rows = slice(first, last)
        table, numbers, key = events.table[rows], events.numbers[rows], self._event_step_key
        if segment.is_recorded:
            openings = [entry for row, entry in run.record.about(EVENTS, OPENED) if row <= start]
            how = openings[-1].get("files", {}).get(EVENTS, {}) if openings else {}
            prefix = how["prefix"] + "/" if how.get("prefix") else ""
            table = with_recorded_config(_as_logged(table, prefix), numbers, run, EVENTS)
            key = how.get("step_key") or key
            if key == STEP and _is_the_axis(table, own_curve := f"{STEP} (2)", table[STEP]):
                table = table.drop_columns([own_curve])
        else:
            table, key, prefix = with_event_config(table, run, self.hparams), key or STEP, ""
        self.names.update(name.removeprefix(prefix) for name in events.names)
        yield FileRows(EVENTS, table, numbers, events.iterations[rows], events.times[rows], key, True)


def _is_the_axis(table: pa.Table, name: str, steps: Any) -> bool:
    """Whether a column only repeats the steps, as far as the float32 of an event can show."""
    if not has_column(table, name) or table[name].type in (MIXED, pa.string()):
        return False
    return not (abs(floats_of(table[name]) - floats_of(steps)) > 1e-7 * abs(floats_of(steps))).any()


def _as_logged(table: pa.Table, prefix: str) -> pa.Table:
    """A table of events without the logger's prefix in its names, and without the config's curves."""
    columns: dict[str, Any] = {}
    for name, column in zip(table.schema.names, table.columns, strict=True):
        tag = name.removeprefix(prefix)
        if column.null_count < len(column) and not is_config(tag):
            columns[unused_name(tag, columns)] = column
    return pa.table(columns)


def with_first(table: pa.Table, name: str, column: Any, place: int = 0) -> pa.Table:
    """Put a column in front, or at ``place``. A metric of the same name becomes ``name (2)``."""
    if has_column(table, name):
        names = table.schema.names
        table = table.rename_columns([unused_name(name, names) if old == name else old for old in names])
    return table.add_column(place, name, column)


def complete_csv(run: StoredRun, wanted: Wanted) -> Rows | None:
    """All rows of a closed run, or None unless its CSV is complete and untouched.

    The CSV is smaller than ``result.json`` and has columns, so it is read several times faster. But it may have been
    filtered when it was written, and it is the file that people open and save again. Any doubt means None.
    """
    if run.logs.get(PROGRESS_FILE) != [PROGRESS_FILE] or not (run.record and run.record.is_sound):
        return None
    sizes = {file: run.folder.size(file) for file in (RESULT_FILE, PROGRESS_FILE) if file in run.logs}
    # A CSV is the larger if most of its cells are empty.
    if RESULT_FILE in sizes and (run.is_small(RESULT_FILE) or sizes[PROGRESS_FILE] > sizes[RESULT_FILE]):
        return None
    if sizes.items() <= run.record.entries[-1].get("sizes", {}).items() and _has_every_result(run.record, sizes):
        with suppress(OSError, ValueError):
            rows = run.read(PROGRESS_FILE, partial(_parse_unchanged, run.record, wanted))
            return rows if rows and rows.table.num_rows == run.record.results > 0 else None
    return None


def _parse_unchanged(record: Record, wanted: Wanted, blocks: Iterator[bytes]) -> Rows | None:
    """None if the file no longer has the checksum that it was closed with."""
    checksum = 0

    def checked(block: bytes) -> bytes:
        nonlocal checksum
        checksum = extend(checksum, block)
        return block

    rows = parse_blocks(CsvParser(wanted, Dialect(record), 0, refuse), map(checked, blocks))
    return rows if checksum == record.entries[-1].get("csv_checksum") else None


def _has_every_result(record: Record, files: Collection[str]) -> bool:
    """Whether a closed run wrote each of its results whole to each of these files, and nobody else wrote any."""
    if record.about(PROGRESS_FILE, PARTIAL) or not record.written_files.issuperset(files):
        return False
    # Loggers that were constructed apart, and so are different writers, may have been given different results.
    if not all(own.issuperset(files) or own.isdisjoint(files) for own in record.files_of_writers):
        return False
    for entry in record.of_kind(OPENED):
        hows = [how for file, how in entry.get("files", {}).items() if file in files]
        if any(how.get("edited") or how.get("step_key") != hows[0].get("step_key") for how in hows):
            return False
    for start, end, is_recorded in record.segments[:-1]:
        added = {file: count - start.get(file, 0) for file, count in end.items()}
        if (most := max(added.values(), default=0)) and not (is_recorded and {*map(added.get, files)} == {most}):
            return False
    return True
