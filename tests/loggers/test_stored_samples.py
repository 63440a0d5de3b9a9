"""What release 3a27815 stored opens whole, and can be continued. The samples are never to be regenerated."""

import pickle
import shutil

import numpy as np
import pytest
from support import files
from support.logs import iterations, log

import tune_loggers
from tune_loggers import TensorReader, read_results, read_trials

PICKLES = files.DATA / "pickles_v2"
FORMATS = {"progress.csv": "progress.csv", "result.json": "result.json", "events": "*tfevents*"}


def sample(name, tmp_path):
    return shutil.copytree(files.DATA / name, tmp_path / "sample")


def unpickled(name):
    return pickle.loads((PICKLES / f"{name}.pkl").read_bytes())


@pytest.mark.parametrize("kept", ["all", *FORMATS])
def test_a_run_with_a_restart_reads_from_each_format(kept, tmp_path):
    run = sample("record_v1/run", tmp_path)
    for name in [] if kept == "all" else FORMATS.keys() - {kept}:
        for path in run.glob(FORMATS[name]):
            path.unlink()
    frame = read_results(run)
    assert list(frame["step"]) == [10, 20, 30, 40, 50]
    assert list(frame["loss"]) == [1.125, 2.25, 3.125, 4.25, 5.375]
    assert list(frame["config/lr"]) == [0.5, 0.5, 0.5, 0.25, 0.25]
    assert list(frame["eval/acc"].dropna()) == [0.5]
    assert kept == "events" or list(frame["note"]) == ["12"] * 5
    assert list(read_results(run, all_rows=True)["loss"]) == [1.125, 2.25, 3.375, 3.125, 4.25, 5.375]
    assert [(row.status, list(row.tags)) for row in read_trials(run).itertuples()] == [("finished", ["a"])]


def test_that_run_continues(tmp_path, warned):
    results = [{**result, "timesteps_total": 10 * result["training_iteration"]} for result in iterations(5, 6)]
    frame = read_results(log(sample("record_v1/run", tmp_path), results, {"lr": 0.25}))
    assert list(frame["step"]) == [10, 20, 30, 40, 50, 60]
    assert list(frame["loss"]) == [1.125, 2.25, 3.125, 4.25, 5, 6]
    assert not warned()


def test_a_sweep_with_a_retry(tmp_path):
    sweep = sample("record_v1/sweep", tmp_path)
    frame, trials = read_results(sweep), read_trials(sweep).sort_values("trial")
    assert list(frame["loss"]) == [lr / step for lr in (1, 2) for step in (1, 2, 3, 4)]
    assert list(frame["config/lr"]) == [1] * 4 + [2] * 4
    assert list(read_results(sweep, all_rows=True)["step"]) == [1, 2, 3, 4, 1, 2, 3, 3, 4]
    assert list(trials["status"]) == ["finished"] * 2
    assert list(trials["error"].dropna()) == ["RuntimeError: planned failure"]


def test_arrays_in_files(tmp_path):
    run = sample("tensors_v2", tmp_path)
    noise = np.random.RandomState(0).randint(0, 256, 1100).astype("u1")
    expected = [np.zeros((40, 40), "f4"), noise, np.ones((40, 40), "f4"), np.arange(1100)]
    references = [reference for row in files.json_rows(run) for reference in row.values()]
    for reference, array in zip(references, expected, strict=True):
        loaded = TensorReader(run).load(reference)
        assert loaded.dtype == array.dtype
        np.testing.assert_array_equal(loaded, array)


def test_a_pickled_creator_and_a_pickled_logger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for logger in (unpickled("creator")({}), unpickled("logger")):
        with logger:
            logger.on_result({"a": 1, "b": 2})
        assert (files.csv_rows(logger.logdir), files.json_rows(logger.logdir)) == ([{"a": "1"}], [{"a": 1, "b": 2}])
        assert files.scalars(logger.logdir) == {"a": [(1, 1)]}


@pytest.mark.slow
def test_a_pickled_train_callback():
    assert isinstance(unpickled("train_callback"), tune_loggers.TrainLoggerCallback)
