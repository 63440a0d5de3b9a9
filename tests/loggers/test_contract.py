"""What TF2Logger writes, on both backends."""

import io
import json
import math
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import files
from support.logs import iterations
from support.logs import log as log_with

from tune_loggers import TF2Logger

REFERENCE = json.loads((files.DATA / "reference_runs.json").read_text())


@pytest.fixture(params=["native", pytest.param("tensorflow", marks=pytest.mark.full)])
def backend(request):
    return request.param


@pytest.fixture
def log(tmp_path, backend):
    return lambda *results, **options: log_with(tmp_path, results, backend=backend, **options)


@pytest.mark.parametrize("name", REFERENCE)
def test_reference_runs_are_reproduced(name, log):
    run = REFERENCE[name]
    logdir = log(*run["results"], config=run["config"])
    assert {tag: [list(point) for point in points] for tag, points in files.scalars(logdir).items()} == run["scalars"]
    assert files.values(logdir, "text") == {}
    assert files.csv_rows(logdir) == run["progress_csv"]
    assert (logdir / "params.json").read_text() == run["params_json"]
    assert pickle.loads((logdir / "params.pkl").read_bytes()) == run["config"]


@pytest.mark.full
def test_a_scalar_is_what_tf_summary_writes(log, tmp_path_factory):
    import tensorflow as tf

    theirs = tmp_path_factory.mktemp("theirs")
    with tf.summary.create_file_writer(str(theirs)).as_default():
        tf.summary.scalar("a b/ü", 0.1, 7)

    def read(logdir):
        events = [e for f in files.event_files(logdir) for e in tf.compat.v1.train.summary_iterator(str(f))]
        return [(event.step, value) for event in events for value in event.summary.value]

    assert read(log({"a b": {"ü": 0.1}, "training_iteration": 7}, hparams=False)) == read(theirs) != []


@pytest.mark.parametrize(
    ("results", "steps"),
    [
        ([{"timesteps_total": t, "training_iteration": 9} for t in (0, 100, 200)], [0, 100, 200]),
        ([{"num_env_steps_sampled_lifetime": 500.0, "training_iteration": 1}], [500]),
        *(
            ([{"timesteps_total": 100}, {"training_iteration": 2, **gap}, {"timesteps_total": 300}], [100, 100, 300])
            for gap in ({}, *({"timesteps_total": bad} for bad in (math.nan, math.inf, None, "x", 2**63, [1])))
        ),
        ([{"training_iteration": 1}, {"training_iteration": 2, "timesteps_total": 50}], [1, 50]),
        ([{"timesteps_total": np.int64(-5)}, {"timesteps_total": 2**63 - 1}], [-5, 2**63 - 1]),
        ([{}, {}, {}], [1, 2, 3]),
    ],
)
def test_the_x_axis(results, steps, log):
    logdir = log(*({**result, "x": 1} for result in results))
    assert [step for step, _ in files.scalars(logdir)["x"]] == steps


def test_only_rays_bookkeeping_is_left_out(log):
    bookkeeping = {"pid": 1, "done": False, "should_checkpoint": True, "time_since_restore": 1.0, "trial_id": "a"}
    own = {"steps_since_best": 3, "epochs_since_restore": 2, "env": {"pid": 4, "done": True}}
    logdir = log({**bookkeeping, **own, "config": {"lr": 1}})
    assert set(files.scalars(logdir)) == {"steps_since_best", "epochs_since_restore", "env/pid", "env/done"}
    assert files.values(logdir, "text") == {}


def test_numbers_beyond_float32(log, warned):
    found = files.scalars(log({"big": 2**64, "huge": 1e300, "low": -(10**400), "nan": math.nan, "zero": 0.0}))
    assert math.isnan(found.pop("nan")[0][1])
    assert found == {"big": [(1, 2.0**64)], "huge": [(1, math.inf)], "low": [(1, -math.inf)], "zero": [(1, 0.0)]}
    assert warned() == []


