"""Find the runs under a path."""

from __future__ import annotations

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from tune_loggers.core.decoding import UnreadableError
from tune_loggers.core.names import PARAMS_JSON, PROGRESS_FILE, RECORD_FILE, RESULT_FILE
from tune_loggers.core.values import grouped, unused_name, valid_text
from tune_loggers.formats.other_tools import (
    HYDRA,
    LOGGERS_FOLDER,
    LOGS,
    MONITOR,
    TRAINER_CHECKPOINT,
    TRAINER_STATE,
    ZOOS_CONFIGS,
    configs_among,
    kind_of,
    other_logs,
    refuse_unread_format,
)
from tune_loggers.reading.experiment import Experiment
from tune_loggers.reading.jobs import assign_jobs
from tune_loggers.reading.runs import DANGLING, ERROR_FILE, PBT_FILE, STATE_PREFIX, StoredRun, is_rays_log
from tune_loggers.reading.stored_path import StoredPath, is_clutter
from tune_loggers.storage.location import StrPath, printable

Paths = StrPath | Iterable[StrPath]

#: How many listings or trials to ask a bucket for at a time.
REQUESTS_AT_ONCE = 32

_CHECKPOINT_PREFIX = "checkpoint_"
_SAMPLED_DIRECTORIES = 3
_IN_TRACKER = re.compile(r"/mlruns/\d+/[0-9a-f]+/artifacts(/|$)|/(offline-|dry)?run-\d+_\d+-\w+(/files)?$")


def as_list(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]


def find_runs(paths: Paths, filesystem: Any = None, mask_secrets: bool = True) -> list[StoredRun]:
    """Each run once, named by its path below the one given, or below what all given paths share."""
    given = as_list(paths)
    if not given:
        raise ValueError("No path was given.")
    found: dict[tuple[str, str], StoredRun] = {}
    roots, listed = [], dict[str, StoredPath]()
    for path in given:
        root, file = _folder_and_file(path, filesystem, mask_secrets)
        folders = {root.path: root} if file else folders_under(root)
        directories = [root.path] if file else _run_directories(folders) or _trials_yet_to_start(folders)
        if not directories:
            for folder in folders.values():
                refuse_unread_format(str(folder), folder.stamps)
            wanted = f"{', '.join([RESULT_FILE, PROGRESS_FILE, *LOGS])} or event file"
            advice = "For a log of another name, give its own path."
            raise FileNotFoundError(f"No {wanted} was found under {printable(path)}. {advice}")
        roots.append(root.parent.path if root.path in directories and not file else root.path)
        listed |= {} if file else folders
        for directory in directories:
            run = StoredRun("", folders[directory], file, _is_under_pbt(directory, root, folders))
            found.setdefault((_filesystem_name(run), f"{directory}/{file}" if file else directory), run)
    shared = posixpath.commonpath(["/" + root.lstrip("/") for root in roots]).strip("/")
    names: set[str] = set()
    jobs: dict[tuple[str, str], StoredRun] = {}

    def name_of(path: str, folder: StoredPath) -> str:
        return folder.masked(valid_text(path.lstrip("/").removeprefix(shared).lstrip("/") or "."))

    def folders_above(run: StoredRun) -> Iterator[StoredRun]:
        for path in filter(listed.__contains__, _ancestors(run.folder.path)):
            if (key := (_filesystem_name(run), path)) not in found and key not in jobs:
                name = name_of(path, listed[path])
                name = valid_text(listed[path].name) if name == "." else name
                jobs[key] = StoredRun(name, listed[path], is_run=False)
            yield found.get(key) or jobs[key]

    for (kind, path), run in found.items():
        run.name = unused_name(name_of(path, run.folder), names)
        names.add(run.name)
        if not run.only_file:
            run.parent = next((found[kind, above] for above in _ancestors(path) if (kind, above) in found), None)
        if run.parent:
            run.parent.children.append(run)
    return assign_jobs(list(found.values()), folders_above)


