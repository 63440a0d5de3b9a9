"""Put the findings into words, and fill in the page's template."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime, timezone
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tune_loggers.analysis.names import counted, listed
from tune_loggers.analysis.seeds import varying_keys
from tune_loggers.analysis.sweep import Sweep
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.formats.record import FAILED, REPLACED
from tune_loggers.outputs.report.content import MAX_AXES, page_data, parameter_axes
from tune_loggers.outputs.report.findings import Findings
from tune_loggers.outputs.report.packing import PackedCurves
from tune_loggers.outputs.terminal import cell

_HERE = Path(__file__).parent
_SCRIPTS = ("common.js", "scales.js", "table.js", "curves.js", "parameters.js", "descent.js")
_MAX_NOTES = 30


def require_extra() -> None:
    if missing := [name for name in ("bokeh", "jinja2", "sklearn") if not find_spec(name)]:
        raise ImportError(f"The report needs {', '.join(missing)}: install the 'report' extra.")


def render(findings: Findings, title: str | None, warnings: Sequence[str]) -> str:
    import jinja2

    sweep, curves = findings.sweep, PackedCurves(findings)
    lineage, axes = findings.lineage, len(parameter_axes(findings))
    # Every value is shown as a table's cell would be, and then escaped. Only what is marked safe is not.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda value: value if hasattr(value, "__html__") else cell(value)
    # Inside a script element only "<" means anything to HTML, and JSON can spell that another way.
    data = json.dumps(page_data(findings, curves), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return environment.from_string(_text(_HERE / "page.html")).render(
        title=title or listed(sorted({trial.sweep for trial in sweep.trials})),
        made=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        sweep=sweep,
        notes=_notes(sweep, warnings),
        has_curves=bool(curves.metrics),
        curves_note=curves.note,
        has_parameters=axes > 0 and len(sweep.trials) > 1,
        axes_note=f"The charts show the {MAX_AXES} most important of {axes} parameters." if axes > MAX_AXES else "",
        importance=[row for row in sweep.importance.table.to_pylist() if not math.isnan(row["importance"])],
        failures=_failures(sweep),
        lineage=lineage,
        schedule_keys=varying_keys([stage.config for stage in lineage.stages]) if lineage else [],
        config_prefix=CONFIG_PREFIX,
        data=data,
        style=_text(_HERE / "page.css"),
        library=_chart_library() if curves.metrics else [],
        script="\n".join(_text(_HERE / name) for name in _SCRIPTS),
    )


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")


def _chart_library() -> list[str]:
    """BokehJS, from the installed package. Bokeh itself is not imported, which would take a second."""
    package = find_spec("bokeh")
    assert package is not None  # See `require_extra`.
    scripts = Path(str(package.origin)).parent / "server" / "static" / "js"
    return [_text(scripts / name) for name in ("bokeh.min.js", "bokeh-api.min.js")]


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


def _failures(sweep: Sweep) -> list[dict[str, Any]]:
    """Errors that differ only in their numbers, such as sizes and addresses, are one kind. The commonest first."""
    kinds = defaultdict(list)
    for trial in sweep.trials:
        if trial.status == FAILED:
            kinds[re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?", "0", trial.error or "")].append(trial)
    return [
        {
            "error": trials[0].error or "No error was recorded",
            "count": counted(len(trials), "trial"),
            "is_one_error": len({trial.error for trial in trials}) == 1,
            "trials": [
                (sweep.short_names[t.name], sweep.board.keys.label(t, t.config), t.results, t.error) for t in trials
            ],
        }
        for trials in sorted(kinds.values(), key=len, reverse=True)
    ]
