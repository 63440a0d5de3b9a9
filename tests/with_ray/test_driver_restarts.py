"""The driver is killed or interrupted, and ``Tuner.restore`` goes on, on this machine or as if on another."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path
from tempfile import gettempdir

import pytest
import ray
from ray import tune
from support import files
from support.sweeps import logged_ids
from support.trainables import Counting

from tune_loggers import Sweep, logger_callbacks, read_results, read_trials

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]

DRIVER = """
    import json, os, sys, time, ray
    from ray import tune
    from support.trainables import Counting
    from tune_loggers import logger_callbacks

    class Reporter(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            print("seen", result["id"], trial.path, flush=True)
            if result["training_iteration"] == 25 and "SIGNAL" in os.environ:
                time.sleep(2)  # Ray's own sync of its snapshot is not atomic, so let it finish.
                os.kill(os.getpid(), int(os.environ["SIGNAL"]))

    ray.init(address=sys.argv[1])
    run_config = tune.RunConfig(
        name="exp",
        storage_path=sys.argv[2],
        callbacks=[*logger_callbacks(**json.loads(sys.argv[3])), Reporter()],
        stop={"training_iteration": 40},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=4),
        verbose=0,
    )
    tune.Tuner(Counting, param_space={"sleep": 0.06}, run_config=run_config).fit()
"""


def interrupted_sweep(storage, signal_number, options="{}", **environment):
    """The ids that the callbacks saw, and the trial's directory name."""
    command = files.python_command(DRIVER, ray.get_runtime_context().gcs_address, storage, options)
    environment = {**os.environ, "TUNE_GLOBAL_CHECKPOINT_S": "0.5", "SIGNAL": str(int(signal_number)), **environment}
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=environment, check=False, cwd=gettempdir())
    lines = [line.split() for line in done.stdout.splitlines() if line.startswith("seen")]
    assert 25 <= len(lines) < 40
    return [int(line[1]) for line in lines], Path(lines[0][2]).name


@pytest.mark.parametrize(
    ("signal_number", "on_s3", "elsewhere"),
    [
        (signal.SIGKILL, False, True),
        # These differ from the first in what is stored, which Ray's version does not change.
        pytest.param(signal.SIGKILL, True, True, marks=pytest.mark.any_version),
        pytest.param(signal.SIGKILL, True, False, marks=pytest.mark.any_version),
        pytest.param(signal.SIGINT, True, True, marks=pytest.mark.any_version),
    ],
)
def test_restore(signal_number, on_s3, elsewhere, tmp_path, request):
    s3 = request.getfixturevalue("s3") if on_s3 else None
    root = s3.new_bucket() if s3 else str(tmp_path / "storage")
    experiment = s3.uri(f"{root}/exp") if s3 else f"{root}/exp"
    staging = {"TUNE_LOGGERS_STAGING": str(tmp_path / "gone")} if elsewhere else {}
    options = json.dumps({"upload_every": 0.5 if elsewhere else 1000})
    seen, name = interrupted_sweep(s3.uri(root) if s3 else root, signal_number, options, **staging)
    before = list(read_results(experiment, all_rows=True)["id"]) if elsewhere else seen
    assert before == seen[: len(before)] != []
    assert before == seen or signal_number == signal.SIGKILL

    grid = tune.Tuner.restore(experiment, Counting).fit()
    assert grid[0].metrics["training_iteration"] == 40
    logdir = (s3.download(root, tmp_path / "copy") if s3 else Path(root)) / "exp" / name
    in_json, *others = logged_ids(logdir)
    added = in_json[len(before) :]
    assert len(added) == grid[0].metrics["iterations_since_restore"]
    assert in_json == before + added == list(grid[0].metrics_dataframe["id"])
    for ids in others:  # A kill may fall between the uploads of two files.
        assert ids == seen[: len(ids) - len(added)] + added
    assert not [
        path for path in logdir.iterdir() if "tfevents" not in path.name and re.search(r"\.(tmp|at\d)", path.name)
    ]
    if signal_number == signal.SIGINT:
        assert [entry["status"] for entry in files.record(logdir, "ended")] == ["interrupted", "finished"]


@pytest.mark.any_version
def test_a_sweep_that_the_first_release_began_is_restored(tmp_path):
    release = files.release(tmp_path / "release")
    path = os.pathsep.join([str(release), os.environ["PYTHONPATH"]])
    seen, name = interrupted_sweep(tmp_path, signal.SIGINT, PYTHONPATH=path)
    assert not (tmp_path / "exp" / name / "run.jsonl").exists()
    # As if the last sync had not happened: the rest is only in Tune's staging directory, which this cluster still has.
    stored = tmp_path / "exp" / name / "result.json"
    stored.write_text("".join(stored.read_text().splitlines(keepends=True)[:20]))
    tune.Tuner.restore(str(tmp_path / "exp"), Counting).fit()
    assert [ids[: len(seen)] for ids in logged_ids(tmp_path / "exp" / name)] == [seen] * 3
    assert list(read_results(tmp_path / "exp")["step"]) == list(range(1, 41))


