"""Kills, torn files, full disks, locks and forks."""

import errno
import os
import random
import shutil
import subprocess
import time
from functools import partial

import pytest
from support import files
from support.logs import ALL, log, without_record

from tune_loggers import CSVLogger, JsonLogger, UnifiedLogger, read_results
from tune_loggers.storage.append import RollingFile

pytestmark = pytest.mark.any_version


def logged(logdir):
    """The values of ``n`` in each of the three files."""
    return (
        [int(row["n"]) for row in files.csv_rows(logdir)],
        [row["n"] for row in files.json_rows(logdir)],
        [int(value) for _, value in files.scalars(logdir)["n"]],
    )


def as_if_killed(logdir, logger):
    """Its record then lacks the last entry."""
    record = log(logdir, [], loggers=[logger]) / "run.jsonl"
    record.write_bytes(b"".join(record.read_bytes().splitlines(keepends=True)[:-1]))
    return logdir


@pytest.mark.parametrize("logger", [CSVLogger, JsonLogger])
def test_a_file_cut_anywhere_keeps_its_whole_records(logger, tmp_path):
    name, read = ("progress.csv", files.csv_rows) if logger is CSVLogger else ("result.json", files.json_rows)
    results = [{"text": 'é,\n"b"\nc', "n": 100 + n} for n in range(2)]
    ends = [(log(tmp_path / "whole", [result], loggers=[logger]) / name).stat().st_size for result in results]
    whole = (tmp_path / "whole" / name).read_bytes()
    for size in range(len(whole) + 1):
        logdir = as_if_killed(tmp_path / str(size), logger)
        (logdir / name).write_bytes(whole[:size])
        # A JSON object that lacks only its line end is provably whole.
        kept = [100 + n for n, end in enumerate(ends) if end - (logger is JsonLogger) <= size]
        assert [int(row["n"]) for row in read(log(logdir, [{"n": 7}], loggers=[logger]))] == [*kept, 7], size


def test_a_last_row_that_might_be_whole_is_kept_beside_the_file(tmp_path, warned):
    (as_if_killed(tmp_path, CSVLogger) / "progress.csv").write_bytes(b"a,b\n1,2\n3,4")
    assert [row["a"] for row in files.csv_rows(log(tmp_path, [{"a": 5}]))] == ["1", "5"]
    assert (tmp_path / "progress.torn.txt").read_bytes() == b"3,4\n"
    assert "progress.torn.txt" in warned()[0]


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(("cut", "kept"), [(b"\n", [11, 22, 33]), (b"2\n33\n", [11])])
def test_a_closed_runs_last_row_is_torn_only_if_the_record_counts_more(cut, kept, has_record, tmp_path, warned):
    path = log(tmp_path, [{"n": 11}, {"n": 22}, {"n": 33}], loggers=[CSVLogger]) / "progress.csv"
    path.write_bytes(path.read_bytes().removesuffix(cut))
    if not has_record:
        without_record(tmp_path)
        kept = list(map(int, path.read_text().split()[1:]))
    assert list(read_results(tmp_path)["n"]) == kept
    log(tmp_path, [{"n": 44}], loggers=[CSVLogger])
    assert [int(row["n"]) for row in files.csv_rows(tmp_path)] == [*kept, 44]
    assert list(read_results(tmp_path)["step"]) == list(range(1, len(kept) + 2))
    assert (tmp_path / "progress.torn.txt").exists() == ("progress.torn.txt" in str(warned())) == (kept == [11])


WRITER = """
    import itertools, os, sys
    from support.logs import ALL, UnifiedLogger
    logger = UnifiedLogger({}, sys.argv[1], loggers=ALL)
    for n in itertools.count(int(sys.argv[2])):
        logger.on_result({"n": n, f"key{n}": n, "pad": "x" * 3000})  # Most of the time goes into widening.
        os.write(1, b"%d\\n" % n)
"""


@pytest.mark.slow
def test_sigkill_at_any_moment(tmp_path):
    rng, returned = random.Random(0), []
    for round_ in range(8):
        with subprocess.Popen(files.python_command(WRITER, tmp_path, round_ * 10**5), stdout=subprocess.PIPE) as child:
            output = child.stdout.readline()
            time.sleep(rng.uniform(0, 0.06))
            child.kill()
            returned += map(int, (output + child.stdout.read()).split())
    log(tmp_path, [{"n": -1}])
    events_only = tmp_path / "events"
    events_only.mkdir()
    for path in files.event_files(tmp_path):
        shutil.copy(path, events_only)
    rows = {int(row["n"]): row for row in files.csv_rows(tmp_path)}
    assert all(rows[n][f"key{n}"] == str(n) for n in returned)
    assert set(returned) <= {row["n"] for row in files.json_rows(tmp_path)}
    assert set(returned) <= set(read_results(events_only, all_rows=True)["n"].dropna())  # A tail may be torn.
    assert not list(tmp_path.glob("*.tmp"))


def test_a_file_size_limit_gives_real_short_writes(tmp_path):
    code = """
        import resource, sys
        from support.logs import ALL, UnifiedLogger
        logger = UnifiedLogger({}, sys.argv[1], loggers=ALL)
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        for n in range(60):
            resource.setrlimit(resource.RLIMIT_FSIZE, (1500, unlimited[1]) if 3 <= n < 40 else unlimited)
            logger.on_result({"n": n, "pad": f"{n:100}", **({"late": 1} if n > 20 else {})})
        logger.close()
    """
    stderr = files.run_python(code, tmp_path).stderr
    assert "File too large" in stderr
    assert "lost" not in stderr
    assert logged(tmp_path) == ([*range(60)],) * 3


