"""The Ray actor that owns a `DistributedWriter`'s files, and the transport to it."""

from __future__ import annotations

import os
import sys
from typing import Any, NamedTuple

from tune_loggers.writers.remote import Receiver

_inherited_ray = False


def ray_is_usable() -> bool:
    """Whether this process is connected to Ray. A connection inherited through a fork would hang."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized()) and not _inherited_ray


def _after_fork() -> None:
    global _inherited_ray  # noqa: PLW0603
    _inherited_ray = _inherited_ray or ray_is_usable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Address(NamedTuple):
    """Enough to find the owner. Unlike an actor handle, it survives any kind of pickling."""

    name: str
    logdir: str
    suffix: str
    timeout: float


class OwnerTransport:
    """Calls the owner; in a process that cannot reach Ray, it writes a file of its own instead."""

    _NAMESPACE = "tune_loggers"

    def __init__(self, address: Address) -> None:
        self.address = address
        self._actor: Any = None
        self._local: Receiver | None = None

    def start_owner(self) -> None:
        """It lives on this node, for as long as this object does."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        owner: Any = ray.remote(Receiver)
        # Several threads, so that batches keep arriving while the root waits for them.
        options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": here}
        self._actor = owner.options(name=self.address.name, namespace=self._NAMESPACE, **options).remote(
            self.address.logdir, self.address.suffix
        )

    def __call__(self, method: str, *arguments: Any) -> Any:
        if not ray_is_usable():
            self._local = self._local or Receiver(self.address.logdir, self.address.suffix)
            return getattr(self._local, method)(*arguments)
        import ray

        try:
            self._actor = self._actor or ray.get_actor(self.address.name, self._NAMESPACE)
            return ray.get(getattr(self._actor, method).remote(*arguments), timeout=self.address.timeout)
        except ray.exceptions.GetTimeoutError as error:
            raise RuntimeError(f"{self._who} did not answer in {self.address.timeout:g} s.") from error
        except (ray.exceptions.RayError, ValueError) as error:
            raise RuntimeError(f"{self._who} is dead: it lives only as long as the writer that created it.") from error

    @property
    def _who(self) -> str:
        return f"The Ray actor that owns the event file in {self.address.logdir}"
