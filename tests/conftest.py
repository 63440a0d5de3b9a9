import gc
import logging
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from support import frameworks

# Set before Ray is imported, and inherited by every process that a test starts.
os.environ.update(
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # keeps Ray on loopback
    RAY_ADDRESS="local",  # A bare ray.init() would otherwise join another test's cluster.
    RAY_USAGE_STATS_ENABLED="0",
    RAY_enable_worker_prestart="0",  # Each driver would start a worker for every CPU, needed or not.
    RAY_worker_niceness="0",  # By default workers yield to every other process, such as another test's.
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1",  # Ray Train takes one report each time, by default every 2 s.
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",  # for the S3 server on loopback
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    TF_CPP_MIN_LOG_LEVEL="2",
    MPLBACKEND="agg",
    OMP_NUM_THREADS="1",  # Idle threads of numpy and torch spin, on cores that other tests need.
    PYTHONPATH=os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    ),  # for `support` in Ray's workers
)

# Without compiled files, each of Ray's many workers would spend most of its life compiling Ray and pandas.
if sys.dont_write_bytecode:
    sys.dont_write_bytecode, sys.pycache_prefix = False, str(Path(__file__).parents[1] / ".bytecode_cache")
    os.environ.update(PYTHONDONTWRITEBYTECODE="", PYTHONPYCACHEPREFIX=sys.pycache_prefix)

# A shell starts a background job with Ctrl-C ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# With TensorFlow, torch and Ray loaded, each full collection visits millions of objects.
gc.set_threshold(20_000, 20, 20)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

LONGEST = {"test_docs", "test_examples", "test_distributed", "test_default_rates", "test_driver_restarts"}
LONGEST |= {"test_report_in_browser", "test_report_in_both_browsers"}


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keep ~/ray_results out of the real home."""
    path = tmp_path_factory.mktemp("home")
    os.environ["HOME"] = str(path)
    os.environ["TUNE_LOGGERS_STAGING"] = str(tmp_path_factory.mktemp("staging"))
    return path


@pytest.fixture
def staging(tmp_path, monkeypatch):
    """A directory for the local copies of this test's stored runs alone."""
    monkeypatch.setenv("TUNE_LOGGERS_STAGING", str(tmp_path / "staging"))
    return tmp_path / "staging"


@pytest.fixture
def warned(caplog):
    """A function that returns the package's warnings and errors so far."""
    caplog.set_level(logging.WARNING, "tune_loggers")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "tune_loggers"]


@pytest.fixture
def no_frameworks():
    with frameworks.hidden():
        yield


@pytest.fixture(scope="module")
def one_sweep_a_second():
    """Tune names its staging directory and its state by the second, so sweeps that began in one would share them."""
    from ray.tune.execution.tune_controller import TuneController

    usual_init, usual_cleanup = TuneController.__init__, TuneController.cleanup
    began = []

    def init(self, *args, **kwargs):
        usual_init(self, *args, **kwargs)
        began.append(time.time())

    def cleanup(self):
        usual_cleanup(self)
        time.sleep(max(int(began[-1]) + 1 - time.time(), 0))

    with mock.patch.multiple(TuneController, __init__=init, cleanup=cleanup):
        yield


@pytest.fixture(scope="module")
def local_ray(one_sweep_a_second):
    """A running Ray. Modules that follow each other share it, and `pytest_runtest_teardown` stops it."""
    import ray
    from ray.util.placement_group import PlacementGroup

    if not ray.is_initialized():
        # Trials that ask for "alone" run one at a time, without waiting for every CPU to be free.
        resources = {"num_cpus": 4, "resources": {"alone": 1}, "object_store_memory": 200 * 2**20}
        ray.init(address="local", include_dashboard=False, **resources)
    yield
    for group in ray.util.placement_group_table():  # A sweep that ends in an error may leave CPUs reserved.
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(group)))


@pytest.fixture
def shared_ray(local_ray, monkeypatch):
    """A script that leaves it to Tune to start Ray joins the tests' cluster."""
    import ray

    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)


def pytest_collection_modifyitems(items):
    """The longest files come first, so that all workers end together. Then come the tests that can share one Ray."""
    items.sort(key=lambda item: (item.path.stem not in LONGEST, "local_ray" not in item.fixturenames))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    """Other modules test what happens without Ray, or start a cluster of their own."""
    goes_on = nextitem and (nextitem.path == item.path or "local_ray" in nextitem.fixturenames)
    if not goes_on and "ray" in sys.modules:
        sys.modules["ray"].shutdown()


@pytest.fixture(scope="session")
def s3():
    from support.s3 import S3Server

    with S3Server() as server:
        yield server
