"""A local directory whose files are uploaded to a bucket, or to another disk."""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from collections.abc import Container
from contextlib import ExitStack, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import IO, Any, NamedTuple
from weakref import WeakValueDictionary

from tune_loggers.core import processes
from tune_loggers.core.names import PROGRESS_FILE, RECORD_FILE, SYSTEM_FILE, is_log, is_ours
from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.storage import local_copy
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.local_copy import ForeignTest, LocalCopy, NameFilter
from tune_loggers.storage.location import Location, unique_suffix
from tune_loggers.storage.pieces import Stamp, UploadState, grows, stamp_of
from tune_loggers.storage.store import Store
from tune_loggers.storage.uploader import uploader

#: A result that is still not stored this long after its upload was due gets a warning.
LATE_SECONDS = 30.0

# After finding no other machine in storage, a round may write for this long. A machine that takes over waits as long.
_LEASE_SECONDS = 1.0
_DISK_SECONDS = 1.0  # between rounds, if storage is a disk
_RETRY_SECONDS = 0.5  # the shortest pause between retries while `flush` or `close` waits
_MAX_RETRY_SECONDS = 120.0
_ROUNDS_PER_SYSTEM_UPLOAD = 12
_DELETE_AGAIN_SECONDS = 120.0
_LOCK_SECONDS = 1.0  # A signal handler that closes the logger holds the lock while it waits for us.
_MAX_LOCKED_BYTES = 2**24  # Copying a user's larger file would hold up logging.


class Snapshot(NamedTuple):
    """An open file to upload, with its stamp when it was opened."""

    stream: IO[bytes]
    stamp: Stamp


# The runs in one parent directory share their warnings, so that an outage is reported once and not for each run.
_warnings_by_parent: WeakValueDictionary[str, Problems] = WeakValueDictionary()


