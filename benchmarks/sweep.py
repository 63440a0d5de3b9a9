"""A real sweep of quick trials that report PPO results, with loggers and without.

Logged and unlogged trials take turns within one sweep. Whole sweeps in turn would measure mostly
how the machine's speed drifts between them. A trial's last upload runs during the next trial, so
the first trial of each turn is not counted.
"""

import os
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partialmethod
from subprocess import PIPE, Popen

import numpy as np
from ray import tune

from benchmarks import workloads
from benchmarks.measure import Stopwatch, compare, duration, fit_quietly, require_same, scaled
from benchmarks.results import rays_callbacks
from tune_loggers import logger_callbacks, read_results
from tune_loggers.core.machine import Sampler

TURN = 3  # trials


class InTurns(tune.Callback):
    """Passes the trials of every second turn on to the loggers, and notes when each trial starts."""

    def __init__(self, loggers):
        self.loggers = loggers
        self.starts = []

    def setup(self, **info):
        for logger in self.loggers:
            logger.setup(**info)

    def on_trial_start(self, **info):
        self.starts.append(time.perf_counter())
        self.forward("on_trial_start", **info)

    def on_experiment_end(self, **info):
        for logger in self.loggers:
            logger.on_experiment_end(**info)

    def forward(self, hook, **info):
        for logger in self.loggers if (len(self.starts) - 1) // TURN % 2 else ():
            getattr(logger, hook)(**info)

    on_step_begin = partialmethod(forward, "on_step_begin")
    on_step_end = partialmethod(forward, "on_step_end")
    on_trial_result = partialmethod(forward, "on_trial_result")
    on_trial_complete = partialmethod(forward, "on_trial_complete")


def results_per_second(loggers, pairs, iterations):
    """The medians with and without loggers, and the median ratio of a logged turn to the one before it."""
    results = [{k: v for k, v in result.items() if k != "training_iteration"} for result in workloads.stored_ppo()]

    class Quick(tune.Trainable):
        def step(self):
            return results[self.iteration % len(results)]

        def reset_config(self, new_config):
            return True

    turns = InTurns(loggers)
    with tempfile.TemporaryDirectory() as directory:
        run_config = tune.RunConfig(
            storage_path=directory,
            stop={"training_iteration": iterations},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[turns],
            verbose=0,
        )
        tune_config = tune.TuneConfig(num_samples=2 * TURN * pairs + 1, max_concurrent_trials=1, reuse_actors=True)
        fit_quietly(tune.Tuner(Quick, tune_config=tune_config, run_config=run_config))
        stored = list(read_results(directory)["env_runners/episode_return_mean"])
    expected = [results[n % len(results)]["env_runners"]["episode_return_mean"] for n in range(iterations)]
    require_same(stored, expected * TURN * pairs, "results")
    without, logged = iterations / np.diff(turns.starts).reshape(pairs, 2, TURN)[:, :, 1:].mean(axis=2).T
    return np.median(logged), np.median(without), np.median(logged / without)


def sampling():
    """What a round of samples costs a node, for 8 trials of 1 GB with two children each."""
    script = "import os, sys; data = b'x' * %d; os.fork() and os.fork() and print(flush=True); sys.stdin.read()"
    command, sampler = [sys.executable, "-c", script % scaled(2**30)], Sampler()
    with ExitStack() as stack:
        trials = [stack.enter_context(Popen(command, stdin=PIPE, stdout=PIPE)) for _ in range(8)]
        pids = [trial.pid for trial in trials if trial.stdout.readline()]

        def sample(_):
            with Stopwatch() as watch:
                require_same(list(sampler.sample(pids)), pids, "samples")
            return watch.seconds

        seconds = compare({"ours": sample}, lambda _: None)["ours"]
    print(f"A round of samples of 8 trials: {duration(seconds)}; {seconds / 10:.1%} of one core", flush=True)


def run():
    sampling()
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    for name, loggers, pairs in [("ours", logger_callbacks(), 60), ("Ray's", rays_callbacks(), 3)]:
        logged, without, ratio = results_per_second(loggers, scaled(pairs), scaled(100))
        print(f"Sweep with {name}, results a second: {logged:.0f}; no loggers: {without:.0f}; {ratio:.0%}", flush=True)
    del os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"]
