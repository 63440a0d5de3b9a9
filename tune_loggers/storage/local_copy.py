"""The local copy of a stored directory: where it is, who uses it, and which of its files have changed."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from tune_loggers.core import processes
from tune_loggers.core.names import LOCK_FILE, RECORD_FILE
from tune_loggers.core.processes import process_mark
from tune_loggers.storage.directory import lock_on
from tune_loggers.storage.location import Location, safe_name, unique_stamp
from tune_loggers.storage.store import Store
from tune_loggers.storage.upload_state import UploadState, signature_of

_states: WeakValueDictionary[Path, UploadState] = WeakValueDictionary()


class LocalCopy:
    """Its place follows from the stored one's, so a run that is continued on this machine finds what a kill left.

    Each object is one user of the copy. Between `enter` and `leave`, a marker file tells the others so.
    One process at a time owns the stored run, and has its `state` in memory. The file ``owner`` says which.
    """

    def __init__(self, location: Location) -> None:
        self.home = _root() / _home_name(location)
        self.files = self.home / "files" / safe_name(location.name)
        #: Whoever talks to storage about this directory holds it.
        self.lock = lock_on(str(self.home / "lock"))
        self._user = os.urandom(4).hex()
        #: The users in one process share it. It is right only while that process is the owner.
        self.state = _states.setdefault(self.home, UploadState())
        self._owner_file, self._stored_mark = str(self.home / "owner"), str(self.home / "record_is_stored")

    # The owner. To become that, the caller holds the lock.

    @property
    def has_owner(self) -> bool:
        """False before the copy has been compared with storage, and once it has been removed."""
        return os.path.exists(self._owner_file)

    def own(self, state: UploadState) -> None:
        """Become the owner, knowing what storage has."""
        self.state.files, self.state.garbage, self.state.folder = state.files, state.garbage, state.folder
        self.state.has_claimed = state.has_claimed
        with open(self._owner_file, "wb") as stream:
            stream.write(self._claim().encode())

    def take_over(self, store: Store) -> None:
        """Become the owner, unless this process is. Storage is asked what another has uploaded meanwhile."""
        if self._last_claim() == self._claim():
            return
        self.enter(has_resumed=True)  # Somebody may have deleted the local copy.
        if (folder := self.last_folder) is not None:
            self.state.folder = folder
        self.state.note_listing(store.below(self.state.folder).sizes(recursive=True), self.signatures())
        self.own(self.state)

    def _claim(self) -> str:
        """A forked child has another process id, and a state that was made anew has another token."""
        return f"{processes.pid}-{self.state.token} {self.state.folder}"

    def _last_claim(self) -> str:
        with suppress(FileNotFoundError), open(self._owner_file, "rb", buffering=0) as stream:
            return stream.read().decode()
        return ""

    @property
    def last_folder(self) -> str | None:
        """Where below the stored directory the last owner put the files. None if there has been no owner."""
        if claim := self._last_claim():
            return claim.partition(" ")[2]
        with suppress(OSError, ValueError):  # Earlier releases wrote this file in place of an owner.
            return str(json.loads((self.home / "ledger.json").read_bytes())["folder"])
        return None

    @property
    def began_apart(self) -> bool:
        """Whether its logs began without the stored ones: they have had no owner, or go to a folder of their own."""
        return self.last_folder != ""

    @property
    def was_stored(self) -> bool:
        """Whether storage has had this run's record. If it has none now, the user has deleted the run."""
        return os.path.exists(self._stored_mark)

    def mark_as_stored(self) -> None:
        if not self.was_stored:
            Path(self._stored_mark).touch()

    # The users

    @property
    def _marker(self) -> Path:
        return self.home / f"user-{processes.pid}-{process_mark(processes.pid)}-{self._user}"

    def enter(self, has_resumed: bool = False) -> None:
        """A user that ``has_resumed`` tells the others that the local files continue the stored ones."""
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

    # The files

    @property
    def has_logs(self) -> bool:
        """Whether loggers have written here."""
        with suppress(OSError):
            return (self.files / RECORD_FILE).stat().st_size > 0
        return False

    def changed(self) -> list[str]:
        """The names of the files that are not as they were at their last upload."""
        stored = self.state.files
        return [name for name, now in self.signatures().items() if name not in stored or stored[name].signature != now]

    def signatures(self) -> dict[str, list[int]]:
        """The signature of each file, less temporary ones."""
        signatures, top = {}, str(self.files)
        for folder, _, names in os.walk(top):
            below = folder[len(top) + 1 :].replace(os.sep, "/")
            for name in names:
                if name == LOCK_FILE or (name.startswith(".") and name.endswith(".tmp")):
                    continue
                with suppress(FileNotFoundError):
                    found = os.stat(f"{folder}/{name}")
                    if stat.S_ISREG(found.st_mode):
                        signatures[f"{below}/{name}" if below else name] = signature_of(found)
        return signatures

    def empty(self) -> None:
        """Remove all files in one step. If a kill left only some, they could be mistaken for the stored run."""
        discarded = self.home / f"discarded_{unique_stamp()}"
        with suppress(FileNotFoundError):
            self.files.rename(discarded)
        self.files.mkdir(parents=True)
        Path(self._stored_mark).unlink(missing_ok=True)
        shutil.rmtree(discarded, ignore_errors=True)

    def remove(self) -> None:
        self.state.files, self.state.garbage, self.state.folder = {}, [], ""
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
