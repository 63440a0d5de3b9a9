"""The Ray actor that owns a `DistributedWriter`'s files, and how each worker's calls get there."""

from __future__ import annotations

import atexit
import os
import sys
import threading
import traceback
from functools import partial
from itertools import dropwhile
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

from tune_loggers.core.problems import Problems
from tune_loggers.storage.location import printable
from tune_loggers.writers.remote import Receiver, Sender

_NAMESPACE = "tune_loggers"
_LINGER_SECONDS = 30  # how long an owner outlives its closed root, for workers that are late

_has_inherited_connection = False


def _after_fork() -> None:
    global _has_inherited_connection  # noqa: PLW0603
    _has_inherited_connection = _has_inherited_connection or ray_is_usable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def ray_is_usable() -> bool:
    """Whether this process is connected to Ray. A connection inherited through a fork would hang."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized()) and not _has_inherited_connection


class Address(NamedTuple):
    """What a worker needs to find the owner actor. Unlike an actor handle, it survives any kind of pickling."""

    name: str
    logdir: str
    suffix: str
    timeout: float
    filesystem: Any = None
    upload_every: float = 10

    @property
    def file_settings(self) -> tuple[str, str, Any, float]:
        """The arguments of its `Receiver`."""
        return self.logdir, self.suffix, self.filesystem, self.upload_every


class OwnerSender(Sender):
    """Sends its calls to the owner; in a process that cannot reach Ray, it writes a file of its own instead."""

    def __init__(self, address: Address) -> None:
        super().__init__()
        self._address = address
        self._actor: Any = None
        self._local: Receiver | None = None

    def _drain_in_thread(self) -> None:
        _send_before_exit(self)
        super()._drain_in_thread()

    def _call_receiver(self, method: str, *arguments: Any) -> Any:
        if not ray_is_usable():
            self._local = self._local or Receiver(*self._address.file_settings)
            return getattr(self._local, method)(*arguments)
        import ray

        name, timeout = self._address.name, self._address.timeout
        owner = f"The Ray actor that owns the event file in {printable(self._address.logdir)}"
        try:
            self._actor = self._actor or ray.get_actor(name, _NAMESPACE)
            return ray.get(getattr(self._actor, method).remote(*arguments), timeout=timeout)
        except ray.exceptions.GetTimeoutError as error:
            raise RuntimeError(f"{owner} did not answer in {timeout:g} s.") from error
        except (ray.exceptions.RayError, ValueError) as error:
            raise RuntimeError(f"{owner} is dead: it lives only as long as the writer that created it.") from error


class RootSender(OwnerSender):
    """The sender of the writer that the user constructed. It starts the owner on this node, and keeps it alive."""

    def __init__(self, address: Address) -> None:
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        super().__init__(address)
        self._is_root, self._was_closed = True, False
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        owner: Any = ray.remote(Receiver)
        # Several threads, so that batches keep arriving while the root waits for them.
        options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": here}
        self._actor = owner.options(name=address.name, namespace=_NAMESPACE, **options).remote(*address.file_settings)
        # This also keeps the owner alive for the workers if the root is dropped without being closed.
        atexit.register(self._close_at_exit)

    def _close_at_exit(self) -> None:
        Problems().attempt(super().close)

    def close(self) -> None:
        if not self._was_closed:
            self._was_closed = True
            atexit.unregister(self._close_at_exit)
            timer = threading.Timer(_LINGER_SECONDS, lambda handle: None, [self._actor])  # Keeps the actor alive.
            timer.daemon = True
            timer.start()
        super().close()


_senders: WeakSet[Sender] = WeakSet()


def _send_before_exit(sender: Sender) -> None:
    """Arrange for the sender's pending calls to be sent before Ray ends this process.

    A GPU task's worker exits as the task returns, and a trial's as Tune stops it. By the time that ``atexit`` handlers
    run there, Ray can no longer be reached.
    """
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
