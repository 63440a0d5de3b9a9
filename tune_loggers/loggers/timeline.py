"""Where each result stands in its run: its step, and whether and why the run has restarted.

This is the only place that decides. The loggers read the decision from the row, and readers from the record.
"""

from __future__ import annotations

from typing import NamedTuple

from tune_loggers.core.config import Config
from tune_loggers.core.flatten import Row
from tune_loggers.core.steps import as_step, next_step
from tune_loggers.formats.record import CONTINUED, REPLAYED, RESET


class Restart:
    """What is known of a restart before its first result comes. Each object stands for one restart."""

    def __init__(
        self,
        cause: str | None = None,
        checkpoint: str | None = None,
        donor: str | None = None,
        error: dict[str, str] | None = None,
    ) -> None:
        #: None leaves the cause to that result. `REPLAYED` becomes `CONTINUED` if no result is repeated.
        self.cause = cause
        self.checkpoint = checkpoint
        #: The directory name of the trial whose checkpoint was taken over.
        self.donor = donor
        #: The type and message of the error that led to it.
        self.error = error


class Position(NamedTuple):
    """Where a logger stands: the step and counters of the last result that it was given."""

    has_results: bool = False
    #: The step key that the axis follows, or "" while it counts results.
    key: str = ""
    step: int = 0
    iteration: int | None = None
    since_restore: int = 0
    is_done: bool = False
    config: Config | None = None
    #: The latest restart that had been announced by then.
    restart: Restart | None = None


def assign_step(row: Row, before: Position, step_key: str | None, config: Config, restart: Restart) -> Position:
    """Fill in the row's step and restart, and return the position after it."""
    step, iteration, count, is_done = row.shape.pick_counters([*row.numbers, *row.others, None])
    key, stated = row.shape.step_key, True
    # Mostly the axis stays as it is, and the counters are ordinary integers.
    if step_key or key != before.key or type(step) is not int or not 0 < step < 2**63:
        key, step, stated = next_step(row.get, step_key, before.key, before.step)
    if type(iteration) is not int or not 0 <= iteration < 2**63:
        iteration = as_step(iteration)
    if type(count) is not int:
        count = 0 if count is None else as_step(count) or 0
    row.step_key, row.step, row.stated, row.iteration = key, step, stated, iteration
    row.restart = None
    if restart is not before.restart:
        row.restart = _cause(before, row, config, restart.cause, count) if before.has_results else restart.cause
        if row.restart == REPLAYED and not before.has_results:
            row.restart = CONTINUED
    elif count == 1 or 0 < count < before.since_restore:  # Ray's own sign of a restore
        row.restart = _cause(before, row, config, None, count)
    iteration = before.iteration if iteration is None else iteration
    # Position(...) would take twice as long.
    return tuple.__new__(Position, (True, key, step, iteration, count, is_done is True, config, restart))


def _cause(before: Position, row: Row, config: Config, announced: str | None, since_restore: int) -> str:
    if announced not in (None, REPLAYED):
        return announced
    if row.iteration is not None and before.iteration is not None:
        ahead = row.iteration - before.iteration
    else:
        ahead = row.step - before.step if row.stated and row.step_key == before.key else 1
    # Several results may share an iteration, so an equal one is a repeat only after a known restore.
    repeats = ahead < 0 or (ahead == 0 and (announced is not None or since_restore == 1))
    if announced is None and before.config and before.config is not config and not config.is_like(before.config):
        return RESET if repeats or ahead > 1 else CONTINUED
    return REPLAYED if repeats else CONTINUED
