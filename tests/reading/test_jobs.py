"""One run of another tool is one trial, with its config. ``tests/data/other_tools/make.py`` made the samples."""

import json
import shutil

import pandas as pd
import pytest
from pyarrow import fs
from support.answers import command
from support.files import ROOT

from tune_loggers import SummaryWriter, Sweep, add_note, export_results, read_results, read_trials

SAMPLES = ROOT / "tests" / "data" / "other_tools"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def curve(steps, loss=0.5, header="step,loss"):
    return f"{header}\n" + "".join(f"{step},{loss + 1 / (step + 1)}\n" for step in steps)


def rows(frame, *names):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame[list(names)].to_numpy().tolist()]


@pytest.fixture(params=["local", "file system"])
def sample(request):
    def sweep(name, *goal, **options):
        if request.param == "local":
            return Sweep(SAMPLES / name, *goal, **options)
        return Sweep(name, *goal, filesystem=fs.SubTreeFileSystem(str(SAMPLES), fs.LocalFileSystem()), **options)

    return sweep


def test_lightning_requeued(sample, warned):
    sweep = sample("lightning_requeued/lightning_logs", "val_loss", "min")
    assert rows(sweep.trials(), "trial", "results", "step") == [["version_0", 18, 11], ["version_2", 18, 11]]
    assert sweep.best_config == {"data": "/data", "learning_rate": 0.1, "random_seed": 0}
    assert sweep.checkpoint.endswith("version_1/checkpoints/epoch=5-step=12.ckpt")
    assert (sweep.clear, sweep.caveats, warned()) == (False, [], [])
    assert len(sweep.top(1).results()) == 18
    early = sample("lightning_requeued/lightning_logs", "val_loss", "min", at=5)
    assert early.checkpoint.endswith("version_0/checkpoints/epoch=1-step=4.ckpt")
    assert sample("lightning_requeued", step_key="epoch").trials()["results"].tolist() == [18, 18]


def test_a_hydra_job_with_two_loggers(sample):
    sweep = sample("hydra", "val_loss", "min")
    assert rows(sweep.trials(), "trial", "sweep", "results") == [["0", "hydra", 9], ["1", "hydra", 9]]
    assert sweep.best_config == {"lr": 0.1, "seed": 0, "hidden": 1}
    assert sweep.checkpoint.endswith("hydra/0/csv/version_0/checkpoints/epoch=2-step=6.ckpt")
    assert "hp_metric" not in sweep.results()
    assert sample("hydra/1").trials()["trial"].tolist() == ["1"]


@pytest.mark.parametrize("metric", ["eval_loss", "eval/loss"])
def test_hugging_face(sample, metric):
    sweep = sample("hugging_face", metric, "min")
    assert rows(sweep.leaderboard(), "trial", "config/learning_rate") == [["best", 0.05], ["plain", 0.0001]]
    state = json.loads((SAMPLES / "hugging_face/best/trainer_state.json").read_text())
    assert sweep.checkpoint.endswith(state["best_model_checkpoint"].removeprefix("/tmp/other_tools/"))
    assert sweep.leaderboard()["best"][0] == pytest.approx(state["best_metric"])
    assert "hidden_size" not in sweep.best_config
    assert sweep.best_config["model"]["hidden_size"] == 4


def test_the_models_config_is_not_the_runs(tmp_path):
    shutil.copytree(SAMPLES / "hugging_face", tmp_path / "hf", ignore=shutil.ignore_patterns("runs"))
    assert Sweep(tmp_path, "eval_loss", "min").best_config == {}
    assert len(Sweep(tmp_path, "eval_loss", "min").leaderboard()) == 2


def test_stable_baselines_monitors(sample):
    sweep = sample("stable_baselines", "r", "max")
    results = sweep.where("seed=1").results()
    assert results["r"].tolist() == [11, 10, 24, 11, 18, 13, 10, 15, 12, 17, 13]
    assert rows(results, "config/env", "config/learning_rate")[0] == ["CartPole-v1", 0.001]
    assert sweep.leaderboard()["count"].tolist() == [2]
    assert sweep.trials()["checkpoint"].str.endswith("CartPole-v1.zip").all()


