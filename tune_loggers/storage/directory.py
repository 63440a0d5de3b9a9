"""The local directory that a run's loggers write into."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from tune_loggers.core.names import RECORD_FILE
from tune_loggers.core.problems import Problems
from tune_loggers.storage import files
from tune_loggers.storage.lock import Lock, lock_on
from tune_loggers.storage.paths import StrPath, local_path


class Directory:
    """Creates the directory, and has what its files share: a lock, and a way to report trouble."""

    def __init__(self, path: StrPath, problems: Problems, is_private: bool = False) -> None:
        self.path = local_path(path)
        self.problems = problems
        files.make_writable(self.path)
        # The record is never replaced, so all processes lock the same file. In a private directory there is only one.
        self.lock = Lock(None) if is_private else lock_on(self.file(RECORD_FILE))
        #: What to do after a file was found missing.
        self.on_deleted: list[Callable[[], None]] = []
        #: What is left to do once the current result has been written.
        self.repairs: list[Callable[[], None]] = []
        #: What to do when the run has been opened here, after which writers tell the record anew how they write.
        self.on_opened: list[Callable[[], None]] = []
        #: Writes what its writer has buffered, so that one thread serves for that and for uploading.
        self.before_publishing: Callable[[], None] | None = None
        #: False if the next change must be announced through `written`.
        self.is_due = True
        #: Where the files end up.
        self.stored_at = self.path

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.path, self.problems)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def recover(self) -> None:
        """Make the directory again, after a file was found missing. May raise ``OSError``."""
        os.makedirs(self.path, exist_ok=True)
        self.repairs += self.on_deleted

    def repair(self) -> None:
        repairs, self.repairs = self.repairs, []
        for action in dict.fromkeys(repairs):
            action()

    def written(self) -> None:
        """Note that the files have changed. This and the next three matter to a `Mirror`."""

    def reopen(self) -> None:
        """Get ready for more results, after `close`."""

    def flush(self) -> None:
        """Return once the files are in their final place, as they always are here."""

    def close(self, wait: bool = True) -> None:
        """Nothing more will be written."""

    def temporary(self, name: str) -> str:
        """A fixed name, so that what a killed run left behind is found again."""
        return self.file(f".{name}.tmp")

    def replace(
        self, name: str, chunks: Iterable[bytes], *, durable: bool = False, permit: files.Permit = files.ALWAYS
    ) -> None:
        """Give a file new contents, atomically. The caller holds the lock."""
        with (
            files.replacing(self.file(name), self.temporary(name), durable=durable, permit=permit) as temporary,
            open(temporary, "wb") as stream,
        ):
            stream.writelines(chunks)
