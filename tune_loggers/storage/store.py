"""The few operations that publishing needs of a file system, each leaving a whole file or the old one."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import IO, Any

from tune_loggers.storage import files
from tune_loggers.storage.location import Location

#: Gives a file's bytes in chunks, anew on each call.
Content = Callable[[], Iterable[bytes]]

TEMPORARY = ".upload.tmp"

# Here an object appears whole or not at all, and directories need not be made.
_OBJECT_STORES = {"s3", "s3a", "gcs", "gs", "abfs", "abfss", "az"}


class Store:
    """A stored directory. Names are relative to it, and every failure is an ``OSError``."""

    def __init__(self, location: Location) -> None:
        self.location = location
        filesystem = location.filesystem
        self.is_disk = filesystem.type_name == "local"
        while filesystem.type_name == "subtree":
            filesystem = filesystem.base_fs
        protocol = getattr(getattr(getattr(filesystem, "handler", None), "fs", None), "protocol", filesystem.type_name)
        self._is_bucket = not _OBJECT_STORES.isdisjoint([protocol] if isinstance(protocol, str) else protocol)

    def _path(self, name: str) -> str:
        return posixpath.join(self.location.path, name)

    def sizes(self, recursive: bool) -> dict[str, int]:
        from pyarrow.fs import FileSelector

        with self.location.reaching() as filesystem:
            infos = filesystem.get_file_info(FileSelector(self.location.path, True, recursive))
        root = self.location.path.strip("/")
        return {info.path.lstrip("/")[len(root) :].lstrip("/"): info.size for info in infos if info.is_file}

    def open(self, name: str) -> IO[bytes]:
        with self.location.reaching() as filesystem:
            stream: IO[bytes] = filesystem.open_input_stream(self._path(name), compression=None)
        return stream

    def put(self, name: str, content: Content) -> None:
        """Make a file, or replace it."""
        path = self._path(name)
        if self.is_disk:
            _put_on_disk(path, content)
            return
        target = path if self._is_bucket else posixpath.join(posixpath.dirname(path), TEMPORARY)
        with self.location.reaching() as filesystem:
            if not self._is_bucket:
                filesystem.create_dir(posixpath.dirname(path))
            chunks = iter(content())
            first = next(chunks, b"")  # before the stream opens, since pyarrow publishes it even after an error
            with filesystem.open_output_stream(target, compression=None) as stream:
                stream.write(first)
                for chunk in chunks:
                    stream.write(chunk)
            if target != path:
                filesystem.move(target, path)

    def append(self, name: str, size: int, content: Content) -> bool:
        """Add to a file that had ``size`` bytes. False if this store cannot. A failed try may be repeated."""
        if not self.is_disk:
            return False
        try:
            with open(self._path(name), "r+b", buffering=0) as stream:
                if stream.seek(0, os.SEEK_END) < size:
                    raise FileNotFoundError(f"{self._path(name)} has been cut short")
                stream.seek(size)
                _write_all(stream, content(), size)
        except OSError as error:
            if error.errno in files.REFUSALS:
                return False
            raise
        return True

    def sync(self, names: Iterable[str]) -> None:
        """Bring files to the disk. A bucket has them safe already."""
        for name in names if self.is_disk else ():
            with suppress(PermissionError):  # A mounted bucket does not let a file be opened again.
                files.sync(self._path(name))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self.location.reaching() as filesystem:
            filesystem.delete_file(self._path(name))

    def move(self, name: str, new_name: str) -> None:
        with self.location.reaching() as filesystem:
            if not self._is_bucket:
                filesystem.create_dir(posixpath.dirname(self._path(new_name)))
            filesystem.move(self._path(name), self._path(new_name))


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


def _put_on_disk(path: str, content: Content) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    try:
        with files.replacing(path, os.path.join(os.path.dirname(path), TEMPORARY)) as temporary:
            _write(temporary, content)
    except OSError as error:
        if error.errno not in files.REFUSALS:
            raise
        try:  # This is a mounted bucket, which cannot rename, but shows a file only once it is closed.
            _write(path, content)
        except PermissionError:
            os.remove(path)
            _write(path, content)


def _write(path: str, content: Content) -> None:
    with open(path, "wb") as stream:
        stream.writelines(content())


_checked: set[tuple[str, str | int]] = set()


def check_writable(location: Location) -> None:
    """Raise at once for a wrong bucket or a missing permission. Later trouble there is taken for an outage."""
    key = location.path, location.source if isinstance(location.source, str) else id(location.source)
    if key not in _checked:
        store, name = Store(location), f".probe-{os.urandom(4).hex()}.tmp"
        try:
            store.put(name, lambda: [b""])
            store.delete(name)
        except OSError as error:
            advice = "Check that it exists, and that you may write and delete there"
            raise OSError(f"Cannot write logs to {location}. {advice}. ({error})") from None
        _checked.add(key)
