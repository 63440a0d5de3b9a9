"""The short text that stands for a stored array in CSV and JSON."""

from __future__ import annotations

import os
import re
from typing import Any

_REFERENCE = re.compile(r"<array \w+ [\dx]+ ([0-9a-f]{20})>")


def new_key() -> str:
    """Random, so that no restore, replay or other writer needs to know which keys are taken."""
    return os.urandom(10).hex()


def reference_to(array: Any, key: str) -> str:
    return f"<array {array.dtype.name} {'x'.join(map(str, array.shape))} {key}>"


def key_of(reference: Any) -> str:
    """The key in a reference.

    >>> key_of("<array uint8 64x64x3 0123456789abcdef0123>")
    '0123456789abcdef0123'
    """
    if isinstance(reference, str) and (found := _REFERENCE.fullmatch(reference)):
        return found[1]
    raise ValueError(f"{reference!r:.80} is not a reference such as '<array uint8 64x64x3 ...>'.")
