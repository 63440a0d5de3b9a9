"""A paper's table: a sweep's configs as cells of rows by columns, each with the mean of its seeds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.judge import seed_fates, seeds_run
from tune_loggers.analysis.leaderboard import Candidate, counted_members
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Criterion, Curve, TrialScore
from tune_loggers.analysis.seeds import Keys, as_keys, distinct_values, identities, varying_keys
from tune_loggers.analysis.statistics import LEVEL, MIN_SEEDS, compare_across_tasks, t_quantile
from tune_loggers.analysis.verdict import Verdict
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL, as_float
from tune_loggers.core.text import counted, figure, listed, with_precision
from tune_loggers.reading.configs import FlatConfig

AGGREGATE = "IQM"
_RESAMPLES = 2000
_FIGURES = ("mean", "std", "ci_low", "ci_high")


@dataclass
class Cell:
    #: The values of the row's keys, and then of the column's.
    keys: dict[str, Any]
    #: ``mean``, ``std``, ``ci_low``, ``ci_high``, ``count``, ``failed`` and ``diverged``.
    figures: dict[str, Any]
    #: The figures as people read them, or None for an empty cell.
    text: str | None
    #: Which seeds it has lost, such as "1 failed".
    lost: str = ""
    is_bold: bool = False
    #: The values of the ``best_of`` keys that were chosen for it.
    setting: FlatConfig = field(default_factory=dict)


class Table:
    """The cells, labels and caption of a table. ``cells`` has a list for each row, with the aggregate's last.

    One metric *selects* each run's step and each cell's setting. The cells may *report* another, such as a test score.
    """

    def __init__(
        self, ranking: Ranking, rows: Keys, columns: Keys = None, best_of: Keys = None, aggregate: bool = False
    ) -> None:
        ranking, reported = _selecting_and_reported(ranking)
        # A cell is a mean of seeds on one task. A key that would be guessed to be a seed may be laid out instead.
        laid_out = {CONFIG_PREFIX + key.removeprefix(CONFIG_PREFIX) for key in as_keys(rows) + as_keys(columns)}
        over = ranking.combining.over
        if over is None:
            over = [key for key in ranking.grouping.keys if key not in (*laid_out, *ranking.grouping.task_keys)]
        self._selecting = selecting = ranking.regrouped(over=over or [TRIAL], across=())
        is_one_metric = reported == selecting.criterion.metric
        self._ranking = ranking = selecting if is_one_metric else _reporting(selecting, reported)
        self.goal = ranking.goal
        self.row_keys, self.column_keys = selecting.config_keys(rows, "rows"), selecting.config_keys(columns, "columns")
        self._best_of = selecting.config_keys(best_of, "best_of")
        if not self.row_keys or set(self.row_keys) & set(self.column_keys):
            raise ValueError("'rows' must name a config key, and one that 'columns' does not.")
        settings = self._settings_by_place()
        # The best of several settings has had as many chances to be ahead by luck.
        self._chances = max(map(len, settings.values()))
        configs = list(map(selecting.values_of, selecting.board.rows))
        row_values, column_values = distinct_values(configs, self.row_keys), distinct_values(configs, self.column_keys)
        chosen = [[next(iter(settings[row, column]), None) for column in column_values] for row in row_values]
        by_trial = {member.trial: row for row in ranking.board.rows for member in row.members}
        grid = [[one and by_trial[one.members[0].trial] for one in own] for own in chosen]
        verdicts = self._verdicts(ranking, grid) if ranking.criterion.mode else []
        bold = {contender for verdict in verdicts for contender in verdict.contenders}
        headers = list(column_values.values())
        self.cells = [
            [self._cell(row | column, one, one in bold) for column, one in zip(headers, own, strict=True)]
            for row, own in zip(row_values.values(), grid, strict=True)
        ]
        self.row_labels = [", ".join(map(figure, row.values())) for row in row_values.values()]
        self.column_labels = [", ".join(map(figure, one.values())) or ranking.criterion.metric for one in headers]
        self.corner = ", ".join(key.removeprefix(CONFIG_PREFIX) for key in self.row_keys)
        self.caption = self._caption([one for own in grid for one in own if one and one.is_ranked])
        #: What to doubt, besides what the cells say themselves.
        self.caveats = [caveat.text for caveat in selecting.caveats_of_the_trials]
        if ranking is not selecting:  # Whether the budgets differ shows only in the curves that select.
            self.caveats += _caveats_of_reporting(selecting, ranking)
            verdicts = self._verdicts(selecting, chosen)
        self.caveats += [f"Against {one.contenders[0].name}, {one.budget_text()}." for one in verdicts if one.unfair]
        self.has_aggregate = aggregate
        if aggregate:
            self._add_aggregate(grid, headers)

    def _verdicts(self, ranking: Ranking, grid: Sequence[Sequence[Candidate | None]]) -> list[Verdict]:
        """A verdict among the cells of each row, which decides what is bold. Without columns, one among the rows."""
        compared = grid if self.column_keys else [[row[0] for row in grid]]
        ranked = ([row for row in ranking.board.rows if row in some and row.is_ranked] for some in compared)
        return [ranking.verdict_among(rivals, self._comparisons(len(rivals))) for rivals in ranked if rivals]

    def _comparisons(self, cells: int) -> int:
        return max(cells * (cells - 1) // 2, 1) * self._chances

    def _settings_by_place(self) -> dict[tuple[Any, Any], list[Candidate]]:
        """The leaderboard's rows in each cell, the best first. A cell is known by its row's and its column's values."""
        found: dict[Any, list[Candidate]] = defaultdict(list)
        for row in self._selecting.board.rows:
            values = self._selecting.values_of(row)
            found[identities(values, self.row_keys), identities(values, self.column_keys)].append(row)
        varying = [varying_keys(list(map(self._selecting.values_of, rows))) for rows in found.values()]
        if crowded := [own for keys in varying if (own := [key for key in keys if key not in self._best_of])]:
            names = list(dict.fromkeys(key.removeprefix(CONFIG_PREFIX) for keys in crowded for key in keys))
            raise ValueError(
                f"{listed(names)} {'varies' if len(names) == 1 else 'vary'} within {counted(len(crowded), 'cell')}. "
                f"Choose with --where {names[0]}=..., add it to --rows or --columns, take each cell's best with "
                f"--best-of {names[0]}, or average with --over {names[0]}."
            )
        if any(len(rows) > 1 and not keys for rows, keys in zip(found.values(), varying, strict=True)):
            raise ValueError("A cell has several sub-runs of one trial. Choose one with --where trial=...")
        return found

    def _cell(self, keys: FlatConfig, row: Candidate | None, is_bold: bool) -> Cell:
        figures: dict[str, Any] = dict.fromkeys(_FIGURES, np.nan) | {"count": 0, "failed": 0, "diverged": 0}
        if row is None:
            return Cell(keys, figures, None)
        figures = {name: row.figures[f"{self._ranking.criterion.column}/{name}"] for name in _FIGURES}
        figures |= {"count": row.figures["count"], "failed": row.figures["failed"], "diverged": row.flags["diverged"]}
        mean, std = figures["mean"], figures["std"]
        text = with_precision(mean, std) + (f" ± {with_precision(std, std)}" if np.isfinite(std) else "")
        setting = {key: self._ranking.values_of(row).get(key) for key in self._best_of}
        fates = seed_fates(row, self._ranking.criterion)
        lost = ", ".join(f"{count} {fate}" for fate, count in fates.items())
        text = "∞" if mean == np.inf else text  # Some seed never reached the target.
        return Cell(keys, figures, None if np.isnan(mean) else text, lost, is_bold, setting)

    def _caption(self, filled: Sequence[Candidate]) -> str:
        counts = sorted({row.figures["count"] for row in filled}) or [0]
        seeds = counted(counts[0], "seed") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} seeds"
        selecting, reported = self._selecting.criterion, self._ranking.criterion
        what = f"{selecting}{self._selecting.reader.until}"
        if reported is not selecting:
            what = f"{reported.metric} of each run, selected by its {what}"
        sentences = [f"The {what}: mean ± standard deviation of {seeds}."]
        if self._best_of:
            names = listed([key.removeprefix(CONFIG_PREFIX) for key in self._best_of])
            sentences.append(
                f"Each cell has the {names} that is best by {selecting.metric}, of up to {self._chances} settings."
            )
        if not reported.mode:
            return " ".join([*sentences, f"No cell is marked as the best, since {reported.metric} was given no mode."])
        bold = f"Bold marks the best{' of each row' if self.column_keys else ''}, and all that cannot be told from it"
        return " ".join([*sentences, f"{bold} (5% level, allowing for the number of comparisons)."])

    def _add_aggregate(self, grid: Sequence[Sequence[Candidate | None]], headers: Sequence[FlatConfig]) -> None:
        if not self._ranking.criterion.mode:
            raise ValueError(f"To aggregate {self._ranking.criterion.metric!r}, give a mode for it too.")
        whole = [[one for one in row if one] for row in grid if all(one and not np.isnan(one.value) for one in row)]
        if not whole:
            raise ValueError("No row has a value in every column, so there is nothing to aggregate.")
        cells, names = [], dict.fromkeys(self.row_keys, AGGREGATE)
        costs = [[_costs(one, self._ranking) for one in row] for row in whole]
        means, margins = interquartile_means(costs)
        for at, column in enumerate(headers):
            strata, members = [row[at] for row in costs], [row[at] for row in whole]
            mean = float(means[at])
            low, high = np.clip([mean - margins[at], mean + margins[at]], 0, 1).tolist()
            figures = {"mean": mean, "std": np.nan, "ci_low": low, "ci_high": high, "count": sum(map(len, strata))}
            figures |= {"failed": sum(one.figures["failed"] for one in members)}
            figures |= {"diverged": sum(one.flags["diverged"] for one in members)}
            lost = sum(sum(seed_fates(one, self._ranking.criterion).values()) for one in members)
            shown, *ends = (with_precision(value, (high - low) / 2) for value in (mean, low, high))
            text = f"{shown} [{ends[0]}, {ends[1]}]" if np.isfinite(low) else shown
            cells.append(Cell(names | column, figures, text, f"{lost} lost" if lost else ""))
        seeds = [min(seeds_run(row[at], self._ranking.grouping) for row in whole) for at in range(len(cells))]
        tested = [at for at, count in enumerate(seeds) if count >= MIN_SEEDS]
        for at, cell in enumerate(cells):  # Each pair of columns is compared by itself, whatever else is in the table.
            others = tested if at in tested else []
            tests = (compare_across_tasks([(row[other], row[at]) for row in costs]) for other in others)
            cell.is_bold = not any(test.is_ahead_at(LEVEL / self._comparisons(len(cells))) for test in tests)
        self.cells.append(cells)
        self.row_labels.append(AGGREGATE)
        rows = f"the {len(whole)} of {len(grid)} rows that are complete" if len(whole) < len(grid) else "all rows"
        self.caption += (
            f" {AGGREGATE} is the interquartile mean over {rows} of each seed's rank within its row, from 0 for the "
            "worst to 1 for the best, with a 95% bootstrap interval. It is bold unless another column is clearly ahead."
        )


