"""What Tune was told reaches the record, and statuses stay true around pauses and restores."""

import json
import os
import time
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher
from support import files
from support.answers import trial
from support.trainables import Counting

from tune_loggers import describe_trial, logger_callbacks, read_trials, summarize_results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def run(root, callbacks=None, **options):
    callbacks = logger_callbacks() if callbacks is None else callbacks
    options = {"stop": {"training_iteration": 1}, "name": "exp", "verbose": 0, **options}
    tune.run(Counting, storage_path=str(root), callbacks=callbacks, reuse_actors=True, **options)
    return root / "exp"


def goal(sweep):
    described = describe_trial(sweep)
    return described["metric"], described["mode"]


def test_the_goal_and_the_space_of_a_tuner(tmp_path):
    space = {
        "lr": tune.loguniform(1e-4, 0.1),
        "net": {"sizes": [tune.randint(1, 9), 3], "act": tune.choice([dict, list])},
        "shape": tune.choice([{"a": (1, 2)}]),
        "batch": tune.qloguniform(8, 64, 8),
        "drop": tune.uniform(0, 0.5),
        "seed": tune.grid_search([7]),
        "noise": tune.randn(),
        "derived": tune.sample_from(lambda _: 1),
        "fixed": (1, 2),
    }
    stop = {"training_iteration": 1}
    config = tune.RunConfig(name="exp", storage_path=str(tmp_path), callbacks=logger_callbacks(), stop=stop, verbose=0)
    tune.Tuner(
        Counting, param_space=space, tune_config=tune.TuneConfig(metric="id", mode="max"), run_config=config
    ).fit()
    assert goal(tmp_path / "exp") == ("id", "max")
    assert describe_trial(tmp_path / "exp")["search_space"] == {
        "lr": {"kind": "loguniform", "low": 1e-4, "high": 0.1},
        "net/sizes/0": {"kind": "randint", "low": 1, "high": 9},
        "net/act": {"kind": "choice", "values": ["dict", "list"]},
        "shape": {"kind": "choice", "values": [{"a": [1, 2]}]},
        "batch": {"kind": "loguniform", "low": 8, "high": 64, "q": 8},
        "drop": {"kind": "uniform", "low": 0, "high": 0.5},
        "seed": {"kind": "grid", "values": [7]},
        "noise": {"kind": "other"},
        "derived": {"kind": "other"},
    }
    # The last release must still read all of it.
    release = files.run(["git", "-C", files.ROOT, "archive", "-o", tmp_path / "old.zip", "3a27815", "tune_loggers"])
    code = "import tune_loggers as t; print(t.__file__, *t.read_trials('exp').loc[0, ['status', 'results']])"
    done = files.run_python(code, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(tmp_path / "old.zip")})
    assert (release.returncode, done.stdout.partition("old.zip")[2].split()[1:], done.stderr) == (
        0,
        ["finished", "1"],
        "",
    )


def test_the_goal_of_a_scheduler_a_searcher_and_the_callbacks(tmp_path):
    class Once(Searcher):
        def suggest(self, trial_id):
            return {}

        def on_trial_complete(self, *args, **kwargs):
            pass

        def save(self, path):
            Path(path).touch()

    assert goal(run(tmp_path / "a", scheduler=ASHAScheduler(metric="id", mode="min"))) == ("id", "min")
    assert goal(run(tmp_path / "none")) == (None, None)
    assert goal(run(tmp_path / "searcher", search_alg=Once(metric="id", mode="min"))) == ("id", "min")
    callbacks = logger_callbacks(metric="training_iteration")
    assert goal(run(tmp_path / "b", callbacks, metric="id", mode="max")) == ("training_iteration", None)


@pytest.mark.any_version
def test_only_the_goal_is_lost_if_rays_private_part_changes(tmp_path, warned):
    callbacks = logger_callbacks()
    for callback in callbacks:  # Called from here, they find none of Tune's frames.
        callback.setup()
        callback.setup = lambda **info: None
    described = describe_trial(run(tmp_path, callbacks, metric="id", mode="max", config={"lr": tune.uniform(0, 1)}))
    assert (described["mode"], described["search_space"], described["results"], warned()) == (None, None, 1, [])
    assert described["origin"]["python"]


@pytest.mark.any_version
def test_a_resumed_trial_is_running_before_it_reports(tmp_path):
    class PausingOnce(FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            return TrialScheduler.PAUSE if result["training_iteration"] == 1 else TrialScheduler.CONTINUE

    class Looking(tune.Callback):
        def on_trial_start(self, iteration, trials, trial, **info):
            (record,) = [path for path in staging.rglob("run.jsonl") if trial.trial_id in path.read_text()]
            seen.append(read_trials(record.parent)["status"][0])

    seen, staging = [], Path(os.environ["TUNE_LOGGERS_STAGING"])
    run(tmp_path, [*logger_callbacks(), Looking()], scheduler=PausingOnce(), stop={"training_iteration": 2})
    assert seen == ["running", "running"]


@pytest.mark.any_version
def test_two_tuners_of_one_name_are_not_one_sweep_in_silence(tmp_path, warned):
    assert summarize_results(run(tmp_path, metric="id", mode="max")).attrs["caveats"] == []
    (caveat,) = summarize_results(run(tmp_path, metric="id", mode="max")).attrs["caveats"]
    assert caveat.startswith("Several Tuners had one name")
    assert warned() == [caveat]


@pytest.mark.any_version
def test_trials_that_a_restore_forgot_are_replaced(tmp_path):
    def state(name, *trials):
        pairs = [
            ({"relative_logdir": id_, "trial_id": id_, "status": status}, {"start_time": at})
            for id_, status, at in trials
        ]
        (tmp_path / f"experiment_state-{name}.json").write_text(
            json.dumps({"trial_data": [list(map(json.dumps, pair)) for pair in pairs]})
        )

    def opened_by_tune(name):
        record = trial(tmp_path / name, [1]).directory / "run.jsonl"
        record.write_text(record.read_text().replace('"trial_id":null', f'"trial_id":"{name}"'))
        return name, "TERMINATED", time.time()

    kept, _ = opened_by_tune("kept"), opened_by_tune("forgotten")
    state(1, kept)
    assert read_trials(tmp_path)["status"].tolist() == ["finished", "finished"]
    state(2, kept, opened_by_tune("later"))
    opened_by_tune("newest")  # The restored driver has not listed it yet.
    assert read_trials(tmp_path)["status"].tolist() == ["replaced", "finished", "finished", "finished"]
