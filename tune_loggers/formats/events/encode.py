"""Events as bytes: scalars, text, restart markers and the rows of the HParams table.

Serialised protobuf messages merge when concatenated. So protobuf serialises each tag once, around
a marker, and a result only fills in its floats.
"""

from __future__ import annotations

import math
import struct
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.struct_pb2 import Struct
from tensorboard.compat.proto import event_pb2, summary_pb2, types_pb2
from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from tune_loggers.core.config import HParam
from tune_loggers.core.names import AXIS_KEYS
from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.records import MAX_RECORD_BYTES, frame

#: The message of a restart that came with a new config, and so replays nothing.
CONFIG_CHANGED = "config changed"
HPARAMS_START_TAG = "_hparams_/session_start_info"
HPARAMS_END_TAG = "_hparams_/session_end_info"
_STATUSES = {True: api_pb2.STATUS_SUCCESS, False: api_pb2.STATUS_FAILURE, None: api_pb2.STATUS_UNKNOWN}

# How protobuf announces the first three fields of an Event.
WALL_TIME_FIELD, STEP_FIELD, SUMMARY_FIELD = b"\x09", b"\x10", b"\x2a"

_OLD_STYLE_PLUGINS = {"simple_value": "scalars", "histo": "histograms", "image": "images", "audio": "audio"}
_MARKER = b"\xfe\xff\xfe\x7e"  # a finite float32 that is not UTF-8, so no tag contains it
_FLOAT = struct.Struct("<f")
_BYTES = [bytes([value]) for value in range(256)]
_pack_time = struct.Struct("<cdc").pack


def varint(number: int) -> bytes:
    """A 64-bit integer as protobuf spells it: seven bits to a byte, with the eighth set in all but the last."""
    if 0 <= number < 2**7:
        return _BYTES[number]
    if 0 <= number < 2**14:  # most iterations and lengths, without another call
        return _BYTES[number & 0x7F | 0x80] + _BYTES[number >> 7]
    return _BYTES[number & 0x7F | 0x80] + varint(number % 2**64 >> 7)


# A result's event says where the run stood in three fields that Event does not define, and that other readers skip.
AXIS_FIELD, ITERATION_FIELD, ROW_FIELD = 2000, 2001, 2002

_BEFORE_ITERATION, _ROW_ALONE = varint(ITERATION_FIELD << 3), varint(ROW_FIELD << 3)
_BEFORE_ROW = {key: varint(AXIS_FIELD << 3) + varint(index) + _ROW_ALONE for index, key in enumerate(AXIS_KEYS)}


class EventPosition(NamedTuple):
    """A result's step key, iteration and row number. Each is None where the event does not say."""

    step_key: str | None
    iteration: int | None
    row: int | None


def position_fields(step_key: str, iteration: int | None, row: int) -> bytes:
    fields = _BEFORE_ROW.get(step_key, _ROW_ALONE) + varint(row)
    return fields if iteration is None else fields + _BEFORE_ITERATION + varint(iteration)


def read_position(event: Any) -> EventPosition:
    from google.protobuf.unknown_fields import UnknownFieldSet

    unknown: Any = UnknownFieldSet(event)
    fields = {field.field_number: field.data for field in unknown if type(field.data) is int}
    iteration = fields.get(ITERATION_FIELD)
    if iteration is not None and iteration >= 2**63:  # how protobuf spells a negative number
        iteration -= 2**64
    return EventPosition(dict(enumerate(AXIS_KEYS)).get(fields.get(AXIS_FIELD, -1)), iteration, fields.get(ROW_FIELD))


def summary_record(wall_time: float, step: int, summary: bytes, position: bytes = b"") -> bytes:
    """The record of ``Event(wall_time=..., step=..., summary=...)``, from a serialised summary."""
    if len(summary) > MAX_RECORD_BYTES - 64:
        raise ValueError("an event cannot exceed 2 GiB")
    opening = _pack_time(WALL_TIME_FIELD, wall_time, STEP_FIELD)
    return frame(b"".join((opening, varint(step), SUMMARY_FIELD, varint(len(summary)), summary, position)))


def event_record(**fields: Any) -> bytes:
    """The record of any other event."""
    return frame(event_pb2.Event(**fields).SerializeToString())


def restart_records(wall_time: float, step: int, message: str = "") -> bytes:
    """Tell TensorBoard to drop the points at ``step`` and beyond."""
    start = event_pb2.SessionLog(status=event_pb2.SessionLog.START, msg=message)
    # Twice, because the Python loader ignores the first START of a run.
    return 2 * event_record(wall_time=wall_time, step=step, session_log=start)


