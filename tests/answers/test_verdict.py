"""The verdict and its caveats, on sweeps whose plain ranking misleads."""

import html
import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import files
from support.answers import command, grid, rays_trial, trial
from support.logs import iterations, log

from tune_loggers import (
    SummaryWriter,
    export_results,
    list_metrics,
    parameter_importance,
    read_lineage,
    read_results,
    read_trials,
    report_results,
    summarize_results,
)

NAN, INF = math.nan, math.inf
NEAR = [0.30, 0.31, 0.29, 0.305, 0.295]


def summary(path, **options):
    return summarize_results(path, "loss", "min", **options)


def over_seeds(path, **options):
    return summary(path, over="seed", **options).attrs


def first_sentence(attrs):
    sentences = re.split(r"(?<=\.) (?=[A-Z])", attrs["verdict"])
    assert len(sentences) <= 2
    assert ("clearly ahead" in attrs["verdict"]) == attrs["clear"]
    return sentences[0]


def test_a_healthy_sweep_is_clear_and_has_no_caveats(tmp_path, warned):
    attrs = over_seeds(grid(tmp_path, {1: NEAR, 2: [1 + x for x in NEAR[::-1]], 3: [2 * x + 1 for x in NEAR]}))
    assert first_sentence(attrs).startswith("lr=1 is clearly ahead of all 2 others")
    assert (attrs["contenders"], attrs["caveats"], warned()) == (["lr=1"], [], [])
    assert attrs["winner_interval"] == pytest.approx(stats.t.interval(0.95, 4, 0.3, stats.sem(NEAR)))
    assert "0.30000, as the mean of 5 seeds (95% interval 0.29018 to 0.30982)" in attrs["verdict"]
    single = summary(tmp_path, over=None).attrs
    assert (single["clear"], single["caveats"], single["winner_interval"]) == (False, [], None)
    assert single["verdict"].endswith("the lead is untested: --over seed tests it.")


def test_a_leader_whose_seeds_diverged_is_not_clear(tmp_path):
    grid(tmp_path, {1: [[1, 0.2, NAN, NAN]] * 4 + [[1, 0.2, 0.2, 0.2]], 0.1: [[1, x, x, x] for x in NEAR]})
    frame = summary(tmp_path, over="seed")
    assert frame[["trial", "count", "diverged"]].to_numpy().tolist() == [["lr=1", 5, 4], ["lr=0.1", 5, 0]]
    assert first_sentence(frame.attrs) == "lr=1 leads, but 4 of its 5 seeds diverged."
    assert frame.attrs["verdict"].endswith("the best config that lost no seed is lr=0.1.")
    assert frame.attrs["contenders"] == ["lr=1", "lr=0.1"]
    shown = command("summary", tmp_path, "--metric", "loss", "--mode", "min").stderr
    assert "10 trials: 10 finished (of which 4 diverged)." in shown


@pytest.mark.parametrize(
    ("options", "words"), [({"error": OSError()}, "failed"), ({"done": False}, "are missing"), (None, "are missing")]
)
def test_seeds_that_left_no_row_are_counted(options, words, tmp_path):
    grid(tmp_path, {1: [0.1, 0.11], 2: NEAR})
    runs = [trial(tmp_path / f"x{seed}", [], {"lr": 1, "seed": seed}, **options) for seed in (2, 3, 4) if options]
    attrs = over_seeds(tmp_path)
    assert first_sentence(attrs) == f"lr=1 leads, but 3 of its 5 seeds {words}."
    assert len(attrs["caveats"]) == 1
    for run in runs:
        run.logger.close()


@pytest.mark.parametrize(("losses", "best"), [([1, 0.05, NAN], 0.05), ([1, -INF, 0.05], 0.05), ([1, 0.05, INF], 0.05)])
def test_a_winner_that_diverged_is_marked(losses, best, tmp_path):
    trial(tmp_path / "a", losses)
    trial(tmp_path / "b", [INF, NAN, 0.5])
    frame = summary(tmp_path)
    assert frame[["best", "diverged", "status"]].to_numpy().tolist() == [
        [best, True, "finished"],
        [0.5, False, "finished"],
    ]
    assert first_sentence(frame.attrs).endswith("but it diverged.")
    assert read_trials(tmp_path, metric="loss", mode="min")["diverged"].tolist() == [True, False]


