"""Read a tensor store, also while it is being written."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from numpy.typing import NDArray

from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.records import DamagedRecordError, RecordScanner, unframe
from tune_loggers.formats.tensors import records as tensor_format
from tune_loggers.formats.tensors.records import DATA, FOLDER, FORMAT, INDEX, VERSION, Entry, Mode, as_mode
from tune_loggers.storage import files
from tune_loggers.storage.paths import StrPath, local_path


class _Place(NamedTuple):
    entry: Entry
    path: str
    start: int
    end: int


class _Part:
    """One data file with its index, and how far each has been read."""

    def __init__(self, stem: str, problems: Problems) -> None:
        self.worker: str | None = None
        self._data, self._index = stem + DATA, stem + INDEX
        self._problems = problems
        self._data_read = self._index_read = 0

    def new_places(self) -> list[_Place]:
        size = os.path.getsize(self._data)
        if size <= self._data_read:
            return []
        with open(self._data, "rb") as data:
            if self.worker is None and not self._read_opening(data, size):
                return []
            is_first_read, has_index = not self._index_read, os.path.exists(self._index)
            places = []
            for place in self._indexed(size):
                if place.start >= self._data_read:
                    places += [*self._scanned(data, place.start), place]
                    self._data_read = place.end
            places += self._scanned(data, size)
        if places and is_first_read and not has_index:
            records = b"".join(tensor_format.index_record(place.entry, place.start, place.end) for place in places)
            with suppress(OSError):  # The store may be read-only, or its writer may have been quicker.
                files.create(self._index, records)
        return places

    def _read_opening(self, data: IO[bytes], size: int) -> bool:
        scanner = RecordScanner(data, size)
        payload = next(iter(scanner), None)
        if payload is None or scanner.start:
            if scanner.damaged:
                self._problems.report(f"The start of {self._data} is damaged, so its worker is given as 'unknown'.")
                self.worker = "unknown"
            return bool(scanner.damaged)
        opening = json.loads(payload)
        if opening.get("format") != FORMAT or opening["version"] > VERSION:
            raise ValueError(f"{self._data} is not of tensor format {VERSION} or older; upgrade tune_loggers.")
        self.worker, self._data_read = opening["worker"], scanner.end
        return True

    def _indexed(self, data_size: int) -> Iterator[_Place]:
        with suppress(FileNotFoundError), open(self._index, "rb") as index:
            scanner = RecordScanner(index, os.fstat(index.fileno()).st_size, self._index_read)
            for payload in scanner:
                entry, start, end = tensor_format.split_index(payload)
                if end > data_size:
                    return
                self._index_read = scanner.end
                yield _Place(entry, self._data, start, end)

    def _scanned(self, data: IO[bytes], until: int) -> list[_Place]:
        """The records that the index lacks, up to that offset."""
        scanner = RecordScanner(data, until, self._data_read, trust_lengths=True)
        places = [_Place(tensor_format.split_data(p)[0], self._data, scanner.start, scanner.end) for p in scanner]
        self._data_read = scanner.end
        if scanner.damaged:
            self._problems.report(f"{self._data} is damaged; the tensors at the damage are left out.")
        return places


class TensorReader:
    """Reads what `TensorWriter` stored under ``logdir``.

    A step is that mode's own. Every tensor is also under ``Mode.GLOBAL`` at its global step. Of two
    with the same name, mode, step and worker, the later counts.
    """

    def __init__(self, logdir: StrPath) -> None:
        self.logdir = local_path(logdir)
        if not os.path.isdir(self.logdir):
            raise FileNotFoundError(f"{self.logdir} is not a directory.")
        self._problems = Problems()
        self._parts: dict[str, _Part] = {}
        # name -> mode -> step -> worker
        self._places: dict[str, dict[str, dict[int, dict[str, _Place]]]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Take in what has been written since. Listings do this, and so does a look-up that finds nothing."""
        folder = os.path.join(self.logdir, FOLDER)
        for name in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            if name.endswith(DATA):
                stem = os.path.join(folder, name.removesuffix(DATA))
                part = self._parts.get(stem) or self._parts.setdefault(stem, _Part(stem, self._problems))
                with suppress(FileNotFoundError):  # A writer takes back a file that it could not fill.
                    for place in part.new_places():
                        self._add(place, str(part.worker))

    def _add(self, place: _Place, worker: str) -> None:
        entry = place.entry
        for mode, step in {Mode.GLOBAL.value: entry.step, entry.mode: entry.mode_step}.items():
            workers = self._places.setdefault(entry.name, {}).setdefault(mode, {}).setdefault(step, {})
            if worker not in workers or _precedence(entry, mode) >= _precedence(workers[worker].entry, mode):
                workers[worker] = place

    def names(self) -> list[str]:
        self.refresh()
        return sorted(self._places)

    def steps(self, name: str, mode: Mode = Mode.GLOBAL) -> list[int]:
        self.refresh()
        return sorted(self._modes(name).get(as_mode(mode).value, ()))

    def workers(self, name: str) -> list[str]:
        self.refresh()
        return sorted({worker for workers in self._modes(name)[Mode.GLOBAL.value].values() for worker in workers})

    def shape(
        self, name: str, step: int, mode: Mode = Mode.GLOBAL, worker: str | int | None = None
    ) -> tuple[int | None, ...]:
        return tuple(self._find(name, step, mode, worker).entry.shape)

    def value(self, name: str, step: int, mode: Mode = Mode.GLOBAL, worker: str | int | None = None) -> NDArray[Any]:
        """The array as it was written. ``worker`` is needed only where several wrote it."""
        place = self._find(name, step, mode, worker)
        if place.entry.dtype is None:
            raise ValueError(f"Only the shape of {name!r} was stored at step {step}; use shape().")
        with open(place.path, "rb") as data:
            data.seek(place.start)
            record = data.read(place.end - place.start)
        try:
            return tensor_format.to_array(*tensor_format.split_data(unframe(record)))
        except DamagedRecordError as error:
            raise ValueError(f"{name!r} at step {step} is damaged in {place.path}: {error}.") from None

    def _modes(self, name: str) -> dict[str, dict[int, dict[str, _Place]]]:
        if name not in self._places:
            raise KeyError(f"There is no tensor named {name!r}.{suggestion(name, self._places)}")
        return self._places[name]

    def _find(self, name: str, step: int, mode: Mode, worker: str | int | None) -> _Place:
        mode = as_mode(mode)
        try:
            return self._look_up(name, step, mode, worker)
        except KeyError:
            self.refresh()
        return self._look_up(name, step, mode, worker)

    def _look_up(self, name: str, step: int, mode: Mode, worker: str | int | None) -> _Place:
        workers = self._modes(name).get(mode.value, {}).get(step)
        if not workers:
            raise KeyError(f"{name!r} has no step {step} in Mode.{mode.name}; steps() lists them.")
        if worker is None and len(workers) > 1:
            raise ValueError(f"Several workers wrote {name!r} at step {step}; pass worker= one of {sorted(workers)}.")
        if worker is not None and str(worker) not in workers:
            raise KeyError(f"Worker {worker!r} did not write {name!r} at step {step}; {sorted(workers)} did.")
        return workers[next(iter(workers)) if worker is None else str(worker)]


def _precedence(entry: Entry, mode: str) -> tuple[bool, bool, float]:
    """A tensor written in this very mode comes first, then one with values, then the later."""
    return entry.mode == mode, entry.dtype is not None, entry.time
