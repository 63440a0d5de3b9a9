"""Simulated sweeps, judged by the package's own ranking. Thousands of them cannot go through files."""

from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from scipy.signal import lfilter

from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.reruns import Rounds
from tune_loggers.analysis.scores import Criterion, Curve, TrialScore
from tune_loggers.analysis.seeds import Combining
from tune_loggers.core.secrets import Secrets
from tune_loggers.reading.statuses import TrialInfo
from tune_loggers.reading.stored_path import StoredPath

LENGTH = 120


def ranking_of(trials, mode="max"):
    """With the default options. A trial is a config and its values, which are spread evenly over `LENGTH` steps.

    A third item gives a shorter length. The trials have no run record, like those of Ray's own loggers.
    """
    criterion, scores = Criterion("score", mode), {}
    for number, (config, values, *length) in enumerate(trials):
        flat, steps = {f"config/{key}": value for key, value in config.items()}, next(iter(length), LENGTH)
        info = TrialInfo(f"t{number}", "sweep", StoredPath(f"/sweep/t{number}"), "finished", Secrets())
        info.results, info.step, info.first_config, info.config = len(values), steps, flat, flat
        curve = Curve(np.linspace(0, steps, len(values) + 1)[1:], np.asarray(values), np.zeros(len(values), np.int32))
        scores[info] = TrialScore(info, {"score": curve}, flat, length=steps)
        criterion.fill_in(scores[info], pa.array(curve.values), np.arange(len(values)))
    reader = SimpleNamespace(scores=scores, require_goal=lambda **_: criterion, read=dict, require_metrics=dict)
    reader.at, reader.files, reader.shared_directories = None, SimpleNamespace(problems=list), str
    reader.given_metrics, reader.trials, reader.until = [], list(scores), ""
    return Ranking(reader, Combining())


def confirmed(draw, levels):
    """Run `ConfirmSearch`'s rounds on curves from ``draw(level, is_odd)``. Gives the ranking and the runs made."""
    rounds = Rounds(Criterion("score", "max"), [[""]] * len(levels), 10)
    while due := rounds.due():
        for rerun in due:
            values = np.atleast_1d(draw(levels[rerun.finalist], rerun.finalist == 0))
            steps = np.linspace(0, LENGTH, len(values) + 1)[1:]
            rounds.results[rerun] = Curve(steps, values, np.zeros(len(values), np.int32))
    return rounds.ranking(), len(rounds.results)


def _noise(random, count, correlation=0.0):
    white = random.normal(size=count + 50) * np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], white)[50:]


def _rise(count):
    return np.minimum(np.linspace(0, 4, count + 1)[1:], 1)


# Each gives one seed's curve, the higher the better. `level` is in seed deviations. An `is_odd` config has the trait
# that could fool a ranking, at no gain in its true level.


def plateau(random, level, is_odd):
    return (100 + 3 * (level + random.normal())) * _rise(LENGTH) + (9 if is_odd else 3) * _noise(random, LENGTH)


def autocorrelated(random, level, is_odd):
    return (100 + 3 * (level + random.normal())) * _rise(LENGTH) + (6 if is_odd else 2) * _noise(random, LENGTH, 0.9)


def evaluation_rates(random, level, is_odd):
    count = LENGTH if is_odd else LENGTH // 10
    return (100 + 3 * (level + random.normal())) * _rise(count) + 3 * _noise(random, count)


def overfitting(random, level, is_odd):
    distance = np.linspace(0, 1, 40) - random.normal(0.4, 0.04)
    return -(1 - 0.02 * (level + random.normal()) + 2 * distance**2 + (0.03 if is_odd else 0.01) * _noise(random, 40))


def solve_or_fail(random, level, is_odd):
    """A fifth of the seeds fail, at any level, which makes a seed deviation ten times that of `plateau`."""
    return plateau(random, 10 * level - 25 * (random.uniform() < 0.2), is_odd)


def skewed_loss(random, level, is_odd):
    spread = 0.3 if is_odd else 0.1
    trend = (1 - 0.03 * (level + random.normal())) * (2 - _rise(LENGTH))
    return -trend * random.lognormal(-(spread**2) / 2, spread, LENGTH)


def sweep_of(shape, random, levels, seeds, tasks=1):
    """The first config is the odd one. Each task has ten times the scale of the last."""
    return ranking_of(
        (
            {"config": config, "seed": seed} | ({"env": f"e{task}"} if tasks > 1 else {}),
            10**task * shape(random, level, config == 0),
        )
        for config, level in enumerate(levels)
        for seed in range(seeds)
        for task in range(tasks)
    )


def after_asha(random, trials, rungs):
    """The best final ``lr`` is 0.0008. Higher ones start faster, and ``batch`` changes only the speed."""
    rungs, found = {rung: [] for rung in rungs}, []
    for _ in range(trials):
        config = {"lr": 10 ** random.uniform(-4.5, -1), "batch": int(random.choice([16, 32, 64, 128]))}
        speed = 0.3 * (config["lr"] / 0.0008 * config["batch"] / 32) ** 0.3
        floor = 0.2 + 0.05 * np.log10(config["lr"] / 0.0008) ** 2
        losses = floor + np.exp(-speed * np.arange(1, 82)) + random.normal(0, 0.005, 81)
        for rung, seen in rungs.items():
            seen.append(losses[rung - 1])
            if seen[-1] > np.quantile(seen, 1 / 3):
                losses = losses[:rung]
                break
        found.append((config, losses, len(losses)))
    return ranking_of(found, "min")
