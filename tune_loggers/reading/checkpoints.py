"""Where a trial's weights were saved or swapped, and which of its checkpoints still exist."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.columns import STEP, has_column, values_of
from tune_loggers.formats.other_tools import TRAINER_CHECKPOINT
from tune_loggers.formats.record import CHECKPOINT, EXPLOITED, RESET
from tune_loggers.reading.axis import config_changes
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial
from tune_loggers.storage.location import is_uri, locate, printable

#: A function Trainable's result names the checkpoint that came with it. A class Trainable's does not.
_OWN_COLUMN = "checkpoint_dir_name"
#: Ray Train's ``TuneReportCallback`` adds the whole path of a checkpoint, which Tune itself knows nothing of.
_TRAINS_COLUMN = "checkpoint_path"
CHECKPOINT_COLUMNS = (_OWN_COLUMN, _TRAINS_COLUMN)

_RAYS_NAME = re.compile(r"checkpoint_\d+")
_LISTINGS_AT_ONCE = 16

_SAVED_AT = [
    TRAINER_CHECKPOINT,  # Hugging Face
    re.compile(r".*step=(?P<steps_done>\d+).*\.ckpt"),  # Lightning, which logs a step before it counts it
    re.compile(r".*epoch[=_](?P<epoch>\d+).*\.ckpt"),
    re.compile(r".*_(?P<step>\d+)_steps\.zip"),  # Stable-Baselines3
]
_LAST = re.compile(r"last\.(ckpt|pt)")
_STEP_COUNTS = ("step", "global_step", "time/total_timesteps")


class Checkpoint(NamedTuple):
    folder: StoredPath
    #: The step of the result that it was saved at, where that is known.
    step: float | None
    #: The metric in that result, where one was asked about.
    value: Any = None


class CheckpointChoice(NamedTuple):
    """The checkpoints that may stand for a trial, the most fitting first."""

    saved: Sequence[Checkpoint] = ()
    #: Failing those, the newest in this directory will do.
    newest_in: StoredPath | None = None


def exploit_rows(trial: Trial) -> NDArray[np.int64]:
    """The first row after each time that the trial gave up its weights: in a PBT exploit, or a reset."""
    rows = [mark.row for mark in trial.marks if mark.entry.get("cause") in (EXPLOITED, RESET)]
    if trial.run.under_pbt and not trial.run.record:
        goes_back = np.diff(trial.steps, prepend=0) < 0
        rows += np.flatnonzero(config_changes(trial.table) | goes_back).tolist()
    return np.array(sorted({row for row in rows if 0 < row < trial.table.num_rows}), np.int64)


def resolved(trial: Trial, path: str) -> StoredPath:
    """The place that a path in the trial's run record names. It may be relative to the run, or a URI."""
    folder = trial.run.folder
    if not is_uri(path):
        return folder / path
    # No connection is made to a place that only a file names: it is taken to be where the run is.
    location = locate(printable(path), folder.filesystem) if folder.filesystem else None
    return replace(folder, path=location.path if location else printable(path), source=folder.filesystem)


def saves(trial: Trial) -> list[tuple[int, StoredPath]]:
    """Each checkpoint that the trial saved, in order, with the number of rows that it had logged by then."""

    def named_in(column: str) -> list[tuple[int, str]]:
        cells = values_of(trial.table[column]) if has_column(trial.table, column) else ()
        return [(rows, path) for rows, path in enumerate(cells, 1) if path and isinstance(path, str)]

    marks = [(row, entry.get("path")) for row, entry in trial.marks if entry["entry"] == CHECKPOINT]
    # Tune tells no callback of a checkpoint that is saved just as a stopper ends the whole sweep.
    marks += [(rows, path) for rows, path in named_in(_OWN_COLUMN) if not marks or rows > marks[-1][0]]
    found = [(rows, resolved(trial, path)) for rows, path in marks if path and isinstance(path, str)]
    for rows, path in [] if found else named_in(_TRAINS_COLUMN):
        is_in_bucket = trial.run.folder.filesystem and not is_uri(path)  # Ray gives such a path without its scheme.
        found.append((rows, replace(trial.run.folder, path=path) if is_in_bucket else resolved(trial, path)))
    return found or sorted(_other_tools_saves(trial), key=lambda save: save[0])


