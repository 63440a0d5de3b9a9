"""The results that led to a trial's weights, as a DataFrame."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.curves import Criterion, Direction
from tune_loggers.analysis.leaderboard import has_rank, ranked
from tune_loggers.analysis.lineage import LINEAGE_COLUMNS, Family, Leg, find_trial, joined
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.where import Filter, Where
from tune_loggers.core.columns import to_dataframe
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.reading.search import Paths, as_list
from tune_loggers.reading.selection import Selection
from tune_loggers.reading.statuses import TrialInfo

if TYPE_CHECKING:
    import pandas as pd


def read_lineage(
    path: Paths,
    trial: str | None = None,
    *,
    metric: str | None = None,
    mode: Direction | None = None,
    rank_by: str = "best",
    where: Where = None,
    include: Globs = None,
    step_key: str | None = None,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """The results that really led to a trial's latest weights, oldest first, with the columns of `read_results`.

    Under PBT they come from each trial whose checkpoint was handed down, and ``trial`` says which. So their
    ``config/...`` is the schedule that the weights were trained with.

    Args:
        path: The experiment, or any tree that holds it, local or a URI, or a list of those.
        trial: The trial's name, its id, or a part of its name that no other has. By default, the winner.
        metric: The metric that decides the winner.
        mode: ``"min"`` or ``"max"``, whichever is better.
        rank_by: What makes the winner: ``"best"``, ``"last"``, or the mean of the last N, as in ``"last:5"``.
        where: Choose among the trials that meet this condition, or all of a list. Their donors need not.
        include: Globs on the names of the columns to keep, as in `read_results`.
        step_key: The column to use as ``step``, instead of the automatic axis.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read, instead of leaving it out with a warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    selection = Selection(include, None)
    reading = {"step_key": step_key, "filesystem": filesystem, "strict": strict, "progress": progress}
    legs, _ = trace(path, trial, metric, mode, rank_by, where, selection, **reading)
    table = joined(legs)
    frame: pd.DataFrame = to_dataframe(table.select(list(filter(selection.keeps, table.column_names))))
    return frame


def trace(
    path: Paths,
    trial: str | None,
    metric: str | None,
    mode: Direction | None,
    rank_by: str,
    where: Where,
    selection: Selection,
    **reading: Any,
) -> tuple[list[Leg], list[TrialInfo]]:
    """The lineage, and all the trials that were read."""
    criterion, keeps = Criterion(metric, mode, rank_by) if metric else None, Filter(where)
    if trial is None and not (criterion and mode):
        raise ValueError("Name a trial, or give --metric and --mode to follow the winner.")

    def wants(name: str) -> bool:
        return name in LINEAGE_COLUMNS or name == metric or selection.keeps(name)

    path = as_list(path)  # It is gone through twice.
    winner = None
    if trial is None and criterion:  # As the leaderboard has it, without the rows that restores superseded.
        with Survey(path, criterion.wants, where=where, **reading) as survey:
            winner = ranked(criterion.collect(survey), criterion)[0]
        if not has_rank(winner):
            raise ValueError(f"There is no winner: every trial has failed, or has no number for {metric!r}.")
    with Survey(path, wants, all_rows=True, **reading) as survey:
        found = list(survey)
        if criterion:
            criterion.checked([criterion.standing(*pair) for pair in found], survey)
        chosen = list(filter(keeps, survey.trials))
        keeps.check()
        selection.check(survey.reader.column_names)
        family = Family(results for _, results in found if results)
        name = find_trial(winner.trial.name if winner else str(trial), chosen).name
        legs = family.winning_lineage(winner, criterion) if winner and criterion else family.lineage(name)
        for note in family.notes:
            log.warning("%s", note)
    return legs, survey.trials
