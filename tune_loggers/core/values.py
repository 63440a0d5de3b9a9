"""Turn any Python value into plain data that every format can hold.

Plain data is ``None``, ``bool``, ``int``, ``float``, valid ``str`` (which a `Picture` is), a numeric
numpy array with at least one axis, or a list or text-keyed dict of those. numpy is never imported here:
a value can only be an array if the program has loaded numpy already.
"""

from __future__ import annotations

import math
import numbers
import re
import sys
import zlib
from collections import deque
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence, Set, ValuesView
from dataclasses import fields
from functools import cached_property
from itertools import islice
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any, TypeVar

from tune_loggers.core.problems import raise_if_from_signal

_Item = TypeVar("_Item")
_Key = TypeVar("_Key")

MAX_DEPTH = 64
MAX_KEYS = 100_000  # in one mapping
MAX_TEXT_ELEMENTS = 10_000_000  # in the lists and arrays that one result writes as text in CSV or JSON
MAX_ARRAY_ELEMENTS = 250_000_000  # in one array, or in those of one list together
SMALL_ELEMENTS = 1024  # A list or array of no more than these is always written as text.
MAX_TABLE_CELLS = 10_000  # in a DataFrame, or a Series with named rows
MAX_DECIMAL_INT = 10**4000  # Python refuses to read or write much longer decimal integers

SINGLE_TYPES = frozenset({float, int, bool, str, type(None)})
ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

# Each list or dict counts as this many elements. So `a = [b, b]; b = [c, c]; ...` reaches the limit quickly.
_CONTAINER_COST = 25
_NAMED = (type, FunctionType, BuiltinFunctionType, MethodType)


class _TooLargeError(Exception):
    pass


def valid_text(text: str) -> str:
    """The same text as an exact ``str``, with lone surrogates escaped so that it is valid UTF-8."""
    if type(text) is str and text.isascii():
        return text
    return str.encode(text, "utf-8", "backslashreplace").decode()


def describe(value: Any) -> str:
    """Text for an object that is not data, the same in every process.

    >>> describe(dict), describe(object())
    ('dict', '<object object>')
    """
    try:
        if isinstance(value, FunctionType) and value.__name__ == "<lambda>":
            return f"<lambda {zlib.crc32(repr(_lambda_parts(value)).encode()):08x}>"
        return valid_text(value.__name__ if isinstance(value, _NAMED) else ADDRESS.sub("", str(value)))
    except Exception as error:
        raise_if_from_signal(error)
        return f"<{type(value).__name__}>"


def _lambda_parts(function: FunctionType) -> list[Any]:
    """What tells one lambda from another, since all have one name: its code, and the plain values that it holds."""

    def parts(code: CodeType) -> list[Any]:
        constants = [parts(item) if isinstance(item, CodeType) else item for item in code.co_consts]
        # A set's order differs between processes.
        return [code.co_code, code.co_names, [sorted(map(repr, c)) if type(c) is frozenset else c for c in constants]]

    held = [*(function.__defaults__ or ()), *(cell.cell_contents for cell in function.__closure__ or ())]
    return [*parts(function.__code__), *(value for value in held if type(value) in SINGLE_TYPES)]


def unused_name(name: str, taken: Container[str]) -> str:
    """``name``, or the first of ``name (2)``, ``name (3)``, ... that is free."""
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name} ({count})"
    return candidate


