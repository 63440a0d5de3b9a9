"""Many runs share a pool of uploads. Requests are held up by events here, so nothing depends on speed."""

import multiprocessing
import re
import subprocess
import threading
from pathlib import Path

import pyarrow
import pytest
from pyarrow import fs
from support import files
from support.faults import Bucket
from support.limits import set_limit
from support.logs import ALL
from support.waiting import wait_for

from tune_loggers import JsonLogger, read_results, tf2_logger_creator_factory

pytestmark = pytest.mark.usefixtures("staging")

POOL = 32


class Gate:
    """Holds each upload of ``result.json`` until it is let through, and notes whose they are."""

    def __init__(self, bucket):
        self.runs, self._passes, self._arrival = [], threading.Semaphore(0), threading.Condition()
        bucket.before = self._before

    def _before(self, request, path):
        if path.endswith("result.json"):
            with self._arrival:
                self.runs.append(path.split("/")[1])
                self._arrival.notify()
            assert self._passes.acquire(timeout=60)

    def let_through(self, count=1):
        arrived = len(self.runs)
        self._passes.release(count)
        self.wait_until(lambda: count > 1 or len(self.runs) > arrived)

    def wait_until(self, condition):
        with self._arrival:
            assert self._arrival.wait_for(condition, timeout=60)


def creator_on(bucket, upload_every):
    options = {"loggers": [JsonLogger], "filesystem": bucket.filesystem, "upload_every": upload_every}
    return tf2_logger_creator_factory("run", "b", **options)


@pytest.mark.any_version
def test_runs_upload_side_by_side_the_oldest_first_and_a_closing_one_ahead():
    creator, gate = creator_on(bucket := Bucket(), 0.01), Gate(bucket)
    loggers = []
    try:
        for count in range(1, POOL + 5):  # on_result returns though no upload does
            loggers.append(creator({}))
            loggers[-1].on_result({"n": 1})
            gate.wait_until(lambda count=count: len(gate.runs) == min(count, POOL))
        names = [Path(logger.logdir).name for logger in loggers]
        (closing := threading.Thread(target=loggers[-1].close)).start()
        wait_for(lambda: any(entry.get("closed") for entry in files.record(loggers[-1].logdir, "ended")))
        closing.join(0.3)
        assert gate.runs == names[:POOL]
        gate.let_through()
        assert gate.runs[POOL] == names[-1]
        for _ in range(3):
            gate.let_through()
        assert gate.runs[POOL + 1 :] == names[POOL:-1]
    finally:
        gate.let_through(1000)
    closing.join()
    for logger in loggers[:-1]:
        logger.close()
    assert len(read_results("b", filesystem=bucket.filesystem)) == POOL + 4


@pytest.mark.any_version
def test_one_warning_says_how_far_storage_is_behind(monkeypatch, warned):
    set_limit(monkeypatch, "LATE_SECONDS", 1)
    creator, gate = creator_on(bucket := Bucket(), 0.01), Gate(bucket)
    loggers = [creator({}) for _ in range(3)]
    try:
        wait_for(lambda: [logger.on_result({"n": 1}) for logger in loggers] and warned())
    finally:
        gate.let_through(1000)
    for logger in loggers:
        logger.close()
    (warning,) = warned()
    assert int(re.search(r"Uploads to .*b are (\d+) s behind", warning)[1]) >= 1


@pytest.mark.any_version
def test_one_warning_for_all_runs_and_ever_fewer_tries_while_an_error_lasts(warned):
    creator, tries = creator_on(bucket := Bucket(), 0.002), []
    busy, other = creator({}), creator({})

    def refuse(request, path):
        tries.extend([path] * (Path(busy.logdir).name in path))
        raise PermissionError("refused")

    bucket.before = refuse
    other.on_result({"n": 0})
    logged = []
    # Without backing off, each result would bring another try.
    wait_for(lambda: logged.append(busy.on_result({"n": 0})) or len(logged) == 60)
    assert 5 < len(tries) < 45
    bucket.before = lambda request, path: None
    busy.close()
    other.close()
    assert len(read_results("b", filesystem=bucket.filesystem)) == 61
    (warning,) = warned()
    assert "refused" in warning


@pytest.mark.slow
@pytest.mark.any_version
def test_a_child_that_is_forked_during_an_outage_uploads_by_itself(warned):
    logger, parent = creator_on(bucket := Bucket(), 0.01)({}), multiprocessing.current_process()

    def refuse_the_parent(request, path):
        if multiprocessing.current_process() is parent:
            raise OSError("storage is down")

    def work():
        logger.on_result({"n": 1})
        wait_for(lambda: any(path.endswith("result.json") for path in list(bucket.objects)), seconds=30)

    bucket.before = refuse_the_parent
    logger.on_result({"n": 0})
    wait_for(warned)
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    bucket.before = lambda request, path: None
    logger.close()
    assert child.exitcode == 0


@pytest.mark.slow
@pytest.mark.parametrize("by_uri", [True, False])
def test_a_round_takes_one_listing_and_one_request_for_each_file_that_grew(by_uri, s3, monkeypatch):
    set_limit(monkeypatch, "_LEASE_SECONDS", 1e6)  # A busy machine must not make a round count as slow.
    place, filesystem = (s3.uri(s3.new_bucket()), None) if by_uri else (s3.new_bucket(), s3.filesystem)
    is_one_request = "allow_delayed_open" in fs.S3FileSystem.__doc__
    assert is_one_request or int(pyarrow.__version__.partition(".")[0]) < 22
    rounds = []
    with tf2_logger_creator_factory("run", place, loggers=ALL, filesystem=filesystem, upload_every=1e6)({}) as logger:
        for n in range(146 if is_one_request and by_uri else 3):  # past the first merge
            with s3.recording() as requests:
                logger.on_result({"training_iteration": n, "n": n})
                logger.flush()
            rounds.append(len(requests))
        with s3.recording() as idle:
            logger.flush()
    assert idle == []
    assert set(rounds[1:80]) == {4 if is_one_request else 10}
    assert len(rounds) == 3 or max(rounds[1:]) > 4
    assert sum(rounds[1:]) <= (5 if is_one_request else 10) * len(rounds[1:])


KILLED = """
    import sys, tune_loggers
    creator = tune_loggers.tf2_logger_creator_factory(sys.argv[2], sys.argv[1], upload_every=1e6)
    loggers = [creator({}) for _ in range(3)]
    for n in range(4):
        [logger.on_result({"n": n}) for logger in loggers]
        if n == 1:
            loggers[0].flush()
    print(flush=True)
    input()
"""


@pytest.mark.slow
@pytest.mark.any_version
def test_the_next_creator_stores_what_a_kill_left_and_leaves_live_runs_alone(s3, staging, warned):
    place, elsewhere = s3.uri(s3.new_bucket()), s3.uri(s3.new_bucket())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(files.python_command(KILLED, place, "killed"), **pipes) as child:
        child.stdout.readline()
        tf2_logger_creator_factory("next", place)
        assert list(read_results(place)["n"]) == [0, 1]
        child.kill()
    tf2_logger_creator_factory("next", elsewhere)
    assert len(list(staging.iterdir())) == 3
    tf2_logger_creator_factory("next", place)
    assert list(read_results(place)["n"]) == [0, 1, 2, 3] * 3
    assert (list(staging.iterdir()), warned()) == ([], [])
