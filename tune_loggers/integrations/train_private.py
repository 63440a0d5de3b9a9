"""Every use of Ray Train's private attributes. ``tests/with_ray/test_train.py`` fails when Ray changes one.

A `UserCallback` is told of reports and workers' errors only. The rest is learnt from the controller that calls it.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable
from typing import Any

from ray.train.v2._internal.execution.callback import ControllerCallback

from tune_loggers.formats.record import FAILED, FINISHED, INTERRUPTED
from tune_loggers.storage.location import Location

_STATUSES = {"FinishedState": FINISHED, "ErroredState": FAILED, "AbortedState": INTERRUPTED}


class Controller(ControllerCallback):
    """The controller of a run, seen from inside one of its callbacks."""

    def __init__(self, controller: Any) -> None:
        self._controller = controller
        self._checkpoints = controller._checkpoint_manager

    @classmethod
    def calling(cls) -> Controller | None:
        owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
        return next((cls(owner) for owner in owners if "_controller_callbacks" in getattr(owner, "__dict__", ())), None)

    @property
    def stored_at(self) -> Location:
        storage = self._controller._storage_context
        return Location(storage.experiment_fs_path, storage.storage_filesystem)

    @property
    def reports(self) -> int | None:
        """How many reports Ray has counted for this run, also in earlier fits. An old Ray does not count."""
        return getattr(self._checkpoints, "_current_report_index", None)

    @property
    def latest_checkpoint(self) -> Any:
        latest = self._checkpoints.latest_checkpoint_result
        return latest and latest.checkpoint

    def watch(
        self,
        on_restart: Callable[[], None],
        on_end: Callable[[str, BaseException | None], None],
        on_validation: Callable[[Any, dict[str, Any]], None],
    ) -> None:
        self._on_restart, self._on_end = on_restart, on_end
        self._controller._controller_callbacks.append(self)
        if update := getattr(self._checkpoints, "update_checkpoints_with_validation_result", None):

            def update_and_tell(updates: dict[Any, tuple[dict[str, Any], Any]]) -> None:
                update(updates)
                for checkpoint, (metrics, _) in updates.items():
                    on_validation(checkpoint, metrics)

            self._checkpoints.update_checkpoints_with_validation_result = update_and_tell

    def after_controller_state_update(self, previous_state: Any, current_state: Any) -> None:
        state = type(current_state).__name__
        if state == "SchedulingState":  # New workers start, whether after a failure, a resize or a health check.
            self._on_restart()
        elif state in _STATUSES:
            self._on_end(_STATUSES[state], getattr(current_state, "training_failed_error", None))
