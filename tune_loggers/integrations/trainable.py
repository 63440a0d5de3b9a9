"""Give a Trainable a logger, on every Ray. Only the one object is changed, never a class."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ray import tune

from tune_loggers.core.names import ITERATION, SINCE_RESTORE, TIMESTEPS
from tune_loggers.formats.record import REPLAYED, RESET
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.ray_private import RAY_DRIVES_LOGGERS
from tune_loggers.loggers.base import run_of
from tune_loggers.loggers.run import LiveRun
from tune_loggers.loggers.timeline import Restart
from tune_loggers.loggers.unified import check_creator
from tune_loggers.storage.location import is_uri, printable

_Logger = TypeVar("_Logger")
_Creator = Callable[[Any], Any]

_LINK = "_tune_loggers_link"


class _Link:
    """Ties a logger to a Trainable, by wrapping methods of that one object which Ray calls.

    Up to Ray 2.54 the link also stands in as Ray's logger, so that a ``reset`` leaves ours open.
    """

    def __init__(self, trainable: Any) -> None:
        self.logger: Any = ray_private.rays_logger(trainable)
        self.next_creator: _Creator | None = None
        self._trainable = trainable
        self._reset_config = trainable.reset_config
        self._log_result = trainable.log_result
        self._cleanup = trainable.cleanup
        setattr(trainable, _LINK, self)
        trainable.reset_config = self._reset_and_update
        trainable.cleanup = self._clean_up_and_close
        self._error: BaseException | None = None
        self._last_result: dict[str, Any] = {}
        #: What to add to Ray's counters, where a restore has not set them as it should.
        self._offsets: dict[str, int] = {}
        self._is_just_restored = False
        self._is_in_wrapper = False
        trainable.train = partial(self._train, trainable.train)
        for name in ("save", "save_to_path"):  # The second of each pair is RLlib's.
            self._wrap_checkpoint_method(name, self._saved)
        for name in ("restore", "restore_from_path"):
            self._wrap_checkpoint_method(name, self._restored)
        ray_private.replace_logdir_setup(trainable, self.open)
        if not (RAY_DRIVES_LOGGERS or _reaches_our_log_result(type(trainable))):
            trainable.log_result = self._log_result_too

    @classmethod
    def of(cls, trainable: Any) -> _Link:
        return vars(trainable).get(_LINK) or cls(trainable)

    def open(self, config: Any = None) -> _Link:
        """Call the next creator, if there is one, and hand the logger's directory to the Trainable."""
        creator, self.next_creator = self.next_creator, None
        if creator is not None:
            self._close_logger()
            self.logger = creator(self._trainable.config if config is None else config)
        ray_private.give_logger(self._trainable, self)
        return self

    @property
    def logdir(self) -> Any:
        return self.logger.logdir

    def on_result(self, result: dict[str, Any]) -> None:
        count = result.get(SINCE_RESTORE)
        if isinstance(count, int) and (self._is_just_restored or count + self._offsets.get(SINCE_RESTORE, 0) < 1):
            self._offsets[SINCE_RESTORE] = 1 - count  # RLlib rewinds without restarting this count.
        self._is_just_restored = False
        if any(self._offsets.values()):
            result = {**result, **self._corrected_counters(result)}
        self._last_result = result
        self.logger.on_result(result)

    def _corrected_counters(self, result: dict[str, Any]) -> dict[str, Any]:
        keys = [ITERATION, SINCE_RESTORE, *_summed_by_ray(result)]
        if result.get(ITERATION) != self._trainable.iteration:  # The Trainable counts for itself.
            keys.remove(ITERATION)
        return {key: result[key] + self._offsets[key] for key in keys if key in result and key in self._offsets}

    def _train(self, train: Callable[[], Any]) -> Any:
        self._error = None
        try:
            return train()
        except BaseException as error:
            self._error = error
            raise

    def _wrap_checkpoint_method(self, name: str, afterwards: Callable[[LiveRun, str], None]) -> None:
        """Have ``afterwards`` learn the path of the checkpoint that this method saves or restores."""
        method = getattr(self._trainable, name, None)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_nested, self._is_in_wrapper = self._is_in_wrapper, True  # RLlib's save calls its save_to_path.
            try:
                returned = method(*args, **kwargs)  # type: ignore[misc]
            finally:
                self._is_in_wrapper = is_nested
            self._is_just_restored = self._is_just_restored or afterwards == self._restored
            if not is_nested and (run := run_of(self.logger)):
                given = returned if afterwards == self._saved else next(iter([*args, *kwargs.values()]), None)
                if path := _checkpoint_path(given):
                    run.problems.attempt(partial(afterwards, run, path))
            return returned

        if method is not None:
            setattr(self._trainable, name, wrapper)

    def _saved(self, run: LiveRun, path: str) -> None:
        counted = {key: self._last_result[key] for key in _summed_by_ray(self._last_result)}
        run.saved(path, **({"counters": counted} if counted else {}))

    def _restored(self, run: LiveRun, path: str) -> None:
        """``restore(path)`` may set Ray's counters to 0. Offsets then make the logs go on from the checkpoint's."""
        self._offsets = {}
        if self._trainable.iteration == 0:
            # A checkpoint that the record does not know is taken to be the latest, which hides no result.
            saved = run.record.checkpoint(path, run.existing) or {"iteration": run.position.iteration}
            self._offsets = {ITERATION: saved.get("iteration") or 0, **saved.get("counters", {})}
            if "path" not in saved and run.position.key == TIMESTEPS:
                self._offsets[TIMESTEPS] = run.position.step
        run.restarting(Restart(REPLAYED, path))

    def flush(self) -> None:
        """Ray also calls this and ``close`` in ``reset``, so the logger is left alone until ``cleanup``."""

    close = flush

    def _reset_and_update(self, new_config: Any) -> Any:
        succeeded = self._reset_config(new_config)
        if succeeded and hasattr(self.logger, "update_config"):
            self.logger.update_config(new_config)
        if succeeded:
            self._offsets = {}
            if (run := run_of(self.logger)) and run.position.has_results:
                run.restarting(Restart(RESET))
        return succeeded

    def _log_result_too(self, result: dict[str, Any]) -> None:
        self._log_result(result)  # first, since RLlib's callbacks add to the result in there
        self.on_result(result)

    def _clean_up_and_close(self) -> None:
        try:
            self._cleanup()
        finally:
            self._close_logger()

    def _close_logger(self) -> None:
        error, self._error = self._error, None
        if error is not None and (run := run_of(self.logger)):
            run.end_with(error)
        for method in ("flush", "close"):
            if hasattr(self.logger, method):
                getattr(self.logger, method)()


