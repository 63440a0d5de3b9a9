"""The example format, importable by name in Ray's workers too."""

import runpy
import sqlite3
from contextlib import closing
from pathlib import Path

from support.files import ROOT


class SqliteLogger(runpy.run_path(str(ROOT / "examples" / "sqlite_logger.py"))["SqliteLogger"]):
    pass


def query(logdir, statement):
    with closing(sqlite3.connect(Path(logdir, "results.sqlite"))) as database:
        return database.execute(statement).fetchall()


def curve(logdir, tag):
    return query(logdir, f"SELECT step, value FROM results WHERE tag = '{tag}'")


def notes(logdir, kind):
    return [text for (text,) in query(logdir, f"SELECT text FROM notes WHERE kind = '{kind}'")]
