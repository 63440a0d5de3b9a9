"""A loop that is not Ray's: its x axis, its time and memory, and why it died."""

import datetime
import json
import shutil
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import openpyxl
import psutil
import pytest
from support import files
from support.answers import command, trial
from support.files import ROOT
from support.logs import ALL, log

from tune_loggers import (
    Sweep,
    UnifiedLogger,
    add_note,
    export_results,
    list_sweeps,
    read_results,
    read_trials,
    tf2_logger_creator_factory,
)
from tune_loggers.core import machine

GB = 2**30


@pytest.mark.parametrize(
    ("results", "steps"),
    [
        ([{"step": 0, "epoch": 1}, {"step": 100, "epoch": 1}, {"epoch": 2}], [0, 100, 100]),
        ([{"global_step": 7, "step": 1}, {"global_step": 9, "step": 2}], [7, 9]),
        ([{"epoch": 0.5}, {"epoch": 1.0}, {"epoch": 1.5}], [1, 2, 3]),
        ([{"global_step": 7, "epoch": 0.5}, {"global_step": 9, "epoch": 1.0}], [7, 9]),
        ([{"epoch": 3}, {"epoch": 4}], [3, 4]),
        ([{"step": 100, "training_iteration": 1}], [1]),
        ([{"step": "warmup"}, {"step": "main"}], [1, 2]),
    ],
)
def test_the_axis_is_the_loops_own_step(tmp_path, results, steps):
    log(tmp_path, [result | {"loss": 0.5} for result in results])
    assert [step for step, _ in files.scalars(tmp_path)["loss"]] == steps
    for name in ("result.json", "progress.csv", files.event_files(tmp_path)[0]):
        frame = read_results(tmp_path / name)
        assert frame["step"].tolist() == steps
        assert "step (2)" not in frame or "epoch" not in results[0]


def test_a_continued_run_keeps_its_axis(tmp_path):
    counted = shutil.copytree(ROOT / "tests/data/counted_axis_v1/loop", tmp_path / "counted")
    log(counted, [{"step": 400, "epoch": 2, "loss": 0.1}], {"lr": 0.1})
    assert read_results(counted)[["step", "step (2)"]].to_numpy().tolist() == [[1, 100], [2, 200], [3, 300], [4, 400]]
    log(tmp_path / "epochs", [{"epoch": 1, "loss": 0.5}])
    log(tmp_path / "epochs", [{"epoch": 2, "step": 900, "loss": 0.4}])
    assert [step for step, _ in files.scalars(tmp_path / "epochs")["loss"]] == [1, 2]


@pytest.mark.parametrize("first_epochs", [1, 3])
def test_a_step_that_starts_again_in_each_epoch_is_no_replay(tmp_path, first_epochs):
    for epochs in (range(first_epochs), range(first_epochs, 4)):
        log(tmp_path, [{"epoch": epoch, "step": step, "loss": 1.0} for epoch in epochs for step in range(3)])
    frame = read_results(tmp_path)
    assert (frame["step"].tolist(), frame["step (2)"][3:].tolist()) == (list(range(12)), [0, 1, 2] * 3)


