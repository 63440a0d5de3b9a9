"""Follow a trial's weights back through restores and PBT's exploits, to the results that really led to them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import Criterion, TrialScore
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.core.columns import STEP, Wanted, config_at, floats_of, nothing, values_of
from tune_loggers.core.names import ITERATION, SINCE_RESTORE
from tune_loggers.core.problems import log
from tune_loggers.formats.record import CHECKPOINT, CONTINUED, EXPLOITED, RESET, RESTARTED, Entry
from tune_loggers.reading.axis import config_changes
from tune_loggers.reading.checkpoints import exploit_rows, resolved, saves
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.experiment import Experiment, logged_exploits
from tune_loggers.reading.stored_path import StoredPath
from tune_loggers.reading.trial import Trial

_COLUMNS = frozenset({ITERATION, SINCE_RESTORE, "time_total_s", "time_this_iter_s"})

_INFERRED = "Some of this is inferred from Ray's counters and clocks, so an exploit may be a few results off."


class RowRange(NamedTuple):
    """Consecutive rows of one trial."""

    trial: Trial
    start: int
    end: int

    @property
    def table(self) -> pa.Table:
        return self.trial.table.slice(self.start, self.end - self.start)


class _Point(NamedTuple):
    """A trial's weights as they were after its first ``rows`` rows."""

    trial: Trial
    rows: int


class Exploit(NamedTuple):
    """The ``taker`` went on from the ``donor``'s weights. The steps are of the last result before, and the next."""

    donor: str
    donor_step: int
    taker: str
    step: int


