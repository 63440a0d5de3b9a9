"""A run's directory, and what the loggers that write into it share."""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from tune_loggers.core.hparams import HParamColumns
from tune_loggers.core.names import PARAMS_JSON
from tune_loggers.core.problems import Problems
from tune_loggers.storage import files


def make_writable(path: str) -> None:
    """Create a directory, and raise at once if it cannot be written to."""
    try:
        os.makedirs(path, exist_ok=True)
        if not os.access(path, os.W_OK | os.X_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    except OSError as error:
        raise type(error)(error.errno, f"Cannot write logs to this directory ({error.strerror})", path) from error


class RunDir:
    """Creates the directory."""

    def __init__(self, path: files.StrPath, problems: Problems) -> None:
        self.path = files.local_path(path)
        self.problems = problems
        #: Where temporary files go. It must be on the same file system.
        self.scratch = self.path
        #: Under Tune every row of result.json has its config, and that file's writer keeps the params.
        self.under_tune = False
        self.hparam_columns = HParamColumns()
        self.tags: Sequence[str] = ()
        #: Brings back what storage has of a deleted file, lest a fresh one replace it there. May raise OSError.
        self.fetch_stored: Callable[[], object] = tuple
        make_writable(self.path)
        #: The config of the run that wrote here before, read before any logger replaces it.
        self.earlier_config: Any = None
        with suppress(OSError, ValueError, RecursionError), open(self.file(PARAMS_JSON), "rb") as stored:
            self.earlier_config = json.load(stored)

    def create(self) -> None:
        for directory in (self.path, self.scratch):
            os.makedirs(directory, exist_ok=True)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def temporary(self, name: str) -> str:
        """A fixed name, so that what a killed run left behind is found again."""
        return os.path.join(self.scratch, f".{name}.tmp")

    def replace(self, name: str, chunks: Iterable[bytes], *, durable: bool = False) -> None:
        """Give a file new contents, atomically."""
        self.create()
        with (
            files.replacing(self.file(name), self.temporary(name), durable=durable) as temporary,
            open(temporary, "wb") as stream,
        ):
            stream.writelines(chunks)
