"""How is it going: read_trials, list_metrics, --where, and their commands."""

import json
import math
import re
import time

import pytest
from support.answers import command, on_terminal, trial
from support.cli import watching
from support.reads import Reads

from tune_loggers import list_metrics, read_trials, summarize_results


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("status") / "exp"
    trial(root / "a", [3, 1, 2], {"lr": 0.1, "net": {"act": "relu"}, "on": True}, saves=[1, 2], tags=["base"])
    trial(root / "b", [2.0, math.nan], {"lr": 1e-3, "net": {"act": "tanh"}, "on": False, "sizes": [64, 64]})
    trial(root / "c", [], {"lr": 1, "net": {"act": "a,b"}}, error=MemoryError("out of\nmemory \x1b[2J"))
    live = trial(root / "d", [5], {"lr": 2, "net": {"act": "relu"}}, done=False)
    yield root
    live.close()


def test_every_trial_with_its_status(sweep):
    frame = read_trials(sweep)
    assert list(frame.columns[:10]) == [
        *["trial", "sweep", "status", "error", "results", "step", "updated", "checkpoint", "tags", "config/lr"]
    ]
    assert frame[["trial", "sweep", "status", "results", "tags", "config/lr"]].to_numpy().tolist() == [
        ["a", "exp", "finished", 3, ["base"], 0.1],
        ["b", "exp", "finished", 2, [], 1e-3],
        ["c", "exp", "failed", 0, [], 1],
        ["d", "exp", "running", 1, [], 2],
    ]
    assert frame["error"].dropna().to_dict() == {2: "MemoryError: out of memory \x1b[2J"}
    assert frame["checkpoint"].dropna().to_dict() == {0: str(sweep / "a" / "checkpoint_000002")}
    assert frame["updated"].isna().tolist() == [False, False, True, False]
    assert frame["updated"][0].timestamp() == pytest.approx((sweep / "a" / "result.json").stat().st_mtime, abs=1)
    assert read_trials(sweep, metric="loss", mode="min").loc[0, ["last", "best"]].tolist() == [2, 1]


def test_a_sweep_in_which_every_trial_failed(tmp_path):
    trial(tmp_path / "a", [], error=KeyError("lr"))
    assert read_trials(tmp_path)["error"].tolist() == ["KeyError: 'lr'"]
    with pytest.raises(ValueError, match="KeyError: 'lr'"):
        summarize_results(tmp_path, "loss", "min")


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ("lr<0.5", "ab"),
        ("config/lr >= 1", "cd"),
        ("lr=1e-3,1.0", "bc"),
        ("lr=7", ""),
        ("net/act=relu", "ad"),
        ("net/act!=re*", "bc"),
        ("net/act='a,b'", "c"),
        ("on=true", "a"),
        ("on=1", ""),
        ("on=None", "cd"),
        ("sizes=[64, 64]", "b"),
        ("status!=finished", "cd"),
        ("tag=base", "a"),
        (["status=finished", "tag!=base"], "b"),
        ("net/act=__import__('os').abort()", ""),
    ],
)
def test_where(where, expected, sweep):
    assert "".join(read_trials(sweep, where=where)["trial"]) == expected


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("lrr=1", "Did you mean 'lr'"),
        ("status=done", "Choose from running"),
        ("lr<small", "a number on its right"),
        ("lr=1 and on=true", "repeat --where"),
        ("lr=1,on=true", "repeat --where"),
        ("lr=>1", "KEY=VALUE"),
        ("lr=7", "No trial has lr=7: the filter left none of 4 trials"),
    ],
)
def test_a_mistaken_condition(where, message, sweep):
    with pytest.raises(ValueError, match=message):
        summarize_results(sweep, "loss", "min", where=where)


def write_state(path, *trials):
    keys = ("relative_logdir", "trial_id", "status")
    states = [{**dict(zip(keys, known, strict=True)), "experiment_tag": "0", "config": {"lr": 1}} for known in trials]
    path.write_text(json.dumps({"trial_data": [[json.dumps(state), "{}"] for state in states]}))


def test_rays_state_knows_pending_trials_and_may_be_half_written(tmp_path, warned):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text(json.dumps({"loss": 1, "done": name == "b"}) + "\n")
    trials = [("a", "x_00000", "PAUSED"), ("b", "x_00001", "RUNNING"), (None, "x_00002", "PENDING")]
    write_state(tmp_path / "experiment_state-1.json", *trials)
    (tmp_path / "experiment_state-2.json").write_text('{"trial_data": [')
    frame = read_trials(tmp_path)
    assert frame.set_index("trial")["status"].to_dict() == {"a": "paused", "b": "finished", "x_00002": "pending"}
    assert frame["config/lr"][2] == 1
    assert "experiment_state-2.json cannot be read" in warned()[0]
    assert read_trials(tmp_path / "a")["status"].tolist() == ["paused"]


