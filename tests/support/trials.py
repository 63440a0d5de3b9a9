"""Real Tune trials outside a Tuner. They need a running Ray, which holds their staging area."""

import os
from pathlib import Path

from ray.train._internal.storage import StorageContext
from ray.tune.experiment import Trial


def make_trial(storage_path, config=None):
    storage = StorageContext(str(storage_path), experiment_dir_name=Path(storage_path).name)
    trial = Trial("stub", stub=True, config=config or {}, storage=storage)
    trial.init_local_path()
    return trial


def report(callbacks, trial, result):
    for callback in callbacks:
        callback.on_trial_result(0, [trial], trial, result)


def local_copy(trial):
    """Where the callbacks write a trial's files, before they are uploaded."""
    staging = Path(os.environ["TUNE_LOGGERS_STAGING"])
    return next(staging.glob(f"*/files/{Path(trial.path).name}"), staging / "none")


def end_experiment(callbacks, trials=()):
    """This returns once storage has everything."""
    for callback in callbacks:
        callback.on_experiment_end(list(trials))
