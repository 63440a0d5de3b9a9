"""A small sweep on a local Ray: fit a line by gradient descent, at four learning rates and three seeds.

Usage: python examples/sweep.py [DIRECTORY]
"""

import os
import shlex
import sys
from pathlib import Path

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps Ray on loopback
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import numpy as np
import ray
from ray import tune

from tune_loggers import Sweep, logger_callbacks


def train(config):
    rng = np.random.default_rng(config["seed"])
    truth, weights = np.linspace(-1, 1, 8), np.zeros(8)
    for iteration in range(1, 41):
        inputs = rng.normal(size=(32, 8))
        errors = inputs @ (weights - truth) + rng.normal(scale=0.3, size=32)
        weights = weights - config["lr"] * 2 * inputs.T @ errors / 32
        result = {"timesteps_total": 32 * iteration, "loss": np.mean(errors**2), "weights": weights}
        if iteration % 5 == 0:  # This key appears late, and still gets its column.
            result["eval"] = {"distance": np.linalg.norm(weights - truth)}
        tune.report(result)


if __name__ == "__main__":
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "runs").resolve()
    ray.init(address="local", include_dashboard=False)
    results = tune.Tuner(
        train,
        param_space={"lr": tune.grid_search([0.01, 0.03, 0.1, 0.3]), "seed": tune.grid_search([0, 1, 2])},
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=True),
        run_config=tune.RunConfig(storage_path=str(directory), callbacks=logger_callbacks(), verbose=0),
    ).fit()

    command, logs = Path(sys.executable).with_name("tune-loggers"), results.experiment_path
    # Not results.get_best_result(), which picks one lucky seed by its last value.
    sweep = Sweep(logs)
    print(f"\n{sweep.verdict}")
    print(f"The logs are in {logs}")
    print(f"View them:   {shlex.join([str(command), 'board', logs])}")
    print(f"Rank them:   {shlex.join([str(command), 'summary', logs])}")
    try:
        report = sweep.report(Path(logs, "report.html"))
        print(f"Open the report: {report.path}")
    except ImportError as error:  # It says what to install.
        print(error)
