"""Keep each run's trial from one refresh to the next, and tell which must be read again."""

from __future__ import annotations

from dataclasses import dataclass

from tune_loggers.core.names import PARAMS_JSON
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.stored_path import Stamp
from tune_loggers.reading.trial import Trial

#: A trial, or why it could not be read, or None if it has no results.
Outcome = Trial | str | None


@dataclass
class Kept:
    run: StoredRun
    #: All that the trial was made from.
    state: object
    outcome: Outcome = None
    #: A run that had trouble stays due, since the cause may pass, as when it is the network.
    is_due: bool = True

    def update(self, outcome: Outcome) -> None:
        self.outcome, self.is_due = outcome, isinstance(outcome, str) or bool(self.run.failures)


def carried_over(earlier: list[Kept], runs: list[StoredRun]) -> list[Kept]:
    """What is kept for each of the runs just found. One that has changed goes on from where its files were left."""
    by_place = {(kept.run.directory, kept.run.only_file): kept for kept in earlier}
    stamps = {run: run.stamps() for run in runs}
    carried = []
    for run in runs:
        old, state = by_place.get((run.directory, run.only_file)), _state(run, stamps)
        run.followers, run.warned = (old.run.followers, old.run.warned) if old else ({}, set())
        carried.append(old if old and old.state == state and not old.is_due else Kept(run, state))
    current = {run: kept.run for run, kept in zip(runs, carried, strict=True)}
    for run, kept_run in current.items():
        if kept_run is not run:  # Its relatives may have changed, and a sub-run has its parent's status.
            kept_run.parent = current[run.parent] if run.parent else None
            kept_run.children = [current[child] for child in run.children]
    return carried


def _state(run: StoredRun, stamps: dict[StoredRun, dict[str, Stamp]]) -> object:
    """A run without ``params.json`` may have its config from those around it, or from one inside it."""
    state: list[object] = [run.name, run.under_pbt, stamps[run]]
    if PARAMS_JSON not in stamps[run] and run.parent is None:
        state += [stamps[child] for child in run.children]
    while PARAMS_JSON not in stamps[run] and run.parent is not None:
        run = run.parent
        state.append(stamps[run].get(PARAMS_JSON) or (stamps[run], len(run.children)))
    return state
