"""The interface of every logger."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from tune_loggers.core.flatten import Row
from tune_loggers.core.options import OptionKeywords, Options
from tune_loggers.core.problems import Problems
from tune_loggers.loggers.run import LiveRun, starting_run
from tune_loggers.storage.directory import Directory
from tune_loggers.storage.location import StrPath, local_path

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

# The attributes for a logger's run and, in a pickle, its options. The names are long so that no user's subclass
# clashes with them. Stored pickles have both, so they cannot change.
_RUN, _OPTIONS = "_tune_loggers_run", "_tune_loggers_seat"
# The built-in loggers' own attributes begin with two underscores for the same reason. A pickle leaves them out.
_OPEN_STATE = re.compile(r"_(CSV|Json|TF2|Unified)Logger__")


class Run:
    """What `Logger.on_open` is told of the run that the logger is part of.

    Attributes:
        tags: The run's tags, a list of text.
        trial_id: Tune's id of the trial, or None outside Tune.
    """

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self.tags, self.trial_id = run.tags, run.trial_id

    def options_for(self, logger: Logger) -> Options:
        """A logger's options, as attributes. Their ``wants(tag)`` applies ``include`` and ``exclude``.

        Args:
            logger: One of this run's loggers, usually ``self``.
        """
        return self._run.options_for(logger)

    def warn(self, message: str) -> None:
        """Report trouble as the built-in loggers do. Under ``strict=True`` this raises.

        Args:
            message: The warning. The same text is reported only once.
        """
        self._run.problems.report(message)


class Logger:
    """Writes one run's results into ``logdir``, which is created if need be.

    To add a format, subclass it and define `on_row`, which gets each result flattened, or `on_result`, which
    gets it as it was given. The other methods are optional. They are called in this order: `on_open`; then
    `on_row`, `update_config` and `flush` as the run goes on; then `on_status` and `close`.

    The built-in loggers keep this contract: after construction nothing raises, unless ``strict=True``; when
    `on_result` returns, the result is with the operating system; the result and the config are never
    changed; and a closed logger that is given another result goes on where it stopped.

    Args:
        config: The run's hyperparameters. It becomes the attribute ``config``.
        logdir: A local directory. Its absolute path becomes the attribute ``logdir``.
        trial: Tune's trial, or None. It becomes the attribute ``trial``.
        **options: The logging options, which the creator factory and the callbacks take too. ``include`` and
            ``exclude`` are globs on flat tags, for TensorBoard and CSV. ``step_key`` is the key of the x axis.
            ``prefix`` goes before TensorBoard's tags. ``arrays`` says which arrays go to files instead of text:
            ``"auto"``, ``"files"`` or ``"inline"``. ``upload_every`` is the seconds between uploads to a bucket.
            ``system_every`` is the seconds between samples of memory, CPU and GPU, or None for none.
            ``hparams=False`` leaves out the HParams row. ``legacy_scalars=True`` writes ``simple_value``.
            ``backend="tensorflow"`` writes through ``tf.summary``. ``escape_formulas=False`` leaves formulas in the
            CSV as they are. ``mask_secrets=False`` writes credentials as they are. ``strict=True`` raises where the
            default is to warn.
    """

    def __init__(self, config: Any, logdir: StrPath, trial: Any = None, **options: Unpack[OptionKeywords]) -> None:
        run, inherited = starting_run.get() or (None, Options({}))
        checked = Options({**inherited.keywords(), **options}) if options else inherited
        if run is None or run.directory.path != local_path(logdir):  # A subclass may choose another directory.
            run = LiveRun(
                Directory(logdir, Problems(checked.strict)), config, trial=trial, mask_secrets=checked.mask_secrets
            )
            run.owner = self
        vars(self)[_RUN] = run
        run.add(self, checked, takes_rows=type(self).on_result is Logger.on_result)
        self.config = config
        self.logdir: str = os.fspath(run.directory.path)
        self.trial = trial
        self._init()
        if run.owner is self and run.record.has_files:
            run.open()

    def _init(self) -> None:
        """Where loggers written for Ray set themselves up. New ones define `on_open`."""
        self.on_open(Run(vars(self)[_RUN]))

    def on_open(self, run: Run) -> None:
        """Prepare to log. The attributes ``config``, ``logdir`` and ``trial`` are set.

        Args:
            run: The `Run` that this logger is part of.
        """

    def on_result(self, result: Mapping[Any, Any]) -> None:
        """Log one result. Unless it is overridden, this flattens it for `on_row`.

        Args:
            result: A nested mapping of metrics.
        """
        if type(self).on_row is Logger.on_row:
            raise NotImplementedError(f"{type(self).__name__} must define on_row or on_result.")
        vars(self)[_RUN].log_row(result, self)

    def on_row(self, row: Row) -> None:
        """Write one result. Threads and processes on this directory take turns in here.

        Args:
            row: The flattened result, with its step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define on_row or on_result.")

    def update_config(self, config: Any) -> None:
        """Note that the results from here on come from another config.

        Args:
            config: The new hyperparameters. It becomes the attribute ``config``.
        """
        self.config = config
        if run := run_owned_by(self):
            run.configure(config)

    def on_status(self, status: str) -> None:
        """Learn that the run has paused or, just before `close`, how it ended.

        Args:
            status: ``"paused"``, ``"finished"``, ``"failed"``, ``"interrupted"`` or ``"unknown"``.
        """

    def flush(self) -> None:
        """Retry failed writes, and bring everything to the disk so that it survives a power loss."""
        if run := run_owned_by(self):
            run.flush()

    def close(self) -> None:
        """Finish the files, and report anything that could not be written."""
        if run := run_owned_by(self):
            run.close()

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not _OPEN_STATE.match(name)}
        if run := run_of(self):
            state[_OPTIONS] = run.options_for(self).keywords(), run.owner is self
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if run := run_of(self):
            options, is_owner = vars(self).pop(_OPTIONS)
            run.add(self, Options(options), takes_rows=type(self).on_result is Logger.on_result)
            run.owner = self if is_owner else run.owner
            self._on_unpickled(Run(run))

    def _on_unpickled(self, run: Run) -> None:
        """The built-in loggers open their files anew."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if run := run_owned_by(self):
                run.end_with(error)
        finally:
            self.close()


def run_of(logger: Any) -> LiveRun | None:
    """The run that a `Logger` is part of. Any other object has none."""
    run: LiveRun | None = getattr(logger, "__dict__", {}).get(_RUN)
    return run


def run_owned_by(logger: Any) -> LiveRun | None:
    """The run of a logger that stands alone, or that a creator returned."""
    run = run_of(logger)
    return run if run is not None and run.owner is logger else None
