"""How time and memory grow at ten times the input: in logging, in export, and in the answers to awkward sweeps."""

import json
import math
import random
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.measure import compare, duration, require_same, scaled
from benchmarks.startup import in_fresh_process

PROGRAM = """
import random, sys, time
from tune_loggers import LOGGERS, JsonLogger, UnifiedLogger
root, metrics, results, trials = sys.argv[1], *map(int, sys.argv[2:])
result = {f"group_{g}": {f"metric_{m}": random.random() for m in range(10)} for g in range(metrics // 10)}
started = time.perf_counter()
loggers = [UnifiedLogger({"n": n}, f"{root}/{n}", loggers=[*LOGGERS, JsonLogger]) for n in range(trials)]
for iteration in range(results):
    for logger in loggers:
        logger.on_result({**result, "training_iteration": iteration})
print(time.perf_counter() - started)
"""

EXPORT = """
import sys, time
from tune_loggers import export_results
started = time.perf_counter()
export_results(sys.argv[1], sys.argv[1] + "/all.csv")
print(time.perf_counter() - started)
"""


# Prints the seconds, without those of importing, and the bytes written.
ANSWER = """
import os, sys, time
import jinja2, pandas, scipy.stats, sklearn.ensemble, tune_loggers
root, function, output = sys.argv[1:]
arguments = {"output": os.path.join(root, output)} if output else {}
goal = {} if output.endswith((".csv", ".parquet")) else {"metric": "loss", "mode": "min"}
function = getattr(tune_loggers, function)
started = time.perf_counter()
function(root, **goal, **arguments)
print(time.perf_counter() - started, os.path.getsize(arguments["output"]) if output else 0)
"""


def diverging(trials):
    """The 5% of trials with the highest learning rates end in NaN."""
    for _ in range(trials):
        config = {"lr": 10 ** random.uniform(-5, -1), **{f"p{k}": random.random() for k in range(4)}}
        yield config, [{"loss": 1.0}, {"loss": math.nan if config["lr"] > 10**-1.2 else random.random()}]


def constant_keys(keys):
    for _ in range(20):
        config = {"lr": random.random(), **{f"key_{k}": k for k in range(keys)}}
        yield config, [{"loss": config["lr"] + 1 / step} for step in range(1, 11)]


def own_metrics(trials):
    for trial in range(trials):
        names = ["loss", *(f"trial_{trial}/metric_{k}" for k in range(5))]
        yield {"lr": random.random()}, [{name: random.random() for name in names} for _ in range(10)]


def new_keys(results):
    yield {"lr": 0.1}, [{"loss": random.random(), f"key_{k}": random.random()} for k in range(results)]


IMPORTANCE, SUGGEST, REPORT = ("parameter_importance", ""), ("suggest_space", ""), ("report_results", "report.html")
EXPORTS = [("export_results", f"all.{ending}") for ending in ("csv", "xlsx", "parquet")]
SHAPES = [
    ("trials, 5% of them diverged", diverging, 500, [IMPORTANCE, SUGGEST, REPORT]),
    ("constant config keys", constant_keys, 500, [IMPORTANCE, SUGGEST, REPORT, EXPORTS[0]]),
    ("trials with five metrics of their own", own_metrics, 100, [REPORT, *EXPORTS]),
    ("results with a new key each", new_keys, 500, [REPORT, *EXPORTS]),
]


def write_trials(root, trials):
    for index, (config, results) in enumerate(trials):
        (directory := root / f"t{index:04d}").mkdir(parents=True)
        (directory / "params.json").write_text(json.dumps(config))
        lines = (json.dumps({"training_iteration": step, **row}) + "\n" for step, row in enumerate(results, 1))
        (directory / "result.json").write_text("".join(lines))
    return root


def awkward_sweeps():
    random.seed(0)
    for what, make, size, questions in SHAPES:
        print(f"From {scaled(size):,} to {10 * scaled(size):,} {what}:")
        with tempfile.TemporaryDirectory() as root:
            sweeps = [write_trials(Path(root, str(n)), make(n)) for n in (scaled(size), 10 * scaled(size))]
            for function, output in questions:
                small, large = (in_fresh_process(ANSWER, sweep, function, output)[1:] for sweep in sweeps)
                written = f", {small[2] / 1e6:.2f} to {large[2] / 1e6:.2f} MB of {output}" if output else ""
                print(
                    f"    {function}: {duration(small[1])} to {duration(large[1])},",
                    f"{small[0]:.0f} to {large[0]:.0f} MB of memory{written}",
                    flush=True,
                )


def log_and_export(sizes, directory):
    _, log_memory, log_seconds = in_fresh_process(PROGRAM, directory, *sizes)
    _, export_memory, export_seconds = in_fresh_process(EXPORT, directory)
    return log_seconds, log_memory, export_seconds, export_memory


def run():
    base = {"metrics": 100, "results": scaled(300), "trials": scaled(10)}
    cases = {"base": base, **{name: {**base, name: 10 * size} for name, size in base.items()}}

    def check(directories):
        for name, sizes in cases.items():
            with open(directories[name] / "all.csv") as table:
                shape = [next(table).count("metric_"), sum(1 for _ in table)]
            require_same(shape, [sizes["metrics"], sizes["results"] * sizes["trials"]], "table")

    medians = compare({name: partial(log_and_export, sizes.values()) for name, sizes in cases.items()}, check, rounds=5)
    start = medians.pop("base")
    print(
        f"Growth from {base}: logging {duration(start[0])}, {start[1]:.0f} MB;",
        f"export {duration(start[2])}, {start[3]:.0f} MB",
    )
    for name, grown in medians.items():
        ratios = grown / start
        print(
            "    10x the {}: logging {:.1f}x time, {:.1f}x memory; export {:.1f}x time, {:.1f}x memory".format(
                name, *ratios
            )
        )
    awkward_sweeps()
