"""Start and stop a TensorBoard server."""

from __future__ import annotations

import atexit
import errno
import http.client
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from typing import IO, TYPE_CHECKING

from tune_loggers.storage.paths import StrPath, is_uri, local_path

if TYPE_CHECKING:
    from typing_extensions import Self

_START_SECONDS = 180  # Where TensorBoard falls back to its Python loader, it imports TensorFlow.
_PORTS_TO_TRY = 200
_ANNOUNCEMENT = re.compile(r"TensorBoard \S+ at http://\S+:(\d+)/")

# TensorBoard's own main, made to end when its standard input does: that is, when we do, even if killed.
_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)  # A random.py in the working directory is not the one meant.
import os, signal, threading, time
def end_with_parent():
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3)
    os._exit(0)
threading.Thread(target=end_with_parent, daemon=True).start()
from tensorboard.main import run_main
run_main()
"""

_shared: dict[str, TensorBoardServer] = {}


class TensorBoardServer:
    """This environment's TensorBoard over ``logdir``, on the first free port from ``port``.

    It runs from `start` until `stop` or the end of this process. ``port=0`` takes any free port.
    """

    def __init__(self, logdir: StrPath, *, port: int = 6006, host: str = "127.0.0.1") -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"'port' must be from 0 to 65535, not {port}.")
        self.logdir = os.fspath(logdir) if is_uri(logdir) else local_path(logdir)
        self.host = host
        self.port = self._first_port = port
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None
        self._owner = 0

    @property
    def url(self) -> str:
        """Where the running server answers."""
        if not self.running:
            raise RuntimeError("TensorBoard is not running; call start() first.")
        host = self._reachable_host()
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> Self:
        """Return once the server answers. In a notebook, show it below the cell."""
        if self.running:
            return self
        ports = range(self._first_port, min(self._first_port + _PORTS_TO_TRY, 65536))
        try:
            # Another process may take a port between our look and TensorBoard's bind.
            if not any(self._launch(port) for port in ports if not self._is_taken(port)):
                raise RuntimeError(f"TensorBoard did not start: ports {ports[0]} to {ports[-1]} are all in use.")
        except BaseException:
            self.stop()
            raise
        _show_in_notebook(self.port)
        return self

    def stop(self) -> None:
        """End the server, and wait until it is gone."""
        process, self._process = self._process, None
        atexit.unregister(self.stop)
        if process is None or self._owner != os.getpid():  # A forked child leaves its parent's alone.
            return
        process.terminate()
        try:
            process.wait(10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        for stream in (process.stdin, self._output):
            if stream:
                stream.close()

    def wait(self) -> None:
        """Block until the server is stopped. Raises if it ends by itself."""
        process = self._process
        if process is not None:
            process.wait()
            if self._process is process:
                raise RuntimeError(f"TensorBoard ended: {_last_words(self._read_output())}")

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _launch(self, port: int) -> bool:
        """Whether the server came up; False if it lost the port to another process."""
        self.stop()
        flags = [f"--logdir={self.logdir}", f"--host={self.host}", f"--port={port}", "--reload_multifile=true"]
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._owner = os.getpid()
        # In its own session, so that interrupting a notebook cell does not take the server with it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, *flags],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        atexit.register(self.stop)
        deadline = time.monotonic() + _START_SECONDS
        while self.running and time.monotonic() < deadline:
            if announced := _ANNOUNCEMENT.search(self._read_output()):
                self.port = int(announced[1])
                if self._answers():
                    return True
            time.sleep(0.05)
        output = self._read_output()
        if "already in use" in output:
            return False
        reason = f"no answer in {_START_SECONDS} s" if self.running else _last_words(output)
        raise RuntimeError(f"TensorBoard did not start: {reason}")

    def _read_output(self) -> str:
        assert self._output is not None
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def _reachable_host(self) -> str:
        return {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(self.host, self.host)

    def _is_taken(self, port: int) -> bool:
        with socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET) as probe:
            if sys.platform != "win32":  # There it would let us share a port that is in use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((self.host, port))
            except OSError as error:
                return error.errno == errno.EADDRINUSE  # Any other error is TensorBoard's to explain.
        return False

    def _answers(self) -> bool:
        connection = http.client.HTTPConnection(self._reachable_host(), self.port, timeout=5)
        with suppress(OSError, http.client.HTTPException), closing(connection):
            connection.request("GET", "/data/environment")
            return connection.getresponse().status == http.client.OK
        return False


def shared_server(logdir: str) -> TensorBoardServer:
    """This process's one running server over a directory."""
    server = _shared.setdefault(logdir, TensorBoardServer(logdir))
    if not server.running:
        print(f"TensorBoard for {logdir}: {server.start().url}", file=sys.stderr)
    return server


def _last_words(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return lines[-1] if lines else "it gave no reason"


def _show_in_notebook(port: int) -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        from tensorboard import notebook  # It knows how to reach a port from Jupyter and from Colab.

        notebook.display(port=port)
