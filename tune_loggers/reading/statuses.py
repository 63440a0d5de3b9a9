"""What is known of each trial apart from its metrics: its sweep, status, error, progress and config."""

from __future__ import annotations

import posixpath
import re
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from tune_loggers.core.columns import STEP, config_at, floats_of, has_column, value_at
from tune_loggers.core.machine import SystemSample
from tune_loggers.core.names import CONFIG, PARAMS_JSON, SYSTEM_FILE
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.record import (
    ENDED,
    FAILED,
    FINISHED,
    INTERRUPTED,
    MAX_MESSAGE_CHARS,
    OPENED,
    PAUSED,
    REPLACED,
    RESTARTED,
    RESUMED,
    RUNNING,
    UNKNOWN,
    Entry,
    Record,
    error_in_traceback,
)
from tune_loggers.formats.system import parse_samples
from tune_loggers.reading.configs import FlatConfig, flat_config, nested, params_of
from tune_loggers.reading.experiment import (
    PENDING,
    Experiment,
    RayTrial,
    last_failure,
    with_names_of_objects,
)
from tune_loggers.reading.notes import Note, exclusion_in, notes_in
from tune_loggers.reading.runs import ERROR_FILE, StoredRun
from tune_loggers.reading.search import find_runs
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial

STATUSES = (RUNNING, PAUSED, PENDING, FINISHED, FAILED, INTERRUPTED, REPLACED, UNKNOWN)
#: The statuses of a trial that may yet get more results.
LIVE = (RUNNING, PAUSED, PENDING)
#: The columns that `Statuses` looks at, where a trial has them.
STATUS_COLUMNS = frozenset({"done", "timestamp", "trial_id"})

# A bucket can be a minute behind, and a trial may load its data for long before its first result.
_STALLED_PACES, _STALLED_SECONDS, _STALLED_WITHOUT_RESULTS_SECONDS = 5, 120, 3600
# Another machine's process cannot be seen. It counts as gone once it is silent for a day, and for 20 times its pace.
_LOST_PACES, _LOST_SECONDS = 20, 86400

#: How the error of a trial begins that may have run out of memory.
NEAR_ITS_LIMIT = "memory reached"
# Memory goes on growing after the last sample, and other processes need some too.
_SHARE_NEAR_THE_LIMIT = 0.8


