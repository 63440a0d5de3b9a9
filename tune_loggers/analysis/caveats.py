"""Reasons to doubt a ranking. A healthy sweep has none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from tune_loggers.analysis.comparable import keras_training_runs
from tune_loggers.analysis.leaderboard import Candidate
from tune_loggers.analysis.names import short_names
from tune_loggers.analysis.scores import TrialScore, is_finite, sign_of
from tune_loggers.analysis.verdict import open_questions
from tune_loggers.core.columns import TRIAL
from tune_loggers.core.text import counted, figure, listed
from tune_loggers.formats.record import FAILED
from tune_loggers.reading.checkpoints import Checkpoint, existing
from tune_loggers.reading.statuses import LIVE

if TYPE_CHECKING:
    from tune_loggers.analysis.ranking import Ranking

_MAX_QUESTIONS = 5
_NOT_IN_THE_MEANS = " The means leave that out."


class Caveat(NamedTuple):
    text: str
    #: The names of the trials that it speaks of.
    trials: Sequence[str] = ()


def of_the_trials(ranking: Ranking) -> Iterator[Caveat]:
    """The caveats that do not depend on which row leads."""
    reader, grouping = ranking.reader, ranking.grouping
    names_by_reason = defaultdict(list)
    for trial, reason in open_questions(ranking.board.rows):
        names_by_reason[reason].append(trial.name)
    for reason, names in islice(names_by_reason.items(), _MAX_QUESTIONS):
        yield Caveat(f"It is open whether {listed(names)} is one run: {reason}.", names)
    shown, excluded = short_names(reader.trials), [t for t in reader.trials if t.excluded and not t.is_further_rank]
    for exclusion in dict.fromkeys(trial.exclusion for trial in excluded):
        names = [shown[trial.name] for trial in excluded if trial.exclusion == exclusion]
        yield Caveat(f"A note excludes {counted(len(names), 'trial')} ({listed(names)}): {exclusion}")
    yield from _lost_trials(ranking)
    yield from map(Caveat._make, reader.files.problems())
    yield from map(Caveat, filter(None, [reader.shared_directories(), *grouping.caveats]))
    yield from _doubtful_seeds(ranking)
    if ranking.criterion.mode and keras_training_runs(reader.scores):
        yield Caveat("Keras's train runs are left out, since each is the same trial as the validation run beside it.")
    if grouping.task_keys and not grouping:
        key = grouping.task_noun
        yield Caveat(f"Each {key} has its own scale, so this order mostly shows that; --where {key}=... chooses one.")
    yield from different_axes(ranking)
    if shared := ranking.criterion.shared_steps:
        longest = max(score.curves[ranking.criterion.metric].steps.max(initial=0) for score in ranking.scores).item()
        if shared[1] - shared[0] < (longest - shared[0]) / 2:
            text = f"The trials share only the steps up to {figure(shared[1])}, of {figure(longest)}"
            yield Caveat(f"{text}; --where 'step>=N' leaves the short ones out.")


def different_axes(ranking: Ranking) -> Iterator[Caveat]:
    if len(keys := ranking.step_keys) > 1:
        yield Caveat(f"The trials' steps count different things ({', '.join(keys)}); --x chooses one for all.")


def _about(ranking: Ranking, scores: Sequence[TrialScore], what: str, consequence: str = "") -> Iterator[Caveat]:
    if names := [score.trial.name for score in scores]:
        shown = listed([ranking.short_names[name] for name in names])
        yield Caveat(f"{len(names):,} of {counted(len(ranking.scores), 'trial')} {what}: {shown}.{consequence}", names)


def _lost_trials(ranking: Ranking) -> Iterator[Caveat]:
    criterion, left_out = ranking.criterion, _NOT_IN_THE_MEANS if ranking.grouping else ""
    yield from _about(ranking, [score for score in ranking.scores if score.trial.status == FAILED], "failed", left_out)
    sound = [score for score in ranking.scores if score.trial.is_sound]
    diverged = [score for score in sound if score.diverged]
    effect = " Finite values still count." if any(score.is_ranked for score in diverged) else ""
    if ranking.grouping and not all(score.is_ranked for score in diverged):
        if criterion.kind in ("peak", "best"):  # It had no finite value at all, like a failed trial.
            effect += " The means leave out those without a value."
        elif criterion.kind != "reach":
            effect += " A config with such a seed ranks after the others, by the mean of its remaining seeds."
    yield from _about(ranking, diverged, f"diverged ({criterion.metric} exploded, or became NaN or infinite)", effect)
    live = [score for score in sound if score.trial.status in LIVE]
    yield from _about(ranking, live, "had not ended", " The ranking may still change.")
    rest = [s for s in sound if not (s.is_ranked or s.diverged or s.left_out or s.trial.status in LIVE)]
    rest = [score for score in rest if score.trial.results is not None]  # The reader names the unreadable ones.
    unreached = [score for score in rest if criterion.kind == "reach" and score.value is not None]
    yield from _about(ranking, unreached, "never reached the target", " That ranks last.")
    without_number = [score for score in rest if score not in unreached]
    yield from _about(ranking, without_number, f"had no number for {criterion.metric}{ranking.reader.until}", left_out)
    if short := [f"{row.name} ({row.absent})" for row in ranking.board.rows if row.absent]:
        yield Caveat(f"Seeds that the other configs ran are missing from {listed(short)}.")


def _doubtful_seeds(ranking: Ranking) -> Iterator[Caveat]:
    reasons = {"repeat": "only repeated another", "short": "ran less than half as long as other seeds"}
    for reason, what in reasons.items():
        yield from _about(ranking, [s for s in ranking.scores if s.left_out == reason], what, _NOT_IN_THE_MEANS)
    if ranking.grouping and TRIAL not in ranking.grouping.keys:
        trials = [(row, one.trial) for row in ranking.board.rows for one in row.ranked if not one.trial.is_foreign]
        runs = {(row, trial.sweep, ranking.grouping.seed_of(trial)) for row, trial in trials}
        if repeats := len(trials) - len(runs):
            yield Caveat(f"{counted(repeats, 'trial')} repeated the config and seed of another; each counts as a seed.")


def of_the_leader(ranking: Ranking) -> Iterator[Caveat]:
    if ranking.criterion.mode and (unfair := ranking.verdict.unfair):
        names = listed([f"{ranking.name_of(match.rival)} (--at {figure(match.fair_step)})" for match in unfair])
        trials = [member.trial.name for match in unfair for member in match.rival.members]
        yield Caveat(f"The budgets differ, and with as many steps as the leader these might win: {names}.", trials)
    if ranking.criterion.mode and not ranking.grouping and (failed := ranking.verdict.better_but_failed):
        names = listed([f"{ranking.short_names[row.name]} ({figure(row.value)})" for row in failed])
        yield Caveat(f"These did better than the leader before they failed: {names}.", [row.name for row in failed])
    if not ranking.grouping and ranking.criterion.kind in ("peak", "best") and not ranking.criterion.is_averaged:
        yield from _better_checkpoint(ranking)
    members = ranking.board.winner.ranked if ranking.board.winner else []
    for name in ranking.criterion.metrics[1:]:
        if stale := [one for one in members if name in one.further and one.further[name][1] != one.step]:
            step, own = figure(stale[0].further[name][1]), figure(stale[0].step)
            text = f"The leader's {name} is of step {step}, since none was logged at step {own}, where it won."
            yield Caveat(text, [member.trial.name for member in stale])


def _better_checkpoint(ranking: Ranking) -> Iterator[Caveat]:
    """The winner may have saved no checkpoint while it was good, so that another trial's is better."""
    if not ranking.checkpoint or (own := ranking.checkpoint.value) is None:
        return
    sign = ranking.criterion.sign
    rows = [row for row in ranking.board.rows if row.is_ranked and sign * row.value < sign * own]
    found = zip(ranking.board.checkpoints(rows), rows, strict=True)
    if better := [(one, row) for one, row in found if one and one.value is not None and sign * one.value < sign * own]:
        best, row = min(better, key=lambda pair: sign * pair[0].value)
        scores = f"{figure(best.value)}, against the winner's {figure(own)}"
        yield Caveat(f"Another trial has a better checkpoint ({scores}): {best.folder}", [row.name])


