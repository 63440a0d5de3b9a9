"""Lists, arrays and pictures as histograms, images and video, for the loggers and for `SummaryWriter`.

The axes of images are named N (batch), T (time), H (height), W (width) and C (channels).
"""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.devices import library_for
from tune_loggers.core.values import MAX_TEXT_ELEMENTS, Picture, count_elements, tensor_to_numpy
from tune_loggers.formats.events.encode import float32, tensor_shape, tensor_summary

Array = NDArray[Any]

_BUCKETS = 30
_MAX_ESTIMATED_BUCKETS = 100_000
_CHUNK = 2**20
_DEVICE_CHUNK = 2**23  # Counts up to 2**24 are exact in float32.
_CHANNELS = (3, 1, 4)  # likeliest first
_VIDEO_FPS = 20
_UNIT_SCALE_BELOW = 16  # Floats up to here are nearer, by ratio, to a white of 1 than of 255.
_OVERSHOOT = 0.05  # Resizing and rounding push pixels a little outside their range.


class Numbers:
    """The numbers of an array or a plain list, taken a chunk at a time so that they are never all copied.

    ``size`` counts all of them. ``count``, ``low`` and ``high`` are of the finite ones.
    """

    def __init__(self, value: Any) -> None:
        self._arrays = list(_arrays_in(value))
        self.size = sum(array.size for array in self._arrays)
        if self.size <= _CHUNK and len(self._arrays) > 1:  # Many small chunks would be slow.
            self._arrays = [np.concatenate([array.ravel() for array in self._arrays])]
        self.count, self.low, self.high = 0, math.inf, -math.inf
        #: The sum of the finite values, and the sum of their squares.
        self.sums = np.zeros(2)
        for chunk in self.finite_chunks():
            with np.errstate(all="ignore"):
                self.sums += (wide := chunk.astype(float, copy=False)).sum(), np.einsum("i,i", wide, wide)
            self.count += chunk.size
            self.low, self.high = min(self.low, float(chunk.min())), max(self.high, float(chunk.max()))

    def finite_chunks(self) -> Iterator[Array]:
        for array in self._arrays:
            flat = array.reshape(-1)
            for start in range(0, flat.size, _CHUNK):
                # float32 is sorted twice as fast, and is compared with the edges exactly all the same.
                chunk = np.asarray(flat[start : start + _CHUNK], flat.dtype if flat.dtype == np.float32 else float)
                is_finite = np.isfinite(chunk)
                if (finite := chunk if is_finite.all() else chunk[is_finite]).size:
                    yield finite

    def even_edges(self) -> Array:
        with np.errstate(all="ignore"):  # in halves, since the whole range can overflow
            edges = np.clip(2 * np.linspace(self.low / 2, self.high / 2, _BUCKETS + 1), self.low, self.high)
        edges[0], edges[-1] = self.low, self.high
        return np.asarray(edges)

    def counts(self, edges: Array) -> Array:
        """How many values each bucket has. A bucket includes its left edge, and the last one its right edge too."""
        counts = np.zeros(len(edges) - 1, np.int64)
        for chunk in self.finite_chunks():
            counts += np.histogram(chunk, edges)[0]
        return counts


class DeviceNumbers(Numbers):
    """The floats of a tensor, counted on its device a chunk at a time. Only the counts are copied to the host."""

    def __init__(self, tensor: Any) -> None:
        self._library = library = library_for(tensor)
        self._tensor, self.size = library.detached(tensor), math.prod(tensor.shape)
        self._dtype = "float64" if "float64" in str(tensor.dtype) else "float32"  # Many devices have no float64.
        module, reduce, rows = library.module, library.math, []
        for chunk in self._chunks():
            is_finite = reduce.isfinite(chunk)
            zeroed = module.where(is_finite, chunk, 0.0)
            row = [
                reduce.sum(library.cast(is_finite, self._dtype)),
                reduce.min(module.where(is_finite, chunk, math.inf)),
                reduce.max(module.where(is_finite, chunk, -math.inf)),
                reduce.sum(zeroed),
                reduce.sum(zeroed * zeroed),
            ]
            rows.append(module.stack(row))
        table = tensor_to_numpy(module.stack(rows)).astype(float) if rows else np.empty((0, 5))
        counts, lows, highs, sums, squares = table.T
        self.sums = np.array([sums.sum(), squares.sum()])
        self.count, self.low, self.high = int(counts.sum()), lows.min(initial=math.inf), highs.max(initial=-math.inf)

    def _chunks(self) -> Iterator[Any]:
        flat = self._library.module.reshape(self._tensor, (-1,))
        for start in range(0, self.size, _DEVICE_CHUNK):
            yield self._library.cast(flat[start : start + _DEVICE_CHUNK], self._dtype)

    def finite_chunks(self) -> Iterator[Array]:
        """The values copied to the host. Only the kinds of ``bins`` that numpy estimates from all values need that."""
        for chunk in map(tensor_to_numpy, self._chunks()):
            yield chunk[np.isfinite(chunk)].astype(float)

    def counts(self, edges: Array) -> Array:
        # Each edge becomes the first number of the tensor's dtype that is beyond it, so every value keeps its bucket.
        with np.errstate(over="ignore"):
            rounded = edges.astype(self._dtype)
            is_below = rounded < edges
            is_below[-1] = rounded[-1] <= edges[-1]  # The last bucket holds its right edge too.
            bounds = np.where(is_below, np.nextafter(rounded, np.array(np.inf, self._dtype)), rounded)
        tiny = np.finfo(self._dtype).tiny  # JAX and TensorFlow take anything smaller for zero.
        bounds[(bounds > 0) & (bounds < tiny)] = tiny
        library, counts = self._library, []
        for chunk in self._chunks():
            finite_or_above = library.module.where(library.math.isfinite(chunk), chunk, math.inf)
            buckets = library.module.searchsorted(library.place(bounds, chunk), finite_or_above, side="right")
            counts.append(library.math.bincount(buckets, minlength=len(edges) + 1))
        if not counts:
            return np.zeros(len(edges) - 1, np.int64)
        return np.asarray(tensor_to_numpy(library.module.stack(counts)).sum(axis=0, dtype=np.int64)[1:-1])


