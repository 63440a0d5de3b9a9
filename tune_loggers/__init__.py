"""Fast, lossless TensorBoard, CSV and JSON logging for Ray Tune and RLlib."""

import lazy_loader

from tune_loggers import core  # noqa: F401  It notes the working directory, before the script can change that.

__version__ = "0.1.0"

# The names in __init__.pyi load on first use, so that nobody waits for Ray, pandas or torch without needing them.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