def _folder_and_file(path: str, filesystem: Any, mask_secrets: bool) -> tuple[StoredPath, str | None]:
    """The directory at a path or, if that is a file's, the directory around it and the file's name."""
    given = StoredPath.given(path, filesystem, mask_secrets)
    try:
        given.list_again()
        return given, None
    except OSError as error:
        if not (around := given.parent).has_file(given.name):
            if isinstance(error, (FileNotFoundError, NotADirectoryError)):
                raise FileNotFoundError(f"{printable(path)} does not exist.") from None
            if given.location:
                raise
            given.error = error
            return given, None
    with suppress(OSError):  # One may be allowed to read a file, and not to list its directory.
        around.list_again()
        _add_inner_files(around)
    return around, given.name


def folders_under(top: StoredPath) -> dict[str, StoredPath]:
    """A directory that has been listed and all below it, by path, but for the checkpoints of runs."""
    folders = _remote_folders(top) if top.location else _local_folders(top)
    for folder in folders.values():
        with suppress(OSError):
            _add_inner_files(folder)
    return folders


def _add_inner_files(folder: StoredPath) -> None:
    """Make the files that tools keep one level down count as the directory's own."""
    if ".hydra" in folder.directories:
        folder.has_file(HYDRA)
    if folder.directories and any(kind_of(name) == MONITOR for name in folder.stamps):
        for name in folder.directories:
            all(folder.has_file(f"{name}/{config}") for config in ZOOS_CONFIGS)
    if TRAINER_STATE not in folder.stamps:  # Each checkpoint has the log so far.
        saved = sorted(filter(TRAINER_CHECKPOINT.fullmatch, folder.directories), key=lambda name: (len(name), name))
        any(folder.has_file(f"{name}/{TRAINER_STATE}") for name in reversed(saved))


def _to_search(folder: StoredPath) -> list[StoredPath]:
    """The directories in this one. A run's checkpoints can hold very many files, and copies of its logs."""
    is_run = bool(folder.directories) and _has_logs(folder.stamps)
    names = (name for name in folder.directories if not (is_run and name.startswith(_CHECKPOINT_PREFIX)))
    return [folder / name for name in names if name != ".hydra"]


def _local_folders(top: StoredPath) -> dict[str, StoredPath]:
    folders, visited = {}, set()
    # Links come last, so that a directory that is also linked to keeps its own name.
    direct, linked = [(top, os.path.realpath(top.path))], list[tuple[StoredPath, str]]()
    while direct or linked:
        folder, real = (direct or linked).pop()
        if real in visited:
            continue
        visited.add(real)
        folders[folder.path] = folder if folder is top else _with_listing(folder)
        for child in _to_search(folder):
            if folder.directories[child.name]:
                linked.append((child, os.path.realpath(child.path)))
                linked.sort(key=lambda link: link[0].path, reverse=True)
            else:
                direct.append((child, os.path.join(real, child.name)))
    return folders


