"""Tune callbacks: a thin map from Tune's hooks to each trial's `TrialRun`."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import takewhile
from typing import TYPE_CHECKING, Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from ray.tune import logger as stock
from ray.tune.result import DEFAULT_METRIC

from tune_loggers.core.config import Config, HParamColumns, config_cells
from tune_loggers.core.names import ITERATION
from tune_loggers.core.options import OptionKeywords, Options, checked_tags
from tune_loggers.core.origin import origin_of_this_process
from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import Simplifier, valid_text
from tune_loggers.formats.record import FAILED, FINISHED, INTERRUPTED, PAUSED
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.monitor import Monitor
from tune_loggers.integrations.search_space import described_space, inexact_keys
from tune_loggers.integrations.trial_run import TrialRun
from tune_loggers.integrations.unsettled_trials import UnsettledTrials
from tune_loggers.loggers.csv import CSVLogger
from tune_loggers.loggers.json import JsonLogger
from tune_loggers.loggers.record_writer import Description, checked_description
from tune_loggers.loggers.run import LoggerClass
from tune_loggers.loggers.tf2 import TF2Logger
from tune_loggers.loggers.unified import checked_loggers

if TYPE_CHECKING:
    from typing_extensions import Unpack

_Relay = Problems  # Pickles of the first release name this class, as the type of the attribute `_relay`.

# By the trial's id. Callbacks that Ray builds from RAY_TUNE_CALLBACKS find each other's runs only here.
_runs: WeakValueDictionary[int, TrialRun] = WeakValueDictionary()
# The trials that have had a run. One that ends without starting is opened and closed by each callback in turn.
_opened: WeakSet[Any] = WeakSet()

# What `_reset_live_state` sets, and a pickle leaves out.
_LIVE_STATE = {"_runs", "_logged_by_another", "_callback_before", "_watched", "_waiting_for_storage"}
_LIVE_STATE |= {"_unsettled", "_columns", "_previewed", "_checked_options", "_from_tune", "_trials", "_monitor"}


class _Callback(stock.LoggerCallback):
    """The base of our callbacks. If several are adjacent, the first writes each result for all, to flatten it once."""

    #: The built-in logger whose files this callback writes.
    _format: ClassVar[LoggerClass | None] = None
    # What `logger_callbacks` sets. Earlier pickles have none of them.
    _classes: Sequence[LoggerClass] = ()
    _tags: Sequence[str] = ()
    _has_extras = False  # whether there are loggers of the user's
    _description = Description(launch=None)

    def __init__(self, **options: Unpack[OptionKeywords]) -> None:
        # The stock classes' __init__ is skipped: it sets up their files, and one imports torch.
        self._options = Options(options).keywords()
        #: Reports problems. The callbacks of one `logger_callbacks` share it. Stored pickles fix its name.
        self._relay = Problems(self._options["strict"])
        self._reset_live_state()

    def _reset_live_state(self) -> None:
        self._runs: dict[Any, TrialRun] = {}
        #: The trials that another callback of this format logs.
        self._logged_by_another: WeakSet[Any] = WeakSet()
        self._is_set_up = False
        self._callback_before: object = None
        #: The running trials whose memory and pauses this callback records. Only one callback does that for a trial.
        self._watched: set[Any] = set()
        self._waiting_for_storage: set[TrialRun] = set()
        self._unsettled = UnsettledTrials(self._relay)
        self._columns = HParamColumns()
        self._previewed: WeakSet[Any] = WeakSet()  # the trials whose configs `_columns` has seen
        self._checked_options = Options(self._options)
        self._from_tune: Description = {}  # the goal and search space that Tune was given
        self._trials: list[Any] = []
        self._monitor: Monitor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _LIVE_STATE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset_live_state()

    def get_state(self) -> dict[str, Any]:
        return {"hparam_columns": dict(self._columns.written), **self._unsettled.state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self._columns.written.update(state.get("hparam_columns", {}))
        self._unsettled.restore(state)

    def setup(self, *args: Any, **info: Any) -> None:
        self._runs, self._is_set_up = {}, True
        self._callback_before = ray_private.callback_before(self)
        self._from_tune = _goal_and_space(self._description)
        if "launch" in self._description:  # git can answer while Tune starts the first trial.
            origin_of_this_process(self._description["launch"])
        ray_private.wrap_trial_ends(_with_files_in_staging)

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        self._unsettled.settle_earlier_trials(trials, self._checked_options)

    def log_trial_start(self, trial: Any) -> None:
        if run := self._runs.get(trial):  # resumed after a pause or failure, perhaps with a new config
            run.writer.configure_for(id(self), trial.config)
        if run := run or self._open(trial):
            run.started()
            if run.watcher is self:
                self._watched.add(trial)

    def log_trial_result(self, iteration: int, trial: Any, result: dict[str, Any]) -> None:
        if run := self._runs.get(trial) or self._open(trial):
            run.log(self, result)
            if run.watcher is self:
                self._watched.add(trial)

    def log_trial_save(self, trial: Any) -> None:
        if run := self._runs.get(trial):
            run.saved()

    def on_trial_recover(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        if run := self._runs.get(trial):
            run.failed_and_retries()

    def on_step_end(self, iteration: int, trials: list[Any], **info: Any) -> None:
        """Tune has no hook for a pause, and one trial's result may pause another, so each running one is looked at."""
        for run in list(self._waiting_for_storage):
            run.catch_up_with_storage()
            if not run.waits_for_storage:
                self._waiting_for_storage.remove(run)
        for trial in [trial for trial in self._watched if trial.status == "PAUSED"]:
            self._watched.remove(trial)
            self._runs[trial].paused()
        for trial in self._unsettled.failed_without_hook(trials):
            self.on_trial_error(iteration, trials, trial)
        if self._monitor and self._monitor.has_work():
            self._record_samples(self._monitor)

    def _record_samples(self, monitor: Monitor) -> None:
        with ignoring(Exception):  # A sample is never worth a trial.
            for trial, sample in monitor.new_samples(self._watched).items():
                if trial in self._watched:
                    self._runs[trial].writer.add_sample(sample)

    def log_trial_end(self, trial: Any, failed: bool = False) -> None:
        self._end(trial, FAILED if failed else FINISHED)

    def _end(self, trial: Any, status: str, error: BaseException | None = None) -> None:
        run = self._runs.get(trial) or self._open(trial)  # One that never started still needs its status.
        self._unsettled.ended(trial, status)
        if run is not None:
            del self._runs[trial]
            self._record_returned_number_as_goal(run)
            self._watched.discard(trial)
            self._waiting_for_storage.discard(run)
            reason = error or (ray_private.trial_error(trial) if status == FAILED else None)
            self._relay.attempt(partial(run.leave, self, status, reason))

    def _record_returned_number_as_goal(self, run: TrialRun) -> None:
        """If a function returns a bare number, Tune logs it as ``_metric``. Given only a mode, that is the goal."""
        told = {**self._from_tune, **self._description}
        has_number = DEFAULT_METRIC in getattr(run.trial, "last_result", ())
        if has_number and "mode" in told and "metric" not in told and run.callbacks[0] is self:
            self._relay.attempt(partial(run.writer.describe, {"metric": DEFAULT_METRIC, "mode": told["mode"]}))

    def on_experiment_end(self, trials: list[Any], **info: Any) -> None:
        """Close the trials that have not ended, and wait until storage has everything."""
        raised = sys.exc_info()[1]  # Tune calls this while it handles the error that ends the experiment.
        culprit = ray_private.trial_that_raised(raised)
        try:
            ends = [partial(self._end, culprit, FAILED, raised)] if culprit else []
            for trial in {*self._runs, *self._unsettled.failed_without_hook(trials, now=True)} - {culprit}:
                status = {"ERROR": FAILED, "PAUSED": PAUSED}.get(getattr(trial, "status", ""), INTERRUPTED)
                ends.append(partial(self._end, trial, status))
            self._relay.attempt(*ends, partial(self._unsettled.wait_for_storage, trials, self._checked_options))
        finally:
            if self._monitor:
                self._monitor.close()
            self._reset_live_state()

    def _open(self, trial: Any) -> TrialRun | None:
        run = _runs.get(id(trial))
        # Ray adds the callbacks of RAY_TUNE_CALLBACKS even to the same ones given in code. Only one may write.
        formats = [other._format for other in run.callbacks] if run and not run.is_closed else []
        if trial in self._logged_by_another or (self._format and self._format in formats):
            self._logged_by_another.add(trial)
            return None
        try:
            if run is None or run.is_closed:
                trial.init_local_path()
                is_new = self._is_set_up and not (self._unsettled.was_restored or _may_have_logs(trial))
                _opened.add(trial)
                run = _runs[id(trial)] = TrialRun(
                    trial, self._relay, self._checked_options, self._tags, self._has_extras, is_new
                )
            self._unsettled.opened(run)
            classes = self._classes or ([self._format] if self._format else [])
            follows = bool(run.callbacks) and self._follows(run.callbacks[-1])
            run.join(self, follows, classes, self._checked_options, self._columns)
            if len(run.callbacks) == 1:
                outputs: Description = {"output_files": files} if (files := ray_private.output_files(trial)) else {}
                run.writer.describe({**self._from_tune, **self._description, **outputs})
        except Exception as error:
            self._relay.report(f"{type(self).__name__} cannot log {trial}", error)
            return None
        self._runs[trial] = run
        # A subclass that overrides on_step_end may not call ours, so another callback takes over the watching.
        if run.watcher is None or not run.watcher._keeps_our_hooks("on_step_end"):
            run.watcher = self
            if every := self._checked_options.system_every:
                self._monitor = self._monitor or Monitor(every)
        if run.waits_for_storage:
            self._waiting_for_storage.add(run)
        return run

    def _follows(self, previous: _Callback) -> bool:
        """Whether no code of the user's can come between the previous callback's result and this one's."""
        hooks = "on_trial_result", "log_trial_result", "log_trial_start", "log_trial_save", "log_trial_end"
        if not (previous._keeps_our_hooks(*hooks) and self._keeps_our_hooks(*hooks)):
            return False  # An override may edit or add results.
        if self._callback_before is None:  # Tune does not call it directly, so go by what `logger_callbacks` made.
            return previous._relay is self._relay
        return previous is self._callback_before

    def _keeps_our_hooks(self, *hooks: str) -> bool:
        return all(getattr(getattr(self, hook), "__func__", None) is getattr(_Callback, hook) for hook in hooks)


