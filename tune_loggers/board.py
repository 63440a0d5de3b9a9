"""Start and stop a TensorBoard server."""

from __future__ import annotations

import atexit
import errno
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import IO, TYPE_CHECKING

from tune_loggers.core import processes
from tune_loggers.core.values import unused_name
from tune_loggers.storage.location import StrPath, is_uri, local_path, printable

if TYPE_CHECKING:
    from typing_extensions import Self

_START_SECONDS = 180  # Where TensorBoard falls back to its Python loader, it imports TensorFlow.
_PORTS_TO_TRY = 200
_ANNOUNCEMENT = re.compile(r"TensorBoard \S+ at http://\S+:(\d+)/")

# TensorBoard's own main, made to end when we do, even if killed. It watches our process, not a pipe from us:
# on Windows, a thread that waits on standard input deadlocks the import of numpy.
_PROGRAM = """
import sys
sys.path[:] = filter(None, sys.path)  # A random.py in the working directory is not the one meant.
import os, signal, threading, time
def end_with(owner, parent):
    if sys.platform == "win32":
        import _winapi
        _winapi.WaitForSingleObject(_winapi.OpenProcess(_winapi.SYNCHRONIZE, False, owner), _winapi.INFINITE)
    else:
        try:
            while os.getppid() == parent:
                os.kill(owner, 0)  # Sends nothing, but raises if the owner was gone before we first looked.
                time.sleep(0.2)
        except OSError:
            pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(3)
    os._exit(0)
threading.Thread(target=end_with, args=(int(sys.argv.pop(1)), os.getppid()), daemon=True).start()
from tensorboard.main import run_main
run_main()
"""

_shared: dict[str, TensorBoardServer] = {}


class TensorBoardServer:
    """This environment's TensorBoard. It runs from `start` until `stop` or the end of this process.

    Args:
        logdir: The directory or URI to show, or a list of them to show side by side.
        port: The first port to try; 0 takes any free one.
        host: The address to listen on.
    """

    def __init__(self, logdir: StrPath | Iterable[StrPath], *, port: int = 6006, host: str = "127.0.0.1") -> None:
        if not 0 <= port <= 65535:
            raise ValueError(f"'port' must be from 0 to 65535, not {port}.")
        given = [logdir] if isinstance(logdir, (str, os.PathLike)) else logdir
        self._logdirs = list(dict.fromkeys(os.fspath(path) if is_uri(path) else local_path(path) for path in given))
        if not self._logdirs:
            raise ValueError("No directory was given.")
        self.logdir = self._logdirs[0]
        self._links: str | None = None
        self.host = host
        self.port = self._first_port = port
        self._process: subprocess.Popen[bytes] | None = None
        self._output: IO[bytes] | None = None
        self._owner = 0  # the id of the process that started the server

    @property
    def url(self) -> str:
        """Where the running server answers."""
        if not self.running:
            raise RuntimeError("TensorBoard is not running; call start() first.")
        host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}/"

    @property
    def running(self) -> bool:
        """Whether the server has been started, and has not ended."""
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
        processes.stop(process, 10)
        if self._output:
            self._output.close()
        if self._links:
            shutil.rmtree(self._links, ignore_errors=True)  # It removes the links, and not what they lead to.

    def wait(self) -> None:
        """Block until the server is stopped. Raises if it ends by itself."""
        process = self._process
        if process is not None:
            process.wait()
            if self._process is process:
                raise RuntimeError(f"TensorBoard ended: {self._last_output()}")

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _launch(self, port: int) -> bool:
        """Whether the server came up; False if it lost the port to another process."""
        self.stop()
        flags = [self._logdir_flag(), f"--host={self.host}", f"--port={port}"]
        # In a bucket, an event file's pieces are merged as the run goes on. Following all files would repeat points.
        flags += [] if any(map(is_uri, self._logdirs)) else ["--reload_multifile=true"]
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115
        self._owner = os.getpid()
        # In its own session, so that interrupting a notebook cell does not take the server with it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", _PROGRAM, str(self._owner), *flags],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        atexit.register(self.stop)
        deadline = time.monotonic() + _START_SECONDS
        while self.running and time.monotonic() < deadline:
            if announced := _ANNOUNCEMENT.search(self._read_output()):  # It listens by then.
                self.port = int(announced[1])
                return True
            time.sleep(0.05)
        if "already in use" in self._read_output():
            return False
        reason = f"no answer in {_START_SECONDS} s" if self.running else self._last_output()
        raise RuntimeError(f"TensorBoard did not start: {reason}")

    def _logdir_flag(self) -> str:
        if len(self._logdirs) == 1:
            return f"--logdir={self.logdir}"
        named = dict(zip(_distinct_names(self._logdirs), self._logdirs, strict=True))
        if not any(map(is_uri, self._logdirs)):  # A directory of links suits TensorBoard's fast loader, and any name.
            self._links = tempfile.mkdtemp(prefix="tune-loggers-board-")
            with suppress(OSError):  # Windows lets few users make links.
                for name, path in named.items():
                    os.symlink(path, os.path.join(self._links, name), target_is_directory=True)
                return f"--logdir={self._links}"
        if commas := [printable(path) for path in self._logdirs if "," in path]:
            raise ValueError(f"TensorBoard cannot show {commas[0]} beside other paths, since its name has a comma.")
        return "--logdir_spec=" + ",".join(f"{name}:{path}" for name, path in named.items())

    def _last_output(self) -> str:
        lines = [line.strip() for line in self._read_output().splitlines() if line.strip()]
        words = lines[-1] if lines else "it gave no reason"
        for path in self._logdirs:
            words = words.replace(path, printable(path))
        if "pkg_resources" in words:
            words += ". TensorBoard before 2.21 needs it: pip install 'tensorboard>=2.21', or else 'setuptools<81'."
        return words

    def _read_output(self) -> str:
        assert self._output is not None
        self._output.seek(0)
        return self._output.read().decode(errors="replace")

    def _is_taken(self, port: int) -> bool:
        with socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET) as probe:
            if sys.platform != "win32":  # There it would let us share a port that is in use.
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind((self.host, port))
            except OSError as error:
                return error.errno == errno.EADDRINUSE  # Any other error is TensorBoard's to explain.
        return False


def shared_server(logdir: str) -> TensorBoardServer:
    """This process's one running server over a directory."""
    server = _shared.setdefault(logdir, TensorBoardServer(logdir))
    if not server.running:
        print(f"TensorBoard for {printable(logdir)}: {server.start().url}", file=sys.stderr)
    return server


def _distinct_names(paths: list[str]) -> list[str]:
    """The end of each path: as many of its parts as it takes to tell them apart."""
    parts = [re.findall(r"[^/\\:,]+", printable(path)) or ["root"] for path in paths]
    lengths = range(1, max(map(len, parts)) + 1)
    length = next((n for n in lengths if len({tuple(own[-n:]) for own in parts}) == len(parts)), 1)
    names: list[str] = []
    for own in parts:
        names.append(unused_name("-".join(own[-length:]), names))
    return names


def _show_in_notebook(port: int) -> None:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if getattr(shell, "kernel", None) is not None:
        from tensorboard import notebook  # It knows how to reach a port from Jupyter and from Colab.

        notebook.display(port=port)
