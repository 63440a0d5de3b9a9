"""Why: planted effects are found, and noise is not."""

import numpy as np
import pytest
from support.answers import command, random_parameters, rays_trial, trial

from tune_loggers import parameter_importance

pytestmark = pytest.mark.slow


def write(root, columns, scores):
    for index, score in enumerate(scores):
        rays_trial(
            root / f"t{index}",
            [{"loss": score}],
            {"id": f"x{index}", **{name: v[index] for name, v in columns.items()}},
        )
    return root


def test_planted_effects_on_a_log_scale_and_in_categories(tmp_path, warned):
    random = np.random.default_rng(1)
    columns = random_parameters(random, 80)
    scores = (np.log10(columns["lr"]) + 3) ** 2 + (np.array(columns["optimizer"]) == "sgd") + random.normal(0, 0.2, 80)
    trial(tmp_path / "crashed", [-99], {"lr": 1.0}, error=OSError())
    frame = parameter_importance(write(tmp_path, columns, scores), "loss", "min")
    assert list(frame.columns) == ["parameter", "importance", "evident"]
    assert frame["parameter"][:2].tolist() == ["lr", "optimizer"]
    assert frame["evident"].tolist() == [True, True, False, False, False]
    assert frame["importance"][0] > 0.5 > 0.05 > frame["importance"][2]
    assert [message[:15] for message in warned()] == ["Left out 1 tria", "Left out id: no"]
    assert frame.equals(parameter_importance(tmp_path, "loss", "min"))


def evident(root, columns, scores):
    frame = parameter_importance(write(root, columns, scores), "loss", "min")
    return set(frame["parameter"][frame["evident"]])


def test_two_parameters_that_matter_only_together(tmp_path):
    random = np.random.default_rng(0)
    columns = random_parameters(random, 80)
    scores = (np.array(columns["dropout"]) - 0.5) * np.where(columns["bias"], 1, -1) + random.normal(0, 0.1, 80)
    assert evident(tmp_path, columns, scores) == {"dropout", "bias"}


def test_seeds_of_a_small_grid_are_evidence(tmp_path):
    random = np.random.default_rng(0)
    for name, unused in [("one parameter", [0]), ("two", [0, 1])]:
        rows = np.repeat([[lr, other] for lr in (0.1, 0.2, 0.4) for other in unused], 3, axis=0)
        scores = abs(rows[:, 0] - 0.4) + random.normal(0, 0.01, len(rows))
        assert evident(tmp_path / name, {"lr": rows[:, 0], "unused": rows[:, 1]}, scores) == {"lr"}


def test_the_command_says_no_evidence_of_noise(tmp_path):
    random = np.random.default_rng(2)
    write(tmp_path, random_parameters(random, 30), random.normal(size=30))
    lines = command("importance", tmp_path, "--metric", "loss", "--mode", "min").stdout.splitlines()
    assert lines[0] == "There is no evidence that any parameter decides loss."
    assert all(line.endswith("no evidence") and float(line.split()[1]) < 0.2 for line in lines[2:])


@pytest.mark.parametrize("scores", [[1], [1, 2, 3], [1] * 6, [1, 2, float("inf"), float("nan"), 10**400, 3]])
def test_few_or_odd_trials(scores, tmp_path):
    frame = parameter_importance(write(tmp_path, {"lr": [1, None, 3, 4, float("inf"), 6]}, scores), "loss", "max")
    assert not frame["evident"].any()


@pytest.mark.parametrize("effect", [0, 1])
def test_a_conditional_parameter_is_judged_among_the_trials_that_have_it(effect, tmp_path):
    random = np.random.default_rng(0)
    for n in range(60):
        config = {"opt": "sgd", "momentum": random.uniform()} if n % 2 else {"opt": "adam"}
        loss = 3 * (n % 2) + effect * config.get("momentum", 0) + random.normal(0, 0.1)
        rays_trial(tmp_path / str(n), [{"loss": loss}], config)
    frame = parameter_importance(tmp_path, "loss", "min")
    assert frame[["parameter", "evident"]].to_numpy().tolist() == [["opt", True], ["momentum", bool(effect)]]
    assert frame["importance"][1] < 0.05 + 0.15 * effect


