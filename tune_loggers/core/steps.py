"""Choose each result's place on the x axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tune_loggers.core.names import ITERATION, STEP_KEYS, TIMESTEPS


def as_step(value: Any) -> int | None:
    """The 64-bit step that a value stands for, if any."""
    if type(value) is int and 0 <= value < 2**63:
        return value
    if value is None or value is True or value is False or isinstance(value, str):
        return None
    try:
        step = int(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return step if -(2**63) <= step < 2**63 else None


def next_step(get: Callable[[str], Any], step_key: str | None, key: str, step: int) -> tuple[str, int, bool]:
    """The key that the axis follows at a result, the result's step, and whether the result stated it.

    ``get`` looks up the result's values by flat key, ``step_key`` is the option, and ``key`` and ``step``
    are what the previous result gave. The axis follows the best key seen so far, and does not fall back
    to a worse one. Until it has a key, it counts results.

    >>> next_step({"timesteps_total": 300.0}.get, None, "timesteps_total", 100)
    ('timesteps_total', 300, True)
    >>> next_step({"training_iteration": 2}.get, None, "timesteps_total", 100)
    ('timesteps_total', 100, False)
    """
    for candidate in (step_key,) if step_key else STEP_KEYS:
        value = get(candidate)
        if value is not None and (stated := as_step(value)) is not None:
            if stated or step_key or not _counts_nothing(candidate, as_step(get(ITERATION)), key, step):
                return candidate, stated, True
        elif candidate == key:
            break
    return key, step + (not key and not step_key), False


def _counts_nothing(zero_key: str, iteration: int | None, key: str, step: int) -> bool:
    """Whether a counter at 0 is one that never moves, as in offline RL, so that the iteration is the better axis."""
    if not iteration or (zero_key == key and step):
        return False
    return zero_key != TIMESTEPS or (bool(key) and iteration > 1)  # Timesteps may simply begin at 0.
