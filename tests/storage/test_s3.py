"""Creators on a real S3 server, with real kills."""

import os
import subprocess
import threading

import pytest
from support import files
from support.board import Board
from support.faults import Bucket
from support.limits import set_limit
from support.logs import ALL
from support.waiting import wait_for

from tune_loggers import read_results, tf2_logger_creator_factory
from tune_loggers.storage.location import locate

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("staging")]


@pytest.fixture
def bucket(s3):
    return s3.new_bucket()


def log_to(uri, values, **options):
    with tf2_logger_creator_factory("run", uri, unique=False, loggers=ALL, **options)({}) as logger:
        for n in values:
            logger.on_result({"n": n})


def in_each_file(logdir):
    found = files.csv_rows(logdir), files.json_rows(logdir)
    return [*([int(row["n"]) for row in rows] for rows in found), [n for _, n in files.scalars(logdir)["n"]]]


def test_a_uri_or_a_file_system(s3, bucket, tmp_path, staging):
    from fsspec.implementations.memory import MemoryFileSystem

    log_to(s3.uri(f"{bucket}/my runs"), [1])
    log_to(f"{bucket}/my runs", [2], filesystem=s3.filesystem)
    assert in_each_file(s3.download(bucket, tmp_path) / "my runs/run") == [[1, 2]] * 3
    for place, filesystem in [(f"/{bucket}", MemoryFileSystem()), ((tmp_path / "disk").as_uri(), None)]:
        for n in (1, 2):
            log_to(place, [n], filesystem=filesystem)
        assert list(read_results(place, filesystem=filesystem)["n"]) == [1, 2]
    assert not list(staging.iterdir())


def test_a_place_on_s3fs_is_named_as_tensorboard_takes_it():
    assert str(locate("bucket/runs", Bucket(protocol=("s3", "s3a")).filesystem)) == "s3://bucket/runs"


KILLED = """
    import itertools, sys, time, tune_loggers
    from support.logs import ALL
    options = {"unique": False, "loggers": ALL, "upload_every": float(sys.argv[2])}
    logger = tune_loggers.tf2_logger_creator_factory("run", sys.argv[1], **options)({})
    for n in itertools.count():
        logger.on_result({"n": n, f"key{n // 40}": 1})
        if n == 5:
            logger.flush()
        print(n, flush=True)
        time.sleep(0.02)
"""


def killed(uri, upload_every):
    """The results whose calls had returned."""
    with subprocess.Popen(files.python_command(KILLED, uri, upload_every), stdout=subprocess.PIPE) as child:
        returned = [int(child.stdout.readline()) for _ in range(100)]
        child.kill()
        return returned + list(map(int, child.stdout.read().split()))


@pytest.mark.any_version
def test_the_same_machine_recovers_what_a_kill_left(s3, bucket, tmp_path):
    returned = killed(s3.uri(bucket), 1000)
    assert list(read_results(s3.uri(bucket))["n"]) == returned[:6]
    log_to(s3.uri(bucket), [-1])
    assert all(found[: len(returned)] == returned for found in in_each_file(s3.download(bucket, tmp_path) / "run"))


@pytest.mark.any_version
def test_another_machine_continues_and_the_first_does_not_undo_that(s3, bucket, tmp_path, monkeypatch, warned):
    returned = killed(s3.uri(bucket), 0.1)
    uploaded = list(read_results(s3.uri(bucket))["n"])
    assert uploaded == list(range(len(uploaded)))
    assert 6 <= len(uploaded) <= len(returned) + 1
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("TUNE_LOGGERS_STAGING", str(tmp_path / "other machine"))
        log_to(s3.uri(bucket), [-1])
    log_to(s3.uri(bucket), [-2])
    assert list(read_results(s3.uri(bucket))["n"]) == [*uploaded, -1, -2]
    for found in in_each_file(s3.download(bucket, tmp_path) / "run"):
        assert found == [*range(len(found) - 2), -1, -2]
    assert all("What that left is in" in warning for warning in warned())


@pytest.mark.any_version
def test_forked_children_and_an_exit_without_close(s3, bucket, tmp_path, staging):
    code = """
        import multiprocessing, sys, tune_loggers
        from support.logs import ALL
        logger = tune_loggers.tf2_logger_creator_factory("run", sys.argv[1], unique=False, loggers=ALL)({})
        logger.on_result({"n": 0})
        logger.flush()
        def work(n):
            logger.on_result({"n": n})
            if n == 1:
                logger.close()
        children = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in (1, 2)]
        [child.start() for child in children], [child.join() for child in children]
        assert sorted(tune_loggers.read_results(sys.argv[1])["n"]) == [0, 1, 2]
        logger.on_result({"n": 3})
    """
    assert files.run_python(code, s3.uri(bucket)).stderr == ""
    assert [sorted(found) for found in in_each_file(s3.download(bucket, tmp_path) / "run")] == [[0, 1, 2, 3]] * 3
    assert not list(staging.iterdir())


@pytest.mark.parametrize("secret", ["hunter2", "hunter 2", "hunter/2", "hunter[2"])
def test_a_wrong_bucket_fails_at_once_without_the_secret(secret, s3):
    with pytest.raises((OSError, ValueError), match="no-such-bucket") as failure:
        tf2_logger_creator_factory("run", s3.uri(f"key:{secret}@no-such-bucket/runs"))
    assert "hunter" not in str(failure.getrepr(style="native")).rpartition("\n")[2]
    assert failure.value.__cause__ is None


def test_a_local_creator_starts_no_thread(tmp_path):
    before = set(threading.enumerate())
    log_to(tmp_path, [1])
    assert set(threading.enumerate()) <= before
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.parametrize("writes", [1, pytest.param(3, marks=pytest.mark.any_version)])
def test_stock_tensorboard_follows_a_live_run_through_merges_and_its_close(writes, s3, bucket, monkeypatch):
    set_limit(monkeypatch, "_WRITES_WHILE_YOUNG", writes)
    set_limit(monkeypatch, "_MERGED_WHILE_YOUNG", 2)
    monkeypatch.setenv("S3_ENDPOINT", f"http://{s3.endpoint}")
    logger = tf2_logger_creator_factory("run", s3.uri(f"{bucket}/runs"), unique=False)({})
    with Board(f"s3://{bucket}/runs", "false") as board:

        def shown():
            return "run" in board.get("plugin/scalars/tags") and [n for _, n in board.curve("run", "n")]

        for n in range(16):
            logger.on_result({"n": n})
            logger.flush()
            if n % 5 == 0:
                wait_for(lambda n=n: shown() == list(range(n + 1)))
        logger.on_result({"n": 16})
        logger.close()
        wait_for(lambda: shown() == list(range(17)))