def _selecting_and_reported(ranking: Ranking) -> tuple[Ranking, str]:
    """A ranking by the metric that selects, and the name of the metric to report."""
    reader = ranking.reader
    asked = reader.require_goal(needs_mode=False)
    if len(reader.given_metrics) > 2:
        raise ValueError("A table takes one metric, or one to select by and one to report.")
    if len(reader.given_metrics) == 1 and asked.rank_by in ("peak", "best"):  # The others pick no step.
        reader.read()
        goals = {reader.goals.get(trial.name) for trial in reader.trials} - {None}
        goal = goals.pop() if len(goals) == 1 else None
        if goal and goal.modes and asked.metric not in goal.metrics and goal.metrics[0] in reader.files.column_names:
            both = Criterion([goal.metrics[0], asked.metric], [goal.modes[0], *asked.modes.values()], asked.rank_by)
            ranking = Ranking(reader.with_criterion(both), ranking.combining)
    return ranking.with_goal(), reader.given_metrics[-1] if reader.given_metrics else asked.metric


def _reporting(selecting: Ranking, metric: str) -> Ranking:
    """The same rows, in which each run has a single result: ``metric`` at the step that was selected."""
    scores = []
    for score in (member for row in selecting.board.rows for member in row.members):
        values = score.curves[metric].values
        # A metric that was measured only once, such as a test after training, leaves nothing to select.
        value = values[0] if len(values) == 1 else as_float(score.further.get(metric, [np.nan])[0])
        scores.append(own := TrialScore(score.trial, {metric: Curve()}, score.config, diverged=score.diverged))
        if score.is_ranked and np.isfinite(value):
            own.curves[metric] = Curve(np.ones(1), np.array([value]), np.zeros(1, np.int32))
            own.value = own.best = own.last = float(value)
        own.left_out = score.left_out
    criterion = Criterion(metric, selecting.criterion.modes.get(metric), "last")
    return Ranking.of_scores(criterion, scores, selecting.combining, selecting.confirmation)


