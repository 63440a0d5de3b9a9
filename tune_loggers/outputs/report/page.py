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

from tune_loggers.analysis.leaderboard import Leaderboard
from tune_loggers.analysis.names import counted, label, listed, totals
from tune_loggers.analysis.seeds import varying_keys
from tune_loggers.core.columns import CONFIG_PREFIX
from tune_loggers.formats.record import FAILED, PAUSED, REPLACED, RUNNING
from tune_loggers.outputs.report.content import MAX_AXES, page_data, parameter_axes
from tune_loggers.outputs.report.findings import Findings
from tune_loggers.outputs.report.packing import PackedCurves
from tune_loggers.outputs.terminal import cell
from tune_loggers.reading.experiment import PENDING

_HERE = Path(__file__).parent
_SCRIPTS = ("common.js", "scales.js", "table.js", "curves.js", "parameters.js", "descent.js")
_MAX_NOTES = 30
_MAX_KEYS_IN_ANSWER = 8


def require_extra() -> None:
    if missing := [name for name in ("bokeh", "jinja2", "sklearn") if not find_spec(name)]:
        raise ImportError(f"The report needs {', '.join(missing)}: install the 'report' extra.")


def render(findings: Findings, title: str | None, warnings: Sequence[str]) -> str:
    import jinja2

    board, curves = findings.board, PackedCurves(findings)
    descent, axes = findings.descent, len(parameter_axes(findings))
    # Every value is shown as a table's cell would be, and then escaped. Only what is marked safe is not.
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.finalize = lambda value: value if hasattr(value, "__html__") else cell(value)
    # Inside a script element only "<" means anything to HTML, and JSON can spell that another way.
    data = json.dumps(page_data(findings, curves), allow_nan=False, separators=(",", ":")).replace("<", "\\u003c")
    return environment.from_string(_text(_HERE / "page.html")).render(
        title=title or listed(sorted({trial.sweep for trial in board.trials})),
        made=f"{datetime.now(timezone.utc):%Y-%m-%d %H:%M} UTC",
        board=board,
        answer=_answer(findings),
        counts=f"{totals(board.trials)}.",
        notes=_notes(findings, warnings),
        has_curves=bool(curves.metrics),
        curves_note=curves.note,
        has_parameters=axes > 0 and len(board.trials) > 1,
        axes_note=f"The charts show the {MAX_AXES} most important of {axes} parameters." if axes > MAX_AXES else "",
        importance=[row for row in findings.importance.table.to_pylist() if not math.isnan(row["importance"])],
        importance_notes=findings.importance.notes,
        failures=_failures(board),
        descent=descent,
        schedule_keys=varying_keys([stage.config for stage in descent.stages]) if descent else [],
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


def _answer(findings: Findings) -> dict[str, Any] | None:
    board = findings.board
    winner, column = board.winner, board.criterion.column
    if winner is None:
        return None
    best, keys = winner.members[0], board.keys[:_MAX_KEYS_IN_ANSWER]
    name = board.short_names[best.trial.name]
    if board.is_grouped:
        low, high = (winner.figures[f"{column}/{end}"] for end in ("ci_low", "ci_high"))
        interval = f" (95% interval {cell(low)} to {cell(high)})" if math.isfinite(low) else ""
        who, how = winner.name, f"as the mean of {counted(winner.figures['count'], 'seed')}{interval}"
    else:
        has_one_config = keys and not best.has_turns
        who = label(winner.config, keys) + ", …" * (len(board.keys) > len(keys)) if has_one_config else f"Trial {name}"
        how = f"at {findings.x_label} {cell(best.step)}" + (f", in trial {name}" if has_one_config else "")
        how += f" of the sweep {winner.sweep}" if winner.sweep else ""
    runner_up = next((place for place in board.places[1:2] if place.is_ranked), None)
    untested = runner_up and f"The next reached {cell(runner_up.score)}; without seeds combined, the lead is untested."
    checkpoint = winner.checkpoint
    is_placed = checkpoint and checkpoint.step is not None
    return {
        "who": who,
        "value": winner.score,
        "how": how,
        "verdict": board.verdict or untested or "There is nothing to compare it with.",
        "checkpoint": checkpoint and str(checkpoint.folder),
        "checkpoint_at": f" at {findings.x_label} {cell(checkpoint.step)}" if checkpoint and is_placed else "",
    }


def _notes(findings: Findings, warnings: Sequence[str]) -> list[str]:
    """Whatever limits the answer."""
    board = findings.board
    notes = [f"Only trials with {' and '.join(findings.conditions)} are shown."] * bool(findings.conditions)
    if any(trial.status in (RUNNING, PAUSED, PENDING) for trial in board.trials):
        notes.append("Not every trial had ended, so the ranking may still change.")
    for what, trials in {
        "Not ranked, since they cannot be read": [trial for trial in board.trials if trial.results is None],
        "Not ranked, since Tune replaced them": [trial for trial in board.trials if trial.status == REPLACED],
    }.items():
        notes += [f"{what}: {listed([board.short_names[trial.name] for trial in trials])}."] * bool(trials)
    notes = list(dict.fromkeys([*notes, *findings.grouping.notes, *warnings]))
    return notes[:_MAX_NOTES] + [f"There were {len(notes) - _MAX_NOTES:,} more warnings."] * (len(notes) > _MAX_NOTES)


def _failures(board: Leaderboard) -> list[dict[str, Any]]:
    """Errors that differ only in their numbers, such as sizes and addresses, are one kind. The commonest first."""
    kinds = defaultdict(list)
    for trial in board.trials:
        if trial.status == FAILED:
            kinds[re.sub(r"0x[0-9a-f]+|\d+(\.\d+)?", "0", trial.error or "")].append(trial)
    return [
        {
            "error": trials[0].error or "No error was recorded",
            "count": counted(len(trials), "trial"),
            "is_one_error": len({trial.error for trial in trials}) == 1,
            "trials": [(board.short_names[t.name], label(t.config, board.keys), t.results, t.error) for t in trials],
        }
        for trials in sorted(kinds.values(), key=len, reverse=True)
    ]
