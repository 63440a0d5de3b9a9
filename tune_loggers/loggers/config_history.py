"""Which rows had which config, for files whose rows do not say so themselves."""

from __future__ import annotations

import os
from typing import Any

from tune_loggers.core.json_text import to_json, to_params_json
from tune_loggers.core.names import config_history_of
from tune_loggers.core.values import plain_config
from tune_loggers.storage.directory import RunDir
from tune_loggers.storage.line_file import JsonLines


class ConfigHistory:
    """Lines of ``{"row": n, "config": {...}}``. The file appears only once a config has changed."""

    def __init__(self, run: RunDir, results_file: str) -> None:
        self._run = run
        self._name = config_history_of(results_file)
        self._config = run.earlier_config
        self._file: JsonLines | None = None

    def note(self, config: Any, row: int) -> None:
        """Record that ``config`` holds from this row on, counting from 0."""
        if self._run.under_tune:
            return
        previous, self._config = self._config, plain_config(config)[0]
        if previous is not None and to_params_json(previous) == to_params_json(self._config):
            return
        if not os.path.exists(self._run.file(self._name)):
            if previous is None or row == 0:
                return
            self._write(previous, 0)
        self._write(self._config, row)

    def _write(self, config: Any, row: int) -> None:
        self._file = self._file or JsonLines(self._run, self._name)
        line = to_json({"row": row, "config": config}) + b"\n"
        self._file.send(line, len(line))

    def sync(self) -> None:
        if self._file:
            self._file.sync()

    def close(self) -> None:
        if self._file:
            self._file.close()
