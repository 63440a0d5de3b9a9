"""Processes, threads and signal handlers on one directory, and writes that fail half way."""

import builtins
import errno
import io
import os
import pickle
import subprocess
import sys
import threading
from functools import partial

import pytest
from support import files
from support.logs import ALL, iterations, log

import tune_loggers
from tune_loggers import CSVLogger, JsonLogger, Logger, UnifiedLogger, read_results, tf2_logger_creator_factory

pytestmark = pytest.mark.any_version


def logged(logdir):
    """The sorted values of ``n`` in each of the three files."""
    return [
        sorted(int(row["n"]) for row in files.csv_rows(logdir)),
        sorted(row["n"] for row in files.json_rows(logdir)),
        sorted(int(value) for _, value in files.scalars(logdir)["n"]),
    ]


WRITER = """
    import sys
    from support.logs import ALL, UnifiedLogger
    own = int(sys.argv[2])
    with UnifiedLogger({}, sys.argv[1], loggers=ALL) as logger:
        print(flush=True)
        input()
        for n in range(100):
            counters = {"training_iteration": 1001 + n, "iterations_since_restore": 1 + n}
            logger.on_result({**counters, "n": own + n, f"key{own + n // 4}": own + n})
        print(flush=True)
        input()
"""


@pytest.mark.slow
@pytest.mark.parametrize("attempt", range(2))
def test_processes_that_continue_one_directory(attempt, tmp_path):
    log(tmp_path, [{"training_iteration": n + 1, "n": n} for n in range(1000)])
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    writers = [subprocess.Popen(files.python_command(WRITER, tmp_path, own), **pipes) for own in (1000, 1100, 1200)]
    for _ in range(2):
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.write(b"\n")
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0] * 3
    assert logged(tmp_path) == [[*range(1300)]] * 3
    assert all(
        row[f"key{int(row['n']) // 100 * 100 + int(row['n']) % 100 // 4}"] for row in files.csv_rows(tmp_path)[1000:]
    )
    assert sorted(read_results(tmp_path)["n"]) == [*range(1300)]


@pytest.mark.parametrize("shared", [True, False])
def test_threads(shared, tmp_path):
    one = UnifiedLogger({}, tmp_path, loggers=ALL)

    def work(own):
        logger = one if shared else UnifiedLogger({}, tmp_path, loggers=ALL)
        for n in range(400):
            logger.on_result({"n": own + n, f"key{own + n // 50}": 1})

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        threads = [threading.Thread(target=work, args=(400 * index,)) for index in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        sys.setswitchinterval(interval)
    assert logged(tmp_path) == [[*range(1600)]] * 3
    assert sorted(read_results(tmp_path)["n"]) == [*range(1600)]


def at_line(number, handler):
    """Calls ``handler`` as Python would a signal's, before the ``number``th of the package's lines that run."""
    seen = set()

    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(tune_loggers.__path__[0]):
            return None
        seen.add((frame.f_code, frame.f_lineno))
        if event == "line" and len(seen) > number:
            sys.settrace(None)
            handler(14, frame)
        return trace

    sys.settrace(trace)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler_does", "keys"),
    [
        ("log", {}),
        ("log and flush", {}),
        ("log and flush", {"new": 1}),
        ("log and close", {"new": 1}),
        ("raise", {"new": 1}),
    ],
)
def test_a_handler_at_every_line_of_on_result(handler_does, keys, tmp_path, warned, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # It would take most of the time.
    log(tmp_path / "warm", [{"n": 1}, {"n": 2, **keys}])  # Later runs then all pass through the same lines.
    for number in range(10**6):
        logger = UnifiedLogger({}, logdir := tmp_path / str(number), loggers=ALL)
        logger.on_result({"n": 1})
        seen = []

        def handler(signal_number, frame, logger=logger, logdir=logdir, seen=seen):
            seen.append(signal_number)
            if handler_does == "raise":
                raise TimeoutError
            logger.on_result({"n": 3, "handlers": 1})
            if handler_does != "log":
                logger.close() if handler_does == "log and close" else logger.flush()
                assert 3 in [row["n"] for row in files.json_rows(logdir)]  # It may end the process now.
                assert "1" in [row["handlers"] for row in files.csv_rows(logdir)]

        try:
            at_line(number, handler)
            logger.on_result({"n": 2, **keys})
            assert not seen or handler_does != "raise", number
        except TimeoutError:
            pass
        finally:
            sys.settrace(None)
        if not seen:
            break
        assert handler_does == "raise" or [row["n"] for row in files.json_rows(logdir)].count(3) == 1, number
        logger.on_result({"n": 4})
        logger.close()
        allowed = [[1, 4], [1, 2, 4]] if handler_does == "raise" else [[1, 2, 3, 4]]
        found = logged(logdir)
        assert all(values in allowed for values in found), (number, found)
        counted = files.record(logdir, "ended")[-1]["rows"]
        assert [counted["progress.csv"], counted["result.json"]] == [len(found[0]), len(found[1])], number
        assert handler_does == "raise" or sorted(read_results(logdir)["n"]) == [1, 2, 3, 4], number
        assert not warned(), number
    assert number > 50


@pytest.mark.slow
def test_real_signals_after_a_fork(tmp_path):
    code = """
        import itertools, os, signal, sys
        from support.logs import ALL, UnifiedLogger
        for attempt in range(20):
            logger = UnifiedLogger({}, f"{sys.argv[1]}/{attempt}", loggers=ALL)
            if os.fork():
                assert os.wait()[1] == 0
                continue
            def handler(*_):
                logger.on_result({"n": -1, "last": 1})
                logger.close()
                os._exit(0)
            signal.signal(signal.SIGALRM, handler)
            signal.setitimer(signal.ITIMER_REAL, 0.01 + attempt / 1000)
            for n in itertools.count():
                logger.on_result({"n": n, f"key{n // 10}": 1})
    """
    files.run_python(code, tmp_path)
    for logdir in tmp_path.iterdir():
        assert all(found == [*range(-1, len(found) - 1)] != [] for found in logged(logdir))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("handler", "error"),
    [
        ("Handler().__call__", "TimeoutError(errno.ETIMEDOUT, 'timed out')"),
        ("Handler()", "TimeoutError()"),
        ("functools.partial(Handler.__call__, None)", "KeyError()"),
    ],
)
def test_a_real_alarm_reaches_the_caller(handler, error, tmp_path):
    code = f"""
        import errno, functools, itertools, signal, sys
        from support.logs import ALL, UnifiedLogger
        class Handler:
            def __call__(self, signum, frame):
                del signum, frame
                raise {error}
        signal.signal(signal.SIGALRM, {handler})
        logger, numbers = UnifiedLogger({{}}, sys.argv[1], loggers=ALL), itertools.count()
        for attempt in range(100):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.002)
                for _ in range(20_000):
                    logger.on_result({{"n": next(numbers)}})
                sys.exit("the error was swallowed")
            except type({error}):
                pass
    """
    assert files.run_python(code, tmp_path).stderr == ""
    assert all(len(found) == len(set(found)) for found in logged(tmp_path))


