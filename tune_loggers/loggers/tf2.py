"""TensorBoard's event files: a run's results, config and status as events."""

from __future__ import annotations

import os
import struct
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any

from tune_loggers.core.config import AS_TEXT, config_cells
from tune_loggers.core.flatten import Leaf, Plans, Row, Shape, picker
from tune_loggers.core.names import CONFIG, EVENTS, NOT_PLOTTED
from tune_loggers.core.options import Globs, Options, TagFilter
from tune_loggers.core.problems import Problems, ignoring
from tune_loggers.formats.events.encode import (
    CONFIG_CHANGED,
    around_scalar,
    float32,
    hparams_end_record,
    hparams_start_record,
    markdown_list,
    own_tag,
    position_fields,
    restart_records,
    scalar_summary,
    summary_record,
    text_summary,
)
from tune_loggers.formats.events.event_file import (
    EventFile,
    ExistingEvents,
    event_files,
    seconds_by_name,
    write_first_file,
)
from tune_loggers.formats.record import CONTINUED, FAILED, FINISHED, REPLAYED
from tune_loggers.loggers.base import Logger, Run
from tune_loggers.storage.append import RetryBuffer

if TYPE_CHECKING:
    from tune_loggers.formats.events.tensorflow_file import TensorFlowFile


class TF2Logger(Logger):
    """Writes ``events.out.tfevents.*`` for TensorBoard, and ``params.json`` and ``params.pkl``.

    Numbers become scalars, lists and arrays histograms, images or video, and strings text.

    Args:
        config: The run's hyperparameters.
        logdir: A local directory.
        trial: Tune's trial, or None.
        **options: The logging options; `Logger` lists them.
    """

    def on_open(self, run: Run) -> None:
        live = run._run
        self.__run, self.__options = live, live.options_for(self)
        path = live.directory.path
        live.write_params(self.config)
        self.__existing = existing = live.existing.events
        taken = seconds_by_name(path)  # New files must sort after these, even if these later exist only in storage.
        self.__first_second = min(taken.values(), default=int(time.time()))
        self.__file = self.__open_file(after=max(taken, default=""))
        self.__retries: RetryBuffer[bytes] = RetryBuffer(f"the event file in {path}", self.__file.write, live.problems)
        self.__summaries = _Summaries(self.__options, live.problems, existing.plugins)
        self.__rows = existing.rows
        self.__files_counted = set(event_files(path))
        self.__first_step: int | None = None
        self.__last_step = existing.step
        self.__unmarked_restart: str | None = None
        self.__start_record = b""
        live.locked(self.__begin)
        live.track(self, EVENTS, self.__count, "prefix", "include", "exclude")

    _on_unpickled = on_open

    @property
    def writer(self) -> Any:
        """With ``backend="tensorflow"``, the ``tf.summary`` writer, for your own summaries."""
        if isinstance(self.__file, EventFile):
            raise AttributeError("Only backend='tensorflow' has a tf.summary writer.")
        return self.__file.writer

    def on_row(self, row: Row) -> None:
        now, step = time.time(), row.step
        if self.__existing.succeeded is not None:  # The run had ended, and now goes on.
            self.__set_status(None)
        if row.restart and row.restart != CONTINUED:
            self.__unmarked_restart = row.restart
        records = self.__restart_marker(now, step) if self.__unmarked_restart and row.stated else b""
        summary = self.__summaries.of_row(row)
        if self.__curves.latest:
            records += self.__old_config_values(now, step)
            summary += self.__config_summary(self.__curves.latest)
        if self.__first_step is None:
            self.__first_step = step
        number = self.__rows
        self.__rows += 1
        self.__last_step = step
        records += summary_record(now, step, summary, position_fields(row.step_key, row.iteration, number))
        self.__retries.send(records, len(records))

    def update_config(self, config: Any) -> None:
        super().update_config(config)
        self.__run.write_params(config)
        self.__run.locked(self.__curves.update, config_cells(self.__run.config.plain))

    def on_status(self, status: str) -> None:
        if status in (FINISHED, FAILED):
            self.__run.locked(self.__set_status, status == FINISHED)

    def flush(self) -> None:
        self.__run.problems.attempt(partial(self.__run.locked, self.__retries.retry), self.__file.sync, super().flush)

    def close(self) -> None:
        close_file = partial(self.__run.locked, self.__run.problems.attempt, self.__retries.close, self.__file.close)
        self.__run.problems.attempt(super().close, close_file)  # Closing the run writes the status into the file.

    def __open_file(self, after: str) -> EventFile | TensorFlowFile:
        if self.__options.backend == "tensorflow":
            from tune_loggers.formats.events.tensorflow_file import TensorFlowFile

            return TensorFlowFile(self.__run.directory.path, on_deleted=self.__recover)
        return EventFile(self.__run.directory.path, on_deleted=self.__recover, after=after)

    def __count(self) -> int:
        """How many results the files hold. Other writers, such as forked children, each have a file of their own."""
        path = self.__run.directory.path
        with ignoring(OSError):
            own = set(map(os.path.basename, self.__file.paths))
            if set(event_files(path)) - own - self.__files_counted:
                self.__rows = max(self.__rows, ExistingEvents(path).rows)
        return self.__rows

    def __begin(self) -> None:
        """Write the HParams row, unless the run has one, and the tags."""
        cells, first = config_cells(self.__run.config.plain), self.__existing.hparams
        self.__curves = _ConfigCurves(cells if first is None else first, self.__summaries.has_config_curve)
        self.__curves.update(cells)
        if self.__options.hparams:
            self.__start_record = hparams_start_record(self.__run.hparam_columns.fit(cells) if first is None else first)
        if records := (self.__start_record if first is None else b"") + self.__tags_record():
            self.__retries.send(records, len(records))

    def __recover(self) -> bytes:
        """The file was deleted. Returns what the next one must begin with."""
        self.__run.directory.recover()
        self.__summaries.forget_texts()
        return self.__start_record + self.__tags_record()

    def __tags_record(self) -> bytes:
        tags = self.__run.tags
        return summary_record(time.time(), 0, self.__summaries.text("tags", markdown_list(tags))) if tags else b""

    def __restart_marker(self, now: float, step: int) -> bytes:
        """TensorBoard drops its points from a marker's step on, so the marker waits for a result that states a step."""
        cause, self.__unmarked_restart = self.__unmarked_restart, None
        self.__summaries.forget_texts()
        records = restart_records(now, step, "" if cause == REPLAYED else CONFIG_CHANGED)
        return records + self.__tags_record() if step <= 0 else records

    def __old_config_values(self, now: float, step: int) -> bytes:
        """When a hyperparameter first changes: its old value, over the steps that were logged with it."""
        summary = self.__config_summary(self.__curves.take_first_values())
        steps = {at for at in (self.__first_step, self.__last_step) if summary and at is not None and at < step}
        return b"".join(summary_record(now, at, summary) for at in sorted(steps))

    def __config_summary(self, numbers: dict[str, float]) -> bytes:
        curves = ((f"{CONFIG}/{key}", value) for key, value in numbers.items())
        return b"".join(self.__summaries.scalar(key, value) for key, value in curves if self.__options.wants(key))

    def __set_status(self, succeeded: bool | None) -> None:
        existing = self.__existing
        if not self.__options.hparams or succeeded == existing.succeeded:
            return
        record = hparams_end_record(succeeded)
        if not existing.has_status:
            self.__retries.send(record, len(record))
        else:  # TensorBoard shows the first status that it reads, so the new one goes into an earlier file.
            self.__run.problems.attempt(partial(self.__write_first, record))
        existing.has_status, existing.succeeded = True, succeeded

    def __write_first(self, record: bytes) -> None:
        self.__first_second = write_first_file(self.__run.directory.path, self.__first_second, record)


