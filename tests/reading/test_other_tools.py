"""Other tools' logs, the choice of the x axis, and trials that cannot be read."""

import json
import logging
import time

import pandas as pd
import pytest
from pyarrow import fs
from support.logs import ALL, iterations, log, without_record

from tune_loggers import CSVLogger, JsonLogger, SummaryWriter, TF2Logger, plot_results, read_results, read_trials

LIGHTNING = "epoch,step,train_loss,val_loss\n0,49,0.5,\n0,49,,0.75\n1,99,0.25,\n"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def rows(frame, *names):
    return [[None if pd.isna(cell) else cell for cell in row] for row in frame[list(names)].to_numpy().tolist()]


@pytest.mark.parametrize("key", ["time/total_timesteps", "step", "_step", "global_step", "epoch", "Step"])
def test_other_tools_step_keys(key, tmp_path, warned):
    write(tmp_path / "csv" / "progress.csv", f"reward,{key}\r\n1.5,2048\r\n2.5,4096\r\n3.5,6144\r\n")
    write(
        tmp_path / "json" / "result.json", "".join(f'{{"{key}": {n * 2048}.0, "reward": {n}.5}}\n' for n in (1, 2, 3))
    )
    frame = read_results(tmp_path, include="reward")
    assert rows(frame, "step", "reward") == [[2048, 1.5], [4096, 2.5], [6144, 3.5]] * 2
    assert frame["step"].dtype == "int64"
    assert not warned()


def test_rays_keys_come_first_and_the_first_releases_logs_keep_their_steps(tmp_path):
    write(tmp_path / "a" / "progress.csv", "step,training_iteration\n50,1\n60,2\n")
    without_record(log(tmp_path / "c", [{"step": 50}, {"step": 60}]))
    assert rows(read_results(tmp_path), "step", "step (2)") == [[1, 50], [2, 60]] * 2
    assert list(read_results(tmp_path, step_key="step")["step"]) == [50, 60] * 2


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


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize("inner", ["metrics.csv", "events"])
def test_lightning_inside_a_trial_is_that_trial(inner, has_record, tmp_path, caplog):
    trial = log(tmp_path / "t", iterations(1), {"seed": 3})
    inside = (trial if has_record else without_record(trial)) / "lightning_logs" / "version_0"
    write(inside / "hparams.yaml", "lr: 2\n")
    if inner == "events":
        with SummaryWriter(inside) as writer:
            writer.add_scalar("val_loss", 0.75, 49)
    else:
        write(inside / inner, LIGHTNING)
    write(tmp_path / "t" / "metrics.csv", "other\n1\n")
    caplog.set_level(logging.INFO, "tune_loggers")
    assert "other" not in read_results(tmp_path)
    assert list(read_trials(tmp_path)["trial"]) == ["t"]
    assert "Passed over t/lightning_logs/version_0" in caplog.text
    assert [0.75, 2] in rows(read_results(inside), "val_loss", "config/lr")


ULTRALYTICS = "".join(
    f"{a:>23},{b:>23},{c:>23}\n" for a, b, c in [("epoch", "loss", "l" * 30), (4, 0.5, 1), (5, 0.25, 1)]
)
TRAINER_STATE = {"global_step": 5, "log_history": [{"epoch": 0.5, "loss": 0.5, "step": 4}, {"loss": 0.25, "step": 5}]}
CURVE, LR = "step,loss\n4,0.5\n5,0.25", "lr: 3e-05\n"


@pytest.mark.parametrize(
    "texts",
    [
        {"results.csv": ULTRALYTICS, "args.yaml": LR, "labels.csv": "a\n1\n"},
        {"metrics.csv": CURVE, "hparams.yaml": "{}\n", "config.yaml": LR},
        {"train_log.csv": CURVE, ".hydra/config.yaml": LR, ".hydra/hydra.yaml": "hydra: {}\n"},
        {"progress.csv": CURVE, "0.monitor.csv": "r,l,t\n1,1,1\n", "config.yml": LR},
        {"log.jsonl": '{"_step": 4, "loss": 0.5}\n{"_step": 5, "loss": 0.25}', "config.json": '{"lr": 3e-05}'},
        {
            "checkpoint-4/trainer_state.json": json.dumps({"log_history": TRAINER_STATE["log_history"][:1]}),
            "checkpoint-10/trainer_state.json": json.dumps(TRAINER_STATE, indent=2),
            "config.yaml": LR,
        },
        {"trainer_state.json": json.dumps(TRAINER_STATE), "checkpoint-4/trainer_state.json": "{", "args.yaml": LR},
    ],
    ids=lambda texts: next(iter(texts)),
)
def test_a_log_beside_a_config_is_a_trial(texts, tmp_path, warned):
    for name, text in texts.items():
        write(tmp_path / "run" / name, text)
    below = fs.SubTreeFileSystem(str(tmp_path.parent), fs.LocalFileSystem())
    for frame in (
        read_results(tmp_path),
        read_results(tmp_path / "run"),
        read_results(tmp_path.name, filesystem=below),
    ):
        assert rows(frame, "trial", "step", "loss", "config/lr") == [["run", 4, 0.5, 3e-5], ["run", 5, 0.25, 3e-5]]
    assert not warned()


