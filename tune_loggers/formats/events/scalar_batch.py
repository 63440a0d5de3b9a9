"""Many events of one scalar each, encoded and checked together so that little Python code runs for each."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from functools import lru_cache
from operator import itemgetter

import numpy as np
from google_crc32c import value as crc32c

from tune_loggers.formats.events.encode import STEP_FIELD, SUMMARY_FIELD, WALL_TIME_FIELD, around_scalar, varint
from tune_loggers.formats.events.records import HEADER_SIZE, OVERHEAD, header, masked

_OPENING = np.dtype([("wall_time_field", "S1"), ("wall_time", "<f8"), ("step_field", "S1")])
_read_length = struct.Struct("<Q").unpack_from
_step_bytes = lru_cache(maxsize=1024)(varint)  # Many tags share each step.


def scalar_head(tag: str) -> bytes:
    """The bytes between the step and the float in an event of one ``simple_value``."""
    before, _ = around_scalar(tag, True)
    return SUMMARY_FIELD + varint(len(before) + 4) + before


def scalar_records(scalars: Sequence[tuple[bytes, float, int, float]]) -> bytes:
    """A record for each ``(scalar_head(tag), value, step, wall_time)``."""
    if not scalars:
        return b""
    # zip(*scalars) would make an iterator for each, and so keep the garbage collector busy.
    heads, values, steps, wall_times = (map(itemgetter(place), scalars) for place in range(4))
    openings = np.empty(len(scalars), _OPENING)
    openings["wall_time_field"], openings["step_field"] = WALL_TIME_FIELD, STEP_FIELD
    openings["wall_time"] = np.fromiter(wall_times, "<f8", len(scalars))
    with np.errstate(over="ignore"):
        floats = np.fromiter(values, "<f8", len(scalars)).astype("<f4")
    fields = zip(openings.view("V10").tolist(), map(_step_bytes, steps), heads, floats.view("V4").tolist(), strict=True)
    return _framed(list(map(b"".join, fields)))


def sound_records(data: bytes) -> tuple[list[bytes], int]:
    """The payloads of a file's whole records and where they end, or nothing if any of them is damaged."""
    payloads, end, size = [], 0, len(data)
    while end + OVERHEAD <= size and (next_end := end + OVERHEAD + _read_length(data, end)[0]) <= size:
        payloads.append(data[end + HEADER_SIZE : next_end - 4])
        end = next_end
    return (payloads, end) if data.startswith(_framed(payloads)) else ([], 0)


def _framed(payloads: list[bytes]) -> bytes:
    checksums = masked(np.fromiter(map(crc32c, payloads), "<u4", len(payloads))).view("V4").tolist()
    parts = [b""] * (3 * len(payloads))
    parts[0::3], parts[1::3], parts[2::3] = map(header, map(len, payloads)), payloads, checksums
    return b"".join(parts)
