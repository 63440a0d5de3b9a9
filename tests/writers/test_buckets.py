"""Summary writers on moto's S3 server."""

import itertools
import os
import pickle
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from support import files
from support.waiting import wait_for

from tune_loggers import DistributedWriter, SummaryWriter

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("staging")]


@pytest.fixture
def run(s3):
    return f"{s3.new_bucket()}/run"


@pytest.fixture
def stored(s3, run, tmp_path):
    """Downloads what the bucket holds now."""
    numbers = itertools.count()
    return lambda: s3.download(run, tmp_path / str(next(numbers)))


@pytest.mark.parametrize("writer_class", [SummaryWriter, DistributedWriter])
@pytest.mark.parametrize("by_uri", [True, False])
def test_flush_close_and_a_later_write(writer_class, by_uri, s3, run, stored, staging, warned):
    writer = writer_class(s3.uri(run)) if by_uri else writer_class(run, filesystem=s3.filesystem)
    for step, finish in enumerate([writer.flush, writer.flush, writer.close, writer.close]):
        writer.add_scalar("x", step, step)
        writer.add_scalars("group", {"a": step}, step)
        writer.add_embedding(np.eye(2), global_step=step)
        finish()
        copy, points = stored(), [(n, n) for n in range(step + 1)]
        assert (files.scalars(copy), files.scalars(copy / "group/a")) == ({"x": points}, {"group": points})
    assert (copy / "projector_config.pbtxt").read_text().count("embeddings {") == 4
    assert len(list(copy.rglob("tensors.tsv"))) == 4
    assert list(staging.iterdir()) == []
    assert warned() == []


def test_own_files_copies_and_uploads_without_a_flush(s3, run, stored, staging):
    def has_all_tags():
        with suppress(FileNotFoundError):  # A piece may be merged while the bucket is downloaded.
            return len(files.scalars(stored())) == 3

    with SummaryWriter(s3.uri(run), upload_every=0.2) as writer:
        Path(writer.get_logdir(), "cfg.json").write_text("{}")
        writer.add_hparams({"lr": 1}, {"m": 2}, writer.get_logdir())
        with pickle.loads(pickle.dumps(writer)) as copy:
            copy.add_scalar("copy", 1, 1)
        writer.add_scalar("x", 1, 1)
        wait_for(has_all_tags)
    assert (stored() / "cfg.json").read_text() == "{}"
    assert list(staging.iterdir()) == []


@pytest.mark.parametrize("writer_class", [SummaryWriter, DistributedWriter])
def test_a_wrong_bucket_raises_at_once(writer_class, s3, staging):
    with pytest.raises(OSError, match="Cannot write logs to s3://no-such-bucket/run"):
        writer_class(s3.uri("no-such-bucket/run"))
    assert not staging.exists()


@pytest.mark.any_version
def test_a_fork_a_kill_and_an_exit_without_close(s3, run, stored, staging):
    code = """
        import multiprocessing, os, sys
        sys.modules["torch"] = None  # tensorboardX would take seconds to import it.
        import tune_loggers
        writer = tune_loggers.SummaryWriter(sys.argv[1], max_queue=2, upload_every=1000)
        writer.add_scalar(sys.argv[2], 1, 1)
        if sys.argv[2] == "killed":
            child = multiprocessing.get_context("fork").Process(target=writer.add_scalar, args=("child", 1, 1))
            child.start()
            child.join()
            writer.flush()
            writer.add_scalar("killed", 2, 2)
            writer.add_scalar("killed", 3, 3)
            os.kill(os.getpid(), 9)
    """
    subprocess.run(files.python_command(code, s3.uri(run), "killed"), check=False, timeout=200)
    assert files.scalars(stored()) == {"killed": [(1, 1)], "child": [(1, 1)]}
    files.run_python(code, s3.uri(run), "next")  # It also uploads what the kill left on this machine.
    assert files.scalars(stored()) == {"killed": [(1, 1), (2, 2), (3, 3)], "child": [(1, 1)], "next": [(1, 1)]}
    assert os.listdir(staging) == []