@pytest.mark.parametrize("rank_by", ["best", "last", "last:2", "auc"])
def test_an_infinite_value_never_wins(rank_by, tmp_path):
    trial(tmp_path / "a", [5, -INF])
    trial(tmp_path / "b", [3, 2])
    assert summary(tmp_path, rank_by=rank_by)["trial"].tolist() == ["b", "a"]


def test_seeds_that_end_in_nan_when_the_last_value_counts(tmp_path):
    grid(tmp_path, {1: [[9, 1], [9, 1.2], [9, NAN]], 2: [[9, 3], [9, 3.2], [9, NAN]]})
    frame = summary(tmp_path, over="seed", rank_by="last")
    assert frame[["last/mean", "count", "diverged"]].to_numpy().tolist() == [[1.1, 2, 1], [3.1, 2, 1]]
    assert "1 of its 3 seeds diverged" in first_sentence(frame.attrs)
    (caveat,) = frame.attrs["caveats"]
    assert re.search("diverged.*1_2, 2_2.*by the mean of its remaining seeds", caveat)
    frame = summary(grid(tmp_path, {3: [[9, 5], [9, 5.1], [9, 5.2]]}), over="seed", rank_by="last")
    assert (frame["trial"].tolist(), frame.attrs["clear"]) == (["lr=3", "lr=1", "lr=2"], False)


def test_failed_trials_without_results_are_counted(tmp_path):
    grid(tmp_path, {1: [1, 2]})
    for seed in range(8):
        trial(tmp_path / f"f{seed}", [1] * (seed > 1), {"lr": 2, "seed": seed}, error=OSError())
    assert over_seeds(tmp_path)["caveats"][0].startswith("8 of 10 trials failed")
    assert "Left 8 failed or replaced trials out" in command("export", tmp_path, "--over", "seed").stderr


def test_a_wide_third_place_is_a_contender(tmp_path):
    attrs = over_seeds(grid(tmp_path, {1: NEAR, 2: [x + 0.1 for x in NEAR], 3: [-2, 3, -1, 2, 0.5]}))
    assert attrs["contenders"] == ["lr=1", "lr=3"]
    assert first_sentence(attrs).startswith("lr=1 leads, but it cannot be told from lr=3 (")


def test_equal_values_are_a_tie(tmp_path):
    grid(tmp_path, {1: [1, 2, 3], 2: [3, 2, 1]})
    assert first_sentence(over_seeds(tmp_path)) == "lr=1 ties with lr=2."
    assert "ties with lr=2, seed=2" in summary(tmp_path, over=None).attrs["verdict"]


