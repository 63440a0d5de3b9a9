"""Store full tensors."""

from __future__ import annotations

import operator
import os
import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core import processes
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import tensor_to_numpy, valid_text
from tune_loggers.formats import tensors as tensor_format
from tune_loggers.formats.events.arrays import Numbers, histogram_summary
from tune_loggers.formats.events.encode import summary_record
from tune_loggers.formats.tensors import FOLDER, MAX_TENSOR_BYTES, Mode, TensorEntry, TensorFiles, as_mode
from tune_loggers.storage.directory import make_writable
from tune_loggers.storage.location import StrPath, distinct_name, local_path
from tune_loggers.writers.buffer import ADD_EVENTS, PendingWrite, SummaryFiles


class TensorWriter(AbstractContextManager["TensorWriter"]):
    """Appends tensors to ``<logdir>/tensors/``, where `TensorReader` finds them.

    Each is with the operating system when its call returns.

    Args:
        logdir: A local directory.
        worker: Tells this writer's tensors from those that others write under the same name and step.
        histograms: Also write each tensor as a histogram, in the TensorBoard run ``<logdir>/<worker>/<mode>``.
    """

    def __init__(self, logdir: StrPath, worker: str | int = "worker_0", *, histograms: bool = False) -> None:
        self.logdir = local_path(logdir)
        self.worker = str(worker)
        make_writable(os.path.join(self.logdir, FOLDER))
        self._histograms = histograms
        self._events = SummaryFiles(self.logdir, "")
        processes.watch_for_forks(self)

    def after_fork(self) -> None:
        # A forked child needs a lock and files of its own, since another thread may have been writing.
        self._lock = threading.RLock()  # A signal handler may call `close` in the middle of a write.
        self._files = TensorFiles(self.logdir, self.worker, Problems(), version=1)

    def write_tensor(
        self, name: str, value: Any, step: int, mode: Mode = Mode.GLOBAL, mode_step: int | None = None
    ) -> None:
        """Store a tensor exactly.

        Args:
            name: What to find it by.
            value: A numpy, torch or TensorFlow value.
            step: The global step.
            mode: The phase of the run.
            mode_step: The step within that phase. It defaults to ``step``.
        """
        array = _exact_array(value)
        if not tensor_format.can_hold(array):
            raise TypeError(f"{name!r} holds Python objects, which cannot be stored; give it a numeric or text dtype.")
        _check_size(name, array.nbytes)  # before it is copied
        values = tensor_format.to_values(array)
        _check_size(name, len(values))
        entry = _entry(name, step, mode, mode_step, array.shape, tensor_format.describe_dtype(array.dtype))
        self._write(entry, values)
        if self._histograms and array.size and (array.dtype.kind in "biuf" or isinstance(entry.dtype, dict)):
            record = summary_record(entry.time, entry.mode_step, histogram_summary(valid_text(name), Numbers(array)))
            self._events.write([PendingWrite(ADD_EVENTS, f"{distinct_name(self.worker)}/{entry.mode}", record)])

    def write_shape(
        self, name: str, shape: Iterable[int | None], step: int, mode: Mode = Mode.GLOBAL, mode_step: int | None = None
    ) -> None:
        """Store a tensor's shape alone.

        Args:
            name: What to find it by.
            shape: The size of each axis, or None where it is unknown.
            step: The global step.
            mode: The phase of the run.
            mode_step: The step within that phase. It defaults to ``step``.
        """
        self._write(_entry(name, step, mode, mode_step, shape, None), b"")

    def _write(self, entry: TensorEntry, values: bytes) -> None:
        with self._lock:
            self._files.write(entry, values)

    def flush(self) -> None:
        """Bring everything to the disk, so that it survives a power loss."""
        with self._lock:
            Problems().attempt(self._files.retry, self._files.sync, self._events.sync)

    def close(self) -> None:
        """Try once more to write what has failed. A later call begins new files."""
        with self._lock:
            self._files.close()
            self._events.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), histograms=self._histograms), (self.logdir, self.worker)


def _check_size(name: str, size: int) -> None:
    if size > MAX_TENSOR_BYTES:
        raise ValueError(f"{name!r} has {size:,} bytes, and the limit is just under 4 GiB; split it.")


def _entry(
    name: str, step: int, mode: Any, mode_step: int | None, shape: Iterable[int | None], dtype: Any
) -> TensorEntry:
    if not isinstance(name, str):
        raise TypeError(f"A tensor's name must be text, not {name!r}.")
    step = operator.index(step)
    sizes = [None if size is None else operator.index(size) for size in shape]
    mode_step = step if mode_step is None else operator.index(mode_step)
    return TensorEntry(name, as_mode(mode).value, step, mode_step, sizes, dtype, time.time())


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
