"""Read a sweep, and ask of it everything that the report shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from tune_loggers.analysis.curves import Criterion, Standing, axis_label
from tune_loggers.analysis.importance import Importance, importance
from tune_loggers.analysis.leaderboard import Leaderboard
from tune_loggers.analysis.lineage import LINEAGE_COLUMNS, Family, Stage, Takeover, schedule
from tune_loggers.analysis.lines import warn_of_diverged_seeds
from tune_loggers.analysis.names import is_bookkeeping, metric_suggestion, prominence
from tune_loggers.analysis.seeds import Grouping
from tune_loggers.analysis.survey import Survey
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import concatenate, is_metric, numeric_metrics
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.reading.search import Paths, as_list

_MAX_DEFAULT_METRICS = 6
_TRIALS_SAMPLED = 5


class Descent(NamedTuple):
    """What PBT did."""

    takeovers: list[Takeover]
    #: The winner's schedule.
    stages: list[Stage]
    notes: list[str]


@dataclass
class Findings:
    standings: list[Standing]
    board: Leaderboard
    grouping: Grouping
    importance: Importance
    descent: Descent | None
    x_label: str
    #: The metrics that were asked for; others worth showing if there is room; and how many there are in all.
    asked: list[str]
    optional: list[str]
    metric_count: int
    conditions: list[str]


def gather(
    path: Paths, criterion: Criterion, grouping: Grouping, include: Globs, where: Where, reading: dict[str, Any]
) -> Findings:
    paths = as_list(path)
    conditions = [where] if isinstance(where, str) else list(where or ())
    patterns = as_globs("include", include) or ()
    is_included = TagFilter(patterns, None)
    # The first few trials, read whole, tell which metrics are worth showing. The others then need not be read whole.
    first = (trial.table for _, trial in Survey(paths, None, filesystem=reading["filesystem"]) if trial)
    sample = concatenate(list(islice(first, _TRIALS_SAMPLED)) or [pa.table({})]).combine_chunks()
    optional = _default_metrics(sample, criterion)

    def wants(name: str) -> bool:
        return is_metric(name) and (criterion.wants(name) or name in optional or is_included(name))

    with Survey(paths, wants, where=conditions, **reading) as survey:
        standings = []
        for info, trial in survey:
            curves = list(filter(wants, numeric_metrics(trial.table))) if trial else []
            standings.append(criterion.standing(info, trial, curves))
        if any(trial.results for trial in survey.trials):
            standings = criterion.checked(standings, survey)
        found = sorted({name for standing in standings for name in standing.curves})
        for pattern in patterns:
            if not any(map(TagFilter(pattern, None), found)):
                log.warning("No curve matches %r.%s", pattern, metric_suggestion(pattern, survey.reader.column_names))
        asked = list(dict.fromkeys([*criterion.metrics, *filter(is_included, found)]))
        board = Leaderboard(standings, criterion, grouping)
        if grouping:
            warn_of_diverged_seeds(standings, criterion.metrics)
        numbers = survey.reader.column_names - {field.name for field in sample.schema if field.type == pa.string()}
        has_exploits = any(standing.has_turns for standing in standings)
        return Findings(
            standings,
            board,
            grouping,
            importance(standings, grouping),
            _descent(paths, board, reading) if has_exploits else None,
            axis_label(standings),
            asked,
            [name for name in optional if name not in asked],
            len({*asked, *(name for name in numbers if is_metric(name) and not is_bookkeeping(name))}),
            conditions,
        )


def _default_metrics(table: pa.Table, criterion: Criterion) -> list[str]:
    names = [name for name in numeric_metrics(table) if not (is_bookkeeping(name) or criterion.wants(name))]
    # By their values, so that a copy of another curve is passed over.
    curves = {str(table[name].to_pylist()): "" for name in criterion.metrics if name in table.schema.names}
    for name in sorted(names, key=prominence):
        if len(table[name].drop_null().unique()) > 1 or table.num_rows == 1:  # Not a constant.
            curves.setdefault(str(table[name].to_pylist()), name)
    return list(filter(None, curves.values()))[: _MAX_DEFAULT_METRICS - 1]


def _descent(paths: Sequence[Any], board: Leaderboard, reading: dict[str, Any]) -> Descent | None:
    metric = board.criterion.metric
    survey = Survey(paths, lambda name: name == metric or name in LINEAGE_COLUMNS, all_rows=True, **reading)
    family = Family(trial for _, trial in survey if trial)
    stages = schedule(family.winning_lineage(board.winner.members[0], board.criterion), metric) if board.winner else []
    takeovers = [takeover for takeover in family.takeovers() if takeover.taker in board.short_names]
    return Descent(takeovers, stages, family.notes) if takeovers or family.notes else None
