"""The logger creator factory."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tune_loggers.core.options import OptionKeywords, Options
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import valid_text
from tune_loggers.formats.events.history import first_hparams
from tune_loggers.loggers.tf2 import TF2Logger
from tune_loggers.loggers.unified import LOGGERS, LoggerClass, UnifiedLogger, checked_loggers
from tune_loggers.storage.directory import RunDir, make_writable
from tune_loggers.storage.files import StrPath, local_path, safe_name, unique_stamp

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tune_loggers.board import TensorBoardServer

_RUNS_TO_MATCH = 20  # how many earlier runs a new one's HParams columns are fitted to


def tf2_logger_creator_factory(
    identifier: str,
    local_dir: StrPath | None = None,
    *,
    loggers: Iterable[LoggerClass] = LOGGERS,
    unique: bool = True,
    start_server: bool = False,
    tags: Iterable[str] = (),
    **options: Unpack[OptionKeywords],
) -> LoggerCreator:
    """A picklable ``creator(config)`` that returns a `UnifiedLogger` of ``loggers``.

    Each call logs to a fresh ``<local_dir>/<identifier>_<date>_<random>``, or, with
    ``unique=False``, continues ``<local_dir>/<identifier>``. ``local_dir`` defaults to
    ``~/ray_results``. ``tags`` are written into each run as TensorBoard text. ``start_server``
    serves ``local_dir`` until this process ends; the server is ``creator.server``.
    """
    if not isinstance(identifier, str) or not identifier:
        raise ValueError(f"'identifier' must be a name such as 'cartpole', not {identifier!r}.")
    creator = LoggerCreator(
        name=safe_name(identifier),
        local_dir=local_path("~/ray_results" if local_dir is None else local_dir),
        loggers=checked_loggers(loggers),
        unique=unique,
        tags=[valid_text(str(tag)) for tag in ([tags] if isinstance(tags, str) else tags)],
        options=Options(options).keywords(),
    )
    make_writable(creator.local_dir)
    if start_server:
        from tune_loggers.board import shared_server

        creator.server = shared_server(creator.local_dir)
    return creator


class LoggerCreator:
    """What `tf2_logger_creator_factory` returns. Users' pickles name this class and its attributes."""

    def __init__(
        self,
        *,
        name: str,
        local_dir: str,
        loggers: tuple[LoggerClass, ...],
        unique: bool,
        tags: list[str],
        options: Any,
    ) -> None:
        if tags and not any(isinstance(cls, type) and issubclass(cls, TF2Logger) for cls in loggers):
            raise ValueError("'tags' are written as TensorBoard text, so 'loggers' must include TF2Logger.")
        self.local_dir = local_dir
        self.server: TensorBoardServer | None = None
        self._name = name
        self._loggers = loggers
        self._unique = unique
        self._tags = tags
        self._options = options

    def __call__(self, config: Any = None) -> UnifiedLogger:
        make_writable(self.local_dir)
        earlier_runs = self._earlier_runs()
        run = RunDir(self._directory(), Problems(self._options["strict"]))
        run.tags = self._tags
        for earlier in earlier_runs:
            run.hparam_columns.fit(first_hparams(earlier))
        return UnifiedLogger._create(config, run, None, self._options, self._loggers)

    def _directory(self) -> str:
        path = os.path.join(self.local_dir, self._name)
        if self._unique:
            path = f"{path}_{unique_stamp(random_bytes=4)}"
            os.mkdir(path)
        return path

    def _earlier_runs(self) -> list[str]:
        """Of any identifier, since TensorBoard shows them all in one table."""
        changed_at = {}
        for entry in os.scandir(self.local_dir):
            with suppress(OSError):
                if entry.is_dir():
                    changed_at[entry.path] = entry.stat().st_mtime_ns
        return sorted(changed_at, key=changed_at.__getitem__)[-_RUNS_TO_MATCH:]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "server": None}  # The server stays with the process that started it.
