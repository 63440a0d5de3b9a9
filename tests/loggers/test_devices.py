"""Tensors on a device. No GPU is needed: a stand-in says that it is on one, and notes each copy to the host."""

import threading
import weakref
from collections import OrderedDict

import numpy as np
import pytest
from support import files
from support.logs import log
from support.waiting import wait_for

from tune_loggers import SummaryWriter

pytestmark = [pytest.mark.full, pytest.mark.slow]


@pytest.fixture
def gpu():
    """``gpu(values)`` makes a tensor. ``gpu.transfers`` has the thread and the number of elements of each copy."""
    import torch

    class OnDevice(torch.Tensor):
        is_cpu, device = False, "stand-in:0"

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function.__name__ in ("cpu", "item", "tolist", "numpy", "__float__", "__int__", "__bool__"):
                make.transfers.append((threading.current_thread(), args[0].numel()))
                if make.is_broken:
                    raise RuntimeError("device-side assert triggered")
                return function(args[0].as_subclass(torch.Tensor))
            return super().__torch_function__(function, types, args, kwargs)

    def make(values, dtype=None):
        return torch.as_tensor(values, dtype=dtype and getattr(torch, dtype)).as_subclass(OnDevice)

    make.transfers, make.is_broken = [], False
    return make


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_a_results_scalars_leave_the_device_in_one_transfer_for_each_type(tmp_path, gpu, kind):
    result = kind(
        first=gpu(0.5),
        losses={str(n): gpu(n + 0.25) for n in range(100)},
        listed=[gpu(1.5), gpu([2.5])],
        count=gpu(2**60 + 1),
        exact=gpu(0.1, "float64"),
        narrow=gpu(0.1, "bfloat16"),
        flag=gpu(True),
    )
    log(tmp_path, [result])
    assert sorted(size for _, size in gpu.transfers) == [1, 1, 1, 1, 103]
    assert files.json_rows(tmp_path) == [
        {"first": 0.5, "losses": {str(n): n + 0.25 for n in range(100)}, "listed": [1.5, 2.5], "count": 2**60 + 1}
        | {"exact": 0.1, "narrow": 0.10009765625, "flag": True}
    ]
    assert result["listed"][0].device == "stand-in:0"


def test_a_broken_device_costs_only_its_own_values(tmp_path, gpu, warned):
    loss, gpu.is_broken = gpu(0.5), True
    log(tmp_path / "run", [{"loss": loss, "lr": 0.1}])
    assert files.json_rows(tmp_path / "run")[0]["lr"] == 0.1
    with SummaryWriter(tmp_path / "writer") as writer:
        writer.add_scalar("loss", loss, 1)
        writer.add_scalar("lr", 0.5, 1)
    assert files.scalars(tmp_path / "writer") == {"lr": [(1, 0.5)]}
    assert "1 scalar(s) could not be copied" in warned()[-1]


def test_add_scalar_keeps_the_value_at_the_call_and_no_graph(tmp_path, gpu):
    weight, total = gpu([2.0]).requires_grad_(), gpu(0.0)
    with SummaryWriter(tmp_path) as writer:
        for step in range(3):
            writer.add_scalar("total", total.add_(1), step)
        activation = gpu([3.0])
        writer.add_scalar("loss", (weight * activation).sum(), 0)
        alive = weakref.ref(activation)
        del activation
        assert alive() is None
        assert gpu.transfers == []
    assert len(gpu.transfers) == 1
    assert files.scalars(tmp_path) == {"total": [(0, 1), (1, 2), (2, 3)], "loss": [(0, 6)]}


def test_a_full_queue_is_fetched_by_another_thread(tmp_path, gpu):
    with SummaryWriter(tmp_path, max_queue=20) as writer:
        for step in range(50):
            writer.add_scalar("loss", gpu(float(step)), step)
        wait_for(lambda: gpu.transfers)
        assert threading.current_thread() not in [thread for thread, _ in gpu.transfers]
    assert files.scalars(tmp_path) == {"loss": [(step, step) for step in range(50)]}


def awkward_values(dtype):
    """Among them the floats on both sides of each bucket's edge."""
    edges = np.array(SummaryWriter(write_to_disk=False).default_bins[500:1100]).astype(dtype)
    beside = [np.nextafter(edges, np.array(end, dtype)) for end in (-np.inf, np.inf)]
    normal = np.random.default_rng(0).normal(size=20_000)
    return np.concatenate([edges, *beside, normal, [np.nan, np.inf, -np.inf]]).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("bins", ["tensorflow", 30, [-1, 0, 0.1, 1]])
def test_a_histogram_is_counted_on_the_device_with_the_same_buckets(tmp_path, gpu, monkeypatch, dtype, bins):
    monkeypatch.setattr("tune_loggers.formats.events.arrays._DEVICE_CHUNK", 8192)
    values = awkward_values(dtype)
    with SummaryWriter(tmp_path) as writer:
        writer.add_histogram("host", values, 0, bins)
        writer.add_histogram("device", gpu(values).requires_grad_(), 0, bins)
    host, device = (value.histo for event in files.events(tmp_path) for value in event.summary.value)
    for field in ("bucket", "bucket_limit", "min", "max", "num"):
        assert getattr(device, field) == getattr(host, field)
    assert device.sum_squares == pytest.approx(host.sum_squares, rel=1e-5)
    assert len(gpu.transfers) == 2
    assert sum(size for _, size in gpu.transfers) < len(values) / 4


@pytest.mark.parametrize("module", ["tensorflow", "jax.numpy"])
def test_the_other_libraries_stack_copy_and_count_alike(module):
    from tune_loggers.core.devices import is_on_device, library_for, scalars_to_host
    from tune_loggers.formats.events.arrays import DeviceNumbers, Numbers

    library = __import__(module, fromlist=["_"])
    make = library.constant if module == "tensorflow" else library.asarray
    scalars = [make(0.5), make([7]), make([[1.5]]), make(True)]
    assert not any(map(is_on_device, scalars))
    assert repr(scalars_to_host([library_for(one).copy(one) for one in scalars])) == "[0.5, 7, 1.5, True]"
    values = awkward_values("float32")
    values[np.abs(values) < 1e-37] = 0  # These libraries have no subnormal numbers.
    host, device, edges = Numbers(values), DeviceNumbers(make(values)), np.linspace(-3, 0, 31)
    assert (device.count, device.low, device.high) == (host.count, host.low, host.high)
    assert device.counts(edges).tolist() == host.counts(edges).tolist()
