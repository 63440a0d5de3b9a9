"""Other tools' logs, the choice of the x axis, and trials that cannot be read."""

import logging
import time

import pandas as pd
import pytest
from pyarrow import fs
from support.logs import ALL, iterations, log, without_record

from tune_loggers import CSVLogger, JsonLogger, SummaryWriter, TF2Logger, plot_results, read_results

LIGHTNING = "epoch,step,train_loss,val_loss\n0,49,0.5,\n0,49,,0.75\n1,99,0.25,\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def rows(frame, *names):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame[list(names)].to_numpy().tolist()]


@pytest.mark.parametrize("key", ["time/total_timesteps", "step", "global_step", "epoch", "Step"])
def test_other_tools_step_keys(key, tmp_path, warned):
    write(tmp_path / "csv" / "progress.csv", f"reward,{key}\r\n1.5,2048\r\n2.5,4096\r\n3.5,6144\r\n")
    write(
        tmp_path / "json" / "result.json", "".join(f'{{"{key}": {n * 2048}.0, "reward": {n}.5}}\n' for n in (1, 2, 3))
    )
    frame = read_results(tmp_path, include="reward")
    assert rows(frame, "step", "reward") == [[2048, 1.5], [4096, 2.5], [6144, 3.5]] * 2
    assert frame["step"].dtype == "int64"
    assert not warned()


def test_rays_keys_come_first_and_our_own_logs_keep_their_steps(tmp_path):
    write(tmp_path / "a" / "progress.csv", "step,training_iteration\n50,1\n60,2\n")
    log(tmp_path / "b", [{"step": 50}, {"step": 60}])
    without_record(log(tmp_path / "c", [{"step": 50}, {"step": 60}]))
    assert rows(read_results(tmp_path), "step", "step (2)") == [[1, 50], [2, 60]] * 3
    assert list(read_results(tmp_path, step_key="step")["step"]) == [50, 60] * 3


def test_a_fractional_epoch_stays_one(tmp_path):
    assert list(read_results(write(tmp_path / "log", "epoch,x\n0.5,1\n1.0,2\n"))["step"]) == [0.5, 1]


def test_row_numbers_are_said_once(tmp_path, warned):
    for name in "abc":
        write(tmp_path / name / "progress.csv", "loss\n0.5\n0.25\n")
    assert list(read_results(tmp_path)["step"]) == [1, 2] * 3
    (warning,) = warned()
    assert "3 trial(s), such as a, are only row numbers" in warning


def test_lightning(tmp_path, warned):
    write(tmp_path / "version_0" / "metrics.csv", LIGHTNING)
    write(tmp_path / "version_0" / "hparams.yaml", "lr: 1.0e-05\nnet:\n  sizes: !!python/tuple [8, 4]\n")
    write(tmp_path / "version_1" / "metrics.csv", LIGHTNING)
    write(tmp_path / "metrics.csv", "trial,best\nversion_0,0.25\n")
    frame = read_results(tmp_path)
    assert list(frame) == ["trial", "step", "epoch", "train_loss", "val_loss", "config/lr", "config/net/sizes"]
    assert rows(frame, "step", "train_loss", "val_loss") == [[49, 0.5, None], [49, None, 0.75], [99, 0.25, None]] * 2
    assert rows(frame, "config/lr", "config/net/sizes") == [[1e-5, "[8,4]"]] * 3 + [[None, None]] * 3
    assert read_results(tmp_path / "version_0" / "metrics.csv")["config/lr"][0] == 1e-5
    assert not warned()


def test_lightning_inside_a_trial_is_a_sub_run(tmp_path):
    inside = log(tmp_path / "t", iterations(1), {"seed": 3}) / "lightning_logs" / "version_0"
    write(inside / "metrics.csv", LIGHTNING)
    write(inside / "hparams.yaml", "lr: 2\n")
    write(tmp_path / "t" / "metrics.csv", "other\n1\n")
    frame = read_results(tmp_path)
    assert "other" not in frame
    assert list(frame["trial"].unique()) == ["t", "t/lightning_logs/version_0"]
    assert rows(frame, "config/seed", "config/lr")[1] == [3, 2]