@pytest.mark.parametrize(
    ("value", "count"),
    [
        (np.arange(2000), 2000),
        (np.zeros((5, 4, 6)), 120),
        (np.ones((8, 8, 5, 5)), 1600),
        ((1, 2.5, math.nan), 2),
        ([[1], [2, 3], None], 3),
        ([-1.7e308, 1.7e308], 2),
        ([1.0, 1.0 + 2e-16], 2),
        ([True, 2**70], 2),
    ],
)
def test_histograms(value, count, log, warned):
    logdir = log({"a": [[]], "q": value, "loss": 1.0})
    ((_, buckets),) = files.values(logdir, "histograms")["q"]
    assert buckets.shape == (30, 3)
    assert buckets[:, 2].sum() == count
    assert np.isfinite(buckets).all()
    assert files.scalars(logdir) == {"loss": [(1, 1.0)]}
    assert warned() == []


def test_histogram_counts_match_numpy(log):
    values = np.random.default_rng(0).normal(size=500)
    ((_, buckets),) = files.values(log({"q": values}), "histograms")["q"]
    counts, edges = np.histogram(values, 30)
    np.testing.assert_array_equal(buckets[:, 2], counts)
    np.testing.assert_allclose(buckets[:, 0], edges[:-1])


def picture(logdir):
    ((_, (width, height, encoded)),) = files.values(logdir, "images")["x"]
    image = Image.open(io.BytesIO(encoded))
    assert image.size == (int(width), int(height))
    return image


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.mark.parametrize("array", [PIXELS, PIXELS.transpose(2, 0, 1), PIXELS / 255, PIXELS[None], PIXELS.astype(int)])
def test_images_keep_their_pixels(array, log):
    np.testing.assert_array_equal(picture(log({"x": array})), PIXELS)


@pytest.mark.parametrize(("shape", "size"), [((1, 6, 8), (8, 6)), ((4, 3, 6, 8), (16, 12)), ((2, 6, 8, 4), (16, 6))])
def test_grey_and_batched_images(shape, size, log):
    assert picture(log({"x": np.full(shape, -1.0)})).size == size


@pytest.mark.parametrize("shape", [(1, 5, 3, 6, 8), (1, 5, 6, 8, 1)])
def test_video(shape, log):
    image = picture(log({"x": np.random.default_rng(0).random(shape)}))
    assert (image.format, image.n_frames, image.size) == ("GIF", 5, (8, 6))


def test_text_appears_when_it_changes(log):
    logdir = log({"phase": "warm"}, {"phase": "warm"}, {"phase": "née"})
    assert files.values(logdir, "text") == {"phase": [(1, b"warm"), (3, "née".encode())]}


def test_a_tag_keeps_its_kind_also_after_reopening(log, warned):
    log({"x": 1.0}, {"x": [1, 2]}, {"x": 3.0})
    assert len(warned()) == 1
    logdir = log({"x": "text"}, {"x": 5.0})
    assert files.scalars(logdir) == {"x": [(1, 1.0), (3, 3.0), (5, 5.0)]}
    assert list(files.values(logdir, "histograms")) == ["x (histograms)"]
    assert list(files.values(logdir, "text")) == ["x (text)"]


def test_runs_with_the_same_keys_keep_their_own_options_and_tags(tmp_path, backend):
    result = {"x": 1, "y": 2}
    runs = {
        "plain": ([result], {}, ["x", "y"]),
        "clash": ([{"x": "text"}, result], {}, ["x (scalars)", "y"]),
        "prefix": ([result], {"prefix": "p"}, ["p/x", "p/y"]),
        "include": ([result], {"include": "x"}, ["x"]),
        "exclude": ([result], {"exclude": "x"}, ["y"]),
        "plain again": ([result], {}, ["x", "y"]),
    }
    for name, (results, options, tags) in runs.items():
        logdir = log_with(tmp_path / name, results, backend=backend, **options)
        assert list(files.scalars(logdir)) == tags
        assert list(files.csv_rows(logdir)[0]) == [tag.removeprefix("p/")[0] for tag in tags]


def test_prefix_filters_and_step_key(log):
    result = {"a": {"keep": 1, "drop": 2}, "b": 3, "n": {"epoch": 40}, "timesteps_total": 7}
    logdir = log(result, prefix="ray/tune", include=["a/*"], exclude="*drop", step_key="n/epoch")
    assert files.scalars(logdir) == {"ray/tune/a/keep": [(40, 1.0)]}
    assert files.csv_rows(logdir) == [{"a/keep": "1"}]
    assert files.json_rows(logdir) == [result]


