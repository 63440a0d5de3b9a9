"""Pictures, video and large arrays in results."""

import io
import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image
from support import files
from support.logs import ALL, iterations, log

from tune_loggers import CSVLogger, JsonLogger, TensorReader, UnifiedLogger, read_results, tf2_logger_creator_factory

RNG = np.random.default_rng(0)
FRAME = RNG.integers(0, 256, (32, 48, 3), np.uint8)


def picture(logdir, tag="x"):
    ((_, (_, _, encoded)),) = files.values(logdir, "images")[tag]
    return Image.open(io.BytesIO(encoded))


def assert_same(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ([0, 0.25, 0.5, 1.0000001], [0, 64, 128, 255]),
        ([0, 0.5, 1, 1.01], [0, 126, 252, 255]),
        ([-1e-7, 0.25, 0.5, 0.5], [0, 64, 128, 128]),
        ([0, 64, 128, 255], [0, 64, 128, 255]),
        ([-0.01, 64, 128, 255.01], [0, 64, 128, 255]),
        ([0, 1, 1, 0], [0, 255, 255, 0]),
        ([-1, -0.5, 0, 1], [0, 64, 128, 255]),
        ([-1e308, 0, 0, 1e308], [0, 128, 128, 255]),
        ([math.nan, -math.inf, 0.5, math.inf], [0, 0, 128, 255]),
    ],
)
def test_pixels(given, shown, tmp_path):
    found = picture(log(tmp_path, [{"x": np.array(given).reshape(1, 2, 2)}]))
    np.testing.assert_allclose(np.ravel(found), shown, atol=1)


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L", "P", "1", "CMYK", "LA"])
def test_a_pil_image_is_an_image_even_if_it_is_three_pixels_high(mode, tmp_path, warned):
    image = Image.fromarray(FRAME[:3]).convert(mode)
    log(tmp_path, [{"x": image}], config={"logo": image})
    np.testing.assert_array_equal(picture(tmp_path).convert("RGB"), image.convert("RGB"))
    (text,) = {files.csv_rows(tmp_path)[0]["x"], files.json_rows(tmp_path)[0]["x"], files.params(tmp_path)["logo"]}
    assert text == f"<PIL.Image.Image image mode={mode} size=48x3>"
    assert warned() == []


def test_a_figure_is_an_image_and_keeps_its_canvas(tmp_path):
    figure = Figure(figsize=(2, 1), dpi=10, facecolor="red")
    canvas = figure.canvas
    log(tmp_path, [{"x": figure}], arrays="files")
    red = np.full((10, 20, 3), (255, 0, 0), np.uint8)
    assert_same(np.array(picture(tmp_path)), red)
    assert_same(TensorReader(tmp_path).load(files.csv_rows(tmp_path)[0]["x"]), red)
    assert figure.canvas is canvas


@pytest.mark.parametrize("as_frame", [np.array, Image.fromarray, lambda frame: frame.transpose(2, 0, 1) / 255])
def test_a_list_of_frames_is_a_video(as_frame, tmp_path):
    video = picture(log(tmp_path, [{"x": [as_frame(np.full((6, 8, 3), grey, np.uint8)) for grey in (0, 90, 200)]}]))
    assert (video.format, video.n_frames, video.size) == ("GIF", 3, (8, 6))
    video.seek(2)
    assert video.convert("RGB").getpixel((0, 0)) == (200, 200, 200)


@pytest.mark.slow
def test_plain_values_import_no_library(tmp_path):
    code = """
        import sys, tune_loggers
        with tune_loggers.tf2_logger_creator_factory("a", sys.argv[1], arrays="files")({}) as logger:
            logger.on_result({"x": 1, "text": "a", "flag": True, "object": object()})
            assert "numpy" not in sys.modules
            logger.on_result({"x": [1.0] * 2000})
        assert not {"PIL", "matplotlib"} & set(sys.modules)
    """
    files.run_python(code, tmp_path)