def _remote_folders(top: StoredPath) -> dict[str, StoredPath]:
    """Each listing is a request, of up to a thousand entries.

    Listing a whole tree at once is cheapest, unless it has checkpoints. So that is done where a few of a directory's
    children turn out to hold only files, and otherwise each child is listed by itself.
    """
    folders, level = {top.path: top}, [top]
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        while level:
            unlisted: list[StoredPath] = []
            for folder in level:
                children = _to_search(folder)
                if len(children) == len(folder.directories) > 2 * _SAMPLED_DIRECTORIES:
                    sample = children[:: len(children) // _SAMPLED_DIRECTORIES][:_SAMPLED_DIRECTORIES]
                    if not any(child.directories for child in pool.map(_with_listing, sample)):
                        folders |= _listed_at_once(folder)
                        continue
                unlisted += children
            level = list(pool.map(_with_listing, unlisted))
            folders |= {folder.path: folder for folder in level}
    return folders


def _with_listing(folder: StoredPath) -> StoredPath:
    try:
        folder.list_again()
    except FileNotFoundError:  # It has just been deleted.
        pass
    except OSError as error:
        folder.error = error
    return folder


def _listed_at_once(top: StoredPath) -> dict[str, StoredPath]:
    assert top.location is not None
    entries = grouped(top.location.entries(recursive=True), lambda info: posixpath.dirname(info.path))
    paths = (path for path in entries if not any(map(is_clutter, path.removeprefix(top.path).split("/"))))
    folders = {path: StoredPath(path, top.source, top.mask_secrets) for path in paths}
    for path, folder in folders.items():
        folder.set_listing(entries[path])
    return folders


def _is_under_pbt(directory: str, root: StoredPath, folders: dict[str, StoredPath]) -> bool:
    if directory == root.path:
        with suppress(OSError):  # We may not be allowed to read the directory above.
            return root.parent.has_file(PBT_FILE)
    above = folders.get(directory.rpartition("/")[0])
    return above is not None and PBT_FILE in above.stamps


def _filesystem_name(run: StoredRun) -> str:
    return getattr(run.folder.filesystem, "type_name", "")


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _run_directories(folders: dict[str, StoredPath]) -> list[str]:
    """The paths of the runs, also of unreadable ones, which are reported. Broken links are added to ``folders``."""
    runs = {path for path, folder in folders.items() if folder.error or _has_logs(folder.stamps)}
    others = {path: folder for path, folder in folders.items() if path not in runs}
    for path, folder in others.items():  # Under Ray's own loggers, a trial that fails at once leaves only its error.
        if ERROR_FILE in folder.stamps and _has_rays_state(folders.get(folder.parent.path)):
            runs.add(path)
    # MLflow and W&B keep artifacts and system metrics, which are no trial's log.
    likely = {path for path, folder in others.items() if other_logs(folder.stamps) and not _IN_TRACKER.search(path)}
    # A checkpoint's copy of the log is read as that of the directory above.
    saved = {path for path in likely if TRAINER_CHECKPOINT.fullmatch(folders[path].name)}
    likely -= {path for path in saved if folders[path].parent.path in likely}
    # A config alone is a trial that has lost its logs, unless it is inside a trial.
    with_logs = runs | likely
    likely |= {p for p, own in others.items() if PARAMS_JSON in own.stamps and with_logs.isdisjoint(_ancestors(p))}
    # A log in a folder above other runs is a user's summary of them, unless it is a job's log above its own events.
    below = defaultdict(list)
    for path in runs | likely if likely else ():
        for above in filter(likely.__contains__, _ancestors(path)):
            below[above].append(path.removeprefix(above))
    runs |= {path for path in likely if not below[path] or _is_jobs_log(folders[path], below[path])}
    for sweep_path in {path.rpartition("/")[0] for path in runs}.intersection(others).difference(runs):
        for name in folders[sweep_path].dangling:
            link = folders[sweep_path] / name
            link.error, folders[link.path] = UnreadableError(DANGLING), link
            runs.add(link.path)
    # A listing of a whole tree has the checkpoints too.
    return sorted(path for path in runs if (path.rpartition(f"/{_CHECKPOINT_PREFIX}")[0] or None) not in runs)


def _is_jobs_log(folder: StoredPath, runs_below: list[str]) -> bool:
    """Whether a log above other runs is a job's own, and not a user's summary of them."""
    is_above_its_events = configs_among(folder.stamps) and all(map(LOGGERS_FOLDER.search, runs_below))
    return bool(is_above_its_events or {TRAINER_STATE, MONITOR}.intersection(map(kind_of, folder.stamps)))


def _trials_yet_to_start(folders: dict[str, StoredPath]) -> list[str]:
    """Tune's state lists a sweep's trials before any has a log. Their directories are added to ``folders``."""
    sweeps = filter(_has_rays_state, folders.values())
    trials = {(trial := sweep / name).path: trial for sweep in sweeps for name in Experiment(sweep).trials}
    folders |= trials | folders
    return sorted(trials)


def _has_rays_state(folder: StoredPath | None) -> bool:
    return folder is not None and any(name.startswith(STATE_PREFIX) for name in folder.stamps)


def _has_logs(names: Iterable[str]) -> bool:
    return any(name == RECORD_FILE or is_rays_log(name) for name in names)
