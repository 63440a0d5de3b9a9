"""The one thread that brings local files to their final place, so that logging never waits for it."""

from __future__ import annotations

import atexit
import heapq
import itertools
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing.util import Finalize
from typing import Protocol

from tune_loggers.core import forks
from tune_loggers.core.problems import Problems

#: How long ``flush``, ``close`` and the end of the process wait for storage that makes no progress.
PATIENCE_SECONDS = 30.0
#: How long they wait in all.
MAX_WAIT_SECONDS = 600.0

_SLOWEST_BYTES_A_SECOND = 2**20
_POLL_SECONDS = 0.005


class Job(Protocol):
    """A directory to publish, in rounds that each upload what is new. `Mirror` is the one kind."""

    #: Since when each round has failed, if the last one has.
    failing_since: float | None

    def publish(self) -> float | None:
        """Do one round, without raising. Returns the seconds until the next, or None if there is none."""

    def finish_at_exit(self) -> None: ...

    @property
    def is_waited_for(self) -> bool: ...

    def report_missing(self) -> None: ...


class _Publisher:
    """The thread runs only while there are jobs. It is a daemon, so that a request that hangs cannot stop an exit."""

    def __init__(self) -> None:
        self.after_fork()
        forks.watchers.add(self)

    def after_fork(self) -> None:
        # Neither needs a lock to add to, so a signal handler may do that at any moment.
        self._requests: list[tuple[float, Job]] = []
        self._running = threading.Lock()
        self._due: dict[Job, float] = {}
        self._ends_with_process = False
        self._gave_up_at = float("-inf")
        #: When storage last took something.
        self._progressed_at = 0.0

    def schedule(self, job: Job, seconds: float) -> None:
        """Have a round of the job begin within ``seconds``."""
        self._requests.append((time.monotonic() + seconds, job))
        if not self._ends_with_process:
            self._ends_with_process = True
            atexit.register(self._at_exit)  # after pyarrow's own handler, so that ours runs first
            Finalize(None, self._at_exit, exitpriority=0)  # A child of multiprocessing runs only these.
        if self._running.acquire(blocking=False):
            try:
                threading.Thread(target=self._run, name="tune_loggers publisher", daemon=True).start()
            except RuntimeError:  # The interpreter is exiting, and `wait` does the work itself.
                self._running.release()

    def _run(self) -> None:
        queue: list[tuple[float, int, Job]] = [(due, id(job), job) for job, due in self._due.items()]
        heapq.heapify(queue)
        order = itertools.count()
        while self._due or self._requests:
            while self._requests:
                due, job = self._requests[0]
                if due < self._due.get(job, float("inf")):
                    self._due[job] = due
                    heapq.heappush(queue, (due, next(order), job))
                del self._requests[0]
            if queue[0][0] > time.monotonic():
                time.sleep(0.02)
                continue
            due, _, job = heapq.heappop(queue)
            if self._due.get(job) == due:
                started, self._due[job] = time.monotonic(), float("inf")
                seconds = job.publish()
                if seconds is not None:
                    self._requests.append((started + seconds, job))
                elif self._due[job] == float("inf"):
                    del self._due[job]
        self._running.release()
        if self._requests:  # It came in just now.
            self.schedule(self._requests.pop()[1], 0)

    @contextmanager
    def uploading(self, size: int) -> Iterator[None]:
        """Storage says nothing while it takes a large file, so that counts as progress for as long as it may need."""
        before, self._progressed_at = self._progressed_at, time.monotonic() + size / _SLOWEST_BYTES_A_SECOND
        try:
            yield
            before = time.monotonic()
        finally:
            self._progressed_at = before

    def wait(self, jobs: Iterable[Job]) -> None:
        """Return once these have stored what they were asked to, or say what each lacks."""
        started, waiting = time.monotonic(), list(jobs)
        while waiting := [job for job in waiting if job.is_waited_for]:
            now = time.monotonic()
            # Having just given up, there is no point in waiting as long again for each further logger.
            is_known_down = self._progressed_at < self._gave_up_at > started - PATIENCE_SECONDS
            patience = PATIENCE_SECONDS / 10 if is_known_down else PATIENCE_SECONDS
            is_stuck = now > max(started, self._progressed_at) + patience or now > started + MAX_WAIT_SECONDS
            for job in waiting:
                if is_stuck or now > max(started, job.failing_since or now) + patience:
                    self._gave_up_at = now
                    job.report_missing()
            if not self._running.locked():
                waiting[0].publish()
            time.sleep(_POLL_SECONDS)

    def _at_exit(self) -> None:
        jobs = {*self._due.copy(), *(job for _, job in self._requests)}
        for job in jobs:
            Problems().attempt(job.finish_at_exit)
        self.wait(jobs)


publisher = _Publisher()