KILLED_AT_THE_END = """
    import os, sys, threading, time, ray
    from pathlib import Path
    from ray import tune
    from support.trainables import Counting
    from tune_loggers import logger_callbacks

    def hang_in_uploads(event, arguments):
        if event == "open" and str(arguments[0]).startswith(sys.argv[2]) and "upload.tmp" in str(arguments[0]):
            threading.Event().wait()

    def kill_once_tune_has_saved_the_end():
        while sum(path.read_text().count("TERMINATED") for path in Path(sys.argv[2]).glob("*/experiment_state*")) < 3:
            time.sleep(0.1)
        time.sleep(2)  # Ray's own sync of its snapshot is not atomic, so let it finish.
        os.kill(os.getpid(), 9)

    ray.init(address=sys.argv[1])
    sys.addaudithook(hang_in_uploads)
    threading.Thread(target=kill_once_tune_has_saved_the_end, daemon=True).start()
    settings = {"stop": {"training_iteration": 5}, "verbose": 0}
    run_config = tune.RunConfig(name="exp", storage_path=sys.argv[2], callbacks=logger_callbacks(), **settings)
    tune.Tuner(Counting, tune_config=tune.TuneConfig(num_samples=3), run_config=run_config).fit()
"""


@pytest.mark.any_version
def test_restore_stores_trials_that_had_all_ended_when_the_driver_was_killed(tmp_path, staging):
    storage = tmp_path / "storage"
    command = files.python_command(KILLED_AT_THE_END, ray.get_runtime_context().gcs_address, storage)
    environment = {**os.environ, "TUNE_GLOBAL_CHECKPOINT_S": "0.5"}
    assert subprocess.run(command, env=environment, check=False, cwd=gettempdir()).returncode == -signal.SIGKILL
    assert (list(storage.rglob("result.json")), len(list(staging.iterdir()))) == ([], 3)
    tune.Tuner.restore(str(storage / "exp"), Counting).fit()
    assert list(read_results(storage)["step"]) == [1, 2, 3, 4, 5] * 3
    assert list(read_trials(storage)["status"]) == ["finished"] * 3
    assert not list(staging.iterdir())


KILLED_WITH_STAGED_ROWS = """
    import os, sys, time, ray
    from ray import tune
    from support.trainables import Counting
    from tune_loggers import logger_callbacks

    class Killer(tune.Callback):
        def on_trial_result(self, iteration, trials, trial, result, **info):
            if "KILL" in os.environ and min(one.last_result.get("training_iteration", 0) for one in trials) >= 15:
                time.sleep(2)  # Ray's own sync of its snapshot is not atomic, so let it finish.
                os.kill(os.getpid(), 9)

        def on_trial_start(self, iteration, trials, trial, **info):
            if "KILL" not in os.environ:
                from tune_loggers import read_trials
                print("stored", min(read_trials(sys.argv[2])["results"]), flush=True)
                os._exit(0)

    ray.init(address=sys.argv[1])
    if "KILL" not in os.environ:
        tune.Tuner.restore(sys.argv[2].replace("?", "/exp?"), Counting).fit()
    callbacks = [*logger_callbacks(upload_every=1000), Killer()]
    run_config = tune.RunConfig(name="exp", storage_path=sys.argv[2], callbacks=callbacks, verbose=0)
    tune.Tuner(Counting, param_space={"sleep": 0.1, "lr": tune.grid_search([1, 2])}, run_config=run_config).fit()
"""


@pytest.mark.any_version
def test_restore_stores_the_staged_rows_of_a_trial_that_waits_for_its_turn(s3, staging):
    command = files.python_command(
        KILLED_WITH_STAGED_ROWS, ray.get_runtime_context().gcs_address, s3.uri(s3.new_bucket())
    )
    environment = {**os.environ, "TUNE_GLOBAL_CHECKPOINT_S": "0.5", "KILL": "1"}
    assert subprocess.run(command, env=environment, check=False, cwd=gettempdir()).returncode == -signal.SIGKILL
    assert int(re.search(r"stored (\d+)", files.run(command, cwd=gettempdir()).stdout)[1]) >= 15


def test_a_script_that_is_run_again_under_one_name_hides_no_trial(tmp_path):
    class Same(tune.search.Searcher):
        def suggest(self, trial_id):
            return {"lr": 1}

        def on_trial_complete(self, *args, **kwargs):
            pass

    for score in (None, 0.9, 0.5):
        run_config = tune.RunConfig(name="exp", storage_path=str(tmp_path), callbacks=logger_callbacks(), verbose=0)
        tuning = tune.TuneConfig(metric="score", mode="max", search_alg=Same())
        tune.Tuner(lambda _, score=score: {"score": score + 0}, tune_config=tuning, run_config=run_config).fit()
    assert list(read_trials(tmp_path).sort_values("trial", key=lambda names: names.str[-19:])["status"]) == [
        *["failed", "finished", "finished"]
    ]
    assert Sweep(tmp_path, over=None).leaderboard()["best"].iloc[0] == 0.9


def test_only_rays_own_files_hold_a_credential(tmp_path):
    key = "9f8e7d6c5b4a3f2e1d0c"

    def train(config):
        tune.report({"is_real": config["wandb"]["api_key"] == key})
        raise ValueError(f"{config['wandb']['api_key']} was refused")

    run_config = tune.RunConfig(
        name="exp", storage_path=str(tmp_path), callbacks=logger_callbacks(origin=False), verbose=0
    )
    tune.Tuner(train, param_space={"wandb": {"api_key": key}}, run_config=run_config).fit()
    holders = [path.name for path in tmp_path.rglob("*") if path.is_file() and key.encode() in path.read_bytes()]
    rays = {
        "tuner.pkl",
        "trainable.pkl",
        "experiment_state",
        "search_gen_state",
        "basic-variant-state",
        "error.txt",
        "error.pkl",
    }
    assert {re.sub(r"-\d.*", "", name) for name in holders} <= rays
    assert list(read_results(tmp_path)["is_real"]) == [True]
    assert list(read_trials(tmp_path)["error"]) == ["ValueError: *** was refused"]
