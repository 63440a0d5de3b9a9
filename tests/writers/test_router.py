"""DistributedWriter without Ray: alone, and over a message bus between real processes."""

import multiprocessing
import pickle
import queue
import threading

import pytest
from support import files
from support.bus import Bus, log_over_a_lossy_bus

from tune_loggers import DistributedWriter

pytestmark = pytest.mark.any_version


@pytest.mark.slow
@pytest.mark.usefixtures("no_frameworks")
def test_over_a_lossy_bus(tmp_path):
    context = multiprocessing.get_context("forkserver")  # A plain fork can crash once Ray has run here.
    with context.Manager() as manager:
        inboxes = [manager.Queue() for _ in range(3)]
        workers = [context.Process(target=log_over_a_lossy_bus, args=(inboxes, index, tmp_path)) for index in (1, 2)]
        for worker in workers:
            worker.start()
        with DistributedWriter(tmp_path / "logs").plugin(Bus(inboxes, 0, drop=1), is_writer=True) as writer:
            writer.add_scalar("own", 1, 1)
            for worker in workers:
                worker.join()
        inboxes[0].put(None)
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert files.scalars(tmp_path / "logs") == {
        "own": [(1, 1)],
        **{w: [(n, n) for n in range(2000)] for w in ("w1", "w2")},
    }
    assert len(files.event_files(tmp_path / "logs")) == 1
    assert not any((tmp_path / "unused").iterdir())


def test_a_bus_without_a_writer_is_an_error(tmp_path):
    writer = DistributedWriter(tmp_path, timeout=0.1).plugin(Bus([queue.Queue()], 0))
    writer.add_scalar("x", 1, 1)
    with pytest.raises(RuntimeError, match=r"is_writer=True.*1 call"):
        writer.flush()


def test_without_ray_or_an_active_router_it_writes_locally(tmp_path):
    with pytest.raises(RuntimeError, match="no root writer"):  # No other test makes one in this process.
        DistributedWriter.get_instance()
    root = DistributedWriter.get_instance(tmp_path)
    assert DistributedWriter.get_instance() is root
    root.plugin(type("Idle", (), {"is_active": False})())
    for writer in (root, root.with_prefix("a"), pickle.loads(pickle.dumps(root.with_prefix("a").with_prefix("b")))):
        writer.add_scalar("x", 1, 1)
        writer.close()
    assert set(files.scalars(tmp_path)) == {"x", "a/x", "a/b/x"}


def test_logging_from_the_buss_own_thread_through_an_earlier_view(tmp_path):
    inboxes, logged = [queue.Queue(), queue.Queue()], threading.Event()
    DistributedWriter(tmp_path / "logs").plugin(Bus(inboxes, 0), is_writer=True)
    worker = DistributedWriter(tmp_path / "unused", timeout=20)
    view = worker.with_prefix("w")
    worker.plugin(bus := Bus(inboxes, 1))
    bus.on("episode", lambda: (view.add_scalar("x", 1, 1), logged.set()))
    bus.emit("episode")
    assert logged.wait(10)
    view.flush()
    assert files.scalars(tmp_path / "logs") == {"w/x": [(1, 1)]}


def test_flush_raises_while_the_owner_cannot_write(tmp_path):
    inboxes = [queue.Queue(), queue.Queue()]
    (blocker := tmp_path / "logs").touch()
    DistributedWriter(blocker).plugin(Bus(inboxes, 0), is_writer=True)
    worker = DistributedWriter(tmp_path).plugin(Bus(inboxes, 1))
    worker.add_scalar("x", 1, 1)
    with pytest.raises(RuntimeError, match="cannot write"):
        worker.flush()
    blocker.unlink()
    worker.flush()
    assert files.scalars(blocker) == {"x": [(1, 1)]}


def test_a_writer_on_a_bus_cannot_be_pickled(tmp_path):
    writer = DistributedWriter(tmp_path).plugin(Bus([queue.Queue()], 0))
    for one in (writer, writer.with_prefix("a")):
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(one)
