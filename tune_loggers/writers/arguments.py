"""The arguments of a summary writer's calls, in the forms that torch's writer and tensorboardX's take."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray
from tensorboardX import summary as encoders

from tune_loggers.core.json_text import to_json
from tune_loggers.core.values import Simplifier, tensor_to_numpy, valid_text
from tune_loggers.formats.events.encode import float32, markdown_list

_Method = TypeVar("_Method", bound=Callable[..., None])


def also_in_torchs_order(names: str, told_by: dict[str, type]) -> Callable[[_Method], _Method]:
    """Let a method take its positional arguments in torch's order, ``names``, where tensorboardX has another.

    A call is in torch's order if, read that way, one of the arguments in ``told_by`` has the type given there.
    """

    def decorate(method: _Method) -> _Method:
        @wraps(method)
        def either_order(self: Any, *args: Any, **kwargs: Any) -> None:
            named = dict(zip(names.split(), args, strict=False))
            if len(named) == len(args) and any(isinstance(named.get(name), kind) for name, kind in told_by.items()):
                method(self, **named, **kwargs)
            else:
                method(self, *args, **kwargs)

        return cast("_Method", either_order)

    return decorate


def clean_tag(tag: str) -> str:
    """The tag as tensorboardX spells it."""
    return str(encoders.scalar(tag, 0.0).value[0].tag)


def as_float(value: Any) -> float:
    if isinstance(value, numbers.Real):
        return float32(value)
    if getattr(value, "ndim", None) == 0 and hasattr(value, "detach"):  # a loss, many times quicker than by numpy
        return float(value.item())
    array = tensor_to_numpy(value)
    if array.size != 1 or array.dtype.kind in "SU":
        raise ValueError(f"A scalar must be one number, not {value!r}.")
    return float(array.item())


def as_array(value: Any) -> NDArray[Any]:
    """Any framework's tensor, or a list of them or of numbers, in a dtype of numpy's own."""
    if isinstance(value, (list, tuple)) and value and hasattr(value[0], "detach"):
        value = list(map(tensor_to_numpy, value))
    array: NDArray[Any] = tensor_to_numpy(value)
    if array.dtype.type.__module__.startswith("ml_dtypes"):
        return array.astype(np.float32)
    if array.dtype.kind in "SU" or value is None:
        raise TypeError(f"Expected a tensor, an array or a list of numbers, not {value!r:.80}.")
    return array.astype(float) if array.dtype.hasobject else array


def as_markdown(text: Any) -> str:
    """Several strings, or the items of a mapping or table, become a list."""
    if isinstance(text, bytes):
        return text.decode("utf-8", "backslashreplace")
    if isinstance(text, str):
        return valid_text(text)
    if hasattr(text, "items"):
        text = [f"{key}: {_spelt(value)}" for key, value in text.items()]
    return valid_text(markdown_list(list(map(str, text))))


def _spelt(value: Any) -> str:
    """In full, whereas ``str`` leaves out the middle of a long array."""
    plain = Simplifier().plain(value)
    return to_json(plain).decode() if isinstance(plain, (list, dict, np.ndarray)) else str(plain)
