"""Where a run stood at each result: its step key, its iteration, and the result's number in the event files.

These travel in three fields that ``Event`` does not define, and that other readers therefore skip.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tune_loggers.core.names import STEP_KEYS
from tune_loggers.formats.events.encode import varint

AXIS_FIELD, ITERATION_FIELD, ROW_FIELD = 2000, 2001, 2002

_AXES = {key: varint(AXIS_FIELD << 3) + varint(index) for index, key in enumerate(STEP_KEYS)}
_BEFORE_ITERATION, _BEFORE_ROW = varint(ITERATION_FIELD << 3), varint(ROW_FIELD << 3)


class Position(NamedTuple):
    """Each is None where the event does not say."""

    step_key: str | None
    iteration: int | None
    row: int | None


def position_fields(step_key: str, iteration: int | None, row: int) -> bytes:
    fields = _AXES.get(step_key, b"") + _BEFORE_ROW + varint(row)
    return fields if iteration is None else fields + _BEFORE_ITERATION + varint(iteration)


def read_position(event: Any) -> Position:
    from google.protobuf.unknown_fields import UnknownFieldSet

    unknown: Any = UnknownFieldSet(event)
    fields = {field.field_number: field.data for field in unknown if type(field.data) is int}
    iteration = fields.get(ITERATION_FIELD)
    if iteration is not None and iteration >= 2**63:  # how protobuf spells a negative number
        iteration -= 2**64
    return Position(dict(enumerate(STEP_KEYS)).get(fields.get(AXIS_FIELD, -1)), iteration, fields.get(ROW_FIELD))
