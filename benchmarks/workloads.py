"""The results that are logged."""

import json
import pickle
import random
from functools import cache
from pathlib import Path

from benchmarks.measure import scaled

PPO_FILE = Path(__file__).parents[1] / "tests" / "data" / "ppo_cartpole_results.jsonl"


def nested_floats(metrics, count, kind=float):
    """Results of that many random floats, ten to a nested dict."""
    rng = random.Random(0)
    return [
        {
            "training_iteration": iteration,
            **{f"group_{g}": {f"metric_{m}": kind(rng.random()) for m in range(10)} for g in range(metrics // 10)},
        }
        for iteration in range(1, count + 1)
    ]


def stored_ppo():
    return [json.loads(line) for line in PPO_FILE.read_text().splitlines()]


@cache
def live_ppo():
    """Five results of real training: numpy scalars, and the whole config."""
    import tensorflow  # noqa: F401  RLlib turns eager mode off if it is the first to import it.
    from ray.rllib.algorithms.ppo import PPOConfig

    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).evaluation(evaluation_interval=2)
    algorithm = config.training(train_batch_size_per_learner=256, num_epochs=1).build_algo()
    results = [algorithm.train() for _ in range(scaled(5))]
    algorithm.stop()
    return results


def in_rotation(results, count):
    """Each is a fresh copy, as when it arrives from a worker."""
    import cloudpickle

    pickles = [cloudpickle.dumps(result) for result in results]
    return [
        {**pickle.loads(pickles[n % len(pickles)]), "training_iteration": n + 1, "iterations_since_restore": n + 1}
        for n in range(count)
    ]
