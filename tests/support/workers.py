"""Ray's own workers, forked from a process that has imported Ray Tune. Each would spend two seconds on that import.

Ray runs this file in place of its ``setup_worker.py``. It then passes its command, environment and standard streams
to the server, which forks the worker, and it lives as long as that worker does.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
import threading
from importlib.util import find_spec
from pathlib import Path

SOCKET_VARIABLE = "TEST_WORKERS_SOCKET"


def ask_for_a_worker():
    prefixes = "--serialized-runtime-env-context=", "--language="
    for word in sys.argv:
        if word.startswith(prefixes[0]):
            os.environ.update(json.loads(word.removeprefix(prefixes[0])).get("env_vars", {}))
    command = [word for word in sys.argv[1:] if not word.startswith(prefixes)]
    request = [command, dict(os.environ), os.getcwd(), [os.path.dirname(command[0]), *sys.path[1:]]]
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(connection, [b"."], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        connection.recv(1)  # It returns when the worker has ended.


def serve(listener):
    """Returns only in a forked child, with the connection that asked for it."""
    parent = os.getppid()
    # An old Ray seeds the generator of workers' ids on import, so its forks would all draw the same id.
    worker = Path(find_spec("ray").origin).with_name("_private") / "workers" / "default_worker.py"
    for module in ["ray.tune"] if "--worker-id" in worker.read_text() else ["pandas", "pyarrow.dataset", "requests"]:
        importlib.import_module(module)
    gc.freeze()  # A child's garbage collector would otherwise copy every page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children that end are reaped.
    while os.getppid() == parent:
        if select.select([listener], [], [], 1)[0]:
            connection, _ = listener.accept()
            if not os.fork():
                listener.close()
                return connection
            connection.close()
    sys.exit()  # The tests have been killed.


def become_the_worker(connection):
    def end_with_the_caller():
        connection.recv(1)
        os._exit(1)

    os.setsid()  # Ray may kill a worker's whole process group.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    sys.argv, environment, directory, sys.path[:] = json.loads(connection.makefile().readline())
    sys.orig_argv = [sys.executable, *sys.argv]
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    importlib.import_module("numpy.random").seed()
    threading.Thread(target=end_with_the_caller, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        become_the_worker(serve(socket.socket(fileno=int(sys.argv[2]))))
    else:
        ask_for_a_worker()
