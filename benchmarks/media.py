"""A result with a video, with arrays="files" beside arrays="inline", which spells it out."""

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


def videos(frames):
    """A game, whose sprite crosses a tiled background, and noise, which nothing can compress."""
    rng = np.random.default_rng(0)
    background = rng.integers(0, 256, (3, 12, 12), np.uint8).repeat(7, axis=1).repeat(7, axis=2)
    game = np.tile(background, (1, frames, 1, 1, 1))
    for step in range(frames):
        game[0, step, :, 40:48, step % 76 : step % 76 + 8] = rng.integers(0, 256, (3, 8, 8))
    noise = rng.integers(0, 256, game.shape, np.uint8)
    return {"uint8 game": game, "float32 game": game.astype(np.float32) / 255, "uint8 noise": noise}


def run():
    frames = scaled(100)
    for kind, video in videos(frames).items():
        sides = {arrays: partial(one_result, video, arrays) for arrays in ("files", "inline")}
        medians = compare(sides, check_same, rounds=3)
        (seconds, size), (inline_seconds, inline_size) = medians["files"], medians["inline"]
        work = f"{frames} frames of {kind} in files"
        report(work, "inline", inline_seconds, seconds)
        report(f"{work}, on disk", "inline", inline_size, size, lambda count: f"{count / 1e6:.2f} MB")
