"""The logger creator factory."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tune_loggers.core.config import HParamColumns
from tune_loggers.core.names import is_of_this_run
from tune_loggers.core.options import OptionKeywords, Options, checked_tags
from tune_loggers.core.origin import rank_in_job
from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.event_file import first_hparams
from tune_loggers.loggers.record_writer import Description, checked_description
from tune_loggers.loggers.run import LiveRun, LoggerClass
from tune_loggers.loggers.unified import LOGGERS, UnifiedLogger, checked_loggers, start_logger
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.location import Location, StrPath, is_uri, local_path, safe_name, unique_suffix
from tune_loggers.storage.store import checked_destination, open_uploaded

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from tune_loggers.board import TensorBoardServer

_RUNS_TO_MATCH = 20  # A new run's HParams columns get the types that they have in this many earlier runs.

# By directory: when it last changed, and its latest runs then.
_latest: dict[str, tuple[int, list[str]]] = {}
# Reading earlier runs from a bucket would be slow, so there only the runs of this process decide the column types.
_bucket_columns: dict[str, HParamColumns] = {}


def tf2_logger_creator_factory(
    identifier: str,
    local_dir: StrPath | None = None,
    *,
    loggers: Iterable[LoggerClass] = LOGGERS,
    unique: bool = True,
    start_server: bool = False,
    tags: Iterable[str] = (),
    filesystem: Any = None,
    metric: str | None = None,
    mode: str | None = None,
    origin: bool = True,
    **options: Unpack[OptionKeywords],
) -> LoggerCreator:
    """A picklable ``creator(config)`` that returns a `UnifiedLogger` of ``loggers``.

    Args:
        identifier: A name for the runs. Each call logs to a fresh ``<local_dir>/<identifier>_<date>_<random>``.
        local_dir: A local directory, or a ``pyarrow.fs`` URI such as ``s3://bucket/runs``. The default is
            ``~/ray_results``. With a URI, ``logger.logdir`` is a local copy whose files are uploaded.
        loggers: The formats: `LOGGERS`, `JsonLogger`, or classes of your own.
        unique: False continues ``<local_dir>/<identifier>`` instead, also from another machine. In a distributed
            job, each rank but the first adds ``_rank<N>``.
        start_server: Serve ``local_dir`` in TensorBoard until this process ends. The server is ``creator.server``.
        tags: Labels for the runs. They go into the run record, where ``--where`` finds them, and into
            TensorBoard as text.
        filesystem: A ``pyarrow.fs`` or fsspec file system that ``local_dir`` is on.
        metric: The flat name of the metric that the runs are judged by, so that no command needs to be told.
        mode: ``"min"`` or ``"max"``, whichever is better.
        origin: Record the command, the git commit and diff, the packages' versions and the host.
        **options: The logging options, such as ``exclude`` or ``upload_every``; `Logger` lists them.
    """
    if not isinstance(identifier, str) or not identifier:
        raise ValueError(f"'identifier' must be a name such as 'cartpole', not {identifier!r}.")
    local_dir = "~/ray_results" if local_dir is None else local_dir
    checked = Options(options)
    creator = LoggerCreator(
        _name=safe_name(identifier),
        local_dir=os.fspath(local_dir) if filesystem or is_uri(local_dir) else local_path(local_dir),
        _filesystem=filesystem,
        _loggers=checked_loggers(loggers),
        _unique=unique,
        _tags=checked_tags(tags),
        _options=checked.keywords(),
        _description=checked_description(metric, mode, origin, checked.mask_secrets),
    )
    creator._destination()
    if start_server:
        from tune_loggers.board import shared_server

        creator.server = shared_server(creator.local_dir)
    return creator


@dataclass(eq=False, repr=False)
class LoggerCreator:
    """What `tf2_logger_creator_factory` returns. Users' pickles name this class and its attributes."""

    local_dir: str
    _name: str
    _loggers: tuple[LoggerClass, ...]
    _unique: bool
    _tags: list[str]
    _options: Any
    _description: Description
    _filesystem: Any = None
    server: TensorBoardServer | None = None
    _has_stored_leftovers: bool = False

    def __call__(self, config: Any = None) -> UnifiedLogger:
        options, columns = Options(self._options), HParamColumns()
        name = f"{self._name}_{unique_suffix(random_bytes=4)}" if self._unique else self._fixed_name
        latest: list[str] = []
        if location := self._destination():
            wanted = None if self._unique else is_of_this_run
            directory: Directory = open_uploaded(
                location / name, Problems(options.strict), options.upload_every, wanted
            )
            columns = _bucket_columns.setdefault(str(location), columns)
        else:
            latest = _latest_runs(self.local_dir)
            directory = Directory(os.path.join(self.local_dir, name), Problems(options.strict))
            for earlier in latest:  # of any identifier, since TensorBoard shows them all in one table
                columns.fit(first_hparams(earlier))
            _latest[self.local_dir] = os.stat(self.local_dir).st_mtime_ns, [*latest, directory.path][-_RUNS_TO_MATCH:]
        run = LiveRun(directory, config, tags=self._tags, hparam_columns=columns, mask_secrets=options.mask_secrets)
        logger = start_logger(run, self._loggers, options)
        run.describe(self._description, latest[::-1])
        return logger

    @property
    def _fixed_name(self) -> str:
        """The ranks of a distributed job must not mix their rows in one curve."""
        return f"{self._name}_rank{rank}" if (rank := rank_in_job().get("rank")) else self._name

    def _destination(self) -> Location | None:
        """Where to upload to, if anywhere. The first call also uploads what killed runs left for it."""
        location = checked_destination(self.local_dir, self._filesystem)
        if location and not self._has_stored_leftovers:
            from tune_loggers.storage.uploaded import store_leftovers

            self._has_stored_leftovers = True
            store_leftovers(location, skip_names=() if self._unique else [self._fixed_name])  # We continue that run.
        return location

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "server": None, "_has_stored_leftovers": False}  # Both are this process's alone.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_description": Description(launch=None), **state})  # Earlier pickles have no description.


def _latest_runs(local_dir: str) -> list[str]:
    """The most recently changed runs. Listing thousands is slow, so it is done only if another process added one."""
    listed_at, latest = _latest.get(local_dir, (None, []))
    if listed_at == os.stat(local_dir).st_mtime_ns:
        return latest
    changed_at = {}
    for entry in os.scandir(local_dir):
        with suppress(OSError):
            if entry.is_dir():
                changed_at[entry.path] = entry.stat().st_mtime_ns
    return sorted(changed_at, key=changed_at.__getitem__)[-_RUNS_TO_MATCH:]