def _with_files_in_staging(hook: Callable[..., None], *, trial: Any, **info: Any) -> None:
    """Let every callback find our files in ``trial.local_path`` as a trial ends, as MLflow's expects to.

    They are removed at once, since Tune would copy whatever lies there again with every sync.
    """
    with ExitStack() as stack:
        if run := _runs.get(id(trial)):
            run.link_files_into_staging(stack)
        hook(trial=trial, **info)


def _goal_and_space(given: Description) -> Description:
    """The metric, mode and search space that Tune was given. If Ray's internals have changed, they are left out."""
    told: Description = {}
    with ignoring(Exception):
        metric, mode = ray_private.goal_of_the_sweep()
        if metric and given.get("metric", metric) == metric:  # Tune's mode says nothing of another metric.
            told["metric"], told["mode"] = Simplifier().plain([metric, mode])
        elif mode and "metric" not in given:
            told["mode"] = mode
    with ignoring(Exception):
        space = ray_private.space_of_the_sweep()
        told["search_space"], told["inexact_keys"] = described_space(space), list(map(valid_text, inexact_keys(space)))
        for other in ray_private.other_spaces_of_the_sweep():
            told["search_space"] = described_space(other) | told["search_space"]
    return told


def _may_have_logs(trial: Any) -> bool:
    return bool(trial in _opened or trial.checkpoint or ITERATION in trial.last_result)


