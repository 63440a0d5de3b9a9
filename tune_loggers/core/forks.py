"""Notice forks without a system call per write. This is the package's only fork hook."""

import os
from typing import Protocol
from weakref import WeakSet


class _Watcher(Protocol):
    def after_fork(self) -> None: ...


#: Changes in a forked child, so that inherited objects can tell that they have moved.
pid = os.getpid()
#: Each of these has its ``after_fork`` called in a forked child, to drop its parent's locks and work.
watchers: WeakSet[_Watcher] = WeakSet()


def _after_fork() -> None:
    global pid  # noqa: PLW0603
    pid = os.getpid()
    for watcher in list(watchers):
        watcher.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
