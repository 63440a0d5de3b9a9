"""A paper's table: a sweep's configs as cells of rows by columns, each with the mean of its seeds."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tune_loggers.analysis.leaderboard import Candidate, counted_members, sample_of
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Criterion
from tune_loggers.analysis.seeds import Keys, identity, in_order, varying_keys
from tune_loggers.analysis.text import counted, figure, listed, with_precision
from tune_loggers.analysis.verdict import seed_fates
from tune_loggers.core.columns import CONFIG_PREFIX

AGGREGATE = "IQM"
_RESAMPLES = 5000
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


class Table:
    """The ranking must combine seeds. ``cells`` is row by row, with the aggregate last."""

    def __init__(self, ranking: Ranking, rows: Keys, columns: Keys = None, aggregate: bool = False) -> None:
        self._ranking = ranking
        self.row_keys, self.column_keys = ranking.config_keys(rows, "rows"), ranking.config_keys(columns, "columns")
        if not self.row_keys or set(self.row_keys) & set(self.column_keys):
            raise ValueError("'rows' must name a config key, and one that 'columns' does not.")
        placed = self._placed()
        row_values, column_values = (in_order({place[side] for place in placed}) for side in (0, 1))
        grid = [[placed.get((row, column)) for column in column_values] for row in row_values]
        # Without columns, the rows are what is compared.
        compared = grid if self.column_keys else [[row[0] for row in grid]]
        ranked = ([row for row in ranking.board.rows if row in some and row.is_ranked] for some in compared)
        verdicts = [ranking.verdict_among(rivals) for rivals in ranked if rivals]
        bold = {contender for verdict in verdicts for contender in verdict.contenders}
        self.cells = [
            [self._cell((*row, *column), one, one in bold) for column, one in zip(column_values, own, strict=True)]
            for row, own in zip(row_values, grid, strict=True)
        ]
        self.row_labels = [", ".join(figure(value) for value, _ in row) for row in row_values]
        self.column_labels = [
            ", ".join(figure(value) for value, _ in column) or ranking.criterion.metric for column in column_values
        ]
        self.corner = ", ".join(key.removeprefix(CONFIG_PREFIX) for key in self.row_keys)
        self.caption = self._caption([one for one in placed.values() if one.is_ranked])
        #: What to doubt, besides what the cells say themselves.
        self.caveats = [caveat.text for caveat in ranking.caveats_of_the_trials]
        self.caveats += [f"Against {one.contenders[0].name}, {one.budget_text()}." for one in verdicts if one.unfair]
        self.has_aggregate = aggregate
        if aggregate:
            self._add_aggregate(grid, column_values)

    def _placed(self) -> dict[tuple[Any, Any], Candidate]:
        """Each row of the leaderboard by its place in the table: the values of its keys, each with its `identity`."""
        found = defaultdict(list)
        for row in self._ranking.board.rows:
            values = self._ranking.values_of(row)
            place = (
                tuple((values.get(key), identity(values.get(key))) for key in keys)
                for keys in (self.row_keys, self.column_keys)
            )
            found[tuple(place)].append(row)
        crowded = [rows for rows in found.values() if len(rows) > 1]
        varying = [key for rows in crowded for key in varying_keys(list(map(self._ranking.values_of, rows)))]
        if crowded:
            names = [key.removeprefix(CONFIG_PREFIX) for key in dict.fromkeys(varying)] or ["trial"]
            raise ValueError(
                f"{listed(names)} {'varies' if len(names) == 1 else 'vary'} within {counted(len(crowded), 'cell')}. "
                f"Choose with --where {names[0]}=..., add it to --rows or --columns, or average with --over {names[0]}."
            )
        return {(row, column): rows[0] for (row, column), rows in found.items()}

    def _keys(self, values: Sequence[tuple[Any, Any]]) -> dict[str, Any]:
        return {key: value for key, (value, _) in zip([*self.row_keys, *self.column_keys], values, strict=True)}

    def _cell(self, values: Sequence[tuple[Any, Any]], row: Candidate | None, is_bold: bool) -> Cell:
        figures: dict[str, Any] = dict.fromkeys(_FIGURES, np.nan) | {"count": 0, "failed": 0, "diverged": 0}
        if row is None:
            return Cell(self._keys(values), figures, None)
        figures = {name: row.figures[f"{self._ranking.criterion.column}/{name}"] for name in _FIGURES}
        figures |= {"count": row.figures["count"], "failed": row.figures["failed"], "diverged": row.flags["diverged"]}
        mean, std = figures["mean"], figures["std"]
        text = with_precision(mean, std) + (f" ± {with_precision(std, std)}" if np.isfinite(std) else "")
        fates = seed_fates(row, self._ranking.criterion)
        lost = ", ".join(f"{count} {fate}" for fate, count in fates.items())
        text = "∞" if mean == np.inf else text  # Some seed never reached the target.
        return Cell(self._keys(values), figures, None if np.isnan(mean) else text, lost, is_bold)

    def _caption(self, filled: Sequence[Candidate]) -> str:
        counts = sorted({row.figures["count"] for row in filled}) or [0]
        seeds = counted(counts[0], "seed") if len(counts) == 1 else f"{counts[0]} to {counts[-1]} seeds"
        until = "" if self._ranking.reader.at is None else f" up to step {figure(self._ranking.reader.at)}"
        where = " of each row" if self.column_keys else ""
        return (
            f"The {self._ranking.criterion}{until}: mean ± standard deviation of {seeds}. "
            f"Bold marks the best{where}, and all that cannot be told from it at the 5% level."
        )

    def _add_aggregate(self, grid: Sequence[Sequence[Candidate | None]], column_values: Sequence[Any]) -> None:
        whole = [[one for one in row if one] for row in grid if all(one and not np.isnan(one.value) for one in row)]
        if not whole:
            raise ValueError("No row has a value in every column, so there is nothing to aggregate.")
        scores = [_normalised(row, self._ranking.criterion) for row in whole]
        cells, names = [], [(AGGREGATE, None)] * len(self.row_keys)
        for at, column in enumerate(column_values):
            strata, members = [row[at] for row in scores], [row[at] for row in whole]
            mean, (low, high) = float(interquartile_mean(np.concatenate(strata))), bootstrap_interval(strata)
            figures = {"mean": mean, "std": np.nan, "ci_low": low, "ci_high": high, "count": sum(map(len, strata))}
            figures |= {"failed": sum(one.figures["failed"] for one in members)}
            figures |= {"diverged": sum(one.flags["diverged"] for one in members)}
            lost = sum(sum(seed_fates(one, self._ranking.criterion).values()) for one in members)
            shown, *ends = (with_precision(value, (high - low) / 2) for value in (mean, low, high))
            text = f"{shown} [{ends[0]}, {ends[1]}]" if np.isfinite(low) else shown
            cells.append(Cell(self._keys([*names, *column]), figures, text, f"{lost} lost" if lost else ""))
        best = max(cells, key=lambda cell: cell.figures["mean"])
        for cell in cells:
            cell.is_bold = not cell.figures["ci_high"] < best.figures["ci_low"]
        self.cells.append(cells)
        self.row_labels.append(AGGREGATE)
        rows = f"the {len(whole)} of {len(grid)} rows that are complete" if len(whole) < len(grid) else "all rows"
        self.caption += (
            f" {AGGREGATE} is the interquartile mean over {rows}, with a 95% stratified bootstrap interval, and is "
            "bold where that overlaps the best one's. For it, each row's scores are normalised from 0 at its worst "
            "seed to 1 at its best."
        )


def _normalised(row: Sequence[Candidate], criterion: Criterion) -> list[NDArray[np.float64]]:
    """A seed that never reached the target gets 0, like the worst that did."""
    values = ([member.value for member in counted_members(one.members, criterion)] for one in row)
    gains = [-criterion.sign * np.array(sample_of(own).values) for own in values]
    finite = np.concatenate([own[np.isfinite(own)] for own in gains])
    low, spread = (finite.min(), np.ptp(finite)) if finite.size else (0, 0)
    return [np.where(np.isfinite(own), (own - low) / spread if spread else 0.5, 0) for own in gains]


def interquartile_mean(values: NDArray[np.float64]) -> Any:
    """Along the last axis."""
    from scipy.stats import trim_mean

    return trim_mean(values, 0.25, axis=-1)


def bootstrap_interval(strata: Sequence[NDArray[np.float64]]) -> tuple[float, float]:
    """The 95% percentile interval of the interquartile mean, with the seeds of each stratum drawn apart."""
    if all(len(own) < 2 for own in strata):  # Every resample would be the same.
        return np.nan, np.nan
    random = np.random.default_rng(0)
    resamples = np.hstack([random.choice(own, (_RESAMPLES, len(own))) for own in strata])
    low, high = np.quantile(interquartile_mean(resamples), [0.025, 0.975])
    return float(low), float(high)
