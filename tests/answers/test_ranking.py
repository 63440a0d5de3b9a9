"""What won, and is that real."""

import logging
import math
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support.answers import command, trial

from tune_loggers import SummaryWriter, export_results, summarize_results


@pytest.fixture
def said(caplog):
    caplog.set_level(logging.INFO, "tune_loggers")
    return lambda: "\n".join(caplog.messages)


def grid(root, losses, seeds=(0, 1, 2)):
    for lr, values in losses.items():
        for seed, loss in zip(seeds, values, strict=False):
            trial(root / f"{lr}_{seed}", [loss], {"lr": lr, "seed": seed})
    return root


def test_a_crashed_trial_is_marked_and_does_not_win_or_count(tmp_path):
    trial(tmp_path / "crashed", [0.01], {"seed": 0}, error=RuntimeError("boom"))
    trial(tmp_path / "never", [], {"seed": 1}, error=KeyError("x"))
    trial(tmp_path / "sound", [0.5], {"seed": 2})
    assert summarize_results(tmp_path, "loss", "min", over=None)[["trial", "status", "error"]].fillna(
        ""
    ).to_numpy().tolist() == [
        ["sound", "finished", ""],
        ["crashed", "failed", "RuntimeError: boom"],
        ["never", "failed", "KeyError: 'x'"],
    ]
    combined = summarize_results(tmp_path, "loss", "min", over="seed")
    assert combined[["best/mean", "count", "failed"]].to_numpy().tolist() == [[0.5, 1, 2]]
    export_results(tmp_path, tmp_path / "out.csv", over="seed")
    assert pd.read_csv(tmp_path / "out.csv")["loss/mean"].tolist() == [0.5]


def test_trials_without_results_are_named_with_their_errors(tmp_path, said):
    trial(tmp_path / "a", [1])
    trial(tmp_path / "b", [], error=MemoryError("no room"))
    export_results(tmp_path, tmp_path / "out.csv")
    assert "No results from b: failed with MemoryError: no room" in said()


def test_the_checkpoint_is_the_best_that_exists(tmp_path):
    trial(tmp_path / "old" / "a", [5, 4, 3, 1, 2], saves=[1, 2, 4, 5])
    root = (tmp_path / "old").rename(tmp_path / "moved")
    assert summarize_results(root, "loss", "min", rank_by="last")["checkpoint"][0].endswith("000005")
    for step, loss in [(4, 1), (5, 2), (2, 4), (1, 5)]:
        checkpoint = root / "a" / f"checkpoint_{step:06d}"
        row = summarize_results(root, "loss", "min").iloc[0]
        assert row[["checkpoint", "checkpoint_step", "checkpoint_value"]].tolist() == [str(checkpoint), step, loss]
        shutil.rmtree(checkpoint)
    assert summarize_results(root, "loss", "min")["checkpoint"].isna().all()


@pytest.mark.parametrize(("rank_by", "order"), [("best", "nacb"), ("last", "bcan"), ("last:2", "cban")])
def test_ways_to_rank(rank_by, order, tmp_path):
    for name, losses in {"a": [1, 9, 9], "b": [9, 8, 3], "c": [2, 4, 4], "n": [0, 0, math.nan]}.items():
        trial(tmp_path / name, losses)
    frame = summarize_results(tmp_path, "loss", "min", rank_by=rank_by)
    assert "".join(frame["trial"]) == order
    assert "".join(summarize_results(tmp_path, "loss", "min", rank_by=rank_by, top=2)["trial"]) == order[:2]
    assert rank_by != "last:2" or frame["last_2"].tolist()[:3] == [4, 5.5, 9]


def test_further_metrics_are_those_of_the_best_row_and_the_metric_is_named(tmp_path):
    trial(tmp_path / "a", [3, 1, 2], acc=[0.1, 0.2, 0.9], rare=[7, None, 8])
    frame = summarize_results(tmp_path, ["loss", "acc", "rare"], "min", tmp_path / "out.csv")
    assert frame[["best", "acc", "rare"]].to_numpy().tolist() == [[1, 0.2, 7]]
    assert frame.attrs["metric"] == pd.read_csv(tmp_path / "out.csv")["metric"][0] == "loss"
    with pytest.raises(ValueError, match="Did you mean 'acc'"):
        summarize_results(tmp_path, ["loss", "ac"], "min")


