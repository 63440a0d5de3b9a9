"""Keep a trial's staged files and its stored ones from overwriting each other's history.

Tune logs into a local staging directory, and copies it over the stored one every few seconds.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pyarrow import fs

from tune_loggers.core.rundir import RunDir
from tune_loggers.integrations import ray_private

NameFilter = Callable[[str], bool]

#: Names the directory, inside a trial's, where it logs when its stored history cannot be fetched.
CONTINUED_PREFIX = "continued_"

_LOCAL = fs.LocalFileSystem()


def fetch_history(trial: Any, run: RunDir, is_ours: NameFilter) -> None:
    """Bring into staging each stored file that has more than the staged one. Raises on failure."""
    location = ray_private.stored_location(trial)
    if location is None:
        return
    filesystem, folder = location
    for name, size in _stored_sizes(filesystem, folder).items():
        staged = run.file(name)
        if not is_ours(name) or size <= _size(staged):
            continue
        temporary = run.temporary("fetch")
        try:
            _copy(filesystem, posixpath.join(folder, name), _LOCAL, temporary)
            if _size(temporary) < size:
                raise OSError(f"only a part of {name} arrived")
            # A stored copy can be the larger just by a torn record that the staged one has dropped.
            if not os.path.exists(staged) or _lines(temporary) > _lines(staged):
                os.replace(temporary, staged)
        finally:
            with suppress(FileNotFoundError):
                os.remove(temporary)


def store_newer(trial: Any, is_ours: NameFilter) -> bool:
    """Copy to storage each staged file that has more than the stored one. Tells whether there was any."""
    location = ray_private.stored_location(trial)
    if location is None or not os.path.isdir(trial.local_path):
        return False
    filesystem, trial_folder = location
    folders = {trial.local_path: trial_folder}
    for name in os.listdir(trial.local_path):
        if name.startswith(CONTINUED_PREFIX):
            folders[os.path.join(trial.local_path, name)] = posixpath.join(trial_folder, name)
    copied = False
    for directory, folder in folders.items():
        stored = _stored_sizes(filesystem, folder)
        for name in filter(is_ours, os.listdir(directory)):
            path = os.path.join(directory, name)
            if _size(path) > stored.get(name, -1):
                if not stored:
                    filesystem.create_dir(folder)
                _copy(_LOCAL, path, filesystem, posixpath.join(folder, name))
                copied = True
    return copied


def _copy(source_filesystem: Any, source: str, filesystem: Any, path: str) -> None:
    fs.copy_files(source, path, source_filesystem=source_filesystem, destination_filesystem=filesystem)


def _stored_sizes(filesystem: Any, folder: str) -> dict[str, int]:
    infos = filesystem.get_file_info(fs.FileSelector(folder, allow_not_found=True))
    return {info.base_name: info.size for info in infos if info.is_file}


def _size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else -1


def _lines(path: str) -> int:
    with open(path, "rb") as stream:
        return sum(chunk.count(b"\n") for chunk in iter(lambda: stream.read(2**20), b""))
