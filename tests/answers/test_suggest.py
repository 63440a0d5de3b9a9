"""Where to search next."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from ray import tune
from support.answers import command, random_parameters, rays_trial, trial

from tune_loggers import logger_callbacks, read_trials, suggest_space
from tune_loggers.analysis.importance import find_causes
from tune_loggers.analysis.suggest import advise

pytestmark = pytest.mark.slow

SPACE = {"lr": {"kind": "loguniform", "low": 1e-5, "high": 1e-2}}
SPACE |= {name: {"kind": "uniform", "low": 2, "high": 4} for name in ("x", "unused", "idle")}
# Of the distances from the optimum, in shares of the two ranges that matter.
SHAPES = {
    "bowl": lambda a, b: a**2 + 0.5 * b**2,
    "cone": lambda a, b: abs(a) + abs(b),
    "well": lambda a, b: -np.exp(-(a**2 + b**2) / 0.18),
    "lopsided": lambda a, b: np.where(a > 0, 6, 1) * a**2 + b**2,
    "valley": lambda a, b: (a + b) ** 2 + 0.3 * (a - b) ** 2,
}


def drawn(space, random):
    def draw(kind, low, high):
        return (
            np.exp(random.uniform(np.log(low), np.log(high), 60))
            if kind == "loguniform"
            else random.uniform(low, high, 60)
        )

    return {name: draw(**domain) for name, domain in space.items()}


def simulate(case, shape, noise, random):
    """Thousands of trials cannot go through files, so this calls the package's statistics directly."""
    optimum = random.uniform(0.1, 0.9, 2)
    if case == "outside":
        optimum[0] = random.choice([-1, 1]) * random.uniform(0.65, 0.9) + 0.5
    elif case == "diverging":
        optimum[0] = random.uniform(0.2, 0.6)

    def truth(trials):
        a, b = (np.log10(trials["lr"]) + 5) / 3, (trials["x"] - 2) / 2
        return np.where((case == "diverging") & (a > 0.7), np.inf, SHAPES[shape](a - optimum[0], b - optimum[1]))

    first = drawn(SPACE, random)
    values = truth(first) * (case != "noise")
    lost = np.isinf(values)
    costs = values + random.normal(size=60) * (noise * values[~lost].std() or 1)
    columns = {name: own.tolist() for name, own in first.items()}
    scores = [SimpleNamespace(diverged=one, trial=SimpleNamespace(status="finished")) for one in lost]
    advice = advise(SPACE, columns, costs, find_causes(columns, scores), lost)
    space, best = (
        {one.parameter: one.domain for one in advice},
        {"lr": 10 ** (3 * optimum[0] - 5), "x": 2 + 2 * optimum[1]},
    )
    return {
        "is_better": truth(drawn(space, random)).min() < truth(drawn(SPACE, random)).min(),
        "is_inside": all(space[name]["low"] <= value <= space[name]["high"] for name, value in best.items()),
        "is_kept": space == SPACE and all(one.action == "keep" for one in advice),
        "unused_is_kept": space["unused"] == SPACE["unused"],
    }


def rates(case, repeats):
    random = np.random.default_rng(0)
    found = [
        simulate(case, shape, noise, random) for shape in SHAPES for noise in (0.05, 0.2, 0.5) for _ in range(repeats)
    ]
    shares = {name: round(float(np.mean([one[name] for one in found])), 3) for name in found[0]}
    print(case, len(found), shares)
    return shares


@pytest.mark.parametrize("case", ["inside", "outside", "diverging"])
@pytest.mark.any_version
def test_the_advice_helps(case):
    shares = rates(case, 8)
    assert shares["is_better"] >= 0.7
    assert shares["is_inside"] >= 0.9 or case == "outside"
    assert shares["unused_is_kept"] >= 0.9


@pytest.mark.any_version
def test_on_noise_all_is_kept():
    assert rates("noise", 8)["is_kept"] >= 0.9


def sweep(root, draw, loss, count=60):
    random = np.random.default_rng(0)
    for number in range(count):
        config = draw(random)
        rays_trial(root / str(number), [{"loss": loss(config) + random.normal(0, 0.01)}], config)
    return suggest_space(root, "loss", "min").set_index("parameter")


def test_an_edge_is_widened_but_not_past_a_natural_bound(tmp_path):
    def draw(random):
        numbers = {
            "dropout": random.uniform(0, 0.5),
            "gamma": random.uniform(0.5, 0.9),
            "layers": int(random.integers(1, 30)),
        }
        return {"lr": 10 ** random.uniform(-5, -3), **numbers}

    frame = sweep(
        tmp_path, draw, lambda c: -math.log10(c["lr"]) / 2 + 2 * c["dropout"] - 2.5 * c["gamma"] + c["layers"] / 30
    )
    assert frame.loc[["lr", "gamma"], ["action", "log"]].to_numpy().tolist() == [["widen", True], ["widen", False]]
    assert (frame["high"]["lr"] > 5e-3, frame["high"]["gamma"], frame["low"]["layers"]) == (True, 1, 1)
    assert 0 <= frame["low"]["dropout"] < 0.02


