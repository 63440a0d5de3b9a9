"""The factory, the options and UnifiedLogger."""

import os
import pickle
import re
from functools import partial
from pathlib import Path

import pytest
from support import files

import tune_loggers
from tune_loggers import CSVLogger, Logger, TF2Logger, UnifiedLogger, tf2_logger_creator_factory


def test_each_call_makes_a_fresh_directory(tmp_path):
    creator = pickle.loads(pickle.dumps(tf2_logger_creator_factory("cartpole", tmp_path, prefix="p")))
    first, second = creator({"lr": 1}), creator({"lr": 2})
    first.on_result({"x": 1})
    assert first.logdir != second.logdir
    assert re.fullmatch(rf"{tmp_path}/cartpole_\d{{4}}-\d\d-\d\d_.*", first.logdir)
    assert [type(child) for child in first.loggers] == list(tune_loggers.LOGGERS) == [CSVLogger, TF2Logger]
    assert list(files.scalars(first.logdir)) == ["p/x"]


def test_not_unique_continues(tmp_path):
    creator = tf2_logger_creator_factory("run", tmp_path, unique=False)
    for value in (1, 2):
        with creator({}) as logger:
            logger.on_result({"x": value})
    assert logger.logdir == str(tmp_path / "run")
    assert files.scalars(logger.logdir) == {"x": [(1, 1), (2, 2)]}


def test_home_and_relative_directories(home, tmp_path, monkeypatch):
    assert Path(tf2_logger_creator_factory("a")({}).logdir).parent == home / "ray_results"
    assert Path(tf2_logger_creator_factory("a", "~/x")({}).logdir).parent == home / "x"
    monkeypatch.chdir(tmp_path)
    creator = tf2_logger_creator_factory("a", "runs")
    monkeypatch.chdir(home)
    assert Path(creator({}).logdir).parent == tmp_path / "runs"


@pytest.mark.parametrize("unique", [True, False])
@pytest.mark.parametrize("identifier", ["ALE/Pong-v5", "../x", "..", "/etc", "a\\b:c\0", "é" * 300, "my.tfevents"])
def test_identifiers_stay_inside(identifier, unique, tmp_path):
    logdir = Path(tf2_logger_creator_factory(identifier, tmp_path, unique=unique)({}).logdir)
    assert logdir.resolve().parent == tmp_path.resolve()
    assert "tfevents" not in logdir.name


@pytest.mark.parametrize("uri", ["s3://key:secret@bucket/x", "gs://b", "file:///x", Path("s3://bucket/x")])
def test_a_uri_is_refused_where_only_a_local_directory_will_do(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for make in (lambda: tf2_logger_creator_factory("a", Path(uri)), lambda: TF2Logger({}, uri)):
        with pytest.raises(ValueError, match="storage_path") as refusal:
            make()
        assert "secret" not in str(refusal.value)
    assert os.listdir() == []


def test_an_unwritable_directory_raises_at_once(tmp_path):
    (tmp_path / "file").touch()
    for make in (lambda path: tf2_logger_creator_factory("a", path), lambda path: CSVLogger({}, path)):
        with pytest.raises(OSError, match="Cannot write logs"):
            make(tmp_path / "file" / "run")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefx": "a"}, "Did you mean 'prefix'"),
        ({"backend": "torch"}, "'native' or 'tensorflow'"),
        ({"strict": "no"}, "must be a bool"),
        ({"include": [1]}, "glob"),
        ({"step_key": ""}, "empty"),
    ],
)
def test_a_bad_option_raises_where_it_is_given(options, message, tmp_path):
    makers = [
        lambda: tf2_logger_creator_factory("a", tmp_path / "x", **options),
        lambda: UnifiedLogger({}, tmp_path / "x", **options),
        lambda: tune_loggers.logger_callbacks(**options),
    ]
    for make in makers:
        with pytest.raises((TypeError, ValueError), match=message):
            make()
    assert not (tmp_path / "x").exists()


def test_strict_raises_where_the_default_warns(tmp_path):
    with UnifiedLogger({}, tmp_path, strict=True) as logger, pytest.raises(ValueError, match="a/b"):
        logger.on_result({"a/b": 1, "a": {"b": 2}})


def test_a_missing_step_key_is_reported(tmp_path, warned):
    TF2Logger({}, tmp_path, step_key="epohc").on_result({"epoch": 1})
    assert "epohc" in warned()[0]


