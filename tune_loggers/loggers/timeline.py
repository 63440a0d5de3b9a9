"""The last result that a run's directory holds, each new result's step, and whether the run has restarted.

This is the only place that decides. The loggers read the decision from the row, and readers from the record.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_loggers.core.config import Config
from tune_loggers.core.flatten import Row
from tune_loggers.core.names import (
    AXIS_KEYS,
    DONE,
    EVENTS,
    ITERATION,
    LOOP_KEYS,
    PROGRESS_FILE,
    RAY_PREFIX,
    RECORD_FILE,
    RESULT_FILE,
    SINCE_RESTORE,
    STEP_KEYS,
)
from tune_loggers.core.origin import HOST
from tune_loggers.core.problems import ignoring
from tune_loggers.core.processes import process_mark
from tune_loggers.core.secrets import Secrets
from tune_loggers.formats.csv import writer as csv_table
from tune_loggers.formats.csv.dialect import Dialect
from tune_loggers.formats.json import writer as json_lines
from tune_loggers.formats.params import read_params
from tune_loggers.formats.record import AXIS, CONFIGURED, CONTINUED, ENDED, OPENED, REPLAYED, RESET, Record
from tune_loggers.formats.steps import as_step, next_step, steps_after
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.pieces import join_in_place

if TYPE_CHECKING:
    from tune_loggers.formats.events.event_file import ExistingEvents


@dataclass(eq=False)
class Restart:
    """What is known of a restart before its first result comes. Each object stands for one restart."""

    #: None leaves the cause to that result. `REPLAYED` becomes `CONTINUED` if no result is repeated.
    cause: str | None = None
    checkpoint: str | None = None
    #: The directory name of the trial whose checkpoint was taken over.
    donor: str | None = None
    #: The type and message of the error that led to it.
    error: dict[str, str] | None = None


@dataclass(slots=True, eq=False)
class Position:
    """Where a group of loggers is on the x axis: the step and counters of the last result that it was given."""

    has_results: bool = False
    #: The step key that the axis follows, or "" while it counts results.
    key: str = ""
    step: int = 0
    iteration: int | None = None
    since_restore: int = 0
    is_done: bool = False
    config: Config | None = None
    #: The latest restart that had been announced by then.
    restart: Restart | None = None
    #: The keys that the axis may follow, best first.
    keys: tuple[str, ...] = AXIS_KEYS
    #: The last result's ``epoch``, to detect a ``step`` that starts again in each epoch.
    epoch: float = math.inf


def assign_step(row: Row, position: Position, step_key: str | None, config: Config, restart: Restart) -> None:
    """Fill in the row's step and restart, and move the position to that row."""
    get, key, stated = row.get, row.shape.step_key, True
    step = as_step(get(key))
    if key in LOOP_KEYS and not step_key:
        _drop_unfit_keys(get, position)
    if step_key or key != position.key or not step:  # Mostly the axis stays as it is.
        key, step, stated = next_step(get, step_key, position.key, position.step, position.keys)
    iteration = step if key == ITERATION and stated else as_step(get(ITERATION))
    since_restore = (as_step(get(SINCE_RESTORE)) or 0) if SINCE_RESTORE in row.shape.by_tag else 0
    is_done = DONE in row.shape.by_tag and get(DONE) is True
    row.step_key, row.step, row.stated = key, step, stated
    row.iteration, row.restart = iteration, None
    if restart is not position.restart:
        if position.has_results:
            row.restart = _cause(position, row, config, restart.cause, since_restore)
        else:  # There is nothing to replay.
            row.restart = CONTINUED if restart.cause == REPLAYED else restart.cause
    elif since_restore == 1 or 0 < since_restore < position.since_restore:  # Ray's own sign of a restore
        row.restart = _cause(position, row, config, None, since_restore)
    position.has_results, position.key, position.step = True, key, step
    position.since_restore, position.is_done = since_restore, is_done
    position.config, position.restart = config, restart
    if iteration is not None:
        position.iteration = iteration


def _drop_unfit_keys(get: Callable[[str], Any], position: Position) -> None:
    """Stop using a key as the x axis if it holds fractions, or starts again in each epoch. Results are then counted."""
    values: dict[str, Any] = {key: value for key in LOOP_KEYS if isinstance(value := get(key), Real)}
    is_later_epoch = values.get("epoch", -math.inf) > position.epoch
    position.epoch = values.get("epoch", position.epoch)
    for key, value in values.items():
        if key == position.key and (value % 1 > 0 or (is_later_epoch and value < position.step)):
            position.key, position.keys = "", STEP_KEYS
        elif value % 1 > 0 and key in position.keys:
            position.keys = tuple(other for other in position.keys if other != key)


def _cause(before: Position, row: Row, config: Config, announced: str | None, since_restore: int) -> str:
    """Why the run restarted: the ``announced`` cause, or else what the row's counters and config suggest."""
    if announced not in (None, REPLAYED):
        return announced
    if row.iteration is not None and before.iteration is not None:
        ahead = row.iteration - before.iteration
    else:
        ahead = row.step - before.step if row.stated and row.step_key == before.key else 1
    # Several results may share an iteration, so an equal one is a repeat only after a known restore.
    repeats = ahead < 0 or (ahead == 0 and (announced is not None or since_restore == 1))
    if announced is None and before.config and before.config is not config and not config.is_like(before.config):
        return RESET if repeats or ahead > 1 else CONTINUED
    return REPLAYED if repeats else CONTINUED