LARGE = {
    "image": FRAME,
    "strided": np.arange(9000, dtype=">f2")[::3],
    "non-finite": np.array([math.nan, math.inf, -0.0] * 500),
    "frames": [FRAME, FRAME[::-1]],
    "floats": [0.1] * 2000,
    "table": [[2**62, -1]] * 600,
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_array_is_stored_once_and_exactly(name, tmp_path, warned):
    log(tmp_path, [{"in": {"x": LARGE[name]}, "small": np.arange(3)}], arrays="files")
    array, (row,) = np.array(LARGE[name]), files.json_rows(tmp_path)
    reference = row["in"]["x"]
    assert reference == files.csv_rows(tmp_path)[0]["in/x"] == read_results(tmp_path)["in/x"][0]
    assert reference.startswith(f"<array {array.dtype.name} {'x'.join(map(str, array.shape))} ")
    assert row["small"] == [0, 1, 2]
    assert_same(TensorReader(tmp_path).load(reference), array)
    assert_same(TensorReader(tmp_path).value("in/x", 1), array)
    assert sum(path.stat().st_size for path in (tmp_path / "tensors").iterdir()) < array.nbytes + 600
    assert "in/x" in files.values(tmp_path, "images") | files.values(tmp_path, "histograms")
    assert warned() == []


def test_frames_take_a_tenth_of_their_text(tmp_path):
    video = np.tile(FRAME, (1, 20, 1, 1, 1))
    sizes = []
    for arrays in ("files", "inline"):
        log(tmp_path / arrays, [{"x": video}], loggers=[CSVLogger], arrays=arrays)
        sizes.append(sum(path.stat().st_size for path in (tmp_path / arrays).rglob("*.*")))
    assert sizes[0] < sizes[1] / 10


def test_lists_that_are_no_one_array_keep_every_value(tmp_path):
    mixed = [2**53 + 1, 0.5] * 600
    log(tmp_path, [{"ragged": [FRAME, np.arange(2), FRAME / 2], "mixed": mixed}], arrays="files")
    (row,), reader = files.json_rows(tmp_path), TensorReader(tmp_path)
    assert (row["mixed"], row["ragged"][1]) == (mixed, [0, 1])
    assert_same(reader.load(row["ragged"][0]), FRAME)
    assert_same(reader.load(row["ragged"][2]), FRAME / 2)


def test_an_array_that_no_text_file_holds_is_not_stored(tmp_path):
    log(tmp_path, [{"x": FRAME, "y": 1}], loggers=[CSVLogger], exclude="x", arrays="files")
    assert not (tmp_path / "tensors").exists()


def test_references_stay_apart_across_replays_and_runs(tmp_path):
    for fill in (1, 2):
        log(tmp_path / "run", iterations(1, x=np.full(2000, fill)), arrays="files")
    references = [row["x"] for row in files.json_rows(tmp_path / "run")]
    assert [TensorReader(tmp_path).load(reference)[0] for reference in references] == [1, 2]
    with pytest.raises(KeyError, match="another run's"):
        TensorReader(log(tmp_path / "other", [])).load(references[0])
    with pytest.raises(ValueError, match="not a reference"):
        TensorReader(tmp_path).load(math.nan)


def test_a_failed_array_is_written_later(tmp_path, warned):
    (blocker := tmp_path / "tensors").touch()
    with UnifiedLogger({}, tmp_path, loggers=ALL, arrays="files") as logger:
        logger.on_result({"x": FRAME})
        blocker.unlink()
        logger.on_result({"note": "next"})
        assert_same(TensorReader(tmp_path).load(files.json_rows(tmp_path)[0]["x"]), FRAME)
    assert len(warned()) == 1


@pytest.mark.slow
@pytest.mark.any_version
def test_every_reference_survives_a_kill(tmp_path):
    code = """
        import itertools, sys, numpy, tune_loggers
        logger = tune_loggers.JsonLogger({}, sys.argv[1], arrays="files")
        for step in itertools.count():
            logger.on_result({"x": numpy.full(50_000, step)})
            print(flush=True)
    """
    with subprocess.Popen(files.python_command(code, tmp_path), stdout=subprocess.PIPE) as process:
        process.stdout.read(20)
        process.send_signal(signal.SIGKILL)
    rows, reader = files.json_rows(tmp_path), TensorReader(tmp_path)
    assert [reader.load(row["x"])[-1] for row in rows] == list(range(max(len(rows), 20)))


def test_pieces_that_overlap_and_are_merged_under_an_open_reader(tmp_path):
    log(tmp_path, [{"x": FRAME}], arrays="files")
    (path,) = (tmp_path / "tensors").glob("*.data")
    data, reference = path.read_bytes(), files.json_rows(tmp_path)[0]["x"]
    for start, end in [(0, 50), (50, 3000), (1000, 2000), (3000, len(data))]:
        path.with_name(f"{path.name}.at{start:013d}" if start else path.name).write_bytes(data[start:end])
    reader = TensorReader(tmp_path)
    assert_same(reader.load(reference), FRAME)
    path.write_bytes(data)
    for piece in path.parent.glob("*.at*"):
        piece.unlink()
    assert_same(reader.load(reference), FRAME)


@pytest.mark.slow
def test_arrays_in_a_bucket_while_it_runs_and_after_it_is_continued(s3):
    bucket = s3.new_bucket()
    creator = tf2_logger_creator_factory("run", s3.uri(bucket), unique=False, loggers=ALL, arrays="files")

    def stored(reader):
        lines = s3.filesystem.open_input_stream(f"{bucket}/run/result.json").read().splitlines()
        return [reader.load(json.loads(line)["x"])[0] for line in lines]

    with creator({}) as logger:
        for fill in range(3):
            logger.on_result({"x": np.full(2000, fill)})
            logger.flush()
        live = TensorReader(s3.uri(f"{bucket}/run"))
        assert [live.value("x", step)[0] for step in live.steps("x")] == [0, 1, 2]
    with creator({}) as logger:
        logger.on_result({"x": np.full(2000, 3)})
    assert stored(live) == stored(TensorReader(bucket, filesystem=s3.filesystem)) == [0, 1, 2, 3]
    with pytest.raises(FileNotFoundError):
        TensorReader(s3.uri(f"{bucket}/no-such-run"))


def test_by_default_only_a_megabyte_of_text_goes_to_a_file(tmp_path, warned):
    large = np.full(300_000, 0.25)
    log(tmp_path, [{"a": large[:100_000]}, {"a": large}, {"a": large.tolist()}])
    inline, *references = (row["a"] for row in files.json_rows(tmp_path))
    assert inline == large[:100_000].tolist()
    assert [row["a"] for row in files.csv_rows(tmp_path)[1:]] == references
    assert all(np.array_equal(TensorReader(tmp_path).load(reference), large) for reference in references)
    assert not warned()
    with pytest.raises(ValueError, match="'inline' or 'files'"):
        log(tmp_path, [], arrays="file")


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [np.array, np.ndarray.tolist])
@pytest.mark.any_version
def test_twelve_million_floats_are_stored(wrap, tmp_path, warned):
    array = np.arange(12e6)
    (row,) = files.json_rows(log(tmp_path, [{"x": wrap(array)}], loggers=[JsonLogger]))
    assert np.array_equal(TensorReader(tmp_path).load(row["x"]), array)
    assert not warned()


