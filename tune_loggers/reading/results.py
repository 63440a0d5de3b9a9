"""Every result under a path."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, concatenate, is_config, is_metric, to_dataframe
from tune_loggers.core.options import Globs, TagFilter, as_globs, suggestion
from tune_loggers.core.problems import log
from tune_loggers.reading.runs import Paths, StoredRun, find_runs
from tune_loggers.reading.trial import Trial, read_trial

if TYPE_CHECKING:
    import pandas as pd

_Item = TypeVar("_Item")

_READ_AHEAD = 3


def read_results(path: Paths, *, all_rows: bool = False, include: Globs = None, exclude: Globs = None) -> pd.DataFrame:
    """One row per result: ``trial``, ``step``, the metrics, and ``config/...`` columns.

    ``path`` is a trial, an experiment or any tree of them, local or a ``pyarrow.fs`` URI, or a list
    of those. Rows that a restore replayed are left out unless ``all_rows`` is set; their number is
    in ``attrs["superseded_rows"]``. ``include`` and ``exclude`` are globs on column names. The config
    columns stay unless an ``include`` pattern starts with ``config``, or they are excluded.
    """
    selection = Selection(include, exclude)
    trials = [trial._replace(table=selection.apply(trial)) for trial in each_trial(path, all_rows)]
    selection.check()
    table = concatenate([trial.table for trial in trials])
    frame: pd.DataFrame = to_dataframe(table.select(sorted(table.column_names, key=is_config)))
    frame.attrs["superseded_rows"] = sum(trial.superseded for trial in trials)
    return frame


def each_trial(path: Paths, all_rows: bool = False, progress: bool = False) -> Iterator[Trial]:
    """Each trial that has results, one at a time. A bad one costs only itself."""
    runs = find_runs(path)
    found = superseded = 0
    # A few threads read ahead: both waiting for storage and Arrow's parsers release the interpreter.
    with ThreadPoolExecutor(_READ_AHEAD) as pool:
        futures = (pool.submit(_read_or_warn, run, all_rows) for run in runs)
        reading = deque(islice(futures, _READ_AHEAD))
        for _ in with_progress(runs, "Reading", progress):
            trial = reading.popleft().result()
            reading.extend(islice(futures, 1))
            if trial is not None:
                found, superseded = found + 1, superseded + trial.superseded
                yield trial
    if not found:
        raise ValueError(f"No results could be read from the {len(runs)} run(s) found, such as {runs[0].directory}.")
    if found < len(runs):
        log.info("%d of %d runs have no results.", len(runs) - found, len(runs))
    if superseded:
        log.info("Left out %d row(s) that a restore superseded; --all-rows keeps them.", superseded)


def _read_or_warn(run: StoredRun, all_rows: bool) -> Trial | None:
    try:
        return read_trial(run, all_rows)
    except Exception as error:
        log.warning("%s cannot be read: %s: %s", run.directory, type(error).__name__, error)
        return None


def with_progress(items: Sequence[_Item], description: str, show: bool) -> Iterable[_Item]:
    """The items, with a progress bar if standard error is a terminal."""
    if not (show and sys.stderr.isatty()):
        yield from items
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        yield from bar.track(items, description=description)


class Selection:
    """The columns that ``include`` and ``exclude`` keep."""

    def __init__(self, include: Globs, exclude: Globs) -> None:
        self._include = patterns = as_globs("include", include)
        if patterns is not None and not any(pattern.startswith("config") for pattern in patterns):
            patterns += ("config/*",)
        self._wants = TagFilter(patterns, exclude)
        self._kept: dict[str, bool] = {TRIAL: True, STEP: True}

    def keeps(self, name: str) -> bool:
        if name not in self._kept:
            self._kept[name] = self._wants(name)
        return self._kept[name]

    def includes_by_name(self, name: str) -> bool:
        return name in (self._include or ())

    def apply(self, trial: Trial) -> pa.Table:
        return trial.table.select([index for index, name in enumerate(trial.table.column_names) if self.keeps(name)])

    def check(self) -> None:
        """Warn of each ``include`` pattern that matched nothing in all that was applied."""
        for pattern in self._include or ():
            if not any(map(TagFilter(pattern, None), self._kept)):
                log.warning("No column matches %r.%s", pattern, suggestion(pattern, filter(is_metric, self._kept)))
