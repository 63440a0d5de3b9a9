"""Which trials are repeats of one another, and which config keys tell the others apart."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tune_loggers.analysis.names import label
from tune_loggers.analysis.text import counted, listed
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.values import unused_name
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.statuses import FlatConfig, TrialInfo

#: One config key, or several.
Keys = str | Iterable[str] | None

SWEEP = "sweep"
# What Ray's Repeater numbers a config's repeats with.
_REPEAT_KEY = f"{CONFIG_PREFIX}__trial_index__"
_SEED_KEY = re.compile(r"[/_.-](seed|seeds|random_state)$|/seed_|/__trial_index__$", re.IGNORECASE)
# Keras logs one model's curves into these two directories. With no log above them, they look like two trials.
_KERAS_RUNS = {"train", "validation"}


class Combining(NamedTuple):
    """The options of `Sweep` that say which trials to combine."""

    over: Sequence[str] = ()
    by: str | None = None


def as_keys(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())


def identity(value: Any) -> Any:
    """A key for comparing config values: equal for 1 and 1.0, and for two NaNs, but not for 1 and True."""
    return repr(value) if isinstance(value, bool) or value != value else (value,)  # noqa: PLR0124


def varying_keys(configs: Sequence[FlatConfig]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({identity(config.get(key)) for config in configs}) > 1]


def in_order(rows: Iterable[tuple[tuple[Any, Any], ...]]) -> list[tuple[tuple[Any, Any], ...]]:
    """Sort rows of values, each paired with its `identity`: numbers by size, and then the rest as text."""
    return sorted(rows, key=lambda row: [_sort_key(value) for value, _ in row])


def _sort_key(value: Any) -> tuple[bool, Any]:
    is_number = type(value) in (int, float) and identity(value) != "nan"
    return not is_number, value if is_number else str(value)


def is_seed(key: str) -> bool:
    """Whether the name of a config column says that it is a seed."""
    return bool(_SEED_KEY.search(key))


class ShownKeys:
    """The config keys that tell trials apart. Sweeps that share under half their keys each get a list of their own."""

    def __init__(self, trials: Sequence[TrialInfo], configs: Sequence[FlatConfig]) -> None:
        by_sweep: dict[str, list[tuple[TrialInfo, FlatConfig]]] = defaultdict(list)
        for trial, config in zip(trials, configs, strict=True):
            by_sweep[trial.sweep].append((trial, config))
        used = [keys for pairs in by_sweep.values() if (keys := {key for _, config in pairs for key in config})]
        self.are_sweeps_unrelated = len(used) > 1 and len(set.intersection(*used)) < len(set.union(*used)) / 2
        if self.are_sweeps_unrelated:
            self._of_sweep = {sweep: _differing_keys(pairs) for sweep, pairs in by_sweep.items()}
        else:
            self._of_sweep = dict.fromkeys(by_sweep, _differing_keys(list(zip(trials, configs, strict=True))))
        self.all = list(dict.fromkeys(key for keys in self._of_sweep.values() for key in keys))

    def label(self, trial: TrialInfo, config: FlatConfig) -> str:
        return label(config, self._of_sweep.get(trial.sweep, self.all))


def _differing_keys(pairs: Sequence[tuple[TrialInfo, FlatConfig]]) -> list[str]:
    """The keys that vary. One that is only missing from trials without results does not count as varying."""
    configs = [config for _, config in pairs]
    whole = set(varying_keys([config for trial, config in pairs if trial.results]))
    return [key for key in varying_keys(configs) if key in whole or _differs_where_known(key, configs)]


def _differs_where_known(key: str, configs: Sequence[FlatConfig]) -> bool:
    return len({identity(config[key]) for config in configs if key in config}) > 1


@dataclass
class Group:
    """Trials whose first configs differ only in the keys that are combined over."""

    name: str
    config: FlatConfig
    #: Including the failed ones.
    members: list[TrialInfo]
    #: None unless the sweeps are kept apart.
    sweep: str | None


class Grouping:
    """Puts the trials that are seeds of one config into a group. It is false if nothing is to be combined."""

    def __init__(self, trials: Sequence[TrialInfo], combining: Combining) -> None:
        over, by = combining
        if by not in (None, SWEEP):
            raise ValueError(f"'by' must be 'sweep', not {by!r}.")
        self._trials = [trial for trial in trials if trial.status != REPLACED]
        self._started = [trial for trial in self._trials if trial.results]
        self._by = by
        #: The config columns that are combined over, and ``trial`` or ``sweep`` where no config has such a key.
        self.keys = _keys(over, trials)
        self._seed_keys = [key for key in self.keys if key.startswith(CONFIG_PREFIX)]
        #: Those keys, and the ones that only copy one of them.
        self.ignored = {*self.keys, *self._copies(self._seed_keys)}
        #: What is doubtful about the `groups`.
        self.caveats: list[str] = []

    def __bool__(self) -> bool:
        return bool(self.keys)

    def seed_of(self, trial: TrialInfo) -> tuple[Any, ...]:
        """Equal for the trials of two configs that can be compared as a pair."""
        return tuple(identity(trial.first_config.get(key)) for key in self._seed_keys)

    def parameters(self, trials: Sequence[TrialInfo], configs: Sequence[FlatConfig]) -> list[str]:
        """The keys that vary between these trials' configs, less the seeds, whether or not those were named."""
        keys = _differing_keys(list(zip(trials, configs, strict=True)))
        seeds = list(filter(is_seed, keys))
        ignored = {*self.ignored, *seeds, *self._copies(seeds)}
        return [key for key in keys if key not in ignored]

    def _copies(self, seeds: Sequence[str]) -> list[str]:
        """The keys that equal a seed in every trial, as RLlib's ``evaluation_config/seed`` does."""
        configs = [trial.first_config for trial in self._started]
        keys = varying_keys(configs) if seeds else []
        columns = {key: [identity(config.get(key)) for config in configs] for key in keys}
        return [key for key in keys if any(columns[key] == columns.get(seed) for seed in seeds)]

    @cached_property
    def groups(self) -> list[Group]:
        """A sub-run, such as ``loss/train``, is combined only with that sub-run of other trials."""
        rest = {t: {k: v for k, v in t.first_config.items() if k not in self.ignored} for t in self._trials}
        keys = _differing_keys(list(rest.items()))
        self._shown, self._is_apart = ShownKeys(self._trials, list(rest.values())), self._are_sweeps_apart()
        groups: dict[tuple[Any, ...], Group] = {}
        names: set[str] = set()
        for trial, config in sorted(rest.items(), key=lambda item: not item[0].results):
            sweep = trial.sweep if self._is_apart else None
            same = (sweep, trial.part, *(identity(config.get(key)) for key in keys))
            if same not in groups and config and not trial.results:  # It lacks the keys that RLlib adds later.
                fits = (at for at, group in groups.items() if at[:2] == same[:2] and _agrees(config, group.config))
                same = next(fits, same)
            if same not in groups:
                groups[same] = Group(unused_name(self.name(trial, config), names), config, [], sweep)
                names.add(groups[same].name)
            groups[same].members.append(trial)
        self._check(list(groups.values()), keys)
        return list(groups.values())

    def name(self, trial: TrialInfo, config: FlatConfig, names_sweep: bool = True) -> str:
        """A group's name, from one of its trials and the part of its config that is to be shown."""
        name = (self._shown.label(trial, config) or "all trials") + (f" ({trial.part})" if trial.part else "")
        return (
            f"{trial.sweep}: {name}" if names_sweep and (self._is_apart or self._shown.are_sweeps_unrelated) else name
        )

    def _are_sweeps_apart(self) -> bool:
        """Two sweeps that ran the very same config and seed differ in something else, such as their code."""
        trials = self._started
        keys = varying_keys([trial.first_config for trial in trials])
        runs = [(trial.part, *(identity(trial.first_config.get(key)) for key in keys)) for trial in trials]
        in_sweeps = [(trial.sweep, run) for trial, run in zip(trials, runs, strict=True)]
        uses = Counter(pair for pair, trial in zip(in_sweeps, trials, strict=True) if trial.is_sound)
        if TRIAL not in self.keys and (repeats := sum(uses.values()) - len(uses)):
            self._doubt(f"{counted(repeats, 'trial')} repeated the config and seed of another; each counts as a seed.")
        if self._by:
            return len({trial.sweep for trial in trials}) > 1
        if SWEEP in self.keys or len(set(in_sweeps)) == len(set(runs)):
            return False
        log.info("Kept the sweeps apart, since they ran the same config and seed; --over sweep combines them.")
        return True

    def _check(self, groups: Sequence[Group], keys: Sequence[str]) -> None:
        started = self._started
        for key in self._seed_keys:
            if lacking := sum(key not in trial.first_config for trial in started):
                name = key.removeprefix(CONFIG_PREFIX)
                self._doubt(f"{lacking} of {len(started)} trials have no config key {name!r}.")
        mixed = [sweeps for group in groups if len(sweeps := {trial.sweep for trial in group.members}) > 1]
        if mixed and SWEEP not in self.keys:
            names = listed(sorted(set.union(*mixed)))
            self._doubt(f"Combined trials of the sweeps {names}; --by sweep keeps them apart.")
        if any({trial.folder.name for trial in group.members} >= _KERAS_RUNS for group in groups):
            self._doubt(
                "Combined runs named train and validation as if they were seeds; --where trial=... chooses one."
            )
        if len({self.seed_of(trial) for trial in started}) > 1 and all(len(group.members) == 1 for group in groups):
            followers = [key.removeprefix(CONFIG_PREFIX) for key in keys if self._follows_the_seed(key)]
            hint = " ".join(f"--over {key}" for key in followers)
            advice = f"; if {listed(followers)} only follows the seed, add {hint}" if followers else ""
            self._doubt(f"No two trials differ only in the seed, so none were combined{advice}.")

    def _follows_the_seed(self, key: str) -> bool:
        """Whether the key's value determines the seed, as an output directory may. A sampled number does not count."""
        values = [trial.first_config.get(key) for trial in self._started]
        pairs = {(identity(value), self.seed_of(trial)) for value, trial in zip(values, self._started, strict=True)}
        is_drawn = len(pairs) == len(values) and not all(isinstance(value, str) for value in values)
        return len(pairs) == len(set(map(identity, values))) and not is_drawn

    def _doubt(self, text: str) -> None:
        self.caveats.append(text)
        log.warning("%s", text)


def _keys(over: Sequence[str], trials: Sequence[TrialInfo]) -> list[str]:
    known = {key.removeprefix(CONFIG_PREFIX) for trial in trials for key in trial.first_config}
    keys = [_REPEAT_KEY] if over and _REPEAT_KEY.removeprefix(CONFIG_PREFIX) in known else []
    for given in over:
        key = given if given in known else given.removeprefix(CONFIG_PREFIX)
        if key in known or given in (TRIAL, SWEEP):
            keys.append(CONFIG_PREFIX + key if key in known else key)
        elif not (key == "seed" and _REPEAT_KEY in keys):
            advice = suggestion(key, known) or " --over trial combines trials that have the same config, or none."
            raise ValueError(f"No trial has the config key {given!r}.{advice}")
    return list(dict.fromkeys(keys))


def _agrees(config: FlatConfig, other: FlatConfig) -> bool:
    return all(identity(value) == identity(other.get(key)) for key, value in config.items())
