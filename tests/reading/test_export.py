"""Export, the leaderboard and plots, from Python."""

import csv
import math
import zipfile
from codecs import BOM_UTF8

import numpy as np
import openpyxl
import pandas as pd
import pytest
from support import files
from support.limits import set_limit
from support.logs import log

from tune_loggers import JsonLogger, SummaryWriter, export_results, plot_results, read_results, summarize_results

LOSSES = {(0.5, 0): [4, 2, 3], (0.5, 1): [6, 4], (0.25, 0): [3, 1, math.nan], (0.25, 1): [5, 3, 2.5]}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for index, ((lr, seed), losses) in enumerate(LOSSES.items()):
        results = [{"timesteps_total": 10 * step, "loss": loss} for step, loss in enumerate(losses, 1)]
        log(root / f"t{index}", results, {"lr": lr, "seed": seed, "env": "same"})
    return root


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    root = tmp_path_factory.mktemp("awkward")
    row = {"=1+1": "=1+1", "trial_id": "1234e567", "é": 'a;b,"c"\n', "x": -0.5, "big": 2**60 + 1, "ok": True}
    log(root / "=a", [{**row, "xml": "<r><t>x</t></r>", "url": "http://example.invalid", "n": math.nan, "mix": 1}])
    log(root / "b", [{"x": 1e-7, "mix": "one"}])
    return root


@pytest.mark.parametrize("ending", ["csv", "tsv", "xlsx", "parquet"])
def test_each_format_holds_the_table(ending, sweep, tmp_path):
    export_results(sweep, path := tmp_path / f"out.{ending}")
    readers = {
        "csv": pd.read_csv,
        "tsv": lambda path: pd.read_csv(path, sep="\t"),
        "xlsx": lambda path: pd.read_excel(path, "results"),
        "parquet": pd.read_parquet,
    }
    pd.testing.assert_frame_equal(readers[ending](path), read_results(sweep))
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("options", "separator", "half"),
    [
        ({}, ",", "-0.5"),
        ({"decimal_comma": True}, ";", "-0,5"),
        ({"decimal_comma": True, "separator": ","}, ",", "-0,5"),
    ],
)
def test_csv_for_spreadsheets(options, separator, half, awkward, tmp_path):
    export_results(awkward, path := tmp_path / "out.csv", **options)
    assert path.read_bytes().startswith(BOM_UTF8)
    with open(path, encoding="utf-8-sig", newline="") as stream:
        first, second = csv.DictReader(stream, delimiter=separator)
    expected = {"trial": "'=a", "'=1+1": "'=1+1", "é": 'a;b,"c"\n', "x": half, "big": str(2**60 + 1), "ok": "True"}
    assert {name: first[name] for name in expected} == expected
    assert (first["mix"], second["mix"], second["big"]) == ("1", "one", "")


def test_workbook_cells_are_typed_and_text_stays_text(awkward, tmp_path):
    export_results(awkward, path := tmp_path / "out.xlsx", metric="x", mode="min")
    book = openpyxl.load_workbook(path)
    assert book.sheetnames == ["summary", "results", "chart", "verdict"]
    assert {title.value: cell.value for title, cell in zip(book["results"][1], book["results"][2], strict=True)} == {
        "trial": "=a",
        "step": 1,
        "=1+1": "=1+1",
        "trial_id": "1234e567",
        "é": 'a;b,"c"\n',
        "x": -0.5,
        "ok": True,
        "big": str(2**60 + 1),
        "xml": "<r><t>x</t></r>",
        "url": "http://example.invalid",
        "n": "nan",
        "mix": 1,
    }
    for sheet in book:
        assert sheet.freeze_panes == "B2"
        assert sheet.auto_filter.ref == sheet.dimensions
        assert not any(cell.data_type == "f" or cell.hyperlink for row in sheet for cell in row)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("xl/charts/chart1.xml").count(b"<c:ser>") == 2


def test_the_summary_sheet_without_a_metric(sweep, tmp_path):
    export_results(sweep, path := tmp_path / "out.xlsx", include="loss")
    assert pd.read_excel(path, "summary").iloc[1].to_dict() == {
        "trial": "t1",
        "config/lr": 0.5,
        "config/seed": 1,
        "status": "unknown",
        "results": 2,
        "last step": 20,
        "loss (last)": 4,
    }