def for_the_verdict(ranking: Ranking, winner: Candidate) -> Iterator[str]:
    """The doubts that are too important to come after the verdict, as further sentences of it."""
    criterion, grouping = ranking.criterion, ranking.grouping

    def is_of_good_part(score: TrialScore, saved: Checkpoint) -> bool:
        is_in_peak = saved.step is not None and score.stretch and score.stretch[0] <= saved.step <= score.stretch[1]
        return is_in_peak or (saved.value is not None and not criterion.has_collapsed(score, saved.value))

    fallen = [member for member in winner.ranked if criterion.has_collapsed(member)]
    found = zip(fallen, existing(member.checkpoints for member in fallen), strict=True)
    if lost := sum(not (saved and is_of_good_part(member, saved)) for member, saved in found):
        whose = f"The curves of {lost} of its {len(winner.ranked)} runs have" if grouping else "Its curve has"
        yield f"{whose} since collapsed, and no checkpoint of the good part exists."
    rows = {member: row for row in ranking.board.rows for member in row.members}
    tunes = [score for score in rows if score.trial.trial_id and is_finite(score.last)]
    if tunes and not (grouping.has_tasks or ranking.confirmation):
        chosen = min(tunes, key=lambda score: sign_of(criterion.mode) * score.last)  # On a tie, the leader is first.
        if (row := rows[chosen]) is not winner:
            name = ranking.name_of(row) + (f" (trial {ranking.short_names[chosen.trial.name]})" if grouping else "")
            yield f"Tune's get_best_result goes by a single last value, and picks {name} instead."
