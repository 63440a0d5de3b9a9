"""Which columns someone asked for."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, WALL_TIME, is_metric
from tune_loggers.core.options import Globs, TagFilter, as_globs, suggestion
from tune_loggers.core.problems import log
from tune_loggers.reading.trial import Trial


class Selection:
    """The columns that ``include`` and ``exclude`` keep."""

    def __init__(self, include: Globs, exclude: Globs, wall_time: bool = False) -> None:
        self._include = patterns = as_globs("include", include)
        if patterns is not None and not any(pattern.startswith("config") for pattern in patterns):
            patterns += ("config/*",)
        self._wants = TagFilter(patterns, exclude)
        self._kept: dict[str, bool] = dict.fromkeys([TRIAL, STEP] + [WALL_TIME] * wall_time, True)
        self._applied: set[str] = set()

    def keeps(self, name: str) -> bool:
        if name not in self._kept:
            self._kept[name] = self._wants(name)
        return self._kept[name]

    def includes_by_name(self, name: str) -> bool:
        return name in (self._include or ())

    def apply(self, trial: Trial) -> pa.Table:
        self._applied.update(names := trial.table.column_names)
        kept = [index for index, name in enumerate(names) if self.keeps(name)]
        return trial.table if len(kept) == trial.table.num_columns else trial.table.select(kept)

    def check(self, names: Iterable[str] = ()) -> None:
        """Warn of each ``include`` pattern that matches none of these names, and nothing that was applied."""
        known = self._applied.union(names)
        for pattern in self._include or ():
            if not any(map(TagFilter(pattern, None), known)):
                log.warning("No column matches %r.%s", pattern, suggestion(pattern, filter(is_metric, known)))
