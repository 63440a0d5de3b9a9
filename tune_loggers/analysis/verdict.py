"""What may be said of the leader: whether it is ahead of everyone, and the caveats that go with that."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import filterfalse, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from tune_loggers.analysis.comparable import Confirmation, keras_training_runs
from tune_loggers.analysis.judge import Judge, Match, lost_seeds, seeds_run
from tune_loggers.analysis.leaderboard import Candidate
from tune_loggers.analysis.names import short_names
from tune_loggers.analysis.scores import Criterion, TrialScore, is_finite, sample_of, sign_of
from tune_loggers.analysis.seeds import Grouping, identities, identity, is_output, is_seed, varying_keys
from tune_loggers.analysis.statistics import LEVEL, MIN_SEEDS, Comparison, is_tie, most_behind, winner_interval
from tune_loggers.core.columns import CONFIG_PREFIX, TRIAL
from tune_loggers.core.text import counted, figure, in_words, listed, with_precision
from tune_loggers.formats.record import FAILED
from tune_loggers.reading.checkpoints import Checkpoint, existing
from tune_loggers.reading.statuses import LIVE, TrialInfo

if TYPE_CHECKING:
    from tune_loggers.analysis.ranking import Ranking

_MAX_QUESTIONS = 5
_NOT_IN_THE_MEANS = " The means leave that out."
_FLATTERED = "its value is flattered by being the best of several; 'tune-loggers confirm' gives reruns that test it"


def open_questions(rows: Sequence[Candidate]) -> Iterator[tuple[TrialInfo, str]]:
    """The trials of other tools that may not be one run each, with the reason."""
    for row in rows:
        seen: dict[Any, TrialInfo] = {}
        for trial in (member.trial for member in row.ranked if member.trial.is_foreign):
            run = tuple((key, identity(value)) for key, value in trial.first_config.items() if not is_output(key))
            first = seen.setdefault((trial.sweep, run), trial) if any(is_seed(key) for key, _ in run) else trial
            if trial.doubt or first is not trial:
                yield trial, trial.doubt or f"it has the config and seed of {first.name}, so it may be a rerun of that"


class Verdict:
    """What won and whether that is real, in a few sentences. Whoever reads only the first must not be misled."""

    def __init__(
        self,
        rows: Sequence[Candidate],
        criterion: Criterion,
        grouping: Grouping,
        name_of: Callable[[Candidate], str],
        level: float,
        confirmation: Confirmation | None,
    ) -> None:
        """``rows`` are of a leaderboard, in its order."""
        self._criterion, self._grouping, self._name_of = criterion, grouping, name_of
        self._level, self._confirmation = level, confirmation
        #: The rest of a search, which is no rival to the configs that were rerun.
        self._not_rerun = [row for row in rows[1:] if confirmation and row.name in confirmation.not_rerun]
        self._rows = rows = list(filterfalse(set(self._not_rerun).__contains__, rows))
        self._is_open = any(open_questions(rows))
        self.is_clear = False
        #: The leader, and the rows that cannot be told from it.
        self.contenders: list[Candidate] = []
        self.interval: tuple[float, float] | None = None
        #: The matches that are undecided because the rival ran for less.
        self.unfair: list[Match] = []
        #: The rows that have no rank, since they failed, but had done better than the leader by then.
        self.better_but_failed: list[Candidate] = []
        #: If the leader lost seeds: the best row that lost none, unless it cannot be told from the leader anyway.
        self.beaten_but_intact: Candidate | None = None
        if not (leader := rows[0]).is_ranked:
            self.text = f"There is no winner: {self._why_none()}."
            return
        judge = Judge(criterion, grouping, level)
        matches = judge.matches(leader, [row for row in rows[1:] if self._is_rival(row)])
        # Unequal budgets are worth mentioning only if the leader would otherwise have been clearly ahead.
        self.unfair = [m for m in matches if m.fair_step is not None and (m.is_ahead or not grouping)]
        undecided = [match for match in matches if not match.is_won]
        self.contenders = [leader, *(match.rival for match in undecided)]
        self.better_but_failed = [row for row in rows if not row.is_ranked and self._was_ahead(row, leader)]
        if not grouping:
            self.text = self._of_a_trial(leader, matches)
            return
        lost = lost_seeds(leader, criterion)
        intact = next((m.rival for m in matches if m.rival.is_ranked and not lost_seeds(m.rival, criterion)), None)
        if lost and intact:  # The lead is only that of the seeds that survived.
            self.beaten_but_intact = None if intact in self.contenders else intact
            self.contenders = [row for row in rows if row is intact or row in self.contenders]
        self.is_clear = bool(matches) and not (undecided or lost or self.better_but_failed or self._is_open)
        if is_finite(leader.value) and not grouping.has_tasks:
            interval = winner_interval([judge.sample(row) for row in self.contenders])
            self.interval = interval and criterion.interval(*interval, is_of_steps=criterion.kind == "reach")
        alternative = f"; the best config that lost no seed is {name_of(intact)}" if lost and intact else ""
        finding = self._finding(leader, matches, lost) + self._in_which_tasks(leader) + self._what_was_combined()
        self.text = f"{name_of(leader)} {finding}. {self._value(leader)}{alternative}."
        if confirmation and leader.name in confirmation.finalists:
            self.text = " ".join([self.text, *self._of_a_confirmation(leader, judge, confirmation)])
        elif matches and not lost and seeds_run(leader, grouping) < MIN_SEEDS:
            self.text += f" The lead is untested, and {_FLATTERED}."
        if grouping.has_tasks and matches and all(len(grouping.by_task(row.members)) == 1 for row in rows):
            self.contenders = [row for row in rows if row.is_ranked]
            self.text = (
                f"There is no winner: no config ran on more than one {grouping.task_noun}, so they cannot be compared "
                f"across those. Choose one with --where {grouping.task_noun}=..."
            )

    def _of_a_confirmation(self, leader: Candidate, judge: Judge, confirmation: Confirmation) -> Iterator[str]:
        """Sentences on how the search had scored the leader, and on how far behind another finalist it may be."""
        if self._grouping.has_tasks or not is_finite(leader.value):
            return
        if is_finite(searched := confirmation.finalists[leader.name]):
            yield f"The search had given it {figure(searched)}; only the fresh seeds count, since the search chose it."
        own, *others = (judge.sample(row, sign=self._criterion.sign) for row in self.contenders)
        bound = most_behind(own, others) if self.contenders[0] is leader else None
        if bound is not None and bound > 0:
            yield f"With 95% confidence, it is at most {bound:.2g} behind the best of the finalists."

    def _in_which_tasks(self, leader: Candidate) -> str:
        """Such as "; it is ahead in 4 of 5 values of env (not in Humanoid)"."""
        if not self._grouping.has_tasks or len(self._rows) < 2:
            return ""
        sign, tasks = self._criterion.sign, self._grouping.by_task([m for row in self._rows for m in row.ranked])
        behind = []
        for task in tasks:
            own, *others = (sign * row.figures[f"{self._criterion.column}/{task}"] for row in self._rows)
            if math.isnan(own) or any(other <= own for other in others):
                behind.append(task)
        where = f" (not in {listed(behind)})" if behind else ""
        return f"; by {self._grouping.task_noun}, it is ahead in {len(tasks) - len(behind)} of {len(tasks)}{where}"

    def _what_was_combined(self) -> str:
        """Such as ", with 3 seeds of each config combined". Empty if the user asked for that with ``over``."""
        counts = sorted({row.figures["count"] for row in self._rows if row.is_ranked})
        if not self._grouping.is_automatic or counts[-1] < 2 or self._confirmation:
            return ""
        noun = "seeds" if any(map(is_seed, self._grouping.keys)) else "repeats"
        return f", with {'up to ' if len(counts) > 1 else ''}{counts[-1]} {noun} of each config combined"

    @staticmethod
    def _is_rival(row: Candidate) -> bool:
        """Whether the leader must beat this row: it has a value or may yet get one, and has not simply failed."""
        sound = [member for member in row.members if member.trial.is_sound]
        return any(member.value is not None or not member.length for member in sound) and (
            row.is_ranked or not any(member.diverged for member in sound)
        )

    def _was_ahead(self, row: Candidate, leader: Candidate) -> bool:
        mean = sample_of([member.value for member in row.members if is_finite(member.value)]).mean
        sign = self._criterion.sign
        return not self._grouping.has_tasks and bool(sign * mean < sign * sample_of([leader.value]).mean)

    def _why_none(self) -> str:
        sound = [member for row in self._rows for member in row.members if member.trial.is_sound]
        if not sound:
            return "every trial has failed"
        if self._criterion.kind == "reach" and any(member.value is not None for member in sound):
            return f"no trial has a {self._criterion}"
        if any(member.diverged for member in sound):
            return f"every trial has diverged or failed, or has no number for {self._criterion.metric}"
        return f"every trial has failed, or has no number for {self._criterion.metric}"

    def _finding(self, leader: Candidate, matches: Sequence[Match], lost: str) -> str:
        early = leader.flags["stopped_early"]
        unranked = len(self._rows) - 1 - len(matches) - len(self.better_but_failed)
        asides = [f"{early} of its seeds stopped early"] if early else []
        asides += [f"{counted(unranked, 'other config')} had no value to compare"] if unranked else []
        if not_rerun := [row for row in self._not_rerun if row.is_ranked]:
            asides.append(f"{self._untested(not_rerun)}, not having been rerun")
        aside = f", though {in_words(asides)}" if asides else ""
        if self.is_clear:
            closest = max(matches, key=lambda match: match.comparison.p_value)
            test, name = _test_text(closest.comparison), self._name_of(closest.rival)
            if len(matches) == 1:
                return f"is clearly ahead of {name} ({test}){aside}"
            return f"is clearly ahead of all {len(matches):,} others ({test} against the closest, {name}){aside}"
        doubts = [lost] if lost else []
        doubts += ["the files leave it open which logs are one run"] if self._is_open else []
        if failed := self.better_but_failed:
            doubts.append(f"{listed([self._name_of(row) for row in failed])} did better before failing")
        if self.unfair:
            doubts.append(self.budget_text())
        close = [match for match in matches if not match.is_won and match not in self.unfair]
        untested = [match.rival for match in close if match.rival.is_untested and not leader.is_untested]
        close = [match for match in close if match.rival not in untested]
        ties = [m for m in close if m.rival.is_ranked and is_tie(m.rival.value, leader.value)]
        if others := [match for match in close if match not in ties]:
            doubts.append(f"it cannot be told from {self._names(others)} ({_reason(others, self._level)})")
        beaten = [] if doubts or ties else [match for match in matches if match.is_won]
        if untested:
            doubts.append(f"{self._untested(untested)}, with one seed")
        if ties:
            return f"ties with {self._names(ties)}" + "".join(f", and {doubt}" for doubt in doubts)
        if not matches:
            return "is the only config that can be ranked" + "".join(f", and {doubt}" for doubt in doubts) + aside
        if beaten:
            test = _test_text(max((match.comparison for match in beaten), key=lambda one: one.p_value))
            return f"beats {self._names(beaten, 'and')} ({test}), but {doubts[0]}{aside}"
        return f"leads, but {', and '.join(doubts)}{aside}"

    def budget_text(self) -> str:
        """The clause that says that some rivals ran fewer steps. It names the best of them."""
        first, more = self.unfair[0], len(self.unfair) - 1
        step, others = figure(first.fair_step), f", like {counted(more, 'other')}," if more else ""
        return (
            f"the budgets differ: {self._name_of(first.rival)}{others} ran for fewer steps, and the leader was "
            f"not shown to be ahead by then (--at {step} compares them fairly)"
        )

    def _names(self, matches: Sequence[Match], word: str = "or") -> str:
        """The rivals' names. Labels hold commas themselves, so more than two are counted instead of listed."""
        names = [self._name_of(match.rival) for match in matches[:2]]
        return f" {word} ".join(names) if len(matches) <= 2 else f"{names[0]} {word} {len(matches) - 1:,} others"

    def _untested(self, rows: Sequence[Candidate]) -> str:
        """The clause that says these rows are untested. It names the best, with its value if that beats the leader."""
        best, sign = rows[0], self._criterion.sign
        looks_better = not self._grouping.has_tasks and sign * best.value < sign * self._rows[0].value
        name = self._name_of(best) + (f" (which reached {figure(best.value)})" if looks_better else "")
        return f"{name} and {counted(len(rows) - 1, 'other')} are untested" if rows[1:] else f"{name} is untested"

    def _value(self, leader: Candidate) -> str:
        is_confirmed = self._confirmation and leader.name in self._confirmation.finalists
        seeds = counted(leader.figures["count"], "fresh seed" if is_confirmed else "seed")
        if self._grouping.has_tasks:
            return f"Configs are ranked within each {self._grouping.task_noun}, by the {self._criterion} of {seeds}"
        if not is_finite(leader.value) and self._criterion.kind == "reach":
            return f"No config has a {self._criterion} in all of its seeds"
        if self.interval is None:
            return f"Its {self._criterion} is {figure(leader.value)}, from {seeds}"
        margin = (self.interval[1] - self.interval[0]) / 2
        mean, low, high = (with_precision(value, margin, 3) for value in (leader.value, *self.interval))
        allowing = ", allowing for its being picked as the best" if len(self.contenders) > 1 else ""
        return f"Its {self._criterion} is {mean}, as the mean of {seeds} (95% interval {low} to {high}{allowing})"

    def _of_a_trial(self, leader: Candidate, matches: Sequence[Match]) -> str:
        (score,), ranked = leader.members, [match for match in matches if match.rival.is_ranked]
        ties = [match for match in ranked if match.rival.value == leader.value]
        how = "did best" if ranked else "is the only trial that can be ranked"
        how = f"ties with {self._names(ties)}" if ties else how
        at = f" at step {figure(score.step)}" if self._criterion.kind in ("peak", "best", "last") else ""
        if score.stretch and score.stretch[0] != score.stretch[1]:
            at = f" at steps {figure(score.stretch[0])} to {figure(score.stretch[1])}"
        step, missing = figure(score.trial.step), score.trial.missing_results
        doubts = ["it diverged"] if score.diverged else []
        doubts += [f"it was stopped early, at step {step}"] if score.trial.stopped_early else []
        doubts += [f"its files lack {counted(missing, 'result')}"] if missing else []
        doubts += [self.budget_text()] if self.unfair else []
        first = f"{self._name_of(leader)} {how}: its {self._criterion} is {figure(leader.value)}{at}"
        first += f", but {', and '.join(doubts)}." if doubts else "."
        if not ranked or ties:
            return first
        keys = varying_keys([row.config for row in self._rows])
        seeds = [key.removeprefix(CONFIG_PREFIX) for key in keys if is_seed(key)]
        configs = {identities(row.config, filterfalse(is_seed, keys)) for row in self._rows}
        has_repeats = seeds and len(configs) < len(self._rows)
        untested = f"{first} The next reached {figure(ranked[0].rival.value)}, and the lead is untested"
        if has_repeats:
            return f"{untested}: --over {seeds[0]} tests it."
        return f"{untested}." if score.has_exploits else f"{untested}: {_FLATTERED}."


