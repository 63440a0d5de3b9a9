import math
import shutil

import numpy as np
import pandas as pd
import pytest
from pyarrow import fs
from support import files
from support.limits import set_limit
from support.logs import ALL, iterations, log, without_record
from support.reads import Reads

from tune_loggers import CSVLogger, JsonLogger, SummaryWriter, TF2Logger, UnifiedLogger, read_results

every_format = pytest.mark.parametrize("logger", ALL)
text_formats = pytest.mark.parametrize("logger", [JsonLogger, CSVLogger])


def cells(series):
    return [None if value is pd.NA or value != value else value for value in series.tolist()]  # noqa: PLR0124


@every_format
def test_a_tree_of_runs(logger, tmp_path):
    for name, lr in [("a/one", 0.5), ("a/two", 0.25), ("b", 1.0)]:
        log(tmp_path / name, iterations(1, 2), {"opt": {"lr": lr}, "hidden": [64, 64]}, loggers=[logger, TF2Logger])
    frame = read_results(tmp_path)
    assert list(frame.columns[:2]) == ["trial", "step"]
    assert frame[["trial", "step", "loss", "config/opt/lr", "config/hidden"]].to_numpy().tolist() == [
        [name, step, step, lr, "[64,64]"] for name, lr in [("a/one", 0.5), ("a/two", 0.25), ("b", 1)] for step in (1, 2)
    ]
    assert set(read_results(tmp_path / "b")["trial"]) == {"b"}
    assert (
        list(read_results([tmp_path / "a/one", tmp_path / "b", tmp_path / "b"])["trial"]) == ["a/one"] * 2 + ["b"] * 2
    )


def test_the_most_exact_source_with_rows_is_preferred(tmp_path):
    log(tmp_path, [{"x": 0.1, "y": 1}], exclude="y")
    assert "y" in read_results(tmp_path)
    (tmp_path / "result.json").write_text("")
    assert read_results(tmp_path).to_dict("records") == [{"trial": tmp_path.name, "step": 1, "x": 0.1}]
    (tmp_path / "progress.csv").unlink()
    assert read_results(tmp_path)["x"][0] == float(np.float32(0.1))


@text_formats
def test_ppo_results_match_pandas(logger, tmp_path):
    frame = read_results(log(tmp_path, files.ppo_results(), loggers=[logger]))
    expected = pd.json_normalize(files.ppo_results(), sep="/")
    assert list(frame.pop("step")) == [500, 1000, 1500, 2000, 2500]
    assert set(frame) == {"trial", *expected}
    for name in expected:
        assert cells(frame[name]) == cells(expected[name]), name


@text_formats
def test_values_stay_exact(logger, tmp_path, warned):
    rows = [
        {"gap": 2**62 + 1, "big": 2**70 + 1, "mix": 2**53 + 1, "flag": True, "kind": 1, "when": "2020-01-02"},
        {"big": 1, "mix": 0.5, "kind": [1, 2.5], "text": '=1+1,"é"\n', "inf": -math.inf, "code": "007"},
    ]
    frame = read_results(
        log(tmp_path, [{**row, "trial_id": "1234e567", "run_id": "12e3"} for row in rows], loggers=[logger])
    )
    assert {name: cells(frame[name]) for name in frame.columns[2:]} == {
        "gap": [2**62 + 1, None],
        "big": [2**70 + 1, 1],
        "mix": [2**53 + 1, 0.5],
        "flag": [True, None],
        "kind": [1, "[1,2.5]"],
        "when": ["2020-01-02", None],
        "text": [None, '=1+1,"é"\n'],
        "inf": [None, -math.inf],
        "code": [None, "007"],
        "trial_id": ["1234e567"] * 2,
        "run_id": ["12e3"] * 2,
    }
    assert (str(frame["gap"].dtype), str(frame["flag"].dtype)) == ("Int64", "boolean")
    assert warned() == []


