"""Tables as lines of text that fit a terminal."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import click
from rich.cells import cell_len, set_cell_size

from tune_loggers.analysis.text import spelt_out

_GAP = "  "
_MIN_FOLDED = 24
_MIN_CUT = 12
_UNLIMITED = 1_000_000
_COLOURS = {"failed": "red", "running": "cyan", "finished": "green", "interrupted": "yellow"}


class Alarm(str):
    """Text that should stand out."""


class Column(NamedTuple):
    title: str
    values: Sequence[Any]


def flag_columns(flags: Mapping[str, Sequence[Any]]) -> list[Column]:
    """Of these flags or counts, the ones that some row has."""
    return [Column(title, values) for title, values in flags.items() if any(values)]


def terminal_width() -> int:
    """A pipe or file gets whole lines, unless ``COLUMNS`` says otherwise."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else _UNLIMITED


def cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}".replace("nan", "NaN") if isinstance(value, float) else spelt_out(str(value))


def natural_width(columns: Sequence[Column]) -> int:
    return sum(max(map(cell_len, _texts(column))) + len(_GAP) for column in columns) - len(_GAP)


def _texts(column: Column) -> list[str]:
    return list(map(cell, [column.title, *column.values]))


def table_lines(
    columns: Sequence[Column], width: int, fold: bool = True, errors: Sequence[str | None] = ()
) -> list[str]:
    """Where the table is too wide, its text columns go on over further lines, or without ``fold`` are cut short.

    ``errors`` has one item for each row. They get a column if there is room, and else a line below their row.
    """
    with_errors = [*columns, Column("error", errors)]
    if any(errors) and (not fold or natural_width(with_errors) <= width):
        columns, errors = with_errors, ()
    texts = list(map(_texts, columns))
    widths = [max(map(cell_len, column)) for column in texts]
    is_numeric = [all(type(value) in (int, float, type(None), Alarm) for value in column.values) for column in columns]
    excess = sum(widths) + len(_GAP) * (len(columns) - 1) - width
    for least in (_MIN_FOLDED, _MIN_CUT):
        while excess > 0 and (wide := [i for i, size in enumerate(widths) if size > least and not is_numeric[i]]):
            widths[max(wide, key=widths.__getitem__)] -= 1
            excess -= 1
    lines = []
    for row, cells in enumerate(zip(*texts, strict=True)):
        pieces = [folded(text, size) if fold else [_cut(text, size)] for text, size in zip(cells, widths, strict=True)]
        for line in range(max(map(len, pieces))):
            shown = []
            for column, own, size, to_right in zip(columns, pieces, widths, is_numeric, strict=True):
                text = own[line] if line < len(own) else ""
                padding, text = " " * (size - cell_len(text)), _styled(text, column, row)
                shown.append(padding + text if to_right else text + padding)
            lines.append(_GAP.join(shown).rstrip())
        if row and errors and errors[row - 1]:
            lines += [_GAP + click.style(line, fg="red") for line in folded(cell(errors[row - 1]), width - len(_GAP))]
    return lines


def _styled(text: str, column: Column, row: int) -> str:
    if not text:
        return text
    if row == 0:
        return click.style(text, bold=True)
    value = column.values[row - 1]
    if isinstance(value, Alarm):
        return click.style(text, fg="red", bold=True, reverse=True)
    return click.style(text, fg=_COLOURS[value]) if column.title == "status" and value in _COLOURS else text


def _cut(text: str, width: int) -> str:
    return text if cell_len(text) <= width else set_cell_size(text, width - 1) + "…"


def folded(text: str, width: int) -> list[str]:
    """Broken at spaces where that is possible, and else after a slash."""
    lines, width = [], max(width, 2)
    while cell_len(text) > width:
        fits = max(len(set_cell_size(text, width).rstrip()), 1)
        space, slash = text.rfind(" ", 0, fits + 1), text.rfind("/", 0, fits) + 1
        end = next((at for at in (space, slash) if at > fits // 3), fits)
        lines.append(text[:end])
        text = text[end:].lstrip()
    return [*lines, text]
