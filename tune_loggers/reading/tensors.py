"""Read a tensor store, also while it is being written."""

from __future__ import annotations

import posixpath
from contextlib import suppress
from typing import Any

from numpy.typing import NDArray

from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import Problems
from tune_loggers.formats import tensors as tensor_format
from tune_loggers.formats.events.records import DamagedRecordError, unframe
from tune_loggers.formats.tensors import (
    DATA,
    FOLDER,
    INDEX,
    IndexedFile,
    Mode,
    StoredTensor,
    TensorEntry,
    as_mode,
    key_of,
)
from tune_loggers.reading.search import folders_under
from tune_loggers.reading.stored_path import MAX_LISTINGS, StoredPath
from tune_loggers.storage import append
from tune_loggers.storage.location import StrPath, local_path


class TensorReader:
    """Reads what `TensorWriter` stored, and the arrays that loggers stored.

    A step is that mode's own. Every tensor is also under ``Mode.GLOBAL`` at its global step. Of two
    with the same name, mode, step and worker, the later counts.

    Args:
        logdir: The directory that was logged to, or its URI.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``logdir`` is on.
    """

    def __init__(self, logdir: StrPath, *, filesystem: Any = None) -> None:
        self._root = StoredPath.given(logdir, filesystem)
        self.logdir = str(self._root.location or local_path(logdir))
        try:
            self._root.list_again()
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{self.logdir} is not a directory.") from None
        self._own = self._root / FOLDER
        #: By path: this run's folder of tensors, and those of any runs below it that `load` has looked in.
        self._folders = {self._own.path: self._own}
        self._problems = Problems()
        self._files: dict[str, IndexedFile] = {}
        # name -> mode -> step -> worker
        self._tensors: dict[str, dict[str, dict[int, dict[str, StoredTensor]]]] = {}
        self._tensors_by_key: dict[str, StoredTensor] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what has been written since. Listings do this, and so does a look-up that finds nothing."""
        self._take_in(self._own)

    def _take_in(self, folder: StoredPath) -> None:
        with suppress(FileNotFoundError, NotADirectoryError):  # The folder is made with the first tensor.
            folder.list_again()
        for name in [name for name in folder.pieces if name.endswith(DATA)]:
            data = _GrowingFile(folder, name)
            if data.path not in self._files:
                index = _GrowingFile(folder, name.removesuffix(DATA) + INDEX)
                self._files[data.path] = IndexedFile(data, index, self._problems)
            file = self._files[data.path]
            with suppress(FileNotFoundError):  # A writer takes back a file that it could not fill.
                for tensor in file.new_tensors():
                    if tensor.entry.key:
                        self._tensors_by_key[tensor.entry.key] = tensor
                    if folder is self._own:  # The names and steps of runs further down would clash.
                        self._add(tensor, str(file.worker))

    def _add(self, tensor: StoredTensor, worker: str) -> None:
        entry = tensor.entry
        for mode, step in {Mode.GLOBAL.value: entry.step, entry.mode: entry.mode_step}.items():
            workers = self._tensors.setdefault(entry.name, {}).setdefault(mode, {}).setdefault(step, {})
            if worker not in workers or _precedence(entry, mode) >= _precedence(workers[worker].entry, mode):
                workers[worker] = tensor

    def names(self) -> list[str]:
        """Every tensor's name, sorted."""
        self.refresh()
        return sorted(self._tensors)

    def steps(self, name: str, mode: Mode = Mode.GLOBAL) -> list[int]:
        """The steps at which a tensor was written, sorted.

        Args:
            name: The tensor's name.
            mode: The phase whose steps to list.
        """
        self.refresh()
        return sorted(self._modes(name).get(as_mode(mode).value, ()))

    def workers(self, name: str) -> list[str]:
        """The workers that wrote a tensor, sorted.

        Args:
            name: The tensor's name.
        """
        self.refresh()
        return sorted({worker for workers in self._modes(name)[Mode.GLOBAL.value].values() for worker in workers})

    def shape(
        self, name: str, step: int, mode: Mode = Mode.GLOBAL, worker: str | int | None = None
    ) -> tuple[int | None, ...]:
        """A tensor's shape, without reading its values.

        Args:
            name: The tensor's name.
            step: Its step in that mode.
            mode: The phase of the run.
            worker: Needed only where several wrote it.
        """
        return tuple(self._find(name, step, mode, worker).entry.shape)

    def value(self, name: str, step: int, mode: Mode = Mode.GLOBAL, worker: str | int | None = None) -> NDArray[Any]:
        """The array as it was written.

        Args:
            name: The tensor's name.
            step: Its step in that mode.
            mode: The phase of the run.
            worker: Needed only where several wrote it.
        """
        tensor = self._find(name, step, mode, worker)
        if tensor.entry.dtype is None:
            raise ValueError(f"Only the shape of {name!r} was stored at step {step}; use shape().")
        return self._read(tensor)

    def load(self, reference: str) -> NDArray[Any]:
        """The array that a result refers to, from this run or any below ``logdir``.

        Args:
            reference: The text that ``progress.csv``, ``result.json`` or `read_results` has in the array's place.
        """
        key = key_of(reference)
        if key not in self._tensors_by_key:
            self.refresh()
        if key not in self._tensors_by_key:
            self._root.list_again()
            for path, folder in sorted(folders_under(self._root).items()):
                if posixpath.basename(path) == FOLDER and not folder.error:
                    self._take_in(self._folders.setdefault(path, folder))
        if key not in self._tensors_by_key:
            raise KeyError(f"{reference} is not in {self.logdir}: it is another run's, not yet uploaded, or lost.")
        return self._read(self._tensors_by_key[key])

    def _read(self, tensor: StoredTensor) -> NDArray[Any]:
        record = tensor.file.between(tensor.start, tensor.end)
        try:
            return tensor_format.to_array(*tensor_format.split_data(unframe(record)))
        except DamagedRecordError as error:
            entry, path = tensor.entry, tensor.file.path
            raise ValueError(f"{entry.name!r} at step {entry.step} is damaged in {path}: {error}.") from None

    def _modes(self, name: str) -> dict[str, dict[int, dict[str, StoredTensor]]]:
        if name not in self._tensors:
            raise KeyError(f"There is no tensor named {name!r}.{suggestion(name, self._tensors)}")
        return self._tensors[name]

    def _find(self, name: str, step: int, mode: Mode, worker: str | int | None) -> StoredTensor:
        mode = as_mode(mode)
        known = self._tensors.get(name, {}).get(mode.value, {}).get(step)
        if not known or (worker is not None and str(worker) not in known):
            self.refresh()
        workers = self._modes(name).get(mode.value, {}).get(step)
        if not workers:
            raise KeyError(f"{name!r} has no step {step} in Mode.{mode.name}; steps() lists them.")
        if worker is None and len(workers) > 1:
            raise ValueError(f"Several workers wrote {name!r} at step {step}; pass worker= one of {sorted(workers)}.")
        if worker is not None and str(worker) not in workers:
            raise KeyError(f"Worker {worker!r} did not write {name!r} at step {step}; {sorted(workers)} did.")
        return workers[next(iter(workers)) if worker is None else str(worker)]


