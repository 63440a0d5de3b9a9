"""Store a growing file where nothing can be appended, by uploading its new parts as pieces beside it.

The first bytes are stored under the file's own name, and later ones in ``<file>.at<offset>``. The newest piece is
written again with the new bytes a few times, before another begins. Pieces are merged by writing the first of them
again, and then deleting the others, so they may overlap for a while but never leave a gap.
"""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, TYPE_CHECKING, NamedTuple

from tune_loggers.core.names import is_event_file, is_log
from tune_loggers.storage.directory import replace_file

if TYPE_CHECKING:
    from tune_loggers.storage.store import Store

_PIECE = re.compile(r"(.+)\.at(\d{13})(?:-([0-9a-f]{8}))?", re.DOTALL)
_CHUNK = 2**24
# Writing a piece again costs bytes, while a new piece costs three more requests on S3. For its first 1,000 uploads
# a file is small, so each piece is written 9 times; later 3 times. A week then uploads under five times its size.
_YOUNG_UPLOADS, _WRITES_WHILE_YOUNG, _WRITES_LATER = 1000, 9, 3
# Once a file has this many pieces, some are merged: in its first 1,000 uploads, and later.
_MERGED_WHILE_YOUNG, _MERGED_LATER = 16, 88
_MAX_REWRITTEN_BYTES = 2**20
_TAIL_BYTES = 64
# Users' files with these endings mostly grow at the end too.
_GROWING_SUFFIXES = (".csv", ".tsv", ".jsonl", ".log", ".txt")
# TensorBoard stops for good if the file that it is following is deleted. So an event file's newest pieces are not
# merged: up to 12 while the run goes on, and up to 3 as it closes. After 120 s, TensorBoard has surely moved on.
_SPARED_WHILE_LIVE, _SPARED_AT_CLOSE, _FOLLOWED_SECONDS = 12, 3, 120


class Stamp(NamedTuple):
    """A file whose stamp is the same has not changed."""

    size: int
    modified_ns: int


def stamp_of(stat: os.stat_result) -> Stamp:
    return Stamp(stat.st_size, stat.st_mtime_ns)


class Piece(NamedTuple):
    start: int
    end: int
    #: When it was first uploaded, by ``time.time``. 0 stands for long ago, as for a downloaded piece.
    began: float = 0.0


def piece_name(name: str, start: int, header_id: str) -> str:
    """The first piece has the file's own name. The others sort after it in order, which is how TensorBoard reads."""
    suffix = f"-{header_id}" if header_id else ""
    return f"{name}.at{start:013d}{suffix}" if start else name


def _header_id(name: str, start: bytes) -> str:
    """A checksum of a CSV's header. The file is replaced when that grows, and its old pieces have another checksum."""
    header = start.partition(b"\n")[0]
    return f"{zlib.crc32(header):08x}" if name.endswith(".csv") and not is_event_file(name) else ""


def _header_id_of(name: str, stream: IO[bytes]) -> str:
    stream.seek(0)
    return _header_id(name, stream.readline() if name.endswith(".csv") else b"")


def whole_files(names: Iterable[str]) -> dict[str, list[str]]:
    """Each file's name, with the names of its further pieces in order."""
    files: dict[str, list[str]] = {}
    for name in sorted(names):
        if (piece := _PIECE.fullmatch(name)) and piece[1] in files:
            files[piece[1]].append(name)
        else:
            files[name] = []
    return files


def start_of(piece: str) -> int:
    return int(piece.rpartition(".at")[2][:13])


def bytes_between(
    name: str, pieces: Sequence[str], read: Callable[[str, int, int], Iterable[bytes]], position: int, end: int
) -> Iterator[bytes]:
    """A part of a file, in chunks. ``read(piece, start, end)`` gives a part of one piece.

    A CSV must be read from its start. Raises ``FileNotFoundError`` if a merge has outdated the list of pieces.
    """
    first_line = b""
    for piece in (name, *pieces):
        start = 0 if piece == name else start_of(piece)
        if position >= end or (start and piece != piece_name(name, start, _header_id(name, first_line))):
            continue
        if start > position:
            raise FileNotFoundError(f"{name} lacks its bytes from {position} to {start}")
        for chunk in read(piece, position - start, end - start):
            if not first_line.endswith(b"\n"):
                first_line += chunk[: chunk.find(b"\n") + 1 or None] if name.endswith(".csv") else b"\n"
            position += len(chunk)
            yield chunk


