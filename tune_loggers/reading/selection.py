"""Which columns someone asked for, and which columns of the files that takes."""

from __future__ import annotations

from collections.abc import Collection
from functools import cache

import pyarrow as pa

from tune_loggers.core.columns import STEP, TRIAL, WALL_TIME, Wanted, is_metric
from tune_loggers.core.options import Globs, TagFilter, as_globs, suggestion
from tune_loggers.core.problems import log
from tune_loggers.reading.axis import COLUMNS_FOR_GUESSES, TIME_KEYS


class Selection:
    """The columns that ``include`` and ``exclude`` keep."""

    def __init__(self, include: Globs, exclude: Globs, wall_time: bool = False) -> None:
        self._include = patterns = as_globs("include", include)
        if patterns is not None and not any(pattern.startswith("config") for pattern in patterns):
            patterns += ("config/*",)
        wants, added = TagFilter(patterns, exclude), [TRIAL, STEP] + [WALL_TIME] * wall_time
        self.keeps: Wanted = cache(lambda name: name in added or wants(name))

    def includes_by_name(self, name: str) -> bool:
        return name in (self._include or ())

    def apply(self, table: pa.Table) -> pa.Table:
        """A trial's table also has its whole config, and the counters that it was read by."""
        return table.select([index for index, name in enumerate(table.schema.names) if self.keeps(name)])

    def check(self, known: Collection[str]) -> None:
        """Warn of each ``include`` pattern that matches none of these names."""
        for pattern in self._include or ():
            if not any(map(TagFilter(pattern, None), known)):
                log.warning("No column matches %r.%s", pattern, suggestion(pattern, filter(is_metric, known)))


class Request:
    """The arguments are those of `Reader`."""

    def __init__(self, all_rows: bool, columns: Wanted, step_key: str | None, wall_time: bool) -> None:
        self.all_rows = all_rows
        self.step_key = step_key
        self.wall_time = wall_time
        self.needs_time = wall_time or step_key == WALL_TIME
        #: Every name that the files had, wanted or not.
        self.names_seen: set[str] = set()
        self._columns = columns
        # Each trial asks about the same names again.
        self.needs: Wanted = cache(self._needs)

    def _needs(self, name: str) -> bool:
        """Whether a file's column must be parsed: it was asked for, or may tell the steps, times or config."""
        if name.lower() in COLUMNS_FOR_GUESSES or name == self.step_key or not is_metric(name):
            return True
        return (self.needs_time and name in TIME_KEYS) or self._columns(name)

    def needs_tag(self, tag: str) -> bool:
        """An event's tag loses its prefix only later, and may then clash with another."""
        parts = tag.split("/")
        names = ["/".join(parts[start:]) or "(empty)" for start in range(len(parts))]
        return any(self.needs(name) or self.needs(f"{name} (2)") for name in names)