def test_hparams_yaml_builds_no_object(tmp_path, warned):
    write(tmp_path / "a" / "metrics.csv", LIGHTNING)
    made = tmp_path / "made"
    text = f"call: !!python/object/apply:os.mkdir ['{made}']\nact: !!python/name:torch.nn.ReLU ''\n1: 2020-01-02\n"
    write(tmp_path / "a" / "hparams.yaml", text)
    write(tmp_path / "b" / "metrics.csv", LIGHTNING)
    write(tmp_path / "b" / "hparams.yaml", "lr: [1\n")
    frame = read_results(tmp_path)
    assert not made.exists()
    assert rows(frame, "config/act", "config/1")[2:4] == [["torch.nn.ReLU", "2020-01-02"], [None, None]]
    assert "b/hparams.yaml cannot be read: it is not valid YAML" in warned()[0]


@pytest.mark.parametrize(("logger", "pattern"), [(JsonLogger, "result.json"), (CSVLogger, "*.csv"), (TF2Logger, "ev*")])
def test_a_file_is_a_run_under_any_name(logger, pattern, tmp_path):
    (path,) = log(tmp_path / "t", iterations(5, 6), {"lr": 1}, loggers=[logger]).glob(pattern)
    assert rows(read_results(path), "trial", "step", "loss", "config/lr") == [[path.name, n, n, 1] for n in (5, 6)]
    copies = [tmp_path / "one.log", tmp_path / "two"]
    for copy in copies:
        copy.write_bytes(path.read_bytes())
    expected = [[name, n, n] for name in ("one.log", "two") for n in (5, 6)]
    assert rows(read_results(copies), "trial", "step", "loss") == expected
    assert rows(read_results([copy.as_uri() for copy in copies]), "trial", "step", "loss") == expected


def test_only_the_file_that_was_named_is_read(tmp_path):
    log(tmp_path, iterations(1, acc=1), exclude="acc")
    assert "acc" not in read_results(tmp_path / "progress.csv")


def test_a_file_of_another_kind_is_refused(tmp_path):
    pd.DataFrame({"a": [1]}).to_parquet(tmp_path / "table")
    with pytest.raises(ValueError, match="not a CSV, JSON Lines or event file"):
        read_results(tmp_path / "table")


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        ("it,acc,loss\n2,0.2,0.8\n", [2, 0.8, 0.2]),
        ("it,lr,loss,acc\n2,7,0.8,0.2\n", [2, 0.8, 0.2]),
        ("acc,it\n0.2,2\n", [2, None, 0.2]),
        ("it,acc,loss\nit,loss,acc\n2,0.8,0.2\n", [2, 0.8, 0.2]),
    ],
)
def test_cells_go_under_their_own_header(later, expected, tmp_path):
    write(tmp_path / "progress.csv", f"it,loss,acc\n1,0.9,0.1\n{later}")
    assert rows(read_results(tmp_path), "it", "loss", "acc") == [[1, 0.9, 0.1], expected]


def test_text_that_is_a_columns_name_is_no_header(tmp_path):
    frame = read_results(write(tmp_path / "progress.csv", "phase,loss\ntrain,0.5\nphase,\n"))
    assert list(frame["phase"]) == ["train", "phase"]


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(("old", "new"), [("training_iteration", "TRAINING_ITERATION"), ("\n5,", "\n5.0,")])
def test_a_retyped_step_column(old, new, has_record, tmp_path):
    log(tmp_path, iterations(5, 7, 9), loggers=[CSVLogger])
    log(tmp_path, iterations(7, 12), loggers=[CSVLogger])
    expected = read_results(tmp_path if has_record else without_record(tmp_path))
    write(tmp_path / "progress.csv", (tmp_path / "progress.csv").read_text().replace(old, new))
    pd.testing.assert_frame_equal(read_results(tmp_path), expected)
    assert list(expected["step"]) == [5, 7, 12]


