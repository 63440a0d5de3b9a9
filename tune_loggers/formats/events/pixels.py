"""Arrays, pictures and lists of frames as images and video, for the loggers and for `SummaryWriter`.

Axes are named N (batch), T (time), H (height), W (width) and C (channels).
"""

from __future__ import annotations

import io
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.pictures import Picture
from tune_loggers.formats.events.encode import tensor_shape, tensor_summary

Array = NDArray[Any]

_CHANNELS = (3, 1, 4)  # likeliest first
_VIDEO_FPS = 20
_UNIT_SCALE_BELOW = 16  # Floats up to here are nearer, by ratio, to a white of 1 than of 255.
_OVERSHOOT = 0.05  # Resizing and rounding push pixels a little outside their range.


def as_images(value: Any) -> Array | None:
    """A plain value with the axes HWC, NHWC or NTHWC, or None if it does not look like images."""
    if type(value) is Picture:
        return np.asarray(value.pixels)
    if type(value) is list:
        return _as_video(value)
    if isinstance(value, np.ndarray) and value.size and 3 <= value.ndim <= 5:
        for channels in _CHANNELS:
            if value.shape[-3] == channels:
                return np.moveaxis(value, -3, -1)
            if value.shape[-1] == channels:
                return value
    return None


def _as_video(items: list[Any]) -> Array | None:
    frames: list[Array] = []
    for item in items:
        frame = None if type(item) is list else as_images(item)
        if frame is None or frame.ndim != 3:
            return None
        if frames and frame.shape != frames[0].shape:
            if type(item) is Picture:
                raise ValueError("the frames of a video must have the same size and channels")
            return None
        frames.append(frame)
    if len({frame.dtype for frame in frames}) > 1:  # Each has its own scale.
        frames = list(map(to_pixels, frames))
    return np.stack(frames)[None] if frames else None


def to_pixels(array: Array) -> Array:
    """Any numbers as bytes from 0 to 255, in the same order of brightness. NaN is black."""
    if array.dtype == np.uint8:
        return array
    with np.errstate(all="ignore"):
        values = array.astype(np.result_type(array.dtype, np.float32))
        black, white = _black_and_white(values, is_float=array.dtype.kind == "f")
        values /= 2  # in halves, since the whole range can overflow
        values -= black / 2
        values /= (white / 2 - black / 2) or 1
        values *= 255
        return np.asarray(np.rint(np.nan_to_num(values, copy=False).clip(0, 255)), np.uint8)


def _black_and_white(values: Array, is_float: bool) -> tuple[float, float]:
    """From 0 to 1 or from 0 to 255 if the values nearly fit in there, or else their own range."""
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    has_unit_scale = high < _UNIT_SCALE_BELOW if is_float else high <= 1
    white = 1 if has_unit_scale else 255
    if low < -_OVERSHOOT * min(white, high) or high > 255 * (1 + _OVERSHOOT):
        return (low, high) if low < high else (min(low, 0), max(high, 0))
    return min(low, 0), max(high, white)


def image_summary(tag: str, images: Array) -> bytes:
    """The summary of what `as_images` returns. A batch is tiled."""
    if images.ndim == 5:
        encoded, height, width = encode_video(images, _VIDEO_FPS)
    else:
        pixels = tile(to_pixels(images if images.ndim == 4 else images[None]))
        encoded, (height, width) = encode_png(pixels), pixels.shape[:2]
    strings = [b"%d" % width, b"%d" % height, encoded]
    return tensor_summary(tag, "images", dtype="DT_STRING", tensor_shape=tensor_shape(3), string_val=strings)


def encode_png(pixels: Array) -> bytes:
    return _encode([pixels], "PNG")


def encode_video(videos: Array, fps: float) -> tuple[bytes, int, int]:
    """A batch of videos (NTHWC) as one GIF, with its height and width."""
    frames = [tile(batch) for batch in to_pixels(videos).swapaxes(0, 1)]
    encoded = _encode(frames, "GIF", save_all=True, duration=1000 / fps, loop=0)
    return encoded, frames[0].shape[0], frames[0].shape[1]


def tile(batch: Array, is_square: bool = False) -> Array:
    """A batch of pixels (NHWC) as one image, row by row. ``is_square`` adds empty rows to match the columns."""
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = columns if is_square else math.ceil(count / columns)
    cells = np.zeros((rows * columns, height, width, channels), np.uint8)
    cells[:count] = batch
    grid = cells.reshape(rows, columns, height, width, channels).swapaxes(1, 2)
    return grid.reshape(rows * height, columns * width, channels)


def _encode(frames: list[Array], file_format: str, **settings: Any) -> bytes:
    from PIL import Image

    first, *rest = (Image.fromarray(frame[..., 0] if frame.shape[-1] == 1 else frame) for frame in frames)
    encoded = io.BytesIO()
    first.save(encoded, file_format, append_images=rest, **settings)
    return encoded.getvalue()