def test_keras(warned):
    frame = read_results(SAMPLES / "keras/csv")
    assert frame["val_loss"].isna().tolist() == [True, False, True, False]
    assert (frame["val_loss"].dtype, warned()) == (float, [])
    assert Sweep(SAMPLES / "keras/tensorboard", "epoch_loss", "min").leaderboard()["trial"].tolist() == ["validation"]


@pytest.mark.parametrize("logs", [["logger"], ["csv", "tb"], ["csv/version_0", "tensorboard/version_0"]])
@pytest.mark.parametrize("config", [".hydra/config.yaml", "config.yaml"])
def test_a_jobs_folder_is_one_trial_and_takes_notes(tmp_path, logs, config):
    for lr in (1, 2):
        write(tmp_path / f"job{lr}", {config: f"lr: {lr}", f"{logs[0]}/metrics.csv": curve([1, 2])})
        for name in logs[1:]:
            with SummaryWriter(tmp_path / f"job{lr}" / name) as writer:
                writer.add_scalar("loss", 9, 1)
                writer.add_scalar("extra", 7, 1)
    add_note(tmp_path / "job2", "Slow node")
    assert rows(read_trials(tmp_path), "trial", "config/lr", "note") == [["job1", 1, None], ["job2", 2, "Slow node"]]
    results = read_results(tmp_path / "job1")
    assert results["loss"].dropna().tolist() == [1, pytest.approx(5 / 6)]
    assert len(logs) == 1 or rows(results, "step", "extra", "config/lr") == [[1, None, 1], [1, 7, 1], [2, None, 1]]


def test_lightnings_two_loggers_without_a_job(tmp_path):
    shutil.copytree(SAMPLES / "hydra/0", tmp_path / "logs", ignore=shutil.ignore_patterns(".hydra"))
    assert read_trials(tmp_path / "logs")["trial"].tolist() == ["csv/version_0"]


def versions(root, *runs, config="lr: 1\nseed: 0"):
    for number, steps in enumerate(runs):
        write(root / f"version_{number}", {"hparams.yaml": config, "metrics.csv": curve(steps, number / 100)})
    return root


def test_a_run_that_goes_on_from_an_earlier_checkpoint_supersedes(tmp_path):
    frame = read_results(versions(tmp_path, range(8), range(5, 9), range(9, 11)))
    assert (frame["step"].tolist(), frame.attrs["superseded_rows"]) == (list(range(11)), 3)
    assert len(read_results(tmp_path, all_rows=True)) == 14


@pytest.mark.parametrize("runs", [(range(10, 200, 10), range(50, 200, 50)), (range(4, 10, 5), range(49, 200, 50))])
def test_runs_that_only_log_at_other_rates_stay_apart(tmp_path, runs):
    versions(tmp_path, *runs, config="lr: 1")
    assert len(read_trials(tmp_path)) == 2


@pytest.mark.parametrize(
    ("key", "trials"), [("model_checkpoint", 2), ("data_dir", 2), ("ckpt_path", 1), ("out_dir", 1)]
)
def test_only_where_a_run_resumes_and_writes_may_differ(tmp_path, key, trials):
    for name, steps in (("a", range(4)), ("b", range(4, 9))):
        write(tmp_path / name, {"config.yaml": f"lr: 1\n{key}: {name}", "metrics.csv": curve(steps)})
    assert len(read_trials(tmp_path)) == trials


def test_a_test_after_training_is_part_of_that_trial(tmp_path):
    versions(tmp_path, range(4), range(4, 9))
    write(tmp_path / "version_2", {"hparams.yaml": "lr: 1\nseed: 0", "metrics.csv": "step,test_loss\n0,0.3\n"})
    for include in (None, "*loss"):
        frame = read_results(tmp_path, include=include)
        assert (set(frame["trial"]), frame["loss"].count(), frame["test_loss"].max()) == ({"version_0"}, 9, 0.3)


