import itertools
import json
import os
import pickle
import shutil
import signal
import subprocess

import ml_dtypes
import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis.extra import numpy as arrays
from support import files

from tune_loggers import Mode, TensorReader, TensorWriter


def assert_same(found, expected):
    assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


DTYPES = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.array_dtypes(allow_subarrays=True, max_size=2)


@given(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_any_array_comes_back_exactly(tmp_path_factory, array):
    logdir = tmp_path_factory.mktemp("store")
    with TensorWriter(logdir, histograms=True) as writer:
        writer.write_tensor("x", array.T, 0)
    assert_same(TensorReader(logdir).value("x", 0), array.T)


@pytest.mark.full
def test_torch_and_tensorflow_values(tmp_path):
    import tensorflow as tf
    import torch

    values = [
        (torch.nn.Parameter(torch.eye(2)), np.eye(2, dtype="f4")),
        (torch.tensor([0.1], dtype=torch.float16), np.array([0.1], "f2")),
        (torch.tensor([0.1], dtype=torch.bfloat16), np.array([0.1], ml_dtypes.bfloat16)),
        (torch.tensor(True), np.array(True)),
        (tf.IndexedSlices(tf.ones((1, 1)), tf.constant([1]), tf.constant([2, 1])), np.array([[0], [1]], "f4")),
        (tf.Variable(3), np.array(3, "i4")),
        (tf.constant([0.1], tf.bfloat16), np.array([0.1], ml_dtypes.bfloat16)),
    ]
    writer, reader = TensorWriter(tmp_path, histograms=True), TensorReader(tmp_path)
    for step, (value, expected) in enumerate(values):
        writer.write_tensor("x", value, step)
        assert_same(reader.value("x", step), expected)


@pytest.mark.full
@pytest.mark.parametrize("strings", [b"one\0", [], [[b"", b"\xff\n"], ["é".encode(), b"a\0\0"]]])
def test_tensorflow_strings(strings, tmp_path):
    import tensorflow as tf

    with TensorWriter(tmp_path, histograms=True) as writer:
        writer.write_tensor("x", tf.constant(strings, tf.string), 0)
    found = TensorReader(tmp_path).value("x", 0)
    assert (found.dtype, found.tolist()) == (object, strings)


def write_sample(logdir):
    for worker, offset in [("../a", 0), (1, 100)]:
        with TensorWriter(logdir, worker) as writer:
            for step in range(3):
                writer.write_tensor("../w\n", np.full(2, offset + step, "<i2"), 10 + step, Mode.TRAIN, step)
            writer.write_tensor(f"only {worker}", 0.5, 7, Mode.EVAL)
    with TensorWriter(logdir, 1) as writer:
        writer.write_shape("shape", (None, 3), 4)
        writer.write_tensor("../w\n", np.array([-1], ml_dtypes.bfloat16), 12, Mode.TRAIN, 2)


@pytest.mark.parametrize("store", ["new", "version 1", "no index", "damaged index"])
def test_modes_workers_and_shapes(store, tmp_path):
    if store == "version 1":  # written by the first release, and never to be regenerated
        shutil.copytree(files.DATA / "tensors_v1", tmp_path / "tensors")
    else:
        write_sample(tmp_path)
    indexes = {path: path.read_bytes() for path in tmp_path.rglob("*.index")}
    for path, content in indexes.items():
        if store == "no index":
            path.unlink()
        elif store == "damaged index":
            path.write_bytes(content[:30] + content[40:-3])
    reader = TensorReader(tmp_path)
    assert reader.names() == ["../w\n", "only ../a", "only 1", "shape"]
    assert reader.workers("../w\n") == ["../a", "1"]
    assert [reader.steps("../w\n", mode) for mode in Mode] == [[10, 11, 12], [0, 1, 2], [], []]
    assert_same(reader.value("../w\n", 1, Mode.TRAIN, worker=1), np.full(2, 101, "<i2"))
    assert reader.value("../w\n", 12, worker="../a").tolist() == [2, 2]
    assert_same(reader.value("../w\n", 2, Mode.TRAIN, worker=1), np.array([-1], ml_dtypes.bfloat16))
    assert reader.value("only 1", 7, Mode.EVAL) == 0.5
    assert reader.shape("shape", 4) == (None, 3)
    assert [path.name for path in tmp_path.iterdir()] == ["tensors"]
    assert not list(tmp_path.rglob("*tfevents*"))
    if store == "no index":
        assert {path: path.read_bytes() for path in tmp_path.rglob("*.index")} == indexes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w, r: w.write_tensor("x", 1, 0, "test"), "Mode.GLOBAL, Mode.TRAIN, Mode.EVAL, Mode.PREDICT"),
        (lambda w, r: w.write_tensor("x", [object()], 0), "Python objects"),
        (lambda w, r: r.value("shap", 4), "Did you mean 'shape'"),
        (lambda w, r: r.value("shape", 4), "Only the shape"),
        (lambda w, r: r.value("only 1", 8), "no step 8"),
        (lambda w, r: r.value("../w\n", 10), "pass worker="),
        (lambda w, r: r.value("only 1", 7, worker=2), "did not write"),
    ],
)
def test_mistakes(call, message, tmp_path):
    write_sample(tmp_path)
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        call(TensorWriter(tmp_path), TensorReader(tmp_path))


