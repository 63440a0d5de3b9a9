"""Ray Train v2, in real two-worker runs."""

import os
import tempfile
from pathlib import Path

import pytest
from support import files

from tune_loggers import read_results, tf2_logger_creator_factory

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("local_ray")]


def fit(tmp_path, epochs, **options):
    from ray import train
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    from tune_loggers import TrainLoggerCallback

    def loop(config):
        rank, start = train.get_context().get_world_rank(), 0
        if checkpoint := train.get_checkpoint():
            start = int(Path(checkpoint.path, "epoch").read_text())
        for epoch in range(start + 1, config["epochs"] + 1):
            if epoch == 4 and rank == 1 and not os.path.exists(config["marker"]):
                Path(config["marker"]).touch()
                raise RuntimeError("planned failure")
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "epoch").write_text(str(epoch))
                saved = train.Checkpoint.from_directory(folder) if epoch % 2 == 0 and rank == 0 else None
                train.report({"epoch": epoch, "by": {"rank": rank}, "who": f"r{rank}"}, checkpoint=saved)

    creator = tf2_logger_creator_factory("logs", tmp_path, unique=False, exclude="checkpoint_dir_name")
    DataParallelTrainer(
        loop,
        train_loop_config={"epochs": epochs, "marker": str(tmp_path / "marker")},
        scaling_config=train.ScalingConfig(num_workers=2),
        run_config=train.RunConfig(
            name="run",
            storage_path=str(tmp_path),
            callbacks=[TrainLoggerCallback(creator, **options)],
            failure_config=train.FailureConfig(max_failures=1),
        ),
    ).fit()
    return tmp_path / "logs"


def test_steps_stay_right_across_a_failure_and_a_second_fit(tmp_path):
    logdir = fit(tmp_path, 5)
    frame = read_results(logdir)
    assert list(frame["step"]) == list(frame["epoch"]) == [1, 2, 3, 4, 5]
    assert set(frame["by/rank"]) == {0}
    assert files.params(logdir)["epochs"] == 5

    fit(tmp_path, 6, average=True)
    rows = files.csv_rows(logdir)
    assert all(row["training_iteration"] == row["epoch"] for row in rows)
    assert all(step == epoch for step, epoch in files.scalars(logdir)["epoch"])
    assert [(row["epoch"], row["by/rank"], row["who"]) for row in rows[-2:]] == [("5", "0.5", "r0"), ("6", "0.5", "r0")]
