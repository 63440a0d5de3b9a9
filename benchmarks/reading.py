"""read_results beside tbparse and Ray's ExperimentAnalysis."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tbparse
from ray import tune
from torch.utils.tensorboard import SummaryWriter

from benchmarks import workloads
from benchmarks.measure import Stopwatch, compare, fit_quietly, report, scaled
from tune_loggers import logger_callbacks, read_results


def compare_readers(work, peer, ours, theirs, as_frame):
    """Both read the same files, and every number that the peer finds must be in our table."""
    frames = {}

    def timed(name, read):
        def contender(_):
            with Stopwatch() as watch:
                frames[name] = read()
            return watch.seconds

        return contender

    def check(_):
        expected = as_frame(frames["peer"]).select_dtypes("number")
        if expected.empty:
            raise SystemExit(f"{peer} read nothing.")
        np.testing.assert_array_equal(frames["ours"][expected.columns].astype(float), expected.astype(float))

    medians = compare({"ours": timed("ours", ours), "peer": timed("peer", theirs)}, check, rounds=3)
    report(work, peer, medians["peer"], medians["ours"])


def events(root):
    for run_ in range(4):
        with SummaryWriter(root / f"run_{run_}") as writer:
            for step in range(scaled(2500)):
                for index in range(10):
                    writer.add_scalar(f"metric_{index}", run_ + step / (index + 1), step)
    compare_readers(
        "read_results, 100,000 scalars that torch wrote",
        "tbparse",
        lambda: read_results(root),
        lambda: tbparse.SummaryReader(str(root), extra_columns={"dir_name"}).scalars,
        lambda long: long.pivot(index=["dir_name", "step"], columns="tag", values="value"),
    )


def sweep(root):
    results = workloads.in_rotation(workloads.stored_ppo(), scaled(300))

    def train(config):
        for result in results:
            tune.report(result)

    tuner = tune.Tuner(
        train,
        param_space={"n": tune.grid_search(list(range(scaled(20))))},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(root), callbacks=logger_callbacks(), verbose=0),
    )
    path = fit_quietly(tuner).experiment_path
    compare_readers(
        "read_results, 20 trials of 300 PPO results",
        "ExperimentAnalysis",
        lambda: read_results(path),
        lambda: tune.ExperimentAnalysis(path).trial_dataframes,
        lambda frames: pd.concat(frames[trial_id] for trial_id in sorted(frames)),
    )


def run():
    for benchmark in (events, sweep):
        with tempfile.TemporaryDirectory() as root:
            benchmark(Path(root))
