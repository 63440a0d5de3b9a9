"""How long a trial ran and what it used of its machine, and whether it died for lack of memory."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress

from tune_loggers.core.machine import Sample
from tune_loggers.core.names import SYSTEM_FILE
from tune_loggers.formats.record import ENDED, OPENED, RESUMED, Record
from tune_loggers.formats.system import parse_samples
from tune_loggers.reading.runs import StoredRun

#: How the error of such a trial begins.
NEAR_ITS_LIMIT = "memory reached"

# Memory goes on growing after the last sample, and other processes need some too.
_NEAR_THE_LIMIT = 0.8
_RAYS_KILL = re.compile(r"due to the node running low on memory")
_ACTOR_DIED = re.compile(r"actor died unexpectedly.*SYSTEM_ERROR")
_RAYS_FIGURES = re.compile(r"was ([\d.]+)GB / ([\d.]+)GB")


def samples_of(run: StoredRun) -> list[Sample]:
    if SYSTEM_FILE in run.folder.pieces:
        with suppress(OSError):
            return parse_samples(run.read(SYSTEM_FILE, b"".join))
    return []


def gigabytes(size: float) -> str:
    """In units of 2**30 bytes, as Ray and most machines count their memory.

    >>> gigabytes(15.23 * 2**30), gigabytes(16 * 2**30), gigabytes(2**41)
    ('15.2', '16', '2048')
    """
    return f"{size / 2**30:.3g}" if size < 999 * 2**30 else f"{size / 2**30:.0f}"


def with_memory(error: str, samples: list[Sample]) -> str:
    """The one-line error of a trial that failed or died, which begins with its memory if that may be the cause."""
    is_killed = _RAYS_KILL.search(error) or _ACTOR_DIED.search(error)  # Ray's texts for those go on for many lines.
    if _RAYS_KILL.search(error):
        node = _RAYS_FIGURES.search(error)
        used = f" ({float(node[1]):.3g} of {float(node[2]):.3g} GB)" if node else ""
        error = f"Ray killed it because its node ran low on memory{used}"
    elif is_killed:
        error = "its process was killed or crashed"
    memory, limit = (samples[-1]["memory_bytes"], samples[-1]["memory_limit_bytes"]) if samples else (0, 0)
    if memory and memory >= _NEAR_THE_LIMIT * limit:
        return f"{NEAR_ITS_LIMIT} {gigabytes(memory)} of {gigabytes(limit)} GB; {error}"
    return f"{error}; this trial last used {gigabytes(memory)} GB" if is_killed and memory else error


def running_time(record: Record, last_sign_of_life: float, samples: Callable[[], list[Sample]]) -> float:
    """The seconds for which a run was open and not paused. One that is not closed counts until that time."""

    def killed_at(latest_entry: float, next_entry: float) -> float:
        return max([latest_entry, *(sample["time"] for sample in samples() if sample["time"] < next_entry)])

    total, since, latest = 0.0, None, 0.0
    for entry in (entry for entry in record.entries if isinstance(entry.get("time"), (int, float))):
        if since is not None and entry["entry"] == OPENED and "config" in entry:  # The writer before was killed.
            total, since = total + killed_at(latest, entry["time"]) - since, None
        if entry["entry"] in (OPENED, RESUMED) and since is None:
            since = entry["time"]
        elif entry["entry"] == ENDED and since is not None:
            # An entry without a writer was added afterwards, by a later driver.
            end = entry["time"] if "writer" in entry else killed_at(latest, entry["time"])
            total, since = total + end - since, None
        latest = entry["time"]
    return max(total + (0 if since is None else max(last_sign_of_life, latest) - since), 0)