@pytest.mark.parametrize(
    ("p_value", "text"), [(0.04997, "clearly ahead of lr=2 (p = 0.04997)"), (0.05003, "(p = 0.05003)")]
)
def test_the_p_value_agrees_with_the_words(p_value, text, tmp_path):
    gap = stats.t.isf(p_value / 2, 4) * math.sqrt(2 / 3)
    for seed, loss in enumerate([-1, 0, 1, gap - 1, gap, gap + 1]):  # They share no seed, so this is Welch's test.
        trial(tmp_path / str(seed), [loss], {"lr": 1 + seed // 3, "seed": seed})
    assert text in first_sentence(over_seeds(tmp_path))


@pytest.mark.parametrize("shares_seeds", [True, False])
def test_a_lead_in_every_environment_is_found_by_pairs(shares_seeds, tmp_path):
    for algo, gain in [("A", 50), ("B", 0)]:
        for env, level in [("x", 100), ("y", 900), ("z", 3000)]:
            for seed in range(3):
                config = {"algo": algo, "env": env, "seed": seed if shares_seeds else seed + gain}
                trial(tmp_path / f"{algo}{env}{seed}", [level + 100 * seed + gain], config)
    attrs = summarize_results(tmp_path, "loss", "max", over=["seed", "env"], across=None).attrs
    assert first_sentence(attrs).startswith("algo=A is clearly ahead of algo=B (paired t-test, p ")


def test_skipping_a_hard_environment_is_no_lead(tmp_path):
    attrs = over_seeds(grid(tmp_path, {1: [1.1, 1.2, 1.3], 2: [1.0, 1.1, 1.2, 9, 9, 9]}))
    assert re.search("3 of its 6 seeds are missing.*not ahead on the seeds", first_sentence(attrs))


@pytest.mark.parametrize(("early", "clear"), [(0.9, False), (1.5, False), (5, True)])
def test_a_longer_run_must_also_be_ahead_at_the_rivals_last_step(early, clear, tmp_path):
    long = [[2 - step / 10 + x for step in range(1, 21)] for x in NEAR]
    grid(tmp_path, {1: long, 2: [[early + x] * 5 for x in NEAR[::-1]]})
    attrs = over_seeds(tmp_path)
    assert (attrs["clear"], len(attrs["contenders"]), len(attrs["caveats"])) == (clear, 2 - clear, 1 - clear)
    assert clear or re.search("budgets differ.*--at 5 ", first_sentence(attrs))


def test_a_rival_whose_seeds_stopped_at_different_steps(tmp_path):
    slow, quick = [0.7, 0.69, 0.68, 0.65, 0.6, 0.4, 0.1], [0.75, 0.71, 0.6, 0.55, 0.5]
    curves = {1: [[x + value for value in slow] for x in NEAR], 2: [[x + value for value in quick] for x in NEAR]}
    del curves[2][0][2:]
    assert "--at 5 " in first_sentence(over_seeds(grid(tmp_path, curves)))


def test_the_advised_step_settles_the_budgets_whatever_the_cadence(tmp_path):
    log(tmp_path / "a", [{"timesteps_total": 4 * n, "loss": 9 - n} for n in range(1, 9)])
    log(tmp_path / "b", [{"timesteps_total": 3 * n, "loss": 8 - n} for n in range(1, 6)])
    assert "--at 15 " in summary(tmp_path).attrs["verdict"]
    assert summary(tmp_path, at=15).attrs["caveats"] == []


def test_a_config_that_did_better_before_it_failed_is_named(tmp_path):
    grid(grid(tmp_path, {1: NEAR, 2: [x + 1 for x in NEAR]}), {3: [0.05] * 5, 4: [9] * 5}, error=MemoryError())
    expected = "lr=1 leads, but lr=3 did better before failing, though 1 other config had no value to compare."
    assert first_sentence(over_seeds(tmp_path)) == expected
    assert (
        summary(tmp_path, over=None)
        .attrs["caveats"][1]
        .startswith("These did better than the leader before they failed: 3_0 (0.05)")
    )


def test_another_trials_better_checkpoint_is_named(tmp_path):
    trial(tmp_path / "a", [1, 0.1], saves=[1])
    trial(tmp_path / "b", [1, 0.11], saves=[2])
    assert summary(tmp_path).attrs["caveats"] == [
        f"Another trial has a better checkpoint (0.11, against the winner's 1): {tmp_path}/b/checkpoint_000002"
    ]
    assert (
        command("summary", tmp_path, "--mode", "max", "--mode", "min", "--metric", "loss").stdout.split("\n")[1][0]
        == "a"
    )


def test_at_takes_the_rows_up_to_a_step_in_everything_that_ranks(tmp_path):
    root = tmp_path / "exp"
    grid(root, {1: [[3 + x, 2 + x, 0, NAN] for x in NEAR], 2: [[3, 1 + x] for x in NEAR]}, saves=[1, 2])
    frame = summary(root, over="seed", at=2)
    assert (frame["trial"][0], frame["diverged"].sum(), frame.attrs["clear"]) == ("lr=2", 0, True)
    assert "--at 2 " in summary(root).attrs["verdict"]
    export_results(root, tmp_path / "out.xlsx", metric="loss", mode="min", over="seed", at=2)
    assert pd.read_excel(tmp_path / "out.xlsx")["trial"][0] == "lr=2"
    assert frame.attrs["verdict"] in html.unescape(report_results(root, "loss", "min", over="seed", at=2).html)
    assert read_lineage(root, metric="loss", mode="min", at=2)["trial"].tolist() == ["2_2"] * 2
    assert read_lineage(root, "1_0", at=3)["step"].tolist() == [1, 2, 3]
    assert "divergence" not in parameter_importance(root, "loss", "min", at=2).attrs["verdict"]
    assert "up to step 2." in command("summary", root, "--metric", "loss", "--mode", "min", "--at", 2).stderr
    with pytest.raises(ValueError, match=r"no numbers up to step 0\.5"):
        summary(root, at=0.5)


def test_the_best_checkpoint_is_named_with_its_own_step_and_value(tmp_path):
    trial(tmp_path / "a", [21, 34, 39.9, 90, 180.8, 96.4, 128.1, NAN], saves=[3, 6, 7, 8])
    shown = command("summary", tmp_path, "--metric", "loss", "--mode", "max")
    assert f"Best checkpoint: {tmp_path}/a/checkpoint_000007 (loss 128.1 at step 7)" in shown.stderr
    assert shown.stdout.split()[-4:] == ["checkpoint_000007", "7", "128.1", "loss"]


def test_checkpoints_whose_rows_lack_the_metric_go_by_the_best_row(tmp_path):
    trial(tmp_path / "a", [9] * 5, saves=[1, 3, 5], val=[None, 5, None, 1, None])
    row = summarize_results(tmp_path, "val", "min").iloc[0]
    assert (row["checkpoint"][-1], row["checkpoint_step"], row["checkpoint_value"]) == ("3", 3, None)


def test_a_groups_checkpoint_is_the_best_of_any_seed(tmp_path):
    trial(tmp_path / "a", [5, 1], {"seed": 0}, saves=[1])
    trial(tmp_path / "b", [3, 2], {"seed": 1}, saves=[2])
    assert summary(tmp_path, over="seed")["checkpoint"][0].endswith("b/checkpoint_000002")


def test_pbts_schedule_ends_at_the_checkpoint(tmp_path):
    trial(tmp_path / "donor", [5, 4, 3], {"lr": 1}, saves=[2])
    run = trial(tmp_path / "taker", [9, 9], {"lr": 9}, done=False)
    run.exploit("donor", 2, {"lr": 2})
    for step, loss in [(3, 2), (4, 1), (5, 1.5), (6, 1.6)]:
        run.log({"training_iteration": step, "loss": loss})
        run.save(step)
    run.close()
    assert summary(tmp_path)["checkpoint_step"][0] == 4
    assert read_lineage(tmp_path, metric="loss", mode="min")["loss"].tolist() == [5, 4, 2, 1]
    assert read_lineage(tmp_path, "taker")["loss"].tolist() == [5, 4, 2, 1, 1.5, 1.6]


def test_a_further_metric_of_another_step_is_marked(tmp_path):
    trial(tmp_path / "a", [0.5, 0.6, 0.7, 0.9, 0.8], test=[0.4, None, None, None, 0.75], acc=[1, 2, 3, 4, 5])
    frame = summarize_results(tmp_path, ["loss", "test", "acc"], "max")
    assert frame.loc[0, "best":"acc"].to_dict() == {
        "best": 0.9,
        "best_step": 4,
        "peak": 0.9,
        "last": 0.8,
        "test": 0.4,
        "test_step": 1,
        "acc": 4,
    }
    assert frame.attrs["caveats"] == ["The leader's test is of step 1, since none was logged at step 4, where it won."]


@pytest.mark.parametrize("config", [{}, {"evaluation_interval": 3}])
@pytest.mark.parametrize(("returns", "mean"), [([20, 60, 110, 167], 337 / 3), ([20, 200, 500, 500], 400)])
def test_an_evaluation_that_rllib_repeats_counts_once(returns, mean, config, tmp_path):
    name, repeated = "evaluation/env_runners/episode_return_mean", [None, None, *np.repeat(returns, 3).tolist()]
    trial(tmp_path / "a", [1] * 14, config, **{name: repeated})
    assert summarize_results(tmp_path, name, "max", rank_by="last:3")["last_3"][0] == pytest.approx(mean)


def test_a_trial_that_was_stopped_early_is_marked_and_can_be_left_out(tmp_path):
    trial(tmp_path / "a", [3, 0.1], stopped=True)
    trial(tmp_path / "b", [3] * 9 + [1], stopped=True)  # as ASHA stops a trial at its limit
    trial(tmp_path / "c", [4, 2])
    frame = summary(tmp_path)
    assert frame[["status", "stopped_early"]].to_numpy().tolist() == [["finished", True], *[["finished", False]] * 2]
    assert "but it was stopped early, at step 2" in first_sentence(frame.attrs)
    assert read_trials(tmp_path)["stopped_early"].tolist() == [True, False, False]
    assert summary(tmp_path, where="step>=10")["trial"].tolist() == ["b"]
    assert read_results(tmp_path, where="stopped_early=true")["trial"].tolist() == ["a", "a"]


def cut(path, lines):
    path.write_text("".join(path.read_text().splitlines(keepends=True)[lines]))


@pytest.mark.parametrize(
    ("damage", "count"),
    [
        (lambda at: cut(log(at, iterations(1, 2, 3, 4, 5)) / "result.json", slice(2)), 3),
        (lambda at: log(at, iterations(19, 20, 21)), 18),
        (lambda at: (log(at, iterations(1, 2, 3, 7, 8)) / "run.jsonl").unlink(), 3),
        (lambda at: cut(trial(at, [1, 2]).directory / "result.json", slice(0)), 2),
        (lambda at: trial(at, []), 1),
    ],
)
def test_a_trial_whose_files_lack_rows_is_named(damage, count, tmp_path):
    trial(tmp_path / "whole", [9])
    damage(tmp_path / "short")
    assert read_trials(tmp_path)["missing_results"].tolist() == [count, 0]
    assert any(
        re.search(rf"short \((run.jsonl counts )?{count}\b", text) for text in summary(tmp_path).attrs["caveats"]
    )
    with pytest.raises(ValueError, match="short"):
        summary(tmp_path, strict=True)
    assert command("export", tmp_path, "--strict").returncode == 1


@pytest.mark.parametrize("steps", [[10, 20, 30], [1, 2, 4, 8, 16], [0, 1, 2], [1, 2, 3, 2, 3, 4], [100]])
def test_logging_seldom_or_again_loses_nothing(steps, tmp_path):
    log(tmp_path, [{"training_iteration": step, "loss": 1} for step in steps])
    assert read_trials(tmp_path, strict=True)["missing_results"].tolist() == [0]


def test_keys_that_follow_the_seed(tmp_path):
    for lr in (1, 2):
        for seed in (0, 1):
            config = {"lr": lr, "seed": seed, "evaluation_config": {"seed": seed}}
            trial(tmp_path / "equal" / f"{lr}{seed}", [lr + seed], config)
            trial(tmp_path / "other" / f"{lr}{seed}", [lr + seed], config | {"out_dir": f"runs/s{seed}"})
    assert summary(tmp_path / "equal", over="seed")[["trial", "count"]].to_numpy().tolist() == [
        ["lr=1", 2],
        ["lr=2", 2],
    ]
    assert over_seeds(tmp_path / "other")["caveats"][0].endswith("add --over out_dir.")
    assert summary(tmp_path / "other", over=["seed", "out_dir"])["count"].tolist() == [2, 2]


def test_configs_that_differ_only_in_a_lambda_are_apart(tmp_path):
    for seed in (0, 1):
        schedules = [lambda x: x, lambda x: x / 2, *(lambda x, k=k: k * x for k in (3, 4))]
        for n, schedule in enumerate(schedules):
            trial(tmp_path / f"{n}{seed}", [n], {"seed": seed, "schedule": schedule})
    assert summary(tmp_path, over="seed")[["best/mean", "count"]].to_numpy().tolist() == [[n, 2] for n in range(4)]


def test_a_placeholder_beside_hparams_does_not_win(tmp_path):
    from tensorboardX import SummaryWriter as Theirs
    from tensorboardX.summary import hparams

    with Theirs(str(tmp_path / "lightning")) as writer:
        writer.add_scalar("loss", 0, 0)
        for part in hparams({"lr": 1}, {"loss": 0}):
            writer.file_writer.add_summary(part)
        for step, loss in [(49, 2), (99, 0.5)]:
            writer.add_scalar("loss", loss, step)
    with SummaryWriter(tmp_path / "torch") as writer:
        writer.add_hparams({"lr": 2}, {"loss": 0})
        writer.add_scalar("loss", 0.75, 99)
    assert summary(tmp_path)["best"].tolist() == [0.5, 0.75]


@pytest.mark.parametrize("over", [None, "seed"])
def test_unrelated_sweeps_each_go_by_their_own_keys(over, tmp_path):
    for n in (0, 1):
        trial(tmp_path / "ppo" / str(n), [n], {"seed": 0, "clip": n, **{f"k{k}": k for k in range(20)}})
        trial(tmp_path / "other" / str(n), [5 + n], {"seed": 0, "width": n})
    frame = summary(tmp_path, over=over)
    assert [name for name in frame if name.startswith("config/")] == ["config/clip", "config/width"]
    assert "None" not in frame.attrs["verdict"]
    assert not over or frame["trial"].tolist() == ["ppo: clip=0", "ppo: clip=1", "other: width=0", "other: width=1"]


def test_settings_that_rllib_resolves_do_not_seem_to_vary(tmp_path):
    for lr, seed, results in [(1, 0, 1), (1, 1, 0), (2, 0, 1), (3, 0, 0)]:
        given = {"lr": lr, "seed": seed, "simple_optimizer": -1}
        resolved = given | {"simple_optimizer": False, "batch": 10 * lr}
        log(tmp_path / f"{lr}{seed}", [{"loss": lr, "config": resolved}] * results, given)
    assert "config/simple_optimizer" not in summary(tmp_path)
    frame = summary(tmp_path, over="seed")
    assert frame["trial"].tolist() == ["lr=1, batch=10", "lr=2, batch=20", "lr=3"]
    assert "1 of its 2 seeds is missing" in frame.attrs["verdict"]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    trial(root / "a", [3, 1, 2], {"layers": [64, 32], "width": 1}, width=[7, 7, 7], acc=[0.9, None, None])
    trial(root / "b", [2, NAN], {"layers": [128], "width": 2}, acc=[0.1, 0.2])
    return root


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("loss<3", "a"),
        ("acc<0.5", "b"),
        ("step>=3", "a"),
        ("diverged=true", "b"),
        ("diverged=False", "a"),
        ("layers/0>64", "b"),
        ("layers/1=32", "a"),
        ("width<2", "a"),
        (["missing_results=0", "results<3"], "b"),
    ],
)
def test_conditions_on_metrics_steps_flags_and_elements(where, expected, mixed):
    assert summary(mixed, where=where)["trial"].tolist() == [expected]
    assert read_trials(mixed, where=where)["trial"].tolist() == [expected]
    results = read_results(mixed, where=where, include="training_iteration")
    assert (set(results["trial"]), "acc" in results) == ({expected}, False)
    assert list_metrics(mixed, "loss", where=where)["trials"].tolist() == [1]