def joined(name: str, pieces: Sequence[str], open_file: Callable[[str], IO[bytes]]) -> Iterator[bytes]:
    """All of a file, from streams that need not be able to seek."""

    def read(piece: str, start: int, end: int) -> Iterator[bytes]:
        with open_file(piece) as stream:
            stream.read(start)  # An earlier piece had those bytes too.
            yield from iter(partial(stream.read, _CHUNK), b"")

    return bytes_between(name, pieces, read, 0, 2**63)


def join_in_place(directory: str) -> None:
    """Make whole files of the pieces in a local directory, such as a copy of a killed run's bucket."""
    for name, pieces in whole_files(os.listdir(directory)).items():
        if pieces and not is_event_file(name):  # Each piece of an event file is a valid one.
            chunks = joined(name, pieces, lambda piece: open(os.path.join(directory, piece), "rb"))  # noqa: SIM115
            replace_file(os.path.join(directory, name), os.path.join(directory, ".joined.tmp"), chunks)
            for piece in pieces:
                os.remove(os.path.join(directory, piece))


def extended(pieces: Sequence[Piece], end: int, uploads: int, may_rewrite: bool) -> list[Piece]:
    """The pieces once the file has grown to ``end``, after this many ``uploads``. The last one has to be written."""
    last = pieces[-1]
    writes = _WRITES_WHILE_YOUNG if uploads < _YOUNG_UPLOADS else _WRITES_LATER
    if may_rewrite and uploads % writes and last.end - last.start < _MAX_REWRITTEN_BYTES:
        return [*pieces[:-1], last._replace(end=end)]
    return [*pieces, Piece(last.end, end, time.time())]


def merged(pieces: Sequence[Piece], uploads: int, spared: int) -> list[Piece]:
    """The pieces after any merge that is due after this many ``uploads``. The last ``spared`` stay as they are.

    It merges the last k pieces, for the k that minimises bytes / k². So small pieces are merged first, and a large one
    is written again only when many of its size have gathered behind it.
    """
    count = len(pieces) - spared
    if count < (_MERGED_WHILE_YOUNG if uploads < _YOUNG_UPLOADS else _MERGED_LATER):
        return list(pieces)
    end = pieces[count - 1].end
    first = min(range(count - 1), key=lambda index: (end - pieces[index].start) / (count - index) ** 2)
    return [*pieces[:first], pieces[first]._replace(end=end), *pieces[count:]]


@dataclass
class StoredFile:
    """One file in storage."""

    #: The local file's stamp when it was last uploaded.
    stamp: Stamp | None = None
    #: Empty if the file has not been fetched, and so has no local copy.
    pieces: list[Piece] = field(default_factory=list)
    #: The names of stored pieces that are no longer part of it. They are deleted after its next upload.
    outdated: list[str] = field(default_factory=list)
    #: A checksum of a CSV's header, and the last uploaded bytes, which end at ``tail_end``. If the local file differs
    #: in either, it has been rewritten and must be uploaded whole.
    header_id: str = ""
    tail: bytes | None = None
    tail_end: int = 0
    #: How often this process has uploaded it.
    uploads: int = 0
    #: Whether it is only a guess that storage has the same bytes, as when a user's file seems to have merely grown.
    is_guessed: bool = False

    @property
    def is_final(self) -> bool:
        """Whether storage surely has it as one ordinary file, so that closing need not upload it again."""
        return len(self.pieces) <= 1 and not self.outdated and not self.is_guessed

    @property
    def size(self) -> int:
        return self.pieces[-1].end if self.pieces else 0

    def note_pieces(self, name: str, sizes: dict[str, int], now: float) -> None:
        """Take the pieces from their listed sizes, in order. Those that are new here count as begun ``now``."""
        began = {piece.start: piece.began for piece in self.pieces}
        self.pieces, self.outdated = [], []
        for piece, size in sizes.items():
            start = 0 if piece == name else start_of(piece)
            if not start or (piece == piece_name(name, start, self.header_id) and start <= self.size < start + size):
                self.pieces.append(Piece(start, start + size, began.get(start, now)))
            else:  # A kill came between a merge and its deletions, or the CSV has another header.
                self.outdated.append(piece)


