import json
import math
import pickle
import tempfile
import threading

import numpy as np
import pytest
import tensorboardX
from hypothesis import given
from hypothesis import strategies as st
from support import files
from support.waiting import wait_for
from tensorboard.compat.proto import event_pb2, graph_pb2
from tensorboardX.summary import scalar as scalar_summary

from tune_loggers import SummaryWriter

RNG = np.random.default_rng(0)
IMAGE, LABELS, SCORES = RNG.integers(0, 256, (3, 8, 8), np.uint8), RNG.integers(0, 2, 50), RNG.random(50)


def same_calls(writer):
    writer.add_scalar("/a b", 0.1, 3, walltime=5)
    for value in (1, True, np.float32(0.5), np.array([2]), 1e300, math.inf):
        writer.add_scalar("kinds", value, np.int64(-2), walltime=5)
    writer.add_scalar("named", 1, walltime=5, display_name="Name")
    with writer.use_metadata(global_step=9, walltime=7):
        writer.add_scalar("default", 1)
        writer.add_scalar("default", 2, 10)
    for bins in ("tensorflow", "auto", 5, [0, 0.5, 1]):
        writer.add_histogram("h", SCORES, 1, bins, walltime=5)
    writer.add_image("image", IMAGE, 1, walltime=5)
    writer.add_image_with_boxes("boxes", IMAGE, np.array([[1, 1, 5, 5]]), 1, walltime=5)
    writer.add_text("text", "hello", 1, walltime=5)
    writer.add_pr_curve("pr", LABELS, SCORES, 1, walltime=5)
    writer.add_mesh("mesh", np.ones((1, 3, 3)), global_step=1, walltime=5)
    writer.add_scalars("group", {"a": 1, "b": 2}, 4, walltime=5)
    writer.add_embedding(np.eye(2), ["a", "b"], global_step=3, tag="a/b")


@pytest.mark.full  # The oldest tensorboardX has no use_metadata.
def test_it_writes_what_tensorboardx_writes(tmp_path):
    def written(writer_class, root):
        with writer_class(root) as writer:
            same_calls(writer)
            writer.export_scalars_to_json(tmp_path / "scalars.json")
        exported = json.loads((tmp_path / "scalars.json").read_text().replace(str(root), ""))
        runs = {run: [e for e in files.events(root / run) if e.summary.value] for run in ("", "group/a", "group/b")}
        others = {p.relative_to(root): p.read_bytes() for p in root.rglob("*.*") if "tfevents" not in p.name}
        return runs, others, exported

    ours = written(SummaryWriter, tmp_path / "ours")
    assert ours == written(tensorboardX.SummaryWriter, tmp_path / "theirs")
    assert (len(ours[0][""]), len(ours[1])) == (19, 3)


@given(st.lists(st.tuples(st.text(), st.floats(), st.integers(-(2**63), 2**63 - 1), st.floats(0, 1e10)), max_size=40))
def test_the_fast_path_is_what_protobuf_reads(scalars):
    with np.errstate(over="ignore"):
        expected = [
            event_pb2.Event(
                wall_time=time,
                step=step,
                summary={"value": [{"tag": scalar_summary(tag, 0).value[0].tag, "simple_value": np.float32(x)}]},
            )
            for tag, x, step, time in scalars
        ]
    with tempfile.TemporaryDirectory() as root:
        with SummaryWriter(root) as writer:
            for scalar in scalars:
                writer.add_scalar(*scalar)
        assert [str(event) for event in files.events(root) if event.summary.value] == list(map(str, expected))


@pytest.mark.parametrize("call", [lambda w: w.add_scalar("x", 1), lambda w: w.add_text("t", "a")])
def test_file_writer_is_none_from_close_until_the_next_call(call, tmp_path):
    writer = SummaryWriter(tmp_path)
    for _ in range(2):
        call(writer)
        assert writer.file_writer.get_logdir() == str(tmp_path)
        writer.close()
        writer.flush()
        assert writer.file_writer is None
    assert sum(len(event.summary.value) for event in files.events(tmp_path)) == 2


