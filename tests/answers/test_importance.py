"""Why: planted effects are found, and noise is not."""

import numpy as np
import pytest
from support.answers import command, trial

from tune_loggers import parameter_importance
from tune_loggers.analysis import importance

pytestmark = pytest.mark.slow


def sample(random, count):
    return {
        "lr": (10 ** random.uniform(-5, -1, count)).tolist(),
        "optimizer": random.choice(["adam", "sgd", "rmsprop"], count).tolist(),
        "dropout": random.uniform(size=count).tolist(),
        "layers": random.integers(1, 5, count).tolist(),
        "bias": (random.uniform(size=count) < 0.5).tolist(),
    }


def evident(columns, scores):
    found = importance.find_evident(list(map(importance._features, columns.values())), importance._ranks(scores))
    return {name for name, is_evident in zip(columns, found, strict=True) if is_evident}


@pytest.mark.parametrize("count", [8, 40])
def test_at_most_one_noise_sweep_in_twenty_has_any_evidence(count):
    random = np.random.default_rng(count)
    assert sum(bool(evident(sample(random, count), random.standard_cauchy(count))) for _ in range(300)) <= 17


def test_a_strong_effect_neither_hides_a_weak_one_nor_makes_others_evident():
    random, found = np.random.default_rng(0), []
    for _ in range(60):
        columns = sample(random, 60)
        scores = (np.log10(columns["lr"]) + 3) ** 2 + 0.6 * np.array(columns["bias"]) + random.normal(0, 0.3, 60)
        found.append(evident(columns, scores))
    assert all("lr" in names for names in found)
    assert sum("bias" in names for names in found) >= 55
    assert sum(bool(names - {"lr", "bias"}) for names in found) <= 5


def test_two_parameters_that_matter_only_together():
    random = np.random.default_rng(0)
    columns = sample(random, 80)
    scores = (np.array(columns["dropout"]) - 0.5) * np.where(columns["bias"], 1, -1) + random.normal(0, 0.1, 80)
    assert evident(columns, scores) == {"dropout", "bias"}


def write(root, columns, scores):
    for index, score in enumerate(scores):
        trial(root / f"t{index}", [score], {"id": f"x{index}", **{name: v[index] for name, v in columns.items()}})
    return root


def test_planted_effects_on_a_log_scale_and_in_categories(tmp_path, warned):
    random = np.random.default_rng(1)
    columns = sample(random, 80)
    scores = (np.log10(columns["lr"]) + 3) ** 2 + (np.array(columns["optimizer"]) == "sgd") + random.normal(0, 0.2, 80)
    trial(tmp_path / "crashed", [-99], {"lr": 1.0}, error=OSError())
    frame = parameter_importance(write(tmp_path, columns, scores), "loss", "min")
    assert list(frame.columns) == ["parameter", "importance", "evident"]
    assert frame["parameter"][:2].tolist() == ["lr", "optimizer"]
    assert frame["evident"].tolist() == [True, True, False, False, False]
    assert frame["importance"][0] > 0.5 > 0.05 > frame["importance"][2]
    assert [message[:15] for message in warned()] == ["Left out 1 tria", "Left out id: no"]
    assert frame.equals(parameter_importance(tmp_path, "loss", "min"))


def test_the_command_says_no_evidence_of_noise(tmp_path):
    random = np.random.default_rng(2)
    write(tmp_path, sample(random, 30), random.normal(size=30))
    lines = command("importance", tmp_path, "--metric", "loss", "--mode", "min").stdout.splitlines()
    assert lines[0] == "There is no evidence that any parameter decides loss."
    assert all(line.endswith("no evidence") and float(line.split()[1]) < 0.2 for line in lines[2:])


@pytest.mark.parametrize("scores", [[1], [1, 2, 3], [1] * 6, [1, 2, float("inf"), float("nan"), 10**400, 3]])
def test_few_or_odd_trials(scores, tmp_path):
    frame = parameter_importance(write(tmp_path, {"lr": [1, None, 3, 4, float("inf"), 6]}, scores), "loss", "max")
    assert not frame["evident"].any()


def test_which_parameters_were_sampled_on_a_log_scale():
    columns = sample(np.random.default_rng(0), 50) | {"grid": [16, 32, 64, 128], "linear": [1, 10, 20, 30]}
    del columns["optimizer"], columns["bias"]
    assert [name for name, values in columns.items() if importance.is_log_scaled(values)] == ["lr", "grid"]
