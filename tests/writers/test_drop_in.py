"""Code that was written for torch's SummaryWriter, or tensorboardX's, only has to change its import."""

import inspect
import io
import wave

import numpy as np
import pytest
import tensorboardX
from matplotlib.figure import Figure
from PIL import Image
from support import files
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.compat.proto import event_pb2
from tensorboard.util import tensor_util

from tune_loggers import SummaryWriter

pytestmark = [pytest.mark.full, pytest.mark.slow]


@pytest.fixture(params=["torch", "tensorboardX"])
def theirs(request):
    from torch.utils import tensorboard

    return (tensorboard if request.param == "torch" else tensorboardX).SummaryWriter


def test_it_takes_every_method_and_argument(theirs):
    # Calls in the other order of these are in test_torchs_own_arguments.
    reordered = {"__init__", "add_scalar", "add_hparams", "add_image_with_boxes", "add_onnx_graph"}
    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        if name == "__init__" or not name.startswith("_"):
            ours = inspect.signature(getattr(SummaryWriter, name)).parameters
            expected = {key: value for key, value in inspect.signature(method).parameters.items() if key != "kwargs"}
            assert set(expected) <= set(ours), name
            if theirs is tensorboardX.SummaryWriter or name not in reordered:
                assert list(ours)[: len(expected)] == list(expected), name
            for key in expected.keys() - {"max_queue", "comet_config", "onnx_model_file", "prototxt"}:
                assert ours[key].default == expected[key].default, (name, key)


def read(root):
    """What TensorBoard's loader makes of a directory, with pictures and sound decoded."""
    runs = EventMultiplexer(tensor_size_guidance=None).AddRunsFromDirectory(str(root)).Reload()
    found = {}
    for run, kinds in runs.Runs().items():
        for tag in kinds["tensors"]:
            if not tag.startswith("_hparams_"):
                plugin = runs.SummaryMetadata(run, tag).plugin_data.plugin_name
                for event in runs.Tensors(run, tag):
                    found[run, tag, plugin, event.step] = decoded(plugin, tensor_util.make_ndarray(event.tensor_proto))
    return found


def decoded(plugin, array):
    if plugin == "images":
        return np.array(Image.open(io.BytesIO(array[2])), int)
    if plugin == "audio":
        with wave.open(io.BytesIO(array.flat[0])) as sound:
            return np.array([sound.getframerate(), *np.frombuffer(sound.readframes(10**6), "<i2")])
    return array


def assert_same_reading(calls, theirs, root):
    for name, writer_class in {"ours": SummaryWriter, "theirs": theirs}.items():
        with writer_class(log_dir=str(root / name)) as writer:
            calls(writer)
    ours, expected = read(root / "ours"), read(root / "theirs")
    assert sorted(ours) == sorted(expected)
    for key, array in expected.items():
        assert ours[key].shape == array.shape, key
        if key[2] in ("images", "audio"):  # We round where they cut off.
            np.testing.assert_allclose(ours[key], array, atol=1 if key[2] == "images" else 2, err_msg=str(key))
        else:
            np.testing.assert_array_equal(ours[key], array, str(key))
    tables = [{path.name: path.read_text() for path in (root / name).rglob("*.tsv")} for name in ("ours", "theirs")]
    assert tables[0] == tables[1]
    return ours


def test_tensorboard_reads_the_same(theirs, tmp_path):
    import torch

    image, scores = torch.rand(3, 8, 12), torch.randn(500)

    def calls(writer):
        writer.add_scalar("Loss/train", torch.tensor(0.1, requires_grad=True), 1)
        for step, (bins, most) in enumerate([("tensorflow", None), ("tensorflow", 40), ("auto", None), (7, 3)]):
            writer.add_histogram("h", scores, step, bins, max_bins=most)
        writer.add_histogram("constant", torch.ones(3), 1, 4)
        writer.add_histogram_raw("raw", scores.min(), scores.max(), 3, 1.0, 2.0, [0, 1], [1, 2], 1)
        writer.add_image("image", image, 1)
        writer.add_image("mask", (image[0] > 0.5).long(), 1, dataformats="HW")
        writer.add_images("images", image.expand(9, 3, 8, 12), 1)
        writer.add_image_with_boxes("boxes", image, torch.tensor([[1, 1, 5, 5]]), 1, labels=["a"])
        writer.add_figure("figure", Figure(figsize=(1, 1)), 1)
        writer.add_audio("audio", scores.tanh(), 1, 8000)
        writer.add_text("text", "hello", 1)
        writer.add_pr_curve("pr", scores > 0, scores.sigmoid(), 1, 11)
        writer.add_pr_curve_raw("pr_raw", *torch.ones(6, 3), 1, 3)
        writer.add_custom_scalars_marginchart(["a", "b", "c"])
        writer.add_embedding(image[0], [[n, "x"] for n in range(8)], metadata_header=["n", "name"])

    assert len(assert_same_reading(calls, theirs, tmp_path)) == 17