@dataclass(eq=False)
class TrialInfo:
    """A trial's description. It holds no results, so one can be kept for every trial of a large sweep."""

    name: str
    sweep: str
    folder: StoredPath
    status: str
    #: The credentials that were found in its files, to mask them in any other text about this trial.
    secrets: Secrets
    trial_id: str | None = None
    #: One line. A trial that was retried has one too, whatever its status.
    error: str | None = None
    tags: list[str] = field(default_factory=list)
    #: None for a trial that cannot be read.
    results: int | None = 0
    step: float | None = None
    #: When the last result came, in seconds since 1970.
    updated: float | None = None
    first_config: FlatConfig = field(default_factory=dict)
    config: FlatConfig = field(default_factory=dict)
    #: See `Trial.part`.
    part: str = ""
    #: How many results the files should have, and lack.
    missing_results: int = 0
    #: Whether a scheduler or stopper ended it; and whether that was before the others' length.
    was_stopped: bool = False
    stopped_early: bool = False
    #: The nested config that it was started with. Its results' own may differ, since RLlib fills in defaults.
    given_config: Any = None
    record: Record = field(default_factory=Record)
    #: When it began, in seconds since 1970; and the longest time between two results, or else the usual one.
    started: float | None = None
    pace: float = 0
    #: Whether its process has gone without closing it.
    is_dead: bool = False
    #: See `RayTrial.tuner`.
    tuner: int | None = None
    #: Which process of a distributed job wrote it, and an id that the job's processes share.
    rank: int | None = None
    job: str | None = None
    #: Whether a lower rank of its job has logged too, and stands for the job in counts.
    is_further_rank: bool = False
    #: See `Experiment.confirmation`.
    confirmation: dict[str, Any] | None = None
    #: The run that has its record and its samples.
    run: StoredRun | None = None
    sweep_folder: StoredPath | None = None
    #: The name of the run that it is read from. For other tools' logs, that may not be its own.
    source: str | None = None
    #: Whether another tool wrote it; and see `Trial.doubt`.
    is_foreign: bool = False
    doubt: str | None = None
    #: Its own notes, and its sweep's.
    notes: list[Note] = field(default_factory=list)
    #: The ``time_total_s`` of its last result.
    rays_seconds: float | None = None

    @property
    def exclusion(self) -> str | None:
        """Why a note leaves it out of the answers, if one does."""
        return exclusion_in(self.notes)

    @property
    def excluded(self) -> bool:
        return self.exclusion is not None

    @property
    def samples(self) -> list[SystemSample]:
        """The samples of its memory, CPU and GPU. They are read from the file each time."""
        with suppress(OSError):
            if self.run and SYSTEM_FILE in self.run.folder.pieces:
                return parse_samples(self.run.read(SYSTEM_FILE, b"".join))
        return []

    @property
    def seconds(self) -> float | None:
        """How long it has run, without pauses. The record comes first, since Ray's clock includes a PBT donor's."""
        if self.record:
            end = time.time() if self.status == RUNNING else self.updated or 0
            return self.record.running_time(end, lambda: self.samples)
        return self.rays_seconds

    @property
    def nested_config(self) -> dict[str, Any]:
        """The config as it was given to training or, if no file has that, as its first result had it."""
        if isinstance(self.given_config, dict) and self.given_config:
            return self.given_config
        return nested(self.first_config)

    def is_stalled(self, limit: float | None = None) -> bool:
        """Whether it is dead, or has been silent for ``limit`` seconds. The default follows from its own pace."""
        if self.status != RUNNING:
            return self.is_dead
        own = max(_STALLED_PACES * self.pace, _STALLED_SECONDS) if self.results else _STALLED_WITHOUT_RESULTS_SECONDS
        return _silence(self) > (own if limit is None else limit)

    @property
    def is_sound(self) -> bool:
        """Whether its values may win a ranking, or go into a mean."""
        return self.status not in (FAILED, REPLACED)


