"""The methods of `SummaryWriter` for images, video and sound."""

from __future__ import annotations

import io
import numbers
import wave
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import tensorboardX
from numpy.typing import NDArray
from tensorboardX.proto.summary_pb2 import Summary

from tune_loggers.core.problems import Problems
from tune_loggers.core.values import is_picture, pixels_of
from tune_loggers.formats.events.arrays import encode_video, to_pixels
from tune_loggers.writers.run_writer import RunWriter, also_in_torchs_order, as_array, clean_tag


class MediaMethods(tensorboardX.SummaryWriter):
    """Values become pixels here, as they do in the loggers. tensorboardX only lays out and encodes still images."""

    _main: RunWriter
    _problems: Problems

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
        MediaMethods.add_image(self, tag, img_tensor, global_step, walltime, dataformats)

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
        audio = Summary.Audio(**_audio_fields(frames, sample_rate))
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
    """With the axes time and channel. tensorboardX takes those; torch takes one channel, in any shape."""
    if sound.ndim == 2 and sound.shape[1] in (1, 2):
        return sound
    if sound.squeeze().ndim > 1:
        raise ValueError(f"Sound needs the shape (frames,), (1, frames) or (frames, 2), not {sound.shape}.")
    return sound.reshape(-1, 1)


def _audio_fields(frames: NDArray[Any], sample_rate: int) -> dict[str, Any]:
    """A ``Summary.Audio`` of samples from -1 to 1."""
    samples = (np.nan_to_num(frames.astype(float)).clip(-1, 1) * np.iinfo(np.int16).max).astype("<i2")
    encoded = io.BytesIO()
    with wave.open(encoded, "wb") as file:
        file.setnchannels(frames.shape[1])
        file.setsampwidth(samples.itemsize)
        file.setframerate(sample_rate)
        file.writeframes(samples.tobytes())
    return {
        "sample_rate": sample_rate,
        "num_channels": frames.shape[1],
        "length_frames": len(frames),
        "encoded_audio_string": encoded.getvalue(),
        "content_type": "audio/wav",
    }
