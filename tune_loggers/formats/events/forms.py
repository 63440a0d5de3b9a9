"""Read and write many events at once, with numpy, so that little Python code runs for each.

A writer logs the same tags again and again. Such events have the same *form*: the same length, and the same bytes but
for their time, step and values. So one of them is parsed, and the others are read as the rows of an array.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from google_crc32c import value as crc32c
from numpy.typing import NDArray
from tensorboard.compat.proto import event_pb2, types_pb2

from tune_loggers.formats.events.encode import (
    AXIS_FIELD,
    ITERATION_FIELD,
    ROW_FIELD,
    STEP_FIELD,
    SUMMARY_FIELD,
    WALL_TIME_FIELD,
    around_scalar,
    varint,
)
from tune_loggers.formats.events.records import HEADER_SIZE, OVERHEAD, header, masked

# The numbers of protobuf's fields: in an Event, in a summary's Value, and in a TensorProto.
WALL_TIME_NUMBER, STEP_NUMBER, _SUMMARY_NUMBER = 1, 2, 5
_SIMPLE_VALUE, _MEDIA, _TENSOR = 2, (4, 5, 6), 8
_TENSOR_CONTENTS = (4, 5, 6, 8)

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_MIN_EVENTS = 3
_MAX_ROUNDS = 12


class Form(NamedTuple):
    """What events have in common. The places are offsets in their bytes."""

    #: Zero at each bit that may differ.
    mask: bytes
    #: The place of the time, the step, and each field of `position`, by the field's number.
    places: dict[int, slice]
    #: The tag of each scalar, and the place of its float32.
    scalars: list[tuple[str, int]]
    event: Any


class Batch(NamedTuple):
    """The events of one form."""

    form: Form
    #: Which of the payloads they are, and the bytes of each.
    indices: NDArray[np.int64]
    rows: NDArray[np.uint8]

    def floats(self, offsets: Sequence[int], kind: str) -> NDArray[np.float64]:
        """The numbers at these offsets: a row for each offset, and a column for each event."""
        places = (np.array(offsets, int)[:, None] + np.arange(np.dtype(kind).itemsize)).ravel()
        with np.errstate(invalid="ignore"):  # a signalling NaN
            return np.ascontiguousarray(self.rows.take(places, axis=1).view(kind).T, float)

    def integers(self, field: int) -> NDArray[np.int64]:
        digits = (self.rows[:, self.form.places[field]] & 0x7F).astype(np.uint64)
        shifts = 7 * np.arange(digits.shape[1], dtype=np.uint64)
        integers: NDArray[np.int64] = (digits << shifts).sum(axis=1, dtype=np.uint64).view(np.int64)
        return integers


def batches(payloads: list[bytes]) -> Iterator[Batch]:
    """The events whose form repeats. The others are left for protobuf."""
    lengths = np.fromiter(map(len, payloads), np.int64, len(payloads))
    for indices in _groups(lengths):
        if lengths[indices[0]]:
            joined = b"".join(map(payloads.__getitem__, indices.tolist()))
            yield from _batches_of_one_length(indices, np.frombuffer(joined, np.uint8).reshape(len(indices), -1))


def _groups(keys: NDArray[Any]) -> list[NDArray[np.int64]]:
    """The indices of each key that is frequent enough, in order."""
    order = np.argsort(keys, kind="stable")
    bounds = np.concatenate([[0], np.flatnonzero(np.diff(keys[order])) + 1, [len(keys)]])
    return [order[bounds[at] : bounds[at + 1]] for at in np.flatnonzero(np.diff(bounds) >= _MIN_EVENTS)]


def _batches_of_one_length(indices: NDArray[np.int64], rows: NDArray[np.uint8]) -> Iterator[Batch]:
    """Each round tries the mask of one event on all that are left. Forms that differ only in tags share it."""
    for _ in range(_MAX_ROUNDS):
        if len(rows) < _MIN_EVENTS:
            return
        is_left = np.arange(len(rows)) > 0
        if first := _form_of(rows[0].tobytes()):
            masked = pa.py_buffer(rows & np.frombuffer(first.mask, np.uint8))
            cells = pa.Array.from_buffers(pa.binary(rows.shape[1]), len(rows), [None, masked])
            for same in _groups(cells.dictionary_encode().indices.to_numpy()):
                form = _form_of(rows[same[0]].tobytes()) if same[0] else first
                if form and form.mask == first.mask:
                    is_left[same] = False
                    yield Batch(form, indices[same], rows if len(same) == len(rows) else rows[same])
        indices, rows = indices[is_left], rows[is_left]


def _form_of(payload: bytes) -> Form | None:
    """An event's form, or None if such events must be parsed one by one."""
    with suppress(DecodeError, ValueError):
        form = Form(b"", {}, [], event_pb2.Event.FromString(payload))
        mask, values = bytearray(b"\xff" * len(payload)), iter(form.event.summary.value)
        for field, wire_type, place in _fields(payload, slice(0, len(payload))):
            if field == _SUMMARY_NUMBER and wire_type == _SIZED:
                for inner, inner_type, own in _fields(payload, place):
                    if (inner, inner_type) != (1, _SIZED):
                        raise ValueError("not a value")
                    for content in _add_value(form, next(values), payload, own):
                        mask[content] = bytes(content.stop - content.start)
            elif (field, wire_type) == (WALL_TIME_NUMBER, 1):
                form.places[field], mask[place] = place, bytes(8)
            elif field in (STEP_NUMBER, ITERATION_FIELD, ROW_FIELD) and wire_type == _VARINT:
                form.places[field], mask[place] = place, b"\x80" * (place.stop - place.start)  # Keep its length.
            elif field != AXIS_FIELD:
                raise ValueError("not a summary")
        return form._replace(mask=bytes(mask))
    return None


