"""One event file, written from many processes."""

from __future__ import annotations

import atexit
import os
import threading
from functools import partial
from typing import Any, ClassVar

from tune_loggers.core.files import StrPath
from tune_loggers.core.problems import Problems
from tune_loggers.integrations.owner import Address, OwnerTransport, ray_is_usable
from tune_loggers.writers.remote import Receiver, Sender, Transport
from tune_loggers.writers.router import Router, RouterTransport, serve
from tune_loggers.writers.summary_writer import SummaryWriter

_LINGER_SECONDS = 30  # how long an owner outlives its closed root, for workers that are late


class DistributedWriter(SummaryWriter):
    """A `SummaryWriter` that can be passed to Ray tasks, actors and trials on any node.

    One Ray actor on the creator's node writes the file. Without a running Ray, it writes locally.
    If the owner is dead, or silent for ``timeout`` seconds, calls raise ``RuntimeError``.

    ``flush`` and ``close`` return once this copy's calls are written. On the root, the writer that
    was constructed, they also wait for calls that workers have already made.
    """

    _root: ClassVar[DistributedWriter | None] = None

    def __init__(self, logdir: StrPath | None = None, *args: Any, timeout: float = 120.0, **kwargs: Any) -> None:
        self._init_unconnected(logdir, *args, timeout=timeout, **kwargs)
        self._may_own = self._settings["write_to_disk"]
        self._start_owner()

    def _init_unconnected(self, *args: Any, timeout: float, **kwargs: Any) -> None:
        SummaryWriter.__init__(self, *args, **kwargs)
        self._timeout = timeout
        self._transport: Transport | None = None
        self._may_own = False
        self._at_exit: Any = None
        self._parent: DistributedWriter | None = None  # of a writer made by with_prefix

    @classmethod
    def get_instance(cls, *args: Any, **kwargs: Any) -> DistributedWriter:
        """With arguments, create this process's root writer. With none, return it."""
        if args or kwargs:
            DistributedWriter._root = cls(*args, **kwargs)
        if DistributedWriter._root is None:
            raise RuntimeError("This process has no root writer yet: call get_instance(logdir) first.")
        return DistributedWriter._root

    def with_prefix(self, prefix: str) -> DistributedWriter:
        """A writer to the same file whose tags begin with ``prefix/``. Give each worker its own."""
        self._start_owner()
        copy = _copy(type(self), self._path, self._settings, self._timeout, f"{self._prefix}{prefix.strip('/')}/", None)
        copy._transport = self._transport
        self._main.open()
        # Sharing the buffer keeps the order between the two, and lets either flush both.
        copy._use(self._buffer)
        copy._parent = self
        return copy

    def plugin(self, router: Router, is_writer: bool = False) -> DistributedWriter:
        """Run over your own message bus instead of Ray. One process must have ``is_writer=True``.

        A router that is not active changes nothing.
        """
        if not (router.is_active() if callable(router.is_active) else router.is_active):
            return self
        self.close()
        self._may_own = False
        if is_writer:
            receiver = Receiver(self._path, self._settings["filename_suffix"])
            self._transport = None
            self._use(self._local_buffer(receiver))
            serve(router, receiver)
        else:
            self._connect(RouterTransport(router, self._timeout), is_root=False)
        return self

    def close(self) -> None:
        if self._parent is not None:
            self._buffer.release()
            return
        at_exit, self._at_exit = self._at_exit, None
        if at_exit:
            atexit.unregister(at_exit)
            lingering = threading.Timer(_LINGER_SECONDS, id, [self._transport])  # It holds the owner's handle.
            lingering.daemon = True
            lingering.start()
        super().close()

    def _start_owner(self) -> None:
        """Also tried when the writer is passed on, since Ray may have started in the meantime."""
        if self._parent is not None:
            self._parent._start_owner()
            if self._transport is not self._parent._transport:
                self._transport = self._parent._transport
                self._use(self._parent._buffer)
        elif self._may_own and ray_is_usable():
            self._may_own = False
            self._buffer.close()
            address = Address(os.urandom(16).hex(), self._path, self._settings["filename_suffix"], self._timeout)
            transport = OwnerTransport(address)
            transport.start_owner()
            self._connect(transport, is_root=True)
            # This also keeps the owner alive for the workers if the root is dropped without being closed.
            self._at_exit = partial(Problems().attempt, self._buffer.close)
            atexit.register(self._at_exit)

    def _connect(self, transport: Transport, is_root: bool) -> None:
        self._transport = transport
        self._use(Sender(transport, is_root))

    def __reduce__(self) -> tuple[Any, ...]:
        self._start_owner()
        if self._main.opening:  # The purge must come before any worker's points.
            self._main.open()
            self._buffer.drain()
        if isinstance(self._transport, RouterTransport):
            raise TypeError("A writer on a router cannot be pickled; create one in each process, and call plugin().")
        address = self._transport.address if isinstance(self._transport, OwnerTransport) else None
        return _copy, (type(self), self._path, self._settings, self._timeout, self._prefix, address)


def _copy(
    cls: type[DistributedWriter],
    path: str,
    settings: dict[str, Any],
    timeout: float,
    prefix: str,
    address: Address | None,
) -> DistributedWriter:
    """Pickles, such as a Tuner's, name this function and its arguments."""
    writer = cls.__new__(cls)
    writer._init_unconnected(path, timeout=timeout, **settings)
    writer._prefix = prefix
    if address is None:
        writer._use(writer._buffer)
    else:
        writer._connect(OwnerTransport(address), is_root=False)
    return writer
