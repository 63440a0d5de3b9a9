"""A paper's table and figure, from three algorithms on three environments over five seeds."""

import io
import itertools
import json
import math
import pickle
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest
from markdown_it import MarkdownIt
from scipy import stats
from support.answers import command, rays_trial, trial

from tune_loggers import list_metrics, plot_results, summarize_results, tabulate_results

RETURN = "env_runners/episode_return_mean"
LEVELS = {"cartpole": 100, "hopper": 3000, "pendulum": -400}
GAINS = {"a2c": 0, "ppo": 1, "sac": 0.98}
AWKWARD = ["a_b & 50% #1 {x}", r"\input{/etc/hostname} $^~", '[2] *|<b>--`"', "=λ+1 é"]


def final(env, algo, seed):
    noise = np.random.default_rng([seed, list(LEVELS).index(env), list(GAINS).index(algo)]).normal(0, 0.05)
    return LEVELS[env] + abs(LEVELS[env]) * (GAINS[algo] + noise)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    for env, algo, seed in itertools.product(LEVELS, GAINS, range(5)):
        returns = np.linspace(LEVELS[env] - abs(LEVELS[env]), final(env, algo, seed), 4).tolist()
        rows = [{RETURN: value, "val": value - 9, "timesteps_total": 500_000 * n} for n, value in enumerate(returns, 1)]
        rays_trial(root / f"{env}_{algo}_{seed}", rows, {"env": env, "algo": algo, "seed": seed, "lr": GAINS[algo]})
    return root


def table(path, output=None, metric=RETURN, **options):
    return tabulate_results(
        path, metric, "max", output, **{"rows": "env", "columns": "algo", "over": "seed", **options}
    )


def test_the_cells(study):
    frame = table(study)
    assert list(frame.columns[:8]) == ["config/env", "config/algo", "mean", "std", "ci_low", "ci_high", "count", "bold"]
    assert frame["bold"].tolist() == [False, True, True] * 3
    for env, algo, *figures in frame.iloc[:, :7].to_numpy():
        values = [final(env, algo, seed) for seed in range(5)]
        interval = stats.t.interval(0.95, 4, np.mean(values), stats.sem(values))
        assert figures == pytest.approx([np.mean(values), np.std(values, ddof=1), *interval, 5])
    shown = command(
        "table", study, "--rows", "env", "--columns", "algo", "--over", "seed", "--metric", RETURN, "--mode", "max"
    )
    assert re.fullmatch(r"hopper +\d{4} ± \d{2} +\*\d{4} ± \d{2,3} +\*\d{4} ± \d{2,3}", shown.stdout.splitlines()[2])


def test_the_aggregate_is_scipys(study):
    frame = table(study, aggregate=True)
    values = np.array([[[final(env, algo, seed) for seed in range(5)] for algo in GAINS] for env in LEVELS])
    scores = (stats.rankdata(values.reshape(len(values), -1), axis=1).reshape(values.shape) - 1) / (values[0].size - 1)

    def iqm(*strata, axis=-1):
        return stats.trim_mean(np.concatenate(strata, axis=-1), 0.25, axis=-1)

    for at, row in enumerate(frame[frame["config/env"] == "IQM"].to_dict("records")):
        assert row["mean"] == pytest.approx(iqm(*scores[:, at]))
        assert 0 <= row["ci_low"] < row["mean"] < row["ci_high"] <= 1
        assert (row["bold"], row["count"]) == (at > 0, 15)
    assert "rank within its row, from 0 for the worst to 1 for the best" in frame.attrs["caption"]


def test_other_keys_are_never_averaged_silently(study):
    with pytest.raises(ValueError, match=r"env varies within 3 cells\..*--over env"):
        table(study, rows="algo", columns=None)
    with pytest.raises(ValueError, match="seed varies"):
        table(study, over=None)
    with pytest.raises(ValueError, match="Did you mean 'env'"):
        table(study, rows="envs")
    frame = table(study, rows="algo", columns=None, over=["seed", "env"])
    assert frame[["count", "bold"]].to_numpy().tolist() == [[15, False], [15, True], [15, True]]


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    root = tmp_path_factory.mktemp("damaged")
    for row, env in enumerate(AWKWARD):
        for column, algo in enumerate(AWKWARD[: 1 if row == 3 else 2]):
            for seed in range(3):
                losses = [column - 5 + seed / 100, *[math.nan] * ((row, column, seed) == (1, 1, 0))]
                error = OSError() if (row, column, seed) == (0, 0, 0) else None
                trial(root / f"{row}{column}{seed}", losses, {"env": env, "algo": algo, "seed": seed}, error=error)
    return root


