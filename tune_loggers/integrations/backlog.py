"""What a trial logs while its history cannot be fetched, kept so that it can be logged again after that history."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import methodcaller
from typing import Any

from tune_loggers.core.names import ITERATION
from tune_loggers.integrations.shared_run import SharedRun

_MAX_CALLS = 10_000


class Backlog:
    """Stands in for a `SharedRun`: it passes each call on, and keeps it.

    Joining the files themselves would not do. A CSV's columns, the steps and the record all depend on earlier rows.
    """

    def __init__(self, run: SharedRun) -> None:
        self._run = run
        self._calls: list[Callable[[SharedRun], object]] = []
        self.first_iteration: Any = None

    def __getattr__(self, method: str) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            self._calls.append(methodcaller(method, *arguments))
            getattr(self._run, method)(*arguments)

        return call

    def log(self, result: dict[str, Any], loggers: list[Any]) -> None:
        """The next run has other loggers, so what is kept is the callback that these belong to."""
        key = next(key for key, share in self._run.shares.items() if share.all_loggers is loggers)
        with suppress(Exception):  # Its arrays are the caller's. What cannot be copied is kept as it is.
            result = copy.deepcopy(result)
        self.first_iteration = self.first_iteration or result.get(ITERATION, 1)
        self._calls.append(lambda run: run.log(result, run.shares[key].all_loggers))
        self._run.log(result, loggers)

    @property
    def is_full(self) -> bool:
        return len(self._calls) > _MAX_CALLS

    def replay(self, run: SharedRun) -> None:
        run.problems.attempt(*(partial(call, run) for call in self._calls))
