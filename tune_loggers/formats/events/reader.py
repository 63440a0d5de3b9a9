"""Collect the scalars of a run's event files, from any writer, and arrange them as a table with a row for each step.

A tag that is logged several times in a row at one step, or that never has a step, gets a row for each value.
Otherwise a value is superseded by a later one of its tag and step, and by a restart marker at or below its step,
unless the restart came with a new config, or the two files were written at the same time.
Unlike in TensorBoard, a step that merely goes back drops nothing.
"""

from __future__ import annotations

import io
import json
import struct
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from tensorboard.compat.proto import event_pb2, types_pb2

from tune_loggers.core.columns import STEP, Wanted, spread_table
from tune_loggers.core.decoding import Warn
from tune_loggers.core.names import RAY_PREFIX
from tune_loggers.core.values import unused_name
from tune_loggers.formats.events import forms
from tune_loggers.formats.events.encode import (
    CONFIG_CHANGED,
    HPARAMS_END_TAG,
    HPARAMS_START_TAG,
    ITERATION_FIELD,
    ROW_FIELD,
    read_hparams,
    read_position,
)
from tune_loggers.formats.events.forms import sound_records
from tune_loggers.formats.events.records import RecordScanner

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

#: Hugging Face's Trainer logs its config as JSON text. By tag, the key that each part goes under.
_TRAINERS_CONFIGS = {"args/text_summary": None, "model_config/text_summary": "model"}
_BLANK = np.array((0, np.nan, -1, np.nan, OTHER), EVENT)


class TagValues(NamedTuple):
    """Some scalars of one tag."""

    #: The index of each one's event in the file.
    events: NDArray[np.int64]
    #: None if the tag is not wanted. Its events still decide which rows there are.
    values: NDArray[Any] | None


@dataclass
class Scalars:
    """What an event file holds."""

    #: Arrays of `EVENT`, in order.
    events: list[NDArray[Any]] = field(default_factory=list)
    points: dict[str, list[TagValues]] = field(default_factory=lambda: defaultdict(list))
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
            self._found.points[tag].append(
                TagValues(np.array(indices), np.array(values) if self._wanted(tag) else None)
            )
        self._found.events.append(events)
        self._count += len(payloads)

    def _add_batch(self, batch: forms.Batch, events: NDArray[Any]) -> None:
        form, indices = batch.form, self._count + batch.indices
        if forms.WALL_TIME_NUMBER in form.places:
            events["time"][batch.indices] = batch.floats([form.places[forms.WALL_TIME_NUMBER].start], "<f8")[0]
        for name, number in (("step", forms.STEP_NUMBER), ("number", ROW_FIELD), ("iteration", ITERATION_FIELD)):
            if number in form.places:
                events[name][batch.indices] = batch.integers(number)
        self._see_step_key(read_position(form.event).step_key, indices[-1])
        for value in form.event.summary.value:
            self._see_plugin(value)
        values = iter(batch.floats([offset for tag, offset in form.scalars if self._wanted(tag)], "<f4"))
        first = int(indices[0])
        for place, (tag, _) in enumerate(form.scalars):
            self._see_tag(tag, (first, place))
            self._found.points[tag].append(TagValues(indices, next(values) if self._wanted(tag) else None))

    def _add_one(self, event: Any, index: int, scalars: dict[str, list[tuple[int, float]]]) -> tuple[Any, ...]:
        """Add its scalars to those given, and return its `EVENT`."""
        values, kind = event.summary.value, OTHER
        if not values and event.session_log.status == event_pb2.SessionLog.START:
            kind = NEW_CONFIG if event.session_log.msg == CONFIG_CHANGED else REPLAY
        for place, value in enumerate(values):
            if value.tag == HPARAMS_START_TAG:
                self._found.hparams = self._found.hparams or read_hparams(value)
            elif value.tag in _TRAINERS_CONFIGS:
                with suppress(ValueError, IndexError, TypeError):
                    config, key = dict(json.loads(value.tensor.string_val[0])), _TRAINERS_CONFIGS[value.tag]
                    self._found.hparams = (self._found.hparams or {}) | ({key: config} if key else config)
            elif value.tag == HPARAMS_END_TAG:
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


_Indices = NDArray[np.int64]


class EventTable(NamedTuple):
    """The arrays have an item for each row of the table."""

    table: pa.Table
    superseded: int
    #: How many of the rows are results that our logger numbered.
    results: int
    #: The names of all columns, also the ones that were not wanted.
    names: list[str]
    #: A result's number. Any other row has that of the last result before it, or -1.
    numbers: _Indices
    iterations: NDArray[np.float64]
    times: NDArray[np.float64]


