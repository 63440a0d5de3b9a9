"""Flatten a result, once, into its values and a cached description of where they sit.

Results repeat their keys, so all work that depends only on keys (tags, CSV columns, the bytes
around each float) is done once per `Shape`. Values are read afresh from every result.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from tune_loggers.core.config import Config
from tune_loggers.core.json_text import number_texts
from tune_loggers.core.names import CONFIG, DONE, SINCE_RESTORE, STEP_KEYS
from tune_loggers.core.values import MAX_DEPTH, MAX_KEYS, Simplifier, describe, unused_name, valid_text

_Plan = TypeVar("_Plan")

_MAX_CACHED_LEAVES = 50_000
_MAX_PLANS = 16

# Types that orjson and struct both take as they are. numpy's join when the first one is seen.
_NUMBER_TYPES: set[type] = {float, int}


class Leaf(NamedTuple):
    """One value's place: ``row.numbers[slot]`` if it is a number, else ``row.others[slot]``."""

    tag: str
    path: tuple[str, ...]
    is_number: bool
    slot: int


class Shape:
    """The keys of a result, and which of them hold numbers."""

    def __init__(self, outline: Sequence[Any]) -> None:
        self.notes: list[str] = []
        self.leaves: list[Leaf] = []
        self.number_count = 0
        self.has_odd_keys = False
        self._outline = list(reversed(outline))
        #: The nested keys, with each leaf's position in ``leaves`` as its value.
        self.tree = self._read_dict(())
        self._rename_clashes()
        self.by_tag = {leaf.tag: leaf for leaf in self.leaves}
        self.counters = [self.by_tag[tag] for tag in (*STEP_KEYS, SINCE_RESTORE, DONE) if tag in self.by_tag]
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

    def _read_dict(self, parent: tuple[str, ...]) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for given in self._outline.pop():
            # A subclass of str equals its text, and so shares this shape with results that use the text.
            key = valid_text(given) if isinstance(given, str) else ""
            self.has_odd_keys = self.has_odd_keys or not isinstance(given, str) or key != given
            path = (*parent, key)
            is_number = not self._outline or self._outline[-1] != self.number_count
            if not is_number:
                self._outline.pop()
                if self._outline and type(self._outline[-1]) is tuple:
                    tree[key] = self._read_dict(path)
                    continue
            slot = self.number_count if is_number else len(self.leaves) - self.number_count
            tree[key] = len(self.leaves)
            self.leaves.append(Leaf("/".join(path) or "(empty)", path, is_number, slot))
            self.number_count += is_number
        return tree

    def _rename_clashes(self) -> None:
        taken = {leaf.tag for leaf in self.leaves}
        if len(taken) == len(self.leaves):
            return
        claimed = set()
        # The most deeply nested value keeps the tag, whatever the order of the keys.
        for index, leaf in sorted(enumerate(self.leaves), key=lambda e: (-len(e[1].path), e[1].path)):
            if leaf.tag in claimed:
                tag = unused_name(leaf.tag, taken)
                taken.add(tag)
                self.leaves[index] = leaf._replace(tag=tag)
                self.notes.append(f"Two keys flatten to {leaf.tag!r}; the less nested is logged as {tag!r}.")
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

    __slots__ = (
        "_texts",
        "config",
        "for_text",
        "iteration",
        "notes",
        "numbers",
        "others",
        "restart",
        "shape",
        "stated",
        "step",
        "step_key",
    )

    # A `Run` fills these in, before any logger sees the row.
    step: int
    step_key: str
    stated: bool
    iteration: int | None
    restart: str | None

    def __init__(self, shape: Shape, numbers: list[Any], others: list[Any]) -> None:
        self.shape = shape
        self.numbers = numbers
        self.others = others
        #: What CSV and JSON hold in place of ``others``.
        self.for_text = others
        self.notes = shape.notes
        self.config: Config | None = None
        self._texts: tuple[list[bytes], dict[int, bytes]] | None = None

    def texts(self) -> tuple[list[bytes], dict[int, bytes]]:
        """`number_texts` of the numbers, made once for CSV and JSON."""
        if self._texts is None:
            self._texts = number_texts(self.numbers)
        return self._texts

    def get(self, tag: str) -> Any:
        """The value under a flat ``tag``, such as ``"eval/loss"``, or None."""
        leaf = self.shape.by_tag.get(tag)
        if leaf is None:
            return None
        return self.numbers[leaf.slot] if leaf.is_number else self.others[leaf.slot]

    def counters(self) -> dict[str, Any]:
        """The values that say where the run stands. It is quicker than asking `get` for each that may be there."""
        found = {}
        for tag, _, is_number, slot in self.shape.counters:
            found[tag] = (self.numbers if is_number else self.others)[slot]
        return found

    def items(self) -> Iterator[tuple[str, Any]]:
        """Every flat tag and its value, in the result's order."""
        for leaf in self.shape.leaves:
            if self.config is None or leaf.tag != CONFIG:
                yield leaf.tag, (self.numbers if leaf.is_number else self.others)[leaf.slot]


