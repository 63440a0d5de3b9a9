"""The run record: what it says, and that every format reads back alike through it."""

import functools
import json
import math
import pickle
import shutil
import signal
import sys
from collections import OrderedDict
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import examples, files
from support.logs import ALL, iterations, log, without_record

import tune_loggers
from tune_loggers import LOGGERS, CSVLogger, JsonLogger, Logger, TF2Logger, UnifiedLogger, read_results

every_format = pytest.mark.parametrize("logger", ALL)


def test_the_life_of_a_run(tmp_path):
    creator = tune_loggers.tf2_logger_creator_factory("run", tmp_path / "sweep", unique=False, tags="a", exclude="x")
    with pytest.raises(ValueError, match="too big"), creator({"lr": 1}) as logger:  # noqa: PT012
        for result in iterations(1, 2, 3):
            logger.on_result(result)
        raise ValueError("too big")
    with pytest.raises(KeyboardInterrupt), creator({"lr": 1}) as logger:  # noqa: PT012
        logger.on_result(iterations(3)[0])
        raise KeyboardInterrupt
    for results in (iterations(4), iterations(5, done=True)):
        log(logger.logdir, results, {"lr": 1}, LOGGERS)
    first_line = (tmp_path / "sweep/run/run.jsonl").read_text().partition("\n")[0]
    assert json.loads(first_line) == {"format": "tune_loggers.run", "version": 1}
    first, second, *_ = files.record(logger.logdir, "opened")
    assert (first["sweep"], first["tags"], first["files"]["progress.csv"]["exclude"]) == ("sweep", ["a"], ["x"])
    assert second["rows"] == {"result.json": 0, "progress.csv": 3, "events": 3}
    restarts = [(entry["cause"], entry["rows"]["progress.csv"]) for entry in files.record(logger.logdir, "restarted")]
    assert restarts == [("replayed", 3), ("continued", 4), ("continued", 5)]
    ends = files.record(logger.logdir, "ended")
    assert [entry["status"] for entry in ends] == ["failed", "interrupted", "unknown", "finished"]
    assert ends[0]["error"] == {"type": "ValueError", "message": "too big"}


@pytest.mark.parametrize("options", [{}, {"include": "loss"}])
def test_there_is_no_line_per_result(options, tmp_path):
    results = [
        {**result, "timesteps_total": 64 * n, "note": f"n{n}"} for n, result in enumerate(iterations(*range(500)))
    ]
    assert len((log(tmp_path, results, **options) / "run.jsonl").read_text().splitlines()) < 10


@every_format
@pytest.mark.parametrize(
    ("key", "values", "steps"),
    [
        ("num_env_steps_sampled_lifetime", [0, 0, 0, 0], [1, 2, 3, 4]),
        ("timesteps_total", [0, 100, 200], [0, 100, 200]),
        ("timesteps_total", [0, 0, 0], [0, 2, 3]),
    ],
)
def test_a_counter_that_never_moves_is_no_axis(logger, key, values, steps, tmp_path):
    log(tmp_path, [{key: value, "training_iteration": n} for n, value in enumerate(values, 1)], loggers=[logger])
    assert list(read_results(tmp_path)["step"]) == list(read_results(without_record(tmp_path))["step"]) == steps


def test_formats_may_change_between_openings(tmp_path):
    for loggers, values in [([JsonLogger], (1, 2)), (LOGGERS, (3, 4, 5)), ([TF2Logger], (6,)), (ALL, (7,))]:
        log(tmp_path, [{"x": value} for value in values], loggers=loggers)
    frame = read_results(tmp_path)
    assert list(frame["x"]) == list(frame["step"]) == [1, 2, 3, 4, 5, 6, 7]


@every_format
@pytest.mark.parametrize("options", [{}, {"include": "loss"}])
def test_a_step_key_holds_in_every_format(logger, options, tmp_path, warned):
    log(tmp_path, [{"epoch": n, "loss": 1} for n in (10, 20, 25)], loggers=[logger], step_key="epoch", **options)
    assert list(read_results(tmp_path)["step"]) == [10, 20, 25]
    assert not warned()


@pytest.mark.parametrize("escape_formulas", [True, False])
@pytest.mark.parametrize(
    "result", [{"H(y|x)": 0.5}, {"acc_id": 0.9}, {"net": "64,64"}, {"'=k": "'=x"}, {"n": "12", "flag": "True"}], ids=str
)
def test_a_csv_alone_gives_what_was_logged(result, escape_formulas, tmp_path, warned):
    for _ in range(2):
        log(tmp_path, [result], loggers=[CSVLogger], escape_formulas=escape_formulas)
    assert read_results(tmp_path).drop(columns=["trial", "step"]).to_dict("records") == [result] * 2
    assert not warned()


