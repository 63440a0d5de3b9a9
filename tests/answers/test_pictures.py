"""Figures and workbooks that are fit to send."""

import io
import math
import sys
import zipfile
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from support.answers import command, on_terminal, trial

from tune_loggers import export_results, plot_results


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("pictures") / "exp"
    for seed, losses in enumerate([[4, 2, 1], [8, 4, 2], [6, 3, 3]]):
        config = {"same": 1, "seed": seed}
        trial(root / f"t{seed}", losses, config, acc=[0, 0.5, 0.9], seconds=[10, 20, 40])
    trial(root / "crashed", [0.1], {"same": 1, "seed": 3}, error=RuntimeError("=boom"), acc=[1], seconds=[5])
    trial(root / "never", [], {"same": 1, "seed": 4}, error=KeyError("x"))
    return root


@pytest.mark.slow
def test_panels_axes_scales_size_and_title(sweep, tmp_path, warned):
    options = {
        "step_key": "seconds",
        "log_x": True,
        "log_y": True,
        "size": (7, 6),
        "title": "$5 a^b$",
        "mode": "min",
        "over": None,
    }
    figure = plot_results(sweep, ["loss", "acc"], tmp_path / "out.pdf", **options)
    upper, lower = figure.axes
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")
    assert (upper.get_ylabel(), lower.get_ylabel(), lower.get_xlabel()) == ("loss", "acc", "seconds")
    assert (upper.get_xscale(), upper.get_yscale(), upper.get_title("left")) == ("log", "log", "$5 a^b$")
    assert upper.lines[0].get_xydata().tolist() == [[10, 4], [20, 2], [40, 1]]
    assert figure.get_size_inches().tolist() == [7, 6]
    assert legend(figure) == ["seed=0", "seed=1", "seed=2", "seed=3 (failed)"]
    assert warned() == ["A log scale cannot show 3 points of 'acc' at or below 0."]
    assert plot_results(sweep, "loss").axes[0].get_xlabel() == "training_iteration"


@pytest.mark.slow
def test_smoothing_and_interval_bands(sweep):
    smoothed = plot_results(sweep, "loss", mode="min", smooth=0.5, over=None).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(smoothed, pd.Series([4, 2, 1]).ewm(alpha=0.5).mean())
    figure = plot_results(sweep, "loss", over="seed", band="ci")
    corners = figure.axes[0].collections[0].get_paths()[0].vertices
    assert corners[:, 1].max() == pytest.approx(6 + 4.302653 * 2 / math.sqrt(3))
    assert legend(figure) == ["all trials (n=3, 2 failed)"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [None, (5, 3)])
def test_the_legend_is_inside_however_the_figure_is_saved(size, tmp_path):
    for n in range(12):
        trial(tmp_path / f"t{n}", [n, n], {f"hyperparameter_{k}": n / 7 for k in range(7)})
    figure = plot_results(tmp_path, "loss", size=size)
    figure.savefig(io.BytesIO())
    box = figure.axes[0].get_legend().get_window_extent()
    assert figure.axes[0].bbox.x1 <= box.x0 < box.x1 <= figure.bbox.x1
    assert 0 <= box.y0 < box.y1 <= figure.bbox.y1
    figure.savefig(cropped := io.BytesIO(), bbox_inches="tight")  # as a notebook does
    assert Image.open(cropped).width >= box.x1 - figure.axes[0].get_tightbbox().x0


@pytest.mark.slow
def test_legends_name_the_sweeps(tmp_path):
    for sweep, loss in [("old", 2), ("new", 1)]:
        for seed in (0, 1):
            trial(tmp_path / sweep / str(seed), [loss], {"seed": seed})
    assert legend(plot_results(tmp_path, "loss", mode="min", over=None))[1:3] == ["new: seed=1", "old: seed=0"]
    assert legend(plot_results(tmp_path, "loss", over="seed")) == ["old (n=2)", "new (n=2)"]


@pytest.mark.slow
def test_control_characters_are_spelt_out(tmp_path):
    for name in ("\x1b[31mred", "plain"):
        trial(tmp_path / "exp" / name, [1], {"colour": name}, **{"a\x07": [1]})
    done = command("plot", tmp_path / "exp", "--metric", "a\x07", "--title", "\x1b", "-o", tmp_path / "out.svg")
    assert (done.returncode, done.stderr) == (0, "")
    ElementTree.parse(tmp_path / "out.svg")
    shown = on_terminal("export", tmp_path / "exp")
    assert "\\x1b[31mred" in shown
    assert "\x1b[31mred" not in shown
    export_results(tmp_path / "exp", tmp_path / "out.xlsx", metric="a\x07")
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        for name in book.namelist():
            ElementTree.fromstring(book.read(name))


def test_the_workbook_opens_on_a_leaderboard(sweep, tmp_path):
    export_results(sweep, path := tmp_path / "out.xlsx", metric="acc", mode="max", over=None)
    sheets = pd.read_excel(path, None)
    assert list(sheets) == ["summary", "no results", "results", "chart", "verdict"]
    assert sheets["summary"][["trial", "status", "error"]].to_numpy().tolist()[3:] == [
        ["crashed", "failed", "RuntimeError: =boom"],
        ["never", "failed", "KeyError: 'x'"],
    ]
    assert sheets["no results"].to_numpy().tolist() == [["never", "failed", "KeyError: 'x'", 4]]
    assert list(sheets["results"].columns[:4]) == ["trial", "step", "acc", "config/seed"]


def test_only_the_config_that_varies_also_within_a_trial(tmp_path):
    trial(tmp_path / "a", [1, 2, 3], {"lr": 1, "same": 0, "seed": 0})
    lines = [f'{{"loss": 1, "config": {{"lr": {lr}, "same": 0, "seed": 1}}}}\n' for lr in (1, 2, 1)]
    (tmp_path / "b").mkdir()
    (tmp_path / "b" / "result.json").write_text("".join(lines))
    export_results(tmp_path, tmp_path / "out.csv", varying_config=True, include="loss")
    assert list(pd.read_csv(tmp_path / "out.csv")) == ["trial", "step", "loss", "config/lr", "config/seed"]


def test_the_chart_is_beside_a_wide_leaderboard(tmp_path):
    for n in range(2):
        trial(tmp_path / str(n), [n], {f"k{k}": n for k in range(7)})
    export_results(tmp_path, tmp_path / "out.xlsx", metric="loss", mode="min")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx")["summary"]
    assert sheet._charts[0].anchor._from.col > sheet.max_column > 7
    with zipfile.ZipFile(tmp_path / "out.xlsx") as book:
        assert b">training_iteration<" in book.read("xl/charts/chart1.xml")


def test_values_that_excel_cannot_hold(tmp_path, warned):
    values = [sys.float_info.max, -sys.float_info.max, 5e-324, 1e308]
    trial(tmp_path / "a", values, image=[np.full((64, 64, 3), 200, np.uint8).tolist()] * 4)
    export_results(tmp_path, tmp_path / "out.xlsx", include=["loss", "image"])
    rows = list(openpyxl.load_workbook(tmp_path / "out.xlsx")["results"].values)
    columns = {name: cells for name, *cells in zip(*rows, strict=True)}
    assert list(map(float, columns["loss"])) == values
    assert all(cell.endswith("characters: too long for Excel)") for cell in columns["image"])
    (warning,) = [message for message in warned() if "Excel" in message]
    assert "'image'" in warning
