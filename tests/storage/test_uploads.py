"""What uploading costs, and what a fault at any request leaves behind. Storage is in memory here."""

import errno
import multiprocessing
import os
import threading
from functools import cache
from pathlib import Path

import pytest
from fsspec.implementations.local import LocalFileSystem
from pyarrow import PythonFile, fs
from support import examples, files
from support.faults import Bucket, Upload
from support.limits import set_limit
from support.logs import ALL
from support.waiting import wait_for

from tune_loggers import CSVLogger, JsonLogger, read_results, tf2_logger_creator_factory
from tune_loggers.storage import pieces  # Only the plan of a week, which is too long to upload, uses it.

pytestmark = pytest.mark.usefixtures("staging")


@pytest.fixture
def bucket():
    return Bucket()


def open_run(bucket, loggers=ALL, upload_every=1e6, **options):
    options |= {"filesystem": bucket.filesystem, "upload_every": upload_every}
    return tf2_logger_creator_factory("run", "b", loggers=loggers, unique=False, **options)({"lr": 1})


def stored(bucket):
    return list(read_results("b/run", filesystem=bucket.filesystem)["n"])


@pytest.mark.parametrize("spared", [1, 12])
@pytest.mark.any_version
def test_the_plan_of_a_week_with_an_upload_every_ten_seconds(spared):
    """Each upload adds one byte. The benchmark makes these uploads for real, which takes too long for a test."""
    current, sent, requests, multiples = [pieces.Piece(0, 1)], 1, 1, {}
    for uploads in range(1, 60_480):
        merged = pieces.merged(pieces.extended(current, uploads + 1, uploads, True), uploads, spared)
        written = set(merged) - set(current)
        deleted = len(current) + (merged[-1].start > current[-1].start) - len(merged)
        sent += sum(piece.end - piece.start for piece in written)
        requests += len(written) + 3 * deleted
        current, multiples[uploads + 1] = merged, sent / (uploads + 1) + 1  # Closing uploads it all once more.
        assert len(current) <= 100
        assert 3 * requests <= (4 if uploads < 1000 else 6) * (uploads + 1)  # for three formats
    assert multiples[60_480] <= 5
    assert 10 * multiples[60_480] <= 12 * multiples[6048]


@pytest.mark.slow
@pytest.mark.any_version
def test_two_processes_take_turns_and_neither_sends_what_the_other_has(tmp_path, staging, warned):
    context, turns = multiprocessing.get_context("fork"), 100
    sent, (ours, theirs) = context.Value("q"), context.Pipe()

    class Counting(fs.FSSpecHandler):
        def open_output_stream(self, path, metadata):
            def store(data):
                sent.value += len(data)
                Path(path).write_bytes(data)

            return PythonFile(Upload(store), "w")

    def take_turns(numbers, pipe):
        for n in numbers:
            assert pipe.poll(60)
            pipe.recv()
            logger.on_result({"training_iteration": n, "n": n, "pad": f"{n:300}", f"key{n // 60}": 1})
            Path(logger.logdir, "last.json").write_text(f"{n:3}")
            with open(Path(logger.logdir, "notes.txt"), "a") as stream:
                print(f"{n:300}", file=stream)
            logger.flush()
            assert (place / "run/last.json").read_text() == f"{n:3}"
            pipe.send(None)

    place, options = tmp_path / "place", {"unique": False, "loggers": ALL, "upload_every": 1e6}
    filesystem = fs.PyFileSystem(Counting(LocalFileSystem()))
    with tf2_logger_creator_factory("run", place, filesystem=filesystem, **options)({}) as logger:
        (child := context.Process(target=take_turns, args=(range(1, turns, 2), theirs))).start()
        theirs.send(None)
        take_turns(range(0, turns, 2), ours)
        child.join()
        assert child.exitcode == 0
        assert len(list(place.rglob("*.at0*"))) < 80
        assert sorted(read_results(place, all_rows=True)["n"]) == list(range(turns))
    logdir, numbers = place / "run", list(range(turns))
    assert [row["n"] for row in files.json_rows(logdir)] == [int(row["n"]) for row in files.csv_rows(logdir)] == numbers
    assert sorted(n for _, n in files.scalars(logdir)["n"]) == numbers
    assert list(map(int, (logdir / "notes.txt").read_text().split())) == numbers
    assert not [path for path in logdir.glob("*.at0*") if "tfevents" not in path.name]
    # Each counts only its own uploads of a piece, so that is written twice as often. Whole files would make this 50.
    assert sent.value <= 12 * sum(path.stat().st_size for path in logdir.iterdir())
    assert (list(staging.iterdir()), warned()) == ([], [])


