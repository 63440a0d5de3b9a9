"""Plain data as JSON text, exact, with NaN and infinities spelt as Python's ``json`` reads them."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Any

import orjson

from tune_loggers.core.values import MAX_DECIMAL_INT, MAX_TEXT_ELEMENTS


class TooManyElementsError(ValueError):
    """An array is too large to be spelt out."""


def number_texts(numbers: Sequence[Any]) -> tuple[list[bytes], dict[int, bytes]]:
    """The shortest exact JSON text of each number, and Python's spelling of the non-finite ones.

    >>> number_texts([0.1, 2**64, -math.inf])
    ([b'0.1', b'18446744073709551616', b'-Infinity'], {2: b'-inf'})
    """
    try:
        joined = orjson.dumps(numbers, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError:  # an integer beyond 64 bits
        exact = [orjson.Fragment(_integer_text(n)) if type(n) is int else n for n in numbers]
        joined = orjson.dumps(exact, option=orjson.OPT_SERIALIZE_NUMPY)
    texts = joined[1:-1].split(b",") if numbers else []
    non_finite = {}
    # orjson spells them all "null", and no finite number has a "u".
    index = start = 0
    while (found := joined.find(b"u", start)) >= 0:
        index = texts.index(b"null", index)
        value, start = numbers[index], found + 1
        if math.isnan(value):
            texts[index], non_finite[index] = b"NaN", b"nan"
        else:
            texts[index], non_finite[index] = (b"Infinity", b"inf") if value > 0 else (b"-Infinity", b"-inf")
    return texts, non_finite


def to_json(value: Any) -> bytes:
    """Compact JSON for any plain value."""
    if hasattr(value, "dtype"):
        if value.size > MAX_TEXT_ELEMENTS:
            raise TooManyElementsError(f"more than {MAX_TEXT_ELEMENTS:,} elements")
        value = value.tolist()
    try:
        text = orjson.dumps(value, default=_as_list)
        if b"null" not in text:
            return text
    except TypeError:
        pass
    return json.dumps(value, default=_as_list, ensure_ascii=False, separators=(",", ":")).encode()


def to_params_json(config: dict[str, Any]) -> bytes:
    """The text of ``params.json``."""
    return json.dumps(config, default=_as_list, indent=2, sort_keys=True).encode()


def _as_list(array: Any) -> Any:
    return array.tolist() if array.size <= MAX_TEXT_ELEMENTS else f"<array of shape {array.shape}>"


def _integer_text(value: int) -> str:
    return str(value) if abs(value) < MAX_DECIMAL_INT else f'"{value:#x}"'
