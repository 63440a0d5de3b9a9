"""The local copy of a stored directory: where it is, who uses it, and how it is filled from storage.

It is compared with storage first, so that what is uploaded continues the stored run. Whoever calls a function that
takes a `Store` holds the local copy's lock, and gets an ``OSError`` if storage cannot be reached.
"""

from __future__ import annotations

import hashlib
import json
import os
import posixpath
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from tune_loggers.core import processes
from tune_loggers.core.names import (
    LOCK_FILE,
    PROGRESS_FILE,
    PROJECTOR_CONFIG,
    RECORD_FILE,
    RESULT_FILE,
    is_event_file,
    is_log,
    is_ours,
)
from tune_loggers.core.problems import Problems
from tune_loggers.core.processes import process_mark
from tune_loggers.storage.directory import lock_on
from tune_loggers.storage.location import Location, safe_name, unique_suffix
from tune_loggers.storage.pieces import Stamp, StoredFile, UploadState, has_lines, joined, stamp_of, whole_files
from tune_loggers.storage.store import TEMPORARY, Store

#: Chooses the stored files to download. Those that the local copy has too are always downloaded, to be compared.
NameFilter = Callable[[str], bool]
#: Tells whether a local directory holds the logs of another run than the one that is being opened.
ForeignTest = Callable[[Path], bool]

_PROJECTOR_ENTRY = re.compile(rb"^embeddings \{.*?(?=^embeddings \{|\Z)", re.DOTALL | re.MULTILINE)
_states: WeakValueDictionary[Path, UploadState] = WeakValueDictionary()


class LocalCopy:
    """The local directory in which a stored run is written, and from which it is uploaded.

    Its path is a hash of the stored path, so a run that is continued on this machine finds what a killed process left.
    Each object is one user of the copy. Between `enter` and `leave`, a marker file tells the other users so.
    One process at a time owns the stored run, and has its `state` in memory. The file ``owner`` says which.
    """

    def __init__(self, location: Location) -> None:
        self.home = _root() / _home_name(location)
        self.files = self.home / "files" / safe_name(location.name)
        self.downloads = self.home / "downloads"
        #: Whoever talks to storage about this directory holds it.
        self.lock = lock_on(str(self.home / "lock"))
        self._user = os.urandom(4).hex()
        #: What storage has. The users in one process share it, and it is up to date only while that is the owner.
        self.state = _states.setdefault(self.home, UploadState())
        self._owner_file, self._stored_mark = str(self.home / "owner"), str(self.home / "record_is_stored")

    # The owner. A process must hold the lock to become the owner.

    @property
    def has_owner(self) -> bool:
        """False before the copy has been compared with storage, and once it has been removed."""
        return os.path.exists(self._owner_file)

    def own(self, state: UploadState) -> None:
        """Become the owner, knowing what storage has."""
        self.state.files, self.state.garbage, self.state.folder = state.files, state.garbage, state.folder
        self.state.has_claimed = state.has_claimed
        with open(self._owner_file, "wb") as stream:
            stream.write(self._our_owner_text().encode())

    def take_over(self, store: Store) -> None:
        """Become the owner, unless this process is. Storage is asked what another has uploaded meanwhile."""
        if self._read_owner_file() == self._our_owner_text():
            return
        self.enter(has_resumed=True)  # Somebody may have deleted the local copy.
        if (folder := self.last_folder) is not None:
            self.state.folder = folder
        self.state.note_listing(store.below(self.state.folder).sizes(recursive=True), self.stamps())
        self.own(self.state)

    def _our_owner_text(self) -> str:
        """What the file ``owner`` holds while we own the run. It differs in a forked child, and for a new `state`."""
        return f"{processes.pid}-{self.state.token} {self.state.folder}"

    def _read_owner_file(self) -> str:
        with suppress(FileNotFoundError), open(self._owner_file, "rb", buffering=0) as stream:
            return stream.read().decode()
        return ""

    @property
    def last_folder(self) -> str | None:
        """Where below the stored directory the last owner put the files. None if there has been no owner."""
        if owner := self._read_owner_file():
            return owner.partition(" ")[2]
        with suppress(OSError, ValueError):  # Earlier releases wrote this file in place of an owner.
            return str(json.loads((self.home / "ledger.json").read_bytes())["folder"])
        return None

    @property
    def began_without_stored_logs(self) -> bool:
        """Whether logging began without the stored run, as in an outage: it had no owner, or goes to a subfolder."""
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
        return [name for name, now in self.stamps().items() if name not in stored or stored[name].stamp != now]

    def stamps(self) -> dict[str, Stamp]:
        """The size and modification time of each file, except temporary ones."""
        stamps, top = {}, str(self.files)
        for folder, _, names in os.walk(top):
            below = folder[len(top) + 1 :].replace(os.sep, "/")
            for name in names:
                if name == LOCK_FILE or (name.startswith(".") and name.endswith(".tmp")):
                    continue
                with suppress(FileNotFoundError):
                    found = os.stat(f"{folder}/{name}")
                    if stat.S_ISREG(found.st_mode):
                        stamps[f"{below}/{name}" if below else name] = stamp_of(found)
        return stamps

    def empty(self) -> None:
        """Remove all files in one step. If a kill left only some, they could be mistaken for the stored run."""
        discarded = self.home / f"discarded_{unique_suffix()}"
        with suppress(FileNotFoundError):
            self.files.rename(discarded)
        self.files.mkdir(parents=True)
        Path(self._stored_mark).unlink(missing_ok=True)
        shutil.rmtree(discarded, ignore_errors=True)

    def remove(self) -> None:
        self.state.files, self.state.garbage, self.state.folder = {}, [], ""
        shutil.rmtree(self.home, ignore_errors=True)


