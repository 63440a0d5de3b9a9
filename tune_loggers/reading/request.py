"""What a reader is asked for, and which columns of the files that takes."""

from __future__ import annotations

from functools import cache

from tune_loggers.core.columns import STEP, TRIAL, WALL_TIME, Wanted, is_metric
from tune_loggers.reading.inference import COLUMNS_FOR_GUESSES

#: The columns that may hold a row's time, best first: Ray's, and those of other tools.
TIME_KEYS = ("timestamp", WALL_TIME, "_timestamp", "Wall time")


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