def test_torchs_own_arguments(tmp_path):
    import torch
    from torch.utils import tensorboard
    from torch.utils.tensorboard import summary

    image, boxes = torch.randint(256, (8, 12, 3), dtype=torch.uint8), torch.tensor([[1, 1, 5, 5]])

    def calls(writer):
        assert writer.get_logdir() == writer.log_dir
        assert (writer.flush_secs, writer.filename_suffix) == (120, "")
        writer.add_scalar("new", 0.1, 1, new_style=True)
        writer.add_scalar("double", 0.1, 1, None, True, True)
        writer.add_scalar("double", 1e300, 2, new_style=True, double_precision=True)
        writer.add_scalar("old", 0.1, 1, None, False, True)
        for dtype in (torch.float32, torch.float64, torch.int64, torch.bool):
            writer.add_tensor(str(dtype), image.to(dtype), 1)
        writer.add_image_with_boxes("boxes", image, boxes, 1, None, 2, "HWC", ["a"])
        writer.add_image_with_boxes("boxes", image, boxes, 2, rescale=2, dataformats="HWC")
        writer.add_audio("audio", torch.zeros(1, 50), 1)
        writer.add_hparams({"lr": 0.5}, {"m": 1}, {"lr": [0.5, 1.0]}, "a", 3)
        writer.add_hparams({"lr": 0.5}, {"m": 2}, None, "b", global_step=4)
        writer.add_hparams({"lr": torch.tensor([0.5])}, {"m": 3}, run_name="c")
        writer.file_writer.add_summary(summary.scalar("proto", 5), 6)
        writer.file_writer.add_event(event_pb2.Event(summary=summary.scalar("event", 5)), 7)

    assert len(assert_same_reading(calls, tensorboard.SummaryWriter, tmp_path)) == 16
    assert [files.hparams(tmp_path / "ours" / run) for run in "abc"] == [{"lr": 0.5}] * 3


@pytest.mark.parametrize("library", ["torch", "ml_dtypes"])
def test_bfloat16(library, tmp_path, warned):
    import ml_dtypes
    import torch

    def halves(*shape):
        if library == "torch":
            return torch.full(shape, 0.5, dtype=torch.bfloat16)
        return np.full(shape, 0.5, ml_dtypes.bfloat16)

    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("h", halves(4))
        writer.add_image("image", halves(3, 2, 2))
        writer.add_video("video", halves(1, 2, 3, 2, 2))
        writer.add_embedding(halves(2, 2), label_img=halves(2, 1, 2, 3))
        writer.add_tensor("tensor", halves(2))
        writer.add_mesh("mesh", halves(1, 3, 3))
        writer.add_audio("audio", halves(5))
        writer.add_pr_curve("pr", np.ones(2), halves(2))
        writer.add_scalar("x", halves(1), display_name="X")
    found = {tag: array for (_, tag, _, _), array in read(tmp_path).items()}
    assert (len(found), found["h"][:, 2].sum(), found["image"].max(), list(found["tensor"])) == (8, 4, 128, [0.5] * 2)
    assert (tmp_path / "00000/default/tensors.tsv").read_text() == "0.5\t0.5\n" * 2
    assert Image.open(tmp_path / "00000/default/sprite.png").getpixel((5, 1)) == (128, 128, 128)
    assert warned() == []