class Trainable(tune.Trainable):
    """``ray.tune.Trainable`` that takes ``logger_creator=`` on every Ray.

    It is also a mixin: ``class LoggedPPO(tune_loggers.Trainable, PPO)``. ``logdir`` is the logger's,
    already in ``setup``; ``reset`` updates the params; ``stop`` closes the logger.

    Args:
        config: The hyperparameters, as for Ray's class.
        logger_creator: A function of the config that returns a logger, as from `tf2_logger_creator_factory`.
        **kwargs: Passed on to Ray's class.
    """

    def __init__(self, config: Any = None, logger_creator: _Creator | None = None, **kwargs: Any) -> None:
        super().__init__(config, **kwargs, **self._prepare_creator(logger_creator))

    def reset(self, new_config: Any, logger_creator: _Creator | None = None, **kwargs: Any) -> bool:  # type: ignore[override]
        """Take on a new config without restarting, and return whether ``reset_config`` succeeded.

        Args:
            new_config: The new hyperparameters.
            logger_creator: If given, the logger is closed and this makes the next. Otherwise the same files go on.
            **kwargs: Passed on to Ray's method.
        """
        return bool(super().reset(new_config, **kwargs, **self._prepare_creator(logger_creator)))

    def _prepare_creator(self, creator: _Creator | None) -> dict[str, Any]:
        """Arrange for the creator to be called, and return the keywords that Ray needs for that."""
        if creator is None:
            return {}
        check_creator(creator)
        link = _Link.of(self)
        link.next_creator = creator
        return {"logger_creator": link.open} if RAY_DRIVES_LOGGERS else {}

    @property
    def result_logger(self) -> Any:
        """The logger that the creator made, or None."""
        link = vars(self).get(_LINK)
        return link and link.logger

    def log_result(self, result: dict[str, Any]) -> None:
        super().log_result(result)
        if not RAY_DRIVES_LOGGERS and _LINK in vars(self) and _reaches_our_log_result(type(self)):
            _Link.of(self).on_result(result)


def attach(trainable: tune.Trainable, logger_creator: Callable[[Any], _Logger]) -> _Logger:
    """Log a Trainable that is already built, such as an RLlib algorithm, and return its logger.

    From here on it behaves like a `Trainable` built with the creator. An earlier logger is closed.

    Args:
        trainable: A built ``ray.tune.Trainable``, such as ``config.build_algo()``.
        logger_creator: A function of the config that returns a logger, as from `tf2_logger_creator_factory`.
    """
    if not isinstance(trainable, tune.Trainable):
        raise TypeError(
            f"attach() needs a built Trainable, such as config.build_algo(), not {trainable!r}. "
            "For a Ray actor, subclass tune_loggers.Trainable and pass logger_creator= to it."
        )
    check_creator(logger_creator)
    logger = logger_creator(trainable.config)  # first, so that a failure leaves the Trainable as it was
    link = _Link.of(trainable)
    link.next_creator = lambda _: logger
    link.open()
    return logger


def _summed_by_ray(result: dict[str, Any]) -> list[str]:
    """The totals of a result that Ray adds up from each iteration's own count."""
    totals = {TIMESTEPS: "timesteps_this_iter", "episodes_total": "episodes_this_iter"}
    return [total for total, own in totals.items() if total in result and result.get(own) is not None]


def _checkpoint_path(given: Any) -> str | None:
    """The path in a string, a ``Checkpoint`` or what Ray's ``save`` returns. A user's ``save`` may return others."""
    checkpoint = getattr(given, "checkpoint", given)
    named = getattr(checkpoint, "path", checkpoint)
    if not isinstance(named, (str, os.PathLike)):
        return None
    path = os.fsdecode(named)
    if is_uri(path):
        return printable(path)
    is_local = getattr(getattr(checkpoint, "filesystem", None), "type_name", "local") == "local"
    return os.path.abspath(path) if is_local else path


def _reaches_our_log_result(cls: type) -> bool:
    """False for other classes, and where RLlib's ``log_result`` comes first: it skips ``super()``."""
    if not issubclass(cls, Trainable):
        return False
    before_ours = cls.__mro__[: cls.__mro__.index(Trainable)]
    return not any(base.__module__.startswith("ray.rllib") and "log_result" in vars(base) for base in before_ours)
