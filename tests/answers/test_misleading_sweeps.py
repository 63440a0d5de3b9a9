"""Sweeps on which the obvious calculation gives a wrong answer."""

import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from support.answers import command, trial
from support.cli import watching
from support.logs import iterations, log

from tune_loggers import (
    SummaryWriter,
    export_results,
    plot_results,
    read_lineage,
    read_trials,
    report_results,
    summarize_results,
)


def sub_run(directory, hparams=None):
    with SummaryWriter(directory) as writer:
        writer.add_scalar("loss", 0.01, 1)
        if hparams:
            writer.add_hparams(hparams, {}, run_name=".")
    (directory / "run.jsonl").unlink(missing_ok=True)


def test_a_sub_run_with_its_own_hparams_fails_with_its_trial(tmp_path):
    trial(tmp_path / "exp/crashed", [2], {"lr": 1}, error=OSError())
    trial(tmp_path / "exp/sound", [1], {"lr": 2})
    sub_run(tmp_path / "exp/crashed/version_0", {"width": 8})
    frame = summarize_results(tmp_path / "exp", "loss", "min")
    assert frame["trial"].tolist() == ["sound", "crashed/version_0", "crashed"]
    assert frame["status"].tolist() == ["finished", "failed", "failed"]
    assert "sweep" not in frame


def test_a_refresh_gives_a_sub_run_its_trials_new_status(tmp_path):
    run = trial(tmp_path / "a", [2], {"lr": 1}, done=False)
    (tmp_path / "a/params.json").write_text(json.dumps({"lr": 1}))
    sub_run(tmp_path / "a/train")
    with watching(tmp_path) as refresh:
        assert refresh().startswith("2 trials: 2 running")
        run.close(OSError())
        assert refresh().startswith("2 trials: 2 failed")


def test_rounding_is_no_lead(tmp_path):
    for lr, seed in [(1, 0), (1, 1), (1, 2), (2, 0), (2, 1)]:
        trial(tmp_path / f"{lr}_{seed}", [0.1], {"lr": lr, "seed": seed})
    assert " ties with " in summarize_results(tmp_path, "loss", "max", over="seed").attrs["verdict"]


def test_wall_time_is_exported_beside_included_columns(tmp_path):
    trial(tmp_path / "a", [1], timestamp=[1_700_000_000])
    export_results(tmp_path, tmp_path / "out.csv", include="loss", wall_time=True)
    assert list(pd.read_csv(tmp_path / "out.csv")) == ["trial", "step", "wall_time", "loss"]


def test_the_second_line_of_a_piped_summary_is_the_winner(tmp_path):
    trial(tmp_path / "a", [2])
    trial(tmp_path / "b", [1], saves=[1])
    shown = command("summary", tmp_path, "--metric", "loss", "--mode", "min")
    assert shown.stdout.splitlines()[1].split() == ["b", "1", "1", "1", "finished", "checkpoint_000001", "loss"]
    assert shown.stderr.startswith("Trial b did best")


@pytest.fixture
def exploited(tmp_path):
    """The taker has the best result of all at step 3, and then logs another step 3 with the donor's weights."""
    trial(tmp_path / "donor", [5, 4, 3], {"lr": 1}, saves=[2])
    run = trial(tmp_path / "taker", [9, 8, 1, 9], {"lr": 9}, done=False)
    run.exploit("donor", 2, {"lr": 2})
    for step, loss in [(3, 3), (4, 2)]:
        run.log({"training_iteration": step, "loss": loss})
    run.close()
    return tmp_path


def test_pbts_own_log_finds_the_donors_row_where_there_are_no_clocks(tmp_path):
    """The donor passed iteration 3 twice: before it gave its weights, and after it took those of the best."""
    # Each run of rows between two restarts: its iterations and its rate.
    stages = {"taker": [([1], 1), ([4, 5], 2.4)], "donor": [([1, 2, 3], 2), ([2, 3], 9)], "best": [([1], 8)]}
    for name, own in stages.items():
        rows = [
            {"training_iteration": iteration, "iterations_since_restore": count, "config": {"lr": lr}}
            for iterations, lr in own
            for count, iteration in enumerate(iterations, 1)
        ]
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    states = [{"trial_id": name, "experiment_tag": name, "status": "TERMINATED"} for name in stages]
    (tmp_path / "experiment_state-1.json").write_text(json.dumps({"trial_data": states}))
    exploits = [["taker", "donor", 1, 3, {"lr": 2}, {"lr": 2.4}], ["donor", "best", 3, 1, {"lr": 8}, {"lr": 9}]]
    (tmp_path / "pbt_global.txt").write_text("".join(json.dumps(exploit) + "\n" for exploit in exploits))
    assert list(read_lineage(tmp_path, "taker")["config/lr"]) == [2, 2, 2, 2.4, 2.4]
    assert list(read_lineage(tmp_path, "donor")["config/lr"]) == [8, 9, 9]


