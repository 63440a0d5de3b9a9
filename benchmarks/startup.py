"""Import, create a logger and log one result, in a fresh process."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import Stopwatch, compare, report, require_same, scalars

# From /proc, since a child's ru_maxrss starts at its parent's.
PRINT_PEAK = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"

PROGRAM = """
import sys, tune_loggers
creator = tune_loggers.tf2_logger_creator_factory("run", sys.argv[1], backend=sys.argv[2])
with creator({"lr": 0.1}) as logger:
    logger.on_result({"loss": 0.5})
"""

# Prints the seconds until training can begin.
OPENING = """
import sys, time, tune_loggers
factory, started = tune_loggers.tf2_logger_creator_factory, time.perf_counter()
logger = factory("run", sys.argv[1], origin=sys.argv[2] == "with")({"lr": 0.1})
print(time.perf_counter() - started)
logger.on_result({"loss": 0.5})
"""


def in_fresh_process(program, *arguments, **keywords):
    """The whole process's seconds, its peak memory in MB, and the other numbers that it printed."""
    with Stopwatch() as watch:
        command = [sys.executable, "-c", program + PRINT_PEAK, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=True, **keywords)
    *printed, peak = map(float, done.stdout.split())
    return watch.seconds, peak / 1024, *printed


def origin_with_a_git_that_hangs():
    """That is the most that any repository can cost."""
    with tempfile.TemporaryDirectory() as programs:
        Path(programs, "git").write_text("#!/bin/sh\nexec sleep 100\n")
        Path(programs, "git").chmod(0o755)
        environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"}

        def opening(side, directory):
            return in_fresh_process(OPENING, directory, side, env=environment)[2]

        medians = compare(
            {side: partial(opening, side) for side in ("with", "without")},
            lambda directories: require_same(*map(scalars, directories.values()), "scalars"),
        )
    report("Opening a first run, with a git that hangs", "origin=False", medians["without"], medians["with"])


def run():
    origin_with_a_git_that_hangs()

    def start(backend, directory):
        return in_fresh_process(PROGRAM, directory, backend)

    medians = compare(
        {backend: partial(start, backend) for backend in ("native", "tensorflow")},
        lambda directories: require_same(*map(scalars, directories.values()), "scalars"),
    )
    peer = 'backend="tensorflow"'
    report("Start-up time", peer, medians["tensorflow"][0], medians["native"][0])
    report("Start-up peak memory", peer, medians["tensorflow"][1], medians["native"][1], "{:.0f} MB".format)