def read_record(directory: str | Path) -> Record:
    """A local run's record. It is empty if there is none, or if it cannot be read."""
    with ignoring(OSError, ValueError):
        return Record(Path(directory, RECORD_FILE).read_bytes())
    return Record()


class ExistingLogs:
    """What a run's directory held when it was opened. What is unreadable counts as absent.

    It is read once, under the directory's lock, before any logger changes a file.
    """

    def __init__(self, directory: Directory) -> None:
        self._path = directory.path
        with ignoring(OSError):
            join_in_place(self._path)
        names = os.listdir(self._path) if os.path.isdir(self._path) else []
        self.record = read_record(self._path)
        self.dialect = Dialect(self.record)
        self.params = read_params(directory)
        #: How many results each file holds.
        self.rows = {RESULT_FILE: 0, PROGRESS_FILE: 0, EVENTS: 0}
        self._last_results: dict[str, Mapping[str, Any]] = {}
        with ignoring(OSError):
            self.rows[RESULT_FILE], self._last_results[RESULT_FILE] = json_lines.extent(directory.file(RESULT_FILE))
        if PROGRESS_FILE in names:
            with ignoring(OSError):
                found = csv_table.extent(self._path, self.dialect.logged)
                self.rows[PROGRESS_FILE], self._last_results[PROGRESS_FILE] = found
        self.has_events = any("tfevents" in name for name in names)
        if self.has_events:
            self.rows[EVENTS] = self.events.rows

    @cached_property
    def events(self) -> ExistingEvents:
        # It loads protobuf, which a CSV alone does not need.
        from tune_loggers.formats.events.event_file import ExistingEvents

        return ExistingEvents(self._path)

    @property
    def config(self) -> Any:
        """The config of the last result, as plain data, or None."""
        configs = [entry["config"] for entry in self.record.of_kind(OPENED, CONFIGURED) if "config" in entry]
        return configs[-1] if configs else self.params

    def has_live_writer(self) -> bool:
        """Whether another process on this machine is logging here now."""
        here = (one for one in self.record.open_writers() if one.get("host") == HOST and type(one.get("pid")) is int)
        return any(one["pid"] != os.getpid() and process_mark(one["pid"]) == one.get("started", "") for one in here)

    def last_position(self, step_key: str | None, prefix: str, secrets: Secrets) -> Position:
        """Where a logger with these options goes on from."""
        last = self._last_step(step_key, prefix)
        if last is None:
            return Position()
        config = None if self.config is None else Config(self.config, secrets)
        # A run that is continued keeps its axis, even one that counts results, unless Ray's keys turn up.
        keys = tuple(key for key in AXIS_KEYS if key in STEP_KEYS or key == last[0])
        epochs = (as_step(result.get("epoch")) for result in self._last_results.values())
        epoch = max((epoch for epoch in epochs if epoch is not None), default=math.inf)
        return Position(True, *last, config=config, keys=keys, epoch=epoch)

    def _last_step(self, step_key: str | None, prefix: str) -> tuple[str, int, int | None] | None:
        """The step key, step and iteration of the last result, if there is one."""
        ended = self.record.last(OPENED, ENDED)
        if ended.get("step") is not None and all(self.rows.get(file) == row for file, row in ended["rows"].items()):
            return ended.get("step_key") or "", ended["step"], ended.get("iteration")
        for earlier in reversed([{}, *(entry["rows"] for entry in self.record.of_kind(OPENED))]):
            grown = [file for file, rows in self.rows.items() if rows > earlier.get(file, 0)]
            if (EVENTS in grown or not earlier) and self.has_events and self.events.step is not None:
                last_result = self._last_results.get(grown[0], {}) if grown else {}
                return self._last_step_in_events(step_key, prefix, last_result)
            if grown:
                return self._last_step_in_text(grown[0], step_key)
        return None

    def _last_step_in_events(
        self, step_key: str | None, prefix: str, last_result: Mapping[str, Any]
    ) -> tuple[str, int, int | None]:
        """Event files of other writers say neither their step key nor their iteration."""
        events = self.events
        plotted = {tag.removeprefix(f"{prefix}/").removeprefix(RAY_PREFIX) for tag in events.plugins}
        known = [key for key in STEP_KEYS if key in plotted or key in last_result]
        iteration = events.position.iteration
        key = step_key or events.position.step_key or next(iter(known), "")
        return key, events.step or 0, as_step(last_result.get(ITERATION)) if iteration is None else iteration

    def _last_step_in_text(self, file: str, step_key: str | None) -> tuple[str, int, int | None]:
        result, last_row = self._last_results[file], self.rows[file] - 1
        iteration = as_step(result.get(ITERATION))
        if axes := self.record.about(file, AXIS):
            row, entry = axes[-1]
            if entry.get("iteration") is not None:
                iteration = entry["iteration"] + last_row - row
            return entry["key"] or "", steps_after(entry, [last_row - row], [result.get(entry["key"])])[0], iteration
        stated = ((key, as_step(result.get(key))) for key in ([step_key] if step_key else STEP_KEYS))
        return next(((key, step, iteration) for key, step in stated if step is not None), ("", last_row + 1, None))