def leftovers(parent: Location) -> list[Location]:
    """The directories in ``parent`` that have a local copy which no live process uses."""
    if sys.platform == "win32":  # There, another live process cannot be told from one that has ended.
        return []
    found = []
    for files in _root().glob("*/files/*"):
        location, home = parent / files.name, files.parents[1]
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


def resume_from_storage(
    store: Store,
    local: LocalCopy,
    problems: Problems,
    wanted: NameFilter,
    is_foreign: ForeignTest | None,
    is_in_use: bool,
) -> UploadState | None:
    """Fill the local copy from the stored run. A local file that has more, as a killed process's may, is kept.

    Local logs that do not continue the stored ones are set aside. The exception is if the copy ``is_in_use``, or if
    they began during an outage. Then nothing is changed, and the downloads are returned for a later `take_downloads`.
    """
    if local.has_other_users(that_have_resumed=True) and local.has_owner:
        local.take_over(store)
        # The other user may have wanted fewer files, as a summary writer does.
        if any(wanted(name) and not (local.files / name).exists() for name in local.state.files):
            fetch_missing(store, local, wanted)
        return None
    stored = _download(store, local, wanted)
    if is_foreign and is_foreign(local.downloads):
        _move_stored_aside(store, problems)
        stored = _download(store, local, wanted)
    is_another_run = not is_in_use and is_foreign and is_foreign(local.files)
    if local.has_logs and (is_another_run or not _continues(local, stored)):
        if is_in_use or (local.began_without_stored_logs and not is_another_run):
            return stored
        keep_what_storage_lacks(store, local, problems, local.stamps())
        local.empty()
    outdated = [] if is_in_use else _outdated_users_files(local, stored)
    keep_what_storage_lacks(store, local, problems, outdated)
    take_downloads(local, stored, outdated)
    return None


def fetch_missing(store: Store, local: LocalCopy, wanted: NameFilter) -> None:
    """Download the stored files that the local copy lacks, while it is in use."""
    local.take_over(store)
    stored = _download(store.below(local.state.folder), local, wanted)
    stored.folder = local.state.folder
    # The listing may have left out subdirectories, whose pieces must not be forgotten.
    earlier = {name: file for name, file in local.state.files.items() if "/" in name and name not in stored.files}
    take_downloads(local, stored)
    local.state.files |= earlier


def is_used_by_another_machine(store: Store, local: LocalCopy) -> bool:
    """Whether another machine has opened the stored run, or is writing to it. It mostly takes one listing.

    Every machine that opens a run adds to its record, so the run belongs to the one whose own record begins with the
    stored record. The other machine may have had an upload under way as it lost the run. The winner repairs that by
    uploading its logs whole.
    """
    state, sizes = local.state, store.sizes(recursive=False)
    changed = state.changed_by_others(sizes)
    if state.has_claimed and not changed:
        return False
    text_logs = [name for name in (RECORD_FILE, RESULT_FILE, PROGRESS_FILE) if (local.files / name).exists()]
    if not state.has_claimed and not changed.isdisjoint(text_logs[1:]):  # It has added rows since our download.
        return True
    if RECORD_FILE in sizes:
        with store.location.reaching():
            stored = b"".join(joined(RECORD_FILE, whole_files(sizes)[RECORD_FILE], store.open))
        if not (local.files / RECORD_FILE).read_bytes().startswith(stored[: stored.rfind(b"\n") + 1]):
            return True
    state.forget_contents({*changed, *text_logs} if changed and state.has_claimed else changed, sizes)
    return False


def store_tunes_staged_logs(store: Store, directory: Path) -> None:
    """Store the logs in Tune's own staging directory, if they are longer than the stored ones."""
    if not (logs := [path for path in directory.glob("*") if is_log(path.name)]):
        return
    sizes = store.sizes(recursive=False)
    pieces = whole_files(sizes)
    for path in logs:
        name = path.name
        if pieces.get(name) or path.stat().st_size <= sizes.get(name, 0):
            continue
        if RECORD_FILE in sizes and name in sizes:  # Our loggers may have added rows that Tune's copy lacks.
            with store.location.reaching(), store.open(name) as stored, path.open("rb") as staged:
                if stored.read() != staged.read(sizes[name]):
                    continue
        store.put(name, partial(joined, name, [], lambda name: (directory / name).open("rb")))


