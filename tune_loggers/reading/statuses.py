"""What is known of each trial apart from its metrics: its sweep, status, error, progress, config, goal and origin."""

from __future__ import annotations

import json
import posixpath
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tune_loggers.core.columns import STEP, config_at, floats_of, has_column, value_at
from tune_loggers.core.machine import Sample
from tune_loggers.core.names import CONFIG, PARAMS_JSON
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.formats.record import (
    DESCRIBED,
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
    Record,
)
from tune_loggers.reading.configs import params_of
from tune_loggers.reading.experiment import (
    PENDING,
    Experiment,
    RayTrial,
    flat_config,
    last_error,
    with_names_of_objects,
)
from tune_loggers.reading.notes import Note, exclusion_in, in_order, notes_in
from tune_loggers.reading.runs import ERROR_FILE, StoredRun
from tune_loggers.reading.search import find_runs
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial, recorded_results
from tune_loggers.reading.usage import running_time, samples_of, with_memory

#: A config by its columns' names, such as ``config/lr``.
FlatConfig = dict[str, Any]

STATUSES = (RUNNING, PAUSED, PENDING, FINISHED, FAILED, INTERRUPTED, REPLACED, UNKNOWN)
#: Those of a trial that may yet get more results.
LIVE = (RUNNING, PAUSED, PENDING)
#: The columns that `Statuses` looks at, where a trial has them.
STATUS_COLUMNS = frozenset({"done", "timestamp", "trial_id"})

# A bucket can be a minute behind, and a trial may load its data for long before its first result.
_STALLED_PACES, _STALLED_SECONDS, _STALLED_WITHOUT_RESULTS_SECONDS = 5, 120, 3600
# Another machine's process cannot be seen. After this long, and as many paces, nothing shows that it still runs.
_LOST_PACES, _LOST_SECONDS = 20, 86400


@dataclass(eq=False)
class TrialInfo:
    """A trial's description. It holds no results, so one can be kept for every trial of a large sweep."""

    name: str
    sweep: str
    folder: StoredPath
    status: str
    #: What was found in its files, to mask any further text of this trial.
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
    #: None for a trial that has no directory.
    run: StoredRun | None = None
    sweep_folder: StoredPath | None = None
    #: The name of the run that it is read from. For other tools' logs, that may not be its own.
    source: str | None = None
    #: Whether another tool wrote it; and see `Trial.doubt`.
    is_foreign: bool = False
    doubt: str | None = None
    #: Its own and its sweep's.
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
    def samples(self) -> list[Sample]:
        """Of its memory, CPU and GPU. They are read anew each time."""
        return samples_of(self.run) if self.run else []

    @property
    def seconds(self) -> float | None:
        """How long it has run, without pauses. Ray's clock is the second choice, since PBT hands it down."""
        if self.record:
            end = time.time() if self.status == RUNNING else self.updated or 0
            return running_time(self.record, end, lambda: self.samples)
        return self.rays_seconds

    @property
    def nested_config(self) -> dict[str, Any]:
        """As it was given or, where no file has that, as the results had it."""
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


def nested(config: FlatConfig) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for key, value in config.items():
        *above, name = key.split("/")[1:]
        inner = reduce(lambda outer, part: outer.setdefault(part, {}), above, whole)
        inner[name] = value
        with suppress(ValueError):  # Lists are JSON text in a flat config.
            inner[name] = json.loads(value) if isinstance(value, str) and value.startswith("[") else value
    return whole