@pytest.mark.slow
@pytest.mark.any_version
def test_the_packages_are_recorded_if_git_answers_while_they_are_listed(tmp_path):
    code = """
        import sys, threading, time, tune_loggers
        creator, is_diffing = tune_loggers.tf2_logger_creator_factory("run", "runs", unique=False), threading.Event()
        def hold_up(event, arguments):
            if event == "subprocess.Popen" and "diff" in arguments[1]:
                is_diffing.set()
                time.sleep(0.2)
            elif event == "os.listdir" and str(arguments[0]).endswith("-packages"):
                is_diffing.wait(0.3)
        sys.addaudithook(hold_up)
        creator({}).close()
    """
    git = ["git", "-C", tmp_path, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "Test"]):
        files.run([*git, *command])
    files.run_python(code, cwd=tmp_path)
    assert "orjson" in files.record(tmp_path / "runs" / "run", "described")[-1]["origin"]["packages"]


def test_a_params_file_of_mostly_chinese_text_in_utf16(tmp_path):
    log(tmp_path, [{"x": 1}])
    (tmp_path / "params.json").write_text(json.dumps({"名": "学习率" * 200}, ensure_ascii=False), "utf-16")
    assert list(read_results(tmp_path)["config/名"]) == ["学习率" * 200]


@pytest.mark.parametrize("damage", ["missing", "torn", "stale", "garbled", "newer"])
def test_a_bad_record_costs_no_result(damage, tmp_path):
    path = log(tmp_path, iterations(1, 2)) / "run.jsonl"
    early = path.read_bytes()
    log(tmp_path, iterations(3, 4))
    whole = path.read_bytes()
    newer = whole.replace(b'"version":1', b'"version":2')
    contents = {"torn": whole[:-30], "stale": early, "garbled": b"\0\xff[1]\n{}\n" + whole[99:], "newer": newer}
    path.write_bytes(contents[damage]) if damage in contents else path.unlink()
    assert list(read_results(tmp_path)["loss"]) == [1, 2, 3, 4]
    assert list(read_results(log(tmp_path, iterations(5)))["loss"]) == [1, 2, 3, 4, 5]


def test_a_record_that_is_ahead_of_its_file(tmp_path):
    log(tmp_path, iterations(1, 2, 3) + iterations(2, 3), loggers=[JsonLogger])
    path = tmp_path / "result.json"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    assert list(read_results(log(tmp_path, iterations(3, 4, 5), loggers=[JsonLogger]))["step"]) == [1, 2, 3, 4, 5]


def test_rows_deleted_in_a_spreadsheet_do_not_hide_others(tmp_path, warned):
    log(tmp_path, iterations(1, 2, 3, 4) + iterations(3, 4, 5), loggers=[CSVLogger])
    header, _, *rest = (tmp_path / "progress.csv").read_text().splitlines(keepends=True)
    (tmp_path / "progress.csv").write_text("".join([header, *rest]))
    assert list(read_results(tmp_path)["step"]) == [2, 3, 4, 5]
    assert "does not match the rows" in warned()[0]


def test_loggers_that_were_constructed_apart_do_not_double_the_rows(tmp_path):
    for results in (iterations(1, 2, 3), iterations(3, 4)):
        loggers = [logger({}, tmp_path) for logger in ALL]
        for result in results:
            for logger in loggers:
                logger.on_result(result)
        for logger in loggers:
            logger.close()
    assert list(read_results(tmp_path)["step"]) == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_summary_writer_beside_the_text_files_adds_no_rows_but_one_before_them_does(tmp_path):
    for name in ("before", "beside"):
        with tune_loggers.SummaryWriter(tmp_path / name) as writer:
            writer.add_scalar("loss", 1, 1)
            if name == "before":
                writer.flush()
            log(tmp_path / name, iterations(2), loggers=[CSVLogger])
    assert [list(read_results(tmp_path / name)["step"]) for name in ("before", "beside")] == [[1, 2], [2]]


class Redacting(JsonLogger):
    def _init(self):
        self._run = self.run = self._file = self._options = "mine"
        self.config = {**self.config, "token": "hidden"}
        super()._init()

    def on_result(self, result):
        if result["loss"] != 2:
            super().on_result(result)


