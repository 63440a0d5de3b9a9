"""DistributedWriter on a real two-node cluster."""

import os
import signal
import threading
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray
from ray import tune
from support import files
from support.clusters import two_nodes
from support.limits import set_limit
from support.waiting import wait_for

from tune_loggers import DistributedWriter, read_results

pytestmark = pytest.mark.slow

NEAR, FAR = {"resources": {"near": 1}}, {"resources": {"far": 1}}


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with two_nodes(2, {"near": 4}, {"far": 4}):
        yield


def writer_and_owner(logdir, **options):
    """A new writer, and the one actor that it has started."""
    before = ray.util.list_named_actors(all_namespaces=True)
    writer = DistributedWriter(logdir, **options)
    (new,) = (actor for actor in ray.util.list_named_actors(all_namespaces=True) if actor not in before)
    return writer, ray.get_actor(**new)


def call_in(actor, function):
    return ray.get(actor.__ray_call__.remote(lambda _: function()))


def delay_the_sending_thread(seconds):
    set_limit(pytest.MonkeyPatch(), "_BATCH_GAP_SECONDS", seconds)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.any_version
def test_four_workers_that_never_flush(tmp_path):
    @ray.remote
    def work(writer, index):
        writer = writer.with_prefix(f"w{index}")
        for step in range(50_000):
            writer.add_scalar("x", step, step)
        return ray.get_runtime_context().get_node_id()

    writer, owner = writer_and_owner(tmp_path)
    nodes = ray.get([work.options(**(FAR if index % 2 else NEAR)).remote(writer, index) for index in range(4)])
    frame = read_results(tmp_path, all_rows=True)  # even before the root flushes
    for index in range(4):
        assert list(frame[f"w{index}/x"].dropna()) == list(range(50_000))
    assert len(files.event_files(tmp_path)) == 1
    owners_node = call_in(owner, lambda: ray.get_runtime_context().get_node_id())
    assert owners_node == ray.get_runtime_context().get_node_id()  # On loopback, the driver may join either node.
    assert len(set(nodes)) == 2
    writer.close()


@ray.remote(**FAR)
class Worker:
    def __init__(self, writer):
        self.writer = writer

    def write(self, tag, count):
        for step in range(count):
            self.writer.add_scalar(tag, step, step, walltime=1000 + step)

    def call(self, method, *arguments):
        getattr(self.writer, method)(*arguments)

    def die(self):
        self.write("dying", 500)
        os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.any_version
def test_actors_close_flush_and_die_on_their_own(tmp_path):
    with DistributedWriter(tmp_path) as writer:
        first, second = Worker.remote(writer), Worker.remote(writer)
        ray.get([first.write.remote("flushed", 300), first.call.remote("flush")])
        points = [(event.step, event.wall_time) for event in files.events(tmp_path) if event.summary.value]
        assert points == [(step, 1000 + step) for step in range(300)]
        ray.get(first.call.remote("close"))
        with pytest.raises(ray.exceptions.RayActorError):
            ray.get(first.die.remote())
        ray.get(second.call.remote("add_scalars", "group", {"a": 1}))
        ray.get(second.call.remote("add_embedding", np.eye(2)))
        ray.get(second.write.remote("unflushed", 3000))
    found = files.scalars(tmp_path)
    assert len(found["unflushed"]) == 3000
    assert found["dying"] == [(n, n) for n in range(len(found["dying"]))]
    assert files.scalars(tmp_path / "group" / "a") == {"group": [(0, 1)]}
    assert (tmp_path / "00000/default/tensors.tsv").exists()
    assert len(files.event_files(tmp_path)) == 1


def test_trials_that_never_flush(tmp_path):
    def train(config):
        tune.report({"done": False})
        delay_the_sending_thread(3)  # as a busy machine may
        for step in range(2000):
            config["writer"].add_scalar(f"t{config['n']}", step, step)
        if config["n"]:  # One trial returns, and Tune stops the other.
            tune.report({"done": True})

    with DistributedWriter(tmp_path / "logs") as writer:
        space = {"n": tune.grid_search([0, 1]), "writer": writer}
        tune.Tuner(train, param_space=space, run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0)).fit()
    assert {tag: len(points) for tag, points in files.scalars(tmp_path / "logs").items()} == {"t0": 2000, "t1": 2000}


