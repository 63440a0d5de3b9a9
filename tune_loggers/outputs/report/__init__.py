"""A sweep as one HTML file. Python works out every figure; the page's scripts only show them."""

from __future__ import annotations

import html
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tune_loggers.analysis.scores import Metrics, Modes
from tune_loggers.analysis.seeds import Over
from tune_loggers.analysis.where import Where
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.outputs.destination import OutputFile
from tune_loggers.outputs.report.curves import read_with_curves
from tune_loggers.outputs.report.page import render, require_extra
from tune_loggers.reading.search import Paths
from tune_loggers.storage.paths import StrPath


class Report:
    """What `report_results` returns. A notebook shows it inline."""

    def __init__(self, page: str, path: str | None) -> None:
        self.html = page
        self.path = path

    def __repr__(self) -> str:
        return f"<Report at {self.path}>" if self.path else "<Report>"

    def _repr_html_(self) -> str:
        # In a frame of its own, so that the notebook's styles and scripts and the report's leave each other alone.
        return (
            f'<iframe title="Sweep report" sandbox="allow-scripts allow-downloads" srcdoc="{html.escape(self.html)}" '
            'style="width: 100%; height: 800px; border: 0"></iframe>'
        )


def report_results(
    path: Paths,
    metric: Metrics | None = None,
    mode: Modes | None = None,
    output: StrPath | None = None,
    *,
    over: Over = None,
    by: str | None = None,
    rank_by: str = "best",
    at: float | None = None,
    include: Globs = None,
    title: str | None = None,
    where: Where = None,
    step_key: str | None = None,
    force: bool = False,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> Report:
    """One HTML page, which needs no server or network: what won, curves, hyperparameters, pictures and failures.

    It needs the ``report`` extra. The result has the page as ``html`` and its file as ``path``, and shows inline in
    a notebook.

    Args:
        path: A trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to rank by, or a list of it and others to show beside it. By default, the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        output: The ``.html`` file to write, or None for none.
        over: Combine the trials that differ only in this config key, or these keys.
        by: ``"sweep"`` never combines trials of different sweeps.
        rank_by: What to rank by, as in `summarize_results`.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        include: Globs on further metrics whose curves to embed, beyond the few that are chosen by default.
        title: The page's heading. By default, the sweep's name.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        step_key: The column to use as the x axis, instead of the automatic one.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of saying so on the page.
        progress: Show a progress bar, if standard error is a terminal.
    """
    require_extra()
    target = None if output is None else OutputFile(output, (".html", ".htm"), force)
    with _warnings() as warnings:
        reading = {"step_key": step_key, "filesystem": filesystem, "strict": strict, "progress": progress}
        ranking = {"over": over, "by": by, "rank_by": rank_by, "at": at, "where": where}
        sweep, curves = read_with_curves(path, metric, mode, include, **ranking, **reading)
        page = render(sweep, curves, title, warnings)
    if target is not None:
        with target.writing() as temporary, open(temporary, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
    return Report(page, target.path if target else None)


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Those logged meanwhile. Whoever is sent the report does not see the terminal that it was made in."""
    seen: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            seen.append(record.getMessage())
        return True

    log.addFilter(note)  # Not a handler: with one, Python would stop printing the warnings by default.
    try:
        yield seen
    finally:
        log.removeFilter(note)
