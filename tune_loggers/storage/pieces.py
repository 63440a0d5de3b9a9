"""A growing file where nothing can be appended: the file itself holds its start, and pieces beside it the rest.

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
from typing import IO, NamedTuple

from tune_loggers.core.names import is_event_file
from tune_loggers.storage.directory import replace_file

_PIECE = re.compile(r"(.+)\.at(\d{13})(?:-([0-9a-f]{8}))?", re.DOTALL)
_CHUNK = 2**24
# Writing a piece again costs bytes, and a new one costs three requests on S3 when it is deleted. A young file is
# small, so it saves requests. After that many uploads it saves bytes, which keeps a week under five times its size.
_YOUNG_UPLOADS, _WRITES_WHILE_YOUNG, _WRITES_LATER = 1000, 9, 3
# At this many pieces, some are merged.
_MERGED_WHILE_YOUNG, _MERGED_LATER = 16, 88
_MAX_REWRITTEN_BYTES = 2**20


class Piece(NamedTuple):
    start: int
    end: int
    #: When it was first uploaded, by ``time.time``, if that was lately.
    began: float = 0.0


def piece_name(name: str, start: int, edition: str) -> str:
    """The first piece has the file's own name. The others sort after it in order, which is how TensorBoard reads."""
    suffix = f"-{edition}" if edition else ""
    return f"{name}.at{start:013d}{suffix}" if start else name


def edition_of(name: str, stream: IO[bytes]) -> str:
    """A CSV file is replaced when its header grows. This checksum tells its pieces from those of the old one."""
    stream.seek(0)
    return _edition(name, stream.readline() if name.endswith(".csv") else b"")


def _edition(name: str, start: bytes) -> str:
    header = start.partition(b"\n")[0]
    return f"{zlib.crc32(header):08x}" if name.endswith(".csv") and not is_event_file(name) else ""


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


def joined(name: str, pieces: Sequence[str], open_file: Callable[[str], IO[bytes]]) -> Iterator[bytes]:
    """A file's bytes, in chunks. Raises ``FileNotFoundError`` if a merge has outdated the list of its pieces."""
    size, edition = 0, None
    for piece in [name, *pieces]:
        start = 0 if piece == name else start_of(piece)
        if edition is not None and piece != piece_name(name, start, edition):
            continue
        if start > size:
            raise FileNotFoundError(f"{name} lacks its bytes from {size} to {start}")
        with open_file(piece) as stream:
            while chunk := stream.read(_CHUNK):
                edition = _edition(name, chunk) if edition is None else edition
                if start + len(chunk) > size:
                    yield chunk[size - start :]
                    size = start + len(chunk)
                start += len(chunk)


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
