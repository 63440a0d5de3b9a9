"""``run.jsonl``: when a run was opened, restarted and closed, and with what config.

``docs/formats.md`` describes each entry. Every entry has ``rows``: how many results each file held by then.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tune_loggers.core.decoding import UnreadableError
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import RECORD_FILE
from tune_loggers.core.problems import Problems
from tune_loggers.core.processes import is_running
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import describe, valid_text
from tune_loggers.formats.json.writer import JsonLines, as_object
from tune_loggers.storage.directory import Directory

FORMAT, VERSION = "tune_loggers.run", 1

# The kinds of entry
OPENED, RESTARTED, CHECKPOINT, ENDED = "opened", "restarted", "checkpoint", "ended"
AXIS, CONFIGURED, COLUMNS, PARTIAL = "axis", "config", "columns", "partial"
DESCRIBED, RESUMED = "described", "resumed"

# The causes of a restart
CONTINUED, REPLAYED, EXPLOITED, RESET = "continued", "replayed", "exploited", "reset"

# The statuses
RUNNING, PAUSED, FINISHED, FAILED = "running", "paused", "finished", "failed"
INTERRUPTED, REPLACED, UNKNOWN = "interrupted", "replaced", "unknown"

#: Why an origin's diff lacks a file.
HOLDS_A_CREDENTIAL = "its changes show a credential"

Entry = dict[str, Any]

_FIELDS_WITH_USERS_TEXT = ("config", "earlier_config", "tags", "error", "traceback")
_FIRST_LINE = to_json({"format": FORMAT, "version": VERSION}) + b"\n"


class RecordFile(JsonLines):
    """Adds entries to a directory's record. Whoever calls `add` holds the directory's lock."""

    def __init__(self, directory: Directory) -> None:
        # Never strict: trouble with an entry must not keep a result from its files.
        super().__init__(directory, RECORD_FILE, Problems() if directory.problems.strict else None)

    def add(self, kind: str, rows: Mapping[str, int], **fields: Any) -> None:
        line = to_json({"entry": kind, "time": time.time(), "rows": dict(rows), **fields}) + b"\n"
        self.send(line, len(line))
        self._directory.written()

    def _add(self, record: bytes) -> None:
        super()._add(record if self.size else _FIRST_LINE + record)


class Segment(NamedTuple):
    """The rows between one opening or closing of a run and the next, as row numbers by file."""

    start: Mapping[str, float]
    end: Mapping[str, float]
    #: False where no recording writer was open, so that any rows there are another program's.
    is_recorded: bool

    def of(self, file: str) -> tuple[float, float]:
        return self.start.get(file, -math.inf), self.end.get(file, math.inf)


class Goal(NamedTuple):
    """One metric, or several of a multi-objective search. There is a mode for each, or none."""

    metrics: tuple[str, ...]
    modes: tuple[Any, ...]

    def __str__(self) -> str:
        """The goal as command-line flags."""
        return " ".join([*(f"--metric {name}" for name in self.metrics), *(f"--mode {mode}" for mode in self.modes)])


class Record:
    """The entries of a ``run.jsonl``. Damaged lines are passed over. With ``secrets``, credentials are masked."""

    def __init__(self, data: bytes = b"", secrets: Secrets | None = None) -> None:
        lines = [line for line in map(as_object, data.splitlines()) if line is not None]
        version = lines[0].get("version", VERSION) if lines else VERSION
        if version != VERSION:
            raise UnreadableError(f"it has version {version!r} of the format; upgrade tune_loggers")
        self.entries = [masked_entry(line, secrets) if secrets else line for line in lines if _is_entry(line)]
        #: Whether no line is damaged.
        self.is_sound = len(self.entries) == len(data.splitlines()) - 1
        self._forget_lost_rows()
        self._by_kind: dict[str, list[Entry]] = {}
        for entry in self.entries:
            self._by_kind.setdefault(entry["entry"], []).append(entry)
        by_writer = {str(entry.get("writer")): set(entry.get("files", ())) for entry in self.of_kind(OPENED)}
        #: The results files of each writer, and those of all.
        self.files_of_writers = list(by_writer.values())
        self.written_files = {file for entry in self.of_kind(OPENED) for file in entry.get("files", ())}
        #: All rows of the run, in order. Within a segment, each file that grew holds the same results.
        self.segments = self._segments()

    def __bool__(self) -> bool:
        return OPENED in self._by_kind

    def _forget_lost_rows(self) -> None:
        """A file may have lost its end before the run was opened again. Drop the entries about those rows."""
        limits: dict[str, int] = {}
        for entry in reversed(self.entries):
            rows = entry["rows"]
            for file in rows.keys() & limits.keys():
                if entry["entry"] in (RESTARTED, AXIS) and rows[file] >= limits[file]:
                    del rows[file]
                else:
                    rows[file] = min(rows[file], limits[file])
            if entry["entry"] == OPENED:
                limits.update(rows)

    def of_kind(self, *kinds: str) -> Iterator[Entry]:
        present = [kind for kind in kinds if kind in self._by_kind]
        if len(present) > 1:
            return (entry for entry in self.entries if entry["entry"] in kinds)
        return iter(self._by_kind[present[0]] if present else ())

    def about(self, file: str, *kinds: str) -> list[tuple[int, Entry]]:
        """The entries of these kinds that have a place in ``file``, each with the row that it applies from."""
        return [(entry["rows"][file], entry) for entry in self.of_kind(*kinds) if file in entry["rows"]]

    def last(self, *kinds: str) -> Entry:
        """The last entry of these kinds, or an empty one."""
        return next((entry for entry in reversed(self.entries) if entry["entry"] in kinds), {})

    @property
    def status(self) -> str:
        """The status in the latest entry. A killed run never wrote its end, so it still counts as running here."""
        entry = self.last(OPENED, RESTARTED, RESUMED, ENDED)
        return str(entry.get("status", RUNNING)) if entry else UNKNOWN

    @property
    def results(self) -> int:
        """How many results the run had when it was last opened or closed."""
        return int(max((self.segments[-1].start.get(file, 0) for file in self.written_files), default=0))

    def described(self, field: str) -> list[Entry]:
        """The descriptions of the run that have this field, in order."""
        return [entry for entry in self.of_kind(DESCRIBED) if entry.get(field) is not None]

    @property
    def goal(self) -> Goal | None:
        """The latest goal that was recorded."""
        *_, entry = {}, *self.described("metric")
        metrics, modes = (value if isinstance(value, list) else [value] for value in map(entry.get, ("metric", "mode")))
        if not (metrics and all(isinstance(name, str) for name in metrics)):
            return None
        is_whole = len(modes) == len(metrics) and all(mode in ("min", "max") for mode in modes)
        return Goal(tuple(map(str, metrics)), tuple(modes) if is_whole else ())

    @property
    def search_space(self) -> dict[str, dict[str, Any]]:
        """The union of the recorded search spaces, since a restore without ``param_space`` records none."""
        spaces = (entry["search_space"] for entry in self.described("search_space"))
        return {key: domain for space in spaces for key, domain in space.items()}

    @property
    def origins(self) -> list[dict[str, Any]]:
        """The origin of each process that logged to the run, in order. A writer's later entry replaces its first."""
        return list({str(entry.get("writer")): entry["origin"] for entry in self.described("origin")}.values())

    @property
    def origin(self) -> dict[str, Any]:
        """The latest origin, or an empty one."""
        return next(reversed(self.origins), {})

    def diff(self, diff_id: str) -> bytes | None:
        """The diff of this id, not yet masked, if this record is the one of its sweep that holds it."""
        for origin in (entry["origin"] for entry in self.described("origin")):
            if origin.get("diff_id") == diff_id and isinstance(origin.get("diff"), str):
                return bytes(origin["diff"].encode("latin-1" if origin.get("diff_encoding") else "utf-8"))
        return None

    def running_time(self, until: float, samples: Callable[[], list[dict[str, Any]]]) -> float:
        """The seconds for which the run was open and not paused. If it is not closed, it counts ``until`` that time."""
        total, since, latest = 0.0, None, 0.0
        for entry in (entry for entry in self.entries if isinstance(entry.get("time"), (int, float))):
            kind, end = entry["entry"], entry["time"]
            if since is not None and (kind == ENDED or (kind == OPENED and "config" in entry)):
                # The writer was killed if it is followed by another opening, or by an end that a later driver added.
                if kind == OPENED or "writer" not in entry:
                    end = max([latest, *(sample["time"] for sample in samples() if sample["time"] < end)])
                total, since = total + end - since, None
            latest = entry["time"]
            if kind in (OPENED, RESUMED) and since is None:
                since = latest
        return max(total + (0 if since is None else max(until, latest) - since), 0)

    def open_writers(self) -> list[dict[str, Any]]:
        """The writers that have opened the run, and not closed it."""
        *_, (_, writers) = [({}, []), *self._writers()]
        return [writer if isinstance(writer, dict) else {} for writer in writers]

    def is_alive(self) -> bool | None:
        """Whether a process that has the run open still exists. None if this machine cannot tell."""
        verdicts = {is_running(one.get("pid"), one.get("started"), one.get("namespace")) for one in self.open_writers()}
        return True if True in verdicts else False if verdicts == {False} else None

    def _writers(self) -> Iterator[tuple[Entry, list[Any]]]:
        writers: list[Any] = []
        entries = [entry for entry in self.of_kind(OPENED, ENDED) if entry.get("closed", True)]  # A pause stays open.
        for entry, following in zip(entries, [*entries[1:], {}], strict=False):
            # A writer closes a second time if the first was in a signal handler, in the middle of a result.
            if not (
                entry["entry"] == following.get("entry") == ENDED and entry.get("writer") == following.get("writer", 0)
            ):
                writers = [writer for writer in writers if writer != entry.get("writer")]
                writers += [entry.get("writer")] * (entry["entry"] == OPENED)
                yield entry, writers

    def _segments(self) -> list[Segment]:
        segments = []
        start: dict[str, int] = {}
        counts: dict[str, int] = {}
        is_recorded = False
        for entry, writers in self._writers():
            counts = counts | {file: max(row, counts.get(file, 0)) for file, row in entry["rows"].items()}
            if entry["entry"] == OPENED or not writers:
                segments.append(Segment(start, counts, is_recorded))
                start, is_recorded = counts, bool(writers)
        return [*segments, Segment(start, {}, is_recorded)]


