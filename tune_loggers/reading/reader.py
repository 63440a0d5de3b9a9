"""Read the trials under a path, several at a time."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, WALL_TIME, Wanted, everything
from tune_loggers.core.decoding import BLOCK_BYTES, UnreadableError
from tune_loggers.core.names import PARAMS_JSON
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.core.text import listed
from tune_loggers.core.values import grouped
from tune_loggers.reading.axis import FOREIGN_STEP_KEYS
from tune_loggers.reading.jobs import read_family
from tune_loggers.reading.runs import StoredRun
from tune_loggers.reading.search import REQUESTS_AT_ONCE, Paths, as_list, find_runs
from tune_loggers.reading.sources import Request
from tune_loggers.reading.trial import Trial, read_trial
from tune_loggers.storage.pieces import Stamp

_Item = TypeVar("_Item")


class _Outcome(NamedTuple):
    """What was read of one family of runs; see `reading.jobs`. Most families are a single run."""

    trials: list[Trial]
    #: Why a run could not be read, by its name.
    unreadable: dict[str, str]


_MAX_THREADS = 8
_MAX_NAMED = 10
_RUNS_SAMPLED = 10


class Reader:
    """The trials under a path. One that cannot be read is reported, and the others are still read.

    ``columns`` tells by a flat name whether a metric is wanted. No other column is parsed, except the counters of
    the steps and restarts, which stay in the tables. The other arguments are those of `Sweep`.
    """

    def __init__(
        self,
        path: Paths,
        *,
        all_rows: bool = False,
        columns: Wanted = everything,
        step_key: str | None = None,
        wall_time: bool = False,
        filesystem: Any = None,
        mask_secrets: bool = True,
    ) -> None:
        if step_key is not None and not (isinstance(step_key, str) and step_key):
            raise ValueError(f"'step_key' must be the name of a column, or None, not {step_key!r}.")
        self._find = partial(find_runs, as_list(path), filesystem, mask_secrets)
        self._request = Request(all_rows, columns, step_key, wall_time)
        #: The names of all columns in the trials that have been read, wanted or not.
        self.column_names = self._request.names_seen
        self._cache: list[_CachedTrial] = []
        self._said: set[str] = set()
        #: Every run that was found, also those without results.
        self.runs = self._find()
        #: Why a run was left out, by its name.
        self.unreadable: dict[str, str] = {}
        #: How many results a trial's files lack, by its name.
        self.incomplete: dict[str, int] = {}
        #: The runs that gave no trial, whether they are empty or unreadable.
        self.without_results: list[StoredRun] = []

    def trials(self, progress: bool = False) -> Iterator[Trial]:
        """Each trial that has results, a few in memory at a time."""
        superseded = 0
        for trial in self._trials_in(self._outcomes(_families(self.runs), progress)):
            superseded += trial.superseded
            yield trial
        if superseded:
            log.info("Left out %d row(s) that a restore superseded; --all-rows keeps them.", superseded)

    def refresh(self, progress: bool = False) -> list[Trial]:
        """Look for new runs, and return all trials. They are kept, and later only changed ones are read again."""
        is_first = not self._cache  # Then the runs have only just been found.
        self._cache = _carried_over(self._cache, self.runs if is_first else self._find())
        self.runs = [run for cached in self._cache for run in cached.runs]
        due = [cached for cached in self._cache if cached.is_due]
        for outcome, cached in zip(self._outcomes([one.runs for one in due], progress and is_first), due, strict=True):
            # A run that had trouble stays due, since the cause may pass, as when it is the network.
            cached.outcome, cached.is_due = outcome, bool(outcome.unreadable or any(r.failures for r in cached.runs))
        return list(self._trials_in(cached.outcome for cached in self._cache))

    def _trials_in(self, outcomes: Iterable[_Outcome]) -> Iterator[Trial]:
        """Yield the trials, and record which runs were unreadable, incomplete or empty."""
        self.unreadable, self.incomplete = {}, {}
        read, counted, untimed = set[StoredRun](), [], []
        for outcome in outcomes:
            self.unreadable |= outcome.unreadable
            for trial in outcome.trials:
                read.update([trial.run, *trial.others])
                if trial.missing:
                    self.incomplete[trial.name] = trial.missing
                if trial.step_key is None:
                    counted.append(trial.run)
                if self._request.wall_time and trial.table[WALL_TIME].null_count:
                    untimed.append(trial.run.name)
                yield trial
        self.without_results = [run for run in self.runs if run not in read]
        if counted:
            self._say_that_rows_are_counted(counted)
        if second := [one.name for run in self.runs if run.is_rays for one in run.second_logs]:
            text = f"Passed over {listed(second, _MAX_NAMED)}, where another tool logged the same trial"
            self._say_once("second logs", log.info, f"{text}; give that path to read it.")
        if untimed:
            text = f"{len(untimed)} trial(s), such as {untimed[0]}, have rows whose time was not logged"
            self._say_once("times", log.warning, f"{text}; their wall_time is empty.")

    def _say_that_rows_are_counted(self, runs: list[StoredRun]) -> None:
        # A metric called "step" has been renamed "step (2)", since the x axis has that name.
        logged = {name.removesuffix(" (2)") for name in self.column_names - {STEP}}
        key = next((key for key in FOREIGN_STEP_KEYS if key in logged), None)
        advice = f"step_key={key!r} or --x {key} chooses that column" if key else "step_key= or --x chooses a column"
        # In our own runs, the count of results is the axis that TensorBoard shows too.
        say = log.warning if key or any(run.is_foreign for run in runs) else log.info
        text = f"The steps of {len(runs)} trial(s), such as {runs[0].name}, are only row numbers; {advice}."
        self._say_once("steps", say, text)

    def _say_once(self, topic: str, say: Callable[..., None], text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say("%s", text)

    def finish(self, strict: bool = False, expects_all_rows: bool = True) -> None:
        """Warn of the `problems`. Under ``strict`` they are a ``ValueError``."""
        problems = list(self.problems())
        if strict and problems:
            raise ValueError(" ".join(message for message, _ in problems))
        for message, names in problems:
            is_serious = expects_all_rows or names[0] in self.unreadable
            self._say_once(message, log.warning if is_serious else log.info, message)

    def problems(self) -> Iterator[tuple[str, list[str]]]:
        """Sentences on what the files lack, each with the names of the runs that it is about."""
        if names := [name for name in self.incomplete if name not in self.unreadable]:
            counts = listed([f"{name} ({self.incomplete[name]:,})" for name in names], _MAX_NAMED)
            yield f"Results are missing from the files of {len(names):,} trial(s): {counts}.", names
        if names := list(self.unreadable):
            yield f"Left out {len(names)} of {len(self.runs)} runs as unreadable: {self.causes()}.", names

    def causes(self) -> str:
        """The names of the `unreadable` runs, with why each could not be read."""
        names_by_cause = grouped(self.unreadable, self.unreadable.__getitem__)
        return "; ".join(f"{', '.join(names)} ({cause})" for cause, names in names_by_cause.items())

    def _outcomes(self, families: Sequence[list[StoredRun]], progress: bool) -> Iterator[_Outcome]:
        """Read each family, in order. Threads read ahead, since storage, numpy and Arrow release the GIL."""
        runs = [family[0] for family in families]
        is_remote = any(run.folder.source is not None for run in runs)
        sample = runs[:: len(runs) // _RUNS_SAMPLED + 1]
        # Small local files are mostly Python's work, which threads cannot do at the same time.
        if not is_remote and all(run.is_small(name) for run in sample for name in run.stamps()):
            yield from map(self._read, with_progress(families, "Reading", progress))
            return
        # glibc keeps freed memory up to twice the largest block that it has freed. Without this one, which is never
        # touched, it would hand each trial's buffers back to the system, and reading would take a third longer.
        np.empty(4 * BLOCK_BYTES, np.uint8)
        threads = REQUESTS_AT_ONCE if is_remote else min(max(pa.cpu_count(), 2), _MAX_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            futures = (pool.submit(self._read, family) for family in families)
            reading = deque(islice(futures, threads + 1))
            for _ in with_progress(families, "Reading", progress):
                outcome = reading.popleft().result()
                reading.extend(islice(futures, 1))
                yield outcome

    def _read(self, family: list[StoredRun]) -> _Outcome:
        unreadable: dict[str, str] = {}

        def note(error: Exception, runs: list[StoredRun]) -> None:
            kind = "" if isinstance(error, UnreadableError) else f"{type(error).__name__}: "
            unreadable.update({run.name: f"{kind}{error}".removesuffix(": ") for run in runs})

        def read(run: StoredRun, request: Request) -> Trial | None:
            try:
                return read_trial(run, request)
            except Exception as error:
                note(error, [run])
                return None

        try:
            return _Outcome(read_family(family, read, self._request), unreadable)
        except Exception as error:
            note(error, family)
            return _Outcome([], unreadable)


def _families(runs: Iterable[StoredRun]) -> list[list[StoredRun]]:
    """Each of these runs, with those that it must be read together with."""
    return list({(family := run.family or [run])[0]: family for run in runs}.values())


@dataclass
class _CachedTrial:
    runs: list[StoredRun]
    #: All that its trials were made from.
    state: object
    outcome: _Outcome = field(default_factory=lambda: _Outcome([], {}))
    is_due: bool = True


def _carried_over(earlier: list[_CachedTrial], runs: list[StoredRun]) -> list[_CachedTrial]:
    """For each family of the runs just found, what was cached if it has not changed, and else an entry that is due."""
    by_path = {(run.folder.path, run.only_file): (cached, run) for cached in earlier for run in cached.runs}
    stamps, carried, current = cache(StoredRun.stamps), [], dict[StoredRun, StoredRun]()
    for family in _families(runs):
        old, state = None, [_state(run, stamps) for run in family]
        for run in reversed(family):
            old, old_run = by_path.get((run.folder.path, run.only_file), (None, run))
            run.warned = old_run.warned
        carried.append(old if old and old.state == state and not old.is_due else _CachedTrial(family, state))
        current.update(zip(family, carried[-1].runs, strict=True))
    for run, cached_run in current.items():
        if cached_run is not run:  # Its relatives may have changed, and a sub-run has its parent's status.
            cached_run.parent = run.parent and current.get(run.parent, run.parent)
            cached_run.children = [current[child] for child in run.children]
    return carried


def _state(run: StoredRun, stamps: Callable[[StoredRun], dict[str, Stamp]]) -> object:
    """All that a run's table depends on. Without ``params.json``, its config may come from a run above or below."""
    state: list[object] = [run.name, run.under_pbt, stamps(run)]
    if run.job:
        state += [stamps(run.job), run.job.logs_below, *map(stamps, run.second_logs)]
    if PARAMS_JSON not in stamps(run) and run.parent is None:
        state += map(stamps, run.children)
    while PARAMS_JSON not in stamps(run) and run.parent is not None:
        run = run.parent
        state.append(stamps(run).get(PARAMS_JSON) or (stamps(run), len(run.children)))
    return state


def with_progress(items: Sequence[_Item], description: str, show: bool) -> Iterable[_Item]:
    """The items, with a progress bar if standard error is a terminal."""
    if not (show and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, description=description)


class Selection:
    """The columns that ``include`` and ``exclude`` keep."""

    def __init__(self, include: Globs, exclude: Globs, wall_time: bool = False) -> None:
        self.include = patterns = as_globs("include", include)
        if patterns is not None and not any(pattern.startswith("config") for pattern in patterns):
            patterns += ("config/*",)
        wants, added = TagFilter(patterns, exclude), [TRIAL, STEP] + [WALL_TIME] * wall_time
        self.keeps: Wanted = cache(lambda name: name in added or wants(name))

    def apply(self, table: pa.Table) -> pa.Table:
        """Only the kept columns. A trial's table as read also has its whole config, and the counters of its steps."""
        return table.select([index for index, name in enumerate(table.schema.names) if self.keeps(name)])