def _reason(matches: Sequence[Match], level: float) -> str:
    tested = [match.comparison for match in matches if not math.isnan(match.comparison.p_value)]
    if len(tested) < len(matches):
        return "comparing them needs at least three seeds each"
    if any(match.may_be_noise for match in matches):
        return "the lead may only be luck in where each curve peaked"
    if any(one.difference > 0 for one in tested):
        return "it is not ahead on the seeds that can be compared"
    closest = max(tested, key=lambda one: one.p_value)
    needed = f", where so many comparisons call for p < {level:.2g}" if closest.p_value < LEVEL else ""
    return _test_text(closest) + (" against the closest" if len(tested) > 1 else "") + needed


def _test_text(comparison: Comparison) -> str:
    """A test's result as text. The p-value gets more digits if it would otherwise round to the 5% level.

    >>> _test_text(Comparison(-1, 0.04997))
    'p = 0.04997'
    """
    p_value = comparison.p_value
    texts = (f"{p_value:.{digits}g}" for digits in range(2, 18))
    text = next(text for text in texts if float(text) != LEVEL or p_value == LEVEL)
    return ("paired t-test, " if comparison.is_paired else "") + ("p < 0.001" if p_value < 0.001 else f"p = {text}")


class Caveat(NamedTuple):
    text: str
    #: The names of the trials that it speaks of.
    trials: Sequence[str] = ()


def caveats_of_the_trials(ranking: Ranking) -> Iterator[Caveat]:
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


def caveats_of_the_leader(ranking: Ranking) -> Iterator[Caveat]:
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


def caveats_for_the_verdict(ranking: Ranking, winner: Candidate) -> Iterator[str]:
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
