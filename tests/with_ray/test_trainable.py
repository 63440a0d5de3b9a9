import os
import pickle
from pathlib import Path

import pytest
import ray
from ray import tune
from support import files
from support.trainables import Counting, Logged, LoggedLast

import tune_loggers
from tune_loggers import Logger, attach, tf2_logger_creator_factory

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


@pytest.fixture
def creator(tmp_path):
    return tf2_logger_creator_factory("run", tmp_path / "logs")


def attached(config, logger_creator):
    trainable = Counting(config)
    attach(trainable, logger_creator)
    return trainable


BUILDERS = [Logged, LoggedLast, attached]


@pytest.mark.parametrize("build", [*BUILDERS, pytest.param(Counting, marks=pytest.mark.old_ray)])
def test_train_reset_and_stop(build, creator):
    trainable = build({"lr": 1}, logger_creator=creator)
    logdir = trainable.logdir
    assert str(Path(logdir).parent) == creator.local_dir
    assert build is attached or trainable.logdir_in_setup == logdir
    trainable.train(), trainable.train()
    assert trainable.reset({"lr": 5})
    trainable.train()
    trainable.stop()
    assert trainable.logdir == logdir
    assert [row["score"] for row in files.csv_rows(logdir)] == ["1.0", "2.0", "5.0"]
    if build is not Counting:  # Ray's own class never tells its logger of the new config.
        assert files.params(logdir) == {"lr": 5}
        assert list(tune_loggers.read_results(logdir)["config/lr"]) == [1, 1, 5]


class Calls(Logger):
    def _init(self):
        self.calls = []

    def on_result(self, result):
        self.calls.append(result["score"])

    def close(self):
        self.calls.append("close")


@pytest.mark.parametrize("build", BUILDERS)
def test_only_stop_closes_the_logger(build, tmp_path):
    logger = Calls({}, tmp_path)
    trainable = build({}, logger_creator=lambda config: logger)
    trainable.train(), trainable.reset({}), trainable.train(), trainable.stop()
    assert logger.calls == [1, 1, "close"]


@pytest.mark.parametrize("switch", [attach, lambda trainable, creator: trainable.reset({}, logger_creator=creator)])
def test_a_second_creator_replaces_the_first(switch, tmp_path):
    first, second = Calls({}, tmp_path / "a"), Calls({}, tmp_path / "b")
    trainable = Logged({}, lambda config: first)
    switch(trainable, lambda config: second)
    trainable.train()
    assert (first.calls, second.calls) == (["close"], [1])
    assert (trainable.logdir, trainable.result_logger) == (second.logdir, second)


def test_an_overridden_log_result_decides_what_is_logged(creator):
    class Filtering(Logged):
        def log_result(self, result):
            super().log_result({"only": result["score"]})

    trainable = Filtering({}, creator)
    trainable.train()
    assert files.csv_rows(trainable.logdir) == [{"only": "1.0"}]


def test_no_stray_directory_is_made(creator, home):
    before = set(home.rglob("*"))
    Logged({}, creator).reset({})
    assert set(home.rglob("*")) == before


def test_as_an_actor(creator):
    actor = ray.remote(Logged).remote({"lr": 2}, logger_creator=creator)
    ray.get([actor.train.remote(), actor.reset.remote({"lr": 3}), actor.train.remote(), actor.stop.remote()])
    (logdir,) = Path(creator.local_dir).iterdir()
    assert [row["score"] for row in files.csv_rows(logdir)] == ["2.0", "3.0"]
    assert files.params(logdir) == {"lr": 3}


def test_attach_changes_no_class_and_refuses_other_things(creator):
    before = dict(vars(tune.Trainable)), dict(vars(Counting))
    trainable = attached({}, creator)
    assert (dict(vars(tune.Trainable)), dict(vars(Counting))) == before
    assert type(trainable) is Counting
    with pytest.raises(TypeError, match="built Trainable"):
        attach(Counting, creator)
    with pytest.raises(TypeError, match="logger_creator"):
        attach(trainable, "runs")


@pytest.mark.full
def test_rllib(creator, tmp_path):
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.ppo import PPO, PPOConfig

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    config.training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)

    def steps(algorithm):
        algorithm.train()
        algorithm.stop()
        assert files.params(algorithm.logdir)["env"] == "CartPole-v1"
        assert pickle.loads(Path(algorithm.logdir, "params.pkl").read_bytes())["env"] == "CartPole-v1"
        return [step for step, _ in files.scalars(algorithm.logdir)["time_this_iter_s"]]

    for bases in [(tune_loggers.Trainable, PPO), (PPO, tune_loggers.Trainable)]:
        assert steps(type("Mixed", bases, {})(config, logger_creator=creator)) == [64]

    algorithm = config.build_algo()
    attach(algorithm, creator)
    algorithm.train()
    checkpoint = algorithm.save_to_path(tmp_path / "checkpoint")
    algorithm.train()
    algorithm.restore_from_path(checkpoint)
    assert steps(algorithm) == [64, 128, 128]
    assert list(tune_loggers.read_results(algorithm.logdir)["iterations_since_restore"]) == [1, 1]
    stored = [Path(folder, name).read_bytes() for folder, _, names in os.walk(checkpoint) for name in names]
    assert stored
    assert not any(b"tune_loggers" in content for content in stored)
    restored = Algorithm.from_checkpoint(checkpoint)
    attach(restored, creator)
    assert steps(restored) == [128]


class Timed(Logged):
    def step(self):
        return {**super().step(), "timesteps_this_iter": 10}


@pytest.mark.parametrize(("build", "stride"), [(Logged, 1), (attached, 1), (Timed, 10)])
@pytest.mark.parametrize("given", ["path", "result"])
def test_a_restore_goes_on_from_its_checkpoint(build, stride, given, tmp_path):
    creator = tf2_logger_creator_factory("run", tmp_path, unique=False)

    def train(iterations, restore=None, save=None):
        trainable = build({}, logger_creator=creator)
        if restore:
            trainable.restore(restore.checkpoint.path if given == "path" else restore)
        for _ in range(iterations):
            trainable.train()
        saved = trainable.save(str(tmp_path / "run" / "fifth")) if save else None
        trainable.stop()
        frame = tune_loggers.read_results(tmp_path / "run")
        assert list(frame["step"]) == [stride * score for score in frame["score"]]
        return saved, list(frame["score"])

    saved, _ = train(5, save=True)
    assert train(2, saved)[1] == [1, 2, 3, 4, 5, 6, 7]
    assert [event.step for event in files.events(tmp_path / "run") if event.HasField("session_log")] == []
    assert train(1, saved)[1] == [1, 2, 3, 4, 5, 6]
    restarts = files.record(tmp_path / "run", "restarted")
    assert [(entry["cause"], entry["checkpoint"]) for entry in restarts] == [
        ("continued", "fifth"),
        ("replayed", "fifth"),
    ]


def test_a_step_that_raises_is_a_failure_and_a_reset_hides_nothing(creator, tmp_path):
    trainable = Logged({"fail_at": 3, "marker": str(tmp_path / "marker")}, creator)
    trainable.train(), trainable.reset(trainable.config), trainable.train(), trainable.train()
    with pytest.raises(RuntimeError):
        trainable.train()
    trainable.stop()
    assert list(tune_loggers.read_results(trainable.logdir)["step"]) == [1, 1, 2]
    assert files.record(trainable.logdir, "ended")[0]["error"] == {"type": "RuntimeError", "message": "planned failure"}