class Statuses:
    """Describes trials from their run records and, where those are silent, from Ray's own files."""

    def __init__(self, mask_secrets: bool) -> None:
        self._mask_secrets = mask_secrets
        self._experiments: dict[str, Experiment] = {}
        self._sweeps: dict[str, str] = {}
        #: By trial name: what a description was made from, and the description.
        self._known: dict[str, tuple[tuple[Any, ...], TrialInfo]] = {}
        self._tables: weakref.WeakValueDictionary[str, pa.Table] = weakref.WeakValueDictionary()

    def refresh(self) -> None:
        for experiment in self._experiments.values():
            experiment.refresh()

    def describe(self, run: StoredRun, trial: Trial | None, unreadable: str | None = None) -> TrialInfo:
        """The same object as last time, unless something has changed."""
        owner = _owner(run, trial) if trial else run
        name, home = (trial.name, trial.home or owner) if trial else (run.name, owner)
        experiment = self.experiment(home)
        first_opened = next(owner.record.of_kind(OPENED), {})
        rays = experiment.trial_in(
            owner.folder.name, first_opened.get("trial_id") or (trial and _last(trial.table, "trial_id"))
        )
        status = _status(owner, rays, trial)
        if not rays and first_opened.get("trial_id") and experiment.has_forgotten(first_opened.get("time", 0)):
            status = REPLACED
        is_alive = owner.record.is_alive() if status in (RUNNING, PAUSED) else None
        status = INTERRUPTED if is_alive is False else status
        folders = {one.folder for one in (owner, owner.job) if one}
        stamps = (sum(len(folder.stamps) for folder in folders), len(experiment.notes))
        sources = (status, stamps, len(owner.record.entries), unreadable, trial and id(trial.table))
        known = self._known.get(name)
        if known and known[0] == sources and (trial is None or self._tables.get(name) is trial.table):
            return known[1]
        openings = [entry for entry in owner.record.of_kind(OPENED) if CONFIG in entry]
        opened = openings[-1] if openings else {}
        is_one_of_a_file = bool(trial and trial.is_one_of_a_file)
        folder = trial.home.folder if trial and trial.home else run.folder
        info = TrialInfo(name, self._sweep(home, is_one_of_a_file), folder, status, owner.secrets)
        info.source, info.doubt, info.is_foreign = run.name, trial.doubt if trial else None, not owner.is_rays
        info.sweep_folder = folder if is_one_of_a_file or _is_lone_file(home) else home.folder.parent
        info.trial_id = rays.trial_id if rays else opened.get("trial_id")
        info.run, info.notes = (
            owner,
            in_order([*experiment.notes, *(note for one in folders for note in notes_in(one))]),
        )
        tags = [*(entry.get("tags") or () for entry in openings), *(note.tags for note in info.notes)]
        info.tags = list(dict.fromkeys(str(tag) for some in tags for tag in some))
        info.rank, info.job = opened.get("rank"), opened.get("job")
        info.was_stopped = status == FINISHED and bool(owner.record.last(ENDED).get("stopped"))
        # Only Ray's state still has the credentials, which Ray's error.txt and the trial's output may quote.
        is_needed = status == FAILED or ERROR_FILE in owner.folder.stamps or not opened.get(CONFIG)
        rays_config = owner.secrets.masked_config(rays.config) if rays and is_needed else None
        info.given_config = opened.get(CONFIG) or rays_config
        if trial:
            _add_progress(info, trial)
            if CONFIG not in opened:
                info.given_config = with_names_of_objects(info.given_config, info.first_config)
            self._tables[name] = trial.table
        else:
            info.given_config = opened.get(CONFIG) or params_of(run) or info.given_config
            info.first_config = info.config = flat_config(info.given_config)
        info.error, info.confirmation = _error(owner, status), experiment.confirmation
        info.missing_results = _missing_results(run, rays if owner is run else None, trial, status)
        info.record, info.tuner, info.is_dead = owner.record, rays.tuner if rays else None, is_alive is False
        info.started = first_opened.get("time") or (rays and rays.started) or info.started
        if info.results and info.updated and info.started and not info.pace:
            info.pace = max(info.updated - info.started, 0) / info.results
        if info.is_dead:
            info.error = "its process ended without closing it"
        elif status == RUNNING and not is_alive and _silence(info) > max(_LOST_PACES * info.pace, _LOST_SECONDS):
            info.status, info.is_dead, info.error = UNKNOWN, True, "it was never closed, and has long been silent"
        if info.error and (info.is_dead or status == FAILED):
            info.error = with_memory(info.error, [one for one in info.samples if one["time"] >= opened.get("time", 0)])
        if unreadable:
            info.results, info.error = None, f"cannot be read: {unreadable}"
        self._known[name] = sources, info
        return info

    def without_logs(self, runs: Iterable[StoredRun], is_wanted: Callable[[StoredPath], bool]) -> Iterator[TrialInfo]:
        """The trials that only Ray's state knows, of those sweeps whose folder ``is_wanted``."""
        found = {run.directory: run for run in runs}
        prefixes = {posixpath.dirname(path): posixpath.dirname(run.name) for path, run in found.items()}
        for path, experiment in self._experiments.items():
            present = (name for name, one in experiment.trials.items() if one.trial_id not in experiment.renamed)
            lacking = [name for name in present if f"{path}/{name}" not in found]
            for name in lacking if lacking and is_wanted(experiment.folder) else ():
                rays, folder = experiment.trials[name], experiment.folder / name
                name_below = valid_text(posixpath.join(prefixes.get(path, ""), name))
                if self._known.get(name_below, [None])[0] != (rays.status,):
                    self._known[name_below] = (rays.status,), self._from_rays_state(name_below, path, folder, rays)
                yield self._known[name_below][1]

    def _from_rays_state(self, name: str, sweep_path: str, folder: StoredPath, rays: RayTrial) -> TrialInfo:
        secrets = Secrets(self._mask_secrets)
        config, status = secrets.masked_config(rays.config), _status_without_results(rays)
        info = TrialInfo(
            folder.masked(name),
            self._sweeps.get(sweep_path, folder.parent.name),
            folder,
            status,
            secrets,
            rays.trial_id,
        )
        info.missing_results, info.given_config = rays.iteration * (rays.status == FINISHED), config
        info.first_config = info.config = flat_config(config)
        info.error = _one_line(last_error(folder), secrets) if rays.status == FAILED else None
        info.confirmation, info.notes = self._experiments[sweep_path].confirmation, self._experiments[sweep_path].notes
        return info

    def experiment(self, run: StoredRun) -> Experiment:
        path = run.directory.rpartition("/")[0]
        if path not in self._experiments:
            self._experiments[path] = Experiment(run.folder.parent)
        return self._experiments[path]

    def _sweep(self, run: StoredRun, is_sweep: bool = False) -> str:
        """The directory that holds a run, named as the start of the run's own name where that has it."""
        if is_sweep:  # Its file holds several seeds.
            return run.name
        path = run.directory if _is_lone_file(run) else run.directory.rpartition("/")[0]
        if path not in self._sweeps:
            name = (not run.only_file and posixpath.dirname(run.name)) or valid_text(posixpath.basename(path))
            self._sweeps[path] = unused_name(name, self._sweeps.values())
        return self._sweeps[path]


