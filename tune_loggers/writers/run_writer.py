"""What tensorboardX's methods need here: a stand-in for its ``FileWriter``, and the forms of their arguments."""

from __future__ import annotations

import math
import numbers
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from tensorboardX import FileWriter
from tensorboardX import summary as encoders
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from tune_loggers.core.json_text import to_json
from tune_loggers.core.values import Simplifier, tensor_to_numpy, valid_text
from tune_loggers.formats.events.encode import float32, markdown_list, plugin_of
from tune_loggers.formats.events.records import frame
from tune_loggers.writers.buffer import ADD_EVENTS, Buffer, PendingWrite, inside

# These plugins find their data by a fixed tag, or (mesh) by a name that the caller has prefixed.
_NEVER_PREFIXED = ("hparams", "custom_scalars", "mesh")


class _Defaults(threading.local):
    step: Any = None
    walltime: Any = None


class RunWriter(FileWriter):
    """Turns tensorboardX's events into pending writes for one run."""

    def __init__(self, buffer: Buffer, logdir: str, run: str, prefix: str, own_tag: Callable[[str, str], str]) -> None:
        # FileWriter.__init__ is skipped: it opens a file and starts a thread.
        self._buffer = buffer
        self._logdir = inside(logdir, run)
        self._run = run
        self._prefix = prefix
        #: The tag to write a value under, given its usual tag and its plugin.
        self.own_tag = own_tag
        self._defaults = _Defaults()
        #: Records that must precede the first event: the marker for ``purge_step``. `write_opening` queues them once.
        self.opening = b""

    def get_logdir(self) -> str:
        return self._logdir

    def step_and_time(self, step: Any, walltime: Any) -> tuple[int, float]:
        """A checked step and wall time, with the defaults of `use_metadata`."""
        step = self._defaults.step if step is None else step
        walltime = self._defaults.walltime if walltime is None else walltime
        step = 0 if step is None else int(step)
        walltime = time.time() if walltime is None else float(walltime)
        if not (-(2**63) <= step < 2**63 and math.isfinite(walltime)):
            raise ValueError(f"A step must fit in 64 bits and a wall time be finite, not {step} and {walltime}.")
        return step, walltime

    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        self._add(Event(summary=_copy_as(Summary, summary)), global_step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: Any = None) -> None:
        self._add(_copy_as(Event, event), step, walltime)

    def _add(self, event: Any, step: Any, walltime: Any) -> None:
        event.step, event.wall_time = self.step_and_time(step if step is not None else event.step or None, walltime)
        for value in event.summary.value:
            plugin = plugin_of(value)
            if plugin not in _NEVER_PREFIXED:
                tag = self._prefix + value.tag
                # A tensor need name its plugin only the first time.
                value.tag = self.own_tag(tag, plugin) if plugin else tag
        self.add_records(frame(event.SerializeToString()))

    def add_records(self, records: bytes) -> None:
        self.write_opening()
        self._buffer.add(PendingWrite(ADD_EVENTS, self._run, records))

    def write_opening(self) -> None:
        opening, self.opening = self.opening, b""
        if opening:
            self._buffer.add(PendingWrite(ADD_EVENTS, self._run, opening, 0))

    def flush(self) -> None:
        self.write_opening()
        self._buffer.flush()

    def close(self) -> None:
        self._buffer.drain()

    def reopen(self) -> None:
        """Nothing to do: a write reopens."""

    @contextmanager
    def use_metadata(self, *, global_step: Any = None, walltime: Any = None) -> Iterator[RunWriter]:
        defaults = self._defaults
        before = defaults.step, defaults.walltime
        defaults.step, defaults.walltime = global_step, walltime
        try:
            yield self
        finally:
            defaults.step, defaults.walltime = before


def _copy_as(message_class: Any, message: Any) -> Any:
    """Copy a protobuf message into this class. torch, TensorFlow and tensorboardX each have their own classes."""
    if not isinstance(message, bytes) and type(message).__name__ != message_class.__name__:
        raise TypeError(f"Expected a {message_class.__name__} message, not a {type(message).__name__}.")
    return message_class.FromString(message if isinstance(message, bytes) else message.SerializeToString())


_Method = TypeVar("_Method", bound=Callable[..., None])


def also_in_torchs_order(names: str, telltale_types: dict[str, type]) -> Callable[[_Method], _Method]:
    """Let a method take its positional arguments in torch's order, ``names``, where tensorboardX has another.

    A call is in torch's order if, read that way, one of the arguments in ``telltale_types`` has the type given there.
    """

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def either_order(self: Any, *args: Any, **kwargs: Any) -> None:
            named = dict(zip(names.split(), args, strict=False))
            if len(named) == len(args) and any(isinstance(named.get(n), kind) for n, kind in telltale_types.items()):
                method(self, **named, **kwargs)
            else:
                method(self, *args, **kwargs)

        return cast("_Method", either_order)

    return decorate


def clean_tag(tag: str) -> str:
    """The tag as tensorboardX spells it."""
    return str(encoders.scalar(tag, 0.0).value[0].tag)


def scalar_to_float(value: Any) -> float:
    """A number, or any framework's tensor of one element."""
    if getattr(value, "ndim", None) == 0 and hasattr(value, "detach"):  # a loss, many times quicker than by numpy
        return float(value.item())
    if isinstance(value, numbers.Real):
        return float32(value)
    array = tensor_to_numpy(value)
    if array.size != 1 or array.dtype.kind in "SU":
        raise ValueError(f"A scalar must be one number, not {value!r}.")
    return float(array.item())


def as_array(value: Any) -> NDArray[Any]:
    """Any framework's tensor, or a list of them or of numbers, in a dtype of numpy's own."""
    if isinstance(value, (list, tuple)) and value and hasattr(value[0], "detach"):
        value = list(map(tensor_to_numpy, value))
    array: NDArray[Any] = tensor_to_numpy(value)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.float32)
    if array.dtype.kind in "SU" or value is None:
        raise TypeError(f"Expected a tensor, an array or a list of numbers, not {value!r:.80}.")
    return array.astype(float) if array.dtype.hasobject else array


def as_markdown(text: Any) -> str:
    """Several strings, or the items of a mapping or table, become a list."""
    if isinstance(text, bytes):
        return text.decode("utf-8", "backslashreplace")
    if isinstance(text, str):
        return valid_text(text)
    if hasattr(text, "items"):
        text = [f"{key}: {_full_text(value)}" for key, value in text.items()]
    return valid_text(markdown_list(list(map(str, text))))


def _full_text(value: Any) -> str:
    """Like ``str``, but without leaving out the middle of a long array."""
    plain = Simplifier().plain(value)
    return to_json(plain).decode() if isinstance(plain, (list, dict, np.ndarray)) else str(plain)
