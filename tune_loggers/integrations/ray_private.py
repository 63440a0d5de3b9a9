"""Every use of Ray Tune's private or developer attributes. ``tests/with_ray/test_ray_private.py`` watches them."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray._private import state
from ray.tune.callback import CallbackList
from ray.tune.execution.tune_controller import TuneController
from ray.tune.result import DEFAULT_METRIC
from ray.tune.search.sample import Categorical, Domain
from ray.tune.search.search_generator import SearchGenerator

from tune_loggers.core.names import DONE
from tune_loggers.formats.record import error_in_traceback
from tune_loggers.storage.location import Location

#: Up to Ray 2.54, a Trainable takes a logger creator and drives the logger itself.
RAY_DRIVES_LOGGERS = "logger_creator" in inspect.signature(tune.Trainable.__init__).parameters


def rays_logger(trainable: Any) -> Any:
    """The logger that Ray drives, up to Ray 2.54."""
    return getattr(trainable, "_result_logger", None)


def give_logger(trainable: Any, logger: Any) -> None:
    """Make the logger's directory the Trainable's and, up to Ray 2.54, have Ray drive the logger."""
    trainable._logdir = logger.logdir
    if RAY_DRIVES_LOGGERS:
        trainable._result_logger = logger


def replace_logdir_setup(trainable: Any, set_up: Callable[[], object]) -> None:
    """From Ray 2.55, run ``set_up`` where Ray picks a directory: before ``setup`` and in ``reset``."""
    rays_own = getattr(type(trainable), "_setup_logdir", None)
    if rays_own is None:
        return

    def set_up_logdir() -> None:
        if getattr(trainable, "_storage", None):  # Under Tune, Ray also enters the working directory.
            rays_own(trainable)
        set_up()

    trainable._setup_logdir = set_up_logdir


def running_trainable() -> Any:
    """The Trainable whose actor this process is, or None."""
    actors = getattr(ray.get_runtime_context().worker, "actors", {})
    return next((actor for actor in actors.values() if isinstance(actor, tune.Trainable)), None)


def stored_location(trial: Any) -> Location | None:
    """Where a trial's files are stored."""
    storage = getattr(trial, "storage", None)
    # Until it has a directory of its own, a trial that replaces another carries the other's name in its storage.
    if not storage or not storage.trial_dir_name or getattr(trial, "relative_logdir", "") is None:
        return None
    return Location(storage.trial_fs_path, storage.storage_filesystem)


def stored_sweep(trial: Any) -> Location | None:
    """Where a trial's experiment is stored. The trial need not have a directory yet."""
    storage = getattr(trial, "storage", None)
    return Location(storage.experiment_fs_path, storage.storage_filesystem) if storage else None


def trial_error(trial: Any) -> dict[str, str] | None:
    """The type and message of a trial's latest error, from the text that Tune has just written."""
    try:
        text = Path(trial.error_file).read_text(errors="replace").rpartition("Failure # ")[2].partition("\n")[2]
    except (AttributeError, TypeError, OSError):
        return None
    return error_in_traceback(text)


def output_files(trial: Any) -> list[str]:
    """Where ``log_to_file`` writes a trial's output, on the trial's node."""
    names = dict.fromkeys(filter(None, getattr(trial, "log_to_file", ())))
    return [str(Path(trial.storage.trial_working_directory, name)) for name in names]


def actor_id(trial: Any) -> str | None:
    """The id of the actor in which a trial runs now."""
    actor = getattr(getattr(trial, "temporary_state", None), "ray_actor", None)
    return str(actor._actor_id.hex()) if actor else None


def node_and_pid(actor: str) -> tuple[str, int] | None:
    """Where the actor of this id runs, if it does."""
    facts = state.actors(actor)
    return (facts["Address"]["NodeID"], facts["Pid"]) if facts and facts["State"] == "ALIVE" else None


def trial_that_raised(error: BaseException | None) -> Any:
    """With ``fail_fast="raise"``, Tune raises a trial's error without telling any callback whose it is."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)] if error else []
    return next((frame.f_locals["trial"] for frame in frames if frame.f_code.co_name == "_trial_task_failure"), None)


def is_stopping_at_this_result(trial: Any) -> bool:
    """From ``on_trial_result``: whether a scheduler or a stopper has decided that this result is the trial's last.

    Callbacks see ``done=True`` whoever decided. Only the controller still has the result as the trial sent it.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "_process_trial_result" and "flat_result" in frame.f_locals:
            return bool(frame.f_locals["result"].get(DONE)) and not trial.should_stop(frame.f_locals["flat_result"])
    return False


def was_stopped_between_results(trial: Any) -> bool:
    """From ``on_trial_complete``: HyperBand stops trials that are paused. Any other ending marks the last result."""
    return hasattr(trial, "last_result") and not trial.last_result.get(DONE)


def wrap_trial_ends(around: Callable[..., None]) -> None:
    """From a callback's ``setup``: have ``around(hook, **info)`` stand in for the hooks of all callbacks together."""
    callbacks = _caller(CallbackList)
    for name in ("on_trial_complete", "on_trial_error"):
        if callbacks is not None and name not in vars(callbacks):
            setattr(callbacks, name, partial(around, getattr(callbacks, name)))


