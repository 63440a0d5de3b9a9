"""What stands in for tensorboardX's ``FileWriter``."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorboardX import FileWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.records import frame
from tune_loggers.formats.events.summaries import own_tag, plugin_of
from tune_loggers.writers.buffer import Buffer
from tune_loggers.writers.summary_files import EVENTS, PendingWrite, inside

# These plugins find their data by a fixed tag, or (mesh) by a name that the caller has prefixed.
_NEVER_PREFIXED = ("hparams", "custom_scalars", "mesh")


class TagKinds:
    """Keeps each tag of each run to the kind of value that it first had, as the loggers do."""

    def __init__(self, problems: Problems) -> None:
        self._problems = problems
        self._runs: dict[str, dict[str, str]] = {}

    def own_tag(self, run: str, tag: str, plugin: str) -> str:
        return own_tag(tag, plugin, self._runs.setdefault(run, {}), self._problems)


class _Defaults(threading.local):
    step: Any = None
    walltime: Any = None


class RunWriter(FileWriter):
    """Turns tensorboardX's events into pending writes for one run."""

    def __init__(self, buffer: Buffer, logdir: str, run: str, prefix: str, kinds: TagKinds) -> None:
        # FileWriter.__init__ is skipped: it opens a file and starts a thread.
        self._buffer = buffer
        self._logdir = inside(logdir, run)
        self._run = run
        self._prefix = prefix
        self._kinds = kinds
        self._defaults = _Defaults()
        #: Records that must precede the first event.
        self.opening = b""

    def get_logdir(self) -> str:
        return self._logdir

    def when(self, step: Any, walltime: Any) -> tuple[int, float]:
        """A checked step and wall time, with the defaults of `use_metadata`."""
        step = self._defaults.step if step is None else step
        walltime = self._defaults.walltime if walltime is None else walltime
        step, walltime = 0 if step is None else int(step), time.time() if walltime is None else float(walltime)
        if not (-(2**63) <= step < 2**63 and math.isfinite(walltime)):
            raise ValueError(f"A step must fit in 64 bits and a wall time be finite, not {step} and {walltime}.")
        return step, walltime

    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        self._add(Event(summary=_copy_as(Summary, summary)), global_step, walltime)

    def add_event(self, event: Any, step: Any = None, walltime: Any = None) -> None:
        self._add(_copy_as(Event, event), step, walltime)

    def _add(self, event: Any, step: Any, walltime: Any) -> None:
        event.step, event.wall_time = self.when(step if step is not None else event.step or None, walltime)
        for value in event.summary.value:
            plugin = plugin_of(value)
            if plugin not in _NEVER_PREFIXED:
                tag = self._prefix + value.tag
                # A tensor need name its plugin only the first time.
                value.tag = self._kinds.own_tag(self._run, tag, plugin) if plugin else tag
        self.add_records(frame(event.SerializeToString()))

    def add_records(self, records: bytes) -> None:
        self.open()
        self._buffer.add(PendingWrite(EVENTS, self._run, records))

    def open(self) -> None:
        opening, self.opening = self.opening, b""
        if opening:
            self._buffer.add(PendingWrite(EVENTS, self._run, opening, 0))

    def flush(self) -> None:
        self.open()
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
    """torch, TensorFlow and tensorboardX each have their own classes for the same messages."""
    if not isinstance(message, bytes) and type(message).__name__ != message_class.__name__:
        raise TypeError(f"Expected a {message_class.__name__} message, not a {type(message).__name__}.")
    return message_class.FromString(message if isinstance(message, bytes) else message.SerializeToString())
