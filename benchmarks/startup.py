"""Import, create a logger and log one result, in a fresh process."""

import subprocess
import sys
from functools import partial

from benchmarks.measure import Stopwatch, compare, report, require_same, scalars

# From /proc, since a child's ru_maxrss starts at its parent's.
PRINT_PEAK = "print(next(line.split()[1] for line in open('/proc/self/status') if line.startswith('VmHWM')))"

PROGRAM = """
import sys, tune_loggers
creator = tune_loggers.tf2_logger_creator_factory("run", sys.argv[1], backend=sys.argv[2])
with creator({"lr": 0.1}) as logger:
    logger.on_result({"loss": 0.5})
"""


def in_fresh_process(program, *arguments, **keywords):
    """The whole process's seconds, its peak memory in MB, and the other numbers that it printed."""
    with Stopwatch() as watch:
        command = [sys.executable, "-c", program + PRINT_PEAK, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, check=True, **keywords)
    *printed, peak = map(float, done.stdout.split())
    return watch.seconds, peak / 1024, *printed


def run():
    def start(backend, directory):
        return in_fresh_process(PROGRAM, directory, backend)

    medians = compare(
        {backend: partial(start, backend) for backend in ("native", "tensorflow")},
        lambda directories: require_same(*map(scalars, directories.values()), "scalars"),
    )
    peer = 'backend="tensorflow"'
    report("Start-up time", peer, medians["tensorflow"][0], medians["native"][0])
    report("Start-up peak memory", peer, medians["tensorflow"][1], medians["native"][1], "{:.0f} MB".format)
