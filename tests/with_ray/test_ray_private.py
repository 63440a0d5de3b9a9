"""Fails when Ray changes something that ``integrations/ray_private.py`` relies on."""

import inspect
from pathlib import Path

import pytest
import ray
from ray import tune
from support.trainables import Counting

from tune_loggers.integrations import ray_private

pytestmark = pytest.mark.usefixtures("local_ray")


def test_the_trainables_attributes():
    trainable = Counting({})
    old = tuple(map(int, ray.__version__.split(".")[:2])) < (2, 55)
    assert old == ray_private.RAY_DRIVES_LOGGERS
    assert trainable._logdir == trainable.logdir
    assert trainable._storage is None
    assert (ray_private.rays_logger(trainable) is not None) == old
    if not old:
        for method in (tune.Trainable.__init__, tune.Trainable.reset):
            assert "self._setup_logdir()" in inspect.getsource(method)


def test_a_trials_directories(tmp_path):
    class Probe(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            assert ray_private.stored_location(trial)[1] == trial.path
            Path(ray_private.unsynced_directory(trial), "unsynced").touch()
            Path(trial.local_path, "synced").touch()

    tune.run(Counting, stop={"training_iteration": 1}, storage_path=str(tmp_path), callbacks=[Probe()], verbose=0)
    assert [path.name for path in tmp_path.rglob("*synced")] == ["synced"]


def test_the_running_trainable():
    actor = ray.remote(Counting).remote({})
    assert ray.get(actor.__ray_call__.remote(lambda self: ray_private.running_trainable() is self))
    assert ray_private.running_trainable() is None
