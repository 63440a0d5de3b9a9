from collections import defaultdict
from pathlib import Path

import cloudpickle
from ray import tune

from support import files
from support.trainables import Counting
from tune_loggers import logger_callbacks


class Witness(tune.Callback):
    """Notes every result that the callbacks are given, and pickles its neighbours meanwhile."""

    def __init__(self, neighbours=()):
        self.neighbours = neighbours
        self.ids = defaultdict(list)
        self.configs = {}

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.ids[Path(trial.path).name].append(result["id"])
        self.configs[Path(trial.path).name] = result["config"]
        cloudpickle.loads(cloudpickle.dumps(self.neighbours))

    def assert_all_is_in(self, experiment):
        assert self.ids
        for name, ids in self.ids.items():
            assert logged_ids(Path(experiment, name)) == [ids] * 3
        assert not list(Path(experiment).rglob("*.tmp"))


def logged_ids(logdir):
    return [
        [row["id"] for row in files.json_rows(logdir)],
        [int(row["id"]) for row in files.csv_rows(logdir)],
        [int(value) for _, value in files.scalars(logdir)["id"]],
    ]


def sweep(storage, space, *, stop=5, callbacks=None, every=0, retries=0, trainable=Counting, name="exp", **tuning):
    """Run a real Tuner, and return its results and the witness."""
    callbacks = logger_callbacks() if callbacks is None else callbacks
    witness = Witness(callbacks)
    path, filesystem = storage if isinstance(storage, tuple) else (str(storage), None)
    run_config = tune.RunConfig(
        name=name,
        storage_path=path,
        storage_filesystem=filesystem,
        callbacks=[witness, *callbacks],
        stop={"training_iteration": stop},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=every, checkpoint_at_end=False),
        failure_config=tune.FailureConfig(max_failures=retries),
        verbose=0,
    )
    tuner = tune.Tuner(trainable, param_space=space, tune_config=tune.TuneConfig(**tuning), run_config=run_config)
    return tuner.fit(), witness
