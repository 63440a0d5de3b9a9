"""Alternate the contenders, take medians, and print ratios."""

import gc
import io
import math
import struct
import tempfile
import time
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

QUICK = False


def scaled(size):
    return max(size // 50, 2) if QUICK else size


def compare(contenders, check, rounds=5, summary=np.median):
    """Each contender's median, or other ``summary``. One takes an empty directory and returns its measurement.

    They run in turn, in an order that reverses each round, after a round of warming up. ``check``
    gets the directories of that first round by name, and raises unless they hold the same data.
    """
    samples = defaultdict(list)
    for round_ in range(1 if QUICK else rounds + 1):
        with tempfile.TemporaryDirectory() as root:
            directories = {name: Path(root, str(index)) for index, name in enumerate(contenders)}
            for name in reversed(contenders) if round_ % 2 else contenders:
                directories[name].mkdir()
                if not QUICK:  # With TensorFlow and torch loaded, it takes longer than a quick measurement.
                    gc.collect()
                samples[name].append(contenders[name](directories[name]))
            if round_ == 0:
                check(directories)
    return {name: summary(values[1:] or values, axis=0) for name, values in samples.items()}


def fit_quietly(tuner):
    with redirect_stdout(io.StringIO()):
        return tuner.fit()


class Stopwatch:
    def __enter__(self):
        self._started = time.perf_counter()
        return self

    def __exit__(self, *exception):
        self.seconds = time.perf_counter() - self._started


def duration(seconds):
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.1f} ms"
        if seconds >= 1e-3
        else f"{seconds * 1e6:.1f} µs"
    )


def report(work, peer, theirs, ours, unit=duration):
    print(f"{work}: {unit(ours)}; {peer}: {unit(theirs)}; {theirs / ours:.2f}x", flush=True)


def require_same(first, second, what):
    if not len(first) or first != second:
        raise SystemExit(f"The two sides did not write the same {what}.")


def bytes_on_disk(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())


def scalars(directory, prefix=""):
    """The sorted (tag, step, value) under a directory, but for NaN, which Ray drops. TensorFlow reads them."""
    import tensorflow as tf
    from tensorflow.core.util.event_pb2 import Event

    points = []
    for path in Path(directory).rglob("*tfevents*"):
        for batch in tf.data.TFRecordDataset(str(path)).batch(10_000).as_numpy_iterator():
            for event in map(Event.FromString, batch):
                for value in event.summary.value:
                    if value.HasField("simple_value"):
                        points.append((value.tag.removeprefix(prefix), event.step, value.simple_value))
                    elif value.metadata.plugin_data.plugin_name == "scalars":
                        points.append((value.tag, event.step, *struct.unpack("<f", value.tensor.tensor_content)))
    return sorted(point for point in points if not math.isnan(point[2]))
