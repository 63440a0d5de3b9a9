"""`Sweep`, the one object that answers for a sweep. The functions and the commands each make one, and ask it.

Each option is declared here, and described in these docstrings, from which the commands take their help. Whatever
needs numpy, pandas or pyarrow is imported on first use, so that ``--help`` need not wait for those.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from copy import copy
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Literal

from tune_loggers import outputs

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from tune_loggers.analysis.ranking import Ranking
    from tune_loggers.analysis.scores import Metrics, Modes
    from tune_loggers.analysis.seeds import Keys
    from tune_loggers.analysis.where import Where
    from tune_loggers.core.options import Globs
    from tune_loggers.reading.search import Paths
    from tune_loggers.storage.location import StrPath


class Sweep:
    """The trials under a path, and the answers that their files give.

    The files are read at the first question, and only the columns of ``metric``. Later questions use what was read
    then, so make a new `Sweep` to see newer results. Only a question about other columns, such as `results`, `report`
    or `export`, goes back to the files for those.

    Args:
        path: A log file, a trial, an experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to rank by. Further ones are shown beside it. By default, the goal that the sweep recorded.
        mode: ``min`` or ``max``, whichever is better. With one for each metric, the column ``pareto`` marks the rows
            that no other row beats in all of them.
        over: Combine the trials that differ only in this config key, or these keys. By default, seeds are known by
            their names, and exact repeats are combined too. ``none`` gives a row for each trial.
        across: The config keys that name a task, within which configs are ranked. By default, a key such as ``env`` or
            ``dataset``. ``none`` treats those as hyperparameters.
        by: ``sweep`` never combines trials of different sweeps.
        rank_by: A trial's value: ``peak``, the mean of its curve's best stretch; ``best``; ``last``; ``last:N``, the
            mean of the last N values; ``auc``, the mean of the curve over the steps that all trials share; or
            ``reach:VALUE``, the first step with that value.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        where: Keep the trials that meet this condition, or all of these, such as ``lr<0.01`` or ``status=finished``.
        step_key: The column to use as the step, or x axis, instead of the automatic one.
        all_rows: Keep the rows that a restore superseded.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Fail if a trial cannot be read or lacks results, instead of naming it in a warning or a caveat.
        progress: Show a progress bar, if standard error is a terminal.
        mask_secrets: Whether credentials in configs, errors and commands are shown as ``***``.
    """

    def __init__(
        self,
        path: Paths,
        metric: Metrics | None = None,
        mode: Modes | None = None,
        *,
        over: Keys = "auto",
        across: Keys = "auto",
        by: str | None = None,
        rank_by: str = "peak",
        at: float | None = None,
        where: Where = None,
        step_key: str | None = None,
        all_rows: bool = False,
        filesystem: Any = None,
        strict: bool = False,
        progress: bool = False,
        mask_secrets: bool = True,
    ) -> None:
        from tune_loggers.analysis.ranking import Ranking
        from tune_loggers.analysis.seeds import Combining, chosen_keys
        from tune_loggers.analysis.trials import TrialReader

        files = {"step_key": step_key, "all_rows": all_rows, "filesystem": filesystem, "mask_secrets": mask_secrets}
        self._reader = TrialReader(path, metric, mode, rank_by, at, where, strict, progress, files)
        self._ranking = Ranking(self._reader, Combining(chosen_keys(over), chosen_keys(across), by))

    # The answer

    @property
    def verdict(self) -> str:
        """What won, and whether that is real, in a few sentences."""
        return self._ranking.with_goal().verdict.text

    @property
    def clear(self) -> bool:
        """Whether the leader is clearly ahead of all others."""
        return self._ranking.with_goal().verdict.is_clear

    @property
    def contenders(self) -> list[str]:
        """The names of the leader and of the rows that cannot be told from it."""
        return [row.name for row in self._ranking.with_goal().verdict.contenders]

    @property
    def caveats(self) -> list[str]:
        """Reasons to doubt the verdict, such as failed trials. A healthy sweep has none."""
        return [caveat.text for caveat in self._ranking.with_goal().caveats]

    @property
    def best_config(self) -> dict[str, Any] | None:
        """The winner's config, nested as it was given to training, or None. Of a config's seeds, the best one's."""
        return self._ranking.with_goal().best_config

    @property
    def checkpoint(self) -> str | None:
        """The path of the winner's best checkpoint that still exists, or None. With tasks, choose one by `where`."""
        return found.folder.unmasked if (found := self._ranking.with_goal().checkpoint) else None

    def __repr__(self) -> str:
        return outputs.screens.preview_text(self._ranking)

    def _repr_html_(self) -> str:
        return outputs.screens.preview_html(self._ranking)

    # Fewer trials

    def where(self, where: Where) -> Sweep:
        """The trials that meet a condition, as a `Sweep` with a verdict of its own.

        Args:
            where: A condition such as ``lr<0.1``, or a list of conditions that must all hold.
        """
        return self._of(self._ranking.where(where))

    def top(self, count: int) -> Sweep:
        """The first rows of the leaderboard, as a `Sweep`. It keeps this verdict, since the others were rivals too.

        Args:
            count: How many rows to keep. A row of combined seeds keeps all its trials.
        """
        return self._of(self._ranking.with_goal().top(checked_count(count)))

    def _of(self, ranking: Ranking) -> Sweep:
        fewer = copy(self)
        fewer._reader, fewer._ranking = ranking.reader, ranking
        return fewer

    # Tables

    def leaderboard(
        self,
        top: int | None = None,
        *,
        output: StrPath | None = None,
        separator: str | None = None,
        decimal_comma: bool = False,
        force: bool = False,
    ) -> pd.DataFrame:
        """One row for each trial, or each config whose seeds are combined, the best first.

        It has the values, status, checkpoint, flags, and the config that varies. ``attrs`` has the ``verdict``,
        ``clear``, ``contenders``, ``caveats``, ``metric`` and ``mode``, and the ``winner_interval`` or None.

        Args:
            top: Keep only this many rows.
            output: Write the table to this ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file.
            separator: Between the cells of a CSV; ``tab`` for a tab.
            decimal_comma: Write ``0,5`` in a CSV, whose separator then defaults to ``;``.
            force: Replace the output file if it exists.
        """
        target = None if output is None else outputs.destination.Output(output, separator, decimal_comma, force)
        top = None if top is None else checked_count(top)
        return outputs.frames.leaderboard_frame(self._ranking.with_goal(), top, target)

    def trials(self) -> pd.DataFrame:
        """One row for each trial, also for those without a result.

        The columns are ``trial``, ``sweep``, ``status``, ``error``, ``results`` (their count), ``step`` (the last),
        ``updated`` (the time of the last result, in UTC), ``checkpoint`` (the latest that still exists), ``tags``
        (a list), the latest ``config/...``, ``stopped_early``, ``missing_results`` (how many the files lack),
        the ``rank`` in a distributed job, the ``seconds`` that it has run, whether it is ``excluded``, and its
        ``note``. A metric adds its ``last`` value and whether it has ``diverged``, and a mode adds the ``best`` value.
        """
        return outputs.frames.trials_frame(self._reader)

    def results(self, include: Globs = None, exclude: Globs = None, *, wall_time: bool = False) -> pd.DataFrame:
        """One row for each result: ``trial``, ``step``, the metrics, and ``config/...`` columns.

        ``attrs["superseded_rows"]`` counts the rows that were left out because a restore replayed them.
        ``attrs["unreadable"]`` maps the name of each trial that could not be read to the cause.

        Args:
            include: Keep only the columns that match this glob, or one of these. The config columns stay, unless a
                pattern starts with ``config``.
            exclude: Leave out the columns that match this glob, or one of these.
            wall_time: Add a ``wall_time`` column: when each row was logged, in seconds since 1970.
        """
        return outputs.frames.results_frame(self._reader, include, exclude, wall_time)

    def metrics(self, include: Globs = None) -> pd.DataFrame:
        """One row for each ``metric``: its ``type``, how many ``trials`` and ``results`` have it, ``min`` and ``max``.

        Args:
            include: List only the names that match this glob, or one of these.
        """
        return outputs.frames.metrics_frame(self._reader, include)

    def system(self) -> pd.DataFrame:
        """One row for each sample of a trial's process and its children.

        The columns are ``trial``, ``time`` (in UTC), ``memory_bytes``, ``memory_limit_bytes`` and ``cpu_percent`` (100
        for each busy core). If any trial used a GPU, there are also ``gpu_memory_bytes`` and ``gpu_percent``.
        """
        return outputs.frames.system_frame(self._reader)

    def importance(self) -> pd.DataFrame:
        """One row for each config key that varies, the most important first. It needs the ``report`` extra.

        ``importance`` is the share, from 0 to 1, of the differences between the trials' ranks that a random forest
        cannot predict without the ``parameter``. Trust it only where ``evident`` is true. If no parameter matters, any
        is called evident in fewer than 5% of sweeps. ``attrs["verdict"]`` also says which parameter predicts divergence
        or failure, ``attrs["caveats"]`` what was left out, and ``attrs["tested"]`` whether the test could be run.
        """
        return outputs.frames.importance_frame(self._ranking.with_goal())

    def suggest(self) -> pd.DataFrame:
        """One row for each searched ``parameter``: the ``action`` for the next sweep, its range, and the ``reason``.

        The action is ``"widen"``, ``"narrow"`` or ``"keep"``. The range is ``low``, ``high`` and ``log``, or
        ``values``. ``attrs["param_space"]`` is Python source for the whole space, which needs ``from ray import tune``.
        ``attrs`` also has the ``verdict`` and ``caveats``.
        """
        return outputs.frames.advice_frame(self._ranking.with_goal())

    def reruns(self, top: int = 3, seeds: int = 3, seed_key: str | None = None) -> list[dict[str, Any]]:
        """The configs to run to confirm the winner: each of the best, with each of some seeds that no trial has used.

        They are nested, and hold what the logs hold: a class is its name, and a credential is masked. Under Tune,
        `ConfirmSearch` takes those from your ``param_space``, and adds seeds until the winner is known.

        Args:
            top: How many of the best configs to rerun.
            seeds: How many fresh seeds each gets.
            seed_key: The config key that training takes its seed from. By default, it is known by its name.
        """
        from tune_loggers.analysis.reruns import Reruns

        return Reruns(self._ranking.with_goal(), checked_count(top), seed_key).configs(checked_count(seeds, "seeds"))

    def lineage(
        self, trial: str | None = None, *, include: Globs = None, output: StrPath | None = None, force: bool = False
    ) -> pd.DataFrame:
        """The results that really led to a trial's weights, oldest first, with the columns of `results`.

        Under PBT they come from each trial whose checkpoint was handed down, and the column ``trial`` says which. So
        their ``config/...`` is the schedule that the weights were trained with.

        Args:
            trial: The trial's name in any table, its id, or a part of its name that no other has. By default the
                winner, and under PBT up to its `checkpoint`.
            include: Keep only the columns that match this glob, or one of these.
            output: Write every result to this ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file.
            force: Replace the output file if it exists.
        """
        target = None if output is None else outputs.destination.Output(output, None, False, force)
        return outputs.frames.lineage_frame(self._ranking, trial, include, target)

    def describe(self, trial: str | None = None) -> dict[str, Any]:
        """All that the files know of one trial, as plain data. What they do not know is None.

        The keys are ``trial``, ``status``, ``error`` (whole), ``output`` (the end of what a failed trial printed, under
        Tune's ``log_to_file``), ``results``, ``step``, ``config``, ``metric``, ``mode``, ``best``, ``search_space``,
        ``restarts``, ``checkpoints`` (those that exist), ``seconds``, ``system`` (its samples), ``notes``, ``tags``,
        ``excluded``, ``origin`` and ``earlier_origins`` (where it was restored with other code).

        An origin has ``command``, ``directory``, ``commit``, ``branch``, ``diff``, ``python``, ``packages`` and
        ``host``. Where something is missing, ``no_commit`` and ``no_diff`` say why, and ``left_out`` says why the diff
        lacks a file.

        Args:
            trial: The trial's name in any table, its id, or a part of its name that no other has. By default, the
                winner.
        """
        return outputs.describe.description_of(outputs.describe.trial_to_show(self._ranking, trial), self._reader)

    # Files and pictures

    def table(
        self,
        output: StrPath | None = None,
        *,
        rows: Keys,
        columns: Keys = None,
        best_of: Keys = None,
        aggregate: bool = False,
        force: bool = False,
    ) -> pd.DataFrame:
        """A table for a paper, such as environments by algorithms. The result has one row for each of its cells.

        The columns are the ``config/...`` keys; the seeds' ``mean``, ``std``, ``ci_low``, ``ci_high`` and ``count``;
        ``bold``, for the best of a row and all that cannot be told from it; and how many seeds ``failed`` and
        ``diverged``. ``attrs`` has the ``caption``, the ``caveats``, and the table's text as ``grid``. It is an error
        if a config key varies within a cell, and is not combined over.

        With two metrics, the first selects each run's step, and the cells have the second at that step. If the sweep
        recorded a goal and ``metric`` is another one, the goal selects. So a test score is never picked by itself.

        Args:
            output: Write the table to this ``.tex``, ``.md`` or ``.xlsx`` file, or its cells to a ``.csv``.
            rows: Give each value of this config key, or of ``sweep``, a row. There may be several keys.
            columns: Give each value of this config key a column. Without it, the rows are compared with each other.
            best_of: In each cell, use the value of this config key, or of these, that is best by the selecting metric.
            aggregate: Add a row ``IQM``: the interquartile mean of the seeds' ranks, with its interval.
            force: Replace the output file if it exists.
        """
        return outputs.table.paper_table(self._ranking, rows, columns, best_of, aggregate, output, force)

    def plot(
        self,
        output: StrPath | None = None,
        *,
        band: Literal["std", "ci", "iqr", "none"] = "std",
        facet: str | None = None,
        overlay: bool = False,
        smooth: float = 0,
        log_x: bool = False,
        log_y: bool = False,
        size: tuple[float, float] | None = None,
        title: str | None = None,
        x_label: str | None = None,
        y_label: str | None = None,
        labels: Mapping[str, str] | None = None,
        force: bool = False,
    ) -> Figure:
        """A panel for each metric, with a line for each row of the leaderboard. It needs the ``plot`` extra.

        Of more than ten lines, the best ten are coloured and labelled. Without a mode, those that end highest and
        lowest are.

        Args:
            output: Save the figure to this ``.png``, ``.svg`` or ``.pdf`` file.
            band: Around a mean of seeds: ``std``, one standard deviation; ``ci``, its 95% interval; or ``none``.
                ``iqr`` draws the median and its quartiles instead.
            facet: Give each value of this config key, or each ``sweep``, a panel of its own.
            overlay: Draw the metrics in one panel.
            smooth: The weight of an exponential moving average, from 0 to below 1, as in TensorBoard.
            log_x: Give the x axis a log scale.
            log_y: Give the y axes a log scale.
            size: The figure's width and height, in inches.
            title: A line above the figure.
            x_label: The x axis's label.
            y_label: The y axes' label.
            labels: Old text to new: of a legend's entry, a part of one such as ``algo=ppo``, a panel or a metric.
            force: Replace the output file if it exists.
        """
        if not find_spec("matplotlib"):
            raise ImportError("Plotting needs matplotlib: install the 'plot' extra, or matplotlib itself.")
        appearance = outputs.plot.Appearance(band, overlay, smooth, log_x, log_y, size, title, x_label, y_label, labels)
        target = None if output is None else outputs.destination.OutputFile(output, (".png", ".svg", ".pdf"), force)
        return outputs.plot.plot(self._ranking, facet, appearance, target)

    def report(
        self, output: StrPath | None = None, *, include: Globs = None, title: str | None = None, force: bool = False
    ) -> outputs.report.Report:
        """One HTML page, which needs no server or network: what won, curves, hyperparameters, pictures and failures.

        It needs the ``report`` extra. The result has the page as ``html`` and its file as ``path``, and shows inline in
        a notebook.

        Args:
            output: Write the page to this ``.html`` file.
            include: Also embed the curves of the metrics that match this glob, or one of these.
            title: The page's heading. By default, the sweep's name.
            force: Replace the output file if it exists.
        """
        return outputs.report.make_report(self._ranking, include, title, output, force)

    def export(
        self,
        output: StrPath | None = None,
        *,
        include: Globs = None,
        exclude: Globs = None,
        varying_config: bool = False,
        wall_time: bool = False,
        separator: str | None = None,
        decimal_comma: bool = False,
        force: bool = False,
    ) -> None:
        """Write the table of `results` to a file, holding only a few trials in memory at a time.

        If ``over`` names keys, a row has the mean, standard deviation and count of the trials that logged at exactly
        its step. A workbook also gets the leaderboard, a chart of the metric, and the verdict.

        Args:
            output: A ``.csv``, ``.tsv``, ``.xlsx`` or ``.parquet`` file. Without it, CSV goes to standard output.
            include: Keep only the columns that match this glob, or one of these.
            exclude: Leave out the columns that match this glob, or one of these.
            varying_config: Keep only the config columns that are not the same in every row.
            wall_time: Add a ``wall_time`` column: when each row was logged, in seconds since 1970. In a workbook
                it is a date.
            separator: Between the cells of a CSV; ``tab`` for a tab.
            decimal_comma: Write ``0,5`` in a CSV, whose separator then defaults to ``;``.
            force: Replace the output file if it exists.
        """
        target = outputs.destination.Output(output, separator, decimal_comma, force)
        outputs.export.export(self._ranking, target, include, exclude, wall_time, varying_config)

    # For the functions and the commands that no public method stands for

    def _list_sweeps(self) -> pd.DataFrame:
        return outputs.frames.sweeps_frame(self._reader)

    def _add_note(self, text: str, tags: Iterable[str], exclude: bool | None) -> None:
        from tune_loggers.reading.notes import write_note

        write_note(self._reader.trial_or_sweep(), text, tags, exclude)

    def _compare_with(self, other: Sweep) -> pd.DataFrame:
        return outputs.describe.differences_frame(self._ranking, other._ranking)

    def _status(self, stalled: float | None) -> outputs.status.StatusView:
        return outputs.status.StatusView(self._reader, stalled)

    def _summary(self, top: int | None, width: int, names_metric: bool) -> tuple[list[str], ...]:
        return outputs.screens.summary_of(self._ranking.with_goal(), top, width, names_metric)

    def _schedule(self, trial: str | None, width: int) -> tuple[dict[str, Any], list[str]]:
        """The stages of `lineage`, as plain data and as lines for a terminal."""
        return outputs.screens.schedule_of(self._ranking, trial, width)

    def _show(self, trial: str | None, width: int) -> tuple[dict[str, Any], list[str]]:
        """What `describe` gives, and that as lines for a terminal."""
        return outputs.screens.description_with_lines(self._ranking, trial, width)

    def _diff_of_code(self, trial: str | None) -> bytes:
        return outputs.describe.latest_diff(outputs.describe.trial_to_show(self._ranking, trial, any_will_do=True))


def checked_count(count: int, name: str = "top", least: int = 1) -> int:
    if type(count) is not int or count < least:
        raise ValueError(f"{name!r} must be a whole number above {least - 1}, not {count!r}.")
    return count


def split_options(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the keyword arguments that `Sweep` takes, and the others, which are for one of its methods."""
    own = {name: value for name, value in arguments.items() if name in inspect.signature(Sweep).parameters}
    return own, {name: value for name, value in arguments.items() if name not in own}
