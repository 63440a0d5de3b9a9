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

from tune_loggers.analysis.names import domain_text
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.space import param_space_source
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.core.options import Globs
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted, listed
from tune_loggers.formats.record import FAILED, REPLACED
from tune_loggers.outputs.destination import OutputFile
from tune_loggers.outputs.report import sections
from tune_loggers.outputs.report.content import MAX_AXES, Content
from tune_loggers.outputs.report.curves import SMOOTHING_WEIGHTS, Curves, read_curves
from tune_loggers.outputs.terminal import cell
from tune_loggers.reading.statuses import TrialInfo
from tune_loggers.storage.location import StrPath

_HERE = Path(__file__).parent
_MAX_NOTES = 30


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
        page = _render(ranking, read_curves(ranking.with_goal(), include), title, warnings)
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
    functions = (counted, domain_text, param_space_source, sections.terms_in)
    environment.globals.update({function.__name__: function for function in functions})
    return environment.from_string(_text(_HERE / "page.html")).render(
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
        finalists=sections.finalists(ranking),
        goals=sections.recorded_goals(ranking),
        search_space=sections.search_space(ranking),
        origins=sections.origins(ranking),
        next_sweep=sections.next_sweep(ranking),
        by_environment=sections.table_by_environment(ranking),
        config_prefix=CONFIG_PREFIX,
        max_axes=MAX_AXES,
        smoothing_weights=SMOOTHING_WEIGHTS,
        # Inside a script element only "<" means anything to HTML, and JSON can spell that another way.
        data=json.dumps(content.data(), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c"),
        style=_text(_HERE / "page.css"),
        script=_script(),
    )


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _script() -> str:
    """All scripts as one module, since the page is one file. Only data.js and main.js run code as they load."""
    paths = sorted((_HERE / "scripts").glob("*.js"), key=lambda p: (p.stem != "data", p.stem == "main", p.stem))
    return re.sub(r"^import [^;]*;\n|^export ", "", "\n".join(map(_text, paths)), flags=re.MULTILINE)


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
    """Errors from one line that differ only in their numbers, such as sizes, are one kind. The commonest first."""
    kinds = defaultdict(list)
    for trial in content.ranking.trials:
        if trial.status == FAILED:
            place = next((line for line in content.traceback_of(trial)[::-1] if line.startswith('  File "')), "")
            kinds[place, re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?", "0", trial.error or "")].append(trial)
    return sorted(kinds.values(), key=len, reverse=True)
