"""What reading a bucket costs in requests, and that it sees what is there now."""

import threading
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from pyarrow import fs
from support import cli
from support.faults import Bucket
from support.logs import ALL, iterations, log

from tune_loggers import CSVLogger, JsonLogger, TF2Logger, read_results, read_trials


def upload(s3, directory):
    path = f"{s3.new_bucket()}/exp"
    fs.copy_files(str(directory), path, destination_filesystem=s3.filesystem, use_threads=False)
    return s3.uri(path)


def in_memory(directory):
    bucket = Bucket()
    bucket.objects = {f"b/{p.relative_to(directory)}": p.read_bytes() for p in directory.rglob("*") if p.is_file()}
    return bucket


@pytest.mark.slow
@pytest.mark.parametrize("loggers", [ALL, [CSVLogger, TF2Logger], [JsonLogger]])
def test_a_closed_trial_takes_two_requests_for_each_of_three_files(loggers, s3, tmp_path):
    for number in range(8):
        log(tmp_path / f"t{number}", iterations(*range(1, 1500), note='a, "b"'), {"lr": number}, loggers=loggers)
    uri = upload(s3, tmp_path)
    with s3.recording() as requests:
        frame = read_results(uri)
    pd.testing.assert_frame_equal(frame, read_results(tmp_path))
    assert sum(bool(request.key) for request in requests) <= 8 * 6  # pyarrow asks for each file's size first.
    assert sum(not request.key for request in requests) <= 5


@pytest.mark.slow
def test_files_with_other_line_ends_read_as_on_a_disk(s3, tmp_path, warned):
    texts = {
        "in_a_cell/progress.csv": b'step,note\n1,"a\rb"\n',
        "windows/progress.csv": b"step,x\r\n1,2\r\n2,3\r\n",
        "mac/progress.csv": b"step,x\r1,2\r2,3\r",
        "marked/progress.csv": b"\xef\xbb\xbfstep,x\n1,2\n\n2,3\n",
        "control/progress.csv": b"step,note\n1,a\x01b\n",
        "wide/progress.csv": "step,note\n1,č\n".encode("utf-16"),
        "torn/result.json": b'{"step": 1}\n{"step": 2',
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(text)
    expected, warnings = read_results(tmp_path), len(warned())
    assert expected["trial"].nunique() == len(texts)
    pd.testing.assert_frame_equal(read_results(upload(s3, tmp_path)), expected)
    assert len(warned()) == 2 * warnings


@pytest.mark.parametrize("file", ["run.jsonl", "tfevents"])
def test_trials_are_read_side_by_side(file, tmp_path):
    for number in range(12):
        log(tmp_path / f"t{number}", iterations(1), loggers=[TF2Logger])
    bucket, all_asking = in_memory(tmp_path), threading.Barrier(12, timeout=30)
    bucket.before = lambda request, path: file in path and all_asking.wait()
    assert len(read_trials("b", filesystem=bucket.filesystem, strict=True)) == 12
    assert not all_asking.broken


@pytest.mark.slow
@pytest.mark.any_version
def test_a_watch_lists_no_checkpoint(s3, tmp_path):
    def listed_bytes(files):
        for number in range(8):
            checkpoint = log(tmp_path / str(files) / f"t{number}", iterations(1)) / "checkpoint_000000"
            checkpoint.mkdir()
            for index in range(files):
                (checkpoint / f"shard_{index}").touch()
        with cli.watching(upload(s3, tmp_path / str(files))) as refresh, s3.recording() as requests:
            assert refresh().startswith("8 trials")
        assert not any(request.key for request in requests)
        return sum(request.received for request in requests)

    assert listed_bytes(6) == listed_bytes(1)


def test_a_trial_whose_listing_fails_is_named(tmp_path):
    for name in "ab":
        log(tmp_path / name, iterations(1))

    def refuse(request, path):
        if path == "b/a":
            raise PermissionError("refused")

    (bucket := in_memory(tmp_path)).before = refuse
    frame = read_results("b", filesystem=bucket.filesystem)
    assert (list(frame["trial"]), frame.attrs["unreadable"]) == (["b"], {"a": "PermissionError: refused"})


class Caching(MemoryFileSystem):
    """Keeps each listing until it is told to forget them, as s3fs and gcsfs do."""

    def ls(self, path, detail=True, **kwargs):
        if path not in self.dircache:
            self.dircache[path] = super().ls(path, detail=True)
        return self.dircache[path] if detail else [entry["name"] for entry in self.dircache[path]]

    def find(self, *args, **kwargs):
        return fsspec.AbstractFileSystem.find(self, *args, **kwargs)

    def invalidate_cache(self, path=None):
        self.dircache.clear()


def test_new_trials_show_through_a_listing_cache(tmp_path):
    caching, root = Caching(skip_instance_cache=True), f"/{tmp_path.name}"
    for count, name in enumerate("ab", 1):
        for path in log(tmp_path / name, iterations(1)).iterdir():
            MemoryFileSystem().pipe(f"{root}/{name}/{path.name}", path.read_bytes())
        assert len(read_trials(root, filesystem=caching)) == count


class LikeS3fs(MemoryFileSystem):
    """It has a file's time under a name that pyarrow does not look for, and in ``modified``."""

    protocol = ("s3", "s3a")


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: fs.PyFileSystem(fs.FSSpecHandler(inner))])
def test_a_run_on_s3fs_has_its_time_and_uri(wrap, tmp_path):
    (log(tmp_path / "t", iterations(1)) / "checkpoint_000000").mkdir()
    (tmp_path / "t" / "checkpoint_000000" / "weights").touch()
    (tmp_path / "t" / "run.jsonl").unlink()
    started, root = pd.Timestamp.now("UTC").floor("s"), f"/{tmp_path.name}"
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        LikeS3fs().pipe(f"{root}/{path.relative_to(tmp_path)}", path.read_bytes())
    (trial,) = read_trials(root, filesystem=wrap(LikeS3fs())).to_dict("records")
    assert started <= trial["updated"] <= pd.Timestamp.now("UTC")
    assert trial["checkpoint"] == f"s3://{root}/t/checkpoint_000000"
