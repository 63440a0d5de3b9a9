"""Paths and URIs, and users' text as a part of one."""

from __future__ import annotations

import os
import re
import time

StrPath = str | os.PathLike[str]

_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_CLOUD_PATH = re.compile(r"(s3a?|gc?s|hdfs|abfss?|az|https?|file):[/\\]")  # Path() folds the "//"
_NOT_IN_NAMES = re.compile(r'[\x00-\x1f<>:"/\\|?*\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)


def is_uri(path: StrPath) -> bool:
    return bool(_URI.match(os.fspath(path)))


def local_path(path: StrPath) -> str:
    """An absolute path with ``~`` expanded, which a later ``chdir`` cannot move."""
    text = os.fspath(path)
    if is_uri(text) or _CLOUD_PATH.match(text):
        raise ValueError(
            "A local folder is needed here, not a URI. To log to a bucket, give the URI as text, not as a Path, to "
            "tf2_logger_creator_factory, to a SummaryWriter, or to Tune as its storage_path."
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
