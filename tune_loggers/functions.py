"""A function for each question. Each makes a `Sweep` and asks it once, so it reads the files at every call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from tune_loggers.sweep import Sweep, split_options

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from tune_loggers.analysis.scores import Metrics, Modes
    from tune_loggers.core.options import Globs
    from tune_loggers.outputs.report import Report
    from tune_loggers.reading.search import Paths
    from tune_loggers.storage.location import StrPath

_Answer = TypeVar("_Answer")


def _ask(method: Callable[..., _Answer], path: Paths, **arguments: Any) -> _Answer:
    options, others = split_options(arguments)
    return method(Sweep(path, **options), **others)


def read_results(path: Paths, **options: Any) -> DataFrame:
    """`Sweep.results` in one call."""
    return _ask(Sweep.results, path, **options)


def read_trials(path: Paths, **options: Any) -> DataFrame:
    """`Sweep.trials` in one call."""
    return _ask(Sweep.trials, path, **options)


def list_metrics(path: Paths, include: Globs = None, **options: Any) -> DataFrame:
    """`Sweep.metrics` in one call."""
    return _ask(Sweep.metrics, path, include=include, **options)


def summarize_results(
    path: Paths, metric: Metrics | None = None, mode: Modes | None = None, output: StrPath | None = None, **options: Any
) -> DataFrame:
    """`Sweep.leaderboard` in one call."""
    return _ask(Sweep.leaderboard, path, metric=metric, mode=mode, output=output, **options)


def parameter_importance(
    path: Paths, metric: str | None = None, mode: Modes | None = None, **options: Any
) -> DataFrame:
    """`Sweep.importance` in one call."""
    return _ask(Sweep.importance, path, metric=metric, mode=mode, **options)


def suggest_space(path: Paths, metric: str | None = None, mode: Modes | None = None, **options: Any) -> DataFrame:
    """`Sweep.suggest` in one call."""
    return _ask(Sweep.suggest, path, metric=metric, mode=mode, **options)


def read_lineage(path: Paths, trial: str | None = None, **options: Any) -> DataFrame:
    """`Sweep.lineage` in one call."""
    return _ask(Sweep.lineage, path, trial=trial, **options)


def describe_trial(path: Paths, trial: str | None = None, **options: Any) -> dict[str, Any]:
    """`Sweep.describe` in one call."""
    return _ask(Sweep.describe, path, trial=trial, **options)


def tabulate_results(
    path: Paths, metric: str | None = None, mode: Modes | None = None, output: StrPath | None = None, **options: Any
) -> DataFrame:
    """`Sweep.table` in one call."""
    return _ask(Sweep.table, path, metric=metric, mode=mode, output=output, **options)


def plot_results(path: Paths, metric: Metrics | None = None, output: StrPath | None = None, **options: Any) -> Figure:
    """`Sweep.plot` in one call."""
    return _ask(Sweep.plot, path, metric=metric, output=output, **options)


def report_results(
    path: Paths, metric: Metrics | None = None, mode: Modes | None = None, output: StrPath | None = None, **options: Any
) -> Report:
    """`Sweep.report` in one call."""
    return _ask(Sweep.report, path, metric=metric, mode=mode, output=output, **options)


def export_results(path: Paths, output: StrPath | None = None, **options: Any) -> None:
    """`Sweep.export` in one call."""
    _ask(Sweep.export, path, output=output, **options)


def list_sweeps(path: Paths, **options: Any) -> DataFrame:
    """One row for each directory of trials below ``path``, the newest first.

    The columns are ``sweep``; ``started`` and ``updated``, in UTC; the counts of ``trials``, ``running`` and
    ``failed``; the recorded ``metric`` and ``mode``; the ``best`` value of any trial that has not failed; the
    latest ``commit``; the ``bytes`` of all its files, checkpoints too; and its ``note``.
    """
    return _ask(Sweep._list_sweeps, path, **options)


def compare_trials(a: Paths, b: Paths, **options: Any) -> DataFrame:
    """One row for each difference between two trials or sweeps: its ``key``, and the values ``a`` and ``b``.

    A key is such as ``config/lr``, ``search_space/lr``, ``origin/commit``, ``origin/packages/torch`` or
    ``result/best``. A sweep's config and result are its winner's. Without a goal there is no winner, so a config key
    has the values of all trials, and ``attrs["caveats"]`` says that the result was not compared.

    ``attrs["verdict"]`` says whether the second is better, and ``attrs["clear"]`` whether either is clearly so.
    """
    return Sweep(a, **options)._compare_with(Sweep(b, **options))


def add_note(
    path: StrPath, text: str, *, tags: Iterable[str] = (), exclude: bool | None = None, filesystem: Any = None
) -> None:
    """Add a note to a trial or a sweep, in a new file beside its logs. A sweep's note holds for all its trials.

    Args:
        path: The directory of a trial or a sweep, local or a URI.
        text: The note. With ``exclude``, it is the reason, which the answers give as a caveat.
        tags: Labels, which ``where="tag=..."`` finds.
        exclude: True leaves the trials out of all rankings, tables and plots. False takes them in again.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
    """
    Sweep(path, filesystem=filesystem)._add_note(text, tags, exclude)