@pytest.mark.parametrize(
    "text",
    [
        '#{"t_start": 1.5, "env_id": "A"}\nr,l,t\r\n9.0,9,0.1\r\n#{"t_start": 2.5, "env_id": "A"}\n12.0,12,0.2\r\n',
        '#{"t_start": 1.5, "env_id": "A", "x": 1}\n9.0,9,0.1\r\n12.0,12,0.2\r\n',
        "9.0,9,0.1\r\n12.0,12,0.2\r\n",
    ],
)
def test_a_monitor_file_has_a_row_for_each_episode(text, tmp_path, warned):
    for path in (write(tmp_path / "0.monitor.csv", text), tmp_path):
        assert rows(read_results(path), "step", "r", "l", "t") == [[1, 9, 9, 0.1], [2, 12, 12, 0.2]]
    assert all("only row numbers" in warning for warning in warned())
    write(tmp_path / "eval.monitor.csv", text)
    with pytest.raises(ValueError, match=r"any of 0\.monitor\.csv, eval\.monitor\.csv may be its log"):
        read_results(tmp_path)
    assert "may be its log" in read_trials(tmp_path)["error"][0]


@pytest.mark.parametrize(
    ("text", "what"),
    [
        (",number,value,datetime_start,params_x,state\n0,0,0.5,2024-01-01,1,COMPLETE\n", "Optuna's table of trials"),
        ("1700000000000 0.5 0\n1700000000100 0.25 1\n", "MLflow's metric files"),
        ("trial,step,loss\na,1,0.5\nb,1,0.25\n", "an export of several trials"),
        ('{\n  "lr": 0.1\n}\n', "one JSON document, such as a config"),
        ("1,0.5\n2,0.25\n", "no header"),
    ],
)
def test_a_file_that_is_no_curve_is_named_for_what_it_is(text, what, tmp_path):
    with pytest.raises(ValueError, match=what):
        read_results(write(tmp_path / "file", text), include="loss")


def test_a_config_is_no_log(tmp_path):
    with pytest.raises(ValueError, match="seems to be a config"):
        read_results(write(tmp_path / "args.yaml", LR))


def test_a_column_that_could_be_the_step_is_named(tmp_path, warned):
    for name in "ab":
        log(tmp_path / name, [{"_step": 10, "loss": 1}, {"_step": 20, "loss": 0}])
    assert list(read_results(tmp_path, include="loss")["step"]) == [1, 2] * 2
    (warning,) = warned()
    assert "--x _step" in warning


@pytest.mark.parametrize("spell", [json.dumps, dict])
@pytest.mark.parametrize("key", ["logdir", "relative_logdir"])
def test_the_state_of_rays_before_2_5(key, spell, tmp_path):
    states = []
    for name, status in [("a", "TERMINATED"), ("b", "ERROR")]:
        write(tmp_path / name / "result.json", '{"training_iteration": 1, "loss": 0.5}\n')
        where = {key: f"/home/someone/exp/{name}" if key == "logdir" else name}
        states.append({"trial_id": f"id_{name}", "status": status, "last_result": {"training_iteration": 1}, **where})
    traceback = 'Traceback (most recent call last):\n  File "a.py", line 1, in f\nValueError: no\n'
    write(tmp_path / "b" / "error.txt", f"Failure # 1 (occurred at 2021-01-01_00-00-00)\n{traceback}")
    write(tmp_path / "experiment_state-2021.json", json.dumps({"checkpoints": list(map(spell, states))}))
    assert rows(read_trials(tmp_path), "status", "error") == [["finished", None], ["failed", "ValueError: no"]]


def test_what_macos_adds_to_a_zip_is_no_trial(tmp_path, warned):
    for path in list(log(tmp_path / "t", iterations(1), loggers=[TF2Logger]).iterdir()):
        write(tmp_path / "__MACOSX" / "t" / f"._{path.name}", "\0\5\26\7")
        write(tmp_path / "t" / f"._{path.name}", "\0\5\26\7")
    assert list(read_trials(tmp_path, strict=True)["trial"]) == ["t"]
    assert not warned()


def test_no_trial_vanishes(tmp_path):
    log(tmp_path / "good", iterations(1))
    (tmp_path / "link").symlink_to(tmp_path / "gone")
    (tmp_path / "linked_log").mkdir()
    (tmp_path / "linked_log" / "result.json").symlink_to(tmp_path / "gone")
    write(tmp_path / "only_config" / "params.json", '{"lr": 1}')
    write(tmp_path / "good" / "model" / "params.json", '{"layers": 1}')
    assert read_results(tmp_path).attrs["unreadable"] == {
        "link": "it is a link that leads nowhere",
        "linked_log": "result.json: it is a link that leads nowhere",
        "only_config": "it has params.json, but no log",
    }
    assert sorted(read_trials(tmp_path)["trial"]) == ["good", "link", "linked_log", "only_config"]


@pytest.mark.parametrize("recorded", [0, 1, 5])
@pytest.mark.parametrize("is_closed", [True, False])
@pytest.mark.parametrize("logger", ALL)
@pytest.mark.parametrize("recorded_logger", ALL)
def test_a_stale_record_costs_no_result(recorded_logger, logger, is_closed, recorded, tmp_path):
    old = log(tmp_path / "old", iterations(*range(1, recorded + 1)), loggers=[recorded_logger]) / "run.jsonl"
    lines = old.read_text().splitlines(keepends=True)
    write(
        log(tmp_path / "t", iterations(1, 2, 3), loggers=[logger]) / old.name,
        "".join(lines[: None if is_closed else -1]),
    )
    assert list(read_results(tmp_path / "t")["loss"]) == [1, 2, 3]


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
