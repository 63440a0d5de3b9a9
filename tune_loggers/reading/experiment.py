"""What Ray itself writes about a sweep: its experiment state, its errors and PBT's log. No pickle is loaded."""

from __future__ import annotations

import json
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from tune_loggers.core.names import CONFIG, ITERATION
from tune_loggers.core.problems import log
from tune_loggers.core.secrets import Secrets
from tune_loggers.formats.record import (
    FAILED,
    FINISHED,
    PAUSED,
    REPLACED,
    RUNNING,
    UNKNOWN,
    without_colours,
)
from tune_loggers.reading.configs import flat_config, is_pickle
from tune_loggers.reading.notes import Note, is_note, notes_in
from tune_loggers.reading.runs import ERROR_FILE, PBT_FILE, STATE_PREFIX
from tune_loggers.reading.stored_path import StoredPath

#: A trial that Tune has made and not yet started. It has no directory, so only Ray's state can say this.
PENDING = "pending"

#: `ConfirmSearch` writes this beside Tune's own state. ``docs/formats.md`` has its fields.
CONFIRMATION_FILE = "confirmation.json"
_CONFIRMATION_FIELDS = ("search", "level", "finalists", "seed_column", "seeds")

_STATUSES = {"PENDING": PENDING, "RUNNING": RUNNING, "PAUSED": PAUSED, "TERMINATED": FINISHED, "ERROR": FAILED}


class RayTrial(NamedTuple):
    trial_id: str
    status: str
    #: The name that PBT's log has for the trial.
    tag: str
    config: dict[str, Any]
    #: When the state that says all this was written.
    written: float
    #: That of its last result, and 0 if it has had none.
    iteration: int
    #: When it began to run, by the driver's clock. None if it had not.
    started: float | None
    #: Which of the Tuners that have used the sweep's directory it belongs to, counted from 0.
    tuner: int = 0


class Experiment:
    """The trials of a sweep's ``experiment_state-*.json`` files, by directory name. Each driver writes one."""

    def __init__(self, folder: StoredPath) -> None:
        self.folder = folder
        self.trials: dict[str, RayTrial] = {}
        #: The metric that Tune was told. The state does not have the mode.
        self.metric: str | None = None
        #: What `ConfirmSearch` has recorded, if it ran this sweep.
        self.confirmation: dict[str, Any] | None = None
        #: The ids of the trials that were found in a directory of another name.
        self.renamed: set[str] = set()
        self.notes: list[Note] = []
        #: Periods between a killed driver's last state and a restore. Tune has forgotten the trials that began then.
        self._restored: list[tuple[float, float]] = []
        self._stamps: dict[str, tuple[int, float]] = {}
        #: By file: its trials, and whether its driver restored the sweep.
        self._states: dict[str, tuple[dict[str, RayTrial], bool]] = {}
        self.refresh()

    def refresh(self) -> None:
        """Read the files that have changed."""
        present = self.folder.names()
        if sum(map(is_note, present)) != len(self.notes):
            self.notes = [note._replace(is_of_sweep=True) for note in notes_in(self.folder)]
        if CONFIRMATION_FILE in present:
            self._read_confirmation()
        names = sorted(name for name in present if name.startswith(STATE_PREFIX) and name.endswith(".json"))
        try:
            stamps = {name: (self.folder.size(name), self.folder.modified(name)) for name in names}
        except OSError:  # One has been deleted since the listing. The next refresh sees the others.
            return
        if stamps == self._stamps:
            return
        for name in names:
            if stamps[name] != self._stamps.get(name):
                try:
                    state = json.loads(self.folder.read(name))
                    driver = state.get("runner_data", {})
                    self._states[name] = _trials_in(state, written=stamps[name][1]), driver.get("_resumed", True)
                    metric = driver.get("_metric")
                    self.metric = metric if isinstance(metric, str) else None
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    if name not in self._states:  # Ray does not write it atomically, so it may be half written.
                        log.warning("%s cannot be read, so some statuses may be out of date.", self.folder / name)
        self._stamps, self.trials, self._restored = stamps, {}, []
        for name in filter(self._states.__contains__, names):
            self._follow_with(*self._states[name])

    def _read_confirmation(self) -> None:
        try:
            record = json.loads(self.folder.read(CONFIRMATION_FILE))
            self.confirmation = {name: record[name] for name in _CONFIRMATION_FIELDS}
        except (ValueError, LookupError, TypeError):
            path = self.folder / CONFIRMATION_FILE
            log.warning("%s cannot be read, so these trials count as an ordinary sweep.", path)

    def _follow_with(self, later: dict[str, RayTrial], may_be_restore: bool) -> None:
        """Take in the state of a later driver, which has either restored the sweep or begun another in its place."""
        tuners = {trial.trial_id: trial.tuner for trial in self.trials.values()}
        # A restarted trial keeps its tag and config, and gets an id without the number that a grid search would give.
        new = [trial for trial in later.values() if trial.trial_id not in tuners and "_" not in trial.trial_id]
        restarted = [(trial.tag, trial.config) for trial in new] if may_be_restore else []
        current = {trial.trial_id for trial in later.values()}
        continued = [
            trial.tuner
            for trial in self.trials.values()
            if trial.trial_id in current or (trial.status != FINISHED and (trial.tag, trial.config) in restarted)
        ]
        tuner = continued[0] if continued else max(tuners.values(), default=-1) + 1
        left = {name: t for name, t in self.trials.items() if t.trial_id not in current and t.status != PENDING}
        self.trials = {name: t._replace(status=REPLACED) if t.tuner == tuner else t for name, t in left.items()}
        self.trials |= {name: trial._replace(tuner=tuner) for name, trial in later.items()}
        if continued and (starts := [trial.started for trial in later.values() if trial.started]):
            others = [t.started for t in left.values() if t.started and t.tuner != tuner]
            self._restored.append((max(others, default=0), max(starts)))

    def trial_in(self, directory: str, trial_id: object) -> RayTrial | None:
        """By its directory's name or, if someone has renamed that, by its id."""
        if directory in self.trials or not trial_id:
            return self.trials.get(directory)
        found = next((trial for trial in self.trials.values() if trial.trial_id == trial_id), None)
        self.renamed.update([found.trial_id] if found else [])
        return found

    def has_forgotten(self, started: float) -> bool:
        """Of a trial that no state lists: whether it began after a killed driver's last state, and before a restore."""
        return any(start < started < end for start, end in self._restored)


