"""How time and memory grow at ten times the metrics, results and trials, in logging and in export."""

from functools import partial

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
