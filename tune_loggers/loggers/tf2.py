"""TensorBoard event files."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.hparams import config_cells
from tune_loggers.core.names import CONFIG, ITERATION, RAY_PREFIX, SINCE_RESTORE
from tune_loggers.core.steps import Axis, as_step
from tune_loggers.formats.events import hparams
from tune_loggers.formats.events.encode import CONFIG_CHANGED, markdown_list, restart_records, summary_record
from tune_loggers.formats.events.event_file import EventFile, FirstFiles, stamps
from tune_loggers.formats.events.history import History
from tune_loggers.formats.events.position import position_fields
from tune_loggers.formats.params import ParamsFiles, checked_config
from tune_loggers.loggers.base import RowLogger
from tune_loggers.loggers.config_curves import ConfigCurves
from tune_loggers.loggers.summaries import Summaries
from tune_loggers.storage.outbox import Outbox

if TYPE_CHECKING:
    from tune_loggers.formats.events.tensorflow_file import TensorFlowFile


class TF2Logger(RowLogger):
    """Writes ``events.out.tfevents.*`` for TensorBoard, and ``params.json`` and ``params.pkl``.

    Numbers become scalars, lists and arrays histograms, images or video, and strings text.
    """

    def _init(self) -> None:
        run, options = self._run, self._options
        self._params = ParamsFiles(run)
        existing = stamps(run.path)  # If deleted here, they live on in storage, so their names stay taken.
        self._first_files = FirstFiles(run.path, before=min(existing.values(), default=int(time.time())))
        self._file = self._open_file(after=max(existing, default=""))
        self._outbox: Outbox[bytes] = Outbox(f"the event file in {run.path}", self._file.write, run.problems)
        history = History(run.path)
        self._summaries = Summaries(options, run.problems, history.plugins)
        self._axis = Axis(options.step_key)
        if history.step is not None:
            plotted = {tag.removeprefix(options.prefix + "/").removeprefix(RAY_PREFIX) for tag in history.plugins}
            self._axis.resume(history.step, {history.step_key} if history.step_key else plotted)
        self._first_step: int | None = None
        self._last_step = history.step
        self._iteration: int | None = history.iteration
        self._reopened = history.step is not None
        self._restarting = False
        self._config_changed = False
        self._done = False
        self._has_status, self._status = history.has_status, history.succeeded

        self._cells = config_cells(checked_config(self.config, run))
        first_cells = self._cells if history.hparams is None else history.hparams
        self._curves = ConfigCurves(first_cells, lambda key: self._summaries.has_curve(f"{CONFIG}/{key}"))
        self._curves.update(self._cells)
        self._start_record = b""
        if options.hparams:
            row = run.hparam_columns.fit(self._cells) if history.hparams is None else history.hparams
            self._start_record = hparams.start_record(row)
        if not run.under_tune:
            self._params.write(self.config)
        self._send((self._start_record if history.hparams is None else b"") + self._tags_record())

    def _open_file(self, after: str) -> EventFile | TensorFlowFile:
        if self._options.backend == "tensorflow":
            from tune_loggers.formats.events.tensorflow_file import TensorFlowFile

            return TensorFlowFile(self._run.path, on_deleted=self._recover)
        return EventFile(self._run.path, on_deleted=self._recover, after=after)

    def _recover(self) -> bytes:
        self._params.write_again()
        self._summaries.forget_texts()
        return self._start_record + self._tags_record()

    def _tags_record(self) -> bytes:
        tags = self._run.tags
        return summary_record(time.time(), 0, self._summaries.text("tags", markdown_list(tags))) if tags else b""

    @property
    def writer(self) -> Any:
        """With ``backend="tensorflow"``, the ``tf.summary`` writer, for your own summaries."""
        if isinstance(self._file, EventFile):
            raise AttributeError("Only backend='tensorflow' has a tf.summary writer.")
        return self._file.writer

    def _write(self, row: Row) -> None:
        now, get = time.time(), row.get
        step = self._axis.advance(get)
        iteration = as_step(get(ITERATION))
        if self._reopened or (as_step(get(SINCE_RESTORE)) == 1 and self._last_step is not None):
            self._reopened = False
            self._restarting = self._restarting or not self._goes_on(iteration, step)
        if self._status is not None:  # It had ended, and now it has not.
            self._set_status(None)
        records = b""
        if self._restarting and self._axis.stated:
            records = self._restart(now, step)
        summary = self._summaries.of_row(row)
        if self._curves.latest:
            records += self._curve_beginnings(now, step)
            summary += self._config_summary(self._curves.latest)
        if self._first_step is None:
            self._first_step = step
        self._last_step, self._iteration, self._done = step, iteration, get("done") is True
        self._config_changed = self._config_changed and self._restarting
        records += summary_record(now, step, summary, position_fields(self._axis.key, iteration))
        self._outbox.send(records, len(records))
        if self._params.unwritten:
            self._params.retry()
        if self._options.step_key and not self._axis.stated:
            key = self._options.step_key
            self._run.problems.report(f"A result has no number under step_key {key!r}; it keeps the last step.")

    def _goes_on(self, iteration: int | None, step: int) -> bool:
        """Whether the run continues where it paused, so that there is nothing to purge."""
        follows = self._iteration is not None and iteration == self._iteration + 1
        return follows and step >= (self._last_step or 0)

    def _restart(self, now: float, step: int) -> bytes:
        self._restarting = False
        self._summaries.forget_texts()
        records = restart_records(now, step, CONFIG_CHANGED if self._config_changed else "")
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

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        previous, self._cells = self._cells, config_cells(checked_config(config, self._run))
        self._config_changed = self._config_changed or repr(previous) != repr(self._cells)
        self._curves.update(self._cells)
        if not self._run.under_tune:
            self._params.write(config)

    def _finish(self, succeeded: bool) -> None:
        self._done = False
        self._set_status(succeeded)

    def _set_status(self, succeeded: bool | None) -> None:
        if not self._options.hparams or succeeded == self._status:
            return
        record = hparams.end_record(succeeded)
        if not self._has_status:
            self._send(record)
        else:  # TensorBoard believes the first status that it reads, so the new one must come before.
            self._run.problems.attempt(partial(self._first_files.write, record))
        self._has_status, self._status = True, succeeded

    def flush(self) -> None:
        self._run.problems.attempt(self._outbox.retry, self._file.sync, self._params.sync)

    def close(self) -> None:
        if self._done:  # Being closed says nothing by itself: failed runs are closed too.
            self._finish(succeeded=True)
        self._run.problems.attempt(self._outbox.close, self._file.close, self._params.close)
