"""TensorBoard's event files: a run's results, config and status as events."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import TYPE_CHECKING, Any

from tune_loggers.core.config import config_cells
from tune_loggers.core.flatten import Row
from tune_loggers.core.names import CONFIG, EVENTS
from tune_loggers.core.problems import ignoring
from tune_loggers.formats.events import hparams
from tune_loggers.formats.events.encode import (
    CONFIG_CHANGED,
    markdown_list,
    position_fields,
    restart_records,
    summary_record,
)
from tune_loggers.formats.events.event_file import EventFile, ExistingEvents, FirstFiles, event_files, stamps
from tune_loggers.formats.events.summaries import Summaries
from tune_loggers.formats.record import CONTINUED, FAILED, FINISHED, REPLAYED
from tune_loggers.loggers.base import Logger, Run
from tune_loggers.storage.append import RetryBuffer

if TYPE_CHECKING:
    from tune_loggers.formats.events.tensorflow_file import TensorFlowFile


class TF2Logger(Logger):
    """Writes ``events.out.tfevents.*`` for TensorBoard, and ``params.json`` and ``params.pkl``.

    Numbers become scalars, lists and arrays histograms, images or video, and strings text.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory.
        trial: Tune's trial, or None.
        **options: The logging options; `Logger` lists them.
    """

    def on_open(self, run: Run) -> None:
        live = run._run
        self.__run, self.__options, path = live, live.options_for(self), live.directory.path
        live.write_params(self.config)
        self.__existing = existing = live.existing.events
        taken = stamps(path)  # If deleted here, they live on in storage, so their names stay taken.
        self.__first_files = FirstFiles(path, before=min(taken.values(), default=int(time.time())))
        self.__file = self.__open_file(after=max(taken, default=""))
        self.__retries: RetryBuffer[bytes] = RetryBuffer(f"the event file in {path}", self.__file.write, live.problems)
        self.__summaries = Summaries(self.__options, live.problems, existing.plugins)
        self.__rows = existing.rows
        self.__files_counted = set(event_files(path))
        self.__first_step: int | None = None
        self.__last_step = existing.step
        self.__unmarked_restart: str | None = None
        self.__start_record = b""
        live.locked(self.__begin)
        live.track(self, EVENTS, self.__count, "prefix", "include", "exclude")

    _on_unpickled = on_open

    @property
    def writer(self) -> Any:
        """With ``backend="tensorflow"``, the ``tf.summary`` writer, for your own summaries."""
        if isinstance(self.__file, EventFile):
            raise AttributeError("Only backend='tensorflow' has a tf.summary writer.")
        return self.__file.writer

    def on_row(self, row: Row) -> None:
        now, step = time.time(), row.step
        if self.__existing.succeeded is not None:  # The run had ended, and now goes on.
            self.__set_status(None)
        if row.restart and row.restart != CONTINUED:
            self.__unmarked_restart = row.restart
        records = self.__restart_marker(now, step) if self.__unmarked_restart and row.stated else b""
        summary = self.__summaries.of_row(row)
        if self.__curves.latest:
            records += self.__curve_beginnings(now, step)
            summary += self.__config_summary(self.__curves.latest)
        if self.__first_step is None:
            self.__first_step = step
        number, self.__rows, self.__last_step = self.__rows, self.__rows + 1, step
        records += summary_record(now, step, summary, position_fields(row.step_key, row.iteration, number))
        self.__retries.send(records, len(records))

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self.__run.write_params(config)
        self.__run.locked(self.__curves.update, config_cells(self.__run.config.plain))

    def on_status(self, status: str) -> None:
        if status in (FINISHED, FAILED):
            self.__run.locked(self.__set_status, status == FINISHED)

    def flush(self) -> None:
        self.__run.problems.attempt(partial(self.__run.locked, self.__retries.retry), self.__file.sync, super().flush)

    def close(self) -> None:
        close_file = partial(self.__run.locked, self.__run.problems.attempt, self.__retries.close, self.__file.close)
        self.__run.problems.attempt(super().close, close_file)  # Closing the run writes the status into the file.

    def __open_file(self, after: str) -> EventFile | TensorFlowFile:
        if self.__options.backend == "tensorflow":
            from tune_loggers.formats.events.tensorflow_file import TensorFlowFile

            return TensorFlowFile(self.__run.directory.path, on_deleted=self.__recover)
        return EventFile(self.__run.directory.path, on_deleted=self.__recover, after=after)

    def __count(self) -> int:
        """How many results the files hold. Other writers, such as forked children, each have a file of their own."""
        path = self.__run.directory.path
        with ignoring(OSError):
            own = set(map(os.path.basename, self.__file.paths))
            if set(event_files(path)) - own - self.__files_counted:
                self.__rows = max(self.__rows, ExistingEvents(path).rows)
        return self.__rows

    def __begin(self) -> None:
        """Write the HParams row, unless the run has one, and the tags."""
        cells, first = config_cells(self.__run.config.plain), self.__existing.hparams
        self.__curves = hparams.ConfigCurves(cells if first is None else first, self.__has_curve)
        self.__curves.update(cells)
        if self.__options.hparams:
            self.__start_record = hparams.start_record(self.__run.hparam_columns.fit(cells) if first is None else first)
        if records := (self.__start_record if first is None else b"") + self.__tags_record():
            self.__retries.send(records, len(records))

    def __recover(self) -> bytes:
        """The file was deleted. Returns what the next one must begin with."""
        self.__run.directory.recover()
        self.__summaries.forget_texts()
        return self.__start_record + self.__tags_record()

    def __tags_record(self) -> bytes:
        tags = self.__run.tags
        return summary_record(time.time(), 0, self.__summaries.text("tags", markdown_list(tags))) if tags else b""

    def __restart_marker(self, now: float, step: int) -> bytes:
        """TensorBoard drops its points from a marker's step on, so the marker waits for a result that states a step."""
        cause, self.__unmarked_restart = self.__unmarked_restart, None
        self.__summaries.forget_texts()
        records = restart_records(now, step, "" if cause == REPLAYED else CONFIG_CHANGED)
        return records + self.__tags_record() if step <= 0 else records

    def __has_curve(self, key: str) -> bool:
        return self.__summaries.has_curve(f"{CONFIG}/{key}")

    def __curve_beginnings(self, now: float, step: int) -> bytes:
        """When a hyperparameter first changes: its old value, over the steps that were logged with it."""
        summary = self.__config_summary(self.__curves.take_beginnings())
        steps = {at for at in (self.__first_step, self.__last_step) if summary and at is not None and at < step}
        return b"".join(summary_record(now, at, summary) for at in sorted(steps))

    def __config_summary(self, numbers: dict[str, float]) -> bytes:
        curves = ((f"{CONFIG}/{key}", value) for key, value in numbers.items())
        return b"".join(self.__summaries.scalar(key, value) for key, value in curves if self.__options.wants(key))

    def __set_status(self, succeeded: bool | None) -> None:
        existing = self.__existing
        if not self.__options.hparams or succeeded == existing.succeeded:
            return
        record = hparams.end_record(succeeded)
        if not existing.has_status:
            self.__retries.send(record, len(record))
        else:  # TensorBoard believes the first status that it reads, so the new one must come before.
            self.__run.problems.attempt(partial(self.__first_files.write, record))
        existing.has_status, existing.succeeded = True, succeeded
