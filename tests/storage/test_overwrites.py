"""Once the local copy has gone, or is out of date, nothing that is stored may be overwritten or shortened."""

import itertools
import json
import multiprocessing
import pickle
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from support import files
from support.faults import Bucket
from support.logs import ALL

from tune_loggers import SummaryWriter, read_results, tf2_logger_creator_factory

pytestmark = [pytest.mark.any_version, pytest.mark.usefixtures("staging", "one_second")]


@pytest.fixture
def one_second(monkeypatch):
    """Event files are named after the second in which they begin."""
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now)


@pytest.fixture
def bucket():
    return Bucket()


@pytest.fixture
def stored(bucket, tmp_path):
    """Downloads the run as the bucket has it now."""
    numbers = itertools.count()
    return lambda: bucket.copy_to(tmp_path / str(next(numbers))) / "b/run"


def open_writer(bucket):
    return SummaryWriter("b/run", filesystem=bucket.filesystem, upload_every=1e6)


def open_logger(bucket, loggers=ALL, unique=False):
    options = {"filesystem": bucket.filesystem, "upload_every": 1e6}
    return tf2_logger_creator_factory("run", "b", loggers=loggers, unique=unique, **options)({})


def write(writer, step):
    writer.add_scalar("x", step, step)
    writer.add_scalars("group", {"a": step}, step)
    writer.add_embedding(np.eye(2), global_step=step)


def assert_has(logdir, steps):
    points = [(step, step) for step in steps]
    assert (files.scalars(logdir), files.scalars(logdir / "group/a")) == ({"x": points}, {"group": points})
    lines = (logdir / "projector_config.pbtxt").read_text().splitlines()
    assert sorted(line for line in lines if "tensor_name" in line) == [f'tensor_name: "default:{n:05}"' for n in steps]


def go_down(bucket):
    def refuse(request, path):
        raise OSError("storage is down")

    bucket.before = refuse


def come_back(bucket):
    bucket.before = lambda request, path: None


def leave_as_after_a_kill(staging, copy):
    """Put back a copy of the staging directory that was taken while it was in use, without its users."""
    shutil.copytree(copy, staging, ignore=shutil.ignore_patterns("user-*"), dirs_exist_ok=True)


@pytest.mark.parametrize("is_the_same", [True, False])
def test_event_files_of_one_second_are_all_kept_and_in_order(is_the_same, bucket, stored):
    first = open_writer(bucket)
    for step in range(6):
        with first if is_the_same or not step else open_writer(bucket) as writer:
            write(writer, step)
    assert_has(stored(), range(6))


@pytest.mark.slow
def test_forked_children_and_copies_that_write_after_the_close(tmp_path):
    def write_and_close(writer, step):
        with writer:
            write(writer, step)

    write_and_close(writer := SummaryWriter((tmp_path / "run").as_uri()), 0)
    for step in (1, 2, 3):
        child = multiprocessing.get_context("fork").Process(target=write_and_close, args=(writer, step))
        child.start()
        child.join()
    write_and_close(pickle.loads(pickle.dumps(writer)), 4)
    write_and_close(writer, 5)
    assert_has(tmp_path / "run", range(6))


def test_a_closed_writer_goes_on_during_an_outage(bucket, stored):
    with open_writer(bucket) as writer:
        write(writer, 0)
    go_down(bucket)
    write(writer, 1)
    writer.file_writer.close()  # This writes the local files, and does not wait for storage.
    come_back(bucket)
    writer.close()
    assert_has(stored(), [0, 1])


def test_a_closed_logger_goes_on_during_an_outage(bucket, stored):
    with open_logger(bucket) as logger:
        logger.on_result({"n": 0})
    go_down(bucket)
    logger.on_result({"n": 1})
    come_back(bucket)
    logger.on_result({"n": 2})
    logger.close()
    (continued,) = stored().glob("continued_*")
    assert [row["n"] for row in files.json_rows(continued.parent)] == [0]
    assert [row["n"] for row in files.json_rows(continued)][-2:] == [1, 2]


