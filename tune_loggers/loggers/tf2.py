"""TensorBoard event files."""

from __future__ import annotations

from typing import Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.names import EVENTS
from tune_loggers.formats.events.event_file import EventFile
from tune_loggers.formats.events.rows import EventRows
from tune_loggers.formats.record import FAILED, FINISHED
from tune_loggers.loggers.base import Logger
from tune_loggers.loggers.run import Run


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
        options, self.__run = run.options_for(self), run
        run.write_params(self.config)
        self.__events = events = EventRows(run.directory, options, run.past.events, run.tags)
        run.directory.lock.holding(events.begin, run.config.plain, run.hparam_columns)
        how = {name: getattr(options, name) for name in ("prefix", "include", "exclude")}
        run.track(self, EVENTS, events.count, **how)

    _on_unpickled = on_open

    @property
    def writer(self) -> Any:
        """With ``backend="tensorflow"``, the ``tf.summary`` writer, for your own summaries."""
        if isinstance(self.__events.file, EventFile):
            raise AttributeError("Only backend='tensorflow' has a tf.summary writer.")
        return self.__events.file.writer

    def on_row(self, row: Row) -> None:
        self.__events.write(row)

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self.__run.write_params(config)
        self.__run.directory.lock.holding(self.__events.configure, self.__run.config.plain)

    def on_status(self, status: str) -> None:
        if status in (FINISHED, FAILED):
            self.__run.directory.lock.holding(self.__events.set_status, status == FINISHED)

    def flush(self) -> None:
        self.__run.problems.attempt(self.__events.sync, super().flush)

    def close(self) -> None:
        self.__run.problems.attempt(super().close, self.__events.close)  # in this order, for the status
