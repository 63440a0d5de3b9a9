"""Store full tensors."""

from __future__ import annotations

import operator
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core import forks
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import tensor_to_numpy, valid_text
from tune_loggers.formats.events.arrays import histogram_summary
from tune_loggers.formats.events.encode import summary_record
from tune_loggers.formats.tensors import records as tensor_format
from tune_loggers.formats.tensors.records import DATA, FOLDER, INDEX, Entry, Mode, as_mode
from tune_loggers.storage import files
from tune_loggers.storage.outbox import Outbox
from tune_loggers.storage.paths import StrPath, distinct_name, local_path
from tune_loggers.storage.rolling_file import RollingFile
from tune_loggers.writers.folder import EVENTS, Folder, Parcel

if TYPE_CHECKING:
    from typing_extensions import Self

MAX_TENSOR_BYTES = 2**32 - 2**20  # Readers find records again after damage by their length's zero bytes.


class TensorWriter:
    """Appends tensors to ``<logdir>/tensors/``, where `TensorReader` finds them.

    Each is with the operating system when its call returns. With ``histograms=True``, each also
    becomes a histogram in the TensorBoard run ``<logdir>/<worker>/<mode>``.
    """

    def __init__(self, logdir: StrPath, worker: str | int = "worker_0", *, histograms: bool = False) -> None:
        self.logdir = local_path(logdir)
        self.worker = str(worker)
        self._folder = os.path.join(self.logdir, FOLDER)
        files.make_writable(self._folder)
        self._histograms = histograms
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pid = forks.pid
        self._lock = threading.Lock()
        self._outbox: Outbox[tuple[Entry, bytes]] = Outbox(self._folder, self._deliver, Problems())
        self._events = Folder(self.logdir, "")
        self._data = RollingFile(self._next_path, partial(tensor_format.opening_record, self.worker))

    def _next_path(self) -> str:
        return os.path.join(self._folder, f"{time.time_ns():020d}-{os.urandom(4).hex()}{DATA}")

    def write_tensor(
        self, name: str, value: Any, step: int, mode: Mode = Mode.GLOBAL, mode_step: int | None = None
    ) -> None:
        """Store a numpy, torch or TensorFlow value. ``mode_step`` defaults to ``step``."""
        array = _exact_array(value)
        if not tensor_format.can_hold(array):
            raise TypeError(f"{name!r} holds Python objects, which cannot be stored; give it a numeric or text dtype.")
        _check_size(name, array.nbytes)  # before it is copied
        values = tensor_format.to_values(array)
        _check_size(name, len(values))
        entry = _entry(name, step, mode, mode_step, array.shape, tensor_format.describe_dtype(array.dtype))
        self._write(entry, values)
        if self._histograms and array.size and (array.dtype.kind in "biuf" or isinstance(entry.dtype, dict)):
            record = summary_record(entry.time, entry.mode_step, histogram_summary(valid_text(name), array))
            self._events.write([Parcel(EVENTS, f"{distinct_name(self.worker)}/{entry.mode}", record)])

    def write_shape(
        self, name: str, shape: Iterable[int | None], step: int, mode: Mode = Mode.GLOBAL, mode_step: int | None = None
    ) -> None:
        """Store a tensor's shape alone."""
        self._write(_entry(name, step, mode, mode_step, shape, None), b"")

    def _write(self, entry: Entry, values: bytes) -> None:
        record = tensor_format.data_record(entry, values)
        with self._own_lock():
            self._outbox.send((entry, record), len(record))

    def _own_lock(self) -> threading.Lock:
        if self._pid != forks.pid:
            self._start_afresh()
        return self._lock

    def _deliver(self, item: tuple[Entry, bytes]) -> None:
        entry, record = item
        self._data.write(record)
        # The data is what counts: readers fill any gap in the index from it.
        with suppress(OSError), open(self._data.path.removesuffix(DATA) + INDEX, "ab") as index:
            index.write(tensor_format.index_record(entry, self._data.size - len(record), self._data.size))

    def flush(self) -> None:
        """Bring everything to the disk, so that it survives a power loss."""
        with self._own_lock():
            self._outbox.retry()
            Problems().attempt(self._data.sync, self._events.sync)

    def close(self) -> None:
        with self._own_lock():
            self._outbox.close()
            self._events.close()
            self._data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), histograms=self._histograms), (self.logdir, self.worker)


def _check_size(name: str, size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise ValueError(f"{name!r} has {size:,} bytes, and the limit is just under 4 GiB; split it.")


def _entry(name: str, step: int, mode: Any, mode_step: int | None, shape: Iterable[int | None], dtype: Any) -> Entry:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be text, not {name!r}.")
    step = operator.index(step)
    sizes = [None if size is None else operator.index(size) for size in shape]
    mode_step = step if mode_step is None else operator.index(mode_step)
    return Entry(name, as_mode(mode).value, step, mode_step, sizes, dtype, time.time())


def _exact_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "dense_shape"):  # TensorFlow's gradient of an embedding
        import tensorflow as tf

        value = tf.sparse.to_dense(value) if isinstance(value, tf.SparseTensor) else tf.convert_to_tensor(value)
    if getattr(getattr(value, "dtype", None), "name", "") == "string":  # A numpy string would lose its last NULs.
        return np.array(value.numpy() if hasattr(value, "numpy") else value, object)
    dtype_name = str(getattr(value, "dtype", "")).removeprefix("torch.")
    array: NDArray[Any] = tensor_to_numpy(value)
    if hasattr(value, "detach") and array.dtype.name != dtype_name:  # widened on the way, without loss
        import ml_dtypes

        return array.astype(getattr(ml_dtypes, dtype_name, None) or dtype_name)
    return array