@pytest.mark.slow
def test_legacy_scalars_are_found_by_the_event_accumulator(log):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = EventAccumulator(str(log({"x": 0.5, "flag": True}, {"x": 0.0}, legacy_scalars=True))).Reload()
    assert [(point.step, point.value) for point in found.Scalars("x")] == [(1, 0.5), (2, 0.0)]
    assert found.Scalars("flag")[0].value == 1


def test_hparams(log):
    config = {"hidden": (64, 64), "layers": np.int64(3), "act": threading.Thread, "clip": None, "m": {"on": True}}
    assert files.hparams(log(config=config)) == {"hidden": "[64,64]", "layers": 3, "act": "Thread", "m/on": True}


def test_hparams_can_be_turned_off(log):
    assert not any(b"hparams" in path.read_bytes() for path in files.event_files(log({"done": True}, hparams=False)))


def test_a_result_is_in_the_file_when_on_result_returns(tmp_path, backend):
    with TF2Logger({}, tmp_path, backend=backend) as logger:
        logger.on_result({"x": 1})
        assert files.scalars(tmp_path) == {"x": [(1, 1.0)]}


def test_reopening_within_a_second_begins_a_file_that_sorts_later(log):
    for step in (1, 2, 3):
        logdir = log(*iterations(step))
    assert len(files.event_files(logdir)) == 3
    assert files.scalars(logdir) == {"loss": [(1, 1.0), (2, 2.0), (3, 3.0)]}
    assert len(files.hparams_records(logdir, "session_start_info")) == 1


def test_a_reopened_run_keeps_its_axis(log):
    log({"timesteps_total": 500, "training_iteration": 1, "x": 1})
    logdir = log({"training_iteration": 2, "x": 2}, {"timesteps_total": 700, "x": 3})
    assert files.scalars(logdir)["x"] == [(500, 1), (500, 2), (700, 3)]
    assert {event.step for event in files.events(logdir) if event.HasField("session_log")} <= {700}


def test_reopening_with_the_same_config_draws_no_config_curve(log):
    for step in (1, 2):
        logdir = log(*iterations(step), config={"clip": math.inf, "lr": 1})
    assert list(files.scalars(logdir)) == ["loss"]


def test_update_config_rewrites_the_params(tmp_path, backend):
    with TF2Logger({"lr": 1}, tmp_path, backend=backend) as logger:
        logger.update_config({"lr": 2})
    assert files.params(tmp_path) == pickle.loads((tmp_path / "params.pkl").read_bytes()) == {"lr": 2}


def test_a_deleted_directory_is_made_again(tmp_path, backend):
    with TF2Logger({"lr": 1}, tmp_path / "run", backend=backend) as logger:
        logger.on_result({"x": 1})
        shutil.rmtree(logger.logdir)
        logger.on_result({"x": 2})
    assert files.scalars(logger.logdir) == {"x": [(2, 2)]}
    assert files.params(logger.logdir) == files.hparams(logger.logdir) == {"lr": 1}


@pytest.mark.full
def test_the_callers_tensorflow_scopes_change_nothing(log):
    import tensorflow as tf

    with tf.name_scope("train"), tf.summary.record_if(False), tf.device("/GPU:0"):
        assert files.scalars(log({"x": 1})) == {"x": [(1, 1)]}


@pytest.mark.full
def test_the_tensorflow_backend_in_graph_mode_as_rllib_leaves_it(tmp_path):
    code = """
        import sys, tensorflow as tf, tune_loggers
        tf.compat.v1.disable_v2_behavior()
        with tune_loggers.TF2Logger({}, sys.argv[1], backend="tensorflow", strict=True) as logger:
            logger.on_result({"x": 1})
            logger.flush()
            with tf.Graph().as_default() as graph:
                logger.on_result({"x": 2})
        assert not graph.get_operations() and not tf.executing_eagerly()
    """
    files.run_python(code, tmp_path)
    assert files.scalars(tmp_path) == {"x": [(1, 1), (2, 2)]}


@pytest.mark.full
def test_the_tensorflow_backend_lends_its_writer(tmp_path):
    import tensorflow as tf

    with TF2Logger({}, tmp_path, backend="tensorflow") as logger:
        logger.on_result({"ours": 1})
        with logger.writer.as_default():
            tf.summary.scalar("yours", 2.0, step=1)
    assert files.scalars(tmp_path) == {"ours": [(1, 1)], "yours": [(1, 2)]}
    assert [Path(path).suffix for path in files.event_files(tmp_path)] == [".v2"]