class CSVLoggerCallback(_Callback, stock.CSVLoggerCallback):
    """Writes each trial's ``progress.csv``, in place of Ray's callback of this name.

    Args:
        **options: The logging options; `Logger` lists them.
    """

    _format = CSVLogger


class JsonLoggerCallback(_Callback, stock.JsonLoggerCallback):
    """Writes each trial's ``result.json`` and params files, in place of Ray's callback of this name.

    Args:
        **options: The logging options; `Logger` lists them.
    """

    _format = JsonLogger

    def update_config(self, trial: Any, config: dict[str, Any]) -> None:
        """Rewrite a trial's params files, as Ray's callback does.

        Args:
            trial: Tune's trial.
            config: Its new hyperparameters.
        """
        if run := self._runs.get(trial) or self._open(trial):
            run.writer.configure_for(id(self), config)


class TF2LoggerCallback(_Callback, stock.TBXLoggerCallback):
    """Writes each trial's TensorBoard events, in place of Ray's ``TBXLoggerCallback``.

    Args:
        **options: The logging options; `Logger` lists them.
    """

    _format = TF2Logger

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        super().on_step_begin(iteration, trials, **info)
        self._trials = trials  # Tune adds to this very list.
        if trials and not self._previewed:
            self._preview_configs(trials, trials[0])
            if location := ray_private.stored_sweep(trials[0]):
                command = shlex.join(["tensorboard", "--logdir", str(location)])
                print(f"tune_loggers writes to storage, not to the directory that Tune names. Run: `{command}`")

    def _open(self, trial: Any) -> TrialRun | None:
        self._preview_configs(self._trials, trial)
        return super()._open(trial)

    def _preview_configs(self, trials: list[Any], trial: Any) -> None:
        """Learn the columns' types before a trial's row is written: as it starts, or ends without starting."""
        if trial not in self._previewed:
            unseen = list(takewhile(lambda other: other not in self._previewed, reversed(trials)))  # Tune appends.
            self._previewed.update(unseen)
            if self._options["hparams"]:
                secrets = Secrets(self._checked_options.mask_secrets)
                self._columns.expect(config_cells(Config(other.config, secrets).plain) for other in unseen)