class Statuses:
    """Describes trials from their run records and, where those are silent, from Ray's own files."""

    def __init__(self) -> None:
        self._experiments: dict[str, Experiment] = {}
        self._sweeps: dict[str, str] = {}
        #: By trial name: what a description was made from, and the description.
        self._known: dict[str, tuple[tuple[Any, ...], TrialInfo]] = {}

    def refresh(self) -> None:
        for experiment in self._experiments.values():
            experiment.refresh()

    def describe(self, run: StoredRun, trial: Trial | None, unreadable: str | None = None) -> TrialInfo:
        """Describe a trial. If nothing has changed since the last call, this returns the same object."""
        owner = _owner(run, trial) if trial else run
        name, home = (trial.name, trial.home or owner) if trial else (run.name, owner)
        experiment, record = self.experiment(home), owner.record
        first_opened = next(record.of_kind(OPENED), {})
        trial_id = first_opened.get("trial_id") or (trial and _last(trial.table, "trial_id"))
        rays = experiment.trial_in(owner.folder.name, trial_id)
        status = _status(owner, rays, trial)
        if not rays and first_opened.get("trial_id") and experiment.has_forgotten(first_opened.get("time", 0)):
            status = REPLACED
        is_alive = record.is_alive() if status in (RUNNING, PAUSED) else None
        status = INTERRUPTED if is_alive is False else status
        folders = {one.folder for one in (owner, owner.job) if one}
        file_counts = sum(len(folder.stamps) for folder in folders), len(experiment.notes)
        sources = status, file_counts, len(record.entries), unreadable, trial and weakref.ref(trial.table)
        if name in self._known and self._known[name][0] == sources:
            return self._known[name][1]

        folder = trial.home.folder if trial and trial.home else run.folder
        is_one_of_a_file = bool(trial and trial.is_one_of_a_file)  # Then its file, with several seeds, is its sweep.
        sweep = home.name if is_one_of_a_file else self._sweep(home)
        info = TrialInfo(name, sweep, folder, status, owner.secrets, record=record, run=owner, source=run.name)
        info.sweep_folder = folder if is_one_of_a_file or _is_lone_file(home) else home.folder.parent
        info.is_foreign, info.is_dead, info.confirmation = not owner.is_rays, is_alive is False, experiment.confirmation
        info.notes = notes_in(*folders, others=experiment.notes)
        opened = _add_identity(info, owner, rays)
        if trial:
            _add_progress(info, trial)
            if CONFIG not in opened:
                info.given_config = with_names_of_objects(info.given_config, info.first_config)
        else:
            info.given_config = opened.get(CONFIG) or params_of(run) or info.given_config
            info.first_config = info.config = flat_config(info.given_config)
        info.missing_results = _missing_results(run, rays if owner is run else None, trial, status)
        info.started = first_opened.get("time") or (rays and rays.started) or info.started
        if info.results and info.updated and info.started and not info.pace:
            info.pace = max(info.updated - info.started, 0) / info.results
        info.error = "its process ended without closing it" if info.is_dead else _error(owner, status)
        if status == RUNNING and not is_alive and _silence(info) > max(_LOST_PACES * info.pace, _LOST_SECONDS):
            info.status, info.is_dead, info.error = UNKNOWN, True, "it was never closed, and has long been silent"
        if info.error and (info.is_dead or status == FAILED):
            info.error = _with_memory(info.error, [one for one in info.samples if one["time"] >= opened.get("time", 0)])
        if unreadable:
            info.results, info.error = None, f"cannot be read: {unreadable}"
        self._known[name] = sources, info
        return info

    def without_logs(self, runs: Iterable[StoredRun], is_wanted: Callable[[StoredPath], bool]) -> Iterator[TrialInfo]:
        """The trials that only Ray's state knows, of those sweeps whose folder ``is_wanted``."""
        found = {run.folder.path: run for run in runs}
        prefixes = {posixpath.dirname(path): posixpath.dirname(run.name) for path, run in found.items()}
        for path, experiment in self._experiments.items():
            for name, rays in experiment.trials.items() if is_wanted(experiment.folder) else ():
                if rays.trial_id not in experiment.renamed and f"{path}/{name}" not in found:
                    folder = experiment.folder / name
                    whole_name = folder.masked(valid_text(posixpath.join(prefixes.get(path, ""), name)))
                    yield self.describe(StoredRun(whole_name, folder), None)

    def experiment(self, run: StoredRun) -> Experiment:
        path = run.folder.path.rpartition("/")[0]
        if path not in self._experiments:
            self._experiments[path] = Experiment(run.folder.parent)
        return self._experiments[path]

    def _sweep(self, run: StoredRun) -> str:
        """The name of a run's sweep: the directory part of the run's name, or else the name of the folder above."""
        path = run.folder.path if _is_lone_file(run) else run.folder.path.rpartition("/")[0]
        if path not in self._sweeps:
            name = (not run.only_file and posixpath.dirname(run.name)) or valid_text(posixpath.basename(path))
            self._sweeps[path] = unused_name(name, self._sweeps.values())
        return self._sweeps[path]


def _is_lone_file(run: StoredRun) -> bool:
    """Whether another tool's log was given by its own path. Then the file is the trial, and not its directory."""
    return bool(run.only_file and run.is_foreign)


def _owner(run: StoredRun, trial: Trial) -> StoredRun:
    """The run that has a trial's status: itself or, for a sub-run, the nearest one above with a record or params."""
    owner = run
    while not (owner.record or PARAMS_JSON in owner.files):
        if owner.parent is None:
            return owner if trial.part else run
        owner = owner.parent
    return owner