def test_subclasses_and_wrapped_classes(tmp_path):
    results = iterations(1, 2, 3, b=1) + iterations(3, b=1)
    log(tmp_path, results, {"token": "secret"}, [Redacting, functools.partial(CSVLogger)], exclude=["b"])
    assert "b" not in files.csv_rows(tmp_path)[0]
    assert list(read_results(tmp_path)["loss"]) == [1, 3]
    assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_a_logger_of_rows_is_told_everything(tmp_path):
    class Watcher(Logger):
        def on_open(self, run):
            self.calls = [run.tags]

        def on_row(self, row):
            self.calls.append((row.step, row.restart, dict(row.items()), row.get("a/b")))

        def on_status(self, status):
            self.calls.append(status)

    with tune_loggers.tf2_logger_creator_factory("a", tmp_path, loggers=[Watcher], tags="t")({}) as logger:
        logger.on_result({"a": {"b": 2}, "config": {"lr": 1}, "done": True})
    assert logger.loggers[0].calls == [["t"], (1, None, {"a/b": 2, "done": True}, 2), "finished"]


@pytest.mark.slow
def test_the_example_format(tmp_path):
    output = files.run([sys.executable, files.ROOT / "examples" / "sqlite_logger.py", tmp_path]).stdout
    assert examples.curve(output.split()[-1], "eval/loss") == [(1, 1), (2, 0.5), (3, 1 / 3)]


@pytest.mark.parametrize("change", [1, True, 1.5, None, math.nan, math.inf, [1], "1", np.ones(2), {"k": int}])
@pytest.mark.parametrize("first", [1.0, None, np.zeros(2)])
def test_a_config_that_is_changed_in_place_is_noticed(first, change, tmp_path):
    config = {"nested": {"value": first}, "kind": dict}
    with UnifiedLogger({}, tmp_path, loggers=ALL) as logger:
        for value in (first, first, change):
            config["nested"]["value"] = value
            logger.on_result({"x": 1, "config": config})
    plain = [value.tolist() if isinstance(value, np.ndarray) else value for value in (first, first, change)]
    expected = [{"k": "int"} if isinstance(value, dict) else value for value in plain]
    assert repr([row["config"]["nested"]["value"] for row in files.json_rows(tmp_path)]) == repr(expected)


@pytest.mark.parametrize(
    "change",
    [
        {"kinds": [OrderedDict, dict]},
        {"kinds": [dict, list]},
        {"kinds": [dict, tuple]},
        {"signal": signal.SIGTERM},
        {"function": iterations},
        {"function": lambda: 2},
    ],
)
def test_classes_enum_members_and_functions_in_a_config_are_told_apart(change, tmp_path):
    first = {"kinds": [dict, OrderedDict], "signal": signal.SIGINT, "function": lambda: 1}
    from_a_worker = cloudpickle.loads(cloudpickle.dumps(first))
    log(tmp_path, [{"x": 1, "config": config} for config in (first, from_a_worker, {**first, **change})], first)
    configs = [row["config"] for row in files.json_rows(tmp_path)]
    assert configs[0] == configs[1] != configs[2]
    assert [entry["rows"]["result.json"] for entry in files.record(tmp_path, "config")] == [2]


@pytest.mark.parametrize("sweep", ["retry", "pbt"])
def test_sweeps_of_the_first_release_read_and_continue(sweep, tmp_path):
    """These files are never to be regenerated."""
    shutil.copytree(files.DATA / "sweeps_v1" / sweep, tmp_path, dirs_exist_ok=True)
    before, trial = read_results(tmp_path), tmp_path / "trial_0"
    logged = [row["training_iteration"] for row in files.json_rows(trial)]
    assert logged != sorted(set(logged))  # It does go back.
    steps = list(before[before["trial"] == "trial_0"]["step"])
    assert steps == ([1, 2, 3, 4, 5, 6] if sweep == "retry" else logged)
    config, last = files.params(trial), steps[-1]
    log(trial, iterations(last, last + 1, config=config), config)
    after = read_results(trial)
    assert list(after["step"]) == [*steps, last + 1]
    pd.testing.assert_series_equal(after["config/lr"][:-1], before["config/lr"][: len(steps)])


@every_format
def test_logs_of_the_first_release_continue(logger, tmp_path):
    shutil.copytree(files.DATA / "logs_v1" / logger.__name__, tmp_path, dirs_exist_ok=True)
    frame = read_results(log(tmp_path, iterations(21, 22), {"lr": 8}, [logger, TF2Logger]))
    assert list(frame["step"]) == [1, 2, 3, 4, *range(4, 23)]
    assert list(frame["config/lr"]) == [0.5] * 4 + [2] * 17 + [8] * 2


