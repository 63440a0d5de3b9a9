"""One stored run: which of its files hold results, and how to read them with each problem reported once."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar, cast

from pyarrow import ArrowException

from tune_loggers.core.decoding import BLOCK_BYTES, Parser, UnreadableError, Warn, as_utf8, parse_blocks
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
from tune_loggers.core.secrets import Secrets
from tune_loggers.formats.csv.writer import set_aside_files
from tune_loggers.formats.other_tools import (
    CONFIGS,
    LOGS,
    LOGS_BESIDE_A_CONFIG,
    TRAINERS_ARGUMENTS,
    LogFormat,
    format_of,
    kind_of,
    other_logs,
    refuse_unread_format,
)
from tune_loggers.formats.record import Record
from tune_loggers.reading.stored_path import MAX_LISTINGS, StoredPath
from tune_loggers.storage.pieces import Stamp

_Parsed = TypeVar("_Parsed")

#: What Ray writes beside the logs.
ERROR_FILE, PBT_FILE, STATE_PREFIX = "error.txt", "pbt_global.txt", "experiment_state"

DANGLING = "it is a link that leads nowhere"

_SMALL_BYTES = 2**18
_TEXT_FILE = re.compile(r"\.([ct]sv|jsonl?|ndjson|ya?ml)(\.at\d|$)")
_NUMBERED_MONITOR = re.compile(r"\d+\.monitor\.csv")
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


@dataclass(eq=False, repr=False)
class StoredRun:
    """A directory with logs, or one log file."""

    name: str
    folder: StoredPath
    #: The file whose own path was given, if one was.
    only_file: str | None = None
    under_pbt: bool = False
    #: False for a job's folder that has only a config.
    is_run: bool = True
    #: The nearest run whose directory holds this one's, and the runs whose parent this one is.
    parent: StoredRun | None = None
    children: list[StoredRun] = field(default_factory=list)
    #: For another tool's run, its job's folder (see `reading.jobs`), which may be itself. For a job, its count of runs.
    job: StoredRun | None = None
    logs_below: int = 0
    #: For another tool's run, all runs that have its config, and so may go on from one another. They share this list.
    family: list[StoredRun] = field(default_factory=list)
    #: The directories in which other loggers logged the same trial.
    second_logs: list[StoredRun] = field(default_factory=list)
    #: Caches for `reading.configs`, since a run or a job may have thousands of runs below it that need its config.
    own_config: dict[str, Any] | None = None
    config_for_children: dict[str, Any] | None = None
    #: The problems of each file that have been warned of.
    warned: dict[str, set[str]] = field(default_factory=dict)
    #: Why files could not be read, by name.
    failures: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        #: Masks what is read of this run.
        self.secrets = Secrets(self.folder.mask_secrets)

    @unlocked_cached_property
    def files(self) -> list[str]:
        only = self.only_file
        return [name for name in self.folder.pieces if only is None or name == only or _describes(name, only)]

    @unlocked_cached_property
    def logs(self) -> dict[str, list[str]]:
        """The files that hold results, in order, under the name that the run record has for their format."""
        found = {
            RESULT_FILE: [name for name in self.files if name == RESULT_FILE],
            PROGRESS_FILE: set_aside_files(self.files) + [name for name in self.files if name == PROGRESS_FILE],
            EVENTS: list(filter(is_event_file, self.files)),
        }
        if self.other_log:
            name, log_format = self.other_log
            found[log_format.like] = [name]
        return {file: names for file, names in found.items() if names}

    @unlocked_cached_property
    def other_log(self) -> tuple[str, LogFormat] | None:
        """The name and format of another tool's log. None if the run's logs have the names that Ray gives them."""
        if self.only_file is not None:
            names = [] if is_rays_log(self.only_file) else [self.only_file]
        else:
            names = [] if self.has_text_logs else other_logs(self.files)
        if len(names) > 1 and not all(map(_NUMBERED_MONITOR.fullmatch, names)):
            raise UnreadableError(f"any of {', '.join(names[:5])} may be its log; give the path of the one that is")
        if not names or kind_of(name := names[0]) in LOGS:
            return (name, LOGS[kind_of(name)]) if names else None
        if name == "metrics.json" or name.endswith((".wandb", ".db")):
            refuse_unread_format(str(self.folder), self.folder.stamps)
        with self.folder.open(name) as stream:
            return name, format_of(name, stream.read(1024))

    @property
    def has_text_logs(self) -> bool:
        """Whether it has ``result.json`` or ``progress.csv``, or a run record, which shows that it had such logs."""
        return any(name in self.folder.stamps for name in (RECORD_FILE, RESULT_FILE, PROGRESS_FILE))

    @property
    def is_rays(self) -> bool:
        """Whether it is laid out as Ray's trials and our runs are."""
        return any(name in self.folder.stamps for name in (RECORD_FILE, RESULT_FILE, PARAMS_JSON))

    @unlocked_cached_property
    def has_table(self) -> bool:
        """Whether it has a log that is text."""
        return self.is_run and (self.has_text_logs or bool(other_logs(self.folder.stamps)))

    @unlocked_cached_property
    def record(self) -> Record:
        """An empty one, if the run has none."""
        has_record = RECORD_FILE in self.files and self.only_file != RECORD_FILE
        return (has_record and self.parse(RECORD_FILE, lambda data, _: Record(data, self.secrets))) or Record()

    @property
    def recorded_results(self) -> int:
        """How many results the record counts. 0 if one file was asked for, since that need not have them all."""
        return 0 if self.only_file else self.record.results

    @property
    def is_foreign(self) -> bool:
        """Whether another tool wrote it: it has no file that only Ray's loggers or ours write."""
        files = set(self.files) - {self.only_file}
        traces = {RECORD_FILE, config_history_of(PROGRESS_FILE), config_history_of(RESULT_FILE)}
        return not (files & traces or files >= {PARAMS_JSON, PARAMS_PICKLE})

    def is_small(self, name: str) -> bool:
        """Whether reading this whole file costs less than opening another one, which in a bucket is a request."""
        return self.folder.stamp(name).size < (BLOCK_BYTES if self.folder.location else _SMALL_BYTES)

    def stamps(self) -> dict[str, Stamp]:
        """The size and time of each file that the run's table may depend on."""
        stamps = {}
        for name in list(self.folder.stamps):
            if is_ours(name) or _TEXT_FILE.search(name) or name == self.only_file:
                with suppress(OSError):  # That is reported when the file is read.
                    stamps[name] = self.folder.stamp(name)
        return stamps

    def read(self, name: str, take: Callable[[Iterator[bytes]], _Parsed]) -> _Parsed:
        """What ``take`` makes of a file's blocks, also if a live or killed run has stored it in pieces."""
        for _ in range(MAX_LISTINGS if self.folder.pieces.get(name) or self.folder.source is not None else 0):
            with suppress(FileNotFoundError):
                return take(self.folder.blocks(name, BLOCK_BYTES))
            self.folder.list_again()  # Some pieces have been merged since they were listed.
        return take(self.folder.blocks(name, BLOCK_BYTES))

    def parse(self, name: str, reader: Callable[[bytes, Warn], _Parsed]) -> _Parsed | None:
        """What the reader makes of a whole file, or None, with a warning, if it cannot be read."""
        return self.attempt(name, lambda warn: reader(self.read(name, b"".join), warn))

    def parse_log(self, name: str, new_parser: Callable[[Warn], Parser[_Parsed]]) -> _Parsed | None:
        """As `parse`, for a file of any size, which is parsed in blocks."""
        convert = self.other_log[1].convert if self.other_log and self.other_log[0] == name else None
        if convert:
            names = [name] if self.only_file else other_logs(self.files)  # Each environment has a monitor file.

            def read(warn: Warn) -> _Parsed:
                text = b"\n".join(as_utf8(self.read(one, b"".join), warn) for one in names)
                return parse_blocks(new_parser(warn), [convert(text)])

            return self.attempt(name, read)
        return self.attempt(name, lambda warn: self.read(name, lambda blocks: parse_blocks(new_parser(warn), blocks)))

    def attempt(self, name: str, read: Callable[[Warn], _Parsed]) -> _Parsed | None:
        try:
            return read(partial(self.warn, name))
        except MemoryError:  # Arrow's is among the errors below, but says nothing about the file.
            raise
        except _READ_ERRORS as error:
            self.failures[name] = DANGLING if name in self.folder.dangling else self.secrets.masked_text(str(error))
            self.warn(name, f"cannot be read: {self.failures[name]}")
            return None

    def warn(self, name: str, problem: str) -> None:
        if problem not in (problems := self.warned.setdefault(name, set())):
            problems.add(problem)
            log.warning("%s %s.", self.folder.masked(f"{self.folder.path}/{name}"), self.secrets.masked_text(problem))


def is_rays_log(name: str) -> bool:
    return name in (RESULT_FILE, PROGRESS_FILE) or is_event_file(name)


def _describes(name: str, log_file: str) -> bool:
    """Whether a file is needed to understand the log file beside it."""
    if name in CONFIGS or name == TRAINERS_ARGUMENTS:
        return is_rays_log(log_file) or kind_of(log_file) in (*LOGS, *LOGS_BESIDE_A_CONFIG)
    if log_file == PROGRESS_FILE and name.startswith("progress."):
        return True
    return is_rays_log(log_file) and name in (RECORD_FILE, PARAMS_JSON, PARAMS_PICKLE, config_history_of(log_file))
