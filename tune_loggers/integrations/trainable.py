"""Give a Trainable a logger, on every Ray. Only the one object is changed, never a class."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from ray import tune

from tune_loggers.core.names import SINCE_RESTORE
from tune_loggers.integrations import ray_private
from tune_loggers.integrations.ray_private import RAY_DRIVES_LOGGERS

_Logger = TypeVar("_Logger")
_Creator = Callable[[Any], Any]

_LINK = "_tune_loggers_link"


class _Link:
    """Ties a logger to a Trainable, by shadowing methods that Ray calls on ``self``.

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
        self._before_restore: int | None = 0  # results counted before the last restore; None until the next
        if hasattr(trainable, "restore_from_path"):
            trainable.restore_from_path = partial(self._restore_from_path, trainable.restore_from_path)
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
        if self._before_restore != 0 and isinstance(count, int):
            if self._before_restore is None or count <= self._before_restore:
                self._before_restore = count - 1
            result = {**result, SINCE_RESTORE: count - self._before_restore}
        self.logger.on_result(result)

    def _restore_from_path(self, restore: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """RLlib rewinds without restarting the count by which the loggers know a restore."""
        restored = restore(*args, **kwargs)
        self._before_restore = None
        return restored

    def flush(self) -> None:
        """Left to ``cleanup``."""

    def close(self) -> None:
        """Left to ``cleanup``."""

    def _reset_and_update(self, new_config: Any) -> Any:
        succeeded = self._reset_config(new_config)
        if succeeded and hasattr(self.logger, "update_config"):
            self.logger.update_config(new_config)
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
        for method in ("flush", "close"):
            if hasattr(self.logger, method):
                getattr(self.logger, method)()


class Trainable(tune.Trainable):
    """``ray.tune.Trainable`` that takes ``logger_creator=`` on every Ray.

    It is also a mixin: ``class LoggedPPO(tune_loggers.Trainable, PPO)``. ``logdir`` is the logger's,
    already in ``setup``; ``reset`` updates the params; ``stop`` closes the logger.
    """

    def __init__(self, config: Any = None, logger_creator: _Creator | None = None, **kwargs: Any) -> None:
        super().__init__(config, **kwargs, **self._hand_over(logger_creator))

    def reset(self, new_config: Any, logger_creator: _Creator | None = None, **kwargs: Any) -> bool:  # type: ignore[override]
        """Take on a new config and, if ``logger_creator`` is given, a new logger."""
        return bool(super().reset(new_config, **kwargs, **self._hand_over(logger_creator)))

    def _hand_over(self, creator: _Creator | None) -> dict[str, Any]:
        """Arrange for the creator to be called, and return the keywords that Ray needs for that."""
        if creator is None:
            return {}
        _check_creator(creator)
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
    """
    if not isinstance(trainable, tune.Trainable):
        raise TypeError(
            f"attach() needs a built Trainable, such as config.build_algo(), not {trainable!r}. "
            "For a Ray actor, subclass tune_loggers.Trainable and pass logger_creator= to it."
        )
    _check_creator(logger_creator)
    logger = logger_creator(trainable.config)  # first, so that a failure leaves the Trainable as it was
    link = _Link.of(trainable)
    link.next_creator = lambda _: logger
    link.open()
    return logger


def _check_creator(creator: Any) -> None:
    if not callable(creator):
        raise TypeError(f"'logger_creator' must be a function of the config, not {creator!r}.")


def _reaches_our_log_result(cls: type) -> bool:
    """False for other classes, and where RLlib's ``log_result`` comes first: it skips ``super()``."""
    if not issubclass(cls, Trainable):
        return False
    before_ours = cls.__mro__[: cls.__mro__.index(Trainable)]
    return not any(base.__module__.startswith("ray.rllib") and "log_result" in vars(base) for base in before_ours)
