"""SummaryWriter beside torch's and tensorboardX's, and DistributedWriter beside an actor call per scalar."""

from functools import partial

import ray
import tensorboardX
from torch.utils import tensorboard as torch_tensorboard

from benchmarks.measure import Stopwatch, compare, report, require_same, scalars, scaled
from tune_loggers import DistributedWriter, SummaryWriter

TAGS = [f"train/metric_{index}" for index in range(10)]
WORKERS = scaled(4)


def per_scalar(writer_class, steps, directory):
    with Stopwatch() as watch:
        writer = writer_class(str(directory))
        for step in range(steps):
            for tag in TAGS:
                writer.add_scalar(tag, step / 7, step)
        writer.close()
    return watch.seconds / steps / len(TAGS)


def check_same(directories):
    first, *others = map(scalars, directories.values())
    for other in others:
        require_same(first, other, "scalars")


@ray.remote(num_cpus=0)
class Owner:
    """The usual way, at its best: our own fast writer behind it, and no waiting between calls."""

    def __init__(self, directory):
        self.writer = SummaryWriter(directory)

    def add_scalar(self, tag, value, step):
        self.writer.add_scalar(tag, value, step)

    def flush(self):
        self.writer.flush()


@ray.remote(num_cpus=0)
class Worker:
    def through_actor(self, owner, tag, steps):
        for step in range(steps):
            owner.add_scalar.remote(tag, step / 7, step)
        ray.get(owner.flush.remote())

    def through_writer(self, writer, tag, steps):
        for step in range(steps):
            writer.add_scalar(tag, step / 7, step)
        writer.flush()


def distributed(workers, steps, is_ours, directory):
    """Seconds per scalar, until all are written. Starting the processes is left out on both sides."""
    target = DistributedWriter(directory) if is_ours else Owner.remote(str(directory))
    methods = [worker.through_writer if is_ours else worker.through_actor for worker in workers]
    ray.get([method.remote(target, "warm_up", 1) for method in methods])
    with Stopwatch() as watch:
        ray.get([method.remote(target, f"worker_{index}", steps) for index, method in enumerate(methods)])
    if is_ours:
        target.close()
    return watch.seconds / steps / len(workers)


def run():
    classes = {
        "ours": SummaryWriter,
        "torch": torch_tensorboard.SummaryWriter,
        "tensorboardX": tensorboardX.SummaryWriter,
    }
    medians = compare({name: partial(per_scalar, cls, scaled(3000)) for name, cls in classes.items()}, check_same)
    for peer in ("torch", "tensorboardX"):
        report("SummaryWriter per scalar", peer, medians[peer], medians["ours"])

    workers = [Worker.remote() for _ in range(WORKERS)]
    sides = {name: partial(distributed, workers, scaled(4000), name == "ours") for name in ("ours", "actor")}
    medians = compare(sides, check_same, rounds=3)
    report(f"DistributedWriter per scalar, {WORKERS} workers", "an actor call each", medians["actor"], medians["ours"])
