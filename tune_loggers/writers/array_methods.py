"""The methods of `SummaryWriter` that take arrays: histograms, embeddings, images, video, sound and more."""

from __future__ import annotations

import io
import numbers
import operator
import re
import wave
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import tensorboardX
from google.protobuf import text_encoding
from numpy.typing import NDArray
from tensorboard.compat.tensorflow_stub import dtypes
from tensorboardX.proto.summary_pb2 import Summary

from tune_loggers.core.devices import is_on_device
from tune_loggers.core.names import PROJECTOR_CONFIG
from tune_loggers.core.problems import Problems
from tune_loggers.core.values import is_picture, pixels_of, valid_text
from tune_loggers.formats.events.arrays import (
    DeviceNumbers,
    Numbers,
    edges_for,
    encode_png,
    encode_video,
    histogram_fields,
    tile,
    to_pixels,
)
from tune_loggers.formats.events.encode import tensor_shape, tensor_summary
from tune_loggers.formats.events.records import MAX_RECORD_BYTES
from tune_loggers.storage.location import distinct_name
from tune_loggers.writers.buffer import APPEND, REPLACE, Buffer, PendingWrite
from tune_loggers.writers.run_writer import RunWriter, also_in_torchs_order, as_array, clean_tag

_MAX_SPRITE_SIDE = 8192  # TensorBoard's limit
_SEPARATORS = re.compile(r"[\t\r\n]")


