"""What was logged, as DataFrames: every result, every trial with its status, and every metric."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.metrics import metrics_table
from tune_loggers.analysis.names import metric_suggestion
from tune_loggers.analysis.scores import Direction
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import STEP, TRIAL, concatenate, table_of, to_dataframe, with_config_last
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.reading.checkpoints import Candidates, candidates, existing
from tune_loggers.reading.reader import Reader
from tune_loggers.reading.search import Paths
from tune_loggers.reading.selection import Selection

if TYPE_CHECKING:
    import pandas as pd


def read_results(
    path: Paths,
    *,
    all_rows: bool = False,
    include: Globs = None,
    exclude: Globs = None,
    where: Where = None,
    step_key: str | None = None,
    wall_time: bool = False,
    filesystem: Any = None,
    strict: bool = False,
) -> pd.DataFrame:
    """One row per result: ``trial``, ``step``, the metrics, and ``config/...`` columns.

    Args:
        path: A log file, a trial, an experiment or any tree of them, local or a URI, or a list of those.
        all_rows: Keep the rows that a restore replayed. Otherwise ``attrs["superseded_rows"]`` counts them.
        include: Globs on the names of the columns to read. The config columns stay unless a pattern
            starts with ``config``.
        exclude: Globs on the names of columns to leave out.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        step_key: The column to use as ``step``, such as ``"time_total_s"``, instead of the automatic axis.
        wall_time: Add a ``wall_time`` column: when each row was logged, in seconds since 1970.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results. Otherwise there is a warning,
            and ``attrs["unreadable"]`` maps the name of each trial that was left out to the cause.
    """
    selection = Selection(include, exclude, wall_time)
    options: dict[str, Any] = {
        "all_rows": all_rows,
        "step_key": step_key,
        "wall_time": wall_time,
        "filesystem": filesystem,
    }
    if where:
        chooser = TrialReader(path, columns=selection.keeps, where=where, **options)
        reader, trials = chooser.files, (found.trial for found in chooser if found.trial)
    else:  # Nothing needs the trials' statuses, which take time to find out.
        reader = Reader(path, columns=selection.keeps, **options)
        trials = (trial for trial in reader.trials())
    tables, superseded = [], 0
    for trial in trials:
        tables.append(selection.apply(trial.table))
        superseded += trial.superseded
    if where:
        chooser.require_results()
    selection.check(reader.column_names)
    reader.finish(strict, expects_all_rows=False)  # Someone may be reading a part of a log on purpose.
    frame: pd.DataFrame = to_dataframe(with_config_last(concatenate(tables)))
    frame.attrs.update(superseded_rows=superseded, unreadable=reader.unreadable)
    return frame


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
    (a list), the latest ``config/...``, ``stopped_early``, and ``missing_results``: how many the files lack.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: Add this metric's latest value, as ``last``, and whether it has ``diverged``. By default, the
            recorded one, if there is one.
        mode: ``"min"`` or ``"max"``: add the metric's ``best`` value too.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        step_key: The column to use as ``step``, instead of the automatic axis.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results. Otherwise its ``error`` says why.
    """
    reading: dict[str, Any] = {"where": where, "step_key": step_key, "filesystem": filesystem, "strict": strict}
    with TrialReader(path, metric, mode, goal="optional", may_be_empty=True, **reading) as reader:
        return trials_frame(reader)


def trials_frame(reader: TrialReader) -> pd.DataFrame:
    import pandas as pd

    latest = [
        candidates(trial, trial.table.num_rows - 1) if trial else Candidates(newest_in=info.folder)
        for info, trial, _ in reader
    ]
    if any(info.results for info in reader.trials):
        reader.require_metrics()
    metric, mode = (reader.criterion.metric, reader.criterion.mode) if reader.criterion else (None, None)
    rows = []
    for index, (info, checkpoint) in enumerate(zip(reader.trials, existing(latest), strict=True)):
        score = reader.scores[index] if reader.criterion else None
        row: dict[str, Any] = {TRIAL: info.name, "sweep": info.sweep, "status": info.status, "error": info.error}
        row |= {"results": info.results, STEP: info.step, "updated": info.updated}
        row |= {"checkpoint": checkpoint and str(checkpoint.folder), "tags": None}
        row |= {"last": score.last} if score else {}
        row |= {"best": score.best} if score and mode else {}
        row |= info.config | ({"diverged": score.diverged} if score else {})
        rows.append(row | {"stopped_early": info.stopped_early, "missing_results": info.missing_results})
    names = [TRIAL, "sweep", "status", "error", "results", STEP, "updated", "checkpoint", "tags"]
    names += ["stopped_early", "missing_results"]
    frame: pd.DataFrame = to_dataframe(table_of(row.items() for row in rows)) if rows else pd.DataFrame(columns=names)
    frame["updated"] = pd.to_datetime(frame["updated"].astype(float), unit="s", utc=True)
    frame["tags"] = pd.Series([list(info.tags) for info in reader.trials], dtype=object)
    frame.attrs.update(metric=metric, mode=mode)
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
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of warning.
        progress: Show a progress bar, if standard error is a terminal.
    """
    patterns = as_globs("include", include)
    wants = TagFilter(patterns, None)
    reading: dict[str, Any] = {"where": where, "filesystem": filesystem, "strict": strict, "progress": progress}
    with TrialReader(path, columns=wants, **reading) as reader:
        frame: pd.DataFrame = to_dataframe(metrics_table((found.trial for found in reader if found.trial), wants))
        reader.require_results()
        for pattern in patterns or ():
            if not any(map(TagFilter(pattern, None), frame["metric"])):
                log.warning("No metric matches %r.%s", pattern, metric_suggestion(pattern, reader.files.column_names))
    return frame
