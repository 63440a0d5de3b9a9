"""The Ray actor that owns a `DistributedWriter`'s files, and the transport to it."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from tune_loggers.core import forks
from tune_loggers.storage.location import printable
from tune_loggers.writers.remote import Receiver


class _Connection:
    is_inherited = False

    def after_fork(self) -> None:
        self.is_inherited = self.is_inherited or ray_is_usable()


_connection = _Connection()
forks.watchers.add(_connection)


def ray_is_usable() -> bool:
    """Whether this process is connected to Ray. A connection inherited through a fork would hang."""
    ray = sys.modules.get("ray")
    return ray is not None and bool(ray.is_initialized()) and not _connection.is_inherited


class Address(NamedTuple):
    """Enough to find the owner. Unlike an actor handle, it survives any kind of pickling."""

    name: str
    logdir: str
    suffix: str
    timeout: float
    filesystem: Any = None
    upload_every: float = 10

    @property
    def folder(self) -> tuple[str, str, Any, float]:
        """The arguments of its `Receiver`."""
        return self.logdir, self.suffix, self.filesystem, self.upload_every


class OwnerTransport:
    """Calls the owner; in a process that cannot reach Ray, it writes a file of its own instead."""

    _NAMESPACE = "tune_loggers"

    def __init__(self, address: Address) -> None:
        self.address = address
        self._actor: Any = None
        self._local: Receiver | None = None

    def start_owner(self) -> None:
        """Start the actor on this node. It lives as long as this object does."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        owner: Any = ray.remote(Receiver)
        # Several threads, so that batches keep arriving while the root waits for them.
        options = {"num_cpus": 0, "max_concurrency": 4, "scheduling_strategy": here}
        self._actor = owner.options(name=self.address.name, namespace=self._NAMESPACE, **options).remote(
            *self.address.folder
        )

    def __call__(self, method: str, *arguments: Any) -> Any:
        if not ray_is_usable():
            self._local = self._local or Receiver(*self.address.folder)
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
        return f"The Ray actor that owns the event file in {printable(self.address.logdir)}"
