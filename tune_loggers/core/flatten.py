"""Flatten a result, once, into its values and a cached description of where they sit.

Results repeat their keys, so all work that depends only on keys (tags, CSV columns, the bytes
around each float) is done once per `Shape`. Values are read afresh from every result.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING, Any, TypeVar

import orjson

from tune_loggers.core.devices import begins_with_device_scalar, with_scalars_on_host
from tune_loggers.core.json_text import integer_text
from tune_loggers.core.names import AXIS_KEYS, CONFIG
from tune_loggers.core.secrets import suggests_credential
from tune_loggers.core.values import MAX_DEPTH, MAX_KEYS, Simplifier, describe, unused_name, valid_text

if TYPE_CHECKING:
    from tune_loggers.core.config import Config

_Plan = TypeVar("_Plan")

_MAX_CACHED_KEYS = 50_000
_MAX_PLANS = 16

# The marks in an outline; see `_walk`.
_DICT, _OTHER, _END = object(), object(), object()

_NUMPY = orjson.OPT_SERIALIZE_NUMPY
_LETTER_U = ord("u")

# Number types that orjson and struct both take as they are, and those that must be converted to float first.
# numpy's types are added when the first of them is logged, so that numpy need not be imported.
_NUMBER_TYPES: set[type] = {float, int}
_NARROW_FLOATS: set[type] = set()
# torch's tensor is added in the same way. Its `item` is many times as quick as going through numpy.
_TENSOR_TYPES: set[type] = set()


@dataclass(slots=True)
class Leaf:
    """One value's place: ``row.numbers[slot]`` if it is a number, else ``row.others[slot]``."""

    tag: str
    path: tuple[str, ...]
    is_number: bool
    slot: int