def test_the_winners_lineage_has_the_winning_result(exploited, warned):
    assert read_lineage(exploited, "taker")["loss"].tolist() == [5, 4, 3, 2]
    assert read_lineage(exploited, metric="loss", mode="min", rank_by="last")["loss"].tolist() == [5, 4, 3, 2]
    assert warned() == []
    assert read_lineage(exploited, metric="loss", mode="min")["loss"].tolist() == [9, 8, 1]
    assert "taker won at step 3 with weights that it later gave up" in warned()[0]
    page = report_results(exploited, "loss", "min").html
    schedule = page.partition('id="schedule"')[2].partition("<tbody>")[2].partition("</tbody>")[0]
    assert re.sub("<.*?>", " ", schedule).split() == ["taker", "1", "3", "1", "9"]
    assert html.escape(warned()[0]).replace("&#x27;", "&#39;") in page


def test_the_mean_of_the_last_values_stops_at_an_exploit(exploited):
    assert summarize_results(exploited, "loss", "min", rank_by="last:3")["last_3"].tolist() == [2.5, 4]


@pytest.mark.parametrize(
    ("where", "expected", "warning"),
    [
        ('act="relu","tanh"', "ab", None),
        ("act!='relu', \"tanh\"", "c", None),
        ('act="x,y=1",relu', "ac", None),
        ("layers!=[64,64],[32]", "c", None),
        ("status!=failed", "abc", None),
        ("act!=relu,tahn", "bc", "In act!=relu,tahn, 'tahn' matches no trial."),
        (["act=relu", "layers=[64,64],[32]"], "a", None),
        ("lr<0.5", "a", "lr<0.5 leaves out trials whose value is text, such as '1e-3'."),
    ],
)
def test_choices_and_comparisons(where, expected, warning, tmp_path, warned):
    trial(tmp_path / "a", [1], {"act": "relu", "layers": [64, 64], "lr": 0.1})
    trial(tmp_path / "b", [1], {"act": "tanh", "layers": [32], "lr": "1e-3"})
    trial(tmp_path / "c", [1], {"act": "x,y=1", "layers": [8], "lr": 1})
    assert "".join(read_trials(tmp_path, where=where)["trial"]) == expected
    assert warned() == ([warning] if warning else [])


@pytest.mark.parametrize("all_rows", [False, True])
def test_a_superseded_checkpoint_is_not_offered(all_rows, tmp_path):
    log(tmp_path / "a", iterations(1, 2, 3, 4) + iterations(1, 2))
    (tmp_path / "a" / "checkpoint_000000").mkdir()
    frame = summarize_results(tmp_path, "loss", "max", rank_by="last", all_rows=all_rows)
    assert frame["checkpoint"].isna().all()


@pytest.mark.parametrize("order", [1, -1])
def test_a_further_metric_is_of_the_same_step_in_either_of_lightnings_rows(order, tmp_path):
    rows = ["step,train,val,rare", "0,,,7"]
    for step, train, val in [(49, 1.0, 0.9), (99, 0.2, 0.1), (149, 0.05, 0.7)]:
        rows += [f"{step},,{val},", f"{step},{train},,"][::order]
    (tmp_path / "metrics.csv").write_text("\n".join([*rows, "150,,,8", ""]))
    (row,) = summarize_results(tmp_path, ["val", "train", "rare"], "min").to_dict("records")
    assert (row["best"], row["train"], row["rare"]) == (0.1, 0.2, 7)


def test_a_further_metric_is_not_of_a_later_result_at_the_same_step(tmp_path):
    log(tmp_path, [{"epoch": 1, "loss": 1}, {"epoch": 1, "loss": 2, "acc": 9}], step_key="epoch")
    assert summarize_results(tmp_path, ["loss", "acc"], "min")["acc"].isna().all()


def test_the_axis_does_not_silently_stand_in_for_a_metric_called_step(tmp_path, warned):
    trial(tmp_path, [2, 1], step=[70, 80])
    assert summarize_results(tmp_path, ["loss", "step (2)"], "min")["step (2)"][0] == 80
    assert warned() == []
    summarize_results(tmp_path, ["loss", "step"], "min")
    assert "'step (2)'" in warned()[0]


def test_a_mean_curve_names_the_seed_that_diverged(tmp_path, warned):
    trial(tmp_path / "a", [3, 2, 1], {"seed": 0})
    trial(tmp_path / "b", [3, 9, np.nan], {"seed": 1})
    plot_results(tmp_path, "loss", over="seed")
    assert warned() == ["The mean curves of 'loss' leave out the NaN or infinite values of b."]
    assert "NaN or infinite values of b." in report_results(tmp_path, "loss", "min", over="seed").html


def test_keras_training_and_validation_do_not_silently_pass_for_seeds(tmp_path):
    for seed in (0, 1):
        for name, loss in [("train", 1), ("validation", 5)]:
            with SummaryWriter(tmp_path / f"seed_{seed}" / name) as writer:
                writer.add_scalar("loss", loss + seed, 1)
    assert list(summarize_results(tmp_path, "loss", "min", over="sweep", where="trial=validation")["best/mean"]) == [
        5.5
    ]
    frame = summarize_results(tmp_path, "loss", "min", over=["trial", "sweep"])
    assert list(frame["best/mean"]) == [5.5]
    assert "train runs are left out" in frame.attrs["caveats"][0]