def take_downloads(local: LocalCopy, stored: UploadState, outdated: Container[str] = ()) -> None:
    """Use each download whose local file is missing, ``outdated`` or a shorter log. Mark the others for upload."""
    for name, file in stored.files.items():
        if not file.pieces:
            continue
        path, download = local.files / name, local.downloads / name
        if not path.exists() or name in outdated or (is_log(name) and _length(name, download) > _length(name, path)):
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(download, path)
            continue
        file.stamp = None
        if name == PROJECTOR_CONFIG:
            _add_missing_embeddings(download, path)
    shutil.rmtree(local.downloads, ignore_errors=True)
    local.own(stored)


def replace_by_downloads(local: LocalCopy, stored: UploadState) -> None:
    local.empty()
    take_downloads(local, stored)


def _download(store: Store, local: LocalCopy, wanted: NameFilter) -> UploadState:
    """Put whole files into the directory of downloads, and return what storage has of each."""
    stored = UploadState()
    sizes = store.sizes(recursive=wanted is not is_ours)  # Checkpoints may make a full listing long.
    shutil.rmtree(local.downloads, ignore_errors=True)
    for name, pieces in whole_files(sizes).items():
        if name.rpartition("/")[2] == TEMPORARY:
            stored.garbage.append(name)
        elif ".." not in name.split("/") and (wanted(name) or (local.files / name).is_file()):
            path = local.downloads / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with store.location.reaching(), path.open("wb") as stream:
                stream.writelines(joined(name, pieces, store.open))
            if path.stat().st_size < sizes[name]:
                raise OSError(f"only a part of {name} arrived")
            stored.note_download(name, str(path), {piece: sizes[piece] for piece in [name, *pieces]})
        else:
            stored.files[name] = StoredFile()
    return stored


def _continues(local: LocalCopy, stored: UploadState) -> bool:
    """Whether the local files continue the stored run. If it was opened elsewhere since, the records differ."""
    # Logs that we do not write, such as those of Ray's own loggers beside ours, say nothing.
    if not any(is_log(name) and (local.files / name).exists() for name in stored.files):
        return not local.was_stored  # If it was, the user has deleted the run, and does not want it back.
    return _starts_with(local.files / RECORD_FILE, local.downloads / RECORD_FILE)


def _outdated_users_files(local: LocalCopy, stored: UploadState) -> list[str]:
    """The user's files here that differ from the stored ones, if a writer elsewhere has begun a later event file."""

    def newest_event_file(names: Iterable[str]) -> str:
        return max(map(posixpath.basename, filter(is_event_file, names)), default="")

    here = local.stamps()
    if newest_event_file(stored.files) <= newest_event_file(here):
        return []
    both = [name for name in here if name in stored.files and not is_log(name) and name != PROJECTOR_CONFIG]
    return [name for name in both if not _starts_with(local.files / name, local.downloads / name)]


def keep_what_storage_lacks(store: Store, local: LocalCopy, problems: Problems, names: Iterable[str]) -> None:
    """These local files are about to go. If storage lacks anything of them, keep the local copy under another name."""
    if not all(_starts_with(local.downloads / name, local.files / name) for name in names):
        aside = local.home.with_name(f"{local.home.name}_{unique_suffix()}")
        problems.report(f"{store.location} has changed since a run here was killed. What that left is in {aside}.")
        shutil.copytree(local.files, aside)


def _move_stored_aside(store: Store, problems: Problems) -> None:
    aside, files = f"earlier_{unique_suffix()}", whole_files(store.sizes(recursive=False))
    # The logs name their trial, so they are moved last: a move that fails halfway is then taken up again.
    for name in sorted(filter(is_ours, files), key=lambda name: (name == RECORD_FILE, is_log(name))):
        for piece in [*files[name], name]:
            store.move(piece, f"{aside}/{piece}")
    problems.report(f"{store.location} held the logs of another trial; they are now in {aside}/ there.")


def _starts_with(path: Path, start: Path) -> bool:
    """Whether one file begins with all of another. False if either is missing."""
    with suppress(FileNotFoundError), path.open("rb") as whole, start.open("rb") as part:
        return all(chunk == whole.read(len(chunk)) for chunk in iter(lambda: part.read(2**20), b""))
    return False


def _length(name: str, path: Path) -> int:
    """A log's length in lines if it has lines, else in bytes. Bytes would count a torn last line as progress."""
    if not has_lines(name):
        return path.stat().st_size
    with path.open("rb") as stream:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: stream.read(2**20), b""))


def _add_missing_embeddings(download: Path, local: Path) -> None:
    """Add stored entries to the local projector config, which lacks them after an outage or another writer."""
    known = set(_PROJECTOR_ENTRY.findall(local.read_bytes()))
    with local.open("ab") as stream:
        stream.write(b"".join(entry for entry in _PROJECTOR_ENTRY.findall(download.read_bytes()) if entry not in known))
