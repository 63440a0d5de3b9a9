"""Find the tensors in one file of a store, also while it is being written."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple, Protocol, cast

from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.formats.tensors import records as tensor_format
from tune_loggers.formats.tensors.records import FORMAT, VERSION, Entry


class GrowingFile(Protocol):
    """A file on a disk or in a bucket, which its writer may still be adding to."""

    #: Its whole path or URI, for messages.
    path: str

    def size(self) -> int:
        """0 if it does not exist."""

    def read(self, start: int, end: int) -> bytes:
        """The bytes between two offsets, or fewer if the file lacks some."""

    def create_if_local(self, data: bytes) -> None: ...


class StoredTensor(NamedTuple):
    """Where a tensor's record is."""

    entry: Entry
    file: GrowingFile
    start: int
    end: int


class IndexedFile:
    """One data file with its index, and how far each has been read."""

    def __init__(self, data: GrowingFile, index: GrowingFile, problems: Problems) -> None:
        self.worker: str | None = None
        self._data, self._index = data, index
        self._problems = problems
        self._data_read = self._index_read = 0

    def new_tensors(self) -> list[StoredTensor]:
        """The tensors since the last call. A call that raises skips none."""
        size = self._data.size()
        if size <= self._data_read or (self.worker is None and not self._read_opening(size)):
            return []
        tensors, data_read, index_read = [], self._data_read, self._index_read
        for tensor, index_end in self._indexed():
            if tensor.end > size:
                break
            index_read = index_end
            if tensor.start >= data_read:
                tensors += [*self._scanned(data_read, tensor.start)[0], tensor]
                data_read = tensor.end
        rest, self._data_read = self._scanned(data_read, size)
        self._index_read = index_read
        if rest and not self._index.size():
            records = b"".join(tensor_format.index_record(tensor.entry, tensor.start, tensor.end) for tensor in rest)
            with suppress(OSError):  # The store may be read-only, or its writer may have been quicker.
                self._index.create_if_local(records)
        return tensors + rest

    def _read_opening(self, size: int) -> bool:
        scanner = RecordScanner(cast("IO[bytes]", _Stream(self._data)), size)
        payload = next(iter(scanner), None)
        if payload is None or scanner.start:
            if scanner.damaged:
                self._problems.report(
                    f"The start of {self._data.path} is damaged, so its worker is given as 'unknown'."
                )
                self.worker = "unknown"
            return bool(scanner.damaged)
        opening = json.loads(payload)
        if opening.get("format") != FORMAT or opening["version"] > VERSION:
            raise ValueError(f"{self._data.path} is not of tensor format {VERSION} or older; upgrade tune_loggers.")
        self.worker, self._data_read = opening["worker"], scanner.end
        return True

    def _indexed(self) -> Iterator[tuple[StoredTensor, int]]:
        """Each new record of the index, and where it ends there."""
        new = b""
        with suppress(FileNotFoundError):
            new = self._index.read(self._index_read, self._index.size())
        scanner = RecordScanner(io.BytesIO(new), len(new))
        for payload in scanner:
            entry, start, end = tensor_format.split_index(payload)
            yield StoredTensor(entry, self._data, start, end), self._index_read + scanner.end

    def _scanned(self, start: int, until: int) -> tuple[list[StoredTensor], int]:
        """The records between two offsets, which the index lacks, and where the last of them ends."""
        scanner = RecordScanner(cast("IO[bytes]", _Stream(self._data)), until, start, trust_lengths=True)
        tensors = [
            StoredTensor(tensor_format.split_data(p)[0], self._data, scanner.start, scanner.end) for p in scanner
        ]
        if scanner.damaged:
            self._problems.report(f"{self._data.path} is damaged; the tensors at the damage are left out.")
        return tensors, scanner.end


class _Stream:
    """Enough of an open file for a `RecordScanner`."""

    def __init__(self, file: GrowingFile) -> None:
        self._file = file
        self._position = 0

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        data = self._file.read(self._position, min(self._position + count, self._file.size()))
        self._position += len(data)
        return data
