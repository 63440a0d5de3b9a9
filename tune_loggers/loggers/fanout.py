"""The path of each result: flatten it once, decide where it stands, and hand it to the loggers that take rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tune_loggers.core.config import Config
from tune_loggers.core.flatten import Row, flatten_apart_from_config
from tune_loggers.core.names import PROGRESS_FILE
from tune_loggers.core.options import Options
from tune_loggers.core.problems import pass_on_signals
from tune_loggers.formats.record import PARTIAL
from tune_loggers.loggers.journal import Journal
from tune_loggers.loggers.large_values import LargeValues
from tune_loggers.loggers.timeline import Position, Restart, advance
from tune_loggers.storage.directory import Directory

_NOTHING_KNOWN = Restart()


class Seat:
    """What a run keeps for each `Logger`."""

    def __init__(self, logger: Any, options: Options, takes_rows: bool, position: Position) -> None:
        self.logger = logger
        self.options = options
        #: False if it defines ``on_result``, and so wants the result as it was given.
        self.takes_rows = takes_rows
        #: Loggers that are given the same results share one object here, and so share each row. One that skips
        #: or edits results goes its own way.
        self.position = position
        self.file = ""


class Fanout:
    """Whoever calls `deliver` holds the directory's lock."""

    def __init__(self, directory: Directory, journal: Journal, config: Config, restart: Restart) -> None:
        self._directory = directory
        self._problems = directory.problems
        self._journal = journal
        self.large_values = LargeValues(directory)
        #: By the logger's id, since a logger need not be hashable.
        self.seats: dict[int, Seat] = {}
        self.config = config
        self.restart = restart
        #: Of the latest result.
        self.position = Position()
        #: Set while a result is logged that belongs to this earlier step, and so does not move the run.
        self.late_step: int | None = None
        self._result_config: Config | None = None
        self._has_diverged = False
        self._unreported: list[tuple[str, Exception | None]] = []
        self.forget_result()

    def forget_result(self) -> None:
        # The latest row, the position that it came after, and its result with a copy of that one's top level.
        self._row: Row | None = None
        self._before: Position | None = None
        self._result: Any = None
        self._top_level: Any = None

    def deliver(self, seats: Sequence[Seat], is_shared: bool, result: Mapping[Any, Any]) -> None:
        """With ``is_shared``, other seats are given the same result by later calls, which reuse its row."""
        if not self._directory.is_due:
            self._directory.written()
        row, before, after, rows = self._row, self._before, self.position, []
        try:
            if not (is_shared and result is self._result and result == self._top_level):
                row = None
        except Exception as error:  # A replaced array has no truth value.
            pass_on_signals(error)
            row = None
        for seat in seats:  # All move on before any writes, so a signal handler that logs finds them level.
            if row is None or before is not seat.position:
                before = seat.position
                if (row := self._place(result, seat, is_shared)) is None:
                    return
                after = self.position
            seat.position = after
            rows.append(row)
        for seat, row in zip(seats, rows):  # noqa: B905 (a keyword would make this call several times as slow)
            try:
                seat.logger.on_row(row)
            except Exception as error:
                pass_on_signals(error)
                self._unreported.append((f"{type(seat.logger).__name__} could not log a result", error))
        if self._directory.repairs:
            self._directory.repair()
        if self._unreported:  # only now, since under strict=True this raises
            problems, self._unreported = self._unreported, []
            for problem in problems:
                self._problems.report(*problem)

    def _place(self, result: Mapping[Any, Any], seat: Seat, is_shared: bool) -> Row | None:
        """Flatten a result, and decide where it stands, for all loggers that are as far as this one."""
        try:
            row = flatten_apart_from_config(result, self._result_config)
        except Exception as error:
            self._problems.report("A result could not be read, and is not logged", error)
            return None
        for note in row.notes:
            self._problems.report(note)
        if row.config is not None:
            self._result_config = row.config
            self._journal.configured(row.config, by_result=True)
        before = seat.position
        if before is self._before and not self._has_diverged:  # A callback has edited what the previous one logged.
            self._has_diverged = True
            self._journal.add(PARTIAL, [PROGRESS_FILE])
        after = advance(before, row, seat.options.step_key, row.config or self.config, self.restart)
        if self.late_step is not None:
            row.step, row.stated, row.restart, after = self.late_step, False, None, before._replace()
        elif row.restart:
            files = [other.file for other in self.seats.values() if other.position is before]
            self._journal.restarted(files, row, _NOTHING_KNOWN if before.restart is self.restart else self.restart)
        if not row.stated and self.late_step is None and (key := seat.options.step_key):
            self._unreported.append((f"A result has no number under step_key {key!r}; it keeps the last step.", None))
        if row.others:
            self.large_values.handle(row)
        self.position, self._result = after, None
        if is_shared and type(result) is dict:
            self._row, self._before, self._result, self._top_level = row, before, result, result.copy()
        return row