class ArrayMethods(tensorboardX.SummaryWriter):
    """Histograms and pixels are computed by the loggers' code. tensorboardX only lays out and encodes still images."""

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
            values: A tensor, array or list, of any shape. Floats on a GPU are counted there.
            global_step: The place on the x axis.
            bins: ``"tensorflow"`` for buckets that grow by a tenth each, or what ``numpy.histogram`` takes.
            walltime: Seconds since the epoch; by default, now.
            max_bins: Neighbouring buckets are merged until there are about this many.
        """
        if max_bins is not None and operator.index(max_bins) < 1:
            raise ValueError(f"max_bins must be at least 1, not {max_bins}.")
        counts_on_device = is_on_device(values) and "float" in str(values.dtype)
        numbers = DeviceNumbers(values) if counts_on_device else Numbers(as_array(values))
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
        for write in _embedding_writes(self._prefix + tag, global_step, points, metadata, metadata_header, images):
            self._buffer.add(write)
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

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """An image, with pixels from 0 to 1 or from 0 to 255.

        Args:
            tag: The name in TensorBoard.
            img_tensor: A tensor or array, a PIL image or a matplotlib figure.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
            dataformats: The order of a tensor's axes, such as ``"HWC"`` or ``"HW"``.
        """
        array, axes = _with_axes(img_tensor, dataformats)
        if self._has_values(tag, array):
            super().add_image(tag, to_pixels(array), global_step, walltime, axes)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """A batch of images, eight to a row.

        Args:
            tag: The name in TensorBoard.
            img_tensor: A tensor or array, or a list of what `add_image` takes.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
            dataformats: The order of the axes. For a list, the ``N`` may be left out.
        """
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():
            dataformats = f"N{dataformats}"
        ArrayMethods.add_image(self, tag, img_tensor, global_step, walltime, dataformats)

    @also_in_torchs_order(
        "tag img_tensor box_tensor global_step walltime rescale dataformats labels", {"rescale": numbers.Real}
    )
    def add_image_with_boxes(
        self,
        tag: str,
        img_tensor: Any,
        box_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
        labels: str | Sequence[str] | None = None,
        rescale: float = 1,
    ) -> None:
        """An image with boxes drawn on it. The arguments may also be in torch's order.

        Args:
            tag: The name in TensorBoard.
            img_tensor: What `add_image` takes.
            box_tensor: A row of left, top, right and bottom for each box.
            global_step: The place on the x axis.
            walltime: Seconds since the epoch; by default, now.
            dataformats: The order of the image's axes.
            labels: A text for each box.
            rescale: A factor for the image's size.
        """
        array, axes = _with_axes(img_tensor, dataformats)
        boxes = as_array(box_tensor)
        is_drawn = (np.abs(boxes.astype(float)) < 2**20).all(axis=-1)  # false for NaN too
        if not is_drawn.all():
            self._problems.report(f"{tag!r} has boxes whose corners have diverged; they are left out.")
            labels = [labels] if isinstance(labels, str) else labels
            if labels is not None and len(labels) == len(boxes):
                labels = list(compress(labels, is_drawn))
            boxes = boxes[is_drawn]
        if self._has_values(tag, array):
            pixels = to_pixels(array)
            super().add_image_with_boxes(tag, pixels, boxes, global_step, walltime, axes, labels, rescale=rescale)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """A batch of videos, as one GIF.

        Args:
            tag: The name in TensorBoard.
            vid_tensor: A tensor or array, or a list of frames: tensors, PIL images or figures.
            global_step: The place on the x axis.
            fps: Frames a second.
            walltime: Seconds since the epoch; by default, now.
            dataformats: The order of the five axes. A list of frames has the order of ``C``, ``H`` and ``W`` in it.
        """
        array, axes = _with_axes(vid_tensor, dataformats.upper())
        if not self._has_values(tag, array):
            return
        if isinstance(vid_tensor, (list, tuple)) and array.ndim == 4:
            array, axes = array[None], "NT" + axes.replace("N", "").replace("T", "")
        if sorted(axes) != sorted("NTHWC") or array.ndim != 5:
            raise ValueError(f"A video needs the five axes NTCHW in some order, not {axes} and shape {array.shape}.")
        gif, height, width = encode_video(array.transpose([axes.index(axis) for axis in "NTHWC"]), fps)
        image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif)
        self._main.add_summary(Summary(value=[Summary.Value(tag=clean_tag(tag), image=image)]), global_step, walltime)
        self._get_comet_logger().log_image_encoded(gif, tag, step=global_step)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Sound, with samples from -1 to 1.

        Args:
            tag: The name in TensorBoard.
            snd_tensor: Of shape ``(frames,)`` or ``(1, frames)``, or ``(frames, 2)`` for stereo.
            global_step: The place on the x axis.
            sample_rate: Frames a second.
            walltime: Seconds since the epoch; by default, now.
        """
        frames = _as_frames(as_array(snd_tensor))
        if not ((frames >= -1) & (frames <= 1)).all():
            self._problems.report(f"{tag!r} has samples that are not between -1 and 1; they are clipped.")
        audio = _encode_audio(frames, sample_rate)
        self._main.add_summary(Summary(value=[Summary.Value(tag=tag, audio=audio)]), global_step, walltime)
        self._get_comet_logger().log_audio(snd_tensor, sample_rate, tag, step=global_step)

    def _has_values(self, tag: str, array: NDArray[Any]) -> bool:
        if not array.size:
            self._problems.report(f"{tag!r} is empty, so it is left out.")
        return bool(array.size)


def _with_axes(images: Any, axes: str) -> tuple[NDArray[Any], str]:
    """An array, and the order of its axes. PIL images and figures have their own."""
    if is_picture(images):
        return pixels_of(images), "HWC"
    if isinstance(images, (list, tuple)) and images and all(map(is_picture, images)):
        return np.stack(list(map(pixels_of, images))), "NHWC"
    return as_array(images), axes


def _as_frames(sound: NDArray[Any]) -> NDArray[Any]:
    """Reshape to ``(frames, channels)``. tensorboardX takes that shape, and torch takes one channel in any shape."""
    if sound.ndim == 2 and sound.shape[1] in (1, 2):
        return sound
    if sound.squeeze().ndim > 1:
        raise ValueError(f"Sound needs the shape (frames,), (1, frames) or (frames, 2), not {sound.shape}.")
    return sound.reshape(-1, 1)


