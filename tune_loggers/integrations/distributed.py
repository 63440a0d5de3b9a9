"""One event file, written from many processes."""

from __future__ import annotations

import os
from operator import itemgetter
from typing import Any, ClassVar
from weakref import WeakSet, WeakValueDictionary

from tune_loggers.core.problems import log
from tune_loggers.integrations.owner import Address, OwnerSender, RootSender, ray_is_usable
from tune_loggers.storage.location import StrPath, printable
from tune_loggers.storage.store import checked_destination
from tune_loggers.writers.buffer import Buffer, SummaryFiles
from tune_loggers.writers.remote import BusSender, Receiver, Router, serve
from tune_loggers.writers.summary_writer import SummaryWriter

# The writers constructed in this process. A copy unpickled here, as Tune makes of a config, shares the root's buffer.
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
    #: True for the root while it has files of its own, because Ray does not run yet.
    _waits_for_ray = False
    #: For a view, as `with_prefix` makes, the writer it was made from. They share a buffer, which keeps calls in order.
    _base: DistributedWriter | None = None

    def __init__(self, logdir: StrPath | None = None, *args: Any, timeout: float = 120.0, **kwargs: Any) -> None:
        self._init_unconnected(os.urandom(16).hex(), timeout, "", logdir, *args, **kwargs)
        _roots[self._address.name] = self
        if self._settings["write_to_disk"]:
            files = SummaryFiles(*self._address.file_settings)
            if files.is_uploaded:  # The local copy is the owner's to make.
                checked_destination(self._path, self._address.filesystem)
            else:
                self._make_directory(files)
            self._waits_for_ray = True
            self._start_owner_if_ray_runs()

    def _create_files(self, files: SummaryFiles) -> None:
        """Nothing is created yet, since usually another process writes the files."""

    def _init_unconnected(self, name: str, timeout: float, prefix: str, *args: Any, **kwargs: Any) -> None:
        self._views: WeakSet[DistributedWriter] = WeakSet()
        SummaryWriter.__init__(self, *args, **kwargs)
        suffix, filesystem, upload_every = itemgetter("filename_suffix", "filesystem", "upload_every")(self._settings)
        self._address: Address = Address(name, self._path, suffix, timeout, filesystem, upload_every)
        self._prefix = prefix

    def _start_owner_if_ray_runs(self) -> None:
        if self._waits_for_ray and ray_is_usable():
            self._buffer.close()
            self._use_buffer(RootSender(self._address))

    def _use_buffer(self, buffer: Buffer) -> None:
        self._waits_for_ray = False
        super()._use_buffer(buffer)
        for view in self._views:
            view._use_buffer(buffer)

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
        base = self._base or self
        view = _unconnected(type(self), self._address, self._settings, prefix)
        view._base, view._own_tags = base, base._own_tags
        base._views.add(view)
        base._main.write_opening()
        view._use_buffer(base._buffer)
        return view

    def _release_when_dropped(self, buffer: Buffer) -> None:
        if self._base is None:
            super()._release_when_dropped(buffer)

    def plugin(self, router: Router, is_writer: bool = False) -> DistributedWriter:
        """Run over your own message bus instead of Ray. One process must have ``is_writer=True``.

        Args:
            router: Has ``is_active``, ``on`` and ``emit``. One that is not active changes nothing.
            is_writer: Whether this process writes the file.
        """
        if self._base is not None:
            self._base.plugin(router, is_writer)
        elif router.is_active() if callable(router.is_active) else router.is_active:
            self._buffer.close()
            if is_writer:
                receiver = Receiver(*self._address.file_settings)
                self._use_buffer(self._local_buffer(receiver))
                self._main.write_opening()
                self._buffer.drain()  # A purge must come before any sender's points.
                serve(router, receiver)
            else:
                self._use_buffer(BusSender(router, self._address.timeout))
        return self

    def _close_buffer(self) -> None:
        if self._base is None:
            self._buffer.close()
        else:  # The writer that it was made from stays open.
            self._buffer.release()

    def __reduce__(self) -> tuple[Any, ...]:
        source = self._base or self
        if isinstance(source._buffer, BusSender):
            raise TypeError("A writer on a router cannot be pickled; create one in each process, and call plugin().")
        source._start_owner_if_ray_runs()
        if source._purge:  # The marker for purge_step must come before any worker's points.
            source._main.write_opening()
            source._buffer.drain()
        return _copy, (type(self), self._address, self._settings, self._prefix, isinstance(source._buffer, OwnerSender))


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
    writer._use_buffer(OwnerSender(address) if has_owner else writer._buffer)
    if not has_owner and settings["write_to_disk"] and ray_is_usable():
        log.warning(
            "A DistributedWriter was pickled before Ray started; it writes to this node's %s.",
            printable(address.logdir),
        )
    return writer
