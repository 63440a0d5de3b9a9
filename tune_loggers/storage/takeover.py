"""Fill a local copy from storage, so that what is uploaded from it continues the stored run."""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tune_loggers.core.names import RECORD_FILE, is_event_file, is_log, is_ours
from tune_loggers.core.problems import Problems
from tune_loggers.storage.destination import PROJECTOR_CONFIG
from tune_loggers.storage.ledger import Ledger, has_lines, signature_of
from tune_loggers.storage.paths import unique_stamp
from tune_loggers.storage.pieces import joined, whole_files
from tune_loggers.storage.staging import Staging
from tune_loggers.storage.store import TEMPORARY, Store

NameFilter = Callable[[str], bool]

_PROJECTOR_ENTRY = re.compile(rb"^embeddings \{.*?(?=^embeddings \{|\Z)", re.DOTALL | re.MULTILINE)
_LISTINGS = 3  # A merge of pieces may outdate a listing before its files have been downloaded.


class Takeover:
    """Brings together a stored directory and its local copy, which may be empty, or what a killed process left.

    ``wanted`` chooses the stored files to fetch. ``is_foreign`` tells whether a directory holds another run's
    logs, which then make way. Methods that ask storage raise ``OSError`` if it cannot be reached.
    """

    def __init__(
        self,
        store: Store,
        staging: Staging,
        problems: Problems,
        wanted: NameFilter,
        is_foreign: Callable[[Path], bool] | None,
    ) -> None:
        self._store = store
        self._staging = staging
        self._downloads = staging.home / "downloads"
        self._problems = problems
        self.wanted = wanted
        self._is_foreign = is_foreign
        #: Whether storage has said what it holds. Until then nothing is uploaded, lest it replace a history.
        self.is_connected = False
        #: What `connect` found, if storage has a history that the files being written here do not continue.
        self.unmerged: Ledger | None = None
        #: Tune's own staging directory. `connect` first stores its logs, where they go further than the stored ones.
        self.unsynced: Path | None = None

    @property
    def has_leftovers(self) -> bool:
        """Whether loggers have written to the local copy. An empty record is only the directory's lock."""
        with suppress(OSError):
            return (self._staging.files / RECORD_FILE).stat().st_size > 0
        return False

    def start_empty(self) -> None:
        """In place of `connect`, for a directory with a new name, of which storage can have nothing."""
        self._staging.ledger().save()
        self.is_connected = True

    def _store_unsynced(self, directory: Path) -> None:
        if not (logs := [path for path in directory.glob("*") if is_log(path.name)]):
            return
        sizes = self._store.sizes(recursive=False)
        pieces = whole_files(sizes)
        for path in logs:
            name = path.name
            if pieces.get(name) or path.stat().st_size <= sizes.get(name, 0):
                continue
            if RECORD_FILE in sizes and name in sizes:  # Our loggers may have added rows that Tune's copy lacks.
                with self._store.location.reaching(), self._store.open(name) as stored, path.open("rb") as local:
                    if stored.read() != local.read(sizes[name]):
                        continue
            self._store.put(name, partial(joined, name, [], lambda name: (directory / name).open("rb")))

    def connect(self, is_writing: bool = False) -> None:
        """Fetch the stored run, unless what a kill left here goes further.

        With ``is_writing``, the local files are in use. If they do not continue the stored ones, both are left
        as they are, and the caller chooses between `start_over` and `divert`.
        """
        self._staging.lock.holding(self._connect, is_writing)

    def _connect(self, is_writing: bool) -> None:
        staging = self._staging
        staging.enter()  # again, since an earlier user may have been removing the local copy
        if self.is_connected:
            return
        if self.unsynced:
            self._store_unsynced(self.unsynced)
            self.unsynced = None
        if staging.has_other_users() and (ledger := staging.ledger()).is_known:
            if any(map(self.wanted, ledger.unfetched)):  # A summary writer, say, has no use for a logger's files.
                self.fetch_missing()
            self.is_connected = True
            return
        stored = self._download(self._store)
        if self._is_foreign and stored.files and self._is_foreign(self._downloads):
            self._move_stored_aside()
            stored = self._download(self._store)
        is_foreign = not is_writing and self._is_foreign and self._is_foreign(staging.files)
        if self.has_leftovers and (is_foreign or not self._continues_downloads(stored)):
            if is_writing:
                self.unmerged = stored
                return
            self._drop_leftovers()
        self._take_downloads(stored)
        self.is_connected = True

    def start_over(self) -> None:
        """Replace the local files by the `unmerged` history. The caller then logs its results again."""
        self._staging.lock.holding(self._start_over)

    def _start_over(self) -> None:
        if self.unmerged is not None:
            self._staging.empty()
            self._take_downloads(self.unmerged)
            self.unmerged, self.is_connected = None, True

    def divert(self) -> None:
        """Leave the stored history as it is, and publish into a new directory inside it."""
        ledger = self._staging.ledger(load=False)
        ledger.folder = folder = f"continued_{unique_stamp()}"
        self._staging.lock.holding(ledger.save)
        self.unmerged, self.is_connected = None, True
        self._problems.report(f"The logs in {self._store.location} could not be continued; the rest is in {folder}/.")

    def fetch_missing(self) -> None:
        """Fetch the stored files that the local copy lacks, while it is in use."""
        self._staging.enter()
        self._staging.lock.holding(self._fetch_missing)

    def _fetch_missing(self) -> None:
        before = self._staging.ledger()
        stored = self._download(Store(self._store.location / before.folder) if before.folder else self._store)
        stored.folder = before.folder
        self._take_downloads(stored)
        # The listing may have left out subdirectories, whose pieces must not be forgotten.
        stored.files = {name: file for name, file in before.files.items() if "/" in name} | stored.files
        stored.save()

    def _drop_leftovers(self) -> None:
        """Empty the local copy. If it has anything that was never uploaded, keep that beside it."""
        staging, aside = self._staging, None
        if staging.changed(staging.ledger()):
            aside = staging.home.with_name(f"{staging.home.name}_{unique_stamp()}")
            self._problems.report(
                f"{self._store.location} has changed since a run here was killed. What that left is in {aside}."
            )
        staging.empty(aside)

    def _move_stored_aside(self) -> None:
        store, aside = self._store, f"earlier_{unique_stamp()}"
        files = whole_files(store.sizes(recursive=False))
        # The logs name their trial, so they are moved last: a move that fails halfway is then taken up again.
        for name in sorted(filter(is_ours, files), key=lambda name: (name == RECORD_FILE, is_log(name))):
            for piece in [*files[name], name]:
                store.move(piece, f"{aside}/{piece}")
        self._problems.report(f"{store.location} held the logs of another trial; they are now in {aside}/ there.")

    def _download(self, store: Store) -> Ledger:
        """Download each file that is wanted, or has a local namesake. Returns a ledger of them, not yet saved."""
        for _ in range(_LISTINGS - 1):
            with suppress(FileNotFoundError):
                return self._download_once(store)
        return self._download_once(store)

    def _download_once(self, store: Store) -> Ledger:
        ledger = self._staging.ledger(load=False)
        sizes = store.sizes(recursive=self.wanted is not is_ours)  # Checkpoints may make a full listing long.
        shutil.rmtree(self._downloads, ignore_errors=True)
        for name, pieces in whole_files(sizes).items():
            if name.rpartition("/")[2] == TEMPORARY:
                ledger.garbage.append(name)
            elif ".." not in name.split("/") and (self.wanted(name) or (self._staging.files / name).is_file()):
                path = self._downloads / name
                path.parent.mkdir(parents=True, exist_ok=True)
                with store.location.reaching(), path.open("wb") as stream:
                    stream.writelines(joined(name, pieces, store.open))
                if path.stat().st_size < sizes[name]:
                    raise OSError(f"only a part of {name} arrived")
                ledger.note_download(name, str(path), {piece: sizes[piece] for piece in [name, *pieces]})
            elif "/" not in name or is_event_file(name):
                ledger.unfetched.append(name)
        return ledger

    def _continues_downloads(self, stored: Ledger) -> bool:
        """Whether the local files are the stored run, gone further. Each opening elsewhere changes the record."""
        files = self._staging.files
        # Logs that we do not write, such as those of Ray's own loggers beside ours, say nothing.
        if not any(is_log(name) and (files / name).exists() for name in stored.files):
            return not self._staging.ledger().files  # Otherwise what was stored has been deleted, and is not wanted.
        with suppress(OSError):
            return (files / RECORD_FILE).read_bytes().startswith((self._downloads / RECORD_FILE).read_bytes())
        return False

    def _take_downloads(self, stored: Ledger) -> None:
        """Move in each download that is missing here, or is newer. The other local files are due for upload."""
        uploaded = {name: file.signature for name, file in self._staging.ledger().files.items()}
        for name, file in stored.files.items():
            local, download = self._staging.files / name, self._downloads / name
            if not local.exists() or _is_newer(name, download, local, uploaded.get(name)):
                local.parent.mkdir(parents=True, exist_ok=True)
                os.replace(download, local)
                continue
            file.signature = []
            if name == PROJECTOR_CONFIG:
                _add_missing_embeddings(download, local)
        shutil.rmtree(self._downloads, ignore_errors=True)
        stored.save()


def _is_newer(name: str, download: Path, local: Path, uploaded: list[int] | None) -> bool:
    """Whether a stored file should replace the local one, which had the signature ``uploaded`` at its last upload."""
    if not is_log(name):
        return signature_of(local.stat()) == uploaded and not filecmp.cmp(download, local, shallow=False)
    if has_lines(name):  # By size, a torn record that was dropped here would count.
        return _lines(download) > _lines(local)
    return download.stat().st_size > local.stat().st_size


def _lines(path: Path) -> int:
    with path.open("rb") as stream:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: stream.read(2**20), b""))


def _add_missing_embeddings(download: Path, local: Path) -> None:
    """The local list may have been begun during an outage, or before another machine added to the stored one."""
    known = set(_PROJECTOR_ENTRY.findall(local.read_bytes()))
    with local.open("ab") as stream:
        stream.write(b"".join(entry for entry in _PROJECTOR_ENTRY.findall(download.read_bytes()) if entry not in known))
