"""One metric across a sweep, and the configs that tell its trials apart."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tune_loggers.core.columns import CONFIG_PREFIX, STEP, floats_of, is_config, is_metric, values_of
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.values import unused_name
from tune_loggers.reading.trial import Trial

Config = dict[str, Any]
Direction = Literal["min", "max"]
Over = str | Iterable[str] | None


@dataclass
class Curve:
    """The rows of a trial that have the metric. NaN counts as a value."""

    name: str
    steps: NDArray[np.int64]
    values: NDArray[np.float64]
    first_config: Config
    part: str
    #: The best row, with its exact value and the config that produced it.
    best: Any = None
    best_step: int | None = None
    best_config: Config | None = None
    last: Any = None


class Curves:
    """Collects a curve from each trial."""

    def __init__(self, metric: str, mode: Direction | None) -> None:
        if mode not in ("min", "max", None):
            raise ValueError(f"'mode' must be 'min' or 'max', not {mode!r}.")
        self.metric = metric
        self.mode = mode
        self._curves: list[Curve] = []
        self._other_metrics: set[str] = set()

    def add(self, trial: Trial) -> None:
        table = trial.table
        self._other_metrics.update(filter(is_metric, table.column_names))
        column = table[self.metric] if self.metric in table.column_names else pa.chunked_array([pa.nulls(len(table))])
        exact = values_of(column)
        rows = np.flatnonzero([isinstance(value, (int, float)) for value in exact])
        if trial.part and not rows.size:
            return
        steps, values = table[STEP].to_numpy()[rows], floats_of(column)[rows]
        curve = Curve(trial.name, steps, values, config_at(table, 0), trial.part)
        ranked = [row for row in rows.tolist() if exact[row] == exact[row]]  # not NaN
        if rows.size:
            curve.last = exact[rows[-1]]
        if ranked and self.mode:
            row = (min if self.mode == "min" else max)(ranked, key=exact.__getitem__)
            curve.best, curve.best_step, curve.best_config = exact[row], table[STEP][row].as_py(), config_at(table, row)
        self._curves.append(curve)

    def checked(self) -> list[Curve]:
        """The curves, unless no trial has the metric."""
        if any(curve.steps.size for curve in self._curves):
            return self._curves
        if self.metric in self._other_metrics:
            raise ValueError(f"The metric {self.metric!r} holds no numbers.")
        raise ValueError(f"No trial has the metric {self.metric!r}.{suggestion(self.metric, self._other_metrics)}")


def collect_curves(trials: Iterable[Trial], metric: str, mode: Direction | None) -> list[Curve]:
    curves = Curves(metric, mode)
    for trial in trials:
        curves.add(trial)
    return curves.checked()


def config_at(table: pa.Table, row: int) -> Config:
    return {name: values_of(table[name].slice(row, 1))[0] for name in table.column_names if is_config(name)}


def _identity(value: Any) -> Any:
    """Equal for 1 and 1.0, and for two NaNs, but not for 1 and True."""
    return repr(value) if isinstance(value, bool) or value != value else (value,)  # noqa: PLR0124


def varying_keys(configs: Sequence[Config]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if len({_identity(config.get(key)) for config in configs}) > 1]


def label(config: Config, keys: Sequence[str]) -> str:
    """
    >>> label({"config/lr": 0.012345678, "config/net": "big"}, ["config/lr", "config/net"])
    'lr=0.0123457, net=big'
    """
    values = ((key.removeprefix(CONFIG_PREFIX), config.get(key)) for key in keys)
    return ", ".join(f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}" for key, value in values)


@dataclass
class Group:
    """Trials whose first configs differ only in the keys that are combined over."""

    name: str
    config: Config
    members: list[int]


def group_curves(curves: Sequence[Curve], over: Over) -> list[Group]:
    return group_over([curve.first_config for curve in curves], [curve.part for curve in curves], over)


def group_over(configs: Sequence[Config], parts: Sequence[str], over: Over) -> list[Group]:
    """A sub-run, such as ``loss/train``, is combined only with that sub-run of other trials."""
    known = {key.removeprefix(CONFIG_PREFIX) for config in configs for key in config}
    ignored = set()
    for given in [over] if isinstance(over, str) else over or ():
        key = given if given in known else given.removeprefix(CONFIG_PREFIX)
        if key not in known:
            raise ValueError(f"No trial has the config key {given!r}.{suggestion(key, known)}")
        ignored.add(CONFIG_PREFIX + key)
        if lacking := sum(CONFIG_PREFIX + key not in config for config in configs):
            log.warning("%d of %d trials have no config key %r.", lacking, len(configs), key)
    rest = [{key: value for key, value in config.items() if key not in ignored} for config in configs]
    keys = varying_keys(rest)
    groups: dict[tuple[Any, ...], Group] = {}
    names: set[str] = set()
    for index, (config, part) in enumerate(zip(rest, parts, strict=True)):
        identity = (part, *(_identity(config.get(key)) for key in keys))
        if identity not in groups:
            name = (label(config, keys) or "all trials") + (f" ({part})" if part else "")
            groups[identity] = Group(unused_name(name, names), config, [])
            names.add(groups[identity].name)
        groups[identity].members.append(index)
    return list(groups.values())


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


def on_grid(steps: NDArray[np.int64], values: NDArray[np.float64], grid: NDArray[np.int64]) -> NDArray[np.float64]:
    """The last value logged at each of the grid's steps, which must include all of ``steps``."""
    placed = np.full(len(grid), np.nan)
    present = ~np.isnan(values)
    placed[np.searchsorted(grid, steps[present])] = values[present]
    return placed
