"""How often the answers with no option are wrong. ``SWEEPS=1000 pytest -s`` prints the rates of docs/methods.md."""

import os
from functools import partial

import numpy as np
import pytest
from scipy.stats import binomtest
from support import simulations
from support.simulations import after_asha, sweep_of

from tune_loggers.analysis.statistics import Sample, most_behind
from tune_loggers.analysis.suggest import suggest
from tune_loggers.analysis.table import Table, interquartile_means

pytestmark = [pytest.mark.slow, pytest.mark.any_version, pytest.mark.timeout(3600)]

SWEEPS = int(os.environ.get("SWEEPS", "60"))
NAMES = ["plateau", "autocorrelated", "evaluation_rates", "overfitting", "solve_or_fail", "skewed_loss"]
SHAPES = [*((name, 1) for name in NAMES), ("plateau", 3)]


def assert_rate(what, outcomes, *, at_most=None, at_least=None):
    """It fails if the simulations show, at the 5% level, that the true rate is beyond the bound."""
    print(f"\n{what}: {np.mean(outcomes):.1%} of {len(outcomes)}", end="")
    bound, side = (at_most, "greater") if at_least is None else (at_least, "less")
    assert binomtest(int(sum(outcomes)), len(outcomes), bound, side).pvalue > 0.05


def clear_winners(name, tasks, levels, seeds, sweeps=SWEEPS):
    """For each sweep, the config that is clearly ahead, or None."""
    random = np.random.default_rng(0)
    rankings = (sweep_of(getattr(simulations, name), random, levels, seeds, tasks) for _ in range(sweeps))
    return [one.board.winner.config["config/config"] if one.verdict.is_clear else None for one in rankings]


@pytest.mark.parametrize(("name", "tasks"), SHAPES)
def test_the_verdict(name, tasks):
    equal = [winner for seeds in (3, 5) for winner in clear_winners(name, tasks, [0, 0], seeds, SWEEPS // 2)]
    assert_rate(f"{name}, {tasks}: equal configs clear", [winner is not None for winner in equal], at_most=0.05)
    worse = clear_winners(name, tasks, [-1, 0], 5)
    assert_rate("the worse one clear", [winner == 0 for winner in worse], at_most=0.01)
    found = [
        winner == best
        for best in (0, 1)
        for winner in clear_winners(name, tasks, [4 - 4 * best, 4 * best], 5, SWEEPS // 2)
    ]
    assert_rate("a gap of four found", found, at_least=0.6 if name == "overfitting" else 0.85)


@pytest.mark.parametrize("name", NAMES)
def test_the_winners_interval_covers_with_eight_configs(name):
    random, shape, covered = np.random.default_rng(0), getattr(simulations, name), []
    truth = {row.config["config/config"]: row.value for row in sweep_of(shape, random, [0, 0], 3 * SWEEPS).board.rows}
    for sweep in range(SWEEPS // 2):
        ranking = sweep_of(shape, random, [0] * 8, 3 + 2 * (sweep % 2))
        low, high = ranking.verdict.interval
        covered.append(low <= truth[min(ranking.board.winner.config["config/config"], 1)] <= high)
    assert_rate(f"{name}: covered", covered, at_least=0.93)


@pytest.mark.parametrize(("trials", "rungs"), [(60, (1, 3, 9, 27)), (100, (1,)), (150, (3, 9))])
def test_after_asha_the_optimum_stays_inside_the_advice(trials, rungs):
    random = np.random.default_rng(0)
    advice = [suggest(after_asha(random, trials, rungs)) for _ in range(SWEEPS // 6)]
    print(f"\nchanged: {np.mean([not one.verdict.startswith('Keep') for one in advice]):.0%}", end="")
    inside = [one.space["lr"]["low"] <= 0.0008 <= one.space["lr"]["high"] for one in advice]
    assert_rate(f"{trials} trials, rungs {rungs}: inside", inside, at_least=0.95)


DRAWS = {
    "normal": lambda random, level, _: level + random.normal(),
    "bimodal": lambda random, level, _: level + (random.normal(0, 0.3) - 2.4 * (random.uniform() < 0.2)),
    "plateau": simulations.plateau,
}


@pytest.mark.parametrize("name", DRAWS)
def test_confirming(name):
    random = np.random.default_rng(0)

    def outcomes(levels, sweeps):
        for _ in range(sweeps):
            ranking, runs = simulations.confirmed(partial(DRAWS[name], random), levels)
            yield ranking.board.winner.config["config/finalist"], ranking.verdict_among(ranking.board.rows), runs

    for finalists in (2, 3):
        wrong = [verdict.is_clear for _, verdict, _ in outcomes([0] * finalists, SWEEPS // 2)]
        assert_rate(f"{name}: {finalists} equal finalists clear", wrong, at_most=0.05)
    gap = list(outcomes([0, 0, 2], SWEEPS // 2))
    print(f"\nruns: {np.mean([runs for *_, runs in gap]):.1f}", end="")
    assert_rate("a gap of two found", [winner == 2 and verdict.is_clear for winner, verdict, _ in gap], at_least=0.8)


def test_the_bound_on_how_far_behind_the_leader_is_covers():
    random, truth, covered = np.random.default_rng(0), np.array([0, 0.3, 0.6]), []
    for _ in range(10 * SWEEPS):
        values = truth[:, None] + random.normal(size=(3, 10))
        order = np.argsort(values.mean(axis=1))
        leader, *rivals = (Sample(values[at].tolist(), [(seed,) for seed in range(10)]) for at in order)
        covered.append(truth[order[0]] <= max(most_behind(leader, rivals), 0))
    assert_rate("the bound covers", covered, at_least=0.95)


def test_one_of_eight_equal_columns_seldom_loses_its_bold():
    random, lost = np.random.default_rng(0), []
    for _ in range(SWEEPS):
        ranking = simulations.ranking_of(
            ({"algo": a, "seed": s}, [random.normal()]) for a in range(8) for s in range(5)
        )
        lost.append(not all(cell.is_bold for (cell,) in Table(ranking, "algo").cells))
    assert_rate("a column lost its bold", lost, at_most=0.05)


@pytest.mark.parametrize("seeds", [3, 5])
def test_the_interval_of_an_interquartile_mean_covers(seeds):
    random = np.random.default_rng(0)

    def estimate():
        return interquartile_means([[random.normal(gap, 1, seeds).tolist() for gap in (0, 0.7, 1.5)] for _ in range(4)])

    means, margins = np.array([estimate() for _ in range(SWEEPS)]).transpose(1, 0, 2)
    assert_rate(f"{seeds} seeds: covered", (abs(means - means.mean(axis=0)) <= margins).ravel(), at_least=0.93)
