"""tensorboardX's ``SummaryWriter``, on this package's files."""

from __future__ import annotations

import numbers
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from time import time
from typing import Any, cast

import tensorboardX
from google.protobuf import text_encoding
from tensorboardX import summary as encoders
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.x2num import make_np

from tune_loggers.core.config import Config
from tune_loggers.core.hparams import HParamColumns, config_cells
from tune_loggers.core.options import checked_period
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import tensor_to_numpy, valid_text
from tune_loggers.formats.events import hparams
from tune_loggers.formats.events.arrays import encode_video
from tune_loggers.formats.events.encode import float32, markdown_list, restart_records
from tune_loggers.formats.events.scalar_batch import scalar_head
from tune_loggers.storage.paths import StrPath, distinct_name, is_uri, local_path, safe_name
from tune_loggers.writers.buffer import Buffer, LocalBuffer
from tune_loggers.writers.folder import APPEND, PROJECTOR_CONFIG, REPLACE, Folder, Parcel
from tune_loggers.writers.graphs import RawGraph, tensorflow_graph
from tune_loggers.writers.run_writer import RunWriter

_MAX_CACHED_TAGS = 100_000


class SummaryWriter(tensorboardX.SummaryWriter):
    """A drop-in for tensorboardX's, safe from several threads and after a fork.

    Nothing is created before the first write. Calls are buffered until ``max_queue`` have gathered,
    ``flush_secs`` have passed, or `flush`, `close` or the process's normal exit.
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
    ) -> None:
        self._main = cast("RunWriter", None)  # tensorboardX asks for it in its __init__, and ignores it.
        comet = comet_config or {"disabled": True}
        super().__init__(logdir, comment, purge_step, comet_config=comet, log_dir=log_dir)
        self._path = os.fspath(self.logdir) if filesystem or is_uri(self.logdir) else local_path(self.logdir)
        self._settings: dict[str, Any] = {
            "max_queue": max_queue,
            "flush_secs": flush_secs,
            "filename_suffix": filename_suffix and safe_name(f"x{filename_suffix}")[1:],
            "write_to_disk": write_to_disk,
            "filesystem": filesystem,
            "upload_every": checked_period(upload_every),
        }
        self._uses_comet = not comet.get("disabled")
        self._prefix = ""
        self._nodes = RawGraph()
        self._graphs = 0
        self._hparam_columns = HParamColumns()
        folder = Folder(self._path, self._settings["filename_suffix"], filesystem, upload_every)
        if folder.is_uploaded and write_to_disk:
            self._connect_to_storage(folder)
        self.log_dir = self.logdir  # torch's name for it
        self._use(self._local_buffer(folder))
        self._purge = self._main.opening = b"" if purge_step is None else restart_records(time(), int(purge_step))
        self._purged_runs: set[str] = set()

    def _connect_to_storage(self, folder: Folder) -> None:
        folder.connect()
        self.logdir: str = folder.logdir

    def _local_buffer(self, folder: Folder) -> Buffer:
        settings = self._settings
        return LocalBuffer(folder if settings["write_to_disk"] else None, settings["max_queue"], settings["flush_secs"])

    def _use(self, buffer: Buffer) -> None:
        """Send the calls from here on to this buffer."""
        opening = self._main.opening if self._main else b""
        self._buffer = buffer
        self._main = self.file_writer = self._run_writer("")
        self._main.opening = opening
        self.all_writers = {self._main.get_logdir(): self._main}
        #: The tags whose scalars can take the fast path.
        self._heads: dict[str, bytes] = {}
        self._has_defaults = False
        self._release_when_dropped(buffer)

    def _release_when_dropped(self, buffer: Buffer) -> None:
        weakref.finalize(self, Problems().attempt, buffer.release)

    def _run_writer(self, run: str) -> RunWriter:
        return RunWriter(self._buffer, self._path, run, self._prefix)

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
        display_name: str = "",
        summary_description: str = "",
    ) -> None:
        if display_name or summary_description or self._uses_comet:
            super().add_scalar(tag, scalar_value, global_step, walltime, display_name, summary_description)
            return
        head = self._heads.get(tag) or self._new_head(tag)
        if type(scalar_value) is not float:
            scalar_value = _as_float(scalar_value)
        if walltime is None and type(global_step) is int and 0 <= global_step < 2**63 and not self._has_defaults:
            walltime = time()
        else:
            global_step, walltime = self._main.when(global_step, walltime)
        buffer = self._buffer
        buffer.pending.append((head, scalar_value, global_step, walltime))
        if len(buffer.pending) >= buffer.alarm:
            buffer.attend()

    def _new_head(self, tag: str) -> bytes:
        self._main.open()
        if len(self._heads) > _MAX_CACHED_TAGS:
            self._heads.clear()
        head = self._heads[tag] = scalar_head(self._prefix + _clean(tag))
        return head

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Each value goes to the sub-run ``<main_tag>/<key>``, so that they share a chart."""
        step, walltime = self._main.when(global_step, walltime)
        for key, value in tag_scalar_dict.items():
            run, number = self._run_writer(f"{self._prefix}{main_tag}/{key}"), _as_float(value)
            if self._purge and run.get_logdir() not in self._purged_runs:
                self._purged_runs.add(run.get_logdir())
                run.opening = self._purge
            run.add_summary(encoders.scalar(main_tag, number), step, walltime)
            self.scalar_dict.setdefault(os.path.join(self.logdir, main_tag, str(key)), []).append(
                [walltime, step, number]
            )
        self._get_comet_logger().log_metrics(tag_scalar_dict, main_tag, step=global_step)

    def export_scalars_to_json(self, path: StrPath) -> None:
        self._buffer.drain()  # The path is often inside the log directory, which the first write creates.
        super().export_scalars_to_json(path)

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        name: str | None = None,
        global_step: int | None = None,
    ) -> None:
        """A row of the HParams table, as the sub-run ``name``. The table shows every row's columns."""
        if not (isinstance(hparam_dict, Mapping) and isinstance(metric_dict, Mapping)):
            raise TypeError("hparam_dict and metric_dict should be dictionaries.")
        metrics = [encoders.scalar(tag, _as_float(value)) for tag, value in metric_dict.items()]
        name = name or str(time())
        if Path(name).is_relative_to(self._path):  # the usual way to name the run itself, besides "."
            name = Path(name).relative_to(self._path).as_posix()
        run = self._run_writer(self._prefix + name)
        row = self._hparam_columns.fit(config_cells(Config(hparam_dict).plain))
        run.add_records(hparams.start_record(row) + hparams.end_record(succeeded=True))
        for metric in metrics:
            run.add_summary(metric, global_step)
        self._get_comet_logger().log_parameters(hparam_dict, step=global_step)

    def add_text(
        self, tag: str, text_string: str | Iterable[str], global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Markdown text. Several strings become a list."""
        text = text_string if isinstance(text_string, str) else markdown_list(list(map(str, text_string)))
        super().add_text(tag, valid_text(text), global_step, walltime)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """Encoded with Pillow: tensorboardX's encoder writes an empty summary unless moviepy is installed."""
        array, axes = make_np(vid_tensor), dataformats.upper()
        if sorted(axes) != sorted("NTHWC") or array.ndim != 5:
            raise ValueError(f"A video needs the five axes NTCHW in some order, not {axes} and shape {array.shape}.")
        gif, height, width = encode_video(array.transpose([axes.index(axis) for axis in "NTHWC"]), fps)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._main.add_summary(Summary(value=[Summary.Value(tag=_clean(tag), image=image)]), global_step, walltime)
        self._get_comet_logger().log_image_encoded(gif, tag, step=global_step)

    def add_mesh(self, tag: str, *args: Any, **kwargs: Any) -> None:
        super().add_mesh(self._prefix + tag, *args, **kwargs)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        # tensorboardX writes these files itself, so it is given a scratch directory to do it in.
        folder = distinct_name(self._encode(self._prefix + tag))
        name = text_encoding.CEscape((self._prefix + tag).encode(), as_utf8=False)  # for the config's syntax
        with tempfile.TemporaryDirectory() as scratch:
            maker = tensorboardX.SummaryWriter(scratch, write_to_disk=False, comet_config=self._comet_config)
            maker._encode = lambda _: folder
            maker.add_embedding(mat, metadata, label_img, global_step, name, metadata_header)
            paths = [path for path in Path(scratch).rglob("*") if path.is_file() and path.name != PROJECTOR_CONFIG]
            for path in paths:
                self._buffer.add(Parcel(REPLACE, path.relative_to(scratch).as_posix(), path.read_bytes()))
            self._buffer.add(Parcel(APPEND, PROJECTOR_CONFIG, Path(scratch, PROJECTOR_CONFIG).read_bytes()))
        self._main.add_records(b"")  # TensorBoard looks for embeddings only where there is an event file.

    def add_graph(
        self, model: Any, input_to_model: Any = None, verbose: bool = False, use_strict_trace: bool = True
    ) -> None:
        """A torch module, Keras model, ``tf.function`` or ``GraphDef``. A tuple of inputs is several arguments."""
        graph = tensorflow_graph(model, input_to_model)
        if graph is None:
            if not hasattr(model, "state_dict"):
                raise TypeError(f"add_graph takes a torch module, Keras model, tf.function or GraphDef, not {model!r}.")
            from torch.utils.tensorboard._pytorch_graph import graph as trace

            graph = trace(model, input_to_model, verbose, use_strict_trace)[0].SerializeToString()
        self._add_graph_def(graph)

    def _add_graph_def(self, graph: bytes) -> None:
        # At rising steps, since TensorBoard's two loaders disagree on which graph of one step to show.
        self._main.add_event(Event(graph_def=graph), self._graphs)
        self._graphs += 1

    def add_node_raw(
        self,
        name: str,
        op: str = "UnSpecified",
        input: str | Iterable[str] | None = None,
        outputshape: Sequence[int | None] | None = None,
        dtype: Any = None,
        attributes: Any = None,
    ) -> None:
        """Add a node to the graph that `add_graph_by_node_raw_list` writes. Slashes in names make groups."""
        self._nodes.add(name, op, input, outputshape, dtype)
        if attributes is not None:
            self._nodes.set_attributes(name, attributes)

    def add_node_raw_name_suffix(self, name: str, suffix: str) -> None:
        """Rename a node to ``name + suffix``, in the edges to it too."""
        self._nodes.rename(name, name + suffix)

    def add_node_raw_attributes(self, name: str, attributes: Any) -> None:
        """Set a node's attributes: a mapping, or one text."""
        self._nodes.set_attributes(name, attributes)

    def add_graph_by_node_raw_list(self) -> None:
        """Write the nodes added so far as the graph, and start a new list."""
        self._add_graph_def(self._nodes.serialize())
        self._nodes = RawGraph()

    @contextmanager
    def use_metadata(self, *, global_step: int | None = None, walltime: float | None = None) -> Iterator[SummaryWriter]:
        self._has_defaults = True  # for good, since another thread may be inside such a block
        with self._main.use_metadata(global_step=global_step, walltime=walltime):
            yield self

    def flush(self) -> None:
        """Return once everything so far is on the disk."""
        self._buffer.flush()

    def close(self) -> None:
        """Write what is buffered. A later call begins a new event file."""
        self._buffer.close()
        if self._uses_comet:
            self._get_comet_logger().end()
            self._comet_logger = None


def _clean(tag: str) -> str:
    """The tag as tensorboardX spells it."""
    return str(encoders.scalar(tag, 0.0).value[0].tag)


def _as_float(value: Any) -> float:
    if isinstance(value, numbers.Real):
        return float32(value)
    array = tensor_to_numpy(value)
    if array.size != 1 or array.dtype.kind in "SU":
        raise ValueError(f"A scalar must be one number, not {value!r}.")
    return float(array.item())
