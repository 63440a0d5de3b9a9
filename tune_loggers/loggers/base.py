"""The interface of every logger."""

from __future__ import annotations

from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from tune_loggers.core.flatten import Row, flatten
from tune_loggers.core.options import OptionKeywords, Options
from tune_loggers.core.problems import Problems
from tune_loggers.storage.directory import RunDir
from tune_loggers.storage.files import StrPath

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Logger:
    """Writes one run's results into ``logdir``, which is created if need be.

    A subclass sets itself up in `_init` and implements `on_result`. The built-in loggers keep this
    contract: after construction nothing raises, unless ``strict=True``; when `on_result` returns,
    the result is with the operating system; the result and the config are never changed; and a
    closed logger that is given another result goes on where it stopped.
    """

    def __init__(self, config: Any, logdir: StrPath, trial: Any = None, **options: Unpack[OptionKeywords]) -> None:
        run, inherited = vars(self).pop("_inherited", (None, {}))
        self._options = Options({**inherited, **options})
        if run is None or run.path != logdir:  # A subclass may choose another directory.
            run = RunDir(logdir, Problems(self._options.strict))
        self._run: RunDir = run
        self.config = config
        self.logdir: str = self._run.path
        self.trial = trial
        self._init()

    @classmethod
    def _create(cls, config: Any, run: RunDir, trial: Any, options: dict[str, Any], *extra: Any) -> Self:
        """Construct in a prepared directory, with options even if a subclass's ``__init__`` takes none."""
        logger = cls.__new__(cls)
        vars(logger)["_inherited"] = run, options
        cls.__init__(logger, config, run.path, trial, *extra)
        return logger

    def _init(self) -> None:
        """Prepare to log. ``config``, ``logdir`` and ``trial`` are set."""

    def on_result(self, result: Mapping[Any, Any]) -> None:
        """Log one result."""
        raise NotImplementedError

    def update_config(self, config: Any) -> None:
        """Note that the results from here on come from another config."""
        self.config = config

    def flush(self) -> None:
        """Retry failed writes, and bring everything to the disk so that it survives a power loss."""

    def close(self) -> None:
        """Finish the files, and report anything that could not be written."""

    def _finish(self, succeeded: bool) -> None:
        """Learn, just before `close`, how the run ended."""

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if isinstance(error, Exception):  # Ctrl-C is an interruption, not a failure.
                self._finish(succeeded=False)
        finally:
            self.close()


class RowLogger(Logger):
    """A logger of flattened results, so that several can share one flattening."""

    def on_result(self, result: Mapping[Any, Any]) -> None:
        row = flatten_or_report(result, self._run.problems)
        if row is not None:
            self._take(row)

    def _take(self, row: Row) -> None:
        try:
            self._write(row)
        except Exception as error:
            self._run.problems.report(f"{type(self).__name__} could not log a result", error)

    def _write(self, row: Row) -> None:
        raise NotImplementedError


def flatten_or_report(result: Mapping[Any, Any], problems: Problems) -> Row | None:
    try:
        row = flatten(result)
    except Exception as error:
        problems.report("A result could not be read, and is not logged", error)
        return None
    for note in row.notes:
        problems.report(note)
    return row