def test_a_region_that_diverges_is_cut_off_and_bad_choices_are_dropped(tmp_path):
    def draw(random):
        return {
            "lr": random.uniform(),
            "act": str(random.choice(["relu", "tanh", "gelu"])),
            "batch": int(random.choice([16, 32, 64, 128])),
        }

    frame = sweep(
        tmp_path, draw, lambda c: math.nan if c["lr"] > 0.7 else (c["act"] == "tanh") - math.log2(c["batch"]) / 4
    )
    assert frame["action"].tolist() == ["narrow", "narrow", "widen"]
    assert 0.6 < frame["high"]["lr"] <= 0.7
    assert frame["reason"]["lr"].startswith("lr predicts divergence")
    assert (frame["values"]["act"], frame["values"]["batch"][-2:]) == (["gelu", "relu"], [128, 256])


def test_a_side_that_was_hardly_tried_is_not_cut(tmp_path):
    for x in np.linspace(2, 3.7, 20).tolist():
        run = trial(tmp_path / str(x), [-x], {"x": x}, done=False)
        run.record("described", search_space={"x": SPACE["x"]})
        run.close(status="finished")
    frame = suggest_space(tmp_path, "loss", "min")
    assert (frame["action"].tolist(), frame["high"][0] > 4, frame.attrs["caveats"]) == (["widen"], True, [])


def test_which_parameters_were_sampled_on_a_log_scale(tmp_path):
    drawn = random_parameters(np.random.default_rng(0), 50)
    del drawn["optimizer"], drawn["bias"]
    for name, columns in [("lr", drawn), ("grid", {"grid": [16, 32, 64, 128], "linear": [1, 10, 20, 30]})]:
        for number, config in enumerate(pd.DataFrame(columns).to_dict("records")):
            rays_trial(tmp_path / name / str(number), [{"loss": 1}], config)
        frame = suggest_space(tmp_path / name, "loss", "min")
        assert (list(frame["parameter"]), list(frame.query("log == True")["parameter"])) == (list(columns), [name])


def test_a_grid_stays_one_and_no_trials_directory_is_used_again(tmp_path):
    for n in range(12):
        rays_trial(tmp_path / str(n), [{"loss": 1}], {"lr": n % 2, "env": "xyz"[n % 3], "out": f"runs/{n}"})
    attrs = suggest_space(tmp_path, "loss", "min", over="env").attrs
    grids = {"lr": tune.grid_search([0, 1]), "env": tune.grid_search(["x", "y", "z"])}
    assert (eval(attrs["param_space"]), attrs["caveats"][1][-6:]) == (grids, ": out.")


def test_too_few_trials_keep_the_space(tmp_path):
    frame = sweep(tmp_path, lambda random: {"lr": random.uniform()}, lambda config: config["lr"], count=6)
    assert (frame["action"].tolist(), frame.attrs["verdict"]) == (
        ["keep"],
        "Keep the space: 6 trials with a value are too few; advice needs at least 12.",
    )
    assert (
        json.loads(command("suggest", tmp_path, "--metric", "loss", "--mode", "min", "--json").stdout)["rows"][0][
            "values"
        ]
        is None
    )


@pytest.mark.usefixtures("local_ray")
def test_the_printed_space_runs_in_a_tuner(tmp_path):
    fixed = {'it\'s "x"\n\\': "'''\n__import__('os').abort()", "a/b": [math.inf, None, {"é": True}], "empty": {}}
    space = {
        "net": {"sizes": [tune.lograndint(1, 99), 3], "act": tune.choice([{"a": 1}, "b\n#"])},
        "lr\n": tune.qloguniform(1e-3, 1, 1e-3),
        "seed": tune.grid_search([0, 1]),
        "noise": tune.randn(),
        **fixed,
    }

    def fit(name, param_space):
        config = tune.RunConfig(name=name, storage_path=str(tmp_path), callbacks=logger_callbacks(), verbose=0)
        tuning = tune.TuneConfig(metric="loss", mode="min", reuse_actors=True, max_concurrent_trials=1)
        return tune.Tuner(lambda _: {"loss": 1}, param_space=param_space, tune_config=tuning, run_config=config).fit()

    fit("first", space | {"function": math.tanh, "pair": (1, 2)})
    assert suggest_space(tmp_path / "first").attrs["caveats"][-1].endswith("plain forms: function, pair.")
    exec(command("suggest", tmp_path / "first").stdout, printed := {})
    results = fit("second", printed["param_space"])
    assert [{key: result.config[key] for key in [*fixed, "seed"]} for result in results] == [
        fixed | {"seed": 0},
        fixed | {"seed": 1},
    ]
    assert "'sizes': [tune.lograndint(1, 99), 3]" in suggest_space(tmp_path / "second").attrs["param_space"]
    assert read_trials(tmp_path / "second")["config/lr\n"].between(1e-3, 1).all()
