"""`ConfirmSearch`, the Tune searcher that reruns a search's best configs until the winner is known."""

from __future__ import annotations

import json
import math
import numbers
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from ray.tune.search import Searcher

from tune_loggers.analysis.reruns import Rerun, Reruns, Rounds
from tune_loggers.analysis.scores import Criterion, Curve, is_fresh
from tune_loggers.analysis.space import ABSENT, setting_at, with_values
from tune_loggers.analysis.statistics import MIN_SEEDS
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.flatten import flatten
from tune_loggers.core.names import CONFIG, ITERATION
from tune_loggers.integrations import ray_private, search_space
from tune_loggers.reading.experiment import CONFIRMATION_FILE
from tune_loggers.reading.search import Paths
from tune_loggers.sweep import Sweep, checked_count


class ConfirmSearch(Searcher):
    """A Tune searcher that confirms a finished search: ``TuneConfig(search_alg=ConfirmSearch(path))``.

    Give the Tuner the search's own trainable and ``param_space``, and a new name. It reruns the best configs on three
    fresh seeds, then adds a seed in each round, drops the configs that are clearly behind, and ends the sweep itself.

    Args:
        path: The search's directory or URI. To choose the metric or the trials, give a `Sweep` of it instead.
        top: How many of the best configs to rerun.
        seed_key: The config key that training takes its seed from, such as ``data/seed``. By default, it is known by
            its name.
        max_seeds: The most fresh seeds that a config gets.
    """

    def __init__(self, path: Paths | Sweep, *, top: int = 3, seed_key: str | None = None, max_seeds: int = 10) -> None:
        ranking = (path if isinstance(path, Sweep) else Sweep(path))._ranking.with_goal()
        self._reruns = Reruns(ranking, checked_count(top), seed_key)
        self._seeds = self._reruns.fresh_seeds(checked_count(max_seeds, "max_seeds", MIN_SEEDS))
        self._criterion = Criterion(ranking.criterion.metric, ranking.criterion.mode, ranking.criterion.rank_by)
        super().__init__(self._criterion.metric, self._criterion.mode)
        self._step_key = ranking.board.rows[0].members[0].step_key or ITERATION
        self._search = sorted({trial.folder.parent.name for trial in ranking.trials})
        self._rounds = Rounds(self._criterion, [list(one.configs) for one in self._reruns.finalists], max_seeds)
        #: By trial id: which rerun it is, and until it ends, each iteration's step and value.
        self._trials: dict[str, Rerun] = {}
        self._points: dict[str, dict[Any, tuple[Any, float]]] = {}
        self._choose_values({})  # Tune does not call `set_search_properties` if there is no param_space.

    def set_search_properties(self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any) -> bool:
        search_space.allow_overriding(config)
        self._choose_values(config)
        suggestions = [self._reruns.with_seed(values, 0) for own in self._values for values in own.values()]
        ray_private.skip_sample_from(lambda key: any(setting_at(one, key) is not ABSENT for one in suggestions))
        return True

    def _choose_values(self, space: dict[str, Any]) -> None:
        """For each finalist and task, the searched values. All else is left to the user's ``param_space``."""

        def values_of(config: dict[str, Any]) -> dict[str, Any]:
            # A key that the space lacks was in a space that only the search's own searcher had.
            others = [key for key in self._reruns.searched if not search_space.has_key(space, key)]
            known = {key: value for key in others if (value := setting_at(config, key)) is not ABSENT}
            return with_values(search_space.values_that_give(config, space, self._reruns.seed_keys), known)

        finalists = self._reruns.finalists
        self._values = [{task: values_of(config) for task, config in one.configs.items()} for one in finalists]

    def suggest(self, trial_id: str) -> Any:
        ray_private.lift_default_number_of_samples()
        for lost in ray_private.ended_trials(self._points):  # Tune does not report all, as after some restores.
            self.on_trial_complete(lost, error=True)
        due, running = self._rounds.due(), {self._trials[one] for one in self._points}
        rerun = next((one for one in due if one not in running), None)
        if rerun is None:
            return None if due else Searcher.FINISHED
        self._trials[trial_id], self._points[trial_id] = rerun, {}
        return self._reruns.with_seed(self._values[rerun.finalist][rerun.task], self._seeds[rerun.seed])

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        row = dict(flatten({name: value for name, value in result.items() if name != CONFIG}).items())
        value, iteration = row.get(self._criterion.metric), row.get(ITERATION)
        if trial_id in self._trials and isinstance(value, numbers.Real):
            # An iteration that a restore replays takes the place of the earlier one.
            self._points.setdefault(trial_id, {})[iteration] = row.get(self._step_key, iteration), float(value)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if trial_id not in self._trials:
            return
        self.on_trial_result(trial_id, result or {})
        steps, values = np.array(list(self._points.pop(trial_id, {}).values()), float).reshape(-1, 2).T
        curve = Curve(steps, values, np.zeros(len(steps), np.int32))
        if self._criterion.metric.startswith("evaluation/") and steps.size:
            curve = curve.only(is_fresh(values, None))
        self._rounds.results[self._trials[trial_id]] = None if error else curve

    def save(self, checkpoint_path: str) -> None:
        # Tune stores this directory with the sweep, so the verdict can learn here how the reruns were chosen.
        Path(checkpoint_path).write_bytes(pickle.dumps(vars(self)))
        finalists = [
            {
                "trials": [trial_id for trial_id, rerun in self._trials.items() if rerun.finalist == at],
                "values": {self._criterion.name: value} if value is not None and math.isfinite(value) else {},
                "dropped": at in self._rounds.dropped,
            }
            for at, (_, value) in enumerate(self._reruns.finalists)
        ]
        record = {"version": 1, "search": self._search, "level": self._rounds.level, "finalists": finalists}
        record |= {"seed_column": CONFIG_PREFIX + self._reruns.seed_keys[0], "seeds": self._seeds}
        temporary = Path(f"{checkpoint_path}.json")
        temporary.write_text(json.dumps(record))
        temporary.replace(temporary.with_name(CONFIRMATION_FILE))

    def restore(self, checkpoint_path: str) -> None:
        vars(self).update(pickle.loads(Path(checkpoint_path).read_bytes()))
