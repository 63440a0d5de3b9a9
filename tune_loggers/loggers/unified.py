"""Several loggers as one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from tune_loggers.core.options import OptionKeywords
from tune_loggers.loggers.base import Logger, RowLogger, flatten_or_report
from tune_loggers.loggers.csv import CSVLogger
from tune_loggers.loggers.tf2 import TF2Logger
from tune_loggers.storage.files import StrPath

if TYPE_CHECKING:
    from typing_extensions import Unpack

LoggerClass = Callable[..., Any]

#: The default set.
LOGGERS: tuple[type[Logger], ...] = (CSVLogger, TF2Logger)


def checked_loggers(loggers: Iterable[LoggerClass]) -> tuple[LoggerClass, ...]:
    if not isinstance(loggers, Iterable) or not all(map(callable, classes := tuple(loggers))):
        raise TypeError(f"'loggers' must be a list of logger classes, such as [CSVLogger], not {loggers!r}.")
    return tuple(dict.fromkeys(classes))


class UnifiedLogger(Logger):
    """Hands each call to several loggers. One's failure does not stop the others.

    ``loggers`` may hold any class that takes ``(config, logdir, trial)`` and has ``on_result``.
    The attribute ``loggers`` holds the instances.
    """

    def __init__(
        self,
        config: Any,
        logdir: StrPath,
        trial: Any = None,
        loggers: Iterable[LoggerClass] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        self._classes = checked_loggers(LOGGERS if loggers is None else loggers)
        super().__init__(config, logdir, trial, **options)

    def _init(self) -> None:
        self.loggers: list[Any] = []
        for logger_class in self._classes:
            try:
                self.loggers.append(self._start(logger_class))
            except Exception as error:
                name = getattr(logger_class, "__name__", logger_class)
                self._run.problems.report(f"{name} could not start, and logs nothing", error)

    def _start(self, logger_class: Any) -> Any:
        if Logger in getattr(logger_class, "__mro__", ()):
            return logger_class._create(self.config, self._run, self.trial, self._options.keywords())
        logger = logger_class(self.config, self.logdir, self.trial)
        if not hasattr(logger, "on_result"):
            raise TypeError("it has no on_result method")
        return logger

    @property
    def writer(self) -> Any:
        """The `TF2Logger.writer` among these loggers."""
        for logger in self.loggers:
            if isinstance(logger, TF2Logger):
                return logger.writer
        raise AttributeError("There is no TF2Logger among these loggers.")

    def on_result(self, result: Mapping[Any, Any]) -> None:
        row = flatten_or_report(result, self._run.problems)
        actions = []
        for logger in self.loggers:
            if getattr(logger.on_result, "__func__", None) is not RowLogger.on_result:
                actions.append(partial(logger.on_result, result))
            elif row is not None:
                actions.insert(0, partial(logger._take, row))  # before any other can change the result
        self._run.problems.attempt(*actions)

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self._call_all("update_config", config)

    def flush(self) -> None:
        self._call_all("flush")

    def close(self) -> None:
        self._call_all("close")

    def _finish(self, succeeded: bool) -> None:
        ours = [logger for logger in self.loggers if isinstance(logger, Logger)]
        self._run.problems.attempt(*(partial(logger._finish, succeeded) for logger in ours))

    def _call_all(self, name: str, *arguments: Any) -> None:
        methods = [getattr(logger, name) for logger in self.loggers if hasattr(logger, name)]
        self._run.problems.attempt(*(partial(method, *arguments) for method in methods))
