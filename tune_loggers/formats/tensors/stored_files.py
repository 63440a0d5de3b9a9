"""Read any part of a growing file, on a disk or in a bucket, whether it is whole or in pieces."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from tune_loggers.storage import files
from tune_loggers.storage.location import locate
from tune_loggers.storage.paths import StrPath, local_path
from tune_loggers.storage.pieces import start_of, whole_files
from tune_loggers.storage.store import Store

_LISTINGS = 5  # A merge of pieces may outdate one.


class _Piece(NamedTuple):
    path: str
    start: int
    end: int


class StoredFiles:
    """The files below a directory, as they were when last listed. Paths are relative, with slashes."""

    def __init__(self, directory: StrPath, filesystem: Any) -> None:
        self._location = locate(directory, filesystem)
        self.root = str(self._location) if self._location else local_path(directory)
        self._pieces: dict[str, list[_Piece]] = {}
        if not self._is_directory():
            raise FileNotFoundError(f"{self.root} is not a directory.")

    def _is_directory(self) -> bool:
        if self._location is None:
            return os.path.isdir(self.root)
        with self._location.reaching() as filesystem:
            return bool(filesystem.get_file_info(self._location.path).type.name == "Directory")

    def full_name(self, path: str) -> str:
        return posixpath.join(self.root, path)

    def list(self, folder: str, recursive: bool = False) -> list[str]:
        """The paths of the whole files in a folder, sorted."""
        sizes = {posixpath.join(folder, name): size for name, size in self._sizes(folder, recursive).items()}
        found = whole_files(sizes)
        for path, later in found.items():
            starts = {path: 0} | {piece: start_of(piece) for piece in later}
            self._pieces[path] = [_Piece(piece, start, start + sizes[piece]) for piece, start in starts.items()]
        return sorted(found)

    def _sizes(self, folder: str, recursive: bool) -> dict[str, int]:
        if self._location:
            return Store(self._location / folder if folder else self._location).sizes(recursive)
        sizes, root = {}, Path(self.root, folder)
        for path in root.glob("**/*" if recursive else "*"):
            with suppress(FileNotFoundError):
                if path.is_file():
                    sizes[path.relative_to(root).as_posix()] = path.stat().st_size
        return sizes

    def size(self, path: str) -> int:
        """0 for a file that was not listed."""
        return max((piece.end for piece in self._pieces.get(path, ())), default=0)

    def read(self, path: str, start: int, end: int) -> bytes:
        """The bytes between two offsets, or fewer if the file lacks some."""
        data = b""
        for listings_left in reversed(range(_LISTINGS)):
            with suppress(FileNotFoundError):
                for piece in self._pieces.get(path, ()):  # They may overlap.
                    if piece.start <= (at := start + len(data)) < min(end, piece.end):
                        data += self._read_piece(piece.path, at - piece.start, min(end, piece.end) - at)
            if start + len(data) >= end or not listings_left:
                break
            if path not in self.list(posixpath.dirname(path)):
                raise FileNotFoundError(f"{self.full_name(path)} has been deleted.")
        return data

    def _read_piece(self, path: str, offset: int, count: int) -> bytes:
        if self._location is None:
            with open(self.full_name(path), "rb") as stream:
                stream.seek(offset)
                return stream.read(count)
        with self._location.reaching() as filesystem, filesystem.open_input_file((self._location / path).path) as file:
            file.seek(offset)
            return bytes(file.read(count))

    def open(self, path: str) -> IO[bytes]:
        return cast("IO[bytes]", _Stream(self, path))

    def create_if_local(self, path: str, data: bytes) -> None:
        if self._location is None:
            files.create(self.full_name(path), data)


class _Stream:
    """Enough of a file for a `RecordScanner`."""

    def __init__(self, stored: StoredFiles, path: str) -> None:
        self._stored = stored
        self._path = path
        self._position = 0

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        data = self._stored.read(self._path, self._position, min(self._position + count, self._stored.size(self._path)))
        self._position += len(data)
        return data
