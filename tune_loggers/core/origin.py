"""Which code this process runs, and how it was started. Of untracked files, only the main script is recorded."""

from __future__ import annotations

import atexit
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tune_loggers.core import DIRECTORY_AT_IMPORT, processes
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
# These override the user's git settings, so that `git apply` accepts the diff.
_DIFF_OPTIONS = "--binary --no-color --no-ext-diff --no-textconv --submodule=short -U3 --src-prefix=a/ --dst-prefix=b/"
_SUBMODULE_CHANGE = re.compile(rb"^[-+]Subproject commit [0-9a-f]+(-dirty)?$", re.MULTILINE)
_TOO_LARGE = "the diff is limited to 1 MB"
_NO_ANSWER = "git had not answered by the time this was recorded"

_origins: dict[int, Origin] = {}  # by process id, so that a forked child gathers its own


def this_launch(mask_secrets: bool = True) -> dict[str, Any]:
    """How this process was started: its ``command`` and ``directory``, the directory of its ``code``, and more."""
    launch: dict[str, Any] = {"command": None, "directory": None, "code": None}
    with suppress(OSError):  # The directory may have been deleted.
        launch["directory"] = launch["code"] = os.getcwd()
    if _is_ray_worker():
        return launch
    launch["command"] = list(map(valid_text, Secrets(mask_secrets).masked_command(sys.orig_argv)))
    launch["modules"] = _users_modules(len(sys.modules))
    # A launcher, such as a notebook's kernel, is not the user's code.
    if script := launch["modules"].get("__main__"):
        launch["code"] = os.path.dirname(script)
        launch |= _how_the_script_was_named(script)
    with suppress(KeyError, ValueError, ZeroDivisionError):
        if "TORCHELASTIC_RUN_ID" in os.environ:
            local, world = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
            launch["torchrun"] = {"processes": local, "nodes": world // local}
    return launch


@lru_cache(maxsize=1)  # With torch loaded it takes 10 ms, so it is done again only if there are more modules.
def _users_modules(module_count: int) -> dict[str, str]:
    """By name, the files of the loaded modules that are not installed with Python."""
    installed = tuple(prefix + os.sep for prefix in (sys.prefix, sys.base_prefix))
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    own = {name: file for name, file in files.items() if isinstance(file, str) and not file.startswith(installed)}
    return {
        name: os.path.realpath(file) for name, file in own.items() if "-packages" not in file and os.path.isfile(file)
    }


def _how_the_script_was_named(script: str) -> dict[str, Any]:
    """The script's argument and starting directory. It may have called ``chdir``, so go by ``__main__.__file__``."""
    main = sys.modules["__main__"]
    if main.__spec__:  # With `python -m`, that directory is the first on the path.
        name = main.__spec__.name.replace(".", os.sep) + ".py"
        return {"directory": sys.path[0]} if main.__file__ == os.path.join(sys.path[0], name) else {}
    whole = str(main.__file__)
    argument = next((word for word in sys.orig_argv[1:] if word == whole or whole.endswith(os.sep + word)), None)
    if argument is None:
        return {}
    directory = DIRECTORY_AT_IMPORT if argument == whole else whole.removesuffix(os.sep + argument) or os.sep
    return {"directory": directory, "script": {"argument": valid_text(argument), "path": valid_text(script)}}


def rank_in_job() -> dict[str, Any]:
    """The ``rank``, the ``world_size`` and an id of the ``job``, if this process is part of a distributed job."""
    with suppress(KeyError, ValueError):
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        meeting_point = [os.environ.get(name) for name in ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")]
        if world_size > 1:
            return {"rank": rank, "world_size": world_size, "job": f"{zlib.crc32(ascii(meeting_point).encode()):08x}"}
    return {}


def _is_ray_worker() -> bool:
    return "".join(sys.argv[:1]).endswith("default_worker.py")


def origin_of_this_process(drivers_launch: dict[str, Any] | None) -> Origin:
    """Gathered once for each process. A Ray worker was not started by the user, so it uses its driver's launch."""
    if processes.pid not in _origins:
        _origins[processes.pid] = Origin(drivers_launch if drivers_launch and _is_ray_worker() else this_launch())
    return _origins[processes.pid]


class Origin:
    """The command, commit, diff and packages of this process. git runs in a thread, since it can be slow or hang."""

    def __init__(self, launch: dict[str, Any]) -> None:
        #: What the run record stores. git's thread adds to it until `is_complete`.
        self.fields: dict[str, Any] = {
            "command": launch["command"],
            "directory": launch["directory"] and valid_text(launch["directory"]),
        }
        self.fields |= {"commit": None, "branch": None, "python": sys.version.split()[0], "host": HOST}
        self.fields |= {name: launch[name] for name in ("script", "torchrun") if name in launch}
        self.fields["no_commit"] = _NO_ANSWER
        self.fields["packages"] = _loaded_packages()  # before the thread starts, since that copies the fields
        #: The diff of the tracked files and the main script against the commit. None while it is not known.
        self.diff: bytes | None = None
        #: Why the diff lacks a changed file, by the file's name.
        self.left_out: dict[str, str] = {}
        self._done = threading.Event()
        self._began_at = time.monotonic()
        self._has_waited_to_close = False
        if not processes.start_thread("tune_loggers git", self._ask_git, launch, daemon=True):
            self._done.set()

    @property
    def is_complete(self) -> bool:
        return self._done.is_set()

    def wait_to_start(self) -> None:
        """Give git a moment to answer before a run first records its origin."""
        self._done.wait(max(self._began_at + _START_SECONDS - time.monotonic(), 0))

    def wait_to_close(self) -> None:
        """Give git a last chance to answer as a run closes. Only the first run to close waits."""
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
            self._take_diff(launch, *head.removesuffix("\n--\n").rsplit("\n", 2))
            break
        else:
            self.fields["no_commit"] = next(iter(reasons), "the working directory has been deleted")
        self._done.set()

    def _take_diff(self, launch: dict[str, Any], top: str, commit: str, branch: str) -> None:
        known = {name: value for name, value in self.fields.items() if name != "no_commit"}
        known |= {"repository": valid_text(top), "commit": commit}
        known["branch"] = None if branch == "HEAD" else valid_text(branch)
        self.fields = known | {"no_diff": _NO_ANSWER}
        try:
            modules = {name: file for name, file in launch.get("modules", {}).items() if file.startswith(top + os.sep)}
            diff, self.left_out = _changes(top, modules, launch)
            self.diff = diff
            known["import_paths"] = _import_paths(modules)
            self.fields = known | {"has_submodules": os.path.exists(os.path.join(top, ".gitmodules"))}
        except OSError as error:
            self.fields = known | {"no_diff": valid_text(str(error))}


def _changes(top: str, modules: dict[str, str], launch: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    """The diff against the commit, with the main script even if that is untracked. Also, why files were left out."""
    diff = _git(top, f"diff HEAD {_DIFF_OPTIONS} --ignore-submodules=untracked --")
    files, left_out = files_of_diff(diff), {}
    if len(diff) == _MAX_BYTES_READ:  # Only the start of the last file was read.
        left_out[f"{files.pop()[0]} and all later files"] = _TOO_LARGE
    arguments = (word.rpartition("=")[2] for word in (launch["command"] or ())[1:])
    named = (os.path.realpath(os.path.join(launch["directory"] or top, word)) for word in arguments)
    used = {os.path.relpath(file, top) for file in (*modules.values(), *named) if os.path.isfile(file)}
    used = {name for name in used if not name.startswith(os.pardir + os.sep)}
    script = os.path.relpath(modules["__main__"], top) if "__main__" in modules else None
    for name in sorted(used - _tracked(top, used)):
        if name == script:
            files[:0] = files_of_diff(_git(top, f"diff --no-index {_DIFF_OPTIONS} --", os.devnull, name))
        else:
            left_out[valid_text(name)] = "git does not track it"
    kept, room = [], _MAX_DIFF_BYTES
    for name, changes in files:  # Whole files are left out, so that the rest still applies.
        if _SUBMODULE_CHANGE.search(changes):  # Its diff has only the ids of commits, and would restore nothing.
            left_out[name] = "it is a submodule that has been changed"
        elif len(changes) > room:
            left_out[name] = _TOO_LARGE
        else:
            kept.append(changes)
            room -= len(changes)
    return b"".join(kept), left_out


def _tracked(top: str, names: set[str]) -> set[str]:
    listed = _git(top, "--literal-pathspecs ls-files -z --recurse-submodules --", *names) if names else b""
    return set(map(os.path.normpath, os.fsdecode(listed).split("\0")))


def _import_paths(modules: dict[str, str]) -> list[str]:
    """The directories that these modules were imported from, but for the script's own, which Python adds itself."""
    paths = set()
    for name, file in modules.items():
        if "." not in name and not name.startswith("__"):
            paths.add(os.path.dirname(os.path.dirname(file) if os.path.basename(file) == "__init__.py" else file))
    return sorted(map(valid_text, paths - {os.path.dirname(modules.get("__main__", ""))}))


def _git(directory: str, arguments: str, *paths: str) -> bytes:
    """What git prints. Raises ``OSError`` with git's own message if it fails."""
    command = ["git", *_READ_ONLY.split(), *arguments.split(), *paths]
    with (
        tempfile.TemporaryFile() as errors,
        subprocess.Popen(
            command, cwd=directory, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors
        ) as git,
    ):
        assert git.stdout is not None
        timer = threading.Timer(_GIT_SECONDS, processes.stop, [git, _CLOSE_SECONDS])
        timer.daemon = True
        with suppress(RuntimeError):  # Python is exiting, and stops git itself.
            timer.start()
        atexit.register(processes.stop, git, _CLOSE_SECONDS)
        output = git.stdout.read(_MAX_BYTES_READ)
        timer.cancel()
        # With --no-index, git exits with 1 to say that there is a difference.
        if len(output) == _MAX_BYTES_READ or git.wait() == 0 or ("--no-index" in command and output):
            return output
        errors.seek(0)
        message = errors.read(500).decode(errors="replace").strip().partition("\n")[0]
        raise OSError(f"git said: {message}" if message else "git failed, or was stopped because it took too long")


def _loaded_packages() -> dict[str, str]:
    """The version of each loaded package, by import name. `importlib.metadata` would take a second to find them."""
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
