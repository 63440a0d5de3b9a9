"""File operations that leave whole records or nothing."""

from __future__ import annotations

import errno
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

StrPath = str | os.PathLike[str]

_BINARY: int = getattr(os, "O_BINARY", 0)
_APPEND = os.O_RDWR | os.O_APPEND | _BINARY
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_CLOUD_PATH = re.compile(r"(s3a?|gc?s|hdfs|abfss?|az|https?|file):[/\\]")  # Path() folds the "//"
_NOT_IN_NAMES = re.compile(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


class FileChangedError(OSError):
    """The file is not as its writer left it."""


class ShortWriteError(OSError):
    """Part of the data was written, and then taken back if that was possible."""


def is_uri(path: StrPath) -> bool:
    return bool(_URI.match(os.fspath(path)))


def local_path(path: StrPath) -> str:
    """An absolute path with ``~`` expanded, which a later ``chdir`` cannot move."""
    text = os.fspath(path)
    if is_uri(text) or _CLOUD_PATH.match(text):
        raise ValueError(
            f"{text!r} is a URI, but a local folder is needed here. Write to a local folder and copy it, "
            "or let Tune upload a sweep: RunConfig(storage_path=<URI>, callbacks=logger_callbacks())."
        )
    return os.path.abspath(os.path.expanduser(text))


def safe_name(text: str) -> str:
    """Text as one path component that is valid everywhere and leads nowhere else.

    >>> safe_name("ALE/Pong-v5"), safe_name(".."), safe_name("../x")
    ('ALE_Pong-v5', '__', '.._x')
    """
    # TensorBoard takes anything with "tfevents" in its name for an event file.
    name = _NOT_IN_NAMES.sub("_", text).replace("tfevents", "tf_events")
    if not name.strip(". "):
        return "_" * max(len(name), 1)
    if len(name.encode()) > 180:
        import zlib

        name = f"{name.encode()[:170].decode(errors='ignore')}_{zlib.crc32(name.encode()):08x}"
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name


def distinct_name(text: str) -> str:
    """Like `safe_name`, but different texts stay different.

    >>> distinct_name("p<0.5"), distinct_name("p>0.5"), distinct_name("..")
    ('p%3C0.5', 'p%3E0.5', '%2E%2E')
    """
    unsafe = _NOT_IN_NAMES if text.strip(". ") else re.compile(".")
    return safe_name(unsafe.sub(lambda found: f"%{ord(found[0]):02X}", text))


def unique_stamp(random_bytes: int = 2) -> str:
    """The end of a new directory's name: the time, so that names sort, and a random part."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(random_bytes).hex()}"


def append(path: str, data: bytes, size: int, head: bytes = b"") -> int:
    """Add all of ``data``, or none, to a file of ``size`` bytes that starts with ``head``.

    Returns the new size. The file is opened for each write, so that a live trial holds no
    descriptor, and a deleted or replaced file is noticed.
    """
    descriptor = os.open(path, _APPEND)
    try:
        if (head and os.read(descriptor, len(head)) != head) or os.lseek(descriptor, 0, os.SEEK_END) != size:
            raise FileChangedError(f"{path} was changed by another program")
        written = os.write(descriptor, data)
        if written != len(data):
            _finish_write(descriptor, memoryview(data)[written:], size)
    finally:
        os.close(descriptor)
    return size + len(data)


def _finish_write(descriptor: int, rest: memoryview, size_before: int) -> None:
    try:
        while rest:
            written = os.write(descriptor, rest)
            if not written:
                raise OSError(errno.EIO, "nothing was written")
            rest = rest[written:]
    except OSError as error:
        with suppress(OSError):  # If this fails too, the next append sees the wrong size.
            os.ftruncate(descriptor, size_before)
        raise ShortWriteError(*error.args) from error


def create(path: str, data: bytes) -> int:
    """Make a new file with all of ``data``, or no file. Returns its size."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
    try:
        return append(path, data, 0)
    except OSError:
        with suppress(OSError):
            os.remove(path)
        raise


@contextmanager
def replacing(path: str, temporary: str, *, durable: bool = False) -> Iterator[str]:
    """Yield ``temporary`` to be written, then move it to ``path`` in one step."""
    try:
        yield temporary
        if durable:
            sync(temporary)
        with suppress(OSError):
            os.chmod(temporary, os.stat(path).st_mode & 0o777)
        os.replace(temporary, path)
    except BaseException:
        with suppress(OSError):
            os.remove(temporary)
        raise


def sync(path: str) -> None:
    """Bring a file, and its entry in its folder, to the disk. A missing file has nothing to bring."""
    with suppress(FileNotFoundError), _opened(path, os.O_RDWR) as descriptor:
        os.fsync(descriptor)
    with suppress(OSError), _opened(os.path.dirname(path), os.O_RDONLY) as descriptor:  # not on Windows
        os.fsync(descriptor)


@contextmanager
def folder_lock(path: str) -> Iterator[None]:
    """Take turns with forked relatives. Where a folder cannot be locked, go on without."""
    descriptor = None
    if sys.platform != "win32":
        import fcntl

        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        if sys.platform != "win32" and descriptor is not None:
            with suppress(OSError):  # Closing alone would leave it locked if another thread has forked.
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