def _other_tools_saves(trial: Trial) -> Iterator[tuple[int, StoredPath]]:
    """As `saves`, from the step or epoch in a checkpoint's name. One whose step has no row is left out."""
    if not trial.run.job or trial.is_one_of_a_file:
        return
    runs = [trial.run, *trial.others, *filter(None, [trial.home])]
    ends_the_trial = [] if trial.is_cut else [[trial.run, *(run for run in runs if run.family)][-1], trial.home]
    steps = trial.numbers(STEP) + (0 if trial.step_key in _STEP_COUNTS else np.nan)
    counts = {"step": steps, "steps_done": steps + 1, "epoch": trial.numbers("epoch")}
    for run in dict.fromkeys(runs):
        inner = [run.folder / name for name in ("checkpoints", "weights") if name in run.folder.directories]
        paths = [run.folder / name for name in (*run.folder.stamps, *run.folder.directories)]
        for path in paths + [folder / name for folder in inner for name in folder.names()]:
            if found := next(filter(None, (pattern.fullmatch(path.name) for pattern in _SAVED_AT)), None):
                ((count, number),) = found.groupdict().items()
                yield from ((int(row) + 1, path) for row in np.flatnonzero(counts[count] == int(number))[-1:])
            # The RL Zoo names the final model by the environment, as it does the directory of its config.
            is_zoos = path.name.endswith(".zip") and path.name.removesuffix(".zip") in run.folder.directories
            if run in ends_the_trial and (is_zoos or _LAST.fullmatch(path.name)):
                yield trial.table.num_rows, path


def saved_checkpoints(trial: Trial) -> list[tuple[int, Checkpoint]]:
    """The trial's checkpoints in order, each with its row. A path that was saved to twice holds the later state."""
    if not (latest := {folder: rows - 1 for rows, folder in saves(trial)}):
        return []
    steps = trial.steps
    return [(row, Checkpoint(folder, steps[row].item())) for folder, row in sorted(latest.items(), key=lambda s: s[1])]


def checkpoints_for(trial: Trial, row: int) -> CheckpointChoice:
    """The checkpoints at or before ``row``, less those that the trial saved before it took over other weights."""
    steps = trial.steps
    start = max([0, *(first for first in exploit_rows(trial).tolist() if first <= row)])
    known = saved_checkpoints(trial)
    saved = [checkpoint for saved_row, checkpoint in reversed(known) if start <= saved_row <= row]
    for mark in trial.marks:
        if mark.row == start and mark.entry.get("cause") == EXPLOITED and mark.entry.get("checkpoint"):
            saved.append(Checkpoint(resolved(trial, str(mark.entry["checkpoint"])), None))
    # If no file says which row a checkpoint belongs to, it can stand only for the last row of a run without replays.
    has_gone_back = trial.superseded or trial.is_cut or steps[row] < steps.max()
    is_any_earlier = not known and start == 0 and row == len(steps) - 1 and not has_gone_back
    return CheckpointChoice(saved, trial.run.folder if is_any_earlier else None)


def existing(wanted: Iterable[CheckpointChoice]) -> list[Checkpoint | None]:
    """For each choice, the first checkpoint that has not been deleted."""

    @cache
    def names(folder: StoredPath) -> frozenset[str]:
        return frozenset(folder.names())

    def first(choice: CheckpointChoice) -> Checkpoint | None:
        for checkpoint in choice.saved:
            if checkpoint.folder.name in names(checkpoint.folder.parent):
                return checkpoint
        if choice.newest_in and (found := list(filter(_RAYS_NAME.fullmatch, names(choice.newest_in)))):
            return Checkpoint(choice.newest_in / max(found, key=lambda name: (len(name), name)), None)
        return None

    with ThreadPoolExecutor(_LISTINGS_AT_ONCE) as pool:  # On a bucket, each listing is a request.
        found = [pool.submit(first, choice) if choice.saved or choice.newest_in else None for choice in wanted]
        return [future.result() if future else None for future in found]