@pytest.fixture
def failing(monkeypatch):
    """Makes the named calls of ``os`` fail while ``failing.on`` is set."""

    def install(code, *names):
        for name in names:

            def call(real, *arguments, **keywords):
                if install.on:
                    raise OSError(code, os.strerror(code))
                return real(*arguments, **keywords)

            monkeypatch.setattr(os, name, partial(call, getattr(os, name)))

    install.on = False
    return install


@pytest.mark.parametrize(("code", "calls"), [(errno.ENOSPC, ["write"]), (errno.EACCES, ["open", "replace"])])
def test_rows_wait_and_arrive_in_order(code, calls, failing, tmp_path, warned):
    failing(code, *calls)
    with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
        for n in range(9):
            failing.on = 2 <= n < 7
            logger.on_result({"n": n, f"new{n // 3}": 1})
        assert logged(tmp_path) == ([*range(9)],) * 3
    assert len(warned()) == 3  # one for each file


def test_params_that_could_not_be_written_follow_later(failing, tmp_path):
    failing(errno.EACCES, "replace")
    with UnifiedLogger({"lr": 1}, tmp_path) as logger:
        failing.on = True
        logger.update_config({"lr": 2})
        failing.on = False
        assert files.params(tmp_path) == {"lr": 1}
        logger.on_result({})
        assert files.params(tmp_path) == {"lr": 2}


def test_the_buffer_is_bounded_and_losses_are_counted(failing, tmp_path, warned):
    padding = "p" * 3 * 2**20  # Five lines fit into 16 MiB.
    failing(errno.ENOSPC, "write")
    logger = JsonLogger({}, tmp_path)
    failing.on = True
    for n in range(10, 30):
        logger.on_result({"n": n, "padding": padding})
    failing.on = False
    logger.flush()
    assert [row["n"] for row in files.json_rows(tmp_path)] == [25, 26, 27, 28, 29]
    assert warned()[-1].startswith("15 record(s)")
    failing.on = True
    logger.on_result({"n": 30})
    logger.close()
    assert warned()[-1].startswith("1 record(s)")


def test_rows_that_close_gave_up_no_longer_fill_the_buffer(failing, tmp_path):
    padding = "p" * 3 * 2**20
    failing(errno.ENOSPC, "write")
    logger = JsonLogger({}, tmp_path)
    failing.on = True
    for n in range(10):
        logger.on_result({"n": n, "padding": padding})
        if n == 4:
            logger.close()
    failing.on = False
    logger.close()
    assert [row["n"] for row in files.json_rows(tmp_path)] == [5, 6, 7, 8, 9]


def test_strict_raises_on_a_failed_write(failing, tmp_path):
    failing(errno.ENOSPC, "write")
    with JsonLogger({}, tmp_path, strict=True) as logger:
        failing.on = True
        with pytest.raises(OSError, match="No space"):
            logger.on_result({"n": 1})
        failing.on = False
    assert files.json_rows(tmp_path) == [{"n": 1}]


def test_held_rows_get_a_last_try_at_exit(tmp_path):
    code = """
        import os, sys, tune_loggers
        logger = tune_loggers.JsonLogger({}, sys.argv[1])
        path = sys.argv[1] + "/result.json"
        os.remove(path), os.mkdir(path)
        logger.on_result({"n": 1})
        os.rmdir(path)
    """
    files.run_python(code, tmp_path)
    assert files.json_rows(tmp_path) == [{"n": 1}]


def test_a_deleted_directory_is_made_again(tmp_path):
    with UnifiedLogger({}, tmp_path / "run", loggers=ALL) as logger:
        logger.on_result({"n": 1})
        shutil.rmtree(logger.logdir)
        logger.on_result({"n": 2})
    assert logged(logger.logdir) == ([2],) * 3


def test_flush_reaches_the_disk(tmp_path, monkeypatch):
    synced = set()
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
        logger.on_result({"n": 1})
        logger.flush()
    assert synced == {path.stat().st_ino for path in [tmp_path, *tmp_path.iterdir()] if path.name != ".lock"}


def test_what_is_written_during_one_flush_reaches_the_disk_in_the_next(tmp_path, monkeypatch):
    first, second = tmp_path / "first", tmp_path / "second"
    file = RollingFile(partial(next, map(str, [first, second])), bytes)
    file.write(b"a")
    synced_sizes = {}

    def fsync_while_another_thread_begins_a_file(descriptor):
        status = os.fstat(descriptor)
        synced_sizes[status.st_ino] = status.st_size
        if not second.exists():
            file.write(b"b")
            file.close()
            file.write(b"c")

    monkeypatch.setattr(os, "fsync", fsync_while_another_thread_begins_a_file)
    file.sync()
    file.sync()
    assert [synced_sizes[path.stat().st_ino] for path in (first, second)] == [2, 1]


def test_a_logger_inherited_by_forked_children(tmp_path):
    code = """
        import os, sys
        from support.logs import ALL, UnifiedLogger
        logger = UnifiedLogger({}, sys.argv[1], loggers=ALL)
        logger.on_result({"n": 0})
        for child in (1, 2):
            if not os.fork():
                for n in range(100):
                    logger.on_result({"n": child * 100 + n, f"own{child}_{n // 20}": 1})
                os._exit(0)
        os.wait(), os.wait()
        logger.on_result({"n": 300})
    """
    files.run_python(code, tmp_path)
    assert [sorted(found) for found in logged(tmp_path)] == [[0, *range(100, 301)]] * 3
    assert len(files.event_files(tmp_path)) == 3


def test_file_names_fit_under_a_long_windows_directory(tmp_path):
    log(tmp_path, [{"n": 1}], config={"a": 1})
    log(tmp_path, [{"n": 2}], config={"a": 2})
    assert max(225 + 1 + len(path.name) for path in tmp_path.iterdir()) < 260
