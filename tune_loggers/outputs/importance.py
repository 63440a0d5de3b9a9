"""The hyperparameters' importance, as a DataFrame."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.curves import Criterion, Direction
from tune_loggers.analysis.importance import importance
from tune_loggers.analysis.seeds import Grouping, Over
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import to_dataframe
from tune_loggers.core.problems import log
from tune_loggers.reading.search import Paths

if TYPE_CHECKING:
    import pandas as pd


def parameter_importance(
    path: Paths,
    metric: str,
    mode: Direction,
    *,
    over: Over = None,
    rank_by: str = "best",
    where: Where = None,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row for each config key that varies, the most important first. It needs the ``report`` extra.

    ``importance`` is the share, from 0 to 1, of the differences between the trials' ranks that a forest cannot
    predict without the ``parameter``. Trust it only where ``evident`` is true: by a permutation test, that
    happens for any parameter in fewer than 5% of sweeps in which none matters.

    Args:
        path: An experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to explain.
        mode: ``"min"`` or ``"max"``, whichever is better.
        over: Config keys that are no hyperparameters, such as ``"seed"``.
        rank_by: Each trial's value: ``"best"``, ``"last"``, or the mean of the last N, as in ``"last:5"``.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read, instead of leaving it out with a warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    criterion = Criterion.for_ranking(metric, mode, rank_by)
    with Survey(path, criterion.wants, where=where, filesystem=filesystem, strict=strict, progress=progress) as survey:
        found = importance(criterion.collect(survey), Grouping(over))
        for note in found.notes:
            log.warning("%s", note)
    frame: pd.DataFrame = to_dataframe(found.table)
    return frame