def test_a_sweep_of_rays_in_which_no_trial_got_to_log(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "error.txt").write_text('Failure # 1 (at)\n  File "f.py", line 1\nKeyError: 7\n')
    write_state(tmp_path / "experiment_state-1.json", ("a", "x_00000", "ERROR"))
    assert read_trials(tmp_path)[["status", "error"]].to_numpy().tolist() == [["failed", "KeyError: 7"]]


def test_an_unreadable_trial_is_not_one_without_results(tmp_path, warned):
    trial(tmp_path / "a", [1])
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "result.json").symlink_to(tmp_path / "gone")
    row = read_trials(tmp_path).iloc[1]
    assert row["error"].startswith("cannot be read")
    assert row.isna()["results"]
    assert "unreadable: b (" in warned()[-1]
    with pytest.raises(ValueError, match="unreadable"):
        summarize_results(tmp_path, "loss", "min", tmp_path / "out.csv", strict=True)
    assert not (tmp_path / "out.csv").exists()


def test_a_refresh_reads_only_what_changed(tmp_path, monkeypatch):
    trial(tmp_path / "a", [1])
    trial(tmp_path / "b", [1])
    with watching(tmp_path) as refresh:
        trial(tmp_path / "b", [1, 2], error=OSError("full"))
        reads = Reads(tmp_path, monkeypatch)
        assert refresh().startswith("2 trials: 1 finished, 1 failed")
    assert {path.parent.name for path in reads.opens} == {"b"}


def test_the_metrics(tmp_path, warned):
    trial(tmp_path / "a", [3, 1], note=["x", None])
    trial(tmp_path / "b", [math.nan, 7.5])
    assert list_metrics(tmp_path, ["lo*", "note", "lose"]).fillna(-1).to_numpy().tolist() == [
        ["loss", "number", 2, 4, 1, 7.5],
        ["note", "text", 1, 1, -1, -1],
    ]
    assert warned() == ["No metric matches 'lose'. Did you mean 'loss'?"]


@pytest.mark.parametrize("wrong", ["reward", "episode_reward_mean", "return", "episode_return_mean"])
def test_a_misspelt_metric_suggests_the_return_before_any_timer(wrong, tmp_path):
    from support import files

    (tmp_path / "result.json").write_bytes((files.ROOT / "tests/data/ppo_cartpole_results.jsonl").read_bytes())
    with pytest.raises(ValueError, match="Did you mean 'env_runners/episode_return_mean'"):
        summarize_results(tmp_path, wrong, "max")


def test_the_commands(sweep):
    lines = command("status", sweep, "--metric", "loss", "--mode", "min", columns=100).stdout.splitlines()
    assert lines[0] == "4 trials: 1 running, 2 finished (of which 1 diverged), 1 failed. Metric: loss"
    assert [re.sub(r"\d+[sm]( ago)?", "", line).split()[:8] for line in lines if line[:2] in ("a ", "b ")] == [
        ["a", "finished", "3", "3", "2", "1", "█▁▅", "lr=0.1,"],
        ["b", "finished", "2", "2", "NaN!", "2", "▅!", "lr=0.001,"],
    ]
    assert "MemoryError: out of memory \\x1b[2J" in "".join(lines)
    assert command("metrics", sweep, "l*").stdout.splitlines()[1].split() == ["loss", "number", "3", "6", "1", "5"]


@pytest.mark.slow
@pytest.mark.any_version
def test_watch_shows_what_is_new_and_fits_the_screen(tmp_path):
    for number in range(30):
        trial(tmp_path / f"t{number:02d}", [1])

    def until(shown):
        if "30 trials" in shown and not (tmp_path / "z").exists():
            trial(tmp_path / "z", [1], error=OSError("disk full"))
        return "OSError: disk full" in shown

    assert "more; --where" in on_terminal("status", tmp_path, "--watch", "--every", "0.1", until=until)


@pytest.mark.slow
@pytest.mark.any_version
def test_watch_waits_for_a_sweep_that_has_not_begun(tmp_path):
    def until(shown):
        if "Waiting for a trial" in shown and not (tmp_path / "sweep").exists():
            trial(tmp_path / "sweep" / "a", [1])
        return "1 finished" in shown

    assert "1 trial" in on_terminal("status", tmp_path / "sweep", "--watch", "--every", "0.1", until=until)


@pytest.mark.slow
def test_on_a_bucket(sweep, s3):
    from pyarrow import fs

    path = f"{s3.new_bucket()}/exp"
    fs.copy_files(str(sweep), path, destination_filesystem=s3.filesystem, use_threads=False)
    s3.filesystem.create_dir(f"{path}/a/checkpoint_000002")
    for frame in (read_trials(s3.uri(path)), read_trials(path, filesystem=s3.filesystem)):
        assert frame["status"].tolist() == ["finished", "finished", "failed", "running"]
        assert frame["checkpoint"][0] == f"s3://{path}/a/checkpoint_000002"
        assert frame["updated"][3].timestamp() <= time.time() + 1