class _GrowingFile:
    """A file on a disk or in a bucket, which its writer may still be adding to."""

    def __init__(self, folder: StoredPath, name: str) -> None:
        self._folder, self._name = folder, name
        self.path = posixpath.join(str(folder.location or folder.path), name)
        self._position = 0

    def size(self) -> int:
        return self._folder.size(self._name)

    def between(self, start: int, end: int) -> bytes:
        data = b""
        for _ in range(MAX_LISTINGS):
            with suppress(FileNotFoundError):
                for block in self._folder.blocks(self._name, end - start, start + len(data), end):
                    data += block
            if start + len(data) >= end:
                break
            self._folder.list_again()
            if self._name not in self._folder.pieces:
                raise FileNotFoundError(f"{self.path} has been deleted.")
        return data

    # These two are enough of an open file for a `RecordScanner`.

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, count: int) -> bytes:
        data = self.between(self._position, min(self._position + count, self.size()))
        self._position += len(data)
        return data

    def create_if_local(self, data: bytes) -> None:
        if self._folder.location is None:
            append.create(self.path, data)


def _precedence(entry: TensorEntry, mode: str) -> tuple[bool, bool, float]:
    """A tensor written in this very mode comes first, then one with values, then the later."""
    return entry.mode == mode, entry.dtype is not None, entry.time
