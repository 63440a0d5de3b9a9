"""Bytes and requests to an S3 server on loopback, beside peers; and many runs, and a week, in a simulated bucket."""

import io
import json
import logging
import os
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout
from unittest import mock

import numpy as np
import tensorboardX
from moto.server import ThreadedMotoServer
from pyarrow import BufferReader, PythonFile, fs
from ray import tune

from benchmarks import workloads
from benchmarks.measure import Stopwatch, fit_quietly, require_same, scaled
from tune_loggers import LOGGERS, JsonLogger, SummaryWriter, logger_callbacks, read_results, tf2_logger_creator_factory
from tune_loggers.cli import main

FORMATS = [*LOGGERS, JsonLogger]
LATENCY = 0.04
LOGS = ("result.json", "progress.csv", "tfevents", "run.jsonl", "params.")


@contextmanager
def counting_server():
    """Yields the file system, and what the server has seen of all requests, and of those that name a log file."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server, seen = ThreadedMotoServer("127.0.0.1", 0, verbose=False), Counter()
    server.start()
    application = server._server.app

    def counted(environment, start_response):
        seen.update(all=1)
        if any(name in environment["PATH_INFO"] for name in LOGS):
            size = environment.get("HTTP_X_AMZ_DECODED_CONTENT_LENGTH") or environment.get("CONTENT_LENGTH") or 0
            seen.update(requests=1, bytes=int(size) * (environment["REQUEST_METHOD"] == "PUT"))
        return application(environment, start_response)

    server._server.app = counted
    endpoint = "127.0.0.1:{1}".format(*server.get_host_and_port())
    keys = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}
    try:
        with mock.patch.dict(os.environ, keys, S3_ENDPOINT=f"http://{endpoint}", AWS_EC2_METADATA_DISABLED="true"):
            options = {"access_key": "test", "secret_key": "test", "region": "us-east-1", "scheme": "http"}
            yield fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True, **options), seen
    finally:
        server.stop()


def measure(name, work, filesystem, seen):
    """``work`` logs to a new bucket. Returns the table that it stored."""
    filesystem.create_dir(bucket := f"bucket-{os.urandom(4).hex()}")
    seen.clear()
    work(bucket)
    uploaded, requests = seen["bytes"], seen["requests"]
    infos = filesystem.get_file_info(fs.FileSelector(bucket, recursive=True))
    stored = sum(info.size for info in infos if info.is_file and any(log in info.base_name for log in LOGS))
    print(f"Uploads, {name}: {uploaded / stored:.1f}x of {stored:,} stored bytes, in {requests:,} requests", flush=True)
    return read_results(bucket, filesystem=filesystem)


def sweeps(filesystem, seen):
    results = workloads.nested_floats(100, scaled(150))

    def train(config):
        for result in results:
            time.sleep(0.2)
            tune.report(result)

    def sweep(callbacks):
        def work(bucket):
            run_config = tune.RunConfig(
                storage_path=bucket, storage_filesystem=filesystem, callbacks=callbacks, verbose=0
            )
            fit_quietly(tune.Tuner(train, run_config=run_config))

        return work

    with mock.patch.dict(os.environ, TUNE_GLOBAL_CHECKPOINT_S="1"):
        sides = {"a trial, our callbacks": logger_callbacks(upload_every=1), "a trial, Ray's": []}
        tables = [measure(name, sweep(callbacks), filesystem, seen) for name, callbacks in sides.items()]
    require_same(*(list(table["group_0/metric_0"]) for table in tables), "results")


def writers(filesystem, seen):
    def flushing(make):
        def work(bucket):
            with make(bucket) as writer:
                for step in range(scaled(200)):
                    for index in range(20):
                        writer.add_scalar(f"metric_{index}", step, step)
                    while not getattr(getattr(writer.file_writer, "event_writer", None), "_event_queue", Idle).empty():
                        time.sleep(0.001)  # tensorboardX's flush does not wait for its own queue.
                    writer.flush()

        return work

    sides = {
        "our SummaryWriter": lambda bucket: SummaryWriter(f"{bucket}/run", filesystem=filesystem),
        "tensorboardX's": lambda bucket: tensorboardX.SummaryWriter(f"s3://{bucket}/run"),
    }
    tables = [measure(name, flushing(make), filesystem, seen) for name, make in sides.items()]
    require_same(*(list(table["metric_19"]) for table in tables), "scalars")


class Idle:
    empty = staticmethod(lambda: True)


def requests(filesystem, seen):
    filesystem.create_dir(bucket := f"bucket-{os.urandom(4).hex()}")
    creator = tf2_logger_creator_factory("run", bucket, loggers=FORMATS, filesystem=filesystem, upload_every=1e6)
    rounds = []
    with creator({"lr": 0.1}) as logger:
        for result in workloads.nested_floats(10, scaled(300)):
            seen.clear()
            logger.on_result(result)
            logger.flush()
            rounds.append(seen["all"])
    print(
        f"Requests a round, of {len(rounds)}: {np.median(rounds):.0f} at the median, {np.mean(rounds):.2f} in the mean"
    )
    for _ in range((trials := scaled(100)) - 1):
        with creator({"lr": 0.1}) as logger:
            logger.on_result(result)
    seen.clear()
    require_same([read_results(bucket, filesystem=filesystem)["trial"].nunique()], [trials], "trials")
    print(f"Requests to read {trials} closed trials: {seen['all']}", flush=True)


class SimulatedBucket(fs.FSSpecHandler):
    """Objects in memory. Each operation waits for as many requests as pyarrow makes to S3, or more.

    moto takes too much of the processor to stand in for hundreds of runs.
    """

    def __init__(self, latency):
        super().__init__(type("S3", (), {"protocol": "s3"})())
        self.latency, self.objects, self.seen = latency, {}, Counter()
        self.on_put = lambda path, data: None
        self.filesystem = fs.PyFileSystem(self)

    def _request(self, count=1):
        self.seen.update(requests=count)
        time.sleep(count * self.latency)

    def open_output_stream(self, path, metadata):
        bucket = self

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    bucket._request()
                    bucket.objects[path] = data = self.getvalue()
                    bucket.seen.update(bytes=len(data))
                    bucket.on_put(path, data)
                super().close()

        return PythonFile(Upload(), "w")

    def open_input_stream(self, path):
        self._request(2)
        return BufferReader(self.objects[path])

    open_input_file = open_input_stream

    def delete_file(self, path):
        self._request(3)
        self.objects.pop(path, None)

    def _info(self, path):
        if path in self.objects:
            return fs.FileInfo(path, fs.FileType.File, size=len(self.objects[path]), mtime=time.time())
        return fs.FileInfo(path, fs.FileType.Directory)

    def get_file_info(self, paths):
        self._request(2)
        return list(map(self._info, paths))

    def get_file_info_selector(self, selector):
        depth = None if selector.recursive else selector.base_dir.count("/") + 2
        prefix = f"{selector.base_dir}/"
        below = [path for path in list(self.objects) if path.startswith(prefix)]
        paths = dict.fromkeys("/".join(path.split("/")[:depth]) for path in below)
        self._request(1 + len(paths) // 1000)
        return list(map(self._info, paths))


def live_runs(count, seconds):
    """Each run logs once a second. Returns the bucket, with the runs closed."""
    bucket, results = SimulatedBucket(LATENCY), workloads.nested_floats(10, seconds)
    creator = tf2_logger_creator_factory("run", "bucket", loggers=FORMATS, filesystem=bucket.filesystem)
    loggers = [creator({"n": n}) for n in range(count)]
    # By run, when its newest stored row was logged.
    newest = dict.fromkeys((os.path.basename(logger.logdir) for logger in loggers), time.monotonic())

    def note_newest(path, data):
        if "result.json" in path:
            run = path.split("/")[1]
            newest[run] = max(newest[run], json.loads(data.splitlines()[-1])["logged_at"])

    bucket.on_put, ages, calls = note_newest, [], []
    for result in results:
        started = time.monotonic()
        for logger in loggers:
            with Stopwatch() as call:
                logger.on_result({**result, "logged_at": time.monotonic()})
            calls.append(call.seconds)
        time.sleep(max(started + 1 - time.monotonic(), 0))
        ages.append(time.monotonic() - np.percentile(list(newest.values()), 5))
    closes = []
    for logger in loggers[:20]:  # while the others' last results are still being uploaded
        with Stopwatch() as close:
            logger.close()
        closes.append(close.seconds)
    with ThreadPoolExecutor(32) as pool:
        list(pool.map(lambda logger: logger.close(), loggers[20:]))
    print(
        f"{count:,} live runs: for 95%, the stored row is {np.median(ages):.1f} s old, at worst {max(ages):.1f} s; "
        f"closing one takes at most {max(closes):.2f} s; on_result takes {np.median(calls) * 1e6:.0f} µs",
        flush=True,
    )
    require_same([len(read_results("bucket", filesystem=bucket.filesystem))], [count * seconds], "rows")
    return bucket


def status(bucket, trials):
    """The command has no flag for a file system, so the bucket is put in place of the one that its URI names."""
    connect = mock.patch("tune_loggers.storage.location._from_uri", return_value=(bucket.filesystem, "bucket"))
    arguments = mock.patch("sys.argv", ["tune-loggers", "status", "s3://bucket"])
    with connect, arguments, redirect_stdout(io.StringIO()) as shown, Stopwatch() as whole:
        main()
    require_same(shown.getvalue().split()[:2], [str(trials), "trials:"], "trials")
    print(f"status on {trials} closed trials: {whole.seconds:.2f} s", flush=True)


def week():
    """Real logging and uploading, with a flush in place of each ten seconds."""
    costs = []
    for uploads in (scaled(6048), scaled(60_480)):
        bucket, most = SimulatedBucket(latency=0), 0
        options = {"loggers": FORMATS, "filesystem": bucket.filesystem, "upload_every": 1e6}
        with tf2_logger_creator_factory("run", "bucket", **options)({}) as logger:
            for result in workloads.nested_floats(10, uploads):
                logger.on_result(result)
                logger.flush()
                most = max(most, len(bucket.objects))
            a_round = bucket.seen["requests"] / uploads
            steps = read_results("bucket", filesystem=bucket.filesystem)["step"]
            require_same(list(steps), list(range(1, uploads + 1)), "rows")
        costs.append(bucket.seen["bytes"])
        print(
            f"{uploads:,} uploads: {costs[-1] / sum(map(len, bucket.objects.values())):.2f}x the stored bytes, "
            f"in {a_round:.2f} requests a round; at most {most} objects at a time",
            flush=True,
        )
    print(f"Ten times the run costs {costs[1] / costs[0]:.1f}x the bytes")


def run():
    with counting_server() as (filesystem, seen):
        sweeps(filesystem, seen)
        writers(filesystem, seen)
        requests(filesystem, seen)
    status(live_runs(scaled(200), scaled(120)), scaled(200))
    live_runs(scaled(1000), scaled(100))
    week()
