"""The records behind TensorBoard's HParams table, and curves for the hyperparameters that change.

No Experiment summary is written: TensorBoard would pick one run's, and hide all other columns.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

from tensorboard.plugins.hparams import api_pb2, plugin_data_pb2

from tune_loggers.core.config import AS_TEXT, HParam
from tune_loggers.formats.events.encode import summary_record, tensor_shape, tensor_summary

START_TAG = "_hparams_/session_start_info"
END_TAG = "_hparams_/session_end_info"

_STATUSES = {True: api_pb2.STATUS_SUCCESS, False: api_pb2.STATUS_FAILURE, None: api_pb2.STATUS_UNKNOWN}


def start_record(hparams: Mapping[str, HParam]) -> bytes:
    """The run's row. With no group name, it is not merged with any other."""
    data = plugin_data_pb2.HParamsPluginData(session_start_info={"start_time_secs": time.time()})
    for name, value in hparams.items():
        cell = data.session_start_info.hparams[name]
        if isinstance(value, bool):
            cell.bool_value = value
        elif isinstance(value, str):
            cell.string_value = value
        else:
            cell.number_value = value
    return _record(START_TAG, data)


def end_record(succeeded: bool | None) -> bytes:
    """None takes an earlier status back."""
    end = {"status": _STATUSES[succeeded], "end_time_secs": time.time()}
    return _record(END_TAG, plugin_data_pb2.HParamsPluginData(session_end_info=end))


def read_hparams(value: Any) -> dict[str, HParam]:
    """The row in a summary value tagged `START_TAG`."""
    cells = _plugin_data(value).session_start_info.hparams
    kinds = {name: cell.WhichOneof("kind") for name, cell in cells.items()}
    simple = ("bool_value", "number_value", "string_value")
    return {name: getattr(cells[name], kinds[name]) for name in sorted(cells) if kinds[name] in simple}


def read_succeeded(value: Any) -> bool | None:
    """The status in a summary value tagged `END_TAG`."""
    status = _plugin_data(value).session_end_info.status
    return next((succeeded for succeeded, code in _STATUSES.items() if code == status), None)


def _plugin_data(value: Any) -> Any:
    return plugin_data_pb2.HParamsPluginData.FromString(value.metadata.plugin_data.content)


def _record(tag: str, data: Any) -> bytes:
    content = data.SerializeToString()
    summary = tensor_summary(tag, "hparams", content, dtype="DT_FLOAT", tensor_shape=tensor_shape(0))
    return summary_record(time.time(), 0, summary)


class ConfigCurves:
    """Curves under ``config/`` for the numbers that change, as under PBT. The table keeps a run's first config."""

    def __init__(self, first: Mapping[str, Any], has_curve: Callable[[str], bool]) -> None:
        self._first = _numbers(first)
        # A number that did not fit its column is in the table as text.
        self._first_texts = {key.removesuffix(AS_TEXT): text for key, text in first.items() if isinstance(text, str)}
        self._curves = {key for key in self._first if has_curve(key)}
        self._unstarted: list[str] = []
        #: What to log with every result, since a rewind may purge any earlier point.
        self.latest: dict[str, float] = {}

    def update(self, cells: Mapping[str, Any]) -> None:
        numbers = _numbers(cells)
        changed = [
            key
            for key, value in numbers.items()
            if value != self._first.get(key) and str(cells[key]) != self._first_texts.get(key)
        ]
        self._unstarted += [key for key in changed if key not in self._curves and key in self._first]
        self._curves.update(changed)
        self.latest = {key: value for key, value in numbers.items() if key in self._curves}

    def take_beginnings(self) -> dict[str, float]:
        """The first values of the curves that begin now."""
        keys, self._unstarted = self._unstarted, []
        return {key: self._first[key] for key in keys}


def _numbers(cells: Mapping[str, Any]) -> dict[str, float]:
    # As floats, which is how the HParams record holds them. NaN would always look changed.
    return {key: float(v) for key, v in cells.items() if not isinstance(v, str) and v == v}  # noqa: PLR0124