def test_a_config_key_keeps_its_meaning(mixed, tmp_path):
    trial(tmp_path / "a", [1, 1, 1], {"step": 1, "diverged": "no"})
    trial(tmp_path / "b", [1], {"step": 3, "diverged": "yes"})
    assert read_trials(tmp_path, where=["step=3", "diverged=yes"])["trial"].tolist() == ["b"]
    assert summary(mixed, where="best<2")["trial"].tolist() == ["a"]
    assert (
        command("status", mixed, "--where", "acc>5").stdout == "No trial has acc>5: the filter left none of 2 trials.\n"
    )


def test_every_way_of_asking_gives_one_answer(tmp_path):
    root = grid(
        tmp_path / "exp",
        {1: [[1, 0.1, NAN], [1, 0.1, 0.1], [1, 0.2, 0.2]], 2: [[0.5]] * 3, 3: [[1, 1, 1]] * 2},
        saves=[1],
    )
    trial(root / "crashed", [], {"lr": 3, "seed": 2}, error=OSError("full"))
    cut(root / "3_1" / "result.json", slice(2))
    frame = summary(root, over="seed")
    expected = [frame.attrs["verdict"], *frame.attrs["caveats"]]
    assert (expected[0].startswith("lr=1 leads, but"), len(expected)) == (True, 5)
    shown = command("summary", root, "--metric", "loss", "--mode", "min", "--over", "seed")
    assert [line.removeprefix("- ") for line in shown.stderr.splitlines()[:5]] == expected
    assert all(shown.stderr.count(text) == 1 for text in expected)
    export_results(root, tmp_path / "out.xlsx", metric="loss", mode="min", over="seed")
    sheets = pd.read_excel(tmp_path / "out.xlsx", None)
    assert sheets["verdict"]["verdict"].tolist()[:-1] == expected
    assert sheets["summary"]["trial"][0] == shown.stdout.splitlines()[1].split()[0] == frame["trial"][0]
    page = report_results(root, "loss", "min", over="seed").html
    answer = html.unescape(re.sub("<.*?>", "", page.partition('id="answer"')[2].partition("</section>")[0]))
    assert all(text in answer for text in [*expected, frame["checkpoint"][0]])


