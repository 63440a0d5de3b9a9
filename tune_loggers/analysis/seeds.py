"""Which trials are seeds of one config, which keys name a task, and which config keys tell the others apart."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tune_loggers.analysis.names import label
from tune_loggers.analysis.scores import TrialScore
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.text import figure, listed
from tune_loggers.core.values import grouped, unused_name
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.statuses import TrialInfo

#: One config key, or several.
Keys = str | Iterable[str] | None

SWEEP = "sweep"
# What Ray's Repeater numbers a config's repeats with.
_REPEAT_KEY = f"{CONFIG_PREFIX}__trial_index__"
AUTO = "auto"
# These are matched against the last part of a key, in snake_case.
_SEED_NAME = re.compile(
    r"(?!(num|n|use|set|fix|no|is|has|max|min)_)(\w+_)?(seed|random_state)(_everything|_value|_id)?|__trial_index__"
)
_TASK_NAME = re.compile(r"(env|environment|dataset|data_set|task|game|benchmark)(_?(id|name))?")
_PROCESS_NAME = re.compile(
    r"((local|global|node|process)_)?(rank|device|gpu)(_id)?|(process|shard|worker)_(index|id)|shard|host(name)?|pid"
    r"|is_(main|master|chief|primary|leader)(_\w+)?"
)
_OUTPUT_NAME = re.compile(
    r"(\w+_)?(out|output|log|logging|save|run|work|results?)_?(dir|path)|(run|exp|experiment)_(name|id)"
)


class Combining(NamedTuple):
    """The options of `Sweep` that say which trials to combine."""

    #: Config keys, or None where the option is "auto".
    over: Sequence[str] | None = None
    across: Sequence[str] | None = None
    by: str | None = None


def chosen_keys(option: Keys) -> list[str] | None:
    """The keys that ``over`` or ``across`` names, or None for "auto"."""
    keys = as_keys(option)
    return None if keys == [AUTO] else [] if keys == ["none"] else keys


def as_keys(keys: Keys) -> list[str]:
    return [keys] if isinstance(keys, str) else list(keys or ())


def identity(value: Any) -> Any:
    """A key for comparing config values: equal for 1 and 1.0, and for two NaNs, but not for 1 and True."""
    return repr(value) if isinstance(value, bool) or value != value else (value,)  # noqa: PLR0124


def identities(config: FlatConfig, keys: Iterable[str]) -> tuple[Any, ...]:
    """Equal for the configs that agree in these keys."""
    return tuple(identity(config.get(key)) for key in keys)


def varying_keys(configs: Sequence[FlatConfig]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({identity(config.get(key)) for config in configs}) > 1]


def settles(configs: Sequence[FlatConfig], keys: Sequence[str], other: str) -> bool:
    """Whether the configs that agree in these keys always agree in the ``other`` too."""
    return len({identities(one, keys) for one in configs}) == len({identities(one, [*keys, other]) for one in configs})


def distinct_values(configs: Iterable[FlatConfig], keys: Sequence[str]) -> dict[tuple[Any, ...], FlatConfig]:
    """Each combination of these keys' values, by its `identities`. Numbers are sorted by size, and the rest as text."""
    found = {identities(config, keys): {key: config.get(key) for key in keys} for config in configs}
    return dict(sorted(found.items(), key=lambda item: list(map(sort_key, item[1].values()))))


def sort_key(value: Any) -> tuple[bool, Any]:
    is_number = type(value) in (int, float) and identity(value) != "nan"
    return not is_number, value if is_number else str(value)


def is_seed(key: str) -> bool:
    """Whether the name of a config column says that it is a seed.

    >>> [is_seed(f"config/{name}") for name in ("randomSeed", "data/seed", "seed_size", "num_seeds", "use_seed")]
    [True, True, False, False, False]
    """
    return _is_named(_SEED_NAME, key)


def is_output(key: str) -> bool:
    """Whether the name of a config column says that it is where a run writes, such as ``output_dir``."""
    return _is_named(_OUTPUT_NAME, key)


def job_of(trial: TrialInfo) -> tuple[Any, ...]:
    """Equal for the ranks of one distributed job. Each may have a seed, a device and a directory of its own."""

    def is_shared(key: str) -> bool:
        return not (_is_named(_PROCESS_NAME, key) or is_seed(key) or is_output(key))

    shared = {key: identity(value) for key, value in trial.first_config.items() if is_shared(key)}
    return trial.job, trial.part, *shared.items()


def _is_named(pattern: re.Pattern[str], key: str) -> bool:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", re.split(r"[/.]", key)[-1])
    return bool(pattern.fullmatch(name.lower()))


