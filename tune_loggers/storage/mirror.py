"""A local directory whose files are published to a bucket, or to another disk."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from tune_loggers.core import forks
from tune_loggers.core.names import PROGRESS_FILE, RECORD_FILE, is_log, is_ours
from tune_loggers.core.problems import Problems
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.ledger import Ledger, grows, signature_of
from tune_loggers.storage.location import Location
from tune_loggers.storage.publisher import publisher
from tune_loggers.storage.staging import Staging
from tune_loggers.storage.store import Store
from tune_loggers.storage.takeover import NameFilter, Takeover

_DISK_SECONDS = 1.0
_RETRY_SECONDS = 0.5  # while somebody waits
_LOCK_SECONDS = 1.0  # A signal handler that closes the logger holds the lock while it waits for us.
_MAX_LOCKED_BYTES = 2**24  # Copying a user's larger file would hold up logging.


class _Snapshot(NamedTuple):
    """An open file to upload, with its size and time of change when it was opened."""

    stream: IO[bytes]
    signature: list[int]


class Mirror(Directory):
    """Logging only writes the local files. The publisher's thread calls `publish`, which uploads what is new.

    Nothing is uploaded until ``takeover``, which is given ``wanted`` and ``is_foreign``, has learnt what is stored.
    With ``is_private``, no other process writes here.
    """

    def __init__(
        self,
        location: Location,
        problems: Problems,
        upload_every: float,
        wanted: NameFilter,
        is_foreign: Callable[[Path], bool] | None = None,
        is_private: bool = False,
    ) -> None:
        self.location = location
        self._store = Store(location)
        self._staging = Staging(location)
        self._upload_every = upload_every
        # A little early, so that an upload has arrived when the time is up.
        self._period = min(_DISK_SECONDS, upload_every) if self._store.is_disk else 0.9 * upload_every
        self._staging.enter()
        super().__init__(self._staging.files, problems, is_private)
        self.stored_at = location.path
        self._warned = Problems() if problems.strict else problems  # The thread has no caller to raise to.
        self.takeover = Takeover(self._store, self._staging, self._warned, wanted, is_foreign)
        #: Whether to publish beside a stored history that the local files do not continue, without waiting.
        self.may_divert = False
        self._error: Exception | None = None
        self.failing_since: float | None = None
        self._must_sync = False
        self.after_fork()
        self.is_open = True
        forks.watchers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _connected, (self.location, self.problems, self._upload_every, self.takeover.wanted)

    def after_fork(self) -> None:
        """A child takes part once it logs, so that it stores its rows whether or not its parent lives."""
        self.is_open = self.is_due = self._is_closing = False
        # How often `flush` and `close` have asked for a round, and up to which of those calls all is stored.
        self._asked = self._answered = 0

    # What loggers call

    def written(self) -> None:
        if not self.is_due:
            if not self.is_open:
                self.reopen()
            self.is_open = self.is_due = True
            publisher.schedule(self, self._period)

    def recover(self) -> None:
        self.takeover.fetch_missing()
        super().recover()

    def reopen(self) -> None:
        self._is_closing = False
        self._staging.enter()
        self.is_open = True
        if not self._staging.ledger().is_known:  # The local copy has been removed.
            self.takeover.is_connected = False
            with suppress(OSError):  # The publisher tries again, and reports.
                self.takeover.connect()

    def flush(self) -> None:
        if self.is_open:
            self._must_sync = True
            self._ask()
            publisher.wait([self])

    def close(self, wait: bool = True) -> None:
        if self.is_open:
            self._is_closing = True
            self._ask()
        if wait:
            publisher.wait([self])

    def abandon(self) -> None:
        """Leave without publishing anything."""
        self.is_open = False
        self._staging.leave()

    def _ask(self) -> None:
        self._asked += 1
        publisher.schedule(self, 0)

    def stored_names(self) -> list[str]:
        """Without asking storage: the files that have been fetched or uploaded, and all stored event files."""
        ledger = self._staging.ledger()
        return [*ledger.files, *ledger.unfetched]

    # What the publisher calls

    def publish(self) -> float | None:
        asked, is_closing, self.is_due = self._asked, self._is_closing, False
        must_sync, self._must_sync = self._must_sync, False
        try:
            if self.is_open and self.before_publishing:
                self.before_publishing()
            if self.is_open:
                self._connect_in_background(is_closing or self.may_divert)
            if self.is_open and self.takeover.is_connected:
                self._publish(is_closing)
            if must_sync:
                self._store.sync(self._staging.ledger().files)
        except Exception as error:
            self._must_sync |= must_sync
            self._error, self.failing_since = error, self.failing_since or time.monotonic()
            self._warned.report(f"Cannot store logs in {self.location.parent}; they wait on this machine", error)
            return min(self._period, _RETRY_SECONDS) if self.is_waited_for else self._period
        self._error = self.failing_since = None
        if self.takeover.is_connected or not self.is_open:
            self._answered = asked
        return self._upload_every * 0.9 if self.is_open else None  # Users' own files change without telling us.

    def _connect_in_background(self, may_divert: bool) -> None:
        takeover = self.takeover
        if not takeover.is_connected and takeover.unmerged is None:
            try:
                takeover.connect(is_writing=True)
            except OSError:
                if not (may_divert and any(map(is_log, self._store.sizes(recursive=False)))):
                    raise
        if may_divert and not takeover.is_connected:
            takeover.divert()

    def _publish(self, is_closing: bool) -> None:
        ledger = self._staging.ledger()
        if not ledger.is_known and not self.takeover.has_leftovers and self._staging.changed(ledger):
            # The local copy was deleted, and has new files. Loggers would have fetched it again, but writers do not.
            self.takeover.fetch_missing()
            ledger = self._staging.ledger()
        # Files are copied under the directory's lock, before the staging lock is taken: a logger may hold the
        # former while it waits for the latter.
        changed = self._staging.changed(ledger)
        copies = {name: self._copy(name) for name in changed if not grows(name)}
        try:
            if changed or is_closing or ledger.garbage:
                self._staging.lock.holding(self._upload, copies, is_closing)
        finally:
            for copy in filter(None, copies.values()):
                copy.stream.close()

    def _copy(self, name: str) -> _Snapshot | None:
        """A file as it is between two results, so that a database is not caught in mid-change."""

        def copy() -> _Snapshot | None:
            with open(self.file(name), "rb") as stream:
                signature = signature_of(os.fstat(stream.fileno()))
                kept = tempfile.SpooledTemporaryFile(2**16, dir=str(self._staging.home))  # noqa: SIM115
                shutil.copyfileobj(stream, kept)
                if signature == signature_of(os.fstat(stream.fileno())):
                    return _Snapshot(kept, signature)
            kept.close()  # It changed meanwhile, and is left to the next round.
            return None

        with suppress(FileNotFoundError):
            return (
                self.lock.holding_if_free(copy, _LOCK_SECONDS)
                if os.path.getsize(self.file(name)) <= _MAX_LOCKED_BYTES
                else copy()
            )
        return None

    def _upload(self, copies: dict[str, _Snapshot | None], is_closing: bool) -> None:
        """Upload the copies, and the growing files in place. The last user to close then removes the local copy."""
        ledger = self._staging.ledger()
        if not ledger.is_known:  # The local copy has been deleted, and the next result fetches it again.
            self.is_open = self.is_open and not is_closing
            return
        is_last = is_closing and self._is_closing and not self._staging.has_other_users()
        names = set(filter(grows, self._staging.changed(ledger)))
        names.update(name for name, stored in ledger.files.items() if is_last and not stored.is_final)
        try:
            with ExitStack() as stack:
                ready = dict(copies)
                # Sizes are taken in reverse order, so that a file is at least as new as those that rely on it.
                for name in sorted(names, key=_upload_order, reverse=True):
                    with suppress(FileNotFoundError):
                        stream = stack.enter_context(open(self.file(name), "rb"))
                        ready[name] = _Snapshot(stream, signature_of(os.fstat(stream.fileno())))
                self._upload_each(ledger, {name: content for name, content in ready.items() if content}, is_last)
            ledger.collect_garbage(self._store)
        finally:
            ledger.save()
        if is_closing and self._is_closing:
            is_last = is_last and not self._staging.has_other_users()  # One may have come during the upload.
            if is_last and (changed := self._staging.changed(ledger)):
                raise OSError(f"{changed[0]} is still being written")
            self.is_open = self._is_closing = False
            if is_last:
                self._staging.remove()
            else:
                self._staging.leave()

    def _upload_each(self, ledger: Ledger, contents: dict[str, _Snapshot], is_last: bool) -> None:
        failure = None
        for name in sorted(contents, key=_upload_order):
            try:
                with publisher.uploading(contents[name].signature[0]):
                    ledger.upload(self._store, name, *contents[name], is_last)
            except OSError as error:
                if is_ours(name):
                    raise
                failure = failure or error  # One file of the user's that cannot be stored costs only itself.
        if failure:
            raise failure

    @property
    def is_waited_for(self) -> bool:
        return self._answered < self._asked

    def finish_at_exit(self) -> None:
        self.problems.strict = False  # There is no caller left to raise to.
        self.close(wait=False)

    def report_missing(self) -> None:
        self._answered = self._asked  # Nobody waits any longer, though the publisher keeps trying.
        missing = ", ".join(sorted(self._staging.changed(self._staging.ledger()))) or "the last merge"
        reason = self._error or "storage does not answer"
        self.problems.lost(
            f"{self.location} still lacks the latest of {missing} ({reason}). The local copy is in {self.path}."
        )


def _connected(*arguments: Any) -> Mirror:
    mirror = Mirror(*arguments)
    mirror.takeover.connect()
    return mirror


def _upload_order(name: str) -> tuple[bool, bool, bool, bool, str]:
    """Users' files go last. What rows rely on goes before them: the record, arrays, and set-aside parts of the CSV."""
    return not is_ours(name), name != RECORD_FILE, not name.startswith("tensors/"), name == PROGRESS_FILE, name
