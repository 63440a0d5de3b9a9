"""RLlib's PPO on CartPole, outside any Tuner. Needs `ray[rllib]` and torch.

Usage: python examples/rllib_ppo.py [DIRECTORY]
"""

import sys

from ray.rllib.algorithms.ppo import PPOConfig

from tune_loggers import attach, tf2_logger_creator_factory

if __name__ == "__main__":
    config = (
        PPOConfig()
        .environment("CartPole-v1")
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=500, num_epochs=4)
        .evaluation(evaluation_interval=2, evaluation_duration=2)
    )
    algorithm = config.build_algo()
    directory = sys.argv[1] if len(sys.argv) > 1 else "runs"
    # Frames and videos that a callback adds to the results go to a binary file, not into the CSV.
    attach(algorithm, tf2_logger_creator_factory("cartpole", directory, arrays="files"))
    for _ in range(4):
        algorithm.train()
    algorithm.stop()
    print(f"The logs are in {algorithm.logdir}")
