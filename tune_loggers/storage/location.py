"""Paths, URIs and directories on a ``pyarrow.fs`` file system, with names that are safe to use and to print."""

from __future__ import annotations

import os
import pickle
import posixpath
import re
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

from tune_loggers.core import processes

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
        name = f"{name.encode()[:170].decode(errors='ignore')}_{zlib.crc32(name.encode()):08x}"
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name


def distinct_name(text: str) -> str:
    """Like `safe_name`, but different texts stay different.

    >>> distinct_name("p<0.5"), distinct_name("p>0.5"), distinct_name("..")
    ('p%3C0.5', 'p%3E0.5', '%2E%2E')
    """
    unsafe = _NOT_IN_NAMES if text.strip(". ") else re.compile(".")
    return safe_name(unsafe.sub(lambda found: f"%{ord(found[0]):02X}", text))


def unique_suffix(random_bytes: int = 2) -> str:
    """The end of a new directory's name: the time, so that names sort, and a random part."""
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(random_bytes).hex()}"


_SECRET_IN_QUERY = re.compile(r"[?&][^=&]*(?:secret|key|token|sig|password)[^=&]*=([^&]+)", re.IGNORECASE)
# abfs://container@account.dfs.core.windows.net/path, or abfs://account.blob.core.windows.net/container/path
_AZURE_URI = re.compile(r"abfss?://(?:(?P<container>[^:@/]*)(?::[^@]*)?@[^/?]*|[^/?]*\.windows\.net)(?P<path>[^?]*)")
_SCHEMES = {"s3": "s3://", "gcs": "gs://", "abfs": "abfs://", "hdfs": "hdfs://"}
_GCS_RETRY_SECONDS = 15
_SERVER_SETTINGS = ("endpoint_override", "endpoint_url", "account_name", "host", "port", "path")


@dataclass(frozen=True)
class Location:
    """A directory on a ``pyarrow.fs`` file system. `locate` makes one from what a user gives."""

    path: str
    #: The file system that was given, or else the URI that names one. Either may hold a secret.
    source: Any = field(repr=False)

    @property
    def filesystem(self) -> Any:
        if isinstance(self.source, str):
            return _from_uri(self.source, processes.pid)[0]
        if self.source.type_name in ("s3", "gcs"):  # Tune gives each trial a copy, and they share one connection.
            return _from_pickle(pickle.dumps(self.source), processes.pid)
        return self.source

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def protocols(self) -> set[str]:
        """The names of its kind of file system, as pyarrow or fsspec has them."""
        filesystem = _innermost(self.filesystem)
        protocol = getattr(_fsspec_of(filesystem), "protocol", filesystem.type_name)
        return {protocol} if isinstance(protocol, str) else set(protocol)

    def __str__(self) -> str:
        """As TensorBoard and Ray take it: a URI for the kinds of bucket that have one, and otherwise the path."""
        protocols = () if self.filesystem.type_name == "subtree" else self.protocols
        return next((_SCHEMES[name] for name in protocols if name in _SCHEMES), "") + self.path

    @property
    def identity(self) -> str:
        """The same for the same stored directory, whatever the credentials, and different on another server."""
        return f"{_server_of(self.filesystem)}:{self.path}"

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path) or self.path)

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    def entries(self, recursive: bool = False) -> list[Any]:
        """pyarrow's ``FileInfo`` of what the directory holds now. Raises ``FileNotFoundError`` if there is none."""
        from pyarrow.fs import FileSelector

        with self.reaching() as filesystem:
            if hasattr(fsspec := _fsspec_of(filesystem), "invalidate_cache"):
                fsspec.invalidate_cache()
            return list(filesystem.get_file_info(FileSelector(self.path, recursive=recursive)))

    @contextmanager
    def reaching(self) -> Iterator[Any]:
        """Yield the file system. Whatever it raises becomes an ``OSError`` without secrets."""
        try:
            yield self.filesystem
        except Exception as error:
            if not isinstance(error, FileNotFoundError):
                _from_uri.cache_clear()  # A new connection picks up renewed credentials.
                _from_pickle.cache_clear()
            text = _without_secrets(str(error), self.source) if isinstance(self.source, str) else str(error)
            if isinstance(error, OSError) and text == str(error):
                raise
            raise OSError(f"{type(error).__name__}: {text}") from None


def _innermost(filesystem: Any) -> Any:
    return _innermost(filesystem.base_fs) if filesystem.type_name == "subtree" else filesystem