def test_only_the_directory_appears_before_the_first_write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with SummaryWriter(comment="_x") as unused, SummaryWriter("off", write_to_disk=False) as off:
        unused.flush()
        same_calls(off)
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "runs", tmp_path / unused.logdir]
    assert unused.logdir.startswith("runs")
    assert unused.logdir.endswith("_x")


def test_writers_opened_in_one_second_keep_their_files(tmp_path):
    for step in range(3):
        with pickle.loads(pickle.dumps(SummaryWriter(log_dir=tmp_path, filename_suffix=".a/b"))) as writer:
            writer.add_scalar("x", step, step)
    writer.add_scalar("x", 3, 3)
    writer.close()
    assert files.scalars(tmp_path) == {"x": [(n, n) for n in range(4)]}
    assert [path.suffix for path in files.event_files(tmp_path)] == [".a_b"] * 4


def test_when_buffered_data_is_written(tmp_path):
    writer = SummaryWriter(tmp_path / "queue", max_queue=3)
    for step in range(4):
        writer.add_scalar("x", 1.0, step)
    assert len(files.scalars(tmp_path / "queue")["x"]) == 3
    writer.flush()
    assert len(files.scalars(tmp_path / "queue")["x"]) == 4
    idle = SummaryWriter(tmp_path / "idle", flush_secs=0.2)
    for step in (1, 2):
        idle.add_scalar("x", 1.0, step)
        wait_for(lambda step=step: len(files.scalars(tmp_path / "idle").get("x", ())) == step, 30)


@pytest.mark.slow
@pytest.mark.any_version
@pytest.mark.usefixtures("no_frameworks")
def test_exit_and_forks(tmp_path):
    code = """
        import atexit, multiprocessing, sys, tune_loggers
        writer = tune_loggers.SummaryWriter(sys.argv[1])
        writer.add_scalar("parent", 1, 1)
        forking = multiprocessing.get_context("fork")
        children = [forking.Process(target=writer.add_scalar, args=(tag, 1, 1)) for tag in "ab"]
        for child in children:
            child.start()
        for child in children:
            child.join()
        writer.add_scalar("parent", 2, 2)
        atexit.register(writer.add_scalar, "parent", 3, 3)
    """
    assert "Traceback" not in files.run_python(code, tmp_path).stderr
    assert files.scalars(tmp_path) == {"a": [(1, 1)], "b": [(1, 1)], "parent": [(1, 1), (2, 2), (3, 3)]}


