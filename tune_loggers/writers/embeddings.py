"""The files of TensorBoard's embedding projector."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from google.protobuf import text_encoding
from numpy.typing import NDArray

from tune_loggers.core.values import valid_text
from tune_loggers.formats.events.pixels import encode_png, tile, to_pixels
from tune_loggers.storage.destination import PROJECTOR_CONFIG
from tune_loggers.storage.paths import distinct_name
from tune_loggers.writers.folder import APPEND, REPLACE, Parcel

_MAX_SPRITE_SIDE = 8192  # TensorBoard's limit
_SEPARATORS = re.compile(r"[\t\r\n]")


def embedding_parcels(
    tag: str, step: Any, points: NDArray[Any], labels: Any, header: Sequence[str] | None, images: NDArray[Any] | None
) -> list[Parcel]:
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
    parcels = [Parcel(REPLACE, f"{folder}/{name}", data) for name, data in files.items()]
    return [*parcels, Parcel(APPEND, PROJECTOR_CONFIG, entry.encode())]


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
