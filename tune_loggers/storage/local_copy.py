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
from tune_loggers.core.names import LOCK_FILE, RECORD_FILE
from tune_loggers.storage.directory import lock_on
from tune_loggers.storage.location import Location
from tune_loggers.storage.paths import safe_name
from tune_loggers.storage.processes import process_mark
from tune_loggers.storage.upload_state import UploadState, signature_of


class LocalCopy:
    """Its place follows from the stored one's, so a run that is continued on this machine finds what a kill left.

    Each object is one user of the copy. Between `enter` and `leave`, a marker file tells the others so.
    """

    def __init__(self, location: Location) -> None:
        self.home = _root() / _home_name(location)
        self.files = self.home / "files" / safe_name(location.name)
        #: Whoever talks to storage about this directory holds it.
        self.lock = lock_on(str(self.home / "lock"))
        self._user = os.urandom(4).hex()
        self._state_file = str(self.home / "ledger.json")
        self._state = UploadState()
        self._state_version: object = None

    @property
    def state(self) -> UploadState:
        """Kept in memory. The saved one is read only if another user has uploaded since, as a forked child does."""
        if (version := self._saved_version()) != self._state_version:
            self._state, self._state_version = UploadState.load(self._state_file), version
        return self._state

    def save(self, state: UploadState) -> None:
        """Make this the state, also for other users, and for whoever comes after a kill. The caller has the lock."""
        state.save(self._state_file)
        self._state, self._state_version = state, self._saved_version()

    def _saved_version(self) -> object:
        with suppress(OSError):
            found = os.stat(self._state_file)
            return found.st_ino, signature_of(found)
        return None

    @property
    def _marker(self) -> Path:
        return self.home / f"user-{forks.pid}-{process_mark(forks.pid)}-{self._user}"

    def enter(self, has_resumed: bool = False) -> None:
        """A user that ``has_resumed`` vouches that the local files continue the stored ones."""
        self.home.mkdir(parents=True, exist_ok=True)
        with self._marker.open("ab") as marker:
            marker.write(b"resumed" if has_resumed and not marker.tell() else b"")
        self.files.mkdir(parents=True, exist_ok=True)  # last, so that `leftovers` never sees it without a user

    def leave(self) -> None:
        self._marker.unlink(missing_ok=True)

    def has_other_users(self, that_have_resumed: bool = False) -> bool:
        for marker in set(_live_markers(self.home)) - {self._marker}:
            with suppress(FileNotFoundError):
                if marker.stat().st_size or not that_have_resumed:
                    return True
        return False

    @property
    def has_logs(self) -> bool:
        """Whether loggers have written here."""
        with suppress(OSError):
            return (self.files / RECORD_FILE).stat().st_size > 0
        return False

    def changed(self) -> list[str]:
        """The names of the files that are not as they were at their last upload."""
        stored = self.state.files
        return [name for name, found in self._signatures() if name not in stored or stored[name].signature != found]

    def _signatures(self) -> Iterator[tuple[str, list[int]]]:
        """The name and signature of each file, less temporary ones."""
        for folder, _, names in os.walk(self.files):
            below = folder[len(str(self.files)) + 1 :].replace(os.sep, "/")
            for name in names:
                if name == LOCK_FILE or (name.startswith(".") and name.endswith(".tmp")):
                    continue
                with suppress(FileNotFoundError):
                    found = os.stat(os.path.join(folder, name))
                    if stat.S_ISREG(found.st_mode):
                        yield f"{below}/{name}" if below else name, signature_of(found)

    def empty(self, keep_in: Path | None = None) -> None:
        if keep_in:
            shutil.copytree(self.files, keep_in)
        shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir(parents=True)

    def remove(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)


def leftovers(place: Location) -> list[Location]:
    """The directories in ``place`` that have a local copy which no live process uses."""
    if sys.platform == "win32":  # There, another live process cannot be told from one that has ended.
        return []
    found = []
    for files in _root().glob("*/files/*"):
        location, home = place / files.name, files.parents[1]
        with suppress(OSError, ValueError):
            if home.name == _home_name(location) and not any(_live_markers(home)):
                found.append(location)
    return found


def _live_markers(home: Path) -> Iterator[Path]:
    for name in os.listdir(home):
        if name.startswith("user-"):
            _, pid, mark, _ = name.split("-")
            if process_mark(int(pid)) == mark:
                yield home / name


def _home_name(location: Location) -> str:
    return hashlib.sha256(location.identity.encode(errors="replace")).hexdigest()[:16]


def _root() -> Path:
    if chosen := os.environ.get("TUNE_LOGGERS_STAGING"):
        return Path(chosen).expanduser().absolute()
    user = 0 if sys.platform == "win32" else os.getuid()
    root = Path(tempfile.gettempdir(), f"tune_loggers-{user}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != user or not stat.S_ISDIR(root.lstat().st_mode):
        raise PermissionError(f"{root} is not your own directory; set TUNE_LOGGERS_STAGING to one that is.")
    return root
