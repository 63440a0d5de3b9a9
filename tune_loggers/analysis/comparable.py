"""Make trials comparable before they are ranked: find those that were cut short, and those that only repeat another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tune_loggers.analysis.leaderboard import by_task
from tune_loggers.analysis.scores import SAME_LENGTH, Criterion, TrialScore, sample_of
from tune_loggers.analysis.seeds import Grouping, identity, varying_keys
from tune_loggers.formats.record import FINISHED, OPENED, UNKNOWN


def mark_those_cut_short(scores: Sequence[TrialScore], grouping: Grouping) -> None:
    """Ray's own logs do not say which trials a scheduler stopped. There, it shows in many ending at a few lengths."""
    alike: dict[tuple[str, str], list[TrialScore]] = defaultdict(list)
    for score in scores:
        if score.trial.is_sound and score.length and not score.diverged:
            alike[score.trial.sweep, grouping.task_of(score.trial)].append(score)
    for own in alike.values():
        step, results = max(score.length for score in own), max(score.trial.results or 0 for score in own)
        short = [s for s in own if s.length < SAME_LENGTH * step and (s.trial.results or 0) < SAME_LENGTH * results]
        unrecorded = [score for score in short if not score.trial.record]
        has_rungs = len(unrecorded) >= 2 * len({score.trial.results for score in unrecorded})
        is_guessed = bool(unrecorded) and not _has_length_of_its_config(own)
        for score in short:
            is_known = score.trial.was_stopped or score.trial.status not in (FINISHED, UNKNOWN)
            score.is_cut_short = is_known or (
                is_guessed and not score.trial.record and (has_rungs or _was_improving(score))
            )


def _has_length_of_its_config(scores: Sequence[TrialScore]) -> bool:
    """Whether a key such as ``epochs`` settles how many results each trial has."""
    for key in varying_keys([score.config for score in scores]):
        pairs = {(identity(score.config.get(key)), score.trial.results) for score in scores}
        if len(pairs) == len({value for value, _ in pairs}) == len({results for _, results in pairs}) < len(scores):
            return True
    return False


def _was_improving(score: TrialScore) -> bool:
    return score.best is not None and score.best == score.last


def _make_comparable(seeds: list[TrialScore], criterion: Criterion, grouping: Grouping) -> None:
    """Change the scores of one config's runs on one task, so that their mean and spread mean what they seem to."""
    firsts: dict[Any, TrialScore] = {}
    for score in sorted(seeds, key=lambda score: -score.length):
        values = score.curves[criterion.metric].values
        # A whole curve that recurs is the same run, even under another seed. A flat one may recur by chance.
        seed = None if len(np.unique(values[np.isfinite(values)][:100])) > 2 else grouping.seed_of(score.trial)
        # A run that two machines continued is stored twice, with one first opening.
        opening = next(score.trial.record.of_kind(OPENED), {}).get("writer", {}).get("id") or id(score)
        if any(firsts.setdefault(same, score) is not score for same in [(seed, values.tobytes()), opening]):
            score.left_out, score.value = "repeat", None
    if criterion.kind in ("auc", "reach") or not (seeds := [score for score in seeds if score.is_ranked]):
        return
    longest = max(score.length for score in seeds)
    full = sample_of([score.value for score in seeds if score.length >= SAME_LENGTH * longest]).mean
    # A seed that ended early because it had converged, or had done as well as the others, keeps its own value.
    short = [s for s in seeds if s.length < SAME_LENGTH * longest and (s.is_cut_short or _was_improving(s))]
    short = [score for score in short if criterion.sign * score.value > criterion.sign * full]
    shared = min((score.length for score in short if score.length >= longest / 2), default=longest)
    for score in seeds:
        if score in short and score.length < shared:
            score.left_out, score.value = "short", None
        elif shared < longest and score.length > shared:
            score.value, score.length = criterion.value_of(score.curves[criterion.metric].until(shared)), shared


def prepare_seeds(scores: Sequence[TrialScore], criterion: Criterion, grouping: Grouping) -> None:
    """Count identical reruns once, and read a config's seeds at a step that they share."""
    by_trial = {score.trial: score for score in scores}
    for group in grouping.groups:
        for seeds in by_task([by_trial[trial] for trial in group.members], grouping).values():
            _make_comparable([score for score in seeds if score.is_ranked], criterion, grouping)
