"""A run's results files, each as numbered rows with their steps and configs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, Rows, floats_of, in_force, is_config, row_numbers, values_of
from tune_loggers.core.names import CONFIG, EVENTS, ITERATION, PROGRESS_FILE, RESULT_FILE, STEP_KEYS, is_event_file
from tune_loggers.core.values import unused_name
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.csv.reader import read_csv_results
from tune_loggers.formats.csv.survey import set_aside_files
from tune_loggers.formats.events.reader import EventReader, EventTable, first_step_key
from tune_loggers.formats.json.reader import read_json_results
from tune_loggers.formats.record import AXIS, OPENED, Stretch
from tune_loggers.formats.step_trail import steps_after
from tune_loggers.reading.configs import with_event_config, with_logged_config, with_recorded_config
from tune_loggers.reading.inference import guess_steps
from tune_loggers.reading.runs import StoredRun


class Part(NamedTuple):
    """Consecutive rows of one file. The arrays have an item for each."""

    file: str
    #: ``step``, the metrics and ``config/...``
    table: pa.Table
    #: As the logger counted them, and as the record names them.
    numbers: NDArray[np.int64]
    #: NaN where a row has none.
    iterations: NDArray[np.float64]
    is_recorded: bool


class Sources:
    """Parses each file at most once, and only when a better one lacks the rows."""

    def __init__(self, run: StoredRun, all_rows: bool) -> None:
        self._run = run
        self._all_rows = all_rows
        self._texts: dict[str, list[tuple[str, int, Rows]]] = {}
        self._events: EventTable | None = None
        #: The HParams row, and the count of rows that markers superseded, if rows came from event files.
        self.hparams: dict[str, Any] | None = None
        self.superseded = 0

    def parts(self, stretch: Stretch) -> list[Part]:
        """The stretch's rows, from the most exact file that has any."""
        for file in (RESULT_FILE, PROGRESS_FILE, EVENTS):
            start, end = stretch.of(file)
            if file != EVENTS and max(start, 0) < end and (parts := list(self._text_parts(file, stretch))):
                return parts
        return list(self._event_parts(stretch))

    def _text_parts(self, file: str, stretch: Stretch) -> Iterator[Part]:
        run = self._run
        for name, first_number, rows in self._parsed(file):
            numbers = first_number + row_numbers(rows.table.num_rows, rows.lost)
            start, end = np.searchsorted(numbers, stretch.of(file))
            if start == end:
                continue
            table, numbers = rows.table.slice(start, end - start), numbers[start:end]
            own_config = file == RESULT_FILE and any(map(is_config, table.column_names))
            if stretch.is_recorded:
                steps, iterations = self._recorded_steps(table, numbers, file)
                table = table if own_config else with_recorded_config(table, numbers, run, file)
            else:
                self._check_has_steps(table, name)
                steps, iterations = guess_steps(table), _iterations(table)
                table = table if own_config else with_logged_config(table, numbers - first_number, run, name)
            yield Part(file, with_first(table, STEP, steps), numbers, iterations, stretch.is_recorded)

    def _parsed(self, file: str) -> list[tuple[str, int, Rows]]:
        """The name, first row number and rows of each file that makes up ``file``."""
        if file not in self._texts:
            run, first_number, self._texts[file] = self._run, 0, []
            for name in [file] if file == RESULT_FILE else [*set_aside_files(run.files), file]:
                as_csv = partial(read_csv_results, dialect=Dialect(run.record), first_number=first_number)
                reader = read_json_results if file == RESULT_FILE else as_csv
                if name in run.files and (rows := run.parse(name, reader)) and rows.table.num_columns:
                    self._texts[file].append((name, first_number, rows))
                    first_number += rows.table.num_rows + len(rows.lost)
        return self._texts[file]

    def _recorded_steps(
        self, table: pa.Table, numbers: NDArray[np.int64], file: str
    ) -> tuple[Any, NDArray[np.float64]]:
        """The rows' steps and iterations, by the record's entries about the axis."""
        entries = self._run.record.about(file, AXIS)
        chosen = in_force([(row, at) for at, (row, _) in enumerate(entries)], numbers, -1)
        steps, iterations = np.empty(len(numbers), np.int64), _iterations(table).copy()
        for at, start, count in zip(*np.unique(chosen, return_index=True, return_counts=True), strict=True):
            rows, own = slice(start, start + count), table.slice(start, count)
            if at < 0:  # The entry is lost.
                steps[rows] = guess_steps(own).to_numpy()
                continue
            first_row, entry = entries[at]
            offsets = numbers[rows] - first_row
            stated = own[entry["key"]] if entry["key"] in own.column_names else None
            if stated is not None and stated.type == pa.int64() and not stated.null_count:
                steps[rows] = stated.to_numpy()
            else:
                steps[rows] = steps_after(entry, offsets.tolist(), stated and values_of(stated))
            if entry.get("iteration") is not None:
                iterations[rows] = entry["iteration"] + offsets
        return pa.array(steps), iterations

    def _check_has_steps(self, table: pa.Table, name: str) -> None:
        """``include``, ``exclude`` or ``csv_fieldnames`` may have left them out of the CSV; the events tell."""
        events = list(filter(is_event_file, self._run.files))
        if name != PROGRESS_FILE or not events or set(STEP_KEYS) & set(table.column_names):
            return
        if key := self._run.parse(events[-1], lambda data, _: first_step_key(data)):
            advice = f"log {key!r} there too, or add JsonLogger"
            self._run.warn(name, f"has no step column, so its rows are counted and replayed ones are kept; {advice}")

    def _event_parts(self, stretch: Stretch) -> Iterator[Part]:
        run, (start, end) = self._run, stretch.of(EVENTS)
        # Rows that were not numbered come before the first opening. A text file that has rows from then has those too.
        if start >= end or not any(map(is_event_file, run.files)):
            return
        if self._events is None:
            reader = EventReader(has_record=bool(run.record))
            for name in filter(is_event_file, run.files):
                run.parse(name, reader.add_file)
            self._events, self.hparams = reader.table(self._all_rows), reader.hparams
        events = self._events
        first, last = np.searchsorted(events.numbers, (start, end))
        if first == last:
            return
        self.superseded = events.superseded
        table, numbers = events.table.slice(first, last - first), events.numbers[first:last]
        if stretch.is_recorded:
            table = with_recorded_config(self._as_logged(table, start), numbers, run, EVENTS)
        else:
            table = with_event_config(table, run, self.hparams)
        yield Part(EVENTS, table, numbers, events.iterations[first:last], True)

    def _as_logged(self, table: pa.Table, start: float) -> pa.Table:
        """Without the logger's prefix, and without the curves that it drew of the config."""
        openings = [entry for row, entry in self._run.record.about(EVENTS, OPENED) if row <= start]
        prefix = openings[-1].get("files", {}).get(EVENTS, {}).get("prefix", "") + "/"
        columns: dict[str, Any] = {}
        for name, column in zip(table.column_names, table.columns, strict=True):
            tag = name.removeprefix(prefix) if prefix != "/" else name
            if column.null_count < len(column) and not tag.startswith(f"{CONFIG}/"):
                columns[unused_name(tag, columns)] = column
        return pa.table(columns)


def _iterations(table: pa.Table) -> NDArray[np.float64]:
    return floats_of(table[ITERATION]) if ITERATION in table.column_names else np.full(table.num_rows, np.nan)


def with_first(table: pa.Table, name: str, column: Any) -> pa.Table:
    """Put a column in front. A metric of the same name becomes ``name (2)``."""
    names = table.column_names
    if name in names:
        table = table.rename_columns([unused_name(name, names) if old == name else old for old in names])
    return table.add_column(0, name, column)