@pytest.mark.slow
@pytest.mark.any_version
def test_real_uploads_grow_linearly_and_end_as_ordinary_files(tmp_path, staging):
    cost = {}
    for uploads in (60, 600):
        with open_run(bucket := Bucket()) as logger:
            for n in range(uploads):
                logger.on_result({"n": 1000 + n, "pad": f"{n:300}"})
                logger.flush()
            assert stored(bucket) == list(range(1000, 1000 + uploads))
            assert len(bucket.objects) < 80
        cost[uploads] = bucket.uploaded
        assert bucket.uploaded <= 8 * sum(map(len, bucket.objects.values()))
    assert cost[600] <= 12 * cost[60]
    logdir = bucket.copy_to(tmp_path) / "b/run"
    names = {"params.json", "params.pkl", "progress.csv", "result.json", "run.jsonl"}
    assert {path.name for path in logdir.iterdir() if "tfevents" not in path.name} == names
    assert len(files.event_files(logdir)) <= 4
    assert len(files.csv_rows(logdir)) == len(files.json_rows(logdir)) == len(files.scalars(logdir)["n"]) == 600
    assert not list(staging.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("writes", [1, 2, 10])
@pytest.mark.any_version
def test_storage_is_whole_after_every_request(writes, bucket, tmp_path, monkeypatch):
    """So it is after a kill at any moment. Each state is also continued, from a local copy."""
    if writes < 10:  # so that these few results go through every kind of merge
        set_limit(monkeypatch, "_WRITES_WHILE_YOUNG", writes)
        set_limit(monkeypatch, "_MERGED_WHILE_YOUNG", 2)
        set_limit(monkeypatch, "_MERGED_LATER", 2)
    monkeypatch.setattr("tune_loggers.storage.uploaded.sleep", lambda seconds: None)  # No other machine is writing.
    states, flushed = [], []
    bucket.before = lambda request, path: states.append((dict(bucket.objects), len(flushed)))
    with open_run(bucket) as logger:
        for n in range(18):
            logger.on_result({"n": n, f"key{n // 7}": "two\nlines"})
            logger.flush()
            flushed.append(n)

    @cache  # Most requests leave the files of any one format as they were.
    def stored_in(objects):
        (then := Bucket()).objects = dict(objects)
        return stored(then)

    for index, (objects, count) in enumerate(states):
        for kept in ("result.json", "progress.csv", "tfevents") if count else ():
            own = frozenset((path, data) for path, data in objects.items() if kept in path or "run.jsonl" in path)
            assert stored_in(own) in (flushed[:count], flushed[: count + 1]), (index, kept)
        if count and index % 10 == 0:
            (then := Bucket()).objects = dict(objects)
            with JsonLogger({}, then.copy_to(tmp_path / str(index)) / "b/run") as local, open_run(then) as again:
                for continued in (local, again):
                    continued.on_result({"n": 99})
            for logdir in (local.logdir, then.copy_to(tmp_path / f"{index}_") / "b/run"):
                assert [row["n"] for row in files.json_rows(logdir)][:-1] in (flushed[:count], flushed[: count + 1])
            assert not [path for path in then.objects if ".at0" in path and "tfevents" not in path]


def test_an_outage_costs_one_warning_and_no_result(bucket, warned):
    logger, callers = open_run(bucket, upload_every=0.02), set()

    def refuse(request, path):
        callers.add(threading.current_thread())
        raise RuntimeError("SlowDown")

    bucket.before = refuse
    for n in range(20):
        logger.on_result({"n": n})
    before = bucket.requests.total()
    wait_for(lambda: bucket.requests.total() > before + 3)
    bucket.before = lambda request, path: None
    wait_for(lambda: bucket.objects.get("b/run/result.json", b"").count(b"\n") == 20)
    logger.close()
    assert threading.current_thread() not in callers
    (warning,) = warned()
    assert "SlowDown" in warning


def test_close_gives_up_on_storage_that_hangs_and_says_where_the_copy_is(bucket, warned, monkeypatch):
    set_limit(monkeypatch, "PATIENCE_SECONDS", 0.3)
    logger, answers = open_run(bucket), threading.Event()
    bucket.before = lambda request, path: answers.wait()
    try:
        logger.on_result({"n": 1})
        logger.close()
        assert "result.json" in warned()[-1]
        assert logger.logdir in warned()[-1]
        assert files.json_rows(logger.logdir) == [{"n": 1}]
    finally:
        answers.set()
    wait_for(lambda: not os.path.exists(logger.logdir))
    assert stored(bucket) == [1]


@pytest.mark.slow
@pytest.mark.any_version
def test_idle_runs_cost_no_request_and_all_share_one_pool(bucket):
    threads = threading.active_count()
    creator = tf2_logger_creator_factory("run", "b", loggers=[JsonLogger], filesystem=bucket.filesystem, upload_every=1)
    *idle, busy = [creator({}) for _ in range(200)]
    for logger in idle:
        logger.on_result({"n": 1})
    wait_for(lambda: sum(path.endswith("result.json") for path in list(bucket.objects)) == 199)
    busy.flush()
    paths = []
    bucket.before = lambda request, path: paths.append(path)
    for n in range(2):
        busy.on_result({"n": n})
        wait_for(lambda n=n: sum("result.json" in path for path in paths) > n)
    assert {path.split("/")[1] for path in paths} == {Path(busy.logdir).name}
    assert threading.active_count() <= threads + 32
    for logger in [*idle, busy]:
        logger.close()


def test_users_files_are_uploaded_and_come_back(bucket, tmp_path):
    for n in (1, 2):
        with open_run(bucket, [examples.SqliteLogger]) as logger:
            Path(logger.logdir, "model").mkdir(exist_ok=True)
            for name in ("notes.txt", "model/weights.bin"):
                with open(Path(logger.logdir, name), "a") as stream:
                    stream.write(str(n))
            logger.on_result({"training_iteration": n, "n": n})
    logdir = bucket.copy_to(tmp_path) / "b/run"
    assert (logdir / "notes.txt").read_text() == (logdir / "model/weights.bin").read_text() == "12"
    assert examples.curve(logdir, "n") == [(1, 1), (2, 2)]


def test_a_closed_logger_goes_on(bucket):
    with open_run(bucket) as logger:
        logger.on_result({"n": 1})
    with logger:
        logger.on_result({"n": 2})
    assert stored(bucket) == [1, 2]


def test_a_mount_that_can_neither_append_nor_rename(tmp_path, monkeypatch):
    mount, real_open, real_os_open, real_replace = str(tmp_path / "mount"), open, os.open, os.replace

    def check(path, is_refused):
        if is_refused and str(path).startswith(mount) and os.path.exists(path):
            raise OSError(errno.EPERM, "Operation not permitted")

    def checked_open(path, mode="r", *args, **kwargs):
        return check(path, mode not in ("r", "rb")) or real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr("builtins.open", checked_open)
    monkeypatch.setattr(
        os, "open", lambda path, flags, *a, **k: check(path, flags & 3) or real_os_open(path, flags, *a, **k)
    )
    monkeypatch.setattr(os, "replace", lambda old, new: check(old, True) or real_replace(old, new))
    with tf2_logger_creator_factory("run", mount, unique=False, loggers=ALL)({}) as logger:
        for n in range(50):
            logger.on_result({"n": n})
            if n % 10 == 0:
                logger.flush()
                assert list(read_results(mount)["n"]) == list(range(n + 1))
    assert [int(row["n"]) for row in files.csv_rows(f"{mount}/run")] == list(range(50))


def test_a_users_file_that_only_seemed_to_grow_is_right_after_close(tmp_path):
    with tf2_logger_creator_factory("run", tmp_path.as_uri(), unique=False)({}) as logger:
        for text in ("best=0.9" + "x" * 100, "best=0.1" + "x" * 200):
            Path(logger.logdir, "best.txt").write_text(text)
            logger.flush()
    assert (tmp_path / "run/best.txt").read_text() == text


def test_a_users_file_that_cannot_be_stored_holds_up_no_log(bucket, monkeypatch, warned):
    def refuse(request, path):
        if path.endswith("a.bin"):
            raise PermissionError("refused")

    with open_run(bucket, [CSVLogger]) as logger, monkeypatch.context() as impatient:
        set_limit(impatient, "PATIENCE_SECONDS", 0.2)
        bucket.before = refuse
        Path(logger.logdir, "a.bin").write_text("x")
        logger.on_result({"n": 1})
        # On a busy machine, the first flush may give up before the logs have been uploaded.
        wait_for(lambda: logger.flush() or any("lacks the latest of a.bin (" in warning for warning in warned()))
        assert stored(bucket) == [1]
        bucket.before = lambda request, path: None


def test_a_logger_that_is_closed_in_the_middle_of_a_result_stores_everything(bucket, warned, monkeypatch):
    """As by a signal handler that saves a checkpoint when the machine is about to be taken away."""
    set_limit(monkeypatch, "_LOCK_SECONDS", 0.05)

    class Interrupted(JsonLogger):
        def on_row(self, row):
            super().on_row(row)
            Path(self.logdir, "model.pt").write_text("weights")
            logger.close()

    logger = open_run(bucket, [Interrupted])
    logger.on_result({"n": 1})
    assert (bucket.objects["b/run/model.pt"], stored(bucket), warned()) == (b"weights", [1], [])


@pytest.mark.slow
def test_stores_with_the_same_paths_have_their_own_local_copies(s3, tmp_path):
    stores, path = [], s3.new_bucket()
    for name in "ab":
        (tmp_path / name).mkdir()
        stores.append(fs.SubTreeFileSystem(str(tmp_path / name), fs.LocalFileSystem()))
    for endpoint in (s3.endpoint, s3.endpoint.replace("127.0.0.1", "localhost")):
        stores.append(fs.S3FileSystem(endpoint_override=endpoint, scheme="http", region="us-east-1"))
    local_copies = set()
    for store in stores:
        with tf2_logger_creator_factory("run", path, unique=False, filesystem=store)({}) as logger:
            local_copies.add(logger.logdir)
    assert len(local_copies) == 4


@pytest.mark.any_version
def test_a_dead_process_whose_id_is_in_use_again_is_no_user(bucket, staging):
    with open_run(bucket) as first:
        open_run(bucket).close()
        assert os.path.exists(first.logdir)
        (marker,) = staging.glob("*/user-*")
        marker.with_name(f"user-{os.getpid()}-earlier-first").touch()
    assert not list(staging.iterdir())
