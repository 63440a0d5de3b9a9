"""read_results beside Polars, tbparse and Ray's ExperimentAnalysis.

A large sweep is made of hard links to a few distinct trials, so both sides read from the page cache.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import tbparse
from ray import tune
from torch.utils.tensorboard import SummaryWriter

from benchmarks import workloads
from benchmarks.measure import Stopwatch, compare, fit_quietly, report, scaled
from tune_loggers import CSVLogger, JsonLogger, TF2Logger, UnifiedLogger, logger_callbacks, read_results, to_tf_values
from tune_loggers.reading.reader import Reader

METRIC = "group_5/metric_5"
DISTINCT_TRIALS = 4

# Linux keeps a parent's peak in ru_maxrss across exec, and starts VmHWM afresh.
PEAK_MEMORY = """
import resource, sys, pathlib, tune_loggers
rows = tune_loggers.read_results(sys.argv[1], include="loss")["loss"].count()
status = pathlib.Path("/proc/self/status")
if status.exists():
    print(rows, int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024)
else:
    print(rows, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


def compare_readers(work, peer, ours, theirs, as_frame, rounds=3):
    """Every number that the peer finds must be in our table."""
    frames = {}

    def timed(name, read):
        def contender(_):
            frames.pop(name, None)
            with Stopwatch() as watch:
                frames[name] = read()
            return watch.seconds

        return contender

    def check(_):
        expected = as_frame(frames["peer"]).select_dtypes("number")
        if expected.empty:
            raise SystemExit(f"{peer} read nothing.")
        np.testing.assert_array_equal(frames["ours"][expected.columns].astype(float), expected.astype(float))

    medians = compare({"ours": timed("ours", ours), "peer": timed("peer", theirs)}, check, rounds=rounds)
    report(work, peer, medians["peer"], medians["ours"])


def log(directory, results, loggers=(CSVLogger, JsonLogger, TF2Logger), **config):
    with UnifiedLogger(config, directory, loggers=loggers) as logger:
        for result in results:
            logger.on_result(result)
    return directory


def linked_sweep(root, trials, results, is_killed=False, **options):
    for index in range(trials):
        directory = root / f"trial_{index:04d}"
        if index < DISTINCT_TRIALS:
            log(directory, ({**result, "seed": index} for result in results), lr=0.1, seed=index, **options)
            if is_killed:  # Its record then lacks the last entry.
                record = directory / "run.jsonl"
                record.write_bytes(b"".join(record.read_bytes().splitlines(keepends=True)[:-1]))
        else:
            shutil.copytree(root / f"trial_{index % DISTINCT_TRIALS:04d}", directory, copy_function=os.link)
    return root


def hundred_metrics():
    return workloads.nested_floats(100, scaled(1000))


def scan(root):
    """Polars is given the CSV, which it reads faster than the JSON."""
    return pl.scan_csv(sorted(root.glob("*/progress.csv")))


def flat(frame):
    return pd.DataFrame({name: frame[name].to_numpy() for name in frame.columns if name.startswith("group")})


def one_metric(root):
    for trials, state in ((scaled(100), "killed"), (scaled(100), "closed"), (scaled(1000), "closed")):
        path = linked_sweep(Path(tempfile.mkdtemp(dir=root)), trials, hundred_metrics(), is_killed=state == "killed")
        compare_readers(
            f"read_results, one metric of {trials:,} {state} trials",
            "Polars",
            lambda path=path: read_results(path, include=METRIC),
            lambda path=path: scan(path).select(METRIC).collect(),
            lambda frame: pd.DataFrame({METRIC: frame[METRIC].to_numpy()}),
            rounds=9 if trials <= 100 else 3,
        )
    plain = (path / "trial_0000" / "progress.csv").read_text().splitlines()
    quoted = [f"{plain[0]},note", *(f'{line},"a, b"' for line in plain[1:])]
    for kind, lines in (("", plain), (", with a quoted cell in each row", quoted)):
        tools = Path(tempfile.mkdtemp(dir=root))
        (original := tools / "original").write_text("\n".join([*lines, ""]))
        for index in range(scaled(100)):
            (tools / f"trial_{index:04d}").mkdir()
            os.link(original, tools / f"trial_{index:04d}" / "progress.csv")
        compare_readers(
            f"read_results, one metric of 100 CSV files without a run record{kind}",
            "Polars",
            lambda tools=tools: read_results(tools, include=METRIC),
            lambda tools=tools: scan(tools).select(METRIC).collect(),
            lambda frame: pd.DataFrame({METRIC: frame[METRIC].to_numpy()}),
            rounds=9,
        )
    reader = Reader(path, columns=METRIC.__eq__)
    with Stopwatch() as first:
        trials = reader.refresh()
    with Stopwatch() as again:
        if not all(old is new for old, new in zip(trials, reader.refresh(), strict=True)):
            raise SystemExit("A refresh read unchanged trials again.")
    report(f"A refresh of {len(trials):,} unchanged trials", "the first read", first.seconds, again.seconds)


def all_metrics(root):
    results = hundred_metrics()
    plain = linked_sweep(root / "plain", scaled(100), results)
    compare_readers(
        "read_results, all metrics of 100 trials",
        "Polars",
        lambda: read_results(plain),
        lambda: scan(plain).collect(),
        flat,
    )
    extras = [
        {**result, "sizes": [n / 8, 0.5, 2], "day": f"2024-01-{n % 28 + 1:02d}"} for n, result in enumerate(results)
    ]
    with_extras = linked_sweep(root / "extras", scaled(100), extras)
    compare_readers(
        "The same, with a list and a date in each row",
        "without them",
        lambda: read_results(with_extras),
        lambda: read_results(plain),
        lambda frame: frame,
    )


def our_events(root):
    linked_sweep(root, 2, hundred_metrics(), loggers=[TF2Logger])
    beside_tbparse("read_results, 200,000 scalars that we wrote", root, "tensors")


def torch_events(root):
    for run_ in range(2):
        with SummaryWriter(root / f"run_{run_}") as writer:
            for result in hundred_metrics():
                for tag, value in to_tf_values(result)[1:]:
                    writer.add_scalar(tag, value, result["training_iteration"])
    beside_tbparse("read_results, 200,000 scalars that torch wrote", root, "scalars")


def beside_tbparse(work, root, kind):
    def wide(long):
        long = long[~long["tag"].str.startswith("_hparams_")].astype({"value": float})
        return long.pivot(index=["dir_name", "step"], columns="tag", values="value")

    compare_readers(
        work,
        "tbparse",
        lambda: read_results(root),
        lambda: getattr(tbparse.SummaryReader(str(root), extra_columns={"dir_name"}, event_types={kind}), kind),
        wide,
        rounds=1,
    )


def sweep(root):
    results = workloads.in_rotation(workloads.stored_ppo(), scaled(1000))

    def train(config):
        for result in results:
            tune.report(result)

    tuner = tune.Tuner(
        train,
        param_space={"n": tune.grid_search(list(range(scaled(4))))},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(root), callbacks=logger_callbacks(), verbose=0),
    )
    path = fit_quietly(tuner).experiment_path
    compare_readers(
        "read_results, 4 trials of 1,000 PPO results",
        "ExperimentAnalysis",
        lambda: read_results(path),
        lambda: tune.ExperimentAnalysis(path).trial_dataframes,
        lambda frames: pd.concat(frames[trial_id] for trial_id in sorted(frames)),
    )


def images(root):
    image = np.random.default_rng(0).random((3, 224, 224), np.float32)
    for rows in (scaled(30), scaled(150)):
        directory = root / str(rows)
        with UnifiedLogger({}, directory, loggers=(CSVLogger, JsonLogger), arrays="inline") as logger:
            for _ in range(rows):
                logger.on_result({"loss": 0.5, "image": image})
        for name in ("progress.csv", "result.json"):
            path = directory / name
            count, peak = map(int, subprocess.check_output([sys.executable, "-c", PEAK_MEMORY, path]).split())
            if count != rows:
                raise SystemExit(f"{name} gave {count} of {rows} rows.")
            size = path.stat().st_size
            print(f"One metric beside {rows} images, {size / 1e6:.0f} MB of {name}: {peak / 1e6:.0f} MB at the peak")


def run():
    for benchmark in (one_metric, all_metrics, sweep, our_events, torch_events, images):
        with tempfile.TemporaryDirectory() as root:
            benchmark(Path(root))
