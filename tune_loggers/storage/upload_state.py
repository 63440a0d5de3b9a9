"""What storage has of each local file, and the uploads that bring it up to date."""

from __future__ import annotations

import json
import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO

from tune_loggers.core.names import is_event_file, is_log
from tune_loggers.storage.pieces import Piece, edition_of, extended, merged, piece_name, start_of
from tune_loggers.storage.store import Store

_CHUNK = 2**24
_TAIL = 64
# Users' files with these endings mostly grow at the end too.
_GROWING = (".csv", ".tsv", ".jsonl", ".log", ".txt")
# TensorBoard stops for good if the file that it is following is deleted. So this many of an event
# file's newest pieces are left alone while the run goes on, and as it closes, unless they have been there for long.
_SPARED_WHILE_LIVE, _SPARED_AT_CLOSE, _FOLLOWED_SECONDS = 12, 3, 120


@dataclass
class StoredFile:
    """One file in storage."""

    #: The local file's size and time of change when it was last uploaded.
    signature: list[int] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    #: A checksum of a CSV's header, and the last stored bytes. If either differs, the file has not merely grown.
    edition: str = ""
    tail: str = ""
    uploads: int = 0
    #: When each of the latest pieces began.
    times: list[float] = field(default_factory=list)
    #: Whether a user's file has been added to on the guess that its middle has not changed.
    is_guessed: bool = False

    @property
    def is_final(self) -> bool:
        return len(self.pieces) <= 1 and not self.is_guessed

    @property
    def size(self) -> int:
        return self.pieces[-1].end if self.pieces else 0


def grows(name: str) -> bool:
    """Whether a file of this name is expected to change only at its end, so that its new part is enough to upload."""
    return is_log(name) or name.endswith(_GROWING)


def has_lines(name: str) -> bool:
    """Whether each record of this log ends with a line break."""
    return name.endswith((".csv", ".json", ".jsonl"))


def signature_of(stat: os.stat_result) -> list[int]:
    return [stat.st_size, stat.st_mtime_ns]


