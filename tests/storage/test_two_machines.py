"""Two machines have one stored run open. Each is a process, or a logger, with local copies of its own."""

import itertools
import os
import subprocess
from contextlib import ExitStack

import pytest
from support import files
from support.faults import Bucket
from support.limits import set_limit
from support.logs import ALL

from tune_loggers import read_results, tf2_logger_creator_factory

pytestmark = [pytest.mark.slow, pytest.mark.any_version]

# It forks a machine for each scenario, since starting Python anew would take most of the time.
MACHINE = """
    import os, signal, sys, pyarrow.fs, tune_loggers.creator
    from support.logs import ALL
    from tune_loggers.storage import uploaded

    uploaded.sleep = lambda seconds: None  # The machines take turns, so none has a round under way to wait for.

    def run(uri, staging, first):
        os.environ["TUNE_LOGGERS_STAGING"] = staging
        logger = tune_loggers.tf2_logger_creator_factory("run", uri, unique=False, loggers=ALL, origin=False)({})
        print(flush=True)
        for start in range(int(first), 10**6, 10):
            for n in range(start, start + 10):
                logger.on_result({"n": n})
            action = input()
            if action == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            getattr(logger, action)()
            if action == "close":
                os._exit(0)
            print(flush=True)

    while True:
        arguments = input().split()
        if not os.fork():
            run(*arguments)
        os.wait()
        print(flush=True)
"""


@pytest.fixture(scope="module")
def machines():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with ExitStack() as stack:
        yield {name: stack.enter_context(subprocess.Popen(files.python_command(MACHINE), **pipes)) for name in "AB"}


def assert_read_back(directory, flushed):
    """Each machine's flushed rows are all in one run, in order, and in every format."""
    runs = [run for run in [directory, *directory.glob("continued_*")] if (run / "run.jsonl").exists()]
    found = [list(read_results(run / "result.json")["n"]) for run in runs]
    for rows in flushed.values():
        assert any([n for n in run if n in rows] == rows for run in found), (flushed, found)
    for run, rows in zip(runs, found, strict=True):
        assert list(read_results(run / "progress.csv")["n"]) == rows == sorted(set(rows))
    return runs


def scenarios():
    """A has flushed before B opens. Then each flushes and ends, in every order."""
    for order in sorted(set(itertools.permutations("AABB"))):
        for ends in itertools.product(["close", "kill"], repeat=2):
            actions = {name: iter(["flush", end]) for name, end in zip("AB", ends, strict=True)}
            yield ", ".join(f"{name} {next(actions[name])}" for name in order)


@pytest.mark.parametrize("scenario", [*scenarios(), "B flush, B close, A close"])
def test_every_flushed_row_is_read_back(scenario, machines, s3, tmp_path):
    bucket, first = s3.new_bucket(), {"A": 0, "B": 1000}
    flushed = {"A": [], "B": []}

    def do(name, action):
        print(action, file=machines[name].stdin)
        machines[name].stdout.readline()
        if action != "kill":
            flushed[name] = list(range(first[name], first[name] + len(flushed[name]) + 10))

    def start(name):
        print(s3.uri(bucket), tmp_path / name, first[name], file=machines[name].stdin)
        machines[name].stdout.readline()

    start("A")
    do("A", "flush")
    start("B")
    for step in scenario.split(", "):
        do(*step.split())
    assert set(read_results(s3.uri(bucket))["n"]) >= {*flushed["A"], *flushed["B"]}
    assert len(assert_read_back(s3.download(bucket, tmp_path / "stored") / "run", flushed)) == 2


@pytest.mark.parametrize("overtaken_at", range(3))
def test_a_round_that_is_under_way_as_the_other_machine_takes_over(overtaken_at, tmp_path, monkeypatch, warned):
    set_limit(monkeypatch, "_LEASE_SECONDS", 0.0)  # as if that round were very slow
    bucket, loggers = Bucket(), {}

    def open_on(name):
        monkeypatch.setenv("TUNE_LOGGERS_STAGING", os.fspath(tmp_path / name))
        options = {"unique": False, "loggers": ALL, "filesystem": bucket.filesystem, "upload_every": 1e6}
        loggers[name] = tf2_logger_creator_factory("run", "b", **options)({})

    def log_and_flush(name, rows):
        for n in rows:
            loggers[name].on_result({"n": n})
        loggers[name].flush()

    def take_over(request, path, puts=itertools.count()):  # noqa: B008
        if request == "put" and next(puts) == overtaken_at:
            open_on("B")
            log_and_flush("B", range(1000, 1005))

    open_on("A")
    log_and_flush("A", range(10))
    bucket.before = take_over
    log_and_flush("A", range(10, 30))
    log_and_flush("B", range(1005, 1010))
    loggers["B"].close()
    stored = bucket.copy_to(tmp_path / "stored") / "b" / "run"
    runs = [stored, *stored.glob("continued_*")]
    assert list(read_results(runs[1])["n"]) == list(range(30))
    for found in (files.json_rows(stored), files.csv_rows(stored)):
        assert [int(row["n"]) for row in found][-10:] == list(range(1000, 1010))
    loggers["A"].close()
    (warning,) = warned()
    assert "another machine" in warning
