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
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tune_loggers.core.decoding import from_json
from tune_loggers.core.flatten import Shape, flatten
from tune_loggers.core.names import CONFIG

#: Fewer lines than this are parsed sooner than a template is made.
_MIN_LINES = 8
_MAX_FRUITLESS_TEMPLATES = 8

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

    def __init__(self, texts: list[tuple[bytes, int, int]]) -> None:
        self._texts = texts
        self.anchors = np.array([anchor for _, anchor, _ in texts])
        self.starts = np.array([start for _, _, start in texts])
        self.ends = np.array([start + len(text) for text, _, start in texts])
        #: How many bytes are compared at a time: one 64-bit word where that holds most of the texts, or else two.
        self._width = width = 8 if np.median(self.ends - self.starts) <= 8 else 16
        windows = [
            (text[max(end - width, 0) : end], anchor, start + end - width)
            for text, anchor, start in texts
            for end in range(len(text), 0, -width)
        ]
        self._window_anchors = np.array([anchor for _, anchor, _ in windows])
        self._window_starts = np.array([start for _, _, start in windows])
        self._expected = _as_words([text for text, _, _ in windows], width)
        self._mask = _as_words([b"\xff" * len(text) for text, _, _ in windows], width)

    def fits_line(self, line: bytes, anchors: list[int]) -> bool:
        """Whether a line has these texts, with no space between one and its value."""
        if len(anchors) != self.anchors[-1] + 1 or anchors[self.anchors[0]] + self.starts[0] != 0:
            return False
        if not all(line.startswith(text, anchors[anchor] + start) for text, anchor, start in self._texts):
            return False
        return ord(" ") not in np.frombuffer(line, np.uint8)[np.take(anchors, self.anchors[:-1]) + self.ends[:-1]]

    def fits(self, data: bytes, anchors: _Indices, line_starts: _Indices) -> NDArray[np.bool_]:
        """Which lines have these texts. The first must be known to have them."""
        offsets = anchors.take(self._window_anchors, axis=1)
        offsets += self._window_starts
        width = self._width
        windows = np.ndarray(len(data) - width + 1, f"S{width}", data, strides=(1,))  # one from each byte on
        found = windows[offsets.ravel()].view(np.uint64).reshape(len(anchors), -1)
        # Most words are as expected in all lines, which is quicker to see than to compare each line.
        differing = (np.bitwise_or.reduce(found) ^ self._expected) | (np.bitwise_and.reduce(found) ^ self._expected)
        words = (differing & self._mask).nonzero()[0]
        fits = (found[:, words] & self._mask[words] == self._expected[words]).all(axis=1)
        fits &= anchors[:, self.anchors[0]] + self.starts[0] == line_starts
        fits &= line_starts >= width  # Otherwise its first window may begin before the data.
        fits[0] = True
        return np.asarray(fits)


#: The last one made for each shape. The rest of a file, and a sweep's other trials, mostly have the same texts.
_templates: WeakKeyDictionary[Shape, Template] = WeakKeyDictionary()


def _as_words(windows: list[bytes], width: int) -> NDArray[np.uint64]:
    return np.frombuffer(b"".join(window.rjust(width, b"\0") for window in windows), np.uint64)


def without_config(result: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """A result's values, and the config that Ray puts among them."""
    if type(result.get(CONFIG)) is not dict:
        return result, {}
    values = result.copy()
    return values, values.pop(CONFIG)


def match_lines(data: bytes) -> tuple[list[MatchedLines], dict[int, bytes]]:
    """The lines that fit a template, and the others by their index. ``data`` ends a line."""
    codes = np.frombuffer(data, np.uint8)
    ends = _line_ends(codes)
    colons = _colons_after_keys(codes, ends)
    starts = np.concatenate([[0], ends[:-1] + 1])
    firsts = colons.searchsorted(starts)
    counts = np.diff(firsts, append=len(colons))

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
        own = colons.reshape(len(lines), count) if is_all else colons.take(firsts[lines, None] + np.arange(count))
        anchors = np.column_stack([own, ends[lines]])
        is_untried[first], fruitless = False, fruitless + 1
        with suppress(ValueError, IndexError, RecursionError):
            shape, config, template = _parse(data[starts[first] : ends[first]], (anchors[0] - starts[first]).tolist())
            fits = template.fits(data, anchors, starts[lines])
            lines, anchors = (lines, anchors) if fits.all() else (lines[fits], anchors[fits])
            matches.append(MatchedLines(lines, shape, config, template, anchors))
            is_untried[lines] = is_left[lines] = False
            fruitless -= len(lines) >= _MIN_LINES
    return matches, {line: data[starts[line] : ends[line]] for line in is_left.nonzero()[0].tolist()}


def _line_ends(codes: NDArray[np.uint8]) -> _Indices:
    """The offsets of the line feeds. They are few, so it is quicker to look for them eight at a time."""
    bits = np.packbits(codes == ord("\n"))
    groups = (bits != 0).nonzero()[0]
    found = np.unpackbits(bits[groups]).view(bool).nonzero()[0]
    return np.asarray(8 * groups[found // 8] + found % 8)


def _colons_after_keys(codes: NDArray[np.uint8], line_ends: _Indices) -> _Indices:
    """Their offsets. Other colons are inside texts, and no quote comes before them."""
    colons = (codes == ord(":")).nonzero()[0]
    counts = np.diff(colons.searchsorted(line_ends), prepend=0)
    # If all lines have as many as the first, only that one is checked. A line with other colons cannot fit a template.
    if (counts == counts[0]).all() and (codes[colons[: counts[0]] - 1] == ord('"')).all():
        return np.asarray(colons)
    return np.asarray(colons[codes.take(colons - 1) == ord('"')])


def _parse(line: bytes, anchors: list[int]) -> tuple[Shape, dict[str, Any], Template]:
    """Raises ``ValueError`` if the line can give no template."""
    result = from_json(line)
    if type(result) is not dict:
        raise ValueError("not an object")
    values, config = without_config(result)
    shape = flatten(values).shape
    if (template := _templates.get(shape)) and template.fits_line(line, anchors):
        return shape, config, template
    texts, position = [], 0
    for anchor, start, end in _value_spans(result, line.decode("latin-1"), anchors):
        texts.append((line[position:start], anchor, position - anchors[anchor]))
        position = end
    if len(texts) != len(shape.leaves):
        raise ValueError("two keys have become one")
    template = _templates[shape] = Template([*texts, (line[position:], len(anchors) - 1, position - len(line))])
    return shape, config, template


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
