"""Append tensors to a store: those of a `TensorWriter`, and the large arrays of results."""

from __future__ import annotations

import os
import time
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.pictures import Picture
from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.core.values import SINGLE_TYPES, SMALL_ELEMENTS, count_elements
from tune_loggers.formats.tensors.records import (
    DATA,
    FOLDER,
    INDEX,
    VERSION,
    Entry,
    Mode,
    compressed,
    data_record,
    describe_dtype,
    index_record,
    new_key,
    opening_record,
    reference_to,
    to_values,
)
from tune_loggers.storage.append import RetryBuffer, RollingFile

_WORKER = "results"
_DTYPE_KINDS = {float: "f", int: "iu", bool: "b"}


class TensorFiles:
    """The files that one writer adds under ``logdir``. A failed write is held and retried. The caller has a lock."""

    def __init__(self, logdir: str, worker: str, problems: Problems, version: int) -> None:
        self._folder = os.path.join(logdir, FOLDER)
        self._data = RollingFile(self._next_path, partial(opening_record, worker, version))
        self.retries: RetryBuffer[tuple[Entry, bytes]] = RetryBuffer(self._folder, self._append, problems)

    def _next_path(self) -> str:
        return os.path.join(self._folder, f"{time.time_ns():020d}-{os.urandom(4).hex()}{DATA}")

    def write(self, entry: Entry, values: bytes) -> None:
        record = data_record(entry, values)
        self.retries.send((entry, record), len(record))

    def _append(self, item: tuple[Entry, bytes]) -> None:
        entry, record = item
        self._data.write(record)
        # A failure here loses nothing: readers fill any gap in the index from the data file.
        with ignoring(OSError), open(self._data.path.removesuffix(DATA) + INDEX, "ab") as index:
            index.write(index_record(entry, self._data.size - len(record), self._data.size))

    def sync(self) -> None:
        self.retries.retry()
        self._data.sync()

    def close(self) -> None:
        """A later write begins new files."""
        try:
            self.retries.close()
        finally:
            self._data.close()


class ResultArrays(TensorFiles):
    """Moves the large arrays of results into a store, and leaves references in their place."""

    def __init__(self, logdir: str, problems: Problems) -> None:
        super().__init__(logdir, _WORKER, problems, VERSION)

    def with_references(self, value: Any, name: str, step: int) -> Any:
        """A copy of a plain value, whose pictures and large arrays have been stored."""
        if type(value) in SINGLE_TYPES:
            return value
        is_picture = type(value[0] if type(value) is list and value else value) is Picture
        if (is_picture or count_elements(value) > SMALL_ELEMENTS) and (array := _as_array(value)) is not None:
            return self._store(array, name, step)
        if type(value) is list:
            return [self.with_references(item, f"{name}/{index}", step) for index, item in enumerate(value)]
        if type(value) is dict:
            return {key: self.with_references(item, f"{name}/{key}", step) for key, item in value.items()}
        return value

    def _store(self, array: NDArray[Any], name: str, step: int) -> str:
        key, dtype = new_key(), describe_dtype(array.dtype)
        values, codec = compressed(to_values(array))
        entry = Entry(name, Mode.GLOBAL.value, step, step, list(array.shape), dtype, time.time(), key, codec)
        self.write(entry, values)
        return reference_to(array, key)


def _as_array(value: Any) -> NDArray[Any] | None:
    """The value as one array, or None if that would change a number or its type."""
    if type(value) is Picture:
        value = value.pixels
    if type(value) is not list or not value:
        return value if isinstance(value, np.ndarray) else None
    kind, *other_kinds = set(map(type, value))
    if kind in _DTYPE_KINDS and not other_kinds:
        array = np.array(value)
        return array if array.dtype.kind in _DTYPE_KINDS[kind] else None
    parts: list[NDArray[Any]] = []
    for part in map(_as_array, value):
        if part is None or (parts and (part.shape, part.dtype) != (parts[0].shape, parts[0].dtype)):
            return None
        parts.append(part)
    return np.stack(parts)
