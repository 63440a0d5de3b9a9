"""The next sweep's search space, as a DataFrame and as Python source."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.scores import Direction
from tune_loggers.analysis.search_space import Domain
from tune_loggers.analysis.seeds import Over
from tune_loggers.analysis.suggest import Suggestion, suggest
from tune_loggers.analysis.sweep import Sweep, read_sweep
from tune_loggers.analysis.where import Where
from tune_loggers.reading.search import Paths

if TYPE_CHECKING:
    import pandas as pd

_INDENT = "    "


def suggest_space(
    path: Paths,
    metric: str | None = None,
    mode: Direction | None = None,
    *,
    over: Over = None,
    rank_by: str = "best",
    at: float | None = None,
    where: Where = None,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row for each searched ``parameter``: the ``action`` for the next sweep, its new range, and the ``reason``.

    The action is ``"widen"``, ``"narrow"`` or ``"keep"``. The range is ``low``, ``high`` and ``log``, or ``values``.
    ``attrs["param_space"]`` is Python source for the whole space, which needs ``from ray import tune``. ``attrs`` also
    has the ``verdict`` and ``caveats``.

    Args:
        path: An experiment, local or a URI, or a list of those.
        metric: The metric to improve. By default, the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        over: Config keys that are no hyperparameters, and stay as they are. One that is called a seed always does.
        rank_by: Each trial's value, as in `summarize_results`.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of naming it in a caveat.
        progress: Show a progress bar, if standard error is a terminal.
    """
    reading: dict[str, Any] = {"where": where, "filesystem": filesystem, "strict": strict, "progress": progress}
    sweep = read_sweep(path, metric, mode, over=over, rank_by=rank_by, at=at, **reading)
    return advice_frame(suggest(sweep), sweep)


def advice_frame(suggestion: Suggestion, sweep: Sweep) -> pd.DataFrame:
    import pandas as pd

    rows = []
    for parameter, action, domain, reason in suggestion.advice:
        is_log = domain["kind"] == "loguniform" or bool(domain.get("log"))
        rows.append((parameter, action, domain.get("low"), domain.get("high"), is_log, domain.get("values"), reason))
    frame = pd.DataFrame(rows, columns=["parameter", "action", "low", "high", "log", "values", "reason"])
    caveats = [*suggestion.caveats, *(caveat.text for caveat in sweep.caveats_of_the_trials)]
    frame.attrs.update(metric=sweep.criterion.metric, mode=sweep.criterion.mode, verdict=suggestion.verdict)
    frame.attrs.update(caveats=caveats, param_space=param_space_source(suggestion))
    return frame


def param_space_source(suggestion: Suggestion) -> str:
    """An expression. Users' keys and values go into it only as literals."""

    def source(value: Any, key: str | None, indent: str) -> str:
        if key in suggestion.space:
            return _domain_source(suggestion.space[key])
        if not (value and isinstance(value, (dict, list))):
            return _literal(value)
        above = "" if key is None else f"{key}/"
        if isinstance(value, list):
            return f"[{', '.join(source(item, f'{above}{at}', indent) for at, item in enumerate(value))}]"
        inner = indent + _INDENT
        items = (f"{inner}{name!r}: {source(item, above + name, inner)},\n" for name, item in value.items())
        return f"{{\n{''.join(items)}{indent}}}"

    return source(suggestion.config, None, "")


def _domain_source(domain: Domain) -> str:
    if "values" in domain:
        return f"tune.{'grid_search' if domain['kind'] == 'grid' else 'choice'}({_literal(domain['values'])})"
    kind = "uniform" if domain["kind"] == "uniform" else "loguniform" if domain["kind"] == "loguniform" else "randint"
    name = ("q" if domain.get("q") else "") + ("log" if domain.get("log") else "") + kind
    return f"tune.{name}({', '.join(_literal(domain[field]) for field in ('low', 'high', 'q') if field in domain)})"


def _literal(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name!r}: {_literal(item)}' for name, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else repr(value)
