"""Get a worker's last calls out before Ray ends its process.

A GPU task's worker exits as the task returns, and a trial's as Tune stops it. By the time that
``atexit`` handlers run there, Ray can no longer be reached.
"""

from __future__ import annotations

import os
import sys
import threading
import traceback
from functools import partial
from itertools import dropwhile
from types import FrameType
from typing import Any
from weakref import WeakSet

from tune_loggers.core.problems import Problems
from tune_loggers.integrations.owner import ray_is_usable
from tune_loggers.writers.remote import Sender

_senders: WeakSet[Sender] = WeakSet()


def watch(sender: Sender) -> None:
    """Called, in the thread that logs, when ``sender`` is left with calls to send."""
    if not ray_is_usable():
        return
    _release_on_return(sender)
    if sender not in _senders and "ray.tune" in sys.modules:
        from tune_loggers.integrations.ray_private import running_trainable

        _senders.add(sender)
        # A function that Tune stops inside tune.report never returns, but its Trainable is cleaned up.
        trainable = running_trainable()
        if trainable is not None and getattr(trainable.cleanup, "func", None) is not _release_and_clean_up:
            trainable.cleanup = partial(_release_and_clean_up, trainable.cleanup)


def _release_and_clean_up(cleanup: Any) -> None:
    Problems().attempt(*(sender.release for sender in _senders))
    cleanup()


class _OnReturn:
    """Releases its senders when it is dropped, which is when the frame that holds it ends.

    Ray has no hook for a task's end. A frame's slot for a trace function is the one place on it that
    holds an object without touching the task's variables. A debugger's function there is passed on to.
    """

    def __init__(self, trace: Any) -> None:
        self.senders: set[Sender] = set()
        self._trace = trace

    def __call__(self, frame: FrameType, event: str, argument: Any) -> _OnReturn:
        if self._trace is not None:
            self._trace = self._trace(frame, event, argument) or self._trace
        return self

    def __del__(self) -> None:
        Problems().attempt(*(sender.release for sender in self.senders))


def _release_on_return(sender: Sender) -> None:
    # A thread that the task has started has no task on its own stack.
    task = _task_frame(sys._getframe(1)) or _task_frame(sys._current_frames()[threading.main_thread().ident or 0])
    if task is not None:
        hook = task.f_trace if isinstance(task.f_trace, _OnReturn) else _OnReturn(task.f_trace)
        hook.senders.add(sender)
        task.f_trace = hook


def _task_frame(innermost: FrameType) -> FrameType | None:
    """The outermost frame that Ray's code has called."""
    rays_code = os.path.dirname(str(sys.modules["ray"].__file__)) + os.sep

    def is_rays(frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(rays_code)

    outermost_first = reversed([frame for frame, _ in traceback.walk_stack(innermost)])
    return next(dropwhile(is_rays, dropwhile(lambda frame: not is_rays(frame), outermost_first)), None)