def test_rows_beyond_a_sheet_go_on_the_next(sweep, tmp_path, monkeypatch):
    set_limit(monkeypatch, "MAX_ROWS", 6)
    export_results(sweep, path := tmp_path / "out.xlsx")
    sheets = pd.read_excel(path, None)
    assert {name: len(sheet) for name, sheet in sheets.items()} == {
        "summary": 4,
        "results": 5,
        "results 2": 5,
        "results 3": 1,
    }


def test_too_many_columns_for_excel_is_an_error_that_leaves_the_old_file(tmp_path):
    log(tmp_path / "run", [{f"k{n}": "x" for n in range(16_383)}], loggers=[JsonLogger])
    (path := tmp_path / "out.xlsx").write_text("old")
    with pytest.raises(ValueError, match="16,385 columns"):
        export_results(tmp_path / "run", path, force=True)
    assert path.read_text() == "old"
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["out.xlsx", "run"]


def test_mixed_columns_in_parquet_are_text(awkward, tmp_path):
    export_results(awkward, path := tmp_path / "out.parquet")
    assert list(pd.read_parquet(path)["mix"]) == ["1", "one"]


def test_export_over_seeds_with_unequal_lengths(sweep, tmp_path):
    export_results(sweep, path := tmp_path / "out.csv", over="seed", include="loss")
    ours = pd.read_csv(path).set_index(["config/lr", "step"]).sort_index()
    expected = read_results(sweep).groupby(["config/lr", "step"])["loss"].agg(["mean", "std", "count"])
    np.testing.assert_allclose(ours[["loss/mean", "loss/std", "loss/count"]], expected)
    assert set(ours["trial"]) == {"lr=0.5", "lr=0.25"}
    assert "config/seed" not in ours


@pytest.mark.slow
@pytest.mark.any_version
def test_export_memory_does_not_grow_with_the_trials(tmp_path):
    code = """
        import os, sys, tune_loggers
        from pathlib import Path
        root, peaks = Path(sys.argv[1]), []
        with tune_loggers.JsonLogger({}, root / "t") as logger:
            for n in range(1000):
                logger.on_result({f"m{k}": n / 7 + k for k in range(100)})
        for count in (20, 160):
            for n in range(count):
                (root / f"{count}/{n}").mkdir(parents=True)
                os.link(root / "t/result.json", root / f"{count}/{n}/result.json")
            tune_loggers.export_results(root / str(count), root / f"{count}.csv")
            status = Path("/proc/self/status").read_text()  # ru_maxrss would start at pytest's own peak
            peaks.append(int(status.partition("VmHWM:")[2].split()[0]))
            os.remove(root / f"{count}.csv")
        assert peaks[1] - peaks[0] < 60_000, peaks  # kB; the extra trials' numbers alone are 112 MB
    """
    files.run_python(code, tmp_path)


def test_the_leaderboard(sweep):
    frame = summarize_results(sweep, "loss", "min", over=None, rank_by="best")
    assert list(frame.columns) == [
        "trial",
        "best",
        "best_step",
        "last",
        "status",
        "checkpoint",
        "checkpoint_step",
        "checkpoint_value",
        "diverged",
        "stopped_early",
        "config/lr",
        "config/seed",
    ]
    assert frame.drop(columns=frame.columns[4:10]).fillna(-1).to_numpy().tolist() == [
        ["t2", 1, 20, -1, 0.25, 0],
        ["t0", 2, 20, 3, 0.5, 0],
        ["t3", 2.5, 30, 2.5, 0.25, 1],
        ["t1", 4, 20, 4, 0.5, 1],
    ]
    assert list(summarize_results(sweep, "loss", "max", over=None)["best"]) == [6, 5, 4, 3]


