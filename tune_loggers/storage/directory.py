"""The local directory that a run's loggers write into."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import Any

from tune_loggers.core.names import LOCK_FILE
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
        # Not a file with data: on CIFS, a lock also stops its holder's own writes. A private directory has one process.
        self.lock = Lock(None) if is_private else lock_on(self.file(LOCK_FILE))
        #: Set by `recover`, until the run has written its record and params again.
        self.was_deleted = False
        #: What `reset` calls.
        self.on_reset: list[Callable[[], None]] = []
        #: Writes what its writer has buffered, so that one thread serves for that and for uploading.
        self.before_upload: Callable[[], None] | None = None
        #: Where the files end up.
        self.stored_at = self.path

    def __reduce__(self) -> tuple[Any, ...]:
        return Directory, (self.path, self.problems)

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def recover(self) -> None:
        """Make the directory again, after a file was found missing. May raise ``OSError``."""
        os.makedirs(self.path, exist_ok=True)
        self.was_deleted = True

    def reset(self) -> None:
        """Have the writers forget what they know of their files, and what they have told the run record."""
        for forget in self.on_reset:
            forget()

    def written(self) -> None:
        """Called after each write. This and the next three matter only to a directory that is uploaded."""

    def reopen(self) -> None:
        """Get ready for more results, after `close`."""

    def flush(self) -> None:
        """Return once the files are in their final place, as they always are here."""

    def close(self, wait: bool = True) -> None:
        """Nothing more will be written."""

    def temporary(self, name: str) -> str:
        """A fixed name, so that what a killed run left behind is found again."""
        return self.file(f".{name}.tmp")

    def replace(self, name: str, chunks: Iterable[bytes], *, durable: bool = False) -> None:
        """Give a file new contents, atomically. The caller holds the lock."""
        with (
            files.replacing(self.file(name), self.temporary(name), durable=durable) as temporary,
            open(temporary, "wb") as stream,
        ):
            stream.writelines(chunks)
