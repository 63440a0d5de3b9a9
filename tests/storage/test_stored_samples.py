"""What releases left in a bucket and on the local disk. These files are never to be regenerated.

``bucket_v1`` is one run of 3a27815: ``live`` after 7 results, ``killed`` after 8, between a merge and its deletions,
and ``closed`` after 10. ``local_copy`` is what the kill left on the machine, where 10 results had been logged.
``bucket_v2`` is a run of 380c513 that was killed with 14 results, of which 12 had been uploaded.
``record_v2`` is a closed run of 380c513, with a goal and an origin.
"""

import shutil

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import files
from support.logs import ALL

from tune_loggers import describe_trial, read_results, tf2_logger_creator_factory

pytestmark = pytest.mark.usefixtures("staging")

PLACE = "/bucket/runs"
each_sample = pytest.mark.parametrize(
    ("sample", "count"),
    [("bucket_v1/live", 7), ("bucket_v1/killed", 8), ("bucket_v1/closed", 10), ("bucket_v2/killed", 12)],
)
each_local_copy = pytest.mark.parametrize(("sample", "count"), [("bucket_v1", 10), ("bucket_v2", 14)])


@pytest.fixture
def memory():
    """The local copy's name is a hash of this kind of file system and of the path."""
    yield (filesystem := MemoryFileSystem())
    filesystem.rm("/bucket", recursive=True)


def put(memory, sample, only=""):
    for path in (files.DATA / sample).iterdir():
        if only in path.name or path.name.startswith(("run.jsonl", "params")):
            memory.pipe(f"{PLACE}/run/{path.name}", path.read_bytes())


def go_on(memory, number):
    with tf2_logger_creator_factory("run", PLACE, unique=False, loggers=ALL, filesystem=memory)({"lr": 0.5}) as logger:
        logger.on_result({"training_iteration": number, "n": number})


def assert_is_closed_with(memory, count, notes, directory):
    memory.get(f"{PLACE}/run", str(logdir := directory / "downloaded"), recursive=True)
    numbers = list(range(1, count + 1))
    assert [row["n"] for row in files.json_rows(logdir)] == [int(row["n"]) for row in files.csv_rows(logdir)] == numbers
    assert files.scalars(logdir)["n"] == [(n, n) for n in numbers]
    assert (logdir / "notes.txt").read_text().split() == list(map(str, range(1, notes + 1)))
    assert not [path for path in logdir.glob("*.at0*") if "tfevents" not in path.name]


@each_sample
@pytest.mark.parametrize("only", ["result.json", "progress.csv", "tfevents"])
def test_each_format_reads_whole(sample, count, only, memory, warned):
    put(memory, sample, only)
    frame = read_results(PLACE, filesystem=memory)
    assert frame[["step", "n", "config/lr"]].to_numpy().tolist() == [[n, n, 0.5] for n in range(1, count + 1)]
    assert warned() == []


@each_sample
@pytest.mark.any_version
def test_another_machine_continues(sample, count, memory, tmp_path, warned):
    put(memory, sample)
    go_on(memory, count + 1)
    assert_is_closed_with(memory, count + 1, count, tmp_path)
    assert warned() == []


@each_local_copy
def test_the_same_machine_continues_its_local_copy(sample, count, memory, staging, tmp_path, warned):
    put(memory, f"{sample}/killed")
    shutil.copytree(files.DATA / sample / "local_copy", staging)
    go_on(memory, count + 1)
    assert_is_closed_with(memory, count + 1, count, tmp_path)
    assert (list(staging.iterdir()), warned()) == ([], [])


@each_local_copy
def test_a_creator_of_other_runs_stores_the_local_copy(sample, count, memory, staging, tmp_path, warned):
    put(memory, f"{sample}/killed")
    shutil.copytree(files.DATA / sample / "local_copy", staging)
    tf2_logger_creator_factory("other", PLACE, filesystem=memory)
    assert_is_closed_with(memory, count, count, tmp_path)
    assert (list(staging.iterdir()), warned()) == ([], [])


@pytest.mark.parametrize("only", ["result.json", "progress.csv", "tfevents"])
def test_a_closed_run_keeps_its_rows_goal_and_origin(only, memory, warned):
    put(memory, "record_v2/run", only)
    assert list(read_results(PLACE, filesystem=memory)["loss"]) == [0.25, 0.125, 0.0625]
    trial = describe_trial(PLACE, filesystem=memory)
    assert [trial[key] for key in ("status", "metric", "mode", "config")] == ["finished", "loss", "min", {"lr": 0.5}]
    origin = trial["origin"]
    assert (origin["command"], origin["branch"], origin["host"]) == (["python", "closed.py"], "main", "node1")
    assert origin["commit"].startswith("b60f4d0")
    assert "-LR = 0.1\n+LR = 0.5\n" in origin["diff"]
    assert warned() == []
