"""A sweep as one HTML file. Python works out every figure; the page's scripts only show them."""

from __future__ import annotations

import html
import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from tune_loggers.analysis.names import domain_text
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import is_finite
from tune_loggers.analysis.seeds import identities, settles
from tune_loggers.analysis.space import param_space_source
from tune_loggers.analysis.suggest import Suggestion, suggest
from tune_loggers.analysis.table import Table
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, figure, listed
from tune_loggers.formats.record import FAILED, REPLACED
from tune_loggers.outputs.describe import origin_facts
from tune_loggers.outputs.destination import OutputFile
from tune_loggers.outputs.report.content import MAX_AXES, Content
from tune_loggers.outputs.report.curves import SMOOTHING_WEIGHTS, Curves
from tune_loggers.outputs.terminal import cell
from tune_loggers.reading.statuses import TrialInfo
from tune_loggers.storage.location import StrPath

_HERE = Path(__file__).parent
_MAX_NOTES = 30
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


class Report:
    """What `Sweep.report` returns. A notebook shows it inline."""

    def __init__(self, page: str, path: str | None) -> None:
        self.html = page
        self.path = path

    def __repr__(self) -> str:
        return f"<Report at {self.path}>" if self.path else "<Report>"

    def _repr_html_(self) -> str:
        # In a frame of its own, so that the notebook's styles and scripts and the report's leave each other alone.
        return (
            f'<iframe title="Sweep report" sandbox="allow-scripts allow-downloads" srcdoc="{html.escape(self.html)}" '
            'style="width: 100%; height: 800px; border: 0"></iframe>'
        )


def make_report(ranking: Ranking, include: Globs, title: str | None, output: StrPath | None, force: bool) -> Report:
    if missing := [name for name in ("jinja2", "sklearn") if not find_spec(name)]:
        raise ImportError(f"The report needs {', '.join(missing)}: install the 'report' extra.")
    target = None if output is None else OutputFile(output, (".html", ".htm"), force)
    with _warnings() as warnings:
        page = _render(ranking, Curves(ranking.with_goal(), include), title, warnings)
    if target is not None:
        with target.writing() as temporary, open(temporary, "w", encoding="utf-8", errors="backslashreplace") as file:
            file.write(page)
    return Report(page, target.path if target else None)


@contextmanager
def _warnings() -> Iterator[list[str]]:
    """Collect the warnings that are logged, since whoever is sent the report cannot see the terminal."""
    seen: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            seen.append(record.getMessage())
        return True

    log.addFilter(note)  # Not a handler: with one, Python would stop printing the warnings by default.
    try:
        yield seen
    finally:
        log.removeFilter(note)


def _render(ranking: Ranking, curves: Curves, title: str | None, warnings: Sequence[str]) -> str:
    """Fill in the page's template. The list ``warnings`` may still grow while its sections are worked out."""
    import jinja2

    content = Content(ranking, curves)
    # Every value is shown as a table's cell would be, and escaped. Only what is marked safe is not.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda value: value if hasattr(value, "__html__") else cell(value)
    functions = (counted, domain_text, param_space_source, terms_in)
    environment.globals.update({function.__name__: function for function in functions})
    return environment.from_string(_read_text(_HERE / "page.html")).render(
        title=title or listed(sorted({trial.sweep for trial in ranking.trials})),
        made=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        ranking=ranking,
        content=content,
        caveats=[
            (one.text, [content.indices[n] for n in one.trials if n in content.indices]) for one in ranking.caveats
        ],
        notes=[*(f"Note: {note.text}" for note in content.shared_notes if note.text), *_notes(ranking, warnings)],
        importance=[row for row in ranking.importance.table.to_pylist() if not math.isnan(row["importance"])],
        failures=_failures(content),
        finalists=finalists(ranking),
        goals=recorded_goals(ranking),
        search_space=search_space(ranking),
        origins=origins(ranking),
        next_sweep=next_sweep(ranking),
        by_environment=table_by_environment(ranking),
        config_prefix=CONFIG_PREFIX,
        max_axes=MAX_AXES,
        smoothing_weights=SMOOTHING_WEIGHTS,
        # Inside a script element only "<" means anything to HTML, and JSON can spell that another way.
        data=json.dumps(content.data(), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        style=_read_text(_HERE / "page.css"),
        script=_script(),
    )


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _script() -> str:
    """All scripts as one module, since the page is one file. Only data.js and main.js run code as they load."""
    paths = sorted((_HERE / "scripts").glob("*.js"), key=lambda p: (p.stem != "data", p.stem == "main", p.stem))
    return re.sub(r"^import [^;]*;\n|^export ", "", "\n".join(map(_read_text, paths)), flags=re.MULTILINE)


def _notes(ranking: Ranking, warnings: Sequence[str]) -> list[str]:
    """What else a reader who does not see the terminal should know, besides the caveats."""
    conditions = ranking.reader.filter.texts
    notes = [f"Only trials with {' and '.join(conditions)} are shown."] if conditions else []
    if ranking.reader.at is not None:
        notes.append(f"Only results up to step {cell(ranking.reader.at)} count.")
    if replaced := [ranking.short_names[trial.name] for trial in ranking.trials if trial.status == REPLACED]:
        notes.append(f"Not ranked, since Tune replaced them: {listed(replaced)}.")
    said = {caveat.text for caveat in ranking.caveats}
    notes = [note for note in dict.fromkeys([*notes, *warnings]) if note not in said]
    more = len(notes) - _MAX_NOTES
    return [*notes[:_MAX_NOTES], f"There were {more:,} more warnings."] if more > 0 else notes


def _failures(content: Content) -> list[list[TrialInfo]]:
    """The failed trials by kind of error, commonest first. Errors from one line may differ in their numbers."""
    kinds = defaultdict(list)
    for trial in content.ranking.trials:
        if trial.status == FAILED:
            place = next((line for line in content.traceback_of(trial)[::-1] if line.startswith('  File "')), "")
            kinds[place, re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?", "0", trial.error or "")].append(trial)
    return sorted(kinds.values(), key=len, reverse=True)


def recorded_goals(ranking: Ranking) -> list[str]:
    goals = dict.fromkeys(filter(None, (trial.record.goal for trial in ranking.trials)))
    verbs = {"min": "minimise", "max": "maximise"}
    return [
        ", ".join(f"{verbs[mode]} {name}" for name, mode in zip(*goal, strict=False)) or ", ".join(goal.metrics)
        for goal in goals
    ]


def search_space(ranking: Ranking) -> dict[str, str]:
    """How each key was searched, in words. Sweeps that are shown together may each have had their own space."""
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


class FinalistRow(NamedTuple):
    name: str
    searched: Any
    value: Any
    interval: str | None
    seeds: int
    outcome: str


def finalists(ranking: Ranking) -> list[FinalistRow]:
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
        found.append(FinalistRow(ranking.name_of(row), searched, row.value, interval, row.figures["count"], outcome))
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
    """The technical terms in a text, with their meanings. Each section of the page explains its own.

    >>> list(terms_in("lr=1 is clearly ahead (p = 0.01)"))
    ['clearly', 'p']
    """
    return {term: meaning for pattern, term, meaning in _TERMS if re.search(pattern, text)}