class Population:
    """The trials of a sweep, read with all their rows: a checkpoint may be of a row that was later superseded."""

    def __init__(self, trials: Iterable[Trial]) -> None:
        self.trials = {trial.name: trial for trial in trials}
        self._by_folder = {trial.run.folder: trial for trial in self.trials.values()}
        #: What makes the answers so far incomplete or uncertain.
        self.notes: list[str] = []

    def _note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def winning_lineage(self, ranking: Ranking) -> list[RowRange]:
        """The rows that led to the winner's weights.

        Under PBT those are the weights of its best checkpoint, if it saved that one itself. Otherwise they are its
        latest, unless it won with earlier weights that an exploit then replaced.
        """
        if ranking.board.winner is None:
            return []
        winner, criterion, at = ranking.board.winner.members[0], ranking.criterion, ranking.reader.at
        name = winner.trial.name
        trial = self.trials[name]
        is_pbt = trial.run.under_pbt or any(score.has_exploits for score in ranking.scores)
        checkpoint = ranking.checkpoint if is_pbt else None
        if saved := [rows for rows, folder in saves(trial) if checkpoint and folder == checkpoint.folder]:
            return self.lineage(name, saved[-1])
        ranges, deciding = self.lineage(name, rows_until(trial, at)), _deciding_rows(trial, winner, criterion)
        is_held = any(one.trial is trial and one.start <= row < one.end for one in ranges for row in deciding)
        if is_held or not (deciding and winner.has_exploits):
            return ranges
        note = f"{name} won at step {winner.step} with weights that it later gave up, so the lineage ends there."
        self._note(f"{note} Naming the trial in 'lineage' follows its latest weights.")
        return self.lineage(name, deciding[0] + 1)

    def lineage(self, name: str, rows: int | None = None) -> list[RowRange]:
        """The rows that led to a trial's weights after its first ``rows`` rows, by default all. The oldest first."""
        ranges: list[RowRange] = []
        visited = set()
        point: _Point | None = _Point(self.trials[name], rows or self.trials[name].table.num_rows)
        while point and point.rows and (point.trial.name, point.rows) not in visited:
            visited.add((point.trial.name, point.rows))
            trial, restarts = point.trial, _restarts(point.trial)
            start = max([0, *(row for row in restarts if row < point.rows)])
            is_joined = bool(ranges) and ranges[-1].trial is trial and ranges[-1].start == point.rows
            ranges.append(RowRange(trial, start, ranges.pop().end if is_joined else point.rows))
            point = self._origin(trial, start, restarts[start]) if start in restarts else None
        for trial, start, end in ranges:
            counts = trial.numbers(SINCE_RESTORE)[start:end]
            if not trial.run.record and (np.diff(counts, prepend=0) > 1).any():
                self._note(f"Some results of {trial.name} are missing from its file.")
        return ranges[::-1]

    def exploits(self) -> list[Exploit]:
        found = []
        for trial in self.trials.values():
            for row, entry in _restarts(trial).items():
                origin = self._origin(trial, row, entry)
                if origin and origin.rows and origin.trial is not trial:
                    steps = origin.trial.table[STEP][origin.rows - 1].as_py(), trial.table[STEP][row].as_py()
                    found.append(Exploit(origin.trial.name, steps[0], trial.name, steps[1]))
        return found

    def _origin(self, trial: Trial, row: int, entry: Entry | None) -> _Point | None:
        """The weights that a trial restarted from at ``row``. None if it began anew, or they cannot be found."""
        if entry is None:
            return self._inferred_origin(trial, row)
        owner: Trial | None = trial
        if path := entry.get("checkpoint"):
            folder = resolved(trial, str(path))
            # The same path may have been saved to again, before this restart or after it.
            if saved := [point for time, point in self._saves.get(folder, ()) if time <= entry.get("time", math.inf)]:
                return saved[-1]
            owner = self._by_folder.get(folder.parent)
            if owner is None and (entry.get("cause") == EXPLOITED or not row):
                self._note(f"{trial.name} went on from {folder}, whose trial is not among those read.")
                return None
        elif entry.get("cause") == RESET:
            return self._inferred_origin(trial, row) if trial.run.under_pbt else None
        if owner in (trial, None) and entry.get("cause") == CONTINUED:
            return _Point(trial, row)
        if owner is not trial:
            self._note(_INFERRED)
        return _last_before(owner or trial, trial, row)

    @cached_property
    def _saves(self) -> dict[StoredPath, list[tuple[float, _Point]]]:
        found: dict[StoredPath, list[tuple[float, _Point]]] = {}
        for trial in self.trials.values():
            for rows, entry in trial.marks:
                if entry["entry"] == CHECKPOINT:
                    saved = entry.get("time", 0), _Point(trial, rows)
                    found.setdefault(resolved(trial, str(entry.get("path"))), []).append(saved)
        return found

    def _inferred_origin(self, trial: Trial, row: int) -> _Point | None:
        began_at = trial.numbers(ITERATION)[row] - np.nan_to_num(trial.numbers(SINCE_RESTORE)[row], nan=1)
        if began_at == 0:
            return None
        self._note(_INFERRED)
        point = self._origin_by_clock(trial, row) or self._origin_by_log(trial, row, began_at)
        if point is None:
            step = trial.table[STEP][row].as_py()
            self._note(f"The results that led to step {step} of {trial.name} are not in the files that were read.")
            return None
        # Ray carries on from the donor's latest counters, but from its latest checkpoint, which may be older.
        saved = [rows for rows, _ in saves(point.trial) if rows <= point.rows]
        start = max([0, *(first for first in exploit_rows(point.trial).tolist() if first < point.rows)])
        if saved and saved[-1] > start:
            return _Point(point.trial, saved[-1])
        return point

    def _origin_by_clock(self, trial: Trial, row: int) -> _Point | None:
        """Find the origin by ``time_total_s``: a restored trial goes on from exactly its checkpoint's value."""
        began = trial.numbers("time_total_s")[row] - trial.numbers("time_this_iter_s")[row]
        before = trial.numbers(ITERATION)[row] - 1
        relatives = (other for at, other in self._by_folder.items() if at.parent == trial.run.folder.parent)
        for other in sorted(relatives, key=lambda other: other is not trial):  # Its own rows come first.
            is_then = np.isclose(other.numbers("time_total_s"), began, rtol=1e-13, atol=1e-10)
            rows = np.flatnonzero((is_then & (other.numbers(ITERATION) == before))[: row if other is trial else None])
            if rows.size:
                return _Point(other, int(rows[-1]) + 1)
        return None

    def _origin_by_log(self, trial: Trial, row: int, iteration: float) -> _Point | None:
        """Find the origin in PBT's own log. That is needed if the rows around a restart are lost, or have no time."""
        donor: Trial | None = trial
        config, own = config_at(trial.table, row), trial.run.folder
        if not row or config != config_at(trial.table, row - 1):
            folders = {known.tag: own.parent / name for name, known in Experiment(own.parent).trials.items()}
            for exploit in logged_exploits(own.parent, trial.run.secrets):
                if folders.get(exploit.target_tag) == own and exploit.new_config.items() <= config.items():
                    folder, config = folders.get(exploit.donor_tag), exploit.donor_config
                    donor = self._by_folder.get(folder) if folder else None
                    break
        if donor is None:
            return None
        # An exploit of its own may have taken the donor through that iteration twice, with different configs.
        rows = np.flatnonzero(donor.numbers(ITERATION)[: row if donor is trial else None] == iteration).tolist()
        rows = [at for at in rows if config.items() <= config_at(donor.table, at).items()]
        return _Point(donor, rows[-1] + 1) if rows else None