def _is_lone_file(run: StoredRun) -> bool:
    """Then the file is the trial, and not its directory."""
    return bool(run.only_file and run.is_foreign)


def _owner(run: StoredRun, trial: Trial) -> StoredRun:
    """The trial whose status a sub-run shares. A run with its own hparams does not share that of a log above it."""
    owner = run
    while not (owner.record or PARAMS_JSON in owner.files):
        if owner.parent is None:
            return owner if trial.part else run
        owner = owner.parent
    return owner


def _status(run: StoredRun, rays: RayTrial | None, trial: Trial | None) -> str:
    status = run.record.status
    if rays and rays.status == REPLACED:
        return REPLACED
    if rays and not trial and status in (RUNNING, UNKNOWN):
        rays = rays._replace(status=_status_without_results(rays))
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


def _status_without_results(rays: RayTrial) -> str:
    """When ``time_budget_s`` or ``fail_fast`` ends a sweep, Tune calls the trials that never ran terminated too."""
    return INTERRUPTED if rays.status == FINISHED and not rays.iteration else rays.status


def _missing_results(run: StoredRun, rays: RayTrial | None, trial: Trial | None, status: str) -> int:
    reported = rays.iteration if rays and rays.status == FINISHED else 0
    if trial is None:  # A trial that finished has had at least one.
        return max(recorded_results(run), reported, status == FINISHED)
    is_counted_by_ray_alone = trial.iterations is not None and not run.record
    return trial.missing + (max(reported - (trial.iterations or 0), 0) if is_counted_by_ray_alone else 0)


def _error(run: StoredRun, status: str) -> str | None:
    error = run.record.last(ENDED).get("error") if status != RUNNING else None
    retries = [entry["error"] for entry in run.record.of_kind(RESTARTED) if entry.get("error")]
    if not error and (status == FAILED or (ERROR_FILE in run.folder.stamps and not retries)):
        error = last_error(run.folder)
    error = error or (retries[-1] if retries else None)
    for origin in origins_in(run.record) if error else ():  # The error may quote a credential that only the diff shows.
        run.secrets.masked_diff(diff_of(origin, run.record, run.folder) or b"")
    return _one_line(error, run.secrets)


def _one_line(error: Any, secrets: Secrets) -> str | None:
    if not isinstance(error, dict):
        return None
    message = " ".join(secrets.masked_text(str(error.get("message", ""))).split())
    message += " [...]" * (len(str(error.get("message"))) >= MAX_MESSAGE_CHARS)
    return valid_text(f"{error.get('type', 'Error')}: {message}".removesuffix(": "))


def _last_written(run: StoredRun) -> float | None:
    with suppress(OSError):  # On a bucket, the file may just have been merged with its pieces.
        return max(map(run.folder.modified, next(iter(run.logs.values()), ())), default=0) or None
    return None


def _last(table: pa.Table, name: str) -> Any:
    return value_at(table[name], -1) if has_column(table, name) else None