@pytest.mark.slow
def test_a_creator_of_the_first_release(tmp_path):
    code = """
        import pickle, sys, tune_loggers
        with pickle.load(open(sys.argv[1] + "/creator.pkl", "rb"))({}) as logger:
            logger.on_result({"a": 1, "b": 2})
    """
    files.run_python(code, files.DATA / "pickles_v1", cwd=tmp_path)
    (logdir,) = (tmp_path / "runs").iterdir()
    assert (files.csv_rows(logdir), files.json_rows(logdir)) == ([{"a": "1"}], [{"a": 1, "b": 2}])


@pytest.mark.slow
def test_the_train_callback_of_the_first_release_still_averages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    callback = pickle.loads((files.DATA / "pickles_v1" / "train_callback.pkl").read_bytes())
    callback.after_report(SimpleNamespace(run_config=SimpleNamespace(name="run")), [{"a": 1}, {"a": 2}], None)
    assert list(read_results(tmp_path / "runs")["a"]) == [1.5]


# What follows keeps its own account of a run: a list of rows, from which a replay takes the repeated ones.

NUMBERS = st.integers(-99, 99) | st.integers(-99, 99).map(lambda n: n / 4)  # exact in float32
TEXTS = st.sampled_from(["a", "12", "1,5", "True", "=x", "'=x", "nan", 'é "q"\n', "n/a"])
METRICS = st.fixed_dictionaries(
    {"loss": NUMBERS},
    optional={"eval": st.fixed_dictionaries({"H(y|x)": NUMBERS}), "run_id": NUMBERS, "note": TEXTS | NUMBERS},
)
STRETCHES = st.fixed_dictionaries(
    {
        "reopens": st.booleans(),
        "closes": st.booleans(),
        "loggers": st.lists(st.sampled_from(ALL), min_size=1, unique=True),
        "back": st.integers(0, 3),
        "new_config": st.booleans(),
        "results": st.lists(st.tuples(METRICS, st.integers(0, 3)), min_size=1, max_size=4),
        "options": st.fixed_dictionaries(
            {},
            optional={
                "exclude": st.sampled_from([["training_iteration"], ["timesteps_total", "epoch", "train*"]]),
                "escape_formulas": st.booleans(),
                "legacy_scalars": st.booleans(),
            },
        ),
    }
)


@pytest.mark.slow
@given(st.sampled_from([None, "timesteps_total", "epoch"]), st.sampled_from(["", "p"]), st.lists(STRETCHES, min_size=1))
def test_whatever_was_logged_reads_back(tmp_path_factory, counter, prefix, stretches):
    logdir, logger, lr = tmp_path_factory.mktemp("run"), None, 1
    expected, line_start, iteration, totals = [], 0, 0, {0: 1}
    for stretch in stretches[:6]:
        back = min(stretch["back"], iteration)
        iteration, lr = iteration - back, lr + stretch["new_config"]
        if stretch["new_config"] and back:
            line_start = len(expected)
        expected[line_start:] = [row for row in expected[line_start:] if row["iteration"] <= iteration]
        if logger is None or stretch["reopens"]:
            if logger and stretch["closes"]:  # Otherwise it is as if killed.
                logger.close()
            options = {**stretch["options"], "prefix": prefix, "step_key": "epoch" if counter == "epoch" else None}
            logger = UnifiedLogger({"lr": lr}, logdir, loggers=stretch["loggers"], strict=False, **options)
            has_text = stretch["loggers"] != [TF2Logger]
        logger.update_config({"lr": lr})
        for count, (metrics, stride) in enumerate(stretch["results"], 1):
            iteration += 1
            totals[iteration] = totals[iteration - 1] + stride
            own = {"training_iteration": iteration, "iterations_since_restore": count}
            own |= {counter: totals[iteration]} if counter else {}
            logged = metrics if has_text else {key: value for key, value in metrics.items() if key != "note"}
            logger.on_result({**logged, **own})
            cells = {"eval/H(y|x)" if key == "eval" else key: value for key, value in logged.items()}
            cells |= {"eval/H(y|x)": logged["eval"]["H(y|x)"]} if "eval" in logged else {}
            step = totals[iteration] if counter else iteration
            expected.append({"iteration": iteration, "cells": {"step": step, **cells, "config/lr": lr}})
    wanted = ["step", "loss", "eval/H(y|x)", "run_id", "note", "config/lr"]
    rows = read_results(logdir).to_dict("records")
    found = [{key: row[key] for key in wanted if key in row and not pd.isna(row[key])} for row in rows]
    assert found == [row["cells"] for row in expected]
