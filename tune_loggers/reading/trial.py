"""One run as one table: ``trial``, ``step``, the metrics and ``config/...``."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, TRIAL, WALL_TIME, as_numpy, concatenate, floats_of, floats_under, is_metric
from tune_loggers.core.decoding import UnreadableError
from tune_loggers.core.names import EVENTS, ITERATION, PARAMS_JSON, PROGRESS_FILE, RECORD_FILE, SINCE_RESTORE
from tune_loggers.core.options import suggestion
from tune_loggers.formats.record import (
    AXIS,
    CHECKPOINT,
    CONTINUED,
    EXPLOITED,
    OPENED,
    PARTIAL,
    REPLAYED,
    RESET,
    RESTARTED,
    Entry,
    Segment,
)
from tune_loggers.reading.axis import as_steps, config_changes, guess_current_rows
from tune_loggers.reading.configs import part_of_trial
from tune_loggers.reading.runs import ERROR_FILE, StoredRun
from tune_loggers.reading.sources import FileRows, Request, Sources, with_first

#: A column of the steps that another tool logged, whichever x axis was asked for. It is missing if the rows are only
#: counted. `reading.jobs` needs it, and removes it. No file can have this name.
OWN_STEP = "\0step"

_MAX_SLICES = 100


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
    step_key: str | None = None
    #: How many results the run record or the iteration numbers imply, and the files lack.
    missing: int = 0
    #: The highest ``training_iteration``, if the rows count it one by one.
    iterations: int | None = None
    #: Whether the rows come from event files that hold HParams.
    has_hparams: bool = False
    #: Whether later rows were left out.
    is_cut: bool = False
    #: The names of all its columns, also those that were not read.
    logged: Collection[str] = ()
    #: For other tools' logs: the runs that were joined to ``run``, and the job's folder if it has no other trial.
    others: Sequence[StoredRun] = ()
    home: StoredRun | None = None
    #: Whether a ``seed`` column split its file.
    is_one_of_a_file: bool = False
    #: If the files do not show for sure that this is one whole trial, the reason.
    doubt: str | None = None

    @property
    def steps(self) -> NDArray[Any]:
        return as_numpy(self.table[STEP])

    def numbers(self, name: str) -> NDArray[np.float64]:
        """A column as floats, with NaN where it has no number. All are NaN if there is no such column."""
        return floats_under(self.table, name)

    def only(self, keep: NDArray[np.bool_]) -> Trial:
        """The trial with only these rows."""
        kept_before = np.concatenate([[0], np.cumsum(keep)])
        # A checkpoint goes with the row that it is of.
        marks = [mark for mark in self.marks if mark.entry["entry"] != CHECKPOINT or keep[mark.row - 1]]
        marks = [mark._replace(row=int(kept_before[mark.row])) for mark in marks]
        # Slices copy nothing, so a repeated config stays one value in memory.
        ranges = np.diff(keep, prepend=False, append=False).nonzero()[0].reshape(-1, 2)
        slices = [self.table[start:end] for start, end in ranges.tolist()] if 0 < len(ranges) <= _MAX_SLICES else None
        return self._replace(table=pa.concat_tables(slices) if slices else self.table.filter(keep), marks=marks)

    def until(self, step: float) -> Trial | None:
        """The trial with only the rows up to this step, or None if there are none."""
        keep = self.steps <= step
        if keep.all():
            return self
        return self.only(keep)._replace(is_cut=True) if keep.any() else None


def read_trial(run: StoredRun, request: Request) -> Trial | None:
    """Each segment of the run comes from the best file that has it. None if there are no results."""
    if run.folder.error:
        raise run.folder.error
    sources = Sources(run, request)
    found = [rows for segment in _segments(run) for rows in sources.rows_in(segment)]
    if not found:
        _check_is_empty(run)
        return None
    table = concatenate([rows.table for rows in found])
    marks = _marks(run, found)
    is_straight = np.array_equal(floats_under(table, ITERATION), np.arange(1, table.num_rows + 1))  # as most runs are
    may_have_restarts = not is_straight or any(run.record.of_kind(RESTARTED))
    keep = _current_rows(run, table, found) if may_have_restarts and not request.all_rows else None
    skipped, iterations = _skipped_iterations(run, table, marks, found, is_straight)
    missing = max(sources.missing_rows(), skipped)
    if run.is_foreign and found[-1].step_key:
        table = table.append_column(OWN_STEP, table[STEP])
    if request.step_key or request.wall_time:
        table = _with_chosen_axes(table, found, request, sources.names)
    table = with_first(table, TRIAL, pa.repeat(pa.scalar(run.name, pa.string()), table.num_rows))
    request.names_seen.update(sources.names, filter(OWN_STEP.__ne__, table.schema.names))
    may_be_sub_run = not run.record and (found[0].file == EVENTS or run.other_log)
    part = part_of_trial(run, sources.hparams) if may_be_sub_run else ""
    replayed = 0 if keep is None else int((~keep).sum())
    superseded, step_key = sources.superseded + replayed, request.step_key or found[-1].step_key
    trial = Trial(run.name, table, superseded, part, marks, run, step_key, missing, iterations, bool(sources.hparams))
    trial = trial._replace(logged=sources.names)
    return trial.only(keep) if keep is not None and replayed else trial


def _skipped_iterations(
    run: StoredRun, table: pa.Table, marks: Sequence[Mark], found: Sequence[FileRows], is_straight: bool
) -> tuple[int, int | None]:
    """How many iterations have no row, and the highest. Nothing is implied unless the rows count one by one."""
    if any(rows.file == EVENTS or run.record.about(rows.file, PARTIAL) for rows in found):  # Those may be filtered.
        return 0, None
    if is_straight and table.num_rows > 1:
        return 0, table.num_rows
    iterations = floats_under(table, ITERATION)
    if not np.isfinite(iterations).all():
        return 0, None
    strides, since_restore = np.diff(iterations), floats_under(table, SINCE_RESTORE)
    if not (np.median(strides) == 1 if strides.size else np.isfinite(since_restore[0])):
        return 0, None
    # Gaps are below the highest iteration so far only after a replay, or in a file that someone has sorted.
    gaps = np.diff(np.maximum.accumulate(iterations), prepend=0) - 1
    # A trial that takes over other weights carries on their count, so only the rows since then can be missing.
    may_jump = np.full(len(gaps), run.under_pbt and not run.record)
    may_jump[[row for row, entry in marks if _is_from_elsewhere(entry)]] = True
    gaps = np.where(may_jump, np.minimum(gaps, np.nan_to_num(since_restore - 1)), gaps)
    skipped = min(gaps.clip(0).sum(), iterations.max() - len(np.unique(iterations[iterations > 0])))
    return max(int(skipped), 0), int(iterations.max())


def _is_from_elsewhere(entry: Entry) -> bool:
    """Whether a restart is from weights that the run did not save itself, whose path would be a bare name."""
    return entry.get("cause") in (EXPLOITED, RESET) or "/" in str(entry.get("checkpoint"))


def _check_is_empty(run: StoredRun) -> None:
    """Raise if a run that gave no rows seems to have some that could not be read."""
    if run.failures:
        raise UnreadableError("; ".join(f"{name}: {cause}" for name, cause in run.failures.items()))
    if count := run.recorded_results:
        raise UnreadableError(f"{RECORD_FILE} counts {count} result(s), but their files are missing or empty")
    if not (run.logs or run.record or ERROR_FILE in run.files) and PARAMS_JSON in run.files:
        raise UnreadableError(f"it has {PARAMS_JSON}, but no log")


def _with_chosen_axes(table: pa.Table, found: Sequence[FileRows], request: Request, names: set[str]) -> pa.Table:
    """Add ``wall_time``, and put the chosen column in place of the automatic steps."""
    key, columns = request.step_key, table.schema.names
    times = np.concatenate([rows.times for rows in found])
    if key is not None:
        if key == WALL_TIME:
            column = pa.array(times)
        elif key == STEP:  # A metric of that name has become "step (2)".
            column = table[f"{STEP} (2)" if f"{STEP} (2)" in columns else STEP]
        elif key == ITERATION:  # Events, and a filtered CSV, have it without having a column.
            column = pa.array(np.concatenate([rows.iterations for rows in found]), from_pandas=True)
            column = column.cast(pa.int64(), safe=False)
        elif key in columns:
            column = table[key]
        else:
            column = table[STEP] if all(rows.step_key == key for rows in found) else pa.nulls(1)
        if (steps := as_steps(column)) is None:
            hint = suggestion(key, filter(is_metric, names - {key}))
            raise UnreadableError(f"it has no numbers under {key!r} to use as steps.{hint}".rstrip("."))
        table = table.set_column(0, STEP, steps)
    if request.wall_time:
        if WALL_TIME in columns and np.array_equal(floats_of(table[WALL_TIME]), times, equal_nan=True):
            table = table.drop_columns([WALL_TIME])
        table = with_first(table, WALL_TIME, pa.array(times, from_pandas=True), place=1)
    return table


def _segments(run: StoredRun) -> list[Segment]:
    """The record's segments, adjusted for files that Ray's loggers wrote beside ours, which it does not count."""
    record, segments = run.record, run.record.segments
    rays = run.logs.keys() - record.written_files
    if not (rays and next(record.of_kind(OPENED), {}).get("trial_id")):
        return segments
    if next(iter(run.logs)) in rays:  # It is the most exact.
        return [Segment({}, {}, is_recorded=False)]
    return [segment._replace(end={**segment.end, **dict.fromkeys(rays, -math.inf)}) for segment in segments]


def _marks(run: StoredRun, found: Sequence[FileRows], kinds: Sequence[str] = (RESTARTED, CHECKPOINT)) -> list[Mark]:
    marks, rows_before = [], 0
    for rows in found:
        for number, entry in run.record.about(rows.file, *kinds):
            # A checkpoint stands after its row, and any other entry before its own.
            own_row = number - (entry["entry"] == CHECKPOINT)
            if rows.numbers[0] <= own_row <= rows.numbers[-1]:
                row = int(np.searchsorted(rows.numbers, number))
                # Replaying a PBT schedule restarts a trial from its own latest checkpoint, which is no exploit.
                is_own = entry.get("cause") == EXPLOITED and "/" not in str(entry.get("checkpoint"))
                if is_own and row and rows.iterations[row] == rows.iterations[row - 1] + 1:
                    entry = entry | {"cause": CONTINUED, "donor": None}  # noqa: PLW2901
                marks.append(Mark(rows_before + row, entry))
        rows_before += len(rows.numbers)
    return marks


def _current_rows(run: StoredRun, table: pa.Table, found: Sequence[FileRows]) -> NDArray[np.bool_]:
    """Which rows to keep. A replay from iteration n supersedes those from n on, since the last exploit or reset."""
    steps, iterations = as_numpy(table[STEP]), np.concatenate([rows.iterations for rows in found])
    unrecorded = np.concatenate([np.full(len(rows.numbers), not rows.is_recorded) for rows in found])
    restarts = _marks(run, found, [RESTARTED])
    fits = all(_fits(mark, steps, iterations, found) for mark in restarts + _marks(run, found, [AXIS]))
    if restarts and any(rows.file == PROGRESS_FILE for rows in found):  # Sorted rows can fit the entries by chance.
        going_back = ((np.diff(iterations) < 0) & ~unrecorded[1:]).nonzero()[0] + 1
        fits = fits and set(going_back.tolist()) <= {mark.row for mark in restarts}
    if not fits:
        if restarts:
            run.warn(RECORD_FILE, "does not match the rows, which may have been edited, so restarts are inferred")
        restarts, unrecorded = [], np.ones(len(steps), bool)
    keep = None
    if unrecorded.any():
        keep = guess_current_rows(table, unrecorded, run.under_pbt, _exploits(run), partial(run.warn, found[-1].file))
    keep = np.ones(len(steps), bool) if keep is None else keep
    exploits = np.flatnonzero(config_changes(table) & unrecorded).tolist() if restarts and unrecorded.any() else []
    exploits += [row for row, entry in restarts if entry.get("cause") in (EXPLOITED, RESET)]
    for row, entry in restarts:
        if entry.get("cause") == REPLAYED:
            since = slice(max([0, *(first for first in exploits if first <= row)]), row)
            by_iteration = iterations[since] - iterations[row]
            keep[since] &= np.where(np.isnan(by_iteration), steps[since] < steps[row], by_iteration < 0)
    return keep


def _exploits(run: StoredRun) -> set[int]:
    """The iterations that the record knows only as the first after an exploit."""
    restarts = [(entry.get("cause"), entry.get("iteration", 0)) for entry in run.record.of_kind(RESTARTED)]
    return {at for cause, at in restarts if cause == EXPLOITED and (REPLAYED, at) not in restarts}


def _fits(mark: Mark, steps: NDArray[np.int64], iterations: NDArray[np.float64], found: Sequence[FileRows]) -> bool:
    """Whether the row after an entry is the one that it was written for. Rows may have been sorted or deleted."""
    row, entry = mark
    if not any(entry["rows"].get(rows.file) in rows.numbers for rows in found):  # That very row is damaged.
        return True
    return bool(steps[row] == entry.get("step")) and entry.get("iteration") in (None, iterations[row])
