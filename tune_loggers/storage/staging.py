"""The local copy of a stored directory: where it is, who uses it, and which of its files have changed."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tune_loggers.core import forks
from tune_loggers.storage.ledger import Ledger, signature_of
from tune_loggers.storage.location import Location
from tune_loggers.storage.lock import lock_on, process_mark
from tune_loggers.storage.paths import safe_name


def _root() -> Path:
    if chosen := os.environ.get("TUNE_LOGGERS_STAGING"):
        return Path(chosen).expanduser().absolute()
    user = 0 if sys.platform == "win32" else os.getuid()
    root = Path(tempfile.gettempdir(), f"tune_loggers-{user}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != user or not stat.S_ISDIR(root.lstat().st_mode):
        raise PermissionError(f"{root} is not your own directory; set TUNE_LOGGERS_STAGING to one that is.")
    return root


class Staging:
    """Its place follows from the stored one's, so a run that is continued on this machine finds what a kill left.

    Each object is one user of the directory. Between `enter` and `leave`, a marker file tells the others so.
    """

    def __init__(self, location: Location) -> None:
        key = hashlib.sha256(location.identity.encode(errors="replace"))
        self.home = _root() / key.hexdigest()[:16]
        self.files = self.home / "files" / safe_name(location.path.rpartition("/")[2])
        self._user = os.urandom(4).hex()
        #: Whoever talks to storage about this directory holds it.
        self.lock = lock_on(str(self.home / "lock"))

    def ledger(self, load: bool = True) -> Ledger:
        ledger = Ledger(str(self.home / "ledger.json"))
        return ledger.loaded() if load else ledger

    @property
    def _marker(self) -> Path:
        return self.home / f"user-{forks.pid}-{process_mark(forks.pid)}-{self._user}"

    def enter(self) -> None:
        self.files.mkdir(parents=True, exist_ok=True)
        self._marker.touch()

    def leave(self) -> None:
        self._marker.unlink(missing_ok=True)

    def has_other_users(self) -> bool:
        """Those whose process has ended do not count."""
        own = self._marker.name
        others = (name.split("-") for name in os.listdir(self.home) if name.startswith("user-") and name != own)
        return any(process_mark(int(pid)) == mark for _, pid, mark, _ in others)

    def changed(self, ledger: Ledger) -> list[str]:
        """The names of the files that are not as they were at their last upload."""
        known = {name: stored.signature for name, stored in ledger.files.items()}
        return [name for name, signature in self._local_files() if known.get(name) != signature]

    def _local_files(self) -> Iterator[tuple[str, list[int]]]:
        """The name and signature of each file, less temporary ones."""
        for folder, _, names in os.walk(self.files):
            below = folder[len(str(self.files)) + 1 :].replace(os.sep, "/")
            for name in names:
                with suppress(FileNotFoundError):
                    found = os.stat(os.path.join(folder, name))
                    if stat.S_ISREG(found.st_mode) and not (name.startswith(".") and name.endswith(".tmp")):
                        yield f"{below}/{name}" if below else name, signature_of(found)

    def empty(self, keep_in: Path | None = None) -> None:
        if keep_in:
            shutil.copytree(self.files, keep_in)
        shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir(parents=True)

    def remove(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)