def float32(number: Any) -> float:
    """The number, or an infinity where it is beyond float32."""
    try:
        _FLOAT.pack(number)
    except (OverflowError, struct.error):
        return math.inf if number > 0 else -math.inf
    return float(number)


@lru_cache(maxsize=8192)
def around_scalar(tag: str, legacy: bool) -> tuple[bytes, bytes]:
    """The bytes before and after the float in a summary of one scalar."""
    summary = summary_pb2.Summary()
    value = summary.value.add(tag=tag)
    if legacy:
        (value.simple_value,) = _FLOAT.unpack(_MARKER)
    else:  # exactly what tf.summary.scalar writes
        value.metadata.plugin_data.plugin_name = "scalars"
        value.tensor.dtype = types_pb2.DT_FLOAT
        value.tensor.tensor_shape.SetInParent()
        value.tensor.tensor_content = _MARKER
    before, _, after = summary.SerializeToString().rpartition(_MARKER)
    return before, after


def scalar_summary(tag: str, number: Any, legacy: bool) -> bytes:
    return _FLOAT.pack(float32(number)).join(around_scalar(tag, legacy))


def tensor_summary(tag: str, plugin: str, content: bytes = b"", **tensor: Any) -> bytes:
    """A summary of one tensor, given as ``TensorProto`` fields, for one of TensorBoard's plugins."""
    metadata = {"plugin_data": {"plugin_name": plugin, "content": content}}
    summary = summary_pb2.Summary(value=[{"tag": tag, "metadata": metadata, "tensor": tensor}])
    return bytes(summary.SerializeToString())


def tensor_shape(*sizes: int) -> dict[str, Any]:
    return {"dim": [{"size": size} for size in sizes]}


def text_summary(tag: str, text: str, plugin: str = "text", content: bytes = b"") -> bytes:
    strings = [text.encode()]
    return tensor_summary(tag, plugin, content, dtype="DT_STRING", tensor_shape={}, string_val=strings)


def plugin_of(value: Any) -> str:
    """The plugin that shows a summary value; empty if only an earlier value of its tag says."""
    return str(_OLD_STYLE_PLUGINS.get(value.WhichOneof("value")) or value.metadata.plugin_data.plugin_name)


def own_tag(usual: str, plugin: str, plugins: dict[str, str], problems: Problems) -> str:
    """TensorBoard fails on a tag of mixed kinds, so a value of another kind than ``plugins`` has gets its own tag."""
    tag = usual
    while plugins.setdefault(tag, plugin) != plugin:
        tag = f"{tag} ({plugin})"
    if tag != usual:
        problems.report(f"{usual!r} changed its kind of value; TensorBoard shows these as {tag!r}.")
    return tag


def markdown_list(lines: Sequence[str]) -> str:
    """Several strings as one, since a text tensor with several elements breaks other readers."""
    return "\n".join("- " + line.replace("\n", "\n    ") for line in lines)


def hparams_start_record(hparams: Mapping[str, HParam]) -> bytes:
    """The run's row in the HParams table. With no group name, it is not merged with any other.

    No Experiment summary is written: TensorBoard would pick one run's, and hide all other columns.
    """
    (cells := Struct()).update(hparams)
    start = {"start_time_secs": time.time(), "hparams": dict(cells.fields)}
    return _hparams_record(HPARAMS_START_TAG, plugin_data_pb2.HParamsPluginData(session_start_info=start))


def hparams_end_record(succeeded: bool | None) -> bytes:
    """The run's status in the HParams table. None takes an earlier one back."""
    end = {"status": _STATUSES[succeeded], "end_time_secs": time.time()}
    return _hparams_record(HPARAMS_END_TAG, plugin_data_pb2.HParamsPluginData(session_end_info=end))


def read_hparams(value: Any) -> dict[str, HParam]:
    """The row in a summary value tagged `HPARAMS_START_TAG`."""
    cells = _plugin_data(value).session_start_info.hparams
    kinds = {name: cell.WhichOneof("kind") for name, cell in cells.items()}
    simple = ("bool_value", "number_value", "string_value")
    return {name: getattr(cells[name], kinds[name]) for name in sorted(cells) if kinds[name] in simple}


def read_succeeded(value: Any) -> bool | None:
    """The status in a summary value tagged `HPARAMS_END_TAG`."""
    status = _plugin_data(value).session_end_info.status
    return next((succeeded for succeeded, code in _STATUSES.items() if code == status), None)


def _plugin_data(value: Any) -> Any:
    return plugin_data_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)


def _hparams_record(tag: str, data: Any) -> bytes:
    content = data.SerializeToString()
    summary = tensor_summary(tag, "hparams", content, dtype="DT_FLOAT", tensor_shape=tensor_shape(0))
    return summary_record(time.time(), 0, summary)
