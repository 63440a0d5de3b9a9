"""Real Tune trials outside a Tuner. They need a running Ray, which holds their staging area."""

import shutil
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


def sync(trial):
    """Copy staging over storage, as Tune does."""
    shutil.copytree(trial.local_path, trial.path, dirs_exist_ok=True)
