"""A directory on any file system, and its files as they were when it was listed."""

from __future__ import annotations

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

from tune_loggers.core.names import is_ours
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import valid_text
from tune_loggers.storage.location import Location, StrPath, local_path, locate
from tune_loggers.storage.pieces import Stamp, bytes_between, stamp_of, start_of, whole_files

#: How often to list a directory again for one read. The writer may merge a file's pieces after any listing.
MAX_LISTINGS = 5


@dataclass(unsafe_hash=True)
class StoredPath:
    """A path, with the names of its files once `list_again` has been called. Two are equal if their paths are."""

    path: str
    #: A file system, or a URI that names one. None for local files, since pyarrow cannot name all of those.
    source: Any = field(default=None, compare=False, repr=False)
    #: Whether ``str`` masks a credential in the path. Tune names a trial's directory by the values that were searched.
    mask_secrets: bool = field(default=False, compare=False, repr=False)
    #: By file name. A bucket's listing has the stamps; those of local files are None until they are asked for.
    stamps: dict[str, Stamp | None] = field(default_factory=dict, init=False, compare=False, repr=False)
    #: The name of each file, with those of its further pieces; see `storage.pieces`.
    pieces: dict[str, list[str]] = field(default_factory=dict, init=False, compare=False, repr=False)
    #: The names of the directories in it, and whether each is a link.
    directories: dict[str, bool] = field(default_factory=dict, init=False, compare=False, repr=False)
    #: The names of the links in it that lead nowhere. They count as files.
    dangling: list[str] = field(default_factory=list, init=False, compare=False, repr=False)
    #: Why a search could not list it.
    error: Exception | None = field(default=None, init=False, compare=False, repr=False)

    @classmethod
    def given(cls, path: StrPath, filesystem: Any = None, mask_secrets: bool = False) -> StoredPath:
        """A user's local path, URI, or path on ``filesystem``."""
        location = locate(path, filesystem)
        if location and location.filesystem.type_name != "local":
            return cls(location.path, location.source, mask_secrets)
        return cls(local_path(location.path if location else path).replace(os.sep, "/"), None, mask_secrets)

    def __truediv__(self, path: str) -> StoredPath:
        return StoredPath(posixpath.normpath(posixpath.join(self.path, path)), self.source, self.mask_secrets)

    def __str__(self) -> str:
        return self.masked(self.unmasked)

    @property
    def unmasked(self) -> str:
        """The path or URI to open."""
        return valid_text(str(self.location or self.path))

    def masked(self, path: str) -> str:
        """This path, or a part of it, as it may be shown."""
        return "/".join(map(Secrets(self.mask_secrets).masked_text, path.split("/"))) if "=" in path else path

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> StoredPath:
        return StoredPath(posixpath.dirname(self.path), self.source, self.mask_secrets)

    @property
    def location(self) -> Location | None:
        """None for local files."""
        return None if self.source is None else Location(self.path, self.source)

    @property
    def filesystem(self) -> Any:
        """None for local files."""
        return self.location and self.location.filesystem

    def list_again(self) -> None:
        """List the directory. Raises ``OSError`` if it is missing or may not be read."""
        if self.location:
            self.set_listing(self.location.entries())
            return
        stamps: dict[str, Stamp | None] = {}
        directories, dangling = {}, []
        with os.scandir(self.path) as entries:
            for entry in filter(lambda entry: not is_clutter(entry.name), entries):
                try:
                    is_link = entry.is_symlink() and bool(entry.stat())
                except OSError as error:
                    if error.errno != errno.ELOOP or is_ours(entry.name):  # A link to itself can hide no trial.
                        stamps[entry.name] = None
                        dangling.append(entry.name)
                    continue
                if entry.is_dir():
                    directories[entry.name] = is_link
                else:
                    stamps[entry.name] = None
        self.stamps, self.pieces, self.directories = stamps, whole_files(stamps), directories
        self.dangling = dangling

    def set_listing(self, infos: list[Any]) -> None:
        """Take pyarrow's ``FileInfo`` of each entry."""
        infos = [info for info in infos if not is_clutter(info.base_name)]
        self.stamps = {info.base_name: Stamp(info.size, info.mtime_ns or 0) for info in infos if info.is_file}
        self.pieces = whole_files(self.stamps)
        self.directories = {info.base_name: False for info in infos if not info.is_file}

    def names(self) -> list[str]:
        """List it again, and return all that it holds. If it is missing or may not be read, it counts as empty."""
        with suppress(OSError, ValueError):
            self.list_again()
            return [*self.stamps, *self.directories]
        return []

    def has_file(self, name: str) -> bool:
        """Ask for one file without a listing, which one may not be allowed to make. If it exists, it can be read."""
        path = posixpath.join(self.path, name)
        if self.location:
            with self.location.reaching() as filesystem:
                info = filesystem.get_file_info(path)
            is_file, stamp = bool(info.is_file), Stamp(info.size, info.mtime_ns or 0)
        else:
            is_file, stamp = os.path.isfile(path), None
        if is_file:
            self.stamps[name] = stamp
            self.pieces.setdefault(name, [])
        return is_file

    def stamp(self, name: str) -> Stamp:
        stamp = self.stamps.get(name)
        if stamp is None:
            if self.location:
                raise FileNotFoundError(f"{self.location / name} does not exist")
            stamp = self.stamps[name] = stamp_of(os.stat(f"{self.path}/{name}"))
        return stamp

    def modified(self, name: str) -> float:
        """When a file last changed, in seconds since 1970; 0 if the file system does not say."""
        pieces = (name, *self.pieces.get(name, ()))
        modified = max(self.stamp(piece).modified_ns for piece in pieces) / 1e9
        if not modified and self.location:  # pyarrow drops the times that s3fs and some other fsspec classes list.
            with suppress(OSError), self.location.reaching() as filesystem:
                return float(filesystem.handler.fs.modified(f"{self.path}/{pieces[-1]}").timestamp())
        return modified

    def size(self, name: str) -> int:
        """The size of a file with all its pieces; 0 if it was not listed."""
        if name not in self.pieces:
            return 0
        return max([self.stamp(name).size, *(start_of(piece) + self.stamp(piece).size for piece in self.pieces[name])])

    def total_size(self) -> int | None:
        """The bytes of all files below it, checkpoints too. None if it cannot be listed."""
        with suppress(OSError):
            if self.location:
                return sum(info.size for info in self.location.entries(recursive=True) if info.is_file)
            total = 0
            for directory, _, names in os.walk(self.path):
                for name in names:
                    with suppress(OSError):  # A live sweep deletes checkpoints.
                        total += os.lstat(os.path.join(directory, name)).st_size
            return total
        return None

    def read(self, name: str) -> bytes:
        """The bytes of a file that is never in pieces, such as one of Ray's. Empty if it cannot be read."""
        with suppress(OSError, ValueError), self.open(name) as stream:
            return bytes(stream.read())
        return b""

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        """A stream that can seek."""
        path = posixpath.join(self.path, name)
        if self.location:
            with self.location.reaching() as filesystem, filesystem.open_input_file(path) as stream:
                yield stream
        else:
            with open(path, "rb", buffering=0) as stream:
                yield stream

    def blocks(self, name: str, block_bytes: int, position: int = 0, end: int = 2**63) -> Iterator[bytes]:
        """A file's bytes from ``position`` to ``end``, through its pieces. See `bytes_between`."""
        read = partial(self._blocks_of_piece, block_bytes, has_others=bool(self.pieces.get(name)))
        return bytes_between(name, self.pieces.get(name, ()), read, position, end)

    def _blocks_of_piece(
        self, block_bytes: int, piece: str, position: int, end: int, has_others: bool
    ) -> Iterator[bytes]:
        if has_others and self.stamp(piece).size <= position:  # In a bucket, opening it would be a request.
            return
        with self.open(piece) as stream:
            size = min(stream.seek(0, os.SEEK_END), end)
            stream.seek(min(position, size))
            while position < size and (block := stream.read(min(size - position, block_bytes))):
                position += len(block)
                yield block


def is_clutter(name: str) -> bool:
    """What macOS adds to a zip file or to another system's disk, and Jupyter beside a file that it has opened."""
    return name in ("__MACOSX", ".ipynb_checkpoints") or name.startswith("._")