class _Summaries:
    """Encodes a run's results, and keeps each tag to the kind of value that it first had."""

    def __init__(self, options: Options, problems: Problems, plugins: dict[str, str]) -> None:
        self._options = options
        self._problems = problems
        self._plugins = plugins
        self._prefix = options.prefix + "/" if options.prefix else ""
        self._plans = Plans(self._plan)
        self._texts: dict[str, str] = {}

    def of_row(self, row: Row) -> bytes:
        plan = self._plans[row.shape]
        summary = plan.scalars(row.numbers)
        if plan.others:
            summary += b"".join([self._other(leaf.tag, row.others[leaf.slot]) for leaf in plan.others])
        return summary

    def scalar(self, key: str, number: float) -> bytes:
        return scalar_summary(self._tag(key, "scalars"), number, self._options.legacy_scalars)

    def text(self, key: str, text: str) -> bytes:
        return text_summary(self._tag(key, "text"), text)

    def has_config_curve(self, key: str) -> bool:
        return self._plugins.get(f"{self._prefix}{CONFIG}/{key}") == "scalars"

    def forget_texts(self) -> None:
        """Log each string again, changed or not: a restart may have purged it."""
        self._texts.clear()

    def _plan(self, shape: Shape) -> _Plan:
        options = self._options
        plan = shape.shared(_shared_plan, options.include, options.exclude, self._prefix, options.legacy_scalars)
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


