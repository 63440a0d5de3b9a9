"""A local directory whose files are published to a bucket, or to another disk."""

from __future__ import annotations

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from tune_loggers.core import forks
from tune_loggers.core.names import PROGRESS_FILE, RECORD_FILE, is_log, is_ours
from tune_loggers.core.problems import Problems
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.ledger import Ledger, grows, signature_of
from tune_loggers.storage.location import Location
from tune_loggers.storage.paths import unique_stamp
from tune_loggers.storage.pieces import joined, whole_files
from tune_loggers.storage.publisher import publisher
from tune_loggers.storage.staging import NameFilter, Staging
from tune_loggers.storage.store import Store

_DISK_SECONDS = 1.0
_RETRY_SECONDS = 0.5  # while somebody waits
_LOCK_SECONDS = 1.0  # A signal handler that closes the logger holds the lock while it waits for us.
_MAX_LOCKED_BYTES = 2**24  # Copying a user's larger file would hold up logging.


class Mirror(Directory):
    """Logging only writes the local files. The publisher's thread calls `publish`, which uploads what is new.

    ``wanted`` chooses the stored files that `connect` fetches. ``is_foreign`` tells whether a directory holds
    another run's logs, which then make way. With ``is_private``, no other process writes here.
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
        self._wanted = wanted
        self._is_foreign = is_foreign
        self._upload_every = upload_every
        # A little early, so that an upload has arrived when the time is up.
        self._period = min(_DISK_SECONDS, upload_every) if self._store.is_disk else 0.9 * upload_every
        self._user = os.urandom(4).hex()
        self._staging.enter(self._user)
        super().__init__(self._staging.files, problems, is_private)
        self.stored_at = location.path
        #: What `connect` found, if storage has a history that the files being written here do not continue.
        self.unmerged: Ledger | None = None
        #: Whether storage has said what it holds. Until then nothing is uploaded, lest it replace a history.
        self.is_connected = False
        #: Whether to publish beside such a history without waiting for `start_over`.
        self.may_divert = False
        self._error: Exception | None = None
        self.failing_since: float | None = None
        self._must_sync = False
        self._warned = Problems() if problems.strict else problems  # The thread has no caller to raise to.
        self.after_fork()
        self.is_open = True
        forks.watchers.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _connected, (self.location, self.problems, self._upload_every, self._wanted)

    def after_fork(self) -> None:
        """A child takes part once it logs, so that it stores its rows whether or not its parent lives."""
        self.is_open = self.is_due = self._is_closing = False
        self._asked = self._answered = 0

    # What loggers call

    def written(self) -> None:
        if not self.is_due:
            if not self.is_open:
                self.reopen()
            self.is_open = self.is_due = True
            publisher.schedule(self, self._period)

    def recover(self) -> None:
        self._staging.enter(self._user)
        self._staging.lock.holding(self._fetch_missing)
        super().recover()

    def reopen(self) -> None:
        self._is_closing = False
        self._staging.enter(self._user)
        self.is_open = True
        if not self._staging.ledger().is_known:  # The local copy has been removed.
            self.is_connected = False
            with suppress(OSError):  # The publisher tries again, and reports.
                self.connect()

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
        self._staging.leave(self._user)

    def _ask(self) -> None:
        self._asked += 1
        publisher.schedule(self, 0)

    # Taking on what is stored

    def start_empty(self) -> None:
        """For a directory with a new name, of which storage can have nothing."""
        self._staging.ledger().save()
        self.is_connected = True

    @property
    def has_leftovers(self) -> bool:
        return (self._staging.files / RECORD_FILE).exists()

    def store_unsynced(self, directory: Path) -> None:
        """Before `connect`: store the logs in Tune's own staging ``directory`` that go further than the stored ones."""
        if not (logs := [path for path in directory.glob("*") if is_log(path.name)]):
            return
        sizes = self._store.sizes(recursive=False)
        pieces = whole_files(sizes)
        for path in logs:
            if not pieces.get(path.name) and path.stat().st_size > sizes.get(path.name, 0):
                self._store.put(path.name, partial(joined, path.name, [], lambda name: (directory / name).open("rb")))

    def connect(self, is_writing: bool = False) -> None:
        """Fetch the stored run, unless what a kill left here goes further. Raises ``OSError``."""
        self._staging.lock.holding(self._connect, is_writing)

    def _connect(self, is_writing: bool) -> None:
        staging = self._staging
        staging.enter(self._user)  # again, since an earlier user may have been removing the local copy
        if self.is_connected or (staging.has_other_users(self._user) and staging.ledger().is_known):
            self.is_connected = True
            return
        stored = staging.download(self._store, self._wanted, self._wanted is not is_ours)
        if self._is_foreign and stored.files and self._is_foreign(staging.downloads):
            self._move_stored_aside()
            stored = staging.download(self._store, self._wanted, self._wanted is not is_ours)
        is_foreign = not is_writing and self._is_foreign and self._is_foreign(staging.files)
        if self.has_leftovers and (is_foreign or not staging.continues_downloads(stored)):
            if is_writing:
                self.unmerged = stored
                return
            self._drop_leftovers()
        staging.take_downloads(stored)
        self.is_connected = True

    def _drop_leftovers(self) -> None:
        aside = None
        if self._changed(self._staging.ledger()):
            aside = self._staging.home.with_name(f"{self._staging.home.name}_{unique_stamp()}")
            self._warned.report(
                f"{self.location} has changed since a run here was killed. What that left is in {aside}."
            )
        self._staging.empty(aside)

    def _move_stored_aside(self) -> None:
        aside = f"earlier_{unique_stamp()}"
        files = whole_files(self._store.sizes(recursive=False))
        # The logs name their trial, so they are moved last: a move that fails halfway is then taken up again.
        for name in sorted(filter(is_ours, files), key=lambda name: (name == RECORD_FILE, is_log(name))):
            for piece in [*files[name], name]:
                self._store.move(piece, f"{aside}/{piece}")
        self._warned.report(f"{self.location} held the logs of another trial; they are now in {aside}/ there.")

    def start_over(self) -> None:
        """Replace the local files by the `unmerged` history. The caller then logs its results again."""
        self._staging.lock.holding(self._start_over)

    def _start_over(self) -> None:
        if self.unmerged is not None:
            self._staging.empty()
            self._staging.take_downloads(self.unmerged)
            self.unmerged, self.is_connected = None, True

    def _divert(self) -> None:
        """Leave the stored history as it is, and publish into a new directory inside it."""
        ledger = self._staging.ledger(load=False)
        ledger.folder = f"continued_{unique_stamp()}"
        ledger.save()
        self.unmerged, self.is_connected = None, True
        self._warned.report(f"The logs in {self.location} could not be continued; the rest is in {ledger.folder}/.")

    def _fetch_missing(self) -> None:
        folder = self._staging.ledger().folder
        stored = self._staging.download(Store(self.location / folder) if folder else self._store, is_ours, False)
        stored.folder = folder
        self._staging.take_downloads(stored)

    # What the publisher calls

    def publish(self) -> float | None:
        asked, is_closing, self.is_due = self._asked, self._is_closing, False
        must_sync, self._must_sync = self._must_sync, False
        try:
            if self.is_open and self.before_publishing:
                self.before_publishing()
            if self.is_open:
                self._connect_in_background(is_closing or self.may_divert)
            if self.is_open and self.is_connected:
                self._publish(is_closing)
            if must_sync:
                self._store.sync(self._staging.ledger().files)
        except Exception as error:
            self._must_sync |= must_sync
            self._error, self.failing_since = error, self.failing_since or time.monotonic()
            self._warned.report(f"Cannot store logs in {self.location.parent}; they wait on this machine", error)
            return min(self._period, _RETRY_SECONDS) if self.is_waited_for else self._period
        self._error = self.failing_since = None
        if self.is_connected or not self.is_open:
            self._answered = asked
        return self._upload_every * 0.9 if self.is_open else None  # Users' own files change without telling us.

    def _connect_in_background(self, may_divert: bool) -> None:
        if not self.is_connected and self.unmerged is None:
            try:
                self.connect(is_writing=True)
            except OSError:
                if not (may_divert and any(map(is_log, self._store.sizes(recursive=False)))):
                    raise
        if may_divert and not self.is_connected:
            self._staging.lock.holding(self._divert)

    def _publish(self, is_closing: bool) -> None:
        # Before the other lock is taken, since a logger may wait for that one while it holds this directory's.
        ledger = self._staging.ledger()
        changed = self._changed(ledger)
        copies = {name: self._copy(name) for name in changed if not grows(name)}
        try:
            if changed or is_closing or ledger.garbage:
                self._staging.lock.holding(self._upload, copies, is_closing)
        finally:
            for copy in filter(None, copies.values()):
                copy[0].close()

    def _changed(self, ledger: Ledger) -> list[str]:
        known = {name: stored.signature for name, stored in ledger.files.items()}
        return [name for name, signature in self._staging.local_files() if known.get(name) != signature]

    def _copy(self, name: str) -> tuple[IO[bytes], list[int]] | None:
        """A file as it is between two results, so that a database is not caught in mid-change."""

        def copy() -> tuple[IO[bytes], list[int]] | None:
            with open(self.file(name), "rb") as stream:
                signature = signature_of(os.fstat(stream.fileno()))
                kept = tempfile.SpooledTemporaryFile(2**16, dir=str(self._staging.home))  # noqa: SIM115
                shutil.copyfileobj(stream, kept)
                if signature == signature_of(os.fstat(stream.fileno())):
                    return kept, signature
            kept.close()  # It changed meanwhile, and is left to the next round.
            return None

        with suppress(FileNotFoundError):
            return (
                self.lock.holding_if_free(copy, _LOCK_SECONDS)
                if os.path.getsize(self.file(name)) <= _MAX_LOCKED_BYTES
                else copy()
            )
        return None

    def _upload(self, copies: dict[str, tuple[IO[bytes], list[int]] | None], is_closing: bool) -> None:
        ledger = self._staging.ledger()
        if not ledger.is_known:  # The local copy has been deleted, and the next result fetches it again.
            self.is_open = self.is_open and not is_closing
            return
        is_last = is_closing and self._is_closing and not self._staging.has_other_users(self._user)
        names = set(filter(grows, self._changed(ledger)))
        names.update(name for name, stored in ledger.files.items() if is_last and not stored.is_final)
        try:
            with ExitStack() as stack:
                ready = dict(copies)
                for name in sorted(names, key=_upload_order, reverse=True):  # so that each is as new as those after it
                    with suppress(FileNotFoundError):
                        stream = stack.enter_context(open(self.file(name), "rb"))
                        ready[name] = stream, signature_of(os.fstat(stream.fileno()))
                self._upload_each(ledger, {name: content for name, content in ready.items() if content}, is_last)
            ledger.collect_garbage(self._store)
        finally:
            ledger.save()
        if is_closing and self._is_closing:
            if is_last and (changed := self._changed(ledger)):
                raise OSError(f"{changed[0]} is still being written")
            self.is_open = self._is_closing = False
            self._staging.remove() if is_last else self._staging.leave(self._user)

    def _upload_each(self, ledger: Ledger, contents: dict[str, tuple[IO[bytes], list[int]]], is_last: bool) -> None:
        failure = None
        for name in sorted(contents, key=_upload_order):
            try:
                with publisher.uploading(contents[name][1][0]):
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
        missing = ", ".join(sorted(self._changed(self._staging.ledger()))) or "the last merge"
        reason = self._error or "storage does not answer"
        self.problems.lost(
            f"{self.location} still lacks the latest of {missing} ({reason}). The local copy is in {self.path}."
        )


def _connected(*arguments: Any) -> Mirror:
    mirror = Mirror(*arguments)
    mirror.connect()
    return mirror


def _upload_order(name: str) -> tuple[bool, bool, bool, bool, str]:
    """Users' files go last. What rows rely on goes before them: the record, arrays, and set-aside parts of the CSV."""
    return not is_ours(name), name != RECORD_FILE, not name.startswith("tensors/"), name == PROGRESS_FILE, name