def _arrays_in(value: Any) -> Iterator[Array]:
    if not isinstance(value, list):
        yield value
    elif (array := _as_one_array(value)) is not None:
        yield array
    else:
        numbers = []
        for item in value:
            if isinstance(item, (list, np.ndarray)):
                yield from _arrays_in(item)
            elif isinstance(item, (int, float)):
                numbers.append(item if isinstance(item, float) else float32(item))
            elif item is not None:
                raise ValueError("it is a list of something other than numbers")
        yield np.array(numbers, float)


def _as_one_array(items: list[Any]) -> Array | None:
    """The quick way, for a rectangular list that is not too large to copy."""
    if count_elements(items) <= MAX_TEXT_ELEMENTS:
        with suppress(ValueError):
            if (array := np.array(items)).dtype.kind in "biuf":
                return array
    return None


def histogram_summary(tag: str, numbers: Numbers) -> bytes:
    """A histogram of the finite values, as ``tf.summary.histogram`` lays it out."""
    buckets = np.zeros((_BUCKETS, 3), "<f8")
    if numbers.count:
        edges = numbers.even_edges()
        buckets[:] = np.column_stack([edges[:-1], edges[1:], numbers.counts(edges)])
    shape = tensor_shape(*buckets.shape)
    return tensor_summary(tag, "histograms", dtype="DT_DOUBLE", tensor_shape=shape, tensor_content=buckets.tobytes())


def edges_for(numbers: Numbers, bins: Any) -> Array:
    """The edges that ``numpy.histogram`` makes of ``bins``, or even ones where it fails on these values."""
    given = np.histogram_bin_edges([0.0, 1.0], bins)  # What this raises is the call's fault, not the data's.
    if np.ndim(bins) or not numbers.count:
        return np.asarray(given, float)
    if isinstance(bins, str):
        values = np.concatenate(list(numbers.finite_chunks()), dtype=float)
    else:  # A number of buckets needs only the range.
        values = np.array([numbers.low, numbers.high])
    with np.errstate(all="ignore"):
        if bins in ("auto", "fd"):  # For one outlier, these would fill the memory with narrow buckets.
            width = 2 * np.ptp(np.percentile(values, [25, 75])) / np.cbrt(values.size)
            if width and numbers.high - numbers.low > width * _MAX_ESTIMATED_BUCKETS:
                return numbers.even_edges()
        try:
            edges = np.histogram_bin_edges(values, bins)
        except (ValueError, OverflowError, IndexError, MemoryError):
            return numbers.even_edges()
    return edges if np.isfinite(edges).all() else numbers.even_edges()


def histogram_fields(numbers: Numbers, edges: Array, max_bins: int | None) -> dict[str, Any] | None:
    """A ``HistogramProto``, as torch and tensorboardX lay it out. None if no value is within the edges."""
    counts = numbers.counts(edges)
    if max_bins is not None and len(counts) > max_bins:
        firsts = np.arange(0, len(counts), len(counts) // max_bins)
        counts, edges = np.add.reduceat(counts, firsts), np.append(edges[firsts], edges[-1])
    filled = np.flatnonzero(counts)
    if not filled.size:
        return None
    total, squares = numbers.sums.tolist()
    # Each bucket has only a right edge, so an empty one in front gives the first its left edge.
    limits = edges[filled[0] : filled[-1] + 2].tolist()
    buckets = [0, *counts[filled[0] : filled[-1] + 1].tolist()]
    statistics = {"min": numbers.low, "max": numbers.high, "num": numbers.count, "sum": total, "sum_squares": squares}
    return {**statistics, "bucket_limit": limits, "bucket": buckets}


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
    """The values to show as black and white: 0 and 1, or 0 and 255, if all nearly fit. Otherwise the extremes."""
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
