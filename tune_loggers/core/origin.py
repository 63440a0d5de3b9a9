"""Which code this process runs, and how it was started. No environment variable or untracked file is recorded."""

from __future__ import annotations

import atexit
import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

from tune_loggers.core import processes
from tune_loggers.core.secrets import Secrets, files_of_diff
from tune_loggers.core.values import valid_text

HOST = os.environ.get("COMPUTERNAME", "") if sys.platform == "win32" else os.uname().nodename

_MAX_DIFF_BYTES = 1_000_000
_MAX_BYTES_READ = 32 * _MAX_DIFF_BYTES
_START_SECONDS, _CLOSE_SECONDS, _GIT_SECONDS = 0.07, 1.0, 120
# Without these, `git diff` locks and rewrites the index, and may start a daemon that writes into the repository.
_READ_ONLY = "--no-optional-locks -c diff.autoRefreshIndex=false -c core.fsmonitor="
# The closing dashes keep git from taking HEAD for a file of that name.
_HEAD = "rev-parse --show-toplevel HEAD --abbrev-ref HEAD --"
# Whatever the user's settings, `git apply` must take it.
_DIFF = (
    "diff HEAD --binary --no-color --no-ext-diff --no-textconv --submodule=short -U3 --src-prefix=a/ --dst-prefix=b/ --"
)
_NO_ANSWER = "git had not answered by the time this was recorded"


def this_launch(mask_secrets: bool = True) -> dict[str, Any]:
    """The ``command`` and ``directory`` of this process, and the directory of its ``code``."""
    launch: dict[str, Any] = {"command": None, "directory": None, "code": None}
    with suppress(OSError):  # The directory may have been deleted.
        launch["directory"] = launch["code"] = os.getcwd()
    if not _is_ray_worker():
        launch["command"] = list(map(valid_text, Secrets(mask_secrets).masked_command(sys.orig_argv)))
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        # A launcher, such as torchrun or a notebook's kernel, is not the user's code.
        if script and os.path.isfile(script) and not os.path.abspath(script).startswith(sys.prefix + os.sep):
            launch["code"] = os.path.dirname(os.path.abspath(script))
    return launch


def _is_ray_worker() -> bool:
    return "".join(sys.argv[:1]).endswith("default_worker.py")


def origin_of_this_process(drivers_launch: dict[str, Any] | None) -> Origin:
    """Gathered once. A Ray worker was not started by the user, so it goes by the launch of its driver."""
    origin = _origin(processes.pid)
    origin.begin(drivers_launch if drivers_launch and _is_ray_worker() else None)
    return origin


@cache
def _origin(pid: int) -> Origin:
    return Origin()


class Origin:
    """git is asked in a thread, since it can take long in a large repository, or hang."""

    def __init__(self) -> None:
        #: They are complete once `is_complete`.
        self.fields: dict[str, Any] = {}
        #: Of the tracked files, against the commit. None while it is not known.
        self.diff: bytes | None = None
        #: Why the diff lacks a changed file, by the file's name.
        self.left_out: dict[str, str] = {}
        self._done = threading.Event()
        self._began_at: float | None = None
        self._has_waited_to_close = False

    def begin(self, launch: dict[str, Any] | None) -> None:
        if self._began_at is not None:
            return
        self._began_at, launch = time.monotonic(), launch or this_launch()
        self.fields = {
            "command": launch["command"],
            "directory": launch["directory"] and valid_text(launch["directory"]),
        }
        self.fields |= {"commit": None, "branch": None, "python": sys.version.split()[0], "host": HOST}
        self.fields["no_commit"] = _NO_ANSWER
        try:
            threading.Thread(target=self._ask_git, args=[launch], name="tune_loggers git", daemon=True).start()
        except RuntimeError:  # Python is exiting, or has no thread left.
            self._done.set()
        self.fields["packages"] = _loaded_packages()

    @property
    def is_complete(self) -> bool:
        return self._done.is_set()

    def wait_to_start(self) -> None:
        self._done.wait(max((self._began_at or 0) + _START_SECONDS - time.monotonic(), 0))

    def wait_to_close(self) -> None:
        """Only the first run that closes waits."""
        if not self._has_waited_to_close:
            self._has_waited_to_close = True
            self._done.wait(_CLOSE_SECONDS)

    def _ask_git(self, launch: dict[str, Any]) -> None:
        reasons = []
        for directory in filter(None, dict.fromkeys([launch["code"], launch["directory"]])):
            try:
                head = os.fsdecode(_git(directory, _HEAD))
            except OSError as error:
                reasons.append(valid_text(str(error)))
                continue
            self._take_diff(*head.removesuffix("\n--\n").rsplit("\n", 2))
            break
        else:
            self.fields["no_commit"] = next(iter(reasons), "the working directory has been deleted")
        self._done.set()

    def _take_diff(self, top: str, commit: str, branch: str) -> None:
        known = {name: value for name, value in self.fields.items() if name != "no_commit"}
        known |= {"repository": valid_text(top), "commit": commit}
        known["branch"] = None if branch == "HEAD" else valid_text(branch)
        self.fields = known | {"no_diff": _NO_ANSWER}
        try:
            self.diff, self.left_out = _within_limit(_git(top, _DIFF))
            self.fields = known
        except OSError as error:
            self.fields = known | {"no_diff": valid_text(str(error))}


