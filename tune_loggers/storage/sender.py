"""Send a local copy's changed files to storage, in an order that leaves a readable run after each request."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from time import monotonic
from typing import IO, TYPE_CHECKING, NamedTuple

from tune_loggers.core.names import PROGRESS_FILE, RECORD_FILE, is_ours
from tune_loggers.core.problems import Problems
from tune_loggers.storage.directory import Lock
from tune_loggers.storage.local_copy import LocalCopy
from tune_loggers.storage.store import Store
from tune_loggers.storage.upload_state import grows, signature_of
from tune_loggers.storage.uploader import uploader

if TYPE_CHECKING:
    from tune_loggers.storage.uploaded import UploadedDirectory as Job

_DELETE_AGAIN_SECONDS = 120.0
_LOCK_SECONDS = 1.0  # A signal handler that closes the logger holds the lock while it waits for us.
_MAX_LOCKED_BYTES = 2**24  # Copying a user's larger file would hold up logging.


class Snapshot(NamedTuple):
    """An open file to upload, with its size and time of change when it was opened."""

    stream: IO[bytes]
    signature: list[int]


class RoundSender:
    """The requests of a directory's rounds. Its loggers write under ``lock``."""

    def __init__(self, store: Store, local: LocalCopy, lock: Lock, warnings: Problems) -> None:
        self._store, self._local, self._lock, self._warnings = store, local, lock, warnings
        #: When to try again, while deleting fails. Otherwise 0.
        self._delete_again_at = 0.0

    def copies(self, changed: list[str], stack: ExitStack) -> dict[str, Snapshot]:
        """The files that do not merely grow, as they are between two results, so that a database is consistent.

        Call this before taking the local copy's lock: a logger may hold its own while it waits for that one.
        """
        return {name: copy for name in changed if not grows(name) and (copy := self._copy(name, stack))}

    def _copy(self, name: str, stack: ExitStack) -> Snapshot | None:
        path = self._local.files / name

        def copy() -> Snapshot | None:
            with open(path, "rb") as stream:
                signature = signature_of(os.fstat(stream.fileno()))
                kept = stack.enter_context(tempfile.SpooledTemporaryFile(2**16, dir=str(self._local.home)))  # noqa: SIM115
                shutil.copyfileobj(stream, kept)
                is_unchanged = signature == signature_of(os.fstat(stream.fileno()))
            return Snapshot(kept, signature) if is_unchanged else None  # Otherwise it is left to the next round.

        with suppress(FileNotFoundError):
            if os.path.getsize(path) > _MAX_LOCKED_BYTES:
                return copy()
            return self._lock.holding_if_free(copy, _LOCK_SECONDS)
        return None

    def send(self, job: Job, changed: list[str], copies: dict[str, Snapshot], is_last: bool) -> None:
        """Upload the copies, and the growing files in place. The caller holds the local copy's lock."""
        local, state = self._local, self._local.state
        local.take_over(self._store)
        store = self._store.below(state.folder)
        names = set(filter(grows, local.changed() if is_last else changed))
        if is_last:
            names.update(name for name, stored in state.files.items() if not stored.is_final)
        snapshots, failure = dict(copies), None
        with ExitStack() as stack:
            # Sizes are taken in reverse order, so that a file is at least as new as those that rely on it.
            for name in sorted(names, key=_upload_order, reverse=True):
                with suppress(FileNotFoundError):
                    stream = stack.enter_context(open(f"{local.files}/{name}", "rb"))
                    snapshots[name] = Snapshot(stream, signature_of(os.fstat(stream.fileno())))
            for name in sorted(snapshots, key=_upload_order):
                try:
                    with uploader.request(job, snapshots[name].signature[0]):
                        state.upload(store, name, *snapshots[name], is_last, may_merge=not self._delete_again_at)
                except OSError as error:
                    if is_ours(name):
                        raise
                    failure = failure or error  # One file of the user's that cannot be stored costs only itself.
                if name == RECORD_FILE and state.files[name].pieces:
                    local.mark_as_stored()
        if failure:
            raise failure
        if self.has_garbage or is_last:
            self._delete_garbage(job, store, is_last)

    @property
    def has_garbage(self) -> bool:
        """Whether there are pieces to delete, and it is time to try."""
        return bool(self._local.state.garbage or self._delete_again_at) and monotonic() >= self._delete_again_at

    def _delete_garbage(self, job: Job, store: Store, is_last: bool) -> None:
        """Pieces that stay do readers no harm, so a failure here does not fail the round."""
        garbage = self._local.state.garbage

        def delete(piece: str) -> None:
            with uploader.request(job):
                store.delete(piece)
            garbage.remove(piece)

        try:
            uploader.for_each(delete, list(garbage))
            self._delete_again_at = 0.0
        except OSError as error:
            if self._delete_again_at or is_last:  # A single failure may be the start of an outage.
                message = f"Cannot delete in {self._store.location.parent}; the logs are whole, and their pieces stay"
                self._warnings.report(message, error)
            self._delete_again_at = monotonic() + _DELETE_AGAIN_SECONDS


def _upload_order(name: str) -> tuple[bool, bool, bool, bool, str]:
    """Users' files go last. What rows rely on goes before them: the record, arrays, and set-aside parts of the CSV."""
    return not is_ours(name), name != RECORD_FILE, not name.startswith("tensors/"), name == PROGRESS_FILE, name