def events(directory, value):
    with SummaryWriter(directory) as writer:
        for step in range(3):
            writer.add_scalar("loss", value, step)


def test_runs_of_different_loggers_below_one_config_all_stay(tmp_path):
    write(tmp_path, {"config.yaml": "data: a", "adam/metrics.csv": curve(range(3))})
    events(tmp_path / "sgd", 0.1)
    assert sorted(read_trials(tmp_path)["trial"]) == ["adam", "sgd"]


def test_earlier_runs_in_a_jobs_folder_are_trials_of_their_own(tmp_path):
    shutil.copytree(SAMPLES / "hugging_face/plain", tmp_path / "out")
    shutil.copytree(SAMPLES / "hugging_face/best/runs", tmp_path / "out/runs", dirs_exist_ok=True)
    sweep = Sweep(tmp_path, "eval/loss", "min")
    assert sweep.leaderboard()["config/learning_rate"].tolist() == [0.05, 0.0001]
    assert (sweep.leaderboard()["trial"][1], sweep.checkpoint) == ("out", None)
    assert sweep.top(1).results()["eval/loss"].count() == 3


def test_keras_with_both_loggers(tmp_path):
    shutil.copytree(SAMPLES / "keras/csv", tmp_path / "job")
    shutil.copytree(SAMPLES / "keras/tensorboard", tmp_path / "job/tb")
    assert Sweep(tmp_path, "val_loss", "min").leaderboard()["trial"].tolist() == ["job"]


def test_a_replayed_epoch_costs_only_itself_where_steps_start_again_in_each(tmp_path):
    log = "epoch,step,loss\n" + "".join(f"{epoch},{step},1\n" for epoch in (0, 1, 2, 2, 3) for step in range(3))
    assert read_results(write(tmp_path, {"metrics.csv": log}))["epoch"].tolist() == sorted([0, 1, 2, 3] * 3)


def test_seeds_whose_episodes_end_at_different_steps(tmp_path):
    log = "seed,step,r\n" + "".join(f"{seed},{10 * n + seed},1\n" for seed in range(3) for n in range(4))
    assert read_trials(write(tmp_path, {"metrics.csv": log}))["results"].tolist() == [4, 4, 4]


def test_a_watched_run_is_joined_as_it_appears(tmp_path):
    reader = Sweep(versions(tmp_path, range(4)))._reader
    for runs, expected in (([], [4]), ([range(4, 6)], [6]), ([range(4, 9)], [9])):
        versions(tmp_path, range(4), *runs)
        reader.refresh()
        assert [trial.results for trial in reader.trials] == expected


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"d/hparams.yaml": "lr: 1\nseed: 0", "d/metrics.csv": curve(range(9), 0.013)}, "may be a rerun of that"),
        (
            {"d/hparams.yaml": "lr: 1\nseed: 3", "d/metrics.csv": "step,loss,fold\n1,1,a\n2,0.12,a\n1,1,b\n8,0.12,b\n"},
            "its steps start again with each 'fold'",
        ),
        (
            {"d/hparams.yaml": "lr: 1\nseed: 3", "d/metrics.csv": curve([*range(9)] * 3, 0.013)},
            "start again several times",
        ),
    ],
)
def test_what_the_files_leave_open_is_named_and_nothing_is_clear(tmp_path, files, cause):
    for lr in (1, 2):
        for seed in range(3):
            config, log = f"lr: {lr}\nseed: {seed}", curve(range(9), 10 * (lr - 1) + seed / 100)
            write(tmp_path / f"{lr}_{seed}", {"hparams.yaml": config, "metrics.csv": log})
    assert Sweep(tmp_path, "loss", "min").clear
    sweep = Sweep(write(tmp_path, files), "loss", "min")
    assert not sweep.clear
    assert "the files leave it open" in sweep.verdict
    assert cause in sweep.caveats[0]


def test_a_run_that_may_go_on_from_two_others_is_named(tmp_path):
    sweep = Sweep(versions(tmp_path, range(4), range(4), range(4, 9), config="lr: 1"), "loss", "min")
    assert len(sweep.leaderboard()) == 3
    assert "it may go on from version_0 or from version_1" in sweep.caveats[0]