class UsersLoggersCallback(_Callback):
    """Runs the further classes that `logger_callbacks` was given."""


def logger_callbacks(
    *,
    loggers: Iterable[LoggerClass] = (),
    tags: Iterable[str] = (),
    metric: str | None = None,
    mode: str | None = None,
    origin: bool = True,
    **options: Unpack[OptionKeywords],
) -> list[stock.LoggerCallback]:
    """The callbacks that replace Ray's default loggers: ``RunConfig(callbacks=logger_callbacks())``.

    They flatten and write each result once between them, unless another callback stands in between.

    Args:
        loggers: Further classes, as a creator takes them. One is constructed for each trial, and its files
            are stored with the trial's. A subclass of a built-in logger takes that one's place.
        tags: Labels for every trial. They go into the run record, where ``--where`` finds them, and into
            TensorBoard as text.
        metric: The flat name of the metric that the trials are judged by. The default is what Tune was told.
        mode: ``"min"`` or ``"max"``, whichever is better.
        origin: Record the command, the git commit and diff, the packages' versions and the host.
        **options: The logging options, such as ``exclude`` or ``upload_every``; `Logger` lists them.
    """
    kinds = CSVLoggerCallback, JsonLoggerCallback, TF2LoggerCallback
    callbacks: list[_Callback] = [kind(**options) for kind in kinds]
    further, tag_list = list(checked_loggers(loggers)), checked_tags(tags)
    description = checked_description(metric, mode, origin, callbacks[0]._checked_options.mask_secrets)
    has_extras = any(cls not in (CSVLogger, JsonLogger, TF2Logger) for cls in further)
    for callback in callbacks:
        callback._classes = [
            cls for cls in further if callback._format in getattr(getattr(cls, "func", cls), "__mro__", ())
        ]
        further = [cls for cls in further if cls not in callback._classes]
    if further:
        callbacks.append(UsersLoggersCallback(**options))
        callbacks[-1]._classes = further
    for callback in callbacks:
        callback._relay, callback._tags, callback._has_extras = callbacks[0]._relay, tag_list, has_extras
        callback._description = description
        callback._reset_live_state()
    return list(callbacks)
