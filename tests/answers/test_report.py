"""What the report's file holds, and how large it is. test_report_in_browser.py opens it."""

import base64
import html
import io
import itertools
import json
import re
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorboardX
from PIL import Image
from support import files
from support.answers import command, grid, rays_trial, trial
from support.pages import page_data, program

from tune_loggers import SummaryWriter, report_results, suggest_space

pytestmark = pytest.mark.slow


@pytest.mark.any_version
def test_the_scripts_pass_the_linter():
    line = [program("biome"), "ci", "--error-on-warnings", "--colors=off"]
    done = subprocess.run(line, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr


def write_noise(root, trials, results, metrics):
    random = np.random.default_rng(0)
    for n in range(trials):
        (root / f"t{n}").mkdir(parents=True)
        frame = pd.DataFrame(random.normal(size=(results, metrics))).add_prefix("m")
        frame["timesteps_total"] = random.integers(100, 1000, results).cumsum()
        frame.to_csv(root / f"t{n}" / "progress.csv", index=False)
        (root / f"t{n}" / "params.json").write_text(json.dumps({"group": n // 2, "seed": n % 2}))
    return frame


@pytest.mark.parametrize("over", [None, "seed"])
@pytest.mark.any_version
def test_200_trials_of_500_results_take_under_8_mb(over, tmp_path):
    write_noise(tmp_path, 200, 500, 8)
    assert len(report_results(tmp_path, "m0", "min", over=over).html.encode()) < 8e6


def test_long_curves_keep_their_extremes_and_the_page_says_what_it_lacks(tmp_path):
    frame = write_noise(tmp_path, 1, 20_000, 10)
    report = report_results(tmp_path, "m0", "min", include="m9", rank_by="best")
    data = page_data(report)
    planes = np.frombuffer(zlib.decompress(base64.b64decode(data["metrics"][0]["trials"][0])), np.uint8)
    numbers = np.bitwise_xor.accumulate(planes.reshape(8, -1).T.copy().view("<u8").ravel()).view("<f8")
    values, exact = numbers[-int(numbers[0]) :], frame["m0"]
    assert len(values) <= 2000
    assert [values.min(), values.max(), values[-1]] == pytest.approx([exact.min(), exact.max(), exact.iloc[-1]])
    assert data["columns"][0]["values"][0] == exact.min()
    assert [metric["name"] for metric in data["metrics"]] == ["m0", "m9", "m1", "m2", "m3", "m4", "m5"]
    assert "7 of 10 metrics; --include adds more. Long curves are thinned" in report.html


def pictures_of(report):
    """By tag, for each trial, its pictures by step."""
    decoded = lambda url: Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))  # noqa: E731
    return {
        one["tag"]: [{step: decoded(url) for step, url in own} for _, own in one["trials"]]
        for one in page_data(report)["pictures"]
    }


@pytest.mark.any_version
def test_pictures_are_chosen_and_shrunk_to_fit_the_budget(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(3, 400, 600), dtype=np.uint8)
    with SummaryWriter(tmp_path / "t0") as writer:
        for step in range(12):
            writer.add_scalar("loss", 1, step)
            writer.add_image("noise", noise, step)
    for n in range(1, 8):
        (tmp_path / f"t{n}").mkdir()
        for file in (tmp_path / "t0").glob("events*"):
            (tmp_path / f"t{n}" / file.name).hardlink_to(file)
    report = report_results(tmp_path, "loss", "min")
    assert 4e6 < len(json.dumps(page_data(report)["pictures"])) < 6.01e6
    trials = pictures_of(report)["noise"]
    assert len(trials) == 8
    assert all({0, 4, 8, 11} <= set(own) and own[11].size == (512, 341) for own in trials)
    assert f"has {sum(map(len, trials))} of the 96 pictures that the trials logged" in report.html


def test_pictures_of_a_long_run_of_another_writer(tmp_path, warned):
    with tensorboardX.SummaryWriter(tmp_path / "t") as writer:
        for step in [*range(100), 98]:  # It went back to a checkpoint.
            writer.add_scalar("loss", 1, step)
            writer.add_image("digit", np.full((1, 4, 4), step, np.uint8), step)
        cut = tensorboardX.summary.Summary.Image(encoded_image_string=b"\x89PNG")
        writer.file_writer.add_summary(tensorboardX.summary.Summary(value=[{"tag": "cut", "image": cut}]), 3)
    (own,) = pictures_of(report_results(tmp_path, "loss", "min"))["digit"]
    assert [picture.getpixel((0, 0))[0] for picture in own.values()] == list(own) == [*range(0, 97, 8), 98]
    assert "The picture 'cut' of t at step 3 cannot be read." in warned()
    assert max(pictures_of(report_results(tmp_path, "loss", "min", at=50))["digit"][0]) == 50


@pytest.mark.parametrize("over", [None, "seed"])
def test_secrets_are_masked_everywhere(over, tmp_path):
    for n in range(4):
        config = {"api_key": f"hunter2-{n // 2}-and-more", "db": {"url": "postgres://me:hunter2@host/x"}, "seed": n % 2}
        config |= {"password": f"pw{n // 2}!", "max_tokens": 512, "monitor": {"key": "loss"}}
        error = ValueError(f"{config['api_key']} was refused; password=hunter2") if n == 3 else None
        trial(tmp_path / f"t{n}_api_key=hunter2-{n // 2}-an,seed={n % 2}", [n], config, error=error, saves=[1])
    report = report_results(tmp_path, "loss", "min", over=over)
    assert "hunter2" not in report.html
    assert not re.search("pw[01]!", report.html)
    data = page_data(report)
    assert dict(data["configs"]["shared"]) == {
        "api_key": "***",
        "db/url": "postgres://***@host/x",
        "password": "***",
        "max_tokens": 512,
        "monitor/key": "loss",
    }
    assert data["metrics"][0]["name"] == "loss"


def section(report, name):
    """Its text, or None if it is left out."""
    found = re.search(f'<section id="{name}".*?>(.*?)</section>', report.html, re.DOTALL)
    return found and " ".join(html.unescape(re.sub("<.*?>", " ", found[1])).split())


def test_the_goal_the_space_and_the_origin_but_no_diff(tmp_path):
    space = {
        "lr": {"kind": "loguniform", "low": 0.01, "high": 1},
        "api_key": {"kind": "choice", "values": ["abc", "xyz"]},
    }
    for n, changes in enumerate([{}, {"diff_id": "1", "diff": "+ private code"}]):
        run = trial(tmp_path / f"t{n}", [n], {"lr": n}, done=False)
        origin = {"command": ["train.py", "a b"], "commit": f"c0ffee{n}", "packages": {"ray": "2.61"}, **changes}
        run.record("described", metric="loss", mode="min", search_space=space, origin=origin)
        run.close()
    report = report_results(tmp_path)
    about = section(report, "about")
    for text in ("goal: minimise loss.", "loguniform 0.01 to 1", "train.py 'a b'", "c0ffee0", "c0ffee1", "ray 2.61"):
        assert text in about
    assert about.count("uncommitted changes") == 1
    assert "xyz" not in about
    assert "private code" not in report.html
    assert "2 trials with a value are too few" in section(report, "next")
    assert section(report, "environments") is None


def test_what_to_try_next_is_what_suggest_says(tmp_path):
    for n in range(30):
        rays_trial(tmp_path / f"t{n}", [{"loss": -n}], {"width": 10.0 + n, "wandb": {"api_key": "abc"}})
    advice, shown = suggest_space(tmp_path, "loss", "min"), section(report_results(tmp_path, "loss", "min"), "next")
    assert advice.attrs["verdict"] == "Widen width."
    source = " ".join(advice.attrs["param_space"].split()).replace("'abc'", "'***'")
    assert all(text in shown for text in (advice.attrs["verdict"], advice["reason"][0], source))


@pytest.mark.parametrize("over", [None, "seed"])
def test_the_table_by_environment(over, tmp_path):
    for env, algo, seed in itertools.product(("Ant", "Pong"), ("dqn", "ppo"), range(3)):
        loss = seed + 100 * ((env == "Ant") == (algo == "dqn"))
        config = {"env": env, "horizon": len(env), "algo": algo, "seed": seed}
        trial(tmp_path / f"{env}{algo}{seed}", [loss], config, error=OSError() if loss == 102 else None)
    report = report_results(tmp_path, "loss", "min", over=over)
    lost = "100.50 ± 0.71 (1 failed)"
    assert f"env dqn ppo Ant {lost} 1.0 ± 1.0 Pong 1.0 ± 1.0 {lost} The lowest loss" in section(report, "environments")
    assert re.findall("<td[^>]*><strong>(.*?)<", report.html) == ["1.0 ± 1.0"] * 2


def test_the_command_and_what_it_could_not_read(tmp_path):
    trial(tmp_path / "a", [1])
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "result.json").symlink_to(tmp_path / "gone")
    line = ["report", tmp_path, "--metric", "loss", "--mode", "min", "-o", tmp_path / "out.html"]
    assert "as unreadable: b (" in command(*line).stderr.splitlines()[-1]
    assert "Left out 1 of 2 runs as unreadable: b (" in (tmp_path / "out.html").read_text()
    assert "--force" in command(*line).stderr


def test_without_the_extra_it_says_what_to_install(tmp_path):
    grid(tmp_path, {lr: [lr] for lr in range(12)})
    code = """
        import sys, pytest, tune_loggers
        sys.modules["sklearn"] = None
        for function in (tune_loggers.report_results, tune_loggers.parameter_importance):
            with pytest.raises(ImportError, match="'report' extra"):
                function(sys.argv[1], "loss", "min")
    """
    files.run_python(code, tmp_path)
