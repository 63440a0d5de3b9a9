"""The files of one directory, local or remote, as they were when it was listed."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import IO, Any, NamedTuple

from pyarrow import fs

from tune_loggers.storage.location import Location, locate, printable
from tune_loggers.storage.paths import local_path
from tune_loggers.storage.pieces import whole_files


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
    tree = _local_tree(local_path(path).replace(os.sep, "/")) if location is None else _remote_tree(location)
    if tree is None:
        raise FileNotFoundError(f"{printable(path)} does not exist.")
    return tree


def _stamp(info: Any) -> Stamp:
    return Stamp(info.size, info.mtime_ns or 0)


def _around_file(location: Location | None, path: str, stamp: Stamp | None) -> Tree:
    directory, name = posixpath.split(path)
    folder = Folder(location, directory, {name: stamp})
    with suppress(OSError):  # One may be allowed to read a file, and not to list its directory.
        folder.list_again()
    return Tree(directory, {directory: folder}, name)


def _remote_tree(location: Location) -> Tree | None:
    root = location.path
    with location.reaching() as filesystem:
        own = filesystem.get_file_info(root)
        if own.type == fs.FileType.NotFound:
            return None
        infos = [] if own.is_file else filesystem.get_file_info(fs.FileSelector(root, recursive=True))
    if own.is_file:
        return _around_file(location.parent, root, _stamp(own))
    stamps: dict[str, dict[str, Stamp | None]] = defaultdict(dict)
    for info in infos:
        if info.is_file:
            directory, name = posixpath.split(info.path)
            stamps[directory][name] = _stamp(info)
    return Tree(root, {path: Folder(replace(location, path=path), path, own) for path, own in stamps.items()})


def _local_tree(root: str) -> Tree | None:
    if not os.path.isdir(root):
        return _around_file(None, root, None) if os.path.isfile(root) else None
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
    return Tree(root, folders)
