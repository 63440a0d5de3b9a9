"""Find the runs under a path."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

from tune_loggers.core.names import PROGRESS_FILE, RECORD_FILE, RESULT_FILE
from tune_loggers.core.values import unused_name, valid_text
from tune_loggers.reading.folder import Tree, list_tree
from tune_loggers.reading.runs import ERROR_FILE, METRICS_FILE, PBT_FILE, STATE_PREFIX, StoredRun, is_usual_log
from tune_loggers.storage.location import printable
from tune_loggers.storage.paths import StrPath

Paths = StrPath | Iterable[StrPath]


def as_list(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, (str, os.PathLike)) else paths)]


def find_runs(paths: Paths, filesystem: Any = None) -> list[StoredRun]:
    """Each run once, named by its path below the one given, or below what all given paths share."""
    given = as_list(paths)
    if not given:
        raise ValueError("No path was given.")
    found: dict[tuple[str, str], StoredRun] = {}
    roots = []
    for path in given:
        tree = list_tree(path, filesystem)
        directories = [tree.root] if tree.file else _run_directories(tree)
        if not directories:
            wanted = f"{RESULT_FILE}, {PROGRESS_FILE}, {METRICS_FILE} or event file"
            raise FileNotFoundError(f"No {wanted} was found under {printable(path)}.")
        roots.append(posixpath.dirname(tree.root) if tree.root in directories and not tree.file else tree.root)
        for directory in directories:
            folder, above = tree.folders[directory], tree.folders.get(directory.rpartition("/")[0])
            if above is not None:
                under_pbt = PBT_FILE in above.stamps
            else:  # Unless it is above the root, a directory that is not listed has no files.
                under_pbt = directory == tree.root and folder.has_neighbour(PBT_FILE)
            run = StoredRun("", folder, tree.file, under_pbt)
            found.setdefault((_kind(run), run.path(tree.file) if tree.file else directory), run)
    shared = posixpath.commonpath(["/" + root.lstrip("/") for root in roots]).strip("/")
    names: set[str] = set()
    for (kind, path), run in found.items():
        run.name = unused_name(valid_text(path.lstrip("/").removeprefix(shared).lstrip("/") or "."), names)
        names.add(run.name)
        if not run.only_file:
            run.parent = next((found[kind, above] for above in _ancestors(path) if (kind, above) in found), None)
        if run.parent:
            run.parent.children.append(run)
    return list(found.values())


def _kind(run: StoredRun) -> str:
    return getattr(run.filesystem, "type_name", "")


def _ancestors(path: str) -> Iterator[str]:
    while path := path.rpartition("/")[0]:
        yield path


def _run_directories(tree: Tree) -> list[str]:
    """Also those that could not be listed, so that they are reported as unreadable."""
    folders = tree.folders
    runs = {path for path, folder in folders.items() if folder.error or _has_logs(folder.stamps)}
    for path, folder in folders.items():  # Under Ray's own loggers, a trial that fails at once leaves only its error.
        if ERROR_FILE in folder.stamps and (sweep := folders.get(path.rpartition("/")[0])):
            runs.update([path] * any(name.startswith(STATE_PREFIX) for name in sweep.stamps))
    if with_metrics := {path for path, folder in folders.items() if METRICS_FILE in folder.stamps}:
        # Above other runs, a metrics.csv is a summary of them, such as our own export.
        runs |= with_metrics - {above for path in runs | with_metrics for above in _ancestors(path)}
    # A trial's checkpoints may hold copies of its logs.
    return sorted(path for path in runs if (path.rpartition("/checkpoint_")[0] or None) not in runs)


def _has_logs(names: Iterable[str]) -> bool:
    return any(name == RECORD_FILE or is_usual_log(name) for name in names)