class Shape:
    """The keys of a result, and which of them hold numbers."""

    def __init__(self, outline: list[Any]) -> None:
        self.outline = outline
        self.notes: list[str] = []
        self.leaves: list[Leaf] = []
        self.number_count = 0
        #: Whether a key is not valid text, so that the result must go through `Simplifier`.
        self.has_odd_keys = False
        #: The nested keys, with each leaf's position in ``leaves`` as its value.
        self.tree = self._read_dict((), deque(outline))
        self._rename_clashes()
        self.by_tag = {leaf.tag: leaf for leaf in self.leaves}
        #: The leaves that are not numbers, and those of them whose tag suggests a credential.
        self.other_leaves = [leaf for leaf in self.leaves if not leaf.is_number]
        self.suspect_leaves = [leaf for leaf in self.other_leaves if suggests_credential(leaf.tag)]
        #: The first of `AXIS_KEYS` that the result has, or "".
        self.step_key = next((key for key in AXIS_KEYS if key in self.by_tag), "")
        self._shared: dict[tuple[Any, ...], Any] = {}

    def shared(self, prepare: Callable[..., _Plan], *settings: Hashable) -> _Plan:
        """``prepare(self, *settings)``, made once for all loggers: a sweep's trials have the same keys."""
        key = prepare, settings
        plan: _Plan | None = self._shared.get(key)
        if plan is None:
            if len(self._shared) >= _MAX_PLANS:
                self._shared.clear()
            plan = self._shared[key] = prepare(self, *settings)
        return plan

    def position(self, leaf: Leaf) -> int:
        """Where a leaf is in a list of the numbers followed by the other values."""
        return leaf.slot if leaf.is_number else self.number_count + leaf.slot

    def _read_dict(self, parent: tuple[str, ...], outline: deque[Any]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        while (given := outline.popleft()) is not _END:
            # A subclass of str equals its text, and so shares this shape with results that use the text.
            key = valid_text(given) if isinstance(given, str) else ""
            self.has_odd_keys = self.has_odd_keys or not isinstance(given, str) or key != given
            path = (*parent, key)
            mark = outline.popleft() if outline[0] is _DICT or outline[0] is _OTHER else None
            if mark is _DICT:
                tree[key] = self._read_dict(path, outline)
                continue
            is_number = mark is None
            if is_number:
                slot = self.number_count
                self.number_count += 1
            else:
                slot = len(self.leaves) - self.number_count
            tree[key] = len(self.leaves)
            self.leaves.append(Leaf("/".join(path) or "(empty)", path, is_number, slot))
        return tree

    def _rename_clashes(self) -> None:
        taken = {leaf.tag for leaf in self.leaves}
        if len(taken) == len(self.leaves):
            return
        claimed = set()
        # The most deeply nested value keeps the tag, whatever the order of the keys.
        for leaf in sorted(self.leaves, key=lambda leaf: (-len(leaf.path), leaf.path)):
            if leaf.tag in claimed:
                tag = unused_name(leaf.tag, taken)
                taken.add(tag)
                self.notes.append(f"Two keys flatten to {leaf.tag!r}; the less nested is logged as {tag!r}.")
                leaf.tag = tag
            claimed.add(leaf.tag)


class Row:
    """One result, flattened: what `Logger.on_row` is given.

    Values are plain data: numbers, text, flags, None, lists and numpy arrays. An array is still the
    caller's, so copy it if you keep it. The result's ``config`` is not among the values.

    Attributes:
        step: The result's place on the x axis.
        restart: None, unless this is the first result after a restart. Then it is the cause:
            ``"continued"``, ``"replayed"``, ``"exploited"`` or ``"reset"``.
    """

    # The run fills these in, before any logger sees the row.
    step: int
    step_key: str
    stated: bool  # False if the result has no value under the step key, so its step was counted or carried over.
    iteration: int | None
    restart: str | None

    def __init__(self, shape: Shape, numbers: list[Any], others: list[Any]) -> None:
        self.shape = shape
        self.numbers = numbers
        self.others = others
        #: What CSV and JSON hold in place of ``others``, by slot.
        self.for_text: list[Any] | dict[int, Any] = others
        self.notes = shape.notes
        self.config: Config | None = None
        self._texts: tuple[list[bytes], dict[int, bytes]] | None = None

    def texts(self) -> tuple[list[bytes], dict[int, bytes]]:
        """The shortest exact JSON text of each number and, by slot, the CSV's spelling of the non-finite ones.

        >>> flatten({"a": 0.1, "b": 2**64, "c": -math.inf}).texts()
        ([b'0.1', b'18446744073709551616', b'-Infinity'], {2: b'-inf'})
        """
        if self._texts is None:
            try:
                joined = orjson.dumps(self.numbers, option=_NUMPY)
            except TypeError:  # an integer beyond 64 bits
                exact = [orjson.Fragment(integer_text(n)) if type(n) is int else n for n in self.numbers]
                joined = orjson.dumps(exact, option=_NUMPY)
            texts = joined[1:-1].split(b",") if self.numbers else []
            # orjson spells the non-finite ones "null", and no finite number has a "u".
            self._texts = texts, _replace_nulls(texts, self.numbers, joined) if _LETTER_U in joined else {}
        return self._texts

    def get(self, tag: str) -> Any:
        """One value, or None if the result lacks it.

        Args:
            tag: Its flat key, such as ``"eval/loss"``.
        """
        leaf = self.shape.by_tag.get(tag)
        if leaf is None:
            return None
        return self.numbers[leaf.slot] if leaf.is_number else self.others[leaf.slot]

    def items(self) -> Iterator[tuple[str, Any]]:
        """Every flat tag and its value, in the result's order."""
        for leaf in self.shape.leaves:
            if self.config is None or leaf.tag != CONFIG:
                yield leaf.tag, (self.numbers if leaf.is_number else self.others)[leaf.slot]


def _replace_nulls(texts: list[bytes], numbers: list[Any], joined: bytes) -> dict[int, bytes]:
    """Put NaN or Infinity in place of each "null" among the texts, and return by slot what the CSV has for it."""
    in_csv, slot = {}, 0
    for up_to_null in joined.split(b"u")[:-1]:
        slot += up_to_null.count(b",")
        if math.isnan(numbers[slot]):
            texts[slot], in_csv[slot] = b"NaN", b"nan"
        else:
            texts[slot], in_csv[slot] = (b"Infinity", b"inf") if numbers[slot] > 0 else (b"-Infinity", b"-inf")
    return in_csv


class _IrregularError(Exception):
    """The result is beyond a limit or has an odd value, and must go through `Simplifier`, which names the key."""


class _OnDeviceError(_IrregularError):
    """The result has a scalar on a device. `flatten` then copies all such scalars to the host in one transfer."""


def flatten(result: Mapping[Any, Any], may_be_on_device: bool = True) -> Row:
    """Flatten and classify a result, leaving it unchanged.

    >>> list(flatten({"a": {"b": 1.5, "c": {}}, 7: "x"}).items())
    [('a/b', 1.5), ('7', 'x')]
    """
    try:
        if type(result) is dict and not (row := flatten_plain(result, MAX_DEPTH)).shape.has_odd_keys:
            return row
    except _OnDeviceError:
        if may_be_on_device:
            return flatten(with_scalars_on_host(result), may_be_on_device=False)
    except _IrregularError:
        pass
    simplifier = Simplifier()
    row = flatten_plain(plain_result(result, simplifier))
    row.notes = simplifier.notes + row.notes
    return row


def plain_result(result: Any, simplifier: Simplifier) -> dict[str, Any]:
    plain = simplifier.plain(with_scalars_on_host(result) if begins_with_device_scalar(result) else result)
    if not isinstance(plain, dict):
        raise TypeError(f"A result must be a mapping, not {type(result).__name__}.")
    return plain


def flatten_plain(plain: dict[str, Any], depth_left: int | None = None) -> Row:
    """Flatten a dict that holds only plain data. With ``depth_left`` (see `_walk`), other values are converted."""
    outline: list[Any] = []
    numbers: list[Any] = []
    others: list[Any] = []
    _walk(plain, outline, numbers, others, depth_left)
    return Row(_shapes.of(outline), numbers, others)


def _walk(
    mapping: dict[Any, Any], outline: list[Any], numbers: list[Any], others: list[Any], depth_left: int | None
) -> None:
    """Collect the values, and an outline from which `Shape` can rebuild the tree.

    The outline has each key, a mark after it unless its value is a number, and a mark at the end of each dict.
    ``depth_left`` is how many more levels of dicts are allowed. It is None for plain data, which needs no checks.
    """
    if depth_left is not None:
        if not depth_left or len(outline) + len(mapping) > MAX_KEYS:
            raise _IrregularError
        depth_left -= 1
    for key, value in mapping.items():
        outline.append(key)
        if type(value) is float or type(value) in _NUMBER_TYPES:
            numbers.append(value)
        elif type(value) is dict:
            outline.append(_DICT)
            _walk(value, outline, numbers, others, depth_left)
        elif type(value) in _NARROW_FLOATS:
            numbers.append(float(value))
        elif type(value) in _TENSOR_TYPES and type(number := _item(value)) in _NUMBER_TYPES:
            numbers.append(number)
        elif type(value) is bool or value is None or (type(value) is str and value.isascii()) or depth_left is None:
            outline.append(_OTHER)
            others.append(value)
        elif type(plain := _plain(value)) in _NUMBER_TYPES:
            numbers.append(plain)
        elif type(plain) is dict:
            outline.append(_DICT)
            _walk(plain, outline, numbers, others, depth_left)
        else:
            outline.append(_OTHER)
            others.append(plain)
    outline.append(_END)


def _item(tensor: Any) -> Any:
    """The number in a tensor of torch's on the CPU, or None."""
    try:
        return tensor.item() if tensor.is_cpu else None
    except RuntimeError:  # It has several elements, or none.
        return None


def _plain(value: Any) -> Any:
    if (type(value).__module__, type(value).__name__) == ("torch", "Tensor"):
        _TENSOR_TYPES.add(type(value))
    if begins_with_device_scalar(value):
        raise _OnDeviceError
    if not _NARROW_FLOATS and type(value).__module__ == "numpy":
        import numpy as np

        _NUMBER_TYPES.update((np.float64, np.int64, np.int32))
        _NARROW_FLOATS.update((np.float32, np.float16))
    simplifier = Simplifier()
    value = simplifier.plain(value, depth=1)
    if simplifier.notes:
        raise _IrregularError
    return value


def to_tf_values(result: Mapping[Any, Any], path: Sequence[str] = ()) -> list[tuple[str, float]]:
    """Every number in a nested result, with its slash-separated tag under ``path``.

    Args:
        result: A nested mapping.
        path: Names to put before each tag.

    >>> to_tf_values({"loss": 0.5, "eval": {"acc": 1, "note": "x"}}, ["ray", "tune"])
    [('ray/tune/loss', 0.5), ('ray/tune/eval/acc', 1)]
    """
    prefix = [path] if isinstance(path, str) and path else list(map(describe, path))
    items = ((tag, value) for tag, value in flatten(result).items() if getattr(value, "ndim", 0) == 0)
    values = ((tag, value.item() if hasattr(value, "item") else value) for tag, value in items)
    return [("/".join([*prefix, tag]), value) for tag, value in values if isinstance(value, (int, float))]


class _Shapes:
    """A cache of shapes by outline. It is emptied when it holds too many keys."""

    def __init__(self) -> None:
        self._by_outline: dict[tuple[Any, ...], Shape] = {}
        self._latest_by_length: dict[int, Shape] = {}  # Comparing with one outline is quicker than hashing it.
        self._size = 0

    def of(self, outline: list[Any]) -> Shape:
        shape = self._latest_by_length.get(len(outline))
        if shape is not None and shape.outline == outline:
            return shape
        if (shape := self._by_outline.get(key := tuple(outline))) is None:
            if self._size > _MAX_CACHED_KEYS:
                self._by_outline, self._latest_by_length, self._size = {}, {}, 0
            shape = self._by_outline[key] = Shape(outline)
            self._size += len(outline) + 10
        self._latest_by_length[len(outline)] = shape
        return shape


_shapes = _Shapes()


class Plans(dict[Shape, _Plan]):
    """What one logger or parser has prepared for the last few shapes that it saw. Others are prepared on demand."""

    def __init__(self, prepare: Callable[[Shape], _Plan]) -> None:
        self._prepare = prepare

    def __missing__(self, shape: Shape) -> _Plan:
        if len(self) >= _MAX_PLANS:
            del self[next(iter(self))]
        plan = self[shape] = self._prepare(shape)
        return plan


def picker(positions: Sequence[int], length: int | None = None) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """A function that takes those items from a list, at C speed. It is quicker if the list's ``length`` is known."""
    if len(positions) == length and list(positions) == list(range(length)):
        return tuple
    return itemgetter(*positions) if len(positions) > 1 else lambda items: tuple(items[at] for at in positions)