@pytest.fixture(params=["ours", pytest.param("torch", marks=pytest.mark.full)])
def writer_class(request):
    if request.param == "ours":
        return SummaryWriter
    return pytest.importorskip("torch.utils.tensorboard").SummaryWriter


@pytest.mark.parametrize("steps", [[None] * 3, [4, 4, 4], [0, 0, 1]])
def test_values_logged_at_one_step_each_have_a_row(steps, writer_class, tmp_path):
    with writer_class(str(tmp_path)) as writer:
        for value, step in zip((3, 1, 2), steps, strict=True):
            writer.add_scalar("loss", value, step)
            writer.add_scalar("acc", -value, step)
    frame = read_results(tmp_path)
    assert rows(frame, "loss", "acc") == [[3, -3], [1, -1], [2, -2]]
    assert frame.attrs["superseded_rows"] == 0


def test_going_back_to_a_step_supersedes_it(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        for value, step in enumerate([1, 2, 3, 2, 3]):
            writer.add_scalar("loss", value, step)
    assert rows(frame := read_results(tmp_path), "step", "loss") == [[1, 0], [2, 3], [3, 4]]
    assert frame.attrs["superseded_rows"] == 2


@pytest.mark.parametrize(("first_step", "is_before"), [(0, False), (1, False), (0, True)])
def test_the_metrics_of_add_hparams_are_no_part_of_a_curve(first_step, is_before, writer_class, tmp_path):
    with writer_class(str(tmp_path)) as writer:
        if is_before:
            add_own_hparams(writer, {"loss": 0})
        for step, value in enumerate((9, 5, 1), first_step):
            writer.add_scalar("loss", value, step)
        if not is_before:
            add_own_hparams(writer, {"loss": 1})
    frame = read_results(tmp_path)
    assert rows(frame, "loss", "config/lr") == [[9, 0.1], [5, 0.1], [1, 0.1]]
    assert frame.attrs["superseded_rows"] == 0


def add_own_hparams(writer, metrics):
    writer.add_hparams({"lr": 0.1}, metrics, **{"run_name" if "torch" in writer.__module__ else "name": "."})


def test_a_curve_that_follows_add_hparams_is_whole(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        add_own_hparams(writer, {"final": 7})
        for step, value in enumerate((9, 5, 1)):
            writer.add_scalar("loss", value, step)
    assert rows(read_results(tmp_path), "loss", "final") == [[9, 7], [5, None], [1, None]]


@pytest.mark.parametrize("logger", ALL)
def test_any_column_can_be_the_step(logger, tmp_path):
    for numbers in ((1, 2, 3), (3, 4)):
        results = [
            {**row, "timesteps_total": 9 * row["loss"], "hours": row["loss"] / 4} for row in iterations(*numbers)
        ]
        log(tmp_path, results, loggers=[logger])
    frame = read_results(tmp_path, include="loss", step_key="hours")
    assert frame.iloc[:, 1:].to_numpy().tolist() == [[n / 4, n] for n in (1, 2, 3, 4)]
    assert list(read_results(tmp_path, step_key="training_iteration")["step"]) == [1, 2, 3, 4]
    assert list(read_results(tmp_path)["step"]) == [9, 18, 27, 36]
    assert plot_results(tmp_path, "loss").axes[0].get_xlabel() == "timesteps_total"


def test_a_trial_without_the_chosen_column_is_named(tmp_path, warned):
    log(tmp_path / "a", [{"hours": 1.5}, {"x": 1}])
    log(tmp_path / "b", [{"hour": 1}])
    assert list(read_results(tmp_path, step_key="hours")["step"]) == [1.5, 1.5]
    assert "b (it has no numbers under 'hours' to use as steps. Did you mean 'hour'?)" in warned()[-1]


def test_wall_time(tmp_path, warned):
    started = time.time()
    log(tmp_path / "by_events", iterations(1, 2))
    log(tmp_path / "by_ray", iterations(1, timestamp=1700000000), loggers=[CSVLogger])
    with SummaryWriter(tmp_path / "by_writer") as writer:
        writer.add_scalar("loss", 1, 1, walltime=12.5)
    log(tmp_path / "none", iterations(1), loggers=[JsonLogger])
    frame = read_results(tmp_path, include="loss", wall_time=True)
    assert list(frame) == ["trial", "step", "wall_time", "loss"]
    assert started <= frame["wall_time"][0] <= frame["wall_time"][1] <= time.time()
    assert rows(frame, "wall_time")[2:] == [[1700000000], [12.5], [None]]
    (warning,) = warned()
    assert "such as none, have rows whose time was not logged" in warning


def test_a_trial_that_runs_out_of_memory_is_named(tmp_path, monkeypatch, caplog):
    for name in "abc":
        log(tmp_path / name, [{name: 1}])
    too_large, real_open = [str(tmp_path / name / "result.json") for name in "bc"], open
    monkeypatch.setattr(
        "builtins.open", lambda path, *a, **k: bytes(2**62) if path in too_large else real_open(path, *a, **k)
    )
    caplog.set_level(logging.INFO, "tune_loggers")
    frame = read_results(tmp_path)
    assert (list(frame["trial"]), frame.attrs["unreadable"]) == (["a"], {"b": "MemoryError", "c": "MemoryError"})
    assert caplog.messages[-1] == "Left out 2 of 3 runs as unreadable: b, c (MemoryError)."
    assert "no results" not in caplog.text
    with pytest.raises(ValueError, match="b, c"):
        read_results(tmp_path, strict=True)


def test_unreadable_is_told_from_empty(tmp_path):
    log(tmp_path / "good", iterations(1))
    log(tmp_path / "empty", [])
    (log(tmp_path / "deleted", iterations(1), loggers=[JsonLogger]) / "result.json").unlink()
    write(tmp_path / "events" / "events.out.tfevents.1", "not events at all")
    write(tmp_path / "ambiguous" / "progress.csv", "a;b\n1.234;2\n")
    write(tmp_path / "just_begun" / "result.json", '{"a')
    assert set(read_results(tmp_path).attrs["unreadable"]) == {"deleted", "events", "ambiguous"}


@pytest.mark.parametrize("path", ["/no such/runs", "/runs?x=a b&secret_key=hunter2", ":bad port/a b"])
@pytest.mark.slow
def test_no_message_shows_a_secret(path, s3, caplog):
    bucket = s3.new_bucket()
    place, _, query = path.partition("?")
    uri = s3.uri(f"key:hunter2@{bucket}{place}") + f"&{query}" * bool(query)
    with pytest.raises((OSError, ValueError)) as raised:
        read_results(uri)
    assert "hunter2" not in f"{raised.getrepr(style='native')}{caplog.text}"


def test_a_file_system_can_be_given(tmp_path):
    from fsspec.implementations.local import LocalFileSystem

    expected = read_results(log(tmp_path / "sweep" / "t", iterations(1, 2), {"lr": 1}).parent)
    below = fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    for path, filesystem in [("sweep", below), (tmp_path / "sweep", LocalFileSystem())]:
        pd.testing.assert_frame_equal(read_results(path, filesystem=filesystem), expected)


def test_a_space_after_each_comma(tmp_path, warned):
    frame = read_results(write(tmp_path / "metrics.csv", LIGHTNING.replace(",", ", ")))
    assert rows(frame, "step", "val_loss") == [[49, None], [49, 0.75], [99, None]]
    assert not warned()