def test_threads(tmp_path):
    def write(tag):
        for step in range(3000):
            writer.add_scalar(tag, step, step)
            if step % 500 == 0:
                writer.add_text(tag, "x", step)
                writer.flush()

    with SummaryWriter(tmp_path, max_queue=7) as writer:
        threads = [threading.Thread(target=write, args=(tag,)) for tag in "abcd"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert files.scalars(tmp_path) == {tag: [(n, n) for n in range(3000)] for tag in "abcd"}


def test_names_never_leave_the_directory(tmp_path):
    with SummaryWriter(tmp_path / "a" / "logs") as writer:
        writer.add_scalars("..", {"../x": 1, "/abs": 2})
        writer.add_hparams({"a": 1}, {"m": 1}, name="../../y")
        writer.add_embedding(np.eye(2), tag="..")
    assert all(path.is_relative_to(tmp_path / "a" / "logs") for path in tmp_path.rglob("*") if path.is_file())
    assert len(list(tmp_path.rglob("*tfevents*"))) == 4


def test_names_that_differ_only_in_unsafe_characters_stay_apart(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalars("share", {"p<0.5": 1, "p>0.5": 2})
        writer.add_embedding(np.eye(2), tag="x<1")
        writer.add_embedding(np.eye(3), tag="x>1")
    runs = {run.name: files.scalars(run) for run in (tmp_path / "share").iterdir()}
    assert runs == {"p%3C0.5": {"share": [(0, 1)]}, "p%3E0.5": {"share": [(0, 2)]}}
    assert [len(np.loadtxt(path)) for path in sorted(tmp_path.rglob("tensors.tsv"))] == [2, 3]


def test_scalars_export_into_a_directory_that_is_still_to_be_made(tmp_path):
    with SummaryWriter(tmp_path / "new") as writer:
        writer.add_scalars("g", {"a": 1}, 5, walltime=7)
        writer.export_scalars_to_json(tmp_path / "new" / "all.json")
    assert json.loads((tmp_path / "new" / "all.json").read_text()) == {str(tmp_path / "new/g/a"): [[7, 5, 1]]}


def test_a_node_is_renamed_twice_in_every_kind_of_edge(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_node_raw("out", input=["a", "a:1", "^a", "ab"])
        writer.add_node_raw("a")
        writer.add_node_raw("ab", input="a")
        writer.add_node_raw_name_suffix("a", "1")
        writer.add_node_raw_name_suffix("a1", "2")
        writer.add_graph_by_node_raw_list()
    (graph,) = (graph_pb2.GraphDef.FromString(event.graph_def) for event in files.events(tmp_path) if event.graph_def)
    edges = {node.name: list(node.input) for node in graph.node}
    assert edges == {"out": ["a12", "a12:1", "^a12", "ab"], "a12": [], "ab": ["a12"]}


@pytest.mark.parametrize("arguments", [([1, 2], 0), ("1", 0), (1.0, 2**63), (1.0, 0, math.nan)])
def test_a_bad_scalar_raises_at_its_call_and_costs_no_other(arguments, tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("x", 1, 1)
        with pytest.raises(ValueError, match="must"):
            writer.add_scalar("x", *arguments)
    assert files.scalars(tmp_path) == {"x": [(1, 1)]}


def test_a_failed_write_is_retried(tmp_path, warned):
    (blocker := tmp_path / "logs").touch()
    with SummaryWriter(blocker) as writer:
        writer.add_scalar("x", 1, 1)
        writer.flush()
        blocker.unlink()
        writer.add_scalar("x", 2, 2)
    assert files.scalars(blocker) == {"x": [(1, 1), (2, 2)]}
    assert len(warned()) == 1


def test_unknown_nodes(tmp_path):
    writer = SummaryWriter(tmp_path)
    writer.add_node_raw("dense", input="inptu")
    writer.add_node_raw("input")
    for call in (
        writer.add_graph_by_node_raw_list,
        lambda: writer.add_node_raw_name_suffix("inptu", "_1"),
        lambda: writer.add_node_raw_attributes("inptu", "x"),
    ):
        with pytest.raises(ValueError, match=r"no node named 'inptu'.*Did you mean 'input'"):
            call()
    with pytest.raises(ValueError, match="already"):
        writer.add_node_raw("input")
    with pytest.raises(TypeError, match="torch module"):
        writer.add_graph("model")


def test_use_metadata_is_per_thread(tmp_path):
    with SummaryWriter(tmp_path) as writer, writer.use_metadata(global_step=5):
        other = threading.Thread(target=writer.add_scalar, args=("other", 1))
        other.start()
        other.join()
        writer.add_scalar("own", 1)
    assert files.scalars(tmp_path) == {"other": [(0, 1)], "own": [(5, 1)]}


def test_sub_runs_are_purged_too_and_hparams_can_join_the_run_itself(tmp_path):
    with SummaryWriter(tmp_path, purge_step=5) as writer:
        for name in (".", str(tmp_path)):
            writer.add_scalars("g", {"a": 1}, 5)
            writer.add_hparams({"lr": 1}, {}, name)
    assert [event.step for event in files.events(tmp_path / "g/a") if event.HasField("session_log")] == [5, 5]
    assert len(files.hparams_records(tmp_path, "session_start_info")) == 2