def test_runs_below_a_shared_config_are_not_taken_for_seeds(tmp_path):
    logs = {f"{name}/metrics.csv": curve(range(4), loss) for name, loss in (("small", 1), ("large", 2))}
    sweep = Sweep(write(tmp_path / "exp", {"config.yaml": "data: a", **logs}), "loss", "min")
    assert sweep.leaderboard()["trial"].tolist() == ["small", "large"]
    assert sweep.best_config == {"data": "a"}
    assert "no file tells it from the other logs with the config of exp" in sweep.caveats[0]


@pytest.mark.parametrize(
    ("epochs", "kept"),
    [([1, 2, 3, 1, 2, 3], [3, 4, 5]), ([8, 9, 10, 7, 8], [3, 4]), ([1, 2, 3, 2], [0, 3]), ([3, 1, 2], [0, 1, 2])],
)
def test_a_step_that_goes_back_supersedes(tmp_path, epochs, kept):
    log = "epoch,row\n" + "".join(f"{epoch},{row}\n" for row, epoch in enumerate(epochs))
    frame = read_results(write(tmp_path, {"results.csv": log, "args.yaml": "lr: 1"}))
    assert (frame["row"].tolist(), frame.attrs["superseded_rows"]) == (kept, len(epochs) - len(kept))
    assert len(read_results(tmp_path, all_rows=True)) == len(epochs)


@pytest.mark.parametrize(
    "log",
    [
        "epoch,step,loss\n0,1,4\n0,2,3\n1,1,2\n1,2,1\n",
        "step,loss,test\n0,4,\n1,3,\n2,2,\n0,,1\n",
        "step,loss,val\n5,4,\n1,,3\n10,2,\n2,,1\n",
    ],
)
@pytest.mark.parametrize("include", [None, "loss"])
def test_a_step_within_an_epoch_or_of_another_metric_supersedes_nothing(tmp_path, log, include, warned):
    assert len(read_results(write(tmp_path, {"metrics.csv": log}), include=include)) == 4
    assert not warned()


@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_seed_column_splits_a_file(tmp_path, is_interleaved):
    points = [(step, seed) for seed in range(10) for step in range(5)]
    for name, level in (("ppo.csv", 100), ("dqn.csv", 0)):
        lines = (
            f"{step},{level + step + seed / 10},{seed}\n"
            for step, seed in (sorted(points) if is_interleaved else points)
        )
        write(tmp_path, {name: "step,reward,seed\n" + "".join(lines)})
    assert rows(read_trials(tmp_path / "ppo.csv"), "trial", "results", "config/seed")[9] == ["ppo.csv/seed=9", 5, 9]
    sweep = Sweep([tmp_path / "ppo.csv", tmp_path / "dqn.csv"], "reward", "max")
    assert rows(sweep.leaderboard(), "count", "peak/mean") == [[10, pytest.approx(104.45)], [10, pytest.approx(4.45)]]
    assert sweep.verdict.startswith("ppo.csv is clearly ahead")
    assert len(sweep.where("seed=3").results(include="reward")) == 10


def test_a_seed_for_each_episode_does_not(tmp_path):
    assert len(read_trials(write(tmp_path, {"metrics.csv": "step,r,seed\n1,1,71\n2,1,18\n3,1,28\n"}))) == 1


def test_json_lines_without_a_config(tmp_path):
    write(tmp_path, {f"runs/{name}/metrics.jsonl": '{"step": 5, "loss": 1}\n' for name in "ab"})
    assert rows(read_results(tmp_path / "runs"), "trial", "step") == [["a", 5], ["b", 5]]


def test_rays_renamed_folders_are_matched_by_id(tmp_path):
    state = {"trial_id": "ab_00000", "status": "ERROR", "relative_logdir": "train_ab_00000"}
    result = '{"training_iteration": 1, "trial_id": "ab_00000"}\n'
    write(tmp_path, {"experiment_state-1.json": json.dumps({"checkpoints": [state]}), "best/result.json": result})
    assert rows(read_trials(tmp_path), "trial", "status") == [["best", "failed"]]


