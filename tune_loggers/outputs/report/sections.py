"""The sections that repeat what ``show``, ``suggest``, ``table`` and the verdict say."""

from __future__ import annotations

import shlex
from collections import defaultdict
from typing import Any, NamedTuple

from tune_loggers.analysis.names import domain_text
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import is_finite
from tune_loggers.analysis.suggest import Suggestion, suggest
from tune_loggers.analysis.table import Table
from tune_loggers.core.text import figure

_MAX_TABLE_COLUMNS = 24


class CodeVersion(NamedTuple):
    """One state of the code. Its diff never goes into the page."""

    trials: list[int]
    facts: dict[str, str]
    packages: dict[str, str]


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


def origins(ranking: Ranking) -> list[CodeVersion]:
    """The leader's first. A trial that was restored with other code has several."""
    found: dict[tuple[Any, Any], CodeVersion] = {}
    indices = {score: index for index, score in enumerate(ranking.scores)}
    for score in (member for row in ranking.board.rows for member in row.members):
        by_code = {(one.get("commit"), one.get("diff_id")): one for one in score.trial.record.origins}
        for code, origin in by_code.items():
            if code not in found:
                found[code] = CodeVersion([], _origin_facts(origin), origin.get("packages") or {})
            found[code].trials.append(indices[score])
    return list(found.values())


def _origin_facts(origin: dict[str, Any]) -> dict[str, str]:
    facts = {
        "command": shlex.join(origin.get("command") or ()),
        **{name: origin.get(name) for name in ("directory", "commit", "branch")},
        "changes": "diff_id" in origin and "The code had uncommitted changes; 'tune-loggers show --diff' prints them.",
        **{name.replace("_", " "): origin.get(name) for name in ("no_commit", "no_diff")},
        "left out of the diff": ", ".join(origin.get("left_out") or ()),
        **{name: origin.get(name) for name in ("python", "host")},
    }
    return {name: str(value) for name, value in facts.items() if value}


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
        outcome = (
            "leads" if row is ranking.board.winner else outcome + ", and dropped" * (row.name in confirmation.dropped)
        )
        searched = confirmation.finalists[row.name]
        found.append(Finalist(ranking.name_of(row), searched, row.value, interval, row.figures["count"], outcome))
    return found


def table_by_environment(ranking: Ranking) -> Table | None:
    """A row for each value of a key such as ``env`` or ``dataset``, and a column for each config that ran there."""
    if not (rows := ranking.grouping.task_keys):
        return None
    ranking = ranking.by_task() if ranking.grouping else ranking.regrouped(over=None).by_task()
    columns = [key for key in ranking.board.keys.all if key not in rows and not _follows(ranking, key, rows)]
    configs = {repr([row.config.get(key) for key in columns]) for row in ranking.board.rows}
    if not 1 < len(configs) <= _MAX_TABLE_COLUMNS:
        return None
    try:
        return Table(ranking, rows, columns)
    except ValueError:  # Something besides the config varies within a cell, such as the sweep.
        return None


def _follows(ranking: Ranking, key: str, others: list[str]) -> bool:
    """Whether the ``others`` settle this key's value, as an environment does its own settings."""
    configs = [row.config for row in ranking.board.rows]
    counts = [len({repr([config.get(one) for one in keys]) for config in configs}) for keys in (others, [*others, key])]
    return counts[0] == counts[1]
