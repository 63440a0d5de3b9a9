"""The answer with no option is the right one."""

import json
import math

import numpy as np
import pytest
from support.answers import command, grid, rays_trial, trial
from support.pages import page_data

from tune_loggers import SummaryWriter, Sweep, read_trials, tf2_logger_creator_factory

pytestmark = pytest.mark.any_version

ENVS = {"CartPole": 500, "Hopper": 3000, "Walker": 4000, "Ant": 5000, "Humanoid": 100_000}


def write(root, trials):
    """Each trial is its config and its scores."""
    for number, (config, scores) in enumerate(trials):
        rays_trial(root / f"t{number:03d}", [{"score": float(score)} for score in np.atleast_1d(scores)], config)
    return root


def sweep(root, trials, mode="max", **options):
    return Sweep(write(root, trials), "score", mode, **options)


def seeds(**scores):
    return [({"algo": algo, "seed": seed}, one) for algo, own in scores.items() for seed, one in enumerate(own)]


def test_a_steady_config_beats_a_noisier_and_worse_one(tmp_path):
    random = np.random.default_rng(0)
    found = sweep(tmp_path, seeds(steady=random.normal(100, 3, (5, 200)), noisy=random.normal(90, 20, (5, 200))))
    assert found.verdict.startswith("algo=steady is clearly ahead")
    assert "averaged over the curve's best stretch" in found.verdict
    assert found.leaderboard()["peak/mean"][0] == pytest.approx(100, abs=1)
    assert Sweep(tmp_path, "score", "max", rank_by="best").verdict.startswith("algo=noisy leads, but")
    assert "luck in where each curve peaked" in Sweep(tmp_path, "score", "max", rank_by="best").verdict


def test_clean_curves_and_single_results_keep_their_values(tmp_path):
    found = sweep(tmp_path, [({"a": 1}, [1, 3, 7, 6, 4]), ({"a": 2}, 5), ({"a": 3}, [0.1] * 30)])
    assert found.leaderboard()[["peak", "best"]].to_numpy().tolist() == [[7, 7], [5, 5], [0.1, 0.1]]
    assert "its highest score is 7 at step 3" in found.verdict


@pytest.mark.parametrize(("saves", "is_said"), [([], True), ([8], True), ([4, 8], False)])
def test_a_collapse_without_a_good_checkpoint_is_in_the_verdict(saves, is_said, tmp_path):
    trial(tmp_path / "a", [9, 5, 2, 1, 1.5, 8, 9, 9], {"lr": 1}, saves=saves)
    trial(tmp_path / "b", [9, 6, 4, 3, 2, 2, 2, 2.1], {"lr": 2})
    assert ("since collapsed, and no checkpoint" in Sweep(tmp_path, "loss", "min").verdict) == is_said


def test_tunes_own_choice_is_named_if_it_is_another(tmp_path):
    for name, losses in {"a": [3, 1, 1.6], "b": [3, 2, 1.5]}.items():
        rays_trial(tmp_path / name, [{"loss": loss, "trial_id": name} for loss in losses], {"algo": name})
    assert Sweep(tmp_path, "loss", "min").verdict.endswith("picks algo=b (trial b) instead.")
    assert "Tune" not in Sweep(tmp_path, "loss", "min", rank_by="last").verdict


def test_seeds_are_combined_and_the_first_line_says_so(tmp_path):
    found = sweep(tmp_path, seeds(A=[80, 81, 79, 80, 82], B=[20, 25, 95, 22, 18]))
    first = command("summary", tmp_path, "--metric", "score", "--mode", "max", columns=400).stderr.splitlines()[0]
    assert first == found.verdict
    assert first.startswith("algo=A ")
    assert "with 5 seeds of each config combined." in first
    for arguments, rows in [([], 2), (["--over", "none"], 10)]:
        done = command("summary", tmp_path, "--metric", "score", "--mode", "max", "--json", *arguments)
        assert len(json.loads(done.stdout)["rows"]) == rows
    assert len(command("export", tmp_path).stdout.splitlines()) == 1 + 10


@pytest.mark.parametrize(
    ("key", "rows"), [("randomSeed", 1), ("data_seed", 1), ("seed_size", 3), ("num_seeds", 3), ("use_seed", 3)]
)
def test_a_seed_is_known_by_strict_names(key, rows, tmp_path):
    assert len(sweep(tmp_path, [({key: n, "lr": 1}, n) for n in range(3)]).leaderboard()) == rows


def test_exact_repeats_are_combined_and_runs_without_a_config_are_not(tmp_path):
    repeats = [({"lr": lr, "output_dir": f"out/{lr}{n}"}, lr + n / 10) for lr in (1, 2) for n in range(3)]
    assert "with 3 repeats of each config combined" in sweep(tmp_path / "a", repeats).verdict
    assert len(sweep(tmp_path / "b", [({}, n) for n in range(3)]).leaderboard()) == 3


