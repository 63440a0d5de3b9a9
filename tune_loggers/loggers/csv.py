"""``progress.csv``."""

from __future__ import annotations

from tune_loggers.core.flatten import Row
from tune_loggers.core.names import PROGRESS_FILE
from tune_loggers.formats.csv.rows import CsvRows
from tune_loggers.loggers.base import Logger
from tune_loggers.loggers.run import Run


class CSVLogger(Logger):
    """Writes ``progress.csv``: a column per flat key, and a new one whenever a key appears.

    A result's ``csv_fieldnames`` list fixes the columns and their order from then on.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory.
        trial: Tune's trial, or None.
        **options: The logging options; `Logger` lists them.
    """

    def on_open(self, run: Run) -> None:
        options, self.__problems = run.options_for(self), run.problems
        how = {name: getattr(options, name) for name in ("escape_formulas", "include", "exclude")}
        note = run.track(self, PROGRESS_FILE, lambda: self.__rows.file.count(), **how)  # noqa: PLW0108
        self.__rows: CsvRows = CsvRows(run.directory, options, run.past.dialect, note)

    _on_unpickled = on_open

    def on_row(self, row: Row) -> None:
        self.__rows.write(row)

    def flush(self) -> None:
        self.__problems.attempt(self.__rows.file.sync, super().flush)

    def close(self) -> None:
        self.__problems.attempt(self.__rows.file.close, super().close)
