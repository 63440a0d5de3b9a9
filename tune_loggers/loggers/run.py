"""The one object that owns a run. Creators, Trainables and callbacks only translate their events into calls on it."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any

from tune_loggers.core import processes
from tune_loggers.core.config import Config, HParamColumns, flatten_apart_from_config
from tune_loggers.core.flatten import Row
from tune_loggers.core.options import Options
from tune_loggers.core.origin import origin_of_this_process
from tune_loggers.core.problems import is_from_signal, raise_if_from_signal
from tune_loggers.core.secrets import Secrets
from tune_loggers.core.values import describe, grouped
from tune_loggers.formats.params import ParamsFiles
from tune_loggers.formats.record import (
    CONTINUED,
    FAILED,
    FINISHED,
    INTERRUPTED,
    PARTIAL,
    PAUSED,
    UNKNOWN,
    describe_error,
    traceback_text,
)
from tune_loggers.formats.system import SystemFile
from tune_loggers.loggers.large_values import LargeValues
from tune_loggers.loggers.record_writer import Description, RecordWriter
from tune_loggers.loggers.timeline import ExistingLogs, Position, Restart, assign_step, read_record
from tune_loggers.storage.directory import Directory

LoggerClass = Callable[..., Any]
Result = Mapping[Any, Any]
_Failures = list[tuple[str, Exception | None]]

#: While a run constructs loggers: that run, and their options. A logger's class may take only ``(config,
#: logdir, trial)``, or be wrapped in a function, so neither can be passed as an argument.
starting_run: ContextVar[tuple[LiveRun, Options] | None] = ContextVar("starting_run", default=None)


@dataclass(slots=True, eq=False)
class _Member:
    """What a run keeps for each `Logger`."""

    logger: Any
    options: Options
    #: False if it defines ``on_result``, and so wants the result as it was given.
    takes_rows: bool
    #: Loggers that have been given the same results share one object here, and so share each row.
    position: Position
    #: The name under which the record counts its rows, if it is a built-in logger.
    file: str = ""


class _LoggerGroup:
    """Loggers that have one step key and have been given the same results, and so can share each row."""

    def __init__(self, members: list[_Member]) -> None:
        self.loggers = [member.logger for member in members]
        self.files = [member.file for member in members]
        self.step_key = members[0].options.step_key
        self.position = copy(members[0].position)  # Loggers outside the group stay where they are.
        for member in members:
            member.position = self.position


class _RunLock:
    """Lets one thread or process at a time change a run's files, and a signal handler log at any moment.

    A handler runs in the thread that holds the lock, in the middle of its call. So the handler's result is queued
    until that call ends. Its ``flush`` or ``close`` cannot wait, since the process may exit next, so that writes the
    queue at once. The writers then forget what they knew of their files, and the interrupted call scans them again.
    """

    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._busy_pid: int | None = None  # During a call, the process id, so that a forked child is not seen as busy.
        self._queue: deque[Callable[[], object]] = deque()
        #: Set if a handler has changed the files under an interrupted call.
        self.must_rescan = False

    def call(self, action: Callable[..., object], *arguments: Any) -> None:
        self._directory.lock.holding(self._call, action, arguments, False)

    def call_or_queue(self, action: Callable[..., object], *arguments: Any) -> None:
        self._directory.lock.holding(self._call, action, arguments, True)

    def _call(self, action: Callable[..., object], arguments: tuple[Any, ...], may_queue: bool) -> None:
        if self._busy_pid == processes.pid:
            if may_queue:
                return self._queue.append(partial(action, *arguments))
            return self._interrupt(action, arguments)
        try:
            self._busy_pid = processes.pid
            action(*arguments)
            self._busy_pid = None
        except BaseException as error:
            self._busy_pid = None
            # An interrupt may have cut a write short, so scan the files again. A failed system call has not.
            self.must_rescan |= getattr(error, "errno", None) is None or is_from_signal(error)
            raise
        finally:
            if self.must_rescan:
                self.must_rescan = False
                self._directory.reset()
            while self._queue:
                self._call(self._queue.popleft(), (), True)

    def _interrupt(self, action: Callable[..., object], arguments: tuple[Any, ...]) -> None:
        """In a signal handler: make the queued calls and then this one, although another call is under way."""
        if self._queue:
            self.must_rescan = True
            self._directory.reset()
        while self._queue:
            self._queue.popleft()()
        action(*arguments)
        if self.must_rescan:
            self._directory.reset()


class LiveRun:
    """One run that is being logged: its directory, config, x axis, restarts, status and loggers."""

    def __init__(
        self,
        directory: Directory,
        config: Any,
        *,
        trial: Any = None,
        tags: Sequence[str] = (),
        hparam_columns: HParamColumns | None = None,
        mask_secrets: bool = True,
    ) -> None:
        self.directory = directory
        self.problems = directory.problems
        self.trial = trial
        self.trial_id: str | None = getattr(trial, "trial_id", None)
        self.tags = list(tags)
        self.hparam_columns = hparam_columns or HParamColumns()
        self.secrets = Secrets(mask_secrets)
        self.secrets.masked_command(sys.orig_argv)  # An error may quote a credential from the command line.
        #: The user's own object, and a plain copy of it.
        self.given_config, self.config = config, self._copy_of(config)
        self.existing = directory.lock.holding(ExistingLogs, directory)
        self.record = RecordWriter(
            directory, {"trial_id": self.trial_id and describe(self.trial_id), "tags": self.tags}, self.secrets
        )
        #: The logger that was handed to the user, whose ``flush`` and ``close`` are the run's.
        self.owner: Any = None
        #: The step and counters of the latest result.
        self.position = Position()
        #: Both are false until the run is first opened.
        self._is_open = self.is_closed = False
        self._status: tuple[str, dict[str, str] | None, dict[str, Any]] | None = None
        #: The latest restart that was announced. Each group of loggers records it with its next result.
        self._restart = Restart(CONTINUED if self.existing.has_live_writer() else None)
        self._late_step: int | None = None
        self.system = SystemFile(directory)
        self._params = ParamsFiles(directory, self.secrets)
        self._large_values = LargeValues(directory)
        self._config_in_params: Config | None = None
        self._config_in_results: Config | None = None
        self._loggers: list[Any] = []
        self._members: dict[int, _Member] = {}  # by the logger's id, since a logger need not be hashable
        self._members_in_groups: list[_Member] = []
        self._groups: list[_LoggerGroup] = []
        self._first_positions: dict[str | None, Position] = {}  # by step key
        self._lock = _RunLock(directory)
        #: ``locked(action, *arguments)`` calls the action under the run's lock. Any change to its files must.
        self.locked = self._lock.call
        #: The loggers that the last result went to, split into those with ``on_row`` and those with ``on_result``.
        self._loggers_given: list[Any] = []
        self._row_takers: list[_Member] = []
        self._result_takers: list[Any] = []
        directory.on_reset.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled copy is one more writer of the same directory. Its loggers join it as they are unpickled."""
        return _unopened, (self.directory, self.given_config, self.tags, self.secrets.enabled)

    def options_for(self, logger: Any) -> Options:
        return self._members[id(logger)].options

    # The path of a result

    def log(self, result: Result, loggers: list[Any]) -> None:
        """Hand a result to these loggers: first as a row to those that take rows, then as it is to the others."""
        if loggers != self._loggers_given:  # Users may change `UnifiedLogger.loggers` at any time.
            self._note_loggers(loggers)
        if self.is_closed:
            self.directory.reopen()
        if not self._result_takers:
            return self._lock.call_or_queue(self._write_row, result, self._row_takers)
        rows = partial(self._lock.call_or_queue, self._write_row, result, self._row_takers)
        others = [partial(logger.on_result, result) for logger in self._result_takers]
        self.problems.attempt(rows, *others, self.directory.written)

    def _write_row(self, result: Result, members: list[_Member]) -> None:
        if self.is_closed:  # A closed run that gets another result opens again.
            self._open_again()
            if self.position.restart is self._restart:
                self._restart = Restart()
        if members != self._members_in_groups:
            self._groups = list(map(_LoggerGroup, grouped(members, lambda member: member.position).values()))
            self._members_in_groups = members
        failures: _Failures = []  # They are reported last, since under strict=True that raises.
        for group in self._groups:  # There is one, unless the loggers have different step keys.
            if (row := self._row_for(group, result, failures)) is None:
                return
            for logger in group.loggers:
                try:
                    logger.on_row(row)
                except Exception as error:
                    raise_if_from_signal(error)
                    failures.append((f"{type(logger).__name__} could not log a result", error))
        self._update_own_files()
        self.directory.written()
        for failure in failures:
            self.problems.report(*failure)

    def _row_for(self, group: _LoggerGroup, result: Result, failures: _Failures) -> Row | None:
        """Flatten the result, give it its step, and record a new config or a restart that comes with it."""
        try:
            row = flatten_apart_from_config(result, self._config_in_results, self.secrets)
        except Exception as error:
            self.problems.report("A result could not be read, and is not logged", error)
            return None
        for note in row.notes:
            self.problems.report(note)
        if row.config is not None:
            self._config_in_results = row.config
            self.record.configured(row.config, by_result=True)
        position = self.position = group.position
        if self._late_step is not None:
            assign_step(row, copy(position), group.step_key, self.config, self._restart)
            row.step, row.stated, row.restart = self._late_step, False, None
        else:
            is_announced = position.restart is not self._restart
            assign_step(row, position, group.step_key, row.config or self.config, self._restart)
            if row.restart:
                self.record.restarted(group.files, row, self._restart if is_announced else Restart())
            if group.step_key and not row.stated:
                message = f"A result has no number under step_key {group.step_key!r}; it keeps the last step."
                failures.append((message, None))
        if row.others:
            self._large_values.handle(row)
        return row

    @contextmanager
    def at_earlier_step(self, step: int) -> Iterator[None]:
        """Log the results in this block at an earlier ``step``, without changing the run's position."""
        self._late_step = step
        try:
            yield
        finally:
            self._late_step = None

    def _update_own_files(self) -> None:
        """Bring the record, the params files and the samples up to date. Mostly there is nothing to do."""
        if self.is_closed and self._status:  # A signal handler closed the run before this result was counted.
            self.record.ended(*self._status, self.position, True)
        if self.directory.was_deleted:
            self._open_again()
            self._params.write_again()
        elif self._params.retries.held:
            self._params.retry()
        if self.record.pending_origin:
            self.record.complete_origin()
        if monotonic() >= self.system.due and self._is_open:
            self.system.sample_this_process()

    def _note_loggers(self, loggers: list[Any]) -> None:
        """Find which of these loggers take rows, and which take the result as it was given."""
        members = [self._members.get(id(logger)) for logger in loggers]
        takers = [one for one in members if one and one.takes_rows and "on_result" not in vars(one.logger)]
        self._result_takers = [logger for logger, one in zip(loggers, members, strict=True) if one not in takers]
        self._row_takers, self._loggers_given = takers, list(loggers)

    def log_row(self, result: Result, logger: Any) -> None:
        """Like `log`, for a logger whose own ``on_result`` was called: one that stands alone, or that a user wraps."""
        member = self._members[id(logger)]
        if self.is_closed:
            self.directory.reopen()
        self._lock.call_or_queue(self._write_row, result, [member])
        if member.takes_rows and member.file and logger is not self.owner:  # A user's wrapper may filter results.
            member.takes_rows = False
            self.locked(self.record.add, PARTIAL, [member.file])

    # Adding loggers

    @contextmanager
    def constructing_loggers(self, options: Options) -> Iterator[None]:
        """A `Logger` that is constructed in here, on this run's directory, becomes part of this run."""
        token = starting_run.set((self, options))
        try:
            yield
        finally:
            starting_run.reset(token)

    def start(self, classes: Iterable[LoggerClass], options: Options) -> list[Any]:
        """Construct loggers. One that fails is reported, and left out."""
        loggers = []
        for logger_class in classes:
            try:
                with self.constructing_loggers(options):
                    logger = logger_class(self.given_config, self.directory.path, self.trial)
                if not hasattr(logger, "on_result"):
                    raise TypeError("it has no on_result method")
                loggers.append(logger)
            except Exception as error:
                name = getattr(logger_class, "__name__", logger_class)
                self.problems.report(f"{name} could not start, and logs nothing", error)
        self._loggers += loggers
        return loggers

    def add(self, logger: Any, options: Options, takes_rows: bool) -> None:
        """Take in a `Logger`. It goes on from the last result that the directory holds."""
        if options.mask_secrets and not self.secrets.enabled:  # The config is shared, so it is masked for all.
            self.secrets.enabled = True
            self.config = self._copy_of(self.given_config)
        if options.step_key not in self._first_positions:
            self.position = self.existing.last_position(options.step_key, options.prefix, self.secrets)
            self._first_positions[options.step_key] = self.position
        if self.trial is None:  # Tune's trials run in other processes, which the callbacks sample.
            self.system.sample_every(options.system_every)
        self._large_values.add_option(options.arrays)
        self._members[id(logger)] = _Member(logger, options, takes_rows, self._first_positions[options.step_key])

    def track(self, logger: Any, file: str, count: Callable[[], int], *option_names: str) -> None:
        """Have the record count the rows of a logger's file, and name the options that it is written with."""
        member = self._members[id(logger)]
        member.file = file
        options = {name: getattr(member.options, name) for name in ("step_key", *option_names)}
        self.record.track(file, count, {**options, "edited": not member.takes_rows})

    def call(self, loggers: Iterable[Any], method: str, *arguments: Any) -> None:
        """Call a method of each logger that has it. One's failure does not stop the others."""
        methods = [getattr(logger, method) for logger in loggers if hasattr(logger, method)]
        self.problems.attempt(*(partial(bound, *arguments) for bound in methods))

    # Opening, restarting and closing

    def open(self) -> None:
        """Record that the run is open, with the loggers that it has now."""
        self.locked(self._open, self.existing, self._is_open)

    def _open(self, existing: ExistingLogs, is_joining: bool = False) -> None:
        self._is_open, self.is_closed, self._status = True, False, None
        self.record.opened(existing, self.config, is_joining)
        if not is_joining and existing.record.open_writers() and existing.record.is_alive() is not False:
            self.directory.claim()

    def _open_again(self) -> None:
        self.directory.reset()
        self._open(ExistingLogs(self.directory))
        self.directory.was_deleted = False

    def describe(self, description: Description, neighbours: Sequence[str] = ()) -> None:
        """Record the open run's goal and origin. If one of the local ``neighbours`` has the diff, refer to it."""
        fields: dict[str, Any] = dict(description)
        origin = origin_of_this_process(fields.pop("launch")) if "launch" in fields else None
        if origin:
            origin.wait_to_start()
        self.locked(self.record.described, fields, origin, chain([self.existing.record], map(read_record, neighbours)))

    def configure(self, config: Any) -> None:
        """The results from here on come from this config."""
        self.locked(self._configure, config)

    def _configure(self, config: Any) -> None:
        plain = self._copy_of(config)
        if config is not self.given_config or plain.json != self.config.json:
            self.given_config, self.config = config, plain
        if self._is_open:
            self.record.configured(self.config)
            self.directory.written()

    def _copy_of(self, config: Any) -> Config:
        plain = Config(config, self.secrets)
        for note in plain.notes:
            self.problems.report(note)
        return plain

    def write_params(self, config: Any) -> None:
        """Have the params files hold a logger's config. That is the run's, unless a subclass has replaced it."""
        if config is not self.given_config:  # The subclass may have removed secrets, so the record follows it.
            self.configure(config)
        if self._config_in_params is not self.config:
            self._config_in_params = self.config
            self.locked(self._params.write, config, self.config)

    def restarting(self, restart: Restart) -> None:
        """Say why the next result may not follow the last. It is recorded when that result comes."""
        self._restart = restart

    def saved(self, path: str, **counters: Any) -> None:
        """Record that a checkpoint of the latest result is at ``path``."""
        self.locked(self.record.saved, path, self.position, counters)

    def set_status(
        self, status: str, error: BaseException | dict[str, str] | None = None, stopped: bool = False
    ) -> None:
        """Say how the run ended, just before it is closed. It was ``stopped`` if a scheduler or a stopper ended it."""
        details: dict[str, Any] = {"stopped": True} if stopped else {}
        if isinstance(error, BaseException):
            details["traceback"] = traceback_text(error)
            error = describe_error(error)
        self._status = status, error, details
        self._announce(status)

    def end_with(self, error: BaseException | None) -> None:
        """Ctrl-C and ``sys.exit`` interrupt a run, and any other error fails it. Without an error, it has finished."""
        if error is None:
            if self._status is None and self.position.has_results:
                self.set_status(FINISHED)
        elif isinstance(error, Exception):
            self.set_status(FAILED, error)
        else:
            self.set_status(INTERRUPTED)

    def pause(self) -> None:
        """Record that the run has paused. It stays open, and goes on with its next restart."""
        self.locked(self.record.ended, PAUSED, None, {}, self.position, False)
        self._announce(PAUSED)

    def _announce(self, status: str) -> None:
        loggers = [member.logger for member in self._members.values()] + self._loggers
        self.call({id(logger): logger for logger in loggers}.values(), "on_status", status)

    def flush(self, loggers: Iterable[Any] = ()) -> None:
        """Flush these loggers and the run's own files, and wait until they are in their final place."""
        record = self.record.file if self._is_open else None
        files: list[Any] = [file for file in (self._params, self._large_values.arrays, record) if file]
        self.problems.attempt(
            *(partial(self.locked, file.retry) for file in files),
            partial(self.call, loggers, "flush"),
            *(file.sync for file in files),
            self.directory.flush,
        )

    def close(self, loggers: Iterable[Any] = (), wait: bool = True) -> None:
        """Close these loggers and then the run, and ``wait`` until its files are in their final place."""
        self.problems.attempt(
            partial(self.locked, self._params.retry),  # It also writes what a signal handler has queued.
            self._set_status_unless_known,
            partial(self.call, loggers, "close"),
            partial(self.locked, self._close),
            partial(self.directory.close, wait),
        )

    def _set_status_unless_known(self) -> None:
        """Failed runs are closed too. So `close` alone means "finished" only if the last result had ``done=True``."""
        if self._status is None:
            self.set_status(FINISHED if self.position.is_done else UNKNOWN)

    def _close(self) -> None:
        was_open = self._is_open
        self._is_open, self.is_closed = False, True
        self._lock.must_rescan = True  # This may be a signal handler, in the middle of a result.
        if was_open and self._status:
            if self.record.pending_origin:
                self.record.pending_origin.wait_to_close()
                self.record.complete_origin()
            self.record.ended(*self._status, self.position, True)
            self.record.file.close()
        if self._large_values.arrays:
            self._large_values.arrays.close()
        self.system.close()
        self._params.retries.close()


def _unopened(directory: Directory, config: Any, tags: list[str], mask_secrets: bool = True) -> LiveRun:
    """Pickled loggers name this function and its arguments."""
    run = LiveRun(directory, config, tags=tags, mask_secrets=mask_secrets)
    run.is_closed = True  # so that its first result opens it
    return run