def test_identical_reruns_count_once(tmp_path):
    found = sweep(tmp_path, [({"lr": lr, "seed": 0}, score) for lr, score in [(1, 0.912), (2, 0.911)] * 3])
    assert (found.clear, found.leaderboard()["count"].tolist()) == (False, [1, 1])
    assert "needs at least three seeds each" in found.verdict
    assert found.table(rows="lr").attrs["grid"][1] == ["1", "*0.912"]


def test_seeds_are_averaged_at_a_step_that_they_share(tmp_path):
    curves = {
        "a": [[0.9, 0.5, 0.3, 0.1], [0.91], [0.92]],
        "b": [[0.9, 0.5, 0.3, 0.2], [0.9, 0.4, 0.31], [0.8, 0.6, 0.32, 0.22]],
    }
    for algo, own in curves.items():
        for seed, losses in enumerate(own):
            trial(tmp_path / f"{algo}{seed}", losses, {"algo": algo, "seed": seed}, stopped=len(losses) < 4)
    found = Sweep(tmp_path, "loss", "min")
    assert found.leaderboard()["peak/mean"].tolist() == pytest.approx([0.1, 0.31])
    assert found.verdict.startswith("algo=a leads, but 2 of its 3 seeds stopped too early to count")


def test_two_seeds_are_never_clear(tmp_path):
    assert not sweep(tmp_path, seeds(A=[500, 499], B=[20, 21])).clear


def test_an_interval_allows_for_a_seed_that_fails(tmp_path):
    found = sweep(tmp_path, seeds(A=[498, 500, 499], B=[500, 25, 497], C=[24, 499, 498]))
    assert found.leaderboard().attrs["winner_interval"][0] < 400


def test_intervals_stay_within_what_the_metric_can_be(tmp_path):
    board = sweep(tmp_path, seeds(A=[0.99, 0.93, 0.995], B=[0.01, 0.3, 0.02])).leaderboard()
    assert (board.attrs["winner_interval"][1], board["peak/ci_high"][0], board["peak/ci_low"][1]) == (1, 1, 0)


@pytest.fixture
def study(tmp_path):
    """A beats B everywhere but in the environment with the largest returns."""
    random = np.random.default_rng(0)
    return write(
        tmp_path / "study",
        (
            ({"algo": algo, "env": env, "horizon": scale, "seed": seed}, scale * random.normal(level, 0.01))
            for env, scale in ENVS.items()
            for algo, level in zip("AB", (0.5, 1) if env == "Humanoid" else (1, 0.8), strict=True)
            for seed in range(10)
        ),
    )


@pytest.mark.parametrize("over", ["auto", ["seed", "env"]])
def test_configs_are_ranked_within_each_task(over, study):
    found = Sweep(study, "score", "max", over=over)
    assert found.verdict.startswith("algo=A is clearly ahead of algo=B")
    assert "by env, it is ahead in 4 of 5 (not in Humanoid)" in found.verdict
    assert found.verdict.endswith("of 10 seeds.")
    assert found.leaderboard()["peak/Humanoid"].tolist() == pytest.approx([50_000, 100_000], rel=0.02)
    assert found.checkpoint is None
    assert "algo=A" in repr(found)


@pytest.mark.slow
def test_a_task_is_never_important_or_narrowed_in_any_output(study, tmp_path):
    found = Sweep(study, "score", "max")
    assert found.importance()["parameter"].tolist() == found.suggest()["parameter"].tolist() == ["algo"]
    assert all(env in found.suggest().attrs["param_space"] for env in ENVS)
    assert [axes.get_title() for axes in found.plot().axes if axes.get_title()] == [
        f"env={env}" for env in sorted(ENVS)
    ]
    report = found.report()
    assert [row["name"] for row in page_data(report)["rows"]] == ["algo=A", "algo=B"]
    assert all(text in report.html for text in ("ahead in 4 of 5", "<option>Ant", 'id="environments"'))
    found.export(tmp_path / "out.xlsx")
    assert Sweep(study, "score", "max", across=None).verdict.startswith("algo=B, env=Humanoid")


def test_across_names_a_task_that_would_not_be_guessed(tmp_path):
    trials = [
        ({"algo": a, "level": n, "seed": s}, 10**n * (1 + s / 100 + ((a == "A") != (n == 3))))
        for a in "AB"
        for n in range(4)
        for s in range(3)
    ]
    assert "it is ahead in 3 of 4 (not in 3)" in sweep(tmp_path, trials, across="level").verdict


def test_configs_that_each_ran_on_one_task_have_no_winner(tmp_path):
    trials = [({"lr": n, "env": env}, ENVS[env] + n) for n, env in enumerate(["Ant", "Humanoid"] * 3)]
    assert sweep(tmp_path, trials).verdict.startswith("There is no winner: no config ran on more than one env")


