"""A run's results, config and status as events."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.hparams import HParamColumns, config_cells
from tune_loggers.core.names import CONFIG
from tune_loggers.core.options import Options
from tune_loggers.core.problems import ignoring
from tune_loggers.formats.events import hparams
from tune_loggers.formats.events.config_curves import ConfigCurves
from tune_loggers.formats.events.encode import CONFIG_CHANGED, markdown_list, restart_records, summary_record
from tune_loggers.formats.events.event_file import EventFile, FirstFiles, event_files, stamps
from tune_loggers.formats.events.history import History
from tune_loggers.formats.events.position import position_fields
from tune_loggers.formats.events.summaries import Summaries
from tune_loggers.formats.record import CONTINUED, REPLAYED
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.outbox import Outbox

if TYPE_CHECKING:
    from tune_loggers.formats.events.tensorflow_file import TensorFlowFile


class EventRows:
    """Continues the event files of a directory, whose ``history`` says what TensorBoard already believes.

    Whoever calls a method, other than `sync` and `close`, holds the directory's lock.
    """

    def __init__(self, directory: Directory, options: Options, history: History, tags: Sequence[str]) -> None:
        self._directory = directory
        self._options = options
        self._history = history
        self._tags = tags
        existing = stamps(directory.path)  # If deleted here, they live on in storage, so their names stay taken.
        self._first_files = FirstFiles(directory.path, before=min(existing.values(), default=int(time.time())))
        self.file = self._open_file(after=max(existing, default=""))
        self._outbox: Outbox[bytes] = Outbox(f"the event file in {directory.path}", self.file.write, directory.problems)
        self._summaries = Summaries(options, directory.problems, history.plugins)
        self._count = history.rows
        self._files_counted = set(event_files(directory.path))
        self._first_step: int | None = None
        self._last_step = history.step
        self._unmarked_restart: str | None = None
        self._start_record = b""

    def _open_file(self, after: str) -> EventFile | TensorFlowFile:
        if self._options.backend == "tensorflow":
            from tune_loggers.formats.events.tensorflow_file import TensorFlowFile

            return TensorFlowFile(self._directory.path, on_deleted=self._recover)
        return EventFile(self._directory.path, on_deleted=self._recover, after=after)

    def count(self) -> int:
        """How many results the files hold. Other writers, such as forked children, each have a file of their own."""
        with ignoring(OSError):
            own = set(map(os.path.basename, self.file.paths))
            if set(event_files(self._directory.path)) - own - self._files_counted:
                self._count = max(self._count, History(self._directory.path).rows)
        return self._count

    def begin(self, config: dict[str, Any], columns: HParamColumns) -> None:
        """Write the HParams row, unless the run has one, and the tags."""
        cells, first = config_cells(config), self._history.hparams
        self._curves = ConfigCurves(cells if first is None else first, self._has_curve)
        self._curves.update(cells)
        if self._options.hparams:
            self._start_record = hparams.start_record(columns.fit(cells) if first is None else first)
        self._send((self._start_record if first is None else b"") + self._tags_record())

    def configure(self, config: dict[str, Any]) -> None:
        self._curves.update(config_cells(config))

    def _has_curve(self, key: str) -> bool:
        return self._summaries.has_curve(f"{CONFIG}/{key}")

    def _recover(self) -> bytes:
        self._directory.recover()
        self._summaries.forget_texts()
        return self._start_record + self._tags_record()

    def _tags_record(self) -> bytes:
        tags = self._tags
        return summary_record(time.time(), 0, self._summaries.text("tags", markdown_list(tags))) if tags else b""

    def write(self, row: Row) -> None:
        now, step = time.time(), row.step
        if self._history.succeeded is not None:  # It had ended, and now it has not.
            self.set_status(None)
        if row.restart not in (None, CONTINUED):
            self._unmarked_restart = row.restart
        records = self._restart_marker(now, step) if self._unmarked_restart and row.stated else b""
        summary = self._summaries.of_row(row)
        if self._curves.latest:
            records += self._curve_beginnings(now, step)
            summary += self._config_summary(self._curves.latest)
        if self._first_step is None:
            self._first_step = step
        number, self._count, self._last_step = self._count, self._count + 1, step
        records += summary_record(now, step, summary, position_fields(row.step_key, row.iteration, number))
        self._outbox.send(records, len(records))

    def _restart_marker(self, now: float, step: int) -> bytes:
        """It has TensorBoard drop the points from this step on, so it waits for a result that states its step."""
        cause, self._unmarked_restart = self._unmarked_restart, None
        self._summaries.forget_texts()
        records = restart_records(now, step, "" if cause == REPLAYED else CONFIG_CHANGED)
        return records + self._tags_record() if step <= 0 else records

    def _curve_beginnings(self, now: float, step: int) -> bytes:
        """A new curve's old value, over the steps that were logged with it."""
        summary = self._config_summary(self._curves.take_beginnings())
        steps = {at for at in (self._first_step, self._last_step) if summary and at is not None and at < step}
        return b"".join(summary_record(now, at, summary) for at in sorted(steps))

    def _config_summary(self, numbers: dict[str, float]) -> bytes:
        curves = ((f"{CONFIG}/{key}", value) for key, value in numbers.items())
        return b"".join(self._summaries.scalar(key, value) for key, value in curves if self._options.wants(key))

    def _send(self, records: bytes) -> None:
        if records:
            self._outbox.send(records, len(records))

    def set_status(self, succeeded: bool | None) -> None:
        history = self._history
        if not self._options.hparams or succeeded == history.succeeded:
            return
        record = hparams.end_record(succeeded)
        if not history.has_status:
            self._send(record)
        else:  # TensorBoard believes the first status that it reads, so the new one must come before.
            self._directory.problems.attempt(partial(self._first_files.write, record))
        history.has_status, history.succeeded = True, succeeded

    def sync(self) -> None:
        self._directory.problems.attempt(partial(self._directory.lock.holding, self._outbox.retry), self.file.sync)

    def close(self) -> None:
        self._directory.lock.holding(self._directory.problems.attempt, self._outbox.close, self.file.close)
