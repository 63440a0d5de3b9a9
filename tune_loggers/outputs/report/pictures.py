"""The images that trials logged, chosen and shrunk to fit a budget."""

from __future__ import annotations

import base64
import io
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from google.protobuf.message import DecodeError
from tensorboard.compat.proto import event_pb2

from tune_loggers.analysis.ranking import Ranking
from tune_loggers.analysis.scores import TrialScore
from tune_loggers.core.names import EVENTS, RAY_PREFIX
from tune_loggers.core.problems import log
from tune_loggers.core.text import counted
from tune_loggers.formats.events.records import RecordScanner
from tune_loggers.reading.runs import StoredRun

_BUDGET_BYTES = 6_000_000
_MAX_TRIALS, _MAX_TAGS, _MAX_STEPS = 48, 4, 16
# A picture gets the longest of these sides at which its tag has room for a few steps.
_SIDES, _FEW_STEPS = (512, 384, 256, 192, 128, 96, 64), 4


class Pictures:
    def __init__(self, ranking: Ranking) -> None:
        #: By tag and trial name: a step and a data URL for each picture, in order.
        self.by_tag: dict[str, dict[str, list[tuple[int, str]]]] = defaultdict(dict)
        self._logged = 0
        runs = {run.name: run for run in ranking.reader.files.runs}
        names = [score.trial.name for score in _by_priority(ranking) if score.trial.name in runs]
        self._is_every_trial = len(names) <= _MAX_TRIALS
        del names[_MAX_TRIALS:]
        # Events know only the automatic x axis.
        last_step = None if ranking.reader.file_options["step_key"] else ranking.reader.at
        room = _BUDGET_BYTES
        for place, name in enumerate(names):
            sample = ImageSample(runs[name], last_step)
            self._logged += sum(sample.counts.values())
            for tag, images in sample.images.items():
                self._add(tag, name, images, room // (len(names) - place) // len(sample.images))
            room -= sum(len(url) for trials in self.by_tag.values() for _, url in trials.get(name, ()))

    def _add(self, tag: str, trial: str, images: list[tuple[int, bytes]], room: int) -> None:
        from PIL import Image

        # The last and the first step, and then those that halve the distances, so that any few are evenly spread.
        order = sorted(range(len(images)), key=lambda at: (at != len(images) - 1, at != 0, -(at & -at)))
        chosen, allowance = [], room // min(len(images), _FEW_STEPS)
        for step, image in map(images.__getitem__, order):
            try:
                url = _shrunk(image, allowance)
            except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
                log.warning("The picture %r of %s at step %d cannot be read.", tag, trial, step)
                continue
            if (room := room - len(url)) < 0:
                break
            chosen.append((step, url))
        if chosen:
            self.by_tag[tag][trial] = sorted(chosen)

    @property
    def note(self) -> str:
        shown = sum(len(own) for trials in self.by_tag.values() for own in trials.values())
        whose = "the trials" if self._is_every_trial else f"the {_MAX_TRIALS} leading trials"
        return (
            f"This file has {shown:,} of the {counted(self._logged, 'picture')} that {whose} logged. To keep them "
            f"within {_BUDGET_BYTES / 1e6:g} MB, a trial has at most {_MAX_TAGS} tags and {_MAX_STEPS + 1} steps, "
            f"pictures are shrunk to at most {_SIDES[0]} pixels a side, and a large video shows its first frame."
        )


def _by_priority(ranking: Ranking) -> list[TrialScore]:
    """In the leaderboard's order, with the best seed of every config before any second one."""
    return [score for seeds in zip_longest(*(row.members for row in ranking.board.rows)) for score in seeds if score]


def _shrunk(file: bytes, allowance: int) -> str:
    """A data URL: of the file itself if that is small enough."""
    from PIL import Image

    image = Image.open(io.BytesIO(file), formats=["PNG", "GIF", "JPEG"])
    pixels = image.convert("RGBA")
    if max(image.size) <= _SIDES[0] and len(url := _data_url(file, str(image.format))) <= allowance:
        return url
    for side in _SIDES:
        pixels.thumbnail((side, side))
        pixels.save(encoded := io.BytesIO(), "WEBP", quality=80, method=2)
        if len(url := _data_url(encoded.getvalue(), "WEBP")) <= allowance:
            break
    return url


def _data_url(file: bytes, file_format: str) -> str:
    return f"data:image/{file_format.lower()};base64,{base64.b64encode(file).decode()}"


# How PNG, GIF and JPEG files start. Looking for these is much quicker than parsing every event.
_IMAGE_START = re.compile(rb"\x89PNG|GIF8|\xff\xd8\xff")


class ImageSample:
    """Images of a run's first few tags, at evenly spaced steps and the last. A long run takes no more memory."""

    def __init__(self, run: StoredRun, last_step: float | None) -> None:
        self._last_step = last_step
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
        if tag not in self.images and len(self.images) == _MAX_TAGS:
            return
        kept, stride = self.images.setdefault(tag, []), self._strides.setdefault(tag, 1)
        if kept and (earlier - 1) % stride:  # That one was only kept for being the last so far.
            kept.pop()
        while kept and kept[-1][0] >= step:  # The run went back to a checkpoint, and logs these steps again.
            kept.pop()
        if len(kept) == _MAX_STEPS:
            del kept[1::2]
            self._strides[tag] *= 2
        kept.append((step, image))


def _images_of(event: Any) -> Iterator[tuple[str, bytes]]:
    for value in event.summary.value:
        # TensorFlow 2 and our loggers store a tensor of the width, the height and the images.
        files = [value.image.encoded_image_string] if value.HasField("image") else value.tensor.string_val[2:]
        for index, image in enumerate(filter(_IMAGE_START.match, files)):
            yield value.tag.removeprefix(RAY_PREFIX) + (f"/{index}" if index else ""), image
