"""The ``tune-loggers`` command, called in this process, which saves starting Python and importing pandas each time."""

import io
import logging
import os
import queue
import runpy
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

_EVERY = 4321.0


def _main(arguments, stdout, stderr):
    """Returns the exit status, and leaves the package's logger as it was."""
    log = logging.getLogger("tune_loggers")
    handlers, level = list(log.handlers), log.level
    try:
        with mock.patch("sys.argv", ["tune-loggers", *arguments]), redirect_stdout(stdout), redirect_stderr(stderr):
            runpy.run_module("tune_loggers", run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, str):
            print(end.code, file=stderr)
            return 1
        return end.code or 0
    finally:
        log.handlers = handlers
        log.setLevel(level)
    return 0


def _stream():
    return io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True)


def _taken(stream):
    stream.seek(0)
    text = stream.read()
    stream.seek(0)
    stream.truncate()
    return text


def call(*arguments):
    """Returns what ``subprocess.run`` would."""
    arguments, stdout, stderr = list(map(str, arguments)), _stream(), _stream()
    status = _main(arguments, stdout, stderr)
    return subprocess.CompletedProcess(arguments, status, _taken(stdout), _taken(stderr))


@contextmanager
def watching(*arguments):
    """Runs ``status --watch``. Yields a function that has it refresh once, and returns what it then shows."""
    stdout, real_sleep = _stream(), time.sleep
    shown, goes_on = queue.Queue(), queue.Queue()

    def sleep(seconds):
        if seconds != _EVERY:
            return real_sleep(seconds)
        shown.put(_taken(stdout))
        if not goes_on.get():
            raise KeyboardInterrupt

    def watch():
        try:
            _main(["status", *map(str, arguments), "--watch", "--every", str(_EVERY)], stdout, sys.stderr)
        finally:
            shown.put(None)

    def refresh():
        goes_on.put(True)
        screen = shown.get(timeout=60)
        assert screen is not None, "the watch has ended"
        return screen

    with mock.patch("time.sleep", sleep), mock.patch.dict(os.environ, COLUMNS="200"):
        (thread := threading.Thread(target=watch, daemon=True)).start()
        try:
            assert shown.get(timeout=60) is not None, "the watch has ended"
            yield refresh
        finally:
            goes_on.put(False)
            thread.join(60)
