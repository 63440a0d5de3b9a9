"""Choose what to judge trials by, where the caller has left that to the sweep's record."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

from tune_loggers.analysis.names import listed
from tune_loggers.analysis.scores import Criterion, Metrics, Modes
from tune_loggers.reading.description import Goal


def criterion_for(
    metric: Metrics | None, mode: Modes | None, rank_by: str, goals: Mapping[str, Goal]
) -> Criterion | None:
    """An argument overrides the ``goals``, which are by trial name. None unless they agree on what is left open."""
    recorded = set(goals.values())
    if not metric:
        if len({goal.metrics for goal in recorded}) != 1:
            return None
        metric = next(iter(recorded)).metrics
    metrics = Criterion(metric, None).metrics
    if not mode:  # The mode of one metric says nothing about another.
        known = [{m for goal in recorded for n, m in zip(*goal, strict=False) if n == name} for name in metrics]
        modes = [next(iter(own)) if len(own) == 1 else None for own in known]
        mode = modes if all(modes) else modes[0]  # type: ignore[assignment]
    return Criterion(metrics, mode, rank_by)


def choices_of(goals: Mapping[str, Goal]) -> str:
    """Each distinct goal as arguments, with the sweeps that have it."""
    sweeps: dict[Goal, dict[str, None]] = defaultdict(dict)
    for name, goal in goals.items():
        sweeps[goal][name.rpartition("/")[0] or name] = None
    return "; or ".join(f"{goal} (for {listed(list(names))})" for goal, names in sweeps.items())
