"""One stored run: which of its files hold results, and how to read them with each problem reported once."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar, cast

from pyarrow import ArrowException

from tune_loggers.core.decoding import BLOCK_BYTES, UnreadableError, Warn, as_utf8, ignore
from tune_loggers.core.names import (
    EVENTS,
    PARAMS_JSON,
    PARAMS_PICKLE,
    PROGRESS_FILE,
    RECORD_FILE,
    RESULT_FILE,
    config_history_of,
    is_event_file,
    is_ours,
)
from tune_loggers.core.problems import log
from tune_loggers.formats.csv.existing import set_aside_files
from tune_loggers.formats.events.records import HEADER_SIZE, header
from tune_loggers.formats.record import Record
from tune_loggers.reading.follower import Follower, Parser, WholeFile
from tune_loggers.reading.stored_path import Stamp, StoredPath

_Parsed = TypeVar("_Parsed")

#: What Lightning's ``CSVLogger`` writes.
METRICS_FILE, HPARAMS_FILE = "metrics.csv", "hparams.yaml"
#: What Ray writes beside the logs.
ERROR_FILE, PBT_FILE, STATE_PREFIX = "error.txt", "pbt_global.txt", "experiment_state"

_SMALL_BYTES = 2**16
_READ_ERRORS = (OSError, ValueError, RecursionError, ArrowException)


class unlocked_cached_property(Generic[_Parsed]):  # noqa: N801
    """Before Python 3.12, ``cached_property`` has one lock for all instances, so runs would be read one at a time."""

    def __init__(self, compute: Callable[[Any], _Parsed]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type) -> _Parsed:
        if instance is None:  # It is asked for on the class, as by help().
            return cast("_Parsed", self)
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


@dataclass(eq=False)
class StoredRun:
    """A directory with logs, or one log file."""

    name: str
    folder: StoredPath
    #: The file whose own path was given, if one was.
    only_file: str | None
    under_pbt: bool
    #: The nearest run whose directory holds this one's, and the runs that this one is that to.
    parent: StoredRun | None = field(default=None, repr=False)
    children: list[StoredRun] = field(default_factory=list, repr=False)
    #: Kept once it is found, since a run may have thousands of children.
    config_for_children: dict[str, Any] | None = field(default=None, repr=False)
    #: How far each file has been read, by its name and the purpose. None unless the run will be read again.
    followers: dict[tuple[str, Hashable], Follower[Any]] | None = field(default=None, repr=False)
    #: Each warning is given once.
    warned: set[str] = field(default_factory=set, repr=False)
    #: Why files could not be read, by name.
    failures: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def directory(self) -> str:
        return self.folder.path

    @property
    def filesystem(self) -> Any:
        """None for local files."""
        return self.folder.filesystem

    @property
    def files(self) -> list[str]:
        only = self.only_file
        return [name for name in self.folder.pieces if only is None or name == only or _describes(name, only)]

    @unlocked_cached_property
    def logs(self) -> dict[str, list[str]]:
        """The files that hold results, in order, under the name that the run record has for their format."""
        files, only = self.files, self.only_file
        if only is not None and not is_usual_log(only):
            return {self._format_of(only): [only]}
        found = {
            RESULT_FILE: [RESULT_FILE] * (RESULT_FILE in files),
            PROGRESS_FILE: set_aside_files(files) + [PROGRESS_FILE] * (PROGRESS_FILE in files),
            EVENTS: list(filter(is_event_file, files)),
        }
        # Beside other logs, a metrics.csv is more likely a user's own table, unless it has Lightning's other file.
        is_lightnings = HPARAMS_FILE in files or not found[EVENTS]
        if METRICS_FILE in files and is_lightnings and not (found[RESULT_FILE] or RECORD_FILE in files):
            found[PROGRESS_FILE] = found[PROGRESS_FILE] or [METRICS_FILE]
        return {file: names for file, names in found.items() if names}

    def _format_of(self, name: str) -> str:
        with self.folder.open(name) as stream:
            start = stream.read(1024)
        if start[:HEADER_SIZE] == header(int.from_bytes(start[:8], "little")):
            return EVENTS
        text = as_utf8(start, ignore)
        if b"\0" in text:
            raise UnreadableError("it is not a CSV, JSON Lines or event file")
        is_json = text.lstrip().startswith(b"{") or name.lower().endswith((".json", ".jsonl", ".ndjson"))
        return RESULT_FILE if is_json else PROGRESS_FILE

    @property
    def record(self) -> Record:
        """An empty one, if the run has none."""
        return self._record_and_soundness[0]

    @property
    def record_is_sound(self) -> bool:
        """Whether it has a record, and no line of that is damaged."""
        return self._record_and_soundness[1]

    @unlocked_cached_property
    def _record_and_soundness(self) -> tuple[Record, bool]:
        def read(data: bytes, _: Warn) -> tuple[Record, bool]:
            record = Record(data)
            return record, bool(record) and len(record.entries) == len(data.splitlines()) - 1

        has_record = RECORD_FILE in self.files and self.only_file != RECORD_FILE
        return (has_record and self.parse(RECORD_FILE, read)) or (Record(), False)

    @property
    def is_foreign(self) -> bool:
        """Whether neither Ray's loggers nor ours, which had no record at first, have left a trace."""
        files = set(self.files) - {self.only_file}
        traces = {RECORD_FILE, config_history_of(PROGRESS_FILE), config_history_of(RESULT_FILE)}
        return not (files & traces or files >= {PARAMS_JSON, PARAMS_PICKLE})

    def path(self, name: str) -> str:
        return posixpath.join(self.directory, name)

    def modified(self, name: str) -> float:
        """When a file last changed, in seconds since 1970."""
        return max(stamp.modified_ns for stamp in self.folder.piece_stamps(name)) / 1e9

    def is_small(self, name: str) -> bool:
        """Whether reading all of it costs less than looking at another file too. In a bucket, that is a request."""
        return self.folder.stamp(name).size < (BLOCK_BYTES if self.folder.location else _SMALL_BYTES)

    def stamps(self) -> dict[str, Stamp]:
        """Those of all files that the run's table may depend on."""
        stamps = {}
        for name in list(self.folder.stamps):
            if _is_read(name) or name == self.only_file:
                with suppress(OSError):  # That is reported when the file is read.
                    stamps[name] = self.folder.stamp(name)
        return stamps

    def read(self, name: str) -> bytes:
        """A whole file, also one that a live or killed run has stored in pieces."""
        return self.follow(name, WholeFile, WholeFile, ignore)

    def follow(self, name: str, new_parser: Callable[[], Parser[_Parsed]], purpose: Hashable, warn: Warn) -> _Parsed:
        """What a parser makes of a file. For the same ``purpose``, a later call may read only what is new."""
        follower = Follower(name, new_parser)
        if self.followers is not None:
            follower = self.followers.setdefault((name, purpose), follower)
        return follower.read(self.folder, warn)

    def parse(self, name: str, reader: Callable[[bytes, Warn], _Parsed]) -> _Parsed | None:
        """What the reader makes of a whole file, or None, with a warning, if it cannot be read."""
        return self.attempt(name, lambda warn: reader(self.read(name), warn))

    def attempt(self, name: str, read: Callable[[Warn], _Parsed]) -> _Parsed | None:
        try:
            return read(partial(self.warn, name))
        except MemoryError:  # Arrow's is among the errors below, but says nothing about the file.
            raise
        except _READ_ERRORS as error:
            self.failures[name] = str(error)
            self.warn(name, f"cannot be read: {error}")
            return None

    def has_warned_of(self, name: str) -> bool:
        return any(message.startswith(f"{self.path(name)} ") for message in self.warned)

    def warn(self, name: str, problem: str) -> None:
        message = f"{self.path(name)} {problem}."
        if message not in self.warned:
            self.warned.add(message)
            log.warning("%s", message)


def is_usual_log(name: str) -> bool:
    return name in (RESULT_FILE, PROGRESS_FILE) or is_event_file(name)


def _is_read(name: str) -> bool:
    return name.startswith(("result.", RECORD_FILE, METRICS_FILE, HPARAMS_FILE)) or is_ours(name)


def _describes(name: str, log_file: str) -> bool:
    """Whether a file is needed to understand the log file beside it."""
    if name == HPARAMS_FILE:
        return log_file == METRICS_FILE or is_event_file(log_file)
    if log_file == PROGRESS_FILE and name.startswith("progress."):
        return True
    return is_usual_log(log_file) and name in (RECORD_FILE, PARAMS_JSON, PARAMS_PICKLE, config_history_of(log_file))
