"""The methods of `SummaryWriter` for histograms, tensors, embeddings, curves and meshes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorboardX
from tensorboard.compat.tensorflow_stub import dtypes
from tensorboardX.proto.summary_pb2 import Summary

from tune_loggers.core.problems import Problems
from tune_loggers.formats.events.encode import tensor_shape, tensor_summary
from tune_loggers.formats.events.histograms import Numbers, edges_for, histogram_fields
from tune_loggers.formats.events.records import MAX_RECORD_BYTES
from tune_loggers.writers.arguments import as_array, clean_tag
from tune_loggers.writers.buffer import Buffer
from tune_loggers.writers.embeddings import embedding_parcels
from tune_loggers.writers.run_writer import RunWriter


class ArrayMethods(tensorboardX.SummaryWriter):
    _buffer: Buffer
    _main: RunWriter
    _prefix: str
    _problems: Problems

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = "tensorflow",
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """A histogram of the finite values. Any others get a warning.

        Args:
            tag: The name in TensorBoard.
            values: A tensor, array or list, of any shape.
            global_step: The place on the x axis.
            bins: ``"tensorflow"`` for buckets that grow by a tenth each, or what ``numpy.histogram`` takes.
            walltime: Seconds since the epoch; by default, now.
            max_bins: Neighbouring buckets are merged until there are about this many.
        """
        if max_bins is not None and operator.index(max_bins) < 1:
            raise ValueError(f"max_bins must be at least 1, not {max_bins}.")
        numbers = Numbers(as_array(values))
        if isinstance(bins, str) and bins == "tensorflow":
            edges = np.array(self.default_bins)
            edges[0], edges[-1] = min(edges[0], numbers.low), max(edges[-1], numbers.high)
        else:
            edges = edges_for(numbers, bins)
        fields = histogram_fields(numbers, edges, max_bins)
        if fields is None:
            self._problems.report(f"{tag!r} has no finite value within its bins, so its histogram is left out.")
            return
        if numbers.count < numbers.size:
            self._problems.report(f"{tag!r} has NaN or infinite values; its histogram shows the others.")
        self._main.add_summary(Summary(value=[Summary.Value(tag=clean_tag(tag), histo=fields)]), global_step, walltime)
        self._get_comet_logger().log_histogram(values, tag, global_step)

    def add_tensor(self, tag: str, tensor: Any, global_step: int | None = None, walltime: float | None = None) -> None:
        """A whole tensor, for programs that read the event file. TensorBoard does not show it.

        Args:
            tag: Its name.
            tensor: A tensor or array of less than 2 GiB.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
        """
        array = as_array(tensor)
        if array.nbytes > MAX_RECORD_BYTES - 2**16:
            raise ValueError(f"{tag!r} has {array.nbytes:,} bytes, and an event holds under 2 GiB; use TensorWriter.")
        array = array.astype(array.dtype.newbyteorder("="), copy=False)
        dtype, shape = dtypes.as_dtype(array.dtype.name).as_datatype_enum, tensor_shape(*array.shape)
        summary = tensor_summary(tag, "tensor", dtype=dtype, tensor_shape=shape, tensor_content=array.tobytes())
        self._main.add_summary(summary, global_step, walltime)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Sequence[str] | None = None,
    ) -> None:
        """Points for TensorBoard's projector, as files in ``<logdir>/<step>/<tag>/``.

        Args:
            mat: A matrix with a row for each point.
            metadata: A label for each point, or with ``metadata_header`` a row of labels.
            label_img: An image for each point, with the axes NCHW.
            global_step: The step, which becomes part of the name.
            tag: The name in TensorBoard.
            metadata_header: The names of the columns of ``metadata``.
        """
        points, images = as_array(mat), _optional_array(label_img)
        for parcel in embedding_parcels(self._prefix + tag, global_step, points, metadata, metadata_header, images):
            self._buffer.add(parcel)
        self._main.add_records(b"")  # TensorBoard looks for embeddings only where there is an event file.
        self._get_comet_logger().log_embedding(points, metadata, label_img, template_filename=f"{tag}.json")

    def add_pr_curve(
        self,
        tag: str,
        labels: Any,
        predictions: Any,
        global_step: int | None = None,
        num_thresholds: int = 127,
        weights: Any = None,
        walltime: float | None = None,
    ) -> None:
        """A curve of precision against recall.

        Args:
            tag: The name in TensorBoard.
            labels: The truth, 0 or 1, for each example.
            predictions: The probability of a 1 for each example.
            global_step: The place on the x axis.
            num_thresholds: The number of points on the curve, at most 127.
            weights: A weight for each example.
            walltime: Seconds since the epoch; by default, now.
        """
        truth, scores = as_array(labels), as_array(predictions)
        with np.errstate(invalid="ignore"):  # tensorboardX warns of NaN itself.
            super().add_pr_curve(tag, truth, scores, global_step, num_thresholds, _optional_array(weights), walltime)

    def add_mesh(
        self,
        tag: str,
        vertices: Any,
        colors: Any = None,
        faces: Any = None,
        config_dict: dict[str, Any] | None = None,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """A batch of meshes or point clouds.

        Args:
            tag: The name in TensorBoard.
            vertices: Coordinates, of shape ``(batch, vertices, 3)``.
            colors: Red, green and blue from 0 to 255, of the same shape.
            faces: The indices of each triangle's vertices, of shape ``(batch, triangles, 3)``.
            config_dict: Settings for three.js.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
        """
        arrays = map(_optional_array, (vertices, colors, faces))
        super().add_mesh(self._prefix + tag, *arrays, config_dict, global_step, walltime)


def _optional_array(value: Any) -> Any:
    return None if value is None else as_array(value)
