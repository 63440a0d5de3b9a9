"""The images in a run's event files, from any writer."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from tune_loggers.core.names import EVENTS, RAY_PREFIX
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.reading.runs import StoredRun

# How PNG, GIF and JPEG files start. Looking for these is much quicker than parsing every event.
_IMAGE_START = re.compile(rb"\x89PNG|GIF8|\xff\xd8\xff")


class ImageSample:
    """Images of a run's first few tags, at evenly spaced steps and the last. A long run takes no more memory."""

    def __init__(self, run: StoredRun, max_tags: int, max_steps: int, last_step: float | None = None) -> None:
        self._max_tags, self._max_steps, self._last_step = max_tags, max_steps, last_step
        #: By tag, the step and the file of each chosen image, in order.
        self.images: dict[str, list[tuple[int, bytes]]] = {}
        #: How many images each tag has in all, also the tags that were not chosen.
        self.counts: dict[str, int] = {}
        self._strides: dict[str, int] = {}
        for name in run.logs.get(EVENTS, ()):
            run.parse_log(name, lambda _: self)

    def add(self, data: bytes) -> int:
        """See `core.decoding.Parser`."""
        scanner = RecordScanner(io.BytesIO(data), len(data))
        for payload in filter(_IMAGE_START.search, scanner):
            with suppress(DecodeError):
                event = event_pb2.Event.FromString(payload)
                if self._last_step is None or event.step <= self._last_step:
                    for tag, image in _images_of(event):
                        self._add_image(tag, event.step, image)
        return scanner.end

    def finish(self, rest: bytes) -> None:
        """See `core.decoding.Parser`. A record that is still being written is left out."""

    def _add_image(self, tag: str, step: int, image: bytes) -> None:
        earlier = self.counts.get(tag, 0)
        self.counts[tag] = earlier + 1
        if tag not in self.images and len(self.images) == self._max_tags:
            return
        kept, stride = self.images.setdefault(tag, []), self._strides.setdefault(tag, 1)
        if kept and (earlier - 1) % stride:  # That one was only kept for being the last so far.
            kept.pop()
        while kept and kept[-1][0] >= step:  # The run went back to a checkpoint, and logs these steps again.
            kept.pop()
        if len(kept) == self._max_steps:
            del kept[1::2]
            self._strides[tag] *= 2
        kept.append((step, image))


def _images_of(event: Any) -> Iterator[tuple[str, bytes]]:
    for value in event.summary.value:
        # TensorFlow 2 and our loggers store a tensor of the width, the height and the images.
        files = [value.image.encoded_image_string] if value.HasField("image") else value.tensor.string_val[2:]
        for index, image in enumerate(filter(_IMAGE_START.match, files)):
            yield value.tag.removeprefix(RAY_PREFIX) + (f"/{index}" if index else ""), image
