"""From a search to a result that holds: reruns, test scores, and one sweep against another."""

import json

import numpy as np
import pytest
from support.answers import command, grid, trial

from tune_loggers import Sweep, compare_trials, tf2_logger_creator_factory
from tune_loggers.analysis.reruns import Rounds
from tune_loggers.analysis.scores import Criterion, Curve

pytestmark = pytest.mark.any_version

SEARCH = {1: [0.10], 2: [0.20], 3: [0.30], 4: [0.90]}


def log(root, config, **curves):
    """With the goal of a low ``val``."""
    with tf2_logger_creator_factory("run", root, metric="val", mode="min")(config) as logger:
        for at, values in enumerate(zip(*curves.values(), strict=True), 1):
            row = {name: value for name, value in zip(curves, values, strict=True) if value is not None}
            logger.on_result({"training_iteration": at, **row, "done": at == len(curves["val"])})


def test_reruns_are_the_best_configs_with_unused_seeds_and_their_own_outputs(tmp_path):
    for lr, seed in [(1, 2), (2, 0), (3, 3)]:
        trial(
            tmp_path / str(lr), [lr], {"opt": {"lr": lr, "betas": [1, 2]}, "data": {"seed": seed}, "out_dir": f"o/{lr}"}
        )
    reruns = Sweep(tmp_path, "loss", "min").reruns(2, 2)
    assert reruns == [
        {"opt": {"lr": lr, "betas": [1, 2]}, "data": {"seed": seed}, "out_dir": f"o/{lr}_seed{seed}"}
        for lr in (1, 2)
        for seed in (1, 4)
    ]
    printed = command("confirm", tmp_path, "--metric", "loss", "--mode", "min", "--top", 2, "--seeds", 2).stdout
    assert list(map(json.loads, printed.splitlines())) == reruns


def test_a_finalist_is_rerun_on_each_task(tmp_path):
    for lr in (1, 2):
        for env, scale in [("a", 1), ("b", 100)]:
            trial(tmp_path / f"{lr}{env}", [lr * scale], {"lr": lr, "env": env, "seed": 0})
    assert Sweep(tmp_path, "loss", "min").reruns(1, 1) == [{"lr": 1, "env": env, "seed": 1} for env in "ab"]


@pytest.mark.parametrize(
    ("config", "message"),
    [({}, "No config key is named as a seed"), ({"a_seed": 1, "b_seed": 1}, "a_seed and b_seed|a_seed, b_seed")],
)
def test_an_unknown_seed_key_is_asked_for(config, message, tmp_path):
    trial(tmp_path / "a", [1], {"lr": 1, **config})
    with pytest.raises(ValueError, match=message):
        Sweep(tmp_path, "loss", "min").reruns()
    assert Sweep(tmp_path, "loss", "min").reruns(seeds=1, seed_key="rng/key") == [
        {"lr": 1, **config, "rng": {"key": 1}}
    ]


def test_an_untested_verdict_names_the_command(tmp_path):
    verdict = Sweep(grid(tmp_path, SEARCH), "loss", "min").verdict
    assert "flattered" in verdict
    assert "tune-loggers confirm" in verdict


@pytest.mark.parametrize("folder", ["search", "reruns"])
def test_only_the_fresh_seeds_of_reruns_count(folder, tmp_path):
    search = Sweep(grid(tmp_path / "search", SEARCH), "loss", "min")
    for at, config in enumerate(search.reruns(2)):
        trial(tmp_path / folder / f"rerun{at}", [{1: 0.6, 2: 0.5}[config["lr"]] + 0.002 * config["seed"]], config)
    sweep = Sweep(tmp_path, "loss", "min")
    assert sweep.verdict.startswith("lr=2 is clearly ahead of lr=1")
    assert "lr=3 (which reached 0.3) and 1 other are untested" in sweep.verdict
    assert "mean of 3 fresh seeds" in sweep.verdict
    assert "The search had given it 0.2" in sweep.verdict
    assert (sweep.clear, sweep.caveats) == (True, [])
    board = sweep.leaderboard()
    assert list(board["config/lr"]) == [2, 1, 3, 4]
    assert list(board["peak/mean"]) == pytest.approx([0.504, 0.604, 0.3, 0.9])
    assert "fresh seeds" in sweep.report().html


def test_one_seed_does_not_displace_replicated_configs(tmp_path):
    sweep = Sweep(grid(tmp_path, {1: [0.5, 0.51, 0.52], 2: [0.7, 0.71, 0.73], 3: [0.3]}), "loss", "min")
    assert sweep.verdict.startswith("lr=1 beats lr=2")
    assert "lr=3 (which reached 0.3) is untested, with one seed" in sweep.verdict
    assert (sweep.clear, sweep.contenders, sweep.best_config["lr"]) == (False, ["lr=1", "lr=3"], 1)


def test_a_config_that_a_random_search_drew_twice_is_not_preferred(tmp_path):
    for seed, (width, loss) in enumerate([(1, 0.9), (1, 0.8), (2, 0.1), (3, 0.5)]):
        trial(tmp_path / str(seed), [loss], {"width": width, "seed": seed})
    assert Sweep(tmp_path, "loss", "min").best_config["width"] == 2


