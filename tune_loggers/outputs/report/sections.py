"""The report's sections of text, which repeat what the commands say, and explain the statistical terms."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any, NamedTuple

from tune_loggers.analysis.names import domain_text
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import is_finite
from tune_loggers.analysis.seeds import identities, settles
from tune_loggers.analysis.suggest import Suggestion, suggest
from tune_loggers.analysis.table import Table
from tune_loggers.core.text import figure
from tune_loggers.outputs.describe import origin_facts

_MAX_TABLE_COLUMNS = 24

# A pattern that shows the term in a text, the term, and its meaning.
_TERMS = [
    (r"\bseeds?\b|\brepeats\b", "seed", "One run of a config, with its own random numbers. Seeds differ only by luck."),
    (
        r"clearly (ahead|behind|better|worse)",
        "clearly",
        "If the configs were equally good, so large a difference would come up in at most 5% of sweeps.",
    ),
    (
        r"cannot be told|contender",
        "cannot be told from",
        "The difference is small enough to be luck. More seeds may decide it. Such configs are the contenders.",
    ),
    (r"\bp [=<]", "p", "How often equal configs would differ by this much. The smaller it is, the surer the lead."),
    (
        r"t-test",
        "t-test",
        "It weighs the difference of two means against how much the seeds vary. Paired: seed by seed.",
    ),
    (r"interval|95%", "95% interval", "A range around the seeds' mean that holds the true mean in 95% of sweeps."),
    (r"±|deviation", "±, standard deviation", "How far a single seed typically is from the mean."),
    (
        r"\bpeak\b|best stretch",
        "peak, best stretch",
        "The mean of the best part of a curve. A noisier curve gets a longer part, so one lucky value cannot win.",
    ),
    (r"\bbest_step\b", "best, best_step, last", "A curve's best single value, the step of that, and its last value."),
    (r"rank mean|ranked within", "rank", "A config's place within each task, from 0 (worst) to 1 (best), averaged."),
    (r"untested|flatter", "untested", "It has too few seeds to tell skill from luck, so its value is likely too good."),
    (r"diverged", "diverged", "The metric became NaN or infinite, or exploded."),
    (r"stopped.early", "stopped early", "A scheduler or a stopper ended the trial before the others' length."),
    (r"(?i)pareto", "Pareto front", "Those that no other matches in every metric and beats in one."),
    (r"random forest", "random forest", "A model that learns to predict a trial's rank from its parameters."),
    (
        r"permutation test",
        "permutation test, evident",
        "The results are shuffled many times. An effect is evident if shuffled results rarely show one as large.",
    ),
    (
        r"fresh seed",
        "fresh seeds",
        "Seeds that played no part in choosing the config, so luck has not raised its value.",
    ),
    (
        r"Smoothing",
        "smoothing",
        "A moving average, as in TensorBoard. The higher its weight, the further it looks back.",
    ),
]


def recorded_goals(ranking: Ranking) -> list[str]:
    goals = dict.fromkeys(filter(None, (trial.record.goal for trial in ranking.trials)))
    verbs = {"min": "minimise", "max": "maximise"}
    return [
        ", ".join(f"{verbs[mode]} {name}" for name, mode in zip(*goal, strict=False)) or ", ".join(goal.metrics)
        for goal in goals
    ]


def search_space(ranking: Ranking) -> dict[str, str]:
    """By key, in words. Sweeps that are shown together may each have had their own."""
    texts: dict[str, dict[str, None]] = defaultdict(dict)
    for trial in ranking.trials:
        for key, domain in trial.record.search_space.items():
            texts[key][domain_text(domain)] = None
    return {key: "; or ".join(own) for key, own in texts.items()}


def origins(ranking: Ranking) -> list[dict[str, Any]]:
    """Each state of the code, the leader's first. A trial that was restored with other code has several."""
    found: dict[tuple[Any, Any], dict[str, Any]] = {}
    indices = {score: index for index, score in enumerate(ranking.scores)}
    for score in (member for row in ranking.board.rows for member in row.members):
        by_code = {(one.get("commit"), one.get("diff_id")): one for one in score.trial.record.origins}
        for code, origin in by_code.items():
            if code not in found:  # The diff itself never goes into the page.
                changes = "The code had uncommitted changes; 'tune-loggers show --diff' prints them."
                facts = origin_facts(origin, changes if "diff_id" in origin else None)
                found[code] = {"trials": [], "facts": facts, "packages": origin.get("packages")}
            found[code]["trials"].append(indices[score])
    return list(found.values())


def next_sweep(ranking: Ranking) -> Suggestion:
    try:
        return suggest(ranking)
    except ValueError as error:  # The sweeps are unrelated.
        return Suggestion([], {}, {}, f"There is no advice. {error}", [])


class Finalist(NamedTuple):
    name: str
    searched: Any
    value: Any
    interval: str | None
    seeds: int
    outcome: str


def finalists(ranking: Ranking) -> list[Finalist]:
    """The configs that were rerun to confirm a search, the best first."""
    if not (confirmation := ranking.confirmation):
        return []
    found, contenders = [], ranking.verdict.contenders
    for row in (row for row in ranking.board.rows if row.name in confirmation.finalists):
        ends = [row.figures.get(f"{ranking.criterion.column}/{end}") for end in ("ci_low", "ci_high")]
        interval = " to ".join(map(figure, ends)) if all(map(is_finite, ends)) else None
        outcome = "cannot be told from the leader" if row in contenders else "behind"
        outcome += ", and dropped" if row.name in confirmation.dropped else ""
        outcome = "leads" if row is ranking.board.winner else outcome
        searched = confirmation.finalists[row.name]
        found.append(Finalist(ranking.name_of(row), searched, row.value, interval, row.figures["count"], outcome))
    return found


def table_by_environment(ranking: Ranking) -> Table | None:
    """A row for each value of a key such as ``env`` or ``dataset``, and a column for each config that ran there."""
    if not (rows := ranking.grouping.task_keys):
        return None
    ranking = ranking.by_task() if ranking.grouping else ranking.regrouped(over=None).by_task()
    configs = [row.config for row in ranking.board.rows]
    # An environment may settle some keys, such as its own horizon.
    columns = [key for key in ranking.board.keys.all if key not in rows and not settles(configs, rows, key)]
    if not 1 < len({identities(config, columns) for config in configs}) <= _MAX_TABLE_COLUMNS:
        return None
    try:
        return Table(ranking, rows, columns)
    except ValueError:  # Something besides the config varies within a cell, such as the sweep.
        return None


def terms_in(text: str) -> dict[str, str]:
    """Each section explains those that it uses.

    >>> list(terms_in("lr=1 is clearly ahead (p = 0.01)"))
    ['clearly', 'p']
    """
    return {term: meaning for pattern, term, meaning in _TERMS if re.search(pattern, text)}