@pytest.mark.parametrize(
    ("names", "whose"),
    [
        (["mlruns/0/meta.yaml", "mlruns/0/ab/metrics/loss"], "MLflow's"),
        (["mlflow.db"], "MLflow's"),
        (["mlruns/0/meta.yaml", "mlruns/0/ab/artifacts/config.json", "mlruns/0/ab/artifacts/a.csv"], "MLflow's"),
        ([f"run-1_2-ab/{name}" for name in ("a.wandb", "files/config.yaml", "files/wandb-events.jsonl")], "W&B's"),
        (["wandb/run-1-ab/run-ab.wandb", "wandb/run-1-ab/files/config.yaml"], "W&B's"),
        (["1/metrics.json", "1/config.json", "1/run.json", "1/cout.txt"], "Sacred's"),
    ],
)
def test_a_format_that_is_not_read_is_refused_by_its_name(tmp_path, names, whose):
    write(tmp_path, dict.fromkeys(names, "{}"))
    for path in (tmp_path, *[tmp_path / names[0]] * (not names[0].endswith("yaml"))):
        done = command("summary", path, "--metric", "loss", "--mode", "min")
        assert done.returncode == 1
        assert f"is in {whose} format, which is not read. For each run, write" in done.stderr


def test_two_ranks_that_write_to_one_folder_are_both_kept(tmp_path):
    with SummaryWriter(tmp_path) as first, SummaryWriter(tmp_path) as second:
        for step in range(3):
            first.add_scalar("loss", step, step)
            second.add_scalar("loss", 10 + step, step)
    frame = read_results(tmp_path)
    assert (sorted(frame["loss"]), frame.attrs["superseded_rows"]) == ([0, 1, 2, 10, 11, 12], 0)


def test_episodes_that_end_at_one_step_are_averaged(tmp_path):
    for seed in (0, 1):
        write(
            tmp_path / str(seed),
            {"config.yaml": f"seed: {seed}", "metrics.csv": f"step,r\n8,1\n8,2\n8,{6 + 6 * seed}\n"},
        )
    export_results(tmp_path, tmp_path / "means.csv", over="seed")
    assert rows(pd.read_csv(tmp_path / "means.csv"), "step", "r/mean", "r/count") == [[8, 4, 2]]


@pytest.mark.parametrize(
    "text",
    [
        'step,loss\n"1,000","1,234.5"\n"2,000,000",0.5\n',
        "step;loss\n1.000;1.234,5\n2.000.000;0,5\n",
        "step\tloss\n1,000\t1,234.5\n2,000,000\t0.5\n",
        "step;loss\n1 000;1\u202f234,5\n2\xa0000\xa0000;0,5\n",
        "step;loss\n1'000;1'234.5\n2'000'000;0.5\n",
        'step,loss\n1000,"1,234.5"\n2000000,0.5\n',
    ],
)
def test_thousands_separators(tmp_path, text, warned):
    assert rows(read_results(write(tmp_path, {"metrics.csv": text})), "step", "loss") == [[1000, 1234.5], [2e6, 0.5]]
    assert not warned()


def test_thousands_without_decimals(tmp_path):
    write(tmp_path, {"a/metrics.csv": 'step,n\n500,1\n"1,500",2\n', "b/metrics.csv": 'step,n,x\n1,"1,234",0.5\n'})
    assert rows(read_results(tmp_path), "step", "n") == [[500, 1], [1500, 2], [1, 1234]]


def test_cells_that_may_be_lists_stay_text(tmp_path, warned):
    frame = read_results(write(tmp_path, {"metrics.csv": 'step,loss,sizes,region\n1,0.5,"64,128",NA\n2,0.5,64,NA\n'}))
    assert rows(frame, "sizes", "region") == [["64,128", "NA"], [64, "NA"]]
    assert "kept as text" in warned()[0]
