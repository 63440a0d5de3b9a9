"""PIL images and matplotlib figures. Neither library is imported for a value that is not theirs."""

from __future__ import annotations

import sys
from functools import cached_property
from typing import Any


class Picture(str):
    """The description of an image or a figure, which also knows its pixels.

    So it is text wherever pixels are of no use, as in a config, and is drawn only if they are asked for.
    """

    source: Any

    @cached_property
    def pixels(self) -> Any:
        return pixels_of(self.source)


def is_picture(value: Any) -> bool:
    return _is_a(value, "PIL.Image", "Image") or _is_a(value, "matplotlib.figure", "Figure")


def pixels_of(picture: Any) -> Any:
    """An array of height, width and channels."""
    import numpy as np

    if not _is_a(picture, "PIL.Image", "Image"):
        return np.array(_drawn(picture))[..., :3]
    if picture.mode.startswith(("1", "I", "F")) or picture.mode == "L":  # grey, of any depth
        return np.array(picture.convert("L") if picture.mode == "1" else picture)[..., None]
    has_alpha = picture.mode.endswith(("A", "a")) or "transparency" in picture.info
    return np.array(picture.convert("RGBA" if has_alpha else "RGB"))


def _drawn(figure: Any) -> Any:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    own_canvas = figure.canvas
    try:
        canvas: Any = FigureCanvasAgg(figure)
        canvas.draw()
        return canvas.buffer_rgba()
    finally:
        figure.set_canvas(own_canvas)  # The figure may be on show in a window.


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
