"""Arrange the scalars of a run's event files as a table, with a row for each step.

A tag that is logged several times in a row at one step, or that never has a step, gets a row for each value.
Otherwise a value is superseded by a later one of its tag and step, and by a restart marker at or below its step,
unless the restart came with a new config. Unlike in TensorBoard, a dip drops nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, spread_table
from tune_loggers.core.names import RAY_PREFIX
from tune_loggers.core.values import unused_name
from tune_loggers.formats.events.reader import EVENT, HPARAMS_END, NEW_CONFIG, OTHER, REPLAY, Points, Scalars

_Indices = NDArray[np.int64]


class EventTable(NamedTuple):
    """The arrays have an item for each row of the table."""

    table: pa.Table
    superseded: int
    #: How many of the rows are results that our logger numbered.
    results: int
    #: Those of all columns, also the ones that were not wanted.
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
    """With a run record, each of our results is a row, and it is left to the record to supersede those."""
    events, file_of, tags = _joined(files)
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
            layer = nth if all_rows else layer
        if not all_rows:
            layer = np.where(slots.is_purged[slot], -1, layer)
        np.maximum.at(heights, slot, layer + 1)
        np.maximum.at(full_heights, slot, nth + 1)
        placed[tag] = (own, values, slot, layer)

    numbers = _latest(events["number"])[slots.first_event]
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


def _joined(files: Sequence[Scalars]) -> tuple[NDArray[Any], _Indices, dict[str, Points]]:
    """All events, the file that each is in, and the points of each tag in order."""
    sizes = [sum(map(len, file.events)) for file in files]
    parts: dict[str, list[Points]] = {}
    for file, start in zip(files, np.cumsum([0, *sizes]).tolist(), strict=False):
        for tag in sorted(file.first_seen, key=file.first_seen.__getitem__):
            own = file.points[tag]
            parts.setdefault(tag, []).extend([Points(p.events + start, p.values) for p in own] if start else own)
    tags = {}
    for tag, own in parts.items():
        indices = np.concatenate([points.events for points in own])
        order = np.argsort(indices, kind="stable")
        values = [points.values for points in own if points.values is not None]
        tags[tag] = Points(indices[order], np.concatenate(values)[order] if values else None)
    events = np.concatenate([np.empty(0, EVENT), *(block for file in files for block in file.events)])
    return events, np.repeat(np.arange(len(files)), sizes), tags


def _latest(numbers: _Indices) -> _Indices:
    """Each number, or where it is -1 the last one before it."""
    return numbers[np.maximum.accumulate(np.where(numbers >= 0, np.arange(len(numbers)), 0))]


def _without_hparams_metrics(tags: dict[str, Points], events: NDArray[Any]) -> dict[str, Points]:
    """``add_hparams`` logs its metrics at step 0. Where a tag also has a curve, they are no part of it."""
    steps, is_end = events["step"], events["kind"] == HPARAMS_END
    is_break = (events["kind"] != OTHER) | (steps != 0) | (events["number"] >= 0)
    # For each event at step 0, the `HPARAMS_END` that only such events part it from, or -1.
    breaks = _latest(np.where(is_break, np.arange(len(events)), -1))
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
        kept[tag] = Points(own[keep], None if values is None else values[keep])
    return kept


def _slots(events: NDArray[Any], tags: dict[str, Points]) -> _Slots:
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


def _layers(slot: _Indices, file: _Indices, in_result: NDArray[np.bool_]) -> tuple[_Indices, _Indices]:
    """For the values of one tag: the row within its slot, or -1 if it is superseded; and that row if none were.

    A visit is a series of values in one slot and one file. A slot keeps the values of the tag's last visit.
    """
    order, count = np.argsort(slot, kind="stable"), np.arange(len(slot))
    is_new_slot = np.diff(slot[order], prepend=-1) != 0
    is_new_visit = is_new_slot | (np.diff(order, prepend=-1) != 1) | (np.diff(file[order], prepend=-1) != 0)
    is_new_visit |= in_result[order]  # A result stays one row.
    slot_start, visit_start = (_latest(np.where(is_new, count, -1)) for is_new in (is_new_slot, is_new_visit))
    slot_end = np.searchsorted(slot_start, slot_start, side="right") - 1
    layer, nth = np.empty_like(slot), np.empty_like(slot)
    layer[order] = np.where(visit_start == visit_start[slot_end], count - visit_start, -1)
    nth[order] = count - slot_start
    return layer, np.where(in_result, layer, nth)
