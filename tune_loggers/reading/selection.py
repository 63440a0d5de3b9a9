"""Which columns someone asked for, and which columns of the files that takes."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, WALL_TIME, Wanted, is_metric
from tune_loggers.core.options import Globs, TagFilter, as_globs, suggestion
from tune_loggers.core.problems import log
from tune_loggers.reading.axis import COLUMNS_FOR_GUESSES, TIME_KEYS

if TYPE_CHECKING:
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


class Request:
    """The arguments are those of `Reader`."""

    def __init__(self, all_rows: bool, columns: Wanted | None, step_key: str | None, wall_time: bool) -> None:
        self.all_rows = all_rows
        self.step_key = step_key
        self.wall_time = wall_time
        self.needs_time = wall_time or step_key == WALL_TIME
        #: Every name that the files had, wanted or not.
        self.names_seen: set[str] = set()
        self._columns = columns
        # Each trial asks about the same names again.
        self.keeps: Wanted = cache(self._keeps)
        self.needs: Wanted = cache(self._needs)

    def _keeps(self, name: str) -> bool:
        """Whether a trial's table is to have this column."""
        is_added = not is_metric(name) or (self.wall_time and name == WALL_TIME)
        return self._columns is None or is_added or self._columns(name)

    def _needs(self, name: str) -> bool:
        """Whether a file's column must be parsed."""
        if name.lower() in COLUMNS_FOR_GUESSES or name in (STEP, TRIAL, self.step_key):
            return True
        return (self.needs_time and name in TIME_KEYS) or self.keeps(name)

    def needs_tag(self, tag: str) -> bool:
        """An event's tag loses its prefix only later, and may then clash with another."""
        parts = tag.split("/")
        names = ["/".join(parts[start:]) or "(empty)" for start in range(len(parts))]
        return any(self.needs(name) or self.needs(f"{name} (2)") for name in names)