def test_intervals_and_the_verdict(tmp_path):
    losses = {1: [1.0, 1.2, 1.1], 2: [1.1, 1.6, 1.2], 3: [5.0, 5.2, 5.1], 4: [9.0]}
    frame = summarize_results(grid(tmp_path, losses), "loss", "min", over="seed")
    expected = [stats.t.interval(0.95, 2, np.mean(losses[lr]), stats.sem(losses[lr])) for lr in (1, 2, 3)]
    for name in ("best", "last"):
        np.testing.assert_allclose(frame[[f"{name}/ci_low", f"{name}/ci_high"]], [*expected, (math.nan, math.nan)])
    tests = [stats.ttest_ind(losses[1], losses[2], equal_var=False), stats.ttest_rel(losses[1], losses[2])]
    expected = f"cannot be told from lr=2 (paired t-test, p = {2 * min(test.pvalue for test in tests):.2g})"
    for where, verdict in [
        ("lr<4", expected),
        ("lr=1,3", "clearly ahead of lr=3"),
        ("lr>2", "lr=4 is untested, with one seed"),
    ]:
        assert verdict in summarize_results(tmp_path, "loss", "min", over="seed", where=where).attrs["verdict"]


def test_sweeps_with_the_same_config_and_seed_stay_apart(tmp_path, said):
    paths = [grid(tmp_path / "old", {1: [4, 6]}), grid(tmp_path / "new", {1: [1, 3]})]
    frame = summarize_results(paths, "loss", "min", over="seed")
    assert frame[["sweep", "best/mean", "count"]].to_numpy().tolist() == [["new", 2, 2], ["old", 5, 2]]
    assert "Kept the sweeps apart" in said()
    assert summarize_results(paths, "loss", "min", over=None)["sweep"].tolist() == ["new", "new", "old", "old"]
    assert summarize_results(paths, "loss", "min", over=["seed", "sweep"])["count"].tolist() == [4]
    export_results(paths, tmp_path / "out.csv", over="seed")
    assert pd.read_csv(tmp_path / "out.csv")["trial"].tolist() == ["old", "new"]


def test_sweeps_of_further_seeds_are_combined_and_that_is_said(tmp_path, warned):
    grid(tmp_path / "first", {1: [4, 6]})
    grid(tmp_path / "more", {1: [1, 3]}, seeds=(2, 3))
    assert summarize_results(tmp_path, "loss", "min", over="seed")["count"].tolist() == [4]
    assert "Combined trials of the sweeps first, more; --by sweep" in warned()[0]
    assert summarize_results(tmp_path, "loss", "min", over="seed", by="sweep")["best/mean"].tolist() == [2, 5]


def test_repeats_and_seeds_without_a_number_are_not_silent(tmp_path):
    for name, loss, seed in [("a", 1, 0), ("again", 2, 0), ("nan", math.nan, 1)]:
        trial(tmp_path / name, [loss], {"seed": seed})
    frame = summarize_results(tmp_path, "loss", "min", over="seed")
    assert frame["count"].tolist() == [2]
    assert "1 trial repeated the config and seed" in frame.attrs["caveats"][1]
    assert frame.attrs["caveats"][0].endswith("nan. The means leave out those without a value.")


def test_runs_without_a_config_are_combined_over_trial(tmp_path):
    for seed in (0, 1):
        with SummaryWriter(tmp_path / f"seed_{seed}") as writer:
            writer.add_scalar("loss", seed, 1)
    frame = summarize_results(tmp_path, "loss", "min", over="trial")
    assert frame[["best/mean", "count"]].to_numpy().tolist() == [[0.5, 2]]
    with pytest.raises(ValueError, match="--over trial"):
        summarize_results(tmp_path, "loss", "min", over="seed")


@pytest.mark.parametrize("flags", [["--over", "none"], []])
def test_the_command_fits_100_columns_and_names_both_metrics(flags, tmp_path):
    for n in range(4):
        config = {"seed": n % 2, **{f"a_long_hyperparameter_{k}": n // 2 + k / 7 for k in range(7)}}
        trial(tmp_path / (f"t{n}" + "x" * 90), [n], config, saves=[1], accuracy=[n / 10])
    shown = command(
        "summary", tmp_path, "--metric", "loss", "--metric", "accuracy", "--mode", "min", *flags, columns=100
    )
    assert max(map(len, shown.stdout.splitlines())) <= 100
    assert "Ranked by the lowest loss." in shown.stderr
    assert "accuracy" in shown.stdout
    assert "a_long_hyperparameter_6=" in "".join(
        line.split()[-1 if not flags else 0] for line in shown.stdout.splitlines()
    )
