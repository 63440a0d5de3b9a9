"""Every trial with its status, and every metric, as DataFrames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.curves import Criterion, Direction
from tune_loggers.analysis.metrics import metrics_table
from tune_loggers.analysis.names import metric_suggestion
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import STEP, TRIAL, table_of, to_dataframe
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.reading.checkpoints import Candidates, candidates, existing
from tune_loggers.reading.search import Paths

if TYPE_CHECKING:
    import pandas as pd


def read_trials(
    path: Paths,
    *,
    metric: str | None = None,
    mode: Direction | None = None,
    where: Where = None,
    step_key: str | None = None,
    filesystem: Any = None,
    strict: bool = False,
) -> pd.DataFrame:
    """One row per trial, also for those without a result.

    The columns are ``trial``, ``sweep``, ``status``, ``error``, ``results`` (their count), ``step`` (the last),
    ``updated`` (the time of the last result, in UTC), ``checkpoint`` (the latest that still exists), ``tags``
    (a list) and the latest ``config/...``.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: Add this metric's latest value, as ``last``.
        mode: ``"min"`` or ``"max"``: add the metric's ``best`` value too.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        step_key: The column to use as ``step``, instead of the automatic axis.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read. Otherwise its ``error`` says why.
    """
    import pandas as pd

    if mode and not metric:
        raise ValueError("'mode' needs a 'metric'.")
    criterion = Criterion(metric, mode) if metric else None
    latest, standings = [], []
    reading: dict[str, Any] = {"where": where, "step_key": step_key, "filesystem": filesystem, "strict": strict}
    with Survey(path, lambda name: name == metric, may_be_empty=True, **reading) as survey:
        for info, trial in survey:
            latest.append(candidates(trial, trial.table.num_rows - 1) if trial else Candidates(newest_in=info.folder))
            standings += [criterion.standing(info, trial)] if criterion else []
        if criterion and any(info.results for info in survey.trials):
            criterion.checked(standings, survey)
    rows = []
    for index, (info, checkpoint) in enumerate(zip(survey.trials, existing(latest), strict=True)):
        row: dict[str, Any] = {TRIAL: info.name, "sweep": info.sweep, "status": info.status, "error": info.error}
        row |= {"results": info.results, STEP: info.step, "updated": info.updated}
        row |= {"checkpoint": checkpoint and str(checkpoint.folder), "tags": None}
        row |= {"last": standings[index].last} if criterion else {}
        row |= {"best": standings[index].best} if mode else {}
        rows.append(row | info.config)
    names = [TRIAL, "sweep", "status", "error", "results", STEP, "updated", "checkpoint", "tags"]
    frame: pd.DataFrame = to_dataframe(table_of(row.items() for row in rows)) if rows else pd.DataFrame(columns=names)
    frame["updated"] = pd.to_datetime(frame["updated"].astype(float), unit="s", utc=True)
    frame["tags"] = pd.Series([list(info.tags) for info in survey.trials], dtype=object)
    return frame.sort_values(TRIAL, ignore_index=True)


def list_metrics(
    path: Paths,
    include: Globs = None,
    *,
    where: Where = None,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row per ``metric``: its ``type``, how many ``trials`` and ``results`` have it, ``min`` and ``max``.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        include: List only the names that match this glob, or one of a list.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read, instead of leaving it out with a warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    patterns = as_globs("include", include)
    wants = TagFilter(patterns, None)
    columns = None if patterns is None else wants
    with Survey(path, columns, where=where, filesystem=filesystem, strict=strict, progress=progress) as survey:
        frame: pd.DataFrame = to_dataframe(metrics_table((trial for _, trial in survey if trial), wants))
        survey.require_results()
        for pattern in patterns or ():
            if not any(map(TagFilter(pattern, None), frame["metric"])):
                log.warning("No metric matches %r.%s", pattern, metric_suggestion(pattern, survey.reader.column_names))
    return frame