class ShownKeys:
    """The config keys that tell trials apart. Sweeps that share under half their keys each get a list of their own."""

    def __init__(self, trials: Sequence[TrialInfo], configs: Sequence[FlatConfig]) -> None:
        by_sweep = grouped(zip(trials, configs, strict=True), lambda pair: pair[0].sweep)
        used = [keys for pairs in by_sweep.values() if (keys := {key for _, config in pairs for key in config})]
        self.are_sweeps_unrelated = len(used) > 1 and len(set.intersection(*used)) < len(set.union(*used)) / 2
        if self.are_sweeps_unrelated:
            self._of_sweep = {sweep: _differing_keys(pairs) for sweep, pairs in by_sweep.items()}
        else:
            self._of_sweep = dict.fromkeys(by_sweep, _differing_keys(list(zip(trials, configs, strict=True))))
        self.all = list(dict.fromkeys(key for keys in self._of_sweep.values() for key in keys))

    def label(self, trial: TrialInfo, config: FlatConfig) -> str:
        return label(config, self.of(trial))

    def of(self, trial: TrialInfo) -> list[str]:
        return self._of_sweep.get(trial.sweep, self.all)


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
    #: Its trials, including the failed ones.
    members: list[TrialInfo]
    #: None unless the sweeps are kept apart.
    sweep: str | None


