"""What particular stores and mounts do. S3 is a server on loopback; the others are stand-ins."""

import errno
import fcntl
import io
import os
import pickle
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from pyarrow import fs
from support import files
from support.faults import Bucket
from support.limits import set_limit
from support.logs import ALL
from support.waiting import wait_for

from tune_loggers import read_results, tf2_logger_creator_factory

pytestmark = pytest.mark.usefixtures("staging")


def open_run(place, upload_every=1e6, **options):
    return tf2_logger_creator_factory("run", place, unique=False, loggers=ALL, upload_every=upload_every, **options)({})


def log_and_flush(logger, numbers):
    for n in numbers:
        logger.on_result({"n": n})
        logger.flush()


def in_each_file(logdir):
    found = files.csv_rows(logdir), files.json_rows(logdir)
    return [*([int(row["n"]) for row in rows] for rows in found), [n for _, n in files.scalars(logdir)["n"]]]


@pytest.mark.slow
@pytest.mark.parametrize("code", ["ExpiredToken", "AccessDenied"])
def test_credentials_that_expire_or_a_permission_that_is_withdrawn(code, s3, tmp_path, warned):
    with open_run(s3.uri(bucket := s3.new_bucket()), upload_every=0.05) as logger:
        log_and_flush(logger, [0])
        with s3.refusing(code, "PUT", "POST", "GET", "HEAD", "DELETE"):
            logger.on_result({"n": 1})
            wait_for(warned)
            logger.on_result({"n": 2})
        wait_for(lambda: len(read_results(s3.uri(bucket))) == 3)
    assert in_each_file(s3.download(bucket, tmp_path) / "run") == [[0, 1, 2]] * 3
    (warning,) = warned()
    assert "wait on this machine" in warning


@pytest.mark.slow
def test_no_permission_to_write_raises_at_once(s3):
    uri = s3.uri(s3.new_bucket())
    with s3.refusing("AccessDenied", "PUT", "POST"), pytest.raises(OSError, match=r"Cannot write logs.*ACCESS_DENIED"):
        open_run(uri)


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [2, 12])
@pytest.mark.any_version
def test_no_permission_to_delete(rounds, s3, tmp_path, staging, monkeypatch, warned):
    set_limit(monkeypatch, "_WRITES_WHILE_YOUNG", 1)
    set_limit(monkeypatch, "_MERGED_WHILE_YOUNG", 2)
    uri = s3.uri(bucket := s3.new_bucket())
    with s3.refusing("AccessDenied", "DELETE"), open_run(uri) as logger:
        log_and_flush(logger, range(rounds))
        with s3.recording() as requests:
            logger.flush()
    assert requests == []
    assert list(read_results(uri)["n"]) == list(range(rounds))
    assert in_each_file(logdir := s3.download(bucket, tmp_path / "copy") / "run") == [list(range(rounds))] * 3
    assert list(logdir.glob("result.json.at*"))
    assert not list(staging.iterdir())
    (warning,) = warned()
    assert "Cannot delete" in warning


class Mount:
    """A directory in which ``on_write(path, is_reopened)`` is called before each write to a file."""

    def __init__(self, path, monkeypatch):
        self.path, self.on_write = path, lambda path, is_reopened: None
        real_open, real_os_open, real_write, descriptors, mount = open, os.open, os.write, {}, self

        class File(io.FileIO):
            def write(self, data):
                mount.on_write(self.name, self.is_reopened)
                return super().write(data)

        def opening(name, mode="r", *args, **kwargs):
            if not str(name).startswith(str(path)) or mode not in ("wb", "r+b"):
                return real_open(name, mode, *args, **kwargs)
            is_reopened, file = os.path.exists(name), File(name, mode)
            file.is_reopened = is_reopened
            return file

        def os_opening(name, *args, **kwargs):
            is_reopened, descriptor = os.path.exists(name), real_os_open(name, *args, **kwargs)
            descriptors[descriptor] = str(name), is_reopened
            return descriptor

        def writing(descriptor, data):
            if descriptors.get(descriptor, [""])[0].startswith(str(path)):
                self.on_write(*descriptors[descriptor])
            return real_write(descriptor, data)

        monkeypatch.setattr("builtins.open", opening)
        monkeypatch.setattr(os, "open", os_opening)
        monkeypatch.setattr(os, "write", writing)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    return Mount(tmp_path / "my mount", monkeypatch)


def test_mountpoint_lets_a_file_be_opened_again_but_not_written(mount, monkeypatch, warned):
    def refuse(path, is_reopened):
        if is_reopened:
            raise OSError(errno.EBADF, "Bad file descriptor")

    def replace(old, new, real=os.replace):
        if str(old).startswith(str(mount.path)):
            raise OSError(errno.ENOSYS, "Function not implemented")
        real(old, new)

    mount.on_write = refuse
    monkeypatch.setattr(os, "replace", replace)
    with open_run(mount.path) as logger:
        log_and_flush(logger, range(50))
        assert list(read_results(mount.path)["n"]) == list(range(50))
    assert in_each_file(mount.path / "run") == [list(range(50))] * 3
    assert warned() == []


@pytest.mark.parametrize(
    ("kind", "is_bucket"),
    [
        ("my-bucket {} fuse.gcsfuse", True),
        ("my-bucket {} fuse", True),
        ("x {} fuse.fuse-overlayfs", False),
        ("s3fs:/x {} nfs4", False),
    ],
)
def test_gcsfuse_is_never_appended_to(kind, is_bucket, mount, tmp_path, monkeypatch):
    """It would upload the whole file again each time."""
    line = kind.format(str(mount.path).replace(" ", "\\040"))
    (tmp_path / "mounts").write_text(f"/dev/sda / ext4 rw 0 0\n{line} rw 0 0\n")
    set_limit(monkeypatch, "_MOUNTS_FILE", str(tmp_path / "mounts"))
    appends = []
    mount.on_write = lambda path, is_reopened: appends.append(is_reopened)
    with open_run(mount.path) as logger:
        log_and_flush(logger, range(20))
    assert any(appends) != is_bucket
    assert in_each_file(mount.path / "run") == [list(range(20))] * 3


