"""The files of one directory, local or remote, as they were when it was listed."""

from __future__ import annotations

import io
import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, NamedTuple

from pyarrow import fs

from tune_loggers.storage.location import Location, locate, printable
from tune_loggers.storage.paths import local_path
from tune_loggers.storage.pieces import edition_of, piece_name, start_of, whole_files

#: How often to list a directory again for one read. The writer may merge a file's pieces after any listing.
MAX_LISTINGS = 5


class Stamp(NamedTuple):
    """A file whose stamp is the same has not changed."""

    size: int
    modified_ns: int


@dataclass(eq=False)
class Folder:
    #: None for local files, since pyarrow cannot name all of those.
    location: Location | None
    path: str
    #: By file name. A bucket's listing has the stamps; those of local files are None until they are asked for.
    stamps: dict[str, Stamp | None] = field(default_factory=dict)
    #: Why the directory could not be listed.
    error: OSError | None = None

    def __truediv__(self, name: str) -> Folder:
        """A directory in this one, not yet listed."""
        return Folder(self.location and self.location / name, posixpath.join(self.path, name))

    @cached_property
    def pieces(self) -> dict[str, list[str]]:
        """The name of each file, with those of its further pieces; see `storage.pieces`."""
        return whole_files(self.stamps)

    def stamp(self, name: str) -> Stamp:
        stamp = self.stamps.get(name)
        if stamp is None:
            if self.location is not None:
                raise FileNotFoundError(f"{self.location / name} does not exist")
            status = os.stat(f"{self.path}/{name}")
            stamp = self.stamps[name] = Stamp(status.st_size, status.st_mtime_ns)
        return stamp

    def piece_stamps(self, name: str) -> list[Stamp]:
        """The stamp of a file, and of each of its further pieces."""
        return [self.stamp(piece) for piece in (name, *self.pieces.get(name, ()))]

    def size(self, name: str) -> int:
        """Of a file with all its pieces; 0 if it was not listed."""
        if name not in self.pieces:
            return 0
        return max([self.stamp(name).size, *(start_of(piece) + self.stamp(piece).size for piece in self.pieces[name])])

    def blocks(
        self, name: str, position: int, end: int, block_bytes: int, head: Callable[[], bytes] = bytes
    ) -> Iterator[bytes]:
        """A file's bytes from ``position`` to ``end``, through its pieces.

        ``head`` gives the first line of a CSV file, which tells its pieces from those of a file that it replaced.
        Raises ``FileNotFoundError`` if a piece is missing, as when the listing is out of date.
        """
        pieces = self.pieces.get(name, [])
        for piece in (name, *pieces):
            start = 0 if piece == name else start_of(piece)
            if position >= end or (start and piece != piece_name(name, start, edition_of(name, io.BytesIO(head())))):
                continue
            if pieces and start + self.stamp(piece).size <= position:
                continue
            if start > position:
                raise FileNotFoundError(f"{name} lacks its bytes from {position} to {start}")
            with self.open(piece) as stream:
                stop = min(start + stream.seek(0, os.SEEK_END), end)
                stream.seek(min(position, stop) - start)
                while position < stop and (block := stream.read(min(stop - position, block_bytes))):
                    position += len(block)
                    yield block

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """A stream that can seek."""
        path = posixpath.join(self.path, name)
        if self.location is None:
            with open(path, "rb") as stream:
                yield stream
        else:
            with self.location.reaching() as filesystem, filesystem.open_input_file(path) as stream:
                yield stream

    def list_again(self) -> None:
        if self.location is None:
            self.stamps = dict.fromkeys(os.listdir(self.path))
        else:
            with self.location.reaching() as filesystem:
                infos = filesystem.get_file_info(fs.FileSelector(self.path))
            self.stamps = {info.base_name: _stamp(info) for info in infos if info.is_file}
        self.pieces = whole_files(self.stamps)

    def has_neighbour(self, name: str) -> bool:
        """Whether the directory above this one has such a file."""
        path = posixpath.join(posixpath.dirname(self.path), name)
        if self.location is None:
            return os.path.isfile(path)
        with suppress(OSError), self.location.reaching() as filesystem:  # It may be out of bounds.
            return bool(filesystem.get_file_info(path).is_file)
        return False


class Tree(NamedTuple):
    root: str
    folders: dict[str, Folder]
    #: If a file's own path was given, its name. The root is then the directory that holds it.
    file: str | None = None


def list_tree(path: str, filesystem: Any = None) -> Tree:
    """Every directory under a local path, a URI, or a path on ``filesystem``."""
    location = locate(path, filesystem)
    if location is None:
        root = local_path(path).replace(os.sep, "/")
        is_directory, is_file, stamp = os.path.isdir(root), os.path.isfile(root), None
    else:
        root = location.path
        with location.reaching() as reached:
            info = reached.get_file_info(root)
        is_directory, is_file, stamp = info.type == fs.FileType.Directory, info.is_file, _stamp(info)
    if is_file:
        return _around_file(location and location.parent, root, stamp)
    if not is_directory:
        raise FileNotFoundError(f"{printable(path)} does not exist.")
    return Tree(root, folders_under(Folder(location, root)))


def folders_under(top: Folder) -> dict[str, Folder]:
    """The directory and all below it, listed, by path. In a bucket, only those that hold files."""
    return _local_folders(top.path) if top.location is None else _remote_folders(top.location)


def _stamp(info: Any) -> Stamp:
    return Stamp(info.size, info.mtime_ns or 0)


def _around_file(location: Location | None, path: str, stamp: Stamp | None) -> Tree:
    directory, name = posixpath.split(path)
    folder = Folder(location, directory, {name: stamp})
    with suppress(OSError):  # One may be allowed to read a file, and not to list its directory.
        folder.list_again()
    return Tree(directory, {directory: folder}, name)


def _remote_folders(location: Location) -> dict[str, Folder]:
    with location.reaching() as filesystem:
        infos = filesystem.get_file_info(fs.FileSelector(location.path, recursive=True))
    stamps: dict[str, dict[str, Stamp | None]] = defaultdict(dict)
    for info in infos:
        if info.is_file:
            directory, name = posixpath.split(info.path)
            stamps[directory][name] = _stamp(info)
    return {path: Folder(replace(location, path=path), path, own) for path, own in stamps.items()}


def _local_folders(root: str) -> dict[str, Folder]:
    folders: dict[str, Folder] = {}
    visited = set()
    # Links come last, so that a directory that is also linked to keeps its own name.
    direct, linked = [(root, os.path.realpath(root))], list[tuple[str, str]]()
    while direct or linked:
        path, real = (direct or linked).pop()
        if real in visited:
            continue
        visited.add(real)
        folder = folders[path] = Folder(None, path)
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        folder.stamps[entry.name] = None
                    elif entry.is_symlink():
                        linked.append((posixpath.join(path, entry.name), os.path.realpath(entry.path)))
                        linked.sort(reverse=True)
                    else:
                        direct.append((posixpath.join(path, entry.name), os.path.join(real, entry.name)))
        except FileNotFoundError:  # such as a checkpoint that has just been deleted
            del folders[path]
        except OSError as error:
            folder.error = error
    return folders
