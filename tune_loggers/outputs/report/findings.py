"""Read a sweep, and ask of it everything that the report shows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa

from tune_loggers.analysis.lineage import Exploit, Stage, read_family, schedule
from tune_loggers.analysis.lines import warn_of_diverged_seeds
from tune_loggers.analysis.names import is_bookkeeping, metric_suggestion, prominence
from tune_loggers.analysis.scores import Metrics, Modes
from tune_loggers.analysis.sweep import Sweep, read_sweep
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import concatenate, everything, is_metric, numeric_metrics
from tune_loggers.core.options import Globs, TagFilter, as_globs
from tune_loggers.core.problems import log
from tune_loggers.reading.search import Paths, as_list

_MAX_DEFAULT_METRICS = 6
_TRIALS_SAMPLED = 5


class Lineage(NamedTuple):
    """What PBT did."""

    exploits: list[Exploit]
    #: The winner's schedule.
    stages: list[Stage]
    notes: list[str]


@dataclass
class Findings:
    sweep: Sweep
    lineage: Lineage | None
    #: The metrics that were asked for; others worth showing if there is room; and how many there are in all.
    asked: list[str]
    optional: list[str]
    metric_count: int


def gather(path: Paths, metric: Metrics, mode: Modes, include: Globs, **options: Any) -> Findings:
    """``options`` are those of `read_sweep`."""
    paths, patterns = as_list(path), as_globs("include", include) or ()
    is_included = TagFilter(patterns, None)
    # The first few trials, read whole, tell which metrics are worth showing. The others then need not be read whole.
    first = TrialReader(paths, metric, mode, columns=everything, filesystem=options["filesystem"])
    tables = (found.trial.table for found in first if found.trial)
    sample = concatenate(list(islice(tables, _TRIALS_SAMPLED)) or [pa.table({})]).combine_chunks()
    optional = _default_metrics(sample, first.metrics)
    sweep = read_sweep(paths, metric, mode, curves=lambda name: name in optional or is_included(name), **options)
    names, found = sweep.reader.files.column_names, sorted({name for score in sweep.scores for name in score.curves})
    for pattern in patterns:
        if not any(map(TagFilter(pattern, None), found)):
            log.warning("No curve matches %r.%s", pattern, metric_suggestion(pattern, names))
    asked = list(dict.fromkeys([*sweep.criterion.metrics, *filter(is_included, found)]))
    if sweep.grouping:
        warn_of_diverged_seeds(sweep)
    numbers = names - {field.name for field in sample.schema if field.type == pa.string()}
    return Findings(
        sweep,
        _lineage(sweep) if any(score.has_exploits for score in sweep.scores) else None,
        asked,
        [name for name in optional if name not in asked],
        len({*asked, *(name for name in numbers if is_metric(name) and not is_bookkeeping(name))}),
    )


def _default_metrics(table: pa.Table, asked: Sequence[str]) -> list[str]:
    names = [name for name in numeric_metrics(table) if not (is_bookkeeping(name) or name in asked)]
    # By their values, so that a copy of another curve is passed over.
    curves = {str(table[name].to_pylist()): "" for name in asked if name in table.schema.names}
    for name in sorted(names, key=prominence):
        if len(table[name].drop_null().unique()) > 1 or table.num_rows == 1:  # Not a constant.
            curves.setdefault(str(table[name].to_pylist()), name)
    return list(filter(None, curves.values()))[: _MAX_DEFAULT_METRICS - 1]


def _lineage(sweep: Sweep) -> Lineage | None:
    family = read_family(sweep.reader)
    stages = schedule(sweep.winning_lineage(family), sweep.criterion.metric)
    exploits = [exploit for exploit in family.exploits() if exploit.taker in sweep.short_names]
    return Lineage(exploits, stages, family.notes) if exploits or family.notes else None
