"""Fill in the page's template, with its data, styles and scripts."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path

from tune_loggers.analysis.names import counted, domain_text, listed
from tune_loggers.analysis.sweep import Sweep
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.formats.record import FAILED, REPLACED
from tune_loggers.outputs.report import sections
from tune_loggers.outputs.report.content import MAX_AXES, Content
from tune_loggers.outputs.report.curves import SMOOTHING_WEIGHTS, Curves
from tune_loggers.outputs.suggest import param_space_source
from tune_loggers.outputs.terminal import cell
from tune_loggers.reading.statuses import TrialInfo

_HERE = Path(__file__).parent
_MAX_NOTES = 30


def require_extra() -> None:
    if missing := [name for name in ("jinja2", "sklearn") if not find_spec(name)]:
        raise ImportError(f"The report needs {', '.join(missing)}: install the 'report' extra.")


def render(sweep: Sweep, curves: Curves, title: str | None, warnings: Sequence[str]) -> str:
    """``warnings`` may still grow meanwhile."""
    import jinja2

    content = Content(sweep, curves)
    # Every value is shown as a table's cell would be, and escaped. Only what is marked safe is not.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda value: value if hasattr(value, "__html__") else cell(value)
    functions = (counted, domain_text, param_space_source)
    environment.globals.update({function.__name__: function for function in functions})
    return environment.from_string(_text(_HERE / "page.html")).render(
        title=title or listed(sorted({trial.sweep for trial in sweep.trials})),
        made=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        sweep=sweep,
        content=content,
        caveats=[(one.text, [content.indices[n] for n in one.trials if n in content.indices]) for one in sweep.caveats],
        notes=_notes(sweep, warnings),
        importance=[row for row in sweep.importance.table.to_pylist() if not math.isnan(row["importance"])],
        failures=_failures(sweep),
        goals=sections.recorded_goals(sweep),
        search_space=sections.search_space(sweep),
        origins=sections.origins(sweep),
        next_sweep=sections.next_sweep(sweep),
        by_environment=sections.table_by_environment(sweep),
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
    """The modules as one, since a page of one file cannot import. Only data.js and main.js run code as they load."""
    paths = sorted((_HERE / "scripts").glob("*.js"), key=lambda p: (p.stem != "data", p.stem == "main", p.stem))
    return re.sub(r"^import [^;]*;\n|^export ", "", "\n".join(map(_text, paths)), flags=re.MULTILINE)


def _notes(sweep: Sweep, warnings: Sequence[str]) -> list[str]:
    """What else a reader who does not see the terminal should know, besides the caveats."""
    conditions = sweep.reader.filter.texts
    notes = [f"Only trials with {' and '.join(conditions)} are shown."] * bool(conditions)
    if sweep.reader.at is not None:
        notes.append(f"Only results up to step {cell(sweep.reader.at)} count.")
    if replaced := [sweep.short_names[trial.name] for trial in sweep.trials if trial.status == REPLACED]:
        notes.append(f"Not ranked, since Tune replaced them: {listed(replaced)}.")
    said = {caveat.text for caveat in sweep.caveats}
    notes = [note for note in dict.fromkeys([*notes, *warnings]) if note not in said]
    return notes[:_MAX_NOTES] + [f"There were {len(notes) - _MAX_NOTES:,} more warnings."] * (len(notes) > _MAX_NOTES)


def _failures(sweep: Sweep) -> list[list[TrialInfo]]:
    """Errors that differ only in their numbers, such as sizes and addresses, are one kind. The commonest first."""
    kinds = defaultdict(list)
    for trial in sweep.trials:
        if trial.status == FAILED:
            kinds[re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?", "0", trial.error or "")].append(trial)
    return sorted(kinds.values(), key=len, reverse=True)
