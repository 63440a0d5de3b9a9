"""Plain data as JSON text, exact, with NaN and infinities written as Python's ``json`` reads them."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import filterfalse
from operator import methodcaller
from typing import Any

import orjson

from tune_loggers.core.values import MAX_DECIMAL_INT, MAX_TEXT_ELEMENTS, SMALL_ELEMENTS, count_elements

_PIECE_ELEMENTS = 2**14
_as_list = methodcaller("tolist")


@dataclass
class Json:
    """A value that has been serialised already, so that CSV and JSON can share the work."""

    text: bytes


def to_json(value: Any) -> bytes:
    """Compact JSON for any plain value."""
    if type(value) is Json:
        return value.text
    count = count_elements(value)
    if count <= MAX_TEXT_ELEMENTS:
        return _in_pieces(value, count)
    return _in_pieces(_without_large_arrays(value))


def to_params_json(config: dict[str, Any]) -> bytes:
    """The text of ``params.json``."""
    if count_elements(config) > MAX_TEXT_ELEMENTS:
        config = _without_large_arrays(config)
    return json.dumps(config, default=_as_list, indent=2, sort_keys=True).encode()


def _in_pieces(value: Any, count: int | None = None) -> bytes:
    """Serialise a large value in pieces, since orjson crashes the process if it runs out of memory."""
    count = count_elements(value) if count is None else count
    if count <= _PIECE_ELEMENTS:
        return _at_once(value)
    if type(value) is dict:
        return b"{%b}" % b",".join([b"%b:%b" % (orjson.dumps(key), _in_pieces(item)) for key, item in value.items()])
    step = len(value) * _PIECE_ELEMENTS // count
    if step <= 1:
        return b"[%b]" % b",".join(map(_in_pieces, value))
    is_flat = count == len(value)
    pieces = (value[start : start + step] for start in range(0, len(value), step))
    return b"[%b]" % b",".join([_in_pieces(piece, len(piece) if is_flat else None)[1:-1] for piece in pieces])


def _at_once(value: Any) -> bytes:
    is_array = hasattr(value, "dtype")
    try:
        text = orjson.dumps(value.tolist() if is_array else value, default=_as_list)
        if b"null" not in text:
            return text
        if is_array:
            return _with_non_finite(text, value[~sys.modules["numpy"].isfinite(value)].tolist())
        if type(value) is list and set(map(type, value)) == {float}:
            return _with_non_finite(text, filterfalse(math.isfinite, value))
    except TypeError:
        pass
    return json.dumps(value, default=_as_list, ensure_ascii=False, separators=(",", ":")).encode()


def _with_non_finite(numbers: bytes, non_finite: Iterable[float]) -> bytes:
    """The text of some numbers, with the right word in place of each "null"."""
    words = (b"NaN" if math.isnan(number) else b"Infinity" if number > 0 else b"-Infinity" for number in non_finite)
    return numbers.replace(b"null", b"%b") % tuple(words)


def _without_large_arrays(value: Any) -> Any:
    if type(value) is dict:
        return {key: _without_large_arrays(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_without_large_arrays, value))
    return f"<array of shape {value.shape}>" if count_elements(value) > SMALL_ELEMENTS else value


def integer_text(value: int) -> str:
    return str(value) if abs(value) < MAX_DECIMAL_INT else f'"{value:#x}"'
