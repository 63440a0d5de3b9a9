"""Look at what lies beside the logs, such as checkpoints and Ray's own files, on any file system."""

from __future__ import annotations

import os
import posixpath
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pyarrow import ArrowException, fs

from tune_loggers.core.values import valid_text
from tune_loggers.reading.runs import StoredRun


@dataclass(frozen=True)
class StoredPath:
    """A directory. One that is missing or out of bounds is taken to be empty."""

    path: str
    #: None for local files.
    filesystem: Any = field(compare=False, repr=False)

    @classmethod
    def of(cls, run: StoredRun) -> StoredPath:
        return cls(run.directory, run.filesystem)

    def __truediv__(self, path: str) -> StoredPath:
        return StoredPath(posixpath.normpath(posixpath.join(self.path, path)), self.filesystem)

    def __str__(self) -> str:
        """As Ray takes it: a path, or a URI for the kinds of bucket that have one."""
        scheme = {"s3": "s3://", "gcs": "gs://", "abfs": "abfs://", "hdfs": "hdfs://"}
        return scheme.get(getattr(self.filesystem, "type_name", ""), "") + valid_text(self.path)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def parent(self) -> StoredPath:
        return StoredPath(posixpath.dirname(self.path), self.filesystem)

    def names(self) -> list[str]:
        with suppress(OSError, ValueError, ArrowException):
            if self.filesystem is None:
                return os.listdir(self.path)
            return [info.base_name for info in self.filesystem.get_file_info(fs.FileSelector(self.path))]
        return []

    def stamp(self, name: str) -> tuple[float, int]:
        """When a file last changed, and its size."""
        path = posixpath.join(self.path, name)
        with suppress(OSError, ValueError, ArrowException):
            if self.filesystem is None:
                found = os.stat(path)
                return found.st_mtime, found.st_size
            info = self.filesystem.get_file_info(path)
            return (info.mtime_ns or 0) / 1e9, info.size or 0
        return 0, 0

    def read(self, name: str) -> bytes:
        """Nothing, if the file cannot be read."""
        path = posixpath.join(self.path, name)
        with suppress(OSError, ValueError, ArrowException):
            if self.filesystem is None:
                with open(path, "rb") as file:
                    return file.read()
            with self.filesystem.open_input_stream(path, compression=None) as stream:
                return bytes(stream.read())
        return b""
