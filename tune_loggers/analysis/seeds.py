"""Which trials are repeats of one another, and what their spread says."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.names import counted, label, listed
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.values import unused_name
from tune_loggers.formats.record import REPLACED
from tune_loggers.reading.statuses import Config, TrialInfo

Over = str | Iterable[str] | None

SWEEP = "sweep"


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


class Moments:
    """Mean, sample standard deviation and count of arrays added one at a time. NaN is a gap."""

    def __init__(self, size: int) -> None:
        self.count = np.zeros(size, np.int64)
        self._sum = np.zeros(size)
        self._squares = np.zeros(size)  # around the running mean, which is stable where raw squares are not

    def add(self, values: NDArray[np.float64]) -> None:
        present = ~np.isnan(values)
        with np.errstate(all="ignore"):
            before = np.where(self.count > 0, self.mean, values)
            self.count += present
            self._sum += np.where(present, values, 0)
            self._squares += np.where(present, (values - before) * (values - self.mean), 0)

    @property
    def mean(self) -> NDArray[np.float64]:
        return np.where(self.count > 0, self._sum / np.maximum(self.count, 1), np.nan)

    @property
    def std(self) -> NDArray[np.float64]:
        return np.where(self.count > 1, np.sqrt(np.abs(self._squares) / np.maximum(self.count - 1, 1)), np.nan)

    @property
    def margin(self) -> NDArray[np.float64]:
        """Half the width of the mean's 95% interval, by Student's t."""
        from scipy.special import stdtrit

        counts, at = np.unique(np.maximum(self.count, 2), return_inverse=True)
        return np.asarray((stdtrit(counts - 1, 0.975) / np.sqrt(counts))[at] * self.std)


def welch(first: tuple[float, float, int], second: tuple[float, float, int]) -> float:
    """The two-sided p-value that two samples, each a mean, standard deviation and count, have the same mean."""
    from scipy.special import stdtr

    (mean_a, std_a, count_a), (mean_b, std_b, count_b) = first, second
    if min(count_a, count_b) < 2 or not all(map(math.isfinite, (mean_a, std_a, mean_b, std_b))):
        return math.nan
    if math.isclose(mean_a, mean_b, rel_tol=1e-12):  # Means of equal values differ by rounding, with no spread.
        return 1.0
    error_a, error_b = std_a / math.sqrt(count_a), std_b / math.sqrt(count_b)
    if not (error := math.hypot(error_a, error_b)):
        return 0.0
    freedom = 1 / ((error_a / error) ** 4 / (count_a - 1) + (error_b / error) ** 4 / (count_b - 1))
    return float(2 * stdtr(freedom, -abs(mean_a - mean_b) / error))


def on_grid(steps: NDArray[np.int64], values: NDArray[np.float64], grid: NDArray[np.int64]) -> NDArray[np.float64]:
    """The last value logged at each of the grid's steps, which must include all of ``steps``."""
    placed = np.full(len(grid), np.nan)
    present = ~np.isnan(values)
    placed[np.searchsorted(grid, steps[present])] = values[present]
    return placed