def read_population(reader: TrialReader, columns: Wanted = nothing) -> Population:
    """Read all trials, since a donor need not meet the conditions, and all their rows."""
    files = reader.open(lambda name: name in _COLUMNS or name in reader.metrics or columns(name), all_rows=True)
    return Population(files.trials())


def lineage_of(ranking: Ranking, wanted: str | None, columns: Wanted = nothing) -> list[RowRange]:
    """The rows that led to the latest weights of the ``wanted`` trial, or else to the winner's."""
    reader = ranking.reader if wanted is not None else ranking.with_goal().reader
    reader.read()
    reader.require_metrics()
    population = read_population(reader, columns)
    if wanted is None:
        if not (ranges := population.winning_lineage(ranking)):
            raise ValueError(ranking.verdict.text)
    elif (trial := reader.find(str(wanted))).results:
        ranges = population.lineage(trial.name, rows_until(population.trials[trial.name], reader.at))
    elif trial.results is None:
        raise ValueError(f"{trial.name} {trial.error}")  # The error begins with "cannot be read".
    else:
        raise ValueError(f"{trial.name} has no results{f': {trial.error}' if trial.error else '.'}")
    for note in population.notes:
        log.warning("%s", note)
    return ranges


def rows_until(trial: Trial, step: float | None) -> int:
    """How many rows the trial had when it was last at or below ``step``."""
    rows = np.flatnonzero(trial.steps <= (math.inf if step is None else step))
    if not rows.size:
        raise ValueError(f"{trial.name} has no results up to step {step:g}.")
    return int(rows[-1]) + 1


def _deciding_rows(trial: Trial, score: TrialScore, criterion: Criterion) -> list[int]:
    """The rows that the score may come from. Row numbers cannot be used, as the ranking left superseded rows out."""
    rows = np.flatnonzero(trial.steps == score.step)
    deciding = score.last if criterion.kind == "last" else score.best
    values = values_of(trial.table[criterion.metric].take(rows))
    pairs = zip(rows.tolist(), values, strict=True)
    return [row for row, value in pairs if value == deciding or criterion.kind == "reach"]


def _restarts(trial: Trial) -> dict[int, Entry | None]:
    """Each row that came first after a restart, with the record's entry if there is one."""
    since_restore, iterations = trial.numbers(SINCE_RESTORE), trial.numbers(ITERATION)
    began_at = iterations - since_restore
    rows = np.flatnonzero((np.diff(since_restore) < 0) | (np.abs(np.diff(began_at)) > 0)) + 1
    first = [0] if began_at[0] > 0 else []  # It may have begun from another trial's weights.
    restarts: dict[int, Entry | None] = dict.fromkeys([*first, *rows.tolist(), *exploit_rows(trial).tolist()])
    return restarts | {row: entry for row, entry in trial.marks if entry["entry"] == RESTARTED and row < len(began_at)}


def _last_before(owner: Trial, trial: Trial, row: int) -> _Point | None:
    """The latest result of ``owner`` whose counters are below those that ``trial`` restarted with at ``row``."""
    key = STEP if np.isnan(trial.numbers(ITERATION)[row]) else ITERATION
    own = owner.numbers(key)[: row if owner is trial else None]
    since_restore = trial.numbers(SINCE_RESTORE)[row] if key == ITERATION and owner is not trial else 1
    earlier = np.flatnonzero(own < trial.numbers(key)[row] - np.nan_to_num(since_restore - 1))
    if earlier.size and owner is not trial:
        earlier = earlier[own[earlier] == own[earlier].max()]
    return _Point(owner, int(earlier[-1]) + 1) if earlier.size else None


class Stage(NamedTuple):
    """A part of a lineage that one trial ran under one config."""

    trial: str
    first_step: int
    last_step: int
    results: int
    config: FlatConfig
    #: The metric's last number in it.
    value: float | None


def schedule(ranges: Sequence[RowRange], metric: str | None) -> list[Stage]:
    stages = []
    for own in ranges:
        table = own.table
        starts = [0, *np.flatnonzero(config_changes(table)).tolist()]
        for start, end in pairwise([*starts, table.num_rows]):
            rows = table.slice(start, end - start)
            values = floats_of(rows[metric].drop_null()) if metric in rows.column_names else np.empty(0)
            first, last = rows[STEP][0].as_py(), rows[STEP][-1].as_py()
            value = float(values[-1]) if values.size else None
            stages.append(Stage(own.trial.name, first, last, rows.num_rows, config_at(rows, 0), value))
    return stages