class _IrregularError(Exception):
    """The result needs the careful path, which can name the key at fault."""


def flatten(result: Mapping[Any, Any]) -> Row:
    """Flatten and classify a result, leaving it unchanged.

    >>> list(flatten({"a": {"b": 1.5, "c": {}}, 7: "x"}).items())
    [('a/b', 1.5), ('7', 'x')]
    """
    if type(result) is dict:
        try:
            row = _flatten(result, False)
            if not row.shape.has_odd_keys:
                return row
        except _IrregularError:
            pass
    simplifier = Simplifier()
    row = flatten_plain(_plain_result(result, simplifier))
    row.notes = simplifier.notes + row.notes
    return row


def flatten_apart_from_config(result: Mapping[Any, Any], last_config: Config | None) -> Row:
    """Like `flatten`, but the result's config becomes ``row.config``, and leaves a None in its place.

    RLlib repeats hundreds of settings in every result. While they stay the same, they are not walked.
    """
    if type(result) is not dict:
        result = _plain_result(result, simplifier := Simplifier())
        row = flatten_apart_from_config(result, last_config)
        row.notes = simplifier.notes + row.notes
        return row
    given = result.get(CONFIG)
    if given is None or not (isinstance(given, (dict, Mapping)) or hasattr(type(given), "to_dict")):
        return flatten(result)
    row = flatten({**result, CONFIG: None})
    row.config = last_config if last_config and last_config.matches(given) else Config(given, is_watched=True)
    if row.config is not last_config:
        row.notes = row.notes + row.config.notes
    return row


def _plain_result(result: Any, simplifier: Simplifier) -> dict[str, Any]:
    plain = simplifier.plain(result)
    if not isinstance(plain, dict):
        raise TypeError(f"A result must be a mapping, not {type(result).__name__}.")
    return plain


def flatten_plain(plain: dict[str, Any]) -> Row:
    """Flatten a dict that holds only plain data."""
    return _flatten(plain, True)


def _flatten(result: dict[Any, Any], is_plain: bool) -> Row:
    outline: list[Any] = []
    numbers: list[Any] = []
    others: list[Any] = []
    _walk(result, outline, numbers, others, 0, is_plain)
    return Row(_shapes[tuple(outline)], numbers, others)


def _walk(
    mapping: dict[Any, Any], outline: list[Any], numbers: list[Any], others: list[Any], depth: int, is_plain: bool
) -> None:
    """Collect the values, and outline the structure at almost no cost per number.

    The outline has a tuple of keys for each dict and, before each value that is not a number, the
    count of numbers so far. That is enough for `Shape` to rebuild the tree.
    """
    if (depth >= MAX_DEPTH or len(outline) + len(mapping) > MAX_KEYS) and not is_plain:
        raise _IrregularError
    outline.append(tuple(mapping))
    for value in mapping.values():
        if type(value) in _NUMBER_TYPES:
            numbers.append(value)
            continue
        kind = type(value)
        if not (kind is dict or kind is bool or value is None or (kind is str and value.isascii()) or is_plain):
            value = _plain(value)  # noqa: PLW2901
            kind = type(value)
            if kind in _NUMBER_TYPES:
                numbers.append(value)
                continue
        outline.append(len(numbers))
        if kind is dict:
            _walk(value, outline, numbers, others, depth + 1, is_plain)
        else:
            others.append(value)


def _plain(value: Any) -> Any:
    if len(_NUMBER_TYPES) == 2 and type(value).__module__ == "numpy":
        import numpy as np

        _NUMBER_TYPES.update((np.float64, np.int64, np.int32))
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


class _Shapes(dict[tuple[Any, ...], Shape]):
    """Shapes by outline, bounded by their total size."""

    _leaves = 0

    def __missing__(self, outline: tuple[Any, ...]) -> Shape:
        if self._leaves > _MAX_CACHED_LEAVES:
            self.clear()
            self._leaves = 0
        shape = self[outline] = Shape(outline)
        self._leaves += len(shape.leaves) + len(outline) + 10
        return shape


_shapes = _Shapes()


class Plans(dict[Shape, _Plan]):
    """What one logger has prepared for the last few shapes that it saw."""

    def __init__(self, prepare: Callable[[Shape], _Plan]) -> None:
        self._prepare = prepare

    def __missing__(self, shape: Shape) -> _Plan:
        if len(self) >= _MAX_PLANS:
            del self[next(iter(self))]
        plan = self[shape] = self._prepare(shape)
        return plan


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A function that takes those items from a list, at C speed."""
    first = positions[0] if positions else 0
    if list(positions) == list(range(first, first + len(positions))):
        return itemgetter(slice(first, first + len(positions)))
    return itemgetter(*positions)
