"""Find the tensors in one file of a store, also while it is being written."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.formats.tensors import records as tensor_format
from tune_loggers.formats.tensors.records import DATA, FORMAT, INDEX, VERSION, Entry
from tune_loggers.formats.tensors.stored_files import StoredFiles


class Place(NamedTuple):
    entry: Entry
    path: str
    start: int
    end: int


class Part:
    """One data file with its index, and how far each has been read."""

    def __init__(self, files: StoredFiles, path: str, problems: Problems) -> None:
        self.worker: str | None = None
        self._files = files
        self._data, self._index = path, path.removesuffix(DATA) + INDEX
        self._name = files.full_name(path)
        self._problems = problems
        self._data_read = self._index_read = 0

    def new_places(self) -> list[Place]:
        """The tensors since the last call. A call that raises skips none."""
        size = self._files.size(self._data)
        if size <= self._data_read or (self.worker is None and not self._read_opening(size)):
            return []
        places, data_read, index_read = [], self._data_read, self._index_read
        for place, index_end in self._indexed():
            if place.end > size:
                break
            index_read = index_end
            if place.start >= data_read:
                places += [*self._scanned(data_read, place.start)[0], place]
                data_read = place.end
        rest, self._data_read = self._scanned(data_read, size)
        self._index_read = index_read
        if rest and not self._files.size(self._index):
            records = b"".join(tensor_format.index_record(place.entry, place.start, place.end) for place in rest)
            with suppress(OSError):  # The store may be read-only, or its writer may have been quicker.
                self._files.create_if_local(self._index, records)
        return places + rest

    def _read_opening(self, size: int) -> bool:
        scanner = RecordScanner(self._files.open(self._data), size)
        payload = next(iter(scanner), None)
        if payload is None or scanner.start:
            if scanner.damaged:
                self._problems.report(f"The start of {self._name} is damaged, so its worker is given as 'unknown'.")
                self.worker = "unknown"
            return bool(scanner.damaged)
        opening = json.loads(payload)
        if opening.get("format") != FORMAT or opening["version"] > VERSION:
            raise ValueError(f"{self._name} is not of tensor format {VERSION} or older; upgrade tune_loggers.")
        self.worker, self._data_read = opening["worker"], scanner.end
        return True

    def _indexed(self) -> Iterator[tuple[Place, int]]:
        """Each new record of the index, and where it ends there."""
        new = b""
        with suppress(FileNotFoundError):
            new = self._files.read(self._index, self._index_read, self._files.size(self._index))
        scanner = RecordScanner(io.BytesIO(new), len(new))
        for payload in scanner:
            entry, start, end = tensor_format.split_index(payload)
            yield Place(entry, self._data, start, end), self._index_read + scanner.end

    def _scanned(self, start: int, until: int) -> tuple[list[Place], int]:
        """The records between two offsets, which the index lacks, and where the last of them ends."""
        scanner = RecordScanner(self._files.open(self._data), until, start, trust_lengths=True)
        places = [Place(tensor_format.split_data(p)[0], self._data, scanner.start, scanner.end) for p in scanner]
        if scanner.damaged:
            self._problems.report(f"{self._name} is damaged; the tensors at the damage are left out.")
        return places, scanner.end