class _Plan:
    """Makes the summary of a shape's numbers with one ``struct.pack``, and lists its other values."""

    def __init__(self, numbers: list[Leaf], tags: list[str], others: list[Leaf], legacy: bool) -> None:
        self.numbers, self.tags, self.others = numbers, tags, others
        #: The arguments of ``pack``: constant protobuf bytes, alternating with a placeholder for each float.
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


def _shared_plan(shape: Shape, include: Globs, exclude: Globs, prefix: str, legacy: bool) -> _Plan:
    wants = TagFilter(include, exclude)
    leaves = [leaf for leaf in shape.leaves if leaf.path[0] not in NOT_PLOTTED and wants(leaf.tag)]
    numbers = [leaf for leaf in leaves if leaf.is_number]
    tags = [prefix + leaf.tag for leaf in numbers]
    others = [leaf for leaf in leaves if not leaf.is_number]
    return _Plan(numbers, tags, others, legacy)


class _ConfigCurves:
    """Curves under ``config/`` for hyperparameters that change, as under PBT. HParams keeps the first config."""

    def __init__(self, first: Mapping[str, Any], has_curve: Callable[[str], bool]) -> None:
        self._first = _numbers(first)
        # A number that did not fit its column is in the table as text.
        self._first_texts = {key.removesuffix(AS_TEXT): text for key, text in first.items() if isinstance(text, str)}
        self._curves = {key for key in self._first if has_curve(key)}
        self._without_first_point: list[str] = []
        #: What to log with every result, since a rewind may purge any earlier point.
        self.latest: dict[str, float] = {}

    def update(self, cells: Mapping[str, Any]) -> None:
        numbers = _numbers(cells)
        changed = [
            key
            for key, value in numbers.items()
            if value != self._first.get(key) and str(cells[key]) != self._first_texts.get(key)
        ]
        self._without_first_point += [key for key in changed if key not in self._curves and key in self._first]
        self._curves.update(changed)
        self.latest = {key: value for key, value in numbers.items() if key in self._curves}

    def take_first_values(self) -> dict[str, float]:
        """The first values of the curves that begin now."""
        keys, self._without_first_point = self._without_first_point, []
        return {key: self._first[key] for key in keys}


def _numbers(cells: Mapping[str, Any]) -> dict[str, float]:
    # As floats, which is how the HParams record holds them. NaN would always look changed.
    return {key: float(v) for key, v in cells.items() if not isinstance(v, str) and v == v}  # noqa: PLR0124
