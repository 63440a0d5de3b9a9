"""The few operations that uploading needs of a file system, each leaving a whole file or the old one."""

from __future__ import annotations

import copy
import errno
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import IO, TYPE_CHECKING, Any

from tune_loggers.core.names import is_of_this_run
from tune_loggers.core.problems import Problems
from tune_loggers.storage.append import AppendFile
from tune_loggers.storage.directory import make_writable, remove_quietly, replace_file, sync_file
from tune_loggers.storage.location import Location, is_uri, locate

if TYPE_CHECKING:
    from tune_loggers.storage.local_copy import NameFilter
    from tune_loggers.storage.uploaded import UploadedDirectory

#: Gives a file's bytes in chunks, anew on each call.
Chunks = Callable[[], Iterable[bytes]]

TEMPORARY = ".upload.tmp"

# In these buckets an object appears whole or not at all, and directories need not be made.
_BUCKETS = {"s3", "s3a", "gcs", "gs"}
# Azure needs no directories either, but it empties a blob as soon as that is opened for writing.
_AZURE = {"abfs", "abfss", "az"}

_MOUNTS_FILE = "/proc/self/mounts"
# These upload the whole object at each close, if they can append at all. On GKE, gcsfuse has the plain type "fuse".
_BUCKET_MOUNTS = re.compile(r"gcsfuse|s3fs|blobfuse|rclone|goofys|mountpoint-s3| fuse$")
#: How mounts of buckets refuse what they cannot do.
_REFUSALS = {
    *(errno.EPERM, errno.EACCES, errno.EBADF, errno.EEXIST),
    *(errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL),
}


class Store:
    """A stored directory. Names are relative to it, and every failure is an ``OSError``."""

    def __init__(self, location: Location) -> None:
        self.location = location
        self._is_local = location.filesystem.type_name == "local"
        self._is_azure = not _AZURE.isdisjoint(location.protocols)
        self._is_bucket = self._is_azure or not _BUCKETS.isdisjoint(location.protocols)
        #: Whether files can be appended to.
        self.is_disk = self._is_local and can_append(location.parent.path)
        #: Whether a kill during `put` is sure to leave the old file or the new. A mounted bucket may be left neither.
        self.replaces_whole = not self._is_local

    def below(self, folder: str) -> Store:
        """The store of a subdirectory, or this one if ``folder`` is empty."""
        if not folder:
            return self
        store = copy.copy(self)
        store.location = self.location / folder
        return store

    def _path(self, name: str) -> str:
        return posixpath.join(self.location.path, name)

    def sizes(self, recursive: bool) -> dict[str, int]:
        try:
            infos = self.location.entries(recursive)
        except FileNotFoundError:
            return {}
        root = self.location.path.strip("/")
        return {info.path.lstrip("/")[len(root) :].lstrip("/"): info.size for info in infos if info.is_file}

    def open(self, name: str) -> IO[bytes]:
        with self.location.reaching() as filesystem:
            stream: IO[bytes] = filesystem.open_input_stream(self._path(name), compression=None)
        return stream

    def put(self, name: str, content: Chunks) -> None:
        """Make a file, or replace it."""
        path = self._path(name)
        if self._is_local:
            self._put_local(path, content)
            return
        is_atomic = self._is_bucket and not self._is_azure
        target = path if is_atomic else posixpath.join(posixpath.dirname(path), TEMPORARY)
        with self.location.reaching() as filesystem:
            if not self._is_bucket:
                filesystem.create_dir(posixpath.dirname(path))
            chunks = iter(content())
            first = next(chunks, b"")  # before the stream opens, since pyarrow stores it even after an error
            with filesystem.open_output_stream(target, compression=None) as stream:
                stream.write(first)
                for chunk in chunks:
                    stream.write(chunk)
            if not is_atomic:
                self._rename(filesystem, target, path)

    def _put_local(self, path: str, content: Chunks) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        try:
            replace_file(path, os.path.join(os.path.dirname(path), TEMPORARY), content())
        except OSError as error:
            # On a disk, EACCES is temporary: Windows gives it while another program has the file open.
            if error.errno not in _REFUSALS or (self.is_disk and error.errno == errno.EACCES):
                raise
            try:  # This is a mounted bucket, which cannot rename, but shows a file only once it is closed.
                _write(path, content)
            except OSError as refusal:
                if refusal.errno not in _REFUSALS:
                    raise
                os.remove(path)
                _write(path, content)

    def _rename(self, filesystem: Any, path: str, new_path: str) -> None:
        if self._is_azure:  # Only some accounts can move a blob.
            filesystem.copy_file(path, new_path)
            filesystem.delete_file(path)
        else:
            filesystem.move(path, new_path)

    def append(self, name: str, size: int, content: Chunks) -> bool:
        """Add to a file on a disk that had ``size`` bytes. False if that is refused. A failed try may be repeated."""
        try:
            with open(self._path(name), "r+b", buffering=0) as stream:
                if stream.seek(0, os.SEEK_END) < size:
                    raise FileNotFoundError(f"{self._path(name)} has been cut short")
                stream.seek(size)
                _write_all(stream, content(), size)
        except OSError as error:
            if error.errno in _REFUSALS:
                return False
            raise
        return True

    def sync(self, names: Iterable[str]) -> None:
        """Call ``fsync`` on the files. A bucket needs none."""
        for name in names if self.is_disk else ():
            with suppress(PermissionError):  # A mounted bucket does not let a file be opened again.
                sync_file(self._path(name))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self.location.reaching() as filesystem:
            filesystem.delete_file(self._path(name))

    def move(self, name: str, new_name: str) -> None:
        with self.location.reaching() as filesystem:
            if not self._is_bucket:
                filesystem.create_dir(posixpath.dirname(self._path(new_name)))
            self._rename(filesystem, self._path(name), self._path(new_name))