def test_types_are_reconciled_across_trials(tmp_path):
    log(tmp_path / "a", [{"x": 2**60 + 1, "y": 1, "only": 3}], {"batch": 32})
    log(tmp_path / "b", [{"x": 0.5, "y": 0.5}], {"batch": "auto"})
    frame = read_results(tmp_path)
    assert [cells(frame[name]) for name in ("x", "y", "only", "config/batch")] == [
        [2**60 + 1, 0.5],
        [1, 0.5],
        [3, None],
        [32, "auto"],
    ]
    assert frame["y"].dtype == float


@every_format
def test_metrics_named_like_our_columns_are_kept(logger, tmp_path):
    row = read_results(log(tmp_path / "t", [{"step": 7, "trial": 8, "global_step": 1}], loggers=[logger])).to_dict(
        "records"
    )
    assert row == [{"trial": "t", "step": 1, "step (2)": 7, "trial (2)": 8, "global_step": 1}]


@every_format
def test_replayed_rows_are_superseded(logger, tmp_path):
    log(tmp_path, iterations(1, 2, 3, 4, 5), loggers=[logger])
    log(tmp_path, iterations(3, 4, loss=9.0), loggers=[logger])
    frame = read_results(tmp_path)
    assert list(frame["loss"]) == [1, 2, 9, 9]
    assert frame.attrs["superseded_rows"] == 3
    assert list(read_results(tmp_path, all_rows=True)["step"]) == [1, 2, 3, 4, 5, 3, 4]


@text_formats
def test_results_that_share_an_iteration_are_no_restore(logger, tmp_path):
    assert len(read_results(log(tmp_path, [{"training_iteration": n} for n in (1, 1, 2, 2)], loggers=[logger]))) == 4


@every_format
def test_an_exploit_supersedes_nothing_and_each_row_has_its_config(logger, tmp_path):
    with UnifiedLogger({"lr": 0.5}, tmp_path, loggers=[logger, TF2Logger]) as run:
        for lr, numbers in [(0.5, (1, 2, 3, 4)), (2.0, (3, 4)), (2.0, (4, 5))]:
            run.update_config({"lr": lr})
            for result in iterations(*numbers):
                run.on_result(result)
    log(tmp_path, iterations(6), {"lr": 4.0}, loggers=[logger, TF2Logger])
    frame = read_results(tmp_path)
    assert list(frame["step"]) == [1, 2, 3, 4, 3, 4, 5, 6]
    assert list(frame["config/lr"]) == [0.5] * 4 + [2] * 3 + [4]


@pytest.mark.parametrize(("clock", "rows"), [(2.0, 3), (2.4, 4)])
def test_an_exploit_that_keeps_the_config_is_told_by_its_clock(clock, rows, tmp_path):
    (tmp_path / "pbt_global.txt").touch()
    results = zip(iterations(1, 2, 3) + iterations(3), [1.0, 2.0, 3.0, clock + 1], strict=True)
    log(tmp_path / "t", [{**result, "time_total_s": total, "time_this_iter_s": 1.0} for result, total in results])
    without_record(tmp_path / "t")
    assert len(read_results(tmp_path)) == len(read_results(tmp_path / "t")) == rows


@pytest.mark.parametrize("prefix", ["", "ray/tune", "mine"])
def test_events_know_when_a_number_changed_but_not_a_text(prefix, tmp_path, warned):
    with TF2Logger({"lr": 1, "act": "relu"}, tmp_path, prefix=prefix) as run:
        run.on_result({"loss": 1})
        run.update_config({"lr": 2, "act": "tanh"})
        run.on_result({"loss": 2})
    assert read_results(tmp_path)[["loss", "config/act"]].to_numpy().tolist() == [[1, "relu"], [2, "tanh"]]
    assert list(read_results(without_record(tmp_path))["config/lr"]) == [1, 2]
    (warning,) = warned()
    assert "changed 'act' from 'relu'" in warning


def test_pbt_without_result_json_says_that_the_config_is_the_last(tmp_path, warned):
    (tmp_path / "pbt_global.txt").touch()
    read_results(without_record(log(tmp_path / "t", iterations(1), {"lr": 1}, loggers=[CSVLogger, TF2Logger])))
    assert "every row has the last one" in warned()[0]


