"""Compare a local copy with storage and fill it from there, so that what is uploaded continues the stored run.

Callers hold the local copy's lock. A function that asks storage raises ``OSError`` if that cannot be reached.
"""

from __future__ import annotations

import filecmp
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from tune_loggers.core.names import PROJECTOR_CONFIG, RECORD_FILE, is_event_file, is_log, is_ours
from tune_loggers.core.problems import Problems
from tune_loggers.storage.local_copy import LocalCopy
from tune_loggers.storage.paths import unique_stamp
from tune_loggers.storage.pieces import joined, whole_files
from tune_loggers.storage.store import TEMPORARY, Store
from tune_loggers.storage.upload_state import UploadState, has_lines, signature_of

#: Chooses the stored files to download. Those that the local copy has too are always downloaded, to be compared.
NameFilter = Callable[[str], bool]
#: Tells whether a local directory holds the logs of another run than the one that is being opened.
ForeignTest = Callable[[Path], bool]

_PROJECTOR_ENTRY = re.compile(rb"^embeddings \{.*?(?=^embeddings \{|\Z)", re.DOTALL | re.MULTILINE)
_LISTINGS = 3  # A merge of pieces may outdate a listing before its files have been downloaded.


def resume_from_storage(
    store: Store,
    local: LocalCopy,
    problems: Problems,
    wanted: NameFilter,
    is_foreign: ForeignTest | None,
    is_in_use: bool,
) -> UploadState | None:
    """Download the stored run, but for files in which the local copy, such as one that a kill left, goes further.

    Local logs that do not continue the stored ones are set aside. If the copy ``is_in_use``, they cannot be: both
    are then left as they are, and what was downloaded is returned, for a later `take_downloads`.
    """
    if local.has_other_users(that_have_resumed=True) and local.state.is_known:
        if any(map(wanted, local.state.unfetched)):  # A summary writer, say, has had no use for a logger's files.
            fetch_missing(store, local, wanted)
        return None
    stored = _download(store, local, wanted)
    if is_foreign and stored.files and is_foreign(_downloads(local)):
        _move_stored_aside(store, problems)
        stored = _download(store, local, wanted)
    is_another_run = not is_in_use and is_foreign and is_foreign(local.files)
    if local.has_logs and (is_another_run or not _continues(local, stored)):
        if is_in_use:
            return stored
        _set_local_aside(store, local, problems)
    take_downloads(local, stored)
    return None


def fetch_missing(store: Store, local: LocalCopy, wanted: NameFilter) -> None:
    """Download the stored files that the local copy lacks, while it is in use."""
    before = local.state
    stored = _download(Store(store.location / before.folder) if before.folder else store, local, wanted)
    stored.folder = before.folder
    take_downloads(local, stored)
    # The listing may have left out subdirectories, whose pieces must not be forgotten.
    stored.files = {name: file for name, file in before.files.items() if "/" in name} | stored.files
    local.save(stored)


def store_unsynced(store: Store, directory: Path) -> None:
    """Store the logs in Tune's own staging directory, where they go further than the stored ones."""
    if not (logs := [path for path in directory.glob("*") if is_log(path.name)]):
        return
    sizes = store.sizes(recursive=False)
    pieces = whole_files(sizes)
    for path in logs:
        name = path.name
        if pieces.get(name) or path.stat().st_size <= sizes.get(name, 0):
            continue
        if RECORD_FILE in sizes and name in sizes:  # Our loggers may have added rows that Tune's copy lacks.
            with store.location.reaching(), store.open(name) as stored, path.open("rb") as unsynced:
                if stored.read() != unsynced.read(sizes[name]):
                    continue
        store.put(name, partial(joined, name, [], lambda name: (directory / name).open("rb")))


def take_downloads(local: LocalCopy, stored: UploadState) -> None:
    """Move in each download that is missing here, or is newer. The other local files are due for upload."""
    uploaded = {name: file.signature for name, file in local.state.files.items()}
    for name, file in stored.files.items():
        path, download = local.files / name, _downloads(local) / name
        if not path.exists() or _is_newer(name, download, path, uploaded.get(name)):
            path.parent.mkdir(parents=True, exist_ok=True)
            os.replace(download, path)
            continue
        file.signature = []
        if name == PROJECTOR_CONFIG:
            _add_missing_embeddings(download, path)
    shutil.rmtree(_downloads(local), ignore_errors=True)
    local.save(stored)


def _downloads(local: LocalCopy) -> Path:
    return local.home / "downloads"


def _download(store: Store, local: LocalCopy, wanted: NameFilter) -> UploadState:
    """Put whole files into the directory of downloads, and return what storage has of each."""
    for _ in range(_LISTINGS - 1):
        with suppress(FileNotFoundError):
            return _download_once(store, local, wanted)
    return _download_once(store, local, wanted)


def _download_once(store: Store, local: LocalCopy, wanted: NameFilter) -> UploadState:
    stored = UploadState()
    sizes = store.sizes(recursive=wanted is not is_ours)  # Checkpoints may make a full listing long.
    shutil.rmtree(_downloads(local), ignore_errors=True)
    for name, pieces in whole_files(sizes).items():
        if name.rpartition("/")[2] == TEMPORARY:
            stored.garbage.append(name)
        elif ".." not in name.split("/") and (wanted(name) or (local.files / name).is_file()):
            path = _downloads(local) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            with store.location.reaching(), path.open("wb") as stream:
                stream.writelines(joined(name, pieces, store.open))
            if path.stat().st_size < sizes[name]:
                raise OSError(f"only a part of {name} arrived")
            stored.note_download(name, str(path), {piece: sizes[piece] for piece in [name, *pieces]})
        elif "/" not in name or is_event_file(name):
            stored.unfetched.append(name)
    return stored


def _continues(local: LocalCopy, stored: UploadState) -> bool:
    """Whether the local files are the stored run, gone further. Each opening elsewhere changes the record."""
    # Logs that we do not write, such as those of Ray's own loggers beside ours, say nothing.
    if not any(is_log(name) and (local.files / name).exists() for name in stored.files):
        return not local.state.files  # If some were uploaded, the user has deleted them, and does not want them back.
    with suppress(OSError):
        return (local.files / RECORD_FILE).read_bytes().startswith((_downloads(local) / RECORD_FILE).read_bytes())
    return False


def _set_local_aside(store: Store, local: LocalCopy, problems: Problems) -> None:
    """Empty the local copy. If it has anything that was never uploaded, keep that beside it."""
    aside = None
    if local.changed():
        aside = local.home.with_name(f"{local.home.name}_{unique_stamp()}")
        problems.report(f"{store.location} has changed since a run here was killed. What that left is in {aside}.")
    local.empty(aside)


def _move_stored_aside(store: Store, problems: Problems) -> None:
    aside, files = f"earlier_{unique_stamp()}", whole_files(store.sizes(recursive=False))
    # The logs name their trial, so they are moved last: a move that fails halfway is then taken up again.
    for name in sorted(filter(is_ours, files), key=lambda name: (name == RECORD_FILE, is_log(name))):
        for piece in [*files[name], name]:
            store.move(piece, f"{aside}/{piece}")
    problems.report(f"{store.location} held the logs of another trial; they are now in {aside}/ there.")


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
