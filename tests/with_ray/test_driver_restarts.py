"""The driver is killed or interrupted, and ``Tuner.restore`` goes on with an empty staging area."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import ray
from ray import tune
from support import files
from support.sweeps import logged_ids
from support.trainables import Counting

pytestmark = pytest.mark.usefixtures("local_ray")

DRIVER = """
    import os, sys, time, ray
    from ray import tune
    from support.trainables import Counting
    from tune_loggers import logger_callbacks

    class Reporter(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            print("seen", result["id"], trial.local_path, flush=True)
            if result["training_iteration"] == 25 and "SIGNAL" in os.environ:
                time.sleep(1)  # Ray's own sync is not atomic, so let it finish.
                os.kill(os.getpid(), int(os.environ["SIGNAL"]))

    ray.init(address=sys.argv[1])
    run_config = tune.RunConfig(
        name="exp",
        storage_path=sys.argv[2],
        callbacks=[*logger_callbacks(), Reporter()],
        stop={"training_iteration": 40},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=4),
        verbose=0,
    )
    tune.Tuner(Counting, param_space={"sleep": 0.06}, run_config=run_config).fit()
"""


def interrupted_sweep(storage, signal_number):
    """The ids that the callbacks saw."""
    command = files.python_command(DRIVER, ray.get_runtime_context().gcs_address, storage)
    environment = {**os.environ, "TUNE_GLOBAL_CHECKPOINT_S": "0.5", "SIGNAL": str(int(signal_number))}
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=False).stdout
    lines = [line.split() for line in output.splitlines() if line.startswith("seen")]
    seen, staging = [int(line[1]) for line in lines], lines[0][2]
    assert 25 <= len(seen) < 40
    shutil.rmtree(staging)
    return seen, Path(staging).name


@pytest.mark.parametrize("on_s3", [False, True])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_restore(signal_number, on_s3, tmp_path, request):
    s3 = request.getfixturevalue("s3") if on_s3 else None
    root = s3.new_bucket() if s3 else str(tmp_path)
    seen, name = interrupted_sweep(s3.uri(root) if s3 else root, signal_number)

    def stored(copy):
        return logged_ids((s3.download(root, tmp_path / copy) if s3 else tmp_path) / "exp" / name)

    before = stored("before")
    assert all(ids and ids == seen[: len(ids)] for ids in before)
    if signal_number == signal.SIGINT:
        assert before == [seen] * 3

    grid = tune.Tuner.restore(s3.uri(f"{root}/exp") if s3 else f"{root}/exp", Counting).fit()
    assert grid[0].metrics["training_iteration"] == 40
    after = stored("after")
    added = after[0][len(before[0]) :]
    assert len(added) == grid[0].metrics["iterations_since_restore"]
    assert after == [ids + added for ids in before]
    assert not list(tmp_path.rglob("*.tmp"))
