"""The one object that owns a run. Creators, Trainables and callbacks only translate into calls on it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tune_loggers.core.config import Config
from tune_loggers.core.errors import describe_error
from tune_loggers.core.flatten import Row, flatten_apart_from_config
from tune_loggers.core.hparams import HParamColumns
from tune_loggers.core.options import Options
from tune_loggers.core.problems import pass_on_signals
from tune_loggers.core.values import describe
from tune_loggers.formats.params import ParamsFiles
from tune_loggers.formats.record import CONTINUED, FAILED, FINISHED, INTERRUPTED, PAUSED, UNKNOWN
from tune_loggers.loggers.journal import Journal
from tune_loggers.loggers.large_values import LargeValues
from tune_loggers.loggers.past import Past
from tune_loggers.loggers.timeline import Position, Restart, advance
from tune_loggers.storage.directory import Directory

LoggerClass = Callable[..., Any]

#: While a run constructs loggers: that run, and their options. A logger's class may take only ``(config,
#: logdir, trial)``, or be wrapped in a function, so neither can be passed as an argument.
starting: ContextVar[tuple[Run, Options] | None] = ContextVar("starting", default=None)

_NOTHING_KNOWN = Restart()


@dataclass(eq=False)
class _Seat:
    """What the run keeps for each `Logger`."""

    logger: Any
    options: Options
    #: False if it defines ``on_result``, and so wants the result as it was given.
    takes_rows: bool
    position: Position
    file: str = ""


class _Placed(NamedTuple):
    """A result as a row, for the loggers that stand at ``before``."""

    result: Mapping[Any, Any]
    top_level: dict[Any, Any]
    before: Position
    after: Position
    row: Row


class Run:
    """One run: its directory, config, x axis, restarts, status and loggers. `Logger.on_open` is given it.

    Only `options_for`, `warn` and these attributes are public.

    Attributes:
        tags: The run's tags, a list of text.
        trial_id: Tune's id of the trial, or None outside Tune.
    """

    def __init__(
        self,
        directory: Directory,
        config: Any,
        *,
        trial: Any = None,
        tags: Sequence[str] = (),
        hparam_columns: HParamColumns | None = None,
    ) -> None:
        self.directory = directory
        self.problems = directory.problems
        self.trial = trial
        self.trial_id: str | None = getattr(trial, "trial_id", None)
        self.tags = list(tags)
        self.hparam_columns = hparam_columns or HParamColumns()
        self.given_config, self.config = config, self._checked(Config(config))
        self.past = directory.lock.holding(Past, directory)
        identity = {"trial_id": self.trial_id and describe(self.trial_id), "tags": self.tags}
        self.journal = Journal(directory, directory.stored_at, identity)
        self.params = ParamsFiles(directory)
        #: The logger that was handed to the user, whose ``flush`` and ``close`` are the run's.
        self.owner: Any = None
        self._late_step: int | None = None
        self._large_values = LargeValues(directory)
        self._seats: dict[int, _Seat] = {}
        self._loggers: list[Any] = []
        self._first_positions: dict[str | None, Position] = {}
        self._position = Position()
        self._restart = Restart(CONTINUED if self.past.has_live_writer() else None)
        self._result_config: Config | None = None
        self._config_in_params: Config | None = None
        self._shared: _Placed | None = None
        self._status: tuple[str, dict[str, str] | None] | None = None
        self._is_open = False
        self._deletions = directory.deletions

    def options_for(self, logger: Any) -> Options:
        """The options of ``logger``, as attributes. Their ``wants(tag)`` applies ``include`` and ``exclude``."""
        return self._seats[id(logger)].options

    def warn(self, message: str) -> None:
        """Report ``message`` once, as the built-in loggers report trouble. Under ``strict=True`` this raises."""
        self.problems.report(message)

    # Loggers join

    @contextmanager
    def admitting(self, options: Options) -> Iterator[None]:
        """A `Logger` that is constructed in here, on this run's directory, becomes part of this run."""
        token = starting.set((self, options))
        try:
            yield
        finally:
            starting.reset(token)

    def start(self, classes: Iterable[LoggerClass], options: Options) -> list[Any]:
        """Construct loggers. One that fails is reported, and left out."""
        loggers = []
        for logger_class in classes:
            try:
                with self.admitting(options):
                    logger = logger_class(self.given_config, self.directory.path, self.trial)
                if not hasattr(logger, "on_result"):
                    raise TypeError("it has no on_result method")
                loggers.append(logger)
            except Exception as error:
                name = getattr(logger_class, "__name__", logger_class)
                self.problems.report(f"{name} could not start, and logs nothing", error)
        self._loggers += loggers
        return loggers

    def seat(self, logger: Any, options: Options, takes_rows: bool) -> None:
        if options.step_key not in self._first_positions:
            last = self.past.last_position(options.step_key, options.prefix)
            config = None if self.past.config is None else Config(self.past.config)
            self._position = Position(True, *last, config=config) if last else Position()
            self._first_positions[options.step_key] = self._position
        self._seats[id(logger)] = _Seat(logger, options, takes_rows, self._first_positions[options.step_key])

    def track(self, logger: Any, file: str, count: Callable[[], int], **how: Any) -> Callable[..., None]:
        """Have the record count the rows of a logger's file. Returns a function that adds an entry about it."""
        seat = self._seats[id(logger)]
        seat.file = file
        self.journal.track(file, count, {"step_key": seat.options.step_key, "edited": not seat.takes_rows, **how})
        return lambda kind, **fields: self.journal.add(kind, [file], **fields)

    def open(self) -> None:
        """Record that the run is open, with the loggers that it has now."""
        self.directory.lock.holding(self._open, self.past, self._is_open)

    def _open(self, past: Past, is_joining: bool = False) -> None:
        self._is_open, self._status, self._deletions = True, None, self.directory.deletions
        self.directory.openings += 1
        self.journal.opened(past, self.config, is_joining)

    # Results

    def log(self, result: Mapping[Any, Any], loggers: Iterable[Any], is_shared: bool = False) -> None:
        """Hand a result to these loggers, flattened once for those that take rows.

        With ``is_shared``, other loggers are given the same result by later calls, which reuse the row.
        """
        if not self._is_open and self._status:
            self._reopen()
        seats, others = [], []
        for logger in loggers:
            seat = self._seats.get(id(logger))
            if seat is not None and seat.takes_rows:
                seats.append(seat)
            else:
                others.append(partial(logger.on_result, result))
        # The rows come first, before any other logger can change the result.
        rows = partial(self.directory.lock.holding, self._log_rows, result, seats, is_shared)
        if others:
            self.problems.attempt(rows, *others)
        else:
            rows()

    def log_row(self, result: Mapping[Any, Any], logger: Any) -> None:
        """Flatten a result for one logger alone."""
        if not self._is_open and self._status:
            self._reopen()
        self.directory.lock.holding(self._log_rows, result, [self._seats[id(logger)]], False)

    @contextmanager
    def at_earlier_step(self, step: int) -> Iterator[None]:
        """A result that is logged in here comes late: it belongs to ``step``, and does not move the run."""
        self._late_step = step
        try:
            yield
        finally:
            self._late_step = None

    def _reopen(self) -> None:
        """A closed run that is given another result goes on where it stopped."""
        self.directory.reopen()
        self.directory.lock.holding(lambda: None if self._is_open else self._open(Past(self.directory)))
        if self._position.restart is self._restart:
            self._restart = Restart()

    def _log_rows(self, result: Mapping[Any, Any], seats: list[_Seat], is_shared: bool) -> None:
        placed = self._shared if is_shared and self._shared and _is_same(result, self._shared) else None
        rows = []
        for seat in seats:
            if placed is None or placed.before is not seat.position:
                placed = self._place(result, seat, is_shared)
                if placed is None:
                    return
            seat.position = placed.after
            rows.append((seat.logger, placed.row))
        errors = []
        for logger, row in rows:
            try:
                logger.on_row(row)
            except Exception as error:
                pass_on_signals(error)
                errors.append((type(logger).__name__, error))
        self.directory.written()
        if self.params.outbox or self._deletions != self.directory.deletions:
            self._mend()
        for name, failure in errors:
            self.problems.report(f"{name} could not log a result", failure)
        if placed and not placed.row.stated and self._late_step is None and (key := seats[0].options.step_key):
            self.warn(f"A result has no number under step_key {key!r}; it keeps the last step.")

    def _place(self, result: Mapping[Any, Any], seat: _Seat, is_shared: bool) -> _Placed | None:
        """Flatten a result, and decide where it stands, for all loggers that are as far as this one."""
        try:
            row = flatten_apart_from_config(result, self._result_config)
        except Exception as error:
            self.problems.report("A result could not be read, and is not logged", error)
            return None
        for note in row.notes:
            self.problems.report(note)
        if row.config is not None:
            self._result_config = self._checked(row.config)
            self.journal.configured(row.config, by_result=True)
        before = seat.position
        after = advance(before, row, seat.options.step_key, row.config or self.config, self._restart)
        if self._late_step is not None:
            row.step, row.stated, row.restart, after = self._late_step, False, None, before._replace()
        elif row.restart:
            files = [other.file for other in self._seats.values() if other.position is before]
            self.journal.restarted(files, row, _NOTHING_KNOWN if before.restart is self._restart else self._restart)
        self._position = after
        if row.others:
            self._large_values.handle(row, seat.options)
        placed = _Placed(result, dict(result) if is_shared and type(result) is dict else {}, before, after, row)
        self._shared = placed if is_shared else None
        return placed

    def _mend(self) -> None:
        """Write the params again if they failed, and the record's opening too if files were deleted."""
        if self._deletions != self.directory.deletions:
            self._open(Past(self.directory))
        self.params.write_again()

    # The run's life

    def configure(self, config: Any) -> None:
        """The results from here on come from this config."""
        self.directory.lock.holding(self._configure, config)

    def _configure(self, config: Any) -> None:
        self.given_config, self.config = config, self._checked(Config(config))
        if self._is_open:
            self.journal.configured(self.config)
            self.directory.written()

    def write_params(self, config: Any) -> None:
        """Have the params files hold a logger's config. That is the run's, unless a subclass has replaced it."""
        if config is not self.given_config:  # It may have taken secrets out, which the record must not keep either.
            self.configure(config)
        if self._config_in_params is not self.config:
            self._config_in_params = self.config
            self.directory.lock.holding(self.params.write, config, self.config.plain)

    def _checked(self, config: Config) -> Config:
        for note in config.notes:
            self.problems.report(note)
        return config

    def restarting(self, restart: Restart) -> None:
        """Say why the next result may not follow the last. It is recorded when that result comes."""
        self._restart = restart

    @property
    def position(self) -> Position:
        """Of the latest result."""
        return self._position

    def saved(self, path: str, **counters: Any) -> None:
        """Record that a checkpoint of the latest result is at ``path``."""
        self.directory.lock.holding(self.journal.saved, path, self._position, counters)

    def set_status(self, status: str, error: BaseException | dict[str, str] | None = None) -> None:
        """Say how the run ended, just before it is closed."""
        self._status = status, describe_error(error) if isinstance(error, BaseException) else error
        self._announce(status)

    def end_with(self, error: BaseException) -> None:
        """Ctrl-C and ``sys.exit`` interrupt a run, and any other error fails it."""
        self.set_status(FAILED, error) if isinstance(error, Exception) else self.set_status(INTERRUPTED)

    def pause(self) -> None:
        """Record that the run has paused. It stays open, and goes on with its next restart."""
        self.directory.lock.holding(self.journal.ended, PAUSED, None, self._position, False)
        self._announce(PAUSED)

    def _announce(self, status: str) -> None:
        seated = [seat.logger for seat in self._seats.values()]
        self.call({id(logger): logger for logger in seated + self._loggers}.values(), "on_status", status)

    def call(self, loggers: Iterable[Any], method: str, *arguments: Any) -> None:
        """Call a method of each logger that has it. One's failure does not stop the others."""
        methods = [getattr(logger, method) for logger in loggers if hasattr(logger, method)]
        self.problems.attempt(*(partial(bound, *arguments) for bound in methods))

    def flush(self, loggers: Iterable[Any] = ()) -> None:
        own = [self.journal.file.sync] if self._is_open else []
        self.problems.attempt(
            partial(self.call, loggers, "flush"), self.params.sync, self._large_values.sync, *own, self.directory.flush
        )

    def close(self, loggers: Iterable[Any] = (), wait: bool = True) -> None:
        """Close these loggers and then the run, and ``wait`` until its files are in their final place."""
        close_own = partial(self.directory.lock.holding, self._close)
        self.problems.attempt(
            self.settle_status, partial(self.call, loggers, "close"), close_own, partial(self.directory.close, wait)
        )

    def settle_status(self) -> None:
        """Being closed says nothing by itself, since failed runs are closed too. A last ``done=True`` does."""
        if self._status is None:
            self.set_status(FINISHED if self._position.is_done else UNKNOWN)

    def _close(self) -> None:
        was_open, self._is_open, self._shared = self._is_open, False, None
        if was_open and self._status:
            self.journal.ended(*self._status, self._position, True)
            self.journal.file.close()
        self._large_values.close()
        self.params.outbox.close()


def _is_same(result: Mapping[Any, Any], placed: _Placed) -> bool:
    """Whether a callback has left the result as the previous one saw it."""
    earlier = placed.top_level
    return (
        result is placed.result
        and len(result) == len(earlier)
        and all(map(operator.is_, result.values(), earlier.values()))
    )
