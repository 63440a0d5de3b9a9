"""Which trials are repeats of one another, and which config keys tell the others apart."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from tune_loggers.analysis.names import counted, label, listed
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.values import unused_name
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.statuses import Config, TrialInfo

Over = str | Iterable[str] | None

SWEEP = "sweep"
# Keras logs one model's curves into these two directories. With no log above them, they look like two trials.
_KERAS_RUNS = {"train", "validation"}


def identity(value: Any) -> Any:
    """Equal for 1 and 1.0, and for two NaNs, but not for 1 and True."""
    return repr(value) if isinstance(value, bool) or value != value else (value,)  # noqa: PLR0124


def varying_keys(configs: Sequence[Config]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({identity(config.get(key)) for config in configs}) > 1]


def shown_keys(trials: Sequence[TrialInfo], configs: Sequence[Config]) -> list[str]:
    """The keys that tell trials apart. A key that only a trial without results lacks is no difference."""
    whole = varying_keys([config for trial, config in zip(trials, configs, strict=True) if trial.results])
    return [key for key in varying_keys(configs) if key in whole or _differs_where_known(key, configs)]


def _differs_where_known(key: str, configs: Sequence[Config]) -> bool:
    return len({identity(config[key]) for config in configs if key in config}) > 1


@dataclass
class Group:
    """Trials whose first configs differ only in the keys that are combined over."""

    name: str
    config: Config
    #: Indices into the trials that were grouped, failed ones too.
    members: list[int]
    #: None unless the sweeps are kept apart.
    sweep: str | None


class Grouping:
    """The ``over`` and ``by`` arguments. It is false if nothing is to be combined."""

    def __init__(self, over: Over, by: str | None = None) -> None:
        if by not in (None, SWEEP):
            raise ValueError(f"'by' must be 'sweep', not {by!r}.")
        self.over = [over] if isinstance(over, str) else list(over or ())
        self._by = by
        #: What `groups` has decided that its caller could not know.
        self.notes: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.over)

    def keys(self, trials: Sequence[TrialInfo]) -> list[str]:
        """The config columns that are combined over, and ``trial`` or ``sweep`` where no config has such a key."""
        known = {key.removeprefix(CONFIG_PREFIX) for trial in trials for key in trial.first_config}
        keys = []
        for given in self.over:
            key = given if given in known else given.removeprefix(CONFIG_PREFIX)
            if key not in known and given not in (TRIAL, SWEEP):
                advice = suggestion(key, known) or " --over trial combines trials that have the same config, or none."
                raise ValueError(f"No trial has the config key {given!r}.{advice}")
            keys.append(CONFIG_PREFIX + key if key in known else key)
        return keys

    def groups(self, trials: Sequence[TrialInfo]) -> list[Group]:
        """A sub-run, such as ``loss/train``, is combined only with that sub-run of other trials."""
        ignored = self.keys(trials)
        used = [trial for trial in trials if trial.results and trial.status != REPLACED]
        for key in ignored:
            if key.startswith(CONFIG_PREFIX) and (lacking := sum(key not in t.first_config for t in used)):
                log.warning("%d of %d trials have no config key %r.", lacking, len(used), key[len(CONFIG_PREFIX) :])
        rest = [{key: value for key, value in trial.first_config.items() if key not in ignored} for trial in trials]
        keys = shown_keys(trials, rest)
        is_apart = self._are_sweeps_apart(used, ignored)
        groups: dict[tuple[Any, ...], Group] = {}
        names: set[str] = set()
        for index, (trial, config) in enumerate(zip(trials, rest, strict=True)):
            if trial.status == REPLACED:
                continue
            sweep = trial.sweep if is_apart else None
            same = (sweep, trial.part, *(identity(config.get(key)) for key in keys))
            if same not in groups:
                name = (label(config, keys) or "all trials") + (f" ({trial.part})" if trial.part else "")
                groups[same] = Group(unused_name(f"{sweep}: {name}" if sweep else name, names), config, [], sweep)
                names.add(groups[same].name)
            groups[same].members.append(index)
        if mixed := [g for g in groups.values() if len({trials[index].sweep for index in g.members}) > 1]:
            sweeps = sorted({trials[index].sweep for group in mixed for index in group.members})
            self._note(f"Combined trials of the sweeps {listed(sweeps)}; --by sweep keeps them apart.")
        if any({trials[index].folder.name for index in group.members} >= _KERAS_RUNS for group in groups.values()):
            self._note("Combined runs named train and validation as if they were seeds; --where trial=... chooses one.")
        if unsound := [trial for trial in trials if trial.results and not trial.is_sound]:
            self._note(f"Left {counted(len(unsound), 'failed or replaced trial')} out of the means.", logging.INFO)
        return list(groups.values())

    def _are_sweeps_apart(self, trials: Sequence[TrialInfo], ignored: Sequence[str]) -> bool:
        """Two sweeps that ran the very same config and seed differ in something else, such as their code."""
        keys = varying_keys([trial.first_config for trial in trials])
        runs = [(trial.part, *(identity(trial.first_config.get(key)) for key in keys)) for trial in trials]
        in_sweeps = [(trial.sweep, run) for trial, run in zip(trials, runs, strict=True)]
        uses = Counter(pair for pair, trial in zip(in_sweeps, trials, strict=True) if trial.is_sound)
        if TRIAL not in ignored and (repeats := sum(uses.values()) - len(uses)):
            self._note(f"{counted(repeats, 'trial')} repeated the config and seed of another; each counts as a seed.")
        if self._by:
            return len({trial.sweep for trial in trials}) > 1
        if SWEEP in ignored or len(set(in_sweeps)) == len(set(runs)):
            return False
        note = "Kept the sweeps apart, since they ran the same config and seed; --over sweep combines them."
        self._note(note, logging.INFO)
        return True

    def _note(self, text: str, level: int = logging.WARNING) -> None:
        if text not in self.notes:
            self.notes.append(text)
            log.log(level, "%s", text)
