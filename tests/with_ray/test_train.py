"""Ray Train v2, in real runs. They also watch everything that ``integrations/train_private.py`` relies on."""

import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import pytest
from support import examples, files
from support.logs import iterations, log, without_record

from tune_loggers import LOGGERS, Logger, describe_trial, read_results, tf2_logger_creator_factory

pytestmark = [pytest.mark.slow, pytest.mark.full, pytest.mark.usefixtures("local_ray")]


def fit(storage, callback, epochs, workers=1, validates=False, retries=1, **config):
    """Checkpoints come at even epochs. With a ``marker``, epoch 4 fails once."""
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    def loop(config):
        rank, start = train.get_context().get_world_rank(), 0
        if checkpoint := train.get_checkpoint():
            with checkpoint.as_directory() as folder:
                start = int(Path(folder, "epoch").read_text())
        for epoch in range(start + 1, config["epochs"] + 1):
            if epoch == 4 and rank == workers - 1 and not os.path.exists(config.get("marker", ".")):
                Path(config["marker"]).touch()
                raise RuntimeError("planned failure")
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                saved = train.Checkpoint.from_directory(folder) if epoch % 2 == 0 and rank == 0 else None
                metrics = {"epoch": epoch, "by": {"rank": rank}, "who": f"r{rank}"}
                train.report(metrics, checkpoint=saved, validation=validates and saved is not None)

    path, filesystem = storage if isinstance(storage, tuple) else (str(storage), None)
    return DataParallelTrainer(
        loop,
        train_loop_config={"epochs": epochs, **config},
        scaling_config=train.ScalingConfig(num_workers=workers),
        validation_config=train.ValidationConfig(fn=lambda checkpoint: {"val_acc": 0.75}) if validates else None,
        run_config=train.RunConfig(
            name="run",
            storage_path=path,
            storage_filesystem=filesystem,
            callbacks=[callback],
            failure_config=train.FailureConfig(max_failures=retries),
        ),
    ).fit()


@pytest.fixture
def creator(tmp_path):
    class WritesWhenClosed(Logger):
        def on_result(self, result):
            pass

        def close(self):
            Path(self.logdir, "closed").touch()

    loggers = [*LOGGERS, examples.SqliteLogger, WritesWhenClosed]
    return tf2_logger_creator_factory("logs", tmp_path, unique=False, loggers=loggers)


@pytest.fixture
def callback(creator):
    from tune_loggers import TrainLoggerCallback

    return lambda **options: TrainLoggerCallback(creator, **options)


def test_steps_stay_right_across_a_failure_a_second_fit_and_fresh_storage(callback, tmp_path):
    logdir = tmp_path / "logs"
    fit(tmp_path, callback(metric="epoch", mode="max"), 5, workers=2, marker=str(tmp_path / "marker"))
    described = describe_trial(logdir)
    assert (described["metric"], described["best"]) == ("epoch", 5)
    assert described["origin"]["command"][0] == sys.orig_argv[0]  # It is the driver's, and not the controller's.
    assert "default_worker" not in str(described["origin"]["command"])
    frame = read_results(logdir)
    assert list(frame["step"]) == list(frame["epoch"]) == [1, 2, 3, 4, 5]
    assert set(frame["by/rank"]) == {0}
    assert files.params(logdir)["epochs"] == 5
    (restart,) = files.record(logdir, "restarted")
    assert restart["error"] == {"type": "RuntimeError", "message": "planned failure"}
    assert (logdir / restart["checkpoint"] / "epoch").read_text() == "2"
    assert (logdir / "closed").exists()
    assert files.record(logdir, "ended")[-1]["status"] == "finished"
    assert examples.curve(logdir, "epoch") == [(n, n) for n in range(1, 6)]
    assert examples.notes(logdir, "status") == ['"finished"']

    fit(tmp_path, callback(average=True), 6, workers=2)
    rows = files.csv_rows(logdir)
    assert [(row["epoch"], row["by/rank"], row["who"]) for row in rows[-2:]] == [("5", "0.5", "r0"), ("6", "0.5", "r0")]
    assert list(read_results(logdir)["step"]) == [1, 2, 3, 4, 5, 6]

    fit(tmp_path / "fresh", callback(), 3)
    assert [row["training_iteration"] for row in files.csv_rows(logdir)[-3:]] == ["1", "2", "3"]
    assert all(step == epoch for step, epoch in files.scalars(logdir)["epoch"])


def test_validation_metrics_beside_the_run_in_a_bucket(s3, tmp_path):
    from tune_loggers import TrainLoggerCallback

    bucket = s3.new_bucket()
    fit((bucket, s3.filesystem), TrainLoggerCallback(metric="val_acc", mode="max", origin=False), 5, validates=True)
    logdir = s3.download(bucket, tmp_path) / "run"
    assert (describe_trial(logdir)["best"], describe_trial(logdir)["origin"]["host"]) == (0.75, None)
    assert sorted(files.scalars(logdir)["val_acc"]) == [(2, 0.75), (4, 0.75)]
    frame = read_results(logdir)
    assert sorted(frame.dropna(subset="val_acc")["step"]) == [2, 4]
    assert list(frame.dropna(subset="epoch")["step"]) == [1, 2, 3, 4, 5]
    assert [(logdir / entry["path"] / "epoch").read_text() for entry in files.record(logdir, "checkpoint")] == [
        "2",
        "4",
    ]


def test_a_failed_run_and_the_count_that_the_first_release_left(callback, tmp_path):
    from ray.train import TrainingFailedError

    logdir = tmp_path / "logs"
    with pytest.raises(TrainingFailedError):
        fit(tmp_path, callback(), 5, retries=0, marker=str(tmp_path / "marker"))
    ended = files.record(logdir, "ended")[-1]
    assert (ended["status"], ended["error"]["message"]) == ("failed", "planned failure")

    without_record(log(logdir, iterations(11, 12)))
    (logdir / "train_checkpoints.json").write_text(json.dumps({"run": 12}))
    fit(tmp_path, callback(), 3)
    assert files.csv_rows(logdir)[-1]["training_iteration"] == "13"


def test_a_restart_without_an_exception_rewinds(creator, tmp_path):
    """The controller is made to restart its workers as it does for a resize or a health check."""
    from tune_loggers import TrainLoggerCallback

    class Resizing(TrainLoggerCallback):
        def after_report(self, run_context, metrics, checkpoint):
            super().after_report(run_context, metrics, checkpoint)
            if metrics[0]["epoch"] == 3 and not (tmp_path / "resized").exists():
                from ray.train.v2._internal.execution.scaling_policy import ResizeDecision

                (tmp_path / "resized").touch()
                callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
                policy = next(caller._scaling_policy for caller in callers if hasattr(caller, "_scaling_policy"))
                decisions = [ResizeDecision(num_workers=1, resources_per_worker={"CPU": 1})]
                usual = policy.make_decision_for_running_worker_group
                policy.make_decision_for_running_worker_group = lambda *args, **kwargs: (
                    decisions.pop() if decisions else usual(*args, **kwargs)
                )

    fit(tmp_path, Resizing(creator), 5)
    assert [row["epoch"] for row in files.csv_rows(tmp_path / "logs")] == list("123345")
    assert list(read_results(tmp_path / "logs")["step"]) == [1, 2, 3, 4, 5]
