"""``system.jsonl``: samples of a run's memory, CPU and GPU, in a file of their own so that results keep their keys."""

from __future__ import annotations

import math
from functools import cache
from time import monotonic

from tune_loggers.core import processes
from tune_loggers.core.json_text import to_json
from tune_loggers.core.machine import Sampler, SystemSample
from tune_loggers.core.names import SYSTEM_FILE
from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.formats.json.writer import JsonLines, as_object
from tune_loggers.storage.directory import Directory

FIELDS = ("time", "memory_bytes", "memory_limit_bytes", "cpu_percent", "gpu_memory_bytes", "gpu_percent")

_SLOW_SAMPLE_SECONDS = 0.05  # 0.5% of the default period


class _OwnProcess:
    """All runs in a process share its samples, so a thousand of them cost no more than one."""

    def __init__(self) -> None:
        self._sampler = Sampler()
        self._latest: SystemSample = {}
        self._taken_at, self._slowness = -math.inf, 1.0

    def sample(self, every: float) -> tuple[SystemSample, float]:
        """The latest sample, and when the next is due. Training waits for a sample, so slow ones come less often."""
        if (now := monotonic()) >= self._taken_at + every * self._slowness:
            self._latest = self._sampler.sample([processes.pid])[processes.pid]
            self._taken_at, self._slowness = now, max(1, (monotonic() - now) / _SLOW_SAMPLE_SECONDS)
        return self._latest, self._taken_at + every * self._slowness


@cache
def _own_process(pid: int) -> _OwnProcess:
    return _OwnProcess()


class SystemFile:
    """Nothing here raises, even under ``strict=True``. Whoever calls a method holds the directory's lock."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._file: JsonLines | None = None
        self._every = math.inf
        #: When to call `sample_this_process`, by ``time.monotonic``.
        self.due = math.inf

    def sample_every(self, seconds: float | None) -> None:
        self._every = seconds or math.inf
        self.due = monotonic() + self._every

    def sample_this_process(self) -> None:
        self.due = monotonic() + self._every
        with ignoring(Exception):
            sample, self.due = _own_process(processes.pid).sample(self._every)
            self.add(sample)

    def add(self, sample: SystemSample) -> None:
        with ignoring(OSError):
            self._file = self._file or JsonLines(self._directory, SYSTEM_FILE, Problems())
            self._file.send(line := to_json(sample) + b"\n", len(line))

    def close(self) -> None:
        if self._file:
            self._file.close()


def parse_samples(data: bytes) -> list[SystemSample]:
    """The samples in a ``system.jsonl``. Damaged lines are skipped."""
    lines = filter(None, map(as_object, data.splitlines()))
    samples = ({name: line[name] for name in FIELDS if type(line.get(name)) in (int, float)} for line in lines)
    return [sample for sample in samples if sample.keys() >= set(FIELDS[:3])]
