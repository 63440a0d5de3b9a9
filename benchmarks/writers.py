"""SummaryWriter beside torch's and tensorboardX's, and DistributedWriter beside an actor call per scalar."""

from functools import partial

import ray
import tensorboardX
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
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


def training_loop(writer_class, log, device, directory):
    """Seconds per step. On a GPU a step is about 5 ms of matrix products, and on the CPU there are only the scalars."""
    size = 8192 if device == "cuda" else 17
    weights = torch.full((size, size), 1 / size, device=device, dtype=torch.bfloat16)
    with writer_class(str(directory)) as writer, Stopwatch() as watch:
        for step in range(steps := scaled(1000)):
            product = weights @ weights @ weights @ weights
            for index, value in enumerate(product[0, :17].float()):
                log(writer, f"metric_{index}", value, step)
        writer.flush()
        product.sum().item()  # Waits for the device.
    return watch.seconds / steps


def histogram(writer_class, weights, directory):
    with writer_class(str(directory)) as writer, Stopwatch() as watch:
        writer.add_histogram("weights", weights, 0)
    return watch.seconds


def check_same_buckets(directories):
    def buckets(directory):
        (event,) = EventAccumulator(str(directory)).Reload().Histograms("weights")
        return [pair for pair in zip(event.histogram_value.bucket_limit, event.histogram_value.bucket) if pair[1]]  # noqa: B905

    require_same(*map(buckets, directories.values()), "buckets")


def tensors():
    """On a GPU if there is one."""
    device, theirs = "cuda" if torch.cuda.is_available() else "cpu", torch_tensorboard.SummaryWriter

    def with_item(writer, tag, value, step):
        writer.add_scalar(tag, value.item(), step)

    loops = {
        "ours": (SummaryWriter, SummaryWriter.add_scalar),
        "torch": (theirs, theirs.add_scalar),
        "item()": (SummaryWriter, with_item),
        "no logging": (SummaryWriter, lambda *_: None),
    }

    def check(directories):
        check_same({name: path for name, path in directories.items() if name != "no logging"})

    medians = compare({name: partial(training_loop, *how, device) for name, how in loops.items()}, check)
    for peer in ("torch", "item()", "no logging"):
        report(f"A step with 17 scalars on the {device}", peer, medians[peer], medians["ours"])
    weights = torch.randn(scaled(50_000_000), device=device)
    sides = {"ours": partial(histogram, SummaryWriter, weights), "torch": partial(histogram, theirs, weights)}
    medians = compare(sides, check_same_buckets, rounds=3)
    report(f"A histogram of {len(weights):,} weights on the {device}", "torch", medians["torch"], medians["ours"])


def run():
    tensors()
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
