"""Statuses and lineage of sweeps that Ray ran, with our loggers and with its own."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, PopulationBasedTrainingReplay
from support.answers import command
from support.waiting import wait_for

from tune_loggers import logger_callbacks, plot_results, read_lineage, read_results, read_trials, summarize_results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def run(root, trainable, space, callbacks, every=0, **tuning):
    config = tune.RunConfig(
        name="exp",
        storage_path=str(root),
        callbacks=callbacks,
        stop={"training_iteration": 12},
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=every, checkpoint_at_end=False),
        verbose=0,
    )
    tune.Tuner(trainable, param_space=space, tune_config=tune.TuneConfig(**tuning), run_config=config).fit()
    return root / "exp"


def pbt(synch):
    random.seed(0)
    np.random.seed(0)
    mutations = {"lr": tune.uniform(0.5, 1)}
    return PopulationBasedTraining(
        "training_iteration", "score", "max", 3, hyperparam_mutations=mutations, quantile_fraction=0.5, synch=synch
    )


def remembering_class(meeting_place):
    class Remembering(tune.Trainable):
        """Its checkpoint carries the trial and the rate of each step that its weights have seen."""

        def setup(self, config):
            self.history = []

        def reset_config(self, config):
            self.history = []
            return True

        def step(self):
            Path(meeting_place, self.trial_id).touch()  # PBT can exploit only while the others run.
            wait_for(lambda: len(os.listdir(meeting_place)) == 3)
            time.sleep(0.02 + self.config["lr"] / 5)  # The best is the slowest, so exploits go back in time.
            self.history = [*self.history, [self.trial_id, self.config["lr"]]]
            return {"score": np.mean([lr for _, lr in self.history]), "history": json.dumps(self.history)}

        def save_checkpoint(self, directory):
            return {"history": self.history}

        def load_checkpoint(self, checkpoint):
            self.history = checkpoint["history"]

    return Remembering


def assert_lineages_are_the_histories(sweep):
    donors = set()
    for name in read_trials(sweep)["trial"]:
        lineage = read_lineage(sweep, name)
        assert lineage[["trial_id", "config/lr"]].to_numpy().tolist() == json.loads(lineage["history"].iloc[-1])
        donors |= set(lineage["trial"]) - {name}
    assert donors


@pytest.fixture(scope="module")
def asynchronous(local_ray, tmp_path_factory):
    trainable, space = remembering_class(tmp_path_factory.mktemp("meeting")), {"lr": tune.grid_search([0.01, 0.1, 1])}
    root = tmp_path_factory.mktemp("pbt")
    return run(root, trainable, space, logger_callbacks(), every=2, scheduler=pbt(False), reuse_actors=True)


@pytest.mark.any_version
def test_lineage_is_the_history_in_the_checkpoint(asynchronous, tmp_path, warned):
    moved = shutil.copytree(asynchronous, tmp_path / "moved")
    assert_lineages_are_the_histories(moved)
    assert warned() == []
    winner = summarize_results(moved, "score", "max")["trial"][0]
    lineage = read_lineage(moved, metric="score", mode="max")
    assert lineage["trial"].iloc[-1] == winner
    assert list(lineage.columns) == list(read_results(moved).columns)
    assert " led to " in command("lineage", moved, "--metric", "score", "--mode", "max").stdout


def test_a_lineage_says_when_a_donor_is_missing(asynchronous, warned):
    for name in read_trials(asynchronous)["trial"]:
        read_lineage(asynchronous / name, name)
    assert any("whose trial is not among those read" in message for message in warned())


def test_lineage_without_our_record(asynchronous, tmp_path, warned):
    copy = shutil.copytree(asynchronous, tmp_path / "copy", ignore=shutil.ignore_patterns("run.jsonl"))
    for name in read_trials(copy)["trial"]:
        inferred, recorded = read_lineage(copy, name), read_lineage(asynchronous, name)
        assert inferred["trial"].iloc[0] == recorded["trial"].iloc[0]
    assert any("inferred" in message for message in warned())


def test_an_inferred_lineage_says_where_a_donors_rows_are_lost(asynchronous, tmp_path, warned):
    names = read_trials(asynchronous)["trial"]
    taker = next(name for name in names if set(read_lineage(asynchronous, name)["trial"]) != {name})
    alone = shutil.copytree(asynchronous / taker, tmp_path / "exp" / taker, ignore=shutil.ignore_patterns("run.jsonl"))
    assert set(read_lineage(alone.parent, taker)["trial"]) == {taker}
    assert any("are not in the files that were read" in message for message in warned())


def test_a_plot_of_pbt_breaks_at_each_exploit(asynchronous):
    axes = plot_results(asynchronous, "score").axes[0]
    exploits = sum(path.read_text().count('"exploited"') for path in asynchronous.glob("*/run.jsonl"))
    curves = [line.get_xdata() for line in axes.lines if line.get_marker() != "D"]
    assert not any((np.diff(steps) < 0).any() for steps in curves)
    assert sum(np.isnan(steps).sum() for steps in curves) == exploits > 0
    assert sum(len(line.get_xdata()) for line in axes.lines if line.get_marker() == "D") == exploits
    assert any("(last: lr=" in text.get_text() for text in axes.get_legend().get_texts())


@pytest.mark.any_version
def test_lineage_of_a_function_whose_checkpoint_is_older_than_its_iteration(tmp_path):
    (meeting_place := tmp_path / "meeting").mkdir()

    def train(config):
        history, trial_id = [], tune.get_context().get_trial_id()
        if checkpoint := tune.get_checkpoint():
            history = json.loads(Path(checkpoint.path, "history").read_text())
        (meeting_place / trial_id).touch()
        while True:
            history.append([trial_id, config["lr"]])
            (saved := meeting_place / f"saved-{trial_id}").mkdir(exist_ok=True)
            (saved / "history").write_text(json.dumps(history))
            checkpoint = tune.Checkpoint.from_directory(saved) if len(history) % 2 == 0 else None
            tune.report({"score": config["lr"], "history": json.dumps(history)}, checkpoint=checkpoint)

    space = {"lr": tune.grid_search([0.1, 1])}
    assert_lineages_are_the_histories(
        run(tmp_path, train, space, logger_callbacks(), scheduler=pbt(True), reuse_actors=True)
    )


@pytest.mark.parametrize("callbacks", [logger_callbacks, list], ids=["ours", "rays"])
def test_failures_and_a_restart_of_the_errored(callbacks, tmp_path):
    (mended := tmp_path / "mended"), (saved := tmp_path / "saved").mkdir()
    (saved / "weights").touch()

    def train(config):
        if config["x"] == 2 and not mended.exists():
            tune.report({"loss": 0.01})
            raise ValueError("planned")
        for loss in (3, 1, 2):
            tune.report({"loss": loss * config["x"]}, checkpoint=tune.Checkpoint.from_directory(saved))

    sweep = run(tmp_path, train, {"x": tune.grid_search([1, 2])}, callbacks())
    ranking = summarize_results(sweep, "loss", "min")
    assert ranking[["best", "status"]].to_numpy().tolist() == [[1, "finished"], [0.01, "failed"]]
    assert (ranking["error"][1], Path(ranking["checkpoint"][0]).name) == ("ValueError: planned", "checkpoint_000001")
    mended.touch()
    time.sleep(1)  # Ray names each driver's state by the second.
    tune.Tuner.restore(str(sweep), train, restart_errored=True).fit()
    ranking = summarize_results(sweep, "loss", "min").fillna({"best": -1})
    assert ranking[["best", "status"]].to_numpy().tolist() == [[1, "finished"], [2, "finished"], [-1, "replaced"]]
    assert summarize_results(sweep, "loss", "min", over="x")[["best/mean", "failed"]].to_numpy().tolist() == [[1.5, 0]]


@pytest.mark.parametrize("callbacks", [logger_callbacks, list], ids=["ours", "rays"])
def test_trials_that_never_ran_before_the_budget_ended_are_interrupted(callbacks, tmp_path):
    class AfterTheFirstResult(tune.Stopper):
        """It ends the sweep as ``time_budget_s`` does, but at a known moment."""

        is_over = False

        def __call__(self, trial_id, result):
            self.is_over = True
            return False

        def stop_all(self):
            return self.is_over

    def train(config):
        while True:
            tune.report({"loss": 1})

    config = tune.RunConfig(name="exp", storage_path=str(tmp_path), callbacks=callbacks(), stop=AfterTheFirstResult())
    alone = tune.with_resources(train, {"cpu": 1, "alone": 1})
    tune.Tuner(alone, tune_config=tune.TuneConfig(num_samples=3), run_config=config).fit()
    frame = read_trials(tmp_path / "exp", strict=True)
    assert frame["status"][frame["results"] == 0].tolist() == ["interrupted"] * 2


def test_a_trial_that_asha_stops_is_marked(tmp_path):
    def train(config):
        while True:
            tune.report({"loss": config["x"]})

    tuning = {"scheduler": ASHAScheduler(metric="loss", mode="min", max_t=8), "max_concurrent_trials": 1}
    sweep = run(tmp_path, train, {"x": tune.grid_search([1, 2])}, logger_callbacks(), reuse_actors=True, **tuning)
    frame = summarize_results(sweep, "loss", "min")
    assert (frame["stopped_early"].tolist(), frame.attrs["caveats"]) == ([False, True], [])


@pytest.mark.any_version
def test_a_replayed_schedule_is_a_change_of_config_with_no_donor(tmp_path, warned):
    (meeting := tmp_path / "meeting").mkdir()
    for name in "ab":
        (meeting / name).touch()
    (policy := tmp_path / "policy.txt").write_text(json.dumps(["0", "0", 4, 4, {"lr": 0.01}, {"lr": 0.02}]))
    replay = PopulationBasedTrainingReplay(str(policy))
    sweep = run(tmp_path, remembering_class(meeting), {}, logger_callbacks(), scheduler=replay, reuse_actors=True)
    (record,) = sweep.glob("*/run.jsonl")
    assert not any("donor" in json.loads(line) for line in record.read_text().splitlines())
    assert read_lineage(sweep, metric="score", mode="max", rank_by="last")["config/lr"].tolist()[3:5] == [0.01, 0.02]
    assert not any(line.get_marker() == "D" for line in plot_results(sweep, "score").axes[0].lines)
    assert warned() == []
