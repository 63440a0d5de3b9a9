"""Find the runs under a path."""

from __future__ import annotations

import os
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pyarrow import ArrowException, fs

from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import PROGRESS_FILE, RECORD_FILE, RESULT_FILE, is_event_file
from tune_loggers.core.problems import log
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.record import Record
from tune_loggers.storage.paths import StrPath, is_uri, local_path
from tune_loggers.storage.pieces import joined, whole_files

Paths = StrPath | Iterable[StrPath]

_Parsed = TypeVar("_Parsed")

_MAX_LISTINGS = 5


@dataclass(eq=False)
class StoredRun:
    """A directory with logs."""

    name: str
    filesystem: Any  # None for local files, since pyarrow cannot name all of those
    directory: str
    #: The name of each file, with those of its further pieces; see `storage.pieces`.
    pieces: dict[str, list[str]]
    under_pbt: bool
    #: The nearest run whose directory holds this one's, and the runs that this one is that to.
    parent: StoredRun | None = field(default=None, repr=False)
    children: list[StoredRun] = field(default_factory=list, repr=False)
    #: Kept once it is found, since a run may have thousands of children.
    config_for_children: dict[str, Any] | None = field(default=None, repr=False)

    @property
    def files(self) -> list[str]:
        return list(self.pieces)

    @cached_property
    def record(self) -> Record:
        """An empty one, if the run has none."""
        return (RECORD_FILE in self.files and self.parse(RECORD_FILE, lambda data, _: Record(data))) or Record()

    def path(self, name: str) -> str:
        return posixpath.join(self.directory, name)

    def modified(self, name: str) -> float:
        """When a file last changed, in seconds since 1970."""
        return float((self.filesystem or fs.LocalFileSystem()).get_file_info(self.path(name)).mtime_ns / 1e9)

    def is_small(self, name: str) -> bool:
        info = (self.filesystem or fs.LocalFileSystem()).get_file_info(self.path(name))
        return bool(info.is_file and info.size < 2**16)

    def read(self, name: str) -> bytes:
        """A whole file, also one that a live or killed run has stored in pieces."""
        for _ in range(_MAX_LISTINGS):
            with suppress(FileNotFoundError):
                return b"".join(joined(name, self.pieces.get(name, ()), self._open))
            self.pieces = whole_files(self._names_now())  # Some have been merged since they were listed.
        return b"".join(joined(name, self.pieces.get(name, ()), self._open))

    def _open(self, name: str) -> Any:
        if self.filesystem is None:
            return open(self.path(name), "rb")
        return self.filesystem.open_input_stream(self.path(name), compression=None)

    def _names_now(self) -> list[str]:
        if self.filesystem is None:
            return os.listdir(self.directory)
        return [info.base_name for info in self.filesystem.get_file_info(fs.FileSelector(self.directory))]

    def parse(self, name: str, reader: Callable[[bytes, Warn], _Parsed]) -> _Parsed | None:
        """What the reader makes of a file, or None, with a warning, if it cannot be read."""
        try:
            return reader(self.read(name), partial(self.warn, name))
        except (OSError, ValueError, RecursionError, ArrowException) as error:
            self.warn(name, f"cannot be read: {error}")
            return None

    def warn(self, name: str, problem: str) -> None:
        log.warning("%s %s.", self.path(name), problem)


def find_runs(paths: Paths) -> list[StoredRun]:
    """Each run once, named by its path below the one given, or below what all given paths share."""
    given = [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]
    if not given:
        raise ValueError("No path was given.")
    found: dict[tuple[str, str], StoredRun] = {}
    roots = []
    for path in given:
        filesystem, root, listing = _list(path)
        shown = path.partition("?")[0].rpartition("@")[2] if filesystem else path  # A URI may hold a secret.
        if listing is None:
            raise FileNotFoundError(f"{shown} does not exist.")
        directories = [d for d in sorted(listing) if _has_logs(listing[d]) and not _in_checkpoint(d, listing)]
        if not directories:
            raise FileNotFoundError(f"No {RESULT_FILE}, {PROGRESS_FILE} or event file was found under {shown}.")
        roots.append(posixpath.dirname(root) if root in directories else root)
        for directory in directories:
            under_pbt = _has_file(filesystem, listing, posixpath.dirname(directory), "pbt_global.txt")
            run = StoredRun("", filesystem, directory, whole_files(listing[directory]), under_pbt)
            found.setdefault((_kind(filesystem), directory), run)
    shared = posixpath.commonpath(["/" + root.lstrip("/") for root in roots])
    names: set[str] = set()
    for run in found.values():
        run.name = unused_name(valid_text(posixpath.relpath("/" + run.directory.lstrip("/"), shared)), names)
        names.add(run.name)
        above = (found.get((_kind(run.filesystem), str(path))) for path in PurePosixPath(run.directory).parents)
        run.parent = next(filter(None, above), None)
        if run.parent:
            run.parent.children.append(run)
    return list(found.values())


def _kind(filesystem: Any) -> str:
    return getattr(filesystem, "type_name", "")


def _has_file(filesystem: Any, listing: dict[str, list[str]], directory: str, name: str) -> bool:
    if directory in listing:
        return name in listing[directory]
    with suppress(OSError, ValueError):  # It is above the path that was given, and may be out of bounds.
        return bool((filesystem or fs.LocalFileSystem()).get_file_info(posixpath.join(directory, name)).is_file)
    return False


def _has_logs(names: Iterable[str]) -> bool:
    return any(name in (RESULT_FILE, PROGRESS_FILE, RECORD_FILE) or is_event_file(name) for name in names)


def _in_checkpoint(directory: str, listing: dict[str, list[str]]) -> bool:
    """A trial's checkpoints may hold copies of its logs."""
    trial, inside, _ = directory.rpartition("/checkpoint_")
    return bool(inside) and _has_logs(listing.get(trial, ()))


def _list(path: str) -> tuple[Any, str, dict[str, list[str]] | None]:
    """The file system, the root, and the file names in each directory, if the path exists."""
    if not is_uri(path):
        root = local_path(path)
        if os.path.isfile(root):
            raise NotADirectoryError(f"{path} is a file; give the directory that holds it.")
        return None, root.replace(os.sep, "/"), _list_local(root) if os.path.isdir(root) else None
    filesystem, root = fs.FileSystem.from_uri(path)
    root = root.rstrip("/")
    if filesystem.get_file_info(root).type != fs.FileType.Directory:
        return filesystem, root, None
    listing = defaultdict(list)
    for info in filesystem.get_file_info(fs.FileSelector(root, recursive=True)):
        if info.is_file:
            listing[posixpath.dirname(info.path)].append(info.base_name)
    return filesystem, root, dict(listing)


def _list_local(root: str) -> dict[str, list[str]]:
    listing, visited = {}, set()
    for directory, folders, names in os.walk(root, onerror=lambda e: log.warning("%s", e), followlinks=True):
        real = os.path.realpath(directory)
        if real in visited:  # a link back into the tree
            folders.clear()
            continue
        visited.add(real)
        folders.sort(key=lambda name: (os.path.islink(os.path.join(directory, name)), name))
        listing[directory.replace(os.sep, "/")] = names
    return listing
