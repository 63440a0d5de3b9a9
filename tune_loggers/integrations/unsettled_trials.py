"""Trials that end without a callback, and trials whose files are not stored yet."""

from __future__ import annotations

import time
from functools import partial
from typing import Any
from weakref import WeakSet

from tune_loggers.core.options import Options
from tune_loggers.core.problems import Problems
from tune_loggers.formats.record import ENDED, FAILED, FINISHED, INTERRUPTED, REPLACED, RecordFile
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.trial_run import TrialRun, open_trial_directory
from tune_loggers.loggers.timeline import ExistingLogs
from tune_loggers.storage.location import Location
from tune_loggers.storage.uploaded import UploadedDirectory, store_leftovers
from tune_loggers.storage.uploader import uploader

_SEARCH_SECONDS = 1.0


class UnsettledTrials:
    """The trials, by directory name, whose stored logs may still need something from this driver or the next."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._directories: dict[str, UploadedDirectory] = {}
        #: The trials that failed or have not ended, which ``restart_errored`` and its like may replace.
        self._unfinished: set[str] = set()
        self._ended: WeakSet[Any] = WeakSet()
        self._earlier: dict[str, Any] = {}  # the `state` of the driver before ``Tuner.restore``
        self._searched_at = time.monotonic()
        self.was_restored = False

    def opened(self, run: TrialRun) -> None:
        if run.uploaded:
            self._directories[name := run.uploaded.location.name] = run.uploaded
            self._unfinished.add(name)

    def ended(self, trial: Any, status: str) -> None:
        if hasattr(trial, "status"):
            self._ended.add(trial)
        if status == FINISHED and (location := ray_private.stored_location(trial)):
            self._unfinished.discard(location.name)

    def failed_without_hook(self, trials: list[Any], now: bool = False) -> list[Any]:
        """Tune calls no hook when it gives a trial up because a reused actor could not be reset."""
        if not now and time.monotonic() < self._searched_at + _SEARCH_SECONDS:
            return []
        self._searched_at = time.monotonic()
        return [trial for trial in trials if getattr(trial, "status", "") == "ERROR" and trial not in self._ended]

    def state(self) -> dict[str, Any]:
        self._directories = {name: uploaded for name, uploaded in self._directories.items() if uploaded.is_open}
        return {"unstored": list(self._directories), "unfinished": list(self._unfinished)}

    def restore(self, state: dict[str, Any]) -> None:
        self._earlier = {"unstored": [], "unfinished": [], **state}
        self.was_restored = True

    def settle_earlier_trials(self, trials: list[Any], options: Options) -> None:
        """After ``Tuner.restore``: finish storing the trials that had ended, and mark those that Tune has discarded."""
        if not self._earlier or not trials:
            return
        earlier, self._earlier = self._earlier, {}
        self._ended.update(trial for trial in trials if trial.status == "ERROR")
        located = [(location, trial) for trial in trials if (location := ray_private.stored_location(trial))]
        statuses = {location.name: trial.status for location, trial in located}
        sweep = ray_private.stored_sweep(trials[0])
        self._unfinished.update(statuses.keys() & earlier["unfinished"])
        settlements = []
        for name in {*earlier["unstored"], *earlier["unfinished"]}:
            # With resume_unfinished=False, Tune calls the trials that it skips terminated too.
            ended = INTERRUPTED if name in earlier["unfinished"] else FINISHED
            status = {"TERMINATED": ended, "ERROR": FAILED, None: REPLACED}.get(statuses.get(name))
            if sweep and status and (status == REPLACED or name in earlier["unstored"]):
                settlements.append(partial(self._settle, sweep / name, status, options))
        uploader.for_each(self._problems.attempt, settlements)
        if sweep:  # Also of the trials that will go on, since they may have to wait long for their turn.
            store_leftovers(sweep)

    def _settle(self, location: Location, status: str, options: Options) -> None:
        uploaded = self._directories[location.name] = open_trial_directory(location, None, self._problems, options)
        existing = ExistingLogs(uploaded.open())
        if existing.record and existing.record.status != status:
            error = existing.record.last(ENDED).get("error")
            RecordFile(uploaded).add(ENDED, existing.rows, status=status, **({"error": error} if error else {}))
        uploaded.close(wait=False)

    def wait_for_storage(self, trials: list[Any], options: Options) -> None:
        """Wait for all uploads. A killed driver's trials are settled here too, since Tune may have taken no step."""
        self.settle_earlier_trials(trials, options)
        uploader.wait(self._directories.values())
        if trials and (sweep := ray_private.stored_sweep(trials[0])):
            store_leftovers(sweep)