@pytest.mark.parametrize("is_all_deleted", [True, False])
def test_a_writers_local_copy_is_deleted(is_all_deleted, bucket, stored, staging, warned):
    with open_writer(bucket) as writer:
        write(writer, 0)
        writer.flush()
        shutil.rmtree(staging if is_all_deleted else writer.logdir)
        write(writer, 1)
    assert_has(stored(), [0, 1])
    assert (list(staging.iterdir()), warned()) == ([], [])


def test_what_a_killed_writer_left_does_not_undo_another_machines_work(bucket, stored, staging, tmp_path):
    with open_writer(bucket) as writer:
        Path(writer.logdir, "cfg.json").write_text("old")
        write(writer, 0)
        writer.flush()
        shutil.copytree(staging, tmp_path / "killed")
    with open_writer(bucket) as writer:  # as on another machine
        Path(writer.logdir, "cfg.json").write_text("newer")
        write(writer, 1)
    leave_as_after_a_kill(staging, tmp_path / "killed")
    with open_writer(bucket) as writer:
        write(writer, 2)
    assert_has(logdir := stored(), [0, 1, 2])
    assert (logdir / "cfg.json").read_text() == "newer"


def test_the_next_writer_uploads_what_a_killed_one_left(bucket, stored, staging, tmp_path, warned):
    with open_writer(bucket) as writer:
        write(writer, 0)
        writer.flush()
        write(writer, 1)
        writer.file_writer.close()
        shutil.copytree(staging, tmp_path / "killed")
        uploaded = dict(bucket.objects)
    bucket.objects = uploaded
    leave_as_after_a_kill(staging, tmp_path / "killed")
    open_writer(bucket).close()
    assert_has(stored(), [0, 1])
    assert warned() == []


def test_a_local_event_file_that_a_power_loss_cut_short(bucket, stored, staging, tmp_path):
    with open_writer(bucket) as writer:
        for step in (0, 1):
            write(writer, step)
        writer.flush()
        shutil.copytree(staging, tmp_path / "killed")
    for path in (tmp_path / "killed").rglob("*tfevents*"):
        data = path.read_bytes()
        path.write_bytes(data[: data.rindex(b"\n") + 1])
    leave_as_after_a_kill(staging, tmp_path / "killed")
    open_writer(bucket).close()
    assert_has(stored(), [0, 1])


def test_a_logger_joins_a_writer_that_has_not_fetched_its_files(bucket, stored):
    with open_logger(bucket) as logger:
        logger.on_result({"n": 0})
    with open_writer(bucket), open_logger(bucket) as logger:
        logger.on_result({"n": 1})
    logdir = stored()
    assert [row["n"] for row in files.json_rows(logdir)] == [n for _, n in files.scalars(logdir)["n"]] == [0, 1]


def test_users_files_come_back_when_a_closed_run_with_a_new_name_goes_on(bucket):
    logger = open_logger(bucket, unique=True)
    for n in (1, 2):
        with logger:
            logger.on_result({"n": n})
            with open(Path(logger.logdir, "notes.txt"), "a") as stream:
                stream.write(str(n))
    assert [data for path, data in bucket.objects.items() if path.endswith("notes.txt")] == [b"12"]


@pytest.mark.parametrize("was_diverted", [False, True])
@pytest.mark.parametrize("is_continued", [False, True])
def test_logs_that_began_in_an_outage_reach_storage_after_a_kill(
    was_diverted, is_continued, bucket, stored, staging, tmp_path
):
    with open_logger(bucket) as logger:
        logger.on_result({"n": 0})
    go_down(bucket)
    logger.on_result({"n": 1})
    if was_diverted:
        come_back(bucket)
        logger.flush()
    logger.on_result({"n": 2})
    shutil.copytree(staging, tmp_path / "killed")
    uploaded = dict(bucket.objects)
    come_back(bucket)
    logger.close()
    bucket.objects = uploaded
    leave_as_after_a_kill(staging, tmp_path / "killed")
    with open_logger(bucket, unique=not is_continued) as logger:
        logger.on_result({"n": 3})
    (continued,) = stored().glob("continued_*")
    assert [row["n"] for row in files.json_rows(continued.parent)] == ([0, 3] if is_continued else [0])
    assert [row["n"] for row in files.json_rows(continued)] == [n for _, n in files.scalars(continued)["n"]] == [1, 2]
    assert not list(staging.iterdir())


