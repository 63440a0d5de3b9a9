"""Write ``run.jsonl``: a run's openings, goal, origin, configs, restarts, checkpoints and endings."""

from __future__ import annotations

import os
import posixpath
import zlib
from collections.abc import Callable, Collection, Iterable
from functools import cached_property
from typing import Any, TypedDict

from google_crc32c import extend

from tune_loggers.core.config import Config
from tune_loggers.core.flatten import Row
from tune_loggers.core.names import EVENTS, PROGRESS_FILE, RECORD_FILE, RESULT_FILE
from tune_loggers.core.origin import HOST, Origin, rank_in_job, this_launch
from tune_loggers.core.problems import ignoring
from tune_loggers.core.processes import pid_namespace, process_mark
from tune_loggers.core.secrets import Secrets
from tune_loggers.formats.record import (
    CHECKPOINT,
    CONFIGURED,
    DESCRIBED,
    ENDED,
    HOLDS_A_CREDENTIAL,
    OPENED,
    PARTIAL,
    RESTARTED,
    Record,
    RecordFile,
    masked_entry,
)
from tune_loggers.loggers.timeline import ExistingLogs, Position, Restart
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.location import is_uri

# A config that changes with every result would add an entry each time. After this many, only result.json has it.
_MAX_CONFIGS_FROM_RESULTS = 20

# By a sweep's path and a diff's id: the directory name of the run whose record holds that diff.
_diff_holders: dict[tuple[str, str], str] = {}


class RecordWriter:
    """Knows the run's results files, so that each entry can say how many rows they had by then.

    Whoever calls a method holds the directory's lock.
    """

    def __init__(self, directory: Directory, identity: dict[str, Any], secrets: Secrets) -> None:
        self._directory = directory
        self._secrets = secrets
        self._stored_at = directory.stored_at.replace(os.sep, "/")
        self._identity = {**identity, "sweep": posixpath.basename(posixpath.dirname(self._stored_at))}
        self._counters: dict[str, Callable[[], int]] = {}
        self._options: dict[str, dict[str, Any]] = {}
        self._writer = {"host": HOST, "pid": os.getpid(), "id": os.urandom(4).hex()}
        self._config: Config | None = None
        self._configs_from_results = 0
        #: The checkpoints that this writer saw saved, by path.
        self._checkpoints: dict[str, dict[str, Any]] = {}
        #: An origin that was recorded before git had answered.
        self.pending_origin: Origin | None = None
        self._earlier_records: Iterable[Record] = ()

    @cached_property
    def file(self) -> RecordFile:
        return RecordFile(self._directory)

    @property
    def has_files(self) -> bool:
        return bool(self._counters)

    def track(self, name: str, count: Callable[[], int], options: dict[str, Any]) -> None:
        self._counters[name], self._options[name] = count, options

    def add(self, kind: str, files: Collection[str] | None = None, **fields: Any) -> None:
        """Add an entry that applies from the next row of these files, or of all."""
        rows = {name: count() for name, count in self._counters.items() if files is None or name in files}
        self.file.add(kind, rows, **masked_entry(fields, self._secrets))

    def opened(self, existing: ExistingLogs, config: Config, is_joining: bool) -> None:
        """Add an ``opened`` entry. Each callback that joins the run adds one, and only the first has the config."""
        self._writer |= {"pid": os.getpid(), "started": process_mark(os.getpid()), "namespace": pid_namespace()}
        fields: dict[str, Any] = {"writer": self._writer, "files": self._options}
        if not is_joining:
            self._config, self._configs_from_results = config, 0
            fields |= {**self._identity, "config": config.plain}
            if not self._identity.get("trial_id"):  # Under Tune, RANK says nothing about the trial.
                fields |= rank_in_job()
        if not (is_joining or existing.record):  # Any rows so far are from a writer that kept no record.
            if existing.params is not None and not config.is_like(Config(existing.params, self._secrets)):
                fields["earlier_config"] = existing.params  # params.json is about to be replaced.
            if existing.has_events and existing.events.step is not None:
                fields["earlier_events"] = True  # Their rows have no numbers, so the counts below do not show them.
        rows = existing.rows | {name: count() for name, count in self._counters.items()}
        self.file.add(OPENED, rows, **masked_entry(fields, self._secrets))

    def described(self, fields: dict[str, Any], origin: Origin | None, earlier: Iterable[Record]) -> None:
        if origin:
            self.pending_origin = None if origin.is_complete else origin
            self._earlier_records = earlier
            fields = fields | {"origin": _origin_fields(origin, self._directory, earlier, self._secrets)}
        if fields:
            self.add(DESCRIBED, (), writer=self._writer["id"], **fields)

    def complete_origin(self) -> None:
        if self.pending_origin and self.pending_origin.is_complete:
            self.described({}, self.pending_origin, self._earlier_records)

    def configured(self, config: Config, by_result: bool = False) -> None:
        if config is self._config:
            return
        previous, self._config = self._config, config
        if previous is None or previous.json != config.json:
            if by_result:
                self._configs_from_results += 1
            if not by_result or self._configs_from_results <= _MAX_CONFIGS_FROM_RESULTS:
                self.add(CONFIGURED, config=config.plain)
            elif self._configs_from_results == _MAX_CONFIGS_FROM_RESULTS + 1:
                self.add(PARTIAL, [PROGRESS_FILE, EVENTS], config=True)

    def restarted(self, files: Collection[str], row: Row, restart: Restart) -> None:
        self._configs_from_results = 0
        checkpoint = restart.checkpoint and self.relative(restart.checkpoint)
        details = {"checkpoint": checkpoint, "donor": restart.donor, "error": restart.error}
        fields = {name: value for name, value in details.items() if value}
        self.add(RESTARTED, files, cause=row.restart, step=row.step, iteration=row.iteration, **fields)

    def saved(self, path: str, position: Position, counters: dict[str, Any]) -> None:
        fields = {"path": self.relative(path), "step": position.step, "iteration": position.iteration, **counters}
        self._checkpoints[self.relative(path)] = fields
        self.add(CHECKPOINT, **fields)

    def checkpoint(self, path: str, existing: ExistingLogs) -> dict[str, Any] | None:
        """What was recorded when this checkpoint was last saved, if it is one of this run's."""
        earlier = {entry.get("path"): entry for entry in existing.record.of_kind(CHECKPOINT)}
        return (earlier | self._checkpoints).get(self.relative(path))

    def ended(
        self, status: str, error: dict[str, str] | None, details: dict[str, Any], position: Position, closed: bool
    ) -> None:
        writer = {**self._writer, "pid": os.getpid()}  # A forked child that closes leaves its parent's run open.
        fields: dict[str, Any] = {"writer": writer, "status": status, "closed": closed, **details}
        if position.has_results:
            fields |= {"step_key": position.key or None, "step": position.step, "iteration": position.iteration}
        if closed and PROGRESS_FILE in self._counters:
            with ignoring(OSError):
                fields |= self._sizes_and_checksum()
        self.add(ENDED, **fields, **({"error": error} if error else {}))

    def _sizes_and_checksum(self) -> dict[str, Any]:
        """The text files' sizes and the CSV's checksum. While they match, a reader may take the quicker CSV."""
        checksum = 0
        with open(self._directory.file(PROGRESS_FILE), "rb") as stream:
            while block := stream.read(2**20):
                checksum = extend(checksum, block)
        texts = [name for name in (RESULT_FILE, PROGRESS_FILE) if name in self._counters]
        sizes = {name: os.path.getsize(self._directory.file(name)) for name in texts}
        return {"sizes": sizes, "csv_checksum": checksum}

    def relative(self, path: str) -> str:
        """Make a path inside the sweep relative to the run, so that the sweep can be moved. Others stay absolute."""
        if is_uri(path):
            return path
        path = posixpath.normpath(path.replace(os.sep, "/"))
        if path.startswith(self._directory.path + "/"):  # It is in the local copy, and will be uploaded.
            return path[len(self._directory.path) + 1 :]
        if not path.startswith(posixpath.dirname(self._stored_at).rstrip("/") + "/"):
            return path
        return posixpath.relpath("/" + path.lstrip("/"), "/" + self._stored_at.lstrip("/"))


