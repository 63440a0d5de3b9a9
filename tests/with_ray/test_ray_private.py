"""Fails when Ray changes something that ``integrations/ray_private.py`` relies on.

What concerns searchers and search spaces shows only in whole sweeps, which ``test_confirm_search.py`` runs.
"""

import inspect
from pathlib import Path

import pytest
import ray
from ray import tune
from support.trainables import Counting

from tune_loggers.integrations import ray_private

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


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


def test_a_trials_storage_error_and_hooks(tmp_path):
    seen = []

    class Probe(tune.Callback):
        def setup(self, **info):
            ray_private.wrap_trial_ends(lambda hook, **info: seen.append("around") or hook(**info))

        def on_trial_error(self, iteration, trials, trial, **info):
            assert ray_private.stored_location(trial).path == trial.path
            assert ray_private.stored_sweep(trial).path == str(Path(trial.path).parent)
            seen.append(ray_private.trial_error(trial))

    options = {"storage_path": str(tmp_path), "callbacks": [Probe()], "verbose": 0, "raise_on_failed_trial": False}
    tune.run(Counting, config={"fail_in_setup": True}, **options)
    assert seen == ["around", {"type": "RuntimeError", "message": "planned failure"}]


def test_the_running_trainable():
    actor = ray.remote(Counting).remote({})
    assert ray.get(actor.__ray_call__.remote(lambda self: ray_private.running_trainable() is self))
    assert ray_private.running_trainable() is None
