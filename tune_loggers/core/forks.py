"""Notice forks without a system call per write."""

import os

#: Changes in a forked child, so that inherited objects can tell that they have moved.
pid = os.getpid()
#: Grows in both parent and child: from then on, either may share its files with the other.
count = 0


def _after_fork() -> None:
    global pid, count  # noqa: PLW0603
    pid = os.getpid()
    count += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_after_fork, after_in_child=_after_fork)
