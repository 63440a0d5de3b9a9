"""tensorboardX imports torch, and TensorBoard imports TensorFlow, wherever they are installed. That takes seconds."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


@contextmanager
def hidden():
    """Processes that start within the block run as if neither framework were installed."""
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        for name in ("tensorflow", "torch"):
            Path(directory, f"{name}.py").write_text("raise ModuleNotFoundError(__name__, name=__name__)")
        patch.setenv("PYTHONPATH", directory, prepend=os.pathsep)
        yield