def test_a_newer_format_is_refused(tmp_path):
    TensorWriter(tmp_path)
    opening = {"format": "tune_loggers.tensors", "version": 3, "worker": "w"}
    (tmp_path / "tensors" / "0.data").write_bytes(files.framed(json.dumps(opening).encode()))
    with pytest.raises(ValueError, match="upgrade"):
        TensorReader(tmp_path)


def test_damage_costs_one_tensor(tmp_path):
    with TensorWriter(tmp_path) as writer:
        for step in range(3):
            writer.write_tensor("x", np.full(100, step + 65, np.uint8), step)
    (path,) = tmp_path.rglob("*.data")
    path.write_bytes(path.read_bytes().replace(b"B" * 100, b"B" * 99 + b"?"))
    with pytest.raises(ValueError, match="damaged"):
        TensorReader(tmp_path).value("x", 1)
    path.with_suffix(".index").unlink()
    assert TensorReader(tmp_path).steps("x") == [0, 2]


def test_one_tensor_is_one_read(tmp_path):
    with TensorWriter(tmp_path) as writer:
        for step in range(200):
            writer.write_tensor("x", np.zeros(10_000), step)
    process = psutil.Process()
    before = process.io_counters().read_chars
    reader = TensorReader(tmp_path)
    opened = process.io_counters().read_chars
    reader.value("x", 150)
    assert opened - before < 500_000  # of 16 MB
    assert 80_000 < process.io_counters().read_chars - opened < 250_000


@pytest.mark.slow
def test_reading_while_it_runs_and_after_a_kill(tmp_path):
    code = """
        import itertools, sys, numpy, tune_loggers
        writer = tune_loggers.TensorWriter(sys.argv[1])
        for step in itertools.count():
            writer.write_tensor("x", numpy.full(20_000, step), step)
            print(step, flush=True)
    """
    reader = TensorReader(tmp_path)
    with subprocess.Popen(files.python_command(code, tmp_path), stdout=subprocess.PIPE) as child:
        for step in map(int, itertools.islice(child.stdout, 50)):
            assert (reader.value("x", step) == step).all()
        child.kill()
        last = max(map(int, child.stdout.read().split()), default=49)
    for steps in (reader.steps("x"), TensorReader(tmp_path).steps("x")):
        assert steps[: last + 1] == list(range(last + 1))
        assert (reader.value("x", steps[-1]) == steps[-1]).all()


def test_a_torn_tensor_is_not_searched(tmp_path):
    with TensorWriter(tmp_path) as writer:
        writer.write_tensor("x", 1, 0)
        writer.write_tensor("x", np.frombuffer(files.framed(b"not a tensor") * 9, np.uint8), 1)
    (path,) = tmp_path.rglob("*.data")
    path.write_bytes(path.read_bytes()[:-9])
    assert TensorReader(tmp_path).steps("x") == [0]


def test_a_flushed_writer_and_its_pickled_copy_are_read_while_open(tmp_path):
    writer = TensorWriter(tmp_path, "first")
    writer.write_tensor("x", np.arange(3), 0)
    writer.flush()
    pickle.loads(pickle.dumps(writer)).write_tensor("x", np.arange(2), 1)
    reader = TensorReader(tmp_path)
    assert [reader.value("x", step, worker="first").tolist() for step in (0, 1)] == [[0, 1, 2], [0, 1]]


@pytest.mark.timeout(20)
@pytest.mark.parametrize("moment", ["before", "after"])
def test_a_signal_handler_may_write_and_close_in_the_middle_of_a_write(moment, tmp_path, monkeypatch):
    def handler(*_):
        writer.write_tensor("x", np.full(3, 2), 2)
        writer.close()

    def write_with_a_signal(descriptor, data):
        monkeypatch.undo()
        if moment == "before":
            signal.raise_signal(signal.SIGUSR1)
        written = os.write(descriptor, data)
        if moment == "after":
            signal.raise_signal(signal.SIGUSR1)
        return written

    writer = TensorWriter(tmp_path)
    writer.write_tensor("x", np.full(3, 0), 0)
    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        monkeypatch.setattr(os, "write", write_with_a_signal)
        writer.write_tensor("x", np.full(3, 1), 1)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    reader = TensorReader(tmp_path)
    assert [reader.value("x", step).tolist() for step in reader.steps("x")] == [[0] * 3, [1] * 3, [2] * 3]