@pytest.mark.slow
@pytest.mark.parametrize("gather", [list, lambda arrays: dict(enumerate(arrays))])
@pytest.mark.any_version
def test_arrays_count_together(gather, tmp_path, warned):
    weights = gather([np.zeros((1000, 1000), np.uint8)] * 20)
    log(tmp_path, [{"weights": weights, "loss": 1.0, "last": [1, 2]}], config={"weights": weights}, arrays="inline")
    assert (tmp_path / "progress.csv").stat().st_size < 2.1 * 10_000_000
    assert (tmp_path / "params.json").stat().st_size < 2000
    assert [files.csv_rows(tmp_path)[0][key] for key in ("loss", "last")] == ["1.0", "[1,2]"]
    counts = [buckets[:, 2].sum() for ((_, buckets),) in files.values(tmp_path, "histograms").values()]
    assert sum(counts) == 20_000_002
    assert any("'weights" in message and "left out" in message for message in warned())


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
@pytest.mark.any_version
def test_ten_million_floats_within_two_gigabytes(tmp_path):
    code = """
        import resource, sys, numpy, tune_loggers
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))
        with tune_loggers.UnifiedLogger({}, sys.argv[1], loggers=[tune_loggers.CSVLogger], arrays="inline") as logger:
            logger.on_result({"x": numpy.full(10**7, 1 / 3), "loss": 1.5})
    """
    files.run_python(code, tmp_path)
    path = tmp_path / "progress.csv"
    assert path.read_bytes().count(b"0.3333333333333333") == 10**7
    path.unlink()


@pytest.mark.parametrize("shape", [(50_000,), (2, 25_000), (25_000, 2), (1, 5, 10_000)])
@pytest.mark.parametrize("wrap", [np.array, np.ndarray.tolist, list, lambda array: [{"a": array, "b": None}, "null"]])
def test_text_made_in_pieces_is_what_json_writes(shape, wrap, tmp_path):
    array = RNG.random(50_000).astype(np.float32)
    array[[0, 20_000, 20_001, -1]] = math.nan, math.inf, -math.inf, math.nan
    value = wrap(array.reshape(shape))
    (row,) = files.json_rows(log(tmp_path, [{"x": value}], loggers=[JsonLogger], arrays="inline"))
    assert json.dumps(row["x"]) == json.dumps(value, default=lambda part: part.tolist())
