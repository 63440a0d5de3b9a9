"""The pool of threads that brings local files to their final place, so that logging never waits for it."""

from __future__ import annotations

import atexit
import heapq
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.util import Finalize
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import TYPE_CHECKING, TypeVar

from tune_loggers.core import processes
from tune_loggers.core.problems import Problems
from tune_loggers.core.processes import start_thread

if TYPE_CHECKING:
    from tune_loggers.storage.uploaded import UploadedDirectory as Job

_Item = TypeVar("_Item")

#: How long ``flush``, ``close`` and the end of the process wait for storage that makes no progress.
PATIENCE_SECONDS = 30.0
#: How long they wait in all.
MAX_WAIT_SECONDS = 600.0
#: How many directories are uploaded at a time.
MAX_THREADS = 32

_THREAD_NAME = "tune_loggers uploader"
_MAX_HELPERS = 16
_SLOWEST_BYTES_A_SECOND = 2**20
_IDLE_SECONDS = 0.1  # A thread that has had no work for this long ends, unless it is the last.
_HEAD_START_SECONDS = 1e6  # more than any job has waited


class Uploader:
    """Runs due rounds in parallel, the longest overdue first. One job never has two rounds at once.

    A job is a directory to upload, and a round sends what is new in it.

    One idle thread waits for the next round that is due. When it starts that round, another thread takes over the
    waiting, and is started if need be. The threads are daemons, so that a request that hangs cannot stop an exit.
    Callers take no lock here, so a signal handler may call at any moment.
    """

    def __init__(self) -> None:
        processes.watch_for_forks(self)

    def after_fork(self) -> None:
        self._jobs: set[Job] = set()
        #: Each item has a job, when its next round is due, and whether a round of it has just ended.
        self._requests: SimpleQueue[tuple[Job, float, bool]] = SimpleQueue()
        # Threads are counted by numbers, since moving one between these needs no lock. A busy thread's is in neither.
        self._unstarted, self._idle = list(range(MAX_THREADS)), set[int]()
        self._unstarted_helpers = list(range(_MAX_HELPERS))
        # Only the thread that holds `_choosing` uses these three.
        self._choosing = threading.Lock()
        self._due: dict[Job, float] = {}
        self._queue: list[tuple[float, int, Job]] = []
        self._order = itertools.count()
        #: When a request last succeeded: of any job, and of each job that is in a round.
        self._progressed_at = 0.0
        self._running: dict[Job, float] = {}
        self._gave_up_at = -math.inf
        self._ends_with_process = False

    def schedule(self, job: Job, seconds: float) -> None:
        """Have a round of the job begin in at most ``seconds``, if a thread is free then."""
        self._jobs.add(job)
        self._requests.put((job, monotonic() + seconds, False))
        if not self._ends_with_process:
            self._ends_with_process = True
            atexit.register(self._at_exit)  # after pyarrow's own handler, so that ours runs first
            Finalize(None, self._at_exit, exitpriority=0)  # A child of multiprocessing runs only these.
        self._have_idle_thread()

    def schedule_first(self, job: Job) -> None:
        """Have a round of the job begin now, ahead of all that `schedule` has queued."""
        self.schedule(job, -_HEAD_START_SECONDS)

    def _have_idle_thread(self) -> None:
        with suppress(IndexError):  # All are busy, and the first to finish looks for more.
            if not self._idle:
                self._idle.add(number := self._unstarted.pop())
                if not start_thread(_THREAD_NAME, self._work, number, daemon=True):
                    self._retire(number)  # `wait` then does the work itself.

    def _retire(self, number: int) -> None:
        self._idle.discard(number)
        self._unstarted.append(number)

    def _work(self, number: int) -> None:
        while job := self._next_job():
            self._idle.discard(number)
            self._have_idle_thread()
            due = job.upload_round()
            self._idle.add(number)
            self._requests.put((job, math.inf if due is None else due, True))
        self._retire(number)
        if self._due or not self._requests.empty():  # The others may have counted on this thread.
            self._have_idle_thread()

    def _next_job(self) -> Job | None:
        """Wait for a round to be due. None if another thread is waiting for that already, or there are no jobs."""
        if not self._choosing.acquire(timeout=_IDLE_SECONDS):
            return None
        try:
            while self._due or self._running or not self._requests.empty():
                seconds = self._queue[0][0] - monotonic() if self._queue else math.inf
                try:
                    self._enqueue(*self._requests.get(timeout=min(max(seconds, 0), 3600)))
                except Empty:
                    if seconds <= 0:
                        due, _, job = heapq.heappop(self._queue)
                        if self._due.get(job) == due and job not in self._running:  # Otherwise the entry is outdated.
                            del self._due[job]
                            self._running[job] = self._progressed_at
                            return job
            self._queue.clear()
            return None
        finally:
            self._choosing.release()

    def _enqueue(self, job: Job, due: float, round_ended: bool) -> None:
        if round_ended:
            del self._running[job]
        earlier = self._due.get(job, math.inf)
        if due == earlier == math.inf:
            self._jobs.discard(job)
        elif due < earlier or round_ended:
            self._jobs.add(job)
            self._due[job] = min(due, earlier)
            heapq.heappush(self._queue, (self._due[job], next(self._order), job))

    def for_each(self, action: Callable[[_Item], object], items: list[_Item]) -> None:
        """Call ``action`` on the items side by side, and return when that is done. An error ends it, and is raised.

        Unlike a ``ThreadPoolExecutor``, this also works while the interpreter exits.
        """
        left, errors = iter(items), list[Exception]()  # The threads share the list's iterator.

        def work() -> None:
            try:
                for item in left:
                    if not errors:
                        action(item)
            except Exception as error:
                errors.append(error)

        def help_out(number: int) -> None:
            work()
            self._unstarted_helpers.append(number)

        helpers = []
        with suppress(IndexError):  # The other helpers are busy.
            for _ in range(len(items) - 1):
                helpers.append(start_thread(_THREAD_NAME, help_out, self._unstarted_helpers.pop(), daemon=True))
        work()
        for helper in filter(None, helpers):
            helper.join()
        if errors:
            raise errors[0]

    @contextmanager
    def request(self, job: Job, size: int = 0) -> Iterator[None]:
        """Wrap one request to storage, so that `wait` sees progress. It is allowed the time to send ``size`` bytes."""
        before = self._running.get(job, 0.0)
        self._note_progress(job, monotonic() + size / _SLOWEST_BYTES_A_SECOND)
        try:
            yield
            self._progressed_at = before = monotonic()
        finally:
            self._note_progress(job, before)

    def _note_progress(self, job: Job, time: float) -> None:
        if job in self._running:
            self._running[job] = time

    def wait(self, jobs: Iterable[Job]) -> None:
        """Return once these have stored what they were asked to, or say what each lacks."""
        started, waiting = monotonic(), list(jobs)
        while waiting := [job for job in waiting if job.is_waited_for]:
            now, running = monotonic(), self._running.copy()
            # Having just given up, there is no point in waiting as long again for each further logger.
            is_known_down = self._progressed_at < self._gave_up_at > started - PATIENCE_SECONDS
            patience = PATIENCE_SECONDS / 10 if is_known_down else PATIENCE_SECONDS
            queue_moved_at = max([self._progressed_at, *running.values()])
            for job in waiting:
                stuck_since = min(running.get(job, queue_moved_at), job.failing_since or now)
                if now > min(max(started, stuck_since) + patience, started + MAX_WAIT_SECONDS):
                    self._gave_up_at = now
                    job.report_missing()
            if len(self._unstarted) == MAX_THREADS:  # None could be started.
                waiting[0].upload_round()
            sleep(min((now - started) / 4, 0.002) + 0.0001 * len(waiting))

    def _at_exit(self) -> None:
        jobs = self._jobs.copy()
        for job in jobs:
            Problems().attempt(job.finish_at_exit)
        self.wait(jobs)


uploader = Uploader()
