"""A paper's table as a DataFrame, LaTeX, Markdown or a workbook."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from tune_loggers.analysis.scores import Direction
from tune_loggers.analysis.seeds import Over
from tune_loggers.analysis.sweep import Sweep, read_sweep
from tune_loggers.analysis.table import Cell, Keys, Table
from tune_loggers.analysis.text import spelt_out
from tune_loggers.analysis.where import Where
from tune_loggers.core.columns import TRIAL, table_of, to_dataframe
from tune_loggers.outputs.destination import Output, OutputFile
from tune_loggers.outputs.to_xlsx import Bold, write_rows
from tune_loggers.reading.search import Paths
from tune_loggers.storage.paths import StrPath

if TYPE_CHECKING:
    import pandas as pd

_ENDINGS = (".tex", ".md", ".csv", ".xlsx")
_DASH = "\N{EN DASH}"
_IN_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    "`": r"\texttt{\char18}",
    "[": "{[}",  # After a row's end, these two would be its argument.
    "*": "{*}",
    "±": r"$\pm$",
    "∞": r"$\infty$",
    _DASH: "--",
}
_GREEK = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"


def tabulate_results(
    path: Paths,
    metric: str | None = None,
    mode: Direction | None = None,
    output: StrPath | None = None,
    *,
    rows: Keys,
    columns: Keys = None,
    over: Over = None,
    aggregate: bool = False,
    rank_by: str = "best",
    at: float | None = None,
    where: Where = None,
    step_key: str | None = None,
    force: bool = False,
    filesystem: Any = None,
    strict: bool = False,
    progress: bool = False,
) -> pd.DataFrame:
    """One row for each cell of a table such as environments by algorithms.

    The columns are the ``config/...`` keys, the seeds' ``mean``, ``std``, ``ci_low``, ``ci_high`` and ``count``,
    ``bold`` for the best of a row and all that cannot be told from it, and how many seeds ``failed`` and ``diverged``.
    ``attrs`` has the ``caption`` and the ``caveats``.

    Args:
        path: An experiment or any tree of them, local or a URI, or a list of those.
        metric: The metric to show. By default, the recorded one.
        mode: ``"min"`` or ``"max"``, whichever is better.
        output: Also write the table to this ``.tex``, ``.md`` or ``.xlsx`` file, or these rows to a ``.csv``.
        rows: The config key that has a row for each value, or ``"sweep"``, or a list of them.
        columns: Likewise for the columns. Without it, the rows are compared with each other.
        over: The config key or keys to average over. Any other that varies within a cell is a ``ValueError``.
        aggregate: Add a row ``"IQM"``: the interquartile mean of the normalised scores, and its bootstrap interval.
        rank_by: Each trial's value, as in `summarize_results`.
        at: Count only the rows up to this step, which compares trials of different lengths fairly.
        where: Keep the trials that meet this condition, such as ``"lr<0.01"``, or all of a list.
        step_key: The column to use as the step, instead of the automatic axis.
        force: Replace ``output`` if it exists.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``path`` is on.
        strict: Raise ``ValueError`` if a trial cannot be read or lacks results, instead of naming it in a caveat.
        progress: Show a progress bar, if standard error is a terminal.
    """
    choosing: dict[str, Any] = {"over": over, "rank_by": rank_by, "at": at, "where": where, "step_key": step_key}
    reading: dict[str, Any] = {"filesystem": filesystem, "strict": strict, "progress": progress}
    return cells_frame(*make_table(path, metric, mode, output, rows, columns, aggregate, force, **choosing, **reading))


def make_table(
    path: Paths,
    metric: str | None,
    mode: Direction | None,
    output: StrPath | None,
    rows: Keys,
    columns: Keys,
    aggregate: bool,
    force: bool,
    over: Over,
    **options: Any,
) -> tuple[Table, Sweep]:
    """Reads the sweep, and writes ``output``."""
    target = None if output is None else OutputFile(output, _ENDINGS, force)
    keys = [[given] if isinstance(given, str) else list(given or ()) for given in (rows, columns)]
    by = "sweep" if "sweep" in keys[0] + keys[1] else None
    sweep = read_sweep(path, metric, mode, over=over or TRIAL, by=by, **options)
    table = Table(sweep, keys[0], keys[1], aggregate)
    if target and target.ending == ".csv":
        cells = _cells(table)
        Output(output, None, False, force).write(cells.schema, [cells], "cells")
    elif target:
        with target.writing() as temporary:
            if target.ending == ".xlsx":
                records = [_record(cell) for row in table.cells for cell in row]
                numbers = [list(records[0]), *(list(one.values()) for one in records)]
                notes = [["notes"], *([spelt_out(text)] for text in (table.caption, *table.caveats))]
                write_rows(temporary, {"table": grid(table, spelt_out, Bold), "cells": numbers, "notes": notes})
            else:
                with open(temporary, "w", encoding="utf-8") as file:
                    file.write(_latex(table) if target.ending == ".tex" else _markdown(table))
    return table, sweep


def _record(cell: Cell) -> dict[str, Any]:
    figures = {name: None if math.isnan(value) else value for name, value in cell.figures.items()}
    lost = {name: figures.pop(name) for name in ("failed", "diverged")}
    return cell.keys | figures | {"bold": cell.is_bold} | lost


def _cells(table: Table) -> pa.Table:
    return table_of(_record(cell).items() for row in table.cells for cell in row)


def cells_frame(table: Table, sweep: Sweep) -> pd.DataFrame:
    frame: pd.DataFrame = to_dataframe(_cells(table)).astype(dict.fromkeys(["mean", "std", "ci_low", "ci_high"], float))
    frame.attrs.update(metric=sweep.criterion.metric, mode=sweep.criterion.mode)
    frame.attrs.update(caption=table.caption, caveats=table.caveats)
    return frame


def grid(table: Table, escaped: Callable[[str], str], bold: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows, as text for one format."""

    def text(cell: Cell) -> str:
        shown = escaped((cell.text or _DASH) + (f" ({cell.lost})" if cell.lost else ""))
        return bold(shown) if cell.is_bold else shown

    rows = [[escaped(name), *map(text, cells)] for name, cells in zip(table.row_labels, table.cells, strict=True)]
    return [list(map(escaped, [table.corner, *table.column_labels])), *rows]


