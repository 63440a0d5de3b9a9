"""The ``SummaryWriter`` of torch and of tensorboardX, on this package's files."""

from __future__ import annotations

import numbers
import os
import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from time import time
from typing import Any, cast

from tensorboardX import summary as encoders

from tune_loggers.core.config import Config, HParamColumns, config_cells
from tune_loggers.core.devices import is_device_scalar, library_for
from tune_loggers.core.options import checked_period
from tune_loggers.core.problems import Problems
from tune_loggers.core.secrets import Secrets
from tune_loggers.formats.events.encode import (
    hparams_end_record,
    hparams_start_record,
    own_tag,
    restart_records,
    tensor_summary,
)
from tune_loggers.formats.events.forms import scalar_head
from tune_loggers.storage.location import StrPath, is_uri, local_path, safe_name
from tune_loggers.writers.array_methods import ArrayMethods
from tune_loggers.writers.buffer import Buffer, LocalBuffer, SummaryFiles
from tune_loggers.writers.graph_methods import GraphMethods, RawGraph
from tune_loggers.writers.run_writer import RunWriter, also_in_torchs_order, as_markdown, clean_tag, scalar_to_float

_MAX_CACHED_TAGS = 100_000


class SummaryWriter(ArrayMethods, GraphMethods):
    """A drop-in for torch's and tensorboardX's, safe from several threads and after a fork.

    Calls are buffered, and written at the latest by `flush`, `close` or the process's normal exit.

    Args:
        logdir: A directory or a bucket's URI. The default is ``runs/<date>_<host><comment>``.
        comment: The end of the default directory's name.
        purge_step: Have TensorBoard drop what earlier writers logged from this step on.
        max_queue: How many calls may gather before they are written.
        flush_secs: How long a call may wait before it is written.
        filename_suffix: The end of the event files' names.
        write_to_disk: If false, nothing is written.
        log_dir: torch's name for ``logdir``.
        comet_config: tensorboardX's settings for Comet.
        filesystem: The ``pyarrow.fs`` or fsspec file system that ``logdir`` is on.
        upload_every: Seconds between uploads to a bucket.
        mask_secrets: Whether credentials among the settings of `add_hparams` are written as ``***``.
    """

    def __init__(
        self,
        logdir: StrPath | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 1000,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        log_dir: StrPath | None = None,
        comet_config: dict[str, Any] | None = None,
        *,
        filesystem: Any = None,
        upload_every: float = 10,
        mask_secrets: bool = True,
    ) -> None:
        self._main = cast("RunWriter", None)  # tensorboardX asks for it in its __init__, and ignores it.
        comet = comet_config or {"disabled": True}
        super().__init__(logdir, comment, purge_step, comet_config=comet, log_dir=log_dir)
        self.max_queue, self.flush_secs, self.filename_suffix = max_queue, flush_secs, filename_suffix
        self.logdir: Any
        is_local = filesystem is None and not is_uri(self.logdir)
        self._path: str = local_path(self.logdir) if is_local else os.fspath(self.logdir)
        self._settings: dict[str, Any] = {
            "max_queue": max_queue,
            "flush_secs": flush_secs,
            # With a letter before it, the suffix is checked as the end of a name, and not as a whole one.
            "filename_suffix": filename_suffix and safe_name(f"x{filename_suffix}")[1:],
            "write_to_disk": write_to_disk,
            "filesystem": filesystem,
            "upload_every": checked_period(upload_every),
            "mask_secrets": mask_secrets,
        }
        self._uses_comet = not comet.get("disabled")
        self._prefix = ""
        self._nodes = RawGraph()
        self._problems = problems = Problems()
        #: By run, a function that keeps each tag to the kind of value that it first had, as the loggers do.
        self._own_tags: dict[str, Any] = defaultdict(lambda: partial(own_tag, plugins={}, problems=problems))
        self._hparam_columns = HParamColumns()
        files = SummaryFiles(self._path, self._settings["filename_suffix"], filesystem, upload_every)
        self.log_dir = self.logdir
        self._purge = b"" if purge_step is None else restart_records(time(), int(purge_step))
        self._purged_runs: set[str] = set()
        self._use_buffer(self._local_buffer(files))
        self._main.opening = self._purge
        self._create_files(files)

    def _create_files(self, files: SummaryFiles) -> None:
        self._make_directory(files)
        self._main.write_opening()

    def _make_directory(self, files: SummaryFiles) -> None:
        """Create ``logdir`` before anything is logged, since programs put files of their own there."""
        if not self._settings["write_to_disk"]:
            return
        if files.is_uploaded:
            files.connect()
        else:
            with suppress(OSError):  # The first write meets the same error, reports it, and is retried.
                os.makedirs(files.logdir, exist_ok=True)
        if files.is_uploaded or str(self.logdir).startswith("~"):
            self.logdir = self.log_dir = files.logdir

    @property
    def file_writer(self) -> Any:
        # None from `close` until the next call, as in torch, whose users tell by it whether a writer is closed.
        return None if self._buffer.is_closed else self._file_writer

    @file_writer.setter
    def file_writer(self, file_writer: Any) -> None:
        self._file_writer = file_writer

    def get_logdir(self) -> Any:
        """The log directory. For a bucket, it is the local copy, whose files are uploaded."""
        return self.log_dir

    def _local_buffer(self, files: SummaryFiles) -> Buffer:
        settings = self._settings
        return LocalBuffer(files if settings["write_to_disk"] else None, settings["max_queue"], settings["flush_secs"])

    def _use_buffer(self, buffer: Buffer) -> None:
        """Send the calls from here on to this buffer."""
        before = self._main
        self._buffer = buffer
        self._main = self.file_writer = self._run_writer("")
        if before:
            self._main.opening, before.opening = before.opening, b""
        self.all_writers = {self._main.get_logdir(): self._main}
        #: By tag, the encoded start of a scalar's summary, which `add_scalar` reuses.
        self._heads: dict[str, bytes] = {}
        self._has_defaults = False  # whether `use_metadata` has been called
        self._release_when_dropped(buffer)

    def _release_when_dropped(self, buffer: Buffer) -> None:
        weakref.finalize(self, Problems().attempt, self._main.write_opening, buffer.release)

    def _run_writer(self, run: str) -> RunWriter:
        return RunWriter(self._buffer, self._path, run, self._prefix, self._own_tags[run])

    def _get_file_writer(self) -> Any:
        """Every inherited ``add_*`` method writes through this."""
        return self._main

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy writes its own file in the same directory."""
        return partial(type(self), self._path, **self._settings), ()

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        display_name: str | bool = "",
        summary_description: str | bool = "",
        new_style: bool = False,
        double_precision: bool = False,
    ) -> None:
        """One point of a curve. The arguments may also be in torch's order.

        Args:
            tag: The name in TensorBoard.
            scalar_value: A number, or a tensor of one element. For one on a GPU, the call does not wait.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
            display_name: A title to show in place of the tag.
            summary_description: Markdown to show beside the chart.
            new_style: Write a tensor, as ``tf.summary.scalar`` does.
            double_precision: With ``new_style``, write 64 bits, which TensorBoard's default loader does not show.
        """
        if display_name or summary_description or new_style or self._uses_comet:
            scalar_value = float(scalar_value) if isinstance(scalar_value, float) else scalar_to_float(scalar_value)
            if new_style or display_name is True:  # torch has its two flags where tensorboardX has its two texts.
                is_double = double_precision or summary_description is True
                self._add_scalar_tensor(tag, scalar_value, global_step, walltime, is_double)
            else:
                texts = [text if isinstance(text, str) else "" for text in (display_name, summary_description)]
                super().add_scalar(tag, scalar_value, global_step, walltime, *texts)
            return
        if type(scalar_value) is not float:
            scalar_value = self._number_or_copy(scalar_value)
        head = self._heads.get(tag) or self._new_head(tag)
        if walltime is None and type(global_step) is int and 0 <= global_step < 2**63 and not self._has_defaults:
            walltime = time()
        else:
            global_step, walltime = self._main.step_and_time(global_step, walltime)
        buffer = self._buffer
        buffer.pending.append((head, scalar_value, global_step, walltime))
        if len(buffer.pending) >= buffer.wake_at:
            buffer.wake()

    def _number_or_copy(self, value: Any) -> Any:
        """A float, or for a tensor on a device a copy on that device, which needs no wait. The buffer fetches it."""
        if isinstance(value, float):
            return float(value)
        if getattr(value, "is_cpu", False) or not is_device_scalar(value):
            return scalar_to_float(value)
        self._buffer.has_tensors = True
        return library_for(value).copy(value)

    def _new_head(self, tag: str) -> bytes:
        self._main.write_opening()
        if len(self._heads) > _MAX_CACHED_TAGS:
            self._heads.clear()
        head = self._heads[tag] = scalar_head(self._main.own_tag(self._prefix + clean_tag(tag), "scalars"))
        return head

    def _add_scalar_tensor(self, tag: str, value: float, step: Any, walltime: Any, is_double: bool) -> None:
        tensor: dict[str, Any] = {"dtype": "DT_FLOAT", "float_val": [scalar_to_float(value)]}
        if is_double:
            self._problems.report("TensorBoard shows scalars of double_precision only with --load_fast=false.")
            tensor = {"dtype": "DT_DOUBLE", "double_val": [value]}
        self._main.add_summary(tensor_summary(clean_tag(tag), "scalars", **tensor), step, walltime)

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Several curves in one chart. Each goes to the sub-run ``<main_tag>/<key>``.

        Args:
            main_tag: The chart's name.
            tag_scalar_dict: A number for each curve.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
        """
        step, walltime = self._main.step_and_time(global_step, walltime)
        for key, value in tag_scalar_dict.items():
            run = self._run_writer(f"{self._prefix}{main_tag}/{key}")
            number = scalar_to_float(value)
            if self._purge and run.get_logdir() not in self._purged_runs:
                self._purged_runs.add(run.get_logdir())
                run.opening = self._purge
            run.add_summary(encoders.scalar(main_tag, number), step, walltime)
            points = self.scalar_dict.setdefault(os.path.join(self.logdir, main_tag, str(key)), [])
            points.append([walltime, step, number])
        self._get_comet_logger().log_metrics(tag_scalar_dict, main_tag, step=global_step)

    @also_in_torchs_order(
        "hparam_dict metric_dict hparam_domain_discrete run_name global_step",
        {"hparam_domain_discrete": Mapping, "run_name": str, "global_step": numbers.Integral},
    )
    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        name: str | None = None,
        global_step: int | None = None,
        hparam_domain_discrete: Mapping[str, Any] | None = None,
        run_name: str | None = None,
    ) -> None:
        """A row of the HParams table, as a sub-run. The arguments may also be in torch's order.

        Args:
            hparam_dict: The settings.
            metric_dict: A number for each metric.
            name: The sub-run's name; by default, the time. ``"."`` is this run itself.
            global_step: The metrics' place on the x axis.
            hparam_domain_discrete: A list of values for some settings. TensorBoard offers those that rows have.
            run_name: torch's name for ``name``.
        """
        if not (isinstance(hparam_dict, Mapping) and isinstance(metric_dict, Mapping)):
            raise TypeError("hparam_dict and metric_dict should be dictionaries.")
        for key, domain in dict(hparam_domain_discrete or {}).items():
            if key not in hparam_dict or not isinstance(domain, list):
                raise TypeError(f"hparam_domain_discrete[{key!r}] should be a list, for a key of hparam_dict.")
        metrics = [encoders.scalar(tag, scalar_to_float(value)) for tag, value in metric_dict.items()]
        name = os.fspath(name or run_name or str(time()))
        for own in (self._path, self.logdir):  # A full path is the usual way to name the run itself, besides ".".
            if Path(name).is_absolute() and Path(name).is_relative_to(own):
                name = Path(name).relative_to(own).as_posix()
        run = self._run_writer(self._prefix + name)
        config = Config(hparam_dict, Secrets(self._settings["mask_secrets"]))
        row = self._hparam_columns.fit(config_cells(config.plain))
        run.add_records(hparams_start_record(row) + hparams_end_record(succeeded=True))
        for metric in metrics:
            run.add_summary(metric, global_step)
        self._get_comet_logger().log_parameters(hparam_dict, step=global_step)

    def add_text(
        self, tag: str, text_string: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Markdown text.

        Args:
            tag: The name in TensorBoard.
            text_string: The text. Several strings, or the items of a mapping, become a list.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
        """
        super().add_text(tag, as_markdown(text_string), global_step, walltime)

    @contextmanager
    def use_metadata(self, *, global_step: int | None = None, walltime: float | None = None) -> Iterator[SummaryWriter]:
        """Within the ``with`` block, give this thread's calls other defaults.

        Args:
            global_step: The place on the x axis.
            walltime: Seconds since the epoch.
        """
        self._has_defaults = True  # It is never reset, since another thread may be inside such a block.
        with self._main.use_metadata(global_step=global_step, walltime=walltime):
            yield self

    def flush(self) -> None:
        """Return once everything so far is on the disk, or in the bucket."""
        self._main.flush()

    def close(self) -> None:
        """Write what is buffered. A later call begins a new event file."""
        self._main.write_opening()
        self._close_buffer()
        self._buffer.is_closed = True
        if self._uses_comet:
            self._get_comet_logger().end()
            self._comet_logger = None

    def _close_buffer(self) -> None:
        self._buffer.close()