@pytest.fixture
def study(tmp_path):
    """Validation is best at the second step, and prefers ``lr=1``. The test score peaks later, and prefers ``lr=2``."""
    for model, gain in [("a", 0), ("b", 0.1)]:
        for lr in (1, 2):
            for seed in range(3):
                test = np.array([0.5, 0.6, 0.7]) + gain + 0.01 * lr + 0.001 * seed
                log(tmp_path, {"model": model, "lr": lr, "seed": seed}, val=[9, lr + seed / 10, 5], test=test.tolist())
    return tmp_path


@pytest.mark.parametrize("asked", [("test", "max"), (["val", "test"], ["min", "max"])])
def test_validation_selects_the_step_and_the_setting_of_a_test_score(asked, study):
    table = Sweep(study, *asked).table(rows="model", best_of="lr")
    assert list(table["mean"]) == pytest.approx([0.611, 0.711])
    assert (list(table["config/lr"]), list(table["bold"]), table.attrs["metric"]) == ([1, 1], [False, True], "test")
    assert table.attrs["caption"].startswith("The test of each run, selected by its lowest val")
    assert table.attrs["grid"][1] == ["a", "0.6110 ± 0.0010 (lr=1)"]
    assert table.attrs["caveats"] == []


def test_other_ways_to_ask_for_a_table(study):
    def means(*goal, **options):
        return list(Sweep(study, *goal, where="lr=2", **options).table(rows="model")["mean"])

    assert means("test") == pytest.approx([0.621, 0.721])
    assert means(["test", "test"], "max") == means("test", "max", rank_by="last") == pytest.approx([0.721, 0.821])
    printed = command("table", study, "--rows", "model", "--metric", "test", "--best-of", "lr").stdout
    assert "*" not in printed
    assert "given no mode" in " ".join(printed.split())
    assert "--best-of lr" in command("table", study, "--rows", "model").stderr


def test_a_score_that_was_logged_once_after_training_counts(tmp_path):
    for seed in range(2):
        log(tmp_path, {"model": "a", "seed": seed}, val=[1, 2, 3 + seed], test=[None, None, 0.5 + seed])
    assert list(Sweep(tmp_path, "test", "max").table(rows="model")["mean"]) == [1]


def test_a_further_metric_has_its_deviation_and_interval(study):
    row = Sweep(study, ["val", "test"], "min", where="model=a").leaderboard().iloc[0]
    figures = [row[f"test/{name}"] for name in ("mean", "std", "ci_low", "ci_high")]
    assert figures == pytest.approx([0.611, 0.001, 0.611 - 0.002484, 0.611 + 0.002484], abs=1e-6)


@pytest.mark.parametrize(
    ("second", "start"),
    [
        ({1: [0.2, 0.21, 0.23]}, "The second is clearly better. The second is clearly ahead of the first"),
        ({1: [0.8, 0.81, 0.83]}, "The second is clearly worse."),
        ({1: [0.3, 0.6, 0.5]}, "Neither is clearly better. The second leads, but it cannot be told"),
        ({1: [0.1], 2: [0.2]}, "Neither is clearly better."),
        ({1: [0.46, 0.49, 0.475]}, "The second is clearly better."),
        ({1: [0.46, 0.49, 0.475], **{lr: [0.9, 0.91, 0.92] for lr in range(2, 9)}}, "Neither is clearly better."),
    ],
)
def test_diff_says_whether_the_second_is_better(second, start, tmp_path):
    sweeps = grid(tmp_path / "a" / "exp", {1: [0.51, 0.52, 0.54]}), grid(tmp_path / "b" / "exp", second)
    answer = compare_trials(*sweeps, metric="loss", mode="min").attrs
    assert answer["verdict"].startswith(start)
    assert answer["clear"] == start.startswith("The second")
    assert command("diff", *sweeps, "--metric", "loss", "--mode", "min").stdout.startswith(start[:25])


def test_rounds_run_each_seed_on_each_task_and_end_by_themselves():
    rounds, random = Rounds(Criterion("loss", "min"), [["a", "b"]] * 2, 10), np.random.default_rng(0)
    while due := rounds.due():
        for rerun in due:
            loss = (1 + rerun.finalist + random.normal(0, 0.1)) * {"a": 1, "b": 100}[rerun.task]
            rounds.results[rerun] = Curve(np.ones(1), np.array([loss]), np.zeros(1, np.int32))
    assert rounds.dropped == {1}
    assert len(rounds.results) in (12, 16)


def test_the_upper_bound_of_qrandint_is_a_value_and_a_drawn_seed_stays_drawn(tmp_path):
    random, space = np.random.default_rng(0), {"batch": {"kind": "randint", "low": 16, "high": 256, "q": 16}}
    for at in range(48):
        batch = 16 * (1 + at % 16)
        config = {"batch": batch, "seed": 1000 + 7 * at}
        run = trial(tmp_path / str(at), [abs(batch - 64) + random.normal()], config, done=False)
        run.record("described", search_space=space)
        run.close()
    advice = Sweep(tmp_path, "loss", "min").suggest()
    assert (advice["action"][0], advice["high"][0] % 16) == ("narrow", 0)
    assert "'seed': tune.randint(1000, 1330)" in advice.attrs["param_space"]