def test_a_slow_mount_holds_up_no_result(mount, warned):
    answers, waiting = threading.Event(), set()
    with open_run(mount.path.as_uri(), upload_every=0.01) as logger:
        mount.on_write = lambda *_: waiting.add(threading.current_thread()) or answers.wait(60)
        try:
            for n in range(20):
                logger.on_result({"n": n})
                wait_for(lambda: waiting)
            assert threading.current_thread() not in waiting
            assert not (mount.path / "run" / "result.json").exists()
        finally:
            answers.set()
    assert (in_each_file(mount.path / "run"), warned()) == ([list(range(20))] * 3, [])


def test_on_windows_a_file_that_another_program_has_open_is_replaced_later(mount, monkeypatch, warned):
    is_open_elsewhere = threading.Event()

    def check(path):
        if is_open_elsewhere.is_set() and Path(path) == mount.path / "run" / "progress.csv":
            raise PermissionError(errno.EACCES, "The file is being used by another process")

    mount.on_write = lambda path, is_reopened: check(path)
    monkeypatch.setattr(os, "replace", lambda old, new, real=os.replace: check(new) or real(old, new))
    with open_run(mount.path.as_uri(), upload_every=0.02) as logger:
        log_and_flush(logger, [0])
        is_open_elsewhere.set()
        log_and_flush(logger, [1])
        logger.on_result({"n": 2, "new": 1})
        wait_for(warned)
        assert files.csv_rows(mount.path / "run") == [{"n": "0"}]
        is_open_elsewhere.clear()
    assert in_each_file(mount.path / "run") == [[0, 1, 2]] * 3
    assert not list(mount.path.rglob("*.at0*"))


def test_on_cifs_a_locked_file_cannot_be_written(mount, warned):
    def refuse_if_locked(path, is_reopened):
        with open(path, "rb") as stream:
            try:
                fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                raise PermissionError(errno.EACCES, "Permission denied") from None

    mount.on_write = refuse_if_locked
    with open_run(mount.path) as logger:
        log_and_flush(logger, range(3))
    assert len(files.record(mount.path / "run", "ended")) == 1
    assert (in_each_file(mount.path / "run"), warned()) == ([[0, 1, 2]] * 3, [])


class Azure(Bucket):
    """As pyarrow's: a blob is emptied when it is opened for writing, and can be copied but not moved."""

    def __init__(self):
        super().__init__(protocol="abfs")

    def open_output_stream(self, path, metadata):
        self.objects[path] = b""
        return super().open_output_stream(path, metadata)

    def copy_file(self, source, target):
        self._request("copy", target)
        self.objects[target] = self.objects[source]


def test_on_azure_no_blob_is_ever_left_empty():
    azure, sizes = Azure(), []
    azure.before = lambda request, path: sizes.extend(len(v) for k, v in azure.objects.items() if ".tmp" not in k)
    with open_run("container", filesystem=azure.filesystem) as logger:
        log_and_flush(logger, range(25))
    assert min(sizes) > 0
    assert list(read_results("container", filesystem=azure.filesystem)["n"]) == list(range(25))
    assert not [path for path in azure.objects if ".tmp" in path]


@pytest.mark.parametrize(
    "uri",
    [
        "abfs://container@account.dfs.core.windows.net/runs",
        "abfss://container:hunter2@account.dfs.core.windows.net/runs?x=1",
        "abfs://account.blob.core.windows.net/container/runs",
        "abfs://:hunter2@account.blob.core.windows.net/container/runs",
        "abfs://container/runs",
    ],
)
def test_an_azure_uri_may_name_its_container_before_the_account(uri):
    with open_run(uri, filesystem=(azure := Azure()).filesystem) as logger:
        logger.on_result({"n": 1})
    assert "container/runs/run/result.json" in azure.objects
    with pytest.raises(FileNotFoundError, match="://container/other does not exist"):
        read_results(uri.replace("runs", "other"), filesystem=azure.filesystem)


class Unavailable(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(503)

    do_GET = do_PUT = do_POST  # noqa: N815

    def log_message(self, *arguments):
        pass


@pytest.mark.slow
def test_gcs_does_not_retry_for_a_quarter_of_an_hour(monkeypatch):
    set_limit(monkeypatch, "_GCS_RETRY_SECONDS", 1)
    with ThreadingHTTPServer(("127.0.0.1", 0), Unavailable) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        gcs = fs.GcsFileSystem(anonymous=True, scheme="http", endpoint_override=f"127.0.0.1:{server.server_port}")
        try:
            with pytest.raises(OSError, match="Cannot write logs to gs://bucket"):
                open_run("bucket", filesystem=gcs)
        finally:
            server.shutdown()


@pytest.mark.slow
def test_a_pickled_logger_goes_on_in_its_bucket(s3, tmp_path):
    bucket = s3.new_bucket()
    with open_run(s3.uri(bucket)) as logger:
        log_and_flush(logger, [0, 1])
        pickled = pickle.dumps(logger)
    with pickle.loads(pickled) as copy:
        copy.on_result({"n": 2})
    assert in_each_file(s3.download(bucket, tmp_path / "stored") / "run") == [[0, 1, 2]] * 3