def _add_value(form: Form, value: Any, payload: bytes, place: slice) -> list[slice]:
    """Note where a scalar is. Returns the places of the value's content, whatever its kind."""
    fields = {field: own for field, _, own in _fields(payload, place)}
    plugin = value.metadata.plugin_data.plugin_name
    if value.HasField("simple_value"):
        contents = [fields[_SIMPLE_VALUE]]
    elif not value.HasField("tensor"):
        return [own for field, own in fields.items() if field in _MEDIA]
    elif plugin in ("", "hparams"):
        raise ValueError("its meaning depends on other events")
    else:
        contents = [own for field, _, own in _fields(payload, fields[_TENSOR]) if field in _TENSOR_CONTENTS]
        if plugin != "scalars":
            return contents
        if value.tensor.dtype != types_pb2.DT_FLOAT or not (value.tensor.tensor_content or value.tensor.float_val):
            raise ValueError("not a float32")
    if len(contents) != 1 or contents[0].stop - contents[0].start != 4:
        raise ValueError("not one float32")
    form.scalars.append((value.tag, contents[0].start))
    return contents


def _fields(data: bytes, message: slice) -> Iterator[tuple[int, int, slice]]:
    """The number, wire type and content's place of each field, in a message that protobuf has accepted."""
    position = message.start
    while position < message.stop:
        key, start = _varint_at(data, position)
        wire_type = key & 7
        if wire_type == _VARINT:
            position = _varint_at(data, start)[1]
        elif wire_type == _SIZED:
            size, start = _varint_at(data, start)
            position = start + size
        elif wire_type in _FIXED_SIZES:
            position = start + _FIXED_SIZES[wire_type]
        else:
            raise ValueError("a group")
        yield key >> 3, wire_type, slice(start, position)


def _varint_at(data: bytes, position: int) -> tuple[int, int]:
    number = shift = 0
    while (byte := data[position]) & 0x80:
        number, shift, position = number | (byte & 0x7F) << shift, shift + 7, position + 1
    return number | byte << shift, position + 1


_OPENING = np.dtype([("wall_time_field", "S1"), ("wall_time", "<f8"), ("step_field", "S1")])
_read_length = struct.Struct("<Q").unpack_from
_step_bytes = lru_cache(maxsize=1024)(varint)  # Many tags share each step.


def scalar_head(tag: str) -> bytes:
    """The bytes between the step and the float in an event of one ``simple_value``."""
    before, _ = around_scalar(tag, True)
    return SUMMARY_FIELD + varint(len(before) + 4) + before


def scalar_records(scalars: Sequence[tuple[bytes, float, int, float]]) -> bytes:
    """A record for each ``(scalar_head(tag), value, step, wall_time)``."""
    if not scalars:
        return b""
    # zip(*scalars) would make an iterator for each, and so keep the garbage collector busy.
    heads, values, steps, wall_times = (map(itemgetter(place), scalars) for place in range(4))
    openings = np.empty(len(scalars), _OPENING)
    openings["wall_time_field"], openings["step_field"] = WALL_TIME_FIELD, STEP_FIELD
    openings["wall_time"] = np.fromiter(wall_times, "<f8", len(scalars))
    with np.errstate(over="ignore"):
        floats = np.fromiter(values, "<f8", len(scalars)).astype("<f4")
    fields = zip(openings.view("V10").tolist(), map(_step_bytes, steps), heads, floats.view("V4").tolist(), strict=True)
    return _framed(list(map(b"".join, fields)))


def sound_records(data: bytes) -> tuple[list[bytes], int]:
    """The payloads of a file's whole records and where they end, or nothing if any of them is damaged."""
    payloads, end, size = [], 0, len(data)
    while end + OVERHEAD <= size and (next_end := end + OVERHEAD + _read_length(data, end)[0]) <= size:
        payloads.append(data[end + HEADER_SIZE : next_end - 4])
        end = next_end
    return (payloads, end) if data.startswith(_framed(payloads)) else ([], 0)


def _framed(payloads: list[bytes]) -> bytes:
    checksums = masked(np.fromiter(map(crc32c, payloads), "<u4", len(payloads))).view("V4").tolist()
    parts = [b""] * (3 * len(payloads))
    parts[0::3], parts[1::3], parts[2::3] = map(header, map(len, payloads)), payloads, checksums
    return b"".join(parts)