def test_sub_runs_are_not_combined_as_if_they_were_seeds(tmp_path):
    for seed in (0, 1):
        with SummaryWriter(tmp_path / "logs" / str(seed)) as writer:
            writer.add_scalar("loss", 4 + seed, 1)
            writer.add_scalars("loss", {"train": seed, "val": 8 + seed}, 1)
            writer.add_scalars("other", {"a": 1}, 1)
            writer.add_hparams({"seed": seed}, {"loss": 2 + seed}, global_step=1)
    expected = [
        ["all trials (loss/train)", 0.5, 2],
        ["all trials (hparams)", 2.5, 2],
        ["all trials", 4.5, 2],
        ["all trials (loss/val)", 8.5, 2],
    ]
    ranked = summarize_results(tmp_path / "logs", "loss", "min", over="seed")
    assert ranked[["trial", "best/mean", "count"]].to_numpy().tolist() == expected
    export_results(tmp_path / "logs", tmp_path / "out.csv", over="seed")
    exported = pd.read_csv(tmp_path / "out.csv")[["trial", "loss/mean", "loss/count"]].dropna()
    assert exported.sort_values("loss/mean").to_numpy().tolist() == expected


def test_combining_huge_integers_and_bookkeeping_asked_for_by_name(tmp_path):
    for seed, value in enumerate([10**400, 3]):
        log(tmp_path / "logs" / str(seed), [{"x": value, "time_total_s": seed}], {"seed": seed})
    assert list(summarize_results(tmp_path / "logs", "x", "max", over="seed")["best/mean"]) == [math.inf]
    export_results(tmp_path / "logs", tmp_path / "out.csv", over="seed", include="time_total_s")
    assert list(pd.read_csv(tmp_path / "out.csv")["time_total_s/mean"]) == [0.5]


def test_the_leaderboard_over_seeds(sweep, tmp_path):
    frame = summarize_results(sweep, "loss", "min", tmp_path / "out.xlsx", over="config/seed")
    assert list(frame["trial"]) == ["lr=0.25", "lr=0.5"]
    np.testing.assert_allclose(
        frame[["best/mean", "best/std", "last/mean", "count"]],
        [[1.75, np.std([1, 2.5], ddof=1), math.nan, 2], [3, np.std([2, 4], ddof=1), 3.5, 2]],
    )
    assert list(pd.read_excel(tmp_path / "out.xlsx", "summary")["best/mean"]) == [1.75, 3]


def test_a_trial_without_the_metric_comes_last_and_pbt_shows_the_best_config(tmp_path):
    log(tmp_path / "a", [{"other": 1, "config": {"lr": 1}}])
    log(tmp_path / "b", [{"x": x, "config": {"lr": lr}} for x, lr in [(1, 2), (9, 3), (5, 4)]])
    frame = summarize_results(tmp_path, "x", "max")
    assert frame[["trial", "config/lr"]].to_numpy().tolist() == [["b", 3], ["a", 1]]


def legend(figure):
    return [text.get_text() for text in figure.axes[0].get_legend().get_texts()]


def test_a_line_per_trial(sweep, tmp_path):
    figure = plot_results(sweep, "loss", tmp_path / "out.png", mode="min", over=None)
    assert legend(figure) == ["lr=0.25, seed=0 (diverged)", "lr=0.5, seed=0", "lr=0.25, seed=1", "lr=0.5, seed=1"]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[10, 4], [20, 2], [30, 3]]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_a_mean_with_a_band_over_unequal_steps(tmp_path):
    log(tmp_path / "a", [{"timesteps_total": t, "x": t} for t in (0, 10, 30)], {"seed": 0})
    log(tmp_path / "b", [{"timesteps_total": t, "x": 3 * t} for t in (0, 20)], {"seed": 1})
    axes = plot_results(tmp_path, "x", over="seed").axes[0]
    assert axes.lines[0].get_xydata().tolist() == [[0, 0], [10, 20], [20, 40], [30, 30]]
    assert len(axes.collections) == 1


def test_a_hundred_trials_with_awkward_labels(tmp_path):
    for n in range(100):
        log(tmp_path / f"t{n}", [{"$x^$": n}], {"_k": f"$\\bad{n}$"}, loggers=[JsonLogger])
    figure = plot_results(tmp_path, "$x^$", tmp_path / "out.svg", mode="max")
    assert len(figure.axes[0].lines) == 100
    assert legend(figure) == [f"_k=$\\bad{n}$" for n in range(99, 89, -1)]


@pytest.mark.parametrize("text", ["", "training_iteration,loss\n"])
def test_a_log_without_rows_is_refused_as_that(text, tmp_path):
    (tmp_path / "progress.csv").write_text(text)
    with pytest.raises(ValueError, match="No log has a row"):
        export_results(tmp_path, tmp_path / "results.xlsx")
