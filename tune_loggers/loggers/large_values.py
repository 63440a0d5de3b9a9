"""Values that are too large to be spelt out in text files."""

from __future__ import annotations

from tune_loggers.core.flatten import Row
from tune_loggers.core.options import Options
from tune_loggers.storage.directory import Directory


class LargeValues:
    """One for each run."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def handle(self, row: Row, options: Options) -> None:
        """Called once for each placed row, under the directory's lock. It may replace ``row.for_text``."""

    def sync(self) -> None:
        pass

    def close(self) -> None:
        pass