def _write_all(stream: Any, chunks: Iterable[bytes], size_before: int) -> None:
    try:
        for chunk in chunks:
            rest = memoryview(chunk)
            while rest:
                rest = rest[stream.write(rest) :]
    except OSError:
        with suppress(OSError):  # A full disk must not leave half a record.
            stream.truncate(size_before)
        raise


def _write(path: str, content: Chunks) -> None:
    with open(path, "wb") as stream:
        stream.writelines(content())


@lru_cache(maxsize=64)
def can_append(directory: str) -> bool:
    """False on a mounted bucket, whose files cannot be appended to, or only by uploading all of them again."""
    if _BUCKET_MOUNTS.search(_kind_of_mount(directory)):
        return False
    probe = os.path.join(directory, _probe_name())
    try:
        _write(probe, lambda: [b"x"])
    except OSError:
        return True  # Logging meets the same error, and reports it.
    try:
        AppendFile(probe, 1).append(b"x")
    except OSError as error:
        return error.errno not in _REFUSALS
    finally:
        remove_quietly(probe)
    return True


def _kind_of_mount(directory: str) -> str:
    """The source and type of the FUSE mount that holds a directory, where Linux tells them."""
    kinds, path = {}, os.path.realpath(directory) + "/"
    with suppress(OSError), open(_MOUNTS_FILE, errors="surrogateescape") as mounts:
        for source, point, kind, *_ in map(str.split, mounts):
            if path.startswith(point.replace("\\040", " ").rstrip("/") + "/"):
                kinds[point] = f"{source} {kind}" if kind.startswith("fuse") else ""
    return kinds[max(kinds, key=len)] if kinds else ""


def _probe_name() -> str:
    return f".probe-{os.urandom(4).hex()}.tmp"


_checked: set[tuple[str, str | int]] = set()


def check_writable(location: Location) -> None:
    """Raise at once for a wrong bucket or a missing permission. Later trouble there is taken for an outage."""
    key = location.path, location.source if isinstance(location.source, str) else id(location.source)
    if key not in _checked:
        store, name = Store(location), _probe_name()
        try:
            store.put(name, lambda: [b""])
        except OSError as error:
            advice = "Check that it exists, and that you may write there"
            raise OSError(f"Cannot write logs to {location}. {advice}. ({error})") from None
        with suppress(OSError):  # Logging works without permission to delete, and warns when it needs that.
            store.delete(name)
        _checked.add(key)


def checked_destination(path: str, filesystem: Any) -> Location | None:
    """Where to upload to, or None for a local directory that can be written in place. Raises if neither works."""
    if filesystem is None and not is_uri(path):
        make_writable(path)
        if can_append(path):
            return None
        from pyarrow.fs import LocalFileSystem

        filesystem = LocalFileSystem()
    location = locate(path, filesystem)
    assert location is not None
    check_writable(location)
    return location


def open_uploaded(
    location: Location, problems: Problems, upload_every: float, wanted: NameFilter | None
) -> UploadedDirectory:
    """A local copy of a stored directory, with the ``wanted`` files. None means it is new, so nothing is fetched."""
    from tune_loggers.storage.uploaded import UploadedDirectory

    directory = UploadedDirectory(location, problems, upload_every, wanted or is_of_this_run)
    try:
        return directory.open(is_new=wanted is None)
    except OSError as error:
        raise OSError(f"Cannot fetch the run in {location} to continue it: {error}") from None