class UploadedDirectory(Directory):
    """Logging only writes the local files. The uploader's threads call `upload_round`, which sends what is new.

    Nothing is uploaded before `resume` has learnt what is stored, since an upload could replace earlier results.
    `resume` downloads the ``wanted`` files, and moves away logs that ``is_foreign`` finds. With ``is_private``, no
    other process writes here.
    """

    def __init__(
        self,
        location: Location,
        problems: Problems,
        upload_every: float,
        wanted: NameFilter,
        is_foreign: ForeignTest | None = None,
        is_private: bool = False,
    ) -> None:
        self.location = location
        self.local = LocalCopy(location)
        self._store = Store(location)
        self._upload_every, self._wanted, self._is_foreign = upload_every, wanted, is_foreign
        # A little early, so that an upload has arrived when the time is up.
        self._period = min(_DISK_SECONDS, upload_every) if self._store.is_disk else 0.9 * upload_every
        self.local.lock.holding(self.local.enter)  # An earlier user may be removing the local copy.
        super().__init__(self.local.files, problems, is_private)
        self.stored_at = location.path
        self._warnings = _warnings_by_parent.setdefault(location.parent.identity, Problems())
        #: Whether the local files are known to continue the stored ones, so that uploading may begin.
        self.has_resumed = False
        self._had_logs = self.local.has_logs
        #: What `resume` downloaded, if storage has a history that the files being written here do not continue.
        self.stored_history: UploadState | None = None
        #: Tune's own staging directory. `resume` first stores its logs, if they are longer than the stored ones.
        self.tune_staging_dir: Path | None = None
        #: Whether to upload to a new folder beside such a history, instead of waiting for `start_over`.
        self.may_divert = False
        #: When to try again, while deleting pieces fails. Otherwise 0.
        self._delete_again_at = 0.0
        self._must_sync = False
        self._system_due = monotonic() + _ROUNDS_PER_SYSTEM_UPLOAD * upload_every
        self._checked_at = self._other_machines_lease_ends = 0.0
        processes.watch_for_forks(self)
        self.is_open = True

    def __reduce__(self) -> tuple[Any, ...]:
        return _connected, (self.location, self.problems, self._upload_every, self._wanted)

    def after_fork(self) -> None:
        """A forked child begins to upload once it logs, so that its rows are stored even if its parent has ended."""
        self.is_open = self._is_closing = False
        #: Since when each round has failed, if the last one has.
        self.failing_since: float | None = None
        self._error: Exception | None = None
        # The time of the oldest write that no round has picked up yet, and when to warn that a write is not stored.
        self._unsent_since = self._late_at = math.inf
        # `close` counts as a flush too.
        self._flushes_requested = self._flushes_completed = 0

    # Opening

    def open(self, is_new: bool = False) -> UploadedDirectory:
        """Call `resume`, unless the directory ``is_new`` and so is not in storage. If it raises, uploads stop."""
        try:
            if is_new:
                self.local.own(UploadState(has_claimed=True))
                self._note_resumed()
            else:
                self.resume()
        except OSError:
            self.is_open = False
            self.local.leave()
            raise
        return self

    def resume(self, is_in_use: bool = False) -> None:
        """Make the local files continue the stored run, or set `stored_history`. May raise ``OSError``."""
        self.local.lock.holding(self._resume, is_in_use)

    def _resume(self, is_in_use: bool) -> None:
        self.local.enter()  # `reopen` enters without the lock, so the local copy may have been removed since.
        if self.has_resumed:
            return
        if self.tune_staging_dir:
            local_copy.store_tunes_staged_logs(self._store, self.tune_staging_dir)
            self.tune_staging_dir = None
        stored_history = local_copy.resume_from_storage(
            self._store, self.local, self._warnings, self._wanted, self._is_foreign, is_in_use
        )
        if stored_history is not None and not is_in_use:
            self._store_killed_logs_apart()
            local_copy.replace_by_downloads(self.local, stored_history)
            stored_history = None
        self.stored_history, self.has_resumed = stored_history, stored_history is None
        self.local.enter(self.has_resumed)

    def _store_killed_logs_apart(self) -> None:
        """Store local logs that began during an outage, and whose process was killed before that ended."""
        self._divert()
        with ExitStack() as stack:
            names = list(self.local.stamps())
            self._send(names, self._copies(names, stack), is_last=True)

    def _divert(self, reason: str = "could not be continued") -> None:
        """Upload to a folder beside the stored history from now on, unless an earlier owner has begun one."""
        if self.local.last_folder:
            self.local.take_over(self._store)
            return
        folder = f"continued_{unique_suffix()}"
        self.local.own(UploadState(folder=folder))
        self._warnings.report(f"The logs in {self.location} {reason}; this run goes on in {folder}/ there.")

    def start_over(self) -> None:
        """Replace the local files by the `stored_history`. The caller then logs its results again."""
        if self.stored_history is not None:
            if self._had_logs:  # A killed process wrote them, so the caller cannot log them again.
                local_copy.keep_what_storage_lacks(self._store, self.local, self._warnings, self.local.stamps())
            self.local.lock.holding(local_copy.replace_by_downloads, self.local, self.stored_history)
            self._note_resumed()

    def _note_resumed(self) -> None:
        self.stored_history, self.has_resumed = None, True
        self.local.enter(has_resumed=True)

    def _resume_in_background(self, may_divert: bool) -> None:
        if not self.has_resumed and self.stored_history is None:
            try:
                self.resume(is_in_use=True)
            except OSError:
                if not (may_divert and any(map(is_log, self._store.sizes(recursive=False)))):
                    raise
        if may_divert and not self.has_resumed:  # The stored history stays as it is.
            self.local.lock.holding(self._divert)
            self._note_resumed()

    # What loggers call

    def written(self) -> None:
        if self._unsent_since == math.inf:
            if not self.is_open:
                self.reopen()
            self._unsent_since = monotonic()
            self._late_at = min(self._late_at, self._unsent_since + self._period + LATE_SECONDS)
            if self._error is None:  # Otherwise a retry is scheduled, which must not be brought forward.
                uploader.schedule(self, self._period)
        elif monotonic() > self._late_at:
            self._warn_of_delay()

    def claim(self) -> None:
        if self.has_resumed and not self.local.state.has_claimed:
            with ignoring(OSError):  # The first round tries again, and reports.
                self.local.lock.holding(self._store_record)
            self._other_machines_lease_ends = monotonic() + _LEASE_SECONDS

    def recover(self) -> None:
        if self.has_resumed:  # Otherwise the files begin anew, and `resume` will compare them with the stored ones.
            self.local.enter(has_resumed=True)
            self.local.lock.holding(local_copy.fetch_missing, self._store, self.local, self._wanted)
        super().recover()

    def reopen(self) -> None:
        self._is_closing = False
        self.local.enter()
        self.is_open = True
        if self.local.has_owner:
            self.local.enter(self.has_resumed)
        else:  # The local copy has been removed.
            self.has_resumed = False
            try:
                self.resume()
            except OSError:  # The next round tries again, and reports.
                self.may_divert = True

    def flush(self) -> None:
        if self.is_open:
            self._must_sync = True
            self._request_flush()
            uploader.wait([self])

    def close(self, wait: bool = True) -> None:
        if self.is_open:
            self._is_closing = True
            self._request_flush()
        if wait:
            uploader.wait([self])

    def _request_flush(self) -> None:
        self._flushes_requested += 1
        uploader.schedule_first(self)

    def stored_names(self) -> list[str]:
        """The stored files that are known of, without asking storage."""
        return list(self.local.state.files)

    # What the uploader calls

    def upload_round(self) -> float | None:
        """Never raises. Returns when the next round is due, by ``time.monotonic``, or None if there is none."""
        started, requested, is_closing = monotonic(), self._flushes_requested, self._is_closing
        must_sync, self._must_sync = self._must_sync, False
        self._unsent_since = math.inf
        try:
            if self.is_open and self.before_upload:
                self.before_upload()
            if self.is_open:
                self._resume_in_background(is_closing or self.may_divert)
            if self.is_open and self.has_resumed:
                self._upload_changes(is_closing)
            if must_sync:
                self._store.below(self.local.state.folder).sync(self.local.stamps())
        except Exception as error:
            self._must_sync |= must_sync
            return self._failed(error)
        if monotonic() > self._late_at:
            self._warn_of_delay()
        has_recovered = self._error is not None
        self._late_at = self._unsent_since + self._period + LATE_SECONDS
        self._error = self.failing_since = None
        if self.has_resumed or not self.is_open:
            self._flushes_completed = requested
        # Users' own files change without telling us, so an open directory is looked at again in any case.
        return started + (self._period if has_recovered else 0.9 * self._upload_every) if self.is_open else None

    def _failed(self, error: Exception) -> float:
        """Returns when to try again: the longer the trouble has lasted, the later."""
        now = monotonic()
        self._error, self.failing_since = error, self.failing_since or now
        self.warn_of_outage(error)
        soonest = min(self._period, _RETRY_SECONDS) if self.is_waited_for else self._period
        latest = 10 * _RETRY_SECONDS if self.is_waited_for else _MAX_RETRY_SECONDS
        return now + max(soonest, min((now - self.failing_since) / 4, latest))

    def warn_of_outage(self, error: Exception) -> None:
        self._warnings.report(f"Cannot store logs in {self.location.parent}; they wait on this machine", error)

    def _warn_of_delay(self) -> None:
        if self._error is None:  # An error has a warning of its own.
            seconds = monotonic() - self._late_at + self._period + LATE_SECONDS
            self._warnings.report(
                f"Uploads to {self.location.parent} are {seconds:.0f} s behind. The results wait in "
                f"{self.local.home.parent}, and would be lost with this machine.",
                topic="delay",
            )

    def _upload_changes(self, is_closing: bool) -> None:
        changed = self.local.changed()
        # Uploading the system samples in every round would take a quarter more requests, so most rounds skip them.
        if SYSTEM_FILE in changed and not (is_closing or self._store.is_disk):
            if monotonic() < self._system_due and not self.is_waited_for:
                changed.remove(SYSTEM_FILE)
            else:
                self._system_due = monotonic() + _ROUNDS_PER_SYSTEM_UPLOAD * self._upload_every
        if changed or is_closing or self._has_garbage:
            with ExitStack() as stack:
                is_done = self.local.lock.holding(self._upload, self._copies(changed, stack), is_closing)
            if not is_done:
                self._upload_changes(is_closing)

    def _still_owns_run(self) -> bool:
        """False if another machine has taken over the stored run. Our uploads then go to a new folder beside it."""
        if self.local.state.folder or not self.local.has_logs:
            return True
        if is_lost := local_copy.is_used_by_another_machine(self._store, self.local):
            self._divert("are being written by another machine")
        return not is_lost

    def _store_record(self) -> bool:
        """Claim the run, by storing the record and nothing else. False if another machine has it."""
        self.local.take_over(self._store)
        if is_owned := self._still_owns_run():
            self._send([RECORD_FILE], {}, is_last=False)
        return is_owned

    def _may_write(self) -> bool:
        """Store the record, then look for another machine. If two do that at once, at least one sees the other."""
        if self.local.has_logs and not self.local.state.has_claimed:
            if not self._store_record():
                return False
            sleep(max(self._other_machines_lease_ends - monotonic(), 0))
        self._checked_at = monotonic()
        is_owned = self._still_owns_run()
        self.local.state.has_claimed = self.local.has_logs
        return is_owned

    def _upload(self, copies: dict[str, Snapshot], is_closing: bool) -> bool:
        """False if the run has been diverted, so that all must be uploaded again.

        The last user to close also finishes the stored files, and removes the local copy.
        """
        local = self.local
        # If the local copy has been deleted, a logger's next result fetches it again.
        if not (local.has_owner or local.stamps()):
            self.is_open = self.is_open and not is_closing
            return True
        local.take_over(self._store)
        if not self._may_write():
            return False
        is_last = is_closing and self._is_closing and not local.has_other_users()
        self._send(local.changed(), copies, is_last)
        # After a slow round, another machine may have taken the run over without seeing these rows.
        if self.is_waited_for and monotonic() - self._checked_at > _LEASE_SECONDS:
            if not self._still_owns_run():
                return False
            self._send(local.changed(), {}, is_last)  # Whatever the other machine has overwritten.
        if is_closing and self._is_closing:
            is_last = is_last and not local.has_other_users()  # One may have come during the upload.
            if is_last and (changed := local.changed()):
                raise OSError(f"{changed[0]} is still being written")
            self.is_open = self._is_closing = False
            if is_last:
                local.remove()
            else:
                local.leave()
        return True

    @property
    def is_waited_for(self) -> bool:
        return self._flushes_completed < self._flushes_requested

    def finish_at_exit(self) -> None:
        self.problems.strict = False  # There is no caller left to raise to.
        self.close(wait=False)

    def report_missing(self) -> None:
        """Stop waiting for the uploads, and report what storage lacks."""
        self._flushes_completed = self._flushes_requested  # Nobody waits any longer, though the uploader keeps trying.
        missing = ", ".join(sorted(self.local.changed())) or "the last merge"
        reason = self._error or "storage does not answer"
        self.problems.lost(
            f"{self.location} still lacks the latest of {missing} ({reason}). The local copy is in {self.path}."
        )

    # The requests of a round, in an order that leaves a readable run after each

    def _copies(self, changed: list[str], stack: ExitStack) -> dict[str, Snapshot]:
        """Copy the files that are rewritten in place. They are read between two results, so a database is consistent.

        Call this before taking the local copy's lock: a logger may hold its own while it waits for that one.
        """
        return {name: copy for name in changed if not grows(name) and (copy := self._copy(name, stack))}

    def _copy(self, name: str, stack: ExitStack) -> Snapshot | None:
        path = self.local.files / name

        def copy() -> Snapshot | None:
            with open(path, "rb") as stream:
                stamp = stamp_of(os.fstat(stream.fileno()))
                kept = stack.enter_context(tempfile.SpooledTemporaryFile(2**16, dir=str(self.local.home)))  # noqa: SIM115
                shutil.copyfileobj(stream, kept)
                is_unchanged = stamp == stamp_of(os.fstat(stream.fileno()))
            return Snapshot(kept, stamp) if is_unchanged else None  # Otherwise it is left to the next round.

        with suppress(FileNotFoundError):
            if os.path.getsize(path) > _MAX_LOCKED_BYTES:
                return copy()
            return self.lock.holding_if_free(copy, _LOCK_SECONDS)
        return None

    def _send(self, changed: list[str], copies: dict[str, Snapshot], is_last: bool) -> None:
        """Upload the copies, and the growing files in place. The caller holds the local copy's lock."""
        local, state = self.local, self.local.state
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
                    snapshots[name] = Snapshot(stream, stamp_of(os.fstat(stream.fileno())))
            for name in sorted(snapshots, key=_upload_order):
                try:
                    with uploader.request(self, snapshots[name].stamp.size):
                        state.upload(store, name, *snapshots[name], is_last, may_merge=not self._delete_again_at)
                except OSError as error:
                    if is_ours(name):
                        raise
                    failure = failure or error  # A user's file that fails must not hold up the others.
                if name == RECORD_FILE and state.files[name].pieces:
                    local.mark_as_stored()
        if failure:
            raise failure
        if self._has_garbage or is_last:
            self._delete_garbage(store, is_last)

    @property
    def _has_garbage(self) -> bool:
        """Whether there are pieces to delete, and it is time to try."""
        return bool(self.local.state.garbage or self._delete_again_at) and monotonic() >= self._delete_again_at

    def _delete_garbage(self, store: Store, is_last: bool) -> None:
        """Pieces that stay do readers no harm, so a failure here does not fail the round."""
        garbage = self.local.state.garbage

        def delete(piece: str) -> None:
            with uploader.request(self):
                store.delete(piece)
            garbage.remove(piece)

        try:
            uploader.for_each(delete, list(garbage))
            self._delete_again_at = 0.0
        except OSError as error:
            if self._delete_again_at or is_last:  # A single failure may be the start of an outage.
                message = f"Cannot delete in {self.location.parent}; the logs are whole, and their pieces stay"
                self._warnings.report(message, error)
            self._delete_again_at = monotonic() + _DELETE_AGAIN_SECONDS


def _upload_order(name: str) -> tuple[bool, bool, bool, bool, str]:
    """Users' files go last. What rows rely on goes before them: the record, arrays, and set-aside parts of the CSV."""
    return not is_ours(name), name != RECORD_FILE, not name.startswith("tensors/"), name == PROGRESS_FILE, name


def store_leftovers(parent: Location, skip_names: Container[str] = ()) -> None:
    """Upload and remove the local copies that killed processes left of the directories in ``parent``."""
    problems, closing = Problems(), []

    def store(location: Location) -> None:
        directory = UploadedDirectory(location, problems, _DISK_SECONDS, wanted=lambda name: False).open()
        directory.close(wait=False)
        closing.append(directory)

    try:
        uploader.for_each(store, [one for one in local_copy.leftovers(parent) if one.name not in skip_names])
    except OSError as error:
        problems.report(f"Cannot store what killed runs left of {parent}; it stays on this machine", error)
    uploader.wait(closing)


def _connected(*arguments: Any) -> UploadedDirectory:
    """Pickled loggers name this function and its arguments."""
    return UploadedDirectory(*arguments).open()
