"""This code beside the last release. Each runs in a process of its own, and their quickest turns are compared."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np

import tune_loggers
from benchmarks import workloads
from benchmarks.measure import compare, report, require_same, scalars, scaled
from benchmarks.startup import PROGRAM, in_fresh_process

RELEASE = "380c513"

# Reads a work's name and a directory from each line, and answers with the seconds per result, scalar or step.
WORKER = """
import gc, os, pickle, sys, time, tune_loggers
class Trial:
    def __init__(self, **attributes):
        for name, value in attributes.items(): setattr(self, name, value)
    def init_local_path(self): pass
def callbacks(results, directory):
    loggers, trial = tune_loggers.logger_callbacks(), Trial(local_path=directory, config={}, checkpoint=None)
    for logger in loggers: logger.on_trial_start(0, [], trial)
    for result in results:
        for logger in loggers: logger.on_trial_result(0, [], trial, result)
    for logger in loggers: logger.on_trial_complete(0, [], trial)
def creator(results, directory):
    formats = [*tune_loggers.LOGGERS, tune_loggers.JsonLogger]
    with tune_loggers.tf2_logger_creator_factory("run", directory, loggers=formats)({}) as logger:
        for result in results: logger.on_result(result)
def add_scalar(steps, directory):
    with tune_loggers.SummaryWriter(directory) as writer:
        for step in steps: writer.add_scalar("loss", step / 7, step)
def step_hooks(steps, directory):
    loggers = tune_loggers.logger_callbacks()
    running = {"config": {}, "checkpoint": None, "status": "RUNNING"}
    trials = [Trial(local_path=f"{directory}/{n}", **running) for n in range(len(steps))]
    for trial in trials:
        for logger in loggers: logger.on_trial_start(0, trials, trial)
        for logger in loggers: logger.on_trial_result(0, trials, trial, {"x": 1})
    started = time.perf_counter()
    for step in steps:
        for logger in loggers: logger.on_step_begin(iteration=step, trials=trials)
        for logger in loggers: logger.on_step_end(iteration=step, trials=trials)
    seconds = time.perf_counter() - started
    for logger in loggers: logger.on_experiment_end(trials)
    return seconds
works = pickle.load(open(sys.argv[1], "rb"))
gc.freeze()
for line in sys.stdin:
    name, directory = line.strip().split("\\t")
    function, items = works[name]
    started = time.perf_counter()
    seconds = globals()[function](items, directory) or time.perf_counter() - started
    print(seconds / len(items), flush=True)
"""


def sources(scratch):
    root = Path(__file__).parents[1]
    subprocess.run(["git", "-C", root, "archive", "-o", scratch / "release.tar", RELEASE, "tune_loggers"], check=True)
    subprocess.run(["tar", "-xf", "release.tar"], cwd=scratch, check=True)
    # Ours is copied too, since in a git repository it alone would record its origin.
    shutil.copytree(Path(tune_loggers.__file__).parent, scratch / "ours" / "tune_loggers")
    return {"ours": scratch / "ours", "release": scratch}


def ask(worker, name, directory):
    print(name, directory, sep="\t", file=worker.stdin, flush=True)
    return float(worker.stdout.readline())


def check_same(directories):
    require_same(*map(scalars, directories.values()), "scalars")


def run():
    results = {
        "live PPO results": workloads.in_rotation(workloads.live_ppo(), scaled(400)),
        "100 floats": workloads.nested_floats(100, scaled(1000)),
        "100 np.float32 values": workloads.nested_floats(100, scaled(1000), np.float32),
        "10 floats": workloads.nested_floats(10, scaled(2000)),
    }
    works = {f"{name}, {way}": (way, items) for name, items in results.items() for way in ("callbacks", "creator")}
    works["add_scalar"] = "add_scalar", range(scaled(50_000))
    works["step hooks, 1,000 running trials"] = "step_hooks", range(scaled(1000))
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "works.pkl").write_bytes(cloudpickle.dumps(works))
        # Both sides start from compiled files, as an installed package does. python -c imports from its directory.
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        places = {side: {"cwd": path, "env": environment} for side, path in sources(scratch).items()}
        command = [sys.executable, "-c", WORKER, scratch / "works.pkl"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers = {side: stack.enter_context(subprocess.Popen(command, **pipes, **places[side])) for side in places}
        for name in works:
            sides = {side: partial(ask, workers[side], name) for side in workers}
            quickest = compare(sides, check_same, rounds=3 if "hooks" in name else 25, summary=np.min)
            report(f"Beside the release, {name}", RELEASE, quickest["release"], quickest["ours"])

        def start(side, directory):
            return in_fresh_process(PROGRAM, directory, "native", **places[side])[0]

        quickest = compare({side: partial(start, side) for side in places}, check_same, rounds=21, summary=np.min)
        report("Beside the release, start-up", RELEASE, quickest["release"], quickest["ours"])