@dataclass
class UploadState:
    """What storage has of one directory."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    #: Pieces that have been merged, and are still to be deleted.
    garbage: list[str] = field(default_factory=list)
    #: Stored files that have no local copy: those at the top of the directory, and event files anywhere in it.
    unfetched: list[str] = field(default_factory=list)
    #: Where the files go, below the run's stored directory.
    folder: str = ""
    #: False until storage has been asked what it holds.
    is_known: bool = False
    #: Appends to a log on a disk do not set this: whoever goes by the saved state only writes the same bytes again.
    needs_saving: bool = False

    @classmethod
    def load(cls, path: str) -> UploadState:
        with suppress(OSError, ValueError), open(path, "rb") as stream:
            saved = json.load(stream)
            files = {
                name: StoredFile(**{**fields, "pieces": [Piece(*piece) for piece in fields["pieces"]]})
                for name, fields in saved["files"].items()
            }
            return cls(files, saved["garbage"], saved.get("unfetched", []), saved["folder"], is_known=True)
        return cls()

    def save(self, path: str) -> None:
        saved = {"files": self.files, "garbage": self.garbage, "unfetched": self.unfetched, "folder": self.folder}
        with open(f"{path}.tmp", "w") as stream:
            stream.write(json.dumps(saved, default=vars))
        os.replace(stream.name, path)
        self.is_known, self.needs_saving = True, False

    def note_download(self, name: str, path: str, sizes: dict[str, int]) -> None:
        """Learn what storage has from a downloaded copy, and from the sizes of its pieces there, in order."""
        with open(path, "rb") as stream:
            stat = os.fstat(stream.fileno())
            stored = StoredFile(signature_of(stat), [], edition_of(name, stream), _tail(stream, stat.st_size))
        for piece, size in sizes.items():
            start = 0 if piece == name else start_of(piece)
            if piece == piece_name(name, start, stored.edition) and (not start or start + size > stored.size):
                stored.pieces.append(Piece(start, start + size))
            else:  # A kill came between a merge and its deletions.
                self.garbage.append(piece)
        self.files[name] = stored

    def upload(
        self, store: Store, name: str, stream: IO[bytes], signature: list[int], is_last: bool, may_merge: bool
    ) -> None:
        """Bring one file up to date. After the last upload, it is an ordinary file."""
        old, edition = self.files.get(name, StoredFile()), edition_of(name, stream)
        has_only_grown = grows(name) and 0 < old.size <= signature[0]
        has_only_grown = has_only_grown and (edition, _tail(stream, old.size)) == (old.edition, old.tail)
        if not is_log(name) and (is_last or signature[0] == old.size):
            has_only_grown = False  # It may have been changed in the middle.
        start = old.size if has_only_grown else 0
        end = _end_of_records(name, stream, start, signature[0]) if is_log(name) else signature[0]
        if end == 0 and is_log(name):  # It has no whole record yet, and must not replace one that has.
            self.files[name] = replace(old, signature=signature)
            return
        new = StoredFile(signature, [Piece(0, end, 0)], edition, _tail(stream, end), old.uploads + 1, old.times)
        new.is_guessed = has_only_grown and not is_log(name)
        there = old.pieces if has_only_grown else []
        if len(there) == 1 and end > start:
            try:
                if store.append(self._stored_name(name), start, partial(_chunks, stream, start, end)):
                    self.files[name] = new
                    self.needs_saving |= not is_log(name)
                    return
            except FileNotFoundError:  # Somebody has deleted it, so it is stored anew.
                there = []
        self.needs_saving = True
        if there:
            new.pieces = extended(there, end, new.uploads, store.replaces_whole) if there[-1].end < end else there
            if len(new.pieces) > len(there):
                new.times = [*old.times, time.time()][-_SPARED_WHILE_LIVE:]
            # TensorBoard would show the points of merged pieces twice if they stayed. Other readers do not.
            if may_merge or (is_last and not is_event_file(name)):
                new.pieces = _after_merges(name, new, is_last)
        for piece in reversed(new.pieces):  # The newest data first, and then any merge.
            if piece[:2] not in [(stored.start, stored.end) for stored in there]:
                store.put(self._stored_name(name, piece.start, edition), partial(_chunks, stream, *piece[:2]))
        self.files[name] = new
        kept = {self._stored_name(name, piece.start, edition) for piece in new.pieces}
        earlier = [self._stored_name(name, piece.start, old.edition) for piece in old.pieces]
        self.garbage = [piece for piece in dict.fromkeys([*self.garbage, *earlier]) if piece not in kept]

    def _stored_name(self, name: str, start: int = 0, edition: str = "") -> str:
        return posixpath.join(self.folder, piece_name(name, start, edition))


def _after_merges(name: str, stored: StoredFile, is_last: bool) -> list[Piece]:
    """The file's pieces after the merges that are due. The last upload merges all that TensorBoard can do without."""
    spared = 0 if is_last else 1  # The newest may still grow.
    if is_event_file(name):  # TensorBoard may still be on the piece before each recent one.
        recent = sum(time.time() - stored_at < _FOLLOWED_SECONDS for stored_at in stored.times)
        spared = min(recent + 1, _SPARED_AT_CLOSE if is_last else _SPARED_WHILE_LIVE)
    if not is_last:
        return merged(stored.pieces, stored.uploads, spared)
    split = max(len(stored.pieces) - spared, 1)
    return [Piece(0, stored.pieces[split - 1].end), *stored.pieces[split:]]


def _tail(stream: IO[bytes], end: int) -> str:
    return stream.read(end - stream.seek(max(end - _TAIL, 0))).hex()


def _chunks(stream: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    while start < end:
        stream.seek(start)
        if not (chunk := stream.read(min(end - start, _CHUNK))):
            raise OSError("the local file has been cut short")
        start += len(chunk)
        yield chunk


def _end_of_records(name: str, stream: IO[bytes], start: int, size: int) -> int:
    """Where the last whole record ends. The next may be only partly written, or torn."""
    if is_event_file(name):
        while stream.seek(start) + 16 <= size:
            length = 16 + int.from_bytes(stream.read(8), "little")
            if start + length > size:
                break
            start += length
        return start
    if not has_lines(name):
        return size
    while size > start:
        at = stream.seek(max(size - 2**16, start))
        if (line_end := stream.read(size - at).rfind(b"\n")) >= 0:
            return at + line_end + 1
        size = at
    return start
