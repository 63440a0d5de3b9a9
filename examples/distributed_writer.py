"""Ray tasks that write to one event file.

Usage: python examples/distributed_writer.py [DIRECTORY]
"""

import math
import sys
from pathlib import Path

import ray

from tune_loggers import DistributedWriter


@ray.remote
def roll_out(writer, index):
    writer = writer.with_prefix(f"worker_{index}")  # Workers that share a tag overwrite each other.
    for step in range(1000):
        writer.add_scalar("reward", math.tanh(step / (200 + 100 * index)), step)


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    with DistributedWriter(Path(sys.argv[1] if len(sys.argv) > 1 else "runs", "distributed")) as writer:
        ray.get([roll_out.remote(writer, index) for index in range(2)])
    print(f"The logs are in {writer.logdir}")
