"""Tune callbacks: a thin map from trial to logger."""

from __future__ import annotations

import re
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from ray.tune import logger as stock

from tune_loggers.core.flatten import Row
from tune_loggers.core.hparams import HParamColumns, config_cells
from tune_loggers.core.options import OptionKeywords, Options
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import plain_config
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.storage import PROGRESS_FILES, store_newer
from tune_loggers.integrations.trial_log import TrialLog
from tune_loggers.loggers.base import RowLogger, flatten_or_report
from tune_loggers.loggers.csv import CSVLogger
from tune_loggers.loggers.json import JsonLogger
from tune_loggers.loggers.tf2 import TF2Logger
from tune_loggers.storage.directory import RunDir

if TYPE_CHECKING:
    from typing_extensions import Unpack

# Ray adds the callbacks of RAY_TUNE_CALLBACKS even to the same ones given in code. Only one may write.
_writers: WeakValueDictionary[tuple[int, type], TrialLog] = WeakValueDictionary()


class _Relay:
    """Passes one flattened result along the callbacks of `logger_callbacks`.

    Each of them gets it at most once, so a dict that is filled anew and reported again is never
    mistaken for the last one.
    """

    def __init__(self, strict: bool) -> None:
        self.problems = Problems(strict)
        self.clear()

    def clear(self) -> None:
        self._result: Any = None
        self._top_level: Any = None
        self._row: Row | None = None
        self._takers: list[object] = []

    def row(self, taker: object, result: dict[str, Any]) -> Row | None:
        if result is self._result and taker not in self._takers and self._unchanged(result):
            self._takers.append(taker)
        else:
            self._row = flatten_or_report(result, self.problems)
            self._result, self._takers = result, [taker]
            self._top_level = result.copy() if type(result) is dict else None
        return self._row

    def _unchanged(self, result: dict[str, Any]) -> bool:
        try:
            return bool(result == self._top_level)
        except Exception:  # A replaced array has no truth value.
            return False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Relay, (self.problems.strict,)


class _Callback(stock.LoggerCallback):
    _logger_class: ClassVar[type[RowLogger]]
    _history_files: ClassVar[re.Pattern[str]]

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        # The stock classes' __init__ is skipped: it sets up their files, and one imports torch.
        self._options = Options(options).keywords()
        self._relay = _Relay(self._options["strict"])
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._logs: dict[Any, TrialLog] = {}
        self._left_to_twin: WeakSet[Any] = WeakSet()
        self._ended_last = 0  # an id, so that the trial is not kept alive

    def __getstate__(self) -> dict[str, Any]:
        per_experiment = ("_logs", "_left_to_twin", "_seen", "_columns")
        return {name: value for name, value in vars(self).items() if name not in per_experiment}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def setup(self, *args: Any, **info: Any) -> None:
        self._logs = {}

    def log_trial_start(self, trial: Any) -> None:
        if trial in self._logs:  # resumed after a pause or failure, perhaps with a new config
            self._logs[trial].update_config(trial.config)
        else:
            self._open(trial)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        log = self._logs.get(trial) or self._open(trial)
        if log is not None and (row := self._relay.row(self, result)) is not None:
            log.log(row)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        self._relay.clear()
        if trial in self._logs:
            if self._logs[trial].has_results:
                self._ended_last = id(trial)
            self._relay.problems.attempt(partial(self._close, trial, not failed))

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        """Tune syncs nothing after this point, so what storage still lacks is copied here."""
        try:
            unfinished = [partial(self._close_and_store, trial) for trial in self._logs]
            self._relay.problems.attempt(*unfinished, partial(self._store_if_unsynced, trials))
        finally:
            self._relay.clear()
            self._start_afresh()

    def _close_and_store(self, trial: Any) -> None:
        self._close(trial, None)
        store_newer(trial, self._is_stored)

    def _store_if_unsynced(self, trials: list[Any]) -> None:
        """Tune skips its last sync if the driver raises, or if it cannot snapshot a result's value."""
        # If storage has all of the trial that ended last, it has all of the others.
        last = [trial for trial in trials if id(trial) == self._ended_last]
        if any(store_newer(trial, self._is_stored) for trial in last):
            for trial in trials:
                store_newer(trial, self._is_stored)

    def _open(self, trial: Any) -> TrialLog | None:
        claim = (id(trial), self._logger_class)
        if claim in _writers or trial in self._left_to_twin:
            self._left_to_twin.add(trial)  # for good, since the twin gives up its claim as the trial ends
            return None
        try:
            trial.init_local_path()
            log = TrialLog(trial, partial(self._make_run, trial), partial(self._make_logger, trial), self._is_history)
        except Exception as error:
            self._relay.problems.report(f"{type(self).__name__} cannot log {trial}", error)
            return None
        self._logs[trial] = _writers[claim] = log
        return log

    def _close(self, trial: Any, succeeded: bool | None) -> None:
        _writers.pop((id(trial), self._logger_class), None)
        self._logs.pop(trial).close(succeeded)

    def _make_run(self, trial: Any, path: str) -> RunDir:
        run = RunDir(path, self._relay.problems)
        run.scratch = ray_private.unsynced_directory(trial) or run.path
        run.under_tune = True
        return run

    def _make_logger(self, trial: Any, config: Any, run: RunDir) -> RowLogger:
        return self._logger_class._create(config, run, trial, self._options)

    def _is_history(self, name: str) -> bool:
        return bool(self._history_files.fullmatch(name))

    def _is_stored(self, name: str) -> bool:
        return self._is_history(name)


