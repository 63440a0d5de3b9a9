"""A result with a video, with arrays="files" beside the default, which spells it out."""

import json
from functools import partial

import numpy as np

from benchmarks.measure import Stopwatch, bytes_on_disk, compare, report, require_same, scaled
from tune_loggers import CSVLogger, JsonLogger, TensorReader, UnifiedLogger


def one_result(video, arrays, directory):
    """Seconds and bytes. TensorBoard's picture is the same on both sides, and is left out."""
    with UnifiedLogger({}, directory, loggers=[CSVLogger, JsonLogger], arrays=arrays) as logger, Stopwatch() as watch:
        logger.on_result({"return": 21.0, "video": video})
    return watch.seconds, bytes_on_disk(directory)


def check_same(directories):
    logged = {name: json.loads((path / "result.json").read_text())["video"] for name, path in directories.items()}
    require_same(logged["inline"], TensorReader(directories["files"]).load(logged["files"]).tolist(), "video")


def run():
    frames = scaled(100)
    pixels = np.random.default_rng(0).integers(0, 256, (1, frames, 3, 84, 84), np.uint8)
    for video in (pixels, pixels.astype(np.float32) / 255):
        sides = {arrays: partial(one_result, video, arrays) for arrays in ("files", "inline")}
        medians = compare(sides, check_same, rounds=3)
        (seconds, size), (inline_seconds, inline_size) = medians["files"], medians["inline"]
        work = f"A video of {frames} {video.dtype} frames in files"
        report(work, "inline", inline_seconds, seconds)
        report(f"{work}, on disk", "inline", inline_size, size, lambda count: f"{count / 1e6:.1f} MB")
