"""Tables as CSV."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tune_loggers.analysis.text import spelt_out
from tune_loggers.core.columns import MIXED, values_of
from tune_loggers.formats.csv.text import text_cell

_CELLS_PER_WRITE = 1_000_000


def write_csv(
    write: Callable[[Any], object],
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    separator: str,
    decimal_comma: bool,
    spell_out: bool = False,
) -> None:
    def cell(value: Any) -> str | None:
        if value is None:
            return None
        if isinstance(value, str):
            text = text_cell(spelt_out(value) if spell_out else value).decode()
        else:
            text = str(value).replace(".", ",") if decimal_comma else str(value)
        return f'"{text}"' if separator in text and not text.startswith('"') else text

    def cells(column: Any) -> Any:
        if column.type in (MIXED, pa.string(), pa.bool_()):
            encoded = column.dictionary_encode()  # Each distinct value is escaped once.
            return pa.array(map(cell, values_of(encoded.dictionary)), pa.string()).take(encoded.indices)
        text = column.cast(pa.string())
        if decimal_comma and column.type == pa.float64():
            text = pc.replace_substring(text, ".", ",")
            if separator == ",":
                text = pc.binary_join_element_wise('"', text, '"', "")
        return text

    write((separator.join(cell(name) or "" for name in schema.names) + "\n").encode())
    for table in tables:
        for batch in table.combine_chunks().to_batches(max(_CELLS_PER_WRITE // len(schema), 1)):
            rows = pc.binary_join_element_wise(*map(cells, batch.columns), separator, null_handling="replace")
            write("\n".join([*rows.to_pylist(), ""]).encode())