def _fsspec_of(filesystem: Any) -> Any:
    """The fsspec file system that pyarrow's wraps, or None."""
    return getattr(getattr(_innermost(filesystem), "handler", None), "fs", None)


def _settings_of(filesystem: Any) -> dict[str, Any]:
    """The arguments of one of pyarrow's own file systems, which show only in how it is pickled."""
    return next((part for part in filesystem.__reduce__()[1] if isinstance(part, dict)), {})


def _with_our_settings(filesystem: Any) -> Any:
    settings = _settings_of(filesystem)
    if filesystem.type_name == "s3":
        # Background writes would queue for pyarrow's eight threads. With a delayed open, which an older pyarrow lacks,
        # a small object takes one request instead of three.
        delayed = {"allow_delayed_open": True} if "allow_delayed_open" in settings else {}
        return type(filesystem)(**settings | delayed | {"background_writes": False})
    if filesystem.type_name == "gcs" and not settings["retry_time_limit"]:  # A failure would show after 15 minutes.
        return type(filesystem)(**settings | {"retry_time_limit": timedelta(seconds=_GCS_RETRY_SECONDS)})
    return filesystem


def _server_of(filesystem: Any) -> str:
    if filesystem.type_name == "subtree":
        return f"{_server_of(filesystem.base_fs)}:{filesystem.base_path}"
    if hasattr(filesystem, "handler"):
        settings = getattr(getattr(filesystem.handler, "fs", None), "storage_options", {})
        settings = {**settings, **settings.get("client_kwargs", {})}
    else:
        settings = _settings_of(filesystem)
    return str([filesystem.type_name, *(settings.get(name) for name in _SERVER_SETTINGS)])


def locate(path: StrPath, filesystem: Any = None) -> Location | None:
    """Where a URI points, or a path on a ``pyarrow.fs`` or fsspec file system. None for a plain local path."""
    text = os.fspath(path)
    if filesystem is None and not is_uri(text):
        return None
    if filesystem is None:
        return Location(_from_uri(text, processes.pid)[1].rstrip("/"), text)
    from pyarrow import fs

    if not isinstance(filesystem, fs.FileSystem):
        if not hasattr(filesystem, "_strip_protocol"):
            raise TypeError(f"'filesystem' must be one of pyarrow.fs or fsspec, not a {type(filesystem).__name__}.")
        text, filesystem = filesystem._strip_protocol(text), fs.PyFileSystem(fs.FSSpecHandler(filesystem))
    elif is_uri(text):
        text = _path_in(text)
    return Location(local_path(text) if filesystem.type_name == "local" else text.rstrip("/"), filesystem)


@lru_cache(maxsize=64)
def _from_uri(uri: str, pid: int) -> tuple[Any, str]:
    """The file system and the path. ``pid`` is in the cache key, since a forked child needs its own connection."""
    from pyarrow import fs

    try:
        filesystem, path = fs.FileSystem.from_uri(uri.replace(" ", "%20"))
    except (OSError, ValueError) as error:
        kind = OSError if isinstance(error, OSError) else ValueError
        reason = "it is not a valid URI" if "parse" in str(error) else _without_secrets(str(error), uri)
        raise kind(f"Cannot open {printable(uri)}: {reason}") from None
    return _with_our_settings(filesystem), path


@lru_cache(maxsize=64)
def _from_pickle(filesystem: bytes, pid: int) -> Any:
    return _with_our_settings(pickle.loads(filesystem))


def _path_in(uri: str) -> str:
    """The bucket and what follows it, without a user, a password or a query."""
    if azure := _AZURE_URI.match(uri):
        return f"{azure['container'] or ''}{azure['path']}".lstrip("/")
    return uri.partition("://")[2].rpartition("@")[2].partition("?")[0]


def printable(uri: str) -> str:
    """A path as it is, and a URI without its user, password and query.

    >>> printable("s3://key:se/cr?et@bucket/runs"), printable("s3://key:secret@bucket/runs?region=x")
    ('s3://...', 's3://bucket/runs')
    """
    if not is_uri(uri):
        return uri
    scheme, _, rest = uri.partition("://")
    return f"{scheme}://{'...' if '?' in rest.rpartition('@')[0] else _path_in(uri)}"


def _without_secrets(text: str, uri: str) -> str:
    for spelling in (uri, uri.replace(" ", "%20")):
        text = text.replace(spelling, printable(uri))
    password = uri.partition("://")[2].rpartition("@")[0].partition(":")[2]
    for secret in filter(None, [password, *_SECRET_IN_QUERY.findall(uri)]):
        text = text.replace(secret, "***").replace(unquote(secret), "***")
    return text