def test_an_earlier_releases_local_copy_goes_on_in_the_folder_that_it_had_begun(bucket, stored, staging, tmp_path):
    with open_logger(bucket) as logger:
        logger.on_result({"n": 0})
    go_down(bucket)
    logger.on_result({"n": 1})
    come_back(bucket)
    logger.flush()
    logger.on_result({"n": 2})
    shutil.copytree(staging, tmp_path / "killed", ignore=shutil.ignore_patterns("owner", "record_is_stored"))
    uploaded, (folder,) = dict(bucket.objects), stored().glob("continued_*")
    logger.close()
    bucket.objects = uploaded
    (home,) = (tmp_path / "killed").iterdir()
    (home / "ledger.json").write_text(json.dumps({"files": {}, "garbage": [], "folder": folder.name}))
    leave_as_after_a_kill(staging, tmp_path / "killed")
    open_logger(bucket).close()
    (continued,) = stored().glob("continued_*")
    assert [[row["n"] for row in files.json_rows(path)] for path in (continued.parent, continued)] == [[0], [1, 2]]
    assert not list(staging.iterdir())


def test_uploads_go_on_when_a_cleaner_takes_the_files_beside_the_logs(bucket, stored, staging, warned):
    with open_logger(bucket) as logger:
        for n in range(3):
            logger.on_result({"n": n})
            logger.flush()
            assert list(read_results("b", filesystem=bucket.filesystem)["n"]) == list(range(n + 1))
            for path in filter(Path.is_file, staging.glob("*/*")):
                path.unlink()
    assert [row["n"] for row in files.json_rows(stored())] == [0, 1, 2]
    assert (list(staging.iterdir()), warned()) == ([], [])


def test_a_killed_run_that_the_user_has_deleted_does_not_come_back(bucket, staging, tmp_path, warned):
    with open_logger(bucket) as logger:
        logger.on_result({"n": 0})
        logger.flush()
        shutil.copytree(staging, tmp_path / "killed")
    bucket.objects.clear()
    leave_as_after_a_kill(staging, tmp_path / "killed")
    with open_logger(bucket) as logger:
        logger.on_result({"n": 1})
    assert list(read_results("b", filesystem=bucket.filesystem)["n"]) == [1]
    (warning,), (aside,) = warned(), staging.iterdir()
    assert str(aside) in warning
    assert files.json_rows(aside) == [{"n": 0}]


@pytest.mark.parametrize("is_continued_elsewhere", [False, True])
def test_a_users_file_that_a_kill_left_unsent_is_never_lost(is_continued_elsewhere, bucket, stored, staging, tmp_path):
    with open_writer(bucket) as writer:
        (path := Path(writer.logdir, "cfg.json")).write_text("first")
        write(writer, 0)
        writer.flush()
        shutil.copytree(staging, tmp_path / "killed")
    (tmp_path / "killed" / path.relative_to(staging)).write_text("other")
    if is_continued_elsewhere:
        with open_writer(bucket) as writer:
            write(writer, 1)
    leave_as_after_a_kill(staging, tmp_path / "killed")
    open_writer(bucket).close()
    texts = [path.read_text() for path in [stored() / "cfg.json", *staging.glob("*/cfg.json")]]
    assert texts == (["first", "other"] if is_continued_elsewhere else ["other"])


def test_an_event_file_that_a_kill_tore_on_a_disk_is_completed(staging, tmp_path):
    with SummaryWriter((logdir := tmp_path / "run").as_uri()) as writer:
        for step in (0, 1):
            write(writer, step)
        writer.flush()
        shutil.copytree(staging, tmp_path / "killed")
    for path in logdir.rglob("*tfevents*"):
        path.write_bytes(path.read_bytes()[:-30])
    leave_as_after_a_kill(staging, tmp_path / "killed")
    SummaryWriter(logdir.as_uri()).close()
    assert_has(logdir, [0, 1])
