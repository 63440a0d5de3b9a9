"""Read a run that has only event files: one row per step."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2, types_pb2

from tune_loggers.core.names import RAY_PREFIX
from tune_loggers.core.values import unused_name
from tune_loggers.events import hparams
from tune_loggers.events.encode import CONFIG_CHANGED
from tune_loggers.events.records import RecordScanner
from tune_loggers.reading.columns import STEP, table_of
from tune_loggers.reading.decoding import Warn

_UNPACK = {
    types_pb2.DT_FLOAT: struct.Struct("<f"),
    types_pb2.DT_DOUBLE: struct.Struct("<d"),
    types_pb2.DT_INT32: struct.Struct("<i"),
    types_pb2.DT_INT64: struct.Struct("<q"),
}

_Cells = dict[str, Any]


class EventRows:
    """Collects the scalars of a run's files, given in order.

    A value is superseded by a later one of its tag and step, and by a restart marker at or below its
    step, unless the restart came with a new config. Unlike in TensorBoard, a dip drops nothing.
    """

    def __init__(self) -> None:
        self.hparams: dict[str, Any] | None = None
        # Each row has its step and one or more layers of cells; a tag that repeats begins a new layer.
        self._rows: list[tuple[int, list[_Cells]]] = []
        self._open: dict[int, list[_Cells]] = {}
        self._purged: set[int] = set()
        self._is_scalar: dict[str, bool] = {}

    def add_file(self, data: bytes, warn: Warn) -> None:
        scanner = RecordScanner(io.BytesIO(data), len(data))
        unparsed = 0
        for payload in scanner:
            try:
                self._add(event_pb2.Event.FromString(payload))
            except DecodeError:
                unparsed += 1
        if scanner.damaged or unparsed:
            warn(f"is damaged in {scanner.damaged + unparsed} place(s); the records there are left out")
        if scanner.torn:
            warn("ends in an unfinished record, which is left out")

    def _add(self, event: Any) -> None:
        values = event.summary.value
        if not values and event.session_log.status == event_pb2.SessionLog.START:
            self._restart(event.step, replays=event.session_log.msg != CONFIG_CHANGED)
        layers = None
        for value in values:
            number = value.simple_value
            if not number and (number := self._number(value)) is None:
                continue
            if layers is None:
                step = event.step
                layers = self._open.get(step)
                if layers is None:
                    layers = self._open[step] = [{}]
                    self._rows.append((step, layers))
            tag = value.tag
            if tag in layers[-1]:
                layers.append({})
            layers[-1][tag] = number

    def _restart(self, first_step: int, replays: bool) -> None:
        for step in [step for step in self._open if step >= first_step]:
            layers = self._open.pop(step)
            if replays:
                self._purged.add(id(layers))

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

    def table(self, all_rows: bool) -> tuple[pa.Table, int]:
        """The rows, and how many superseded ones were left out."""
        rows = list(self._select(all_rows))
        superseded = sum(len(layers) for _, layers in self._rows) - len(rows)
        table = table_of(cells.items() for _, cells in rows)
        names = {STEP: None}
        for tag in table.column_names:  # Ray's prefix is dropped, so that all sources give the same names.
            names[unused_name(tag.removeprefix(RAY_PREFIX) or "(empty)", names)] = None
        steps = pa.array([step for step, _ in rows], pa.int64())
        return pa.table([steps, *table.columns], names=list(names)), superseded

    def _select(self, all_rows: bool) -> Iterator[tuple[int, _Cells]]:
        rows = self._rows
        if not self._purged and len(self._open) == len(rows):  # No restart, so several writers may interleave.
            rows = sorted(rows, key=lambda row: row[0])
        for step, layers in rows:
            if all_rows or (len(layers) == 1 and id(layers) not in self._purged):
                yield from ((step, cells) for cells in layers)
            elif id(layers) not in self._purged:
                yield step, {tag: value for cells in layers for tag, value in cells.items()}
