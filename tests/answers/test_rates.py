"""How often the answers are wrong, in seeded simulations. Thousands of sweeps cannot go through files, so these call
the package's statistics directly."""

import numpy as np
import pytest
from scipy import stats
from support.answers import random_parameters

from tune_loggers.analysis.importance import features_of, ranks_of, samples_of
from tune_loggers.analysis.statistics import Moments, Sample, compare, find_evident, winner_interval

pytestmark = [pytest.mark.slow, pytest.mark.any_version]


def judged(values, shares_seeds=True):
    """Of configs by seeds, the lowest winning: the leader's index, and the contenders."""
    seeds = [(seed,) for seed in range(values.shape[1])] if shares_seeds else ()
    order = np.argsort(values.mean(axis=1))
    leader, *rivals = (Sample(values[at].tolist(), seeds) for at in order)
    return order[0], [leader, *(rival for rival in rivals if not compare(leader, rival).is_ahead_at(0.05))]


@pytest.mark.parametrize(
    ("configs", "seeds", "shift", "shares_seeds"),
    [(2, 3, 0, True), (2, 5, 5, True), (2, 5, 0, False), (3, 10, 0, True), (10, 3, 5, True)],
)
def test_equal_configs_are_seldom_clear(configs, seeds, shift, shares_seeds):
    random, sweeps = np.random.default_rng(0), 6000 // configs
    values = random.normal(size=(sweeps, configs, seeds)) + shift * random.normal(size=(sweeps, 1, seeds))
    rate = np.mean([len(judged(sweep, shares_seeds)[1]) == 1 for sweep in values])
    print(f"clear in {rate:.1%}")
    assert rate <= 0.05


@pytest.mark.parametrize(("configs", "shift"), [(2, 10), (3, 10), (5, 10), (5, 0)])
def test_a_gap_of_four_standard_deviations_is_found(configs, shift):
    random = np.random.default_rng(0)
    values = random.normal(size=(500, configs, 5)) + shift * random.normal(size=(500, 1, 5))
    values[:, 0] -= 4
    rate = np.mean([leader == 0 and len(contenders) == 1 for leader, contenders in map(judged, values)])
    print(f"found in {rate:.1%}")
    assert rate >= 0.8


@pytest.mark.parametrize(
    ("configs", "seeds", "spread", "unequal"),
    [(2, 3, 0, 0), (2, 10, 0, 0), (10, 5, 0, 0), (50, 3, 0, 0), (50, 10, 0, 0), (20, 5, 0.5, 0), (20, 5, 0, 0.5)],
)
def test_the_winners_interval_allows_for_its_being_picked(configs, seeds, spread, unequal):
    random, covered, widths = np.random.default_rng(0), [], []
    for _ in range(max(4000 // configs, 300)):
        truth, noise = spread * random.normal(size=(configs, 1)), np.exp(unequal * random.normal(size=(configs, 1)))
        leader, contenders = judged(truth + noise * random.normal(size=(configs, seeds)))
        low, high = winner_interval(contenders)
        covered.append(low <= truth[leader, 0] <= high)
        widths.append((high - low) / (2 * contenders[0].margin))
    print(f"covered in {np.mean(covered):.1%}, {np.mean(widths):.2f} times as wide")
    assert np.mean(covered) >= 0.9
    assert np.mean(widths) <= 2


def test_intervals_of_three_seeds_cover_the_truth_95_times_in_100():
    moments = Moments(20_000)
    for values in np.random.default_rng(0).normal(size=(3, 20_000)):
        moments.add(values)
    assert np.mean(abs(moments.mean) < moments.margin) == pytest.approx(0.95, abs=0.005)


def test_welchs_test_is_scipys():
    one, other = [0.5, 1, 1.5], [2, 7, -1, 0, 3, 4, 1]
    assert compare(Sample(one), Sample(other)).p_value == pytest.approx(
        stats.ttest_ind(one, other, equal_var=False).pvalue
    )
    assert [compare(Sample([1] * 3), Sample([value] * 3)).is_ahead_at(0.05) for value in (1, 2)] == [False, True]


@pytest.mark.parametrize("seeds", [2, 3])
def test_seeds_of_a_coarse_metric_that_agree_by_chance_are_seldom_clear(seeds):
    values = np.random.default_rng(0).normal(size=(1500, 2, seeds)).round()
    assert np.mean([len(judged(sweep)[1]) == 1 for sweep in values]) <= 0.05


def evident(columns, scores):
    samples, ranks = samples_of(columns, len(scores)), ranks_of(np.array(scores))
    features = features_of({name: [values[sample[0]] for sample in samples] for name, values in columns.items()})
    found = find_evident(list(features.values()), ranks_of(np.array([ranks[sample].mean() for sample in samples])))
    return {name for name, is_evident in zip(features, found, strict=True) if is_evident}


@pytest.mark.parametrize("count", [8, 40])
def test_at_most_one_noise_sweep_in_twenty_has_any_evidence(count):
    random = np.random.default_rng(count)
    assert sum(bool(evident(random_parameters(random, count), random.standard_cauchy(count))) for _ in range(300)) <= 17


def test_a_strong_effect_neither_hides_a_weak_one_nor_makes_others_evident():
    random, found = np.random.default_rng(0), []
    for _ in range(60):
        columns = random_parameters(random, 60)
        scores = (np.log10(columns["lr"]) + 3) ** 2 + 0.6 * np.array(columns["bias"]) + random.normal(0, 0.3, 60)
        found.append(evident(columns, scores))
    assert all("lr" in names for names in found)
    assert sum("bias" in names for names in found) >= 55
    assert sum(bool(names - {"lr", "bias"}) for names in found) <= 5


def with_seeds(points, seeds, random):
    """The evident parameters of a sweep in which only the first, ``lr``, matters."""
    rows = np.repeat(points, seeds, axis=0)
    scores = [abs(row[0] - 0.4) + random.normal(0, 0.01) for row in rows]
    return evident(dict(zip(["lr", *"abc"], rows.T.tolist(), strict=False)), scores)


def test_seeds_of_random_configs_are_no_evidence_for_unused_parameters():
    random = np.random.default_rng(0)
    found = [with_seeds(random.uniform(size=(12, 4)), 5, random) for _ in range(40)]
    assert sum(bool(names - {"lr"}) for names in found) <= 2
    assert sum("lr" in names for names in found) >= 20
