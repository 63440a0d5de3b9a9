"""Read a run that has only event files: one row per step."""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto import event_pb2, types_pb2

from tune_loggers.core.columns import STEP, table_of
from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import RAY_PREFIX
from tune_loggers.core.values import unused_name
from tune_loggers.formats.events import hparams
from tune_loggers.formats.events.encode import CONFIG_CHANGED
from tune_loggers.formats.events.position import read_position
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.formats.events.scalar_batch import scalar_head, sound_records

_UNPACK = {
    types_pb2.DT_FLOAT: struct.Struct("<f"),
    types_pb2.DT_DOUBLE: struct.Struct("<d"),
    types_pb2.DT_INT32: struct.Struct("<i"),
    types_pb2.DT_INT64: struct.Struct("<q"),
}

_unpack_float = _UNPACK[types_pb2.DT_FLOAT].unpack
# A wall time, the step's field unless it is 0, what may be a `scalar_head`, and a float.
_ONE_SCALAR = re.compile(rb"\x09.{8}(\x10[\x80-\xff]{0,9}[\0-\x7f]|)(\x2a.{0,500}\x15)(.{4})", re.DOTALL).fullmatch

_Cells = dict[str, Any]


@dataclass(eq=False, slots=True)
class _Row:
    step: int
    #: A tag that repeats at this step begins a new layer.
    layers: list[_Cells]
    #: Our loggers number each result. Any other row has the number of the last result before it, or -1.
    number: int
    is_result: bool = False
    iteration: int | None = None
    is_purged: bool = False


class EventTable(NamedTuple):
    """The arrays have an item for each row of the table, and `_Row` says what they mean."""

    table: pa.Table
    superseded: int
    numbers: NDArray[np.int64]
    is_result: NDArray[np.bool_]
    iterations: NDArray[np.float64]


@lru_cache(maxsize=256)
def _step(field: bytes) -> int:
    return int(event_pb2.Event.FromString(field).step)


def hparams_in(data: bytes) -> dict[str, Any] | None:
    """The HParams row in an event file. Damage is passed over in silence."""
    if hparams.START_TAG.encode() not in data:
        return None
    events = EventReader()
    events.add_file(data, lambda problem: None)
    return events.hparams


def first_step_key(data: bytes) -> str | None:
    """The key that the x axis followed as one of our event files began."""
    with suppress(DecodeError):
        events = map(event_pb2.Event.FromString, islice(RecordScanner(io.BytesIO(data), len(data)), 100))
        return next(filter(None, (read_position(event).step_key for event in events)), None)
    return None


class EventReader:
    """Collects the scalars of a run's files, given in order.

    A value is superseded by a later one of its tag and step, and by a restart marker at or below its
    step, unless the restart came with a new config. Unlike in TensorBoard, a dip drops nothing.
    """

    def __init__(self, has_record: bool = False) -> None:
        """With a run record, each of our results is a row, and it is left to the record to supersede those."""
        self.hparams: dict[str, Any] | None = None
        self._has_record = has_record
        self._rows: list[_Row] = []
        self._open: dict[int, _Row] = {}
        self._last_number = -1
        self._is_scalar: dict[str, bool] = {}
        self._tags: dict[bytes, str] = {}  # by their `scalar_head`

    def add_file(self, data: bytes, warn: Warn) -> None:
        payloads, end = sound_records(data)
        rest = RecordScanner(io.BytesIO(data), len(data), end)
        unparsed = 0
        for payload in chain(payloads, rest):
            # torch and tensorboardX write an event per scalar. Once its tag is known, protobuf is not needed.
            simple = _ONE_SCALAR(payload)
            try:
                if simple and (tag := self._tags.get(simple[2])):
                    self._put(_step(simple[1]), tag, _unpack_float(simple[3])[0])
                else:
                    self._add(event_pb2.Event.FromString(payload), is_simple=bool(simple))
            except DecodeError:
                unparsed += 1
        if rest.damaged or unparsed:
            warn(f"is damaged in {rest.damaged + unparsed} place(s); the records there are left out")
        if rest.torn:
            warn("ends in an unfinished record, which is left out")

    def _add(self, event: Any, is_simple: bool) -> None:
        values, step = event.summary.value, event.step
        if not values and event.session_log.status == event_pb2.SessionLog.START:
            self._restart(step, replays=event.session_log.msg != CONFIG_CHANGED)
        if self._has_record and (position := read_position(event)).row is not None:
            self._last_number = position.row
            self._open[step] = _Row(step, [{}], position.row, True, position.iteration)
            self._rows.append(self._open[step])
        for value in values:
            if (number := self._number(value)) is not None:
                self._put(step, value.tag, number)
        if is_simple and len(values) == 1:
            self._tags[scalar_head(values[0].tag)] = values[0].tag

    def _put(self, step: int, tag: str, number: float) -> None:
        row = self._open.get(step)
        if row is None:
            row = self._open[step] = _Row(step, [{}], self._last_number)
            self._rows.append(row)
        elif tag in row.layers[-1]:
            row.layers.append({})
        row.layers[-1][tag] = number

    def _restart(self, first_step: int, replays: bool) -> None:
        for step in [step for step in self._open if step >= first_step]:
            row = self._open.pop(step)
            row.is_purged = replays and not row.is_result

    def _number(self, value: Any) -> float | None:
        if value.HasField("simple_value"):
            return float(value.simple_value)
        tag = value.tag
        if tag not in self._is_scalar:  # Some writers give the metadata only the first time.
            self._is_scalar[tag] = value.metadata.plugin_data.plugin_name == "scalars"
            if tag == hparams.START_TAG:
                self.hparams = hparams.read_hparams(value)
        if not self._is_scalar[tag]:
            return None
        tensor = value.tensor
        content, layout = tensor.tensor_content, _UNPACK.get(tensor.dtype)
        if layout is not None and len(content) == layout.size:
            number: float = layout.unpack(content)[0]
            return number
        listed = tensor.float_val or tensor.double_val or tensor.int64_val or tensor.int_val
        return listed[0] if listed else None

    def table(self, all_rows: bool) -> EventTable:
        selected = list(self._select(all_rows))
        superseded = sum(len(row.layers) for row in self._rows if not row.is_result)
        superseded -= sum(not row.is_result for row, _ in selected)
        table = table_of(cells.items() for _, cells in selected)
        names = {STEP: None}
        for tag in table.column_names:  # Ray's prefix is dropped, so that all sources give the same names.
            names[unused_name(tag.removeprefix(RAY_PREFIX) or "(empty)", names)] = None
        rows = [row for row, _ in selected]
        return EventTable(
            pa.table([pa.array([row.step for row in rows], pa.int64()), *table.columns], names=list(names)),
            superseded,
            np.array([row.number for row in rows], np.int64),
            np.array([row.is_result for row in rows], bool),
            np.array([row.iteration for row in rows], float),
        )

    def _select(self, all_rows: bool) -> Iterator[tuple[_Row, _Cells]]:
        rows = self._rows
        if self._last_number >= 0:  # Forked children each have a file of their own.
            rows = sorted(rows, key=lambda row: row.number)
        elif len(self._open) == len(rows):  # No restart, so several writers may interleave.
            rows = sorted(rows, key=lambda row: row.step)
        for row in rows:
            if (all_rows and not row.is_result) or (len(row.layers) == 1 and not row.is_purged):
                yield from ((row, cells) for cells in row.layers)
            elif not row.is_purged:
                yield row, {tag: value for cells in row.layers for tag, value in cells.items()}
