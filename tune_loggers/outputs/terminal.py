"""What goes to standard output: tables and paragraphs that fit a terminal, or JSON for scripts."""

from __future__ import annotations

import json
import math
import textwrap
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import click
import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len

from tune_loggers.core.text import escape_controls

_GAP = "  "
_BARS = "▁▂▃▄▅▆▇█"
_SPARKLINE_WIDTH = 10
_MIN_FOLDED = 12
_COLOURS = {"failed": "red", "running": "cyan", "finished": "green", "interrupted": "yellow"}


class Alarm(str):
    """Text that should stand out."""


class Column(NamedTuple):
    title: str
    values: Sequence[Any]


def flag_columns(flags: Mapping[str, Sequence[Any]]) -> list[Column]:
    """A column for each of these flags or counts that is set in some row."""
    return [Column(title, values) for title, values in flags.items() if any(values)]


def cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.6g}".replace("nan", "NaN") if isinstance(value, float) else escape_controls(str(value))


def natural_width(columns: Sequence[Column]) -> int:
    return sum(max(map(cell_len, _texts(column))) + len(_GAP) for column in columns) - len(_GAP)


def _texts(column: Column) -> list[str]:
    return list(map(cell, [column.title, *column.values]))


def table_lines(
    columns: Sequence[Column], width: int, fold: bool = True, errors: Sequence[str | None] = ()
) -> list[str]:
    """Where the table is too wide, its text columns go on over further lines, or without ``fold`` are cut short.

    ``errors`` has one item for each row. They get a column if there is room, and else a list below the table.
    """
    with_errors = [*columns, Column("error", errors)]
    if any(errors) and (not fold or natural_width(with_errors) <= width):
        columns, errors = with_errors, ()
    is_numeric = [all(type(value) in (int, float, type(None), Alarm) for value in column.values) for column in columns]
    if natural_width(columns) <= width:  # rich would take 40 times as long, which shows with thousands of trials.
        lines = [_GAP.join(row).rstrip() for row in zip(*map(_padded, columns, is_numeric), strict=True)]
    else:
        lines = _fitted(columns, is_numeric, width, fold)
    failures = [f"{name}: {error}" for name, error in zip(columns[0].values, errors, strict=False) if error]
    return lines + [click.style(line, fg="red") for line in paragraphs(failures, width)]


def _padded(column: Column, to_right: bool) -> list[str]:
    texts = _texts(column)
    sizes = list(map(cell_len, texts))
    widest = max(sizes)
    cells = zip(_styled(column, texts), (" " * (widest - size) for size in sizes), strict=True)
    return [padding + text if to_right else text + padding for text, padding in cells]


def _fitted(columns: Sequence[Column], is_numeric: Sequence[bool], width: int, fold: bool) -> list[str]:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style=None)
    cells = [[Text.from_ansi(text) for text in _styled(column, _texts(column))] for column in columns]
    for (title, *own), to_right in zip(cells, is_numeric, strict=True):
        # rich narrows only the columns that may wrap. Numbers and short words never do.
        keeps_width = to_right or max(text.cell_len for text in (title, *own)) <= _MIN_FOLDED
        table.add_column(title, justify="right" if to_right else "left", no_wrap=keeps_width, overflow="fold")
        for text in (title, *own) if not fold else ():
            text.no_wrap, text.overflow = True, "ellipsis"
    for row in list(zip(*cells, strict=True))[1:]:
        table.add_row(*row)
    # However narrow the terminal, rich must not drop digits or columns to fit.
    least = sum(
        natural_width([one]) if own.no_wrap else _MIN_FOLDED for one, own in zip(columns, table.columns, strict=True)
    )
    console = Console(width=max(width, least + len(_GAP) * (len(columns) - 1)), height=1, color_system="standard")
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().splitlines()]


def _styled(column: Column, texts: Sequence[str]) -> list[str]:
    def styled(text: str, value: Any) -> str:
        if isinstance(value, Alarm):
            return click.style(text, fg="red", bold=True, reverse=True)
        return click.style(text, fg=_COLOURS[value]) if column.title == "status" and value in _COLOURS else text

    return [texts[0] and click.style(texts[0], bold=True), *map(styled, texts[1:], column.values)]


def sparkline(values: NDArray[np.float64], from_zero: bool = False) -> str:
    """Each bar is the mean of an equal share of the values, and ``!`` where one of those is not finite.

    >>> sparkline(np.array([0, 1, 7, np.nan]))
    '▁▂█!'
    """
    if not values.size:
        return ""
    with np.errstate(all="ignore"):
        count = min(_SPARKLINE_WIDTH, len(values))
        sizes = len(values) // count + (np.arange(count) < len(values) % count)
        means = (np.add.reduceat(values, sizes.cumsum() - sizes) / sizes).tolist()
    finite = list(filter(math.isfinite, means))
    low, high = min(finite, default=0) / 2, max(finite, default=0) / 2  # Halved, their difference cannot overflow.
    low = 0 if from_zero else low
    heights = ((mean / 2 - low) / (high - low) if high > low else 0.5 for mean in means)
    bars = zip(means, heights, strict=True)
    return "".join(_BARS[round(height * (len(_BARS) - 1))] if math.isfinite(mean) else "!" for mean, height in bars)


def paragraphs(texts: Sequence[str | None], width: int, bullet: str = "") -> list[str]:
    wrapper = textwrap.TextWrapper(max(width, 4), bullet, " " * len(bullet), break_on_hyphens=False)
    return [line for text in texts if text for line in wrapper.wrap(escape_controls(text))]


def as_json(value: Any) -> str:
    """Strict JSON. A DataFrame becomes an object of its ``attrs`` and its ``rows``."""
    import pandas as pd

    def plain(item: Any) -> Any:
        if isinstance(item, pd.DataFrame):
            return plain({**item.attrs, "rows": item.to_dict("records")})
        if isinstance(item, Mapping):
            return {key: plain(inner) for key, inner in item.items()}
        if isinstance(item, (list, tuple)):
            return list(map(plain, item))
        if item is pd.NA or item is pd.NaT or (isinstance(item, float) and not math.isfinite(item)):
            return None  # JSON has no NaN or infinity.
        if isinstance(item, datetime):
            return item.isoformat()
        return plain(item.item()) if hasattr(item, "item") else item

    return json.dumps(plain(value), allow_nan=False)
