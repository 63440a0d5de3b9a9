"""The callbacks in real Tuner runs."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler, FIFOScheduler, PopulationBasedTraining
from support import examples, files
from support.board import LOADERS, Board
from support.sweeps import Witness, logged_ids, sweep
from support.trainables import Counting, Logged

from tune_loggers import (
    LOGGERS,
    CSVLoggerCallback,
    JsonLoggerCallback,
    Logger,
    TF2LoggerCallback,
    logger_callbacks,
    read_results,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


class Storage:
    """Where Tune stores a sweep, and a local copy of the experiment to check."""

    def __init__(self, tmp_path, s3=None):
        self._s3, self._local = s3, tmp_path / "storage"
        self.where = (s3.new_bucket(), s3.filesystem) if s3 else self._local

    def experiment(self):
        return (self._s3.download(self.where[0], self._local) if self._s3 else self._local) / "exp"


# What Ray does is the same on both, and tests/storage has what pyarrow does.
@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.any_version)])
def storage(request, tmp_path):
    return Storage(tmp_path, request.getfixturevalue("s3") if request.param == "s3" else None)


@pytest.mark.any_version
def test_a_sweep_and_a_second_one_with_the_same_callbacks(tmp_path):
    callbacks = logger_callbacks()
    space = {"lr": tune.grid_search([1, 2]), "twice": tune.sample_from(lambda spec: 2 * spec["lr"])}
    for name in ("first", "second"):
        grid, witness = sweep(tmp_path, space, callbacks=callbacks, name=name, trainable=Logged, reuse_actors=True)
        witness.assert_all_is_in(tmp_path / name)
    best = grid.get_best_result("score", "max")
    assert list(best.metrics_dataframe["score"]) == [2, 4, 6, 8, 10]
    assert list(best.metrics_dataframe["config/lr"]) == [2] * 5
    assert [row["late/acc"] for row in files.csv_rows(best.path)] == ["", "", "0.5", "0.5", "0.5"]
    assert files.params(best.path) == files.hparams(best.path) == best.config == {"lr": 2, "twice": 4}
    assert len(files.event_files(best.path)) == 1
    assert len(list(Path(best.path).iterdir())) == 6


@pytest.mark.any_version
def test_an_experiment_run_anew_in_the_same_directories(storage):
    for lr in (100, 1):
        grid, _ = sweep(storage.where, {"lr": lr}, stop=2, trial_dirname_creator=lambda trial: "same")
    assert list(grid[0].metrics_dataframe["score"]) == [1, 2]
    logdir = storage.experiment() / "same"
    (earlier,) = logdir.glob("earlier_*")
    for directory, lr in [(logdir, 1), (earlier, 100)]:
        assert files.params(directory) == files.hparams(directory) == {"lr": lr}
        assert [float(row["score"]) for row in files.csv_rows(directory)] == [lr, 2 * lr]
        assert files.scalars(directory)["score"] == [(1, lr), (2, 2 * lr)]


@pytest.mark.any_version
def test_values_that_abort_rays_loggers(tmp_path):
    def train(config):
        for _ in range(2):
            tune.report(
                {"id": 1, "q": np.zeros((5, 4, 6)), "v": {np.int64(2): 3}, "big": 2**64, "n": np.float32("nan")}
            )

    grid, witness = sweep(tmp_path, {}, trainable=train)
    witness.assert_all_is_in(tmp_path / "exp")
    assert not grid.errors
    assert grid[0].metrics_dataframe["n"].isna().all()


def run_alone(tmp_path, callbacks):
    analysis = tune.run(
        Counting, stop={"training_iteration": 3}, storage_path=str(tmp_path), callbacks=callbacks, verbose=0
    )
    logdir = analysis.trials[0].path
    assert len(files.json_rows(logdir)) == len(files.csv_rows(logdir)) == 3
    assert len(files.event_files(logdir)) == 1
    assert list(read_results(logdir)["step"]) == [1, 2, 3]
    assert files.record(logdir, "ended")[-1]["status"] == "finished"
    assert files.params(logdir) == {}
    compact = b'": ' not in Path(logdir, "result.json").read_bytes()
    return {
        CSVLoggerCallback: "late/acc" in files.csv_rows(logdir)[0],
        JsonLoggerCallback: compact,
        TF2LoggerCallback: "score" in files.scalars(logdir),
    }


@pytest.mark.parametrize("callback", [CSVLoggerCallback, JsonLoggerCallback, TF2LoggerCallback])
def test_each_callback_alone_in_tune_run(callback, tmp_path):
    assert [kind for kind, ours in run_alone(tmp_path, [callback()]).items() if ours] == [callback]


@pytest.mark.full
@pytest.mark.parametrize("also_in_code", [False, True])
def test_through_the_environment(also_in_code, tmp_path, monkeypatch):
    names = ",".join(f"tune_loggers.{name}LoggerCallback" for name in ("CSV", "Json", "TF2"))
    monkeypatch.setenv("RAY_TUNE_CALLBACKS", names)
    assert all(run_alone(tmp_path, logger_callbacks() if also_in_code else []).values())


@pytest.mark.parametrize(
    ("every", "expected", "storage"),
    [(3, [1, 2, 3, 4, 4, 5, 6], "s3"), (0, [1, 2, 3, 4, 1, 2, 3, 4, 5, 6], "local")],
    indirect=["storage"],
)
def test_a_retry(every, expected, storage, tmp_path):
    grid, witness = sweep(storage.where, {"fail_at": 5, "marker": str(tmp_path / "m")}, stop=6, every=every, retries=1)
    witness.assert_all_is_in(experiment := storage.experiment())
    assert list(grid[0].metrics_dataframe["training_iteration"]) == expected
    assert list(read_results(experiment)["training_iteration"]) == [1, 2, 3, 4, 5, 6]
    (restart,) = files.record(experiment / next(iter(witness.ids)), "restarted")
    assert (restart["cause"], restart.get("checkpoint")) == ("replayed", "checkpoint_000000" if every else None)
    assert restart["error"] == {"type": "RuntimeError", "message": "planned failure"}
    assert [end.status for end in files.hparams_records(experiment / next(iter(witness.ids)), "session_end_info")] == [
        1
    ]


def test_asha(tmp_path):
    scheduler = ASHAScheduler(metric="score", mode="max", max_t=8, reduction_factor=2)
    space = {"lr": tune.grid_search([4, 3, 2, 1])}
    _, witness = sweep(tmp_path, space, stop=8, scheduler=scheduler, max_concurrent_trials=1, reuse_actors=True)
    witness.assert_all_is_in(tmp_path / "exp")
    assert min(map(len, witness.ids.values())) < 8


@pytest.mark.parametrize(
    ("synch", "reuse", "storage"),
    [pytest.param(True, True, "s3", marks=pytest.mark.any_version), (False, True, "local"), (True, False, "local")],
    indirect=["storage"],
)
def test_pbt(synch, reuse, storage, tmp_path_factory):
    scheduler = PopulationBasedTraining(
        time_attr="training_iteration",
        metric="score",
        mode="max",
        perturbation_interval=3,
        hyperparam_mutations={"lr": tune.uniform(1, 2)},
        quantile_fraction=0.5,
        synch=synch,
    )
    space = {"lr": tune.grid_search([1.0, 100.0]), "sleep": 0.1, "meeting_place": str(tmp_path_factory.mktemp("meet"))}
    stop = 14 if reuse else 5
    _, witness = sweep(storage.where, space, stop=stop, every=3, scheduler=scheduler, reuse_actors=reuse)
    witness.assert_all_is_in(experiment := storage.experiment())
    assert scheduler._num_perturbations > 0
    changed = [name for name in witness.ids if "config/lr" in files.scalars(experiment / name)]
    assert changed
    for name in changed:
        assert files.params(experiment / name) == witness.configs[name]
        assert files.hparams(experiment / name)["lr"] in (1, 100)
        assert files.scalars(experiment / name)["config/lr"][-1][1] == np.float32(witness.configs[name]["lr"])
        assert {"paused", "finished"} == {entry["status"] for entry in files.record(experiment / name, "ended")}
    assert sorted(read_results(experiment)["id"]) == sorted(n for ids in witness.ids.values() for n in ids)


@pytest.mark.any_version
def test_what_tensorboard_shows_after_failures_and_a_restore(tmp_path):
    plans = [{"batch": 32}, {"batch": "auto", "fail_at": 4}, {"batch": True, "fail_in_setup": True}]
    space = tune.grid_search([{**plan, "marker": str(tmp_path / "m")} for plan in plans])

    class Planned(Counting):
        def setup(self, config):
            self.config = config["plan"]
            super().setup(self.config)

    grid, _ = sweep(tmp_path, {"plan": space}, every=2, trainable=Planned)
    names = [Path(result.path).name for result in grid]
    assert [end.status for end in files.hparams_records(grid[1].path, "session_end_info")] == [2]
    tune.Tuner.restore(str(tmp_path / "exp"), Planned, resume_errored=True).fit()
    assert len(logged_ids(grid[1].path)[0]) == 6
    for loader in LOADERS:
        with Board(tmp_path / "exp", loader) as board:
            table = board.table(sort_by="plan/batch")
            assert {name: (row["hparams"]["plan/batch"], row["status"]) for name, row in table.items()} == {
                names[0]: ("32", "STATUS_SUCCESS"),
                names[1]: ("auto", "STATUS_SUCCESS"),
                names[2]: ("True", "STATUS_FAILURE"),
            }
            assert board.curve(names[1], "score") == [(n, n) for n in range(1, 6)]


def test_logs_reach_storage_when_another_callback_ends_the_experiment(tmp_path):
    class Saboteur(tune.Callback):
        def on_step_end(self, iteration, trials, **info):
            if len(trials) == 2 and trials[1].last_result.get("training_iteration") == 2:
                raise RuntimeError("sabotage")

    witness = Witness()
    with pytest.raises(RuntimeError, match="sabotage"):
        tune.run(
            Counting,
            name="exp",
            num_samples=2,
            max_concurrent_trials=1,
            reuse_actors=True,
            stop={"training_iteration": 3},
            storage_path=str(tmp_path),
            callbacks=[witness, *logger_callbacks(), Saboteur()],
            verbose=0,
        )
    witness.assert_all_is_in(tmp_path / "exp")


@pytest.mark.parametrize(
    "callbacks",
    [logger_callbacks, lambda: [CSVLoggerCallback()]],
    ids=["all", "alone"],
)
@pytest.mark.any_version
def test_exploits_that_keep_the_config_hide_no_row(callbacks, tmp_path):
    class Uneven(Counting):
        """The first trial is quick and bad, and the other slow and good."""

        def step(self):
            is_good = self.trial_id.endswith("1")
            self.config = {**self.config, "sleep": 0.3 if is_good else 0.1}
            result = super().step()
            return {**result, "score": 100 if is_good else 0}

    class Brief(PopulationBasedTraining):
        """Gives up after a few rounds: in each, the good trial waits for a new actor."""

        is_over = False

        def on_trial_result(self, tune_controller, trial, result):
            self.is_over |= result["score"] > 0 and result["training_iteration"] >= 6
            return self.CONTINUE if self.is_over else super().on_trial_result(tune_controller, trial, result)

    scheduler = Brief(
        time_attr="training_iteration",
        metric="score",
        mode="max",
        perturbation_interval=2,
        hyperparam_mutations={"lr": [1]},
        quantile_fraction=0.5,
        log_config=False,
    )
    (tmp_path / "meet").mkdir()
    space = {"lr": 1, "meeting_place": str(tmp_path / "meet")}
    tuning = {"scheduler": scheduler, "num_samples": 2, "reuse_actors": True}
    _, witness = sweep(tmp_path, space, stop=16, every=2, trainable=Uneven, callbacks=callbacks(), **tuning)
    quick, slow = (tmp_path / "exp" / name for name in sorted(witness.ids))
    exploits = [entry for entry in files.record(quick, "restarted") if entry["cause"] == "exploited"]
    assert exploits
    assert all(entry["donor"] == slow.name and (quick / entry["checkpoint"]).is_dir() for entry in exploits)
    stored = [row["id"] for row in files.json_rows(quick)]  # Ray's own logger may have lost some.
    assert list(read_results(quick)["id"]) == stored
    (quick / "result.json").unlink()
    assert list(read_results(quick)["id"]) == witness.ids[quick.name]


def statuses(experiment):
    return [files.record(path.parent, "ended")[-1]["status"] for path in sorted(experiment.glob("*/run.jsonl"))]


class Stopping(FIFOScheduler):
    """Stops one trial at its result, as ASHA does, and another while it is paused, as HyperBand does."""

    def on_trial_result(self, tune_controller, trial, result):
        return {"scheduler": self.STOP, "paused": self.PAUSE}.get(trial.config["ending"], self.CONTINUE)

    def choose_trial_to_run(self, tune_controller):
        for trial in tune_controller.get_trials():
            if trial.status == "PAUSED":
                tune_controller.stop_trial(trial)
        return super().choose_trial_to_run(tune_controller)


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ({"goal/met": 1}, {"scheduler": True, "paused": True, "goal": None, "done": None, "return": None}),
        (lambda _, result: result.get("goal") == {"met": 1}, {"goal": True, "done": None, "silent return": None}),
    ],
)
def test_the_record_says_whether_a_scheduler_or_a_stopper_ended_a_trial(stop, expected, tmp_path):
    def train(config):
        for _ in range(0 if config["ending"] == "silent return" else 2):
            tune.report({"goal": {"met": int(config["ending"] == "goal")}, "done": config["ending"] == "done"})

    options = {"storage_path": str(tmp_path), "callbacks": logger_callbacks(), "verbose": 0, "reuse_actors": True}
    space = {"ending": tune.grid_search(list(expected))}
    trials = tune.run(train, config=space, stop=stop, scheduler=Stopping(), max_concurrent_trials=2, **options).trials
    ends = {trial.config["ending"]: files.record(trial.path, "ended")[-1] for trial in trials}
    assert {ending: entry.get("stopped") for ending, entry in ends.items()} == expected
    assert {entry["status"] for entry in ends.values()} == {"finished"}


def test_a_failed_reset_is_a_failure(tmp_path):
    class Unresettable(Counting):
        def reset_config(self, new_config):
            return False

    # With max_concurrent_trials, Tune would hang. It would also wait for all CPUs, since earlier sweeps may leak some.
    one_at_a_time = tune.with_resources(
        Unresettable, {"cpu": 0, "memory": int(ray.cluster_resources()["memory"] * 0.6)}
    )
    sweep(tmp_path, {}, stop=1, trainable=one_at_a_time, num_samples=2, reuse_actors=True)
    assert statuses(tmp_path / "exp") == ["finished", "failed"]


@pytest.mark.filterwarnings("ignore:fail_fast")
def test_an_error_that_tune_raises_is_a_failure(tmp_path):
    config = {"fail_at": 2, "marker": str(tmp_path / "m")}
    with pytest.raises(RuntimeError):
        tune.run(
            Counting,
            name="exp",
            config=config,
            storage_path=str(tmp_path),
            callbacks=logger_callbacks(),
            fail_fast="raise",
            verbose=0,
        )
    (logdir,) = (path.parent for path in tmp_path.glob("exp/*/run.jsonl"))
    (ended,) = files.record(logdir, "ended")
    assert (ended["status"], ended["error"]) == ("failed", {"type": "RuntimeError", "message": "planned failure"})


@pytest.mark.any_version
def test_a_discarded_trial_is_replaced(tmp_path):
    sweep(tmp_path, {"fail_at": 2, "marker": str(tmp_path / "m")}, stop=3)
    assert statuses(tmp_path / "exp") == ["failed"]
    tune.Tuner.restore(str(tmp_path / "exp"), Counting, restart_errored=True).fit()
    assert sorted(statuses(tmp_path / "exp")) == ["finished", "replaced"]


def test_a_trial_that_ends_with_the_whole_experiment_is_interrupted(tmp_path):
    class StopsAll(tune.Stopper):
        seen = 0

        def __call__(self, trial_id, result):
            self.seen += 1
            return False

        def stop_all(self):
            return self.seen > 0

    tune.run(Counting, name="exp", stop=StopsAll(), storage_path=str(tmp_path), callbacks=logger_callbacks(), verbose=0)
    assert statuses(tmp_path / "exp") == ["interrupted"]


@pytest.mark.any_version
def test_users_loggers_and_callbacks_that_read_the_trials_files(storage, tmp_path, capfd):
    class Broken(Logger):
        def on_result(self, result=None):
            raise RuntimeError("broken")

        close = on_result

    class SavesArtifacts(tune.Callback):
        def on_trial_complete(self, iteration, trials, trial, **info):
            shutil.copytree(trial.local_path, tmp_path / "artifacts")

    callbacks = [SavesArtifacts(), *logger_callbacks(loggers=[*LOGGERS, Broken, examples.SqliteLogger], tags=["mine"])]
    config = {"fail_at": 4, "marker": str(tmp_path / "m")}
    grid, _ = sweep(storage.where, config, every=2, callbacks=callbacks)
    path, filesystem = storage.where if isinstance(storage.where, tuple) else (storage.where, None)
    assert f"tensorboard --logdir {'s3://' * bool(filesystem)}{path}/exp`" in capfd.readouterr().out
    tune.Tuner.restore(f"{path}/exp", Counting, resume_errored=True, storage_filesystem=filesystem).fit()
    logdir = storage.experiment() / Path(grid[0].path).name
    assert examples.curve(logdir, "score") == [(n, n) for n in range(1, 6)]
    assert examples.notes(logdir, "status") == ['"failed"', '"finished"']
    assert [row["score"] for row in files.json_rows(tmp_path / "artifacts")] == [1, 2, 3, 3, 4, 5]
    assert len(files.csv_rows(logdir)) == 6
    assert files.record(logdir, "opened")[0]["tags"] == ["mine"]
