"""`ConfirmSearch` under real Tune, and the spaces, goals and checkpoints that the next step builds on."""

import random
from collections import Counter

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, ResourceChangingScheduler
from ray.tune.stopper import ExperimentPlateauStopper
from support import answers
from support.answers import command
from support.trainables import Counting

from tune_loggers import ConfirmSearch, Sweep, logger_callbacks

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local_ray")]


def fit(trainable, root, name, space, callbacks=None, stop=None, **tuning):
    callbacks = logger_callbacks() if callbacks is None else callbacks
    run = tune.RunConfig(name=name, storage_path=str(root), callbacks=callbacks, verbose=0, stop=stop)
    tuning = tune.TuneConfig(**{"reuse_actors": True, "max_concurrent_trials": 2, **tuning})
    return tune.Tuner(trainable, param_space=space, tune_config=tuning, run_config=run).fit()


def suggested_space(path):
    scope = {}
    exec(command("suggest", path).stdout, scope)
    return scope["param_space"]


@pytest.mark.parametrize("callbacks", [None, pytest.param([], marks=pytest.mark.any_version)], ids=["ours", "rays"])
def test_a_search_is_confirmed(callbacks, tmp_path):
    def train(config):
        assert config["api_key"] == "hunter2hunter2"
        assert list(config["shape"]) == ["width"]
        assert config["model"]["sizes"][1] == 7
        seed, kind = config["data"]["seed"], config["model"]["kind"]
        level = {list: 1, dict: 2, set: 5}[kind] + random.Random(f"{kind}{seed}").gauss(0, 0.05)
        for loss in (9, 0.5 if seed == 0 and kind is dict else level):  # The search's winner was lucky.
            tune.report({"eval": {"loss": loss}})

    space = {
        "model": {"kind": tune.grid_search([list, dict, set]), "sizes": [tune.randint(1, 99), 7]},
        "shape": tune.grid_search([{"width": 3}]),
        "lr": tune.uniform(0, 1),
        "drawn": tune.sample_from(lambda _: random.random()),
        "data": {"seed": 0},
        "api_key": "hunter2hunter2",
    }
    search = fit(train, tmp_path, "search", space, callbacks, metric="eval/loss", mode="min")
    given = tmp_path / "search" if callbacks is None else Sweep(tmp_path / "search", "eval/loss", "min")
    reruns = fit(train, tmp_path, "confirm", space, callbacks, search_alg=ConfirmSearch(given))
    assert not reruns.errors
    assert sorted(result.config["data"]["seed"] for result in reruns) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert all(result.config | {"data": {"seed": 0}} in [one.config for one in search] for result in reruns)
    for path in (tmp_path / "confirm", tmp_path):
        sweep = Sweep(path, "eval/loss", "min")
        assert (sweep.clear, sweep.caveats) == (True, [])
        assert "list" in sweep.best_config["model"]["kind"]
        assert "3 fresh seeds" in sweep.verdict
        assert "The search had given it" in sweep.verdict
    assert b"hunter2" not in (tmp_path / "confirm" / "confirmation.json").read_bytes()


@pytest.mark.any_version
def test_rounds_go_on_for_the_near_tied_across_a_restore(tmp_path):
    def train(config):
        if config["lr"] == 4:
            raise RuntimeError("out of memory")
        noise = random.Random(f"{config['lr']} {config['seed']}").gauss(0, 0.1)
        tune.report({"loss": {1: 1, 2: 1.01, 3: 5}[config["lr"]] + noise})

    class Interrupt(tune.Callback):
        def on_trial_start(self, iteration, trials, **info):
            if len(trials) >= 7 and not (tmp_path / "interrupted").exists():
                (tmp_path / "interrupted").touch()
                raise RuntimeError("The driver is stopped.")

    search = answers.grid(tmp_path / "search", {1: [0.9], 2: [0.8], 3: [0.7], 4: [0.6], 5: [2]})
    searcher, space = (
        ConfirmSearch(Sweep(search, "loss", "min"), top=4, max_seeds=5),
        {"lr": tune.randint(1, 6), "seed": 0},
    )
    with pytest.raises((RuntimeError, tune.TuneError), match="driver is stopped"):
        fit(train, tmp_path, "confirm", space, [*logger_callbacks(), Interrupt()], search_alg=searcher)
    tune.Tuner.restore(str(tmp_path / "confirm"), train).fit()
    trials = Sweep(tmp_path / "confirm", where="status!=replaced").trials()
    assert Counter(trials["config/lr"]) == {1: 5, 2: 5, 3: 3, 4: 3}
    sweep = Sweep(tmp_path)
    assert (sweep.clear, sorted(sweep.contenders)) == (False, ["lr=1", "lr=2"])
    assert "it is at most 0." in sweep.verdict
    assert "lr=5 is untested" in sweep.verdict


def test_the_spaces_of_pbt_and_pb2_are_suggested_and_pbt_cannot_be_confirmed(tmp_path):
    mutations = {"lr": tune.loguniform(0.01, 1), "opt": {"decay": [1, 2]}}
    scheduler = PopulationBasedTraining("training_iteration", hyperparam_mutations=mutations)
    scheduler._hyperparam_bounds = {"width": [1, 3]}  # PB2 is such a PBT, and needs packages that the tests lack.
    fit(Counting, tmp_path, "pbt", {"width": 2}, stop={"id": 1}, scheduler=scheduler, metric="id", mode="max")
    space = suggested_space(tmp_path / "pbt")
    assert (space["lr"].lower, space["opt"]["decay"].categories, space["width"].upper) == (0.01, [1, 2], 3)
    assert not fit(Counting, tmp_path, "next", space, stop={"id": 1}).errors
    taker = answers.trial(tmp_path / "exploited" / "a", [3], {"seed": 0}, done=False)
    taker.exploit("b", 1, {"seed": 1})
    taker.log({"training_iteration": 2, "loss": 1})
    taker.close()
    with pytest.raises(ValueError, match="used PBT"):
        ConfirmSearch(Sweep(tmp_path / "exploited", "loss", "min"))