@pytest.mark.parametrize(("fate", "words"), [({}, "divergence"), ({"error": MemoryError()}, "failure")])
def test_the_cause_of_lost_trials_is_named_with_its_boundary(fate, words, tmp_path):
    random = np.random.default_rng(0)
    for n, lr in enumerate(np.linspace(0.01, 0.4, 40).round(2).tolist()):
        losses, is_lost = [random.normal()], lr >= 0.3
        lost = [] if fate else [*losses, float("nan")]
        trial(
            tmp_path / str(n), lost if is_lost else losses, {"lr": lr, "x": random.uniform()}, **fate if is_lost else {}
        )
    frame = parameter_importance(tmp_path, "loss", "min")
    assert frame[["parameter", "evident"]].to_numpy().tolist() == [["lr", True], ["x", False]]
    first = command("importance", tmp_path, "--metric", "loss", "--mode", "min").stdout.splitlines()[0]
    assert first.startswith(f"lr predicts {words}: 11 of 11 trials with lr >= 0.3 ")


def test_trials_lost_at_random_have_no_cause(tmp_path):
    random = np.random.default_rng(0)
    write(
        tmp_path,
        random_parameters(random, 40),
        np.where(random.uniform(size=40) < 0.3, np.nan, random.normal(size=40)).tolist(),
    )
    assert parameter_importance(tmp_path, "loss", "min").attrs["verdict"].startswith("There is no evidence")


@pytest.mark.parametrize("key", ["seed", "__trial_index__", "env_seed", "random_state"])
def test_a_seed_is_never_a_parameter(key, tmp_path):
    columns = {"lr": [n // 4 for n in range(16)], key: [n % 4 for n in range(16)], "copy": [n % 4 for n in range(16)]}
    assert parameter_importance(write(tmp_path, columns, columns[key]), "loss", "min")["parameter"].tolist() == ["lr"]


def test_the_elements_of_a_list_are_parameters(tmp_path):
    sizes = np.random.default_rng(0).choice([16, 32, 64, 128], (40, 2))
    frame = parameter_importance(write(tmp_path, {"layers": sizes.tolist()}, sizes[:, 0].tolist()), "loss", "min")
    assert frame[["parameter", "evident"]].to_numpy().tolist() == [["layers/0", True], ["layers/1", False]]


def test_under_pbt_it_says_that_nothing_was_tested(tmp_path):
    for n in range(5):
        trial(tmp_path / f"t{n}", [n, n], {"lr": n}, saves=[1])
    run = trial(tmp_path / "taker", [9], {"lr": 9}, done=False)
    run.exploit("t0", 1, {"lr": 0.5})
    run.log({"training_iteration": 2, "loss": 0.5})
    run.close()
    shown = command("importance", tmp_path, "--metric", "loss", "--mode", "min").stdout
    assert "was not tested: these trials took over each other's weights" in shown
    assert "no evidence" not in shown


@pytest.mark.parametrize("others", [[0.5, 1, 5], ["a", "b", "c"]])
def test_none_can_be_the_cause(others, tmp_path):
    clips = [None, *others] * 10
    write(tmp_path, {"clip": clips}, [float("nan") if clip is None else n % 7 for n, clip in enumerate(clips)])
    assert (
        parameter_importance(tmp_path, "loss", "min")
        .attrs["verdict"]
        .startswith("clip predicts divergence: 10 of 10 trials with clip = None")
    )


def test_environments_of_other_scales_do_not_hide_an_effect(tmp_path):
    rows = [(scale, lr, seed) for scale in (1, 100, 10_000) for lr in (1, 2, 3) for seed in range(3)]
    write(
        tmp_path,
        dict(zip(["env", "lr", "seed"], zip(*rows, strict=True), strict=True)),
        [env * lr for env, lr, _ in rows],
    )
    assert parameter_importance(tmp_path, "loss", "min", over="env")["evident"].tolist() == [True]
