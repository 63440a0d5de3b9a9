"""What to rerun to confirm a search: its best configs, on seeds that it did not use, round by round."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy, deepcopy
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.comparable import Confirmation
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Criterion, Curve, TrialScore
from tune_loggers.analysis.seeds import Combining, is_output, is_seed
from tune_loggers.analysis.space import leaves, setting_at, varying_leaves, with_values
from tune_loggers.analysis.statistics import LEVEL, MIN_SEEDS
from tune_loggers.core.columns import CONFIG_PREFIX, as_float
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.text import listed
from tune_loggers.formats.record import FAILED, FINISHED
from tune_loggers.reading.statuses import TrialInfo
from tune_loggers.reading.stored_path import StoredPath


class Finalist(NamedTuple):
    #: By task, the nested config that ran on it.
    configs: dict[str, dict[str, Any]]
    #: What the search ranked it by. None with tasks, where that is only a rank.
    value: float | None


class Reruns:
    """The ``top`` configs of a search, and how to give them other seeds. Keys are flat, as in ``model/seed``."""

    def __init__(self, ranking: Ranking, top: int, seed_key: str | None) -> None:
        if any(score.has_exploits for score in ranking.scores):
            raise ValueError(
                "This search used PBT, where a result comes from a schedule of configs and from other trials' weights, "
                "so no single config can be rerun. 'tune-loggers lineage' prints the winner's schedule."
            )
        ranking = ranking.with_seeds_combined()
        rows = [row for row in ranking.board.rows if row.is_ranked][:top]
        if not rows:
            raise ValueError(f"There is nothing to rerun. {ranking.verdict.text}")
        self.finalists = [
            Finalist(
                {task: runs[0].nested_config for task, runs in ranking.grouping.by_task(row.members).items()},
                None if ranking.grouping.has_tasks else as_float(row.value),
            )
            for row in rows
        ]
        configs = [config for trial in ranking.reader.unfiltered if (config := trial.nested_config)]
        varying = varying_leaves(configs)
        self.seed_keys = [seed_key.removeprefix(CONFIG_PREFIX)] if seed_key else _seed_keys(configs, varying)
        self._outputs = [key for key in varying if is_output(key)]
        #: The keys that tell the configs apart.
        self.searched = [key for key in varying if key not in (*self.seed_keys, *self._outputs)]
        seeds = (setting_at(config, key) for config in configs for key in self.seed_keys)
        self._used = {seed for seed in seeds if isinstance(seed, int)}

    def fresh_seeds(self, wanted: int) -> list[int]:
        """The lowest seeds that no trial has used. They start at 1, since some programs take 0 for no seed."""
        return list(islice((seed for seed in count(1) if seed not in self._used), wanted))

    def with_seed(self, config: dict[str, Any], seed: int) -> dict[str, Any]:
        """A copy of the config with this seed, and an output directory of its own that spares the search's files."""
        outputs = {key: path for key in self._outputs if isinstance(path := setting_at(config, key), str)}
        renamed = {key: f"{path.rstrip('/')}_seed{seed}" for key, path in outputs.items()}
        return with_values(deepcopy(config), renamed | dict.fromkeys(self.seed_keys, seed))

    def configs(self, seeds: int) -> list[dict[str, Any]]:
        own = [config for finalist in self.finalists for config in finalist.configs.values()]
        return [self.with_seed(config, seed) for config in own for seed in self.fresh_seeds(seeds)]


def _seed_keys(configs: Sequence[dict[str, Any]], varying: Sequence[str]) -> list[str]:
    """The seeds that the search varied, or else the one that it has."""
    named = [key for key in dict.fromkeys(key for config in configs for key in leaves(config)) if is_seed(key)]
    named = [key for key in named if not any(isinstance(setting_at(config, key), bool) for config in configs)]
    keys = [key for key in named if key in varying] or (["seed"] if "seed" in named else named)
    if not keys or (len(keys) > 1 and keys[0] not in varying):
        problem = f"Several config keys may be the seed: {listed(keys)}" if keys else "No config key is named as a seed"
        raise ValueError(f"{problem}. Give the key that training takes its seed from as seed_key=, or --seed-key.")
    return keys


class Rerun(NamedTuple):
    """One run of a finalist. ``finalist`` and ``seed`` are indices, counted from 0."""

    finalist: int
    task: str
    seed: int


class Rounds:
    """Schedules reruns: three seeds for each finalist, then one more each round for those not yet clearly behind."""

    def __init__(self, criterion: Criterion, tasks: Sequence[Sequence[str]], max_seeds: int) -> None:
        """``tasks`` has, for each finalist, the names of the tasks that it runs on."""
        self._criterion, self._tasks, self._max_seeds = criterion, tasks, max_seeds
        # Each look at the results is another chance to be wrong. This is close to Pocock's level for so many looks.
        self.level = LEVEL / (max_seeds - MIN_SEEDS + 1) ** 0.7
        self.dropped: set[int] = set()
        self._seeds = MIN_SEEDS
        #: The curve of each rerun that has ended, or None if it failed.
        self.results: dict[Rerun, Curve | None] = {}

    def due(self) -> list[Rerun]:
        """The reruns that this round still lacks. There are none once the confirmation has ended."""
        while not (lacking := self._lacking()):
            contenders = self._contenders()
            self.dropped = set(range(len(self._tasks))) - contenders
            if not self._lacking():  # Otherwise a finalist is back, since a new leader has not beaten it.
                if len(contenders) < 2 or self._seeds == self._max_seeds:
                    break
                self._seeds += 1
        return lacking

    def _lacking(self) -> list[Rerun]:
        active = [(at, task) for at, tasks in enumerate(self._tasks) if at not in self.dropped for task in tasks]
        wanted = (Rerun(finalist, task, seed) for seed in range(self._seeds) for finalist, task in active)
        return [rerun for rerun in wanted if rerun not in self.results]

    def ranking(self) -> Ranking:
        """Rank the results so far, in the same way as their logs will be ranked."""
        criterion = copy(self._criterion)
        scores = [_score(criterion, rerun, curve) for rerun, curve in self.results.items()]
        has_tasks = len({task for tasks in self._tasks for task in tasks}) > 1
        names = {at: f"finalist={at}" for at in range(len(self._tasks))}
        confirmation = Confirmation(self.level, dict.fromkeys(names.values()), {names[at] for at in self.dropped})
        return Ranking.of_scores(criterion, scores, Combining(["seed"], ["task"] if has_tasks else []), confirmation)

    def _contenders(self) -> set[int]:
        """The finalists that may still win, less those whose seeds mostly failed or repeated: more would not help."""
        ranking = self.ranking()
        rows = ranking.verdict_among(ranking.board.rows).contenders
        return {row.config.get("config/finalist", 0) for row in rows if 2 * len(row.ranked) > len(row.members)}


def _score(criterion: Criterion, rerun: Rerun, curve: Curve | None) -> TrialScore:
    config = {CONFIG_PREFIX + name: value for name, value in rerun._asdict().items()}
    trial = TrialInfo(str(rerun), "", StoredPath(str(rerun)), FINISHED if curve else FAILED, Secrets())
    trial.first_config, trial.config, trial.results = config, config, len(curve.steps) if curve else 1
    score = TrialScore(trial, {criterion.metric: curve or Curve()}, config)
    if curve and curve.steps.size:
        score.length = trial.step = curve.steps.max().item()
        criterion.fill_in(score, pa.array(curve.values), np.arange(len(curve.values)))
    return score