def grouped(items: Iterable[_Item], key: Callable[[_Item], _Key]) -> dict[_Key, list[_Item]]:
    """The items by their keys, in order. Unlike with ``itertools.groupby``, they need not be sorted."""
    groups: dict[_Key, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def tensor_to_numpy(value: Any) -> Any:
    """A numpy array with the values of a torch, TensorFlow, JAX, CuPy or similar tensor."""
    import numpy as np

    if hasattr(value, "detach"):
        if hasattr(value, "to_local") and value.numel() == 1:  # A DTensor has no numpy(), but gives its one number.
            return np.full(tuple(value.shape), value.item())
        value = value.detach().cpu().to_dense()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()  # numpy has no bfloat16
        return value.resolve_conj().resolve_neg().numpy()
    if hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy leaves the GPU only when asked.
        return value.get()
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def count_elements(value: Any) -> int:
    """How many numbers and texts a plain value holds, at any depth.

    >>> count_elements([1, [2, 3], {"a": "text"}])
    4
    """
    if type(value) is not list and type(value) is not dict:
        return int(getattr(value, "size", 1))
    items = value.values() if type(value) is dict else value
    if SINGLE_TYPES.issuperset(map(type, items)):
        return len(items)
    return sum([1 if type(item) in SINGLE_TYPES else count_elements(item) for item in items])


class Simplifier:
    """Makes plain copies, and keeps a note of each thing that it had to replace or rename."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self._ancestors: set[int] = set()
        self._budget = 0
        self._in_list = False
        self._array_elements = 0  # in the list that is being copied

    def plain(self, value: Any, path: str = "", depth: int = 0) -> Any:
        """A plain copy of ``value``. Arrays are not copied, and nothing is raised."""
        kind = type(value)
        if value is None or kind is float or kind is bool or (kind is int and abs(value) < MAX_DECIMAL_INT):
            return value
        if depth <= 1:
            self._budget = MAX_TEXT_ELEMENTS  # for each top-level key, so that only the huge value is left out
        if id(value) in self._ancestors:
            return self._replace(path, "a cycle")
        if depth > MAX_DEPTH:
            return self._replace(path, f"nested more than {MAX_DEPTH} deep")
        budget = self._budget
        try:
            return self._convert(value, path, depth)
        except _TooLargeError:
            if self._in_list or (depth > 1 and isinstance(value, Mapping)):
                raise
            self._budget = budget - MAX_TEXT_ELEMENTS // 10
            return self._replace(path, f"more than {MAX_TEXT_ELEMENTS:,} elements")
        except Exception as error:
            raise_if_from_signal(error)
            self.notes.append(f"{path!r} could not be read ({describe(error)}), so it is logged as text.")
            return describe(value)

    def _convert(self, value: Any, path: str, depth: int) -> Any:
        if isinstance(value, str):
            return value if type(value) is Picture else valid_text(value)
        if isinstance(value, _NAMED):
            return describe(value)
        if isinstance(value, (list, tuple, deque)):
            if len(value) > MAX_TEXT_ELEMENTS and set(map(type, value)) == {float}:  # It can be stored as an array.
                return self._array(tensor_to_numpy(value), path, depth)
            return self._list(value, value, path, depth)
        if isinstance(value, Mapping):
            return self._dict(value, value, path, depth)
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.floating):
            return float(value)
        if numpy and isinstance(value, (numpy.ndarray, numpy.generic)):
            return self._array(value, path, depth)
        if isinstance(value, numbers.Integral):
            return int(value) if abs(int(value)) < MAX_DECIMAL_INT else hex(int(value))
        if isinstance(value, numbers.Number):
            return _real(value)
        if isinstance(value, (bytes, bytearray)):
            return value.decode("utf-8", "backslashreplace")
        return self._object(value, path, depth)

    def _object(self, value: Any, path: str, depth: int) -> Any:
        kind = type(value)
        if is_picture(value):
            picture = Picture(describe(value))
            picture.source = value
            return picture
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(value, (pandas.Series, pandas.DataFrame)):
            return self._pandas(value, path, depth)
        if callable(getattr(kind, "to_dict", None)) and isinstance(settings := value.to_dict(), Mapping):
            return self._dict(value, settings, path, depth)
        if hasattr(kind, "__dataclass_fields__"):
            return self._dict(value, {f.name: getattr(value, f.name) for f in fields(value)}, path, depth)
        if kind.__name__ in ("Namespace", "SimpleNamespace"):
            return self._dict(value, vars(value), path, depth)
        if hasattr(kind, "__array__"):
            array = tensor_to_numpy(value)
            return self._array(array.reshape(()) if array.size == 1 else array, path, depth)
        if isinstance(value, Set):
            return sorted(self._list(value, value, path, depth), key=repr)
        if isinstance(value, (Sequence, ValuesView)):
            return self._list(value, value, path, depth)
        return _real(value) if hasattr(kind, "__float__") else describe(value)

    def _pandas(self, value: Any, path: str, depth: int) -> Any:
        if value.ndim == 1 and not all(isinstance(label, str) for label in value.index):
            return self._array(value.to_numpy(), path, depth)
        if value.size > MAX_TABLE_CELLS:  # A data set in a config would be repeated in every result.
            return self._replace(path, f"a table of more than {MAX_TABLE_CELLS:,} cells")
        parts: dict[str, Any] = {}
        for label, part in value.items():  # Labels may repeat.
            parts[unused_name(_key_text(label), parts)] = part
        return self._dict(value, parts, path, depth)

    def _array(self, array: Any, path: str, depth: int) -> Any:
        import numpy as np

        self._array_elements = array.size + (self._array_elements if self._in_list else 0)
        if self._array_elements > MAX_ARRAY_ELEMENTS:
            return self._replace(path, f"more than {MAX_ARRAY_ELEMENTS:,} elements")
        if isinstance(array, np.ma.MaskedArray) and array.dtype.kind in "biuf":
            array = np.ma.filled(array.astype(float), math.nan)
        array = np.asarray(array)
        if array.dtype.kind in "mM":
            array = array.astype(str)
        elif "float" in array.dtype.name and array.dtype.char not in "efd":
            array = array.astype(float)  # such as long double and bfloat16
        if array.dtype.kind in "biuf" and array.ndim:
            return array
        self._spend(array.size)
        return self.plain(array.tolist(), path, depth + 1)

    def _list(self, original: Any, items: Collection[Any], path: str, depth: int) -> list[Any]:
        self._spend(len(items) + _CONTAINER_COST)
        kinds = set(map(type, items))
        if kinds <= {float} or (kinds == {int} and max(map(abs, items)) < MAX_DECIMAL_INT):
            return list(items)
        was_in_list, self._in_list = self._in_list, True
        if not was_in_list:
            self._array_elements = 0
        self._ancestors.add(id(original))
        try:
            return [self.plain(item, path, max(depth, 1) + 1) for item in items]
        finally:
            self._ancestors.discard(id(original))
            self._in_list = was_in_list

    def _dict(self, original: Any, mapping: Mapping[Any, Any], path: str, depth: int) -> Any:
        if len(mapping) > MAX_KEYS:
            if depth:
                return self._replace(path, f"more than {MAX_KEYS:,} keys")
            self.notes.append(f"Only the first {MAX_KEYS:,} top-level keys are logged.")
        self._spend(len(mapping) + _CONTAINER_COST)
        copy: dict[str, Any] = {}
        taken = {key for key in mapping if type(key) is str and key.isascii()}
        self._ancestors.add(id(original))
        try:
            for key in islice(mapping, MAX_KEYS):
                name = key if type(key) is str and key.isascii() else self._name(key, taken, path)
                inner = f"{path}/{name}" if depth else name
                try:
                    value = mapping[key]
                except Exception as error:
                    raise_if_from_signal(error)
                    value = self._replace(inner, f"reading it raised {type(error).__name__}")
                copy[name] = self.plain(value, inner, depth + 1)
        finally:
            self._ancestors.discard(id(original))
        return copy

    def _name(self, key: Any, taken: set[str], path: str) -> str:
        text = _key_text(key)
        name = unused_name(text, taken)
        taken.add(name)
        if name != text:
            where = repr(path) if path else "the top level"
            self.notes.append(f"Two keys of {where} read as {text!r}; one is logged as {name!r}.")
        return name

    def _spend(self, elements: int) -> None:
        self._budget -= elements
        if self._budget < -_CONTAINER_COST:
            raise _TooLargeError

    def _replace(self, path: str, reason: str) -> str:
        note = f"{path!r} is not logged: {reason}."
        if len(self.notes) < 100 and note not in self.notes:
            self.notes.append(note)
        return f"<not logged: {reason}>"


def _key_text(key: Any) -> str:
    if isinstance(key, tuple):  # by hand, since str() spells a numpy integer "np.int64(1)"
        items = ", ".join(map(_key_text, key))
        return f"({items},)" if len(key) == 1 else f"({items})"
    if isinstance(key, bytes):
        return key.decode("utf-8", "backslashreplace")
    return valid_text(key) if isinstance(key, str) else describe(key)


def _real(value: Any) -> float | str:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):  # complex, or beyond a float's range
        return describe(value)


class Picture(str):
    """The description of an image or a figure, which also knows its pixels.

    Where pixels are of no use, as in a config, it is logged as that text. It is drawn only if `pixels` is read.
    """

    source: Any

    @cached_property
    def pixels(self) -> Any:
        return pixels_of(self.source)


def is_picture(value: Any) -> bool:
    return _is_a(value, "PIL.Image", "Image") or _is_a(value, "matplotlib.figure", "Figure")


def pixels_of(picture: Any) -> Any:
    """An array of height, width and channels."""
    import numpy as np

    if not _is_a(picture, "PIL.Image", "Image"):
        return np.array(_drawn(picture))[..., :3]
    if picture.mode.startswith(("1", "I", "F")) or picture.mode == "L":  # grey, of any depth
        return np.array(picture.convert("L") if picture.mode == "1" else picture)[..., None]
    has_alpha = picture.mode.endswith(("A", "a")) or "transparency" in picture.info
    return np.array(picture.convert("RGBA" if has_alpha else "RGB"))


def _drawn(figure: Any) -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own_canvas = figure.canvas
    try:
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        return canvas.buffer_rgba()
    finally:
        figure.set_canvas(own_canvas)  # The figure may be on show in a window.


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