def callback_before(callback: object) -> object:
    """From a callback's ``setup``: the one that Tune calls just before it, or None."""
    callbacks = getattr(_caller(CallbackList), "_callbacks", [])
    return next((before for before, other in pairwise(callbacks) if other is callback), None)


def goal_of_the_sweep() -> tuple[Any, Any]:
    """From a callback's ``setup``: the metric and the mode, from wherever they were given. Either may be None."""
    given = _arguments_of_tune_run()
    owners = [(getattr(owner, "_metric", None), getattr(owner, "_mode", None)) for owner in _schedulers_and_searchers()]
    told = [(given["metric"], given["mode"]), *owners]
    # A scheduler that was told no metric makes one up.
    goals = [(None if own == DEFAULT_METRIC else own, mode) for own, mode in told]
    metric = next((metric for metric, _ in goals if metric), None)
    return metric, next((mode for own, mode in goals if mode and own in (metric, None)), None)


def _schedulers_and_searchers() -> Iterator[Any]:
    """The sweep's scheduler and searcher, each followed by any that it wraps."""
    given = _arguments_of_tune_run()
    for outermost, inner in ((given["scheduler"], "_base_scheduler"), (given["search_alg"], "searcher")):
        owner = outermost
        while owner is not None:
            yield owner
            owner = getattr(owner, inner, None)


def space_of_the_sweep() -> Any:
    """From a callback's ``setup``: the ``param_space``."""
    return without_placeholders(_arguments_of_tune_run()["experiments"][0].spec["config"])


def other_spaces_of_the_sweep() -> Iterator[dict[str, Any]]:
    """From a callback's ``setup``: the spaces given to PBT, PB2 or Optuna's searcher, as Tune's domains."""

    def converted(value: Any, to_domain: Callable[[Any], Any]) -> Any:
        return {k: converted(v, to_domain) for k, v in value.items()} if isinstance(value, dict) else to_domain(value)

    for owner in _schedulers_and_searchers():
        for name, to_domain in (
            ("_hyperparam_bounds", lambda bounds: tune.uniform(*bounds)),
            ("_hyperparam_mutations", _from_mutation),
            ("_space", _from_optuna),
        ):
            if isinstance(space := getattr(owner, name, None), dict):
                yield converted(space, to_domain)


def _from_mutation(mutation: Any) -> Any:
    if isinstance(mutation, (list, tuple)):
        return tune.choice(list(mutation))
    return mutation if isinstance(mutation, Domain) else tune.sample_from(mutation)


def _from_optuna(distribution: Any) -> Any:
    """The Tune domain for an Optuna distribution, or None for any other value."""
    if hasattr(distribution, "choices"):
        return tune.choice(list(distribution.choices))
    if not hasattr(distribution, "log"):
        return None
    low, high, step = distribution.low, distribution.high, distribution.step
    if not isinstance(low, int):
        if step:
            return tune.quniform(low, high, step)
        return (tune.loguniform if distribution.log else tune.uniform)(low, high)
    if step > 1:
        return tune.choice(list(range(low, high + 1, step)))
    return (tune.lograndint if distribution.log else tune.randint)(low, high + 1)


def without_placeholders(space: Any) -> Any:
    """During ``tune.run``: undo Tune's replacement of objects by placeholders, in a part of the ``param_space``."""
    resolvers = [one for some in _arguments_of_tune_run()["placeholder_resolvers"].values() for one in some]
    originals = {one.get_placeholder(): one._fn if hasattr(one, "_fn") else one._value for one in resolvers}

    def restored(value: Any) -> Any:
        if isinstance(value, tuple) and all(isinstance(item, str) for item in value) and value in originals:
            return originals[value]
        if isinstance(value, Categorical):
            return Categorical(restored(value.categories))
        if isinstance(value, dict):
            return {key: restored(item) for key, item in value.items()}
        return type(value)(map(restored, value)) if type(value) in (list, tuple) else value

    return restored(space)


def skip_sample_from(is_suggested: Callable[[str], bool]) -> None:
    """During ``tune.run``: Tune would fail on a flat key whose ``sample_from`` a searcher has replaced by a value."""
    by_path = _arguments_of_tune_run()["placeholder_resolvers"]
    for path, resolvers in list(by_path.items()):
        if hasattr(resolvers[0], "_fn") and is_suggested("/".join(map(str, path))):
            by_path[(None, *path)] = by_path.pop(path)  # No config has that path, but `without_placeholders` finds it.


def lift_default_number_of_samples() -> None:
    """From a searcher's ``suggest``: let the searcher end the sweep, unless the user has set ``num_samples``."""
    generator = _caller(SearchGenerator)
    if generator and generator._total_samples == 1:
        generator._total_samples = sys.maxsize


def ended_trials(trial_ids: Collection[str]) -> list[str]:
    """From a searcher's ``suggest``: those of these trials that Tune will not run any further."""
    controller = _caller(TuneController)
    live = {trial.trial_id for trial in controller.get_trials() if not trial.is_finished()} if controller else trial_ids
    return [trial_id for trial_id in trial_ids if trial_id not in live]


def _caller(kind: type) -> Any:
    """The nearest object of this class whose method has led to this call, or None."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((owner for owner in owners if isinstance(owner, kind)), None)


def _arguments_of_tune_run() -> dict[str, Any]:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "ray.tune.tune")
    return next(dict(frame.f_locals) for frame in frames if frame.f_code.co_name == "run")