def grows(name: str) -> bool:
    """Whether a file of this name is expected to change only at its end, so that its new part is enough to upload."""
    return is_log(name) or name.endswith(_GROWING_SUFFIXES)


def has_lines(name: str) -> bool:
    """Whether each record of this log ends with a line break."""
    return name.endswith((".csv", ".json", ".jsonl"))


@dataclass
class UploadState:
    """What storage has of one directory, as far as this process knows."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    #: Pieces that have been merged, and are still to be deleted.
    garbage: list[str] = field(default_factory=list)
    #: Where the files go, below the run's stored directory.
    folder: str = ""
    #: Whether this process has stored its record, and then found that no other machine had changed the run.
    has_claimed: bool = False
    #: Tells this state from an earlier one of the same process.
    token: str = field(default_factory=lambda: os.urandom(4).hex())

    def note_download(self, name: str, path: str, sizes: dict[str, int]) -> None:
        """Learn what storage has of a file from a downloaded copy, and from the sizes of its pieces there."""
        with open(path, "rb") as stream:
            stat = os.fstat(stream.fileno())
            stored = StoredFile(stamp_of(stat), header_id=_header_id_of(name, stream))
            stored.tail, stored.tail_end = _tail(stream, stat.st_size), stat.st_size
        stored.note_pieces(name, sizes, now=0.0)
        self.garbage += stored.outdated
        self.files[name] = replace(stored, outdated=[])

    def note_listing(self, sizes: dict[str, int], stamps: dict[str, Stamp]) -> None:
        """Learn from a listing what another process has uploaded of the local files, which have these stamps."""
        files = {}
        for name, pieces in whole_files(sizes).items():
            if name not in stamps:
                files[name] = StoredFile()
                continue
            stored = files[name] = self.files.get(name, StoredFile())
            stored.note_pieces(name, {piece: sizes[piece] for piece in [name, *pieces]}, time.time())
            # A log only grows, so there is nothing to compare. A CSV that was replaced has another header.
            if stored.tail is None and is_log(name):
                stored.tail = b""
            if not stored.stamp and stored.size == stamps[name].size:
                stored.stamp = stamps[name]
            stored.is_guessed = not is_log(name)
        self.files, self.garbage, self.has_claimed = files, [], False

    def changed_by_others(self, sizes: dict[str, int]) -> set[str]:
        """The logs whose listed pieces or sizes differ from what this process last uploaded."""
        listed, changed = whole_files(sizes), set()
        for name in filter(is_log, {*listed, *(name for name in self.files if "/" not in name)}):
            stored = self.files.get(name)
            if stored is None:
                changed.add(name)
            elif stored.pieces:
                expected = {piece_name(name, start, stored.header_id): end - start for start, end, _ in stored.pieces}
                names = {name, *listed.get(name, ())}.difference(self.garbage, stored.outdated)
                if expected != {piece: sizes.get(piece) for piece in names}:
                    changed.add(name)
        return changed

    def forget_contents(self, names: Iterable[str], sizes: dict[str, int]) -> None:
        """Have the next upload replace these files whole. Another writer's event files and tensors are left to it."""
        listed = whole_files(sizes)
        for name in names:
            old = self.files.get(name, StoredFile())
            is_own = old.uploads or has_lines(name)
            self.files[name] = StoredFile(outdated=listed.get(name, [])) if is_own else StoredFile(old.stamp)

    def upload(self, store: Store, name: str, stream: IO[bytes], stamp: Stamp, is_last: bool, may_merge: bool) -> None:
        """Bring one stored file up to date. The upload that ``is_last`` also merges its pieces."""
        old = self.files.get(name) or StoredFile()
        header_id, size = _header_id_of(name, stream), stamp.size
        # A user's file may have been changed in the middle.
        may_add = is_log(name) or (grows(name) and not is_last and size != old.tail_end)
        has_only_grown = may_add and 0 < old.size <= size and header_id == old.header_id
        # The stored pieces that still hold the start of the file.
        kept = old.pieces if has_only_grown and _tail(stream, old.tail_end) == old.tail else []
        # Only our own uploads are sure to have ended with a whole record.
        end = _end_of_records(name, stream, old.tail_end if kept and old.uploads else 0, size)
        if end == 0 and is_log(name):  # No whole record yet: do not replace a stored file that has some.
            self.files[name] = replace(old, stamp=stamp)
            return
        pieces = [Piece(0, end)]
        if len(kept) == 1 and end > old.size and store.is_disk:
            try:
                if store.append(name, old.size, partial(_chunks, stream, old.size, end)):
                    kept = pieces
            except FileNotFoundError:  # Somebody has deleted it, so it is stored anew.
                kept = []
        if kept:
            pieces = extended(kept, end, old.uploads, store.replaces_whole) if kept[-1].end < end else kept
            # TensorBoard would show the points of merged pieces twice if they stayed. Other readers do not.
            if len(pieces) > 1 and (may_merge or (is_last and not is_event_file(name))):
                pieces = _after_merges(name, pieces, old.uploads, is_last)
        written = [name]  # The file's own name is never garbage.
        for piece in sorted(set(pieces).difference(kept), reverse=True):  # The newest data first, then any merge.
            written.append(piece_name(name, piece.start, header_id))
            store.put(written[-1], partial(_chunks, stream, piece.start, piece.end))
        is_guessed = bool(kept) and not is_log(name)
        self.files[name] = StoredFile(
            stamp, pieces, [], header_id, _tail(stream, end), end, old.uploads + 1, is_guessed
        )
        replaced = [piece_name(name, piece.start, old.header_id) for piece in set(old.pieces).difference(pieces)]
        garbage = {*self.garbage, *old.outdated, *replaced}
        self.garbage = sorted(garbage.difference(written))


