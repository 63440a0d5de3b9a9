"""A flattened result as one line of JSON, nested as it was."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from orjson import dumps

from tune_loggers.core.flatten import Row, Shape, picker
from tune_loggers.core.json_text import to_json
from tune_loggers.core.names import CONFIG, CSV_FIELDNAMES

_SIMPLE = frozenset({str, bool, type(None)})


class _Template(NamedTuple):
    parts: list[bytes]  # keys and punctuation, with a gap for each value
    pick: Callable[[Sequence[bytes]], Sequence[bytes]]
    config_position: int


def json_line(row: Row) -> bytes:
    parts, pick, config_position = row.shape.shared(_template)
    texts = row.texts()[0]
    if row.others:
        texts = texts + [dumps(v) if type(v) in _SIMPLE else to_json(v) for v in row.for_text]
        if row.config is not None:
            texts[config_position] = row.config.json
    parts = parts.copy()
    parts[1::2] = pick(texts)
    return b"".join(parts)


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
    config = shape.by_tag.get(CONFIG)
    return _Template(parts, picker(positions), shape.position(config) if config else -1)