def _caveats_of_reporting(selecting: Ranking, reporting: Ranking) -> list[str]:
    metric, lacking = reporting.criterion.metric, {score.trial for score in reporting.scores if score.value is None}
    runs = [member for row in selecting.board.rows for member in row.ranked]
    earlier = [r for r in runs if len(r.curves[metric].steps) > 1 and r.further.get(metric, (0, r.step))[1] != r.step]
    counts = {
        f"had no {metric} by the selected step, and so no value here": sum(run.trial in lacking for run in runs),
        f"did not log {metric} at the selected step, so the last value before counts": len(earlier),
    }
    return [f"{counted(count, 'run')} {what}." for what, count in counts.items() if count]


def _costs(cell: Candidate, ranking: Ranking) -> list[float]:
    """Each seed's value as a cost: the lower, the better. One that never reached the target costs infinity."""
    (seeds,) = ranking.grouping.by_task(counted_members(cell.members, ranking.criterion)).values()  # in their order
    return [ranking.criterion.sign * as_float(seed.value) for seed in seeds]


def interquartile_means(costs: Sequence[Sequence[Sequence[float]]]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """From rows of cells of seeds: each column's interquartile mean of ranks, and half the width of its interval.

    The seeds of each cell are resampled, and ranked again. Percentiles of so few would be too narrow, so the interval
    is Student's, with the bootstrap's standard deviation.
    """
    from scipy.stats import rankdata, trim_mean

    random, ranks = np.random.default_rng(0), []
    for row in costs:  # The first sample is the real one.
        samples = np.hstack([np.vstack([cell, random.choice(cell, (_RESAMPLES, len(cell)))]) for cell in row])
        shares = 0.5 + ((samples.shape[1] + 1) / 2 - rankdata(samples, axis=1)) / max(samples.shape[1] - 1, 1)
        ranks.append(np.split(shares, np.cumsum(list(map(len, row)))[:-1], axis=1))
    means = np.array([trim_mean(np.hstack(column), 0.25, axis=1) for column in zip(*ranks, strict=True)])
    seeds = np.mean([list(map(len, row)) for row in costs], axis=0)
    with np.errstate(all="ignore"):  # With one seed in each cell, there is no interval.
        width = t_quantile(len(costs) * (seeds - 1)) * np.sqrt(seeds / (seeds - 1))
    return means[:, 0], np.where(seeds > 1, width * means[:, 1:].std(axis=1), np.nan)