def test_other_ways_to_win(tmp_path):
    for name, losses in {"quick": [8, 2, 2, 2, 2], "late": [8, 8, 8, 0, 0, 0, 0], "never": [8, 6, 6, 6, 6]}.items():
        trial(tmp_path / name, losses)
    trial(tmp_path / "z", [9, NAN])
    by_area = summary(tmp_path, rank_by="auc")
    assert by_area[["trial", "auc"]].fillna(-1).to_numpy().tolist() == [
        ["quick", 2.75],
        ["late", 5],
        ["never", 6.25],
        ["z", -1],
    ]
    assert "mean loss over steps 1 to 5" in by_area.attrs["verdict"]
    by_speed = summary(tmp_path, rank_by="reach:2.5")
    assert by_speed[["trial", "reach"]].fillna(-1).to_numpy().tolist() == [
        ["quick", 2],
        ["late", 4],
        ["never", -1],
        ["z", -1],
    ]
    assert summarize_results(tmp_path, "loss", "max", rank_by="reach:9")["trial"][0] == "z"
    assert summary(tmp_path, rank_by="reach:-1e3").attrs["verdict"].startswith("There is no winner: no trial has")


def test_a_seed_that_never_reaches_the_target_is_not_dropped_from_the_mean(tmp_path):
    grid(tmp_path, {1: [[0, 0, 0], [0, 0, 0], [9, 9, 9]], 2: [[9, 0, 0], [9, 9, 0], [9, 0, 0]]})
    frame = summary(tmp_path, over="seed", rank_by="reach:1")
    assert frame[["trial", "reach/mean", "count", "reached"]].to_numpy().tolist() == [
        ["lr=2", 7 / 3, 3, 3],
        ["lr=1", INF, 3, 2],
    ]
    assert frame.attrs["caveats"] == ["1 of 6 trials never reached the target: 1_2. That ranks last."]