def _encode_audio(frames: NDArray[Any], sample_rate: int) -> Any:
    """A ``Summary.Audio`` of samples from -1 to 1."""
    samples = (np.nan_to_num(frames.astype(float)).clip(-1, 1) * np.iinfo(np.int16).max).astype("<i2")
    encoded = io.BytesIO()
    with wave.open(encoded, "wb") as file:
        file.setnchannels(frames.shape[1])
        file.setsampwidth(samples.itemsize)
        file.setframerate(sample_rate)
        file.writeframes(samples.tobytes())
    return Summary.Audio(
        sample_rate=sample_rate,
        num_channels=frames.shape[1],
        length_frames=len(frames),
        encoded_audio_string=encoded.getvalue(),
        content_type="audio/wav",
    )


def _optional_array(value: Any) -> Any:
    return None if value is None else as_array(value)


def _embedding_writes(
    tag: str, step: Any, points: NDArray[Any], labels: Any, header: Sequence[str] | None, images: NDArray[Any] | None
) -> list[PendingWrite]:
    """An embedding's files, and last its entry in the projector's config."""
    if points.ndim != 2 or any(len(given) != len(points) for given in (labels, images) if given is not None):
        raise ValueError(f"An embedding needs a matrix, not {points.shape}, and any labels or images one to a row.")
    step_name = str(int(step or 0)).zfill(5)
    folder = f"{step_name}/" + distinct_name(re.sub(r"[%/\\]", lambda found: f"%{ord(found[0]):02x}", tag))
    files = {"tensors.tsv": _table(map(str, point.tolist()) for point in points)}
    config = [f"tensor_name: {_quoted(f'{tag}:{step_name}')}", f"tensor_path: {_quoted(f'{folder}/tensors.tsv')}"]
    if labels is not None:
        files["metadata.tsv"] = _labels(labels, header)
        config.append(f"metadata_path: {_quoted(f'{folder}/metadata.tsv')}")
    if images is not None and images.size:
        files["sprite.png"] = _sprite(images)
        sizes = [f"single_image_dim: {size}" for size in (images.shape[3], images.shape[2])]
        config += ["sprite {", f"image_path: {_quoted(f'{folder}/sprite.png')}", *sizes, "}"]
    entry = "".join(f"{line}\n" for line in ["embeddings {", *config, "}"])
    writes = [PendingWrite(REPLACE, f"{folder}/{name}", data) for name, data in files.items()]
    return [*writes, PendingWrite(APPEND, PROJECTOR_CONFIG, entry.encode())]


def _labels(labels: Any, header: Sequence[str] | None) -> bytes:
    if header and any(len(row) != len(header) for row in labels):
        raise ValueError("Each row of metadata must be as long as metadata_header.")
    rows = [header, *labels] if header else [[label] for label in labels]
    # A line break in a label would shift all later labels to the wrong points.
    return _table((_SEPARATORS.sub(" ", str(cell)) for cell in row) for row in rows)


def _table(rows: Iterable[Iterable[str]]) -> bytes:
    return valid_text("".join("\t".join(row) + "\n" for row in rows)).encode()


def _sprite(images: NDArray[Any]) -> bytes:
    if images.ndim != 4 or images.shape[1] not in (1, 3, 4):
        raise ValueError(f"label_img needs the axes NCHW, not the shape {images.shape}.")
    sprite = tile(to_pixels(images).transpose(0, 2, 3, 1), is_square=True)
    if max(sprite.shape) > _MAX_SPRITE_SIDE:
        raise ValueError(f"The images of label_img must fit in a square of {_MAX_SPRITE_SIDE} pixels a side.")
    return encode_png(sprite.repeat(3, axis=2) if sprite.shape[2] == 1 else sprite)


def _quoted(text: str) -> str:
    return f'"{text_encoding.CEscape(text.encode(), as_utf8=False)}"'