class _Slots(NamedTuple):
    """A slot collects the events of one step, from one restart to the next. Each of our results begins one."""

    of_event: _Indices
    #: The arrays from here on have an item for each slot.
    first_event: _Indices
    is_purged: NDArray[np.bool_]
    has_restarts: bool


def event_table(files: Sequence[Scalars], all_rows: bool, has_record: bool) -> EventTable:
    """The files' scalars as one table. With a run record, each of our results is a row; the record supersedes it."""
    events, file_of, tags = _all_events(files)
    if not has_record:
        events["number"], events["iteration"] = -1, np.nan
    if not all_rows:
        tags = _without_hparams_metrics(tags, events)
    slots = _slots(events, tags)
    firsts = events[slots.first_event]
    is_result = firsts["number"] >= 0

    # A slot becomes as many rows as any of its tags has values.
    heights, full_heights = is_result.astype(np.int64), is_result.astype(np.int64)
    placed = {}
    for tag, (own, values) in tags.items():
        slot = slots.of_event[own]
        if (slot[1:] > slot[:-1]).all():  # as for nearly every tag
            layer = nth = np.zeros(len(own), np.int64)
        else:
            layer, nth = _layers(slot, file_of[own] * events["step"][own].any(), is_result[slot])
            layer = nth if all_rows or _were_written_together(events["time"][own], file_of[own]) else layer
        if not all_rows:
            layer = np.where(slots.is_purged[slot], -1, layer)
        np.maximum.at(heights, slot, layer + 1)
        np.maximum.at(full_heights, slot, nth + 1)
        placed[tag] = (own, values, slot, layer)

    numbers = _filled_forward(events["number"])[slots.first_event]
    if is_result.any():  # Forked children each have a file of their own.
        order = np.argsort(numbers, kind="stable")
    else:  # Without a restart, several writers may interleave.
        order = np.arange(len(firsts)) if slots.has_restarts else np.argsort(firsts["step"], kind="stable")
    first_row = np.empty(len(order), np.int64)
    first_row[order] = np.cumsum(heights[order]) - heights[order]
    slot_of_row = np.repeat(order, heights[order])

    columns = {STEP: (np.arange(len(slot_of_row)), pa.array(firsts["step"][slot_of_row]))}
    names = {STEP: None}
    times, event_times = np.where(is_result, firsts["time"], np.nan)[slot_of_row], events["time"]
    for tag, (own, values, slot, layer) in placed.items():
        is_kept = layer >= 0
        if is_kept.any():
            rows = (first_row[slot] + layer)[is_kept]
            times[rows] = np.fmin(times[rows], event_times[own[is_kept]])
            # Ray's prefix is dropped, so that all sources give the same names.
            names[name := unused_name(tag.removeprefix(RAY_PREFIX) or "(empty)", names)] = None
            if values is not None:
                columns[name] = rows, pa.array(values[is_kept])
    superseded = int((full_heights - heights).sum())
    numbers, iterations = numbers[slot_of_row], firsts["iteration"][slot_of_row]
    table = spread_table(columns, len(slot_of_row))
    return EventTable(table, superseded, int(is_result.sum()), list(names), numbers, iterations, times)


def _all_events(files: Sequence[Scalars]) -> tuple[NDArray[Any], _Indices, dict[str, TagValues]]:
    """All events, the file that each is in, and the points of each tag in order."""
    sizes = [sum(map(len, file.events)) for file in files]
    parts: dict[str, list[TagValues]] = {}
    for file, start in zip(files, np.cumsum([0, *sizes]).tolist(), strict=False):
        for tag in sorted(file.first_seen, key=file.first_seen.__getitem__):
            own = file.points[tag]
            parts.setdefault(tag, []).extend([TagValues(p.events + start, p.values) for p in own] if start else own)
    tags = {}
    for tag, own in parts.items():
        indices = np.concatenate([points.events for points in own])
        order = np.argsort(indices, kind="stable")
        values = [points.values for points in own if points.values is not None]
        tags[tag] = TagValues(indices[order], np.concatenate(values)[order] if values else None)
    events = np.concatenate([np.empty(0, EVENT), *(block for file in files for block in file.events)])
    return events, np.repeat(np.arange(len(files)), sizes), tags


def _filled_forward(numbers: _Indices) -> _Indices:
    """Each number, or where it is -1 the last one before it."""
    return numbers[np.maximum.accumulate(np.where(numbers >= 0, np.arange(len(numbers)), 0))]


