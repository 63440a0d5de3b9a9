"""One event file, written from many processes."""

from __future__ import annotations

import atexit
import os
import threading
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from tune_loggers.core.problems import Problems, log
from tune_loggers.integrations import last_calls
from tune_loggers.integrations.owner import Address, OwnerTransport, ray_is_usable
from tune_loggers.storage.destination import checked_destination
from tune_loggers.storage.location import printable
from tune_loggers.storage.paths import StrPath, is_uri
from tune_loggers.writers.buffer import Buffer
from tune_loggers.writers.folder import Folder
from tune_loggers.writers.remote import Receiver, Sender
from tune_loggers.writers.router import Router, RouterTransport, serve
from tune_loggers.writers.summary_writer import SummaryWriter

_LINGER_SECONDS = 30  # how long an owner outlives its closed root, for workers that are late

# So that a copy made in the root's own process, as Tune makes of a config, stays tied to it.
_roots: WeakValueDictionary[str, DistributedWriter] = WeakValueDictionary()


class DistributedWriter(SummaryWriter):
    """A `SummaryWriter` that can be passed to Ray tasks, actors and trials on any node.

    One Ray actor on the creator's node writes the file. Without a running Ray, it writes locally.
    If the owner is dead, or silent for ``timeout`` seconds, calls raise ``RuntimeError``.

    ``flush`` and ``close`` return once this copy's calls are written. On the root, the writer that
    was constructed, they also wait for calls that workers have already made.
    """

    _instance: ClassVar[DistributedWriter | None] = None

    def __init__(self, logdir: StrPath | None = None, *args: Any, timeout: float = 120.0, **kwargs: Any) -> None:
        self._init_unconnected(os.urandom(16).hex(), timeout, "", logdir, *args, **kwargs)
        _roots[self._address.name] = self
        self._may_own = self._settings["write_to_disk"]
        if self._may_own and (self._address.filesystem or is_uri(self._path)):
            checked_destination(self._path, self._address.filesystem)
        self._start_owner()

    def _connect_to_storage(self, folder: Folder) -> None:
        """Left to the first write, since mostly the owner has the files, and not this copy."""

    def _init_unconnected(self, name: str, timeout: float, prefix: str, *args: Any, **kwargs: Any) -> None:
        #: A view shares the buffer of the writer that it was made from, which keeps their calls in order.
        self._views: WeakSet[DistributedWriter] = WeakSet()
        self._viewed: DistributedWriter | None = None
        self._transport: OwnerTransport | RouterTransport | None = None
        self._may_own = False
        self._at_exit: Any = None
        SummaryWriter.__init__(self, *args, **kwargs)
        suffix, filesystem, upload_every = (
            self._settings[key] for key in ("filename_suffix", "filesystem", "upload_every")
        )
        self._address: Address = Address(name, self._path, suffix, timeout, filesystem, upload_every)
        self._prefix = prefix

    @classmethod
    def get_instance(cls, *args: Any, **kwargs: Any) -> DistributedWriter:
        """With arguments, create this process's root writer. With none, return it."""
        if args or kwargs:
            DistributedWriter._instance = cls(*args, **kwargs)
        if DistributedWriter._instance is None:
            raise RuntimeError("This process has no root writer yet: call get_instance(logdir) first.")
        return DistributedWriter._instance

    def with_prefix(self, prefix: str) -> DistributedWriter:
        """A writer to the same file whose tags begin with ``prefix/``. Give each worker its own."""
        return self._view(f"{self._prefix}{prefix.strip('/')}/")

    def _view(self, prefix: str) -> DistributedWriter:
        viewed = self._viewed or self
        view = _unconnected(type(self), self._address, self._settings, prefix)
        view._viewed = viewed
        viewed._views.add(view)
        viewed._main.open()
        view._use(viewed._buffer)
        return view

    def _use(self, buffer: Buffer) -> None:
        super()._use(buffer)
        for view in self._views:
            view._use(buffer)

    def _release_when_dropped(self, buffer: Buffer) -> None:
        if self._viewed is None:
            super()._release_when_dropped(buffer)

    def plugin(self, router: Router, is_writer: bool = False) -> DistributedWriter:
        """Run over your own message bus instead of Ray. One process must have ``is_writer=True``.

        A router that is not active changes nothing.
        """
        if self._viewed is not None:
            self._viewed.plugin(router, is_writer)
        elif router.is_active() if callable(router.is_active) else router.is_active:
            self.close()
            self._may_own = False
            if is_writer:
                receiver = Receiver(*self._address.folder)
                self._transport = None
                self._use(self._local_buffer(receiver))
                serve(router, receiver)
            else:
                self._transport = RouterTransport(router, self._address.timeout)
                # A bus's own handler may log, and could never receive the answer that it waited for.
                self._use(Sender(self._transport, is_root=False, may_block=False))
        return self

    def close(self) -> None:
        if self._viewed is not None:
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
        if self._may_own and ray_is_usable():
            self._may_own = False
            self._buffer.close()
            self._connect(is_root=True).start_owner()
            # This also keeps the owner alive for the workers if the root is dropped without being closed.
            self._at_exit = partial(Problems().attempt, self._buffer.close)
            atexit.register(self._at_exit)

    def _connect(self, is_root: bool) -> OwnerTransport:
        transport = self._transport = OwnerTransport(self._address)
        self._use(Sender(transport, is_root, on_burst=last_calls.watch))
        return transport

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._viewed or self
        if isinstance(source._transport, RouterTransport):
            raise TypeError("A writer on a router cannot be pickled; create one in each process, and call plugin().")
        source._start_owner()
        if source._purge:  # It must come before any worker's points.
            source._main.open()
            source._buffer.drain()
        return _copy, (type(self), self._address, self._settings, self._prefix, source._transport is not None)


def _unconnected(
    cls: type[DistributedWriter], address: Address, settings: dict[str, Any], prefix: str
) -> DistributedWriter:
    writer = cls.__new__(cls)
    writer._init_unconnected(address.name, address.timeout, prefix, address.logdir, **settings)
    return writer


def _copy(
    cls: type[DistributedWriter], address: Address, settings: dict[str, Any], prefix: str, has_owner: bool
) -> DistributedWriter:
    """Pickles, such as a Tuner's, name this function and its arguments."""
    if root := _roots.get(address.name):
        return root._view(prefix)
    writer = _unconnected(cls, address, settings, prefix)
    if has_owner:
        writer._connect(is_root=False)
        return writer
    if settings["write_to_disk"] and ray_is_usable():
        log.warning(
            "A DistributedWriter was pickled before Ray started; it writes to this node's %s.",
            printable(address.logdir),
        )
    writer._use(writer._buffer)  # for the prefix
    return writer
