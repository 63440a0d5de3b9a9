"""What a real TensorBoard shows, on both of its loaders."""

import math

import numpy as np
import pytest
from support.board import LOADERS, Board
from support.logs import iterations, log

from tune_loggers import TF2Logger, tf2_logger_creator_factory

pytestmark = pytest.mark.slow


def write_curves(root):
    log(root / "reopened", iterations(1, 2, 3, 4, 5))
    log(root / "reopened", iterations(3, 4, loss=9.0))
    log(root / "restored", iterations(1, 2, 3, 4, 5) + iterations(3, 4, loss=9.0))
    dips = [(100, "a"), (200, "a"), (200, "b"), (150, "c"), (300, "a")]
    log(
        root / "dips",
        [{"timesteps_total": t, tag: 1, "iterations_since_restore": n} for n, (t, tag) in enumerate(dips, 1)],
    )
    log(root / "paused", iterations(1, timesteps_total=7, early=1) + iterations(2, timesteps_total=7))
    log(root / "resumed", iterations(1, timesteps_total=7, early=1), exclude="timesteps_total")
    log(root / "resumed", iterations(2, timesteps_total=7), exclude="timesteps_total")
    log(root / "resumed", iterations(2), exclude="timesteps_total")  # no step: the axis must not fall back
    log(root / "kinds", [{"x": 1, "im": np.zeros((4, 4, 3)), "note": "hi"}, {"x": [1, 2]}, {"x": 3}])
    with TF2Logger({"lr": 0.5, "fixed": 1}, root / "pbt") as logger:
        for lr, results in [(0.5, iterations(1, 2, 3, 4)), (2.0, iterations(3, 4)), (4.0, iterations(7))]:
            logger.update_config({"lr": lr, "fixed": 1})
            for result in results:
                logger.on_result(result)
    log(root / "pbt", iterations(8), config={"lr": 0.5, "fixed": 1})


def write_statuses(root):
    log(root / "closed", iterations(1))
    log(root / "done", iterations(1, done=True))
    for name in ("failed", "retried"):
        with pytest.raises(ZeroDivisionError), TF2Logger({}, root / name):
            _ = 1 / 0
    log(root / "retried", iterations(1, done=True))
    log(root / "extended", iterations(1, done=True))
    log(root / "extended", iterations(2))
    TF2Logger({}, root / "just_started")


@pytest.fixture(scope="module", params=LOADERS)
def board(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    write_curves(root)
    write_statuses(root)
    creator = tf2_logger_creator_factory("sweep", root)
    for config in [{"clip": 0.5, "batch": 32}, {"clip": None, "batch": "auto", "momentum": 0.9}, {"clip": math.inf}]:
        creator(config).on_result({"x": 1})
    log(root / "wide", [{"x": 1}], config={f"k{n}": [None, "x" * 9000, n][n % 3] for n in range(600)})
    with Board(root, request.param) as board:
        yield board


@pytest.mark.parametrize("run", ["reopened", "restored"])
def test_one_clean_curve_after_a_restore(run, board):
    assert board.curve(run, "loss") == [(1, 1), (2, 2), (3, 9), (4, 9)]


def test_a_step_that_repeats_or_dips_purges_no_other_tag(board):
    assert board.curve("dips", "a") == [(100, 1), (200, 1), (300, 1)]
    assert board.curve("dips", "b") == [(200, 1)]
    assert board.curve("paused", "early") == board.curve("resumed", "early") == [(7, 1)]


def test_each_kind_is_served(board):
    assert board.curve("kinds", "x") == [(1, 1), (3, 3)]
    assert len(board.get("plugin/histograms/histograms", run="kinds", tag="x (histograms)")) == 1
    assert len(board.get("plugin/images/images", run="kinds", tag="im")) == 1
    assert "hi" in board.get("plugin/text/text", run="kinds", tag="note")[0]["text"]


def test_a_changed_number_becomes_a_curve_beside_its_first_value(board):
    assert board.curve("pbt", "config/lr") == [(1, 0.5), (3, 2), (4, 2), (7, 4), (8, 0.5)]
    row = board.table()["pbt"]
    assert row["hparams"] == {"lr": 0.5, "fixed": 1}
    assert row["metrics"] == {"loss": 8, "config/lr": 0.5}


def test_statuses(board):
    table = board.table()
    assert {
        name: table[name]["status"] for name in ("closed", "done", "failed", "retried", "extended", "just_started")
    } == {
        "closed": "STATUS_UNKNOWN",
        "done": "STATUS_SUCCESS",
        "failed": "STATUS_FAILURE",
        "retried": "STATUS_SUCCESS",
        "extended": "STATUS_UNKNOWN",
        "just_started": "STATUS_UNKNOWN",
    }


def test_the_table_has_every_column_and_each_sorts(board):
    columns = board.columns()
    assert {columns[name] for name in ("clip", "batch", "momentum", "lr")} == {"DATA_TYPE_FLOAT64"}
    assert sum(name.startswith("k") for name in columns) == 400
    for name in ("clip", "clip (text)", "batch", "batch (text)", "momentum", "k1"):
        assert name in columns
        assert len(board.table(sort_by=name)) == len(board.table())
    assert len(board.table()["wide"]["hparams"]["k1"]) == 200