@pytest.mark.parametrize("over", [None, "trial"])
def test_the_pareto_front(over, tmp_path):
    for n, (loss, speed) in enumerate([(1, 1), (2, 5), (2, 4), (3, 9), (4, 9), (5, None)]):
        trial(tmp_path / str(n), [loss], {"n": n}, speed=[speed])
    trial(tmp_path / "6", [0], {"n": 6}, speed=[99], error=OSError())
    frame = summarize_results(tmp_path, ["loss", "speed"], ["min", "max"], over=over)
    assert frame["config/n"][frame["pareto"]].tolist() == [0, 1, 3]
    with pytest.raises(ValueError, match="one for each metric"):
        summarize_results(tmp_path, "loss", ["min", "max"])


def test_trials_that_tune_ended_before_they_began_are_interrupted(tmp_path):
    rays_trial(tmp_path / "a", [{"loss": 1}] * 3, {})
    trials = [("a", {"training_iteration": 5}), (None, {})]
    states = [
        [
            json.dumps({"relative_logdir": name, "trial_id": f"x_{n}", "status": "TERMINATED"}),
            json.dumps({"last_result": last}),
        ]
        for n, (name, last) in enumerate(trials)
    ]
    (tmp_path / "experiment_state-1.json").write_text(json.dumps({"trial_data": states}))
    assert read_trials(tmp_path)[["status", "missing_results"]].to_numpy().tolist() == [
        ["finished", 2],
        ["interrupted", 0],
    ]


def test_the_stored_sweeps_lack_nothing():
    assert not read_trials(files.ROOT / "tests/data/record_v1", strict=True)["missing_results"].any()
