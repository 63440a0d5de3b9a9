"""Lists and arrays as histograms, for the loggers and for `SummaryWriter`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.values import MAX_TEXT_ELEMENTS, count_elements
from tune_loggers.formats.events.encode import float32, tensor_shape, tensor_summary

Array = NDArray[Any]

_BUCKETS = 30
_MAX_ESTIMATED_BUCKETS = 100_000
_CHUNK = 2**20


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
        for chunk in self.finite_chunks():
            self.count += chunk.size
            self.low, self.high = min(self.low, float(chunk.min())), max(self.high, float(chunk.max()))

    def finite_chunks(self) -> Iterator[Array]:
        for array in self._arrays:
            flat = array.reshape(-1)
            for start in range(0, flat.size, _CHUNK):
                chunk = np.asarray(flat[start : start + _CHUNK], float)
                if (finite := chunk[np.isfinite(chunk)]).size:
                    yield finite

    def even_edges(self) -> Array:
        with np.errstate(all="ignore"):  # in halves, since the whole range can overflow
            edges = np.clip(2 * np.linspace(self.low / 2, self.high / 2, _BUCKETS + 1), self.low, self.high)
        edges[0], edges[-1] = self.low, self.high
        return np.asarray(edges)

    def counts(self, edges: Array) -> Array:
        """A bucket holds its left edge, and the last one its right edge too."""
        counts = np.zeros(len(edges) - 1, np.int64)
        for chunk in self.finite_chunks():
            counts += np.histogram(chunk, edges)[0]
        return counts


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
    """The edges that ``numpy.histogram`` makes of ``bins``, or even ones where the values defeat it."""
    given = np.histogram_bin_edges([0.0, 1.0], bins)  # What this raises is the call's fault, not the data's.
    if np.ndim(bins) or not numbers.count:
        return np.asarray(given, float)
    values = np.concatenate(list(numbers.finite_chunks()))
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
    with np.errstate(all="ignore"):
        total, squares = np.sum([(chunk.sum(), chunk.dot(chunk)) for chunk in numbers.finite_chunks()], axis=0)
    # Each bucket has only a right edge, so an empty one in front gives the first its left edge.
    buckets = {
        "bucket_limit": edges[filled[0] : filled[-1] + 2].tolist(),
        "bucket": [0, *counts[filled[0] : filled[-1] + 1].tolist()],
    }
    return {
        "min": numbers.low,
        "max": numbers.high,
        "num": numbers.count,
        "sum": total,
        "sum_squares": squares,
    } | buckets
