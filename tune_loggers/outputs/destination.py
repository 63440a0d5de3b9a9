"""Write tables to a file that appears whole or not at all."""

from __future__ import annotations

import os
import sys
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tune_loggers.core.columns import MIXED, values_of
from tune_loggers.core.text import escape_controls
from tune_loggers.formats.csv.dialect import text_cell
from tune_loggers.outputs.workbook import Chart, Sheet, filled_columns, rows_of, write_workbook
from tune_loggers.storage.directory import replacing
from tune_loggers.storage.location import StrPath, is_uri

_ROW_GROUP_BYTES = 64 * 2**20


class OutputFile:
    """Checks a destination before the long work begins."""

    def __init__(self, path: StrPath, endings: Collection[str], force: bool) -> None:
        if is_uri(path):
            raise ValueError("The output must be a local file, not a URI.")
        self.path = os.path.realpath(os.path.expanduser(path))
        self.ending = os.path.splitext(path)[1].lower()
        self.folder = os.path.dirname(self.path)
        self._force = force
        if self.ending not in endings:
            raise ValueError(f"Cannot tell the format of {path}: its name must end in {', '.join(endings)}.")
        if not os.path.isdir(self.folder):
            raise FileNotFoundError(f"The folder {self.folder} does not exist.")
        self._check_free()

    def _check_free(self) -> None:
        if os.path.isdir(self.path):
            raise IsADirectoryError(f"{self.path} is a folder.")
        if os.path.exists(self.path) and not self._force:
            raise FileExistsError(f"{self.path} exists; --force (force=True) replaces it.")

    @contextmanager
    def writing(self) -> Iterator[str]:
        """A temporary path that becomes the file if all goes well."""
        temporary = os.path.join(self.folder, f".{os.urandom(4).hex()}.tmp")
        with replacing(self.path, temporary, durable=True):
            yield temporary
            self._check_free()


class Output:
    """A table's destination: a file in the format of its ending, or CSV on standard output."""

    def __init__(self, path: StrPath | None, separator: str | None, decimal_comma: bool, force: bool) -> None:
        self.file = None if path is None else OutputFile(path, (".csv", ".tsv", ".xlsx", ".parquet"), force)
        self.ending = self.file.ending if self.file else ".csv"
        if self.ending not in (".csv", ".tsv") and (separator or decimal_comma):
            raise ValueError(f"A separator or decimal comma is for CSV and TSV, not for {self.ending}.")
        if separator is None:
            separator = "\t" if self.ending == ".tsv" else ";" if decimal_comma else ","
        self._separator = "\t" if separator in ("tab", "\\t") else separator
        if self._separator not in tuple(",;\t|: "):
            raise ValueError(f"The separator must be one of , ; | : a space or 'tab', not {separator!r}.")
        self._decimal_comma = decimal_comma

    def write(
        self,
        schema: pa.Schema,
        tables: Iterable[pa.Table],
        sheet: str,
        remarks: Sequence[str] = (),
        first_sheets: Mapping[str, Sheet] | None = None,
        chart: Chart | None = None,
    ) -> None:
        """``sheet`` and the arguments after it are for a workbook."""
        if self.file is None:
            self._print(schema, tables)
            return
        with self.file.writing() as path:
            if self.ending == ".xlsx":
                write_workbook(path, {**(first_sheets or {}), sheet: (schema.names, rows_of(tables))}, chart, remarks)
            elif self.ending == ".parquet":
                _write_parquet(path, schema, tables)
            else:
                with open(path, "wb") as stream:
                    stream.write(BOM_UTF8)  # Without it, Excel misreads accents.
                    write_csv(stream.write, schema, tables, self._separator, self._decimal_comma)

    def _print(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        sys.stdout.flush()
        binary = getattr(sys.stdout, "buffer", None)  # A notebook has none.
        write = binary.write if binary else lambda data: sys.stdout.write(bytes(data).decode())
        # A terminal would obey the control characters in users' text. A pipe gets the data as it is.
        write_csv(write, schema, tables, self._separator, self._decimal_comma, for_terminal=sys.stdout.isatty())
        sys.stdout.flush()


def write_csv(
    write: Callable[[Any], object],
    schema: pa.Schema,
    tables: Iterable[pa.Table],
    separator: str,
    decimal_comma: bool,
    for_terminal: bool = False,
) -> None:
    def cell(value: Any) -> str | None:
        if value is None:
            return None
        if isinstance(value, str):
            text = text_cell(escape_controls(value) if for_terminal else value).decode()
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
    for columns in filled_columns(tables):
        # The separators of empty columns are one piece of text, so that a mostly empty table is quick to write.
        pieces, written = [], 0
        for place, column in columns:
            pieces += [separator * (place - written - 1), cells(column)] if place > written else [cells(column)]
            written = place + 1
        pieces += [separator * (len(schema) - written - 1)] if len(schema) > written else []
        rows = pc.binary_join_element_wise(*pieces, separator, null_handling="replace")
        write("\n".join([*rows.to_pylist(), ""]).encode())


def _write_parquet(path: str, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    from pyarrow import parquet

    def as_text(column: pa.ChunkedArray) -> pa.Array:
        return pa.array([None if value is None else str(value) for value in values_of(column)], pa.string())

    stored = pa.schema([field.with_type(pa.string()) if field.type == MIXED else field for field in schema])
    with open(path, "wb") as stream, parquet.ParquetWriter(stream, stored) as writer:
        group: list[pa.Table] = []
        size = 0
        for table in tables:
            group.append(pa.table([as_text(c) if c.type == MIXED else c for c in table.columns], schema=stored))
            size += table.get_total_buffer_size() + 1000 * table.num_columns
            if size > _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.concat_tables(group))