def _add_progress(info: TrialInfo, trial: Trial) -> None:
    table, run = trial.table, trial.run
    info.results, info.step, info.part = table.num_rows, _last(table, STEP), trial.part
    info.first_config, info.config = config_at(table, 0), config_at(table, table.num_rows - 1)
    info.rays_seconds = seconds if isinstance(seconds := _last(table, "time_total_s"), (int, float)) else None
    trial_id, stamp = _last(table, "trial_id"), _last(table, "timestamp")
    info.trial_id = info.trial_id or (trial_id if isinstance(trial_id, str) else None)
    if isinstance(stamp, (int, float)) and 1e9 < stamp < 1e10:
        stamps = floats_of(table["timestamp"])
        info.started, info.pace = float(np.fmin.reduce(stamps)), float(np.fmax.reduce(np.diff(stamps), initial=0))
    # Ray's own stamp survives copying the sweep, which a file's time may not.
    if trial_id and isinstance(stamp, (int, float)) and 1e9 < stamp < 1e10:
        info.updated = stamp
        return
    info.updated = _last_written(run)
    last = run.record.last(OPENED, RESTARTED, ENDED)
    if info.updated and last.get("entry") == ENDED:
        info.updated = min(info.updated, last.get("time", info.updated))


ORIGIN_FIELDS = (
    *("command", "directory", "commit", "no_commit", "branch", "diff", "no_diff", "left_out"),
    *("python", "packages", "host"),
)


class Goal(NamedTuple):
    """One metric, or several of a multi-objective search. There is a mode for each, or none."""

    metrics: tuple[str, ...]
    modes: tuple[Any, ...]

    def __str__(self) -> str:
        """As the command takes it."""
        return " ".join([*(f"--metric {name}" for name in self.metrics), *(f"--mode {mode}" for mode in self.modes)])


def goal_in(record: Record) -> Goal | None:
    """The latest that was recorded."""
    entry = _last_with("metric", record)
    metrics, modes = (value if isinstance(value, list) else [value] for value in map(entry.get, ("metric", "mode")))
    if not (metrics and all(isinstance(name, str) for name in metrics)):
        return None
    is_whole = len(modes) == len(metrics) and all(mode in ("min", "max") for mode in modes)
    return Goal(tuple(map(str, metrics)), tuple(modes) if is_whole else ())


def search_space_in(record: Record) -> dict[str, dict[str, Any]] | None:
    """A restore without ``param_space`` records none of it again, so the entries add up."""
    spaces = [space for entry in record.of_kind(DESCRIBED) if isinstance(space := entry.get("search_space"), dict)]
    return {key: domain for space in spaces for key, domain in space.items()} if spaces else None


def inexact_keys_in(record: Record) -> list[str]:
    """The flat keys of the search space whose values JSON cannot hold, such as classes and tuples."""
    return list(dict.fromkeys(str(key) for entry in record.of_kind(DESCRIBED) for key in entry.get("inexact_keys", ())))


def _last_with(field: str, record: Record) -> dict[str, Any]:
    return next((entry for entry in reversed(list(record.of_kind(DESCRIBED))) if field in entry), {})


def output_files_in(record: Record) -> list[str]:
    return list(map(str, _last_with("output_files", record).get("output_files", ())))


def origins_in(record: Record) -> list[dict[str, Any]]:
    """That of each process that has logged to the run, in order. A writer's later entry completes its first."""
    entries = [entry for entry in record.of_kind(DESCRIBED) if isinstance(entry.get("origin"), dict)]
    return list({str(entry.get("writer")): entry["origin"] for entry in entries}.values())


def diff_of(origin: dict[str, Any], record: Record, folder: StoredPath) -> bytes | None:
    """The diff of a run's origin, not yet masked. A sweep holds each diff once, in the record of one of its trials."""
    if "diff_id" not in origin:
        return b"" if origin.get("diff") == "" else None
    holder = folder.parent / str(origin.get("diff_in")).rpartition("/")[2]
    with suppress(OSError):
        return _diff_in(record, origin["diff_id"]) or _diff_held_by(holder, origin["diff_id"])
    return None


@lru_cache(maxsize=4)  # An id is the diff's checksum, so the answer cannot become outdated.
def _diff_held_by(holder: StoredPath, diff_id: str) -> bytes:
    if diff := _diff_in(find_runs(holder.path, holder.filesystem)[0].record, diff_id):
        return diff
    raise FileNotFoundError(holder.path)


def _diff_in(record: Record, diff_id: str) -> bytes | None:
    """The diff of this id, if this record is the one that holds it."""
    for entry in record.of_kind(DESCRIBED):
        origin = entry.get("origin") or {}
        if origin.get("diff_id") == diff_id and isinstance(origin.get("diff"), str):
            return bytes(origin["diff"].encode("latin-1" if origin.get("diff_encoding") else "utf-8"))
    return None
