"""Decide once which trials belong together, how they rank, and what may be said of the leader."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, cast

from tune_loggers.analysis.comparable import mark_those_cut_short, prepare_seeds
from tune_loggers.analysis.confirmation import Confirmation, separate_fresh_seeds
from tune_loggers.analysis.importance import Importance, importance, most_telling
from tune_loggers.analysis.leaderboard import Candidate, Leaderboard
from tune_loggers.analysis.names import label, short_names, totals
from tune_loggers.analysis.scores import Criterion, TrialScore, is_finite
from tune_loggers.analysis.seeds import SWEEP, Combining, Grouping, Keys, as_keys, is_seed, job_of, varying_keys
from tune_loggers.analysis.statistics import LEVEL
from tune_loggers.analysis.trials import TrialReader
from tune_loggers.analysis.verdict import Verdict, open_questions
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import CONFIG_PREFIX, STEP, TRIAL
from tune_loggers.core.options import suggestion
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, figure, listed
from tune_loggers.formats.record import FAILED
from tune_loggers.reading.checkpoints import Checkpoint, existing
from tune_loggers.reading.configs import FlatConfig
from tune_loggers.reading.statuses import LIVE, TrialInfo

_MAX_LABEL, _FEW_KEYS, _KEYS_NAMED = 120, 4, 3
_MAX_QUESTIONS = 5


class Caveat(NamedTuple):
    text: str
    #: The names of the trials that it speaks of.
    trials: Sequence[str] = ()


class _Scored(NamedTuple):
    criterion: Criterion
    scores: list[TrialScore]
    grouping: Grouping
    confirmation: Confirmation | None


def _prepared(
    criterion: Criterion, scores: list[TrialScore], combining: Combining, confirmation: Confirmation | None = None
) -> _Scored:
    """Group the trials, and fill in what depends on all of them. That changes the criterion and the scores."""
    criterion.fit_to(scores)
    grouping = Grouping([score.trial for score in scores], combining, any(score.has_exploits for score in scores))
    mark_those_cut_short(scores, grouping)
    if grouping:
        confirmation = confirmation or separate_fresh_seeds(scores, criterion, grouping)
        prepare_seeds(scores, criterion, grouping)
    return _Scored(criterion, scores, grouping, confirmation)


class Ranking:
    """The leaderboard, verdict and caveats. `Sweep`, the commands, the workbook and the report only present them.

    Nothing is read until one of these is used.
    """

    def __init__(self, reader: TrialReader, combining: Combining) -> None:
        self.reader, self.combining = reader, combining
        self._training_runs: set[TrialInfo] = set()
        self._are_distinct: dict[tuple[str, ...], bool] = {}

    @classmethod
    def of_scores(
        cls,
        criterion: Criterion,
        scores: list[TrialScore],
        combining: Combining,
        confirmation: Confirmation | None = None,
    ) -> Ranking:
        """Of scores that are not those of one reader. It has a leaderboard and verdicts, but no files or caveats."""
        ranking = cls(cast(TrialReader, None), combining)
        ranking._scored = _prepared(criterion, scores, combining, confirmation)
        return ranking

    def with_goal(self) -> Ranking:
        """Itself, if it has a metric and a mode. Without a mode the rows are only in the order of their last values."""
        self.reader.require_goal()
        return self

    @cached_property
    def _scored(self) -> _Scored:
        """The criterion and the scores are copies, since they depend on which trials are ranked together."""
        criterion = copy(self.reader.require_goal(needs_mode=False))
        self.reader.read()
        self.reader.require_metrics(is_ranking=True)
        self._training_runs = _training_runs(self.reader.scores) if criterion.mode else set()
        scores = [
            copy(score)
            for trial, score in self.reader.scores.items()
            # A sub-run that logged only other metrics takes no part.
            if trial not in self._training_runs and (not trial.part or any(c.steps.size for c in score.curves.values()))
        ]
        scores = one_rank_of_each_job(scores)
        # Whoever asks about excluded trials alone gets an answer, which begins by saying so.
        included = [score for score in scores if not score.trial.excluded] or scores
        return _prepared(criterion, included, self.combining)

    @property
    def criterion(self) -> Criterion:
        return self._scored.criterion

    @property
    def scores(self) -> list[TrialScore]:
        return self._scored.scores

    @property
    def trials(self) -> list[TrialInfo]:
        return [score.trial for score in self.scores]

    @cached_property
    def short_names(self) -> dict[str, str]:
        return short_names(self.trials)

    @property
    def grouping(self) -> Grouping:
        return self._scored.grouping

    @property
    def confirmation(self) -> Confirmation | None:
        return self._scored.confirmation

    @cached_property
    def board(self) -> Leaderboard:
        return Leaderboard(self.scores, self.criterion, self.grouping, self.confirmation)

    def regrouped(self, **changes: Any) -> Ranking:
        """The same trials, combined in another way."""
        return Ranking(self.reader, self.combining._replace(**changes))

    def with_seeds_combined(self) -> Ranking:
        """With a row for each config, even if the user asked for a row for each trial."""
        return self.regrouped(over=None) if self.combining.over == [] else self

    def by_task(self) -> Ranking:
        """With a row for each config on each task, whose values can be averaged and drawn."""
        if not self.grouping.has_tasks:
            return self
        return self.regrouped(
            over=[key for key in self.grouping.keys if key not in self.grouping.task_keys] or [TRIAL], across=()
        )

    def where(self, where: Where) -> Ranking:
        return Ranking(self.reader.where(where), self.combining)

    def top(self, count: int) -> Ranking:
        """The first rows. They keep the verdict and the caveats, which are about all rows."""
        verdict, caveats, fewer = self.verdict, self.caveats, copy(self)
        fewer.verdict, fewer.caveats, fewer.board = verdict, caveats, copy(self.board)
        fewer.board.rows = self.board.rows[:count]
        fewer._scored = self._scored._replace(scores=[member for row in fewer.board.rows for member in row.members])
        fewer.reader = self.reader.only(set(fewer.trials))
        vars(fewer).pop("importance", None)
        return fewer

    @cached_property
    def verdict(self) -> Verdict:
        verdict = self.verdict_among(self.board.rows)
        if self.criterion.mode and self.board.winner:
            verdict.text = " ".join([verdict.text, *self._collapse(self.board.winner), *self._tunes_choice()])
        if reasons := list(dict.fromkeys(filter(None, (trial.exclusion for trial in self.trials)))):
            verdict.text = f"A note excludes all of these trials ({listed(reasons)}). Among them: {verdict.text}"
        return verdict

    def verdict_among(self, rows: Sequence[Candidate], comparisons: int = 1) -> Verdict:
        """The significance level is divided by the number of ``comparisons`` (Bonferroni's correction)."""
        level = (self.confirmation.level if self.confirmation else LEVEL) / comparisons
        return Verdict(rows, self.criterion, self.grouping, self.name_of, level, self.confirmation)

    def _collapse(self, winner: Candidate) -> Iterator[str]:
        """A sentence, if the leader's peak is out of reach: its curve fell back, and no good checkpoint is left."""
        fallen = [member for member in winner.ranked if self.criterion.has_collapsed(member)]
        lost = []
        for member, found in zip(fallen, existing(member.checkpoints for member in fallen), strict=True):
            is_in_peak = (
                found
                and found.step is not None
                and member.stretch
                and member.stretch[0] <= found.step <= member.stretch[1]
            )
            if not (
                is_in_peak
                or (found and found.value is not None and not self.criterion.has_collapsed(member, found.value))
            ):
                lost.append(member)
        if lost:
            whose = (
                f"The curves of {len(lost)} of its {len(winner.ranked)} runs have" if self.grouping else "Its curve has"
            )
            yield f"{whose} since collapsed, and no checkpoint of the good part exists."

    def _tunes_choice(self) -> Iterator[str]:
        """A sentence, if Tune's ``get_best_result`` names a trial of another row. That goes by the last value."""
        rows = {member: row for row in self.board.rows for member in row.members}
        tunes = [score for score in rows if score.trial.trial_id and is_finite(score.last)]
        if tunes and not (self.grouping.has_tasks or self.confirmation):
            sign = 1 if self.criterion.mode == "min" else -1
            chosen = min(tunes, key=lambda score: sign * score.last)  # On a tie, the leader comes first.
            if (row := rows[chosen]) is not self.board.winner:
                name = self.name_of(row) + f" (trial {self.short_names[chosen.trial.name]})" * bool(self.grouping)
                yield f"Tune's get_best_result goes by a single last value, and picks {name} instead."

    def values_of(self, row: Candidate) -> FlatConfig:
        """A row's config, and its sweep where there are several that are kept apart."""
        return row.config | ({SWEEP: row.sweep} if row.sweep else {})

    def config_keys(self, names: Keys, argument: str) -> list[str]:
        """The keys of `values_of` that an argument names."""
        known = {key.removeprefix(CONFIG_PREFIX): key for row in self.board.rows for key in self.values_of(row)}
        keys = []
        for given in as_keys(names):
            name = given if given in known else given.removeprefix(CONFIG_PREFIX)
            if CONFIG_PREFIX + name in self.grouping.ignored:
                raise ValueError(f"{given!r} is averaged over, so it cannot be in {argument!r} too.")
            if name not in known:
                raise ValueError(f"No trial has the config key {given!r}.{suggestion(name, known)}")
            keys.append(known[name])
        return keys

    def name_of(self, row: Candidate) -> str:
        """A row's name in a sentence."""
        keys = self.board.keys.of(row.members[0].trial)
        whole = label(row.config, keys)
        if self.grouping:
            return row.name.replace(whole, self._short_label(row, keys)) if len(keys) > _FEW_KEYS else row.name
        text, name = self._short_label(row, keys) if len(keys) > _FEW_KEYS else whole, self.short_names[row.name]
        # PBT gives a trial many configs, so no one of them names it.
        is_useful = text and len(text) <= 2 * _MAX_LABEL and not row.members[0].has_exploits
        return f"{text} (trial {name})" if is_useful else f"Trial {name}"

    @cached_property
    def telling_keys(self) -> list[str]:
        """The config columns that vary. Where they are many, those that seem to decide the ranking come first."""
        keys, rows = self.board.keys.all, self.board.rows
        columns = {key: [row.config.get(key) for row in rows] for key in keys}
        return most_telling(columns, len(rows)) if len(keys) > _FEW_KEYS else keys

    def _short_label(self, row: Candidate, keys: Sequence[str]) -> str:
        """With the parameters that matter first. A long one has only those, and as many more as tell configs apart."""
        keys = [key for key in self.telling_keys if key in keys and key in row.config]
        if len(whole := label(row.config, keys)) <= _MAX_LABEL:
            return whole
        count = next((n for n in range(_KEYS_NAMED, len(keys)) if self._tells_apart(tuple(keys[:n]))), len(keys))
        return label(row.config, keys[:count]) + f" and {counted(len(keys) - count, 'more setting')}" * (
            count < len(keys)
        )

    def _tells_apart(self, keys: tuple[str, ...]) -> bool:
        """A single trial needs no more, since it is named too."""
        if self.grouping and keys not in self._are_distinct:
            labels = {(row.sweep, label(row.config, keys)) for row in self.board.rows}
            self._are_distinct[keys] = len(labels) == len(self.board.rows)
        return self._are_distinct.get(keys, True)

    @property
    def totals(self) -> str:
        """How many trials have each status, and how many diverged or were stopped early."""
        marks = {trial: "stopped early" for trial in self.trials if trial.stopped_early}
        marks |= {score.trial: "diverged" for score in self.scores if score.diverged and score.trial.is_sound}
        return f"{totals(self.trials, marks)}."

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The winner's best one."""
        return self.board.checkpoints([self.board.winner])[0] if self.board.winner else None

    @property
    def best_config(self) -> dict[str, Any] | None:
        return deepcopy(self.board.winner.members[0].nested_config) if self.board.winner else None

    @property
    def checkpoint_text(self) -> str | None:
        if self.checkpoint is None:
            return None
        folder, step, value = self.checkpoint
        facts = [f"{self.criterion.metric} {figure(value)}"] * (value is not None)
        facts += [f"at step {figure(step)}"] * (step is not None)
        return f"Best checkpoint: {folder}" + (f" ({' '.join(facts)})" if facts else "")

    @property
    def goal(self) -> dict[str, Any]:
        return {"metric": self.criterion.metric, "mode": self.criterion.mode}

    def answer(self) -> dict[str, Any]:
        """The verdict and all that goes with it, as plain data."""
        return {
            **self.goal,
            "verdict": self.verdict.text,
            "clear": self.verdict.is_clear,
            "contenders": [row.name for row in self.verdict.contenders],
            "caveats": [caveat.text for caveat in self.caveats],
            "winner_interval": self.verdict.interval,
        }

    def remarks(self) -> list[str]:
        """As sentences: the verdict, the caveats, and the checkpoint."""
        return [self.verdict.text, *(caveat.text for caveat in self.caveats), *filter(None, [self.checkpoint_text])]

    @cached_property
    def importance(self) -> Importance:
        return importance(self.scores, self.criterion, self.grouping)

    @property
    def _step_keys(self) -> list[str]:
        drawn = (score for score in self.scores if any(curve.steps.size for curve in score.curves.values()))
        return list(dict.fromkeys(score.step_key or STEP for score in drawn))

    @cached_property
    def x_label(self) -> str:
        """The name of the x axis, such as ``training_iteration``."""
        if len(keys := self._step_keys) > 1:
            log.warning("%s", _different_axes(keys))
        return " or ".join(keys) or STEP

    @cached_property
    def caveats(self) -> list[Caveat]:
        """What to doubt. A healthy sweep has none."""
        return [*self.caveats_of_the_trials, *self._caveats_of_the_leader()]

    @cached_property
    def caveats_of_the_trials(self) -> list[Caveat]:
        """The caveats that do not depend on which row leads."""
        files = self.reader.files
        return [
            *self._open_questions(),
            *self._exclusions(),
            *self._lost_trials(),
            *(Caveat(text, list(names)) for text, names in files.problems()),
            *map(Caveat, filter(None, [self.reader.shared_directories(), *self.grouping.caveats])),
            *self._repeats(),
            *self._incomparable_steps(),
        ]

    def _about(self, scores: Sequence[TrialScore], what: str, consequence: str = "") -> Iterator[Caveat]:
        if scores:
            names = [score.trial.name for score in scores]
            shown = listed([self.short_names[name] for name in names])
            yield Caveat(f"{len(names):,} of {counted(len(self.scores), 'trial')} {what}: {shown}.{consequence}", names)

    def _exclusions(self) -> Iterator[Caveat]:
        names, excluded = (
            short_names(self.reader.trials),
            [one for one in self.reader.trials if one.excluded and not one.is_further_rank],
        )
        for reason in dict.fromkeys(trial.exclusion for trial in excluded):
            own = [names[trial.name] for trial in excluded if trial.exclusion == reason]
            yield Caveat(f"A note excludes {counted(len(own), 'trial')} ({listed(own)}): {reason}")

    def _lost_trials(self) -> Iterator[Caveat]:
        sound, metric = [score for score in self.scores if score.trial.is_sound], self.criterion.metric
        left_out = " The means leave that out." if self.grouping else ""
        yield from self._about([score for score in self.scores if score.trial.status == FAILED], "failed", left_out)
        diverged, consequences = [score for score in sound if score.diverged], []
        if any(score.is_ranked for score in diverged):
            consequences.append(" Finite values still count.")
        if self.grouping and self.criterion.kind != "reach" and not all(score.is_ranked for score in diverged):
            is_skipped = self.criterion.kind in ("peak", "best")  # It had no finite value at all, like a failed trial.
            after = " A config with such a seed ranks after the others, by the mean of its remaining seeds."
            consequences.append(" The means leave out those without a value." if is_skipped else after)
        yield from self._about(
            diverged, f"diverged ({metric} exploded, or became NaN or infinite)", "".join(consequences)
        )
        live = [score for score in sound if score.trial.status in LIVE]
        yield from self._about(live, "had not ended", " The ranking may still change.")
        rest = [s for s in sound if not (s.is_ranked or s.diverged or s.left_out or s.trial.status in LIVE)]
        rest = [score for score in rest if score.trial.results is not None]  # The reader names the unreadable ones.
        unreached = [score for score in rest if self.criterion.kind == "reach" and score.value is not None]
        yield from self._about(unreached, "never reached the target", " That ranks last.")
        until = "" if self.reader.at is None else f" up to step {figure(self.reader.at)}"
        yield from self._about([s for s in rest if s not in unreached], f"had no number for {metric}{until}", left_out)
        if short := [row for row in self.board.rows if row.absent]:
            names = listed([f"{row.name} ({row.absent})" for row in short])
            yield Caveat(f"Seeds that the other configs ran are missing from {names}.")

    def _open_questions(self) -> Iterator[Caveat]:
        trials = defaultdict(list)
        for trial, reason in open_questions(self.board.rows):
            trials[reason].append(trial.name)
        for reason, names in islice(trials.items(), _MAX_QUESTIONS):
            yield Caveat(f"It is open whether {listed(names)} is one run: {reason}.", names)

    def _repeats(self) -> Iterator[Caveat]:
        """Caveats for trials that are not what a seed should be."""
        for reason, what in (
            ("repeat", "only repeated another"),
            ("short", "ran less than half as long as other seeds"),
        ):
            yield from self._about([s for s in self.scores if s.left_out == reason], what, " The means leave that out.")
        if self.grouping and TRIAL not in self.grouping.keys:
            runs = [
                (row, m.trial.sweep, self.grouping.seed_of(m.trial))
                for row in self.board.rows
                for m in row.ranked
                if not m.trial.is_foreign
            ]
            if repeats := len(runs) - len(set(runs)):
                yield Caveat(
                    f"{counted(repeats, 'trial')} repeated the config and seed of another; each counts as a seed."
                )
        if self._training_runs:
            yield Caveat(
                "Keras's train runs are left out, since each is the same trial as the validation run beside it."
            )
        if self.grouping.task_keys and not self.grouping:
            noun = self.grouping.task_noun
            yield Caveat(
                f"Each {noun} has its own scale, so this order mostly shows that; --where {noun}=... chooses one."
            )

    def _incomparable_steps(self) -> Iterator[Caveat]:
        """Caveats for trials whose steps are not comparable."""
        if len(self._step_keys) > 1:
            yield Caveat(_different_axes(self._step_keys))
        if shared := self.criterion.shared_steps:
            longest = max(score.curves[self.criterion.metric].steps.max(initial=0) for score in self.scores)
            if shared[1] - shared[0] < (longest - shared[0]) / 2:
                advice = "--where 'step>=N' leaves the short ones out"
                yield Caveat(
                    f"The trials share only the steps up to {figure(shared[1])}, of {figure(longest.item())}; {advice}."
                )

    def _better_checkpoint(self) -> Iterator[Caveat]:
        """A caveat if the winner saved no checkpoint while it was good, so that another trial's is better."""
        if self.grouping or self.criterion.kind not in ("peak", "best") or self.criterion.is_averaged:
            return
        if not self.checkpoint or self.checkpoint.value is None:
            return
        sign, own = self.criterion.sign, self.checkpoint.value
        rows = [row for row in self.board.rows if row.is_ranked and sign * row.value < sign * own]
        found = [
            (one, row)
            for one, row in zip(self.board.checkpoints(rows), rows, strict=True)
            if one and one.value is not None
        ]
        best, row = min(found, key=lambda pair: sign * pair[0].value, default=(self.checkpoint, None))
        if row and sign * best.value < sign * own:
            scores = f"{figure(best.value)}, against the winner's {figure(own)}"
            yield Caveat(f"Another trial has a better checkpoint ({scores}): {best.folder}", [row.name])

    def _caveats_of_the_leader(self) -> Iterator[Caveat]:
        if self.criterion.mode and (unfair := self.verdict.unfair):
            names = listed([f"{self.name_of(match.rival)} (--at {figure(match.fair_step)})" for match in unfair])
            trials = [member.trial.name for match in unfair for member in match.rival.members]
            yield Caveat(f"The budgets differ, and with as many steps as the leader these might win: {names}.", trials)
        if self.criterion.mode and not self.grouping and (failed := self.verdict.better_but_failed):
            names = listed([f"{self.short_names[row.name]} ({figure(row.value)})" for row in failed])
            yield Caveat(f"These did better than the leader before they failed: {names}.", [row.name for row in failed])
        yield from self._better_checkpoint()
        for name in self.criterion.metrics[1:] if self.board.winner else ():
            members = self.board.winner.ranked if self.board.winner else []
            if stale := [m for m in members if name in m.further and m.further[name][1] != m.step]:
                step, own = figure(stale[0].further[name][1]), figure(stale[0].step)
                text = f"The leader's {name} is of step {step}, since none was logged at step {own}, where it won."
                yield Caveat(text, [member.trial.name for member in stale])


def second_against_first(first: Ranking, second: Ranking) -> tuple[str, bool]:
    """Whether the second sweep's winner is better than the first's: in a few sentences, and whether that is clear."""
    if first.criterion.name != second.criterion.name:
        return "The results are not compared, since the goals differ; give --metric and --mode.", False
    sides = {"the first": first, "the second": second}
    scores = [
        replace(member, trial=replace(member.trial, sweep=side))
        for side, ranking in sides.items()
        for member in ranking.board.rows[0].members
    ]
    groupings = [ranking.grouping for ranking in sides.values()]
    seeds = [key for key in varying_keys([score.config for score in scores]) if is_seed(key)]
    over = list(dict.fromkeys([*seeds, *(key for own in groupings for key in own.keys)])) if any(groupings) else []
    both = Ranking.of_scores(
        copy(first.criterion), scores, Combining(over, [k for own in groupings for k in own.task_keys], SWEEP)
    )
    side_of = {row: row.members[0].trial.sweep for row in both.board.rows}

    def name_of(row: Candidate) -> str:
        own = sides[side_of[row]]
        return side_of[row] + f" ({own.name_of(own.board.rows[0])})" * (len(own.board.rows) > 1)

    # The best of several configs has had as many chances to be ahead by luck, unless fresh seeds have confirmed it.
    ahead = sides[side_of[both.board.rows[0]]]
    level = ahead.confirmation.level if ahead.confirmation else LEVEL / sum(row.is_ranked for row in ahead.board.rows)
    verdict = Verdict(both.board.rows, both.criterion, both.grouping, name_of, level, None)
    how = "better" if ahead is second else "worse"
    answer = f"The second is clearly {how}." if verdict.is_clear else "Neither is clearly better."
    return f"{answer} {verdict.text[0].upper()}{verdict.text[1:]}", verdict.is_clear


def one_rank_of_each_job(scores: list[TrialScore]) -> list[TrialScore]:
    """The ranks of a distributed job are one trial, not seeds. The lowest that logged the metric stands for it."""
    jobs = {score: job_of(score.trial) for score in scores if score.trial.rank is not None}
    chosen: dict[Any, int | None] = {}
    for score in sorted(jobs, key=lambda score: (score.last is None, score.trial.rank)):
        chosen.setdefault(jobs[score], score.trial.rank)
    return [score for score in scores if score not in jobs or score.trial.rank == chosen[jobs[score]]]


def _training_runs(scores: Mapping[TrialInfo, TrialScore]) -> set[TrialInfo]:
    """Keras logs one model into two directories, ``train`` and ``validation``. It is judged by the second."""
    validated = {
        t.folder.parent for t, score in scores.items() if t.folder.name == "validation" and score.best is not None
    }
    return {trial for trial in scores if trial.folder.name == "train" and trial.folder.parent in validated}


def _different_axes(keys: Sequence[str]) -> str:
    return f"The trials' steps count different things ({', '.join(keys)}); --x chooses one for all."