def _git(directory: str, arguments: str) -> bytes:
    """What git prints. Raises ``OSError`` with git's own message if it fails."""
    command = ["git", *_READ_ONLY.split(), *arguments.split()]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, cwd=directory, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as git,
    ):
        assert git.stdout is not None
        timer = threading.Timer(_GIT_SECONDS, _stop, [git])
        timer.daemon = True
        with suppress(RuntimeError):  # Python is exiting, and stops git itself.
            timer.start()
        atexit.register(_stop, git)
        output = git.stdout.read(_MAX_BYTES_READ)
        timer.cancel()
        if len(output) == _MAX_BYTES_READ or git.wait() == 0:
            return output
        errors.seek(0)
        message = errors.read(500).decode(errors="replace").strip().partition("\n")[0]
        raise OSError(f"git said: {message}" if message else "git failed, or was stopped because it took too long")


def _stop(git: subprocess.Popen[bytes]) -> None:
    """SIGTERM first, which lets git remove its temporary files."""
    git.terminate()
    with suppress(subprocess.TimeoutExpired):
        git.wait(_CLOSE_SECONDS)
    git.kill()


def _within_limit(diff: bytes) -> tuple[bytes, dict[str, str]]:
    """The diff, and the files that had to be left out of it. Whole files go, so that the rest still applies."""
    if len(diff) <= _MAX_DIFF_BYTES:
        return diff, {}
    files = files_of_diff(diff)
    kept, left_out, room = [], {}, _MAX_DIFF_BYTES
    if len(diff) == _MAX_BYTES_READ:  # Only the start of the last file was read.
        left_out[f"{files.pop()[0]} and all later files"] = "the diff is limited to 1 MB"
    for name, changes in files:
        if len(changes) <= room:
            kept.append(changes)
            room -= len(changes)
        else:
            left_out[name] = "the diff is limited to 1 MB"
    return b"".join(kept), left_out


def _loaded_packages() -> dict[str, str]:
    """By the name that they are imported under. Asking `importlib.metadata` for these would take a second."""
    installed = {}
    for directory in reversed(sys.path):
        with suppress(OSError):
            for name in os.listdir(directory) if directory.endswith("-packages") else ():
                if name.endswith(".dist-info"):
                    package, _, version = name.removesuffix(".dist-info").partition("-")
                    installed[package.lower()] = version
    versions = {}
    for name, module in list(sys.modules.items()):
        if "." not in name and not name.startswith("_") and name not in sys.stdlib_module_names:
            own = getattr(module, "__dict__", {}).get("__version__")  # Plain `getattr` could start a lazy import.
            if version := (own if isinstance(own, str) else installed.get(name.lower(), "")):
                versions[name] = valid_text(version)
    return dict(sorted(versions.items()))
