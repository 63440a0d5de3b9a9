"""The tensor store's format, which ``docs/formats.md`` describes, and writing and reading its files."""

from __future__ import annotations

import enum
import io
import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.core.values import SINGLE_TYPES, SMALL_ELEMENTS, Picture, count_elements
from tune_loggers.formats.events.records import RecordScanner, frame
from tune_loggers.storage.append import RetryBuffer, RollingFile

FOLDER = "tensors"
DATA, INDEX = ".data", ".index"
FORMAT = "tune_loggers.tensors"
#: Version 2 adds ``key`` and ``codec`` to an entry. `TensorWriter` needs neither, and writes version 1.
VERSION = 2
MAX_TENSOR_BYTES = 2**32 - 2**20  # Readers find records again after damage by their length's zero bytes.
#: The dtype of an array of ``bytes`` objects, which is what TensorFlow makes of a string tensor.
BYTES = "bytes"

_REFERENCE = re.compile(r"<array \w+ [\dx]+ ([0-9a-f]{20})>")
_WORKER = "results"
_DTYPE_KINDS = {float: "f", int: "iu", bool: "b"}


class Mode(enum.Enum):
    """The phase of a run that a tensor belongs to."""

    GLOBAL = "global"
    TRAIN = "train"
    EVAL = "eval"
    PREDICT = "predict"


def as_mode(mode: Any) -> Mode:
    try:
        return Mode(mode.lower() if isinstance(mode, str) else mode)
    except ValueError:
        choices = ", ".join(f"Mode.{choice.name}" for choice in Mode)
        raise ValueError(f"{mode!r} is not a mode; use one of {choices}.") from None


class TensorEntry(NamedTuple):
    """What a record says about its tensor. ``dtype`` is None for a shape without values."""

    name: str
    mode: str
    step: int
    mode_step: int
    shape: list[int | None]
    dtype: Any
    time: float
    #: What a result's reference to this tensor names it by.
    key: str = ""
    #: How the values are compressed, if they are.
    codec: str = ""

    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value or name not in self._field_defaults}


def split_data(payload: bytes) -> tuple[TensorEntry, memoryview]:
    line_end = payload.index(b"\n")
    return TensorEntry(**json.loads(payload[:line_end])), memoryview(payload)[line_end + 1 :]


def _index_record(entry: TensorEntry, start: int, end: int) -> bytes:
    return frame(json.dumps({"start": start, "end": end, **entry.fields()}).encode())


def _split_index(payload: bytes) -> tuple[TensorEntry, int, int]:
    fields = json.loads(payload)
    start, end = fields.pop("start"), fields.pop("end")
    return TensorEntry(**fields), start, end


def describe_dtype(dtype: np.dtype[Any]) -> Any:
    """A dtype as in a ``.npy`` header, or by name for the types of ``ml_dtypes``, such as bfloat16."""
    if dtype.hasobject:
        return BYTES
    if dtype.type.__module__.startswith("ml_dtypes"):
        return {"ml_dtypes": dtype.name}
    return np.lib.format.dtype_to_descr(dtype)


def can_hold(array: NDArray[Any]) -> bool:
    return not array.dtype.hasobject or all(type(item) is bytes for item in array.flat)


def to_values(array: NDArray[Any]) -> bytes:
    if not array.dtype.hasobject:
        return array.tobytes()
    ends = np.cumsum([len(item) for item in array.flat], dtype="<u8")
    return b"".join([ends.tobytes(), *array.flat])


def compressed(values: bytes) -> tuple[bytes, str]:
    """The values and their codec. Frames mostly shrink many times over, and zstd is quick even where they do not."""
    import pyarrow

    packed = pyarrow.compress(values, "zstd", asbytes=True)
    return (packed, "zstd") if len(packed) < len(values) else (values, "")


def to_array(entry: TensorEntry, values: memoryview) -> NDArray[Any]:
    shape = [size or 0 for size in entry.shape]
    if entry.dtype == BYTES:
        ends = np.frombuffer(values, "<u8", math.prod(shape))
        items = values[ends.nbytes :]
        return np.array([bytes(items[a:b]) for a, b in pairwise([0, *ends.tolist()])], object).reshape(shape)
    if isinstance(entry.dtype, dict):
        import ml_dtypes

        dtype = np.dtype(getattr(ml_dtypes, entry.dtype["ml_dtypes"]))
    else:
        dtype = np.lib.format.descr_to_dtype(_with_tuples(entry.dtype))
    if entry.codec:
        import pyarrow

        values = memoryview(pyarrow.decompress(values, math.prod(shape) * dtype.itemsize, entry.codec))
    # frombuffer refuses object arrays, so no file can make it follow a pointer.
    array: NDArray[Any] = np.frombuffer(bytearray(values), dtype) if len(values) else np.empty(0, dtype)
    return array.reshape(shape)