def _without_hparams_metrics(tags: dict[str, TagValues], events: NDArray[Any]) -> dict[str, TagValues]:
    """``add_hparams`` logs its metrics at step 0. Where a tag also has a curve, they are no part of it."""
    steps, is_end = events["step"], events["kind"] == HPARAMS_END
    is_break = (events["kind"] != OTHER) | (steps != 0) | (events["number"] >= 0)
    # For each event at step 0, the `HPARAMS_END` before it if only events at step 0 lie between, and else -1.
    breaks = _filled_forward(np.where(is_break, np.arange(len(events)), -1))
    ends = np.where((breaks >= 0) & is_end[breaks] & ~is_end, breaks, -1)
    if (ends < 0).all():
        return tags
    kept = {}
    for tag, (own, values) in tags.items():
        end, at_zero = ends[own], steps[own] == 0
        is_first_since_end = (end >= 0) & (np.diff(end, prepend=-1) != 0)
        # It either sums up the curve before it, or holds the place of one that then begins at the same step.
        is_apart = np.append(at_zero[1:] & ~at_zero.all(), len(own) > 1)
        keep = ~(is_first_since_end & is_apart)
        keep[0] |= not keep.any()
        kept[tag] = TagValues(own[keep], None if values is None else values[keep])
    return kept


def _slots(events: NDArray[Any], tags: dict[str, TagValues]) -> _Slots:
    is_marker = np.isin(events["kind"], (REPLAY, NEW_CONFIG))
    is_result = events["number"] >= 0
    matters = is_marker | is_result
    for points in tags.values():
        matters[points.events] = True
    indices = np.flatnonzero(matters)
    # Events that merely follow one another at the same step are dealt with as one.
    begins = (is_marker | is_result)[indices]
    begins[1:] |= (np.diff(events["step"][indices]) != 0) | is_marker[indices[:-1]]
    begins[:1] = True
    leaders = indices[begins]
    open_slots: dict[int, int] = {}
    first_event: list[int] = []
    purged, slot_of_leader = [], []
    facts = (leaders, events["step"][leaders], events["kind"][leaders], is_result[leaders])
    for index, step, kind, begins_slot in zip(*(fact.tolist() for fact in facts), strict=True):
        if kind in (REPLAY, NEW_CONFIG):
            closed = [open_slots.pop(later) for later in [later for later in open_slots if later >= step]]
            purged += closed if kind == REPLAY else []
        elif begins_slot or step not in open_slots:
            open_slots[step] = len(first_event)
            first_event.append(index)
        slot_of_leader.append(open_slots.get(step, -1))
    of_event = np.full(len(events), -1)
    of_event[indices] = np.array(slot_of_leader, np.int64)[np.cumsum(begins) - 1]
    firsts = np.array(first_event, np.int64)
    is_purged = np.isin(np.arange(len(firsts)), purged) & ~is_result[firsts]
    return _Slots(of_event, firsts, is_purged, len(open_slots) < len(firsts))


def _were_written_together(times: NDArray[np.float64], file: _Indices) -> bool:
    """Whether files were written at the same time, as by two ranks. Then neither supersedes the other."""
    starts = np.flatnonzero(np.diff(file, prepend=-1))
    firsts, lasts = np.minimum.reduceat(times, starts), np.maximum.reduceat(times, starts)
    order = np.argsort(firsts)
    return bool((firsts[order][1:] < np.maximum.accumulate(lasts[order])[:-1]).any())


def _layers(slot: _Indices, file: _Indices, in_result: NDArray[np.bool_]) -> tuple[_Indices, _Indices]:
    """For the values of one tag: the row within its slot, or -1 if it is superseded; and that row if none were.

    A visit is a series of values in one slot and one file. A slot keeps the values of the tag's last visit.
    """
    order, count = np.argsort(slot, kind="stable"), np.arange(len(slot))
    is_new_slot = np.diff(slot[order], prepend=-1) != 0
    is_new_visit = is_new_slot | (np.diff(order, prepend=-1) != 1) | (np.diff(file[order], prepend=-1) != 0)
    is_new_visit |= in_result[order]  # A result stays one row.
    slot_start, visit_start = (_filled_forward(np.where(is_new, count, -1)) for is_new in (is_new_slot, is_new_visit))
    slot_end = np.searchsorted(slot_start, slot_start, side="right") - 1
    layer, nth = np.empty_like(slot), np.empty_like(slot)
    layer[order] = np.where(visit_start == visit_start[slot_end], count - visit_start, -1)
    nth[order] = count - slot_start
    return layer, np.where(in_result, layer, nth)
