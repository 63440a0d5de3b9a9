"""One event file, written from many processes."""

from __future__ import annotations

import atexit
import os
import threading
from functools import partial
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from tune_loggers.core.problems import Problems, log
from tune_loggers.integrations.owner import Address, OwnerTransport, ray_is_usable, send_before_exit
from tune_loggers.storage.location import StrPath, printable
from tune_loggers.storage.store import checked_destination
from tune_loggers.writers.buffer import Buffer, SummaryFiles
from tune_loggers.writers.remote import Receiver, Router, RouterTransport, Sender, serve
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

    Args:
        logdir: A directory on this node, or a bucket's URI.
        *args: The further arguments of `SummaryWriter`.
        timeout: Seconds to wait for the owner's answer.
        **kwargs: The keywords of `SummaryWriter`.
    """

    _instance: ClassVar[DistributedWriter | None] = None

    def __init__(self, logdir: StrPath | None = None, *args: Any, timeout: float = 120.0, **kwargs: Any) -> None:
        self._init_unconnected(os.urandom(16).hex(), timeout, "", logdir, *args, **kwargs)
        _roots[self._address.name] = self
        if self._settings["write_to_disk"]:
            files = SummaryFiles(*self._address.folder)
            if files.is_uploaded:  # The local copy is the owner's to make.
                checked_destination(self._path, self._address.filesystem)
            else:
                self._make_directory(files)
            self._become(RootWithoutRay(self._buffer, self._address).when_shared())

    def _begin(self, files: SummaryFiles) -> None:
        """Nothing is created yet, since usually another process writes the files."""

    def _init_unconnected(self, name: str, timeout: float, prefix: str, *args: Any, **kwargs: Any) -> None:
        self._views: WeakSet[DistributedWriter] = WeakSet()
        #: For a view, the writer that it was made from.
        self._viewed: DistributedWriter | None = None
        SummaryWriter.__init__(self, *args, **kwargs)
        suffix, filesystem, upload_every = (
            self._settings[key] for key in ("filename_suffix", "filesystem", "upload_every")
        )
        self._address: Address = Address(name, self._path, suffix, timeout, filesystem, upload_every)
        self._prefix = prefix
        self._role = Role(self._buffer)

    def _become(self, role: Role) -> None:
        self._role = role
        self._use(role.buffer)
        for view in self._views:
            view._become(View(role.buffer))

    @classmethod
    def get_instance(cls, *args: Any, **kwargs: Any) -> DistributedWriter:
        """With arguments, create this process's root writer. With none, return it.

        Args:
            *args: The arguments of `DistributedWriter`.
            **kwargs: Its keywords.
        """
        if args or kwargs:
            DistributedWriter._instance = cls(*args, **kwargs)
        if DistributedWriter._instance is None:
            raise RuntimeError("This process has no root writer yet: call get_instance(logdir) first.")
        return DistributedWriter._instance

    def with_prefix(self, prefix: str) -> DistributedWriter:
        """A writer to the same file whose tags begin with ``prefix/``. Give each worker its own.

        Args:
            prefix: The first part of its tags.
        """
        return self._view(f"{self._prefix}{prefix.strip('/')}/")

    def _view(self, prefix: str) -> DistributedWriter:
        viewed = self._viewed or self
        view = _unconnected(type(self), self._address, self._settings, prefix)
        view._viewed, view._kinds = viewed, viewed._kinds
        viewed._views.add(view)
        viewed._main.open()
        view._become(View(viewed._buffer))
        return view

    def _release_when_dropped(self, buffer: Buffer) -> None:
        if self._viewed is None:
            super()._release_when_dropped(buffer)

    def plugin(self, router: Router, is_writer: bool = False) -> DistributedWriter:
        """Run over your own message bus instead of Ray. One process must have ``is_writer=True``.

        Args:
            router: Has ``is_active``, ``on`` and ``emit``. One that is not active changes nothing.
            is_writer: Whether this process writes the file.
        """
        if self._viewed is not None:
            self._viewed.plugin(router, is_writer)
        elif router.is_active() if callable(router.is_active) else router.is_active:
            self._role.close()
            if is_writer:
                receiver = Receiver(*self._address.folder)
                self._become(Role(self._local_buffer(receiver)))
                self._main.open()
                self._buffer.drain()  # A purge must come before any sender's points.
                serve(router, receiver)
            else:
                self._become(BusSender(router, self._address.timeout))
        return self

    def _close_buffer(self) -> None:
        self._role.close()

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._viewed or self
        if (role := source._role.when_shared()) is not source._role:
            source._become(role)
        if source._purge:  # It must come before any worker's points.
            source._main.open()
            source._buffer.drain()
        return _copy, (type(self), self._address, self._settings, self._prefix, role.has_owner)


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
    writer._become(Worker(address) if has_owner else writer._role)
    if not has_owner and settings["write_to_disk"] and ray_is_usable():
        log.warning(
            "A DistributedWriter was pickled before Ray started; it writes to this node's %s.",
            printable(address.logdir),
        )
    return writer


class Role:
    """What a writer is to the others that share its file: where its calls go, and what closing and pickling mean.

    This base class is the role of a writer that has files of its own, and whose copies will too.
    """

    #: Whether copies send their calls to a Ray actor.
    has_owner = False

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer

    def when_shared(self) -> Role:
        """The role to go on in, now that others may come to share the file."""
        return self

    def close(self) -> None:
        self.buffer.close()


class RootWithoutRay(Role):
    """The writer that was constructed. It has files of its own until Ray runs."""

    def __init__(self, buffer: Buffer, address: Address) -> None:
        super().__init__(buffer)
        self._address = address

    def when_shared(self) -> Role:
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
        super().__init__(Sender(self.transport, is_root=True, on_burst=send_before_exit))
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
        super().__init__(Sender(OwnerTransport(address), is_root=False, on_burst=send_before_exit))


class BusSender(Role):
    """Sends its calls over the user's message bus."""

    def __init__(self, router: Router, timeout: float) -> None:
        # A bus's own handler may log, and could never receive the answer that it waited for.
        super().__init__(Sender(RouterTransport(router, timeout), is_root=False, may_block=False))

    def when_shared(self) -> Role:
        raise TypeError("A writer on a router cannot be pickled; create one in each process, and call plugin().")


class View(Role):
    """Shares another writer's buffer, which keeps their calls in order. Closing it leaves that writer open."""

    def close(self) -> None:
        self.buffer.release()