def test_the_ranks_of_a_job_share_its_failure_and_its_notes_and_count_once(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for lr, rank in ((1, 0), (1, 1), (2, 0), (2, 1), (3, 0), (3, 1)):
        monkeypatch.setenv("RANK", str(rank))
        creator = tf2_logger_creator_factory(f"lr{lr}", tmp_path, unique=False, metric="loss", mode="min")
        with suppress(MemoryError), creator({"lr": lr, "is_main": rank == 0}) as logger:
            logger.on_result({"loss": lr - rank / 10})
            if (lr, rank) == (1, 1):
                raise MemoryError("full")
    add_note(tmp_path / "lr2_rank1", "Bad node", exclude=True)
    sweep = Sweep(tmp_path)
    assert (sweep.best_config["lr"], sweep.describe("lr1")["error"]) == (3, "rank 1: MemoryError: full")
    assert command("status", tmp_path).stdout.startswith("3 trials: 2 finished, 1 failed")
    assert list_sweeps(tmp_path)[["trials", "failed", "best"]].to_numpy().tolist() == [[3, 1, 3]]


def test_a_failed_launch_does_not_fail_the_next_seeds(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for seed, rank in ((0, 0), (0, 1), (1, 0), (1, 1)):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setattr("tune_loggers.formats.record.time", SimpleNamespace(time=lambda at=60 * seed + 1: at))
        trial(tmp_path / f"{seed}_{rank}", [1], {"seed": seed}, error=OSError() if (seed, rank) == (0, 1) else None)
    assert read_trials(tmp_path)["status"].tolist() == ["failed", "failed", "finished", "finished"]


def test_a_killed_attempt_keeps_its_time_and_its_memory_is_not_blamed_later(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr("tune_loggers.formats.record.time", clock)
    now = 1000
    UnifiedLogger({}, tmp_path).on_result({"loss": 1.0})
    (tmp_path / "system.jsonl").write_text('{"time": 1300, "memory_bytes": 99, "memory_limit_bytes": 100}\n')
    now = 5000
    with suppress(KeyError), UnifiedLogger({}, tmp_path):
        raise KeyError("data")
    assert read_trials(tmp_path)[["seconds", "error"]].to_numpy().tolist() == [[300, "KeyError: 'data'"]]


def test_a_creator_samples_as_it_logs_without_a_thread_or_a_column(tmp_path):
    threads = set(threading.enumerate())
    for name, every in (("on", 0.01), ("off", None), ("default", 10)):
        creator = tf2_logger_creator_factory(name, tmp_path, unique=False, origin=False, system_every=every)
        with creator({}) as logger:
            time.sleep(0.02)
            logger.on_result({"loss": 1.0})
            assert set(threading.enumerate()) <= threads
        assert list(files.csv_rows(logger.logdir)[0]) == ["loss"]
    (row,) = Sweep(tmp_path).system().to_dict("records")
    assert list(row) == ["trial", "time", "memory_bytes", "memory_limit_bytes", "cpu_percent"]
    assert row["trial"] == "on"
    assert 0.2 < row["memory_bytes"] / psutil.Process().memory_info().rss < 20
    assert row["memory_bytes"] < row["memory_limit_bytes"] <= psutil.virtual_memory().total


def test_the_runs_of_one_process_share_a_sample(tmp_path, monkeypatch):
    # The sampler's clock stands still in the past, so each run is due, however long the machine takes between them.
    stopped_at = time.monotonic() - 2
    monkeypatch.setattr("tune_loggers.formats.system.monotonic", lambda: stopped_at)
    loggers = [UnifiedLogger({}, tmp_path / str(n), system_every=1) for n in range(3)]
    for logger in loggers:
        with logger:
            logger.on_result({"loss": 1.0})
    times = Sweep(tmp_path).system()["time"]
    assert (len(times), times.nunique()) == (3, 1)


def test_a_sample_that_fails_costs_nothing_even_under_strict(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "pids", lambda: 1 / 0)
    log(tmp_path, [{"loss": 1.0}] * 3, strict=True, system_every=1e-6)
    assert len(read_results(tmp_path)) == 3


@pytest.mark.slow
def test_children_count_and_their_shared_pages_count_once():
    script = """if True:
        import os, sys
        shared = b"x" * 200_000_000
        for _ in range(3):
            if not os.fork():
                own = b"y" * 50_000_000
                os.write(1, b"."), sys.stdin.read(), os._exit(0)
        sys.stdin.read()"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.read(3) == b"..."
        assert 350e6 < machine.Sampler().sample([parent.pid])[parent.pid]["memory_bytes"] < 420e6


def test_the_limit_is_the_lowest_of_the_control_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        (tmp_path / name).write_text("123456789\n")
    pid = psutil.Process().pid
    assert machine.Sampler().sample([pid])[pid]["memory_limit_bytes"] == 123456789


def test_only_the_gpus_that_the_run_uses_count(monkeypatch):
    import pynvml

    pid = psutil.Process().pid
    users = [[(1, 9 * GB)], [(pid, 2 * GB), (1, GB)], [(pid, GB)]]
    for name, stand_in in {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetCount": lambda: 3,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetComputeRunningProcesses": lambda gpu: [
            SimpleNamespace(pid=user, usedGpuMemory=size) for user, size in users[gpu]
        ],
        "nvmlDeviceGetUtilizationRates": lambda gpu: SimpleNamespace(gpu=[100, 60, 20][gpu]),
    }.items():
        monkeypatch.setattr(pynvml, name, stand_in)
    sample = machine.Sampler().sample([pid])[pid]
    assert (sample["gpu_memory_bytes"], sample["gpu_percent"]) == (3 * GB, 40)


def with_memory(directory, gigabytes, error=None, config=None):
    trial(directory, [0.5], config, error=error)
    samples = (
        {"time": time.time() + at, "memory_bytes": size * GB, "memory_limit_bytes": 16 * GB}
        for at, size in enumerate(gigabytes)
    )
    (directory / "system.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples) + '{"time": 9')
    return directory


RAYS_KILL = (
    "Task was killed due to the node running low on memory.\nMemory on the node (IP: 10.0.0.1, ID: 2c) where the task "
    "was running was 15.31GB / 16.00GB (0.957), which exceeds the memory usage threshold of 0.95.\nTop 10 memory users:"
)


@pytest.mark.parametrize(
    ("gigabytes", "error", "line"),
    [
        ([4, 9, 15.2], RuntimeError("died"), "memory reached 15.2 of 16 GB; RuntimeError: died"),
        ([15.2, 2], RuntimeError("died"), "RuntimeError: died"),
        ([4, 15.2], None, None),
        (
            [3],
            RuntimeError(RAYS_KILL),
            "Ray killed it because its node ran low on memory (15.3 of 16 GB); this trial last used 3 GB",
        ),
    ],
)
def test_a_trial_that_died_near_its_limit_says_so(tmp_path, gigabytes, error, line):
    assert Sweep(with_memory(tmp_path, gigabytes, error)).trials()["error"].dropna().tolist() == [line] * bool(line)


def test_status_show_and_diff_have_parameters_time_and_memory(tmp_path):
    a = with_memory(tmp_path / "a", [2, 8, 15.2], AssertionError("a\tb"), {"lr": 0.1, "batch": 8})
    b = with_memory(tmp_path / "b", [1, 1], None, {"lr": 0.2, "batch": 8})
    titles = command("status", tmp_path).stdout.splitlines()[1].split()
    assert {"lr", "duration"} <= set(titles)
    assert "batch" not in titles
    shown = command("show", a).stdout
    assert "Error\n  memory reached 15.2 of 16 GB\n" in shown
    assert "ran for 0s\n  memory      ▂▅█  peak 15.2 GB of 16.0 GB" in shown
    assert "\\t" not in shown
    rows = [line.split() for line in command("diff", a, b).stdout.splitlines()]
    assert ["result/peak_memory_bytes", "15.2", "GB", "1.0", "GB"] in rows


def test_the_duration_leaves_out_the_time_between_openings(tmp_path, monkeypatch):
    clock = SimpleNamespace(time=lambda: now)
    monkeypatch.setattr("tune_loggers.formats.record.time", clock)
    for now in (1000, 5000):
        with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
            logger.on_result({"loss": 1.0})
            now += 30  # noqa: PLW2901
    assert read_trials(tmp_path)["seconds"].tolist() == [60]


def test_wall_time_is_a_date_in_a_workbook(tmp_path):
    log(tmp_path / "run", [{"loss": 1.0, "timestamp": 1798699190}])
    export_results(tmp_path / "run", tmp_path / "out.xlsx", wall_time=True)
    header, row = openpyxl.load_workbook(tmp_path / "out.xlsx")["results"].values
    assert row[header.index("wall_time")] == datetime.datetime(2026, 12, 31, 6, 39, 50)


def test_a_huge_value_that_varies_is_cut_and_still_tells_the_trials_apart(tmp_path):
    for name in "ab":
        trial(tmp_path / name, [0.5], {"prompt": "x " * 50_000 + name})
    for arguments in (["summary", tmp_path, "--metric", "loss", "--mode", "min"], ["status", tmp_path]):
        printed = command(*arguments, columns=100)
        assert len((printed.stdout + printed.stderr).splitlines()) < 25
    assert len({part[:8] for part in command("status", tmp_path).stdout.split("characters, ")[1:]}) == 2
