"""``result.json``."""

from __future__ import annotations

from typing import Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.names import RESULT_FILE
from tune_loggers.formats.json.rows import json_line
from tune_loggers.formats.json.writer import JsonLines
from tune_loggers.formats.step_trail import StepTrail
from tune_loggers.loggers.base import Logger
from tune_loggers.loggers.run import Run


class JsonLogger(Logger):
    """Writes each whole result as a line of ``result.json``, and ``params.json`` and ``params.pkl``.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory.
        trial: Tune's trial, or None.
        **options: The logging options; `Logger` lists them.
    """

    def on_open(self, run: Run) -> None:
        self.__run = run
        self.__file = JsonLines(run.directory, RESULT_FILE)
        self.__trail = StepTrail(run.track(self, RESULT_FILE, self.__file.count), run.directory)
        run.write_params(self.config)

    _on_unpickled = on_open

    def on_row(self, row: Row) -> None:
        line = json_line(row)
        self.__trail.follow(row)
        self.__file.send(line, len(line))

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self.__run.write_params(config)

    def flush(self) -> None:
        self.__run.problems.attempt(self.__file.sync, super().flush)

    def close(self) -> None:
        self.__run.problems.attempt(self.__file.close, super().close)
