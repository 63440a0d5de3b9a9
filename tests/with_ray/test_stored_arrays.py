"""Under Tune, a reference to a stored array outlives its trial's restores."""

import numpy as np
import pytest
from support import files
from support.logs import iterations
from support.trials import end_experiment, local_copy, make_trial, report

from tune_loggers import TensorReader, logger_callbacks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def test_a_trial_that_is_restored_from_storage_and_replays(tmp_path):
    trial = make_trial(tmp_path)
    for attempt, steps in enumerate([(1, 2), (2, 3)]):
        assert not local_copy(trial).exists()
        callbacks = logger_callbacks(arrays="files")
        for callback in callbacks:
            callback.on_trial_start(0, [trial], trial)
        for result in iterations(*steps):
            report(callbacks, trial, {**result, "x": np.full(2000, 10 * attempt + result["training_iteration"])})
        end_experiment(callbacks, [trial])
    references = [row["x"] for row in files.json_rows(trial.path)]
    assert references == [row["x"] for row in files.csv_rows(trial.path)]
    assert [TensorReader(tmp_path).load(reference)[0] for reference in references] == [1, 2, 12, 13]
