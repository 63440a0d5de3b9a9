import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from functools import cache

import pytest
from support import workers


def pytest_configure(config):
    """Every cluster that this process starts forks its workers. That of the README's sweep starts as usual."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    stack = ExitStack()
    config.add_cleanup(stack.close)
    patch, usual_init = stack.enter_context(pytest.MonkeyPatch.context()), RayParams.__init__
    # RLlib would import TensorFlow, which it does not use here, and put the whole process in graph mode.
    patch.setenv("RLLIB_TEST_NO_TF_IMPORT", "1")

    @cache
    def start_server():
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/workers"
        patch.setenv(workers.SOCKET_VARIABLE, path)
        with socket.create_server(path, family=socket.AF_UNIX) as listener:
            command = [sys.executable, "-m", "support.workers", "serve", str(listener.fileno())]
            server = stack.enter_context(subprocess.Popen(command, pass_fds=[listener.fileno()]))
        stack.callback(server.kill)

    def init(self, *args, **kwargs):
        start_server()
        unused = {"no_monitor": True, "include_log_monitor": False}  # the autoscaler, and the relay of workers' output
        usual_init(self, *args, **kwargs | {"setup_worker_path": workers.__file__} | unused)

    patch.setattr(RayParams, "__init__", init)
    patch.setattr(Node, "start_api_server", lambda *args, **kwargs: None)  # It starts even without the dashboard.


@pytest.fixture(autouse=True)
def _also_on_other_clusters(one_sweep_a_second):
    pass