class CSVLoggerCallback(_Callback, stock.CSVLoggerCallback):
    """Writes each trial's ``progress.csv``, in place of Ray's callback of this name."""

    _logger_class = CSVLogger
    _history_files = PROGRESS_FILES


class JsonLoggerCallback(_Callback, stock.JsonLoggerCallback):
    """Writes each trial's ``result.json`` and params files, in place of Ray's callback of this name."""

    _logger_class = JsonLogger
    _history_files = re.compile(r"result\.json")

    def update_config(self, trial: Any, config: dict[str, Any]) -> None:
        if log := self._logs.get(trial) or self._open(trial):
            log.update_config(config)

    def _is_stored(self, name: str) -> bool:
        return name.startswith("params.") or self._is_history(name)


class TF2LoggerCallback(_Callback, stock.TBXLoggerCallback):
    """Writes each trial's TensorBoard events, in place of Ray's ``TBXLoggerCallback``."""

    _logger_class = TF2Logger
    _history_files = re.compile(r"events\.out\.tfevents\..*")

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._columns = HParamColumns()
        self._seen: WeakSet[Any] = WeakSet()

    def get_state(self) -> dict[str, Any]:
        return {"hparam_columns": dict(self._columns.written)}

    def set_state(self, state: dict[str, Any]) -> None:
        self._columns.written.update(state.get("hparam_columns", {}))

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._look_ahead(trials, trial)
        super().on_trial_start(iteration, trials, trial, **info)

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._look_ahead(trials, trial)
        super().on_trial_complete(iteration, trials, trial, **info)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._look_ahead(trials, trial)
        super().on_trial_error(iteration, trials, trial, **info)

    def _look_ahead(self, trials: list[Any], trial: Any) -> None:
        """Learn the columns' types before a trial's row is written: as it starts, or ends without starting."""
        if self._options["hparams"] and trial not in self._seen:
            unseen = list(takewhile(lambda other: other not in self._seen, reversed(trials)))  # Tune appends.
            self._seen.update(unseen)
            self._columns.expect(config_cells(plain_config(other.config)[0]) for other in unseen)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        if trial not in self._logs:  # It ended without starting, and still needs its row and status.
            self._open(trial)
        super().log_trial_end(trial, failed)

    def _make_run(self, trial: Any, path: str) -> RunDir:
        run = super()._make_run(trial, path)
        run.hparam_columns = self._columns
        return run


def logger_callbacks(**options: Unpack[OptionKeywords]) -> list[stock.LoggerCallback]:
    """The three callbacks that replace Ray's default loggers: ``RunConfig(callbacks=logger_callbacks())``.

    They flatten each result once between them, so put a callback that edits results before all three.
    """
    callbacks = [CSVLoggerCallback(**options), JsonLoggerCallback(**options), TF2LoggerCallback(**options)]
    for callback in callbacks:
        callback._relay = callbacks[0]._relay
    return list(callbacks)
