"""Several loggers as one."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from tune_loggers.core.options import OptionKeywords, Options
from tune_loggers.loggers.base import Logger, Run
from tune_loggers.loggers.csv import CSVLogger
from tune_loggers.loggers.run import LiveRun, LoggerClass
from tune_loggers.loggers.tf2 import TF2Logger
from tune_loggers.storage.location import StrPath, is_uri, local_path

if TYPE_CHECKING:
    from typing_extensions import Unpack

#: The default set.
LOGGERS: tuple[type[Logger], ...] = (CSVLogger, TF2Logger)


def checked_loggers(loggers: Iterable[LoggerClass]) -> tuple[LoggerClass, ...]:
    if not isinstance(loggers, Iterable) or not all(map(callable, classes := tuple(loggers))):
        raise TypeError(f"'loggers' must be a list of logger classes, such as [CSVLogger], not {loggers!r}.")
    return tuple(dict.fromkeys(classes))


def check_creator(creator: Any) -> None:
    if not callable(creator):
        raise TypeError(f"'logger_creator' must be a function of the config, not {creator!r}.")


class UnifiedLogger(Logger):
    """Hands each call to several loggers. One's failure does not stop the others.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory, which all of the loggers write into.
        trial: Tune's trial, or None.
        loggers: Any classes that take ``(config, logdir, trial)`` and have ``on_result``. The default is
            `LOGGERS`. The attribute ``loggers`` holds the instances.
        **options: The logging options, which reach every subclass of `Logger` among them.
    """

    def __init__(
        self,
        config: Any,
        logdir: StrPath,
        trial: Any = None,
        loggers: Iterable[LoggerClass] | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        self.__classes = checked_loggers(LOGGERS if loggers is None else loggers)
        super().__init__(config, logdir, trial, **options)

    def on_open(self, run: Run) -> None:
        live = run._run
        self.__run = live
        if self.config is not live.given_config:  # A subclass has replaced it.
            live.configure(self.config)
        self.loggers: list[Any] = live.start(self.__classes, live.options_for(self))

    def _on_unpickled(self, run: Run) -> None:
        self.__run = run._run

    @property
    def writer(self) -> Any:
        """The `TF2Logger.writer` among these loggers."""
        for logger in self.loggers:
            if isinstance(logger, TF2Logger):
                return logger.writer
        raise AttributeError("There is no TF2Logger among these loggers.")

    def on_result(self, result: Mapping[Any, Any]) -> None:
        self.__run.log(result, self.loggers)

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self.__run.call(self.loggers, "update_config", config)

    def log_checkpoint(self, path: StrPath) -> None:
        """Record that a file or directory holds the weights of the latest result, so that the verdict can name it.

        Args:
            path: A local path, or a URI.
        """
        self.__run.problems.attempt(
            lambda: self.__run.saved(os.fspath(path) if is_uri(os.fspath(path)) else local_path(path))
        )

    def flush(self) -> None:
        if self.__run.owner is self:
            self.__run.flush(self.loggers)
        else:
            self.__run.call(self.loggers, "flush")

    def close(self) -> None:
        if self.__run.owner is self:
            self.__run.close(self.loggers)
        else:
            self.__run.call(self.loggers, "close")


def start_logger(run: LiveRun, loggers: Iterable[LoggerClass], options: Options) -> UnifiedLogger:
    """Open a prepared run, with a logger that owns it."""
    with run.constructing_loggers(options):
        logger = run.owner = UnifiedLogger(run.given_config, run.directory.path, run.trial, loggers)
    run.open()
    return logger
