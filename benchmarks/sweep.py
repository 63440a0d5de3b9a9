"""A real sweep of quick trials that report PPO results, with loggers and without.

Logged and unlogged trials take turns within one sweep. Whole sweeps in turn would measure mostly
how the machine's speed drifts between them.
"""

import os
import tempfile
import time

import numpy as np
from ray import tune

from benchmarks import workloads
from benchmarks.measure import fit_quietly, require_same, scaled
from benchmarks.results import rays_callbacks
from tune_loggers import logger_callbacks, read_results


class EveryOtherTrial(tune.Callback):
    """Passes the odd trials on to the loggers, and notes when each trial starts."""

    def __init__(self, loggers):
        self.loggers = loggers
        self.starts = []

    def forward(self, hook, *arguments):
        for logger in self.loggers if len(self.starts) % 2 == 0 else ():
            getattr(logger, hook)(*arguments)

    def on_trial_start(self, iteration, trials, trial, **info):
        self.starts.append(time.perf_counter())
        self.forward("on_trial_start", iteration, trials, trial)

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.forward("on_trial_result", iteration, trials, trial, result)

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.forward("on_trial_complete", iteration, trials, trial)


def results_per_second(loggers, pairs, iterations):
    """The medians with and without loggers, and the median ratio of a logged trial to the one before it."""
    results = [{k: v for k, v in result.items() if k != "training_iteration"} for result in workloads.stored_ppo()]

    class Quick(tune.Trainable):
        def step(self):
            return results[self.iteration % len(results)]

        def reset_config(self, new_config):
            return True

    turns = EveryOtherTrial(loggers)
    with tempfile.TemporaryDirectory() as directory:
        run_config = tune.RunConfig(
            storage_path=directory,
            stop={"training_iteration": iterations},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[turns],
            verbose=0,
        )
        tune_config = tune.TuneConfig(num_samples=2 * pairs + 1, max_concurrent_trials=1, reuse_actors=True)
        fit_quietly(tune.Tuner(Quick, tune_config=tune_config, run_config=run_config))
        stored = list(read_results(directory)["env_runners/episode_return_mean"])
    expected = [results[n % len(results)]["env_runners"]["episode_return_mean"] for n in range(iterations)]
    require_same(stored, expected * pairs, "results")
    without, logged = (iterations / np.diff(turns.starts)).reshape(pairs, 2).T
    return np.median(logged), np.median(without), np.median(logged / without)


def run():
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    for name, loggers, pairs in [("ours", logger_callbacks(), 150), ("Ray's", rays_callbacks(), 6)]:
        logged, without, ratio = results_per_second(loggers, scaled(pairs), scaled(100))
        print(f"Sweep with {name}, results a second: {logged:.0f}; no loggers: {without:.0f}; {ratio:.0%}", flush=True)
    del os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"]