def test_a_csv_that_left_its_steps_out_says_so(tmp_path, warned):
    log(tmp_path / "never_had", [{"loss": 1}], loggers=[CSVLogger, TF2Logger])
    log(tmp_path / "t", iterations(1, timesteps_total=9), loggers=[CSVLogger, TF2Logger], include="loss")
    read_results([without_record(tmp_path / name) for name in ("never_had", "t")])
    (warning,) = warned()
    assert "t/progress.csv has no step column" in warning
    assert "'timesteps_total'" in warning


def test_include_and_exclude(tmp_path, warned):
    log(tmp_path, [{"loss": 1, "eval": {"a": 1, "b": 2}}], {"lr": 1, "seed": 2})

    def names(**globs):
        return list(read_results(tmp_path, **globs).columns[2:])

    assert names(include="eval/*", exclude=["*/b", "config/seed"]) == ["eval/a", "config/lr"]
    assert names(include=["loss", "config/seed"]) == ["loss", "config/seed"]
    assert names(include="los", exclude="config/*") == []
    assert warned() == ["No column matches 'los'. Did you mean 'loss'?"]


def test_a_set_aside_file_and_late_columns_are_read(tmp_path, monkeypatch):
    set_limit(monkeypatch, "_FREE_REWRITE_BYTES", 0)
    (tmp_path / "progress.csv").write_text("k0;x\n0,5;1\n")
    running = CSVLogger({}, tmp_path)
    for n in range(1, 60):
        running.on_result({"pad": "p" * 50, f"k{n}": n if n % 2 else f'={n},"'})
    assert "__late_columns__" in files.csv_rows(tmp_path)[0]
    frame = read_results(tmp_path)
    assert [frame[f"k{n}"][n] for n in range(60)] == [0.5] + [n if n % 2 else f'={n},"' for n in range(1, 60)]


def test_rays_text_for_a_float32_nan(tmp_path):
    (tmp_path / "result.json").write_text('{"x": 0.5}\n{"x": "null"}\n')
    assert read_results(tmp_path)["x"].dtype == float


def test_no_sampling(tmp_path):
    for name in "abc":
        log(tmp_path / name, ({"x": n} for n in range(15_000)), loggers=[TF2Logger])
    assert list(read_results(tmp_path)["x"]) == [*range(15_000)] * 3


def test_tensorboardx_files(tmp_path):
    import tensorboardX

    for suffix, steps in [("a", (0, 2)), ("b", (1, 2))]:
        with tensorboardX.SummaryWriter(tmp_path, filename_suffix=suffix) as writer:
            writer.add_text("note", "ignored")
            for step in steps:
                writer.add_scalar(f"ray/tune/{suffix}", step, step)
    frame = read_results(tmp_path)
    assert [cells(frame[name]) for name in frame.columns[1:]] == [[0, 1, 2], [0, None, 2], [None, 1, 2]]
    assert list(frame.columns[1:]) == ["step", "a", "b"]


@pytest.mark.full
def test_tensorflow_and_torch_files(tmp_path):
    import tensorflow as tf
    from torch.utils import tensorboard

    with tf.summary.create_file_writer(str(tmp_path / "tf")).as_default():
        tf.summary.scalar("x", 0.5, 3)
        tf.summary.histogram("h", [1, 2], 4)
    with tensorboard.SummaryWriter(tmp_path / "torch") as writer:
        writer.add_scalar("x", 0.25, 3)
        writer.add_scalar("x", 0.1, 4, new_style=True, double_precision=True)
    assert read_results(tmp_path).to_numpy().tolist() == [["tf", 3, 0.5], ["torch", 3, 0.25], ["torch", 4, 0.1]]


@pytest.mark.slow
def test_from_s3(s3, tmp_path):
    for name, logger in zip("abc", ALL, strict=True):
        log(tmp_path / name, iterations(1, 2), {"lr": 1}, loggers=[logger])
    bucket = s3.new_bucket()
    fs.copy_files(str(tmp_path), f"{bucket}/exp", destination_filesystem=s3.filesystem, use_threads=False)
    pd.testing.assert_frame_equal(read_results(s3.uri(f"{bucket}/exp")), read_results(tmp_path))
    with pytest.raises(FileNotFoundError, match="does not exist"):
        read_results(s3.uri(f"{bucket}/other"))


