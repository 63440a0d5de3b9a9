"""Samples of Tune's trials, on a real cluster of two nodes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import ray
from ray import tune
from ray._private import state
from support.answers import command
from support.clusters import two_nodes
from support.waiting import wait_for

from tune_loggers import Sweep, logger_callbacks

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes(1, {"first": 1}, {"second": 1}):
        yield


def samplers():
    return [one for one in state.actors().values() if one["ActorClassName"] == "Sampler" and one["State"] != "DEAD"]


def test_trials_on_every_node_are_sampled_between_results_with_their_children(tmp_path):
    # On one machine, the driver may join either node.
    (own,) = (node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())

    class Watch(tune.Callback):
        """Lets the trial on the driver's node end once the other has, and that node's sampler has gone."""

        def on_step_end(self, iteration, trials, **info):
            for trial in trials:
                lines = (
                    Path(trial.path, "system.jsonl").read_text() if Path(trial.path, "system.jsonl").exists() else ""
                )
                has_child = any(
                    int(line.split('"memory_bytes":')[1].split(",")[0]) > 500e6 for line in lines.splitlines()[:-1]
                )
                is_alone = (
                    all(other.status == "TERMINATED" for other in trials if other is not trial) and not samplers()
                )
                if has_child and (trial.config["node"] not in own["Resources"] or is_alone):
                    (tmp_path / trial.config["node"]).touch()

    def train(config):
        script = "import sys; data = b'x' * 500_000_000; sys.stdin.read()"
        with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE):
            for _ in range(900):
                if (tmp_path / config["node"]).exists():
                    return {"loss": 1.0}
                time.sleep(0.1)
        raise TimeoutError

    placed = tune.with_resources(train, lambda config: tune.PlacementGroupFactory([{"CPU": 1, config["node"]: 1}]))
    callbacks = [*logger_callbacks(system_every=0.3), Watch()]
    tune.run(
        placed,
        config={"node": tune.grid_search(["second", "first"])},
        storage_path=str(tmp_path),
        name="exp",
        callbacks=callbacks,
        verbose=0,
    )
    sweep = Sweep(tmp_path / "exp")
    assert (sweep.system().groupby("trial")["memory_bytes"].max() > 500e6).tolist() == [True, True]
    assert not [name for name in sweep.results() if "memory" in name]
    assert (sweep.trials()["seconds"] > 0.6).all()
    wait_for(lambda: not samplers())


def test_status_before_the_first_trial_starts_and_the_output_of_a_failed_one(tmp_path):
    def train(config):
        for line in range(100):
            print(f"batch {line}", flush=True)
        print("using", config["api_key"], flush=True)
        raise ValueError(f"refused {config['api_key']}")

    options = {"storage_path": str(tmp_path), "name": "exp", "verbose": 0, "raise_on_failed_trial": False}
    tune.run(
        tune.with_resources(train, {"first": 1}),
        config={"api_key": "Zx9Qw8Er7Ty6Ui5Op4As"},
        callbacks=logger_callbacks(),
        log_to_file=True,
        **options,
    )
    shown = command("show", tmp_path / "exp").stdout
    assert "The end of its output\n  stdout:\n  batch 81\n" in shown
    assert "batch 99\n  using ***\n" in shown
    assert "Zx9Qw8" not in shown
    # As Tune leaves a sweep while its first trial waits for resources.
    (state_file,) = tmp_path.glob("exp/experiment_state*")
    (tmp_path / "waiting").mkdir()
    (tmp_path / "waiting" / state_file.name).write_text(state_file.read_text().replace("ERROR", "PENDING"))
    assert command("status", tmp_path / "waiting").stdout.startswith("1 trial: 1 pending")
    state_file.unlink()
    assert Sweep(tmp_path / "exp").describe()["error"].endswith("ValueError: refused ***")


@pytest.mark.any_version
def test_a_trial_that_is_killed_gets_one_line_with_its_memory(tmp_path):
    def train(config):
        while not list(tmp_path.glob("exp/*/system.jsonl")):
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    options = {"storage_path": str(tmp_path), "name": "exp", "verbose": 0, "raise_on_failed_trial": False}
    tune.run(train, callbacks=logger_callbacks(system_every=0.3), **options)
    assert (
        Sweep(tmp_path / "exp")
        .trials()["error"][0]
        .startswith("its process was killed or crashed; this trial last used 0.")
    )
