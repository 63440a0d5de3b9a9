"""Collect the scalars of one event file, from any writer."""

from __future__ import annotations

import io
import struct
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto import event_pb2, types_pb2

from tune_loggers.core.columns import Wanted
from tune_loggers.core.decoding import Warn
from tune_loggers.formats.events import forms, hparams
from tune_loggers.formats.events.encode import CONFIG_CHANGED, ITERATION_FIELD, ROW_FIELD, read_position
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.formats.events.scalar_batch import sound_records

_UNPACK = {
    types_pb2.DT_FLOAT: struct.Struct("<f"),
    types_pb2.DT_DOUBLE: struct.Struct("<d"),
    types_pb2.DT_INT32: struct.Struct("<i"),
    types_pb2.DT_INT64: struct.Struct("<q"),
}

#: What is kept of every event. Our loggers give each result a ``number``, which is -1 in other events.
EVENT = np.dtype([("step", "i8"), ("time", "f8"), ("number", "i8"), ("iteration", "f8"), ("kind", "i1")])
#: The kinds of event: two restart markers, and the one that ``add_hparams`` writes just before its metrics.
OTHER, REPLAY, NEW_CONFIG, HPARAMS_END = range(4)

_BLANK = np.array((0, np.nan, -1, np.nan, OTHER), EVENT)


class Points(NamedTuple):
    """Some scalars of one tag."""

    #: The index of each one's event in the file.
    events: NDArray[np.int64]
    #: None if the tag is not wanted. It still has a say in which rows there are.
    values: NDArray[Any] | None


@dataclass
class Scalars:
    """What an event file holds."""

    #: Arrays of `EVENT`, in order.
    events: list[NDArray[Any]] = field(default_factory=list)
    points: dict[str, list[Points]] = field(default_factory=lambda: defaultdict(list))
    #: Where each tag first appears: the event's index, and the place in that event.
    first_seen: dict[str, tuple[int, int]] = field(default_factory=dict)
    hparams: dict[str, Any] | None = None
    #: The key that the x axis follows, if our logger wrote the file and it is one of Ray's.
    step_key: str | None = None
    #: In how many places bytes were skipped.
    damaged: int = 0


class EventParser:
    """See `core.decoding.Parser`."""

    def __init__(self, wanted: Wanted, warn: Warn) -> None:
        self._wanted = wanted
        self._warn = warn
        self._found = Scalars()
        self._count = 0
        self._is_scalar: dict[str, bool] = {}
        self._step_key_from = -1

    def add(self, data: bytes) -> int:
        payloads, end = sound_records(data)
        scanner, damaged = RecordScanner(io.BytesIO(data), len(data), end), 0
        for payload in scanner:
            payloads.append(payload)
            damaged = scanner.damaged  # Any after the last sound record will be offered again.
        self._found.damaged += damaged
        if payloads:
            self._add_events(payloads)
        return scanner.end

    def finish(self, rest: bytes) -> Scalars:
        scanner = RecordScanner(io.BytesIO(rest), len(rest))
        list(scanner)
        self._found.damaged += scanner.damaged
        if self._found.damaged:
            self._warn(f"is damaged in {self._found.damaged} place(s); the records there are left out")
        if scanner.torn:
            self._warn("ends in an unfinished record, which is left out")
        return self._found

    def _add_events(self, payloads: list[bytes]) -> None:
        events = np.full(len(payloads), _BLANK)
        is_left = np.ones(len(payloads), bool)
        for batch in forms.batches(payloads):
            self._add_batch(batch, events)
            is_left[batch.indices] = False
        scalars: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for index in np.flatnonzero(is_left).tolist():
            try:
                events[index] = self._add_one(event_pb2.Event.FromString(payloads[index]), self._count + index, scalars)
            except DecodeError:
                self._found.damaged += 1
        for tag, own in scalars.items():
            indices, values = zip(*own, strict=True)
            self._found.points[tag].append(Points(np.array(indices), np.array(values) if self._wanted(tag) else None))
        self._found.events.append(events)
        self._count += len(payloads)

    def _add_batch(self, batch: forms.Batch, events: NDArray[Any]) -> None:
        form, indices = batch.form, self._count + batch.indices
        if forms.WALL_TIME in form.places:
            events["time"][batch.indices] = batch.floats([form.places[forms.WALL_TIME].start], "<f8")[0]
        for name, number in (("step", forms.STEP), ("number", ROW_FIELD), ("iteration", ITERATION_FIELD)):
            if number in form.places:
                events[name][batch.indices] = batch.integers(number)
        self._see_step_key(read_position(form.event).step_key, indices[-1])
        for value in form.event.summary.value:
            self._see_plugin(value)
        values = iter(batch.floats([offset for tag, offset in form.scalars if self._wanted(tag)], "<f4"))
        first = int(indices[0])
        for place, (tag, _) in enumerate(form.scalars):
            self._see_tag(tag, (first, place))
            self._found.points[tag].append(Points(indices, next(values) if self._wanted(tag) else None))

    def _add_one(self, event: Any, index: int, scalars: dict[str, list[tuple[int, float]]]) -> tuple[Any, ...]:
        """Add its scalars to those given, and return its `EVENT`."""
        values, kind = event.summary.value, OTHER
        if not values and event.session_log.status == event_pb2.SessionLog.START:
            kind = NEW_CONFIG if event.session_log.msg == CONFIG_CHANGED else REPLAY
        for place, value in enumerate(values):
            if value.tag == hparams.START_TAG:
                self._found.hparams = self._found.hparams or hparams.read_hparams(value)
            elif value.tag == hparams.END_TAG:
                kind = HPARAMS_END
            elif (number := self._number(value)) is not None:
                self._see_tag(value.tag, (index, place))
                scalars[value.tag].append((index, number))
        key, iteration, row = read_position(event)
        self._see_step_key(key, index)
        return event.step, event.wall_time, -1 if row is None else row, np.nan if iteration is None else iteration, kind

    def _see_tag(self, tag: str, where: tuple[int, int]) -> None:
        self._found.first_seen[tag] = min(self._found.first_seen.get(tag, where), where)

    def _see_step_key(self, key: str | None, index: int) -> None:
        if key and index > self._step_key_from:
            self._found.step_key, self._step_key_from = key, index

    def _see_plugin(self, value: Any) -> None:
        """Some writers give a tag's metadata only the first time."""
        if plugin := value.metadata.plugin_data.plugin_name:
            self._is_scalar[value.tag] = plugin == "scalars"

    def _number(self, value: Any) -> float | None:
        if value.HasField("simple_value"):
            return float(value.simple_value)
        self._see_plugin(value)
        if not self._is_scalar.get(value.tag):
            return None
        tensor = value.tensor
        content, layout = tensor.tensor_content, _UNPACK.get(tensor.dtype)
        if layout is not None and len(content) == layout.size:
            number: float = layout.unpack(content)[0]
            return number
        listed = tensor.float_val or tensor.double_val or tensor.int64_val or tensor.int_val
        return listed[0] if listed else None