def test_a_loggers_own_timeout_does_not_stop_training(tmp_path, warned):
    class Remote(Logger):
        def on_row(self, row):
            raise TimeoutError("timed out")

    assert logged(log(tmp_path, [{"n": 1}], loggers=[Remote, *ALL])) == [[1]] * 3
    assert warned() == ["Remote could not log a result (TimeoutError: timed out)"]


@pytest.mark.parametrize("fault", ["close", "write and truncation"])
def test_a_write_that_fails_late_is_stored_once(fault, tmp_path, monkeypatch):
    write, close, written = os.write, os.close, set()

    def short_write(descriptor, data):
        written.add(descriptor)
        if fault == "close" or len(data) > 1:
            return write(descriptor, data if fault == "close" else data[:-1])
        raise OSError(errno.ENOSPC, "full")

    def failing_close(descriptor):
        close(descriptor)
        if fault == "close" and descriptor in written:
            written.remove(descriptor)
            raise OSError(errno.EIO, "I/O error")

    def no_truncation(*arguments):
        raise OSError(errno.EIO, "I/O error")

    with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
        logger.on_result({"n": 0})
        with monkeypatch.context() as patch:
            for name, replacement in [("write", short_write), ("close", failing_close), ("ftruncate", no_truncation)]:
                patch.setattr(os, name, replacement)
            logger.on_result({"n": 1})
        logger.on_result({"n": 2})
    assert logged(tmp_path) == [[0, 1, 2]] * 3


@pytest.mark.parametrize("logger", [CSVLogger, JsonLogger])
def test_writers_that_take_turns_read_only_what_is_new(logger, tmp_path, monkeypatch):
    class Counting(io.FileIO):
        def readinto(self, buffer):
            read.append(super().readinto(buffer))
            return read[-1]

    def counting_open(path, mode="r", *args, real_open=open, **kwargs):
        return io.BufferedRandom(Counting(path, "a+"), 64) if mode == "a+b" else real_open(path, mode, *args, **kwargs)

    log(tmp_path, iterations(*range(1, 1000)), loggers=[logger])
    turns, read = [logger({}, tmp_path) for _ in range(2)], []
    monkeypatch.setattr(builtins, "open", counting_open)
    for n in range(1000, 1020):
        turns[n % 2].on_result({"training_iteration": n, "loss": 1.0})
    size = (tmp_path / ("progress.csv" if logger is CSVLogger else "result.json")).stat().st_size
    assert len(read) >= 19
    assert sum(read) < size  # All turns together read less than the file holds.


def test_a_creator_does_not_list_its_runs_again_and_again(tmp_path, monkeypatch):
    creator = tf2_logger_creator_factory("run", tmp_path)
    creator({"batch": 1})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert files.hparams(creator({"batch": "auto"}).logdir) == {"batch (text)": "auto"}
    assert str(tmp_path) not in listed


@pytest.mark.slow
def test_a_forked_childs_rows_are_read_once(tmp_path):
    code = """
        import os, sys, tune_loggers
        with tune_loggers.tf2_logger_creator_factory("run", sys.argv[1], step_key="n")({}) as logger:
            if not (child := os.fork()):
                for n in (10, 20):
                    logger.on_result({"n": n})
                logger.close()
                os._exit(0)
            os.waitpid(child, 0)
            logger.on_result({"n": 30})
    """
    files.run_python(code, tmp_path)
    assert list(read_results(tmp_path)["step"]) == [10, 20, 30]


@pytest.mark.parametrize("make", [CSVLogger, partial(UnifiedLogger, loggers=ALL)])
def test_a_pickled_logger_is_one_more_writer(make, tmp_path):
    with make({"lr": 1}, tmp_path, exclude="x") as logger:
        logger.on_result({"n": 1})
        with pickle.loads(pickle.dumps(logger)) as copy:
            copy.on_result({"n": 2, "x": 0})
        logger.on_result({"n": 3})
    assert files.csv_rows(tmp_path) == [{"n": "1"}, {"n": "2"}, {"n": "3"}]
    assert list(read_results(tmp_path)["n"]) == [1, 2, 3]


def test_an_on_result_that_is_set_on_one_logger_is_called(tmp_path):
    logger, seen = UnifiedLogger({}, tmp_path), []
    logger.loggers[0].on_result = seen.append
    logger.on_result({"n": 1})
    assert seen == [{"n": 1}]
