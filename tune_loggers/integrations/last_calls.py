"""Get a worker's last calls out before Ray ends its process.

A GPU task's worker exits as the task returns, and a trial's as Tune stops it. By the time that
``atexit`` handlers run there, Ray can no longer be reached.
"""

from __future__ import annotations

import os
import sys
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
    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def __del__(self) -> None:
        Problems().attempt(self._sender.release)


def _release_on_return(sender: Sender) -> None:
    """Ray has no hook for a task's end, so its frame gets one more local variable, which ends with it."""
    rays_code = os.path.dirname(str(sys.modules["ray"].__file__)) + os.sep

    def is_rays(frame: FrameType) -> bool:
        return frame.f_code.co_filename.startswith(rays_code)

    outermost_first = reversed([frame for frame, _ in traceback.walk_stack(sys._getframe(1))])
    task = next(dropwhile(is_rays, dropwhile(lambda frame: not is_rays(frame), outermost_first)), None)
    name = f"<tune_loggers {id(sender)}>"
    if task is not None and name not in task.f_locals:
        task.f_locals[name] = _OnReturn(sender)
