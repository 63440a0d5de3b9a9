"""One run as one table: ``trial``, ``step``, the metrics and ``config/...``."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, TRIAL, concatenate
from tune_loggers.core.names import EVENTS, PROGRESS_FILE, RECORD_FILE, RESULT_FILE
from tune_loggers.formats.record import AXIS, CHECKPOINT, EXPLOITED, OPENED, REPLAYED, RESET, RESTARTED, Entry, Stretch
from tune_loggers.reading.configs import part_of_trial, without_addresses
from tune_loggers.reading.inference import config_changes, guess_current_rows
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.sources import Part, Sources, with_first


class Mark(NamedTuple):
    """A restart or checkpoint of the run record, and how many of the table's rows come before it."""

    row: int
    entry: Entry


class Trial(NamedTuple):
    name: str
    table: pa.Table
    superseded: int
    #: See `part_of_trial`.
    part: str
    marks: list[Mark]
    run: StoredRun
    #: The key that the x axis follows, or None for row numbers.
    step_key: str | None = STEP


def read_trial(run: StoredRun, all_rows: bool) -> Trial | None:
    """Each stretch of the run comes from the best file that has it. None if there are no results."""
    sources = Sources(run, all_rows)
    parts = [part for stretch in _stretches(run) for part in sources.parts(stretch)]
    if not parts:
        return None
    table = without_addresses(concatenate([part.table for part in parts]))
    marks, superseded = _marks(run, parts), sources.superseded
    if not all_rows and not (keep := _current_rows(run, table, parts)).all():
        table, superseded = table.filter(keep), superseded + int((~keep).sum())
        kept_before = np.concatenate([[0], np.cumsum(keep)])
        marks = [mark._replace(row=int(kept_before[mark.row])) for mark in marks if _is_current(mark, keep)]
    is_events_only = not run.record and parts[0].file == EVENTS
    part = part_of_trial(run, sources.hparams) if is_events_only else ""
    table = with_first(table, TRIAL, pa.repeat(run.name, table.num_rows))
    return Trial(run.name, table, superseded, part, marks, run)


def _stretches(run: StoredRun) -> list[Stretch]:
    """Where one of our callbacks ran beside Ray's, the best file may be Ray's, which the record has not counted."""
    best = next((file for file in (RESULT_FILE, PROGRESS_FILE) if file in run.files), EVENTS)
    if next(run.record.of_kind(OPENED), {}).get("trial_id") and best not in run.record.written_files():
        return [Stretch({}, {}, is_recorded=False)]
    return run.record.stretches()


def _is_current(mark: Mark, keep: NDArray[np.bool_]) -> bool:
    """A checkpoint goes with the row that it belongs to."""
    return mark.entry["entry"] != CHECKPOINT or bool(keep[mark.row - 1])


def _marks(run: StoredRun, parts: Sequence[Part], kinds: Sequence[str] = (RESTARTED, CHECKPOINT)) -> list[Mark]:
    marks, rows_before = [], 0
    for part in parts:
        for number, entry in run.record.about(part.file, *kinds):
            # A checkpoint stands after its row, and any other entry before its own.
            own_row = number - (entry["entry"] == CHECKPOINT)
            if part.numbers[0] <= own_row <= part.numbers[-1]:
                marks.append(Mark(rows_before + int(np.searchsorted(part.numbers, number)), entry))
        rows_before += len(part.numbers)
    return marks


def _current_rows(run: StoredRun, table: pa.Table, parts: Sequence[Part]) -> NDArray[np.bool_]:
    """A replay from iteration n supersedes the rows from n on, back to where the run last took another course."""
    steps, iterations = table[STEP].to_numpy(), np.concatenate([part.iterations for part in parts])
    unrecorded = np.concatenate([np.full(len(part.numbers), not part.is_recorded) for part in parts])
    restarts = _marks(run, parts, [RESTARTED])
    if not all(_fits(mark, steps, iterations, parts) for mark in restarts + _marks(run, parts, [AXIS])):
        if restarts:
            run.warn(RECORD_FILE, "does not match the rows, which may have been edited, so restarts are inferred")
        restarts, unrecorded = [], np.ones(len(steps), bool)
    keep = None
    if unrecorded.any():
        keep = guess_current_rows(table, unrecorded, run.under_pbt, _exploits(run), partial(run.warn, parts[-1].file))
    keep = np.ones(len(steps), bool) if keep is None else keep
    turns = np.flatnonzero(config_changes(table) & unrecorded).tolist() if restarts and unrecorded.any() else []
    turns += [row for row, entry in restarts if entry.get("cause") in (EXPLOITED, RESET)]
    for row, entry in restarts:
        if entry.get("cause") == REPLAYED:
            since = slice(max([0, *(turn for turn in turns if turn <= row)]), row)
            by_iteration = iterations[since] - iterations[row]
            keep[since] &= np.where(np.isnan(by_iteration), steps[since] < steps[row], by_iteration < 0)
    return keep


def _exploits(run: StoredRun) -> set[int]:
    """The iterations that the record knows only as the first after an exploit."""
    restarts = [(entry.get("cause"), entry.get("iteration", 0)) for entry in run.record.of_kind(RESTARTED)]
    return {at for cause, at in restarts if cause == EXPLOITED and (REPLAYED, at) not in restarts}


def _fits(mark: Mark, steps: NDArray[np.int64], iterations: NDArray[np.float64], parts: Sequence[Part]) -> bool:
    """Whether the row after an entry is the one that it was written for. Rows may have been sorted or deleted."""
    row, entry = mark
    if not any(entry["rows"].get(part.file) in part.numbers for part in parts):  # That very row is damaged.
        return True
    return bool(steps[row] == entry.get("step")) and entry.get("iteration") in (None, iterations[row])