def masked_entry(entry: Entry, secrets: Secrets) -> Entry:
    """The entry with the credentials in its configs, search space, command and error masked."""
    masked = {name: secrets.masked_config(entry[name]) for name in _FIELDS_WITH_USERS_TEXT if name in entry}
    if isinstance(space := entry.get("search_space"), dict):
        masked["search_space"] = secrets.masked_space(space)
    if isinstance(origin := entry.get("origin"), dict) and origin.get("command"):
        masked["origin"] = origin | {"command": secrets.masked_config(origin["command"])}
    return entry | masked if masked else entry


def _is_entry(line: dict[str, Any]) -> bool:
    rows = line.get("rows")
    return isinstance(line.get("entry"), str) and isinstance(rows, dict) and all(type(n) is int for n in rows.values())


MAX_MESSAGE_CHARS = 2000
_MAX_TRACEBACK_CHARS = 50_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# The line after a traceback's last frame. Frames are indented, and that line is not.
_AFTER_FRAMES = re.compile(r"^  File .*\n(?:[ \t].*\n)*([\w.<>]+)(?:: |$)", re.MULTILINE)


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def describe_error(error: BaseException) -> dict[str, str]:
    """An error's type and message. If Ray has wrapped another process's error, they are those of the original."""
    text = describe(error)
    if _AFTER_FRAMES.search(without_colours(text)):
        return error_in_traceback(text)
    return {"type": type(error).__name__, "message": text[:MAX_MESSAGE_CHARS]}


def traceback_text(error: BaseException) -> str:
    """A traceback as Python prints it. A very long one keeps only its start and its end."""
    import traceback

    text = valid_text(without_colours("".join(traceback.format_exception(error))))
    half = _MAX_TRACEBACK_CHARS // 2
    return text if len(text) <= _MAX_TRACEBACK_CHARS else f"{text[:half]}\n[...]\n{text[-half:]}"


def error_in_traceback(text: str) -> dict[str, str]:
    """The error that a printed traceback ends in. Any other text is the message of an unknown type.

    >>> error_in_traceback('ray::f()\\n  File "a.py", line 1, in f\\n    f()\\nValueError: too big\\n')
    {'type': 'ValueError', 'message': 'too big'}
    """
    text = without_colours(text)
    found = list(_AFTER_FRAMES.finditer(text))
    kind, message = (found[-1][1].rpartition(".")[2], text[found[-1].end() :]) if found else ("Error", text)
    return {"type": kind, "message": message.strip()[:MAX_MESSAGE_CHARS]}
