"""The local copy of a stored directory: where it is, who uses it, and how it is filled from storage."""

from __future__ import annotations

import hashlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tune_loggers.core import forks
from tune_loggers.core.names import RECORD_FILE, is_log
from tune_loggers.storage.ledger import Ledger, signature_of
from tune_loggers.storage.location import Location
from tune_loggers.storage.lock import lock_on, process_mark
from tune_loggers.storage.paths import safe_name
from tune_loggers.storage.pieces import joined, whole_files
from tune_loggers.storage.store import TEMPORARY, Store

NameFilter = Callable[[str], bool]

_LISTINGS = 3  # A merge may outdate one.


def _root() -> Path:
    if chosen := os.environ.get("TUNE_LOGGERS_STAGING"):
        return Path(chosen).expanduser().absolute()
    user = 0 if sys.platform == "win32" else os.getuid()
    root = Path(tempfile.gettempdir(), f"tune_loggers-{user}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != user or not stat.S_ISDIR(root.lstat().st_mode):
        raise PermissionError(f"{root} is not your own directory; set TUNE_LOGGERS_STAGING to one that is.")
    return root


def _marker(user: str) -> str:
    return f"user-{forks.pid}-{process_mark(forks.pid)}-{user}"


class Staging:
    """Its place follows from the stored one's, so a run that is continued on this machine finds what a kill left."""

    def __init__(self, location: Location) -> None:
        key = hashlib.sha256(location.identity.encode(errors="replace"))
        self.home = _root() / key.hexdigest()[:16]
        self.files = self.home / "files" / safe_name(location.path.rpartition("/")[2])
        self.downloads = self.home / "downloads"
        #: Whoever talks to storage about this directory holds it.
        self.lock = lock_on(str(self.home / "lock"))

    def ledger(self, load: bool = True) -> Ledger:
        ledger = Ledger(str(self.home / "ledger.json"))
        return ledger.loaded() if load else ledger

    def enter(self, user: str) -> None:
        self.files.mkdir(parents=True, exist_ok=True)
        (self.home / _marker(user)).touch()

    def leave(self, user: str) -> None:
        (self.home / _marker(user)).unlink(missing_ok=True)

    def has_other_users(self, user: str) -> bool:
        others = (
            name.split("-") for name in os.listdir(self.home) if name.startswith("user-") and name != _marker(user)
        )
        return any(process_mark(int(pid)) == mark for _, pid, mark, _ in others)

    def local_files(self) -> Iterator[tuple[str, list[int]]]:
        """The name and signature of each file, less temporary ones."""
        for folder, _, names in os.walk(self.files):
            below = folder[len(str(self.files)) + 1 :].replace(os.sep, "/")
            for name in names:
                with suppress(FileNotFoundError):
                    found = os.stat(os.path.join(folder, name))
                    if stat.S_ISREG(found.st_mode) and not (name.startswith(".") and name.endswith(".tmp")):
                        yield f"{below}/{name}" if below else name, signature_of(found)

    def download(self, store: Store, wanted: NameFilter, recursive: bool) -> Ledger:
        """Copy the wanted stored files to ``downloads``, whole. Returns a ledger of them, which is not yet saved."""
        for listings_left in reversed(range(_LISTINGS)):
            ledger = self.ledger(load=False)
            sizes = store.sizes(recursive)
            shutil.rmtree(self.downloads, ignore_errors=True)
            try:
                for name, pieces in whole_files(sizes).items():
                    if name.rpartition("/")[2] == TEMPORARY:
                        ledger.garbage.append(name)
                    elif ".." not in name.split("/") and (wanted(name) or (self.files / name).is_file()):
                        self._download(store, name, pieces, sizes, ledger)
                break
            except FileNotFoundError:
                if not listings_left:
                    raise
        return ledger

    def _download(self, store: Store, name: str, pieces: list[str], sizes: dict[str, int], ledger: Ledger) -> None:
        path = self.downloads / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with store.location.reaching(), path.open("wb") as stream:
            stream.writelines(joined(name, pieces, store.open))
        if path.stat().st_size < sizes[name]:
            raise OSError(f"only a part of {name} arrived")
        ledger.note_download(name, str(path), {piece: sizes[piece] for piece in [name, *pieces]})

    def continues_downloads(self, stored: Ledger) -> bool:
        """Whether the local files are the stored run, gone further. Each opening elsewhere changes the record."""
        # Logs that we do not write, such as those of Ray's own loggers beside ours, say nothing.
        if not any(is_log(name) and (self.files / name).exists() for name in stored.files):
            return not self.ledger().files  # Otherwise what was stored has been deleted, and is not wanted back.
        with suppress(OSError):
            return (self.files / RECORD_FILE).read_bytes().startswith((self.downloads / RECORD_FILE).read_bytes())
        return False

    def take_downloads(self, stored: Ledger) -> None:
        """Move in each stored file that is missing here, or is a log that has more there."""
        for name, file in stored.files.items():
            local, download = self.files / name, self.downloads / name
            if not local.exists() or (is_log(name) and _lines(download) > _lines(local)):
                local.parent.mkdir(parents=True, exist_ok=True)
                os.replace(download, local)
            else:
                file.signature = []
        shutil.rmtree(self.downloads, ignore_errors=True)
        stored.save()

    def empty(self, keep_in: Path | None = None) -> None:
        if keep_in:
            shutil.copytree(self.files, keep_in)
        shutil.rmtree(self.files, ignore_errors=True)
        self.files.mkdir(parents=True)

    def remove(self) -> None:
        shutil.rmtree(self.home, ignore_errors=True)


def _lines(path: Path) -> int:
    """A stored copy can be the larger just by a torn record, which the local one has dropped."""
    with path.open("rb") as stream:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: stream.read(2**20), b""))