def _with_tuples(description: Any) -> Any:
    """Turn a structured dtype's fields back into tuples, which JSON stored as lists."""
    if isinstance(description, str):
        return description
    return [
        (name if isinstance(name, str) else tuple(name), _with_tuples(kind), *map(tuple, shape))
        for name, kind, *shape in description
    ]


def key_of(reference: Any) -> str:
    """The key in a reference.

    >>> key_of("<array uint8 64x64x3 0123456789abcdef0123>")
    '0123456789abcdef0123'
    """
    if isinstance(reference, str) and (found := _REFERENCE.fullmatch(reference)):
        return found[1]
    raise ValueError(f"{reference!r:.80} is not a reference such as '<array uint8 64x64x3 ...>'.")


class TensorFiles:
    """The files that one writer adds under ``logdir``. A failed write is held and retried. The caller has a lock."""

    def __init__(self, logdir: str, worker: str, problems: Problems, version: int) -> None:
        self._folder = os.path.join(logdir, FOLDER)
        first_record = frame(json.dumps({"format": FORMAT, "version": version, "worker": worker}).encode())
        self._data = RollingFile(self._next_path, lambda: first_record)
        self._retries: RetryBuffer[tuple[TensorEntry, bytes]] = RetryBuffer(self._folder, self._append, problems)
        self.retry, self.sync = self._retries.retry, self._data.sync

    def _next_path(self) -> str:
        return os.path.join(self._folder, f"{time.time_ns():020d}-{os.urandom(4).hex()}{DATA}")

    def write(self, entry: TensorEntry, values: bytes) -> None:
        """The record has the entry as a line of JSON, then the values."""
        record = frame(json.dumps(entry.fields()).encode() + b"\n" + values)
        self._retries.send((entry, record), len(record))

    def _append(self, item: tuple[TensorEntry, bytes]) -> None:
        entry, record = item
        self._data.write(record)
        # A failure here loses nothing: readers fill any gap in the index from the data file.
        with ignoring(OSError), open(self._data.path.removesuffix(DATA) + INDEX, "ab") as index:
            index.write(_index_record(entry, self._data.size - len(record), self._data.size))

    def close(self) -> None:
        """Close the files. A later write begins new ones."""
        try:
            self._retries.close()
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
        key = os.urandom(10).hex()  # Random, so that no restore, replay or other writer needs to know which are taken.
        dtype = describe_dtype(array.dtype)
        values, codec = compressed(to_values(array))
        entry = TensorEntry(name, Mode.GLOBAL.value, step, step, list(array.shape), dtype, time.time(), key, codec)
        self.write(entry, values)
        return f"<array {array.dtype.name} {'x'.join(map(str, array.shape))} {key}>"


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


class StoredTensor(NamedTuple):
    """Where a tensor's record is."""

    entry: TensorEntry
    file: Any
    start: int
    end: int


class IndexedFile:
    """One data file with its index, and how far each has been read. `TensorReader` provides the two files."""

    def __init__(self, data: Any, index: Any, problems: Problems) -> None:
        self.worker: str | None = None
        self._data = data
        self._index = index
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
            records = b"".join(_index_record(tensor.entry, tensor.start, tensor.end) for tensor in rest)
            with suppress(OSError):  # The store may be read-only, or its writer may have been quicker.
                self._index.create_if_local(records)
        return tensors + rest

    def _read_opening(self, size: int) -> bool:
        scanner = RecordScanner(self._data, size)
        payload = next(iter(scanner), None)
        if payload is None or scanner.start:
            if scanner.damaged:
                self.worker = "unknown"
                self._problems.report(f"The start of {self._data.path} is damaged, so its worker is {self.worker!r}.")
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
            new = self._index.between(self._index_read, self._index.size())
        scanner = RecordScanner(io.BytesIO(new), len(new))
        for payload in scanner:
            entry, start, end = _split_index(payload)
            yield StoredTensor(entry, self._data, start, end), self._index_read + scanner.end

    def _scanned(self, start: int, until: int) -> tuple[list[StoredTensor], int]:
        """The records between two offsets, which the index lacks, and where the last of them ends."""
        scanner = RecordScanner(self._data, until, start, trust_lengths=True)
        tensors = [StoredTensor(split_data(p)[0], self._data, scanner.start, scanner.end) for p in scanner]
        if scanner.damaged:
            self._problems.report(f"{self._data.path} is damaged; the tensors at the damage are left out.")
        return tensors, scanner.end
