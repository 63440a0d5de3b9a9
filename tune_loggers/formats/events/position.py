"""Where a run stood at each result, so that a logger that reopens it can tell a replay from a continuation.

It travels in two fields that ``Event`` does not define, and that other readers therefore skip.
"""

from __future__ import annotations

from typing import Any

from tune_loggers.core.names import STEP_KEYS
from tune_loggers.formats.events.encode import varint

_AXIS_FIELD, _ITERATION_FIELD = 2000, 2001

_AXES = {key: varint(_AXIS_FIELD << 3) + varint(index) for index, key in enumerate(STEP_KEYS)}
_BEFORE_ITERATION = varint(_ITERATION_FIELD << 3)


def position_fields(step_key: str, iteration: int | None) -> bytes:
    axis = _AXES.get(step_key, b"")
    return axis if iteration is None else axis + _BEFORE_ITERATION + varint(iteration)


def read_position(event: Any) -> tuple[str | None, int | None]:
    """The step key and the iteration, where the event has them."""
    from google.protobuf.unknown_fields import UnknownFieldSet

    unknown: Any = UnknownFieldSet(event)
    fields = {field.field_number: field.data for field in unknown if type(field.data) is int}
    return dict(enumerate(STEP_KEYS)).get(fields.get(_AXIS_FIELD, -1)), fields.get(_ITERATION_FIELD)
