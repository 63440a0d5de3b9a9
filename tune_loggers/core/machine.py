"""Measure a process and its children: their memory, its limit, and their use of CPUs and GPUs.

This module imports nothing of the package, since Ray is sent a copy of it for nodes that do not have the package.
"""

from __future__ import annotations

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

SystemSample = dict[str, Any]

_CGROUPS = Path("/sys/fs/cgroup")


class Sampler:
    """Remembers each process's CPU time, so that a sample has the use since the one before."""

    def __init__(self) -> None:
        #: By process id: when it was last sampled, and its CPU seconds by then.
        self._previous: dict[int, tuple[float, float]] = {}
        self._gpus: list[Any] | None = None

    def sample(self, pids: Collection[int]) -> dict[int, SystemSample]:
        """A sample of each of these processes that still exists. ``docs/formats.md`` has the fields."""
        import psutil

        children = defaultdict(list)
        for pid in psutil.pids():
            with suppress(psutil.Error):
                child = psutil.Process(pid)
                children[child.ppid()].append(child)
        samples, previous, self._previous = {}, self._previous, {}
        for pid in pids:
            with suppress(psutil.Error):
                tree = [psutil.Process(pid)]
                for process in tree:  # The list grows as it is walked.
                    tree += children.get(process.pid, ())
                now, (memory, cpu_seconds) = time.time(), _usage(tree)
                then, cpu_before = previous.get(pid, (tree[0].create_time(), 0.0))
                self._previous[pid] = now, cpu_seconds
                samples[pid] = {
                    "time": round(now, 3),
                    "memory_bytes": memory,
                    "memory_limit_bytes": min([psutil.virtual_memory().total, *_cgroup_limits(pid)]),
                    "cpu_percent": round(100 * max(cpu_seconds - cpu_before, 0) / max(now - then, 1e-3), 1),
                    **self._gpu_usage({process.pid for process in tree}),
                }
        return samples

    def _gpu_usage(self, pids: set[int]) -> SystemSample:
        """These processes' memory on all GPUs, and how busy the GPUs that they use are. Nothing if they use none."""
        memory, busy = 0, []
        with suppress(Exception):  # Most machines have no driver.
            import pynvml

            if self._gpus is None:
                self._gpus = []
                pynvml.nvmlInit()
                self._gpus = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
            for gpu in self._gpus:
                if own := [one for one in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu) if one.pid in pids]:
                    memory += sum(one.usedGpuMemory or 0 for one in own)
                    with suppress(pynvml.NVMLError):  # A GPU that is split by MIG does not say.
                        busy.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu)
        if not (memory or busy):
            return {}
        return {"gpu_memory_bytes": memory, "gpu_percent": sum(busy) / len(busy) if busy else None}


def _usage(tree: list[Any]) -> tuple[int, float]:
    """The memory and the CPU seconds of a process and its children."""
    import psutil

    memory, cpu_seconds = 0, 0.0
    for process in tree:
        with suppress(psutil.Error):  # A child may have ended.
            cpu_seconds += sum(process.cpu_times()[:4])  # with that of the children that it has waited for
            # Forked workers share most of their pages. The proportional set size counts each page once, but is slower.
            is_shared = len(tree) > 1 and psutil.LINUX
            memory += process.memory_full_info().pss if is_shared else process.memory_info().rss
    return memory, cpu_seconds


def _cgroup_limits(pid: int) -> Iterator[int]:
    """The memory limits of the process's control group and its parents, as a container or a Slurm job sets them."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):  # Version 2 of cgroups names none.
                for above in (Path(group), *Path(group).parents):
                    name = "memory.limit_in_bytes" if controllers else "memory.max"
                    with suppress(OSError, ValueError):  # "max" means no limit.
                        yield int((_CGROUPS / controllers / os.path.relpath(above, "/") / name).read_text())
