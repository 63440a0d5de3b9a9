"""A paper's table as a DataFrame, LaTeX, Markdown or a workbook."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tune_loggers.analysis.names import label
from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.seeds import SWEEP, Keys, as_keys
from tune_loggers.analysis.table import Cell, Table
from tune_loggers.core.columns import table_of
from tune_loggers.core.text import escape_controls
from tune_loggers.outputs.destination import Output, OutputFile
from tune_loggers.outputs.frames import frame_of
from tune_loggers.outputs.workbook import Bold, rows_of, write_workbook
from tune_loggers.storage.location import StrPath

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


def paper_table(
    ranking: Ranking, rows: Keys, columns: Keys, best_of: Keys, aggregate: bool, output: StrPath | None, force: bool
) -> pd.DataFrame:
    target = None if output is None else OutputFile(output, _ENDINGS, force)
    ranking = ranking.regrouped(by=SWEEP) if SWEEP in as_keys(rows) + as_keys(columns) else ranking
    table = Table(ranking, rows, columns, best_of, aggregate)
    cells = table_of(_record(cell).items() for row in table.cells for cell in row)
    if target and target.ending == ".csv":
        Output(output, None, False, force).write(cells.schema, [cells], "cells")
    elif target:
        with target.writing() as temporary:
            if target.ending == ".xlsx":
                header, *body = grid(table, escape_controls, Bold)
                notes = [[(0, escape_controls(text))] for text in (table.caption, *table.caveats)]
                sheets = {"table": (header, map(enumerate, body)), "cells": (cells.schema.names, rows_of([cells]))}
                write_workbook(temporary, {**sheets, "notes": (["notes"], notes)})
            else:
                with open(temporary, "w", encoding="utf-8") as file:
                    file.write(_latex(table) if target.ending == ".tex" else _markdown(table))
    # A star stands for bold, which plain text lacks.
    attrs = {"caption": table.caption, "caveats": table.caveats, "grid": grid(table, str, lambda text: f"*{text}")}
    return frame_of(cells, **table.goal, **attrs).astype(dict.fromkeys(["mean", "std", "ci_low", "ci_high"], float))


def _record(cell: Cell) -> dict[str, Any]:
    figures = {name: None if math.isnan(value) else value for name, value in cell.figures.items()}
    lost = {name: figures.pop(name) for name in ("failed", "diverged")}
    return cell.keys | cell.setting | figures | {"bold": cell.is_bold} | lost


def grid(table: Table, escaped: Callable[[str], str], bold: Callable[[str], str]) -> list[list[str]]:
    """The header and the rows, as text for one format."""

    def text(cell: Cell) -> str:
        remarks = "; ".join(filter(None, [label(cell.setting, list(cell.setting)), cell.lost]))
        shown = escaped((cell.text or _DASH) + (f" ({remarks})" if remarks else ""))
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
    """Escape text for LaTeX. Greek letters become formulas, for pdfLaTeX. Other scripts need XeLaTeX or LuaLaTeX."""

    def character(char: str) -> str:
        if char in _GREEK:
            name = unicodedata.name(char).split()[-1].replace("LAMDA", "LAMBDA")
            return f"$\\{name.lower() if char.islower() else name.title()}$"
        return _IN_LATEX.get(char, char)

    # Two hyphens would become a dash, and one before a number is a minus sign.
    pieces = re.split(r"((?<![\w-])-(?=\d)|(?<=-)(?=-))", escape_controls(text))
    return "".join(
        ("$-$" if piece else "{}") if at % 2 else "".join(map(character, piece)) for at, piece in enumerate(pieces)
    )


def _markdown(table: Table) -> str:
    header, *rows = (f"| {' | '.join(row)} |" for row in grid(table, _for_markdown, lambda text: f"**{text}**"))
    rule = "| --- |" + " ---: |" * len(table.column_labels)
    notes = [line for text in (table.caption, *table.caveats) for line in ("", _for_markdown(text))]
    return "\n".join([header, rule, *rows, *notes, ""])


def _for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", escape_controls(text))