def _trials_in(experiment: dict[str, Any], written: float) -> dict[str, RayTrial]:
    trials = {}
    for state in _trial_states(experiment):
        status, tag = _STATUSES.get(state["status"], UNKNOWN), str(state.get("experiment_tag"))
        trial_id, config = str(state["trial_id"]), state.get(CONFIG)
        config = config if isinstance(config, dict) and not is_pickle(config) else state.get("evaluated_params")
        iteration = int((state.get("last_result") or state.get("_last_result") or {}).get(ITERATION, 0))
        tag, started = tag.partition("@perturbed")[0], state.get("start_time")
        trial = RayTrial(trial_id, status, tag, dict(config or {}), written, iteration, started)
        directory = str(state.get("relative_logdir") or state.get("logdir") or trial_id)
        trials[directory.replace("\\", "/").rpartition("/")[2]] = trial
    return trials


def _trial_states(experiment: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Ray has each in two JSON texts. Up to 2.4 it had them under ``checkpoints``, in one text or as they are."""
    for entry in experiment["trial_data" if "trial_data" in experiment else "checkpoints"]:
        parts = entry if isinstance(entry, list) else [entry]
        yield dict(ChainMap(*(json.loads(part) if isinstance(part, str) else part for part in parts)))


def with_names_of_objects(config: Any, logged: Mapping[str, Any], key: str = CONFIG) -> Any:
    """Ray's state has a class or another object as a pickle. The ``logged`` flat config has its name."""
    if is_pickle(config):
        return logged.get(key)
    if not isinstance(config, dict):
        return config
    return {name: with_names_of_objects(value, logged, f"{key}/{name}") for name, value in config.items()}


def last_failure(trial: StoredPath) -> str:
    """The last traceback in a trial's ``error.txt``. The trial may have been retried, and succeeded."""
    text = trial.read(ERROR_FILE).decode(errors="replace").rpartition("Failure # ")
    return without_colours(text[2].partition("\n")[2] if text[1] else text[2]).rstrip()


class LoggedExploit(NamedTuple):
    target_tag: str
    donor_tag: str
    donor_config: dict[str, Any]
    new_config: dict[str, Any]


def logged_exploits(sweep: StoredPath, secrets: Secrets) -> list[LoggedExploit]:
    """The lines of ``pbt_global.txt``. Its iterations can lag, so they are not used."""
    exploits = []
    for line in sweep.read(PBT_FILE).splitlines():
        with suppress(ValueError, TypeError, RecursionError):
            target, donor, _, _, *configs = json.loads(line)
            configs = [flat_config(secrets.masked_config(config)) for config in configs]
            exploits.append(LoggedExploit(str(target), str(donor), *configs))
    return exploits