def test_lost_seeds_empty_cells_and_users_text_in_markdown(damaged, tmp_path):
    table(damaged, tmp_path / "out.md", "loss", aggregate=True)
    tokens = MarkdownIt().enable("table").parse((tmp_path / "out.md").read_text(encoding="utf-8"))
    cells = [token.children for before, token in itertools.pairwise(tokens) if before.type in ("th_open", "td_open")]
    assert {part.type for cell in cells for part in cell} == {"text", "strong_open", "strong_close"}
    texts = ["".join(part.content or "*" * part.type.endswith("open") for part in cell) for cell in cells]
    rows = {row[0]: row[1:] for row in np.reshape(texts, (-1, 3)).tolist()}
    assert rows["env"] == [AWKWARD[1], AWKWARD[0]]
    assert rows[AWKWARD[0]] == ["*-3.990 ± 0.010", "-4.9850 ± 0.0071 (1 failed)"]
    assert rows[AWKWARD[1]] == ["*-3.990 ± 0.010 (1 diverged)", "*-4.990 ± 0.010"]
    assert rows[AWKWARD[3]] == ["\N{EN DASH}", "*-4.990 ± 0.010"]
    assert "over the 3 of 4 rows that are complete" in (tmp_path / "out.md").read_text(encoding="utf-8")


def test_a_seed_that_never_reaches_the_target_stays_in_the_table(tmp_path):
    for algo, curves in {"a": [[1, 1], [1, 1], [0, 0]], "b": [[0, 1]] * 3}.items():
        for seed, curve in enumerate(curves):
            trial(tmp_path / "exp" / f"{algo}{seed}", curve, {"env": "x", "algo": algo, "seed": seed})
    frame = table(tmp_path / "exp", tmp_path / "out.md", "loss", rank_by="reach:1", aggregate=True)
    np.testing.assert_allclose(frame[["mean", "count"]], [[math.inf, 3], [2, 3], [0.6, 3], [0.4, 3]])
    assert "∞ (1 never reached the target)" in (tmp_path / "out.md").read_text(encoding="utf-8")


def test_latex(damaged, tmp_path):
    table(damaged, tmp_path / "out.tex", "loss")
    lines = (tmp_path / "out.tex").read_text(encoding="utf-8").splitlines()
    assert lines[lines.index(r"\toprule") + 1 : lines.index(r"\bottomrule")][:4] == [
        r"env & \textbackslash{}input\{/etc/hostname\} \$\textasciicircum{}\textasciitilde{} & a\_b \& 50\% \#1 \{x\} \\",  # noqa: E501
        r"\midrule",
        r"=$\lambda$+1 é & -- & \textbf{$-$4.990 $\pm$ 0.010} \\",
        r"{[}2] {*}\textbar{}\textless{}b\textgreater{}-{}-\texttt{\char18}\texttt{\char34} & \textbf{$-$3.990 $\pm$ 0.010} & $-$4.990 $\pm$ 0.010 \\",  # noqa: E501
    ]


def test_spreadsheets_and_json(damaged, tmp_path):
    frame = table(damaged, tmp_path / "out.xlsx", "loss")
    book = openpyxl.load_workbook(tmp_path / "out.xlsx")
    assert [(cell.value, cell.font.b) for cell in book["table"][2]] == [
        (AWKWARD[3], False),
        ("\N{EN DASH}", False),
        ("-4.990 ± 0.010", True),
    ]
    assert not any(cell.data_type == "f" for sheet in book for row in sheet for cell in row)
    table(damaged, tmp_path / "out.csv", "loss")
    for saved in (pd.read_csv(tmp_path / "out.csv"), pd.read_excel(tmp_path / "out.xlsx", "cells")):
        np.testing.assert_allclose(saved["mean"], frame["mean"])
    flags = ["--rows", "env", "--columns", "algo", "--over", "seed", "--metric", "loss", "--mode", "max", "--json"]
    answer = json.loads(command("table", damaged, *flags).stdout)
    assert (answer["caveats"], answer["rows"][0]["mean"]) == (frame.attrs["caveats"], None)
    assert (
        frame.attrs["caveats"] == summarize_results(damaged, "loss", "max", over="seed", across=None).attrs["caveats"]
    )


def legend(figure):
    (only,) = filter(None, (axes.get_legend() for axes in figure.axes))
    return [text.get_text() for text in only.get_texts()]


