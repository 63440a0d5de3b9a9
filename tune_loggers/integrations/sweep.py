"""What concerns a sweep as a whole: trials that end without a word, and files that are not stored yet."""

from __future__ import annotations

import os
import posixpath
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from tune_loggers.core.options import Options
from tune_loggers.core.problems import Problems
from tune_loggers.formats.record import ENDED, FAILED, FINISHED, INTERRUPTED, REPLACED, RecordFile
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.trial_run import TrialRun, open_trial_mirror
from tune_loggers.loggers.existing_logs import ExistingLogs
from tune_loggers.storage.location import Location
from tune_loggers.storage.mirror import Mirror
from tune_loggers.storage.publisher import publisher

_SEARCH_SECONDS = 1.0


class Unsettled:
    """The trials, by directory name, whose stored logs may still need something from this driver or the next."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._mirrors: dict[str, Mirror] = {}
        #: Those that failed or have not ended, which ``restart_errored`` and its like may replace.
        self._unfinished: set[str] = set()
        self._ended: WeakSet[Any] = WeakSet()
        self._earlier: dict[str, Any] = {}
        self._searched_at = time.monotonic()
        self.was_restored = False

    def opened(self, run: TrialRun) -> None:
        if run.mirror:
            self._mirrors[name := _name(run.mirror.location)] = run.mirror
            self._unfinished.add(name)

    def ended(self, trial: Any, status: str) -> None:
        if hasattr(trial, "status"):
            self._ended.add(trial)
        if status == FINISHED and (location := ray_private.stored_location(trial)):
            self._unfinished.discard(_name(location))

    def failed_unannounced(self, trials: list[Any], now: bool = False) -> list[Any]:
        """Tune calls no hook when it gives a trial up because a reused actor could not be reset."""
        if not now and time.monotonic() < self._searched_at + _SEARCH_SECONDS:
            return []
        self._searched_at = time.monotonic()
        return [trial for trial in trials if getattr(trial, "status", "") == "ERROR" and trial not in self._ended]

    def state(self) -> dict[str, Any]:
        self._mirrors = {name: mirror for name, mirror in self._mirrors.items() if mirror.is_open}
        return {"unstored": list(self._mirrors), "unfinished": list(self._unfinished)}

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
        statuses = {_name(location): trial.status for location, trial in located}
        sweep = ray_private.stored_sweep(trials[0])
        self._unfinished.update(statuses.keys() & earlier["unfinished"])
        for name in {*earlier["unstored"], *earlier["unfinished"]}:
            # With resume_unfinished=False, Tune calls the trials that it skips terminated too.
            ended = INTERRUPTED if name in earlier["unfinished"] else FINISHED
            status = {"TERMINATED": ended, "ERROR": FAILED, None: REPLACED}.get(statuses.get(name))
            if sweep and status and (status == REPLACED or name in earlier["unstored"]):
                self._problems.attempt(partial(self._settle, sweep / name, status, options))

    def _settle(self, location: Location, status: str, options: Options) -> None:
        mirror = self._mirrors[_name(location)] = open_trial_mirror(location, None, self._problems, options)
        try:
            mirror.takeover.connect()
        except OSError:
            mirror.abandon()
            raise
        existing = ExistingLogs(mirror)
        if existing.record and existing.record.status != status:
            error = existing.record.last(ENDED).get("error")
            RecordFile(mirror).add(ENDED, existing.rows, status=status, **({"error": error} if error else {}))
        mirror.close(wait=False)

    def wait_for_storage(self) -> None:
        publisher.wait(self._mirrors.values())


def _name(location: Location) -> str:
    return posixpath.basename(location.path)


def lend_files_at_trial_ends(run_of: Callable[[Any], TrialRun | None]) -> None:
    """Let every callback find our files in ``trial.local_path`` as a trial ends, as MLflow's expects to.

    They are taken back at once, since Tune would copy whatever lies there again with every sync.
    """

    def with_files(hook: Callable[..., None], *, trial: Any, **info: Any) -> None:
        run = run_of(trial)
        lent = run.lend_files() if run else []
        try:
            hook(trial=trial, **info)
        finally:
            for path in lent:
                with suppress(OSError):
                    os.remove(path)

    ray_private.wrap_trial_ends(with_files)