def test_a_tasks_variables_are_left_alone(tmp_path):
    @ray.remote
    def work(writer):
        model = np.zeros(3)
        reference = weakref.ref(model)
        for step in range(100):
            writer.add_scalar("x", step, step)
        del model
        return reference() is None, sorted(locals())

    with DistributedWriter(tmp_path) as writer:
        assert ray.get(work.remote(writer)) == (True, ["reference", "step", "writer"])


def test_calls_from_a_thread_of_the_task_are_written_before_its_result(tmp_path):
    @ray.remote(max_calls=1)
    def work(writer):
        delay_the_sending_thread(30)
        thread = threading.Thread(target=lambda: [writer.add_scalar("x", step, step) for step in range(3000)])
        thread.start()
        thread.join()

    with DistributedWriter(tmp_path) as writer:
        ray.get(work.remote(writer))
        assert len(files.scalars(tmp_path)["x"]) == 3000


def test_a_dead_owner_is_an_error(tmp_path):
    writer, owner = writer_and_owner(tmp_path)
    worker = Worker.remote(writer)
    ray.get([worker.write.remote("x", 1), worker.call.remote("flush")])
    pid = call_in(owner, os.getpid)
    ray.kill(owner)
    wait_for(lambda: has_ended(pid))
    for call in (lambda: ray.get(worker.write.remote("x", 1)), lambda: writer.add_scalar("x", 1), writer.close):
        with pytest.raises(RuntimeError, match=r"owns the event file.*is dead"):
            call()


@pytest.mark.any_version
def test_a_stalled_owner_holds_callers_back_and_then_times_out(tmp_path):
    writer, owner = writer_and_owner(tmp_path, timeout=2)
    pid = call_in(owner, os.getpid)
    writer.add_scalar("x", 1.0, 0)
    os.kill(pid, signal.SIGSTOP)
    steps = iter(range(10**6))
    try:
        with pytest.raises(RuntimeError, match="did not answer in 2 s"):
            list(map(lambda step: writer.add_scalar("x", 1.0, step), steps))  # noqa: C417
    finally:
        os.kill(pid, signal.SIGCONT)
    assert next(steps) <= 20_001
    with suppress(RuntimeError):  # The background thread may have met the time-out too.
        writer.close()


@pytest.mark.any_version
def test_a_writer_made_before_ray_and_never_closed(tmp_path):
    code = """
        import sys, ray, tune_loggers
        from copy import deepcopy
        writer = tune_loggers.DistributedWriter(sys.argv[1])
        writer.add_scalar("x", 0, 0)
        early_copy = deepcopy(writer)  # as a Tuner makes of its config
        ray.init(address=sys.argv[2])

        @ray.remote
        def work(copy):
            copy.add_scalar("x", 1, 1)

        ray.get(work.remote(early_copy))
        for step in range(2, 100):
            writer.add_scalar("x", step, step)
    """
    done = files.run_python(code, tmp_path, ray.get_runtime_context().gcs_address)
    assert files.scalars(tmp_path) == {"x": [(n, n) for n in range(100)]}
    assert len(files.event_files(tmp_path)) == 2  # one from before Ray, and the owner's: the task made none
    assert "failed" not in done.stderr


@pytest.mark.any_version
def test_a_task_whose_worker_exits_and_whose_writer_is_a_global(tmp_path):
    @ray.remote(max_calls=1)  # as every GPU task is
    def work(tag):
        for step in range(5000):
            writer.add_scalar(tag, step, step)

    with DistributedWriter(tmp_path) as writer:
        ray.get([work.remote(tag) for tag in "abc"])
    assert {tag: len(points) for tag, points in files.scalars(tmp_path).items()} == dict.fromkeys("abc", 5000)


@pytest.mark.any_version
def test_a_bucket(s3, tmp_path):
    name = os.urandom(4).hex()
    run = f"{s3.new_bucket()}/{name}"
    # The cluster began before the server, so its workers lack the keys in their environment.
    with DistributedWriter(s3.uri(f"test:test@{run}")) as writer:
        worker = Worker.remote(writer)
        ray.get([worker.write.remote("x", 100), worker.call.remote("flush")])
        assert len(files.scalars(s3.download(run, tmp_path / "flushed"))["x"]) == 100
        ray.get(worker.write.remote("y", 100))
    assert len(files.scalars(s3.download(run, tmp_path / "closed"))["y"]) == 100
    assert not list(Path(os.environ["TUNE_LOGGERS_STAGING"]).glob(f"*/files/{name}"))
