"""A run's results files, each as numbered rows with their steps and configs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import MIXED, STEP, Rows, has_column, is_config, nothing, row_numbers
from tune_loggers.core.decoding import Warn, ignore
from tune_loggers.core.names import CONFIG, EVENTS, PROGRESS_FILE, RECORD_FILE, RESULT_FILE, STEP_KEYS
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.csv.reader import CsvParser, typed_rows
from tune_loggers.formats.events.reader import EventParser, Scalars
from tune_loggers.formats.events.table import EventTable, event_table
from tune_loggers.formats.json.reader import JsonParser
from tune_loggers.formats.record import AXIS, OPENED, PARTIAL, Stretch
from tune_loggers.reading.axis import Axis, guessed_axis, logged_times, recorded_axis
from tune_loggers.reading.configs import with_event_config, with_logged_config, with_recorded_config
from tune_loggers.reading.inference import with_rays_spelling
from tune_loggers.reading.request import Request
from tune_loggers.reading.runs import StoredRun, unlocked_cached_property
from tune_loggers.reading.shortcut import complete_csv


class Part(NamedTuple):
    """Consecutive rows of one file. The arrays have an item for each."""

    file: str
    #: ``step``, the metrics and ``config/...``
    table: pa.Table
    #: As the logger counted them, and as the record names them.
    numbers: NDArray[np.int64]
    #: NaN where a row has none.
    iterations: NDArray[np.float64]
    #: Likewise; and empty unless they were asked for.
    times: NDArray[np.float64]
    step_key: str | None
    is_recorded: bool


class _TextFile(NamedTuple):
    name: str
    first_number: int
    rows: Rows


class Sources:
    """Parses each file at most once, and only when a better one lacks the rows."""

    def __init__(self, run: StoredRun, request: Request) -> None:
        self._run = run
        self._request = request
        self._axis_keys = frozenset(entry.get("key") for entry in run.record.of_kind(AXIS)) - set(STEP_KEYS) - {None}
        keys = self._axis_keys
        self._needs = (lambda name: name in keys or request.needs(name)) if keys else request.needs
        self._texts: dict[str, list[_TextFile]] = {}
        if rows := complete_csv(run, self._needs):
            self._texts = {RESULT_FILE: [], PROGRESS_FILE: [_TextFile(PROGRESS_FILE, 0, rows)]}
        #: The HParams row, and the count of rows that markers superseded, if rows came from event files.
        self.hparams: dict[str, Any] | None = None
        self.superseded = 0
        #: Those of all columns in the files that gave rows, also the ones that were not wanted.
        self.names: set[str] = set()

    def parts(self, stretch: Stretch) -> list[Part]:
        """The stretch's rows, from the most exact file that has any."""
        for file in (RESULT_FILE, PROGRESS_FILE):
            start, end = stretch.of(file)
            may_have_rows = max(start, 0) < end and not self._is_csv_at_its_end(file, stretch)
            if may_have_rows and (parts := list(self._text_parts(file, stretch))):
                return parts
        may_have_rows = (
            self._has_events_beyond_text(stretch) if stretch.is_recorded else self._has_others_events(stretch)
        )
        return list(self._event_parts(stretch)) if may_have_rows else []

    def missing_rows(self) -> int:
        """A file that was cut at a line's end, as by a copy that stopped, shows no damage. Only the record tells."""
        counts, missing = self._run.record.stretches()[-1].start, 0
        for file, texts in self._texts.items():
            rows = sum(text.rows.table.num_rows for text in texts)
            if 0 < rows < counts.get(file, 0):
                missing = max(missing, int(counts[file]) - rows)
                if not self._run.has_warned_of(file):
                    self._run.warn(file, f"has only {rows} of the {counts[file]} results that {RECORD_FILE} counts")
        return missing

    def _has_events_beyond_text(self, stretch: Stretch) -> bool:
        """Whether the events may hold results that the text files lack.

        Writers that are open at once each number their own events, so a stretch may only seem to have some.
        """
        start, end = stretch.of(EVENTS)
        for file in (RESULT_FILE, PROGRESS_FILE) if start < end else ():
            if all(file in files for files in self._event_writers) and (texts := self._parsed(file)):
                return self._events.results > sum(text.rows.table.num_rows for text in texts)
        return True

    @unlocked_cached_property
    def _event_writers(self) -> list[Any]:
        """The files of each writer that has logged events."""
        by_writer = {str(entry.get("writer")): entry.get("files", ()) for entry in self._run.record.of_kind(OPENED)}
        return [files for files in by_writer.values() if EVENTS in files]

    def _is_csv_at_its_end(self, file: str, stretch: Stretch) -> bool:
        """Whether no other program has added rows since the run was closed. Counting them is cheap, and silent."""
        names, count = self._run.logs.get(file, ()), 0
        if file != PROGRESS_FILE or file in self._texts or stretch.is_recorded or not stretch.start.get(file):
            return False
        if self._run.folder.size(file) == self._run.record.entries[-1].get("sizes", {}).get(file):
            return True
        with suppress(OSError, ValueError):
            for cells in (self._run.follow(name, partial(CsvParser, nothing), nothing, ignore) for name in names):
                count += cells.table.num_rows + len(cells.lost)
        return count <= stretch.start[file]

    def _has_others_events(self, stretch: Stretch) -> bool:
        """Whether event files of other writers hold results of their own, and are not just beside the text files."""
        logs, first_opening = self._run.logs, next(self._run.record.of_kind(OPENED), None)
        if list(logs) == [EVENTS]:
            return True
        if first_opening and not stretch.start and not first_opening.get("earlier_events"):
            return False
        return len(logs.get(EVENTS, ())) > len(self._event_writers)  # Each of our writers makes one file.

    def _text_parts(self, file: str, stretch: Stretch) -> Iterator[Part]:
        run = self._run
        for name, first_number, rows in self._parsed(file):
            numbers = first_number + row_numbers(rows.table.num_rows, rows.lost)
            start, end = np.searchsorted(numbers, stretch.of(file))
            if start == end:
                continue
            self.names.update(rows.names)
            table = rows.table if end - start == len(numbers) else rows.table.slice(start, end - start)
            numbers = numbers[start:end]
            if file == PROGRESS_FILE:
                table = with_rays_spelling(table, run.record if stretch.is_recorded else None)
            if stretch.is_recorded:
                axis = recorded_axis(table, numbers, run.record, file)
                if rows.own_config and self._record_has_every_config(rows):
                    table = table.select([column for column in table.column_names if column not in rows.own_config])
                has_config = any(column in rows.own_config for column in table.column_names)
            else:
                self._check_has_steps(table, name)
                axis = guessed_axis(table, run.is_foreign)
                has_config = file == RESULT_FILE and any(map(is_config, table.column_names))
            times = self._times(table, numbers, axis, file, stretch) if self._request.needs_time else np.empty(0)
            if axis.key == STEP and not stretch.is_recorded and table[STEP].type != MIXED:  # It is the axis itself.
                table = table.drop_columns([STEP])
            table = with_first(table, STEP, axis.steps)
            if not has_config and stretch.is_recorded:
                table = with_recorded_config(table, numbers, run, file)
            elif not has_config:
                table = with_logged_config(table, numbers - first_number, run, name)
            yield Part(file, table, numbers, axis.iterations, times, axis.key, stretch.is_recorded)

    def _record_has_every_config(self, rows: Rows) -> bool:
        """If so, its configs replace those inside the results, so that all of a run's files give the same table."""
        record, last = self._run.record, self._run.record.stretches()[-1]
        was_continued = not last.is_recorded and rows.table.num_rows > last.start.get(RESULT_FILE, 0)
        gave_up = any(entry.get(CONFIG) for entry in record.of_kind(PARTIAL))
        is_edited = any(entry.get("files", {}).get(RESULT_FILE, {}).get("edited") for entry in record.of_kind(OPENED))
        return self._run.record_is_sound and not (was_continued or gave_up or is_edited)

    def _parsed(self, file: str) -> list[_TextFile]:
        """Each file that makes up ``file``."""
        if file not in self._texts:
            run, first_number, self._texts[file] = self._run, 0, []
            for name in run.logs.get(file, ()):
                read = self._read_json if file == RESULT_FILE else partial(self._read_csv, first_number)
                rows = run.attempt(name, partial(read, name))
                if rows and rows.names:
                    self._texts[file].append(_TextFile(name, first_number, rows))
                    first_number += rows.table.num_rows + len(rows.lost)
                elif rows and rows.lost:
                    run.failures[name] = "no line of it is a whole JSON object"
        return self._texts[file]

    def _read_json(self, name: str, warn: Warn) -> Rows:
        is_ours = RESULT_FILE in self._run.record.written_files()
        return self._run.follow(name, partial(JsonParser, self._needs, is_ours), (self._axis_keys, is_ours), warn)

    def _read_csv(self, first_number: int, name: str, warn: Warn) -> Rows:
        dialect = Dialect(self._run.record)
        is_escaped = not dialect.escapes or dialect.escapes[-1][1]
        cells = self._run.follow(name, partial(CsvParser, self._needs, is_escaped), (self._axis_keys, is_escaped), warn)
        return typed_rows(cells, self._needs, dialect, first_number, warn)

    def _times(self, table: pa.Table, numbers: Any, axis: Axis, file: str, stretch: Stretch) -> NDArray[np.float64]:
        """Where the results do not state their times, the events of the same results do."""
        times = logged_times(table)
        if not (np.isnan(times).any() and stretch.is_recorded and EVENTS in stretch.start and EVENTS in self._run.logs):
            return times
        # The step must match too: a CSV that left out blank rows numbers the others differently.
        events = self._events
        places = zip(events.numbers.tolist(), events.table[STEP].to_pylist(), strict=True)
        time_at = dict(reversed(list(zip(places, events.times.tolist(), strict=True))))
        in_events = numbers - stretch.start.get(file, 0) + stretch.start[EVENTS]
        found = [time_at.get(place, np.nan) for place in zip(in_events.tolist(), axis.steps.to_pylist(), strict=True)]
        return np.where(np.isnan(times), found, times)

    def _check_has_steps(self, table: pa.Table, name: str) -> None:
        """Warn if the events show a step key that ``include``, ``exclude`` or ``csv_fieldnames`` kept from the CSV."""
        if name == PROGRESS_FILE and not set(STEP_KEYS) & set(table.column_names) and (key := self._event_step_key):
            advice = f"log {key!r} there too, or add JsonLogger"
            self._run.warn(name, f"has no step column, so its rows are counted and replayed ones are kept; {advice}")

    @unlocked_cached_property
    def _event_files(self) -> list[Scalars]:
        run, files = self._run, []
        for name in run.logs.get(EVENTS, ()):
            read = partial(run.follow, name, partial(EventParser, self._request.needs_tag), EVENTS)
            if scalars := run.attempt(name, read):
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

    def _event_parts(self, stretch: Stretch) -> Iterator[Part]:
        run, (start, end) = self._run, stretch.of(EVENTS)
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
        if stretch.is_recorded:
            openings = [entry for row, entry in run.record.about(EVENTS, OPENED) if row <= start]
            how = openings[-1].get("files", {}).get(EVENTS, {}) if openings else {}
            prefix = how["prefix"] + "/" if how.get("prefix") else ""
            table = with_recorded_config(_as_logged(table, prefix), numbers, run, EVENTS)
            key = how.get("step_key") or key
        else:
            table, key, prefix = with_event_config(table, run, self.hparams), key or STEP, ""
        self.names.update(name.removeprefix(prefix) for name in events.names)
        yield Part(EVENTS, table, numbers, events.iterations[rows], events.times[rows], key, True)


def _as_logged(table: pa.Table, prefix: str) -> pa.Table:
    """Without the logger's prefix, and without the curves that it drew of the config."""
    columns: dict[str, Any] = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        tag = name.removeprefix(prefix)
        if column.null_count < len(column) and not is_config(tag):
            columns[unused_name(tag, columns)] = column
    return pa.table(columns)


def with_first(table: pa.Table, name: str, column: Any, place: int = 0) -> pa.Table:
    """Put a column in front, or at ``place``. A metric of the same name becomes ``name (2)``."""
    if has_column(table, name):
        names = table.column_names
        table = table.rename_columns([unused_name(name, names) if old == name else old for old in names])
    return table.add_column(place, name, column)
