"""Bytes and requests to an S3 server on loopback, beside Ray's own loggers and tensorboardX; and a simulated week."""

import logging
import os
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import tensorboardX
from moto.server import ThreadedMotoServer
from pyarrow import fs
from ray import tune

from benchmarks import workloads
from benchmarks.measure import fit_quietly, require_same, scaled
from tune_loggers import LOGGERS, JsonLogger, SummaryWriter, logger_callbacks, read_results, tf2_logger_creator_factory

LOGS = ("result.json", "progress.csv", "tfevents", "run.jsonl", "params.")


@contextmanager
def counting_server():
    """Yields the file system, and what the server has seen of requests that name a log file."""
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server, seen = ThreadedMotoServer("127.0.0.1", 0, verbose=False), Counter()
    server.start()
    application = server._server.app

    def counted(environment, start_response):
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


def week():
    """Real logging and publishing, with a flush in place of each ten seconds, into a local stand-in for a bucket."""
    from tune_loggers.storage.store import Store

    put, seen = Store.put, Counter()

    def counted_put(store, name, content):
        seen.update(puts=1, bytes=sum(map(len, content())))
        put(store, name, content)

    costs = []
    for uploads in (scaled(6048), scaled(60_480)):
        patches = mock.patch.multiple(Store, put=counted_put, append=lambda *arguments: False)
        with tempfile.TemporaryDirectory() as root, patches:
            seen.clear()
            formats, most = [*LOGGERS, JsonLogger], 0
            logger = tf2_logger_creator_factory(
                "run", f"file://{root}", loggers=formats, unique=False, upload_every=1e6
            )({})
            mirror = vars(logger)["_tune_loggers_run"].directory
            for result in workloads.nested_floats(10, uploads):
                logger.on_result(result)
                mirror.publish()
                most = max(most, len(os.listdir(f"{root}/run")))
            require_same(list(read_results(root)["step"]), list(range(1, uploads + 1)), "rows")
            logger.close()
            stored = sum(entry.stat().st_size for entry in os.scandir(f"{root}/run"))
            costs.append(seen["bytes"])
            print(
                f"{uploads:,} uploads: {costs[-1] / stored:.2f}x the stored bytes, in {seen['puts']:,} puts;", end=" "
            )
            print(f"at most {most} objects at a time", flush=True)
    print(f"Ten times the run costs {costs[1] / costs[0]:.1f}x the bytes")


def run():
    with counting_server() as (filesystem, seen):
        sweeps(filesystem, seen)
        writers(filesystem, seen)
    week()
