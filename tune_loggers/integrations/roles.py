"""What a `DistributedWriter` is to the others that share its event file.

That decides where its calls go, and what closing and pickling it mean.
"""

from __future__ import annotations

import atexit
import threading
from functools import partial

from tune_loggers.core.problems import Problems
from tune_loggers.integrations import last_calls
from tune_loggers.integrations.owner import Address, OwnerTransport, ray_is_usable
from tune_loggers.writers.buffer import Buffer
from tune_loggers.writers.remote import Router, RouterTransport, Sender

_LINGER_SECONDS = 30  # how long an owner outlives its closed root, for workers that are late


class Role:
    """By itself, the role of a writer that has files of its own, and whose copies will too."""

    #: Whether copies send their calls to a Ray actor.
    has_owner = False

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    def when_passed_on(self) -> Role:
        """The role to go on in, now that others may come to share the file."""
        return self

    def close(self) -> None:
        self.buffer.close()


class RootWithoutRay(Role):
    """The writer that was constructed. It has files of its own until Ray runs."""

    def __init__(self, buffer: Buffer, address: Address) -> None:
        super().__init__(buffer)
        self._address = address

    def when_passed_on(self) -> Role:
        if not ray_is_usable():
            return self
        self.close()
        return Root(self._address)


class Root(Role):
    """The writer that was constructed, once it has started the actor that owns the files."""

    has_owner = True

    def __init__(self, address: Address) -> None:
        self.transport = OwnerTransport(address)
        self.transport.start_owner()
        super().__init__(Sender(self.transport, is_root=True, on_burst=last_calls.watch))
        # This also keeps the owner alive for the workers if the root is dropped without being closed.
        self._at_exit = partial(Problems().attempt, self.buffer.close)
        atexit.register(self._at_exit)
        self._lingering: threading.Timer | None = None

    def close(self) -> None:
        if self._lingering is None:
            atexit.unregister(self._at_exit)
            self._lingering = threading.Timer(_LINGER_SECONDS, id, [self.transport])  # It holds the owner's handle.
            self._lingering.daemon = True
            self._lingering.start()
        super().close()


class Worker(Role):
    """A copy in another process, which sends its calls to the root's actor."""

    has_owner = True

    def __init__(self, address: Address) -> None:
        super().__init__(Sender(OwnerTransport(address), is_root=False, on_burst=last_calls.watch))


class BusSender(Role):
    """Sends its calls over the user's message bus."""

    def __init__(self, router: Router, timeout: float) -> None:
        # A bus's own handler may log, and could never receive the answer that it waited for.
        super().__init__(Sender(RouterTransport(router, timeout), is_root=False, may_block=False))

    def when_passed_on(self) -> Role:
        raise TypeError("A writer on a router cannot be pickled; create one in each process, and call plugin().")


class View(Role):
    """Shares another writer's buffer, which keeps their calls in order. Closing it leaves that writer open."""

    def close(self) -> None:
        self.buffer.release()
