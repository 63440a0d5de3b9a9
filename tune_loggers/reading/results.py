"""Every result under a path."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeVar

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


def read_results(
    path: Paths,
    *,
    all_rows: bool = False,
    include: Globs = None,
    exclude: Globs = None,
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
        step_key: The column to use as ``step``, such as ``"time_total_s"``, instead of the automatic axis.
        wall_time: Add a ``wall_time`` column: when each row was logged, in seconds since 1970.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read. Otherwise it is left out with a warning, and
            ``attrs["unreadable"]`` maps its name to the cause.
    """
    selection = Selection(include, exclude)
    reader = Reader(
        path, all_rows=all_rows, columns=selection.keeps, step_key=step_key, wall_time=wall_time, filesystem=filesystem
    )
    tables, superseded = [], 0
    for trial in reader.trials():
        tables.append(selection.apply(trial))
        superseded += trial.superseded
    selection.check(reader.column_names)
    reader.finish(strict)
    table = concatenate(tables)
    frame: pd.DataFrame = to_dataframe(table.select(sorted(table.column_names, key=is_config)))
    frame.attrs.update(superseded_rows=superseded, unreadable=reader.unreadable)
    return frame


def each_trial(path: Paths, all_rows: bool = False, progress: bool = False) -> Iterator[Trial]:
    """Each trial that has results, one at a time. A bad one costs only itself."""
    reader = Reader(path, all_rows=all_rows)
    yield from reader.trials(progress)
    reader.finish()


class Reader:
    """The trials under a path."""

    def __init__(
        self,
        path: Paths,
        *,
        all_rows: bool = False,
        columns: Callable[[str], bool] | None = None,
        step_key: str | None = None,
        wall_time: bool = False,
        filesystem: Any = None,
    ) -> None:
        self._path, self._all_rows, self._columns = path, all_rows, columns
        self.runs = find_runs(path)
        self.unreadable: dict[str, str] = {}
        self.column_names: set[str] = set()

    def trials(self, progress: bool = False) -> Iterator[Trial]:
        runs = self.runs
        found = superseded = 0
        with ThreadPoolExecutor(_READ_AHEAD) as pool:
            futures = (pool.submit(self._read, run) for run in runs)
            reading = deque(islice(futures, _READ_AHEAD))
            for _ in with_progress(runs, "Reading", progress):
                trial = reading.popleft().result()
                reading.extend(islice(futures, 1))
                if trial is not None:
                    found, superseded = found + 1, superseded + trial.superseded
                    yield trial
        if not found:
            raise ValueError(
                f"No results could be read from the {len(runs)} run(s) found, such as {runs[0].directory}."
            )
        if empty := len(runs) - found - len(self.unreadable):
            log.info("%d of %d runs have no results.", empty, len(runs))
        if superseded:
            log.info("Left out %d row(s) that a restore superseded; --all-rows keeps them.", superseded)

    def refresh(self) -> list[Trial]:
        self.runs, self.unreadable = find_runs(self._path), {}
        return list(filter(None, map(self._read, self.runs)))

    def finish(self, strict: bool = False) -> None:
        if self.unreadable:
            causes = "; ".join(f"{name} ({cause})" for name, cause in self.unreadable.items())
            message = f"Left out {len(self.unreadable)} of {len(self.runs)} runs as unreadable: {causes}."
            if strict:
                raise ValueError(message)
            log.warning("%s", message)

    def _read(self, run: StoredRun) -> Trial | None:
        try:
            trial = read_trial(run, self._all_rows)
        except Exception as error:
            self.unreadable[run.name] = f"{type(error).__name__}: {error}"
            return None
        if trial is None:
            return None
        names, wants = trial.table.column_names, self._columns
        self.column_names.update(names)
        return trial._replace(table=trial.table.select([n for n in names if not (wants and is_metric(n)) or wants(n)]))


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

    def check(self, names: Iterable[str] = ()) -> None:
        """Warn of each ``include`` pattern that matches none of these names, and nothing that was applied."""
        known = {*self._kept, *names}
        for pattern in self._include or ():
            if not any(map(TagFilter(pattern, None), known)):
                log.warning("No column matches %r.%s", pattern, suggestion(pattern, filter(is_metric, known)))
