"""Every use of Ray's private or developer attributes. ``tests/with_ray/test_ray_private.py`` watches them."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import ray
from ray import tune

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


def stored_location(trial: Any) -> tuple[Any, str] | None:
    """The ``pyarrow.fs`` file system and the path that a trial's files are copied to."""
    storage = getattr(trial, "storage", None)
    return (storage.storage_filesystem, storage.trial_fs_path) if storage and storage.trial_dir_name else None


def unsynced_directory(trial: Any) -> str | None:
    """A directory beside the experiment's staging area, which Tune never copies to storage."""
    staging = getattr(getattr(trial, "storage", None), "experiment_driver_staging_path", None)
    return os.path.dirname(staging) if staging else None