def test_checkpoints_and_link_loops_are_not_runs(tmp_path):
    log(tmp_path / "t", iterations(1))
    shutil.copytree(tmp_path / "t", tmp_path / "t" / "checkpoint_000000")
    (tmp_path / "t" / "loop").symlink_to(tmp_path)
    assert list(read_results(tmp_path)["trial"]) == ["t"]


@pytest.mark.slow
def test_it_needs_no_ray_no_tensorflow_and_no_pickle(tmp_path):
    for name, logger in zip("abc", ALL, strict=True):
        log(tmp_path / name, iterations(1), loggers=[logger])
    code = """
        import sys, tune_loggers
        opened = []
        sys.addaudithook(lambda event, arguments: event == "open" and opened.append(str(arguments[0])))
        assert len(tune_loggers.read_results(sys.argv[1])) == 3
        assert any(path.endswith("params.json") for path in opened)
        assert not any(path.endswith(".pkl") for path in opened)
        assert not {"ray", "tensorflow", "torch"} & set(sys.modules)
    """
    files.run_python(code, tmp_path)


@every_format
def test_logs_of_the_first_release(logger):
    """A restore, an exploit and late columns. These files are never to be regenerated."""
    frame = read_results(files.DATA / "logs_v1" / logger.__name__)
    assert list(frame["step"]) == list(frame["loss"]) == [1, 2, 3, 4, *range(4, 21)]
    assert list(frame["config/lr"]) == [0.5] * 4 + [2] * 17
    assert [row[f"k{row['step']}"] for row in frame.to_dict("records")] == [1] * 21
    assert logger is TF2Logger or set(frame["note"]) == {"=é"}


@pytest.mark.parametrize("first", ["<function f>", "relu", None, 7])
def test_a_functions_address_is_no_change_of_config(first, tmp_path):
    rows = [
        *iterations(1, config={"f": first}),
        *iterations(2, 3, config={"f": "<function f at 0x7f01>"}),
        *iterations(3, config={"f": "<function f at 0x7e02>"}),
    ]
    assert cells(read_results(log(tmp_path, rows))["config/f"]) == [first, "<function f>", "<function f>"]


def test_sub_runs_share_a_config(tmp_path):
    with SummaryWriter(log(tmp_path / "trial", iterations(1), {"lr": 1}) / "tb") as writer:
        writer.add_scalar("x", 1)
    with SummaryWriter(tmp_path / "script") as writer:
        writer.add_scalar("x", 1)
        writer.add_hparams({"lr": 2}, {"final": 1}, "h")
    with SummaryWriter(tmp_path / "own") as writer:
        writer.add_hparams({"lr": 3}, {"final": 1}, ".")
        writer.add_scalars("loss", {"train": 1})
    configs = read_results(tmp_path).set_index("trial")["config/lr"].to_dict()
    assert configs == {"script": 2, "script/h": 2, "trial": 1, "trial/tb": 1, "own": 3, "own/loss/train": 3}


def test_many_sub_runs_do_not_each_read_all_the_others(tmp_path, monkeypatch):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("x", 1)
        writer.add_scalars("accuracy", dict.fromkeys(map(str, range(50)), 1))
    reads = Reads(tmp_path, monkeypatch)
    assert len(read_results(tmp_path)) == 51
    assert 51 <= reads.opens.total() < 10 * 51


@pytest.mark.parametrize("options", [{}, {"filesystem": fs.LocalFileSystem()}])
def test_links_that_loop_are_passed_over(options, tmp_path, warned):
    log(tmp_path / "t", iterations(1))
    for name, target in {"latest": "latest", "one": "two", "two": "one", "t/self": "self", "t/up": ".."}.items():
        (tmp_path / name).symlink_to(target)
    assert list(read_results(tmp_path, strict=True, **options)["trial"]) == ["t"]
    assert not warned()
