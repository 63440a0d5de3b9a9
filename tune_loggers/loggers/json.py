"""``result.json``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from orjson import dumps

from tune_loggers.core.flatten import Row, Shape, picker
from tune_loggers.core.json_text import TooManyElementsError, to_json
from tune_loggers.core.names import CSV_FIELDNAMES, RESULT_FILE
from tune_loggers.formats.params import ParamsFiles
from tune_loggers.loggers.base import RowLogger
from tune_loggers.loggers.config_history import ConfigHistory
from tune_loggers.storage.line_file import JsonLines

_SIMPLE = frozenset({str, bool, type(None)})


class _Template(NamedTuple):
    parts: list[bytes]  # keys and punctuation, with a gap for each value
    pick: Callable[[Sequence[bytes]], Sequence[bytes]]


class JsonLogger(RowLogger):
    """Writes each whole result as a line of ``result.json``, and ``params.json`` and ``params.pkl``."""

    def _init(self) -> None:
        self._params = ParamsFiles(self._run)
        self._params.write(self.config)
        self._file = JsonLines(self._run, RESULT_FILE, on_deleted=self._params.write_again)
        self._configs = ConfigHistory(self._run, RESULT_FILE)
        self._configs.note(self.config, self._file.next_row)

    def _write(self, row: Row) -> None:
        template = row.shape.shared(_template)
        texts = row.texts()[0]
        if row.others:
            texts = texts + [dumps(v) if type(v) in _SIMPLE else self._encode(v, row) for v in row.others]
        parts = template.parts.copy()
        parts[1::2] = template.pick(texts)
        line = b"".join(parts)
        self._file.send(line, len(line))
        if self._params.unwritten:
            self._params.retry()

    def _encode(self, value: Any, row: Row) -> bytes:
        try:
            return to_json(value)
        except TooManyElementsError as error:
            tag = next(tag for tag, other in row.items() if other is value)
            self._run.problems.report(f"{tag!r} is left out of CSV and JSON: {error}.")
            return b"null"

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self._configs.note(config, self._file.next_row)
        self._params.write(config)

    def flush(self) -> None:
        self._run.problems.attempt(self._file.sync, self._configs.sync, self._params.sync)

    def close(self) -> None:
        self._run.problems.attempt(self._file.close, self._configs.close, self._params.close)


def _template(shape: Shape) -> _Template:
    parts = [b""]
    positions = []

    def add(tree: dict[str, Any]) -> None:
        parts[-1] += b"{"
        for count, (key, child) in enumerate(tree.items()):
            parts[-1] += (b"," if count else b"") + dumps(key) + b":"
            if isinstance(child, dict):
                add(child)
            else:
                positions.append(shape.position(shape.leaves[child]))
                parts.extend((b"", b""))
        parts[-1] += b"}"

    add({key: child for key, child in shape.tree.items() if key != CSV_FIELDNAMES})
    parts[-1] += b"\n"
    return _Template(parts, picker(positions))
