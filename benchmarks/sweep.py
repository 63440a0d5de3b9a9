"""A real sweep of quick trials that report PPO results, beside the same sweep with no loggers."""

import os
import time
from functools import partial

from ray import tune

from benchmarks import workloads
from benchmarks.measure import compare, fit_quietly, require_same, scaled
from benchmarks.results import rays_callbacks
from tune_loggers import logger_callbacks, read_results

TRIALS = 8
RAYS_ITERATIONS = 10  # fewer, since each takes so long


class Clock(tune.Callback):
    """From the first result to the last, which leaves out only the start of the workers."""

    def __init__(self):
        self.times = []

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.times.append(time.perf_counter())


def results_per_second(make_callbacks, iterations, directory):
    results = [{k: v for k, v in result.items() if k != "training_iteration"} for result in workloads.stored_ppo()]

    class Quick(tune.Trainable):
        def step(self):
            return results[self.iteration % len(results)]

        def reset_config(self, new_config):
            return True

    clock = Clock()
    tuner = tune.Tuner(
        Quick,
        tune_config=tune.TuneConfig(num_samples=TRIALS, max_concurrent_trials=1, reuse_actors=True),
        run_config=tune.RunConfig(
            storage_path=str(directory),
            stop={"training_iteration": iterations},
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            callbacks=[*make_callbacks(), clock],
            verbose=0,
        ),
    )
    fit_quietly(tuner)
    return (len(clock.times) - 1) / (clock.times[-1] - clock.times[0])


def run():
    os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"] = "1"
    iterations = scaled(150)

    def check(directories):
        returns = {name: read_results(directories[name])["env_runners/episode_return_mean"] for name in ("ours", "ray")}
        expected = [result["env_runners"]["episode_return_mean"] for result in workloads.stored_ppo()]
        for name, count in [("ours", iterations), ("ray", RAYS_ITERATIONS)]:
            require_same(list(returns[name]), [expected[n % 5] for n in range(count)] * TRIALS, "results")

    medians = compare(
        {
            "ours": partial(results_per_second, logger_callbacks, iterations),
            "none": partial(results_per_second, list, iterations),
            "ray": partial(results_per_second, rays_callbacks, RAYS_ITERATIONS),
        },
        check,
        rounds=9,  # A sweep shares the cores with Ray's own processes, so it is the noisiest.
    )
    del os.environ["TUNE_DISABLE_AUTO_CALLBACK_LOGGERS"]
    ours, none, rays = medians["ours"], medians["none"], medians["ray"]
    print(
        f"Sweep, results a second: {ours:.0f}; no loggers: {none:.0f};",
        f"{ours / none:.0%} (Ray's loggers: {rays / none:.0%})",
    )
