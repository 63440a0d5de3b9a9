"""What a run's record says of its goal, its search space and its origin."""

from __future__ import annotations

from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from tune_loggers.formats.record import DESCRIBED, Record
from tune_loggers.reading.search import find_runs
from tune_loggers.reading.stored_path import StoredPath

ORIGIN_FIELDS = (
    *("command", "directory", "commit", "no_commit", "branch", "diff", "no_diff", "left_out"),
    *("python", "packages", "host"),
)


class Goal(NamedTuple):
    """One metric, or several of a multi-objective search. There is a mode for each, or none."""

    metrics: tuple[str, ...]
    modes: tuple[Any, ...]

    def __str__(self) -> str:
        """As the command takes it."""
        return " ".join([*(f"--metric {name}" for name in self.metrics), *(f"--mode {mode}" for mode in self.modes)])


def goal_in(record: Record) -> Goal | None:
    """The latest that was recorded."""
    entry = _last_with("metric", record)
    metrics, modes = (value if isinstance(value, list) else [value] for value in map(entry.get, ("metric", "mode")))
    if not (metrics and all(isinstance(name, str) for name in metrics)):
        return None
    is_whole = len(modes) == len(metrics) and all(mode in ("min", "max") for mode in modes)
    return Goal(tuple(map(str, metrics)), tuple(modes) if is_whole else ())


def search_space_in(record: Record) -> dict[str, dict[str, Any]] | None:
    space = _last_with("search_space", record).get("search_space")
    return space if isinstance(space, dict) else None


def inexact_keys_in(record: Record) -> list[str]:
    """The flat keys of the search space whose values JSON cannot hold, such as classes and tuples."""
    return list(map(str, _last_with("search_space", record).get("inexact_keys", ())))


def _last_with(field: str, record: Record) -> dict[str, Any]:
    return next((entry for entry in reversed(list(record.of_kind(DESCRIBED))) if field in entry), {})


def origins_in(record: Record) -> list[dict[str, Any]]:
    """That of each process that has logged to the run, in order. A writer's later entry completes its first."""
    entries = [entry for entry in record.of_kind(DESCRIBED) if isinstance(entry.get("origin"), dict)]
    return list({str(entry.get("writer")): entry["origin"] for entry in entries}.values())


def diff_of(origin: dict[str, Any], record: Record, folder: StoredPath) -> bytes | None:
    """The diff of a run's origin, not yet masked. A sweep holds each diff once, in the record of one of its trials."""
    if "diff_id" not in origin:
        return b"" if origin.get("diff") == "" else None
    holder = folder.parent / str(origin.get("diff_in")).rpartition("/")[2]
    with suppress(OSError):
        return _diff_in(record, origin["diff_id"]) or _diff_held_by(holder, origin["diff_id"])
    return None


@lru_cache(maxsize=4)  # An id is the diff's checksum, so the answer cannot become outdated.
def _diff_held_by(holder: StoredPath, diff_id: str) -> bytes:
    if diff := _diff_in(find_runs(holder.path, holder.filesystem)[0].record, diff_id):
        return diff
    raise FileNotFoundError(holder.path)


def _diff_in(record: Record, diff_id: str) -> bytes | None:
    """The diff of this id, if this record is the one that holds it."""
    for entry in record.of_kind(DESCRIBED):
        origin = entry.get("origin") or {}
        if origin.get("diff_id") == diff_id and isinstance(origin.get("diff"), str):
            return bytes(origin["diff"].encode("latin-1" if origin.get("diff_encoding") else "utf-8"))
    return None
