"""How a sweep is going, as lines for a terminal."""

from __future__ import annotations

import itertools
import sys
import time
from contextlib import suppress

import click
import numpy as np

from tune_loggers import outputs
from tune_loggers.analysis.names import short_names, totals
from tune_loggers.analysis.seeds import varying_keys
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.problems import log
from tune_loggers.core.text import SECONDS, counted, duration, escape_controls, figure, listed, terminal_width
from tune_loggers.outputs.screens import config_layouts, first_that_fits
from tune_loggers.outputs.terminal import (
    Alarm,
    Column,
    as_json,
    flag_columns,
    paragraphs,
    sparkline,
    table_lines,
)
from tune_loggers.reading.statuses import STATUSES, TrialInfo

_FLAGS = ("stopped_early", "missing_results", "excluded")
_MAX_PARAMETERS = 10


class StatusView:
    """The table of ``status``. A refresh works only on the trials that have changed."""

    def __init__(self, reader: TrialReader, stalled: float | None = None) -> None:
        """``stalled`` is how many seconds a running trial may be silent, or None to go by its pace."""
        self._stalled = stalled
        self._reader = reader
        self._sparklines: dict[TrialInfo, str] = {}

    def snapshot(self, width: int) -> list[str]:
        """The lines to show once, without `watch`."""
        self.refresh()
        self._reader.check_metrics()
        return self.lines(width)

    def refresh(self) -> None:
        self._reader.refresh()
        self._sparklines = {info: line for info, line in self._sparklines.items() if info in self._reader.scores}

    def alarms(self) -> list[str]:
        """A sentence for each kind of trouble that some trial has."""
        trials, names = [one for one in self._reader.trials if not one.excluded], short_names(self._reader.trials)
        troubles = {
            "failed": [trial for trial in trials if trial.status == "failed"],
            "diverged": [trial for trial in self._diverged() if not trial.excluded],
            "stalled": [trial for trial in trials if trial.is_stalled(self._stalled)],
        }
        named = {what: [names[trial.name] for trial in own] for what, own in troubles.items() if own}
        return [f"{counted(len(own), 'trial')} {what}: {listed(own)}." for what, own in named.items()]

    def _diverged(self) -> list[TrialInfo]:
        """The trials that have diverged. If the trials' goals differ, each is judged by its own metric."""
        reader = self._reader
        if reader.criterion:
            return [trial for trial, score in reader.scores.items() if score.diverged and trial.is_sound]
        if not reader.goals:
            log.warning("No goal is recorded, so divergence was not checked; give --metric.")
            return []
        return [trial for trial, score in reader.scores_by_own_goals().items() if score.diverged]

    def as_json(self) -> str:
        """The table of `Sweep.trials`, with whether each trial has stalled."""
        frame = outputs.frames.trials_frame(self._reader)
        frame["stalled"] = frame["trial"].isin([t.name for t in self._reader.trials if t.is_stalled(self._stalled)])
        is_filtered_out = self._reader.unfiltered and not self._reader.trials
        verdict = self._reader.filter.none_left() if is_filtered_out else f"{totals(self._reader.trials)}."
        frame.attrs.update(verdict=verdict, caveats=self.alarms())
        return as_json(frame)

    def lines(self, width: int, height: int | None = None) -> list[str]:
        """The totals and the table. If ``height`` leaves no room for all trials, running and failed ones come first."""
        trials = sorted(self._reader.trials, key=lambda trial: trial.name)
        if self._reader.unfiltered and not trials:
            return paragraphs([self._reader.filter.none_left()], width)
        lines, names = paragraphs([self._totals()], width), short_names(trials)
        shown = trials
        if height is not None and len(trials) > (room := max(height - len(lines) - 2, 1)):
            shown = sorted(trials, key=self._urgency)[: max(room - 1, 1)]
        now = time.time()
        columns = [
            Column("trial", [names[trial.name] for trial in shown]),
            *flag_columns({"rank": [trial.rank for trial in shown]}),
            Column("status", [trial.status for trial in shown]),
            Column("results", [trial.results for trial in shown]),
            Column("step", [trial.step for trial in shown]),
            *flag_columns({"duration": [None if (ran := one.seconds) is None else duration(ran) for one in shown]}),
            Column("updated", [trial.updated and _ago(now - trial.updated) for trial in shown]),
            *self._metric_columns(shown),
            *flag_columns({"stalled": [trial.is_stalled(self._stalled) for trial in shown]}),
            *flag_columns({name: [getattr(trial, name) for trial in shown] for name in _FLAGS}),
        ]
        keys = _searched_keys([trial for trial in trials if not trial.is_further_rank])
        _, beside, folding = config_layouts([trial.config for trial in shown], keys)
        columns = first_that_fits([columns + beside, columns + folding], width)
        lines += table_lines(columns, width, fold=height is None, errors=[trial.error for trial in shown])
        if len(shown) < len(trials):
            lines.append(f"... and {len(trials) - len(shown):,} more; --where chooses which to show")
        return lines

    def watch(self, every: float) -> None:
        """Show it, and refresh it after each ``every`` seconds, until Ctrl-C."""
        from rich.live import Live
        from rich.text import Text

        self._wait_for_a_trial(every)
        trouble: list[str] = []
        live = Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False)
        with suppress(KeyboardInterrupt), live:
            while True:
                try:
                    self._reader.check_metrics()
                except ValueError as error:  # The metric may come later, as an evaluation's does.
                    trouble.append(escape_controls(str(error)))
                if sys.stdout.isatty():
                    lines = trouble + self.lines(live.console.width, live.console.height - len(trouble))
                    live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)
                else:
                    click.echo("\n".join([*trouble, *self.lines(terminal_width()), ""]))
                time.sleep(every)
                trouble = []
                try:
                    self.refresh()
                except OSError as error:  # Storage that is away for a moment should not end hours of watching.
                    trouble.append(escape_controls(f"This is out of date: {error}"))

    def _wait_for_a_trial(self, every: float) -> None:
        """Retry until the path has a trial. People start watching before Ray has made the sweep's directory."""
        for attempt in itertools.count():
            try:
                return self.refresh()
            except FileNotFoundError as error:
                if not attempt:
                    click.echo(escape_controls(f"{error} Waiting for a trial; Ctrl-C ends this."), err=True)
            time.sleep(every)

    def _totals(self) -> str:
        reader = self._reader
        marks = {trial: "stalled" for trial in reader.trials if trial.is_stalled(self._stalled)}
        marks |= {trial: "diverged" for trial, score in reader.scores.items() if score.diverged and trial.is_sound}
        metric = f". Metric: {escape_controls(reader.criterion.metric)}" if reader.criterion else ""
        return totals([trial for trial in reader.trials if not trial.is_further_rank], marks) + metric

    def _urgency(self, trial: TrialInfo) -> tuple[bool, int]:
        is_fine = trial.status != "failed" and not (self._reader.criterion and self._reader.scores[trial].diverged)
        return trial.status != "running" and is_fine, (*STATUSES, trial.status).index(trial.status)

    def _metric_columns(self, trials: list[TrialInfo]) -> list[Column]:
        if self._reader.criterion is None:
            return []
        scores = [self._reader.scores[trial] for trial in trials]
        curves = [score.curves[self._reader.criterion.metric].values for score in scores]
        latest = [Alarm(f"{figure(s.last)}!".replace("nan", "NaN")) if s.diverged else s.last for s in scores]
        if self._reader.criterion.mode:
            best = [Column("best", [score.best for score in scores])]
        else:
            ends = {"min": np.fmin, "max": np.fmax}
            best = [Column(end, [float(of.reduce(v)) if v.size else None for v in curves]) for end, of in ends.items()]
        for trial, values in zip(trials, curves, strict=True):
            if trial not in self._sparklines:
                self._sparklines[trial] = sparkline(values)
        return [Column("latest", latest), *best, Column("trend", [self._sparklines[trial] for trial in trials])]


def _searched_keys(trials: list[TrialInfo]) -> list[str]:
    """The config keys to show: those of the recorded search space, and then any others that vary."""
    recorded = [CONFIG_PREFIX + key for key in trials[0].record.search_space] if trials else []
    varying = varying_keys([trial.first_config for trial in trials if trial.first_config])
    known = [key for key in recorded if key in trials[0].config]
    return list(dict.fromkeys([*known, *varying]))[:_MAX_PARAMETERS]


def _ago(seconds: float) -> str:
    unit = next((unit for unit, size in SECONDS.items() if seconds >= 2 * size), "s")
    return f"{max(seconds, 0) // SECONDS[unit]:.0f}{unit} ago"