@pytest.mark.slow
def test_bold_in_the_aggregate_does_not_depend_on_other_columns(tmp_path):
    random = np.random.default_rng(0)
    levels = {"A": [10, 10, 10, 1], "B": [9, 9, 9, 2], "C": [-1000, -1000, -1000, 0]}
    write(
        tmp_path,
        (
            ({"algo": algo, "env": f"e{env}", "seed": seed}, random.normal(level, 0.1))
            for algo, own in levels.items()
            for env, level in enumerate(own)
            for seed in range(5)
        ),
    )
    for where in ("algo=A,B", None):
        cells = Sweep(tmp_path, "score", "max", where=where).table(rows="env", columns="algo", aggregate=True)
        aggregate = cells[cells["config/env"] == "IQM"]
        assert aggregate["config/algo"][aggregate["bold"]].tolist() == ["A"]
        assert aggregate["mean"].is_monotonic_decreasing


def test_nan_before_a_first_value_is_no_divergence(tmp_path):
    logger = tf2_logger_creator_factory("rl", tmp_path, metric="episode_return_mean", mode="max")({})
    logger.on_result({"episode_return_mean": math.nan})
    assert read_trials(tmp_path)["diverged"].tolist() == [False]
    assert command("status", tmp_path, "--check").returncode == 0
    logger.close()


@pytest.mark.parametrize(("metric", "diverged"), [("step_loss", True), ("rollout/ep_rew_mean", False)])
def test_a_finished_curve_of_only_nan_has_diverged_unless_it_is_about_episodes(tmp_path, metric, diverged):
    with tf2_logger_creator_factory("t", tmp_path)({}) as logger:
        logger.on_result({metric: math.nan})
    assert Sweep(tmp_path, metric, "min").trials()["diverged"].tolist() == [diverged]


def test_a_loss_that_explodes_has_diverged_and_counts_read_one_way(tmp_path):
    grid(tmp_path, {1: [[2, 3.9e26]], 2: [[2, math.nan]], 3: [[2, 1, 30]]})
    trial(tmp_path / "failed", [2, math.nan], {"lr": 4}, error=ValueError("NaN"))
    trial(tmp_path / "stopped", [2], {"lr": 5}, stopped=True)
    done = command("summary", tmp_path, "--metric", "loss", "--mode", "min", columns=400)
    assert "5 trials: 4 finished (of which 2 diverged and 1 stopped early), 1 failed." in done.stderr
    assert done.stderr.count("of 5 trials diverged") == done.stderr.count("2 of 5 trials diverged") == 1


@pytest.mark.slow
def test_failure_and_divergence_each_get_their_own_cause(tmp_path):
    random = np.random.default_rng(0)
    configs = [{"lr": 10 ** random.uniform(-3, 1), "batch": int(random.choice([32, 64, 128, 1024]))} for _ in range(80)]
    first_lost = min(config["lr"] for config in configs if config["lr"] > 2 and config["batch"] < 1024)
    for number, config in enumerate(configs):
        has_diverged = config["lr"] > 2 and number != 5
        losses = [math.nan] * 2 if has_diverged else [2, 1 / (1 + config["lr"])]
        error = MemoryError() if config["batch"] == 1024 else None
        trial(tmp_path / f"t{number}", losses, config, error=error, done=not has_diverged or error)
    found = Sweep(tmp_path, "loss", "min")
    assert all(
        text in found.importance().attrs["verdict"] for text in ("lr predicts divergence", "batch predicts failure")
    )
    assert found.suggest().set_index("parameter")["high"]["lr"] < first_lost


def test_keras_is_ranked_by_its_validation_runs(tmp_path):
    for run, losses in {"a": (0.1, 0.5), "b": (0.2, 0.4)}.items():
        for part, loss in zip(("train", "validation"), losses, strict=True):
            with SummaryWriter(tmp_path / run / part) as writer:
                writer.add_scalar("epoch_loss", loss, 1)
    assert Sweep(tmp_path, "epoch_loss", "min").leaderboard()["trial"].tolist() == ["b/validation", "a/validation"]


def test_the_ranks_of_a_job_are_one_trial(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "3")
    for lr, port in [(1, "1"), (2, "2")]:
        for rank in range(3):
            monkeypatch.setenv("MASTER_PORT", port)
            monkeypatch.setenv("RANK", str(rank))
            loss = None if (lr, rank) == (2, 0) else lr - rank / 10
            trial(tmp_path / f"{lr}_{rank}", [loss], {"lr": lr, "seed": rank, "local_rank": rank})
    sweep = Sweep(tmp_path, "loss", "min")
    assert (list(sweep.leaderboard()["best"]), sweep.clear) == ([1, 1.9], False)
    assert list(sweep.where("rank=2").leaderboard()["best"]) == [0.8, 1.8]
    assert list(sweep.trials()["rank"]) == [0, 1, 2] * 2


def test_a_loop_that_ends_has_finished_and_its_checkpoint_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tf2_logger_creator_factory("run", "logs", metric="loss", mode="min")({}) as logger:
        for epoch, loss in enumerate([3, 1, 2]):
            logger.on_result({"loss": loss})
            (tmp_path / f"{epoch}.pt").touch()
            logger.log_checkpoint(f"{epoch}.pt")
    sweep = Sweep("logs")
    assert (list(sweep.trials()["status"]), sweep.checkpoint) == (["finished"], str(tmp_path / "1.pt"))
