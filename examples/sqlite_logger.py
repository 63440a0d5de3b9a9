"""A format of your own: every number of a run in a SQLite database.

It works wherever a logger does: `tf2_logger_creator_factory(..., loggers=[*LOGGERS, SqliteLogger])`, that
creator in a Trainable or in `TrainLoggerCallback`, and `logger_callbacks(loggers=[SqliteLogger])`.

Usage: python examples/sqlite_logger.py [DIRECTORY]
"""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from tune_loggers import LOGGERS, Logger, tf2_logger_creator_factory


class SqliteLogger(Logger):
    def on_open(self, run):
        self.wants = run.options_for(self).wants
        self.execute("CREATE TABLE IF NOT EXISTS results (step, tag, value)")
        self.execute("CREATE TABLE IF NOT EXISTS notes (kind, text)")
        self.note("config", self.config)

    def on_row(self, row):
        if row.restart == "replayed":  # The run has gone back to a checkpoint.
            self.execute("DELETE FROM results WHERE step >= ?", [(row.step,)])
        numbers = [(tag, value) for tag, value in row.items() if isinstance(value, (int, float)) and self.wants(tag)]
        self.execute("INSERT INTO results VALUES (?, ?, ?)", [(row.step, tag, float(value)) for tag, value in numbers])

    def update_config(self, config):
        super().update_config(config)
        self.note("config", config)

    def on_status(self, status):
        self.note("status", status)

    def note(self, kind, value):
        self.execute("INSERT INTO notes VALUES (?, ?)", [(kind, json.dumps(value, default=str))])

    def execute(self, statement, rows=((),)):
        # Opened each time, so that a thousand live trials hold no descriptors, and any thread may log.
        with closing(sqlite3.connect(Path(self.logdir, "results.sqlite"))) as database, database:
            database.executemany(statement, rows) if "?" in statement else database.execute(statement)


if __name__ == "__main__":
    directory = sys.argv[1] if len(sys.argv) > 1 else "runs"
    with tf2_logger_creator_factory("sqlite", directory, loggers=[*LOGGERS, SqliteLogger])({"lr": 0.1}) as logger:
        for iteration in (1, 2, 3):
            logger.on_result({"training_iteration": iteration, "eval": {"loss": 1 / iteration}})
    print(f"The logs are in {logger.logdir}")