def _latex(table: Table) -> str:
    header, *rows = (" & ".join(row) + r" \\" for row in grid(table, _for_latex, lambda text: rf"\textbf{{{text}}}"))
    if table.has_aggregate:
        rows.insert(-1, r"\midrule")
    lines = [r"% Needs \usepackage{booktabs}.", r"\begin{table}", r"\centering"]
    lines += [rf"\caption{{{_for_latex(' '.join([table.caption, *table.caveats]))}}}", r"\smallskip"]
    lines += [rf"\begin{{tabular}}{{l{'r' * len(table.column_labels)}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def _for_latex(text: str) -> str:
    """pdfLaTeX knows Latin letters, and Greek ones in formulas. Other scripts need XeLaTeX or LuaLaTeX."""

    def character(char: str) -> str:
        if char in _GREEK:
            name = unicodedata.name(char).split()[-1].replace("LAMDA", "LAMBDA")
            return f"$\\{name.lower() if char.islower() else name.title()}$"
        return _IN_LATEX.get(char, char)

    # Two hyphens would become a dash, and one before a number is a minus sign.
    pieces = re.split(r"((?<![\w-])-(?=\d)|(?<=-)(?=-))", spelt_out(text))
    return "".join(
        ("$-$" if piece else "{}") if at % 2 else "".join(map(character, piece)) for at, piece in enumerate(pieces)
    )


def _markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in grid(table, _for_markdown, lambda text: f"**{text}**"))
    rule = "| --- |" + " ---: |" * len(table.column_labels)
    notes = [line for text in (table.caption, *table.caveats) for line in ("", _for_markdown(text))]
    return "\n".join([header, rule, *rows, *notes, ""])


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", spelt_out(text))