def _add_identity(info: TrialInfo, run: StoredRun, rays: RayTrial | None) -> Entry:
    """Fill in its id, tags, rank and given config. Returns the latest opening that has a config, or an empty one."""
    openings = [entry for entry in run.record.of_kind(OPENED) if CONFIG in entry]
    opened = openings[-1] if openings else {}
    info.trial_id, info.tuner = (rays.trial_id, rays.tuner) if rays else (opened.get("trial_id"), None)
    tags = [*(entry.get("tags") or () for entry in openings), *(note.tags for note in info.notes)]
    info.tags = list(dict.fromkeys(str(tag) for some in tags for tag in some))
    info.rank, info.job = opened.get("rank"), opened.get("job")
    info.was_stopped = info.status == FINISHED and bool(run.record.last(ENDED).get("stopped"))
    # Only Ray's state still has the credentials, which Ray's error.txt and the trial's output may quote.
    is_needed = info.status == FAILED or ERROR_FILE in run.folder.stamps or not opened.get(CONFIG)
    rays_config = run.secrets.masked_config(rays.config) if rays and is_needed else None
    info.given_config = opened.get(CONFIG) or rays_config
    return opened


def _status(run: StoredRun, rays: RayTrial | None, trial: Trial | None) -> str:
    status = run.record.status
    if rays and rays.status == REPLACED:
        return REPLACED
    # When time_budget_s or fail_fast ends a sweep, Tune calls the trials that never ran terminated too.
    if rays and not trial and rays.status == FINISHED and not rays.iteration:
        rays = rays._replace(status=INTERRUPTED)
    if status == RUNNING:  # A writer that was killed never said how it ended, but Ray may have seen it since.
        since = run.record.last(OPENED, RESTARTED, RESUMED).get("time", 0)
        has_ended = rays and rays.status in (FINISHED, FAILED, INTERRUPTED) and rays.written > since
        return rays.status if rays and has_ended else RUNNING
    if status != UNKNOWN:
        return status
    if rays and rays.status in (FINISHED, FAILED):
        return rays.status
    if trial and _last(trial.table, "done") is True:  # Ray's state can be some seconds behind.
        return FINISHED
    if trial and rays and rays.status == PENDING and (_last_written(run) or 0) > rays.written:
        return RUNNING
    return rays.status if rays else UNKNOWN


def _silence(info: TrialInfo) -> float:
    """Seconds since its last result, or since it was opened or resumed after that."""
    last = info.record.last(OPENED, RESUMED)
    is_after_the_results = max(last.get("rows", {}).values(), default=0) >= (info.results or 0)
    since = max(info.updated or 0, last.get("time", 0) if is_after_the_results else 0) or info.started
    return time.time() - since if since else 0


def _missing_results(run: StoredRun, rays: RayTrial | None, trial: Trial | None, status: str) -> int:
    reported = rays.iteration if rays and rays.status == FINISHED else 0
    if trial is None:  # A trial that finished has had at least one.
        return max(run.recorded_results, reported, status == FINISHED)
    is_counted_by_ray_alone = trial.iterations is not None and not run.record
    return trial.missing + (max(reported - (trial.iterations or 0), 0) if is_counted_by_ray_alone else 0)


def _error(run: StoredRun, status: str) -> str | None:
    error = run.record.last(ENDED).get("error") if status != RUNNING else None
    retries = [entry["error"] for entry in run.record.of_kind(RESTARTED) if entry.get("error")]
    if not error and (status == FAILED or (ERROR_FILE in run.folder.stamps and not retries)):
        error = (failure := last_failure(run.folder)) and error_in_traceback(failure)
    error = error or (retries[-1] if retries else None)
    if not isinstance(error, dict):
        return None
    for origin in run.record.origins:  # The error may quote a credential that only the diff shows.
        run.secrets.masked_diff(diff_of(origin, run.record, run.folder) or b"")
    message = " ".join(run.secrets.masked_text(str(error.get("message", ""))).split())
    if len(str(error.get("message"))) >= MAX_MESSAGE_CHARS:
        message += " [...]"
    return valid_text(f"{error.get('type', 'Error')}: {message}".removesuffix(": "))


