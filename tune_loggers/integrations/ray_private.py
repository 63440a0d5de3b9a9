"""Every use of Ray Tune's private or developer attributes. ``tests/with_ray/test_ray_private.py`` watches them."""

from __future__ import annotations

import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.callback import CallbackList
from ray.tune.result import DEFAULT_METRIC
from ray.tune.search import sample
from ray.tune.search.sample import Categorical

from tune_loggers.core.names import DONE
from tune_loggers.core.values import Simplifier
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
    callbacks = _callback_list()
    for name in ("on_trial_complete", "on_trial_error"):
        if callbacks is not None and name not in vars(callbacks):
            setattr(callbacks, name, partial(around, getattr(callbacks, name)))


def callback_before(callback: object) -> object:
    """From a callback's ``setup``: the one that Tune calls just before it, or None."""
    callbacks = getattr(_callback_list(), "_callbacks", [])
    return next((before for before, other in pairwise(callbacks) if other is callback), None)


def goal_of_the_sweep() -> tuple[Any, Any]:
    """From a callback's ``setup``: the metric and the mode, from wherever they were given. Either may be None."""
    given = _arguments_of_tune_run()
    owners = [given["scheduler"], getattr(given["search_alg"], "searcher", None)]
    goals = [
        (given["metric"], given["mode"]),
        *((getattr(o, "_metric", None), getattr(o, "_mode", None)) for o in owners),
    ]
    # A scheduler that was told no metric makes one up.
    goals = [(None if metric == DEFAULT_METRIC else metric, mode) for metric, mode in goals]
    metric = next((metric for metric, _ in goals if metric), None)
    return metric, next((mode for own, mode in goals if mode and own in (metric, None)), None)


def space_of_the_sweep() -> Any:
    """From a callback's ``setup``: the ``param_space``. Tune has put placeholders in it for all that is not data."""
    given = _arguments_of_tune_run()
    resolvers = [resolver for some in given["placeholder_resolvers"].values() for resolver in some]
    originals = {one.get_placeholder(): one._fn if hasattr(one, "_fn") else one._value for one in resolvers}

    def restored(value: Any) -> Any:
        if isinstance(value, tuple) and all(isinstance(item, str) for item in value) and value in originals:
            return originals[value]
        if isinstance(value, Categorical):
            return Categorical(restored(value.categories))
        if isinstance(value, dict):
            return {key: restored(item) for key, item in value.items()}
        return type(value)(map(restored, value)) if type(value) in (list, tuple) else value

    return restored(given["experiments"][0].spec["config"])


def _arguments_of_tune_run() -> dict[str, Any]:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == "ray.tune.tune")
    return next(dict(frame.f_locals) for frame in frames if frame.f_code.co_name == "run")


def _callback_list() -> CallbackList | None:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "setup")
    return next((owner for owner in owners if isinstance(owner, CallbackList)), None)


def described_space(config: Any) -> dict[str, Any]:
    """What is searched, by flat key. ``docs/formats.md`` lists the kinds."""
    return dict(Simplifier().plain(dict(_searched(config, ""))))


def inexact_keys(value: Any, key: str = "") -> Iterator[str]:
    """The flat keys whose values the logs cannot give back as they were."""
    if isinstance(value, dict) and list(value) != ["grid_search"] and all(type(name) is str for name in value):
        for name, item in value.items():
            yield from inexact_keys(item, f"{key}/{name}" if key else name)
    elif not _is_plain(value):
        yield key


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(type(name) is str and _is_plain(item) for name, item in value.items())
    if isinstance(value, (list, sample.Categorical)):
        return all(map(_is_plain, value if isinstance(value, list) else value.categories))
    return value is None or isinstance(value, (str, int, float, sample.Domain))


def _searched(value: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and list(value) == ["grid_search"]:
        yield key, _one_of("grid", value["grid_search"])
    elif isinstance(value, sample.Categorical):
        yield key, _one_of("choice", value.categories)
    elif isinstance(value, sample.Domain):
        yield key, _range(value)
    elif isinstance(value, (dict, list, tuple)):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _searched(item, f"{key}/{name}" if key else str(name))


def _one_of(kind: str, values: Any) -> dict[str, Any]:
    is_nested = any(_searched(list(values), "values"))
    return {"kind": "other"} if is_nested else {"kind": kind, "values": list(values)}


def _range(domain: Any) -> dict[str, Any]:
    sampler: Any = domain.get_sampler()
    fields = {}
    if isinstance(sampler, sample.Quantized):
        sampler, fields = sampler.sampler, {"q": sampler.q}
    is_log = isinstance(sampler, sample.LogUniform)
    if not (hasattr(domain, "lower") and (is_log or isinstance(sampler, sample.Uniform))):
        return {"kind": "other"}
    bounds = {"low": domain.lower, "high": domain.upper}
    if isinstance(domain, sample.Integer):
        return {"kind": "randint", **bounds, **fields, **({"log": True} if is_log else {})}
    return {"kind": "loguniform" if is_log else "uniform", **bounds, **fields}
