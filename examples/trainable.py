"""A Trainable with a logger creator, outside any Tuner.

Usage: python examples/trainable.py [DIRECTORY]
"""

import sys

import tune_loggers


class Descent(tune_loggers.Trainable):
    def setup(self, config):
        self.x = 5.0

    def step(self):
        self.x -= self.config["lr"] * 2 * self.x
        return {"timesteps_this_iter": 100, "loss": self.x**2, "state": {"x": self.x}}


if __name__ == "__main__":
    creator = tune_loggers.tf2_logger_creator_factory("descent", sys.argv[1] if len(sys.argv) > 1 else "runs")
    trainable = Descent({"lr": 0.1}, logger_creator=creator)
    for _ in range(20):
        trainable.train()
    trainable.stop()
    print(f"The logs are in {trainable.logdir}")