class Grouping:
    """Puts the seeds of one config, on all tasks, into a group. It is false if nothing is to be combined."""

    def __init__(self, trials: Sequence[TrialInfo], combining: Combining, has_exploits: bool = False) -> None:
        over, across, by = combining
        if by not in (None, SWEEP):
            raise ValueError(f"'by' must be 'sweep', not {by!r}.")
        self._trials = [trial for trial in trials if trial.status != REPLACED]
        self._started = [trial for trial in self._trials if trial.results]
        self._varying = varying_keys([trial.first_config for trial in self._started])
        self._by, self.is_automatic = by, over is None
        #: The config columns that name a task, such as an environment.
        self.task_keys = _keys(across or (), trials, "across") if across is not None else self._guess_tasks()
        #: The config columns that are combined over, and ``trial`` or ``sweep`` where no config has such a key.
        self.keys = _keys(over, trials, "over") if over is not None else [] if has_exploits else self._guess_seeds()
        self.keys = list(dict.fromkeys(self.keys + self.task_keys)) if self.keys else []
        self._seed_keys = [key for key in self.keys if key.startswith(CONFIG_PREFIX)]
        #: What grouping ignores: `keys`, any key that copies a seed, and any whose value follows from the task.
        self.ignored = {*self.keys, *self._copies(self._seed_keys), *self._settings_of_tasks()}
        #: What is doubtful about the `groups`.
        self.caveats: list[str] = []
        if self.is_automatic and self.keys and not (self.task_keys or self._has_repeats()):
            self.keys, self._seed_keys, self.ignored, self.caveats = [], [], set(), []

    def __bool__(self) -> bool:
        return bool(self.keys)

    @property
    def has_tasks(self) -> bool:
        """Whether a group has runs on several tasks, so that their values cannot be averaged."""
        return bool(self.keys and self.task_keys)

    def task_of(self, trial: TrialInfo) -> str:
        """The name of a trial's task, such as ``CartPole``. Empty if the sweep has no tasks."""
        return ", ".join(figure(trial.first_config.get(key)) for key in self.task_keys)

    def by_task(self, scores: Iterable[TrialScore]) -> dict[str, list[TrialScore]]:
        """The scores of each task, sorted by seed, so that two configs' lists can be paired."""
        in_order = sorted(scores, key=lambda score: (self.task_of(score.trial), repr(self.seed_of(score.trial))))
        return grouped(in_order, lambda score: self.task_of(score.trial))

    @property
    def task_noun(self) -> str:
        return " and ".join(key.removeprefix(CONFIG_PREFIX) for key in self.task_keys)

    def _values(self, *keys: str) -> list[tuple[Any, ...]]:
        return [identities(trial.first_config, keys) for trial in self._started]

    def _guess_tasks(self) -> list[str]:
        """The keys with a task's name and several values. One that each trial has its own value of is a label."""
        named = [key for key in self._varying if _is_named(_TASK_NAME, key)]
        return [key for key in named if len(set(self._values(key))) < len(self._started) or len(self._varying) == 1]

    def _guess_seeds(self) -> list[str]:
        """The keys to combine over: seeds and output folders, known by name. Without a seed, exact repeats combine."""
        seeds = [key for key in self._varying if is_seed(key) and ("True",) not in self._values(key)]
        outputs = [key for key in filter(is_output, self._varying) if len(set(self._values(key))) == len(self._started)]
        if seeds:
            return seeds + outputs
        # Equal configs are no repeats if the logs have none, or if they ran under another Tuner or with other code.
        launches = {(t.tuner, t.record.origin.get("commit"), t.record.origin.get("diff_id")) for t in self._started}
        are_repeats = len(launches) == 1 and all(t.first_config and not t.doubt for t in self._started)
        return [TRIAL, *outputs] if are_repeats or self.task_keys else []

    def _has_repeats(self) -> bool:
        return any(sum(bool(trial.results) for trial in group.members) > 1 for group in self.groups)

    def _settings_of_tasks(self) -> list[str]:
        """The task keys, and any key that has one value per task, such as a horizon, unless no other key varies."""
        if not self.task_keys:
            return []
        others = [key for key in self._varying if key not in (*self.task_keys, *self.keys) and not is_seed(key)]
        settled = [key for key in others if settles([t.first_config for t in self._started], self.task_keys, key)]
        return self.task_keys + (settled if len(settled) < len(others) else [])

    def seed_of(self, trial: TrialInfo) -> tuple[Any, ...]:
        """Equal for the trials of two configs that can be compared as a pair."""
        return identities(trial.first_config, self._seed_keys)

    def parameters(self, trials: Sequence[TrialInfo], configs: Sequence[FlatConfig]) -> list[str]:
        """The keys that vary between these trials' configs, less the seeds, whether or not those were named."""
        keys = _differing_keys(list(zip(trials, configs, strict=True)))
        seeds = list(filter(is_seed, keys))
        ignored = {*self.ignored, *seeds, *self._copies(seeds)}
        return [key for key in keys if key not in ignored]

    def _copies(self, seeds: Sequence[str]) -> list[str]:
        """The keys that equal a seed in every trial, as RLlib's ``evaluation_config/seed`` does."""
        columns = [self._values(seed) for seed in seeds if seed in self._varying]
        return [key for key in self._varying if columns and self._values(key) in columns]

    @cached_property
    def groups(self) -> list[Group]:
        """One group for each config. A sub-run, such as ``loss/train``, joins only that sub-run of other trials."""
        rest = {t: {k: v for k, v in t.first_config.items() if k not in self.ignored} for t in self._trials}
        keys = _differing_keys(list(rest.items()))
        self._shown, self._is_apart = ShownKeys(self._trials, list(rest.values())), self._are_sweeps_apart()
        groups: dict[tuple[Any, ...], Group] = {}
        names: set[str] = set()
        for trial, config in sorted(rest.items(), key=lambda item: not item[0].results):
            sweep = trial.sweep if self._is_apart else None
            same = (sweep, trial.part, *identities(config, keys))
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
        sweep = trial.sweep if names_sweep and (self._is_apart or self._shown.are_sweeps_unrelated) else None
        name = ": ".join(filter(None, [sweep, self._shown.label(trial, config)])) or "all trials"
        return name + (f" ({trial.part})" if trial.part else "")

    def _are_sweeps_apart(self) -> bool:
        """Whether to keep sweeps separate. Two that ran the same config and seed must differ, perhaps in their code."""
        trials = self._started
        runs = [(trial.part, *values) for trial, values in zip(trials, self._values(*self._varying), strict=True)]
        in_sweeps = [(trial.sweep, run) for trial, run in zip(trials, runs, strict=True)]
        if self._by:
            return len({trial.sweep for trial in trials}) > 1
        if SWEEP in self.keys or len(set(in_sweeps)) == len(set(runs)):
            return False
        if not self.is_automatic:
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
        has_several_seeds = len(set(map(self.seed_of, started))) > 1
        if has_several_seeds and not self.task_keys and all(len(group.members) == 1 for group in groups):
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
        if not self.is_automatic:  # Guessed keys may yet be dropped. If not, the verdict shows the caveat.
            log.warning("%s", text)


def _keys(over: Sequence[str], trials: Sequence[TrialInfo], option: str) -> list[str]:
    known = {key.removeprefix(CONFIG_PREFIX) for trial in trials for key in trial.first_config}
    keys = [_REPEAT_KEY] if over and option == "over" and _REPEAT_KEY.removeprefix(CONFIG_PREFIX) in known else []
    for given in over:
        key = given if given in known else given.removeprefix(CONFIG_PREFIX)
        if key in known or (given in (TRIAL, SWEEP) and option == "over"):
            keys.append(CONFIG_PREFIX + key if key in known else key)
        elif not (key == "seed" and _REPEAT_KEY in keys):
            hint = " --over trial combines trials that have the same config, or none." if option == "over" else ""
            raise ValueError(f"No trial has the config key {given!r}.{suggestion(key, known) or hint}")
    return list(dict.fromkeys(keys))


def _agrees(config: FlatConfig, other: FlatConfig) -> bool:
    return all(identity(value) == identity(other.get(key)) for key, value in config.items())
