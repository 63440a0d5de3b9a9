"""Where each result stands in its run: its step, and whether and why the run has restarted.

This is the only place that decides. The loggers read the decision from the row, and readers from the record.
"""

from __future__ import annotations

from dataclasses import dataclass

from tune_loggers.core.config import Config
from tune_loggers.core.flatten import Row
from tune_loggers.core.names import DONE, ITERATION, SINCE_RESTORE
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


@dataclass(slots=True, eq=False)
class Position:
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


def assign_step(row: Row, position: Position, step_key: str | None, config: Config, restart: Restart) -> None:
    """Fill in the row's step and restart, and move the position to that row."""
    get, key, stated = row.get, row.shape.step_key, True
    step = as_step(get(key))
    if step_key or key != position.key or not step:  # Mostly the axis stays as it is.
        key, step, stated = next_step(get, step_key, position.key, position.step)
    iteration = step if key == ITERATION and stated else as_step(get(ITERATION))
    since_restore = (as_step(get(SINCE_RESTORE)) or 0) if SINCE_RESTORE in row.shape.by_tag else 0
    is_done = DONE in row.shape.by_tag and get(DONE) is True
    row.step_key, row.step, row.stated = key, step, stated
    row.iteration, row.restart = iteration, None
    if restart is not position.restart:
        row.restart = (
            _cause(position, row, config, restart.cause, since_restore) if position.has_results else restart.cause
        )
        if row.restart == REPLAYED and not position.has_results:
            row.restart = CONTINUED
    elif since_restore == 1 or 0 < since_restore < position.since_restore:  # Ray's own sign of a restore
        row.restart = _cause(position, row, config, None, since_restore)
    position.has_results, position.key, position.step = True, key, step
    position.since_restore, position.is_done = since_restore, is_done
    position.config, position.restart = config, restart
    if iteration is not None:
        position.iteration = iteration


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