@pytest.mark.slow
def test_a_panel_for_each_environment(study, warned):
    labels = {"algo=ppo": "PPO", "hopper": "Hopper-v5", "sacc": "SAC"}
    figure = plot_results(
        study, RETURN, over=["seed", "lr"], facet="env", band="iqr", labels=labels, y_label="Return", x_label="Steps"
    )
    assert [axes.get_title() for axes in figure.axes] == ["env=cartpole", "Hopper-v5", "env=pendulum"]
    assert sorted(legend(figure)) == ["PPO (n=5)", "algo=a2c (n=5)", "algo=sac (n=5)"]
    assert (figure.axes[0].get_ylabel(), figure.axes[2].get_xlabel()) == ("Return", "Steps")
    assert warned()[0].startswith("The figure has no label 'sacc'.")
    colours = []
    for axes, env in zip(figure.axes, LEVELS, strict=True):
        by_median = {round(line.get_ydata()[-1], 6): line.get_color() for line in axes.lines}
        colours.append(
            [by_median[round(np.median([final(env, algo, seed) for seed in range(5)]), 6)] for algo in GAINS]
        )
        top = max(band.get_paths()[0].vertices[:, 1].max() for band in axes.collections)
        assert top == pytest.approx(
            max(np.quantile([final(env, algo, seed) for seed in range(5)], 0.75) for algo in GAINS)
        )
    assert colours[0] == colours[1] == colours[2]
    assert len(set(colours[0])) == 3


@pytest.mark.slow
def test_metrics_in_one_panel(study):
    figure = plot_results(study, [RETURN, "val"], over="seed", where="env=hopper", overlay=True)
    (axes,) = figure.axes
    assert [line.get_linestyle() for line in axes.lines] == ["-", "--"] * 3
    assert legend(figure)[3:] == [RETURN, "val"]
    alone = plot_results(study / "hopper_ppo_0", [RETURN, "val"], overlay=True)
    assert (legend(alone), len({line.get_color() for line in alone.axes[0].lines})) == ([RETURN, "val"], 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {
            "size": (3.3, 2.4),
            "over": "seed",
            "where": "env=hopper",
            "title": "A title that is much too long for one column of a paper",
        },
        {"size": (3.3, 2.4)},
        {"size": (6.75, 2.2), "over": "seed", "facet": "env"},
        {"size": (3.3, 2.4), "over": "seed", "facet": "env"},
    ],
)
def test_nothing_is_cut_or_overlaps_in_a_paper(options, study, tmp_path):
    figure = plot_results(study, RETURN, tmp_path / "out.pdf", **options)
    figure.savefig(again := io.BytesIO(), format="pdf")
    for data in ((tmp_path / "out.pdf").read_bytes(), again.getvalue()):
        assert (b"/FontFile2" in data, b"/Type3" in data) == (True, False)
    figure.savefig(io.BytesIO(), format="png")
    parts, ticks = [figure.axes[0].get_legend()], []
    for axes in figure.axes:
        low, high = axes.get_xlim()
        ticks += [tick for tick in axes.get_xticklabels() if low <= tick.get_position()[0] <= high]
        parts += [
            axes.patch,
            *(text for text in (axes.xaxis.label, axes.yaxis.label, axes.title, axes._left_title) if text.get_text()),
        ]
    boxes = [part.get_window_extent() for part in parts + ticks]
    assert all(figure.bbox.padded(1).contains(*corner) for box in boxes for corner in box.get_points())
    assert not any(one.padded(-0.5).overlaps(other) for one, other in itertools.combinations(boxes, 2))
    assert {"1M", "2M"} <= {tick.get_text() for tick in ticks}
    assert RETURN in figure.axes[0].get_ylabel().replace("\n", "")


@pytest.mark.slow
def test_a_notebook_shows_the_figure(study):
    figure = plot_results(study / "hopper_ppo_0", RETURN)
    assert pickle.loads(pickle.dumps(figure))._repr_png_().startswith(b"\x89PNG")


def test_metrics_have_their_kinds_and_returns_come_first(tmp_path):
    values = {
        "a": 1,
        "frame": np.zeros((4, 4, 3)),
        "weights": np.zeros(5),
        "names": ["x"],
        "note": "[x",
        "time/a": 1,
        RETURN: 1,
    }
    trial(tmp_path, [1], **{name: [value] for name, value in values.items()})
    assert list_metrics(tmp_path)[["metric", "type"]].to_numpy().tolist()[:7] == [
        *[["loss", "number"], [RETURN, "number"], ["a", "number"]],
        *[["frame", "image"], ["names", "list"], ["note", "text"], ["weights", "array"]],
    ]
    with pytest.raises(ValueError, match=r"'weights' holds no numbers.*an array"):
        summarize_results(tmp_path, "weights", "min")
