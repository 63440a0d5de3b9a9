"""The one object that owns a run. Creators, Trainables and callbacks only translate into calls on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from tune_loggers.core.config import Config
from tune_loggers.core.errors import describe_error
from tune_loggers.core.hparams import HParamColumns
from tune_loggers.core.options import Options
from tune_loggers.core.values import describe
from tune_loggers.formats.params import ParamsFiles
from tune_loggers.formats.record import CONTINUED, FAILED, FINISHED, INTERRUPTED, PARTIAL, PAUSED, UNKNOWN
from tune_loggers.loggers.fanout import Fanout, Seat
from tune_loggers.loggers.journal import Journal
from tune_loggers.loggers.past import Past
from tune_loggers.loggers.timeline import Position, Restart
from tune_loggers.storage.directory import Directory

LoggerClass = Callable[..., Any]

#: While a run constructs loggers: that run, and their options. A logger's class may take only ``(config,
#: logdir, trial)``, or be wrapped in a function, so neither can be passed as an argument.
starting: ContextVar[tuple[Run, Options] | None] = ContextVar("starting", default=None)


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
        self.given_config = config
        self.past = directory.lock.holding(Past, directory)
        identity = {"trial_id": self.trial_id and describe(self.trial_id), "tags": self.tags}
        self.journal = Journal(directory, directory.stored_at, identity)
        self.params = ParamsFiles(directory)
        #: The logger that was handed to the user, whose ``flush`` and ``close`` are the run's.
        self.owner: Any = None
        restart = Restart(CONTINUED if self.past.has_live_writer() else None)
        self._fanout = Fanout(directory, self.journal, self._checked(Config(config)), restart)
        self._seats = self._fanout.seats
        self._loggers: list[Any] = []
        self._first_positions: dict[str | None, Position] = {}
        self._config_in_params: Config | None = None
        self._status: tuple[str, dict[str, str] | None, bool] | None = None
        #: Neither is true before the first opening.
        self._is_open = self.is_closed = False
        directory.on_deleted = [self._open_again, self.params.write_again]

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is one more writer of the same directory. Its loggers join it as they are unpickled."""
        return _unopened, (self.directory, self.given_config, self.tags)

    def options_for(self, logger: Any) -> Options:
        """The options of ``logger``, as attributes. Their ``wants(tag)`` applies ``include`` and ``exclude``."""
        return self._seats[id(logger)].options

    def warn(self, message: str) -> None:
        """Report ``message`` once, as the built-in loggers report trouble. Under ``strict=True`` this raises."""
        self.problems.report(message)

    @property
    def config(self) -> Config:
        return self._fanout.config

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
            self._fanout.position = Position(True, *last, config=config) if last else Position()
            self._first_positions[options.step_key] = self._fanout.position
        self._fanout.large_values.to_files |= options.arrays == "files"
        self._seats[id(logger)] = Seat(logger, options, takes_rows, self._first_positions[options.step_key])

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
        self._is_open, self.is_closed, self._status = True, False, None
        for forget in self.directory.on_opened:
            forget()
        self.journal.opened(past, self.config, is_joining)

    # Results

    def receiver(self, loggers: Iterable[Any], is_shared: bool = False) -> Callable[[Mapping[Any, Any]], None]:
        """A function that hands a result to these loggers, flattened once for those that take rows.

        With ``is_shared``, other receivers are given the same result next, and reuse the row.
        """
        seats, others = [], []
        for logger in loggers:
            seat = self._seats.get(id(logger))
            if seat and seat.takes_rows and "on_result" not in vars(logger):
                seats.append(seat)
            else:
                others.append(logger)
        deliver = partial(self.directory.lock.holding, self._fanout.deliver, seats, is_shared)
        if not others:
            return deliver
        # The rows come first, before any other logger can change the result.
        return lambda result: self.problems.attempt(
            partial(deliver, result), *(partial(logger.on_result, result) for logger in others)
        )

    def log_row(self, result: Mapping[Any, Any], logger: Any) -> None:
        """Flatten a result for one logger alone."""
        if self.is_closed:
            self.reopen()
        seat = self._seats[id(logger)]
        if seat.takes_rows and seat.file and logger is not self.owner:  # A wrapper of the user's decides what it gets.
            seat.takes_rows = False
            self.directory.lock.holding(self.journal.add, PARTIAL, [seat.file])
        self.directory.lock.holding(self._fanout.deliver, [seat], False, result)

    @contextmanager
    def at_earlier_step(self, step: int) -> Iterator[None]:
        """A result that is logged in here comes late: it belongs to ``step``, and does not move the run."""
        self._fanout.late_step = step
        try:
            yield
        finally:
            self._fanout.late_step = None

    def reopen(self) -> None:
        """A closed run that is given another result goes on where it stopped."""
        self.directory.reopen()
        self.directory.lock.holding(lambda: self._open_again() if self.is_closed else None)
        if self._fanout.position.restart is self._fanout.restart:
            self._fanout.restart = Restart()

    def _open_again(self) -> None:
        self._open(Past(self.directory))

    # The run's life

    def configure(self, config: Any) -> None:
        """The results from here on come from this config."""
        self.directory.lock.holding(self._configure, config)

    def _configure(self, config: Any) -> None:
        copy = self._checked(Config(config))
        if config is not self.given_config or copy.json != self.config.json:
            self.given_config, self._fanout.config = config, copy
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
        self._fanout.restart = restart

    @property
    def position(self) -> Position:
        """Of the latest result."""
        return self._fanout.position

    def saved(self, path: str, **counters: Any) -> None:
        """Record that a checkpoint of the latest result is at ``path``."""
        self.directory.lock.holding(self.journal.saved, path, self._fanout.position, counters)

    def set_status(
        self, status: str, error: BaseException | dict[str, str] | None = None, stopped: bool = False
    ) -> None:
        """Say how the run ended, just before it is closed. It was ``stopped`` if a scheduler or a stopper ended it."""
        self._status = status, describe_error(error) if isinstance(error, BaseException) else error, stopped
        self._announce(status)

    def end_with(self, error: BaseException) -> None:
        """Ctrl-C and ``sys.exit`` interrupt a run, and any other error fails it."""
        if isinstance(error, Exception):
            self.set_status(FAILED, error)
        else:
            self.set_status(INTERRUPTED)

    def pause(self) -> None:
        """Record that the run has paused. It stays open, and goes on with its next restart."""
        self.directory.lock.holding(self.journal.ended, PAUSED, None, False, self._fanout.position, False)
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
            partial(self.call, loggers, "flush"),
            self.params.sync,
            self._fanout.large_values.sync,
            *own,
            self.directory.flush,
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
            self.set_status(FINISHED if self._fanout.position.is_done else UNKNOWN)

    def _close(self) -> None:
        was_open, self._is_open, self.is_closed = self._is_open, False, True
        self._fanout.forget_result()
        if was_open and self._status:
            self.journal.ended(*self._status, self._fanout.position, True)
            self.journal.file.close()
        self._fanout.large_values.close()
        self.params.outbox.close()


def _unopened(directory: Directory, config: Any, tags: list[str]) -> Run:
    run = Run(directory, config, tags=tags)
    run.is_closed = True  # so that its first result opens it
    return run
