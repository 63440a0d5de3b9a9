"""Lists and arrays as histograms, images and video."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.formats.events.encode import float32, tensor_shape, tensor_summary

Array = NDArray[Any]

_BUCKETS = 30
_CHANNELS = (3, 1, 4)  # likeliest first
_VIDEO_FPS = 20


def classify(value: Any) -> tuple[str, Array] | None:
    """The plugin that shows a plain list or array, and the array for it. None if it is empty."""
    if isinstance(value, list):
        try:
            array = np.asarray(value)
        except ValueError:  # ragged
            array = np.empty(0, object)
        if array.dtype.kind not in "biuf":
            array = np.fromiter(_numbers_in(value), float)
        return ("histograms", array) if array.size else None
    if not value.size:
        return None
    if 3 <= value.ndim <= 5:
        for channels in _CHANNELS:
            if value.shape[-3] == channels:
                return "images", np.moveaxis(value, -3, -1)
            if value.shape[-1] == channels:
                return "images", value
    return "histograms", value


def _numbers_in(items: list[Any]) -> Iterator[float]:
    for item in items:
        if isinstance(item, list):
            yield from _numbers_in(item)
        elif isinstance(item, np.ndarray):
            yield from item.flat
        elif isinstance(item, (int, float)):
            yield item if isinstance(item, float) else float32(item)
        elif item is not None:
            raise ValueError("it is a list of something other than numbers")


def histogram_summary(tag: str, array: Array) -> bytes:
    """A histogram of the finite values, as ``tf.summary.histogram`` lays it out."""
    values = np.asarray(array, float).ravel()
    values = values[np.isfinite(values)]
    buckets = np.zeros((_BUCKETS, 3), "<f8")
    if values.size:
        with np.errstate(all="ignore"):
            low, high = values.min(), values.max()
            # In halves, since the whole range can overflow.
            edges = np.clip(2 * np.linspace(low / 2, high / 2, _BUCKETS + 1), low, high)
        counts = np.bincount(np.searchsorted(edges[1:-1], values, side="right"), minlength=_BUCKETS)
        buckets[:] = np.column_stack([edges[:-1], edges[1:], counts])
    shape = tensor_shape(*buckets.shape)
    return tensor_summary(tag, "histograms", dtype="DT_DOUBLE", tensor_shape=shape, tensor_content=buckets.tobytes())


def image_summary(tag: str, array: Array) -> bytes:
    """An image (HWC), a batch of them (NHWC) or a batch of videos (NTHWC). A batch is tiled."""
    if array.ndim == 5:
        encoded, height, width = encode_video(array, _VIDEO_FPS)
    else:
        pixels = _tile(_to_bytes(array if array.ndim == 4 else array[None]))
        encoded, (height, width) = _encode([pixels], "PNG"), pixels.shape[:2]
    strings = [b"%d" % width, b"%d" % height, encoded]
    return tensor_summary(tag, "images", dtype="DT_STRING", tensor_shape=tensor_shape(3), string_val=strings)


def encode_video(array: Array, fps: float) -> tuple[bytes, int, int]:
    """A batch of videos (NTHWC) as one GIF, with its height and width."""
    frames = [_tile(batch) for batch in _to_bytes(array).swapaxes(0, 1)]
    encoded = _encode(frames, "GIF", save_all=True, duration=1000 / fps, loop=0)
    return encoded, frames[0].shape[0], frames[0].shape[1]


def _to_bytes(array: Array) -> Array:
    """Pixels from 0 to 255: floats and flags up to 1 are scaled, and values out of range stretched."""
    if array.dtype == np.uint8:
        return array
    with np.errstate(all="ignore"):
        pixels = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
        low, high = pixels.min(), pixels.max()
        if low < 0 or high > 255:
            pixels = (pixels / 2 - low / 2) / ((high / 2 - low / 2) or 1) * 255
        elif high <= 1 and array.dtype.kind in "bf":
            pixels *= 255
        return np.asarray(np.rint(pixels), np.uint8)


def _tile(batch: Array) -> Array:
    count, height, width, channels = batch.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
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