@pytest.mark.full
def test_a_space_that_only_optuna_was_given_is_suggested_and_confirmed(tmp_path):
    from ray.tune.search.optuna import OptunaSearch

    def train(config):
        return config["opt"]["lr"] + config["seed"] % 7 * 1e-9

    space = {"opt": {"lr": tune.loguniform(0.01, 1)}, "seed": tune.randint(0, 10**6), "act": tune.choice(["a", "b"])}
    searcher = OptunaSearch(space, mode="min", seed=0)
    fit(train, tmp_path, "search", None, search_alg=searcher, num_samples=3, mode="min")
    assert Sweep(tmp_path / "search").leaderboard().attrs["metric"] == "_metric"
    space = suggested_space(tmp_path / "search")
    assert (space["opt"]["lr"].lower, space["seed"].upper, space["act"].categories) == (0.01, 10**6, ["a", "b"])
    assert not fit(train, tmp_path, "next", space, search_alg=OptunaSearch(), mode="min").errors
    assert len(fit(train, tmp_path, "confirm", None, search_alg=ConfirmSearch(tmp_path / "search", top=2))) == 6
    assert Sweep(tmp_path / "confirm").clear


@pytest.mark.full
def test_rllibs_config_is_suggested_and_shown_in_short_and_confirmed(tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig

    def train(config):  # It builds the config as PPO does, which is quicker than training.
        built = PPOConfig().update_from_dict(config)
        built.validate()
        tune.report({"return": built.lr * 1000 + built.train_batch_size_per_learner + (built.seed or 0) / 100})

    config = PPOConfig().environment("CartPole-v1")
    searched = config.copy().training(
        lr=tune.grid_search([0.001, 0.002]), train_batch_size_per_learner=tune.choice([512])
    )
    fit(train, tmp_path, "search", searched, metric="return", mode="max", max_concurrent_trials=1)
    assert len(command("suggest", tmp_path / "search").stdout.splitlines()) < 20
    assert "lr: 0.002" in (shown := command("show", tmp_path / "search").stdout)
    assert len(shown.splitlines()) < 70
    again = fit(
        train, tmp_path, "next", config.update_from_dict(suggested_space(tmp_path / "search")), max_concurrent_trials=1
    )
    assert sorted(result.metrics["return"] for result in again) == [513, 514]
    searcher = ConfirmSearch(tmp_path / "search")
    reruns = fit(train, tmp_path, "confirm", searched, search_alg=searcher, max_concurrent_trials=1, num_samples=2)
    assert sorted(result.metrics["return"] for result in reruns) == [513.01, 514.01]


@pytest.mark.any_version
def test_a_restore_without_a_space_keeps_the_first_and_two_sweeps_give_their_union(tmp_path):
    def train(config):
        if not (tmp_path / "mended").exists():
            raise RuntimeError
        tune.report({"loss": config["lr"]})

    scheduler = ResourceChangingScheduler(ASHAScheduler(metric="loss", mode="min"))
    fit(
        train,
        tmp_path,
        "a",
        {"lr": tune.grid_search([0.1]), "n": tune.randint(1, 5)},
        scheduler=scheduler,
        reuse_actors=False,
    )
    (tmp_path / "mended").touch()
    tune.Tuner.restore(str(tmp_path / "a"), train, resume_errored=True).fit()
    assert suggested_space(tmp_path / "a")["lr"] == {"grid_search": [0.1]}
    fit(train, tmp_path, "b", {"lr": tune.grid_search([0.3]), "n": tune.randint(3, 9)})
    space = suggested_space(tmp_path)
    assert (space["lr"], space["n"].lower, space["n"].upper) == ({"grid_search": [0.1, 0.3]}, 1, 9)


def test_the_last_checkpoint_before_a_stopper_ends_the_sweep_is_found(tmp_path):
    def train(config):
        for step in range(20):
            tune.report({"loss": 1 - step * 1e-6}, checkpoint=tune.Checkpoint.from_directory(config["folder"]))

    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "w").touch()
    stop = ExperimentPlateauStopper("loss", top=3)
    fit(train, tmp_path, "exp", {"folder": str(tmp_path / "weights")}, stop=stop, metric="loss", mode="min")
    sweep = Sweep(tmp_path / "exp")
    assert sweep.checkpoint.endswith(f"checkpoint_{len(sweep.results()) - 1:06d}")
    assert len(sweep.results()) < 20


@pytest.mark.full
def test_the_checkpoint_of_ray_train_inside_tune_is_found(tmp_path):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
    from ray.tune.integration.ray_train import TuneReportCallback

    def loop():
        for loss in (2, 1, 3):
            train.report({"loss": loss}, train.Checkpoint.from_directory(tmp_path / "weights"), f"loss_{loss}")

    def driver(config):
        run = train.RunConfig(name="train", storage_path=str(tmp_path), callbacks=[TuneReportCallback()])
        DataParallelTrainer(loop, run_config=run).fit()

    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "w").touch()
    fit(driver, tmp_path, "exp", {}, metric="loss", mode="min")
    assert Sweep(tmp_path / "exp").checkpoint == str(tmp_path / "train" / "loss_1")