def _with_memory(error: str, samples: list[SystemSample]) -> str:
    """The error of a trial that failed or died, which begins with its memory if that may be the cause."""
    whole = error  # Ray's texts for a killed process go on for many lines, so they are replaced.
    if "due to the node running low on memory" in error:
        node = re.search(r"was ([\d.]+)GB / ([\d.]+)GB", error)
        used = f" ({float(node[1]):.3g} of {float(node[2]):.3g} GB)" if node else ""
        error = f"Ray killed it because its node ran low on memory{used}"
    elif re.search(r"actor died unexpectedly.*SYSTEM_ERROR", error):
        error = "its process was killed or crashed"
    if not (samples and samples[-1]["memory_bytes"]):
        return error
    # In units of 2**30 bytes, as Ray and most machines count their memory.
    memory, limit = (samples[-1][field] / 2**30 for field in ("memory_bytes", "memory_limit_bytes"))
    used, available = (f"{size:.3g}" if size < 999 else f"{size:.0f}" for size in (memory, limit))
    if memory >= _SHARE_NEAR_THE_LIMIT * limit:
        return f"{NEAR_ITS_LIMIT} {used} of {available} GB; {error}"
    return error if error == whole else f"{error}; this trial last used {used} GB"


def _last_written(run: StoredRun) -> float | None:
    with suppress(OSError):  # On a bucket, the file may just have been merged with its pieces.
        return max(map(run.folder.modified, next(iter(run.logs.values()), ())), default=0) or None
    return None


def _last(table: pa.Table, name: str) -> Any:
    return value_at(table[name], -1) if has_column(table, name) else None


def _add_progress(info: TrialInfo, trial: Trial) -> None:
    table, run = trial.table, trial.run
    info.results, info.step, info.part, info.doubt = table.num_rows, _last(table, STEP), trial.part, trial.doubt
    info.first_config, info.config = config_at(table, 0), config_at(table, table.num_rows - 1)
    info.rays_seconds = seconds if isinstance(seconds := _last(table, "time_total_s"), (int, float)) else None
    trial_id, stamp = _last(table, "trial_id"), _last(table, "timestamp")
    info.trial_id = info.trial_id or (trial_id if isinstance(trial_id, str) else None)
    if isinstance(stamp, (int, float)) and 1e9 < stamp < 1e10:
        stamps = floats_of(table["timestamp"])
        info.started, info.pace = float(np.fmin.reduce(stamps)), float(np.fmax.reduce(np.diff(stamps), initial=0))
        if trial_id:  # Ray's own stamp survives copying the sweep, which a file's time may not.
            info.updated = stamp
            return
    info.updated = _last_written(run)
    last = run.record.last(OPENED, RESTARTED, ENDED)
    if info.updated and last.get("entry") == ENDED:
        info.updated = min(info.updated, last.get("time", info.updated))


def diff_of(origin: dict[str, Any], record: Record, folder: StoredPath) -> bytes | None:
    """The diff of a run's origin, not yet masked. A sweep holds each diff once, in the record of one of its trials."""
    if "diff_id" not in origin:
        return b"" if origin.get("diff") == "" else None
    holder = folder.parent / str(origin.get("diff_in")).rpartition("/")[2]
    with suppress(OSError):
        return record.diff(origin["diff_id"]) or _diff_held_by(holder, origin["diff_id"])
    return None


@lru_cache(maxsize=4)  # An id is the diff's checksum, so the answer cannot become outdated.
def _diff_held_by(holder: StoredPath, diff_id: str) -> bytes:
    if diff := find_runs(holder.path, holder.filesystem)[0].record.diff(diff_id):
        return diff
    raise FileNotFoundError(holder.path)