def test_tags_are_written_as_text(tmp_path):
    logger = tf2_logger_creator_factory("a", tmp_path, tags=["baseline", "v2"])({})
    assert files.values(logger.logdir, "text") == {"tags": [(0, b"- baseline\n- v2")]}
    assert files.record(logger.logdir, "opened")[0]["tags"] == ["baseline", "v2"]


class Own:
    def __init__(self, config, logdir, trial):
        self.seen = [(config, logdir, trial)]

    def on_result(self, result):
        self.seen.append(result)


class Broken(Logger):
    def on_result(self, result=None):
        raise RuntimeError("broken")

    flush = close = update_config = on_result


class Stillborn(Logger):
    def _init(self):
        raise RuntimeError("no start")


class Doubling(CSVLogger):
    def __init__(self, config, logdir, trial=None):
        super().__init__(config, logdir, trial)

    def on_result(self, result):
        super().on_result({"x": 2 * result["x"], "excluded": 1})


def test_users_loggers_and_their_failures(tmp_path, warned):
    with UnifiedLogger(
        {"a": 1}, tmp_path, "trial", [Stillborn, Broken, Own, Doubling, TF2Logger], prefix="p", exclude="ex*"
    ) as logger:
        for value in (1, 2):
            logger.on_result({"x": value})
        logger.update_config({"a": 2})
    assert logger.loggers[1].seen == [({"a": 1}, str(tmp_path), "trial"), {"x": 1}, {"x": 2}]
    assert files.csv_rows(tmp_path) == [{"x": "2"}, {"x": "4"}]
    assert files.scalars(tmp_path) == {"p/x": [(1, 1), (2, 2)]}
    assert files.params(tmp_path) == {"a": 2}
    assert [message.split()[0] for message in warned()] == ["Stillborn", "Broken.on_result"]


@pytest.mark.slow
@pytest.mark.any_version
def test_the_default_path_is_light_and_leaves_global_state_alone(tmp_path):
    code = """
        import logging, os, random, sys, threading
        def state():
            return dict(os.environ), random.getstate(), list(logging.root.handlers), threading.active_count()
        before = state()
        import tune_loggers
        with tune_loggers.tf2_logger_creator_factory("a", sys.argv[1])({"lr": 1}) as logger:
            logger.on_result({"x": 1.0, "text": "a"})
            assert "numpy" not in sys.modules
            logger.on_result({"list": [1, 2]})
        assert not {"ray", "pandas"} & set(sys.modules)
        assert state() == before
        tune_loggers.logger_callbacks()
        assert not {"tensorflow", "torch", "tensorboardX"} & set(sys.modules)
    """
    files.run_python(code, tmp_path)


def test_hparams_columns_keep_one_type_across_identifiers(tmp_path):
    loggers = [
        tf2_logger_creator_factory(name, tmp_path)({"batch": batch}) for name, batch in [("b", 4), ("a", "auto")]
    ]
    assert [files.hparams(logger.logdir) for logger in loggers] == [{"batch": 4}, {"batch (text)": "auto"}]


def test_a_unified_logger_inside_another_passes_on_each_call_and_a_warning_comes_once(tmp_path, warned):
    calls = []

    class Noting(tune_loggers.Logger):
        def on_open(self, run):
            self.run = run

        def on_row(self, row):
            calls.append(row.get("n"))
            self.run.warn("mind this")

        def flush(self):
            calls.append("flush")

        def close(self):
            calls.append("close")

    inner = partial(tune_loggers.UnifiedLogger, loggers=[Noting])
    with tune_loggers.UnifiedLogger({}, tmp_path, loggers=[inner]) as logger:
        logger.on_result({"n": 1})
        logger.flush()
        logger.on_result({"n": 2})
    assert (calls, warned()) == ([1, "flush", 2, "close"], ["mind this"])


def test_a_config_that_changes_with_every_result_reads_back_from_the_json(tmp_path):
    with tune_loggers.UnifiedLogger(
        {"lr": 0}, tmp_path, loggers=[tune_loggers.CSVLogger, tune_loggers.JsonLogger]
    ) as logger:
        for n in range(30):
            logger.on_result({"n": n, "config": {"lr": n}})
    assert len(files.record(tmp_path, "config")) == 20
    assert list(tune_loggers.read_results(tmp_path)["config/lr"]) == list(range(30))
