"""A `Run` to which each of several callbacks brings its own loggers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tune_loggers.core.hparams import HParamColumns
from tune_loggers.core.names import PARAMS_JSON, PARAMS_PICKLE, PROGRESS_FILE, RESULT_FILE
from tune_loggers.core.options import Options
from tune_loggers.loggers.csv import CSVLogger
from tune_loggers.loggers.json import JsonLogger
from tune_loggers.loggers.run import LoggerClass, Run
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.uploaded import UploadedDirectory

# Event files are not among them, since a restored trial starts a new one.
_REWRITTEN_FILES = {CSVLogger: [PROGRESS_FILE], JsonLogger: [RESULT_FILE, PARAMS_JSON, PARAMS_PICKLE]}


@dataclass(eq=False)
class Share:
    """One callback's part of a trial."""

    loggers: list[Any]
    #: The callbacks that Tune gives the same result next. This one writes it for them.
    followers: list[Share] = field(default_factory=list)
    #: Its own loggers and theirs.
    all_loggers: list[Any] = field(default_factory=list)
    #: The result that an earlier callback has just written for this one.
    written: object = None


class SharedRun(Run):
    """A callback is known by its ``key``, which is its id."""

    def __init__(self, directory: Directory, config: Any, trial: Any, tags: Sequence[str], mask_secrets: bool) -> None:
        super().__init__(directory, config, trial=trial, tags=tags, mask_secrets=mask_secrets)
        self.shares: dict[int, Share] = {}

    def join(
        self, key: int, previous: int, classes: Sequence[LoggerClass], options: Options, columns: HParamColumns
    ) -> None:
        """Start a callback's loggers. It follows the ``previous`` callback, if there is one with that key."""
        self._remove_tunes_copies(classes)
        self.hparam_columns = columns
        loggers, leader = self.start(classes, options), self.shares.get(previous)
        share = self.shares[key] = Share(loggers, all_loggers=loggers.copy())
        for earlier in self.shares.values():
            if leader is earlier or leader in earlier.followers:
                earlier.followers.append(share)
                earlier.all_loggers += loggers
        self.open()

    def _remove_tunes_copies(self, classes: Sequence[LoggerClass]) -> None:
        """Ray's loggers, or an earlier release, may have begun the trial. Tune would sync what they left over ours."""
        if isinstance(self.directory, UploadedDirectory) and self.directory.has_resumed:
            for writer, names in _REWRITTEN_FILES.items():
                if any(isinstance(kind, type) and issubclass(kind, writer) for kind in classes):
                    for name in names:
                        Path(self.trial.local_path, name).unlink(missing_ok=True)

    def stop_following(self) -> None:
        """Have each callback write its own results from now on."""
        for share in self.shares.values():
            share.followers, share.all_loggers = [], share.loggers.copy()

    def configure_for(self, key: int, config: Any) -> None:
        self.configure(config)
        self.call(self.shares[key].loggers, "update_config", config)

    def add_to_record(self, kind: str, *arguments: Any) -> None:
        self.locked(self.record.add, kind, *arguments)