class Description(TypedDict, total=False):
    """A run's goal, search space and launch, for the record. It is plain data, since creators pickle it."""

    metric: Any
    mode: Any
    search_space: dict[str, Any]
    inexact_keys: list[str]
    #: Where Tune's ``log_to_file`` writes the trial's output.
    output_files: list[str]
    #: How the process that made it was started. Without this key, no origin is recorded.
    launch: dict[str, Any] | None


def checked_description(metric: Any, mode: Any, origin: Any, mask_secrets: bool = True) -> Description:
    """Check the user's ``metric``, ``mode`` and ``origin`` arguments, and make a `Description` of them."""
    if metric is not None and not (isinstance(metric, str) and metric):
        raise ValueError(f"'metric' must be the flat name of a metric, such as 'eval/loss', not {metric!r}.")
    if mode not in ("min", "max", None):
        raise ValueError(f"'mode' must be 'min' or 'max', not {mode!r}.")
    if not isinstance(origin, bool):
        raise TypeError(f"'origin' must be True or False, not {origin!r}.")
    description: Description = {"launch": this_launch(mask_secrets)} if origin else {}
    if metric:
        description["metric"] = metric
    if mode:
        description["mode"] = mode
    return description


def _origin_fields(origin: Origin, directory: Directory, earlier: Iterable[Record], secrets: Secrets) -> dict[str, Any]:
    """The origin as it is recorded. Only a sweep's first run stores the diff, and the others refer to that run.

    The ``earlier`` records are searched for a run that has stored the same diff.
    """
    fields = dict(origin.fields)  # Read before the diff, since git's thread sets the diff first.
    diff, with_credentials = secrets.masked_diff(origin.diff or b"")
    if left_out := origin.left_out | dict.fromkeys(with_credentials, HOLDS_A_CREDENTIAL):
        fields["left_out"] = left_out
    if not diff:
        return fields | {"diff": None if origin.diff is None else ""}
    sweep, own_name = posixpath.split(directory.stored_at.replace(os.sep, "/"))
    fields["diff_id"] = diff_id = f"{zlib.crc32(diff):08x}{len(diff):x}"
    if (sweep, diff_id) not in _diff_holders:
        known = (entry.get("origin", {}) for record in earlier for entry in record.of_kind(DESCRIBED))
        _diff_holders[sweep, diff_id] = next((one["diff_in"] for one in known if one.get("diff_id") == diff_id), "")
    holder = _diff_holders[sweep, diff_id]
    is_local = directory.stored_at == directory.path
    if holder and not (is_local and not os.path.exists(os.path.join(sweep, holder, RECORD_FILE))):
        return fields | {"diff_in": holder}
    _diff_holders[sweep, diff_id] = fields["diff_in"] = own_name
    try:
        return fields | {"diff": diff.decode()}
    except UnicodeDecodeError:
        return fields | {"diff": diff.decode("latin-1"), "diff_encoding": "latin-1"}
