"""A real TensorBoard serves each kind of summary and graph, on both loaders."""

from urllib.parse import parse_qsl

import numpy as np
import pytest
from google.protobuf import text_format
from matplotlib.figure import Figure
from support.board import LOADERS, Board
from tensorboard.compat.proto import graph_pb2

from tune_loggers import Mode, SummaryWriter, TensorWriter

pytestmark = [pytest.mark.full, pytest.mark.slow]


def write_summaries(root):
    rng = np.random.default_rng(0)
    with SummaryWriter(root / "all") as writer:
        for step in range(5):
            writer.add_scalar("x", step, step)
        writer.add_histogram("histogram", rng.random(50), 1)
        writer.add_images("images", rng.random((2, 3, 8, 8)), 1)
        writer.add_figure("figure", Figure(), 1, close=False)
        writer.add_video("video", rng.random((1, 3, 8, 8, 3)), 1, dataformats="NTHWC")
        writer.add_audio("audio", rng.random(100), 1)
        writer.add_text("text", ["one", "two"], 1)
        writer.add_pr_curve("pr", rng.integers(0, 2, 9), rng.random(9), 1)
        writer.add_mesh("mesh", rng.random((1, 3, 3)), global_step=1)
        writer.add_embedding(np.eye(3), list("abc"), tag='my "words"')
        writer.add_custom_scalars_multilinechart(["x"], title="mine")
        writer.add_scalars("group", {"a": 1.5}, 1)
        writer.add_hparams({"lr": 0.5}, {"acc": 1}, name="h1")
        writer.add_hparams({"depth": np.int64(2)}, {"acc": 0}, name="h2")
    with SummaryWriter(root / "all", purge_step=3) as writer:
        writer.add_scalar("x", 9, 3)
    with TensorWriter(root / "debug", histograms=True) as tensors:
        tensors.write_tensor("w", rng.random(9), 5, Mode.EVAL, 1)


def write_graphs(root):
    import keras
    import tensorflow as tf
    import torch

    with SummaryWriter(root / "raw") as writer:
        writer.add_node_raw("replaced")
        writer.add_graph_by_node_raw_list()
        writer.add_node_raw("in", outputshape=(None, 4), dtype=np.float32)
        writer.add_node_raw("net/dense", "Dense", "in", attributes={"units": 2})
        writer.add_node_raw("out", input=["net/dense:0", "in"], dtype="ternary")
        writer.add_node_raw_name_suffix("net/dense", "_1")
        writer.add_node_raw_attributes("out", "final")
        writer.add_graph_by_node_raw_list()
    function = tf.function(lambda a, b: tf.matmul(a, b))  # noqa: PLW0108
    left, right = keras.Input((2,)), keras.Input((2,))
    graphs = {
        "torch": (torch.nn.Linear(2, 2), torch.ones(2)),
        "keras": (keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]),),
        "keras_two_inputs": (keras.Model([left, right], keras.layers.Dense(1)(left + right)),),
        "function": (function, (tf.eye(2), tf.eye(2))),
        "graph_def": (function.get_concrete_function(tf.eye(2), tf.eye(2)).graph.as_graph_def(),),
    }
    for name, arguments in graphs.items():
        with SummaryWriter(root / name) as writer:
            writer.add_graph(*arguments)


@pytest.fixture(scope="module", params=LOADERS)
def board(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("logs")
    write_summaries(root)
    write_graphs(root)
    with Board(root, request.param) as board:
        yield board


def test_summaries(board):
    def served(route, tag, run="all"):
        return board.get(f"plugin/{route}", run=run, tag=tag, sample=0)

    assert board.curve("all", "x") == [(0, 0), (1, 1), (2, 2), (3, 9)]
    assert board.curve("all/group/a", "group") == [(1, 1.5)]
    assert sum(count for _, _, count in served("histograms/histograms", "histogram")[0][2]) == 50
    for tag, magic in [("images", b"\x89PNG"), ("figure", b"\x89PNG"), ("video", b"GIF8")]:
        key = served("images/images", tag)[0]["query"].removeprefix("blob_key=")
        assert board.get("plugin/images/individualImage", blob_key=key).startswith(magic)
    query = dict(parse_qsl(served("audio/audio", "audio")[0]["query"]))
    assert board.get("plugin/audio/individualAudio", **query).startswith(b"RIFF")
    assert "<li>two</li>" in served("text/text", "text/text_summary")[0]["text"]
    assert served("pr_curves/pr_curves", "pr")["all"][0]["precision"]
    assert served("mesh/meshes", "mesh")[0]["data_shape"] == [1, 3, 3]
    assert board.get("plugin/custom_scalars/layout")["category"][0]["chart"][0]["title"] == "mine"
    assert board.get("plugin/projector/metadata", run="all", name='my "words":00000').split() == [b"a", b"b", b"c"]
    assert {name: row["hparams"] for name, row in board.table().items()} == {
        "all/h1": {"lr": 0.5},
        "all/h2": {"depth": 2},
    }
    assert served("histograms/histograms", "w", "debug/worker_0/eval")[0][1] == 1
    assert "debug/tensors" not in board.get("runs")


def test_graphs(board):
    def nodes(run):
        return {
            node.name: node
            for node in text_format.Parse(board.get("plugin/graphs/graph", run=run), graph_pb2.GraphDef()).node
        }

    raw = nodes("raw")
    assert {name: (node.op, node.input) for name, node in raw.items()} == {
        "in": ("UnSpecified", []),
        "net/dense_1": ("Dense", ["in"]),
        "out": ("UnSpecified", ["net/dense_1:0", "in"]),
    }
    assert [dim.size for dim in raw["in"].attr["_output_shapes"].list.shape[0].dim] == [-1, 4]
    assert (raw["in"].attr["dtype"].type, raw["net/dense_1"].attr["units"].s) == (1, b"2")
    assert raw["out"].attr["attributes"].s == b"final"
    assert "aten::linear" in {node.op for node in nodes("torch").values()}
    for run in ("keras", "keras_two_inputs", "function", "graph_def"):
        assert "MatMul" in {node.op for node in nodes(run).values()}
