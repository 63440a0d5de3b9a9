"""Data never stops a SummaryWriter's caller, and a wrong call does."""

import io
import math
import pickle

import numpy as np
import pytest
from PIL import Image
from support import files
from tensorboard.compat.proto import graph_pb2

from tune_loggers import DistributedWriter, SummaryWriter


def written(logdir):
    return {value.tag: value for event in files.events(logdir) for value in event.summary.value}


def picture(value):
    return Image.open(io.BytesIO(value.image.encoded_image_string))


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ([0, 0.25, 0.5, 1.0000001], [0, 64, 128, 255]),
        ([0, 64, 128, 255], [0, 64, 128, 255]),
        ([0, 0.5, 1, 1.01], [0, 126, 252, 255]),
    ],
)
def test_brightness_keeps_its_order(given, shown, tmp_path):
    row = np.array(given).reshape(1, 1, 4)
    with SummaryWriter(tmp_path) as writer:
        writer.add_image("image", row)
        writer.add_images("images", [row], dataformats="CHW")
        writer.add_image_with_boxes("boxes", row, np.full((1, 4), math.nan), labels="diverged")
        writer.add_video("video", row[None, None])
        writer.add_video("frames", [row])
    for value in written(tmp_path).values():
        np.testing.assert_allclose(np.ravel(picture(value).convert("L")), shown, atol=1)
    assert len(written(tmp_path)) == 5


def test_pil_images(tmp_path):
    frames = [Image.new("RGB", (4, 3), colour) for colour in ("red", "blue")]
    with SummaryWriter(tmp_path) as writer:
        writer.add_image("image", frames[0])
        writer.add_images("images", frames)
        writer.add_video("video", frames)
    image, images, video = map(picture, written(tmp_path).values())
    assert (image.size, images.size, video.size, video.n_frames) == ((4, 3), (8, 3), (4, 3), 2)
    assert (image.getpixel((0, 0)), images.getpixel((7, 0))) == ((255, 0, 0), (0, 0, 255))


@pytest.mark.parametrize("bins", ["tensorflow", "auto", "fd", 10])
@pytest.mark.parametrize(
    ("values", "count", "warnings"),
    [
        ([math.nan] * 3, None, 1),
        ([], None, 1),
        ([1e25, -3e26], 2, 0),
        ([1e308, -1e308], 2, 0),
        ([1e20] * 2, 2, 0),
        ([*range(100), 1e12], 101, 0),
        ([1, 2, math.inf, math.nan], 2, 1),
    ],
)
def test_a_diverged_histogram(values, count, warnings, bins, tmp_path, warned):
    with SummaryWriter(tmp_path) as writer:
        for step in range(2):
            writer.add_histogram("x", np.array(values), step, bins)
    assert [(sum(v.histo.bucket), v.histo.num) for v in written(tmp_path).values()] == [(count, count)] * bool(count)
    assert len(warned()) == warnings


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("add_histogram", ("x", [math.nan], 0, "no such rule")),
        ("add_histogram", ("x", [1], 0, [2, 1])),
        ("add_histogram", ("x", "text")),
        ("add_histogram", ("x", None)),
        ("add_image", ("x", np.zeros(3))),
        ("add_audio", ("x", np.zeros((5, 5)))),
        ("add_embedding", (np.eye(2), ["one label"])),
        ("add_hparams", ({"a": 1}, {}, {"b": [1]})),
    ],
)
def test_a_wrong_call_raises(method, arguments, tmp_path):
    with SummaryWriter(tmp_path) as writer, pytest.raises((TypeError, ValueError, AssertionError)):
        getattr(writer, method)(*arguments)
    assert list(tmp_path.iterdir()) == []


def test_another_kind_of_value_gets_its_own_tag(tmp_path, warned):
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("x", [1, 2])
        writer.add_image("x", np.zeros((3, 2, 2)))
        writer.add_scalar("x", 1)
        writer.add_scalar("y", 1)
        writer.add_histogram("y", [1, 2])
    assert list(written(tmp_path)) == ["x", "x (images)", "x (scalars)", "y", "y (histograms)"]
    assert len(warned()) == 3


def test_the_text_of_a_mapping_is_whole(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_text("x", {"a": 1, "b": {"c": "d"}, "e": np.zeros(2000, int)})
    ((_, (text,)),) = files.values(tmp_path, "text")["x/text_summary"]
    assert text.decode() == f'- a: 1\n- b: {{"c":"d"}}\n- e: [{",".join("0" * 2000)}]'


def test_an_embedding_of_no_points(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_embedding(np.zeros((0, 2)), label_img=np.zeros((0, 3, 2, 2)))
    assert (tmp_path / "00000/default/tensors.tsv").read_text() == ""


def test_a_label_with_a_line_break_stays_with_its_point(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_embedding(np.eye(2), ["a\nb", "c"])
    assert (tmp_path / "00000/default/metadata.tsv").read_text() == "a b\nc\n"


@pytest.mark.parametrize("writer_class", [SummaryWriter, DistributedWriter])
def test_a_purge_needs_no_later_write_and_the_directory_no_write_at_all(writer_class, tmp_path):
    with writer_class(str(tmp_path / "new"), purge_step=3) as writer:
        open(writer.logdir + "/cfg.json", "w").close()
    pickle.loads(pickle.dumps(writer)).close()
    assert [event.step for event in files.events(tmp_path / "new") if event.HasField("session_log")] == [3, 3]


def test_a_node_answers_to_its_first_name_too(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_node_raw("a")
        writer.add_node_raw_name_suffix("a", "_x")
        writer.add_node_raw_attributes("a", {"units": 2})
        writer.add_node_raw("b", input=["a", "a:1"])
        writer.add_node_raw_name_suffix("a", "_y")
        writer.add_graph_by_node_raw_list()
    (graph,) = (graph_pb2.GraphDef.FromString(event.graph_def) for event in files.events(tmp_path) if event.graph_def)
    assert {node.name: (list(node.input), list(node.attr)) for node in graph.node} == {
        "a_x_y": ([], ["units"]),
        "b": (["a_x_y", "a_x_y:1"], []),
    }
