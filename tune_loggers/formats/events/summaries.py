"""A flattened result as one TensorBoard summary."""

from __future__ import annotations

import struct
from itertools import repeat
from typing import Any

from tune_loggers.core.flatten import Leaf, Plans, Row, Shape, picker
from tune_loggers.core.names import NOT_PLOTTED
from tune_loggers.core.options import Globs, Options, TagFilter
from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.encode import around_scalar, float32, scalar_summary, text_summary

_OLD_STYLE_PLUGINS = {"simple_value": "scalars", "histo": "histograms", "image": "images", "audio": "audio"}


class _Plan:
    """Makes the summary of a shape's numbers with one ``struct.pack``, and lists its other values."""

    def __init__(self, numbers: list[Leaf], tags: list[str], others: list[Leaf], legacy: bool) -> None:
        self.numbers, self.tags, self.others = numbers, tags, others
        #: What is packed: the bytes around the floats, with a place for each float between them.
        self._fields: list[Any] = [b""]
        for tag in tags:
            before, after = around_scalar(tag, legacy)
            self._fields[-1] += before
            self._fields += 0.0, after
        self._pack = struct.Struct("<" + "f".join(f"{len(around)}s" for around in self._fields[::2])).pack
        self._pick = picker([leaf.slot for leaf in numbers])

    def scalars(self, numbers: list[Any]) -> bytes:
        fields = self._fields.copy()  # Runs in other threads share the plan.
        fields[1::2] = self._pick(numbers)
        try:
            return self._pack(*fields)
        except (OverflowError, struct.error):
            fields[1::2] = map(float32, fields[1::2])
            return self._pack(*fields)


def _usual_plan(shape: Shape, include: Globs, exclude: Globs, prefix: str, legacy: bool) -> _Plan:
    wants = TagFilter(include, exclude)
    leaves = [leaf for leaf in shape.leaves if leaf.path[0] not in NOT_PLOTTED and wants(leaf.tag)]
    numbers = [leaf for leaf in leaves if leaf.is_number]
    tags = [prefix + leaf.tag for leaf in numbers]
    others = [leaf for leaf in leaves if not leaf.is_number]
    return _Plan(numbers, tags, others, legacy)


class Summaries:
    """Encodes a run's results, and keeps each tag to the kind of value that it first had."""

    def __init__(self, options: Options, problems: Problems, plugins: dict[str, str]) -> None:
        self._options = options
        self._problems = problems
        self._plugins = plugins
        self._prefix = options.prefix + "/" if options.prefix else ""
        self._plans = Plans(self._plan)
        self._texts: dict[str, str] = {}

    def of_row(self, row: Row) -> bytes:
        plan = self._plans.get(row.shape) or self._plans.add(row.shape)
        summary = plan.scalars(row.numbers)
        if plan.others:
            summary += b"".join([self._other(leaf.tag, row.others[leaf.slot]) for leaf in plan.others])
        return summary

    def scalar(self, key: str, number: float) -> bytes:
        return scalar_summary(self._tag(key, "scalars"), number, self._options.legacy_scalars)

    def text(self, key: str, text: str) -> bytes:
        return text_summary(self._tag(key, "text"), text)

    def has_curve(self, key: str) -> bool:
        return self._plugins.get(self._prefix + key) == "scalars"

    def forget_texts(self) -> None:
        """Log each string again, changed or not: a restart may have purged it."""
        self._texts.clear()

    def _plan(self, shape: Shape) -> _Plan:
        options = self._options
        plan = shape.shared(_usual_plan, options.include, options.exclude, self._prefix, options.legacy_scalars)
        if set(map(self._plugins.setdefault, plan.tags, repeat("scalars"))) <= {"scalars"}:
            return plan
        tags = [self._tag(tag.removeprefix(self._prefix), "scalars") for tag in plan.tags]
        return _Plan(plan.numbers, tags, plan.others, options.legacy_scalars)

    def _other(self, key: str, value: Any) -> bytes:
        if value is None:
            return b""
        if type(value) is bool:
            return self.scalar(key, value)
        if type(value) is str:
            changed = self._texts.get(key) != value
            self._texts[key] = value
            return self.text(key, value) if changed else b""
        from tune_loggers.formats.events import arrays  # It needs numpy, which plain numbers do not.

        try:
            if (images := arrays.as_images(value)) is not None:
                return arrays.image_summary(self._tag(key, "images"), images)
            numbers = arrays.Numbers(value)
            return arrays.histogram_summary(self._tag(key, "histograms"), numbers) if numbers.size else b""
        except Exception as error:
            self._problems.report(f"{key!r} is left out of TensorBoard", error)
            return b""

    def _tag(self, key: str, plugin: str) -> str:
        return own_tag(self._prefix + key, plugin, self._plugins, self._problems)


def plugin_of(value: Any) -> str:
    """The plugin that shows a summary value; empty if only an earlier value of its tag says."""
    return str(_OLD_STYLE_PLUGINS.get(value.WhichOneof("value")) or value.metadata.plugin_data.plugin_name)


def own_tag(usual: str, plugin: str, plugins: dict[str, str], problems: Problems) -> str:
    """TensorBoard fails on a tag of mixed kinds, so a value of another kind than ``plugins`` has gets its own tag."""
    tag = usual
    while plugins.setdefault(tag, plugin) != plugin:
        tag = f"{tag} ({plugin})"
    if tag != usual:
        problems.report(f"{usual!r} changed its kind of value; TensorBoard shows these as {tag!r}.")
    return tag
