import shlex
import sys
from pathlib import Path

import pytest
from support import files
from support.board import Board

from tune_loggers import Sweep, read_results

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path):
    """Runs an example, and returns the directory that it names, and its output."""

    def run(name):
        output = files.run([sys.executable, files.ROOT / "examples" / name], cwd=tmp_path).stdout
        return tmp_path / Path(output.partition("The logs are in ")[2].splitlines()[0]), output

    return run


@pytest.mark.usefixtures("no_frameworks")
@pytest.mark.any_version
def test_sweep(example):
    logs, output = example("sweep.py")
    assert len(read_results(logs)) == 12 * 40
    ranking = files.run(shlex.split(output.partition("Rank them:")[2].splitlines()[0])).stdout
    assert ranking.splitlines()[-1].startswith("lr=0.01")
    page = Path(output.splitlines()[-1].removeprefix("Open the report: ")).read_text()
    assert all("lr=0.1 leads, but it cannot be told from" in text for text in (output, page))
    with Board(logs, "true") as board:
        table = board.table(sort_by="lr")
        assert [row["hparams"]["lr"] for row in table.values()] == sorted([0.01, 0.03, 0.1, 0.3] * 3)
        for run in table:
            assert [step for step, _ in board.curve(run, "eval/distance")] == list(range(160, 1281, 160))


@pytest.mark.full
@pytest.mark.usefixtures("shared_ray")
def test_confirm(example):
    logs, output = example("confirm.py")
    assert "fresh seeds" in output
    table = Sweep(logs / "confirm", "test_accuracy", "max").table(rows=["alpha", "rate"])
    assert len(table) == 2
    assert (table["mean"] > 0.9).all()
    assert table.attrs["caption"] in (logs / "test_scores.md").read_text().replace("\\", "")


@pytest.mark.any_version
def test_trainable(example):
    assert files.scalars(example("trainable.py")[0])["loss"][0] == (100, 16)


@pytest.mark.full
@pytest.mark.usefixtures("shared_ray")
def test_keras_sweep(example):
    frame = read_results(example("keras_sweep.py")[0])
    assert frame.groupby("config/width")["val_accuracy"].count().to_dict() == {4: 5, 32: 5}


@pytest.mark.full
@pytest.mark.usefixtures("shared_ray")
def test_rllib_ppo(example):
    logdir, _ = example("rllib_ppo.py")
    evaluation = "evaluation/env_runners/episode_return_mean"
    assert [bool(row[evaluation]) for row in files.csv_rows(logdir)] == [False, True, True, True]
    assert [step for step, _ in files.scalars(logdir)[evaluation]] == [1000, 1500, 2000]


@pytest.mark.any_version  # tests/with_ray has what Ray can change.
@pytest.mark.usefixtures("no_frameworks")
def test_distributed_writer(example):
    found = files.scalars(example("distributed_writer.py")[0])
    assert {tag: len(points) for tag, points in found.items()} == {"worker_0/reward": 1000, "worker_1/reward": 1000}


def test_tensors(example):
    assert "passed 100 at step 16" in example("tensors.py")[1]
