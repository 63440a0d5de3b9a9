"""Cut the wanted values out of JSON lines without parsing the others.

A log's lines mostly differ only in their values. So one line is parsed, and the text between its values becomes a
template. All other lines are compared with it at once, as arrays. That is faster than Arrow's parser even when that
is told which columns to keep, and it also proves that the lines have no other keys.
"""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.decoding import from_json
from tune_loggers.core.flatten import Shape, flatten
from tune_loggers.core.names import CONFIG

#: Fewer lines than this are parsed sooner than a template is made.
_MIN_LINES = 8
_MAX_FRUITLESS_TEMPLATES = 8
#: How many bytes are compared at a time.
_WINDOW = 16

_Indices = NDArray[np.intp]
_decode_at = json.JSONDecoder().raw_decode


class MatchedLines(NamedTuple):
    """Lines that have the same keys and the same config."""

    lines: _Indices
    shape: Shape
    config: dict[str, Any]
    template: Template
    #: A row for each line: the offset of the colon after each key, and then of the line's end.
    anchors: _Indices

    def spans(self, values: list[int]) -> tuple[_Indices, _Indices]:
        """Where these values, numbered as the shape's leaves, start and end in each line."""
        template, before = self.template, np.array(values, np.intp)
        starts = self.anchors[:, template.anchors[before]] + template.ends[before]
        return starts, self.anchors[:, template.anchors[before + 1]] + template.starts[before + 1]


class Template:
    """Each of the ``texts`` around a line's values comes with an anchor, and where it starts from that anchor."""

    def __init__(self, texts: tuple[tuple[bytes, int, int], ...]) -> None:
        self.anchors = np.array([anchor for _, anchor, _ in texts])
        self.starts = np.array([start for _, _, start in texts])
        self.ends = np.array([start + len(text) for text, _, start in texts])
        windows = [
            (text[at : at + _WINDOW], anchor, start + at)
            for text, anchor, start in texts
            for at in range(0, len(text), _WINDOW)
        ]
        self._window_anchors = np.array([anchor for _, anchor, _ in windows])
        self._window_starts = np.array([start for _, _, start in windows])
        self._expected = _as_words([text for text, _, _ in windows])
        self._mask = _as_words([b"\xff" * len(text) for text, _, _ in windows])

    def fits(self, windows: NDArray[Any], anchors: _Indices, line_starts: _Indices) -> NDArray[np.bool_]:
        offsets = anchors.take(self._window_anchors, axis=1)
        offsets += self._window_starts
        found = windows[offsets].view(np.uint64)
        found &= self._mask
        return np.asarray((found == self._expected).all(axis=1) & (offsets[:, 0] == line_starts))


_template = lru_cache(maxsize=64)(Template)  # A sweep's trials have the same keys.


def _as_words(windows: list[bytes]) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(window.ljust(_WINDOW, b"\0") for window in windows), np.uint64)


def without_config(result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A result's values, and the config that Ray puts among them."""
    if type(result.get(CONFIG)) is not dict:
        return result, {}
    values = result.copy()
    return values, values.pop(CONFIG)


def match_lines(data: bytes) -> tuple[list[MatchedLines], dict[int, bytes]]:
    """The lines that fit a template, and the others by their index. ``data`` ends a line."""
    padded = b"".join([b" ", data, bytes(2 * _WINDOW)])
    windows = np.ndarray(len(data) + _WINDOW, f"V{_WINDOW}", padded, 1, strides=(1,))  # one from each byte on
    previous = np.frombuffer(padded, np.uint8, len(data) + 1)
    codes = previous[1:]
    found = np.flatnonzero((codes == ord(":")) | (codes == ord("\n")))
    is_end = codes.take(found) == ord("\n")
    is_anchor = is_end | (previous.take(found) == ord('"'))  # Other colons are in a text.
    if not is_anchor.all():
        found, is_end = found[is_anchor], is_end[is_anchor]
    lasts = is_end.nonzero()[0]
    ends, counts = found[lasts], np.diff(lasts, prepend=-1)
    starts = np.concatenate([[0], ends[:-1] + 1])

    matches, is_left, is_untried = [], np.ones(len(ends), bool), np.ones(len(ends), bool)
    fruitless = 0
    while fruitless < _MAX_FRUITLESS_TEMPLATES and is_untried.any():
        first = is_untried.argmax()
        count = counts[first]
        lines = (is_untried & (counts == count)).nonzero()[0]
        if len(lines) < _MIN_LINES:
            is_untried[lines] = False
            continue
        is_all = len(lines) == len(ends)
        anchors = found.reshape(-1, count) if is_all else found.take(lasts[lines, None] + np.arange(1 - count, 1))
        is_untried[first], fruitless = False, fruitless + 1
        with suppress(ValueError, IndexError, RecursionError):
            shape, config, template = _parse(data[starts[first] : ends[first]], (anchors[0] - starts[first]).tolist())
            fits = template.fits(windows, anchors, starts[lines])
            lines, anchors = (lines, anchors) if fits.all() else (lines[fits], anchors[fits])
            matches.append(MatchedLines(lines, shape, config, template, anchors))
            is_untried[lines] = is_left[lines] = False
            fruitless -= len(lines) >= _MIN_LINES
    return matches, {line: data[starts[line] : ends[line]] for line in is_left.nonzero()[0].tolist()}


def _parse(line: bytes, anchors: list[int]) -> tuple[Shape, dict[str, Any], Template]:
    """Raises ``ValueError`` if the line can give no template."""
    result = from_json(line)
    if type(result) is not dict:
        raise ValueError("not an object")
    values, config = without_config(result)
    shape = flatten(values).shape
    texts, position = [], 0
    for anchor, start, end in _value_spans(result, line.decode("latin-1"), anchors):
        texts.append((line[position:start], anchor, position - anchors[anchor]))
        position = end
    if len(texts) != len(shape.leaves):
        raise ValueError("two keys have become one")
    return shape, config, _template((*texts, (line[position:], len(anchors) - 1, position - len(line))))


def _value_spans(result: dict[str, Any], line: str, anchors: list[int]) -> Iterator[tuple[int, int, int]]:
    """Each value's anchor, start and end. The config is no value: it stays in the template's text."""
    following = 0

    def walk(mapping: dict[str, Any]) -> Iterator[tuple[int, int, int]]:
        nonlocal following
        for key, value in mapping.items():
            anchor, following = following, following + 1
            start = anchors[anchor] + 1 + (line[anchors[anchor] + 1] == " ")
            if type(value) is not dict:
                yield anchor, start, _decode_at(line, start)[1]
            elif mapping is result and key == CONFIG:
                following = bisect_left(anchors, _decode_at(line, start)[1])
            else:
                yield from walk(value)

    yield from walk(result)
    if following != len(anchors) - 1:
        raise ValueError("a key is repeated, or is inside a list or a text")
