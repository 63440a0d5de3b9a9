"""Keep a trial's staged files and its stored ones from overwriting each other's history.

Tune logs into a local staging directory, and copies it over the stored one every few seconds.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pyarrow import fs

from tune_loggers.core.names import PARAMS_JSON, PARAMS_PICKLE, PROGRESS_FILE, RESULT_FILE
from tune_loggers.formats.events.event_file import is_event_file
from tune_loggers.integrations import ray_private
from tune_loggers.storage.directory import RunDir
from tune_loggers.storage.files import unique_stamp

NameFilter = Callable[[str], bool]

#: Names the directory, inside a trial's, where it logs when its stored history cannot be fetched.
CONTINUED_PREFIX = "continued_"

PROGRESS_FILES = re.compile(r"progress(\.\d+)?\.csv|progress\.torn\.txt")

_LOCAL = fs.LocalFileSystem()
_PARAMS = (PARAMS_JSON, PARAMS_PICKLE)
# The start of a file with at least one whole record, where the records say which trial made them.
_NAMES_ITS_TRIAL = {
    PROGRESS_FILE: re.compile(rb"(?:[^\n]*,)?trial_id(?:,[^\n]*|\r)?\n[^\n]+\n"),
    RESULT_FILE: re.compile(rb'[^\n]*"trial_id":[^\n]*\n'),
}


def fetch_history(trial: Any, run: RunDir, is_ours: NameFilter) -> None:
    """Bring into staging each stored file that has more than the staged one. Raises on failure."""
    location = ray_private.stored_location(trial)
    if location is None:
        return
    filesystem, folder = location
    stored = _stored_sizes(filesystem, folder)
    unstaged = [name for name in _NAMES_ITS_TRIAL if stored.get(name) and _size(run.file(name)) <= 0]
    if any(_is_another_trials(filesystem, folder, name, trial.trial_id) for name in unstaged):
        aside = _set_aside(filesystem, folder, stored)
        run.problems.report(f"{folder} held the logs of another trial; they are now in {aside}/ there.")
        return
    for name, size in stored.items():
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


def _is_another_trials(filesystem: Any, folder: str, name: str, trial_id: str) -> bool:
    """A ``trial_dirname_creator`` gives the same directories again when an experiment is run anew."""
    with filesystem.open_input_stream(posixpath.join(folder, name)) as stream:
        start = stream.read(2**20)
    return trial_id.encode() not in start and bool(_NAMES_ITS_TRIAL[name].match(start))


def _set_aside(filesystem: Any, folder: str, names: Iterable[str]) -> str:
    aside = f"earlier_{unique_stamp()}"
    logs = [
        name
        for name in names
        if is_event_file(name) or name in (*_PARAMS, RESULT_FILE) or PROGRESS_FILES.fullmatch(name)
    ]
    filesystem.create_dir(posixpath.join(folder, aside))
    # The files that tell go last, so that a move that fails halfway is taken up again.
    for name in sorted(logs, key=_NAMES_ITS_TRIAL.__contains__):
        filesystem.move(posixpath.join(folder, name), posixpath.join(folder, aside, name))
    return aside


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
        paths = {name: os.path.join(directory, name) for name in filter(is_ours, os.listdir(directory))}
        newer = {name for name, path in paths.items() if _size(path) > stored.get(name, -1)}
        if not newer:
            continue
        if not stored:
            filesystem.create_dir(folder)
        for name in newer | (paths.keys() & _PARAMS):  # Changed params need not be larger.
            _copy(_LOCAL, paths[name], filesystem, posixpath.join(folder, name))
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