def _after_merges(name: str, pieces: list[Piece], uploads: int, is_last: bool) -> list[Piece]:
    """The file's pieces after any merge that is due. The last upload merges all that TensorBoard can do without."""
    spared = 0 if is_last else 1  # The newest may still grow.
    if is_event_file(name):  # TensorBoard may still be on the piece before each recent one.
        lately = time.time() - _FOLLOWED_SECONDS
        recent = sum(piece.began > lately for piece in pieces[-_SPARED_WHILE_LIVE:])
        spared = min(recent + 1, _SPARED_AT_CLOSE if is_last else _SPARED_WHILE_LIVE)
    if not is_last:
        return merged(pieces, uploads, spared)
    split = max(len(pieces) - spared, 1)
    return [pieces[0]._replace(end=pieces[split - 1].end), *pieces[split:]]


def _tail(stream: IO[bytes], end: int) -> bytes:
    return stream.read(end - stream.seek(max(end - _TAIL_BYTES, 0)))


def _chunks(stream: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    while start < end:
        stream.seek(start)
        if not (chunk := stream.read(min(end - start, _CHUNK))):
            raise OSError("the local file has been cut short")
        start += len(chunk)
        yield chunk


def _end_of_records(name: str, stream: IO[bytes], start: int, size: int) -> int:
    """Where a log's last whole record ends, since the next may be partly written. Other files end at ``size``."""
    if is_event_file(name):
        while stream.seek(start) + 16 <= size:
            length = 16 + int.from_bytes(stream.read(8), "little")
            if start + length > size:
                break
            start += length
        return start
    if not (is_log(name) and has_lines(name)):
        return size
    while size > start:
        at = stream.seek(max(size - 2**16, start))
        if (line_end := stream.read(size - at).rfind(b"\n")) >= 0:
            return at + line_end + 1
        size = at
    return start
