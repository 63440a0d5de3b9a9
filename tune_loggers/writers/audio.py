"""Sound as a WAV file."""

from __future__ import annotations

import io
import wave
from typing import Any

import numpy as np
from numpy.typing import NDArray


def as_frames(sound: NDArray[Any]) -> NDArray[Any]:
    """With the axes time and channel. tensorboardX takes those; torch takes one channel, in any shape."""
    if sound.ndim == 2 and sound.shape[1] in (1, 2):
        return sound
    if sound.squeeze().ndim > 1:
        raise ValueError(f"Sound needs the shape (frames,), (1, frames) or (frames, 2), not {sound.shape}.")
    return sound.reshape(-1, 1)


def audio_fields(frames: NDArray[Any], sample_rate: int) -> dict[str, Any]:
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
